"""The JPEGs: crops of scikit-learn's two photographs, by danielbuechele on Flickr (CC BY 2.0)."""

import csv
import pathlib
from collections.abc import Sequence

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images


def _at_least(pixels: np.ndarray, width: int, height: int) -> Image.Image:
    """Extends a small photograph by mirroring it. Scaling it up would make it easier to decode."""
    if pixels.shape[0] <= height or pixels.shape[1] <= width:
        pixels = np.pad(pixels, [(0, height), (0, width), (0, 0)], "symmetric")
    return Image.fromarray(pixels)


def write_photos(
    root: pathlib.Path, count: int, size: tuple[int, int] = (500, 375)
) -> pathlib.Path:
    width, height = size
    rng = np.random.default_rng(0)
    photographs = [_at_least(pixels, width, height) for pixels in load_sample_images().images]
    for i in range(count):
        photograph = photographs[i % 2]
        left, top = rng.integers(photograph.width - width), rng.integers(photograph.height - height)
        (root / str(i % 2)).mkdir(parents=True, exist_ok=True)
        crop = photograph.crop((left, top, left + width, top + height))
        crop.save(root / str(i % 2) / f"{i:05}.jpg", quality=90)
    return root


def write_manifest(path: pathlib.Path, files: Sequence[str], labels: Sequence[int]) -> None:
    with path.open("w", encoding="utf-8") as file:
        csv.writer(file).writerows([("path", "label"), *zip(files, labels, strict=True)])
