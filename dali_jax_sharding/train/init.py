"""`init_state`: creates model state that is sharded from the start."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dali_jax_sharding._util import compat
from dali_jax_sharding.train import frameworks, nnx_state, trees
from dali_jax_sharding.train.shardings import Rule, leaf_shardings, require_mesh
from dali_jax_sharding.train.skeleton import Skeleton

_State = TypeVar("_State")


class _StateStructure(NamedTuple):
    """All of the new state but its arrays. Only tracing the user's function shows it."""

    graph: frameworks.GraphDef | None
    skeleton: Skeleton


def init_state(
    fn: Callable[..., _State], *args: Any, mesh: Mesh, rules: Iterable[Rule] = ()
) -> _State:
    """Returns `fn(*args)`, computed straight into the shardings that `state_shardings` gives it.

    No device ever holds a sharded leaf whole. The moments of
    `init_state(optimizer.init, params, ...)` follow the shardings that `params` have.

    Args:
        fn: creates the state. It may return any state that `jit_step` takes.
        *args: its arguments. Their arrays are traced, and other leaves are passed as they are.
        mesh: where the state goes.
        rules: as for `state_shardings`.

    Example:
        >>> import jax, dali_jax_sharding as djs
        >>> from jax.sharding import Mesh, PartitionSpec as P
        >>> mesh = Mesh(jax.devices()[:4], ("model",))
        >>> def init(key):
        ...     return {"w": jax.random.normal(key, (8, 16)), "b": jax.numpy.zeros(16)}
        >>> rules = [("w", P(None, "model"))]
        >>> params = djs.init_state(init, jax.random.key(0), mesh=mesh, rules=rules)
        >>> params["w"].addressable_data(0).shape, params["b"].is_fully_replicated
        ((8, 4), True)
    """
    require_mesh(mesh)
    # Flax's annotated initialisers fail on Explicit axes, so `fn` runs on the same devices with
    # Auto axes. Moving the results to `mesh` afterwards copies nothing.
    auto = Mesh(mesh.devices, mesh.axis_names)
    leaves, treedef = jax.tree.flatten(args)
    given = Skeleton(treedef, tuple((i, x) for i, x in enumerate(leaves) if not trees.is_array(x)))
    # `jit` can return only arrays, so the rest of the state leaves the trace through this list.
    traces: list[_StateStructure] = []

    @jax.jit
    def create(arrays: list[Any]) -> list[Any]:
        with frameworks.without_eager_sharding():
            state = fn(*given.fill(arrays))
        graph, (pure,) = nnx_state.split([state], [0] if nnx_state.holds_nnx(state) else [])
        traces.append(_StateStructure(graph, Skeleton.of(pure)))
        arrays = traces[-1].skeleton.select(jax.tree.leaves(pure))
        return [_strongly_typed(array) for array in arrays]

    with compat.use_mesh(None):
        inputs = [_onto(auto, array) for array in given.select(leaves)]
    with compat.use_mesh(auto):
        # The rules need the shapes, and `out_shardings` needs the rules' answers.
        shapes = jax.eval_shape(create, inputs)
        skeleton = traces[-1].skeleton
        shardings = skeleton.select(
            leaf_shardings(skeleton.fill(shapes), auto, rules, given.fill(inputs))
        )
        arrays = jax.jit(create, out_shardings=shardings)(inputs)
    if mesh != auto:
        with compat.use_mesh(None):
            arrays = [_onto(mesh, array) for array in arrays]
    graph = traces[-1].graph
    return nnx_state.merge(graph, [skeleton.fill(arrays)], [] if graph is None else [0])[0]


def _strongly_typed(value: jax.typing.ArrayLike) -> jax.Array:
    """Removes the weak type that an array made from a Python number has.

    The first step would return it with a strong type, and the second would then compile again.
    """
    array = jax.numpy.asarray(value)
    return array.astype(array.dtype) if jax.typeof(array).weak_type else array


def _onto(mesh: Mesh, array: Any) -> Any:
    """Moves a committed array to `mesh`, replicated unless its own mesh has the same axes.

    `jit` refuses an argument that is committed to other devices, and moves any other by itself.
    """
    if not isinstance(array, jax.Array) or not array.committed:
        return array
    own = array.sharding
    if isinstance(own, NamedSharding) and own.mesh.shape == mesh.shape:
        return jax.device_put(array, NamedSharding(mesh, own.spec))
    return jax.device_put(array, NamedSharding(mesh, PartitionSpec()))
