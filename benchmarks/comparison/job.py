"""A job of two real processes on this machine, which saves a state of `load` in mid-epoch.

The peers need no such thing: each of their processes has an iterator that knows nothing of the
others, so two iterators in one process do the same.
"""

import contextlib
import json
import os
import pathlib
import socket
import subprocess
import sys
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

import dali_jax_sharding as djs

SIZE, BATCH, PROCESSES = 96, 16, 2
SAVED_AFTER = 2
"""The batches that are delivered before the state is saved."""
_MOST_SECONDS = 120


def shuffled(size: int = SIZE) -> Any:
    """Loads numbers onto one device for each process."""
    mesh = jax.sharding.Mesh(jax.devices()[: jax.process_count()], "data")
    rows = jax.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))
    return djs.load({"id": np.arange(size)}, batch_size=BATCH, sharding=rows, shuffle=True)


def run(folder: pathlib.Path) -> tuple[list[list[int]], dict[str, Any]]:
    """Gives all global batches of the job's epoch, and the state that it saved on the way."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    result = folder / "job.json"
    with contextlib.ExitStack() as stack:
        children = []
        for rank in range(PROCESSES):
            command = [sys.executable, "-m", __name__, address, str(rank), str(result)]
            environment = {**os.environ, "JAX_NUM_CPU_DEVICES": "1"}
            child = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
            children.append(stack.enter_context(child))
            stack.callback(child.kill)
        if any(child.wait(_MOST_SECONDS) for child in children):
            raise RuntimeError("a process of the job failed")
    return tuple(json.loads(result.read_text()))


def _work(address: str, rank: int, result: pathlib.Path) -> None:
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    options = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
    jax.distributed.initialize(address, PROCESSES, rank, **options)
    delivered, states = [], []
    with shuffled() as batches:
        for batch in batches:
            delivered.append(multihost_utils.process_allgather(batch["id"], tiled=True).tolist())
            states.append(batches.get_state())
    if rank == 0:
        result.write_text(json.dumps([delivered, states[SAVED_AFTER - 1]]))


if __name__ == "__main__":
    _work(sys.argv[1], int(sys.argv[2]), pathlib.Path(sys.argv[3]))
