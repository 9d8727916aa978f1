"""One jitted program for one kind of call of a step."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import AxisType, Mesh

from dali_jax_sharding._util import compat
from dali_jax_sharding.train import donation, frameworks, meshes, packing, results, signature, trees
from dali_jax_sharding.train.packing import Form
from dali_jax_sharding.train.shardings import leaf_shardings
from dali_jax_sharding.train.signature import Rest, Roles


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `jit_step`."""

    fn: Callable[..., Any]
    roles: Roles
    mesh: Mesh | None
    update: bool
    donate: bool
    constrain: bool | Callable[[tuple[Any, ...]], Sequence[Any]]


class Program:
    """What follows from the structure and the shardings of the arguments. It keeps no array.

    Attributes:
        jitted: takes the state's arrays, the donated arguments and the others. It returns the
            new state's arrays and the other results.
        targets: for each of the state's arrays, where it must first be put, or None. The list is
            empty when they are all in place.
        compiled_in: what an executable takes for granted, and does not check itself.
        lookalikes: another argument could share a buffer with a donated one.
    """

    def __init__(
        self, options: Options, graph: Any, pure: tuple[Any, ...], live: Sequence[int], rest: Rest
    ) -> None:
        self._options, self.graph, self._live = options, graph, live
        self._names = [options.roles.name(i) for i in range(len(pure))]
        self._static = {slot: value for slot, _, value in rest.static}
        self._slots = rest.donated_slots + rest.kept_slots
        self.returned = [i for i in range(len(pure)) if i not in live]
        self.form = Form.of(pure)
        self.compiled_in = (rest.static, self._slots, self.form, graph)
        self._returns_objects = False
        others = {options.roles.name(slot): value for slot, value in rest.traced().items()}
        named = [
            (trees.join((name, *keys)), leaf)
            for name, tree in (*zip(self._names, pure, strict=True), *others.items())
            for keys, leaf in trees.named_leaves(tree)
        ]
        mesh = meshes.common_mesh(options.mesh, named)
        arrays = self.form.arrays(jax.tree.leaves(pure))
        self.targets: list[Any] = []
        if mesh is not None and not all(map(meshes.is_placed, arrays)):
            defaults = self.form.arrays(leaf_shardings(pure, mesh, ()))
            pairs = zip(arrays, defaults, strict=True)
            self.targets = [None if meshes.is_placed(x) else default for x, default in pairs]
        kinds = {donation.kind(x) for x in arrays if isinstance(x, jax.Array)}
        self.lookalikes = bool(rest.donated) or any(
            isinstance(x, jax.Array) and donation.kind(x) in kinds
            for x in jax.tree.leaves(rest.kept)
        )
        shardings: dict[str, Any] = {}
        if options.update and options.constrain is True and not self.targets:
            kept = [x.sharding if meshes.is_placed(x) else None for x in arrays]
            shardings["out_shardings"] = (kept, None)

        context = mesh
        # Under a mesh, a Linen box constrains its value as it opens, which Explicit axes refuse.
        boxed = any(map(frameworks.is_linen_box, jax.tree.leaves(pure, frameworks.is_linen_box)))
        if mesh and boxed and AxisType.Explicit in mesh.axis_types:
            context = None

        def run(arrays: list[Any], donated: list[Any], others: list[Any]) -> tuple[list[Any], Any]:
            with compat.use_mesh_in_trace(context) if context else contextlib.nullcontext():
                return self._trace(arrays, donated + others)

        run.__name__ = getattr(options.fn, "__name__", "step")  # for profiles and compiler logs
        self.jitted = jax.jit(run, donate_argnums=(0, 1) if options.donate else (1,), **shardings)

    def _trace(self, arrays: list[Any], others: list[Any]) -> tuple[list[Any], Any]:
        options, live = self._options, self._live
        states = self._constrained(packing.merge(self.graph, self.form.tree(arrays), live))
        rest = {**self._static, **dict(zip(self._slots, others, strict=True))}
        entered = [] if options.update else self._nnx_leaves(states)
        result = signature.call(options.fn, states, rest)
        if live:
            result, found = results.hide_objects(result, [states[i] for i in live])
            self._returns_objects |= found
        if not options.update:
            self._warn_of_lost_writes(states, entered)
            return [], result
        old = self.form.tree(arrays)  # anew, since the step may have changed its own in place
        returned, result = results.take_states(
            result, [old[i] for i in self.returned], [self._names[i] for i in self.returned]
        )
        replaced = dict(zip(self.returned, returned, strict=True))
        states = self._constrained(tuple(replaced.get(i, one) for i, one in enumerate(states)))
        graph, new = packing.split(states, live)
        for name, before, after in zip(self._names, old, new, strict=True):
            results.require_same_structure(name, before, after)
        if graph != self.graph:
            raise ValueError(
                "the step changes an attribute of an NNX object that is not a variable, as "
                "train() and eval() do; make that change outside the step"
            )
        return self.form.arrays(jax.tree.leaves(new)), result

    def _nnx_leaves(self, states: Sequence[Any]) -> list[tuple[trees.Keys, Any]]:
        pure = packing.split(states, self._live)[1]
        return trees.named_leaves({self._names[i]: pure[i] for i in self._live})

    def _warn_of_lost_writes(
        self, states: Sequence[Any], entered: Sequence[tuple[trees.Keys, Any]]
    ) -> None:
        before = dict(entered)
        written = [
            trees.join(k) for k, leaf in self._nnx_leaves(states) if leaf is not before.get(k)
        ]
        if written:
            warnings.warn(
                f"the step writes to {written[:5]}, and update=False drops that; call eval() on "
                "the model first, or use update=True to keep metrics and random state",
                stacklevel=2,
            )

    def _constrained(self, states: tuple[Any, ...]) -> tuple[Any, ...]:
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
        self, states: Sequence[Any], own: Sequence[Any], arrays: list[Any], result: Any
    ) -> Any:
        """Writes the new variables into the NNX objects, and returns what the step did."""
        if self._returns_objects:
            result = results.reveal_objects(result, [states[i] for i in self._live])
        if not self._options.update:
            return result
        pure = self.form.tree(arrays)
        if self._live:
            packing.update(states, own, pure, self._live)
        return results.put_states([pure[i] for i in self.returned], result)
