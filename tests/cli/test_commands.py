import json
import re

import numpy as np
import pytest
from PIL import Image

from tests import data
from tests.helpers import run_python


def test_help_imports_nothing_heavy():
    result = run_python("""
        import atexit, runpy, sys
        atexit.register(lambda: print({"jax", "numpy", "nvidia.dali"} & set(sys.modules)))
        sys.argv[1:] = ["--help"]
        runpy.run_module("dali_jax_sharding", run_name="__main__")
    """)
    assert (
        result.returncode == 0 and "doctor" in result.stdout and result.stdout.endswith("set()\n")
    )


def test_check_of_a_clean_folder(cli, folder):
    code, out, err = cli("check", folder)
    assert (code, out.splitlines()[0], err) == (0, "37 files in 3 classes, 0 bad", "")


def test_check_lists_every_bad_file(cli, folder):
    bad = {
        3: b"",
        4: b"only some words",
        35: data.encode(data.noise(0, (99, 99, 3)), "JPEG")[:2000],
    }
    for i, content in bad.items():
        data.image_path(folder, i).write_bytes(content)
    data.image_path(folder, 0).write_bytes(data.encode(data.noise(0, (20, 30, 3))))
    code, out, err = cli("check", folder, "--json")
    report = json.loads(out)
    assert (code, err) == (1, "")
    assert [one["path"] for one in report["bad"]] == [str(data.image_path(folder, i)) for i in bad]
    assert "empty" in report["bad"][0]["reason"]
    assert report["classes"] == {"class0": 13, "class1": 12, "class2": 12}
    assert report["sizes"]["most_common"] == {"8x8": 33, "30x20": 1}
    assert report["sizes"]["width"] == {"min": 8, "median": 8, "max": 30}


def test_check_of_a_manifest_keeps_its_text_harmless(cli, folder):
    (folder / "list.csv").write_text("a,b,c\ngone\x1b[2J.png,\x1b[31mred,7\n")
    code, _, err = cli("check", folder / "list.csv")
    assert code == 2 and "line 1" in err and "pass --label-column with" in err
    code, out, _ = cli("check", folder / "list.csv", "--label-column", "b")
    assert code == 1 and r"gone\x1b[2J.png" in out and "\x1b" not in out


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ([], 2, "required"),
        (["check", "nowhere"], 2, "does not exist"),
        (["check", "{}", "--root", "x"], 2, "--root is for a manifest"),
        (["check", "{}/class0", "--as", "class-folders"], 2, "no image"),
        (["preview", "{}", "--batch-size", "12"], 2, "8 or 16"),
        (["preview", "{}", "--step", "5"], 2, "--step must be"),
        (["preview", "{}", "-o", "sheet.txt"], 2, r"\.png"),
        (["preview", "{}", "-o", "{}/no/sheet.png"], 2, "--output is in .* no folder"),
        (["preview", "{}", "--batch-size", "4096", "-o", "s.jpg"], 2, r"65,500; write a \.png"),
        (["preview", "{}", "--batch-size", "1024", "-o", "s.webp"], 2, r"16,383; write a \.png"),
        (["bench", "{}", "--seconds", "-1"], 2, "positive"),
        (["bench", "{}"], 1, r"000\.png"),
    ],
)
def test_errors_are_one_line(arguments, code, message, cli, folder):
    if code == 1:
        data.image_path(folder, 0).write_bytes(b"")
    got, out, err = cli(*(argument.format(folder) for argument in arguments))
    assert (got, out, err.count("\n")) == (code, "", 1)
    assert re.match(f"dali-jax-sharding: error: .*{message}", err)


@pytest.mark.parametrize("augment", [[], ["--augment"]])
def test_preview_shows_each_devices_rows_and_marks_padding(augment, cli, folder, tmp_path):
    options = ["--no-shuffle", "--batch-size", 16, "--step", -1, *augment]
    assert cli("preview", folder, "-o", tmp_path / "sheet.png", *options)[0] == 0
    sheet = np.asarray(Image.open(tmp_path / "sheet.png"))
    tiles = [sheet[60 + 176 * (i // 2) :, 20 + 122 * (i % 2) :][:112, :112] for i in range(16)]
    assert [np.unique(tile).tolist() for tile in tiles[:5]] == [[i] for i in range(32, 37)]
    assert all(tile[0, 50].tolist() == [198, 40, 40] for tile in tiles[5:])


def test_bench_names_the_best_setting(cli, folder):
    code, out, _ = cli("bench", folder, "--seconds", 0.01, "--batch-size", 8, "--json")
    report = json.loads(out)
    assert code == 0 and len(report["results"]) >= 6
    assert report["best"] == max(report["results"], key=lambda one: one["images_per_second"])
    shares = {stage: report["best"][f"{stage}_percent"] for stage in ("read", "dali", "assemble")}
    assert shares[report["limit"]] == max(shares.values()) and 98 <= sum(shares.values()) <= 102


def test_the_demo_starts_to_learn_the_digits(cli):
    """CI runs the whole demo, and checks the accuracy that it reaches."""
    code, out, err = cli("demo", "--epochs", 2, "--json")
    report = json.loads(out)
    assert (code, err, report["mesh"]) == (0, "", "4x2 mesh of cpu devices")
    assert report["accuracy"] > 0.5 and report["test_images"] == 360
