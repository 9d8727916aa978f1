"""The read stage, and the search for bad rows."""

import collections
import shutil
import threading

import numpy as np
import pytest
from nvidia.dali import fn, types

import dali_jax_sharding as djs
from tests import data
from tests.helpers import resealed, valid_ids


def identify(sample):
    return {"id": fn.decoders.image(sample["data"])[0, 0, 0]}


@pytest.mark.filterwarnings("ignore:skipped")
def test_a_bad_sample_does_not_make_its_block_be_read_again():
    reads = collections.Counter()

    class Images:
        def __len__(self):
            return 2560

        def __getitem__(self, i):
            reads[i] += 1
            if i == 100:
                raise OSError("unreadable")
            return {"data": b"words, and no image" if i == 110 else data.flat(i % 256)}

    options = {"batch_size": 16, "on_error": "skip", "prefetch": 0}
    iterator = djs.load(Images(), identify, **options)
    iterator.set_state(resealed(iterator.get_state(), samples_delivered=96))
    reads.clear()
    assert valid_ids([next(iterator)]) == [i for i in range(96, 112) if i not in (100, 110)]
    assert [reads[i] for i in range(96, 112)] == [1] * 16


def test_one_pool_reads_all_blocks_and_ends_with_its_iterator(tmp_path):
    before, seen = set(threading.enumerate()), set()
    dataset = djs.ImageFolder(data.image_folder(tmp_path, 200))
    with djs.load(dataset, identify, batch_size=4) as iterator:
        batches = []
        for batch in iterator:
            batches.append(batch)
            seen |= {t for t in set(threading.enumerate()) - before if t.name == "djs-read"}
        assert 1 <= len(seen) <= 16 and all(thread.is_alive() for thread in seen)
    assert valid_ids(batches) == list(range(200))
    assert not any(thread.is_alive() for thread in seen)


def load_ids():
    return djs.load({"id": np.arange(8)}, batch_size=2)


def read_ids():
    return djs.data_iterator(lambda: {"u": fn.random.uniform()})(batch_size=2)


@pytest.mark.parametrize("make", [load_ids, read_ids])
def test_states_are_compared_both_ways(make):
    iterator = make()
    state = iterator.get_state()
    iterator.set_state(resealed(state))
    with pytest.raises(ValueError, match="colour: saved, but unknown here"):
        iterator.set_state(resealed(state, colour="red"))
    for lost in state.keys() - {"version", "checksum"}:
        with pytest.raises(ValueError, match=f"{lost}: .*not saved"):
            iterator.set_state(resealed({key: state[key] for key in state if key != lost}))


def test_a_folder_that_vanishes_is_an_error_even_after_a_skip(folder):
    data.image_path(folder, 1).write_bytes(b"")
    iterator = djs.load(djs.ImageFolder(folder), identify, batch_size=4, on_error="skip")
    with pytest.warns(UserWarning, match="skipped"):
        list(iterator)
        shutil.rmtree(folder)
        with pytest.raises(
            djs.DataError, match="all 37 samples that were tried fail.*No such file"
        ):
            list(iterator), list(iterator)


@pytest.mark.parametrize("transform", [None, lambda sample: {"id": sample["id"] + 0}])
def test_users_code_runs_one_at_a_time_by_default(transform, folder):
    inside, overlaps = threading.Lock(), []

    def careful(sample):
        overlaps.append(not inside.acquire(blocking=False))
        threading.Event().wait(0.002)
        inside.release()
        return {"id": sample["label"]}

    dataset = djs.ImageFolder(folder).map(careful)  # the files are read by many threads
    assert len(valid_ids(djs.load(dataset, transform, batch_size=16))) == 37
    assert not any(overlaps)


@pytest.mark.parametrize("batch_size", [4, 256])
def test_readers_are_in_flight_together_even_beyond_one_batch(batch_size):
    together = threading.Barrier(16, timeout=60)

    class Slow:
        arrived = 0

        def __len__(self):
            return 1024

        def __getitem__(self, i):
            if threading.current_thread().name == "djs-read" and i >= 256:
                with lock:
                    self.arrived += 1
                    early = self.arrived <= 16
                if early:
                    together.wait()
            threading.Event().wait(0.006 * (i < 256))
            return {"id": i}

    lock = threading.Lock()
    assert valid_ids(djs.load(Slow(), batch_size=batch_size, readers=16)) == list(range(1024))


class Stuck:
    """Sample 101 does not return until it is released. No type is inferred from it."""

    def __init__(self):
        self.release, self.gave_up = threading.Event(), False

    def __len__(self):
        return 2000

    def __getitem__(self, i):
        if i == 101:
            self.gave_up = not self.release.wait(20)
        return {"id": i}


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("readers", [None, 4])
def test_the_batch_before_a_stuck_sample_is_delivered(readers, prefetch):
    dataset, options = Stuck(), {"batch_size": 50, "readers": readers, "prefetch": prefetch}
    iterator = djs.load(dataset, lambda sample: {"id": sample["id"] + 0}, **options)
    assert valid_ids([next(iterator), next(iterator)]) == list(range(100))
    assert not dataset.gave_up
    dataset.release.set()
    assert valid_ids(iterator) == list(range(100, 2000))


@pytest.mark.filterwarnings("ignore:skipped")
@pytest.mark.parametrize("fails_in", ["pad_to", "DALI"])
def test_a_row_whose_own_draws_fail_is_masked(fails_in):
    def cut(sample):
        length = fn.random.uniform(range=[1, 12], dtype=types.INT32, shape=[1])
        return {"x": fn.slice(sample["x"], start=[0], shape=length, axes=[0]), "n": length[0]}

    def load(width, most, batch_size):
        options = {"collate": {"x": djs.pad_to(most)}, "on_error": "skip", "batch_size": batch_size}
        batches = list(djs.load({"x": np.ones((64, width), "f4")}, cut, **options))
        return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}

    whole = load(12, 12, 64)
    for batch_size in (4, 64):
        got = load(12 if fails_in == "pad_to" else 8, 8, batch_size)
        np.testing.assert_array_equal(got["valid"], whole["n"] <= 8)
        np.testing.assert_array_equal(got["x"][got["valid"]], whole["x"][got["valid"], :8])
