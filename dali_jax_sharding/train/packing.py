"""Model state as a flat list of arrays, and back. Flat lists are all that `jax.jit` sees.

A tree's structure can hold functions, and so be different after every trace, and NNX objects
can share variables, which flattening each on its own would untie.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax

from dali_jax_sharding.train import frameworks, trees

MOST_REMEMBERED = 256


@dataclasses.dataclass(frozen=True)
class Form:
    """All of a tree but its arrays."""

    treedef: Any
    static: tuple[tuple[int, Any], ...]
    """The leaves that are not traced, each with its index."""

    @classmethod
    def of(cls, tree: Any) -> Self:
        """Python numbers are traced, except in an Equinox module, where they are settings."""
        leaves, treedef = jax.tree.flatten(tree)
        modules = trees.nodes_above(tree, frameworks.is_equinox_module)
        static = tuple(
            (i, leaf)
            for i, (leaf, module) in enumerate(zip(leaves, modules, strict=True))
            if not (frameworks.is_traceable if module is None else frameworks.is_array)(leaf)
        )
        return cls(treedef, static)

    def arrays(self, leaves: list[Any]) -> list[Any]:
        """Takes the traced ones from a list with an entry for each leaf."""
        if not self.static:
            return leaves
        skipped = {i for i, _ in self.static}
        return [leaf for i, leaf in enumerate(leaves) if i not in skipped]

    def tree(self, arrays: Sequence[Any]) -> Any:
        leaves = list(arrays)
        for i, leaf in self.static:
            leaves.insert(i, leaf)
        return self.treedef.unflatten(leaves)


def holds_nnx(tree: Any) -> bool:
    if frameworks.nnx() is None:
        return False
    return any(map(frameworks.is_nnx_object, jax.tree.leaves(tree, frameworks.is_nnx_object)))


def split(values: Sequence[Any], live: Sequence[int]) -> tuple[Any, tuple[Any, ...]]:
    """Replaces the values at `live`, which hold NNX objects, with plain trees of their variables.

    One split covers them all, so a shared variable appears once. Returns its graph too.
    """
    if not live:
        return None, tuple(values)
    graph, state = frameworks.nnx().split([values[i] for i in live])
    pure = list(values)
    for n, i in enumerate(live):
        pure[i] = state.raw_mapping.get(n, {})
    return graph, tuple(pure)


class Splitter:
    """`split`, remembered. Flattening NNX objects as pytrees is several times faster.

    Objects with the same structure, whose variables are shared alike, split alike.
    """

    def __init__(self) -> None:
        self._known: dict[Any, tuple[Any, Any, list[int]]] = {}

    def __call__(self, values: Sequence[Any], live: Sequence[int]) -> tuple[Any, tuple[Any, ...]]:
        if not live:
            return split(values, live)
        objects: dict[int, int] = {}
        repeats: list[int] = []

        def stop(node: Any) -> bool:
            if not frameworks.is_nnx_object(node):
                return frameworks.is_nnx_variable(node)
            if id(node) in objects:  # shared, or in a cycle that flattening would never leave
                repeats.append(objects[id(node)])
                return True
            objects[id(node)] = len(objects)
            return False

        flat, outer = jax.tree.flatten([values[i] for i in live], stop)
        leaves = [None if id(leaf) in objects else leaf for leaf in flat]
        first: dict[int, int] = {}
        sharing = tuple([first.setdefault(id(leaf), i) for i, leaf in enumerate(leaves)])
        key = (outer, sharing, tuple(repeats), jax.tree.structure(leaves))
        if known := self._known.get(key):
            graph, treedef, order = known
            own = dict(zip(live, treedef.unflatten([leaves[i] for i in order]), strict=True))
            return graph, tuple(own.get(i, value) for i, value in enumerate(values))
        graph, pure = split(values, live)
        found, treedef = jax.tree.flatten([pure[i] for i in live], frameworks.is_nnx_variable)
        opaque = sum(leaf is None for leaf in leaves) > len(repeats)  # an object that is no pytree
        if not opaque and set(map(id, found)) == set(first) - {id(None)}:
            if len(self._known) >= MOST_REMEMBERED:
                self._known.clear()
            self._known[key] = graph, treedef, [first[id(leaf)] for leaf in found]
        return graph, pure


def _variables(pure: Sequence[Any], live: Sequence[int]) -> Any:
    """Joins what `split` took apart into one `nnx.State`."""
    return frameworks.nnx().State({n: pure[i] for n, i in enumerate(live)})


def merge(graph: Any, pure: Sequence[Any], live: Sequence[int]) -> tuple[Any, ...]:
    """Undoes `split`, with new objects."""
    values = list(pure)
    if live:
        for i, merged in zip(
            live, frameworks.nnx().merge(graph, _variables(pure, live)), strict=True
        ):
            values[i] = merged
    return tuple(values)


def update(
    values: Sequence[Any], own: Sequence[Any], new: Sequence[Any], live: Sequence[int]
) -> None:
    """Writes `new` into the NNX objects in `values`, which `split` turned into `own`."""
    pending = [(own[i], new[i]) for i in live]
    while pending:  # `nnx.update` would walk all the objects again
        target, source = pending.pop()
        if type(target) is dict:
            pending += [(target[key], source[key]) for key in target]
        elif frameworks.is_nnx_variable(target):
            target.update_from_state(source)
        else:  # an array that is an attribute itself
            frameworks.nnx().update([values[i] for i in live], _variables(new, live))
            return


def retie(original: Any, mapped: Any) -> Any:
    """Gives a tree that was mapped from `original` the same shared NNX variables again."""
    if not holds_nnx(original):
        return mapped
    old, new = (jax.tree.leaves(one, frameworks.is_nnx_variable) for one in (original, mapped))
    replacement = dict(zip(map(id, old), new, strict=True))
    graph, own = split([original], [0])
    pure = jax.tree.map(
        lambda leaf: replacement.get(id(leaf), leaf), own, is_leaf=frameworks.is_nnx_variable
    )
    return merge(graph, pure, [0])[0]
