import io
import os
import sys
import unicodedata

import numpy as np
import pytest
from nvidia.dali import fn
from PIL import Image

import dali_jax_sharding as djs
from tests import data


def make(root, *names):
    for i, name in enumerate(names):
        data.write(root / name, data.flat(i))
    return root


def contents(dataset):
    """Lists each image's value with its class."""
    return [
        (
            Image.open(io.BytesIO(sample["data"])).getpixel((0, 0))[0],
            dataset.classes[sample["label"]],
        )
        for sample in dataset
    ]


def test_a_folder_as_people_have_it(tmp_path):
    images = ["b/A.JPG", "b/deep/er/x.PnG", "a dog/1 (copy).jpeg", "Zürich/猫.png", "b/z.webp"]
    hidden = [".ipynb_checkpoints/x.png", "b/.cache/x.png", "__MACOSX/b/._A.JPG"]
    others = ["b/._A.JPG", "b/Thumbs.db", "loose.png", "notes/read me.txt"]
    make(tmp_path, *images, *hidden, *others)
    (tmp_path / "an empty one").mkdir()
    with pytest.warns(UserWarning, match="passed over 4 file") as caught:
        dataset = djs.ImageFolder(tmp_path)
    assert len(caught) == 1
    assert dataset.classes == ["Zürich", "a dog", "b"]
    assert contents(dataset) == [(3, "Zürich"), (2, "a dog"), (0, "b"), (4, "b"), (1, "b")]


def test_links_are_followed_but_not_in_circles(tmp_path):
    make(tmp_path, "root/a/0.png", "root/b/1.png", "away/2.png", "other/3.png", "single.png")
    for link, target in {
        "root/a/up": "root",
        "root/a/above": "",
        "root/a/here": "root/a",
        "root/a/sideways": "root/b",
        "root/a/self": "root/a/self",
        "root/again": "root",
        "root/latest": "root/a",
        "root/b/more": "away",
        "root/b/twice": "away",
        "away/back": "away",
        "root/c": "other",
        "root/b/4.png": "single.png",
        "root/b/broken.png": "nothing",
    }.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    with pytest.warns(UserWarning, match="passed over 2 file"):
        dataset = djs.ImageFolder(tmp_path / "root")
    assert contents(dataset) == [(0, "a"), (1, "b"), (4, "b"), (2, "b"), (3, "c")]


def test_classes_keep_labels_in_step(tmp_path):
    train = djs.ImageFolder(make(tmp_path / "train", "a/0.png", "b/0.png", "é/0.png"))
    make(tmp_path / "val", "a/0.png", unicodedata.normalize("NFD", "é/0.png"))
    val = djs.ImageFolder(tmp_path / "val", classes=train.classes)
    assert ([sample["label"] for sample in val], val.classes) == ([0, 2], train.classes)
    with pytest.raises(ValueError, match=r"\['é'\].*not in classes"):
        djs.ImageFolder(tmp_path / "val", classes=["a"])
    with pytest.raises(ValueError, match="twice"):
        djs.ImageFolder(tmp_path / "val", classes=["a", "é", "a"])
    with pytest.raises(TypeError, match="list of names"):
        djs.ImageFolder(tmp_path / "val", classes="aé")


def test_a_name_that_is_not_utf8(tmp_path):
    dataset = djs.ImageFolder(make(tmp_path, os.fsdecode(b"caf\xe9/\xff.png")))
    assert [value for value, _ in contents(dataset)] == [0]


def test_every_colour_mode_comes_out_as_rgb(tmp_path):
    colour = Image.new("RGB", (8, 8), (204, 102, 51))
    kinds = [("L", "JPEG"), ("CMYK", "JPEG"), ("RGBA", "PNG"), ("P", "PNG"), ("LA", "PNG")]
    kinds += [("RGB", "BMP"), ("RGBA", "WEBP"), ("P", "TIFF")]
    for i, (mode, kind) in enumerate(kinds):
        data.write(tmp_path / "a" / f"{i}.{kind}", data.encode(colour.convert(mode), kind))
    decode = lambda sample: {"image": fn.decoders.image(sample["data"])}  # noqa: E731
    images = next(djs.load(djs.ImageFolder(tmp_path), decode, batch_size=8))["image"]
    expected = [np.asarray(colour.convert(mode).convert("RGB"), int) for mode, _ in kinds]
    np.testing.assert_allclose(np.asarray(images, int), expected, atol=4)


def test_what_is_not_an_image_folder(tmp_path):
    with pytest.raises(ValueError, match="not a folder"):
        djs.ImageFolder(tmp_path / "nothing")
    with pytest.raises(ValueError, match="root/class/image"):
        djs.ImageFolder(make(tmp_path, "loose.png"))


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_on_a_terminal_only(terminal, folder, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    djs.ImageFolder(folder)
    assert capsys.readouterr().err.rpartition("\r")[2] == (
        "Listing images 37\n" if terminal else ""
    )
