"""What each process of the job in `test_pretrained.py` runs."""

import re

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import dali_jax_sharding as djs
from tests.distributed.workers import main
from tests.helpers import ROOT, mesh


def job():
    w = np.arange(2**14, dtype=np.float32).reshape(256, 64)
    sources = {
        "NumPy": w,
        "one": jax.device_put(w, jax.local_devices()[1]),
        "local": jax.device_put(w, NamedSharding(Mesh(jax.local_devices(), ("x",)), P("x"))),
        "global": jax.device_put(w, NamedSharding(mesh(4, 2), P(None, "data"))),
    }
    state = djs.init_state(lambda s: s, sources, mesh=mesh(4, 2), rules=[("", P("data", "model"))])
    right = {
        name: all(np.array_equal(s.data, w[s.index]) for s in array.addressable_shards)
        for name, array in state.items()
    }
    guide = {}
    page = (ROOT / "docs" / "from-pmap.md").read_text()
    exec("".join(re.findall(r"^```python\n(.*?)^```", page, re.S | re.M)[:3]), guide)  # pmap, jit
    losses = {form: list(map(float, guide[f"with_{form}"])) for form in ("pmap", "jit")}
    return {"weights": right, **losses}


if __name__ == "__main__":
    main({"job": job})
