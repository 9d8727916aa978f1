"""What the iterator adds to its pipelines."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from nvidia.dali import fn, types

import dali_jax_sharding as djs
from benchmarks import harness, jpeg, peers
from benchmarks.harness import OURS, Result, Setting, Target, endless
from dali_jax_sharding._util import compat
from dali_jax_sharding.dali import private

BARE = "bare pipelines"
PUBLIC = "bare pipelines, with DALI's check of each call"
LEAST = "bare pipelines and one transfer for each output"
NAMES = ["image", "label"]


def _constant(side: int) -> Callable[..., Any]:
    """A pipeline that does next to nothing, so that the hand-off is all there is to see."""

    def define(shard_id: int, num_shards: int) -> Any:
        device = "gpu" if djs.decoder_device() == "mixed" else "cpu"
        image = types.Constant(np.full((side, side, 3), shard_id, np.uint8), device=device)
        return image, fn.random.coin_flip()

    return define


def _bare(pipelines: list[Any], *, checked: bool = False) -> Iterator[Any]:
    """Drives pipelines with the very calls that the library makes, and hands nothing to JAX.

    With `checked`, DALI's test of which API is in use stays on, as it would in a user's own loop.
    """
    for pipeline in pipelines:
        pipeline.build()
        if not checked:
            private.take_over(pipeline)
        pipeline.schedule_run()
    while True:
        outputs = []
        for pipeline in pipelines:
            outputs.append(pipeline.share_outputs())
            pipeline.release_outputs()
            pipeline.schedule_run()
        yield outputs


def _least_hand_off(pipelines: list[Any], sharding: Any) -> Iterator[Any]:
    """The ceiling for any iterator: JAX's cheapest transfer, with no check, state or thread."""
    devices, makers = list(sharding.mesh.devices.flat), []
    for outputs in _bare(pipelines):
        blocks = [[np.asarray(x.as_tensor()) for x in each] for each in zip(*outputs, strict=True)]
        makers = makers or [
            compat.maker_of_arrays_like(jax.device_put(np.concatenate(each), sharding), devices)
            for each in blocks
        ]
        yield [make(each) for make, each in zip(makers, blocks, strict=True)]


def _dropped(steps: Iterator[Any]) -> Iterator[None]:
    """Keeps DALI's outputs from the harness, which would spend time looking for arrays in them."""
    return (None for _ in steps)


def _contenders(define: Any, devices: int, *, idle: bool) -> dict[str, harness.Loader]:
    sharding = harness.rows_on(devices)
    build = functools.partial(peers.device_pipelines, define, jpeg.BATCH, sharding)
    loaders = {
        OURS: lambda: endless(djs.ShardedIterator(build(), NAMES, sharding=sharding)),
        BARE: lambda: _dropped(_bare(build())),
        peers.NVIDIA: lambda: peers.nvidia(build(), NAMES, sharding),
    }
    if idle:
        loaders[PUBLIC] = lambda: _dropped(_bare(build(), checked=True))
    if idle and jax.default_backend() == "cpu":
        loaders[LEAST] = lambda: _least_hand_off(build(), sharding)
    return loaders


def _waiting(loader: harness.Loader, step_seconds: float, steps: int) -> float:
    """The consumer sleeps, as a host does while its accelerator works."""
    with contextlib.closing(loader()) as batches:
        waits = []
        for _ in range(5 + steps):
            asked = time.perf_counter()
            batch = next(batches)
            waits.append(time.perf_counter() - asked)
            jax.block_until_ready(batch)
            del batch  # freeing it is the consumer's time
            time.sleep(step_seconds)
    return 100 * sum(waits[5:]) / (sum(waits[5:]) + steps * step_seconds)


def run(setting: Setting) -> Iterator[Result]:
    quick = dataclasses.replace(setting, seconds=setting.seconds / 6)  # for steps of a millisecond
    setting = dataclasses.replace(setting, seconds=setting.seconds / 1.5)
    loaders = _contenders(jpeg.reader_pipeline(setting), 4, idle=False)
    work = harness.race("The same JPEG pipelines", loaders, jpeg.BATCH, setting)
    yield from (work, Target("Against bare pipelines: JPEG", work.ratios(OURS, BARE), 0.95))

    step_seconds = 1.2 * jpeg.BATCH / work.median(BARE)
    steps = max(2, round(2 * setting.seconds / step_seconds))
    waits = [_waiting(loaders[OURS], step_seconds, steps) for _ in range(setting.rounds)]
    yield Target("Per cent of time in next(), consumer 20% slower", waits, at_most=2)

    for side in (8, 224):
        name = f"{side}x{side}"
        loaders = _contenders(_constant(side), 8, idle=True)
        work = harness.race(f"Idle {name} pipelines, 8 devices", loaders, jpeg.BATCH, quick)
        yield from (
            work,
            Target(f"Against bare pipelines: idle {name}", work.ratios(OURS, BARE), 0.8),
        )
        ours, bare, theirs = (1 / np.array(work.values[k]) for k in (OURS, BARE, peers.NVIDIA))
        added = (ours - bare) / (theirs - bare)
        yield Target(f"Hand-off time against NVIDIA's: {name}", added.tolist(), at_most=0.5)
