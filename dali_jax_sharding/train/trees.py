"""The leaves of a pytree: which are arrays, and what rules and error messages call them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from dali_jax_sharding.train import frameworks

PyTree = Any
"""Any nest of containers that JAX can flatten. A type checker cannot express that."""

Keys = tuple[str, ...]
"""The path of a leaf, such as `("params", "Dense_0", "kernel")`."""


def is_array(leaf: object) -> bool:
    """Says whether a leaf is an array, or the shape that stands for one."""
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def is_traceable(leaf: object) -> bool:
    """Says whether `jax.jit` can take a leaf as an argument."""
    return is_array(leaf) or isinstance(leaf, int | float | complex)


def named_leaves(
    tree: PyTree, is_leaf: Callable[[Any], bool] | None = None
) -> list[tuple[Keys, Any]]:
    """Lists the leaves in `jax.tree.leaves` order, with keys that ignore the containers' types.

    A Flax box adds no key, so a parameter has the same name with and without an annotation.
    """

    def stop(node: object) -> bool:
        return frameworks.is_box(node) or (is_leaf is not None and is_leaf(node))

    named = []
    for path, node in jax.tree_util.tree_leaves_with_path(tree, is_leaf=stop):
        keys = to_keys(path)
        # Inside a box, the first key is the box's own attribute, which is left out.
        inner = jax.tree_util.tree_leaves_with_path(node, is_leaf=is_leaf)
        named += [(keys + to_keys(rest[1:]), leaf) for rest, leaf in inner]
    return named


def to_keys(path: Sequence[object]) -> Keys:
    """Converts one of JAX's key paths, so that `.w`, `["w"]` and the like all become `"w"`."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def join(keys: Keys) -> str:
    return "/".join(keys)


def nodes_above(tree: PyTree, matches: Callable[[Any], bool]) -> list[Any]:
    """Gives, for each leaf, the outermost node around it that matches, or None."""
    above = []
    for node in jax.tree.leaves(tree, is_leaf=matches):
        above += [node if matches(node) else None] * len(jax.tree.leaves(node))
    return above
