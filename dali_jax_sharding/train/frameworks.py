"""All that this package knows of Flax, Optax and Equinox, including their internals.

None of them is imported before the user imports it. They are optional and slow to import, and a
state cannot hold their objects until then, so they are looked up in `sys.modules`.
`tests/train/test_frameworks.py` has a contract test for each thing that is relied on here.

An *NNX object* is a module, an optimizer or the like: it is mutable, and may share its variables
with other objects. A *box* wraps one array with metadata, such as a sharding annotation: it is an
`nnx.Variable`, or one of Linen's `Partitioned` classes.
"""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

from jax.sharding import PartitionSpec

GraphDef = Any
"""An `nnx.GraphDef`: the classes, static attributes and shared references of NNX objects."""

Variables = Any
"""The variables of one NNX object, as nested plain dicts. For a lone variable, that variable."""

# Where an `nnx.Variable` keeps its annotation. Flax renamed the key twice; the newest is first.
_ANNOTATION_KEYS = ("out_sharding", "sharding_names", "sharding")


def _nnx() -> Any:
    """Returns `flax.nnx` if the user has imported it, else None."""
    return sys.modules.get("flax.nnx")


def nnx_in_use() -> bool:
    return _nnx() is not None


def is_nnx_object(node: object) -> bool:
    """Says whether a node is an NNX object. An `nnx.State` is not: it is a plain pytree."""
    nnx = _nnx()
    try:
        # This runs for every node on every step, and `isinstance` is slow with Flax's metaclasses.
        return nnx is not None and nnx.Pytree in type(node).__mro__
    except AttributeError:
        _refuse_untested_nnx(node)
        return False


def _refuse_untested_nnx(node: object) -> None:
    """Raises if a node comes from an NNX that has no `Pytree` class, as in Flax 0.10.

    That NNX also splits and annotates differently, so updates and annotations would be lost. Other
    nodes are fine: a program may use Linen, or have Flax imported only by another library.
    """
    classes = tuple(getattr(_nnx(), name, ()) for name in ("Object", "Variable", "VariableState"))
    if isinstance(node, classes):
        version = sys.modules["flax"].__version__
        raise ImportError(
            f"got an NNX {type(node).__name__}, but Flax {version} has no nnx.Pytree; "
            "install a Flax that is tested with NNX state: 0.11.2 to 0.12"
        ) from None


def is_nnx_variable(node: object) -> bool:
    nnx = _nnx()
    return nnx is not None and nnx.Variable in type(node).__mro__


def is_updated_in_place(argument: object) -> bool:
    """Says whether a whole argument of a step is mutable: an NNX object, or a lone variable."""
    return is_nnx_object(argument) or is_nnx_variable(argument)


def is_box(node: object) -> bool:
    return is_nnx_variable(node) or is_linen_box(node)


def is_linen_box(node: object) -> bool:
    meta = sys.modules.get("flax.core.meta")
    return meta is not None and isinstance(node, meta.AxisMetadata) and not is_nnx_variable(node)


def is_optimizer_state(node: object) -> bool:
    """Says whether the leaves under a node belong to an optimizer, such as Adam's moments."""
    if is_nnx_variable(node):
        return isinstance(node, _nnx().OptState)
    # Optax's states are named tuples with no base class in common.
    return type(node).__module__.startswith("optax.")


def is_equinox_module(node: object) -> bool:
    equinox = sys.modules.get("equinox")
    return equinox is not None and isinstance(node, equinox.Module)


def split_nnx(objects: list[Any]) -> tuple[GraphDef, list[Variables]]:
    """Returns the graph of all the objects, and the variables of each.

    A variable that several objects share is listed once, under the first. The variables are the
    objects' own, not copies, which `update_nnx` relies on.
    """
    graph, state = _nnx().split(objects)
    # An object with no variable of its own has no entry.
    return graph, [state.raw_mapping.get(i, {}) for i in range(len(objects))]


def merge_nnx(graph: GraphDef, variables: Sequence[Variables]) -> list[Any]:
    """Undoes `split_nnx`, with new objects."""
    return _nnx().merge(graph, _as_nnx_state(variables))


def update_nnx(objects: list[Any], own: Sequence[Variables], new: Sequence[Variables]) -> None:
    """Writes the `new` values into `objects`, for which `split_nnx` returned `own`."""
    # Writing to the variables directly is faster than `nnx.update`, which walks the objects again.
    pending = list(zip(own, new, strict=True))
    while pending:
        target, source = pending.pop()
        if type(target) is dict:
            pending += [(target[key], source[key]) for key in target]
        elif is_nnx_variable(target):
            target.update_from_state(source)
        else:  # a bare array, which can only be replaced through the object that holds it
            _nnx().update(objects, _as_nnx_state(new))
            return


def _as_nnx_state(variables: Sequence[Variables]) -> Any:
    return _nnx().State(dict(enumerate(variables)))


def without_eager_sharding() -> contextlib.AbstractContextManager[object]:
    """Stops NNX from sharding each annotated variable as it is created.

    Newer Flax does that by default. It fails where the annotation does not fit, as when
    Adafactor's vectors inherit the annotation of a matrix.
    """
    switch = getattr(_nnx(), "use_eager_sharding", None)
    return contextlib.nullcontext() if switch is None else switch(False)


def annotation(box: Any, mesh_axes: Sequence[str]) -> PartitionSpec | None:
    """Reads the spec from a box, with logical axis names resolved by Flax's rules."""
    if is_nnx_variable(box):
        metadata = box.get_metadata()
        names = next((metadata[key] for key in _ANNOTATION_KEYS if metadata.get(key)), None)
        own_rules = metadata.get("sharding_rules")
    else:
        names, own_rules = getattr(box, "names", None), getattr(box, "rules", None)
    if names is None:
        return None
    names = tuple(getattr(names, "spec", names))  # the annotation may be a `NamedSharding`
    from flax import linen  # there is a box, so Flax is installed

    rules = [*(own_rules or ()), *linen.get_logical_axis_rules()]
    if not rules:
        return PartitionSpec(*names)
    logical = {name for name, _ in rules}
    resolved = linen.logical_to_mesh_axes(
        tuple(name if name in logical else None for name in names), rules
    )
    # As in Flax, a logical name with no rule is replicated. But the name of a mesh axis needs no
    # rule, so annotations may mix the two kinds.
    direct = [
        name not in logical and (name in mesh_axes or isinstance(name, tuple)) for name in names
    ]
    return PartitionSpec(*(n if d else r for n, r, d in zip(names, resolved, direct, strict=True)))
