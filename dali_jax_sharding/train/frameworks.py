"""What Flax, Optax and Equinox put into a state.

None of them is imported here: a state can hold their objects only if the user has imported them.
"""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec


def nnx() -> Any:
    """Returns `flax.nnx` if it is in use, else None."""
    return sys.modules.get("flax.nnx")


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def is_traceable(leaf: Any) -> bool:
    return is_array(leaf) or isinstance(leaf, int | float | complex)


def is_nnx_object(node: Any) -> bool:
    """Says whether a node is updated in place. A `State` and its variables are plain pytrees."""
    module = nnx()
    return module is not None and module.Pytree in type(node).__mro__


def is_nnx_variable(node: Any) -> bool:
    module = nnx()
    return module is not None and module.Variable in type(node).__mro__  # `isinstance` is slow


def is_nnx_state(argument: Any) -> bool:
    """As a whole argument, a lone variable is updated in place too."""
    return is_nnx_object(argument) or is_nnx_variable(argument)


def is_box(node: Any) -> bool:
    """Says whether a node wraps one value with Flax's metadata."""
    return is_nnx_variable(node) or is_linen_box(node)


def is_linen_box(node: Any) -> bool:
    meta = sys.modules.get("flax.core.meta")
    return meta is not None and isinstance(node, meta.AxisMetadata) and not is_nnx_variable(node)


def is_optimizer_state(node: Any) -> bool:
    if is_nnx_variable(node):
        return isinstance(node, nnx().OptState)
    return type(node).__module__.startswith("optax.")


def is_equinox_module(node: Any) -> bool:
    module = sys.modules.get("equinox")
    return module is not None and isinstance(node, module.Module)


def unsharded_creation() -> contextlib.AbstractContextManager[Any]:
    """Stops NNX from applying an annotation as it creates a variable, even where it cannot fit."""
    switch = getattr(nnx(), "use_eager_sharding", None)
    return contextlib.nullcontext() if switch is None else switch(False)


def annotation(box: Any, mesh_axes: Sequence[str]) -> PartitionSpec | None:
    """Reads the spec from a box, with logical axis names resolved by Flax's rules."""
    if is_nnx_variable(box):
        metadata = box.get_metadata()
        keys = ("out_sharding", "sharding_names", "sharding")  # by Flax release, newest first
        names = next((metadata[key] for key in keys if metadata.get(key)), None)
        own_rules = metadata.get("sharding_rules")
    else:
        names, own_rules = getattr(box, "names", None), getattr(box, "rules", None)
    if names is None:
        return None
    names = tuple(getattr(names, "spec", names))
    from flax import linen

    rules = [*(own_rules or ()), *linen.get_logical_axis_rules()]
    if not rules:
        return PartitionSpec(*names)
    logical = {name for name, _ in rules}
    resolved = linen.logical_to_mesh_axes(
        tuple(name if name in logical else None for name in names), rules
    )
    # As in Flax, a logical name with no rule is replicated. A mesh axis stands for itself.
    direct = [
        name not in logical and (name in mesh_axes or isinstance(name, tuple)) for name in names
    ]
    return PartitionSpec(*(n if d else r for n, r, d in zip(names, resolved, direct, strict=True)))
