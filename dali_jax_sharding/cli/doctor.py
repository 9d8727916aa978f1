"""`doctor`: versions, devices, and a self-test of the hand-off to each device."""

import argparse
import contextlib
import importlib.metadata
import json
import platform
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from nvidia import dali
from nvidia.dali import fn

from dali_jax_sharding import __version__
from dali_jax_sharding.cli import inputs
from dali_jax_sharding.cli.output import columns
from dali_jax_sharding.dali import private
from dali_jax_sharding.entry_points.data_iterator import data_iterator, decoder_device

_STEPS, _ROWS, _WIDTH = 6, 4, 2**14


def _versions() -> dict[str, str]:
    versions = {
        "dali_jax_sharding": __version__,
        "python": platform.python_version(),
        "dali": dali.__version__,
    }
    for name in ("jax", "jaxlib", "numpy", "flax", "orbax-checkpoint", "opencv-python-headless"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def _hand_off(placement: dict[str, Any], *, copies: bool, exec_dynamic: bool = True) -> str | None:
    """Sends numbered values through real pipelines. Returns what is wrong, if anything is."""
    devices = jax.local_devices()
    count = len(devices)
    numbers = np.arange(_STEPS * count * _ROWS * _WIDTH, dtype=np.int32)
    values = numbers.reshape(_STEPS, count, _ROWS, _WIDTH)

    def define(shard_id: int) -> dict[str, Any]:
        block = fn.external_source(lambda step: values[step % _STEPS, shard_id])
        return {"x": (block.gpu() if decoder_device() == "mixed" else block) + 1}

    make: Callable[..., Any] = data_iterator(define, size=_STEPS * count * _ROWS, **placement)
    with make(batch_size=count * _ROWS, num_shards=count, exec_dynamic=exec_dynamic) as batches:
        held = [batch["x"] for batch in batches]  # all held, so that a reused buffer shows
        table = batches.describe()
    for step, array in enumerate(held):
        expected = (values[step] + 1).reshape(array.shape)
        if array.devices() != set(devices):
            return f"step {step} is on {array.devices()}"
        for shard in array.addressable_shards:
            if not np.array_equal(shard.data, expected[shard.index]):
                return f"step {step} has wrong values on {shard.device}"
    if not copies and "copy (" in table:
        return f"a block was copied: {table.splitlines()[0]}"
    return None


def _self_test() -> dict[str, str | None]:
    rows = inputs.over_local_devices()
    tests: dict[str, Callable[[], str | None]] = {
        "sharded rows, no copy": lambda: _hand_off({"sharding": rows}, copies=False),
        "pmap stack, no copy": lambda: _hand_off({"devices": jax.local_devices()}, copies=False),
        "replicated rows": lambda: _hand_off(
            {"sharding": NamedSharding(rows.mesh, PartitionSpec())}, copies=True
        ),
        "executor that reuses buffers": lambda: _hand_off(
            {"sharding": rows}, copies=True, exec_dynamic=False
        ),
    }
    problems = {}
    for name, test in tests.items():
        try:
            problems[name] = test()
        except Exception as error:  # a check that raises has failed, and the others still run
            problems[name] = " ".join(f"{type(error).__name__}: {error}".split())
    return problems


def run(options: argparse.Namespace) -> int:
    devices = jax.local_devices()
    gpus = {
        "jax": sorted(device.local_hardware_id for device in devices if device.platform == "gpu"),
        "dali": list(range(private.gpu_count())),
    }
    mismatch = (
        f"JAX sees GPUs {gpus['jax']} and DALI sees {gpus['dali']}; install both for this "
        "machine's CUDA, and choose GPUs with CUDA_VISIBLE_DEVICES"
    )
    problems = {"same GPUs": mismatch if gpus["jax"] != gpus["dali"] else None, **_self_test()}
    versions = _versions()
    named = {f"{device.platform}:{device.id}": device.device_kind for device in devices}
    path = "GPU (DLPack)" if gpus["jax"] else "host"
    passed = not any(problems.values())
    if options.json:
        checks = [{"name": name, "ok": not why, "problem": why} for name, why in problems.items()]
        found = {"versions": versions, "devices": named, "gpus": gpus, "path": path}
        print(json.dumps({**found, "checks": checks, "ok": passed}))
    else:
        print("Versions\n" + columns(versions.items()))
        print("Devices\n" + columns(named.items()))
        print(f"GPUs\n{columns((who, seen or 'none') for who, seen in gpus.items())}")
        print(f"Checks of values, placement and copies, by the {path} path")
        print(columns((name, f"FAILED: {why}" if why else "ok") for name, why in problems.items()))
    return int(not passed)
