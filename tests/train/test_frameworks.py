"""Contract tests: what `train/frameworks.py` relies on in Flax, Optax and Equinox."""

import sys
import types

import equinox as eqx
import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import PartitionSpec as P

import dali_jax_sharding as djs
from dali_jax_sharding.train import frameworks
from tests.helpers import mesh, run_python
from tests.train import models

AXES = ("data", "model")


def layer():
    return nnx.Linear(2, 2, kernel_init=models.weights, rngs=nnx.Rngs(0))


def test_each_kind_of_node_is_told_from_the_others():
    model = layer()
    optimizer = nnx.Optimizer(model, models.ADAM, wrt=nnx.Param)
    tests = {
        "object": frameworks.is_nnx_object,
        "variable": frameworks.is_nnx_variable,
        "linen": frameworks.is_linen_box,
        "optimizer": frameworks.is_optimizer_state,
        "equinox": frameworks.is_equinox_module,
    }
    for node, expected in [
        (model, {"object"}),
        (optimizer, {"object"}),
        (nnx.Rngs(0), {"object"}),
        (nnx.state(model), set()),
        (model.kernel, {"variable"}),
        (optimizer.opt_state[0].mu["kernel"], {"variable", "optimizer"}),
        (nn.Partitioned(0, AXES), {"linen"}),
        (nn.LogicallyPartitioned(0, AXES), {"linen"}),
        (models.ADAM.init({})[0], {"optimizer"}),
        (optax.MultiSteps(models.ADAM, 2).init({}), {"optimizer"}),
        (eqx.nn.Dropout(), {"equinox"}),
        ({}, set()),
    ]:
        assert {name for name, test in tests.items() if test(node)} == expected, type(node)


def test_a_box_is_a_pytree_with_one_key_above_its_value():
    """`trees.named_leaves` leaves out exactly that key."""
    for box in (nnx.Param(np.ones(2)), nn.Partitioned(np.ones(2), ("data",))):
        assert [len(path) for path, _ in jax.tree_util.tree_leaves_with_path(box)] == [1]


def test_a_split_gives_plain_dicts_of_the_objects_own_variables():
    model, lone = layer(), nnx.Variable(jnp.zeros(()))
    probe = models.Probe(layer())
    _, variables = frameworks.split_nnx([model, probe, model, lone])
    assert [type(one) for one in (*variables[:3], variables[1]["layer"])] == [dict] * 4
    assert variables[0]["kernel"] is model.kernel
    assert variables[1]["layer"]["bias"] is probe.layer.bias
    assert variables[2] == {} and variables[3] is lone


def test_flattening_an_object_finds_the_same_variables():
    """Without this, `SplitCache` would never hit, and every step would be slow."""
    probe = models.Probe(layer())
    flattened = jax.tree.leaves(probe, frameworks.is_nnx_variable)
    split = jax.tree.leaves(frameworks.split_nnx([probe])[1], frameworks.is_nnx_variable)
    assert len(split) == 3 and sorted(map(id, flattened)) == sorted(map(id, split))


def test_graphs_are_equal_until_a_static_attribute_changes():
    dropout = nnx.Dropout(0.5)
    before = frameworks.split_nnx([dropout])[0]
    assert frameworks.split_nnx([nnx.Dropout(0.5)])[0] == before
    dropout.eval()
    assert frameworks.split_nnx([dropout])[0] != before


def test_a_merge_makes_new_objects_that_share_alike():
    model = layer()
    copy, probe = frameworks.merge_nnx(*frameworks.split_nnx([model, models.Probe(model)]))
    assert probe.layer is copy and copy is not model
    np.testing.assert_array_equal(copy.kernel[...], model.kernel[...])


@pytest.mark.parametrize("bare_array", [False, True])
def test_an_update_writes_into_the_same_variables(bare_array):
    probe = models.Probe(nnx.data(jnp.zeros(())) if bare_array else layer())
    seen, before = probe.seen, [np.array(leaf) for leaf in jax.tree.leaves(probe)]
    _, own = frameworks.split_nnx([probe])
    frameworks.update_nnx([probe], own, jax.tree.map(lambda leaf: leaf + 1, own))
    assert probe.seen is seen
    for new, old in zip(jax.tree.leaves(probe), before, strict=True):
        np.testing.assert_array_equal(new, old + 1)


def nnx_box(names, **metadata):
    # There is no mesh here, so this raises if NNX tries to apply the annotation.
    with frameworks.without_eager_sharding():
        return nnx.Param(nnx.with_partitioning(jnp.ones, names, **metadata)((2, 2)))


def test_annotations_are_found_where_flax_puts_them():
    own = (("mlp", "model"),)
    for box in (
        nnx_box((None, "model")),
        nnx_box((None, "mlp"), sharding_rules=own),
        nn.with_partitioning(jnp.ones, (None, "model"))((2, 2)),
        nn.with_logical_partitioning(jnp.ones, ("embed", "mlp"), rules=own)((2, 2)),
    ):
        assert frameworks.annotation(box, AXES) == P(None, "model")
    with nn.logical_axis_rules(own):
        assert frameworks.annotation(nnx_box(("data", "mlp")), AXES) == P("data", "model")
    assert frameworks.annotation(nnx.Param(jnp.ones(2)), AXES) is None


@pytest.fixture
def old_nnx(monkeypatch):
    """Stands in for the `flax.nnx` of Flax 0.10.7, which has these classes and no `Pytree`."""
    names = ("Object", "Variable", "VariableState", "OptState")
    module = types.SimpleNamespace(**{name: type(name, (), {}) for name in names})
    monkeypatch.setitem(sys.modules, "flax.nnx", module)
    monkeypatch.setattr(flax, "__version__", "0.10.7")
    return module


def test_other_state_works_beside_an_old_nnx(old_nnx):
    state = djs.init_state(lambda: {"w": nn.Partitioned(jnp.ones(2), ("data",))}, mesh=mesh(2))
    state = djs.jit_step(lambda state, by: jax.tree.map(lambda w: w + by, state))(state, 1.0)
    assert djs.constrain(state, P())["w"].value.tolist() == [2, 2]


@pytest.mark.parametrize("name", ["Object", "Variable", "VariableState"])
def test_state_of_an_old_nnx_is_refused_with_the_tested_versions(old_nnx, name):
    node = getattr(old_nnx, name)()
    step = djs.jit_step(lambda state, other: state)
    for use in (
        lambda: step(node, 0),
        lambda: step({"nested": node}, 0),
        lambda: step(0, node),
        lambda: djs.init_state(lambda: node, mesh=mesh(2)),
        lambda: djs.init_state(lambda given: 0, node, mesh=mesh(2)),
        lambda: djs.state_shardings(node, mesh(2)),
        lambda: djs.state_shardings({"nested": node}, mesh(2)),
        lambda: djs.describe_state(node),
        lambda: djs.constrain(node, P()),
        lambda: djs.replicate(node),
    ):
        with pytest.raises(ImportError, match=rf"NNX {name}.*Flax 0\.10\.7.*0\.11\.2 to 0\.12"):
            use()


def test_no_framework_is_imported_for_a_plain_state():
    result = run_python("""
        import sys, dali_jax_sharding as djs

        djs.jit_step(lambda state: state)({"w": 1.0})
        print({"flax", "optax", "equinox"} & set(sys.modules))
    """)
    assert result.stdout == "set()\n", result.stderr
