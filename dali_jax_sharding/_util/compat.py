"""Every difference between JAX releases, and every use of JAX's private modules."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import jax
from jax._src import distributed
from jax._src import mesh as mesh_lib
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

# jaxlib's device class has no stubs that hold across releases.
Device = Any


def _first(*candidates: str) -> Any:
    """Returns the first of the dotted names that this JAX has."""
    for candidate in candidates:
        module, _, name = candidate.rpartition(".")
        with contextlib.suppress(ImportError, AttributeError):
            return getattr(importlib.import_module(module), name)
    raise ImportError(f"JAX {jax.__version__} has none of {candidates}; use JAX 0.6.2 or later")


enable_x64 = _first("jax.enable_x64", "jax.experimental.enable_x64")
reshard = _first("jax.sharding.reshard", "jax.experimental.shard.reshard")
single_device_sharding = _first(
    "jax.sharding.make_single_device_sharding", "jax.sharding.SingleDeviceSharding"
)


def x64_enabled() -> bool:
    """Says whether this thread has 64-bit types."""
    return jax.dtypes.canonicalize_dtype("int64") == "int64"


@contextlib.contextmanager
def use_mesh(mesh: Mesh | None) -> Iterator[None]:
    """Sets this thread's mesh for a while. None clears it."""
    if hasattr(jax, "set_mesh"):
        with jax.set_mesh(mesh):
            yield
    else:
        set_mesh = _first("jax.sharding.set_mesh")
        previous = set_mesh(mesh)
        try:
            yield
        finally:
            set_mesh(previous)


@contextlib.contextmanager
def use_mesh_in_trace(mesh: Mesh) -> Iterator[None]:
    """Gives bare `PartitionSpec`s their mesh inside `jit`, where `set_mesh` is not allowed."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mesh_lib.use_abstract_mesh(mesh.abstract_mesh))
        if not hasattr(jax, "set_mesh"):  # these releases ignore an abstract mesh on its own
            stack.enter_context(_first("jax._src.sharding_impls._internal_use_concrete_mesh")(mesh))
        yield


def context_mesh() -> Mesh | None:
    """Returns the mesh that `jax.set_mesh` set on this thread."""
    mesh = mesh_lib.get_concrete_mesh()
    return None if mesh is None or mesh.empty else mesh


def without_mesh() -> contextlib.AbstractContextManager[None]:
    """Clears this thread's mesh, under which operations on one device's array raise."""
    return contextlib.nullcontext() if context_mesh() is None else use_mesh(None)


def fit_to_rank(sharding: Sharding, rank: int) -> Sharding:
    """Adapts a sharding to arrays of `rank` axes: entries beyond the rank are dropped."""
    if isinstance(sharding, NamedSharding) and len(sharding.spec) > rank:
        spec = PartitionSpec(*tuple(sharding.spec)[:rank])
        return NamedSharding(sharding.mesh, spec, memory_kind=sharding.memory_kind)
    if type(sharding).__name__ == "PositionalSharding":
        positional: Any = sharding
        extra = rank - len(positional.shape)
        if extra > 0:
            return positional.reshape(*positional.shape, *(1,) * extra)
        if extra < 0:
            return positional.replicate(tuple(range(rank, rank - extra)), keepdims=False)
    return sharding


def coordination_client() -> Any:
    """Returns the key-value store of `jax.distributed`, or None outside a distributed job."""
    return distributed.global_state.client
