"""Pixels that a crop could take for something that they are not."""

import numpy as np
import pytest
from nvidia.dali import fn
from PIL import Image

import dali_jax_sharding as djs
from tests import data

CROPS = [djs.random_resized_crop(8), djs.center_crop(8, resize=10), djs.center_crop(8)]


@pytest.mark.parametrize("crop", CROPS, ids=repr)
def test_channels_first_inside_a_transform_are_an_error(crop):
    def planar(sample):
        return crop({"image": fn.transpose(sample["image"], perm=[2, 0, 1])})

    with pytest.raises(djs.DataError, match="sample 0.*channels last"):
        next(djs.load({"image": [data.noise(0)] * 2}, planar, batch_size=2))


def test_decoded_pixels_under_the_key_data_are_explained():
    def decode(sample):
        return CROPS[0]({"data": fn.decoders.image(sample["data"])})

    with pytest.raises(djs.DataError, match='under the key "data"'):
        next(djs.load({"data": [data.flat(0)]}, decode, batch_size=1))


@pytest.mark.parametrize("mode", ["P", "CMYK"])
@pytest.mark.parametrize("transform", [CROPS[0], lambda sample: CROPS[1](sample)])
def test_a_pillow_image_that_is_not_rgb_is_a_bad_sample(transform, mode):
    samples = [{"image": Image.fromarray(np.full((16, 16, 3), 255, np.uint8)).convert(mode)}]
    with pytest.raises(djs.DataError, match=f"sample 0.*mode {mode}.*decode=False"):
        next(djs.load(samples, transform, batch_size=1))
