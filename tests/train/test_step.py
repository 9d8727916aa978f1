import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import dali_jax_sharding as djs
from dali_jax_sharding._util import compat
from tests.helpers import AXIS_TYPES, mesh, run_python
from tests.train import models
from tests.train.models import FRAMEWORKS, arrays, batch

GRID = mesh(4, 2)
MOMENTS_ONLY = [(r"/(mu|nu)/", P("data"))]


def on(spec, value, grid=GRID):
    return jax.device_put(np.asarray(value, np.float32), NamedSharding(grid, spec))


@pytest.mark.parametrize(
    ("name", "kind", "born"),
    [
        *((name, kind, "sharded") for name in FRAMEWORKS for kind in AXIS_TYPES),
        ("plain", AxisType.Auto, "unplaced"),
        ("linen", AxisType.Explicit, "unplaced"),
        ("equinox", AxisType.Explicit, "unplaced"),
        ("nnx", AxisType.Auto, "unplaced"),
        *((name, None, "with no mesh") for name in FRAMEWORKS),
    ],
)
def test_losses_equal_an_unsharded_run(name, kind, born, compilations):
    framework, expected = FRAMEWORKS[name], models.reference_losses(name, 4)
    grid = None if born == "with no mesh" else mesh(4, 2, kind=kind)
    if born == "sharded":
        rules = [djs.fsdp("data", min_size=1)] if kind is AxisType.Auto else []
        states = djs.init_state(framework.init, mesh=grid, rules=rules)
    else:
        states = framework.init()
    compilations.clear()
    step = djs.jit_step(framework.step, states=framework.states)
    states, losses = framework.train(step, states, grid, 4)
    np.testing.assert_allclose(losses, expected, rtol=2e-4)
    if grid is not None:
        assert {array.sharding.mesh for array in arrays(states)} == {grid}
    if born == "sharded":
        assert len(compilations) == 1
    if name == "nnx":
        assert states[0].first is states[1].layer


def test_parameters_on_an_explicit_model_axis():
    grid = mesh(4, 2, kind=AxisType.Explicit)
    w = djs.init_state(lambda: {"w": jnp.ones((8, 4))}, mesh=grid, rules=[("w", P(None, "model"))])

    def step(w, batch):
        grads = jax.grad(lambda w: models.error(batch["x"] @ w["w"], batch))(w)
        return {"w": w["w"] - grads["w"]}

    got = djs.jit_step(step)(w, batch(0, grid))["w"]
    assert got.sharding == NamedSharding(grid, P(None, "model"))
    np.testing.assert_allclose(got, step({"w": jnp.ones((8, 4))}, batch())["w"], atol=1e-5)


def test_unplaced_state_follows_its_annotation():
    state, _ = djs.jit_step(models.linen_step)(*models.linen_init(), batch(0, GRID))
    for tree in (state.params, state.opt_state[0].mu):
        assert tree["Dense_0"]["kernel"].value.sharding.spec == P(None, "model")
        assert tree["Dense_1"]["kernel"].sharding.is_fully_replicated


@pytest.mark.parametrize(("constrain", "name"), [(True, "plain"), (True, "nnx"), (False, "plain")])
def test_shardings_hold_only_when_constrained(constrain, name, compilations):
    framework = FRAMEWORKS[name]
    states = djs.init_state(framework.init, mesh=GRID, rules=MOMENTS_ONLY)
    before = [array.sharding for array in arrays(states)]
    compilations.clear()
    step = djs.jit_step(framework.step, states=framework.states, constrain=constrain)
    states, _ = framework.train(step, states, GRID, 5)
    kept = [a.sharding.is_equivalent_to(s, a.ndim) for a, s in zip(arrays(states), before)]
    assert (all(kept), len(compilations) == 1) == (constrain, constrain)


def test_python_numbers_in_the_state_compile_once(compilations):
    step = djs.jit_step(lambda s, b: {"n": s["n"] + 1, "total": s["total"] + b["x"].sum()})
    state = {"n": 0, "total": 0.0}
    for i in range(20):
        state = step(state, batch(i, GRID))
    assert (len(compilations), int(state["n"])) == (1, 20)


def test_a_callable_constrains_on_entry_and_exit():
    seen = []

    def constrain(states):
        seen.append(len(states))
        return djs.constrain(states, (P("model"), P()))

    step = djs.jit_step(lambda a, b: (a + 1, b + 1), states=2, constrain=constrain)
    a, b = step(on(P(), np.zeros(8)), on(P("data"), np.zeros(8)))
    assert (a.sharding.spec, b.is_fully_replicated, seen) == (P("model"), True, [2, 2])
    with pytest.raises(TypeError, match="tuple of 1"):
        djs.jit_step(lambda a: a, constrain=lambda states: states[0])(a)


