"""What the first release stored for pipelines with decoders, before they had guards.

That release wrote `samples/decoders-v1/`, by calling `write_samples`. Never write it again.
"""

import base64
import json
import shutil

import numpy as np
import pytest
from nvidia.dali import fn, types

import dali_jax_sharding as djs
from tests import data
from tests.helpers import ROOT, rows_on

SAMPLES = ROOT / "tests" / "samples" / "decoders-v1"
# PPM files, whose bytes depend on no encoder.
FILES = [b"P6 9 8 255 " + bytes(range(i, i + 216)) for i in range(12)]
DATASET = {"data": [np.frombuffer(file, np.uint8) for file in FILES]}


def cropped(encoded):
    place = fn.random.uniform(range=[0, 1])
    window = fn.decoders.image_crop(encoded, crop=[2, 2], crop_pos_x=place)
    if fn.random.coin_flip():
        window = fn.decoders.image_slice(encoded, start=[1, 2], shape=[2, 2])
    return {
        "corner": fn.decoders.image_random_crop(encoded)[0, 0],
        "window": fn.python_function(window, function=np.ravel),
        "drawn last": fn.random.choice(1000),
    }


def from_load(root):
    return djs.load(DATASET, lambda s: cropped(s["data"]), batch_size=4, shuffle=True, seed=3)


def from_reader(root, **options):
    files = [str(data.write(root / f"{i}.ppm", file)) for i, file in enumerate(FILES)]

    @djs.data_iterator(sharding=rows_on(2), reader_name="reader")
    def make(shard_id, num_shards):
        shard = {"shard_id": shard_id, "num_shards": num_shards}
        return cropped(fn.readers.file(files=files, random_shuffle=True, name="reader", **shard)[0])

    return make(batch_size=4, seed=3, enable_conditionals=True, **options)


def cached(directory):
    def transform(sample):
        place = fn.cast(sample["data"][11], dtype=types.FLOAT) / 11
        return {"window": fn.decoders.image_crop(sample["data"], crop=[2, 2], crop_pos_x=place)}

    return djs.cache(DATASET, transform, directory)


def take(iterator, count):
    return [{k: v.tolist() for k, v in next(iter(iterator)).items()} for _ in range(count)]


def write_samples(scratch):
    stored = {}
    for make in (from_load, from_reader):
        with make(scratch) as iterator:
            first, state = take(iterator, 1), iterator.get_state()
            stored[make.__name__] = {"first": first, "state": state, "next": take(iterator, 3)}
    data.write(SAMPLES / "states.json", json.dumps(stored).encode() + b"\n")
    cached(SAMPLES / "cache")


@pytest.mark.parametrize("make", [from_load, from_reader])
def test_a_seed_gives_the_same_batches_and_a_state_resumes(make, tmp_path):
    sample = json.loads((SAMPLES / "states.json").read_text())[make.__name__]
    with make(tmp_path) as iterator:
        assert take(iterator, 1) == sample["first"]
        state = iterator.get_state()
        for key in ("operators", "checkpoints"):  # so the release can read today's states too
            assert state.get(key) == sample["state"].get(key)
        take(iterator, 1)
        iterator.set_state(sample["state"])
        assert take(iterator, 3) == sample["next"]


def test_dalis_own_checkpoints_resume(tmp_path):
    sample = json.loads((SAMPLES / "states.json").read_text())["from_reader"]
    checkpoints = [base64.b64decode(one) for one in sample["state"]["checkpoints"].values()]
    with from_reader(tmp_path, checkpoints=checkpoints) as iterator:
        assert take(iterator, 3) == sample["next"]


def test_a_cache_is_found(tmp_path):
    directory = shutil.copytree(SAMPLES / "cache", tmp_path / "cache")
    before = sorted(directory.rglob("header.json"))
    first = cached(directory)[0]["window"]
    assert sorted(directory.rglob("header.json")) == before
    np.testing.assert_array_equal(first, np.arange(216).reshape(8, 9, 3)[3:5, :2])
