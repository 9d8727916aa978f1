"""`jit_step`."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from dali_jax_sharding._util import arguments, compat
from dali_jax_sharding.train import checks, donation, frameworks, meshes, packing
from dali_jax_sharding.train.program import Options, Program
from dali_jax_sharding.train.shardings import require_mesh
from dali_jax_sharding.train.signature import Roles

_sharding_of = operator.attrgetter("sharding")


def jit_step(
    fn: Callable[..., Any] | None = None,
    *,
    mesh: Mesh | None = None,
    states: int = 1,
    update: bool = True,
    donate: bool = True,
    constrain: bool | Callable[[tuple[Any, ...]], Sequence[Any]] = True,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    donate_argnums: int | Iterable[int] = (),
) -> Any:
    """Jits `fn(*states, *rest)` so that its state keeps its shardings and its memory.

    A state is a pytree (Optax state, a Linen `TrainState`, an Equinox module) or an NNX object.
    `fn` returns the new value of each state that is not NNX, then any other results. NNX objects
    are updated in place, and references shared between them survive. The wrapper returns what
    `fn` returns, and has `.lower(...)` like a jitted function.

    Args:
        fn: the step. Without it, this returns a decorator.
        mesh: where unplaced state goes, following its Flax annotation or else replicated. By
            default the mesh of the arguments; with no mesh anywhere this is a plain `jit`.
        states: how many of the first arguments are state.
        update: False for a step that only reads its state, which is then neither returned nor
            donated.
        donate: whether the new state reuses the old one's memory, which deletes the old one.
        constrain: True makes state leave with the sharding it came with. A function maps the
            tuple of states to a constrained tuple, on entry and on exit. False leaves it to the
            compiler, which may change shardings and then compile again.
        static_argnums: as for `jax.jit`, counting from the first state.
        static_argnames: as for `jax.jit`.
        donate_argnums: other arguments to donate.
    """
    if mesh is not None:
        require_mesh(mesh)
    if not isinstance(constrain, bool) and not callable(constrain):
        raise TypeError(f"constrain must be True, False or a function, got {constrain!r:.80}")
    count = arguments.integer("states", states, least=0)
    listed: list[Any] = [
        given if isinstance(given, str) or not isinstance(given, Iterable) else tuple(given)
        for given in (static_argnums, static_argnames, donate_argnums)
    ]

    def decorate(function: Callable[..., Any]) -> Step:
        if not callable(function):
            raise TypeError(f"jit_step needs a function, got {function!r:.80}")
        roles = Roles.of(function, count, *listed)
        return Step(Options(function, roles, mesh, update, update and donate, constrain))

    return decorate if fn is None else decorate(fn)


@dataclasses.dataclass(slots=True)
class _Call:
    program: Program
    states: tuple[Any, ...]
    own: tuple[Any, ...]
    """The states after `packing.split`, which still has the NNX objects' own variables."""
    arrays: list[Any]
    donated: list[Any]
    kept: list[Any]


class _InsideTransform(TypeError):
    """The arguments are being traced by `jit`, `grad` or the like."""


