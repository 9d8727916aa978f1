"""The kinds of dataset that `load` takes."""

import jax.numpy as jnp
import numpy as np
import pytest
from nvidia.dali import fn
from PIL import Image

import dali_jax_sharding as djs
from dali_jax_sharding._util import arguments
from tests import data
from tests.helpers import epochs, rows_on, valid_ids

TABLE = np.arange(60, dtype=np.int32).reshape(10, 6)


def assert_gives(dataset, expected, transform=None, **options):
    iterator = djs.load(
        dataset, transform, batch_size=4, sharding=rows_on(2), shuffle=True, **options
    )
    batches = epochs(iterator)
    assert sorted(valid_ids(batches)) == list(range(len(expected)))
    for batch in batches:
        np.testing.assert_array_equal(batch["x"], expected[batch["id"]], strict=True)


@pytest.mark.parametrize(
    "column",
    [TABLE, np.asfortranarray(TABLE), TABLE.astype(">i4"), jnp.asarray(TABLE), TABLE.tolist()],
    ids=["plain", "strided", "big-endian", "jax", "lists"],
)
def test_columns(column):
    dataset = {"id": np.arange(10), "x": column}
    assert_gives(dataset, TABLE)
    assert_gives(dataset, TABLE + 1, lambda sample: {**sample, "x": sample["x"] + 1})


@pytest.mark.parametrize("dtype", [bool, np.float16, jnp.bfloat16, np.complex64])
def test_types(dtype):
    assert_gives({"id": range(10), "x": TABLE.astype(dtype)}, TABLE.astype(dtype))


def test_a_memmap(tmp_path):
    np.save(tmp_path / "x.npy", TABLE)
    assert_gives({"id": np.arange(10), "x": np.load(tmp_path / "x.npy", mmap_mode="r")}, TABLE)


def test_a_batch_does_not_follow_the_users_array():
    column = TABLE.copy()
    batch = next(djs.load({"x": column}, batch_size=10))
    column[:] = 0
    np.testing.assert_array_equal(batch["x"], TABLE)


def test_a_dataset_that_reuses_its_buffer():
    class Reusing:
        buffer = np.zeros(6, np.int32)

        def __len__(self):
            return 10

        def __getitem__(self, i):
            self.buffer[:] = TABLE[i]
            return {"id": i, "x": self.buffer}

    assert_gives(Reusing(), TABLE)


def test_a_grain_source():
    import grain

    source = grain.MapDataset.range(10).map(lambda i: {"id": i, "x": TABLE[i]})
    assert_gives(source, TABLE)


def test_a_hugging_face_dataset():
    import datasets

    columns = {"id": range(10), "x": TABLE.tolist(), "text": ["word"] * 10}
    dataset = datasets.Dataset.from_dict({**columns, "png": [data.flat(i) for i in range(10)]})
    assert_gives(dataset, TABLE, lambda sample: {"id": sample["id"], "x": sample["x"]})

    def decode(sample):
        return {"id": sample["id"], "x": fn.decoders.image(sample["png"])[0, 0, 0]}

    assert_gives(dataset, np.arange(10, dtype=np.uint8), decode)


def test_files_are_read_in_order_by_several_threads(folder, monkeypatch):
    monkeypatch.setattr(arguments, "usable_cores", lambda: 6)

    def decode(sample):
        return {"id": fn.decoders.image(sample["data"])[0, 0, 0]}

    assert valid_ids(djs.load(djs.ImageFolder(folder), decode, batch_size=8)) == list(range(37))


