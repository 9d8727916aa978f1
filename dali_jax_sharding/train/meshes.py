"""Finds the mesh of a step's arguments, and puts unplaced state on it."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from dali_jax_sharding._util import compat


def common_mesh(given: Mesh | None, leaves: Iterable[tuple[str, Any]]) -> Mesh | None:
    """Returns the one mesh that the named leaves are on, else the one that `set_mesh` set."""
    mesh, witness = given, "the mesh argument"
    for name, leaf in leaves:
        sharding = getattr(leaf, "sharding", None)
        if not isinstance(sharding, NamedSharding) or not isinstance(sharding.mesh, Mesh):
            continue
        if mesh is None:
            mesh, witness = sharding.mesh, repr(name)
        elif sharding.mesh != mesh:
            raise ValueError(
                f"{name!r} is on {_describe(sharding.mesh)}, but {witness} is on "
                f"{_describe(mesh)}; build the state and the batches on one mesh"
            )
    return compat.context_mesh() if mesh is None else mesh


def _describe(mesh: Mesh) -> str:
    types = "/".join(dict.fromkeys(kind.name for kind in mesh.axis_types))
    return f"the {types} mesh {dict(mesh.shape)} of devices {mesh.device_ids.ravel().tolist()}"


def is_placed(leaf: Any) -> bool:
    """Says whether a leaf has a sharding to keep. Being on a single device does not count."""
    sharding = getattr(leaf, "sharding", None)
    if isinstance(sharding, NamedSharding):
        return isinstance(sharding.mesh, Mesh)
    return sharding is not None and len(sharding.device_set) > 1


def place(leaves: Sequence[Any], shardings: Sequence[Any]) -> list[Any]:
    """Puts each leaf that has a sharding in `shardings` there."""
    placed = []
    for leaf, sharding in zip(leaves, shardings, strict=True):
        if sharding is None:
            placed.append(leaf)
        elif isinstance(leaf, jax.ShapeDtypeStruct):
            placed.append(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding))
        else:
            placed.append(_put(leaf, sharding))
    return placed


def _put(leaf: Any, sharding: NamedSharding) -> jax.Array:
    if not isinstance(leaf, jax.Array) or jax.typeof(leaf).weak_type:
        # A weak type would become a strong one in the first step, and compile it twice.
        leaf = np.array(leaf, jax.dtypes.result_type(leaf))
    if sharding.is_fully_addressable:
        return jax.device_put(leaf, sharding)
    with compat.without_mesh():
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            data = _put(jax.random.key_data(leaf), sharding)
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
        # Across processes `device_put` also checks that they all hold the same value.
        return jax.device_put(np.asarray(leaf), sharding)
