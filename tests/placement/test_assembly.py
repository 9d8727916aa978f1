"""Global arrays and stacks, against NumPy slices of the same data."""

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from nvidia.dali import fn

import dali_jax_sharding as djs
from dali_jax_sharding._util import compat
from dali_jax_sharding.dali import tensors
from tests.helpers import AXIS_TYPES, array_pipelines, mesh, pipeline, rows_on

X = np.arange(2 * 24 * 4 * 8, dtype=np.float32).reshape(2, 24, 4, 8)
Y = np.arange(2 * 24, dtype=np.int32).reshape(2, 24)
PERMUTED = (5, 2, 7, 0, 3, 6, 1, 4)

SHARDINGS = {
    "1-D": ((8,), None, P("data")),
    "2-D": ((4, 2), None, P("data")),
    "second axis": ((4, 2), None, P("model")),
    "3-D": ((2, 2, 2), None, P("extra", "data", "model")),
    "permuted": ((4, 2), PERMUTED, P("data")),
    "subset": ((3,), (6, 1, 4), P("data")),
    "two axes": ((4, 2), None, P(("data", "model"))),
    "two axes turned": ((4, 2), PERMUTED, P(("model", "data"))),
    "non-batch axis": ((4, 2), None, P("data", None, "model")),
    "only non-batch": ((4,), None, P(None, "data")),
    "replicated": ((8,), None, P()),
    "one device": ((1,), (5,), P("data")),
}


def iterate(blocks, **options):
    return djs.ShardedIterator(array_pipelines([X, Y], blocks), ["x", "y"], **options)


def assert_holds(array, expected):
    assert array.shape == expected.shape
    for shard in array.addressable_shards:
        np.testing.assert_array_equal(shard.data, expected[shard.index], strict=True)


@pytest.mark.parametrize("kind", AXIS_TYPES)
@pytest.mark.parametrize("name", SHARDINGS)
def test_every_sharding_from_any_number_of_blocks(name, kind, hand_off):
    shape, order, spec = SHARDINGS[name]
    sharding = NamedSharding(mesh(*shape, order=order, kind=kind), spec)
    for blocks in (1, 3, 4, 8):
        batches = list(iterate(blocks, sharding=sharding))
        assert len(batches) == 2
        for step, batch in enumerate(batches):
            assert type(batch) is dict
            assert batch["x"].sharding == sharding
            assert batch["y"].sharding.spec == P(*tuple(spec)[:1])
            assert_holds(batch["x"], X[step])
            assert_holds(batch["y"], Y[step])


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("kind", AXIS_TYPES)
def test_under_a_mesh_and_a_transfer_guard(kind, prefetch, hand_off):
    sharding = rows_on(4, 2, kind=kind)
    with compat.use_mesh(sharding.mesh), jax.transfer_guard("disallow"):
        batch = next(iterate(3, sharding=sharding, prefetch=prefetch))
        doubled = jax.jit(lambda x: x + x)(batch["x"])
    assert_holds(doubled, 2 * X[0])


def test_one_sharding_per_output():
    grid = mesh(2, 2)
    shardings = {"x": NamedSharding(grid, P("data", "model")), "y": NamedSharding(grid, P("data"))}

    @djs.data_iterator(sharding=shardings)
    def batches(shard_id):
        rows = slice(12 * shard_id, 12 * shard_id + 12)
        x, y = fn.external_source(lambda step: (X[0, rows], Y[0, rows]), num_outputs=2)
        return {"x": x, "y": y}

    iterator = batches(batch_size=24)
    batch = next(iterator)
    assert iterator.num_shards == 2
    assert {name: array.sharding for name, array in batch.items()} == shardings
    assert_holds(batch["x"], X[0])
    assert_holds(batch["y"], Y[0])


@pytest.mark.filterwarnings("ignore:.*PositionalSharding")
@pytest.mark.parametrize("shape", [(8,), (4, 2), (4, 1, 2)])
def test_positional_sharding(shape):
    positional = getattr(jax.sharding, "PositionalSharding", None)
    if positional is None:
        pytest.skip("this JAX has no PositionalSharding")
    batch = next(iterate(4, sharding=positional(jax.devices()[::-1]).reshape(shape)))
    assert isinstance(batch["x"].sharding, positional)
    assert batch["x"].sharding.shard_shape(X[0].shape)[0] == 24 // shape[0]
    assert_holds(batch["x"], X[0])
    assert_holds(batch["y"], Y[0])


