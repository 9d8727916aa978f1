"""The jitted function for one kind of call of a step."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding

from dali_jax_sharding._util import compat
from dali_jax_sharding.train import frameworks, nnx_state, trees
from dali_jax_sharding.train.frameworks import GraphDef
from dali_jax_sharding.train.shardings import leaf_shardings
from dali_jax_sharding.train.skeleton import Skeleton
from dali_jax_sharding.train.step import donation, placing, results
from dali_jax_sharding.train.step.signature import OtherArguments, StepSignature, call_with
from dali_jax_sharding.train.trees import PyTree

ConstrainStates = Callable[[tuple[PyTree, ...]], Sequence[PyTree]]


@dataclasses.dataclass(frozen=True)
class StepOptions:
    """The arguments of `jit_step`, checked. `donate` is False whenever `update` is."""

    fn: Callable[..., Any]
    signature: StepSignature
    mesh: Mesh | None
    update: bool
    donate: bool
    constrain: bool | ConstrainStates


class Specialization:
    """A step, specialized to arguments of one structure and one set of shardings.

    It works out once all that such calls have in common. It is cached, so it must keep no array:
    that would hold the array's memory. Shapes and types are left to `jax.jit`'s own cache.

    Attributes:
        graph: the graph of the states' NNX objects, or None.
        skeleton: the pure states without their arrays.
        jitted: takes three lists: the states' arrays, the donated arguments and the kept ones. It
            returns the new states' arrays, and the step's other results.
        placements: for each of the states' arrays, the sharding that it must first be given, or
            None if it has one. The list is empty when they all do.
        assumptions: what a compiled executable depends on but cannot check, since it is given
            only arrays.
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
        self._returned_positions = [i for i in range(len(pure)) if i not in nnx_positions]
        self._static = others.static_values()
        self._traced_slots = others.donated_slots + others.kept_slots
        self._returns_nnx_objects = False  # known once the step has been traced

        self.graph = graph
        self.skeleton = Skeleton.of(pure)
        self.assumptions = (others.static, self._traced_slots, self.skeleton, graph)
        mesh = placing.common_mesh(options.mesh, self._named_leaves(pure, others))
        arrays = self.skeleton.select(jax.tree.leaves(pure))
        self.placements: list[NamedSharding | None] = []
        if mesh is not None and not all(map(placing.is_placed, arrays)):
            defaults = self.skeleton.select(leaf_shardings(pure, mesh, ()))
            pairs = zip(arrays, defaults, strict=True)
            self.placements = [None if placing.is_placed(x) else default for x, default in pairs]
        self.may_share_buffers = bool(others.donated) or donation.could_share(
            arrays, jax.tree.leaves(others.kept)
        )
        self.jitted = self._jit(arrays, _mesh_for_tracing(mesh, pure))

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
        if options.update and options.constrain is True and not self.placements:
            # Left to the compiler, replicated parameters would drift to the sharding of their
            # optimizer's moments, and the second step would compile again.
            same = [x.sharding if placing.is_placed(x) else None for x in state_arrays]
            shardings["out_shardings"] = (same, None)

        def run(
            arrays: list[jax.Array], donated: list[PyTree], others: list[PyTree]
        ) -> tuple[list[jax.Array], PyTree]:
            with compat.use_mesh_in_trace(mesh) if mesh else contextlib.nullcontext():
                return self._trace(arrays, donated + others)

        run.__name__ = getattr(options.fn, "__name__", "step")  # for profiles and compiler logs
        return jax.jit(run, donate_argnums=(0, 1) if options.donate else (1,), **shardings)

    def _trace(
        self, arrays: list[jax.Array], traced: list[PyTree]
    ) -> tuple[list[jax.Array], PyTree]:
        """Runs under `jit`: rebuilds the arguments, calls the step, and flattens the new states."""
        options, nnx_positions = self._options, self._nnx_positions
        states = nnx_state.merge(self.graph, self.skeleton.fill(arrays), nnx_positions)
        states = self._constrained(states)
        others = {**self._static, **dict(zip(self._traced_slots, traced, strict=True))}
        on_entry = [] if options.update else self._nnx_leaves(states)
        result = call_with(options.fn, states, others)
        if nnx_positions:
            result, found = results.hide_nnx_objects(result, [states[i] for i in nnx_positions])
            self._returns_nnx_objects |= found
        if not options.update:
            self._warn_of_lost_writes(states, on_entry)
            return [], result

        # Built a second time, because the step may have changed the first one's dicts in place.
        old = self.skeleton.fill(arrays)
        positions = self._returned_positions
        returned, result = results.take_states(
            result, [old[i] for i in positions], [self._names[i] for i in positions]
        )
        states = self._constrained(nnx_state.replace(states, positions, returned))
        graph, new = nnx_state.split(states, nnx_positions)
        for name, before, after in zip(self._names, old, new, strict=True):
            results.require_same_structure(name, before, after)
        if graph != self.graph:
            raise ValueError(
                "the step changes an attribute of an NNX object that is not a variable, as "
                "train() and eval() do; make that change outside the step"
            )
        return self.skeleton.select(jax.tree.leaves(new)), result

    def _nnx_leaves(self, states: Sequence[PyTree]) -> list[tuple[trees.Keys, object]]:
        pure = nnx_state.split(states, self._nnx_positions)[1]
        return trees.named_leaves({self._names[i]: pure[i] for i in self._nnx_positions})

    def _warn_of_lost_writes(
        self, states: Sequence[PyTree], on_entry: Sequence[tuple[trees.Keys, object]]
    ) -> None:
        # A variable that was not written to still holds the very tracer that it came in with.
        before = dict(on_entry)
        written = [
            trees.join(k) for k, leaf in self._nnx_leaves(states) if leaf is not before.get(k)
        ]
        if written:
            warnings.warn(
                f"the step writes to {written[:5]}, and update=False drops that; call eval() on "
                "the model first, or use update=True to keep metrics and random state",
                stacklevel=2,
            )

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
        if not self._options.update:
            return result
        new = self.skeleton.fill(new_arrays)
        if self._nnx_positions:
            nnx_state.update(states, pure, new, self._nnx_positions)
        return results.put_states([new[i] for i in self._returned_positions], result)


def _mesh_for_tracing(mesh: Mesh | None, pure: PyTree) -> Mesh | None:
    """Returns the mesh that bare `PartitionSpec`s inside the step refer to, if there can be one."""
    # While a mesh is set, unboxing a Linen parameter calls `with_sharding_constraint`, and that
    # raises on Explicit axes.
    boxed = any(map(frameworks.is_linen_box, jax.tree.leaves(pure, frameworks.is_linen_box)))
    return None if mesh and boxed and AxisType.Explicit in mesh.axis_types else mesh
