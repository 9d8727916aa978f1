"""What happens on every call of a step: find its specialization, donate safely, and run it."""

import dataclasses
import itertools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import jax

from dali_jax_sharding._util import compat
from dali_jax_sharding.train import frameworks, nnx_state, trees
from dali_jax_sharding.train.frameworks import GraphDef
from dali_jax_sharding.train.step import checks, donation, placing
from dali_jax_sharding.train.step.previous import Match, PreviousCall
from dali_jax_sharding.train.step.specialization import Specialization, StepOptions
from dali_jax_sharding.train.step.split_cache import SplitCache
from dali_jax_sharding.train.trees import PyTree

_MAX_SPECIALIZATIONS = 256  # a static argument that keeps changing must not fill the memory

_Entry = TypeVar("_Entry")
_Output = TypeVar("_Output")
_sharding_of = operator.attrgetter("sharding")


class InsideTransformError(TypeError):
    """The arguments are being traced by `jit`, `grad` or the like."""


@dataclasses.dataclass(slots=True)
class PreparedCall:
    """The arguments of one call, in the form that its specialization's jitted function takes.

    Attributes:
        specialization: the one that fits these arguments.
        match: how that was found.
        states: the states as the caller gave them.
        pure: the states after the split. It has the NNX objects' own variables, to write to.
        updated: the arrays of the states that the step updates, all placed.
        frozen: those of the other states.
        donated: the other arguments that are donated.
        kept: the other arguments that are neither donated nor static.
    """

    specialization: Specialization
    match: Match
    states: tuple[PyTree, ...]
    pure: tuple[PyTree, ...]
    updated: list[Any]
    frozen: list[Any]
    donated: list[PyTree]
    kept: list[PyTree]

    def pass_to(self, function: Callable[..., _Output]) -> _Output:
        """Calls the jitted function, its `lower`, or its executable, with these arguments."""
        try:
            return function(self.updated, self.frozen, self.donated, self.kept)
        except Exception as error:
            # `jax.make_mesh` gives Explicit axes in newer releases, so a user may not have asked.
            if compat.is_sharding_type_error(error):
                error.add_note(
                    "This mesh has Explicit axes, on which every operation must say how its "
                    "result is sharded. To leave that to the compiler, build the mesh with "
                    "axis_types=(jax.sharding.AxisType.Auto,) * the number of axes."
                )
            raise


