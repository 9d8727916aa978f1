"""`Table` with a column of files, and through `load` and `cache`."""

import json
import os
import shutil
import unicodedata

import numpy as np
import pandas as pd
import pytest
from nvidia.dali import fn

import dali_jax_sharding as djs
from tests import data
from tests.helpers import epochs, rows_on, run_python, valid_ids

SIZE = 70
WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "parquet": pd.DataFrame.to_parquet,
    "feather": lambda frame, path: frame.to_feather(path, compression="uncompressed"),
}


def write_tables(root, kind, scores):
    frame = pd.DataFrame({"id": [f"{i:03}" for i in range(SIZE)], "score": scores})
    WRITERS[kind](frame[:30], root / f"0.{kind}")
    WRITERS[kind](frame[30:].reset_index(drop=True), root / f"1.{kind}")


@pytest.fixture(params=WRITERS)
def photos(request, tmp_path):
    """A folder with a table in two files, whose row i names an image filled with the value i."""
    for i in range(SIZE):
        data.write(tmp_path / "photos" / "img" / f"{i:03}.png", data.flat(i))
    write_tables(tmp_path / "photos", request.param, np.arange(SIZE) / 2)
    return tmp_path / "photos", request.param


def opened(root):
    return djs.Table(root / "[01].*", files={"id": "img/{}.png"}, cache_dir=root.parent / "arrow")


def decode(sample):
    return {"id": fn.decoders.image(sample["id"])[0, 0, 0], "score": sample["score"]}


def test_the_same_rows_on_any_mesh_and_a_resume_from_a_moved_copy(photos, tmp_path):
    def batches(root, batch_size, devices):
        options = {"batch_size": batch_size, "sharding": rows_on(devices), "shuffle": True}
        return djs.load(opened(root), decode, **options)

    root, kind = photos
    epoch = epochs(batches(root, 12, 2))
    order = valid_ids(epoch)
    assert sorted(order) == list(range(SIZE)) != order
    assert all((batch["score"] * 2 == batch["id"]).all() for batch in epoch)
    first = batches(root, 16, 4)
    assert valid_ids([next(first)]) == order[:16]
    state = json.loads(json.dumps(first.get_state()))
    assert state["version"] == 2

    moved = shutil.copytree(root, tmp_path / "moved", copy_function=shutil.copy)
    second = batches(moved, 10, 1)
    second.set_state(state)
    assert valid_ids(epochs(second)) == order[16:]
    second.close()
    write_tables(moved, kind, np.where(np.arange(SIZE) == 11, 9.5, np.arange(SIZE) / 2))
    with pytest.raises(ValueError, match="dataset_contents"):
        batches(moved, 10, 1).set_state(state)


def test_a_cache_notices_one_changed_cell_or_file(photos, tmp_path):
    def cached():
        result = djs.cache(opened(root), decode, tmp_path / "cache")
        return result.column("id").tolist(), result.column("score").tolist()

    (root, kind), ids, scores = photos, list(range(SIZE)), (np.arange(SIZE) / 2).tolist()
    assert cached() == cached() == (ids, scores)
    assert len(list(tmp_path.glob("cache/*/header.json"))) == 1
    # No spot check looks at row 11.
    ids[11] = 12
    os.utime(data.write(root / "img" / "011.png", data.flat(12)), (1, 1))
    assert cached() == (ids, scores)
    scores[11] = 9.5
    write_tables(root, kind, scores)
    assert cached() == (ids, scores)


def test_a_cache_of_a_map_notices_a_changed_file(tmp_path):
    for i in range(SIZE):
        data.write(tmp_path / f"{i}.bin", bytes([i]))
    (tmp_path / "t.csv").write_text("n\n" + "".join(f"{i}\n" for i in range(SIZE)))
    for value in (11, 200):
        os.utime(data.write(tmp_path / "11.bin", bytes([value])), (value, value))
        table = djs.Table(tmp_path / "t.csv", files={"n": "{}.bin"})
        mapped = table.map(lambda sample: {"first": sample["n"][0]})
        assert djs.cache(mapped, None, tmp_path / "cache", version=1)[11]["first"] == value


