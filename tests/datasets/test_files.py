import os
import shutil
import unicodedata

import numpy as np
import pytest
from nvidia.dali import fn

import dali_jax_sharding as djs
from tests import data
from tests.helpers import epochs, rows_on, valid_ids


def make(root, *names):
    for i, name in enumerate(names):
        data.write(root / name, bytes([i]))
    return root


def listed(paths, root):
    dataset = djs.Files(paths)
    return [os.path.relpath(dataset.name(i), root) for i in range(len(dataset))]


@pytest.fixture
def tree(tmp_path, monkeypatch):
    """The working directory. Its own name would be a pattern, if it were not taken as it is."""
    names = ["b/z.png", "b/deep/y.jpg", "a/x.jpg", "top.jpg", "odd[1].txt", "odd1.txt", "s{1,2}"]
    hidden = [".hidden.jpg", "a/._x.jpg", ".git/w.jpg", "__MACOSX/a/x.jpg"]
    root = make(tmp_path / "data [v2] {a,b}", *names, *hidden)
    make(root / "n", *(f"{i:03}" for i in range(8, 12)), "8", "9", "10")
    monkeypatch.chdir(root)
    return root


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("top.jpg", ["top.jpg"]),
        ("b", ["b/deep/y.jpg", "b/z.png"]),
        ("b/", ["b/deep/y.jpg", "b/z.png"]),
        (["b/z.png", "a", "b/z.png"], ["b/z.png", "a/x.jpg", "b/z.png"]),
        ("*.jpg", ["top.jpg"]),
        ("*/*.jpg", ["a/x.jpg"]),
        ("[ab]", ["a/x.jpg", "b/deep/y.jpg", "b/z.png"]),
        ("**/*.jpg", ["a/x.jpg", "b/deep/y.jpg", "top.jpg"]),
        ("b/**", ["b/deep/y.jpg", "b/z.png"]),
        ("**/?.{png,jpg,gif}", ["a/x.jpg", "b/deep/y.jpg", "b/z.png"]),
        ("{b,a}/*.*", ["a/x.jpg", "b/z.png"]),
        ("n/{008..010}", ["n/008", "n/009", "n/010"]),
        ("n/{8..10}", ["n/10", "n/8", "n/9"]),
        ("n/{9,{010..011}}", ["n/010", "n/011", "n/9"]),
        ("odd[1].txt", ["odd[1].txt"]),
        ("odd[0-9].txt", ["odd1.txt"]),
        ("s{1,2}", ["s{1,2}"]),
        (".hidden.jpg", [".hidden.jpg"]),
        (".*.jpg", [".hidden.jpg"]),
    ],
)
def test_what_paths_stands_for(paths, expected, tree):
    assert listed(paths, tree) == expected
    if isinstance(paths, str):
        assert listed(tree / paths, tree) == expected


@pytest.mark.parametrize(
    ("paths", "error", "message"),
    [
        ("nothing.jpg", ValueError, "nothing.jpg' does not exist"),
        (["top.jpg", "a/nothing"], ValueError, "nothing' does not exist"),
        ("*.gif", ValueError, "matches no file"),
        ("n/{008..012}", ValueError, r"n/012', which .* names, does not exist"),
        ("n/{8..99999999999}", ValueError, "n/11'"),
        ("{a,c}/*.jpg", ValueError, r"c/\*.jpg'.*matches no file"),
        ([], ValueError, "empty list"),
        ({"top.jpg"}, TypeError, "sorted"),
        ("", TypeError, "paths must be"),
        (None, TypeError, "paths must be"),
    ],
)
def test_paths_that_name_nothing(paths, error, message, tree):
    with pytest.raises(error, match=message):
        djs.Files(paths)


def test_links_pipes_and_empty_files(tmp_path):
    root = make(tmp_path, "root/a/0", "away/1") / "root"
    for link, target in {"a/up": "root", "top": "", "b": "away", "broken": "nothing"}.items():
        (root / link).symlink_to(tmp_path / target)
    os.mkfifo(root / "pipe")
    (root / "empty").touch()
    (root / "void").mkdir()
    for paths in (root, root / "**"):
        assert listed(paths, root) == ["a/0", "b/1", "broken", "empty"]
    with pytest.raises(djs.DataError, match="root/broken"):
        djs.Files(root).column("data")
    with pytest.warns(UserWarning, match="root/(broken|empty)"):
        batch = next(djs.load(djs.Files(root), batch_size=4, on_error="skip"))
    assert batch["valid"].tolist() == [True, True, False, False]
    with pytest.raises(ValueError, match="there is no file in"):
        djs.Files(root / "void")


def decode(sample):
    return {"id": fn.decoders.image(sample["data"])[0, 0, 0]}


def test_the_same_rows_on_any_mesh_and_a_resume_from_a_moved_copy(folder, tmp_path):
    def batches(root, batch_size, devices):
        options = {"batch_size": batch_size, "sharding": rows_on(devices), "shuffle": True}
        return djs.load(djs.Files(root), decode, **options)

    data.write(folder / "é.png", data.flat(37))
    order = valid_ids(epochs(batches(folder, 4, 2)))
    assert sorted(order) == list(range(38)) != order
    first = batches(folder, 8, 8)
    assert valid_ids([next(first)]) == order[:8]
    state = first.get_state()
    assert state["version"] == 2

    moved = shutil.copytree(folder, tmp_path / "moved", copy_function=shutil.copy)
    (moved / "é.png").rename(moved / unicodedata.normalize("NFD", "é.png"))
    second = batches(moved, 6, 2)
    second.set_state(state)
    assert valid_ids(epochs(second)) == order[8:]
    data.write(data.image_path(moved, 5), data.flat(5, size=64))
    with pytest.raises(ValueError, match="dataset_contents"):
        batches(moved, 6, 2).set_state(state)


def test_a_cache_notices_one_changed_file(folder, tmp_path):
    def cached():
        return djs.cache(djs.Files(folder), decode, tmp_path / "cache").column("id").tolist()

    assert cached() == cached() == list(range(37))
    assert len(list(tmp_path.glob("cache/*/header.json"))) == 1
    os.utime(data.write(data.image_path(folder, 1), data.flat(2)), (1, 1))
    assert cached() == [0, 2, *range(2, 37)]


def test_a_sample_is_its_files_bytes(folder):
    files = djs.Files(folder / "*" / "*.png")
    assert "37 samples" in repr(files) and files.classes is None
    assert list(files[20]) == ["data"]
    np.testing.assert_array_equal(files[20]["data"], np.fromfile(files.name(20), np.uint8))
    assert files.name(20) == str(data.image_path(folder, 20))
