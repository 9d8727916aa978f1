"""Conversions between global arrays and the stacks that `jax.pmap` uses, all on the devices.

A stack is an `(n, ...)` array whose slice i is on device i. The obvious conversions, a `reshape`
or a `device_put`, may go through the host or give a sharding that `pmap` must transfer.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from dali_jax_sharding._util import compat, stacks
from dali_jax_sharding._util.compat import Device
from dali_jax_sharding.train import nnx_state, trees
from dali_jax_sharding.train.skeleton import Skeleton
from dali_jax_sharding.train.trees import PyTree


def to_pmap(tree: PyTree, devices: Sequence[Device] | None = None) -> PyTree:
    """Splits each `(B, ...)` array into a stack `(n, B / n, ...)`, one slice per device.

    `devices` defaults to the local ones, as in `jax.pmap`.

    Examples:
        >>> import jax, numpy as np, dali_jax_sharding as djs
        >>> djs.to_pmap({"x": np.zeros((8, 3))}, jax.devices()[:4])["x"].shape
        (4, 2, 3)
    """
    stacked = _stack_sharding(devices)
    count = len(stacked.device_set)

    def split(name: str, leaf: Any) -> jax.Array:
        if not np.ndim(leaf) or len(leaf) % count:
            raise ValueError(
                f"{name} of shape {np.shape(leaf)} does not split among {count} devices; its "
                "first axis must be a multiple of that, or use replicate"
            )
        shape = (count, len(leaf) // count, *leaf.shape[1:])
        return _reshaper(shape, stacked)(_move(leaf, stacked))

    return _map(split, tree)


def from_pmap(tree: PyTree, sharding: Sharding | None = None) -> PyTree:
    """Joins each stack `(n, b, ...)` into a global `(n * b, ...)` array.

    By default the rows stay on the devices that have them. With a `sharding` they move there,
    and its spec is cut to each array's rank.

    Examples:
        >>> import jax, numpy as np, dali_jax_sharding as djs
        >>> stack = jax.pmap(lambda x: 2 * x)(np.array([[0, 1], [2, 3]]))
        >>> djs.from_pmap(stack).tolist()
        [0, 2, 4, 6]
    """

    def join(name: str, leaf: Any) -> jax.Array:
        _require_stack(name, leaf)
        leaf = jnp.asarray(leaf)
        shape = (len(leaf) * leaf.shape[1], *leaf.shape[2:]) if leaf.ndim > 1 else leaf.shape
        shards = sorted(leaf.addressable_shards, key=lambda s: compat.shard_rows(s, leaf)[0])
        rows = stacks.stack_sharding([shard.device for shard in shards])
        if all(compat.shard_rows(s, leaf) == range(i, i + 1) for i, s in enumerate(shards)):
            # Each device has one slice, which becomes its rows without leaving it.
            slices = [s.data.reshape(shape[0] // len(shards), *shape[1:]) for s in shards]
            joined: jax.Array = jax.make_array_from_single_device_arrays(shape, rows, slices)
        else:
            joined = _whole(leaf).reshape(shape)
        return (
            joined if sharding is None else _move(joined, compat.fit_to_rank(sharding, len(shape)))
        )

    return _map(join, tree)


def replicate(tree: PyTree, devices: Sequence[Device] | None = None) -> PyTree:
    """Stacks a copy of each array on every device, as `jax.pmap` takes model state.

    `devices` defaults to the local ones, as in `jax.pmap`.

    Examples:
        >>> import jax, numpy as np, dali_jax_sharding as djs
        >>> djs.replicate({"w": np.array([1, 2])}, jax.devices()[:3])["w"].tolist()
        [[1, 2], [1, 2], [1, 2]]
    """
    stacked = _stack_sharding(devices)
    everywhere = NamedSharding(stacked.mesh, PartitionSpec())

    def copy(name: str, leaf: Any) -> jax.Array:
        shape = (len(stacked.device_set), *np.shape(leaf))
        if isinstance(leaf, jax.Array) and leaf.is_fully_replicated:
            leaf = leaf.addressable_data(0)  # this also works if the array spans processes
        return _broadcaster(shape, stacked)(_move(leaf, everywhere))

    return _map(copy, tree)


def unreplicate(tree: PyTree) -> PyTree:
    """Takes the first slice of each stack, on the device that has it.

    Examples:
        >>> import numpy as np, dali_jax_sharding as djs
        >>> state = djs.replicate({"w": np.array([1, 2])})
        >>> djs.unreplicate(state)["w"].tolist()
        [1, 2]
    """

    def first(name: str, leaf: Any) -> Any:
        _require_stack(name, leaf)
        if not isinstance(leaf, jax.Array):
            return leaf[0]
        shard = min(leaf.addressable_shards, key=lambda s: compat.shard_rows(s, leaf)[0])
        if compat.shard_lacks_stack_axis(shard, leaf):
            return shard.data.copy()  # the result must outlive a stack that is donated
        data = shard.data if shard.data.shape[1:] == leaf.shape[1:] else _whole(leaf)
        return _first_slice(data)

    return _map(first, tree)


def _map(convert: Callable[[str, Any], Any], tree: PyTree) -> PyTree:
    """Calls `convert(name, leaf)` on the arrays and numbers of a tree, and keeps the rest."""
    skeleton = Skeleton.of(tree)
    named = skeleton.select(trees.named_leaves(tree))
    with compat.without_mesh():
        arrays = [convert(trees.join(keys) or "the array", leaf) for keys, leaf in named]
    return nnx_state.restore_sharing(tree, skeleton.fill(arrays))


def _stack_sharding(devices: Sequence[Device] | None) -> NamedSharding:
    return stacks.stack_sharding(jax.local_devices() if devices is None else devices)


def _require_stack(name: str, leaf: Any) -> None:
    if not np.ndim(leaf):
        raise ValueError(f"{name} is a scalar, not a stack with one slice per device")


def _move(leaf: Any, sharding: Sharding) -> jax.Array:
    """Gives an array another sharding, without going through the host.

    `device_put` alone would fetch a sharded array to cut it differently. On the same devices, a
    jitted identity does the work instead. For other devices, the array is first gathered onto one.
    """
    if not isinstance(leaf, jax.Array):
        return jax.device_put(np.array(leaf, jax.dtypes.result_type(leaf)), sharding)
    if not leaf.is_fully_addressable:
        raise ValueError("pmap stacks are local, but this array spans several processes")
    own = leaf.sharding
    if own.is_equivalent_to(sharding, leaf.ndim):
        return jax.device_put(leaf, sharding)
    if isinstance(own, NamedSharding) and isinstance(sharding, NamedSharding):
        own_mesh: Any = own.mesh
        mesh: Any = sharding.mesh
        if list(own_mesh.devices.flat) == list(mesh.devices.flat):
            # Either mesh may have Explicit axes. With Auto ones, the compiler is free to reshard.
            source = jax.device_put(leaf, _on_auto_axes(own))
            moved = _reshaper(leaf.shape, _on_auto_axes(sharding))(source)
            return jax.device_put(moved, sharding)
    return jax.device_put(_whole(leaf), sharding)


def _on_auto_axes(sharding: NamedSharding) -> NamedSharding:
    mesh: Any = sharding.mesh
    return NamedSharding(jax.sharding.Mesh(mesh.devices, mesh.axis_names), sharding.spec)


def _whole(leaf: jax.Array) -> jax.Array:
    """Gathers an array onto one of its devices."""
    if not leaf.is_fully_replicated:
        mesh = getattr(leaf.sharding, "mesh", None)
        if mesh is None:  # not a `NamedSharding`; any mesh of its devices will do
            mesh = stacks.stack_sharding([shard.device for shard in leaf.addressable_shards]).mesh
        leaf = _reshaper(leaf.shape, NamedSharding(mesh, PartitionSpec()))(leaf)
    return leaf.addressable_data(0)


# `jit` caches by function, so without these caches each new lambda would compile again.
@functools.lru_cache(256)
def _reshaper(shape: tuple[int, ...], sharding: Sharding) -> Callable[[Any], jax.Array]:
    return jax.jit(lambda array: array.reshape(shape), out_shardings=sharding)


@functools.lru_cache(256)
def _broadcaster(shape: tuple[int, ...], sharding: Sharding) -> Callable[[Any], jax.Array]:
    return jax.jit(lambda array: jnp.broadcast_to(array, shape), out_shardings=sharding)


@jax.jit
def _first_slice(array: jax.Array) -> jax.Array:
    return array[0]
