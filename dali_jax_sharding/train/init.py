"""`init_state`: creates model state that is sharded from the start."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dali_jax_sharding._util import compat
from dali_jax_sharding.train import frameworks, nnx_state, specs, transfer, trees
from dali_jax_sharding.train.constraints import constrain
from dali_jax_sharding.train.moments import Inheritance
from dali_jax_sharding.train.origins import Origin, find_origins
from dali_jax_sharding.train.rules import Rule
from dali_jax_sharding.train.shardings import leaf_shardings, require_mesh
from dali_jax_sharding.train.skeleton import Skeleton
from dali_jax_sharding.train.trees import PyTree

_State = TypeVar("_State")
_SMALL = 2**14  # an array with fewer elements may as well be replicated


def init_state(
    fn: Callable[..., _State],
    *args: Any,
    mesh: Mesh,
    rules: Iterable[Rule] = (),
    abstract: bool = False,
) -> _State:
    """Returns `fn(*args)`, computed straight into the shardings that `state_shardings` gives it.

    No device ever holds a sharded leaf whole. Pretrained weights in `args` may be NumPy arrays, or
    JAX arrays on any devices. They are copied, and stay usable. Where no annotation or rule
    applies, sharded weights keep their sharding. An optimizer's moments follow their parameters,
    also in `init_state(optimizer.init, params, ...)`.

    Args:
        fn: creates the state. It may return any state that `jit_step` takes.
        *args: its arguments. Their arrays are traced, and other leaves are passed as they are.
        mesh: where the state goes.
        rules: as for `state_shardings`.
        abstract: computes nothing, and gives a `jax.ShapeDtypeStruct` with its sharding in place
            of each array. Orbax restores into that. `args` may then be such shapes too.

    Examples:
        >>> import jax, dali_jax_sharding as djs
        >>> from jax.sharding import Mesh, PartitionSpec as P
        >>> mesh = Mesh(jax.devices()[:4], ("model",))
        >>> def init(key):
        ...     return {"w": jax.random.normal(key, (8, 16)), "b": jax.numpy.zeros(16)}
        >>> rules = [("w", P(None, "model"))]
        >>> params = djs.init_state(init, jax.random.key(0), mesh=mesh, rules=rules)
        >>> params["w"].addressable_data(0).shape, params["b"].is_fully_replicated
        ((8, 4), True)
        >>> shapes = djs.init_state(init, jax.random.key(0), mesh=mesh, rules=rules, abstract=True)
        >>> shapes["w"].sharding == params["w"].sharding
        True
    """
    require_mesh(mesh)
    # Flax's annotated initialisers fail on Explicit axes, so `fn` runs on the same devices with
    # Auto axes. Moving the results to `mesh` afterwards copies nothing.
    auto = Mesh(mesh.devices, mesh.axis_names)
    traced = _TracedInit(fn, args, auto)
    skeleton = traced.skeleton
    shapes = skeleton.fill(traced.shapes)
    positions = skeleton.select(list(range(skeleton.treedef.num_leaves)))
    new = [i for i, origin in zip(positions, traced.origins, strict=True) if origin is None]
    found = leaf_shardings(shapes, auto, rules, traced.given, traced.inheritances(auto), new)
    leaf_specs = [sharding.spec for sharding in skeleton.select(found) if sharding]
    final = [NamedSharding(mesh, spec) for spec in leaf_specs]
    arrays: list[Any]
    if abstract:
        arrays = [
            jax.ShapeDtypeStruct(one.shape, one.dtype, sharding=sharding)
            for one, sharding in zip(traced.shapes, final, strict=True)
        ]
    else:
        arrays = _compute(traced, auto, [NamedSharding(auto, spec) for spec in leaf_specs])
        if mesh != auto:
            with _using(None):
                arrays = list(map(jax.device_put, arrays, final))
            if compat.is_tracing():  # there, JAX 0.6's `device_put` leaves Explicit axes alone
                arrays = constrain(arrays, [None if s.is_fully_replicated else s for s in final])
    with_nnx = [] if traced.graph is None else [0]
    return nnx_state.merge(traced.graph, [skeleton.fill(arrays)], with_nnx)[0]


class _TracedInit:
    """The user's function, traced once, with nothing computed or moved.

    Attributes:
        given: the function's arguments, with NNX objects split into plain trees.
        inputs: the arrays that it closes over, then those in its arguments.
        program: takes the inputs, and returns the state's arrays.
        shapes: the shapes of those arrays.
        origins: for each of them, the input that it is made from, if any.
        graph: the graph of the state's NNX objects, or None.
        skeleton: the pure state without its arrays.
    """

    graph: frameworks.GraphDef | None
    skeleton: Skeleton

    def __init__(self, fn: Callable[..., PyTree], args: Sequence[PyTree], mesh: Mesh) -> None:
        # Flattened as a pytree, a pretrained NNX model would lose its tied weights.
        positions = nnx_state.positions_in(args)
        graph, self.given = nnx_state.split(args, positions)
        leaves, treedef = jax.tree.flatten(self.given)
        static = tuple((i, x) for i, x in enumerate(leaves) if not trees.is_array(x))
        given = Skeleton(treedef, static)

        def create(*arrays: jax.Array) -> list[jax.Array | np.ndarray]:
            with frameworks.without_eager_sharding():
                state = fn(*nnx_state.merge(graph, given.fill(arrays), positions))
            # A program can return only arrays, so the rest of the state leaves through `self`.
            self.graph, (pure,) = nnx_state.split([state], nnx_state.positions_in([state]))
            self.skeleton = Skeleton.of(pure)
            return list(map(_strongly_typed, self.skeleton.select(jax.tree.leaves(pure))))

        arrays = given.select(leaves)
        with _using(mesh):
            try:
                self.program, captured = compat.trace_program(create, list(map(_shape_of, arrays)))
            except ValueError as error:
                if "Explicit" in str(error):
                    error.add_note(
                        "The function is traced on Auto axes. If it closes over arrays on Explicit "
                        "axes, pass them to init_state as arguments instead."
                    )
                raise
        self.inputs: list[Any] = captured + arrays
        results = [variable.aval for variable in self.program.outvars]
        self.shapes = [jax.ShapeDtypeStruct(one.shape, one.dtype) for one in results]
        sharded = {i for i, one in enumerate(self.inputs) if specs.is_split(one)}
        self.origins = find_origins(self.program, sharded)

    def inheritances(self, mesh: Mesh) -> list[Inheritance | None]:
        """Says, for each leaf of the state, what it inherits from a sharded input."""
        found: list[Inheritance | None] = []
        for origin, shape in zip(self.origins, self.shapes, strict=True):
            source: Any = origin and self.inputs[origin.index]
            if not origin or not specs.is_split(source) or shape.size < min(source.size, _SMALL):
                found.append(None)
            elif origin.dims is None or (spec := specs.spec_on(mesh, source)) is None:
                found.append(Inheritance(None))
            else:
                found.append(Inheritance(specs.transpose(spec, origin.dims)))
        for i, _ in self.skeleton.static:
            found.insert(i, None)
        return found


def _compute(traced: _TracedInit, mesh: Mesh, shardings: list[NamedSharding]) -> list[jax.Array]:
    """Makes the state's arrays: copies of inputs one by one, then the rest with the program.

    If the program made the copies too, the devices would hold every weight twice: as its argument
    and as its result.
    """
    copies = [_is_direct_copy(origin, traced.inputs) for origin in traced.origins]
    program, needed = compat.prune_program(traced.program, [not copy for copy in copies])
    sources = {origin.index for origin in itertools.compress(traced.origins, copies) if origin}
    for i, source in enumerate(traced.inputs):
        if (needed[i] or i in sources) and isinstance(source, jax.ShapeDtypeStruct):
            names = [keys for keys, leaf in trees.named_leaves(traced.given) if leaf is source]
            raise TypeError(
                f"the state is computed from the argument {trees.join(names[0])!r}, which is only "
                "a shape; pass an array, or abstract=True"
            )

    arrays: dict[int, jax.Array] = {}
    placed: dict[int, jax.Array] = {}  # the inputs that have a plain copy on the mesh by now
    wanted: dict[int, PartitionSpec] = {}  # for an input, the spec that fits a leaf made from it
    with _using(None):
        for i, origin in enumerate(traced.origins):
            if origin is None or not origin.dims:
                continue
            if not shardings[i].is_fully_replicated:
                backwards = tuple(map(origin.dims.index, sorted(origin.dims)))
                wanted[origin.index] = specs.transpose(shardings[i].spec, backwards)
            if copies[i]:
                source = traced.inputs[origin.index]
                in_order = origin.dims == tuple(sorted(origin.dims))
                source = source if in_order else source.transpose(origin.dims)
                arrays[i] = transfer.copy_to(source, shardings[i], traced.shapes[i].dtype)
                if in_order and not origin.is_cast:
                    placed[origin.index] = arrays[i]
        inputs = [
            placed[i] if i in placed else _onto(mesh, traced.inputs[i], wanted.get(i))
            for i in itertools.compress(itertools.count(), needed)
        ]
    if rest := [i for i, copy in enumerate(copies) if not copy]:
        run = functools.partial(compat.run_program, program)
        run.__name__ = "init_state"  # type: ignore[attr-defined]  # for the compiler's logs
        with _using(mesh):
            results = jax.jit(run, out_shardings=[shardings[i] for i in rest])(*inputs)
        arrays.update(zip(rest, results, strict=True))
    return [arrays[i] for i in range(len(copies))]


def _is_direct_copy(origin: Origin | None, inputs: Sequence[Any]) -> bool:
    """Says whether a leaf can be copied from its input, without the program."""
    if origin is None or not origin.is_copy or not origin.dims or compat.is_tracing():
        return False
    return not jax.dtypes.issubdtype(inputs[origin.index].dtype, jax.dtypes.extended)


def _onto(mesh: Mesh, array: Any, spec: PartitionSpec | None) -> Any:
    """Moves an input of the program to `mesh`. A large one gets `spec`, or is spread thinly."""
    own = getattr(array, "sharding", None)
    if compat.is_tracer(array):
        typed = jax.typeof(array).sharding
        on_explicit_axes = not typed.mesh.empty and typed.mesh != mesh.abstract_mesh
        return jax.device_put(array, NamedSharding(mesh, typed.spec)) if on_explicit_axes else array
    if isinstance(own, NamedSharding) and own.mesh.shape == mesh.shape:
        return jax.device_put(array, NamedSharding(mesh, own.spec))
    if math.prod(np.shape(array)) < _SMALL or jax.dtypes.issubdtype(
        array.dtype, jax.dtypes.extended
    ):
        # `jit` refuses an argument that is committed to other devices, and moves any other itself.
        committed = isinstance(array, jax.Array) and array.committed
        return jax.device_put(array, NamedSharding(mesh, PartitionSpec())) if committed else array
    if spec is None:
        spec = PartitionSpec()
        for axis in mesh.axis_names:
            spec = specs.add_axes(spec, axis, array.shape, mesh) or spec
    if compat.is_tracing():
        return jax.device_put(array, NamedSharding(mesh, spec))
    return transfer.copy_to(array, NamedSharding(mesh, spec), _shape_of(array).dtype)


def _using(mesh: Mesh | None) -> contextlib.AbstractContextManager[None]:
    """Sets or clears the current mesh. Inside a transform such as `eval_shape`, it only sets."""
    if not compat.is_tracing():
        return compat.use_mesh(mesh)
    return contextlib.nullcontext() if mesh is None else compat.use_mesh_in_trace(mesh)


def _shape_of(array: Any) -> jax.ShapeDtypeStruct:
    """Returns what `fn` sees of an argument. That has no sharding, which may be of another mesh."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(array.shape, dtype, weak_type=getattr(array, "weak_type", False))


def _strongly_typed(value: Any) -> jax.Array | np.ndarray:
    """Removes the weak type that an array made from a Python number has.

    The first step would return it with a strong type, and the second would then compile again.
    """
    array = value if isinstance(value, jax.Array | np.ndarray) else jax.numpy.asarray(value)
    return array.astype(array.dtype) if jax.typeof(array).weak_type else array
