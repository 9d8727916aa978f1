"""Recognises a call that is given what the previous one returned, as in every training loop.

Such a call needs neither of the two slow parts of dispatch: reading the sharding of every leaf, and
looking for shared buffers.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

from dali_jax_sharding.train.frameworks import GraphDef
from dali_jax_sharding.train.step import donation
from dali_jax_sharding.train.step.specialization import Specialization


class Match(NamedTuple):
    """How a call found its specialization.

    Attributes:
        structure: its cache key, without the part for the states' leaves.
        specialization: the one that it found.
        continues: the previous call's arrays, if this one was given them and found the same
            specialization. Its own results will then lead there too.
    """

    structure: Hashable
    specialization: Specialization
    continues: donation.StepArrays | None


class PreviousCall(NamedTuple):
    """What is kept of a step's latest call."""

    match: Match
    arrays: donation.StepArrays

    def is_continued_by(self, graph: GraphDef | None, leaves: list[Any]) -> bool:
        """Says whether states of the same structure hold the very arrays that this call left."""
        specialization = self.match.specialization
        skeleton = specialization.skeleton
        if graph is not specialization.graph and graph != specialization.graph:
            return False
        if any(leaves[i] is not value for i, value in skeleton.static):
            return False
        updated, frozen = specialization.separate(skeleton.select(leaves))
        return donation.refer_to(self.arrays.outputs, updated) and donation.refer_to(
            self.arrays.frozen, frozen
        )
