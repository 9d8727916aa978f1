"""Arrow tables, Hugging Face datasets and DataFrames, against their own readers."""

import itertools
import random

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from nvidia.dali import fn, types

import dali_jax_sharding as djs
from tests import data
from tests.helpers import epochs, rows_on, valid_ids

BOXES = pa.list_(pa.list_(pa.float32(), 2))
COLUMNS = {
    "uint8": (pa.uint8(), lambda i: i),
    "float16": (pa.float16(), lambda i: np.float16(i / 4)),
    "bool": (pa.bool_(), lambda i: i % 3 == 0),
    "list": (pa.list_(pa.int16()), lambda i: [i] * (i % 4)),
    "large list": (pa.large_list(pa.bool_()), lambda i: [i % 2 == 0] * (i % 3)),
    "fixed list": (pa.list_(pa.int64(), 2), lambda i: [i, -i]),
    "boxes": (BOXES, lambda i: [[i, k] for k in range(i % 3)]),
    "cube": (pa.list_(pa.list_(pa.list_(pa.int8()))), lambda i: [[[i], [1]]] * (1 + i % 2)),
    "bytes": (pa.binary(), lambda i: bytes([i] * (1 + i % 5))),
    "large bytes": (pa.large_binary(), lambda i: bytes([i, 0])),
    "fixed bytes": (pa.binary(2), lambda i: bytes([0, i])),
}


def scrambled(values, kind, draw):
    """The values as slices of longer chunks, with empty chunks among them."""
    cuts = [0, *sorted(draw.choices(range(len(values)), k=draw.choice([0, 4]))), len(values)]
    chunks = [
        pa.array([*values[:3], *values[a:b], *values[:2]], kind)[3:-2]
        for a, b in itertools.pairwise(cuts)
    ]
    return pa.chunked_array(chunks, kind)


def plain(value):
    return list(value) if isinstance(value, bytes) else np.asarray(value).tolist()


@pytest.mark.filterwarnings("ignore:skipped")
@pytest.mark.parametrize("inside", ["table", "struct", "null struct"])
@pytest.mark.parametrize("name", COLUMNS)
def test_each_type_reads_as_arrow_gives_it(name, inside):
    draw, (kind, make) = random.Random(name + inside), COLUMNS[name]
    values = [None if i in (5, 6, 31) else make(i) for i in range(40)]
    stored, field = values, "x"
    if inside != "table":
        kind, field = pa.struct({"note": pa.string(), "y": kind}), "x.y"
        whole = inside == "null struct"
        stored = [None if v is None and whole else {"note": "n", "y": v} for v in values]
    dataset = djs.as_dataset(pa.table({"x": scrambled(stored, kind, draw)}))
    picks = [i for i in draw.choices(range(40), k=60) if values[i] is not None]
    assert list(map(plain, dataset[picks].column(field))) == [plain(values[i]) for i in picks]
    whole = [sample["x"] if inside == "table" else sample["x"]["y"] for sample in dataset]
    assert list(map(plain, whole)) == list(map(plain, values))
    with pytest.raises(djs.DataError, match=f"sample 5: ValueError: field '{field}' is null"):
        dataset.column(field)


def test_declared_types_and_nulls_in_a_batch():
    table = pa.table(
        {
            "id": pa.array(range(6), pa.uint8()),
            "boxes": pa.array([[], [], [[1, 2]], [[1, None]], None, [[3, 4], [5, 6]]], BOXES),
            "unused": pa.array([None] * 6, pa.timestamp("s")),
        }
    )
    options = {"collate": {"boxes": djs.pad_to(2)}, "on_error": "skip", "batch_size": 2}
    with pytest.warns(UserWarning, match="skipped sample [34]: .*'boxes' is null"):
        batches = epochs(djs.load(table, lambda s: {k: s[k] for k in ("id", "boxes")}, **options))
    assert valid_ids(batches) == [0, 1, 2, 5] and batches[0]["id"].dtype == np.uint8
    np.testing.assert_array_equal(batches[0]["boxes"], np.zeros((2, 2, 2), "f4"), strict=True)
    assert batches[2]["boxes"][1].tolist() == [[3, 4], [5, 6]]


