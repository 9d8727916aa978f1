"""Pairs the leaves of an optimizer's state with the parameters that they belong to."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from jax.sharding import PartitionSpec

from dali_jax_sharding.train.trees import Keys


class Inheritance(NamedTuple):
    """Says that a leaf is made from a sharded array.

    `spec` is that array's, for this leaf and this mesh. It is None if it cannot be carried over,
    as after a `reshape`.
    """

    spec: PartitionSpec | None


@dataclasses.dataclass(frozen=True)
class Leaf:
    """What decides the sharding of one leaf.

    Attributes:
        keys: its path.
        shape: its shape, or `()` if it is not an array.
        annotation: the spec that Flax's metadata gives it.
        inheritance: what it gets from a sharded array, such as a pretrained weight.
        in_optimizer: whether it is part of an optimizer's state.
    """

    keys: Keys
    shape: tuple[int, ...]
    annotation: PartitionSpec | None
    inheritance: Inheritance | None
    in_optimizer: bool


class ParameterIndex:
    """Finds the parameter that a leaf of an optimizer's state belongs to.

    Optax records no such link. But its moments are trees like the parameters, so their paths end
    alike: `opt/0/mu/dense/kernel` belongs to `params/dense/kernel`.
    """

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        self._by_ending: dict[Keys, list[Leaf]] = {}
        for leaf in leaves:
            # Each leaf is listed under every ending of its path. The empty ending is for a state
            # such as `(array, opt_state)`, whose parameter has no key in common with its moments.
            for start in range(len(leaf.keys) + (len(leaf.keys) == 1 or leaf.in_optimizer)):
                if leaf.shape:
                    self._by_ending.setdefault(leaf.keys[start:], []).append(leaf)

    def owners(self, leaf: Leaf) -> list[Leaf]:
        """Returns the parameter that has the longest ending in common with `leaf`.

        The list is empty if there is none, and has several if nothing tells them apart.
        """
        for start in range(len(leaf.keys) + 1):
            alike = self._by_ending.get(leaf.keys[start:], [])
            if found := [one for one in alike if not one.in_optimizer]:
                break
        else:
            return []

        # Several may end alike, such as a model and its moving average. Prefer one of the same
        # shape, then the nearest in the tree, then one under "params", then the shortest path.
        def distance(one: Leaf) -> tuple[bool, int, bool, int]:
            shared = _shared_keys(one, leaf)
            return one.shape != leaf.shape, -shared, "params" not in one.keys, len(one.keys)

        nearest = min(map(distance, found))
        tied = [one for one in found if distance(one) == nearest]
        # A tie remains for a GAN's `(generator, critic, generator_opt, critic_opt)`. If there are
        # as many optimizers as models, the first goes with the first, and so on.
        depth = _shared_keys(tied[0], leaf) + 1
        optimizers = list(dict.fromkeys(one.keys[:depth] for one in alike if one.in_optimizer))
        paired = len(optimizers) == len(tied) and leaf.keys[:depth] in optimizers
        return [tied[optimizers.index(leaf.keys[:depth])]] if paired else tied


def _shared_keys(one: Leaf, other: Leaf) -> int:
    """Counts the keys that two paths have in common at their start."""
    pairs = zip(one.keys, other.keys, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def is_statistic(leaf: Leaf, spec: PartitionSpec) -> bool:
    """Says whether an optimizer's leaf has another shape than the parameter that `spec` is for.

    Adafactor keeps a row and a column of statistics for a matrix, and a `(1,)` placeholder for what
    it does not use. Without the parameter to compare with, these are recognised by their shapes.
    """
    return len(spec) > len(leaf.shape) or leaf.shape == (1,)
