"""`random_resized_crop`: its boxes and flips, on every way."""

import math
import sys

import numpy as np
import pytest
from nvidia.dali import fn
from PIL import Image
from scipy import stats

import dali_jax_sharding as djs
from tests import data
from tests.helpers import rows_on
from tests.transforms.images import boxes, coordinates, first_images, fitted_boxes, inside

SHAPES = [(48, 64), (61, 37), (9, 7), (64, 63), (4, 64)]
PIXELS = [coordinates(*SHAPES[i % 5]) for i in range(256)]
FILES = [data.encode(one) for one in PIXELS[:5]] * 52
CROP = djs.random_resized_crop(64)


def among_random_operators(sample):
    before = fn.random.uniform()
    cropped = CROP(sample)
    if sample["label"] > 0:
        before = before + 1
    return {"noise": before, **cropped}


@pytest.fixture(scope="module")
def expected():
    return boxes(first_images({"image": PIXELS}, CROP))


def assert_same_boxes(images, expected):
    found, flips = boxes(images)
    np.testing.assert_array_equal(flips, expected[1][: len(found)])
    np.testing.assert_array_equal(found, expected[0][: len(found)])


@pytest.mark.parametrize("way", ["direct", "no OpenCV", "inside", "among others"])
@pytest.mark.parametrize("source", ["files", "pixels"])
def test_every_way_has_the_same_boxes_and_flips(source, way, expected, monkeypatch):
    if way == "no OpenCV":
        monkeypatch.setitem(sys.modules, "cv2", None)
    dataset = {"data": FILES[:256]} if source == "files" else {"image": PIXELS}
    transform = {"inside": inside(CROP), "among others": among_random_operators}.get(way, CROP)
    images = first_images({**dataset, "label": np.arange(256) % 2}, transform, num_threads=1)
    assert (images.shape, images.dtype) == ((256, 64, 64, 3), np.uint8)
    assert_same_boxes(images, expected)


def test_a_cache_and_a_users_own_decoder_have_them_too(expected, tmp_path):
    def decode(sample):
        return {"image": fn.decoders.image(sample["data"])}

    files = {"data": FILES[:40]}
    assert_same_boxes(first_images(djs.cache(files, decode, tmp_path), CROP), expected)
    assert_same_boxes(first_images(files, lambda sample: CROP(decode(sample))), expected)


def test_a_rotated_jpeg_is_cropped_as_it_is_shown():
    exif = Image.Exif()
    exif[274] = 6  # to be turned clockwise
    upright = coordinates(61, 37)
    stored = data.encode(np.rot90(upright).copy(), "JPEG", exif=exif, quality=100, subsampling=0)
    expected = boxes(first_images({"image": [upright] * 32}, CROP))
    found, flips = fitted_boxes(first_images({"data": [stored] * 32}, CROP))
    assert np.abs(found - expected[0]).max() < 1 and flips.tolist() == expected[1].tolist()


@pytest.mark.parametrize("wrap", [lambda crop: crop, inside], ids=["OpenCV", "DALI"])
@pytest.mark.parametrize("size", [(96, 120), (20, 24), (12, 100), (90, 12)])
def test_the_pixels_are_the_resized_box(size, wrap):
    """The boxes come from a coordinate image of the same shape, and the pixels from Pillow."""
    photo = Image.fromarray(data.noise(0, (3, 4, 3))).resize((128, 96), Image.BICUBIC)
    large = djs.random_resized_crop(128)
    found, flips = boxes(first_images({"image": [coordinates(96, 128)] * 16}, inside(large)))
    images = first_images({"image": [np.array(photo)] * 16}, wrap(djs.random_resized_crop(size)))
    for image, (top, left, height, width), flip in zip(images, found, flips):
        box = photo.crop((left, top, left + width, top + height))
        wanted = np.array(box.resize(size[::-1], Image.BILINEAR), int)[:, :: -1 if flip else 1]
        assert np.abs(image - wanted).mean() < (0.5 if wrap is inside else 2.5)


def test_shrinking_does_not_skip_pixels():
    stripes = np.zeros((256, 256), np.uint8)
    stripes[:, ::4] = stripes[::4] = 255  # bilinear sampling alone would hit only the gaps
    for size in (64, (256, 32), (32, 256)):
        whole = djs.random_resized_crop(size, area=(1, 1), aspect=(1, 1))
        assert abs(first_images({"image": [stripes]}, whole).mean() - stripes.mean()) < 2


def documented_boxes(count, height, width, area, aspect):
    """Draws an area and a log aspect uniformly until the box fits, and then its place."""
    rng, drawn = np.random.default_rng(0), []
    while len(drawn) < count:
        pixels, ratio = rng.uniform(*area) * height * width, math.exp(rng.uniform(*np.log(aspect)))
        h, w = round(math.sqrt(pixels / ratio)), round(math.sqrt(pixels * ratio))
        if h <= height and w <= width:
            drawn.append([rng.integers(height - h + 1), rng.integers(width - w + 1), h, w])
    return np.array(drawn, float)