def test_a_subclass_may_override_getitem(folder):
    class Numbered(djs.ImageFolder):
        def __getitem__(self, i):
            return {"id": i, "x": super().__getitem__(i)["label"]}

    assert_gives(Numbered(folder), np.arange(37, dtype=np.int32) * 3 // 37)


def test_a_value_is_never_cut_to_the_type_of_other_samples():
    with pytest.raises(djs.DataError, match="sample 20.*'x' is int64 in other samples, but 2.5"):
        list(djs.load([{"x": 2.5 if i == 20 else 1} for i in range(1000)], batch_size=8))
    assert next(djs.load([{"x": 1}, {"x": 2.5}], batch_size=2))["x"].tolist() == [1, 2.5]
    assert next(djs.load({"x": [1, 2.5] + [1] * 999}, batch_size=2))["x"].tolist() == [1, 2.5]


@pytest.mark.parametrize("odd", [None, np.ones(2, "f4")], ids=["None", "another rank"])
@pytest.mark.parametrize("at", [0, 5])
def test_an_odd_sample_is_the_one_that_is_skipped(at, odd):
    dataset = [{"id": i, "x": odd if i == at else np.ones((2, 2), "f4")} for i in range(12)]

    def total(sample):
        return {"id": sample["id"], "x": fn.reductions.sum(sample["x"])}

    for devices in (1, 4):
        batches = djs.load(dataset, total, batch_size=4, sharding=rows_on(devices), on_error="skip")
        with pytest.warns(UserWarning, match=f"sample {at}"):
            assert valid_ids(batches) == [i for i in range(12) if i != at]


@pytest.mark.parametrize(
    ("dataset", "error", "message"),
    [
        ("train/", TypeError, "ImageFolder"),
        (TABLE, TypeError, "dict of arrays"),
        (iter([]), TypeError, "__len__"),
        ([(1, 2)], TypeError, "must return a dict"),
        ([], ValueError, "empty"),
        ({}, ValueError, "equally long"),
        ({"x": 3}, TypeError, "'x'"),
        ({"x": TABLE, "y": TABLE[1:]}, ValueError, "'x': 10, 'y': 9"),
    ],
)
def test_wrong_datasets(dataset, error, message):
    with pytest.raises(error, match=message):
        djs.load(dataset, batch_size=2)


def test_tuples_are_named():
    class Pairs:
        classes = ("even", "odd")

        def __len__(self):
            return 10

        def __getitem__(self, i):
            return Image.fromarray(TABLE[i, None].astype(np.uint8)), i

    pairs = djs.as_dataset(Pairs(), names=["x", "id"])
    assert_gives(pairs, TABLE[:, None].astype(np.uint8))
    assert pairs.classes == ["even", "odd"]
    assert_gives(djs.as_dataset((np.arange(10), TABLE), names=["id", "x"]), TABLE)
    assert_gives(
        djs.as_dataset(Pairs()).map(lambda pair: {"id": pair[1], "x": TABLE[pair[1]]}), TABLE
    )
    assert_gives(djs.as_dataset((TABLE, list(range(10))), names=["x", "id"]), TABLE)
    with pytest.raises(djs.DataError, match=r"names lists the 3 parts"):
        djs.load(djs.as_dataset(Pairs(), names=["x", "id", "more"]), batch_size=2)
    with pytest.raises(TypeError, match="named fields already"):
        djs.as_dataset({"x": TABLE}, names=["y"])


class Batched:
    def __init__(self):
        self.calls = []

    def __len__(self):
        return 10

    def __getitem__(self, i):
        return {"id": i, "x": TABLE[i]}

    def __getitems__(self, indices):
        self.calls.append(indices)
        return [Batched.__getitem__(self, i) for i in indices]


def test_getitems_is_used_unless_that_would_bypass_getitem():
    class Negated(Batched):
        def __getitem__(self, i):
            return {"id": i, "x": -TABLE[i]}

    class Collating(Batched):
        def __getitems__(self, indices):
            return {"id": np.array(indices), "x": TABLE[indices]}

    source = Batched()
    assert_gives(source, TABLE)
    assert {len(call) for call in source.calls} == {4}
    assert_gives(Negated(), -TABLE)
    assert_gives(Collating(), TABLE)


def test_a_failing_getitems_still_names_the_sample():
    class Long(Batched):
        def __len__(self):
            return 11

    with pytest.raises(djs.DataError, match="step 2.*sample 10: IndexError"):
        list(djs.load(Long(), batch_size=4))


def test_a_column_that_nothing_uses_is_not_read():
    class Counted:
        reads = 0

        def __len__(self):
            return 1000

        def __getitem__(self, i):
            self.reads += 1
            return i

    dataset = {"id": np.arange(1000), "unused": Counted()}
    iterator = djs.load(dataset, lambda sample: {"id": sample["id"]}, batch_size=10)
    dataset["unused"].reads = 0
    assert valid_ids(iterator) == list(range(1000)) and dataset["unused"].reads == 0


def test_strings_reach_a_map_and_never_a_batch():
    dataset = djs.as_dataset(
        {"id": np.arange(3), "t": np.array(["a", "bb", ""]), "tags": [["x"], [], []]}
    )
    with pytest.warns(UserWarning, match=r"\['t', 'tags'\] are left out.*index=") as caught:
        assert next(djs.load(dataset, batch_size=3)).keys() == {"id", "valid"}
    assert len(caught) == 1
    assert dataset.map(lambda s: {"n": len(s["t"] + "!")}).column("n").tolist() == [2, 3, 1]
    with pytest.raises(TypeError, match="are text.*map"):
        djs.load({"t": ["a"]}, batch_size=1)


@pytest.mark.parametrize(
    "form", [lambda paths: [{"p": p} for p in paths], lambda paths: {"p": np.array(paths)}]
)
def test_a_state_notices_another_order_of_strings_but_not_another_folder(form):
    def load(folder, names):
        dataset = djs.as_dataset(form([f"/{folder}/{name}" for name in names]))
        return djs.load(dataset.map(lambda sample: {"n": len(sample["p"])}), batch_size=2)

    state = load("here", "abcd").get_state()
    load("there", "abcd").set_state(state)
    with pytest.raises(ValueError, match="dataset_check"):
        load("here", "abdc").set_state(state)


def test_a_subclass_still_names_its_files(folder):
    class Fussy(djs.ImageFolder):
        def __getitem__(self, i):
            return {"y": 1 // (i - 2)}

    with pytest.raises(djs.DataError, match=r"sample 2 \(.*002\.png\)"):
        list(djs.load(Fussy(folder), batch_size=4))
