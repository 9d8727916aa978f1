"""JPEG training from tar shards over HTTP: what 20 ms of latency costs."""

import contextlib
import subprocess
import sys
import tarfile
from collections.abc import Callable, Iterator
from typing import Any

import dali_jax_sharding as djs
from benchmarks import harness
from benchmarks.harness import OURS, Loader, Result, Setting, Target, endless

BATCH, SHARDS = 64, 4
NEAR, FAR = f"{OURS} (no latency)", f"{OURS} (20 ms)"


@contextlib.contextmanager
def served(folder: str, latency: float) -> Iterator[str]:
    """Runs the tests' server in a process of its own, so that it does not share the GIL."""
    command = [sys.executable, "-m", "tests.object_server", folder, str(latency)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        yield server.stdout.readline().decode().strip()


def last_byte(sample: dict[str, Any]) -> dict[str, Any]:
    return {"byte": sample["jpg"][-1]}


def run(setting: Setting) -> Iterator[Result]:
    (folder := setting.scratch / "remote").mkdir()
    for shard in range(SHARDS):
        with tarfile.open(folder / f"{shard}.tar", "w", dereference=True) as tar:
            for i in range(shard, len(setting.files), SHARDS):
                tar.add(setting.files[i], f"{i:05}.jpg")

    def loader(url: str, transform: Callable[..., Any]) -> Loader:
        shards = djs.WebDataset(f"{url}/{{0..{SHARDS - 1}}}.tar", index_dir=folder / "index")
        options = {"batch_size": BATCH, "sharding": harness.rows_on(8), "shuffle": djs.runs(16)}
        return lambda: endless(djs.load(shards, transform, **options))

    train = djs.random_resized_crop(224, field="jpg")
    with served(str(folder), 0) as near, served(str(folder), 0.02) as far:
        training, reading = (
            harness.race(name, {NEAR: loader(near, work), FAR: loader(far, work)}, BATCH, setting)
            for name, work in [
                ("JPEG shards over HTTP", train),
                ("The same, not decoded", last_byte),
            ]
        )
    yield from (training, reading)
    yield Target("HTTP: 20 ms of latency against none", training.ratios(FAR, NEAR), 0.9)
