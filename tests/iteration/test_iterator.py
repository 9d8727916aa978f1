"""The members of `ShardedIterator`, on both feeds."""

import threading
import time

import jax
import numpy as np
import pytest
from nvidia.dali import fn

import dali_jax_sharding as djs
from dali_jax_sharding.dali import tensors
from dali_jax_sharding.iteration import consumer
from dali_jax_sharding.placement.assembly import Assembler
from tests.helpers import array_pipelines, pipeline, reader_pipelines, rows_on, valid_ids


@pytest.fixture(params=[("reader", 2), ("reader", 0), ("load", 2), ("load", 0)], ids=str)
def batches(request, reader):
    """Five steps over 37 ids."""
    kind, prefetch = request.param
    options = {"sharding": rows_on(4), "mask": "valid", "prefetch": prefetch}
    if kind == "load":
        return djs.load({"id": np.arange(37)}, batch_size=8, shuffle=True, **options)
    pipelines = reader_pipelines(reader("file", 37), 4, 2, pad_last_batch=True, random_shuffle=True)
    return djs.ShardedIterator(pipelines, ["id"], reader_name="reader", **options)


def test_counters(batches):
    assert (batches.epoch, batches.step, len(batches), batches.global_batch_size) == (0, 0, 5, 8)
    assert [(batches.epoch, batches.step) for _ in batches] == [
        (0, 1),
        (0, 2),
        (0, 3),
        (0, 4),
        (1, 0),
    ]
    for call in (batches.next, batches.peek, batches.next):
        with pytest.raises(StopIteration):
            call()
    batches.reset()
    batches.reset()
    assert batches.next().keys() == {"id", "valid"}
    assert (batches.epoch, batches.step) == (1, 1)


def test_iter_continues_an_epoch(batches):
    first = [next(batches) for _ in range(3)]
    assert sorted(valid_ids([*first, *batches])) == list(range(37))


def test_reset_in_the_middle_gives_a_whole_epoch(batches):
    for epoch in range(3):
        for _ in range(epoch + 2):
            next(batches)
        batches.reset()
        assert (batches.epoch, batches.step) == (2 * epoch + 1, 0)
        assert sorted(valid_ids(batches)) == list(range(37))
        batches.reset()


def test_peeking_consumes_nothing(batches):
    seen = []
    for _ in range(5):
        batches.peek().clear()
        peeked, future = batches.peek(), batches.peek_async()
        seen.append(next(batches))
        assert peeked["id"] is future.result()["id"] is seen[-1]["id"]
    assert isinstance(batches.peek_async().exception(), StopIteration)
    assert sorted(valid_ids(seen)) == list(range(37))


def test_element_spec_lowers_a_step(batches):
    compiled = jax.jit(lambda batch: batch["valid"].sum()).lower(batches.element_spec).compile()
    assert sum(int(compiled(batch)) for batch in batches) == 37
    assert batches.element_spec["valid"].sharding == rows_on(4)


def test_two_threads_share_an_epoch(batches):
    seen = []
    threads = [threading.Thread(target=lambda: seen.extend(iter(batches.next, None))) for _ in "12"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(valid_ids(seen)) == list(range(37))


def test_stats(batches):
    assert set(batches.stats().values()) == {0}
    list(batches), list(batches)
    stats = batches.stats()
    assert (stats["batches"], stats["samples"]) == (10, 74)
    assert stats["samples_per_second"] == 74 / stats["seconds"]
    assert 0 < stats["wait_fraction"] == stats["wait_seconds"] / stats["seconds"] <= 1


@pytest.mark.parametrize("slow", ["read", "dali", "assemble"])
@pytest.mark.parametrize("way", ["load", "data_iterator"])
def test_stats_blames_the_stage_that_takes_the_time(way, slow, monkeypatch):
    """The clock stands still, except that one stage moves it by a second whenever it runs."""
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def ticking(stage, function):
        def call(*args, **kwargs):
            now[0] += stage == slow
            return function(*args, **kwargs)

        return call

    monkeypatch.setattr(tensors, "to_rows", ticking("dali", tensors.to_rows))
    monkeypatch.setattr(Assembler, "assemble", ticking("assemble", Assembler.assemble))
    read = ticking("read", np.int32)
    if way == "load":
        dataset = djs.as_dataset({"x": np.arange(8)}).map(lambda s: {"x": read(s["x"])})
        iterator = djs.load(dataset, lambda s: {"x": s["x"] + 1}, batch_size=1, prefetch=0)
    else:
        make = djs.data_iterator(lambda: {"x": fn.external_source(lambda: read([1]))}, prefetch=0)
        iterator = make(batch_size=1)
    for _ in range(5):
        next(iterator)
    spent = {s: iterator.stats()[f"{s}_seconds"] for s in ("read", "dali", "assemble")}
    assert spent.pop(slow) >= 5 and set(spent.values()) == {0}


def test_a_closed_iterator(batches):
    with pytest.raises(ValueError, match=r"call next\(\) first"):
        _ = batches.is_nonpadding
    with batches as entered:
        batch = next(entered)
    batches.close()
    assert len(valid_ids([batch])) == 8
    assert repr(batches).endswith("closed>")
    with pytest.raises(ValueError, match="closed"):
        next(batches)


def test_unknown_length():
    iterator = djs.ShardedIterator(array_pipelines([np.zeros((2, 2))], 1), ["x"])
    assert iterator
    with pytest.raises(TypeError, match="reader_name or size"):
        len(iterator)


def test_a_long_reset_says_what_it_is_doing(monkeypatch):
    monkeypatch.setattr(consumer, "SLOW_RESET_SECONDS", -1)
    iterator = djs.ShardedIterator(array_pipelines([np.zeros((4, 2))], 1), ["x"])
    next(iterator)
    with pytest.warns(UserWarning, match="pass size") as caught:
        iterator.reset()
    assert len(caught) == 1


def test_nothing_runs_before_it_is_asked_for():
    calls = []
    made = pipeline(lambda: fn.external_source(lambda i: calls.append(i) or np.int32([i])), 1)
    iterator = djs.ShardedIterator(made, ["x"], prepare_first_batch=False)
    assert calls == []
    assert next(iterator)["x"].tolist() == [0]


def test_spans_show_in_the_profiler(tmp_path):
    with jax.profiler.trace(tmp_path):
        list(djs.load({"x": np.arange(8)}, batch_size=2))
    (trace,) = tmp_path.rglob("*.xplane.pb")
    assert all(name in trace.read_bytes() for name in (b"djs.fetch", b"djs.assemble", b"djs.wait"))
