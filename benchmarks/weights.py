"""Peak memory while pretrained weights become sharded state, on eight CPU devices.

CPU devices keep their arrays in the process's memory, so its peak covers all of them and the host.
"""

import functools
import gc
import json
import os
import pathlib
import re
import subprocess
import sys
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import dali_jax_sharding as djs

Peaks = dict[str, dict[str, list[float]]]
"""For each source of the weights and each contender, the MiB of every round."""


def peaks(mebibytes: int, rounds: int) -> Peaks:
    """Measures one array of that size, in a new process whose freed memory leaves it at once."""
    settings = {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "8",
        "MALLOC_MMAP_THRESHOLD_": "65536",
    }
    output = subprocess.check_output(
        [sys.executable, "-m", "benchmarks.weights", str(mebibytes), str(rounds)],
        cwd=pathlib.Path(__file__).parent.parent,
        env=os.environ | settings,
        timeout=240,
    )
    return json.loads(output)


def _peak_of(work: Callable[[], object]) -> float:
    def read(key: str) -> float:
        status = pathlib.Path("/proc/self/status").read_text()
        return int(re.findall(rf"{key}:\s+(\d+)", status)[0]) / 1024

    gc.collect()
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    before = read("VmRSS")
    _result = jax.block_until_ready(work())
    return read("VmHWM") - before


def _measure(mebibytes: int, rounds: int) -> Peaks:
    mesh = Mesh(np.reshape(jax.devices(), (4, 2)), ("data", "model"))
    final = NamedSharding(mesh, P("data", "model"))
    contenders = {
        "init_state": lambda w: djs.init_state(lambda w: w, w, mesh=mesh, rules=[("", final.spec)]),
        "device_put": lambda w: jax.device_put(w, final),
    }
    sources = {
        "NumPy": None,
        "one device": jax.devices()[3],
        "another sharding": NamedSharding(mesh, P(None, "data")),
    }
    found: Peaks = {source: {who: [] for who in contenders} for source in sources}
    for size in [1, *[mebibytes] * rounds]:  # the small one starts the compiler and the threads
        for source, place in sources.items():
            for who, load in contenders.items():
                weights = np.ones((size * 64, 4096), np.float32)
                given = jax.device_put(weights, place).block_until_ready() if place else weights
                peak = _peak_of(functools.partial(load, given))
                found[source][who] += [peak] if size > 1 else []
    return found


if __name__ == "__main__":
    print(json.dumps(_measure(*map(int, sys.argv[1:]))))
