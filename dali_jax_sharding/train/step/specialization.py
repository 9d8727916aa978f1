"""The jitted function for one kind of call of a step."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding

from dali_jax_sharding._util import compat
from dali_jax_sharding.train import frameworks, nnx_state, trees
from dali_jax_sharding.train.frameworks import GraphDef
from dali_jax_sharding.train.skeleton import Skeleton
from dali_jax_sharding.train.step import donation, placing, results, writes
from dali_jax_sharding.train.step.signature import OtherArguments, StepSignature, call_with
from dali_jax_sharding.train.trees import PyTree

ConstrainStates = Callable[[tuple[PyTree, ...]], Sequence[PyTree]]


@dataclasses.dataclass(frozen=True)
class StepOptions:
    """The arguments of `jit_step`, checked.

    `update` has a flag for each state. `donate` is False when all of them are.
    """

    fn: Callable[..., Any]
    signature: StepSignature
    mesh: Mesh | None
    update: tuple[bool, ...]
    donate: bool
    constrain: bool | ConstrainStates
    compiler_options: dict[str, object] | None


class Specialization:
    """A step, specialized to arguments of one structure and one set of shardings.

    It works out once all that such calls have in common. It is cached, so it must keep no array:
    that would hold the array's memory. Shapes and types are left to `jax.jit`'s own cache.

    Attributes:
        graph: the graph of the states' NNX objects, or None.
        skeleton: the pure states without their arrays.
        jitted: takes four lists: the arrays of the updated states and of the frozen ones, the
            donated arguments and the kept ones. It returns the updated states' new arrays, and
            the step's other results.
        placements: for each of the states' arrays, the sharding that it must first be given, or
            None if it has one. The list is empty when they all do.
        assumptions: what a compiled executable depends on but cannot check, since it is given
            only arrays.
        frozen_on_devices: for each array of the frozen states, whether it is on devices. A number
            or a NumPy array is not, and so shares no buffer.
        may_share_buffers: whether an argument besides the states may share a buffer with
            something that is donated, so that every call must look for that.
    """

    def __init__(
        self,
        options: StepOptions,
        graph: GraphDef | None,
        pure: tuple[PyTree, ...],
        nnx_positions: Sequence[int],
        others: OtherArguments,
    ) -> None:
        self._options = options
        self._names = [options.signature.name(i) for i in range(len(pure))]
        self._nnx_positions = nnx_positions
        self._updated = [i for i, update in enumerate(options.update) if update]
        self._frozen = [i for i, update in enumerate(options.update) if not update]
        self._written_positions = [i for i in nnx_positions if options.update[i]]
        self._returned_positions = [i for i in self._updated if i not in nnx_positions]
        self._static = others.static_values()
        self._traced_slots = others.donated_slots + others.kept_slots
        self._returns_nnx_objects = False  # known once the step has been traced

        self.graph = graph
        self.skeleton = Skeleton.of(pure)
        self._skeletons = [Skeleton.of(state) for state in pure]
        ends = list(itertools.accumulate(one.array_count for one in self._skeletons))
        self._spans = [slice(*span) for span in itertools.pairwise([0, *ends])]
        self.assumptions = (others.static, self._traced_slots, self.skeleton, graph)
        mesh = placing.common_mesh(options.mesh, self._named_leaves(pure, others))
        arrays = self.skeleton.select(jax.tree.leaves(pure))
        self.placements = self._placements(pure, arrays, mesh)
        updated, frozen = self.separate(arrays)
        self.frozen_on_devices = [hasattr(x, "sharding") for x in frozen]
        self.may_share_buffers = bool(others.donated) or donation.could_share(
            updated, jax.tree.leaves(others.kept)
        )
        self.jitted = self._jit(updated, _mesh_for_tracing(mesh, pure))

    def _placements(
        self, pure: PyTree, arrays: list[Any], mesh: Mesh | None
    ) -> list[NamedSharding | None]:
        # A frozen Python number goes to `jit` as it is. So it stays weakly typed, and does not turn
        # the bfloat16 that it multiplies into float32.
        ready = [
            placing.is_placed(x) or not (update or trees.is_array(x))
            for update, span in zip(self._options.update, self._spans, strict=True)
            for x in arrays[span]
        ]
        if mesh is None or all(ready):
            return []
        defaults = self.skeleton.select(placing.default_shardings(pure, mesh))
        return [None if done else default for done, default in zip(ready, defaults, strict=True)]

    def separate(self, arrays: list[Any]) -> tuple[list[Any], list[Any]]:
        """Sorts the arrays of all states into those of the updated states and of the frozen."""
        if not self._frozen:
            return arrays, []
        updated: list[Any] = []
        frozen: list[Any] = []
        for update, span in zip(self._options.update, self._spans, strict=True):
            (updated if update else frozen).extend(arrays[span])
        return updated, frozen

    def _fill(self, positions: Sequence[int], arrays: list[Any]) -> dict[int, PyTree]:
        """Builds the pure states at these positions around their arrays."""
        states, start = {}, 0
        for i in positions:
            end = start + self._skeletons[i].array_count
            states[i], start = self._skeletons[i].fill(arrays[start:end]), end
        return states

    def _named_leaves(
        self, pure: Sequence[PyTree], others: OtherArguments
    ) -> list[tuple[str, object]]:
        traced = {self._options.signature.name(s): value for s, value in others.traced().items()}
        return [
            (trees.join((name, *keys)), leaf)
            for name, tree in (*zip(self._names, pure, strict=True), *traced.items())
            for keys, leaf in trees.named_leaves(tree)
        ]

    def _jit(self, state_arrays: list[Any], mesh: Mesh | None) -> jax.stages.Wrapped:
        options = self._options
        shardings: dict[str, Any] = {}
        if self._updated and options.constrain is True and not self.placements:
            # Left to the compiler, replicated parameters would drift to the sharding of their
            # optimizer's moments, and the second step would compile again.
            same = [x.sharding if placing.is_placed(x) else None for x in state_arrays]
            shardings["out_shardings"] = (same, None)

        def run(
            updated: list[jax.Array],
            frozen: list[jax.Array],
            donated: list[PyTree],
            kept: list[PyTree],
        ) -> tuple[list[jax.Array], PyTree]:
            with compat.use_mesh_in_trace(mesh) if mesh else contextlib.nullcontext():
                step = functools.partial(self._trace, updated, donated + kept)
                has_nnx = any(i in self._nnx_positions for i in self._frozen)
                return writes.trace_and_warn(step, frozen, has_nnx)

        run.__name__ = getattr(options.fn, "__name__", "step")  # for profiles and compiler logs
        return jax.jit(
            run,
            donate_argnums=(0, 2) if options.donate else (2,),
            compiler_options=options.compiler_options,
            **shardings,
        )

    def _trace(
        self, updated: list[jax.Array], traced: list[PyTree], frozen: list[jax.Array]
    ) -> tuple[tuple[list[jax.Array], PyTree], writes.Changes]:
        """Runs under `jit`: rebuilds the arguments, calls the step, and flattens the new states."""
        nnx_positions = self._nnx_positions
        pure = self._fill(self._updated, updated) | self._fill(self._frozen, frozen)
        states = nnx_state.merge(self.graph, [pure[i] for i in sorted(pure)], nnx_positions)
        states = self._constrained(states)
        others = {**self._static, **dict(zip(self._traced_slots, traced, strict=True))}
        on_entry = self._frozen_leaves(states)
        result = call_with(self._options.fn, states, others)
        if nnx_positions:
            result, found = results.hide_nnx_objects(result, [states[i] for i in nnx_positions])
            self._returns_nnx_objects |= found
        changes = writes.changes(on_entry, self._frozen_leaves(states))
        if not self._updated:
            return ([], result), changes

        # Built a second time, because the step may have changed the first one's dicts in place.
        old = self._fill(self._updated, updated)
        positions = self._returned_positions
        returned, result = results.take_states(
            result, [old[i] for i in positions], [self._names[i] for i in positions]
        )
        states = self._constrained(nnx_state.replace(states, positions, returned))
        graph, new = nnx_state.split(states, nnx_positions)
        for i in self._updated:
            results.require_same_structure(self._names[i], old[i], new[i])
            results.warn_of_new_dtypes(self._names[i], old[i], new[i])
        if self._written_positions and graph != self.graph:
            raise ValueError(
                "the step changes an attribute of an NNX object that is not a variable, as "
                "train() and eval() do; make that change outside the step"
            )
        arrays = [self._skeletons[i].select(jax.tree.leaves(new[i])) for i in self._updated]
        return (list(itertools.chain.from_iterable(arrays)), result), changes

    def _frozen_leaves(self, states: Sequence[PyTree]) -> dict[trees.Keys, object]:
        if not self._frozen:
            return {}
        pure = nnx_state.split(states, self._nnx_positions)[1]
        return writes.snapshot({self._names[i]: pure[i] for i in self._frozen})

    def _constrained(self, states: tuple[PyTree, ...]) -> tuple[PyTree, ...]:
        """Applies the user's `constrain`, if it is a function."""
        if not callable(self._options.constrain):
            return states
        given = self._options.constrain(states)
        if not isinstance(given, tuple | list) or len(given) != len(states):
            raise TypeError(
                f"constrain is given a tuple of {len(states)} state(s) and must return one as "
                f"long, got {type(given).__name__}"
            )
        return tuple(given)

    def finish(
        self,
        states: Sequence[PyTree],
        pure: Sequence[PyTree],
        new_arrays: list[jax.Array],
        result: PyTree,
    ) -> PyTree:
        """Turns the outputs of `jitted` into what the step returned, and updates NNX objects.

        `states` are the caller's, and `pure` is what they were split into.
        """
        if self._returns_nnx_objects:
            result = results.reveal_nnx_objects(result, [states[i] for i in self._nnx_positions])
        new = self._fill(self._updated, new_arrays)
        if self._written_positions:
            frameworks.update_nnx(
                *([one[i] for i in self._written_positions] for one in (states, pure, new))
            )
        return results.put_states([new[i] for i in self._returned_positions], result)


def _mesh_for_tracing(mesh: Mesh | None, pure: PyTree) -> Mesh | None:
    """Returns the mesh that bare `PartitionSpec`s inside the step refer to, if there can be one."""
    # While a mesh is set, unboxing a Linen parameter calls `with_sharding_constraint`, and that
    # raises on Explicit axes.
    boxed = any(map(frameworks.is_linen_box, jax.tree.leaves(pure, frameworks.is_linen_box)))
    return None if mesh and boxed and AxisType.Explicit in mesh.axis_types else mesh
