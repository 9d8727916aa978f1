"""`check`: decode every file."""

import argparse
import collections
import contextlib
import json
import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from nvidia.dali import fn

from dali_jax_sharding._util.progress import Progress
from dali_jax_sharding.cli import inputs
from dali_jax_sharding.cli.output import columns
from dali_jax_sharding.datasets.contract import Readable
from dali_jax_sharding.indexed.blocks import Fault
from dali_jax_sharding.indexed.prepared import PreparedDataset
from dali_jax_sharding.indexed.scan import Scan

_CLASSES_SHOWN = 40


def _shape(sample: dict[str, Any]) -> dict[str, Any]:
    return {"shape": fn.decoders.image(sample["data"]).shape()}


@contextlib.contextmanager
def _decoders_silenced() -> Iterator[None]:
    """The decoders write to standard error themselves, and never name the file."""
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def _decode_all(
    dataset: Readable,
) -> tuple[collections.Counter[tuple[int, int]], list[dict[str, str]]]:
    """Returns how many images have each width and height, and the bad files."""
    sizes: collections.Counter[tuple[int, int]] = collections.Counter()
    bad = []
    with (
        Scan(PreparedDataset.of(dataset, _shape)) as scan,
        Progress("Decoding", len(dataset)) as progress,
    ):
        blocks, transformer = scan.blocks(), scan.transformer
        while True:
            with _decoders_silenced():
                if (block := next(blocks, None)) is None:
                    break
                pieces = list(transformer.search(block, transformer.attempt(block)))
            for row, result in pieces:
                if isinstance(result, Fault):
                    path = dataset._sample_name(int(block.indices[row]))
                    bad.append({"path": path, "reason": result.reason})
                else:
                    shapes = np.asarray(result["shape"]).tolist()
                    sizes.update((width, height) for height, width, _ in shapes)
            progress.advance(len(block))
    return sizes, bad


def run(options: argparse.Namespace) -> int:
    dataset = inputs.open_dataset(options)
    sizes, bad = _decode_all(dataset)
    counts = np.bincount(dataset.column("label"), minlength=len(dataset.classes)).tolist()
    classes = dict(zip(dataset.classes, counts, strict=True))
    each = np.array(list(sizes.elements())).reshape(-1, 2)
    spread = {
        side: dict(
            zip(("min", "median", "max"), map(int, np.percentile(v, [0, 50, 100])), strict=True)
        )
        for side, v in zip(("width", "height"), each.T, strict=True)
        if len(v)
    }
    common = {f"{width}x{height}": count for (width, height), count in sizes.most_common(5)}
    if options.json:
        figures = {**spread, "distinct": len(sizes), "most_common": common}
        print(json.dumps({"files": len(dataset), "bad": bad, "classes": classes, "sizes": figures}))
        return int(bool(bad))
    print(f"{len(dataset):,} files in {len(classes):,} classes, {len(bad):,} bad")
    print("Classes\n" + columns(list(classes.items())[:_CLASSES_SHOWN]))
    if len(classes) > _CLASSES_SHOWN:
        print(f"  and more, with {min(counts):,} to {max(counts):,} files; --json lists them all")
    if sizes:
        rows = [(side, *values.values()) for side, values in spread.items()]
        print(f"Sizes ({len(sizes):,} distinct)\n" + columns([("", "min", "median", "max"), *rows]))
        print("Most common sizes\n" + columns(common.items()))
    if bad:
        print("Bad files\n" + columns(tuple(one.values()) for one in bad))
    return int(bool(bad))
