"""The GPU path. Every test here skips on a machine without a GPU; `test_gpu_path.py` does not."""

import contextlib

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from nvidia.dali import fn

import dali_jax_sharding as djs
from dali_jax_sharding.cli import main
from dali_jax_sharding.placement.assembly import Assembler
from tests.helpers import pipeline, valid_ids


def forbid_the_host(monkeypatch):
    """Makes any transfer from or to the host fail while batches are made.

    A guard around `next()` would not do: batches are made on another thread, which allows them all.
    """
    context = Assembler.context

    @contextlib.contextmanager
    def guarded(assembler):
        with (
            context(assembler),
            jax.transfer_guard_host_to_device("disallow_explicit"),
            jax.transfer_guard_device_to_host("disallow_explicit"),
        ):
            yield

    monkeypatch.setattr(Assembler, "context", guarded)


def over(gpus, spec):
    return NamedSharding(Mesh(np.array(gpus[::-1]), ("data",)), spec)


def on_gpu(gpus, source, **options):
    def define():
        return fn.copy(fn.external_source(source).gpu())

    return [pipeline(define, 2, device_id=gpu.local_hardware_id, **options) for gpu in gpus]


@pytest.mark.parametrize("dynamic", [True, False])
@pytest.mark.parametrize("placement", ["rows", "replicated", "stack"])
def test_held_batches_are_right_and_never_visit_the_host(placement, dynamic, gpus, monkeypatch):
    forbid_the_host(monkeypatch)
    options = {
        "rows": {"sharding": over(gpus, P("data"))},
        "replicated": {"sharding": over(gpus, P())},
        "stack": {"devices": gpus},
    }[placement]
    pipelines = on_gpu(gpus, lambda i: np.full((2, 2**20), i, np.int64), exec_dynamic=dynamic)
    iterator = djs.ShardedIterator(pipelines, ["x"], **options)
    held = [next(iterator)["x"] for _ in range(12)]
    assert held[0].devices() == set(gpus)
    assert [np.unique(x).tolist() for x in held] == [[i] for i in range(12)]


@pytest.mark.parametrize("stacked", [False, True])
def test_a_matching_block_is_not_copied(stacked, gpus):
    options = {"devices": gpus} if stacked else {"sharding": over(gpus, P("data"))}
    pipelines = on_gpu(gpus, lambda i: np.ones((2, 1024), np.float32))
    assert "copy (" not in djs.ShardedIterator(pipelines, ["x"], **options).describe()


def test_pad_to(gpus):
    pipelines = on_gpu(gpus[:1], lambda i: [np.int32([1]), np.int32([2, 3])])
    collate = {"x": djs.pad_to(3, value=9)}
    iterator = djs.ShardedIterator(pipelines, ["x"], sharding=over(gpus[:1], P()), collate=collate)
    assert next(iterator)["x"].tolist() == [[1, 9, 9], [2, 3, 9]]


def test_doctor_passes(gpus, monkeypatch):
    monkeypatch.delenv("JAX_PLATFORM_NAME")
    assert main(["doctor"]) == 0


def test_lent_gpu_memory_is_not_delivered(gpus):
    lent = jax.device_put(np.ones((2, 1024), np.int32), gpus[0])
    made = pipeline(
        lambda: fn.external_source(lambda: lent, device="gpu", no_copy=True),
        2,
        device_id=gpus[0].local_hardware_id,
    )
    x = next(djs.ShardedIterator(made, ["x"], sharding=over(gpus[:1], P())))["x"]
    assert x.sum() == 2048 and x.unsafe_buffer_pointer() != lent.unsafe_buffer_pointer()


def test_mixed_decoding_in_load(gpus, folder):
    def decode(sample):
        assert djs.decoder_device() == "mixed"
        image = fn.decoders.image(sample["data"], device=djs.decoder_device())
        return {"id": image[0, 0, 0], "label": sample["label"]}

    options = {"batch_size": 2 * len(gpus), "sharding": over(gpus, P("data")), "shuffle": True}
    assert sorted(valid_ids(djs.load(djs.ImageFolder(folder), decode, **options))) == list(
        range(37)
    )
