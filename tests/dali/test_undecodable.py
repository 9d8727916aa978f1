"""What an error says about a sample that a decoder cannot take."""

import cv2
import numpy as np
import pytest
from nvidia.dali import fn
from PIL import Image

import dali_jax_sharding as djs
from dali_jax_sharding.dali import bit_depths, undecodable
from tests import data
from tests.helpers import pipeline

PIXELS = data.noise(0)
JPEG = data.encode(PIXELS, "JPEG")


def in_a_branch(encoded):
    size = encoded.shape()
    if size[0] > 0:
        size = fn.decoders.image_crop(encoded, crop=[8, 8]).shape()
    return size


def first_error(value, decode=fn.decoders.image):
    rows = [np.frombuffer(value, np.uint8) if isinstance(value, bytes) else value] * 2
    batches = djs.load({"photo": rows}, lambda s: {"y": decode(s["photo"])}, batch_size=2)
    with batches, pytest.raises(djs.DataError) as caught:
        next(batches)
    return str(caught.value)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (data.encode(PIXELS, "GIF"), "a GIF image, which DALI cannot decode; convert"),
        (data.encode(PIXELS, "AVIF"), "an AVIF image"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(99), "a HEIC image"),
        (b"ID3\4\0" + bytes(99), "an MP3 sound, which DALI cannot decode; convert"),
        (b"\n<!DOCTYPE html>\n<html><title>404</title></html>", "an HTML page"),
        (b'<?xml version="1.0"?>\n<svg width="1"/>', "an SVG drawing"),
        (data.encode(PIXELS, "PDF"), "a PDF document"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "a Git LFS pointer"),
        (b'{"error": "too many requests"}\n', "plain text"),
        (b"", "no bytes"),
        (PIXELS, "values that are already decoded (uint8[24, 32, 3])"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_error_names_the_field_and_what_it_holds(content, said):
    assert f"fn.decoders.image failed: field 'photo' holds {said}" in first_error(content)


def test_other_decoders_say_so_too():
    assert "image_crop failed: field 'photo' holds an HTML" in first_error(
        b"<html></html>", in_a_branch
    )
    assert "audio failed: field 'photo' holds an HTML" in first_error(
        b"<html></html>", lambda x: fn.decoders.audio(x)[0]
    )
    assert "Image(decode=False)" in first_error(PIXELS[..., 0])


def test_a_real_image_is_not_called_something_else():
    assert "truncated, corrupt" in first_error(JPEG[:-200])
    assert "the crop window of 25 x 8 at 0 x 0 lies outside the image of 24 x 32" in first_error(
        JPEG, lambda x: fn.decoders.image_slice(x, end=[8, 25])
    )
    assert "window is empty" in first_error(JPEG, lambda x: fn.decoders.image_slice(x, end=[0, 8]))


def changed(content, at, value):
    return content[:at] + bytes([value]) + content[at + 1 :]


def test_exactly_the_bit_depths_that_dali_refuses_are_unusual():
    files = [
        *(
            cv2.imencode(".tif", pixels.astype(dtype))[1].tobytes()
            for dtype in ("uint8", "uint16", "int32", "float32", "float64")
            for pixels in (PIXELS, PIXELS[..., 0])
        ),
        *(data.encode(Image.new(mode, (4, 4)), "TIFF") for mode in ("1", "I;16B")),
        *(data.encode(Image.new(mode, (4, 4)), "TIFF", big_tiff=True) for mode in ("RGB", "I")),
        *(changed(data.encode(PIXELS, "BMP"), 28, bits) for bits in (16, 24)),
        *(changed(JPEG, JPEG.index(b"\xff\xc0") + 4, bits) for bits in (8, 12, 32)),
    ]
    unusual, refused = [], []
    for file in (np.frombuffer(content, np.uint8) for content in files):
        unusual.append(bit_depths.is_unusual(file))
        try:
            pipeline(lambda file=file: fn.decoders.image(file), 1).run()
            refused.append(False)
        except RuntimeError as error:
            refused.append("sample_type" in str(error))
    assert unusual == refused and sum(refused) == 7
    for content in files:  # no cut header makes the check itself fail
        for length in range(0, 200, 7):
            bit_depths.is_unusual(np.frombuffer(content[:length], np.uint8))


def test_an_ogg_file_that_ends_inside_a_page_is_cut():
    def page(*sizes):
        return b"OggS" + bytes(22) + bytes([len(sizes), *sizes]) + b"\7" * sum(sizes)

    def missing(content):
        return undecodable.missing_from_sound(np.frombuffer(content, np.uint8))

    whole = page(30) + page(*[255] * 255) * 2 + page(255, 45)
    assert missing(whole) == missing(whole + b"TAG" + bytes(125)) == 0
    assert [missing(whole[:-cut]) for cut in (1, 300, 400)] == [1, 300, 400 - len(page(255, 45))]
    assert all(missing(whole[:-cut]) for cut in range(1, len(page(255, 45)) - 4))
