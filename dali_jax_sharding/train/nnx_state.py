"""Converts states that hold NNX objects to plain trees, and back.

NNX objects can share variables, as tied weights do. Flattening each object as a pytree would make
two separate arrays of a shared one, so all the objects go through one `nnx.split` instead.

The functions take a sequence of states, and `nnx_positions`, the positions of those that hold NNX
objects. The other states pass through unchanged. In the *pure* states, each of those at
`nnx_positions` is replaced by a plain tree of its variables.
"""

from collections.abc import Sequence

import jax

from dali_jax_sharding.train import frameworks
from dali_jax_sharding.train.frameworks import GraphDef
from dali_jax_sharding.train.trees import PyTree


def holds_nnx(tree: PyTree) -> bool:
    """Says whether there is an NNX object anywhere in a tree."""
    if not frameworks.nnx_in_use():
        return False
    return any(map(frameworks.is_nnx_object, jax.tree.leaves(tree, frameworks.is_nnx_object)))


def refuse_untested(tree: PyTree) -> None:
    """Raises an `ImportError` for objects of a Flax that is too old, which are not pytrees."""
    holds_nnx(tree)  # it looks at every node, and raises for those


def positions_in(states: Sequence[PyTree]) -> list[int]:
    """Lists the positions of the states that hold NNX objects."""
    return [i for i, state in enumerate(states) if holds_nnx(state)]


def split(
    states: Sequence[PyTree], nnx_positions: Sequence[int]
) -> tuple[GraphDef | None, tuple[PyTree, ...]]:
    """Returns the graph of the NNX objects, or None if there are none, and the pure states."""
    if not nnx_positions:
        return None, tuple(states)
    graph, variables = frameworks.split_nnx([states[i] for i in nnx_positions])
    return graph, replace(states, nnx_positions, variables)


def merge(
    graph: GraphDef | None, pure: Sequence[PyTree], nnx_positions: Sequence[int]
) -> tuple[PyTree, ...]:
    """Undoes `split`, with new objects."""
    if not nnx_positions:
        return tuple(pure)
    objects = frameworks.merge_nnx(graph, [pure[i] for i in nnx_positions])
    return replace(pure, nnx_positions, objects)


def replace(
    states: Sequence[PyTree], positions: Sequence[int], values: Sequence[PyTree]
) -> tuple[PyTree, ...]:
    """Returns `states` with `values` at `positions`."""
    replaced = list(states)
    for i, value in zip(positions, values, strict=True):
        replaced[i] = value
    return tuple(replaced)


def restore_sharing(original: PyTree, mapped: PyTree) -> PyTree:
    """Makes the NNX objects in `mapped` share their parts as those in `original` do.

    `mapped` is the result of a `jax.tree.map` over `original`, which gives each reference to a
    shared variable a copy of its own.
    """
    if not holds_nnx(original):
        return mapped
    old, new = (jax.tree.leaves(one, frameworks.is_nnx_variable) for one in (original, mapped))
    replacement = dict(zip(map(id, old), new, strict=True))
    graph, pure = split([original], [0])
    pure = jax.tree.map(
        lambda leaf: replacement.get(id(leaf), leaf), pure, is_leaf=frameworks.is_nnx_variable
    )
    return merge(graph, pure, [0])[0]