def test_odd_columns():
    cube = np.arange(24, dtype=np.int16).reshape(2, 3, 4)
    table = pa.table(
        {
            "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(cube),
            "turned": pa.FixedShapeTensorArray.from_numpy_ndarray(cube.transpose(0, 2, 1)),
            "coded": pa.array([7, 7]).dictionary_encode(),
            "word": pa.array(["a", "b"]).dictionary_encode(),
            "uneven": [[[1], [2]], [[1], [2, 3]]],
            "objects": [[{"id": 1, "tag": "x"}, {"id": 2, "tag": "y"}], []],
        }
    )
    dataset = djs.as_dataset(table)
    np.testing.assert_array_equal(dataset.column("tensor"), cube, strict=True)
    np.testing.assert_array_equal(dataset.column("turned"), cube.transpose(0, 2, 1))
    assert (dataset.column("coded").tolist(), dataset.column("word").tolist()) == (
        [7, 7],
        ["a", "b"],
    )
    assert [row.tolist() for row in dataset.column("objects.id")] == [[1, 2], []]
    assert dataset[0]["objects"] == table["objects"][0].as_py() and dataset[1]["uneven"] == [
        [1],
        [2, 3],
    ]
    with pytest.raises(djs.DataError, match="sample 1.*'uneven' holds lists of unequal lengths"):
        dataset.column("uneven")
    assert djs.as_dataset(table.to_batches()[0]).column("coded").tolist() == [7, 7]


def corpus(n=64):
    features = datasets.Features(
        {
            "id": datasets.Value("int32"),
            "pixels": datasets.Array2D((2, 2), "uint8"),
            "half": datasets.List(datasets.Value("float16")),
            "label": datasets.ClassLabel(names=["no", "yes"]),
        }
    )
    columns = {"id": range(n), "label": [i % 2 for i in range(n)]}
    columns["pixels"] = [np.full((2, 2), i, np.uint8) for i in range(n)]
    columns["half"] = [np.float16([i / 2]) for i in range(n)]
    return datasets.Dataset.from_dict({name: columns[name] for name in features}, features)


VIEWS = {
    "plain": lambda hf: hf,
    "shuffled": lambda hf: hf.shuffle(seed=1).select(range(3, 50)),
    "filtered": lambda hf: hf.filter(lambda row: row["id"] % 3),
    "joined": lambda hf: datasets.concatenate_datasets([hf.select(range(40, 60)), hf.shuffle(2)]),
    "some columns": lambda hf: hf.with_format("numpy", columns=["id", "half"]),
    "all columns": lambda hf: hf.with_format("numpy", ["half"], output_all_columns=True),
    "jax": lambda hf: hf.with_format("jax"),
    "only empty lists": lambda hf: hf.add_column("none", [[]] * len(hf)),
    "cast by format": lambda hf: hf.with_format("numpy", dtype=np.float32),
    "transform": lambda hf: hf.with_transform(
        lambda b: {"id": b["id"], "n": [len(b["id"])] * len(b["id"])}
    ),
}


@pytest.mark.filterwarnings("ignore:.*is declared")
@pytest.mark.parametrize("view", VIEWS)
def test_hugging_face_gives_what_its_own_getitem_does(view):
    source = VIEWS[view](corpus())
    one_by_one = [source[i] for i in range(len(source))]
    options = {"batch_size": 16, "shuffle": True, "sharding": rows_on(4)}
    expected = epochs(djs.load(one_by_one, **options))
    for given in (source, djs.as_dataset(source)):
        for got, wanted in zip(epochs(djs.load(given, **options)), expected, strict=True):
            assert got.keys() == wanted.keys()
            for name in wanted:
                np.testing.assert_array_equal(got[name], wanted[name], name, strict=given is source)


