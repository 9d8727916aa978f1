import contextlib
import warnings

import jax
import numpy as np
import pytest
from jax._src.array import ArrayImpl
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import dali_jax_sharding as djs
from dali_jax_sharding._util import compat
from tests.helpers import mesh, rows_on
from tests.train import models

X = np.arange(64, dtype=np.float32).reshape(16, 4)
DEVICES = {"all": None, "last four": jax.devices()[4:], "reversed": jax.devices()[::-1]}
SHARDINGS = {
    "rows": rows_on(8),
    "2-D": NamedSharding(mesh(4, 2), P("data", "model")),
    "explicit": rows_on(4, 2, kind=AxisType.Explicit),
    "permuted": rows_on(4, order=(6, 0, 3, 1)),
    "replicated": NamedSharding(mesh(8), P()),
    "one device": compat.single_device_sharding(jax.devices()[2]),
}

# Every sharding meets all the devices in their order, and one of the other two lists in turn.
LAYOUTS = [
    pytest.param(sharding, DEVICES[devices], id=f"{name}-{devices}")
    for i, (name, sharding) in enumerate(SHARDINGS.items())
    for devices in ("all", ("reversed", "last four")[i % 2])
]


@contextlib.contextmanager
def on_devices_only():
    """Fails if an array is fetched, which a transfer guard does not notice on CPU devices."""
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("error")
        patch.setattr(ArrayImpl, "_value", property(lambda self: pytest.fail("went to the host")))
        yield


def test_the_check_notices_a_fetch():
    """`on_devices_only` patches a private property, which JAX could stop using."""
    with on_devices_only(), pytest.raises(pytest.fail.Exception, match="went to the host"):
        np.asarray(jax.device_put(X, rows_on(8)))


def through_pmap(stack, devices):
    with jax.transfer_guard("disallow"):
        return jax.pmap(lambda x: x + x, devices=devices)(stack)


@pytest.mark.parametrize(("sharding", "devices"), LAYOUTS)
def test_there_and_back(sharding, devices):
    x = jax.device_put(X, sharding)
    with on_devices_only():
        stack = djs.to_pmap({"x": x}, devices)["x"]
    np.testing.assert_array_equal(stack, X.reshape(len(devices or "12345678"), -1, 4))
    doubled = through_pmap(stack, devices)
    with on_devices_only():
        back, staying = djs.from_pmap(doubled, sharding), djs.from_pmap(doubled)
    assert back.sharding == sharding and staying.devices() == stack.devices()
    np.testing.assert_array_equal([back, staying], [2 * X] * 2)


@pytest.mark.parametrize(("sharding", "devices"), LAYOUTS)
def test_replicate_and_unreplicate(sharding, devices):
    x = jax.device_put(X, sharding)
    with on_devices_only():
        stack = djs.replicate(x, devices)
    np.testing.assert_array_equal(stack, [X] * len(devices or "12345678"))
    doubled = through_pmap(stack, devices)
    with on_devices_only():
        first = djs.unreplicate(doubled)
    np.testing.assert_array_equal(first, 2 * X, strict=True)


def test_a_whole_train_state_under_set_mesh():
    (state,) = models.linen_init()
    tree = {"state": state, "key": jax.random.key(3), "host": X, "name": "run"}
    with compat.use_mesh(mesh(4, 2)):
        back = djs.unreplicate(djs.replicate(tree))
    assert back.pop("key") == tree.pop("key")
    for got, expected in zip(jax.tree.leaves(back), jax.tree.leaves(tree), strict=True):
        np.testing.assert_array_equal(got, expected)


def test_stacks_that_are_not_one_slice_per_device():
    stack = X.reshape(4, 4, 4)
    for placed in (stack, jax.device_put(stack, NamedSharding(mesh(2, 2), P("data", "model")))):
        np.testing.assert_array_equal(djs.from_pmap(placed), X)
        np.testing.assert_array_equal(djs.unreplicate(placed), X[:4])
    np.testing.assert_array_equal(djs.from_pmap(djs.to_pmap(X)[:, 0, 0]), X[::2, 0])


def test_errors_name_the_leaf():
    with pytest.raises(ValueError, match=r"batch/x of shape \(15, 4\).*8 devices"):
        djs.to_pmap({"batch": {"x": X[1:]}})
    for convert in (djs.from_pmap, djs.unreplicate):
        with pytest.raises(ValueError, match="step is a scalar"):
            convert({"step": 3})
