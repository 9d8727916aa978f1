"""Contract tests: what `_util/compat.py` and `_util/stacks.py` rely on, in every JAX release."""

import socket
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from dali_jax_sharding._util import compat, stacks
from tests.helpers import mesh, rows_on, run_python

X = np.arange(32, dtype=np.float32).reshape(8, 4)


def on_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_x64_is_enabled_for_one_block_on_one_thread():
    with compat.enable_x64(True):
        assert compat.x64_enabled() and jax.device_put(np.int64(2**40)).item() == 2**40
        assert not on_another_thread(compat.x64_enabled)
    assert not compat.x64_enabled()


def test_reshard_acts_on_explicit_axes():
    rows = rows_on(4, kind=AxisType.Explicit)
    whole = jax.device_put(X, NamedSharding(rows.mesh, P()))
    assert jax.jit(lambda x: compat.reshard(x, rows))(whole).sharding.is_equivalent_to(rows, 2)


def test_single_device_sharding():
    device = jax.devices()[3]
    assert compat.single_device_sharding(device) == jax.device_put(X, device).sharding


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_arrays_are_made_like_another(kind):
    first = jax.device_put(X, rows_on(4, 2, order=(5, 2, 7, 0, 3, 6, 1, 4), kind=kind))
    indices = first.sharding.addressable_devices_indices_map(X.shape)
    made = compat.maker_of_arrays_like(first, list(indices))([-X[i] for i in indices.values()])
    assert (jax.typeof(made), made.sharding) == (jax.typeof(first), first.sharding)
    assert made.committed and (made + first).tolist() == np.zeros_like(X).tolist()


def test_is_tracer():
    seen = []
    for transform in (jax.eval_shape, lambda fn, x: jax.grad(fn)(x)):
        transform(lambda x: seen.append(compat.is_tracer(x)) or x, 1.0)
    assert seen == [True, True]
    assert not compat.is_tracer(jax.device_put(X))


def test_is_tracing():
    seen = []
    jax.eval_shape(lambda: seen.append(compat.is_tracing()))
    assert seen == [True] and not compat.is_tracing()


def test_a_program_is_traced_pruned_and_run():
    shapes = [jax.ShapeDtypeStruct((4,), "float32")] * 2
    program, captured = compat.trace_program(lambda a, b: [jax.jit(jnp.sin)(a), X + b], shapes)
    np.testing.assert_array_equal(captured, [X])
    first, *others = map(compat.called_program, program.eqns)
    assert first.eqns[0].primitive.name == "sin" and set(others) == {None}
    pruned, needed = compat.prune_program(program, [False, True])
    assert needed == [True, False, True]
    np.testing.assert_array_equal(compat.run_program(pruned, X, X[0]), [X + X[0]])


def with_vjp():
    sine = jax.custom_vjp(jnp.sin)
    sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, change: (change * jnp.cos(x),))
    return sine


def with_jvp():
    sine = jax.custom_jvp(jnp.sin)
    sine.defjvps(lambda change, _, x: change * jnp.cos(x))
    return sine


@pytest.mark.parametrize("make", [lambda: jax.checkpoint(jnp.sin), with_jvp, with_vjp])
def test_other_transforms_that_only_call_a_program(make):
    (equation,) = jax.make_jaxpr(make())(X).eqns
    assert "sin" in str(compat.called_program(equation))


def test_a_sharding_type_error_is_recognised():
    grid = mesh(4, 2, kind=AxisType.Explicit)
    a, b = (jax.device_put(X, NamedSharding(grid, P(axis))) for axis in grid.axis_names)
    with pytest.raises(Exception, match="incompatible shardings") as caught:
        jax.jit(jnp.add)(a, b)
    assert compat.is_sharding_type_error(caught.value)
    assert not compat.is_sharding_type_error(TypeError())


