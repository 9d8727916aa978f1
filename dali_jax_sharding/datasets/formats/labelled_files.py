"""What `ImageFolder` and `Manifest` share: a list of files, each with a label."""

import array
import hashlib
import os
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np

from dali_jax_sharding.datasets.columns import whole_samples
from dali_jax_sharding.datasets.contract import (
    WHOLE,
    Field,
    Fields,
    Fingerprint,
    ReadContext,
    Samples,
    Traits,
)
from dali_jax_sharding.datasets.dataset import Dataset
from dali_jax_sharding.datasets.storage import FILE_READERS, FileStatus, read_sample_file
from dali_jax_sharding.placement import buffers


class Listing:
    """Collects files, with the hashes that later tell whether they have changed."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.contents = hashlib.blake2b(digest_size=16)
        self.times = array.array("q")

    def add(self, name: str, status: FileStatus | None) -> None:
        """Adds a file by its path below the root. A missing file has no status."""
        self.names.append(name)
        self.contents.update(b"%b\0%d\0" % (os.fsencode(name), status.size if status else -1))
        self.times.append(status.modified_ns if status else 0)


class LabelledFiles(Dataset):
    """A dataset with the fields `"data"`, a file's bytes, and `"label"`, an int32 scalar."""

    def __init__(self, root: str, listing: Listing, labels: Any) -> None:
        self._root, self._names = root, listing.names
        self._labels = np.asarray(labels, "<i4")
        contents = listing.contents.copy()
        contents.update(self._labels.tobytes())
        # Copying a dataset to another host keeps its names, sizes and labels, but not its times.
        self._fingerprint = contents.hexdigest()
        contents.update(listing.times)
        self._revision = contents.hexdigest()

    def __len__(self) -> int:
        return len(self._names)

    def _stored_length(self) -> int:
        return len(self._names)

    def _sample_name(self, index: int) -> str:
        return os.path.join(self._root, self._names[index])

    def _sample_fields(self) -> Fields:
        return {
            "data": Field(np.dtype(np.uint8), ("data",), 1),
            "label": Field(np.dtype(np.int32), ("label",), 0),
        }

    def _read_samples(self, indices: np.ndarray, fields: Fields, context: ReadContext) -> Samples:
        if fields is WHOLE:
            return whole_samples(self, indices, context)
        samples = Samples({})
        if "data" in fields:
            listed = indices.tolist()
            samples.columns["data"], samples.errors = context.watch.each(
                lambda row: read_sample_file(self._sample_name(listed[row])),
                listed,
                self._sample_name,
                user_code=False,
            )
        if "label" in fields:
            samples.columns["label"] = buffers.aligned_copy(self._labels[indices])
        return samples

    def _state_fingerprint(self) -> Fingerprint:
        return Fingerprint(self._fingerprint)

    def _cache_revision(self, fields: Fields) -> str:
        return self._revision

    def _dataset_traits(self) -> Traits:
        return Traits(readers=FILE_READERS)

    def _origin_in_repr(self) -> str:
        return f" in {self._root!r}"


def class_name(text: str) -> str:
    """Composes accents, which macOS stores apart from their letters."""
    return unicodedata.normalize("NFC", text)


def class_list(classes: Iterable[str]) -> list[str]:
    """Checks a `classes` argument."""
    listed = list(classes) if isinstance(classes, Iterable) else []
    if isinstance(classes, str | set) or not listed or not all(isinstance(c, str) for c in listed):
        raise TypeError(f"classes must be a list of names, in label order; got {classes!r:.200}")
    names = [class_name(name) for name in listed]
    if len(set(names)) < len(names):
        raise ValueError("classes has a name twice; list each class once")
    return names
