"""`state_shardings`, `fsdp` and `init_state`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import dali_jax_sharding as djs
from dali_jax_sharding._util import compat
from tests.helpers import AXIS_TYPES, mesh, run_python
from tests.train import models

GRID = mesh(4, 2)


def specs(state, *rules):
    return jax.tree.map(lambda sharding: sharding.spec, djs.state_shardings(state, GRID, rules))


@pytest.mark.filterwarnings("ignore:fsdp.*'odd'")
def test_the_first_matching_rule_wins():
    shapes = {"a": (8, 64), "b": (64, 66), "odd": (33, 33), "small": (8,), "scalar": ()}
    state = {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in shapes.items()}
    got = specs(state, ("^a$|scalar", P("model")), djs.fsdp("data", min_size=100))
    assert got == {"a": P("model"), "b": P("data", None), "odd": P(), "small": P(), "scalar": P()}
    assert specs(state, djs.fsdp(("data", "model"), min_size=1))["a"] == P(None, ("data", "model"))
    assert all(type(spec) is P for spec in got.values())


def test_moments_follow_stacked_parameters():
    params = {"layers": {"w": jnp.zeros((4, 8, 8)), "b": jnp.zeros((4, 8))}, "w": jnp.zeros((8, 8))}
    tx = optax.MultiSteps(optax.chain(optax.clip(1.0), optax.adam(1e-3)), 2)
    rules = ("^params/layers/w$", P("data", None, "model")), ("^params/w$", P("model")), (".*", P())
    got = specs({"params": params, "opt": tx.init(params)}, *rules)
    adam = got["opt"].inner_opt_state[1][0]
    expected = {"layers": {"w": P("data", None, "model"), "b": P()}, "w": P("model")}
    assert got["params"] == adam.mu == adam.nu == got["opt"].acc_grads == expected
    assert adam.count == P()


def test_moments_find_their_parameter_among_namesakes():
    p = {"w": jnp.zeros((8, 8))}
    moments = models.ADAM.init(p)
    got = specs({"ema": p, "params": p, "opt": moments}, ("params/w", P("model")))
    assert (got["opt"][0].mu["w"], got["ema"]["w"]) == (P("model"), P())
    got = specs((p, p, moments, moments), ("^0/w", P("data")), ("^1/w", P("model")))
    assert [got[i][0].nu["w"] for i in (2, 3)] == [P("data"), P("model")]
    got = specs([(p, moments)] * 2, ("^0/0/w", P("data")), ("^1/0/w", P("model")))
    assert [got[i][1][0].nu["w"] for i in (0, 1)] == [P("data"), P("model")]
    sharded = jax.device_put(p, NamedSharding(GRID, P("data")))
    assert djs.init_state(models.ADAM.init, sharded, mesh=GRID)[0].mu["w"].sharding.spec == P(
        "data"
    )


@pytest.mark.parametrize(
    ("kind", "under_mesh", "initializer"),
    [
        (AxisType.Auto, False, models.weights),
        (AxisType.Auto, True, models.weights),
        (AxisType.Explicit, False, models.weights),
        # Random values must not depend on the sharding either.
        (AxisType.Explicit, True, nn.initializers.lecun_normal()),
    ],
)
def test_annotations_come_before_rules(kind, under_mesh, initializer):
    init = functools.partial(models.linen_init, initializer=initializer)
    grid = mesh(4, 2, kind=kind)
    with compat.use_mesh(grid if under_mesh else None):
        (state,) = djs.init_state(init, mesh=grid, rules=[("kernel", P("data"))])
    for tree in (state.params, state.opt_state[0].nu):
        assert tree["Dense_0"]["kernel"].value.sharding == NamedSharding(grid, P(None, "model"))
        assert tree["Dense_1"]["kernel"].sharding == NamedSharding(grid, P("data"))
    for ours, plain in zip(jax.tree.leaves(state), jax.tree.leaves(init()), strict=True):
        np.testing.assert_allclose(ours, plain, atol=1e-6)


def annotated_nnx(names, tx=models.ADAM, **metadata):
    init = nnx.with_partitioning(models.weights, names, **metadata)
    model = nnx.Linear(8, 32, kernel_init=init, rngs=nnx.Rngs(0))
    return model, nnx.Optimizer(model, tx, wrt=nnx.Param)


@pytest.mark.parametrize("kind", AXIS_TYPES)
def test_nnx_annotations_and_rules(kind):
    grid = mesh(4, 2, kind=kind)
    model, optimizer = djs.init_state(
        annotated_nnx, (None, "model"), mesh=grid, rules=[("^0/bias", P("data"))]
    )
    moments = optimizer.opt_state[0].mu
    for kernel, bias in [(model.kernel, model.bias), (moments["kernel"], moments["bias"])]:
        assert kernel[...].sharding == NamedSharding(grid, P(None, "model"))
        assert bias[...].sharding == NamedSharding(grid, P("data"))
    shardings = jax.tree.leaves(djs.state_shardings(model, grid))
    assert [sharding.spec for sharding in shardings] == [P(), P(None, "model")]


def test_logical_axis_names():
    def linen():
        return models.linen_init(names=("embed", "mlp"), box=nn.with_logical_partitioning)

    with nn.logical_axis_rules([("mlp", "model"), ("batch", "data")]):
        (state,) = djs.init_state(linen, mesh=GRID)
        model, _ = djs.init_state(annotated_nnx, ("data", "mlp"), mesh=GRID)
    assert state.params["Dense_0"]["kernel"].value.sharding.spec == P(None, "model")
    assert model.kernel[...].sharding.spec == P("data", "model")
    own = {"sharding_rules": (("mlp", "data"),)}
    model, _ = djs.init_state(lambda: annotated_nnx((None, "mlp"), **own), mesh=GRID)
    assert model.kernel[...].sharding.spec == P(None, "data")
    with pytest.raises(ValueError, match="Dense_0/kernel.*'embed'.*logical_axis_rules"):
        djs.init_state(linen, mesh=GRID)


def test_adafactor():
    tx = optax.adafactor(1e-2, min_dim_size_to_factor=8)  # factors (8, 32), but not (32, 4)
    framework = models.FRAMEWORKS["linen"]
    states = djs.init_state(models.linen_init, tx, mesh=GRID, rules=[("Dense_1/k", P("data"))])
    losses = framework.train(djs.jit_step(framework.step), states, GRID, 3)[1]
    expected = framework.train(jax.jit(framework.step), models.linen_init(tx), None, 3)[1]
    np.testing.assert_allclose(losses, expected, rtol=1e-4)


@pytest.mark.parametrize("factored_from", [4, 128])
def test_adafactor_in_an_nnx_optimizer(factored_from):
    tx = optax.adafactor(1e-2, min_dim_size_to_factor=factored_from)
    model, optimizer = djs.init_state(annotated_nnx, (None, "model"), tx, mesh=GRID)
    v = optimizer.opt_state[0].v["kernel"][...]
    assert v.sharding.spec == (P(None, "model") if v.shape == model.kernel.shape else P())


def test_no_device_holds_a_sharded_parameter_whole(tmp_path):
    """XLA writes out every program that it compiles, as each device runs it."""
    result = run_python(
        """
        import os, sys
        os.environ["XLA_FLAGS"] = f"--xla_dump_to={sys.argv[1]}"
        import jax, optax, dali_jax_sharding as djs
        from tests.helpers import mesh

        def init(key, width):
            params = {"w": jax.random.normal(key, (width, 136))}
            return params, optax.adam(0.1).init(params)

        djs.init_state(init, jax.random.key(1), 1024, mesh=mesh(8), rules=[djs.fsdp("data")])
        """,
        tmp_path,
    )
    programs = "".join(path.read_text() for path in tmp_path.glob("*after_optimizations.txt"))
    assert "f32[128,136]" in programs, result.stderr
    assert "[1024,136]" not in programs


@pytest.mark.parametrize("kind", AXIS_TYPES)
def test_init_state_takes_a_batch_and_weights(kind):
    grid = mesh(4, 2, kind=kind)
    state = djs.init_state(
        lambda batch, given, name: {name: batch["x"].T @ given},
        *(models.batch(0, grid), np.ones((16, 2), np.float32), "w"),
        mesh=grid,
    )
    np.testing.assert_allclose(state["w"], models.batch()["x"].T @ np.ones((16, 2)), atol=1e-5)


def test_a_spec_that_does_not_fit_names_the_leaf():
    def init():
        return {"block": {"w": jnp.zeros((17, 16))}}

    for spec in (P("data"), P(None, None, "data"), P("batch")):
        with pytest.raises(ValueError, match="'block/w'"):
            djs.init_state(init, mesh=mesh(8), rules=[("w", spec)])


def test_a_rule_that_matches_nothing_warns():
    with pytest.warns(UserWarning, match="'kernal'.*matches no leaf.*kernel") as caught:
        specs({"kernel": jnp.zeros(8)}, ("kernal", P()), (".", P()), ("kernel", P()))
    assert len(caught) == 1


@pytest.mark.parametrize("rule", [("embed", "model"), ("w", ("data",)), "w", ("(", P())])
def test_wrong_rules(rule):
    with pytest.raises((TypeError, ValueError), match="PartitionSpec|regular expression"):
        specs({"w": jnp.zeros(8)}, rule)
