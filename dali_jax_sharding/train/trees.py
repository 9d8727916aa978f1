"""Names for the leaves of a pytree, as rules and error messages use them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from dali_jax_sharding.train import frameworks

Keys = tuple[str, ...]


def named_leaves(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> list[tuple[Keys, Any]]:
    """Lists the leaves in `jax.tree.leaves` order, with keys that ignore the containers' types.

    A Flax box adds no key, so a parameter has the same name with and without an annotation.
    """

    def stop(node: Any) -> bool:
        return frameworks.is_box(node) or (is_leaf is not None and is_leaf(node))

    named = []
    for path, node in jax.tree_util.tree_leaves_with_path(tree, is_leaf=stop):
        keys = to_keys(path)
        inner = jax.tree_util.tree_leaves_with_path(node, is_leaf=is_leaf)
        named += [(keys + to_keys(rest[1:]), leaf) for rest, leaf in inner]
    return named


def to_keys(path: Sequence[Any]) -> Keys:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def join(keys: Keys) -> str:
    return "/".join(keys)


def nodes_above(tree: Any, matches: Callable[[Any], bool]) -> list[Any]:
    """Gives, for each leaf, the outermost node around it that matches, or None."""
    above = []
    for node in jax.tree.leaves(tree, is_leaf=matches):
        above += [node if matches(node) else None] * len(jax.tree.leaves(node))
    return above
