"""What several commands start from: the dataset and the devices."""

import argparse
import os

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dali_jax_sharding.datasets.formats.image_folder import ImageFolder
from dali_jax_sharding.datasets.formats.manifest.dataset import Manifest

LabelledFiles = ImageFolder | Manifest

_MANIFEST_FLAGS = "root delimiter encoding skip_rows header path_column label_column".split()


def open_dataset(options: argparse.Namespace) -> LabelledFiles:
    given = {k: v for k, v in vars(options).items() if k in _MANIFEST_FLAGS and v is not None}
    if not os.path.exists(options.data):
        raise ValueError(f"{options.data!r} does not exist; give a folder or a manifest")
    if not os.path.isdir(options.data):
        return Manifest(options.data, classes=options.classes, **given)
    if given:
        raise ValueError(f"{next(iter(given))}= is for a manifest, and DATA is a folder")
    return ImageFolder(options.data, classes=options.classes)


def over_local_devices() -> NamedSharding:
    return NamedSharding(Mesh(np.array(jax.local_devices()), ("data",)), PartitionSpec("data"))


def default_batch_size(per_device: int, least: int) -> int:
    """Gives a size that the devices divide, with at least `least` rows in all."""
    devices = jax.local_device_count()
    return devices * max(per_device, -(-least // devices))
