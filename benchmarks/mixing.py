"""Draws how well each shuffle mixes classes: `python -m benchmarks.mixing docs/images/mixing.png`.

Only the order matters, so the samples are just their indices. Any machine gives this result.
"""

import argparse
import itertools
import random

import numpy as np
import webdataset
from matplotlib.figure import Figure

import dali_jax_sharding as djs

CLASSES, SHARDS, PER_SHARD = 1000, 1024, 1250  # about the size of ImageNet
SIZE, BATCH, BUFFER = SHARDS * PER_SHARD, 256, 10_000
BATCHES, DRAWN = 1000, 8


def _by_load(shuffle: object) -> np.ndarray:
    with djs.load({"i": np.arange(SIZE)}, batch_size=BATCH * BATCHES, shuffle=shuffle) as batches:
        return np.asarray(next(batches)["i"])


def _by_buffer() -> np.ndarray:
    """One reader that takes the shards in random order, through `webdataset`'s own buffer."""
    shards = np.random.default_rng(0).permutation(np.arange(SIZE).reshape(SHARDS, -1))
    shuffle = webdataset.shuffle(BUFFER, initial=BUFFER, rng=random.Random(0))
    return np.array(list(itertools.islice(shuffle(iter(shards.ravel())), BATCH * BATCHES)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.mixing")
    parser.add_argument("picture")
    picture = parser.parse_args().picture
    orders = {
        "shuffle=True": _by_load(True),
        "shuffle=runs(16)": _by_load(djs.runs(16)),
        f"a buffer of {BUFFER:,}": _by_buffer(),
    }
    by_class = np.arange(SIZE) * CLASSES // SIZE
    layouts = {"shuffled": np.random.default_rng(1).permutation(by_class), "by class": by_class}
    figure = Figure(figsize=(9, 5), layout="constrained")
    panels = figure.subplots(len(layouts), len(orders), sharex=True, sharey=True)
    for row, (layout, labels) in zip(panels, layouts.items(), strict=True):
        for axes, (name, order) in zip(row, orders.items(), strict=True):
            batches = labels[order].reshape(BATCHES, BATCH)
            distinct = np.mean([len(set(batch)) for batch in batches.tolist()])
            print(f"written {layout}, {name}: {distinct:.1f} classes in a batch of {BATCH}")
            shown = batches[-DRAWN:].ravel()
            axes.scatter(np.arange(len(shown)) / BATCH, shown, 2, "#2a6fdb", linewidths=0)
            axes.set_title(f"{name}\n{distinct:.0f} classes in a batch", fontsize=10)
            axes.set(xlim=(0, DRAWN), ylim=(0, CLASSES), xticks=range(DRAWN + 1))
            axes.grid(axis="x", color="#b8c0cc", linewidth=0.5)
        row[0].set_ylabel(f"Written {layout}\n\nclass")
    figure.supxlabel(
        f"{DRAWN} consecutive batches of {BATCH}, with a dot for each row", fontsize=10
    )
    figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    main()
