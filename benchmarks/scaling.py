"""How time and memory grow with devices, samples and steps."""

import contextlib
import gc
import itertools
import os
import pathlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from nvidia.dali import fn

import dali_jax_sharding as djs
from benchmarks import harness
from benchmarks.harness import Result, Setting, Target, endless

BATCH, ROW = 256, (32, 32, 3)


def _load(samples: int, devices: int) -> Iterator[Any]:
    def flip(sample: dict[str, Any]) -> dict[str, Any]:
        return {"image": fn.flip(sample["image"], horizontal=fn.random.coin_flip())}

    dataset = {"image": np.ones((samples, *ROW), np.uint8)}
    sharding = harness.rows_on(devices)
    return endless(djs.load(dataset, flip, batch_size=BATCH, sharding=sharding, shuffle=True))


def _per_device(devices: int) -> Iterator[Any]:
    def define() -> dict[str, Any]:
        return {"noise": fn.random.uniform(shape=[256])}

    return endless(djs.data_iterator(define, sharding=harness.rows_on(devices))(batch_size=BATCH))


def _resident_bytes() -> int:
    gc.collect()
    pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE")


def _growth_in_batches(samples: int, steps: int) -> float:
    with contextlib.closing(_load(samples, 4)) as batches:
        resident = []
        for count in (steps, 9 * steps):
            for _ in itertools.islice(batches, count):
                pass
            resident.append(_resident_bytes())
    return (resident[1] - resident[0]) / (BATCH * np.prod(ROW))


def run(setting: Setting) -> Iterator[Result]:
    samples = BATCH * (2 if setting.toy else 80)
    few, many = "load, 8 devices", "load, 10 times the samples"
    loaders = {few: lambda: _load(samples, 8), many: lambda: _load(10 * samples, 8)}
    if jax.local_device_count() >= 64:
        loaders["load, 64 devices"] = lambda: _load(samples, 64)
        loaders["data_iterator, 8 devices"] = lambda: _per_device(8)
        loaders["data_iterator, 64 devices"] = lambda: _per_device(64)
    yield (work := harness.race("Scaling", loaders, BATCH, setting))
    for way in ("load", "data_iterator") if jax.local_device_count() >= 64 else ():
        slower = work.ratios(f"{way}, 8 devices", f"{way}, 64 devices")
        yield Target(f"Step time from 8 to 64 devices: {way}", slower, at_most=8)
    yield Target("Step time with 10 times the samples", work.ratios(few, many), at_most=1.1)
    growth = [_growth_in_batches(samples, 5 if setting.toy else 200) for _ in range(setting.rounds)]
    yield Target("Memory added by 10 times the steps, in batches", growth, at_most=2)
