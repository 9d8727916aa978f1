"""`center_crop` against Pillow's resize, with the sizes and the box that torchvision takes."""

import io

import numpy as np
import pytest
from PIL import Image

import dali_jax_sharding as djs
from tests import data
from tests.transforms.images import first_images, inside

SHAPES = [(375, 500), (101, 77), (35, 39), (33, 37), (34, 36), (20, 31), (7, 45), (1, 1), (2, 90)]


def reference(pixels, size, resize):
    image = Image.fromarray(pixels)
    if resize:
        sides = [int(resize * side / min(image.size)) for side in image.size]
        image = image.resize(sides, Image.BILINEAR)
    corner = [
        round((side - wanted) / 2) if side >= wanted else -((wanted - side) // 2)
        for side, wanted in zip(image.size, size[::-1])
    ]
    box = (*corner, corner[0] + size[1], corner[1] + size[0])
    return np.atleast_3d(np.array(image.crop(box), int))  # Pillow fills the outside with black


@pytest.mark.parametrize("kind", ["pixels", "files", "grey pixels", "grey files"])
@pytest.mark.parametrize(
    ("size", "resize"),
    [
        ((32, 32), None),
        ((33, 30), None),
        ((56, 56), 64),
        ((33, 31), 37),
        ((32, 32), 32),
        ((32, 41), 21),
    ],
)
def test_against_pillow(size, resize, kind):
    channels = () if "grey" in kind else (3,)
    pixels = [data.noise(i, (*shape, *channels)) for i, shape in enumerate(SHAPES)]
    dataset = {"data": list(map(data.encode, pixels))} if "files" in kind else {"image": pixels}
    images = first_images(dataset, djs.center_crop(size, resize=resize), num_threads=1)
    assert images.shape == (len(pixels), *size, 1 if kind == "grey pixels" else 3)
    for image, source in zip(images, pixels):
        difference = np.abs(image - reference(source, size, resize))
        assert difference.mean() < 1
        if resize and resize <= max(size):
            # Where it shrinks, DALI weights the source's outermost pixels more than Pillow does.
            inner = reference(np.full(source.shape[:2], 255, np.uint8), size, resize)
            shown = np.pad(inner[..., 0] > 0, 1)
            difference = difference[
                shown[2:, 1:-1] & shown[:-2, 1:-1] & shown[1:-1, 2:] & shown[1:-1, :-2]
            ]
        assert difference.max() <= (1 if resize else 0)


def test_a_jpeg_at_full_size_and_a_very_narrow_image():
    crop = djs.center_crop(224, resize=256)
    photo = data.encode(data.noise(0, (375, 500, 3)), "JPEG")
    narrow = data.encode(np.full((1, 30_000, 3), 9, np.uint8))  # 6 GB, if all of it were resized
    images = first_images({"data": [photo, narrow]}, crop)
    assert (
        np.abs(
            images[0] - reference(np.array(Image.open(io.BytesIO(photo))), (224, 224), 256)
        ).max()
        <= 1
    )
    assert np.all(images[1] == 9)


def test_inside_a_transform_and_through_a_cache(tmp_path):
    photos = djs.ImageFolder(data.photo_folder(tmp_path / "photos", 12))
    crop = djs.center_crop(16, resize=20)
    wanted = first_images(photos, crop)
    np.testing.assert_array_equal(first_images(photos, inside(crop)), wanted)

    cached = djs.cache(photos, crop, tmp_path / "cache")
    np.testing.assert_array_equal(cached.column("image"), wanted)
    np.testing.assert_array_equal(cached.column("label"), photos.column("label"))
    assert first_images(cached, djs.random_resized_crop(8)).shape == (12, 8, 8, 3)
    djs.cache(photos, djs.center_crop((16, 16), resize=20, field="data"), tmp_path / "cache")
    assert len(list((tmp_path / "cache").glob("djs-cache-*/"))) == 1
    other = djs.cache(photos, djs.center_crop(16, resize=21), tmp_path / "cache")
    assert not np.array_equal(other.column("image"), wanted)


def test_a_cache_refuses_the_random_crop(folder, tmp_path):
    for crop in (djs.random_resized_crop(4), inside(djs.random_resized_crop(4, flip=False))):
        with pytest.raises(ValueError, match="would freeze one draw"):
            djs.cache(djs.ImageFolder(folder), crop, tmp_path / "cache")