def test_a_mesh_is_set_for_one_block_on_one_thread():
    with compat.use_mesh(mesh(4, 2)):
        assert jax.sharding.get_abstract_mesh() == mesh(4, 2).abstract_mesh
        assert on_another_thread(compat.context_mesh) is None
        with compat.without_mesh():
            assert compat.context_mesh() is None and jax.sharding.get_abstract_mesh().empty
        with pytest.raises(ZeroDivisionError), compat.use_mesh(mesh(2)):
            raise ZeroDivisionError
        assert compat.context_mesh() == mesh(4, 2)
    assert compat.context_mesh() is None


def test_a_bare_spec_finds_a_mesh_that_is_set_inside_a_trace():
    @jax.jit
    def split(x):
        with compat.use_mesh_in_trace(mesh(4)):
            return jax.lax.with_sharding_constraint(x, P("data"))

    whole = jax.device_put(X, NamedSharding(mesh(4), P()))
    assert split(whole).sharding.is_equivalent_to(rows_on(4), 2)


def test_a_spec_is_cut_to_the_rank():
    sharding = NamedSharding(mesh(4, 2), P("data", "model"))
    specs = [compat.fit_to_rank(sharding, rank).spec for rank in range(4)]
    assert specs == [P(), P("data"), P("data", "model"), P("data", "model")]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_positional_sharding_is_fitted_to_the_rank():
    if not hasattr(jax.sharding, "PositionalSharding"):
        pytest.skip("this JAX has no PositionalSharding")
    sharding = jax.sharding.PositionalSharding(jax.devices()).reshape(4, 2)
    shapes = [compat.fit_to_rank(sharding, rank).shard_shape((8,) * rank) for rank in (1, 2, 3)]
    assert shapes == [(2,), (2, 4), (2, 4, 8)]


@pytest.fixture(params=[False, True], ids=["with the axis", "without the axis"])
def rank_reduction(request):
    """Makes `pmap` drop the first axis from its shards, in the releases that still can."""
    option = "jax_pmap_no_rank_reduction"
    if not request.param:
        yield False
    elif hasattr(jax.sharding, "PositionalSharding"):  # JAX 0.6
        jax.config.update(option, False)
        yield True
        jax.config.update(option, True)
    else:
        pytest.skip("this JAX's shards always keep the axis")


def test_the_shards_of_a_pmap_stack(rank_reduction):
    stack = jax.pmap(lambda x: x + 1)(X)
    shards = sorted(stack.addressable_shards, key=lambda shard: shard.device.id)
    assert [list(compat.shard_rows(shard, stack)) for shard in shards] == [[i] for i in range(8)]
    assert {compat.shard_lacks_stack_axis(shard, stack) for shard in shards} == {rank_reduction}


def test_a_replicated_shard_has_every_row():
    whole = jax.device_put(X, NamedSharding(mesh(2), P()))
    assert compat.shard_rows(whole.addressable_shards[1], whole) == range(8)


def test_pmap_takes_a_stack_with_no_transfer():
    devices = jax.devices()[::-1]
    stack = jax.device_put(X, stacks.stack_sharding(devices))
    with jax.transfer_guard("disallow"):
        doubled = jax.pmap(lambda x: x + x, devices=devices)(stack)
    np.testing.assert_array_equal(doubled, 2 * X)


def test_the_key_value_store_of_a_distributed_job():
    assert compat.coordination_client() is None
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    result = run_python(
        """
        import sys, jax
        from dali_jax_sharding._util import compat

        jax.distributed.initialize(
            coordinator_address=sys.argv[1],
            coordinator_bind_address=sys.argv[1],
            num_processes=1,
            process_id=0,
            cluster_detection_method="deactivate",
        )
        store = compat.coordination_client()
        store.key_value_set("folder/0", "text")
        print(store.key_value_dir_get("folder/"), store.key_value_dir_get("empty/"))
        """,
        f"127.0.0.1:{port}",
    )
    assert result.stdout.endswith("[('folder/0', 'text')] []\n"), result.stderr
