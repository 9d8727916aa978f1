"""`fsdp` with tensor parallelism, its warning, and `describe_state`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import dali_jax_sharding as djs
from tests.helpers import mesh
from tests.train import models
from tests.train.test_shardings import annotated_nnx, specs

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

GRID = mesh(4, 2)
COMBINE = djs.fsdp("data", min_size=64, combine=True)
TENSOR_PARALLEL = [("wte|qkv/w|up/w", P(None, "model")), ("out/w|down/w", P("model", None))]
BY_HAND = [
    ("wte", P(None, ("model", "data"))),
    ("wpe", P("data")),
    ("qkv/w|up/w", P("data", "model")),
    ("out/w|down/w", P("model", "data")),
]


def shape(*lengths):
    return jax.ShapeDtypeStruct(lengths, "float32")


def gpt_shapes(vocabulary, context, width, layers):
    def dense(inputs, outputs):
        return {"w": shape(inputs, outputs), "b": shape(outputs)}

    block = {
        "qkv": dense(width, 3 * width),
        "out": dense(width, width),
        "up": dense(width, 4 * width),
        "down": dense(4 * width, width),
        "scales": shape(2, width),
    }
    return {"wte": shape(vocabulary, width), "wpe": shape(context, width), "h": [block] * layers}


def gpt_loss(params, tokens):
    def dense(layer, x):
        return x @ layer["w"] + layer["b"]

    x = params["wte"][tokens[:, :-1]] + params["wpe"]
    for block in params["h"]:
        qkv = dense(block["qkv"], jax.nn.standardize(x) * block["scales"][0])
        q, k, v = jnp.split(qkv.reshape(*x.shape[:2], 2, -1), 3, axis=-1)
        x += dense(
            block["out"], jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
        )
        hidden = dense(block["up"], jax.nn.standardize(x) * block["scales"][1])
        x += dense(block["down"], jax.nn.gelu(hidden))
    logits = x @ params["wte"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def total(state):
    return int(djs.describe_state(state).split()[-1].replace(",", ""))


def test_gpt_2_takes_the_memory_of_specs_written_by_hand():
    def size(rules):
        given = gpt_shapes(50257, 1024, 768, 12)
        state = djs.init_state(
            lambda p: (p, models.ADAM.init(p)), given, mesh=GRID, rules=rules, abstract=True
        )
        leaves = jax.tree.leaves(state)
        assert total(state) == sum(4 * np.prod(x.sharding.shard_shape(x.shape)) for x in leaves)
        return total(state)

    by_hand = size(BY_HAND)
    assert size([*TENSOR_PARALLEL, djs.fsdp("data", combine=True)]) <= 1.05 * by_hand
    assert size([*TENSOR_PARALLEL, djs.fsdp("data")]) > 3 * by_hand


def test_a_gpt_reaches_the_losses_of_specs_written_by_hand():
    rng = np.random.default_rng(0)
    given = jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape), gpt_shapes(37, 8, 16, 1))
    tokens = rng.integers(0, 37, (256, 9), np.int32)

    def step(params, tokens):
        loss, grads = jax.value_and_grad(gpt_loss)(params, tokens)
        return jax.tree.map(lambda p, g: p - g, params, grads), loss

    def losses(params, tokens, step):
        found = []
        for _ in range(3):
            params, loss = step(params, tokens)
            found.append(float(loss))
        return found

    rows = jax.device_put(tokens, NamedSharding(GRID, P("data")))
    combined, by_hand = (
        losses(djs.init_state(lambda p: p, given, mesh=GRID, rules=rules), rows, djs.jit_step(step))
        for rules in ([*TENSOR_PARALLEL, COMBINE], BY_HAND)
    )
    np.testing.assert_allclose(combined, by_hand, rtol=1e-5)
    assert combined[2] < combined[0]


def test_which_dimension_combine_takes():
    state = dict.fromkeys(["columns", "has_it", "kept", "no_rule"], shape(16, 32))
    state |= {"stack": shape(4, 16, 32), "odd": shape(33, 32), "small": shape(4, 4)}
    rules = [
        ("columns|odd|small", P(None, "model")),
        ("stack", P(None, None, "model")),
        ("has_it", P("data")),
        ("kept", P()),
    ]
    assert specs(state, *rules, COMBINE) == {
        "columns": P("data", "model"),
        "stack": P(None, "data", "model"),
        "odd": P(None, ("model", "data")),
        "small": P(None, "model"),
        "has_it": P("data"),
        "kept": P(),
        "no_rule": P(None, "data"),
    }
    both = djs.fsdp(("data", "model"), min_size=64, combine=True)
    assert specs(state, *rules, both)["columns"] == P("data", "model")


@pytest.mark.parametrize("tx", [models.ADAM, optax.adafactor(0.1, min_dim_size_to_factor=4)])
@pytest.mark.parametrize(
    ("init", "rules"),
    [
        (models.linen_init, []),
        (lambda tx: annotated_nnx((None, "model"), tx), []),
        (lambda tx: (p := {"w": jnp.ones((8, 32))}, tx.init(p)), [("0/w", P(None, "model"))]),
    ],
    ids=["linen", "nnx", "plain"],
)
def test_combine_adds_to_annotations_and_the_moments_follow(init, rules, tx):
    state = djs.init_state(init, tx, mesh=GRID, rules=[*rules, COMBINE], abstract=True)
    found = [x.sharding.spec for x in jax.tree.leaves(state) if x.shape == (8, 32)]
    assert found == [P("data", "model")] * (3 if tx is models.ADAM else 1)


def test_combine_in_an_equinox_module():
    rules = [("0/weight", P("model")), COMBINE]
    model, (moments, _) = djs.init_state(models.equinox_init, mesh=GRID, rules=rules, abstract=True)
    for tree in (model, moments.mu):
        assert tree.layers[0].weight.sharding.spec == P("model", "data")


def test_a_large_leaf_that_fsdp_cannot_divide_is_named():
    params = {"embed": shape(50257, 66), "w": shape(256, 256), "tiny": shape(3, 3)}
    state = {"params": params, "opt": jax.eval_shape(models.ADAM.init, params)}
    for rules in ([djs.fsdp("data")], [("embed", P(None, "model")), COMBINE]):
        with pytest.warns(
            UserWarning, match=r"leaves 'params/embed' \(50257, 66\) whole"
        ) as caught:
            specs(state, *rules)
        assert len(caught) == 1
    assert specs(state, ("embed", P()), djs.fsdp("data"))["params"]["embed"] == P()
    assert specs(state, djs.fsdp("data"), djs.fsdp("model"))["params"]["embed"] == P(None, "model")
    with pytest.raises(TypeError, match="combine must be True or False"):
        djs.fsdp("data", combine="model")


def test_describe_state_lists_every_kind_of_leaf():
    state = {
        "host": np.zeros((3, 5)),
        "key": jax.random.key(0),
        "name": "not an array",
        "step": 0,
        "w": jax.device_put(
            jnp.zeros((256, 64), "bfloat16"), NamedSharding(GRID, P(GRID.axis_names))
        ),
    }
    assert [" ".join(line.split()) for line in djs.describe_state(state).splitlines()] == [
        "leaf shape dtype spec bytes per device",
        "host (3, 5) float32 unplaced 60",
        "key () key<fry> one device 8",
        "step () int32 unplaced 4",
        "w (256, 64) bfloat16 P(('data', 'model')) 4,096",
        "total 4,168",
    ]


def test_describe_state_counts_a_shared_variable_once():
    model, probe, _ = models.nnx_init()
    assert total((model, probe)) == total(model) + probe.seen[...].nbytes