def test_single_device_sharding():
    batch = next(iterate(4, sharding=compat.single_device_sharding(jax.devices()[3])))
    assert batch["x"].devices() == {jax.devices()[3]}
    assert_holds(batch["x"], X[0])


@pytest.mark.parametrize("blocks", [1, 4, 8])
@pytest.mark.parametrize("chosen", [slice(4), slice(4, 8), slice(None, None, -2)])
def test_stack_is_what_pmap_takes(blocks, chosen, hand_off):
    devices = jax.devices()[chosen]
    default = chosen == slice(4)
    step = jax.pmap(lambda x: x + x, devices=None if default else devices)
    for batch, x in zip(iterate(blocks, devices=devices), X, strict=True):
        expected = x.reshape(4, 6, 4, 8)
        assert {s.device: s.index[0].start for s in batch["x"].addressable_shards} == {
            device: i for i, device in enumerate(devices)
        }
        with jax.transfer_guard("disallow"):
            doubled = step(batch["x"])
        np.testing.assert_array_equal(doubled, 2 * expected)


def test_stack_equals_device_put_sharded():
    if not hasattr(jax, "device_put_sharded"):
        pytest.skip("this JAX has no device_put_sharded")
    devices = jax.devices()[4:]
    ours = next(iterate(4, devices=devices))["x"]
    theirs = jax.device_put_sharded(list(X[0].reshape(4, 6, 4, 8)), devices)
    np.testing.assert_array_equal(ours, theirs, strict=True)
    for mine, other in zip(ours.addressable_shards, theirs.addressable_shards, strict=True):
        assert mine.device == other.device
        np.testing.assert_array_equal(np.ravel(mine.data), np.ravel(other.data))


@pytest.mark.parametrize(
    ("blocks", "options", "shape", "devices"),
    [
        (1, {}, (24,), 1),
        (1, {"pmap_compatible": True}, (1, 24), 1),
        (3, {}, (3, 8), 3),
        (12, {}, (12, 2), 1),
        (4, {"pmap_compatible": True, "sharding": rows_on(2)}, (24,), 2),
    ],
)
def test_default_placement(blocks, options, shape, devices):
    y = next(iterate(blocks, **options))["y"]
    assert y.devices() == set(jax.devices()[:devices])
    assert_holds(y, Y[0].reshape(shape))


@pytest.mark.parametrize(
    "options",
    [{"sharding": rows_on(4)}, {"sharding": rows_on(4, 2)}, {"devices": jax.devices()[:4]}],
)
def test_a_matching_block_is_not_copied(options, monkeypatch):
    addresses, to_rows = [], tensors.to_rows

    def record(batch, copy):
        addresses.append(batch.data_ptr())
        return to_rows(batch, copy=copy)

    monkeypatch.setattr(tensors, "to_rows", record)
    iterator = djs.ShardedIterator(array_pipelines([X], 4), ["x"], prefetch=0, **options)
    x = next(iterator)["x"]
    for shard in x.addressable_shards:
        block = shard.index[0].start // shard.data.shape[0]
        assert shard.data.unsafe_buffer_pointer() == addresses[block]
    assert "copy (" not in iterator.describe()


def test_dlpack_keeps_the_buffer_of_a_stack(hand_off):
    iterator = iterate(1, pmap_compatible=True)
    assert "copy (" not in iterator.describe()


@pytest.mark.parametrize(
    "executor",
    [
        {"exec_dynamic": True},
        {"exec_dynamic": False},
        {"exec_dynamic": None, "prefetch_queue_depth": {"cpu_size": 2, "gpu_size": 2}},
        {"exec_async": False, "exec_pipelined": False, "prefetch_queue_depth": 1},
    ],
)
def test_a_held_batch_never_changes(executor, reader, hand_off):
    read = reader("numpy", 96)
    pipelines = [
        pipeline(lambda s=s: read(shard_id=s, num_shards=2, name="r"), 4, **executor)
        for s in (0, 1)
    ]
    with djs.ShardedIterator(pipelines, ["id"], reader_name="r", sharding=rows_on(2)) as iterator:
        held = list(iterator)
    del pipelines
    expected = np.arange(96).reshape(2, 12, 4).swapaxes(0, 1).reshape(12, 8, 1)
    np.testing.assert_array_equal([batch["id"] for batch in held], expected)


