"""Finds the new state in what a step returned, and checks that it has the old one's structure."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from dali_jax_sharding.train import frameworks, trees
from dali_jax_sharding.train.packing import Form


def take_states(result: Any, old: Sequence[Any], names: Sequence[str]) -> tuple[list[Any], Any]:
    """Returns the new states, and the result without them: None if it was one state alone."""
    if not old:
        return [], result
    is_sequence = isinstance(result, tuple | list)
    if len(old) == 1:
        paths = [_paths(one) for one in (old[0], result, result[:1] if is_sequence else ())]
        whole = _same_structure(result, old[0])
        # A changed state that is itself a tuple is not a state followed by other results.
        closer_to_whole = len(paths[0] & paths[1]) > len(paths[0] & {p[1:] for p in paths[2]})
        if whole or not is_sequence or (closer_to_whole and isinstance(old[0], tuple | list)):
            return [result], None
    if not is_sequence or len(result) < len(old):
        raise ValueError(
            f"the step must return the new {', '.join(names)}, then any other results; for a step "
            "that only reads its state, pass update=False"
        )
    return list(result[: len(old)]), _like(result, [None] * len(old) + list(result[len(old) :]))


def put_states(states: Sequence[Any], rest: Any) -> Any:
    """Undoes `take_states`."""
    if not states:
        return rest
    return states[0] if rest is None else _like(rest, [*states, *rest[len(states) :]])


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Object:
    """Stands for an NNX object of the state, of which `jit` would return a detached copy."""

    index: int


def hide_objects(result: Any, states: Sequence[Any]) -> tuple[Any, bool]:
    """Replaces the states' NNX objects in a result, and says whether there were any."""
    objects = jax.tree.leaves(states, frameworks.is_nnx_state)
    index = {id(one): i for i, one in enumerate(objects) if frameworks.is_nnx_state(one)}
    leaves, treedef = jax.tree.flatten(result, lambda node: id(node) in index)
    hidden = [_Object(index[id(leaf)]) if id(leaf) in index else leaf for leaf in leaves]
    return jax.tree.unflatten(treedef, hidden), any(id(leaf) in index for leaf in leaves)


def reveal_objects(result: Any, states: Sequence[Any]) -> Any:
    """Undoes `hide_objects`, with the caller's own objects."""
    objects = jax.tree.leaves(states, frameworks.is_nnx_state)
    return jax.tree.map(
        lambda leaf: objects[leaf.index] if isinstance(leaf, _Object) else leaf,
        result,
        is_leaf=lambda node: isinstance(node, _Object),
    )


def _like(sequence: Any, items: list[Any]) -> Any:
    return getattr(sequence, "_make", type(sequence))(items)


def _same_structure(one: Any, other: Any) -> bool:
    structure: Any = jax.tree.structure(one)
    return structure == jax.tree.structure(other)


def _paths(tree: Any) -> set[trees.Keys]:
    return {keys for keys, _ in trees.named_leaves(tree)}


def require_same_structure(name: str, old: Any, new: Any) -> None:
    before, after = dict(trees.named_leaves(old)), dict(trees.named_leaves(new))
    static = {list(before)[i] for i, _ in Form.of(old).static}

    def refuse(keys: trees.Keys, what: str) -> ValueError:
        return ValueError(
            f"the step changes the structure of its state: {trees.join((name, *keys))!r} {what}; "
            "create every leaf beforehand and return the state first, or pass update=False if "
            "the step only reads it"
        )

    changes = [(keys, "is missing") for keys in before if keys not in after]
    changes += [(keys, "is new") for keys in after if keys not in before]
    if changes:
        raise refuse(*changes[0])
    for keys, leaf in before.items():
        if keys in static:
            if isinstance(after[keys], jax.Array) or after[keys] != leaf:
                raise refuse(keys, f"is not an array, and changes from {leaf!r}")
        elif np.shape(after[keys]) != np.shape(leaf):
            raise refuse(keys, f"goes from shape {np.shape(leaf)} to {np.shape(after[keys])}")
    if not _same_structure(old, new):
        raise refuse((), f"goes from {jax.tree.structure(old)} to {jax.tree.structure(new)}")
