"""How time and memory grow with devices, fields, samples and steps."""

import contextlib
import dataclasses
import functools
import gc
import itertools
import os
import pathlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from nvidia.dali import fn

import dali_jax_sharding as djs
from benchmarks import harness
from benchmarks.harness import Result, Setting, Target, endless

BATCH, ROW = 256, (32, 32, 3)
FIELDS, FIELD_WIDTH = 4, 16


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


def _with_fields(way: str, fields: int) -> Iterator[Any]:
    """Loads narrow fields, so that the time is that of handling each and not of moving memory."""
    columns = {f"field{i}": np.ones((8 * BATCH, FIELD_WIDTH), np.float32) for i in range(fields)}
    sharding = harness.rows_on(8)
    if way == "data_iterator":
        block = [column[: BATCH // sharding.num_devices] for column in columns.values()]

        def define(shard_id: int) -> dict[str, Any]:
            outputs = fn.external_source(lambda step: block, num_outputs=fields)
            return dict(zip(columns, outputs, strict=True))

        return endless(djs.data_iterator(define, sharding=sharding)(batch_size=BATCH))

    def copy(sample: dict[str, Any]) -> dict[str, Any]:
        return {name: fn.copy(node) for name, node in sample.items()}

    transform = copy if way == "load with a transform" else None
    return endless(djs.load(columns, transform, batch_size=BATCH, sharding=sharding, shuffle=True))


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
    most = len(harness.devices(256))
    if most > 8:
        loaders[f"load, {most} devices"] = lambda: _load(samples, most)
        loaders["data_iterator, 8 devices"] = lambda: _per_device(8)
        loaders[f"data_iterator, {most} devices"] = lambda: _per_device(most)
    ways = ("data_iterator", "load", "load with a transform")
    for way, fields in itertools.product(ways, (FIELDS, 10 * FIELDS)):
        loaders[f"{way}, {fields} fields"] = functools.partial(_with_fields, way, fields)
    quick = dataclasses.replace(setting, seconds=setting.seconds / 6)
    yield (work := harness.race("Scaling", loaders, BATCH, quick))
    for way in ("load", "data_iterator") if most > 8 else ():
        slower = work.ratios(f"{way}, 8 devices", f"{way}, {most} devices")
        yield Target(f"Step time from 8 to {most} devices: {way}", slower, at_most=most / 8)
    for way in ways:
        slower = work.ratios(f"{way}, {FIELDS} fields", f"{way}, {10 * FIELDS} fields")
        yield Target(f"Step time with 10 times the fields: {way}", slower, at_most=10)
    yield Target("Step time with 10 times the samples", work.ratios(few, many), at_most=1.1)
    growth = [_growth_in_batches(samples, 5 if setting.toy else 100) for _ in range(setting.rounds)]
    yield Target("Memory added by 10 times the steps, in batches", growth, at_most=2)
