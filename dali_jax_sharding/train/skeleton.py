"""Model state as a flat list of arrays, and back.

`jax.jit` is only ever given flat lists, for two reasons. A state can have leaves that are not
arrays, such as an Equinox module's activation function. And its structure can hold functions, such
as a `TrainState`'s `apply_fn`, which are new objects on every trace, so two traces of the same code
would not give equal structures.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self, TypeVar

import jax

from dali_jax_sharding._util.compat import TreeDef
from dali_jax_sharding.train import frameworks, trees
from dali_jax_sharding.train.trees import PyTree

_Entry = TypeVar("_Entry")


@dataclasses.dataclass(frozen=True)
class Skeleton:
    """What is left of a tree when its arrays are taken out.

    Attributes:
        treedef: the tree's structure.
        static: the leaves that are not traced, each with its index among all the leaves.
    """

    treedef: TreeDef
    static: tuple[tuple[int, object], ...]

    @classmethod
    def of(cls, tree: PyTree) -> Self:
        """Returns the skeleton of a tree.

        A Python number counts as an array, since it may be a step counter. In an Equinox module
        it is static, as under `eqx.filter_jit`, since there it is a setting like a dropout rate.
        """
        leaves, treedef = jax.tree.flatten(tree)
        modules = trees.nodes_above(tree, frameworks.is_equinox_module)
        static = tuple(
            (i, leaf)
            for i, (leaf, module) in enumerate(zip(leaves, modules, strict=True))
            if not (trees.is_traceable(leaf) if module is None else trees.is_array(leaf))
        )
        return cls(treedef, static)

    @property
    def array_count(self) -> int:
        return self.treedef.num_leaves - len(self.static)

    def has_static_values(self, leaves: Sequence[object]) -> bool:
        """Says whether the leaves of a tree of this structure include the same static ones."""
        return all(leaves[i] is value or leaves[i] == value for i, value in self.static)

    def select(self, per_leaf: list[_Entry]) -> list[_Entry]:
        """Takes the arrays' entries from a list that has one for each leaf of the tree."""
        if not self.static:
            return per_leaf
        skipped = {i for i, _ in self.static}
        return [entry for i, entry in enumerate(per_leaf) if i not in skipped]

    def fill(self, arrays: Sequence[Any]) -> PyTree:
        """Builds the tree again, around these arrays."""
        leaves = list(arrays)
        for i, leaf in self.static:
            leaves.insert(i, leaf)
        return self.treedef.unflatten(leaves)
