"""Steps with frozen states, and what makes a step compile again."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import dali_jax_sharding as djs
from tests.helpers import mesh
from tests.train import models
from tests.train.models import arrays, batch

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

GRID = mesh(4, 2)
MODELS = {
    "plain": (lambda: {"w": models.weights(None, (8, 4))}, lambda m, x: x @ m["w"]),
    "linen": (
        lambda: models.linen_init()[0].params,
        lambda params, x: models.Linen().apply({"params": params}, x),
    ),
    "equinox": (lambda: models.equinox_init()[0], lambda m, x: jax.vmap(m)(x)),
    "nnx": (
        lambda: nnx.Linear(8, 4, kernel_init=models.weights, rngs=nnx.Rngs(0)),
        lambda m, x: m(x),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_teacher_is_neither_donated_nor_returned(name):
    (init, apply), traces = MODELS[name], []

    def loss_of(student, teacher, x):
        return jnp.mean((apply(student, x) - 2 * apply(teacher, x)) ** 2)

    def distill(teacher, student, batch):
        traces.append(None)
        differentiate = nnx.value_and_grad if name == "nnx" else eqx.filter_value_and_grad
        loss, grads = differentiate(loss_of)(student, teacher, batch["x"])
        updates = jax.tree.map(lambda grad: -0.1 * grad, grads)
        if name != "nnx":
            return eqx.apply_updates(student, updates), loss
        nnx.update(student, jax.tree.map(jnp.add, nnx.state(student), updates))
        return loss

    def train(step, teacher, grid):
        student, losses = jax.tree.map(lambda leaf: leaf, teacher), []  # the same buffers
        for i in range(3):
            old, result = arrays(student), step(teacher, student, batch(i, grid))
            student, loss = (student, result) if name == "nnx" else result
            losses.append(float(loss))
        return losses, old

    expected, _ = train((nnx.jit if name == "nnx" else eqx.filter_jit)(distill), init(), None)
    teacher = djs.init_state(init, mesh=GRID, rules=[djs.fsdp("data", min_size=1)])
    held = arrays(teacher)
    traces.clear()
    losses, old = train(djs.jit_step(distill, states=2, update=(False, True)), teacher, GRID)
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    assert all(array.is_deleted() for array in old)
    assert all(a is b and not a.is_deleted() for a, b in zip(arrays(teacher), held, strict=True))
    assert len(traces) == 1


def test_a_frozen_state_may_become_the_updated_one_at_any_time():
    step = djs.jit_step(lambda a, b: a + b, states=2, update=(True, False), mesh=GRID)
    other = djs.jit_step(lambda a, b: a, states=2, update=(False, True), mesh=GRID)
    online = step(np.ones(8), np.ones(8))
    target = online  # as when a target network is refreshed
    online = step(step(online, target), target)
    assert (online[0], target[0]) == (6, 2)
    target = other(online, target)  # the step returns its frozen state as the updated one
    assert (step(online, target)[0], target[0]) == (12, 6)
    target = other(online := step(target, 1.0), np.zeros(8))
    assert (step(target, online)[0], online[0]) == (14, 7)


def test_a_loop_notices_whatever_changes_between_calls():
    """Calls that continue a loop take a shortcut, which each of these changes must leave."""

    def add(state, frozen, scale):
        return {**state, "w": state["w"] + frozen * scale * len(state["name"])}

    step = djs.jit_step(add, states=2, update=(True, False), static_argnums=2)
    start, one = djs.init_state(lambda: [jnp.zeros(8), jnp.ones(8)], mesh=GRID)
    rows = NamedSharding(GRID, P("data"))
    for change in (
        lambda state: (state, one, 2),
        lambda state: ({**state, "name": "ab"}, one, 1),
        lambda state: (state, one * 2, 1),
        lambda state: (state, 2.0, 1),
        lambda state: ({**state, "w": jax.device_put(state["w"], rows)}, one * 2, 1),
        lambda state: (state, state["w"], 0.5),
    ):
        state = {"w": start + 0, "name": "a"}
        for _ in range(4):
            state = step(state, one, 1)
        state, frozen, scale = change(state)
        sharding = state["w"].sharding
        state = step(state, frozen, scale)
        assert (state["w"][0], state["w"].sharding) == (6, sharding) and np.all(frozen)


def test_a_write_to_a_frozen_state_is_reported_and_dropped():
    @djs.jit_step(states=3, update=(True, False, False))
    def step(student, teacher, table):
        student.seen[...] += 1
        student.layer[...] += 1
        teacher.seen[...] += 1
        table["w"] += 1
        del table["gone"]

    shared = nnx.Param(jnp.zeros(()))  # what a frozen state holds is frozen everywhere
    student, teacher = models.Probe(shared), models.Probe(shared)
    table = {"w": jnp.zeros(2), "gone": 0, "read": 0}
    with pytest.warns(
        UserWarning, match=r"\['table/gone', 'table/w', 'teacher/layer', 'teacher/seen'\]"
    ):
        step(student, teacher, table)
    assert (student.seen[...], teacher.seen[...], shared[...], table["w"][0]) == (1, 0, 0, 0)
    assert student.layer is teacher.layer


def test_a_step_with_a_frozen_state_is_lowered_from_shapes():
    step = djs.jit_step(lambda a, b: (a + b, b.sum()), states=2, update=[True, False])
    shapes = djs.init_state(lambda: [jnp.ones(8)] * 2, mesh=GRID, abstract=True)
    a, b = djs.init_state(lambda: [jnp.ones(8)] * 2, mesh=GRID)
    new, total = step.lower(*shapes).compile()(a, b)
    assert (new[0], total, a.is_deleted(), b.is_deleted()) == (2, 8, True, False)


@pytest.mark.parametrize("update", [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("grid", [None, GRID], ids=["no mesh", "mesh"])
def test_five_python_numbers_trace_once(update, grid):
    traces = []

    @djs.jit_step(states=2, update=update, mesh=grid)
    def step(*states):
        traces.append(None)
        return *states[: sum(update)], states[0]["n"] * states[1]["rate"]

    assert [step({"n": n}, {"rate": n / 2})[-1] for n in range(5)] == [0, 0.5, 2, 4.5, 8]
    assert len(traces) == 1


def test_a_number_in_an_equinox_module_is_still_static():
    step = djs.jit_step(lambda dropout: jnp.zeros(int(dropout.p * 4)), update=False)
    assert [len(step(eqx.nn.Dropout(p))) for p in (0.25, 0.5, 0.25)] == [1, 2, 1]


@pytest.mark.parametrize(
    ("name", "leaf"),
    [("plain", "w"), ("linen", "Dense_0/bias"), ("equinox", "layers/0/weight"), ("nnx", "bias")],
)
def test_a_new_dtype_is_named(name, leaf):
    def cast(model, dtype):
        return jax.tree.map(lambda x: x.astype(dtype) if eqx.is_array(x) else x, model)

    def step(model, dtype):
        if name != "nnx":
            return cast(model, dtype)
        nnx.update(model, cast(nnx.state(model), dtype))

    jitted = djs.jit_step(step, static_argnums=1, donate=False)
    model = cast(MODELS[name][0](), jnp.bfloat16)
    jitted.lower(model, jnp.bfloat16)
    with pytest.warns(UserWarning, match=f"'model/{leaf}' from bfloat16 to float32"):
        jitted.lower(model, jnp.float32)


def test_compiler_options_reach_the_compiler(tmp_path):
    step = djs.jit_step(lambda w: w + 1, compiler_options={"xla_dump_to": str(tmp_path)})
    assert step(jnp.zeros(())) == 1 and any(tmp_path.iterdir())
    wrong = djs.jit_step(lambda w: w + 1, compiler_options={"no_such_option": 1})
    with pytest.raises(Exception, match="no_such_option"):
        wrong.lower(jnp.zeros(())).compile()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"update": (True, False)}, ValueError, "2 flag.*pass states=2"),
        ({"update": (0, 1), "states": 2}, TypeError, "update must be"),
        ({"update": "no", "states": 2}, TypeError, "update must be"),
        ({"compiler_options": "--fast"}, TypeError, "compiler_options must be a dict"),
    ],
)
def test_wrong_options(options, error, message):
    with pytest.raises(error, match=message):
        djs.jit_step(lambda a, b: a, **options)


@pytest.mark.parametrize("transform", [nnx.remat, nnx.jit])
def test_only_real_writes_are_reported_through_flax_transforms(transform):
    def read(model):
        return model.layer[...] * 2

    def write(model):
        model.seen[...] += 1

    model = models.Probe(nnx.Param(jnp.full(3, 4.0)))
    doubled = djs.jit_step(lambda model: transform(read)(model), update=False)(model)
    np.testing.assert_array_equal(doubled, [8] * 3)
    with pytest.warns(UserWarning, match=r"\['model/seen'\]"):
        djs.jit_step(lambda model: transform(write)(model), update=False)(model)


def test_a_frozen_number_keeps_its_weak_type():
    state = {"w": jax.device_put(jnp.ones(4, jnp.bfloat16), NamedSharding(GRID, P())), "scale": 0.5}
    result = djs.jit_step(lambda state: state["w"] * state["scale"], update=False)(state)
    assert result.dtype == jnp.bfloat16 and np.all(result == 0.5)
