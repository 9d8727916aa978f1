"""`--transform`, and how `preview` draws its outputs."""

import json
import re

import numpy as np
import pytest
from PIL import Image

import dali_jax_sharding as djs
from tests import data
from tests.cli.datasets import tiles, write_all

PIXELS = [data.noise(i, (56, 56, 3)) for i in range(8)]
PREVIEW = ["preview", "photos", "--batch-size", 8, "--no-shuffle", "--transform", "mine:f"]


@pytest.fixture
def photos(tmp_path):
    for i, pixels in enumerate(PIXELS):
        data.write(tmp_path / "photos" / "a" / f"{i}.png", data.encode(pixels))


def drawn(picture=0):
    """Each pixel of an image of 56x56 is drawn as 2x2."""
    return tiles("sheet.png", 8, picture)[:, ::2, ::2].astype(int)


def test_layouts_and_types_all_give_the_same_picture(cli, module, photos):
    module("""
def f(s):
    x = fn.decoders.image(s["data"])
    normal = fn.crop_mirror_normalize(x, mean=[128.0], std=[64.0], output_layout="CHW")
    bare = fn.reinterpret(fn.transpose(x, perm=[2, 0, 1]), layout="abc")
    return {"a": normal, "views": [x / 255.0, bare], "green": x[:, :, 1], "label": s["label"]}
""")
    code, out, err = cli(*PREVIEW)
    assert (code, err) == (0, "")
    for picture in range(3):
        np.testing.assert_array_equal(drawn(picture), PIXELS)
    np.testing.assert_array_equal(drawn(3), np.stack(PIXELS)[..., [1, 1, 1]])
    assert [re.split(r"\s\s+", line.strip())[:4] for line in out.splitlines()[2:7]] == [
        ["a", "float32", "(8, 3, 56, 56)", "-2 to 1.984"],
        ["views.0", "float32", "(8, 56, 56, 3)", "0 to 1"],
        ["views.1", "uint8", "(8, 3, 56, 56)", "0 to 255"],
        ["green", "uint8", "(8, 56, 56)", "0 to 255"],
        ["label", "int32", "(8)", "0 to 0"],
    ]


def test_masks_get_a_colour_for_each_id_and_nan_stands_out(cli, module, photos):
    module("""
def f(s):
    ids = fn.decoders.image(s["data"])[:, :, 0] // 64
    return {"mask": ids, "ratio": ids / ids}
""")
    code, out, _ = cli(*PREVIEW)
    ids = np.stack(PIXELS)[..., 0] // 64
    colours = [np.unique(drawn()[ids == i], axis=0) for i in range(4)]
    assert code == 0 and len(np.concatenate(colours)) == 4
    assert all(np.abs(colours[i] - colours[j]).max() > 50 for i in range(4) for j in range(i))
    np.testing.assert_array_equal((drawn(1) == [255, 0, 255]).all(-1), ids == 0)
    assert f"and {(ids == 0).sum():,} NaN or infinite" in out


def test_a_ready_transform_shows_the_batch_that_load_gives(cli, module, tmp_path):
    root = data.photo_folder(tmp_path / "photos", 30)
    module("f = djs.random_resized_crop(112)")
    assert cli(*PREVIEW, "--shuffle", "--seed", 3, "--step", 2)[0] == 0
    crop = djs.random_resized_crop(112)
    batches = list(djs.load(djs.ImageFolder(root), crop, batch_size=8, shuffle=True, seed=3))
    np.testing.assert_array_equal(tiles("sheet.png", 8), batches[2]["image"])


def test_ragged_images_are_drawn_whole(cli, module, tmp_path):
    for i in range(24):
        pixels = np.full((8 + i, 2 * (8 + i), 3), i, np.uint8)
        data.write(tmp_path / "photos" / "a" / f"{i:02}.png", data.encode(pixels))
    module('def f(s): return {"image": fn.decoders.image(s["data"])}')
    code, out, _ = cli(*PREVIEW, "--step", 1)
    assert code == 0 and "(8, 16..23, 32..46, 3)" in out and "needs a collate" in out
    for i, tile in enumerate(tiles("sheet.png", 8), 8):
        assert np.all(tile[28:84] == i) and np.all(tile[:28] == 255)


def test_rows_with_different_numbers_of_masks(cli, module, photos):
    module("""
def f(s):
    planes = fn.transpose(fn.decoders.image(s["data"]), perm=[2, 0, 1])
    return {"planes": planes[: fn.cast(planes[0, 0, 0] % 4, dtype=types.INT32)]}
""")
    assert cli(*PREVIEW)[0] == 0
    assert {pixels[0, 0, 0] % 4 for pixels in PIXELS} >= {0, 3}
    expected = [pixels[..., 0] * (pixels[0, 0, 0] % 4 > 0) for pixels in PIXELS]
    np.testing.assert_array_equal(drawn()[..., 1], expected)