@pytest.mark.parametrize("dynamic", [True, False])
def test_a_lent_buffer_is_copied(dynamic, hand_off):
    ring = np.zeros((4, 4, 64), np.int32)

    def source(step):
        ring[step % 4] = step
        return ring[step % 4]

    made = pipeline(lambda: fn.external_source(source, no_copy=True), 4, exec_dynamic=dynamic)
    iterator = djs.ShardedIterator(made, ["x"])
    held = [next(iterator)["x"] for _ in range(12)]
    assert [np.unique(x).tolist() for x in held] == [[step] for step in range(12)]


def test_donating_a_replicated_batch_is_safe():
    x = next(iterate(4, sharding=rows_on(4, 2)))["x"]
    assert_holds(jax.jit(lambda x: x + 1, donate_argnums=0)(x), X[0] + 1)


@pytest.mark.parametrize(
    ("value", "dtype"), [(2**40 + 5, np.int64), (2**32, np.uint64), (1e300, np.float64)]
)
def test_64_bit_values_are_narrowed_only_if_they_fit(value, dtype, hand_off):
    values = np.array([[1, 2], [3, value]], dtype)
    iterator = djs.ShardedIterator(array_pipelines([values], 2), ["wide"], sharding=rows_on(2))
    first = next(iterator)["wide"]
    assert first.dtype.itemsize == 4
    assert first.tolist() == [1, 2]
    with pytest.raises(djs.DataError, match="'wide'.*jax_enable_x64"):
        next(iterator)


def test_x64_reaches_the_prefetch_thread(hand_off):
    values = np.array([[1, 2**40 + 5]])
    with compat.enable_x64(True):
        batch = next(djs.ShardedIterator(array_pipelines([values], 2), ["x"], sharding=rows_on(2)))
        assert batch["x"].tolist() == [1, 2**40 + 5]


def test_ragged_samples_are_named(hand_off):
    made = pipeline(lambda: fn.external_source(lambda: [np.zeros(3), np.zeros(5)]), 2)
    with pytest.raises(djs.DataError, match=r"'tokens' is ragged.*\(3,\), \(5,\).*pad_to"):
        next(djs.ShardedIterator(made, ["tokens"]))


def test_blocks_of_different_types_are_refused():
    pipelines = [*array_pipelines([Y], 1), *array_pipelines([Y.astype(np.float32)], 1)]
    with pytest.raises(djs.DataError, match="'y' comes both as int32 and as float32"):
        next(djs.ShardedIterator(pipelines, ["y"]))


def test_an_axis_that_does_not_divide_names_the_output():
    with pytest.raises(ValueError, match=r"'x' of shape \(24, 4, 8\).*dict"):
        iterate(1, sharding=NamedSharding(mesh(8), P(None, "data")))


def test_describe_shows_each_hand_off():
    iterator = iterate(8, sharding=rows_on(2))
    lines = [line.split(None, 4) for line in iterator.describe().splitlines()]
    assert ["'x'", "4-7", "12-23", "cpu:1", "copy (concatenated)"] in lines
    assert "8 block(s) of 3 rows, 2 local device(s), shards copied: 'x' 2/2" in repr(iterator)
    lines = [
        line.split(None, 4) for line in iterate(1, sharding=rows_on(2)).describe().splitlines()
    ]
    assert ["'x'", "0", "12-23", "cpu:1", "no copy"] in lines
    assert ["'y'", "0", "12-23", "cpu:1", "copy (sliced)"] in lines


def test_complex_values_are_narrowed_only_if_they_fit():
    with pytest.raises(djs.DataError, match="'x'.*1e\\+300.*jax_enable_x64"):
        next(djs.load({"x": np.array([1, 1e300j])}, batch_size=2))
