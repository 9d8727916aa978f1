"""`init_state` with weights that exist already, and with `abstract=True`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import dali_jax_sharding as djs
from benchmarks import weights
from dali_jax_sharding._util import compat
from tests.distributed.launch import launch
from tests.helpers import AXIS_TYPES, mesh
from tests.train import models
from tests.train.models import ADAM, FRAMEWORKS, arrays

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

GRID = mesh(4, 2)
EXPLICIT = mesh(4, 2, kind=AxisType.Explicit)
W = np.random.default_rng(0).normal(size=(256, 64)).astype(np.float32)
BOTH = P("data", "model")


def on(spec, value=W, grid=GRID):
    return jax.device_put(value, NamedSharding(grid, spec))


SOURCES = {
    "NumPy": lambda: W.copy(),
    "float64": lambda: W.astype(np.float64),
    "uncommitted": lambda: jnp.array(W),
    "one device": lambda: jax.device_put(W.copy(), jax.devices()[3]),
    "replicated": lambda: on(P()) + 0,
    "the same sharding": lambda: on(BOTH) + 0,
    "another spec": lambda: on(P(None, "data")) + 0,
    "Explicit axes": lambda: on(BOTH, grid=EXPLICIT) + 0,
    "other devices": lambda: on(P("data"), grid=mesh(2, order=(7, 2))) + 0,
    "another order": lambda: on(BOTH, grid=mesh(4, 2, order=range(7, -1, -1))) + 0,
}
DOUBLE = djs.jit_step(lambda state: jax.tree.map(lambda leaf: leaf * 2, state))


@pytest.mark.parametrize("source", SOURCES)
def test_weights_are_copied_from_anywhere(source):
    given = SOURCES[source]()
    rules = [("split", BOTH), ("whole", P())]
    for grid in (GRID, EXPLICIT):
        with compat.use_mesh(grid):
            state = djs.init_state(
                lambda w: {"split": w, "whole": w}, given, mesh=grid, rules=rules
            )
        assert state["split"].sharding == NamedSharding(grid, BOTH)
        assert state["whole"].sharding == NamedSharding(grid, P())
        # The state is donated here, and the weights must outlive that.
        np.testing.assert_array_equal(list(DOUBLE(state).values()), [2 * W] * 2)
        np.testing.assert_array_equal(given * 1, W)


def test_the_state_does_not_change_with_the_numpy_array():
    memory = np.zeros(W.size + 16, np.float32)
    start = -memory.ctypes.data % 64 // 4  # JAX takes aligned memory without a copy
    given = memory[start : start + W.size].reshape(W.shape)
    state = djs.init_state(lambda w: w, given, mesh=GRID, rules=[djs.fsdp("data")])
    given += 1
    assert not np.any(state)


def from_plain(given):
    return given, ADAM.init(given)


def from_linen(params):
    return (TrainState.create(apply_fn=models.Linen().apply, params=params, tx=ADAM),)


def from_equinox(model):
    return model, ADAM.init(eqx.filter(model, eqx.is_array))


def from_nnx(model, probe):
    return model, probe, nnx.Optimizer(model, ADAM, wrt=nnx.Param)


PRETRAINED = {
    "plain": (from_plain, lambda: models.plain_init()[:1]),
    "linen": (from_linen, lambda: (models.linen_init(box=lambda init, _: init)[0].params,)),
    "equinox": (from_equinox, lambda: models.equinox_init()[:1]),
    "nnx": (from_nnx, lambda: models.nnx_init()[:2]),
}


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_sharded_weights_keep_their_sharding_and_their_moments_follow(name):
    wrap, make = PRETRAINED[name]
    given = djs.init_state(make, mesh=GRID, rules=[djs.fsdp("data", min_size=64)])
    states = djs.init_state(wrap, *given, mesh=GRID)
    matrices = [array for array in arrays(states) if array.ndim == 2]
    assert len(matrices) >= 6
    assert {array.addressable_data(0).size * 4 == array.size for array in matrices} == {True}
    if name == "nnx":
        assert states[0].first is states[1].layer and states[0] is not given[0]
    kept = states[0].params if name == "linen" else states[: len(given)]
    for new, old in zip(arrays(kept), arrays(given), strict=True):
        assert new.sharding.is_equivalent_to(old.sharding, old.ndim) and np.all(new == old)


def test_pretrained_weights_train_like_fresh_ones():
    given = jax.tree.map(np.asarray, models.plain_init()[0])
    states = djs.init_state(from_plain, given, mesh=GRID, rules=[djs.fsdp("data", min_size=1)])
    losses = FRAMEWORKS["plain"].train(djs.jit_step(models.plain_step, states=2), states, GRID, 4)[
        1
    ]
    np.testing.assert_allclose(losses, models.reference_losses("plain", 4), rtol=2e-4)


def converted(w):
    return {
        "cast": w.astype(jnp.bfloat16),
        "twice": w.astype(jnp.bfloat16).astype(jnp.float32),
        "transposed": w.T,
        "scaled": jnp.where(w > 0, w * 2, 0).T,
        "quantized": (w * 8).round().astype(jnp.int8),
        "copy": jnp.array(w),
        "magnitude": jnp.sign(w) * jax.nn.relu(jnp.abs(w)) ** 2,
        "merged": jnp.ones((256, 2)) @ jnp.zeros((2, 64)) + w,
    }


@pytest.mark.parametrize("source", ["NumPy", "one device", "the same sharding", "Explicit axes"])
def test_weights_that_are_converted_on_the_way(source):
    rules = [("transposed|scaled", P("model", "data")), ("", BOTH)]
    sharded = source in ("the same sharding", "Explicit axes")  # these need no rule
    state = djs.init_state(converted, SOURCES[source](), mesh=GRID, rules=[] if sharded else rules)
    for key, expected in converted(jnp.asarray(W)).items():
        np.testing.assert_array_equal(state[key], expected, key, strict=True)
        assert state[key].sharding.spec == (BOTH if expected.shape == W.shape else rules[0][1])


def test_weights_that_the_function_closes_over():
    given = {"sharded": on(BOTH), "host": W}
    params, (moments, _) = djs.init_state(
        lambda: from_plain(given), mesh=GRID, rules=[("host", P("model"))]
    )
    for tree in (params, moments.mu):
        assert (tree["sharded"].sharding.spec, tree["host"].sharding.spec) == (BOTH, P("model"))
    np.testing.assert_array_equal(list(params.values()), [W, W])


def test_rules_come_before_the_given_sharding_and_can_add_to_it():
    given = {"w": on(P(None, "model"))}
    for combine, expected in [(False, P("data", None)), (True, BOTH)]:
        rules = [djs.fsdp("data", combine=combine)]
        params, (moments, _) = djs.init_state(
            from_plain, given, mesh=GRID, rules=rules, abstract=True
        )
        assert params["w"].sharding.spec == moments.nu["w"].sharding.spec == expected


def test_a_sharding_carries_over_to_another_mesh_by_axis_name():
    given = {"w": on(P("data"), grid=mesh(8))}
    params, (moments, _) = djs.init_state(from_plain, given, mesh=GRID)
    alone, _ = djs.init_state(ADAM.init, given, mesh=GRID, abstract=True)
    for tree in (params, moments.mu, alone.mu):
        assert tree["w"].sharding == NamedSharding(GRID, P("data"))


@pytest.mark.parametrize(
    ("given", "change"),
    [
        (lambda: on(P("x"), grid=Mesh(jax.devices(), ("x",))), lambda w: w),
        (lambda: on(BOTH), lambda w: w.reshape(64, 256)),
        (lambda: on(BOTH), lambda w: jnp.stack([w, w])),
        (lambda: on(BOTH), lambda w: jnp.pad(w, [(0, 8), (0, 0)])),
        (lambda: on(BOTH), lambda w: jnp.sort(w, axis=0)),
    ],
)
def test_a_sharding_that_is_lost_gives_a_warning(given, change):
    with pytest.warns(UserWarning, match="'w' .* will be replicated"):
        djs.init_state(lambda w: {"w": change(w)}, given(), mesh=GRID, abstract=True)
    state = djs.init_state(lambda w: {"w": change(w)}, given(), mesh=GRID, rules=[djs.fsdp("data")])
    np.testing.assert_array_equal(state["w"], change(W))


def test_a_sum_inherits_from_its_sharded_term():
    state = djs.init_state(lambda a, b: a + b, W, on(BOTH), mesh=GRID, abstract=True)
    assert state.sharding.spec == BOTH


@pytest.mark.parametrize("order", [1, -1])
def test_moments_that_could_belong_to_either_of_two_models(order):
    def init(*models):
        return *models, ADAM.init(models[0])

    given = [{"w": on(P())}, {"w": on(BOTH)}][::order]
    with pytest.warns(UserWarning, match="'2/0/mu/w'.* could belong to any"):
        state = djs.init_state(init, *given, mesh=GRID, abstract=True)
    assert state[2][0].mu["w"].sharding.spec == BOTH
    state = djs.init_state(init, *given, mesh=GRID, rules=[("mu|nu", P("data"))], abstract=True)
    assert state[2][0].mu["w"].sharding.spec == P("data")


def test_the_moments_of_a_hand_written_optimizer_follow_too():
    def zeros(params):
        return jax.tree.map(jnp.zeros_like, params)

    options = {"mesh": GRID, "abstract": True}
    given = {"w": on(BOTH)}
    state = djs.init_state(lambda p: {"params": p, "momentum": zeros(p)}, given, **options)
    assert state["momentum"]["w"].sharding.spec == BOTH
    assert djs.init_state(zeros, given, **options)["w"].sharding.spec == BOTH
    state = djs.init_state(
        lambda p: {"params": p, "opt_state": zeros(p)},
        {"w": W},
        rules=[("params", BOTH)],
        **options,
    )
    assert state["opt_state"]["w"].sharding.spec == BOTH


def test_an_optimizer_alone():
    options = {"mesh": GRID, "abstract": True}
    moments, _ = djs.init_state(ADAM.init, {"w": on(P())}, rules=[djs.fsdp("data")], **options)
    assert moments.mu["w"].sharding.spec == P("data", None)
    elsewhere = {"w": on(P("x"), grid=Mesh(jax.devices(), ("x",)))}
    with pytest.warns(UserWarning, match="'0/mu/w'.* will be replicated"):
        djs.init_state(ADAM.init, elsewhere, **options)


def test_closed_over_weights_on_explicit_axes_say_what_to_do():
    given = on(BOTH, grid=EXPLICIT)
    with pytest.raises(ValueError, match="pass them to init_state as arguments"):
        djs.init_state(lambda: given * 2, mesh=EXPLICIT)


def test_explicit_axes_are_inherited_inside_a_transform():
    init = jax.jit(lambda w: djs.init_state(from_plain, {"w": w}, mesh=EXPLICIT))
    params, (moments, _) = init(on(BOTH, grid=EXPLICIT))
    assert params["w"].sharding.spec == moments.mu["w"].sharding.spec == BOTH


@pytest.mark.parametrize("source", ["NumPy", "one device"])
def test_an_argument_that_is_computed_with_is_never_replicated(source):
    seen = []

    def init(w):
        jax.debug.inspect_array_sharding(w, callback=lambda s: seen.append(s.shard_shape(W.shape)))
        return jnp.abs(w).max()

    assert djs.init_state(init, SOURCES[source](), mesh=GRID) == np.abs(W).max()
    assert [np.prod(shape) for shape in seen] == [W.size // 8]


def test_peak_memory_is_near_that_of_device_put():
    for source, peaks in weights.peaks(64, rounds=1).items():
        assert 60 < peaks["init_state"][0] <= 1.3 * peaks["device_put"][0], (source, peaks)


def test_unplaced_moments_follow_placed_parameters_into_a_step():
    params = {"w": on(BOTH)}
    moments = jax.tree.map(np.asarray, ADAM.init(params))
    _, (moments, _) = djs.jit_step(lambda *states: states, states=2)(params, moments)
    assert moments.mu["w"].sharding.spec == BOTH


@pytest.mark.parametrize("name", FRAMEWORKS)
@pytest.mark.parametrize("kind", AXIS_TYPES)
def test_abstract_state_and_eval_shape(name, kind, compilations):
    grid, calls = mesh(4, 2, kind=kind), []

    def init():
        calls.append(None)
        return FRAMEWORKS[name].init()

    def forms(state):
        return [(x.shape, x.dtype) for x in jax.tree.leaves(state) if hasattr(x, "shape")]

    options = {"mesh": grid, "rules": [djs.fsdp("data", min_size=64)]}
    abstract = djs.init_state(init, abstract=True, **options)
    assert len(calls) == 1 and not compilations and not arrays(abstract)
    # Plain `eval_shape` cannot return the functions in an Equinox module.
    eval_shape = eqx.filter_eval_shape if name == "equinox" else jax.eval_shape
    assert forms(eval_shape(lambda: djs.init_state(init, **options))) == forms(abstract)
    if kind is AxisType.Explicit:
        real = djs.init_state(init, **options)
        assert forms(real) == forms(abstract)
        assert djs.describe_state(real) == djs.describe_state(abstract)


@pytest.mark.parametrize("grid", [GRID, EXPLICIT], ids=["Auto", "Explicit"])
def test_init_state_inside_a_transform(grid):
    def init(w):
        return djs.init_state(from_plain, {"w": w}, mesh=grid, rules=[("w", BOTH)])

    for given in (W, on(P("model"), grid=grid)):
        assert jax.eval_shape(init, given)[1][0].mu["w"].shape == W.shape
        assert jax.eval_shape(lambda given=given: init(given))[0]["w"].shape == W.shape
    params, _ = jax.jit(init)(given)
    assert params["w"].sharding.is_equivalent_to(NamedSharding(grid, BOTH), 2)
    np.testing.assert_array_equal(params["w"], W)


def test_shapes_as_arguments():
    given = {"w": jax.ShapeDtypeStruct(W.shape, W.dtype, sharding=NamedSharding(GRID, BOTH))}
    params, (moments, _) = djs.init_state(from_plain, given, mesh=GRID, abstract=True)
    assert params["w"].sharding.spec == moments.mu["w"].sharding.spec == BOTH
    assert djs.init_state(ADAM.init, given, mesh=GRID)[0].mu["w"].sharding.spec == BOTH
    with pytest.raises(TypeError, match="'0/w', which is only a shape.*abstract=True"):
        djs.init_state(from_plain, given, mesh=GRID)


def test_two_processes_load_weights_and_follow_the_pmap_guide():
    """Both are in one job, since starting it takes most of the time."""
    for outcome in launch("job", 2, 4, module="tests.train.workers"):
        report = outcome.value
        assert report["weights"] == dict.fromkeys(["NumPy", "one", "local", "global"], True)
        np.testing.assert_allclose(report["pmap"], report["jit"], rtol=1e-4)