def test_a_bad_row_is_named_and_spoils_only_the_fields_that_are_used(tmp_path):
    data.write(tmp_path / "a.bin", b"a")
    path = data.write(tmp_path / "t.csv", b"f,n,m\na.bin,0,0\ngone.bin,1,1\n,2,2\na.bin,,3\n")
    table = djs.Table(path, files="f")
    assert table.name(1) == f"{path}, row 1 (line 3): {tmp_path}/gone.bin"
    assert table[2]["f"] is None and table.column("m").tolist() == [0, 1, 2, 3]
    with pytest.raises(djs.DataError, match=r"t.csv, row 1 \(line 3\): .*gone.bin"):
        next(djs.load(table[1:], batch_size=1))
    with pytest.warns(UserWarning, match="t.csv, row [123]"):
        batch = next(djs.load(table, batch_size=4, on_error="skip"))
    assert batch["valid"].tolist() == [True, False, False, False]


def test_how_paths_are_found(tmp_path):
    for i, name in enumerate(["a/img/x.bin", "b/img/x.bin", "b/é.bin", "b/000012.bin"]):
        data.write(tmp_path / unicodedata.normalize("NFD", name), bytes([i]))
    data.write(tmp_path / "a" / "t.csv", b"f,n\nimg/x.bin,12\n")
    rows = f"f,n\nimg\\x.bin,12\né.bin,12\n{tmp_path}/a/img/x.bin,12\n"
    data.write(tmp_path / "b" / "t.csv", rows.encode())

    def found(name, **options):
        return djs.Table(tmp_path / "*" / "t.csv", **options).column(name)[:, 0].tolist()

    assert found("f", files=["f"]) == [0, 1, 2, 0]
    assert found("f", files=["f"], root=tmp_path / "b") == [1, 1, 2, 0]
    assert found("n", files={"n": tmp_path / "b" / "{:06}.bin"}) == [3] * 4
    with pytest.warns(UserWarning, match=r"none of the 4 files.*a/12'.*root=.*files=\{'n'"):
        djs.Table(tmp_path / "*" / "t.csv", files=["n"])

    path = data.write(tmp_path / "b" / "t.jsonl", b'{"image": {"id": 12}}')
    assert djs.Table(path, files={"image.id": "{:06}.bin"})[0]["image"]["id"].tolist() == [3]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"files": ["F"]}, ValueError, r"files names the column 'F'.*\['f', 'x', 'many'\]"),
        ({"types": {"y": int}}, ValueError, r"types names the column 'y'.*\['f', 'x', 'many'\]"),
        ({"files": {"f": "train/"}}, ValueError, "must have one {}"),
        ({"files": {"f": "{f}.jpg"}}, ValueError, "must have one {}"),
        ({"files": {"f": "{:d}"}}, ValueError, "does not take 'a'"),
        ({"files": [0]}, TypeError, "list of column names"),
        ({"files": ["x"]}, TypeError, "'x', which is float64"),
        ({"files": ["many"]}, TypeError, "where one path should be"),
        ({"files": ["f"], "types": {"f": int}}, ValueError, "leave it out of types"),
        ({"types": {"x": "date"}}, TypeError, "no numeric dtype"),
        ({"types": [int]}, TypeError, "types must be a dict"),
        ({"root": "nowhere"}, ValueError, "root="),
        ({"delimiter": "::"}, ValueError, "delimiter"),
    ],
)
def test_wrong_arguments(options, error, message, tmp_path):
    path = data.write(tmp_path / "t.jsonl", b'{"f": "a", "x": 0.5, "many": ["a", "b"]}')
    with pytest.raises(error, match=message):
        djs.Table(path, **options)


def test_without_pyarrow_only_using_table_fails(tmp_path):
    code = """
        import sys
        sys.modules["pyarrow"] = None
        import dali_jax_sharding as djs
        print(len(djs.Files(sys.argv[1])), djs.Table.__name__)
        djs.Table(sys.argv[1])
    """
    result = run_python(code, data.write(tmp_path / "t.csv", b"n\n1\n"))
    assert result.stdout == "1 Table\n"
    assert "Error: Table needs pyarrow: install the 'arrow' extra" in result.stderr
