"""`describe_state`: a table of where a state's memory goes."""

import math
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from dali_jax_sharding._util import text_table
from dali_jax_sharding.train import nnx_state, trees
from dali_jax_sharding.train.skeleton import Skeleton
from dali_jax_sharding.train.trees import PyTree


def describe_state(state: PyTree) -> str:
    """Returns a table of a state's arrays, with their specs and bytes per device, and the total.

    It takes any state that `jit_step` does, or the shapes from `init_state(abstract=True)`, and
    reads no values. A variable that NNX objects share is listed once. An array that is on no mesh
    counts in full.

    Examples:
        >>> import jax, numpy as np, dali_jax_sharding as djs
        >>> mesh = jax.sharding.Mesh(jax.devices()[:4], ("data",))
        >>> def init():
        ...     return {"w": jax.numpy.zeros((1024, 64)), "b": jax.numpy.zeros(64)}
        >>> shapes = djs.init_state(init, mesh=mesh, rules=[djs.fsdp("data")], abstract=True)
        >>> print(djs.describe_state(shapes))
        leaf   shape       dtype    spec             bytes per device
        b      (64,)       float32  P()                           256
        w      (1024, 64)  float32  P('data', None)            65,536
        total                                                  65,792
    """
    _, (pure,) = nnx_state.split([state], nnx_state.positions_in([state]))
    rows = [("leaf", "shape", "dtype", "spec", "bytes per device")]
    total = 0
    for keys, leaf in Skeleton.of(pure).select(trees.named_leaves(pure)):
        shape, sharding = np.shape(leaf), getattr(leaf, "sharding", None)
        dtype: Any = leaf.dtype if trees.is_array(leaf) else type(leaf)
        dtype = jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)
        size = math.prod(sharding.shard_shape(shape) if sharding else shape) * dtype.itemsize
        total += size
        rows.append((trees.join(keys) or "state", str(shape), str(dtype), _spec(leaf), f"{size:,}"))
    rows.append(("total", "", "", "", f"{total:,}"))
    digits = max(len(row[-1]) for row in rows)
    return "\n".join(text_table.aligned([(*row[:-1], row[-1].rjust(digits)) for row in rows]))


def _spec(leaf: Any) -> str:
    sharding = getattr(leaf, "sharding", None)
    if isinstance(sharding, NamedSharding):
        # It is spelled out, since JAX's releases print it differently.
        return f"P({', '.join(map(repr, sharding.spec))})"
    if sharding is None:
        return "unplaced"
    return "one device" if len(sharding.device_set) == 1 else type(sharding).__name__