@pytest.mark.parametrize(
    ("donate", "name"), [*((True, name) for name in FRAMEWORKS), (False, "plain"), (False, "nnx")]
)
def test_donation_reuses_the_buffers(donate, name):
    framework = FRAMEWORKS[name]
    states = djs.init_state(framework.init, mesh=GRID, rules=[djs.fsdp("data", min_size=1)])
    old = [array for array in arrays(states) if array.ndim]
    step = djs.jit_step(framework.step, states=framework.states, donate=donate)
    aliased = step.lower(*states, batch(0, GRID)).compile().memory_analysis().alias_size_in_bytes
    held = sum({id(a): a.addressable_data(0).nbytes for a in old}.values())
    assert aliased >= held if donate else aliased == 0
    assert not any(array.is_deleted() for array in old)
    framework.train(step, states, GRID, 1)
    assert {array.is_deleted() for array in old} == {donate}


def test_shared_buffers_never_crash():
    result = run_python("""
        import jax, jax.numpy as jnp, dali_jax_sharding as djs
        from flax import nnx
        from tests.helpers import mesh, NamedSharding, P

        sharding = NamedSharding(mesh(4, 2), P())
        step = djs.jit_step(lambda a, b, c: (a + c, b * 2), states=2)
        twins = djs.jit_step(lambda a, b: (a + 1,) * 2, states=2, constrain=False)
        extra = djs.jit_step(lambda a, b: (a + b, b * 2), donate_argnums=1)
        for make in (lambda: jnp.ones(64), lambda: jax.device_put(jnp.ones(64), sharding)):
            for alias in (lambda x: x, lambda x: jax.device_put(x, x.sharding),
                          lambda x: jax.device_put(x, sharding)):
                x = make()
                a, b = step(x, alias(x), 1)
                a, b = step(a, alias(a), 1)
                a, b = step(a, b, alias(a))
                a, b = twins(*twins(a, b))
                a, b = extra(a, alias(a))
                print(a[0], b[0])
        model = nnx.Linear(2, 2, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
        ema = nnx.clone(model)

        @djs.jit_step(states=2, mesh=sharding.mesh)
        def update(model, ema):
            model.bias[...] += 1

        update(model, ema)
        print(model.bias[0], ema.bias[0])
        key = jax.random.key(0)
        keys = djs.jit_step(lambda s: [jax.random.fold_in(k, 1) for k in s])([key, key])
        print(keys[0] == keys[1])
    """)
    assert result.stdout.splitlines() == ["16.0 16.0"] * 6 + ["1.0 0.0", "True"], result.stderr


@pytest.mark.parametrize("name", ["linen", "nnx"])
def test_a_step_that_fails_while_tracing_leaves_the_state_usable(name):
    framework = FRAMEWORKS[name]
    states = djs.init_state(framework.init, mesh=GRID)

    def broken(*args):
        framework.step(*args)
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        djs.jit_step(broken, states=framework.states)(*states, batch(0, GRID))
    step = djs.jit_step(framework.step, states=framework.states)
    losses = framework.train(step, states, GRID, 4)[1]
    np.testing.assert_allclose(losses, models.reference_losses(name, 4), rtol=2e-4)


def test_update_false_only_reads():
    model, *_ = djs.init_state(models.nnx_init, mesh=GRID)
    evaluate = djs.jit_step(lambda model, batch: model(batch["x"]).sum(), update=False)
    with pytest.warns(UserWarning, match="writes to.*model/norm/mean"):
        assert evaluate(model, batch(0, GRID)) == evaluate(model, batch(0, GRID))
    assert not np.any(model.norm.mean[...])
    training = evaluate(model, batch(0, GRID))
    model.eval()
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert evaluate(model, batch(0, GRID)) != training


def test_what_the_wrapper_returns():
    one = jnp.ones(2)
    for state, fn in [
        (one, lambda s: s + 1),
        ((one, one), lambda s: (s[0] + 1, s[1])),
        ((one, one), lambda s: (s, s[0])),
        ((one, one), lambda s: (s, s)),
        ([one], lambda s: [s, None, {"loss": s[0]}]),
        ({"w": one}, lambda s: (s,)),
    ]:
        got, expected = djs.jit_step(fn, donate=False)(state), fn(state)
        assert jax.tree.structure(got) == jax.tree.structure(expected)
        np.testing.assert_array_equal(jax.tree.leaves(got), jax.tree.leaves(expected))
    assert djs.jit_step(lambda x: x + 1, states=0)(1) == 2


