"""A fast `nnx_state.split`, for the objects that a step is given again and again."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax

from dali_jax_sharding._util.compat import TreeDef
from dali_jax_sharding.train import frameworks, nnx_state
from dali_jax_sharding.train.frameworks import GraphDef
from dali_jax_sharding.train.trees import PyTree

_MAX_ENTRIES = 256


class _KnownSplit(NamedTuple):
    """How to get the result of a split from the flattened objects."""

    graph: GraphDef
    treedef: TreeDef  # of the pure states, down to their variables
    order: list[int]  # for each variable of `treedef`, its index among the flattened objects'


class SplitCache:
    """Splits NNX objects, and remembers how.

    Flattening the objects as pytrees is several times faster than `nnx.split`. Objects that have
    the same pytree structure, and share the same parts, also split in the same way. So only the
    first such call needs `nnx.split`, and later ones just rearrange the flattened variables.
    """

    def __init__(self) -> None:
        self._known: dict[Hashable, _KnownSplit] = {}

    def split(
        self, states: Sequence[PyTree], nnx_positions: Sequence[int]
    ) -> tuple[GraphDef | None, tuple[PyTree, ...]]:
        """Returns what `nnx_state.split` does."""
        if not nnx_positions:
            return None, tuple(states)
        objects: dict[int, int] = {}  # numbers the objects by `id`, in the order they are met
        repeats: list[int] = []  # the numbers of those that are met again

        def stop(node: object) -> bool:
            if not frameworks.is_nnx_object(node):
                return frameworks.is_nnx_variable(node)
            if id(node) in objects:  # shared, or in a cycle that flattening would never leave
                repeats.append(objects[id(node)])
                return True
            objects[id(node)] = len(objects)
            return False

        flat, outer = jax.tree.flatten([states[i] for i in nnx_positions], stop)
        leaves = [None if id(leaf) in objects else leaf for leaf in flat]
        # For each variable, where it first occurs: (0, 1, 0) says that the third is the first.
        first: dict[int, int] = {}
        sharing = tuple([first.setdefault(id(leaf), i) for i, leaf in enumerate(leaves)])
        # The last part has the variables' classes and metadata, which `outer` stops short of.
        key = (outer, sharing, tuple(repeats), jax.tree.structure(leaves))
        if known := self._known.get(key):
            variables = known.treedef.unflatten([leaves[i] for i in known.order])
            return known.graph, nnx_state.replace(states, nnx_positions, variables)

        graph, pure = nnx_state.split(states, nnx_positions)
        found, treedef = jax.tree.flatten(
            [pure[i] for i in nnx_positions], frameworks.is_nnx_variable
        )
        # The shortcut is valid only if flattening saw all that the split did. It cannot see into
        # an object of a class with `pytree=False`, which is a leaf without being a repeat.
        opaque = sum(leaf is None for leaf in leaves) > len(repeats)
        if not opaque and set(map(id, found)) == set(first) - {id(None)}:
            if len(self._known) >= _MAX_ENTRIES:
                self._known.clear()
            self._known[key] = _KnownSplit(graph, treedef, [first[id(leaf)] for leaf in found])
        return graph, pure