class Dispatcher:
    """Keeps the specializations of one step, and runs each call on the right one."""

    def __init__(self, options: StepOptions) -> None:
        self._options = options
        self._splits = SplitCache()
        # A variable that NNX objects share belongs to the first that is split. The frozen states go
        # first, so that whatever they hold is frozen.
        self._split_order = sorted(range(len(options.update)), key=options.update.__getitem__)
        self._specializations: dict[Hashable, list[Specialization]] = {}
        self._previous: dict[Hashable, PreviousCall] = {}  # one at most, under its structure

    def prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> PreparedCall:
        """Flattens and places the arguments, and finds or builds their specialization."""
        signature = self._options.signature
        states, others = signature.sort(args, kwargs)
        other_leaves, others_treedef = jax.tree.flatten((others.donated, others.kept))
        others_key = (
            tuple(others.static),
            tuple(others.donated_slots + others.kept_slots),
            others_treedef,
            _leaf_keys(other_leaves, by_value=False),
        )
        nnx_positions = [i for i in self._split_order if frameworks.is_updated_in_place(states[i])]
        graph, pure = self._splits.split(states, nnx_positions)
        placed = pure
        # Most calls go through this loop once. It starts again when it finds NNX objects inside a
        # container, and after it has placed the state, because both change the key.
        while True:
            leaves, treedef = jax.tree.flatten(placed)
            structure = (others_key, tuple(nnx_positions), treedef, compat.context_mesh())
            previous = _look_up(self._previous, structure)
            if previous and not previous.is_continued_by(graph, leaves):
                previous = None
            specialization: Specialization | None
            if previous and previous.match.continues:
                specialization = previous.match.specialization
            else:
                key = (structure, _leaf_keys(leaves, by_value=True))
                specialization = self._find(key, graph, leaves)
            if specialization is None:
                # These checks visit every node, so they wait for a miss. Arguments that they
                # would catch are never cached, and so always miss.
                if any(map(compat.is_tracer, leaves + other_leaves)):
                    raise InsideTransformError("a step cannot be lowered inside a JAX transform")
                if nested := nnx_state.positions_in(placed):
                    nnx_positions = [i for i in self._split_order if i in nnx_positions + nested]
                    graph, pure = self._splits.split(states, nnx_positions)
                    placed = pure
                    continue
                checks.check_arguments(signature, states, nnx_positions, others)
                specialization = Specialization(self._options, graph, placed, nnx_positions, others)
                self._add(key, specialization)
            arrays = specialization.skeleton.select(leaves)
            if not specialization.placements:
                updated, frozen = specialization.separate(arrays)
                if previous and previous.match.specialization is not specialization:
                    previous = None
                match = Match(structure, specialization, previous.arrays if previous else None)
                return PreparedCall(
                    specialization,
                    match,
                    states,
                    pure,
                    updated,
                    frozen,
                    others.donated,
                    others.kept,
                )
            placed = specialization.skeleton.fill(placing.place(arrays, specialization.placements))

    def run(self, executable: Callable[..., Any], call: PreparedCall) -> PyTree:
        """Runs the specialization's jitted function, or an executable compiled from it."""
        donate = self._options.donate
        frozen = list(itertools.compress(call.frozen, call.match.specialization.frozen_on_devices))
        # Comparing buffers is slow. A training loop avoids it: its state is an earlier step's
        # output, and its batch has other shapes than the state.
        if call.donated or (
            donate
            and (
                call.specialization.may_share_buffers
                or not (call.match.continues or donation.are_known_distinct(call.updated, frozen))
            )
        ):
            self._copy_shared_buffers(call)
        new_arrays, result = call.pass_to(executable)
        if donate:
            arrays = donation.record_step(new_arrays, frozen, call.match.continues)
            self._previous = {call.match.structure: PreviousCall(call.match, arrays)}
        return call.specialization.finish(call.states, call.pure, new_arrays, result)

    def _find(
        self, key: Hashable, graph: GraphDef | None, leaves: list[Any]
    ) -> Specialization | None:
        # The graph is not in the key, because hashing it is slow. `SplitCache` usually returns
        # the same object as before, and then nothing needs comparing either.
        for one in _look_up(self._specializations, key) or ():
            # Nor are numbers, since most are traced. Only the skeleton knows which are static.
            if (one.graph is graph or one.graph == graph) and one.skeleton.has_static_values(
                leaves
            ):
                return one
        return None

    def _add(self, key: Hashable, specialization: Specialization) -> None:
        if sum(map(len, list(self._specializations.values()))) >= _MAX_SPECIALIZATIONS:
            self._specializations.clear()
        self._specializations.setdefault(key, []).append(specialization)

    def _copy_shared_buffers(self, call: PreparedCall) -> None:
        donate = self._options.donate
        donated, treedef = jax.tree.flatten((call.updated if donate else [], call.donated))
        kept = jax.tree.leaves(([] if donate else call.updated, call.frozen, call.kept))
        arrays, call.donated = jax.tree.unflatten(treedef, donation.copy_shared(donated, kept))
        if donate:
            call.updated = arrays


def _look_up(cache: Mapping[Hashable, _Entry], key: Hashable) -> _Entry | None:
    try:
        return cache.get(key)
    except TypeError as error:
        raise TypeError(
            f"static arguments, and leaves that are not arrays, must be hashable: {error}"
        ) from None


def _leaf_keys(leaves: list[Any], *, by_value: bool) -> tuple[object, ...]:
    """Lists what each leaf adds to the cache key: its sharding or, if it has none, its type.

    With `by_value`, a leaf that cannot be traced adds its value too. A state needs that, since
    such a leaf is static.
    """
    try:
        return tuple(map(_sharding_of, leaves))  # the usual case, with no loop in Python
    except AttributeError:
        return tuple(
            getattr(leaf, "sharding", None)
            or (type(leaf), leaf if by_value and not trees.is_traceable(leaf) else None)
            for leaf in leaves
        )