def test_declared_types_come_through_as_dataset(recwarn, tmp_path):
    dataset = djs.as_dataset(corpus())
    batch = next(djs.load(dataset, batch_size=4))
    assert (batch["pixels"].dtype, batch["half"].dtype) == (np.uint8, np.float16)
    assert dataset.classes == ["no", "yes"]
    next(djs.load(corpus(), lambda sample: {"id": sample["id"]}, batch_size=4))
    assert not [one for one in recwarn if "declared" in str(one.message)]
    message = "'pixels' is declared uint8 and arrives as int32, 'half'.*as_dataset"
    with pytest.warns(UserWarning, match=message):
        assert next(djs.load(corpus(), batch_size=4))["pixels"].dtype == np.int32
    with pytest.warns(UserWarning, match=message):
        assert djs.cache(corpus(), None, tmp_path)[3]["pixels"].dtype == np.int64


def test_a_subclass_of_a_hugging_face_dataset_is_not_bypassed():
    class Shifted(datasets.Dataset):
        def __getitem__(self, i):
            return {"id": super().__getitem__(i)["id"] + 100}

    assert valid_ids(djs.load(Shifted(pa.table({"id": range(4)})), batch_size=4)) == [
        100,
        101,
        102,
        103,
    ]


@pytest.mark.parametrize("view", ["plain", "transform"])
def test_a_state_notices_another_shuffle_but_not_another_history(view):
    def load(source):
        return djs.load(djs.as_dataset(VIEWS[view](source)), batch_size=8)

    state = load(corpus().shuffle(seed=0)).get_state()
    assert state["version"] == 1
    load(corpus().shuffle(seed=0).flatten_indices()).set_state(state)
    with pytest.raises(ValueError, match="dataset_check: saved"):
        load(corpus().shuffle(seed=1)).set_state(state)


def media(tmp_path, **options):
    images = [{"bytes": data.flat(i), "path": None} for i in range(8)]
    for i in (1, 6, 7):
        images[i] = {"bytes": None, "path": str(data.write(tmp_path / f"{i}.png", data.flat(i)))}
    sounds = [
        {"bytes": None, "path": str(data.wav(tmp_path / f"{i}.wav", [i] * 4))} for i in range(8)
    ]
    sounds[2] = {"bytes": (tmp_path / "2.wav").read_bytes(), "path": "2.wav"}
    features = datasets.Features(image=datasets.Image(**options), audio=datasets.Audio(**options))
    table = pa.table({"image": images, "audio": sounds}, features.arrow_schema)
    return datasets.Dataset(table, datasets.DatasetInfo(features=features))


def test_images_and_sounds_reach_the_decoders_as_bytes(tmp_path):
    def decode(sample):
        sound, _ = fn.decoders.audio(sample["audio"]["bytes"], dtype=types.INT16, downmix=True)
        return {"id": fn.decoders.image(sample["image"]["bytes"])[0, 0, 0], "sound": sound[0]}

    source = media(tmp_path, decode=False)
    cached = djs.cache(djs.as_dataset(source), None, tmp_path / "cache")  # some paths are null
    for dataset in (source, source.with_transform(dict), cached):
        batches = epochs(djs.load(dataset, decode, batch_size=4))
        assert valid_ids(batches) == valid_ids(batches, "sound") == list(range(8))
    assert cached[0]["image"]["path"] is None
    assert djs.as_dataset(source)[6]["image"]["bytes"] == data.flat(6)
    (tmp_path / "6.png").unlink()
    with pytest.raises(djs.DataError, match=r"sample 6: FileNotFoundError.*6\.png"):
        list(djs.load(source, decode, batch_size=4))


def test_a_decoded_image_is_pixels_and_an_unused_column_needs_no_decoder(tmp_path):
    batches = djs.load(media(tmp_path), lambda s: {"id": s["image"][0, 0, 0]}, batch_size=4)
    assert valid_ids(batches) == list(range(8))


