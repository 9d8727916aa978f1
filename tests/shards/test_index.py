"""What both formats share: the index, the command that builds it, states, and reading files."""

import hashlib
import json
import os
import pickle
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dali_jax_sharding as djs
from dali_jax_sharding import cli
from tests.helpers import ROOT, epochs, rows_on, run_python, valid_ids
from tests.shards.writers import numbered_records, numbered_tar, payload, write_tar

SAMPLE = ROOT / "tests" / "samples" / "shards-v1"


class Shards:
    """A folder of shards in which sample i has the label i."""

    def __init__(self, folder, opener, writer):
        self.folder, self._opener, self._writer = folder, opener, writer

    def write(self, number, ids):
        return self._writer(self.folder / f"s-{number:03}", ids)

    def fill(self, shards, each):
        for number in range(shards):
            self.write(number, range(number * each, (number + 1) * each))
        return list(range(shards * each))

    def open(self, pattern="*", **options):
        return self._opener(self.folder / pattern, **options)

    def labels(self, pattern="*", **options):
        return self.open(pattern, **options).column("cls").tolist()

    def copy(self):
        """The copy has new times, as a download has."""
        folder = shutil.copytree(self.folder, self.folder.with_name("copy"))
        for path in folder.rglob("*"):
            os.utime(path, (10**9, 10**9))
        return Shards(folder, self._opener, self._writer)


@pytest.fixture(params=["tar", "tfrecord"])
def shards(request, tmp_path):
    kinds = {"tar": (djs.WebDataset, numbered_tar), "tfrecord": (djs.TFRecords, numbered_records)}
    return Shards(tmp_path / "data", *kinds[request.param])


@pytest.fixture
def index(capsys):
    def run(*arguments, code=0):
        assert cli.main(["index", "--json", *map(str, arguments)]) == code
        out, err = capsys.readouterr()
        return json.loads(out) if out else err

    return run


def segments(folder):
    return sorted(folder.rglob("header.json"))


@pytest.mark.parametrize("shuffle", [True, djs.runs(16)])
def test_every_sample_comes_once_and_a_state_fits_a_copy(shards, shuffle):
    ids = shards.fill(7, 100)
    options = {"shuffle": shuffle, "collate": {"bin": djs.pad_to(700)}}
    first = djs.load(shards.open(), batch_size=256, sharding=rows_on(8), **options)
    batches, state = [next(first)], first.get_state()
    copy = shards.copy()
    second = djs.load(copy.open(), batch_size=100, sharding=rows_on(2), **options)
    second.set_state(state)
    batches += epochs(second)
    in_memory = djs.load({"cls": np.array(ids)}, batch_size=700, shuffle=shuffle)
    assert valid_ids(batches, "cls") == next(in_memory)["cls"].tolist() != ids
    for row, i in zip(batches[1]["bin"], batches[1]["cls"].tolist()):
        assert row.tobytes() == payload(i).ljust(700, b"\0")
    assert state["version"] == 2 and str(shards.folder) not in json.dumps(state)

    copy.write(3, [*range(300, 350), 351, 350, *range(352, 400)])
    for other in (copy.open(), shards.open(fields={"bin": "bin", "cls": "bin"})):
        with pytest.raises(ValueError, match="dataset_(contents|recipe)"):
            djs.load(other, batch_size=4, **options).set_state(state)


def test_only_new_and_changed_shards_are_scanned(shards, index, user_cache):
    ids, pattern = shards.fill(4, 3), shards.folder / "*"
    assert shards.labels("s-{000..001}") == ids[:6]
    assert len(os.listdir(shards.folder)) == 4 and len(segments(user_cache)) == 1
    assert index(pattern, "--index-dir", user_cache)["scanned"] == 2
    assert shards.labels() == ids and len(segments(user_cache)) == 2
    shards.write(1, [5, 4, 3])  # which leaves its size as it was
    assert index(pattern, "--index-dir", user_cache)["scanned"] == 1
    shards.write(2, [99])
    assert shards.labels() == [0, 1, 2, 5, 4, 3, 99, 9, 10, 11]