@pytest.mark.parametrize(
    ("area", "aspect"),
    [((0.08, 1), (3 / 4, 4 / 3)), ((0.2, 0.5), (1 / 2, 3)), ((0.1, 0.7), (16 / 9, 16 / 9))],
)
def test_the_boxes_are_distributed_as_torchvision_documents(area, aspect):
    crop = djs.random_resized_crop(32, area=area, aspect=aspect)
    images = first_images({"image": [coordinates(192, 256)] * 16}, crop, 1024, repeat=True)
    found, flips = fitted_boxes(images)
    wanted = documented_boxes(4096, 192, 256, area, aspect)
    rng = np.random.default_rng(0)

    def measures(top, left, height, width):
        # The noise hides that recovered numbers are not whole, and that a fixed aspect has slack.
        ratio = np.log(width / height) + rng.normal(0, 0.03, len(top))
        return height * width, ratio, *(x + rng.normal(0, 1, len(x)) for x in (top, left))

    for ours, theirs in zip(measures(*found.T), measures(*wanted.T)):
        assert stats.ks_2samp(ours, theirs).pvalue > 0.001
    assert stats.binomtest(int(flips.sum()), len(flips)).pvalue > 0.001
    assert abs(np.corrcoef([flips, found[:, 0], found[:, 2] * found[:, 3]])[0, 1:]).max() < 0.11


def test_flip_false_keeps_the_boxes(expected):
    for wrap in (lambda crop: crop, inside):
        crop = wrap(djs.random_resized_crop(64, flip=False))
        unflipped = expected[0], np.zeros(256, bool)
        assert_same_boxes(first_images({"image": PIXELS[:32]}, crop), unflipped)


def test_seeds_epochs_and_calls_draw_anew(expected):
    def two_views(sample):
        first, second = CROP(sample)["image"], CROP(sample)["image"]
        return {"second": second, "image": first}

    dataset = {"image": PIXELS[:32]}
    with djs.load(dataset, two_views, batch_size=32) as batches:
        (one,), (two,) = list(batches), list(batches)
    assert_same_boxes(one["image"], expected)
    for other in (one["second"], two["image"], first_images(dataset, CROP, seed=1)):
        assert (np.abs(boxes(other)[0] - expected[0][:32]).max(axis=1) > 2).mean() > 0.8


@pytest.mark.parametrize("opencv", [True, False])
@pytest.mark.parametrize("source", ["data", "image"])
def test_rows_depend_on_neither_mesh_nor_batch_size_nor_threads(source, opencv, monkeypatch):
    if not opencv:
        monkeypatch.setitem(sys.modules, "cv2", None)
    pixels = [data.noise(i, (40 + i % 9, 50 - i % 7, 3)) for i in range(64)]
    dataset = {source: [data.encode(x, "JPEG") for x in pixels] if source == "data" else pixels}

    def epoch(**options):
        with djs.load(dataset, djs.random_resized_crop(12), shuffle=True, **options) as batches:
            return np.concatenate([batch["image"] for batch in batches])

    wanted = epoch(batch_size=64, num_threads=1)
    for size, devices, threads in [(64, 1, 7), (16, 8, 4), (8, 2, 3)]:
        got = epoch(batch_size=size, sharding=rows_on(devices), num_threads=threads)
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("wrap", [lambda crop: crop, inside], ids=["OpenCV", "DALI"])
@pytest.mark.parametrize("channels", [(), (1,), (4,), (130,)])
def test_pixels_keep_their_channels(channels, wrap):
    columns = coordinates(40, 60)[..., 1]
    image = np.repeat(columns, math.prod(channels)).reshape(40, 60, *channels)
    crop = wrap(djs.random_resized_crop((10, 14)))
    images = first_images({"image": np.stack([image] * 8)}, crop)
    colour = first_images({"image": [coordinates(40, 60)] * 8}, crop)
    assert images.shape == (8, 10, 14, math.prod(channels))
    assert np.abs(images.astype(int) - colour[..., 1:2]).max() <= 1


def test_the_dataset_is_left_unchanged():
    pixels = data.noise(0, (8, 160, 160, 3))  # rows this large are read as views
    whole = djs.random_resized_crop(160, area=(1, 1), aspect=(1, 1))
    images = first_images({"image": pixels}, whole)
    np.testing.assert_array_equal(pixels, data.noise(0, pixels.shape))
    kinds = [[np.array_equal(x, y[:, ::step]) for step in (1, -1)] for x, y in zip(images, pixels)]
    assert np.all(np.any(kinds, axis=1)) and np.all(np.any(kinds, axis=0))
