import hashlib
import io
import os
import sys
import unicodedata
import warnings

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


def opened_quietly(root, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return djs.ImageFolder(root, **options)


@pytest.mark.parametrize(
    ("numbers", "message"),
    [
        (range(12), "'10' gets the label 2"),
        ([0, 1, 3], "'3' gets the label 2"),
        ([1, 2], "'1' gets the label 0"),
    ],
)
def test_numbered_folders_keep_their_labels_and_warn(numbers, message, tmp_path):
    names = [str(number) for number in numbers]
    make(tmp_path, *(f"{name}/0.png" for name in names))
    with pytest.warns(UserWarning, match=f"{message}.*classes="):
        assert djs.ImageFolder(tmp_path).classes == sorted(names)
    chosen = opened_quietly(tmp_path, classes=[str(label) for label in range(12)])
    assert chosen.column("label").tolist() == [int(name) for name in sorted(names)]


@pytest.mark.parametrize("names", [["0", "1", "2"], ["00", "01"], ["2019", "2020"]])
def test_numbered_folders_that_hold_no_surprise(names, tmp_path):
    assert opened_quietly(make(tmp_path, *(f"{name}/0.png" for name in names))).classes == names


def test_an_empty_class_folder_takes_no_label_and_warns(tmp_path):
    (make(tmp_path, "a/0.png", "c/0.png") / "b").mkdir()
    with pytest.warns(UserWarning, match=r"\['b'\].*no image.*classes="):
        assert djs.ImageFolder(tmp_path).column("label").tolist() == [0, 1]
    assert opened_quietly(tmp_path, classes=["a", "b", "c"]).column("label").tolist() == [0, 2]


def test_other_extensions(tmp_path):
    make(tmp_path, "a/0.wav", "b/1.WAV")
    with pytest.raises(ValueError, match=r"extensions=\['.wav'\]"):
        djs.ImageFolder(tmp_path)
    for extensions in (".wav", ["wav"], {"*.WAV", ".flac"}):
        assert contents(opened_quietly(tmp_path, extensions=extensions)) == [(0, "a"), (1, "b")]
    make(tmp_path, "a/2.png", "b/3.png")
    with pytest.warns(UserWarning, match=r"passed over 2 .*extensions=\['.wav'\]"):
        assert len(djs.ImageFolder(tmp_path)) == 2
    for wrong in ([], [""], [3], 3):
        with pytest.raises(TypeError, match="extensions must be a list"):
            djs.ImageFolder(tmp_path, extensions=wrong)


def labels_of(dataset):
    return djs.load(dataset, lambda s: {"label": s["label"]}, batch_size=2, shuffle=True)


@pytest.mark.parametrize("saved_in", ["NFC", "NFD", "mixed"])
def test_a_state_fits_a_copy_whose_names_have_another_form(saved_in, tmp_path):
    names = ["é/ñ.png", "é/o.png", "f/ü.png", "f/v.png"]
    for form in ("NFC", "NFD"):
        make(tmp_path / form, *(unicodedata.normalize(form, name) for name in names))
    make(tmp_path / "mixed", *names[:2], *(unicodedata.normalize("NFD", n) for n in names[2:]))
    first = labels_of(djs.ImageFolder(tmp_path / saved_in))
    next(first)
    state, expected = first.get_state(), next(first)["label"].tolist()
    for form in ("NFC", "NFD", "mixed"):
        second = labels_of(djs.ImageFolder(tmp_path / form))
        second.set_state(state)
        assert next(second)["label"].tolist() == expected
    other = make(tmp_path / "other", "é/n.png", *names[1:])
    with pytest.raises(ValueError, match="dataset_contents"):
        labels_of(djs.ImageFolder(other)).set_state(state)


def test_the_hash_in_a_state_is_of_the_names_as_they_are_stored(tmp_path):
    name = unicodedata.normalize("NFD", "a/é.png")
    size = (make(tmp_path, name) / name).stat().st_size
    expected = hashlib.blake2b(f"{name}\0{size}\0".encode() + bytes(4), digest_size=16)
    state = labels_of(djs.ImageFolder(tmp_path)).get_state()
    assert (state["version"], state["dataset_contents"]) == (1, expected.hexdigest())


def test_the_parts_of_a_dataset_are_not_taken_for_classes_in_silence(tmp_path):
    make(tmp_path, "train/cat/0.png", "train/dog/1.png", "val/cat/2.png")
    with pytest.warns(UserWarning, match="look like parts of a dataset"):
        djs.ImageFolder(tmp_path)
    assert len(opened_quietly(tmp_path, classes=["train", "val"])) == 3


def test_the_warning_shows_a_broken_link_and_not_clutter(tmp_path):
    make(tmp_path, "a/.DS_Store", "a/0.png", "a/Thumbs.db")
    (tmp_path / "a/lost.png").symlink_to("gone")
    with pytest.warns(UserWarning, match="passed over 3 file.*such as 'a/lost.png'$"):
        djs.ImageFolder(tmp_path)