def test_an_index_beside_the_shards_serves_any_of_them_and_a_copy(shards, index, user_cache):
    ids = shards.fill(3, 200)
    report = index(shards.folder / "*")
    assert (report["samples"], report["scanned"], report["fields"]) == (600, 3, ["bin", "cls"])
    assert report["index"][0].startswith(str(shards.folder / ".djs-index"))
    copy = shards.copy()
    assert shards.labels("s-001") == ids[200:400] and copy.labels() == ids
    assert not user_cache.exists()
    copy.write(0, ids[199::-1])
    assert copy.labels() == ids[199::-1] + ids[200:]


def test_a_change_that_a_copied_index_misses_is_an_error_and_no_wrong_data(shards, index):
    ids = shards.fill(1, 700)
    index(shards.folder / "*")
    copy, swapped = shards.copy(), [*ids[:200], 201, 200, *ids[202:]]
    for one in (shards, copy):
        one.write(0, swapped)
    assert shards.labels() == swapped
    batches = djs.load(copy.open(fields=["cls"]), batch_size=256, on_error="skip")
    with pytest.raises(djs.DataError, match="s-000 is not as its index.*index --rebuild"):
        next(batches)
    assert index(copy.folder / "*", "--rebuild")["scanned"] == 1
    assert copy.labels() == swapped


def test_the_command_reuses_what_the_library_built(shards, index, user_cache):
    ids = shards.fill(2, 3)
    shards.open()
    assert index(*sorted(shards.folder.iterdir()))["scanned"] == 0
    shutil.rmtree(user_cache)
    assert shards.labels() == ids and not user_cache.exists()


def test_index_dir_and_shards_of_one_name_in_several_folders(shards, tmp_path, user_cache):
    for number in range(3):
        path = shards.write(0, [number])
        (shards.folder / str(number)).mkdir()
        path.rename(shards.folder / str(number) / "s")
    assert shards.labels("*/s", index_dir=tmp_path / "own") == [0, 1, 2]
    assert segments(tmp_path / "own") and not user_cache.exists()
    with pytest.raises(OSError, match="cannot write the index.*index_dir="):
        shards.open("*/s", index_dir=shards.folder / "0" / "s")


def with_count(count):
    def change(text):
        header = json.loads(text)
        del header["checksum"]
        header["shards"][0]["summary"]["count"] = count
        text = json.dumps([header], sort_keys=True, separators=(",", ":")).encode()
        checksum = hashlib.blake2b(text, digest_size=16).hexdigest()
        return json.dumps({**header, "checksum": checksum}).encode()

    return change


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("header.json", lambda text: text[:-9]),
        ("header.json", lambda text: text.replace(b'"count": 3', b'"count": 2')),
        ("header.json", with_count(10**15)),
        ("header.json", with_count(-1)),
        ("tables.bin", lambda content: content[:-1]),
    ],
)
def test_a_damaged_index_is_built_again(shards, name, change, user_cache):
    ids = shards.fill(2, 3)
    shards.open()
    (path,) = user_cache.rglob(name)
    path.write_bytes(change(path.read_bytes()))
    with pytest.warns(UserWarning, match="index is damaged"):
        assert shards.labels() == ids


def test_builders_at_the_same_time_share_one_index(shards, user_cache):
    ids = shards.fill(5, 20)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: shards.labels(), range(4))) == [ids] * 4
    assert len(segments(user_cache)) == 1


def test_a_killed_builder_leaves_what_it_finished(tmp_path, index):
    for number in range(266):
        numbered_tar(tmp_path / "data" / f"{number:03}.tar", [number])
    code = """
        import os, signal, sys
        from dali_jax_sharding import cli

        def kill_at_a_late_shard(event, arguments):
            if event == "open" and str(arguments[0]).endswith("260.tar"):
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(kill_at_a_late_shard)
        cli.main(["index", sys.argv[1]])
    """
    pattern, folder = tmp_path / "data" / "*.tar", tmp_path / "data" / ".djs-index"
    assert run_python(code, pattern).returncode == -signal.SIGKILL
    assert list(folder.glob("*/*.partial-*"))
    assert index(pattern)["scanned"] == 10 and not list(folder.glob("*/*.partial-*"))
    assert djs.WebDataset(pattern).column("cls").tolist() == list(range(266))


