"""The JPEGs: crops of scikit-learn's two photographs, by danielbuechele on Flickr (CC BY 2.0)."""

import pathlib

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images


def write_photos(root: pathlib.Path, count: int) -> pathlib.Path:
    rng = np.random.default_rng(0)
    photographs = [Image.fromarray(pixels) for pixels in load_sample_images().images]
    for i in range(count):
        photograph = photographs[i % 2]
        left, top = rng.integers(photograph.width - 500), rng.integers(photograph.height - 375)
        (root / str(i % 2)).mkdir(parents=True, exist_ok=True)
        crop = photograph.crop((left, top, left + 500, top + 375))
        crop.save(root / str(i % 2) / f"{i:05}.jpg", quality=90)
    return root
