"""Finds the new state in what a step returned, and checks that it has the old one's structure."""

import dataclasses
import warnings
from collections.abc import Sequence

import jax
import numpy as np

from dali_jax_sharding._util.compat import TreeDef
from dali_jax_sharding.train import frameworks, trees
from dali_jax_sharding.train.skeleton import Skeleton
from dali_jax_sharding.train.trees import PyTree


def take_states(
    result: PyTree, old: Sequence[PyTree], names: Sequence[str]
) -> tuple[list[PyTree], PyTree]:
    """Returns the new states, and the rest of the result.

    The rest has None in each state's place: `(state, loss)` gives `[state]` and `(None, loss)`.
    If the step returned one state and nothing else, the rest is None.
    """
    if not old:
        return [], result
    is_sequence = isinstance(result, tuple | list)
    if len(old) == 1 and (not is_sequence or _is_the_state_alone(result, old[0])):
        return [result], None
    if not is_sequence or len(result) < len(old):
        raise ValueError(
            f"the step must return the new {', '.join(names)}, then any other results; for a step "
            "that only reads its state, pass update=False"
        )
    return list(result[: len(old)]), _same_type_as(
        result, [None] * len(old) + list(result[len(old) :])
    )


def _is_the_state_alone(result: Sequence[PyTree], old: PyTree) -> bool:
    """Says whether a tuple or list is the new state itself, not the state and other results."""
    if _same_structure(result, old):
        return True
    if not isinstance(old, tuple | list):
        return False
    # The state is a sequence too, and the step may have changed its structure by mistake. Choose
    # the reading that has more leaves in common with it, so that the error names the right leaf.
    paths = _paths(old)
    return len(paths & _paths(result)) > len(paths & {keys[1:] for keys in _paths(result[:1])})


def put_states(states: Sequence[PyTree], rest: PyTree) -> PyTree:
    """Undoes `take_states`."""
    if not states:
        return rest
    return states[0] if rest is None else _same_type_as(rest, [*states, *rest[len(states) :]])


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _NnxPlaceholder:
    """Takes the place of a state's NNX object in the result, while that passes through `jit`.

    `jit` would return a copy of the object, and the caller's later steps would not update it.
    """

    index: int


def hide_nnx_objects(result: PyTree, states: Sequence[PyTree]) -> tuple[PyTree, bool]:
    """Replaces the states' NNX objects in a result, and says whether there were any."""
    objects = jax.tree.leaves(states, frameworks.is_updated_in_place)
    index = {id(one): i for i, one in enumerate(objects) if frameworks.is_updated_in_place(one)}
    leaves, treedef = jax.tree.flatten(result, lambda node: id(node) in index)
    hidden = [_NnxPlaceholder(index[id(leaf)]) if id(leaf) in index else leaf for leaf in leaves]
    return jax.tree.unflatten(treedef, hidden), any(id(leaf) in index for leaf in leaves)


def reveal_nnx_objects(result: PyTree, states: Sequence[PyTree]) -> PyTree:
    """Undoes `hide_nnx_objects`, with the caller's own objects."""
    objects = jax.tree.leaves(states, frameworks.is_updated_in_place)
    return jax.tree.map(
        lambda leaf: objects[leaf.index] if isinstance(leaf, _NnxPlaceholder) else leaf,
        result,
        is_leaf=lambda node: isinstance(node, _NnxPlaceholder),
    )


def _same_type_as(sequence: PyTree, items: list[PyTree]) -> PyTree:
    """Makes a list, a tuple or a named tuple, whichever `sequence` is."""
    return getattr(sequence, "_make", type(sequence))(items)


def _same_structure(one: PyTree, other: PyTree) -> bool:
    structure: TreeDef = jax.tree.structure(one)
    return structure == jax.tree.structure(other)


def _paths(tree: PyTree) -> set[trees.Keys]:
    return {keys for keys, _ in trees.named_leaves(tree)}


def require_same_structure(name: str, old: PyTree, new: PyTree) -> None:
    """Raises if a step changes the leaves, shapes or static values of the state called `name`."""
    before, after = dict(trees.named_leaves(old)), dict(trees.named_leaves(new))
    static = {list(before)[i] for i, _ in Skeleton.of(old).static}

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


def warn_of_new_dtypes(name: str, old: PyTree, new: PyTree) -> None:
    """Warns if a step changes the dtype of a leaf. The two states have the same structure."""
    changes = [
        f"{trees.join((name, *keys))!r} from {before.dtype} to {jax.typeof(after).dtype}"
        for (keys, before), after in zip(trees.named_leaves(old), jax.tree.leaves(new), strict=True)
        if trees.is_array(before)
        and trees.is_traceable(after)
        and before.dtype != jax.typeof(after).dtype
    ]
    if changes:
        more = f" and {len(changes) - 3} more" if changes[3:] else ""
        warnings.warn(
            f"the step changes the dtype of {', '.join(changes[:3])}{more}, so it compiles again "
            "and cannot reuse that memory; cast the result with astype, or create the state with "
            "the new dtype",
            stacklevel=2,
        )