def test_sounds_and_spectrograms(cli, module, tmp_path):
    (tmp_path / "photos").mkdir()
    for i in range(3):  # tones of 1, 2 and 3 kHz, of at most 4, each louder and longer
        tone = 10_000 * (i + 1) * np.cos(np.arange(2000 + 500 * i) * 2 * np.pi * (i + 1) / 8)
        data.wav(tmp_path / "photos" / f"{i}.wav", tone)
    module("""
def f(s):
    sound, _ = fn.decoders.audio(s["data"], downmix=True)
    return {"spectrum": fn.spectrogram(sound, nfft=64, window_length=64), "sound": sound}
""")
    assert cli(*PREVIEW)[0] == 0
    brightest = tiles("sheet.png", 3)[:, :, 56, 0].argmax(axis=1)
    np.testing.assert_allclose(brightest, [84, 56, 28], atol=4)
    inked = (tiles("sheet.png", 3, 1)[:, :, 56, 0] == 0).sum(axis=1)
    np.testing.assert_allclose(inked, [112 / 3, 224 / 3, 112], atol=3)


def test_outputs_that_are_no_pictures_are_still_listed(cli, module, photos):
    module('def f(s): return {"label": s["label"], "y": fn.one_hot(s["label"], num_classes=1000)}')
    code, out, err = cli(*PREVIEW)
    assert code == 2 and "label   int32    (8)" in out and "no output of the transform is" in err


def test_bench_runs_the_transform(cli, module, photos):
    module("""
print("imported")
rows = []
def note(x):
    rows.append(x)
    return x
def f(s): return {"y": fn.python_function(s["label"], function=note)}
""")
    flags = ["--transform", "mine.py:f", "--batch-size", 8, "--seconds", 0.003, "--json"]
    code, out, err = cli("bench", "photos", *flags)
    assert (code, err) == (0, "imported\n")
    assert len(__import__("mine").rows) >= 8 * len(json.loads(out)["results"]) > 0


@pytest.mark.parametrize(
    ("source", "more", "message"),
    [
        ("", ["--transform", "mine"], "must be MODULE:NAME"),
        ("", ["--transform", "absent:f"], "'absent', which is neither installed nor in"),
        ("def g(s): pass", [], r"'f', which is no function .* it has \['g'\]"),
        ("import absent", [], "mine.py, line 2: ModuleNotFoundError"),
        ("def f(:", [], "mine.py, line 2: SyntaxError"),
        ("raise SystemExit(3)", [], "line 2: it exits"),
        ("def f(s): raise KeyError(batch_size=1)", [], "line 2: TypeError"),
        ("def f(s): assert 0, 'pass root= here'", [], "line 2: AssertionError: pass root= here"),
        ("def f(s):\n  if s['label']:\n    fn.nope()", [], "mine.py, line 4: AttributeError: mod"),
        ("def f(s): return s['x']", [], r"asked for 'x', and the dataset's fields are \['data'"),
        ("f = djs.center_crop", [], "call it to get a transform"),
        ("def f(s, size): pass", [], "--transform names 'f', which cannot be called with a sample"),
        ("f = dict", ["--augment"], "--augment is for the built-in transform"),
    ],
)
def test_a_wrong_transform_is_one_line(source, more, message, cli, module, photos):
    module(source)
    code, out, err = cli(*PREVIEW, *more)
    assert (code, out, err.count("\n")) == (2, "", 1) and re.search(message, err)


def test_preview_seeks_to_its_step(cli, tmp_path):
    """Reading up to this step would take hours. The file is sparse, so it takes no room."""
    with open(tmp_path / "text.bin", "wb") as file:
        file.seek(2 * 8 * 10**8)
        file.write(np.arange(1, 10, dtype="uint16").tobytes())
    flags = ["--length", 1, "--dtype", "uint16", "--batch-size", 8, "--no-shuffle", "--step", -1]
    _, out, _ = cli("preview", "text.bin", *flags, "--transform", "builtins:dict")
    assert re.search(r"tokens +int32 +\(8, 1\) +1 to 8", out)


def test_preview_names_a_bad_file_and_the_decoders_say_nothing(cli, tmp_path):
    cut = data.encode(data.noise(0, (99, 99, 3)), "JPEG")[:2000]
    (write_all(tmp_path) / "flat" / "1.png").write_bytes(cut)
    code, _, err = cli("preview", "flat", "--batch-size", 8, "--no-shuffle")
    assert (code, err.count("\n")) == (0, 1) and f"warning: skipped {tmp_path}/flat/1.png" in err
    assert Image.open("sheet.png").getpixel((70, 60 + 176)) == (198, 40, 40)
