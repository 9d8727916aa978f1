"""What can be shown of the GPU path with no GPU: its graphs, and its code on DALI's CPU tensors."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from nvidia.dali import Pipeline, fn, types

import dali_jax_sharding as djs
from dali_jax_sharding._util import arguments
from dali_jax_sharding.dali import device_copies, guards, private, tensors, tracing
from dali_jax_sharding.datasets.contract import Field
from dali_jax_sharding.placement import layout
from tests.dali.test_gpu import forbid_the_host
from tests.helpers import array_pipelines, pipeline, rows_on

X = np.arange(3 * 256 * 16, dtype=np.int32).reshape(3, 256, 16)


def augment(sample):
    image = fn.decoders.image_random_crop(sample["data"], device=djs.decoder_device())
    image = fn.flip(fn.resize(image, size=[8, 8]), horizontal=fn.random.coin_flip())
    return {"image": fn.noise.gaussian(image), "label": sample["label"]}


def traced(gpu):
    fields = {"data": Field(np.dtype("u1"), ("data",)), "label": Field(np.dtype("i4"), ("label",))}
    return tracing.trace(augment, fields, batch_size=4, num_threads=1, device_id=gpu)


def test_a_gpu_graph_decodes_there_from_lent_bytes_and_is_keyed_like_the_hosts():
    (made, graph), (_, on_host) = traced(0), traced(None)
    guards.add(made)
    listed = private.operators(made)
    (image,) = private.returned(made)
    # The bytes and the generators' states come from the host, and the pixels never return to it.
    reads = {op.label: private.input_nodes(op)[0].device for op in listed if op.positional_inputs}
    assert image.device == "gpu" and reads == {
        "fn.decoders.image_random_crop": "cpu",
        "fn.resize": "gpu",
        "fn.flip": "gpu",
        "fn.noise.gaussian": "gpu",
    }
    (data,) = (op for op in listed if op.name == graph.fed["data"])
    assert data.handle._op._no_copy is True  # DALI has no public way to ask
    states = [listed[op.inputs[-1][0]].name for op in listed if op.random]
    assert states == [tracing.generator_source(i) for i in range(3)]
    # The label bypasses DALI, and a state that was saved on a CPU fits.
    assert (graph.passed, graph.operators) == ({"label": "label"}, on_host.operators)


@pytest.mark.parametrize("fill", [None, b"\1\0\0\0"])
def test_copying_and_padding_stay_on_the_blocks_gpu(fill):
    made = device_copies.define(3, 4, types.INT32, "", fill)
    assert made.device_id == 3
    assert [node.device for node in private.returned(made)] == ["gpu"]
    steps = [op for op in private.operators(made) if op.inputs]
    assert {private.input_nodes(op)[0].device for op in steps} == {"gpu"}


class Seen(Exception):
    """Ends a trace, since a GPU pipeline cannot be built here."""


@pytest.mark.parametrize(
    ("cores", "devices", "given", "threads"),
    [(96, 1, None, 8), (96, 2, None, 8), (16, 8, None, 2), (96, 2, 40, 20)],
)
def test_a_gpu_pipeline_has_few_threads(cores, devices, given, threads, monkeypatch):
    monkeypatch.setattr(arguments, "usable_cores", lambda: cores)
    monkeypatch.setattr(layout, "cuda_ordinal", lambda device: device.id + 5)

    def report(sample=None):
        current = Pipeline.current()
        if current.max_batch_size > 1:  # `load` first traces one row, to learn the outputs
            raise Seen(current.device_id, current.max_batch_size, current.num_threads)
        return {"x": sample["x"].gpu()}

    placed = {"sharding": rows_on(devices)}
    with pytest.raises(Seen) as from_load:
        djs.load({"x": X[0]}, report, batch_size=16, num_threads=given, **placed)
    with pytest.raises(Seen) as from_function:
        djs.data_iterator(report, **placed)(batch_size=16, num_threads=given and given // devices)
    assert from_load.value.args == from_function.value.args == (5, 16 // devices, threads)


@pytest.mark.parametrize(
    "placement", [{"sharding": rows_on(4)}, {"sharding": rows_on(4, 2)}, {"devices": jax.devices()}]
)
def test_device_rows_never_visit_the_host(placement, dlpack, monkeypatch):
    forbid_the_host(monkeypatch)
    blocks = 8 if "devices" in placement else 4
    for x, dynamic in [(X, True), (X, False), (X.astype(np.int64), True)]:
        pipelines = array_pipelines([x], blocks, exec_dynamic=dynamic)
        held = [batch["x"] for batch in djs.ShardedIterator(pipelines, ["x"], **placement)]
        np.testing.assert_array_equal(np.reshape(held, X.shape), X)


def test_a_visit_to_the_host_would_be_noticed(monkeypatch):
    forbid_the_host(monkeypatch)
    with pytest.raises(djs.DataError, match="Disallowed host-to-device transfer"):
        next(djs.ShardedIterator(array_pipelines([X], 4), ["x"], sharding=rows_on(4)))


@pytest.fixture
def waiting_threads(monkeypatch):
    """The names of the threads that have waited for the value of a JAX array."""
    names, array_type = set(), type(jnp.zeros(1))

    def watched(method):
        def call(*args, **kwargs):
            names.add(threading.current_thread().name)
            return method(*args, **kwargs)

        return call

    for name in "block_until_ready item tolist __array__ __bool__ __int__ __float__".split():
        monkeypatch.setattr(array_type, name, watched(getattr(array_type, name)))
    return names


@pytest.mark.parametrize("dynamic", [True, False])
def test_the_prefetch_thread_waits_for_no_jax_kernel(dynamic, dlpack, waiting_threads):
    samples = [np.full((2, n), n, np.int64) for n in (0, 3, 9, 4)]
    made = pipeline(lambda: fn.external_source(lambda: samples), 4, exec_dynamic=dynamic)
    collate = {"x": djs.pad_to(4, -1, axis=1, truncate=True)}
    with djs.ShardedIterator(made, ["x"], sharding=rows_on(2), collate=collate) as iterator:
        x = [next(iterator)["x"] for _ in range(3)][-1]
    assert waiting_threads == {"MainThread"}  # it has checked that the values fit in 32 bits
    assert x[:, 1].tolist() == [[-1] * 4, [3, 3, 3, -1], [9] * 4, [4] * 4]


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_wrapped_value_reaches_nobody(prefetch, dlpack):
    x = np.arange(512)
    x[300] = -(2**31) - 1
    options = {"batch_size": 256, "sharding": rows_on(4), "prefetch": prefetch}
    with djs.load({"x": x}, lambda s: {"x": fn.copy(s["x"])}, **options) as iterator:
        assert next(iterator)["x"].tolist() == list(range(256))
        state = iterator.get_state()
        for ask in (iterator.peek, lambda: iterator.peek_async().result(), *[iterator.next] * 2):
            with pytest.raises(djs.DataError, match="step 1.*'x' is int64 and holds -2147483649"):
                ask()
        assert iterator.get_state() == state


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [("?", 1), ("i1", -3), ("f2", np.nan), ("i4", 2**31 - 1), ("u4", 2**32 - 2), ("f8", 0.1)],
)
def test_padding_on_a_device_is_exact_and_compiles_nothing(dtype, fill, dlpack, compilations):
    lengths = np.random.default_rng(0).integers(0, 40, 512)
    lengths[:64] = 0  # a whole block
    samples = [np.arange(n).astype(dtype) for n in lengths]
    options = {"batch_size": 256, "sharding": rows_on(4), "num_threads": 4}
    collate = {"x": djs.pad_to(32, fill, truncate=True)}
    held = list(
        djs.load({"x": samples}, lambda s: {"x": fn.copy(s["x"])}, collate=collate, **options)
    )
    expected = np.stack([np.pad(x, (0, 32), constant_values=fill)[:32] for x in samples])
    got = np.concatenate([batch["x"] for batch in held])
    np.testing.assert_array_equal(got, expected.astype(got.dtype))
    assert dtype == "f8" or not compilations  # 64 bits are narrowed by JAX


def test_a_source_that_lends_its_memory_causes_no_copy(hand_off, monkeypatch):
    copies, to_rows = [], tensors.to_rows
    monkeypatch.setattr(
        tensors, "to_rows", lambda batch, copy: copies.append(copy) or to_rows(batch, copy=copy)
    )
    made = pipeline(lambda: fn.external_source(lambda: X[0], no_copy=True), 256)
    with djs.ShardedIterator(made, ["x"]) as iterator:
        assert not np.shares_memory(next(iterator)["x"], X)
    assert set(copies) == {False}


def test_describe_says_when_only_some_devices_decode(hand_off, request):
    def note(sharding):
        return djs.ShardedIterator(array_pipelines([X], 1), ["x"], sharding=sharding).describe()

    # JAX takes every CPU tensor onto its first device, as if that one ran all the pipelines.
    on_device = "dlpack" in request.fixturenames
    assert ("Only 1 of the 2 local devices decode" in note(rows_on(1, 2))) == on_device
    assert "Only" not in note(rows_on(1))
