import csv
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.special import softmax

from tests.recipes import scripts

pytestmark = pytest.mark.filterwarnings("ignore:skipped")

PLAIN = ["=cmd()", "+1", "-1", "@sum", "007", "1e5", "TRUE", "1-2", "a,b", "a;=1", '"a" b', " a"]
WRITTEN = {
    **{name: f"./{name}" for name in [*PLAIN, "caf\xe9.png", "below/007"]},
    "two\nlines": r"./two\nlines",
    "a\r=1": r"./a\r=1",
    "\t=1": r"./\t=1",
    "a\u2028b": r"./a\u2028b",
    r"two\nlines": r"./two\\nlines",
    os.fsdecode(b"caf\xe9"): r"./caf\udce9",
}


def read(path):
    """Parses each line on its own, so that a record which takes two lines fails."""
    header, *rows = (next(csv.reader([x])) for x in Path(path).read_text("utf-8-sig").splitlines())
    assert header == ["file", "class", "probability", "status"]
    assert len({row[0] for row in rows}) == len(rows)
    return {name: rest for name, *rest in rows}


def test_each_file_has_one_line_with_its_own_result_and_a_name_that_stays_text():
    Path("photos/below").mkdir(parents=True)
    colours = np.random.default_rng(0).integers(100, 160, size=(len(WRITTEN), 3))
    for i, (name, colour) in enumerate(zip(WRITTEN, colours)):
        Image.new("RGB", (9 + 7 * i, 50), tuple(colour)).save(Path("photos", name), "PNG")
    bad = {"empty.jpg": b"", "=bad": b"text", "cut.png": Path("photos/007").read_bytes()[:60]}
    for name, content in bad.items():
        Path("photos", name).write_bytes(content)
    Path("photos/link.jpg").symlink_to("nowhere")

    scripts.run("prediction", "photos", "--batch-size", 13, "--size", 16, "--output", "out.csv")
    found = read("out.csv")
    for name, colour in zip(WRITTEN.values(), colours):
        label, probability, status = found.pop(name)
        assert (label, status) == (["red", "green", "blue"][colour.argmax()], "ok")
        assert float(probability) == pytest.approx(softmax(colour / 32).max(), abs=1e-4)
    assert found == {f"./{name}": ["", "", "unreadable"] for name in [*bad, "link.jpg"]}


def test_the_stand_in():
    scripts.run("prediction")
    found = read("predictions.csv")
    assert found.pop("./notes.txt") == ["", "", "unreadable"] and len(found) == 19
    for name, (label, _, _) in found.items():
        pixels = np.asarray(Image.open(Path("stand-ins/unlabelled", name)))
        assert label == ["red", "green", "blue"][pixels.mean(axis=(0, 1)).argmax()]
