"""`init_state`."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from dali_jax_sharding._util import compat
from dali_jax_sharding.train import frameworks, nnx_state, trees
from dali_jax_sharding.train.shardings import Rule, leaf_shardings, require_mesh
from dali_jax_sharding.train.skeleton import Skeleton


@dataclasses.dataclass
class _Traced:
    """What tracing the user's function showed."""

    graph: Any
    skeleton: Skeleton


def init_state(fn: Callable[..., Any], *args: Any, mesh: Mesh, rules: Iterable[Rule] = ()) -> Any:
    """Returns `fn(*args)`, computed straight into the shardings that `state_shardings` gives it.

    No device ever holds a sharded leaf whole. `fn` may return any state that `jit_step` takes.
    Arrays in `args` are traced, and their other leaves are passed as they are. The moments
    of `init_state(optimizer.init, params, ...)` follow the shardings that `params` have.
    """
    require_mesh(mesh)
    # Annotated initialisers fail on Explicit axes. The arrays are relabelled afterwards, for free.
    auto = Mesh(mesh.devices, mesh.axis_names)
    leaves, treedef = jax.tree.flatten(args)
    given = Skeleton(treedef, tuple((i, x) for i, x in enumerate(leaves) if not trees.is_array(x)))
    traces: list[_Traced] = []

    @jax.jit
    def create(arrays: list[Any]) -> list[Any]:
        with frameworks.without_eager_sharding():
            state = fn(*given.fill(arrays))
        graph, (pure,) = nnx_state.split([state], [0] if nnx_state.holds_nnx(state) else [])
        traces.append(_Traced(graph, Skeleton.of(pure)))
        arrays = traces[-1].skeleton.select(jax.tree.leaves(pure))
        return [_strongly_typed(array) for array in arrays]

    with compat.use_mesh(None):
        inputs = [_onto(auto, array) for array in given.select(leaves)]
    with compat.use_mesh(auto):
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


def _strongly_typed(value: Any) -> jax.Array:
    """A weakly typed leaf would change its type in the first step, and compile it twice."""
    array = jax.numpy.asarray(value)
    return array.astype(array.dtype) if jax.typeof(array).weak_type else array


def _onto(mesh: Mesh, array: Any) -> Any:
    """Moves a committed array to `mesh`, with its own spec if it is on the same axes."""
    if not isinstance(array, jax.Array) or not array.committed:
        return array
    own = array.sharding
    same_axes = isinstance(own, NamedSharding) and own.mesh.shape == mesh.shape
    spec = (
        own.spec if same_axes and isinstance(own, NamedSharding) else jax.sharding.PartitionSpec()
    )
    return jax.device_put(array, NamedSharding(mesh, spec))
