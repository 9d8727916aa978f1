"""`bench`: the standard training transform on the user's data, with several settings."""

import argparse
import itertools
import json
import statistics
import time

import jax

from dali_jax_sharding._util import arguments
from dali_jax_sharding._util.progress import Progress
from dali_jax_sharding.cli import inputs
from dali_jax_sharding.cli.output import columns
from dali_jax_sharding.entry_points.load import load
from dali_jax_sharding.transforms.ready import random_resized_crop

_ROUNDS = 3
_ADVICE = {
    "read": "reading; keep the files on a local disk, or raise load's readers",
    "dali": "DALI, with any resizing by OpenCV; use more cores or GPUs, or cache decoded images",
    "assemble": "assembly; use more cores, or a larger batch",
}
"""For each stage of `stats()`, its name and what helps when it is the limit."""


def _measure(
    dataset: inputs.LabelledFiles, batch_size: int, seconds: float, num_threads: int, prefetch: int
) -> dict[str, float]:
    """Measures images per second with one setting, and each stage's share of the time."""
    with load(
        dataset,
        random_resized_crop(224),
        batch_size=batch_size,
        sharding=inputs.over_local_devices(),
        shuffle=True,
        prefetch=prefetch,
        num_threads=num_threads,
    ) as batches:
        for _ in range(prefetch + 2):  # what was made before the clock starts must not count
            next(iter(batches))
        before, start, steps = batches.stats(), time.perf_counter(), 0
        while not steps or time.perf_counter() - start < seconds:
            jax.block_until_ready(next(iter(batches)))
            steps += 1
        rate, after = steps * batch_size / (time.perf_counter() - start), batches.stats()
    spent = {stage: after[f"{stage}_seconds"] - before[f"{stage}_seconds"] for stage in _ADVICE}
    return {"rate": rate, **{stage: spent[stage] / sum(spent.values()) for stage in spent}}


def _summary(threads: int, prefetch: int, rounds: list[dict[str, float]]) -> dict[str, float]:
    shares = {stage: statistics.mean(one[stage] for one in rounds) for stage in _ADVICE}
    return {
        "num_threads": threads,
        "prefetch": prefetch,
        "images_per_second": round(statistics.median(one["rate"] for one in rounds)),
        **{f"{stage}_percent": round(100 * share) for stage, share in shares.items()},
    }


def run(options: argparse.Namespace) -> int:
    dataset = inputs.open_dataset(options)
    batch_size = options.batch_size or inputs.default_batch_size(16, 64)
    cores = arguments.usable_cores()
    settings = list(itertools.product(sorted({max(1, cores // 2), cores, 2 * cores}), (1, 2, 4)))
    rounds: dict[tuple[int, int], list[dict[str, float]]] = {setting: [] for setting in settings}
    with Progress("Measuring", _ROUNDS * len(settings)) as progress:
        for setting in settings * _ROUNDS:  # in turns, so that a busy moment slows all of them
            rounds[setting].append(
                _measure(dataset, batch_size, options.seconds / _ROUNDS, *setting)
            )
            progress.advance()
    results = [_summary(*setting, measured) for setting, measured in rounds.items()]
    best = max(results, key=lambda one: one["images_per_second"])
    limit = max(_ADVICE, key=lambda stage: best[f"{stage}_percent"])
    devices = f"{jax.local_device_count()} {jax.default_backend()} device(s)"
    if options.json:
        run_with = {"devices": devices, "batch_size": batch_size}
        print(json.dumps({**run_with, "results": results, "best": best, "limit": limit}))
        return 0
    print(f"Random crop, resize to 224x224 and flip; batches of {batch_size} onto {devices}")
    print(columns([tuple(results[0]), *(tuple(one.values()) for one in results)]))
    chosen = f"num_threads={best['num_threads']}, prefetch={best['prefetch']}"
    print(f"Best: {chosen}, at {best['images_per_second']:,} images per second")
    print(f"The limit there is {_ADVICE[limit]}")
    return 0