def test_nnx_objects_mixed_with_other_state():
    model, probe, _ = models.nnx_init()

    @djs.jit_step(states=3, mesh=GRID)
    def step(pair, count, variable):
        pair["probe"].layer.kernel[...] *= 0
        variable[...] += 1
        return count + 1, pair["model"].first.kernel[...].sum()

    variable = nnx.Variable(jnp.zeros(()))
    assert step({"model": model, "probe": probe}, 4, variable) == (5, 0)
    assert variable[...] == 1 and not np.any(model.first.kernel[...])


def test_an_array_attribute_of_an_nnx_object_is_updated():
    probe = models.Probe(nnx.data(jnp.zeros(2)))
    step = djs.jit_step(lambda probe: setattr(probe, "layer", probe.layer + 1))
    step(probe), step(probe)
    assert probe.layer.tolist() == [2, 2]


def test_nnx_objects_may_change_between_calls():
    class Hidden(nnx.Module, pytree=False):
        def __init__(self, layer):
            self.layer = layer

    @djs.jit_step(states=2)
    def step(one, other):
        one.layer[...] += 1
        other.layer[...] += 10

    for kind in (models.Probe, Hidden):
        one, other = (kind(nnx.Param(jnp.zeros(()))) for _ in "12")
        step(one, other), step(one, other)
        assert (one.layer[...], other.layer[...]) == (2, 20)
        other.layer = one.layer
        step(one, other), step(one, other)
        assert one.layer[...] == 24
        other.layer = nnx.Param(jnp.zeros(()), note="new")
        step(one, other)
        one.parent = nnx.data(one)
        step(one, other), step(one, other)
        assert (one.layer[...], other.layer[...]) == (27, 30)


def test_a_returned_nnx_object_is_the_callers_own():
    @djs.jit_step(mesh=GRID)
    def step(probe):
        probe.seen[...] += 1
        return probe, {"seen": probe.seen[...]}

    probe = models.Probe(None)
    for count in (1, 2):
        returned, figures = step(probe)
        assert returned is probe and figures["seen"] == probe.seen[...] == count


def test_tied_weights_stay_tied():
    states = models.nnx_init()[:2]
    for model, probe in (djs.constrain(states, P()), djs.unreplicate(djs.replicate(states))):
        assert model.first is probe.layer and model is not states[0]
    step = djs.jit_step(
        lambda a, b: None, states=2, mesh=GRID, constrain=lambda s: djs.constrain(s, P())
    )
    step(*states)
    assert states[1].layer.kernel[...].sharding.mesh == GRID


def test_a_step_inside_another_transform():
    step = djs.jit_step(lambda w, x: w + x.sum())
    x = on(P("data"), np.ones(8))
    assert jax.lax.fori_loop(0, 3, lambda _, w: step(w, x), 0.0) == 24
    assert jax.grad(step)(1.0, x) == 1


def test_a_method_is_a_step_with_self_as_its_state():
    class Counter(models.Probe):
        @djs.jit_step
        def add(self, amount):
            self.seen[...] += amount

    counter = Counter(None)
    counter.add(2), Counter.add(counter, 3)
    assert counter.seen[...] == 5


def test_a_compiled_step_refuses_other_static_arguments():
    compiled = djs.jit_step(lambda w, k: w + k, static_argnums=1).lower(jnp.zeros(()), 1).compile()
    assert compiled(jnp.zeros(()), 1) == 1
    with pytest.raises(TypeError, match="other static arguments"):
        compiled(jnp.zeros(()), 100)


def test_an_argument_that_cannot_be_traced_is_named():
    with pytest.raises(TypeError, match="'teacher/layers/1/fn' is.*not an array"):
        djs.jit_step(lambda w, teacher: w)(0, models.equinox_init()[0])


def test_a_split_nnx_state_is_a_plain_pytree():
    _, state = nnx.split(nnx.Linear(2, 2, kernel_init=models.weights, rngs=nnx.Rngs(0)))
    new = djs.jit_step(lambda s: jax.tree.map(lambda x: x + 1, s), donate=False)(state)
    assert (new["bias"][0], state["bias"][0]) == (1, 0)


@pytest.mark.parametrize(
    "options",
    [
        {"static_argnums": 2},
        {"static_argnums": [-1]},
        {"static_argnums": iter([2])},
        {"static_argnames": "mode"},
        {"static_argnames": {"mode"}},
    ],
)
def test_static_and_keyword_arguments(options):
    @djs.jit_step(donate=False, **options)
    def step(state, by, mode="add"):
        """Adds or multiplies."""
        return state + by if mode == "add" else state * by

    five = jnp.float32(5)
    results = [
        step(five, 2),
        step(five, 2, "mul"),
        step(five, mode="mul", by=3),
        step(by=1, state=five),
    ]
    assert results == [7, 10, 15, 6]
    assert (step.__name__, step.__doc__) == ("step", "Adds or multiplies.")
    with pytest.raises(TypeError, match="hashable"):
        step(five, 2, ["mul"])


