"""The read stage, and the search for bad rows."""

import collections
import threading

import numpy as np
import pytest
from nvidia.dali import fn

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
    with pytest.raises(ValueError, match="weights: saved, but unknown here"):
        iterator.set_state(resealed(state, weights=[1, 2]))
    for lost in state.keys() - {"version", "checksum"}:
        with pytest.raises(ValueError, match=f"{lost}: .*not saved"):
            iterator.set_state(resealed({key: state[key] for key in state if key != lost}))
