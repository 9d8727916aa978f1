"""A source that does not return."""

import concurrent.futures
import threading
import warnings

import numpy as np
import pytest
from nvidia.dali import fn

import dali_jax_sharding as djs
from dali_jax_sharding.iteration import stream


class Gate:
    """Blocks the first call for one index, until it is opened."""

    def __init__(self, index):
        self.index, self.reached, self.opened = index, threading.Event(), threading.Event()

    def __call__(self, index):
        if index == self.index and not self.reached.is_set():
            self.reached.set()
            assert self.opened.wait(60)
        return np.int32([index])


@pytest.fixture
def gate(monkeypatch):
    monkeypatch.setattr(stream, "STALL_SECONDS", 0.2)
    made = Gate(6)
    yield made
    made.opened.set()


def from_source(gate):
    return djs.data_iterator(lambda: {"x": fn.external_source(gate)}, size=10)(batch_size=1)


def from_dataset(gate):
    class Rows:
        def __len__(self):
            return 10

        def __getitem__(self, i):  # the library may read some rows first, to learn their types
            return {"x": gate(i)[0] if created else np.int32(i)}

    created = False
    iterator = djs.load(Rows(), batch_size=1)
    iterator.set_state(iterator.get_state())  # forgets what was read ahead
    created = True
    return iterator


def values(batches):
    return [int(batch["x"][0]) for batch in batches]


def run_into(gate, iterator):
    """Takes batches on another thread until it is stuck, and returns that thread's future."""
    future = concurrent.futures.ThreadPoolExecutor(1).submit(values, iterator)
    assert gate.reached.wait(60)
    return future


@pytest.mark.parametrize("index", [0, 6], ids=["in the constructor", "in next"])
def test_one_warning_names_a_stuck_source(index, gate, monkeypatch):
    gate.index, shown = index, []

    def show(message, *details):
        if gate.reached.is_set() and not gate.opened.is_set():
            shown.append(str(message))
            threading.Timer(0.2, gate.opened.set).start()  # long enough for more warnings

    with warnings.catch_warnings(action="always"):
        monkeypatch.setattr(warnings, "showwarning", show)
        assert values(from_source(gate)) == list(range(10))
    assert len(shown) == 1
    assert f"waiting for the pipeline of block 0 at epoch 0, step {max(index - 2, 0)}" in shown[0]


@pytest.mark.filterwarnings("ignore:still waiting")
@pytest.mark.parametrize("make", [from_source, from_dataset])
def test_set_state_goes_on_beside_a_stuck_call(make, gate):
    iterator = make(gate)
    state = iterator.get_state()
    waiting = run_into(gate, iterator)
    with pytest.warns(UserWarning, match="goes on beside that call"):
        iterator.set_state(state)
    seen = waiting.result(60)  # the thread that was waiting follows the iterator
    assert seen == [*range(len(seen) - 10), *range(10)]
    gate.opened.set()
    assert values(iterator) == (list(range(10, 20)) if make is from_source else list(range(10)))


@pytest.mark.filterwarnings("ignore:still waiting")
def test_reset_goes_on_beside_a_stuck_call_and_a_stuck_peek(gate):
    iterator = from_dataset(gate)
    assert values(next(iterator) for _ in range(6)) == list(range(6))
    future = iterator.peek_async()
    assert gate.reached.wait(60)
    with pytest.warns(UserWarning, match="goes on beside that call"):
        iterator.reset()
    assert "closed or moved" in str(future.exception(60))
    assert (iterator.epoch, values(iterator)) == (1, list(range(10)))


def test_a_peek_gets_its_batch_though_the_iterator_moves():
    iterator = djs.load({"x": np.arange(10)}, batch_size=1, prefetch=1)
    for _ in range(20):
        next(iterator)
        future = iterator.peek_async()
        iterator.reset()
        assert values([future.result(60)]) == [1]
