"""`constrain`, `scan`, `microbatches` and `masked_mean`."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax.core import FrozenDict
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import dali_jax_sharding as djs
from dali_jax_sharding._util import compat
from tests.helpers import AXIS_TYPES, mesh, rows_on
from tests.train import models

MOVES = re.compile(r"all-gather|all-to-all|collective-permute")


@pytest.mark.parametrize("types", [(kind,) * 2 for kind in AXIS_TYPES] + [tuple(AXIS_TYPES)])
@pytest.mark.parametrize("jitted", [False, True])
@pytest.mark.parametrize("named_by", ["sharding", "set_mesh", "the array"])
def test_constrain(named_by, jitted, types):
    grid = Mesh(mesh(4, 2).devices, ("data", "model"), axis_types=types)
    values = {"a": np.ones((8, 4)), "b": {"rows": np.ones(8), "left": np.ones(8)}}
    tree = jax.device_put(values, NamedSharding(grid, P()))
    spec = P("data", "model")
    wanted = NamedSharding(grid, spec) if named_by == "sharding" else spec

    def apply(tree):
        named = {**tree, "b": {"rows": [tree["b"]["rows"], "text"], "left": tree["b"]["left"]}}
        result = djs.constrain(named, FrozenDict(a=wanted, b={"rows": wanted, "left": None}))
        assert result["b"]["rows"][1] == "text"
        return result["a"], result["b"]["rows"][0], result["b"]["left"]

    with compat.use_mesh(grid if named_by == "set_mesh" else None):
        results = (jax.jit(apply) if jitted else apply)(tree)
    assert [x.sharding.shard_shape(x.shape) for x in results] == [(2, 2), (2,), (8,)]


def test_constrain_with_no_mesh_does_nothing():
    assert jax.jit(lambda x: djs.constrain(x, P("data")))(np.ones(3)).tolist() == [1, 1, 1]
    assert djs.constrain(jnp.ones(3), P("data")).tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("shardings", "error", "message"),
    [
        ({"w": ("data",)}, TypeError, "a tuple is not one"),
        ({"W": None}, ValueError, "no entry for 'w'"),
        ({"w": None, "b": P()}, ValueError, "entry for 'b'"),
        (rows_on(2), ValueError, "The leaf is 'w'"),
    ],
)
def test_wrong_constraints(shardings, error, message):
    with pytest.raises(error, match=message):
        djs.constrain({"w": jnp.ones(3)}, shardings)


@pytest.mark.parametrize("kind", AXIS_TYPES)
def test_five_steps_under_scan_equal_five_calls(kind):
    grid = mesh(4, 2, kind=kind)
    stacked = jax.tree.map(lambda *rows: np.stack(rows), *map(models.batch, range(5)))

    @djs.jit_step
    def five(state, batches):
        def body(state, batch):
            *state, loss = models.plain_step(*state, batch)
            return tuple(state), loss

        return djs.scan(body, state, batches, carry_shardings=P(), unroll=2)

    on_mesh = jax.device_put(stacked, NamedSharding(grid, P(None, "data")))
    _, losses = five(models.plain_init(), on_mesh)
    np.testing.assert_allclose(losses, models.reference_losses("plain", 5), rtol=2e-4)


def cost(function, *args):
    compiled = jax.jit(function).lower(*args).compile()
    return compiled.memory_analysis().temp_size_in_bytes, compiled.cost_analysis()["flops"]


def test_a_constrained_carry_takes_less_memory():
    def run(shardings, xs):
        def body(carry, x):
            return jnp.sin(carry + x), None

        return djs.scan(body, jnp.zeros((512, 512)), xs, carry_shardings=shardings)[0].sum()

    xs = jax.device_put(np.float32([0.1, 0.2, 0.3]), NamedSharding(mesh(8), P()))
    free, held = (cost(lambda xs, s=s: run(s, xs), xs)[0] for s in (None, rows_on(8)))
    assert held * 6 < free
    expected = np.sin(np.sin(np.sin(0.1) + 0.2) + 0.3) * 512**2
    np.testing.assert_allclose(run(rows_on(8), xs), expected, rtol=1e-3)


def test_a_data_transform_cuts_flops():
    grid = mesh(8)
    x, weights = jax.device_put(
        (np.ones((64, 256)), np.ones((3, 256, 256))), NamedSharding(grid, P())
    )

    def flops(transform):
        def run(x, weights):
            return djs.scan(
                lambda h, w: (jnp.tanh(h @ w), None), x, weights, data_transform=transform
            )

        return cost(run, x, weights)[1]

    assert flops(lambda w: djs.constrain(w, NamedSharding(grid, P(None, "data")))) * 6 < flops(None)


def test_constrain_as_the_data_transform_of_flax():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return nn.tanh(
                nn.Dense(256, use_bias=False, kernel_init=models.weights, name="dense")(x)
            ), None

    class Stack(nn.Module):
        specs: dict | None  # Flax freezes this

        @nn.compact
        def __call__(self, x):
            def transform(variables, rngs):
                assert type(self.specs["params"]["dense"]["kernel"]) is P
                return djs.constrain(variables, (None, None, [self.specs])), rngs

            options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 3}
            layers = nn.scan(Layer, data_transform=self.specs and transform, **options)
            return layers(name="layers")(x, None)[0]

    x = np.ones((64, 256), np.float32)
    free, held = Stack(None), Stack({"params": {"dense": {"kernel": P(None, "data")}}})
    variables = jax.device_put(free.init(jax.random.key(0), x), NamedSharding(mesh(8), P()))
    with compat.use_mesh(mesh(8)):
        assert cost(held.apply, variables, x)[1] * 6 < cost(free.apply, variables, x)[1]
        got = jax.jit(held.apply)(variables, x)
    np.testing.assert_allclose(got, free.apply(variables, x), atol=1e-5)


@pytest.mark.parametrize("kind", AXIS_TYPES)
def test_accumulated_gradients_equal_the_full_batch(kind):
    rows = {**models.batch(), "valid": np.isin(np.arange(16), [0, 1, 2, 4, 5, 8, 9, 12])}
    params, _ = models.plain_init()

    def loss(params, part):
        prediction = jnp.tanh(part["x"] @ params["w1"]) @ params["w2"]
        return djs.masked_mean((prediction - part["y"]) ** 2, part["valid"])

    @djs.jit_step(update=False)
    def accumulate(params, batch):
        def body(total, part):
            weight = part["valid"].sum() / batch["valid"].sum()
            return jax.tree.map(
                lambda t, g: t + weight * g, total, jax.grad(loss)(params, part)
            ), None

        return djs.scan(body, jax.tree.map(jnp.zeros_like, params), djs.microbatches(batch, 4))[0]

    placed = jax.device_put(rows, rows_on(4, 2, kind=kind))
    expected = jax.grad(models.plain_loss)(params, {k: v[rows["valid"]] for k, v in rows.items()})
    for name, gradient in accumulate(params, placed).items():
        np.testing.assert_allclose(gradient, expected[name], atol=1e-5)
    assert not MOVES.search(accumulate.lower(params, placed).compile().as_text())


@pytest.mark.parametrize("kind", AXIS_TYPES)
def test_microbatches_are_strided(kind):
    x = jax.device_put(np.arange(48).reshape(24, 2), rows_on(4, kind=kind))
    np.testing.assert_array_equal(djs.microbatches(x, 3), [np.asarray(x)[j::3] for j in range(3)])
    with pytest.raises(ValueError, match=r"k=4.*6 rows of x.*\[1, 2, 3, 6\]"):
        djs.microbatches({"x": x}, 4)
    with pytest.raises(ValueError, match="does not divide"):
        jax.jit(lambda x: djs.microbatches(x, 4 if kind is AxisType.Explicit else 5))(x)
    with pytest.raises(ValueError, match="step has no rows"):
        djs.microbatches({"x": x, "step": 1}, 3)


def test_masked_mean():
    values, mask = np.float32([[1, 2], [np.nan, np.inf], [3, 6]]), np.array([True, False, True])
    assert djs.masked_mean(values, mask) == 3
    assert jax.grad(djs.masked_mean)(values, mask).tolist() == [[0.25] * 2, [0, 0], [0.25] * 2]
    assert djs.masked_mean(values, np.zeros(3, bool)) == 0
    assert not jax.grad(djs.masked_mean)(values, np.zeros(3, bool)).any()
    assert djs.masked_mean(np.array([True, True, False]), mask) == 0.5
    assert djs.masked_mean(values, np.array([[1, 0], [0, 0], [0, 1]])) == 3.5
    assert djs.masked_mean(jnp.ones(70_000, jnp.float16), np.ones(70_000, bool)) == 1
    assert djs.masked_mean(values[:, :1], mask) == 2
    for wrong in (mask[:, None], mask[:2]):
        with pytest.raises(ValueError, match="does not line up"):
            djs.masked_mean(values[:, 0], wrong)
    with pytest.raises(TypeError, match="boolean"):
        djs.masked_mean(values, np.float32([0.5, 0, 1]))


@pytest.mark.parametrize("form", ["pmap", "shard_map", "unchecked shard_map", "two axes"])
def test_the_mean_over_devices_equals_that_of_the_whole_batch(form):
    """Of eight devices with 32 rows each, the seventh has 5 valid rows and the last has none."""
    x = np.random.default_rng(0).normal(size=(197, 4)).astype(np.float32)
    w, axes = np.float32([1, -2, 3, 0.5]), ("data", "model") if form == "two axes" else "data"

    def step(w, batch, axis_name=axes):
        def loss(w):
            return djs.masked_mean((batch["x"] @ w) ** 2, batch["valid"], axis_name=axis_name)

        value, grad = jax.value_and_grad(loss)(w)
        return value, grad if axis_name is None else jax.lax.pmean(grad, axis_name)

    grid = mesh(4, 2) if form == "two axes" else mesh(8)
    with djs.load({"x": x}, batch_size=256, sharding=NamedSharding(grid, P(axes))) as batches:
        batch = next(batches)
    if form == "pmap":
        got = djs.unreplicate(jax.pmap(step, "data")(djs.replicate(w), djs.to_pmap(batch)))
    else:
        options = {"in_specs": (P(), P(axes)), "out_specs": P(), "check_vma": "unch" not in form}
        got = jax.jit(jax.shard_map(step, mesh=grid, **options))(w, batch)
    for loss, grad in (got, jax.jit(lambda w, batch: step(w, batch, None))(w, batch)):
        np.testing.assert_allclose(loss, np.mean((x @ w) ** 2), rtol=1e-5)
        np.testing.assert_allclose(grad, 2 * x.T @ (x @ w) / len(x), rtol=1e-4)


def test_the_mean_over_devices_with_no_valid_row():
    mean = jax.pmap(lambda x, mask: djs.masked_mean(x, mask, axis_name=["i"]), "i")
    assert mean(np.full((2, 3), np.nan), np.zeros((2, 3), bool)).tolist() == [0, 0]