def test_few_files_are_open_however_many_shards_a_batch_spans(shards):
    ids, before = shards.fill(300, 1), len(os.listdir("/proc/self/fd"))
    options = {"batch_size": 256, "shuffle": True, "collate": {"bin": djs.pad_to(300)}}
    with djs.load(shards.open(), readers=4, **options) as batches:
        first = next(batches)
        assert len(os.listdir("/proc/self/fd")) <= before + 4 + 2  # the readers and the segments
        assert sorted(valid_ids([first, next(batches)], "cls")) == ids


@pytest.mark.parametrize("change", ["truncate", "rewrite", "replace", "delete"])
def test_a_shard_that_changes_mid_run_is_an_error_and_no_bad_sample(shards, change):
    shards.fill(2, 8)
    dataset, path = shards.open(fields=["cls"]), shards.folder / "s-001"
    assert dataset[15] == {"cls": 15}
    {
        "truncate": lambda: os.truncate(path, 0),
        "rewrite": lambda: shards.write(1, range(15, 7, -1)),
        "replace": lambda: shards.write(2, range(15, 7, -1)).replace(path),
        "delete": path.unlink,
    }[change]()
    batches = djs.load(dataset, batch_size=8, on_error="skip")
    assert next(batches)["cls"].tolist() == list(range(8))
    with pytest.raises(djs.DataError, match="s-001 has changed|cannot read .*s-001"):
        next(batches)


def test_caches_pickles_and_concat(shards, tmp_path):
    def cached():
        return djs.cache(shards.open(), None, tmp_path / "cache").column("cls").tolist()

    ids = shards.fill(2, 3)
    assert cached() == ids
    shards.write(0, [2, 1, 0])
    assert cached() == [2, 1, 0, 3, 4, 5]
    both = djs.concat([shards.open("s-001"), pickle.loads(pickle.dumps(shards.open("s-000")))])
    assert both.column("cls").tolist() == [3, 4, 5, 2, 1, 0]


def test_a_state_ignores_the_times_in_a_tar_and_notices_a_changed_label(tmp_path):
    def state(name, label, *flags):
        (tmp_path / "0.cls").write_text(label)
        subprocess.run(["tar", "-cf", name, *flags, "0.cls"], cwd=tmp_path, check=True)
        return djs.load(djs.WebDataset(tmp_path / name), batch_size=1).get_state()

    assert state("a", "1") == state("b", "1", "--mtime=@0", "--format=pax") != state("c", "2")


def test_the_command_reports_bad_data(tmp_path, index, capsys):
    path = numbered_records(tmp_path / "pets" / "pets-train.tfrecord-00000-of-00001", [0, 0, 0])
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert cli.main(["index", str(path.parent)]) == 1
    out = capsys.readouterr().out
    assert out.startswith("3 samples in 1 shards") and "the record at byte 92: its checksum" in out
    tar = write_tar(tmp_path / "s.tar.gz", {})
    tar.write_bytes(b"\x1f\x8b\x08" + bytes(99))
    assert "gunzip" in index(tar, code=1)
    assert "matches no file" in index(tmp_path / "*.tar", code=2)


@pytest.mark.parametrize("name", ["tar", "tfrecord"])
def test_index_version_1(name, tmp_path, user_cache):
    """The shards of the sample were written by `webdataset` and by TensorFlow."""
    folder = shutil.copytree(SAMPLE, tmp_path / "sample")
    saved = json.loads((folder / "states.json").read_text())[name]
    for indexed in (True, False):  # a new scan must give the state's hash too
        dataset = {"tar": djs.WebDataset, "tfrecord": djs.TFRecords}[name](folder / f"*.{name}")
        assert user_cache.exists() != indexed and dataset.name(3).endswith(saved["name"])
        batches = djs.load(dataset, batch_size=2, shuffle=True)
        batches.set_state(saved["state"])
        assert {k: v.tolist() for k, v in next(batches).items()} == saved["next"]
        shutil.rmtree(folder / ".djs-index", ignore_errors=True)
