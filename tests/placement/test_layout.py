import jax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from dali_jax_sharding.placement import layout
from dali_jax_sharding.placement.layout import Layout, requested_layout
from tests.helpers import mesh, rows_on, run_python


@pytest.fixture
def ids_as_ordinals(monkeypatch):
    """Seating is arithmetic on CUDA ordinals, which CPU devices lack."""
    monkeypatch.setattr(layout, "cuda_ordinal", lambda device: device.id)


def test_a_gpu_pipeline_fills_rows_of_its_own_device(ids_as_ordinals):
    permuted = Layout(rows_on(4, order=(2, 0, 3, 1)))
    assert permuted.seat([0, 1, 2, 3]) == (4, [1, 3, 0, 2])
    assert permuted.seat([None, 2, None, None]) == (4, [1, 0, 2, 3])
    assert Layout(rows_on(2, 2)).seat([3, 2, 1, 0]) == (4, [2, 3, 0, 1])
    with pytest.raises(ValueError, match="pipeline 1 runs on GPU 1, which holds no rows"):
        Layout(rows_on(2, 2)).seat([0, 1])


def test_blocks_are_spread_over_the_gpus_that_hold_them(ids_as_ordinals):
    assert Layout(rows_on(2, 2, order=(7, 5, 3, 1))).gpus(2) == [7, 3]
    assert Layout(rows_on(2, 2, order=(7, 5, 3, 1))).gpus(4) == [7, 5, 3, 1]


def test_cpu_devices_have_no_gpu():
    assert Layout(rows_on(4, 2)).gpus(4) == [None] * 4


def test_per_output_shardings_share_the_finest_blocks():
    grid = mesh(2, 4)
    both = Layout({"x": NamedSharding(grid, P("data")), "y": NamedSharding(grid, P("model"))})
    assert both.bands == 4
    with pytest.raises(ValueError, match=r"missing: \['z'\], not outputs: \['y'\]"):
        both.check_outputs(["x", "z"], [])


def test_a_batch_that_does_not_divide_names_two_that_do():
    with pytest.raises(ValueError, match="batch_size=100 .* among 8 blocks; use 96 or 104"):
        Layout(rows_on(8)).blocks(100, 8)
    with pytest.raises(ValueError, match="3 blocks and 8 devices; use 24$"):
        Layout(rows_on(8)).blocks(12, 3)


@pytest.mark.parametrize(
    ("sharding", "devices", "error", "message"),
    [
        (rows_on(2), jax.devices(), ValueError, "not both"),
        (P("data"), None, TypeError, "NamedSharding"),
        ({}, None, TypeError, "one per output"),
        (None, [], ValueError, "distinct"),
        (None, [0, 1], ValueError, "JAX devices"),
        (None, jax.devices()[:1] * 2, ValueError, "distinct"),
    ],
)
def test_wrong_placement_arguments(sharding, devices, error, message):
    with pytest.raises(error, match=message):
        requested_layout(sharding, devices)


def test_arrays_and_training_need_no_dali():
    result = run_python("""
        import sys, numpy as np, dali_jax_sharding as djs
        batch = next(djs.load({"x": np.arange(4)}, batch_size=4))
        print(djs.jit_step(lambda total, batch: total + batch["x"].sum())(0, batch))
        print([name for name in sys.modules if name.startswith(("nvidia.dali", "flax", "optax"))])
    """)
    assert result.stdout.split() == ["6", "[]"], result.stderr
