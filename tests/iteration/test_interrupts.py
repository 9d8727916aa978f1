"""Ctrl-C at every moment at which Python can raise it."""

import itertools
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest
from nvidia.dali import fn

import dali_jax_sharding as djs
from dali_jax_sharding.iteration import interrupts

STEPS = 3


@pytest.fixture(autouse=True)
def default_handler():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


def interrupted(moment, function, *args):
    """Calls a function, and presses Ctrl-C at one of its calls or returns from C.

    Returns:
        whether it was interrupted, and else the result.
    """
    events = itertools.count()

    def press(frame, event, argument):
        ours = frame.f_code is not interrupted.__code__
        if ours and event in ("call", "c_return") and next(events) == moment:
            signal.raise_signal(signal.SIGINT)

    try:
        sys.setprofile(press)
        return False, function(*args)
    except KeyboardInterrupt:
        return True, None
    finally:
        sys.setprofile(None)


def moments(operation):
    """Runs `operation(moment)` for each moment, until one comes after the operation's end."""
    for moment in itertools.count():
        if not operation(moment):
            assert moment > 5
            return


def counting(prefetch):
    return djs.load({"x": np.arange(STEPS)}, batch_size=1, prefetch=prefetch, mask=None)


# A generator that is dropped while it is suspended is resumed to be closed. Ctrl-C may hit that.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("fresh", [False, True], ids=["running", "before the thread starts"])
def test_next_consumes_nothing_if_it_is_interrupted(fresh, prefetch):
    iterator = counting(prefetch)

    def attempt(moment):
        if fresh:
            iterator.set_state(iterator.get_state())
        before = iterator.get_state(), iterator.stats()["batches"]
        hit, batch = interrupted(moment, next, iter(iterator))
        if hit:
            assert (iterator.get_state(), iterator.stats()["batches"]) == before
            batch = next(iterator)
        assert batch["x"].tolist() == [before[1] % STEPS]
        return hit

    moments(attempt)


@pytest.mark.parametrize("name", ["reset", "set_state", "peek_async"])
def test_other_calls_happen_wholly_or_not_at_all(name):
    before = set(threading.enumerate())
    iterator = counting(2)
    start = iterator.get_state()

    def attempt(moment):
        iterator.set_state(start)
        next(iterator)
        args = [start] if name == "set_state" else []
        hit, _ = interrupted(moment, getattr(iterator, name), *args)
        step = iterator.step
        assert [int(batch["x"][0]) for batch in iterator] == list(range(step, STEPS))
        return hit

    moments(attempt)
    iterator.close()
    assert "djs-prefetch" not in [thread.name for thread in set(threading.enumerate()) - before]


@pytest.mark.timeout(300, method="thread")  # this test uses the alarm signal itself
@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_thousand_real_signals(prefetch):
    iterator, seen, caught = counting(prefetch), [], 0
    delays = np.random.default_rng(0).uniform(1e-5, 4e-4, 1000)
    previous = signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        for delay in delays:
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                for _ in range(300):
                    seen.extend(iterator)  # in C, so nothing comes between taking and keeping
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                caught += 1
            assert divmod(len(seen), STEPS) == (iterator.epoch, iterator.step)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert caught > 900
    assert [np.asarray(batch["x"])[0] for batch in seen] == [i % STEPS for i in range(len(seen))]


@pytest.mark.parametrize("prefetch", [0, 2])
def test_ctrl_c_loses_no_batch(prefetch):
    """With a thread, the source stays blocked until `next` has raised, so that must be prompt."""
    caught, asked = threading.Event(), threading.Event()

    def source():
        for step in range(8):
            if step == 5:
                asked.wait()
                time.sleep(0.3)
                os.kill(os.getpid(), signal.SIGINT)
                if prefetch:
                    caught.wait()
            yield np.int32([step])

    batches = djs.data_iterator(lambda: {"x": fn.external_source(source)}, prefetch=prefetch)
    iterator, seen = batches(batch_size=1), []
    while len(seen) < 8:
        try:
            if len(seen) == 3:
                asked.set()
            seen += next(iterator)["x"].tolist()
        except KeyboardInterrupt:
            caught.set()
    assert caught.is_set() and seen == list(range(8))


def test_insisting_gives_up_a_batch_that_has_no_thread(monkeypatch):
    monkeypatch.setattr(interrupts, "INSIST_SECONDS", 0)
    presses = [3]

    def source(step):
        if step in presses:
            presses.clear()
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)
        return np.int32([step])

    iterator = djs.data_iterator(lambda: {"x": fn.external_source(source)}, prefetch=0)(
        batch_size=1
    )
    seen = []
    with pytest.raises(KeyboardInterrupt):
        seen.extend(iterator)
    with pytest.raises(djs.DataError, match="KeyboardInterrupt"):
        next(iterator)
    iterator.set_state(iterator.get_state())
    seen += [next(iterator) for _ in range(5)]
    assert [int(batch["x"][0]) for batch in seen] == list(range(len(seen)))
