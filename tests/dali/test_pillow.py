"""What docs/decoding.md says about DALI's pixels, against Pillow's."""

import io

import numpy as np
import pytest
from nvidia.dali import fn, types
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_image

import dali_jax_sharding as djs
from tests import data


@pytest.fixture(scope="module")
def photo():
    return Image.fromarray(load_sample_image("china.jpg")[100:300, 100:400])


def through(operation, value, **options):
    row = np.frombuffer(value, np.uint8) if isinstance(value, bytes) else np.asarray(value)
    with djs.load({"x": [row]}, lambda s: {"y": operation(s["x"])}, batch_size=1, **options) as one:
        return np.asarray(next(one)["y"][0]).astype(int)


def opened(content):
    return Image.open(io.BytesIO(content))


@pytest.mark.parametrize(("mode", "kind"), [("RGB", "JPEG"), ("L", "JPEG"), ("P", "PNG")])
def test_colours_agree(mode, kind, photo):
    content = data.encode(photo.convert(mode), kind)
    assert np.abs(through(fn.decoders.image, content) - opened(content).convert("RGB")).max() <= 1


def test_exif_rotation_is_applied_unless_it_is_turned_off(photo):
    exif = Image.Exif()
    exif[0x0112] = 6
    content = data.encode(photo, "JPEG", exif=exif)
    turned = ImageOps.exif_transpose(opened(content))
    assert np.abs(through(fn.decoders.image, content) - turned).max() <= 1
    stored = through(lambda x: fn.decoders.image(x, adjust_orientation=False), content)
    assert np.abs(stored - opened(content)).max() <= 1


def test_a_grey_tiff_with_alpha_is_wrong_and_a_png_is_right(photo):
    grey = photo.convert("LA")
    tiff, png = (through(fn.decoders.image, data.encode(grey, kind)) for kind in ("TIFF", "PNG"))
    assert np.abs(tiff - grey.convert("RGB")).max() > 50
    np.testing.assert_array_equal(png, grey.convert("RGB"))


def test_a_centre_crop_rounds_up_unless_it_truncates():
    columns = np.arange(5, dtype=np.uint8).reshape(1, 5, 1)

    def crop(**options):
        return lambda x: fn.crop(fn.reshape(x, layout="HWC"), crop=[1, 4], **options)

    assert through(crop(), columns).ravel().tolist() == [1, 2, 3, 4]
    assert through(crop(rounding="truncate"), columns).ravel().tolist() == [0, 1, 2, 3]


def test_resizing(photo):
    def resize(**options):
        return lambda x: fn.resize(fn.reshape(x, layout="HWC"), size=[64, 64], **options)

    expected = photo.resize((64, 64), Image.BILINEAR)
    quick = through(fn.copy, photo, collate={"y": djs.resize_to(64, 64)})
    assert (
        np.abs(through(resize(), photo) - expected).mean() < 0.5 < np.abs(quick - expected).mean()
    )
    mask = 9 * (np.asarray(photo)[..., :1] > 128).astype(np.uint8)
    assert len(np.unique(through(resize(), mask))) > 2
    assert np.unique(through(resize(interp_type=types.INTERP_NN), mask)).tolist() == [0, 9]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "BMP", "WEBP", "PPM"])
def test_a_cut_image_never_decodes(kind):
    content = np.frombuffer(data.encode(data.noise(0), kind), np.uint8)
    rows = {"x": [content, content[: len(content) // 2], content[:-2]]}
    with (
        pytest.warns(UserWarning, match="skip"),
        djs.load(
            rows, lambda s: {"y": fn.decoders.image(s["x"])}, batch_size=3, on_error="skip"
        ) as batches,
    ):
        assert next(batches)["valid"].tolist() == [True, False, False]
