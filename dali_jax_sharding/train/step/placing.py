"""Finds the mesh of a step's arguments, and puts unplaced state on it."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from dali_jax_sharding._util import compat
from dali_jax_sharding.train import specs
from dali_jax_sharding.train.moments import Inheritance
from dali_jax_sharding.train.shardings import leaf_shardings
from dali_jax_sharding.train.trees import PyTree


def common_mesh(given: Mesh | None, leaves: Iterable[tuple[str, object]]) -> Mesh | None:
    """Returns the mesh of a step: `given`, else that of the leaves, else that of `jax.set_mesh`.

    Raises a `ValueError` with the leaves' names if they, or `given`, are not all on one mesh.
    """
    mesh, source = given, "the mesh argument"
    for name, leaf in leaves:
        sharding = getattr(leaf, "sharding", None)
        if not isinstance(sharding, NamedSharding) or not isinstance(sharding.mesh, Mesh):
            continue  # on no mesh, or on an abstract one, which has no devices
        if mesh is None:
            mesh, source = sharding.mesh, repr(name)
        elif sharding.mesh != mesh:
            raise ValueError(
                f"{name!r} is on {_describe(sharding.mesh)}, but {source} is on "
                f"{_describe(mesh)}; build the state and the batches on one mesh"
            )
    return compat.context_mesh() if mesh is None else mesh


def _describe(mesh: Mesh) -> str:
    types = "/".join(dict.fromkeys(kind.name for kind in mesh.axis_types))
    return f"the {types} mesh {dict(mesh.shape)} of devices {mesh.device_ids.ravel().tolist()}"


def is_placed(leaf: object) -> bool:
    """Says whether a leaf has a sharding to keep.

    Being on a single device does not count, since that is where JAX puts an array by default.
    """
    sharding = getattr(leaf, "sharding", None)
    if isinstance(sharding, NamedSharding):
        return isinstance(sharding.mesh, Mesh)
    return sharding is not None and len(sharding.device_set) > 1


def default_shardings(states: PyTree, mesh: Mesh) -> list[NamedSharding | None]:
    """Says where each leaf goes if it is unplaced. A moment follows a parameter that is placed."""
    own = [specs.spec_on(mesh, leaf) for leaf in jax.tree.leaves(states)]
    inheritances = [None if spec is None else Inheritance(spec) for spec in own]
    return leaf_shardings(states, mesh, (), inheritances=inheritances)


def place(leaves: Sequence[Any], shardings: Sequence[NamedSharding | None]) -> list[Any]:
    """Gives each leaf its sharding, or leaves it alone where that is None."""
    placed = []
    for leaf, sharding in zip(leaves, shardings, strict=True):
        if sharding is None:
            placed.append(leaf)
        elif isinstance(leaf, jax.ShapeDtypeStruct):  # from `lower`
            placed.append(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding))
        else:
            placed.append(_put(leaf, sharding))
    return placed


def _put(leaf: Any, sharding: NamedSharding) -> jax.Array:
    if not isinstance(leaf, jax.Array) or jax.typeof(leaf).weak_type:
        # A Python number is weakly typed, and would come back from the first step with a strong
        # type. The second step would then compile again.
        leaf = np.array(leaf, jax.dtypes.result_type(leaf))
    if sharding.is_fully_addressable:
        return jax.device_put(leaf, sharding)
    # The mesh spans processes, so the value goes through NumPy, which cannot hold a typed key.
    with compat.without_mesh():
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            data = _put(jax.random.key_data(leaf), sharding)
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
        # Across processes `device_put` also checks that they all hold the same value.
        return jax.device_put(np.asarray(leaf), sharding)