def test_donate_argnums():
    x = on(P("data"), np.ones(8))
    djs.jit_step(lambda s, x: (s, x + 1), donate_argnums=1)(0, x=x)
    assert x.is_deleted()


@pytest.mark.parametrize("abstract", [False, True])
def test_lower_with_an_element_spec(abstract):
    batches = djs.load(batch(), batch_size=16, sharding=NamedSharding(GRID, P("data")))
    states = jax.eval_shape(models.plain_init) if abstract else models.plain_init()
    compiled = (
        djs.jit_step(models.plain_step, states=2).lower(*states, batches.element_spec).compile()
    )
    assert "all-reduce" in compiled.as_text()
    loss = compiled(*models.plain_init(), next(batches))[2]
    np.testing.assert_allclose(loss, models.reference_losses("plain", 4)[0], rtol=1e-5)


@pytest.mark.parametrize("name", ["plain", "nnx"])
def test_calls_from_two_threads(name):
    framework = FRAMEWORKS[name]
    step = djs.jit_step(framework.step, states=framework.states)
    grids = [mesh(2, order=(0, 1)), mesh(2, order=(2, 3))]
    with ThreadPoolExecutor(2) as pool:
        runs = pool.map(lambda grid: framework.train(step, framework.init(), grid, 4)[1], grids)
        np.testing.assert_allclose(list(runs), [models.reference_losses(name, 4)] * 2, rtol=2e-4)


def test_the_mesh_of_set_mesh_is_used():
    with compat.use_mesh(GRID):
        assert djs.jit_step(lambda s: s + 1)(np.zeros(2)).sharding.mesh == GRID


def test_different_meshes_name_the_leaf():
    states = djs.init_state(models.plain_init, mesh=GRID)
    with pytest.raises(ValueError, match=r"'batch/x' is on.*\[7, 6.*'params/w1' is on"):
        other = mesh(4, 2, order=range(7, -1, -1))
        djs.jit_step(models.plain_step, states=2)(*states, batch(0, other))
    with pytest.raises(ValueError, match="'params/w1' is on.*the mesh argument"):
        djs.jit_step(models.plain_step, states=2, mesh=mesh(2))(*states, batch())


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda state: {**state, "extra": 1}, "'state/extra' is new"),
        (lambda state: ({"w": state["w"]}, 0.0), "'state/b' is missing"),
        (
            lambda state: {**state, "w": state["w"][1:]},
            r"'state/w' goes from shape \(4,\) to \(3,\)",
        ),
        (lambda state: {**state, "name": "other"}, "'state/name' is not an array"),
        (lambda state: state.pop("b") is None or state, "'state/b' is missing"),
        (lambda state: state["w"].sum(), "update=False"),
    ],
)
def test_a_changed_structure_names_the_leaf(fn, message):
    state = {"w": jnp.ones(4), "b": jnp.ones(4), "name": "net"}
    with pytest.raises(ValueError, match=message):
        djs.jit_step(fn)(state)
    assert not state["w"].is_deleted()


def test_nnx_updates_are_never_lost_silently():
    model, probe, optimizer = models.nnx_init()
    for stray in (optimizer, [optimizer], probe.seen):
        with pytest.raises(TypeError, match="'optimizer' is an NNX object but not state"):
            djs.jit_step(lambda model, optimizer: None)(model, stray)
    with pytest.raises(TypeError, match="'state/step'.*separate states"):
        djs.jit_step(lambda state: None)({"model": model, "step": 0})
    with pytest.raises(ValueError, match="'probe/more' is new"):
        djs.jit_step(lambda probe: setattr(probe, "more", nnx.Param(jnp.ones(1))))(probe)
    with pytest.raises(ValueError, match="outside the step"):
        djs.jit_step(lambda model: model.eval())(model)


def test_a_sharding_type_error_names_auto_axes():
    grid = mesh(4, 2, kind=AxisType.Explicit)
    step = djs.jit_step(lambda a, b: a + b, update=False)
    with pytest.raises(Exception, match=r"AxisType\.Auto"):
        step(on(P("data"), np.ones(8), grid), on(P("model"), np.ones(8), grid))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"states": 3}, ValueError, "states=3"),
        ({"static_argnums": 0}, ValueError, "cannot be state"),
        ({"static_argnums": 5}, ValueError, "does not take"),
        ({"static_argnames": "mode"}, ValueError, "'mode'"),
        ({"constrain": "yes"}, TypeError, "constrain"),
        ({"mesh": "data"}, TypeError, "Mesh"),
    ],
)
def test_wrong_arguments(options, error, message):
    with pytest.raises(error, match=message):
        djs.jit_step(lambda state, batch: state, **options)