class Step:
    """What `jit_step` returns."""

    def __init__(self, options: Options) -> None:
        functools.update_wrapper(self, options.fn, updated=())
        self._options = options
        self._split = packing.Splitter()
        self._programs: dict[Any, list[Program]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            call = self._prepare(args, kwargs)
        except _InsideTransform:  # the outer transform then decides shardings and memory
            return self._options.fn(*args, **kwargs)
        return self._run(call.program.jitted, call)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def lower(self, *args: Any, **kwargs: Any) -> "_Lowered":
        """Lowers the step, for arrays or `jax.ShapeDtypeStruct`s. Nothing is donated."""
        call = self._prepare(args, kwargs)
        return _Lowered(self, call.program, _noting(call.program.jitted.lower, call))

    def _prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> _Call:
        states, rest = self._options.roles.sort(args, kwargs)
        others, others_def = jax.tree.flatten((rest.donated, rest.kept))
        slots = tuple(rest.donated_slots + rest.kept_slots)
        fixed = (tuple(rest.static), slots, others_def, _traits(others, exact=False))
        live = [i for i, state in enumerate(states) if frameworks.is_nnx_state(state)]
        graph, own = self._split(states, live)
        pure = own
        while True:  # once, unless this is the first call of its kind or the state is unplaced
            leaves, treedef = jax.tree.flatten(pure)
            key = (fixed, tuple(live), treedef, _traits(leaves, exact=True), compat.context_mesh())
            program = self._find(key, graph)
            if program is None:
                if any(map(compat.is_tracer, leaves + others)):
                    raise _InsideTransform("a step cannot be lowered inside a JAX transform")
                if nested := [i for i, state in enumerate(pure) if packing.holds_nnx(state)]:
                    live = sorted(live + nested)
                    graph, own = self._split(states, live)
                    pure = own
                    continue
                checks.check_arguments(self._options.roles, states, live, rest)
                if len(self._programs) >= packing.MOST_REMEMBERED:
                    self._programs.clear()
                program = Program(self._options, graph, pure, live, rest)
                self._programs.setdefault(key, []).append(program)
            arrays = program.form.arrays(leaves)
            if not program.targets:
                return _Call(program, states, own, arrays, rest.donated, rest.kept)
            pure = program.form.tree(meshes.place(arrays, program.targets))

    def _find(self, key: Any, graph: Any) -> Program | None:
        """NNX's graph is kept out of the key, since hashing it costs as much as comparing it."""
        try:
            candidates = self._programs.get(key, ())
        except TypeError as error:
            raise TypeError(
                f"static arguments, and leaves that are not arrays, must be hashable: {error}"
            ) from None
        return next(
            (program for program in candidates if program.graph is graph or program.graph == graph),
            None,
        )

    def _run(self, executable: Callable[..., Any], call: _Call) -> Any:
        donate = self._options.donate
        if call.donated or (
            donate and (call.program.lookalikes or not donation.is_remembered(call.arrays))
        ):
            given = (call.arrays if donate else [], call.donated)
            leaves, treedef = jax.tree.flatten(given)
            kept = jax.tree.leaves(([] if donate else call.arrays, call.kept))
            arrays, call.donated = jax.tree.unflatten(treedef, donation.unshare(leaves, kept))
            call.arrays = arrays if donate else call.arrays
        arrays, result = _noting(executable, call)
        if donate:
            donation.remember(arrays)
        return call.program.finish(call.states, call.own, arrays, result)


def _traits(leaves: list[Any], *, exact: bool) -> tuple[Any, ...]:
    """Lists what, besides structure, decides the program: shardings, and `exact` other leaves."""
    try:
        return tuple(map(_sharding_of, leaves))
    except AttributeError:
        return tuple(
            getattr(leaf, "sharding", None)
            or (type(leaf), leaf if exact and not frameworks.is_array(leaf) else None)
            for leaf in leaves
        )


def _noting(function: Callable[..., Any], call: _Call) -> Any:
    try:
        return function(call.arrays, call.donated, call.kept)
    except Exception as error:
        if compat.is_sharding_type_error(error):
            error.add_note(
                "This mesh has Explicit axes, on which every operation must say how its result "
                "is sharded. To leave that to the compiler, build the mesh with "
                "axis_types=(jax.sharding.AxisType.Auto,) * the number of axes."
            )
        raise


class _Stage:
    """One of `jax.stages`' objects, with all its attributes."""

    def __init__(self, step: Step, program: Program, stage: Any) -> None:
        self._step, self._program, self._stage = step, program, stage

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stage, name)


class _Lowered(_Stage):
    def compile(self, *args: Any, **kwargs: Any) -> "_Compiled":
        return _Compiled(self._step, self._program, self._stage.compile(*args, **kwargs))


class _Compiled(_Stage):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the compiled step, on the same arguments as the step itself."""
        call = self._step._prepare(args, kwargs)
        if call.program.compiled_in != self._program.compiled_in:
            raise TypeError(
                "the step was compiled for other static arguments, or a state with other "
                "settings; lower it again, or call the step itself"
            )
        call.program = self._program
        return self._step._run(self._stage, call)
