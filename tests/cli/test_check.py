"""What `check` finds."""

import io
import json
import wave

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests import data
from tests.cli.datasets import IMAGES, write_all
from tests.shards import writers


def sound(frames, channels=1, rate=8000):
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((channels, 2, rate, 0, "NONE", ""))
        file.writeframes(bytes(2 * frames * channels))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("where", "link"),
    [("classes", "classes/0/1.png"), ("flat", "flat/1.png"), ("list.csv", "flat/1.png")],
)
def test_a_broken_link_is_a_bad_file(where, link, cli, tmp_path):
    link = write_all(tmp_path) / link
    link.unlink()
    link.symlink_to("gone.png")
    code, out, err = cli("check", where, "--json")
    report = json.loads(out)
    assert (code, err, report["files"], len(report["bad"])) == (1, "", 6, 1)
    assert report["bad"][0]["path"] == str(link)
    assert report["bad"][0]["reason"].startswith("a broken link to 'gone.png'")


def test_broken_links_to_a_class_and_to_every_file(cli, tmp_path):
    image = data.write(tmp_path / "pets" / "cat" / "0.png", IMAGES[0])
    (tmp_path / "pets" / "dog").symlink_to("unmounted")
    code, out, _ = cli("check", "pets")
    assert code == 1 and "pets/dog  a broken link to 'unmounted'" in out
    image.unlink()
    image.symlink_to("unmounted")
    code, _, err = cli("check", "pets")
    assert code == 1 and "no readable file, and 2 broken link(s)" in err


def test_a_broken_link_that_would_be_no_sample_is_not_bad(cli, tmp_path):
    root = write_all(tmp_path) / "classes"
    for name in ("README.md", "0/notes.txt"):
        (root / name).symlink_to("gone")
    code, out, err = cli("check", root)
    assert code == 0 and out.startswith("6 files") and "passed over 2 broken link(s)" in err
    (root / "002.Albatross").symlink_to("unmounted")
    assert cli("check", root)[0] == 1


def test_an_empty_sound_is_bad_and_an_image_among_sounds_gets_advice(cli, tmp_path):
    for i, frames in enumerate([80, 80, 0, 80]):
        data.write(tmp_path / "clips" / f"{i}.wav", sound(frames))
    data.write(tmp_path / "clips" / "cover.png", IMAGES[0])
    code, out, err = cli("check", "clips", "--json")
    report = json.loads(out)
    assert [one["path"][-5:] for one in report["bad"]] == ["2.wav", "r.png"]
    assert report["audio"]["data"]["channels"] == {"1": 3}
    assert code == 1 and "give a pattern" in err


def test_a_value_that_load_cannot_narrow_gets_one_warning(cli, tmp_path):
    rows = [{"id": 2**40 * (i > 2), "fits": [i] * i} for i in range(9)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    code, _, err = cli("check", "a.jsonl")
    assert (code, err.count("\n")) == (0, 1) and "'id'" in err and "JAX_ENABLE_X64=1" in err


def test_the_advice_for_shards_of_two_image_formats_works(cli, tmp_path):
    writers.write_tar(tmp_path / "a.tar", {"0.jpg": IMAGES[0], "1.png": IMAGES[1]})
    code, _, err = cli("check", "a.tar")
    assert code == 1 and err.endswith("pass --fields 'data=jpg;png'\n")
    assert cli("check", "a.tar", "--fields", "data=jpg;png")[0] == 0


def test_audio(cli, tmp_path):
    clips = [sound(4000), sound(8000), sound(48000, 2, 16000), sound(4000)[:-100], b"RIFF?"]
    for i, clip in enumerate(clips):
        data.write(tmp_path / "clips" / "yes" / f"{i}.wav", clip)
    code, _, err = cli("check", "clips")
    assert code == 2 and "pass --extensions '.wav'" in err
    code, out, err = cli("check", "clips", "--extensions", "wav", "--json")
    report = json.loads(out)
    assert (code, err) == (1, "")
    assert [one["path"][-5:] for one in report["bad"]] == ["3.wav", "4.wav"]
    assert "100 bytes shorter" in report["bad"][0]["reason"]
    assert report["audio"]["data"] == {
        "sample_rates": {"8000": 2, "16000": 1},
        "channels": {"1": 2, "2": 1},
        "seconds": {"min": 0.5, "median": 1.0, "max": 3.0, "total": 4.5},
    }
    assert "Sample rates\n  8000 Hz   2\n  16000 Hz  1\n" in cli("check", "clips/yes")[1]


def test_every_field_is_read_and_listed(cli, tmp_path):
    members = {}
    for i in range(4):
        own = {"png": IMAGES[i], "wav": sound(80), "txt": b"hi", "json": b'{"w": 0.5}', "pth": b"?"}
        members |= {f"{i}.{extension}": content for extension, content in own.items()}
    del members["1.pth"]
    members["2.json"] = b"{"
    writers.write_tar(tmp_path / "a.tar", members)
    code, out, _ = cli("check", "a.tar", "--json")
    report = json.loads(out)
    assert code == 1 and report["fields"] == {
        "json.w": "float64",
        "png": "uint8[?]",
        "pth": "uint8[?]",
        "txt": "str",
        "wav": "uint8[?]",
    }
    assert [one["path"] for one in report["bad"]] == [f"{tmp_path}/a.tar, key '{i}'" for i in "12"]
    assert report["bad"][0]["reason"].endswith("leave it out with --fields")
    assert report["audio"]["wav"]["channels"] == {"1": 2} and list(report["images"]) == ["png"]
    assert "  pth     uint8[?]  not decoded\n" in cli("check", "a.tar")[1]


def test_a_null_is_bad_only_in_a_field_that_a_batch_can_hold(cli, tmp_path):
    (tmp_path / "a.csv").write_text("label,weight,note\ncat,1.5,\ndog,,x\ncat,2,y\n")
    code, out, _ = cli("check", "a.csv", "--as", "table", "--json")
    report = json.loads(out)
    assert [one["path"] for one in report["bad"]] == [f"{tmp_path}/a.csv, row 1 (line 3)"]
    assert (code, report["classes"]) == (1, {"cat": 2})


@pytest.mark.parametrize("name", ["a.jpg", "a"])
def test_files_are_decoded_even_if_none_looks_like_an_image(name, cli, tmp_path):
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1")
    (tmp_path / "list.csv").write_text(f"path,label\n{name},cat\n")
    code, out, _ = cli("check", "list.csv")
    assert code == 1 and "git lfs pull" in out


@pytest.mark.parametrize(("name", "expected"), [("page.img", 1), ("array.npy", 0)])
def test_a_manifest_lists_images_unless_its_endings_say_otherwise(name, expected, cli, tmp_path):
    data.write(tmp_path / name, b"<html>not found</html>")
    data.write(tmp_path / "list.csv", f"{name},0\n".encode())
    assert cli("check", "list.csv")[0] == expected


def test_a_cache_folder_that_cannot_be_made_names_its_flag(cli, tmp_path):
    pq.write_table(pa.table({"x": [1, 2]}), tmp_path / "t.parquet")
    code, _, err = cli("check", "t.parquet", "--cache-dir", "t.parquet")
    assert code == 2 and "--cache-dir chooses" in err