def test_a_data_frame_goes_by_position_and_keeps_its_nulls():
    frame = pd.DataFrame(
        {
            "id": np.arange(4, dtype=np.int16),
            "count": pd.array([2**24 + 1, None, 3, 4], "Int32"),
            "kind": pd.Categorical([5, 6, 5, 6]),
            "text": ["a", None, "c", "d"],
            7: [[1, 2]] * 4,
        },
        index=[9, 8, 7, 6],
    )
    with pytest.warns(UserWarning) as caught:
        batch = next(djs.load(frame, batch_size=4, on_error="skip"))
    assert ["['text'] are left out" in str(caught[0].message), len(caught)] == [True, 2]
    assert valid_ids([batch]) == [0, 2, 3] and valid_ids([batch], "count") == [2**24 + 1, 3, 4]
    assert (batch["id"].dtype, batch["7"].shape, batch["kind"][3]) == (np.int16, (4, 2), 6)
    assert [sample["text"] for sample in djs.as_dataset(frame)] == ["a", None, "c", "d"]


def test_streams_are_refused_with_a_pointer():
    import grain

    for stream in (
        corpus(4).to_iterable_dataset(),
        grain.MapDataset.range(4).to_iter_dataset(),
        ({"x": i} for i in range(4)),
    ):
        with pytest.raises(TypeError, match="only be iterated.*__getitem__.*external_source"):
            djs.load(stream, batch_size=2)
    with pytest.raises(TypeError, match=r"pick one of its splits \['train'\]"):
        djs.load(datasets.DatasetDict(train=corpus(4)), batch_size=2)


def test_a_map_gets_lists_of_dicts_and_may_write_to_them():
    rows = [
        {
            "flags": [True] * (1 + i % 2),
            "chat": [{"role": "user", "parts": [{"n": k}] * k} for k in range(i)],
        }
        for i in range(4)
    ]
    dataset = djs.as_dataset(pa.Table.from_pylist([*rows, {"flags": [], "chat": None}]))

    def cleared(sample):
        sample["flags"][:] = False
        return sample

    assert [sample["chat"] for sample in dataset.map(cleared)] == [
        *(row["chat"] for row in rows),
        None,
    ]
    assert [row.tolist() for row in dataset[:4].column("flags")] == [row["flags"] for row in rows]


def test_tensors_inside_structs_and_lists():
    cube = np.arange(24).reshape(2, 3, 4)
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(cube)
    inside = {
        "s": pa.StructArray.from_arrays([tensors], ["t"]),
        "l": pa.ListArray.from_arrays([0, 2, 2], tensors),
    }
    dataset = djs.as_dataset(pa.table(inside))
    np.testing.assert_array_equal(dataset.column("s.t"), cube, strict=True)
    np.testing.assert_array_equal(dataset.column("l")[0], cube, strict=True)
    assert dataset.column("l")[1].shape == (0, 3, 4)


def test_nested_columns_of_a_data_frame_from_arrow():
    rows = [
        {"boxes": [[1.0, 2]] * n, "tags": ["a"] * n, "objects": [{"id": n}] * n} for n in range(3)
    ]
    dataset = djs.as_dataset(pa.Table.from_pylist(rows).to_pandas())
    assert [row.shape for row in dataset.column("boxes")] == [(0, 2), (1, 2), (2, 2)]
    assert [row.tolist() for row in dataset.column("objects.id")] == [[], [1], [2, 2]]
    assert dataset.column("tags") == [row["tags"] for row in rows]


def test_pandas_columns_on_their_own():
    frame = pd.DataFrame({"t": ["a", None, "c"], "id": [0, 1, 2]}, index=[2, 1, 0])
    for source in ({"t": frame.t, "id": frame.id}, frame.to_dict("records")):
        with pytest.warns(UserWarning, match=r"\['t'\] are left out"):
            assert valid_ids(djs.load(source, batch_size=3)) == [0, 1, 2]
    assert djs.as_dataset(frame.id, names=["x"]).column("x").tolist() == [0, 1, 2]
    with pytest.warns(UserWarning, match="'y' has nulls.*NaN"):
        djs.as_dataset({"y": pd.Series([1, None], dtype="Int64")})
