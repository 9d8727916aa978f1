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


def _rate(
    dataset: inputs.LabelledFiles, batch_size: int, seconds: float, num_threads: int, prefetch: int
) -> float:
    """Measures images per second with one setting."""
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
        start, steps = time.perf_counter(), 0
        while not steps or time.perf_counter() - start < seconds:
            jax.block_until_ready(next(iter(batches)))
            steps += 1
        return steps * batch_size / (time.perf_counter() - start)


def run(options: argparse.Namespace) -> int:
    dataset = inputs.open_dataset(options)
    batch_size = options.batch_size or inputs.default_batch_size(16, 64)
    cores = arguments.usable_cores()
    settings = list(itertools.product(sorted({max(1, cores // 2), cores, 2 * cores}), (1, 2, 4)))
    rates: dict[tuple[int, int], list[float]] = {setting: [] for setting in settings}
    with Progress("Measuring", _ROUNDS * len(settings)) as progress:
        for setting in settings * _ROUNDS:  # in turns, so that a busy moment slows all of them
            rates[setting].append(_rate(dataset, batch_size, options.seconds / _ROUNDS, *setting))
            progress.advance()
    results = [
        {
            "num_threads": threads,
            "prefetch": depth,
            "images_per_second": round(statistics.median(r)),
        }
        for (threads, depth), r in rates.items()
    ]
    best = max(results, key=lambda one: one["images_per_second"])
    devices = f"{jax.local_device_count()} {jax.default_backend()} device(s)"
    if options.json:
        print(
            json.dumps(
                {"devices": devices, "batch_size": batch_size, "results": results, "best": best}
            )
        )
        return 0
    print(f"Random crop, resize to 224x224 and flip; batches of {batch_size} onto {devices}")
    print(columns([tuple(results[0]), *(tuple(one.values()) for one in results)]))
    chosen = f"num_threads={best['num_threads']}, prefetch={best['prefetch']}"
    print(f"Best: {chosen}, at {best['images_per_second']:,} images per second")
    return 0
