"""What `ImageFolder` and `Manifest` share: a list of files, each with a label."""

import array
import functools
import hashlib
import os
import unicodedata
from collections.abc import Iterable
from typing import Any, Literal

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
from dali_jax_sharding.datasets.formats.file_names import in_form
from dali_jax_sharding.datasets.storage import FilesRead, FileStatus, Storage
from dali_jax_sharding.datasets.watch import Watch
from dali_jax_sharding.placement import buffers


class Listing:
    """Files in order, with the sizes and times that later tell whether they have changed."""

    def __init__(self, storage: Storage, root: str) -> None:
        self._storage, self._prefix = storage, os.path.join(root, "")
        self.names: list[str] = []
        self._sizes = array.array("q")
        self._times = array.array("q")

    def add(self, name: str, status: FileStatus | None) -> None:
        """Adds a file by its path below the root. A missing file has no status."""
        self.names.append(name)
        self._sizes.append(status.size if status else -1)
        self._times.append(status.modified_ns if status else 0)

    def path(self, index: int) -> str:
        name = self.names[index]
        return name if name.startswith("/") else self._prefix + name

    def read(self, indices: np.ndarray, watch: Watch) -> FilesRead:
        columns = [np.frombuffer(one, np.int64)[indices] for one in (self._sizes, self._times)]
        paths = list(map(self.path, indices.tolist()))
        return self._storage.read_files(paths, np.stack(columns, axis=1), watch)

    def traits(self) -> Traits:
        return Traits(readers=self._storage.readers, remote=self._storage.remote)

    def hashes(
        self, labels: bytes = b"", form: Literal["NFC", "NFD"] | None = None
    ) -> tuple[str, str]:
        """Gives one hash for states and one for caches. Both are stored, so neither may change.

        The first covers the names, the sizes and the labels, which a copy on another host keeps.
        The second also covers the times. With `form`, the names count as if they were in it.
        """
        hasher = hashlib.blake2b(digest_size=16)
        for name, size in zip(self.names, self._sizes, strict=True):
            hasher.update(b"%b\0%d\0" % (in_form(form, name) if form else os.fsencode(name), size))
        hasher.update(labels)
        contents = hasher.hexdigest()
        hasher.update(self._times)
        return contents, hasher.hexdigest()


class LabelledFiles(Dataset):
    """A dataset with the fields `"data"`, a file's bytes, and `"label"`, an int32 scalar."""

    def __init__(self, root: str, listing: Listing, labels: Any) -> None:
        self._root, self._listed_files, self._names = root, listing, listing.names
        self._labels = np.asarray(labels, "<i4")

    @functools.cached_property
    def _fingerprint_and_revision(self) -> tuple[Fingerprint, str]:
        listing, labels = self._listed_files, self._labels.tobytes()
        contents, revision = listing.hashes(labels)
        if all(map(str.isascii, self._names)):
            return Fingerprint(contents), revision
        aliases = listing.hashes(labels, "NFC")[0], listing.hashes(labels, "NFD")[0]
        return Fingerprint(contents, aliases=aliases), revision

    @property
    def _fingerprint(self) -> str | None:
        """A cache of a subclass that has its own `__getitem__` is named after this."""
        return self._fingerprint_and_revision[0].contents

    def __len__(self) -> int:
        return len(self._names)

    def _stored_length(self) -> int:
        return len(self._names)

    def _sample_name(self, index: int) -> str:
        return self._listed_files.path(index)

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
            read = self._listed_files.read(indices, context.watch)
            samples.columns["data"], samples.errors = read
        if "label" in fields:
            samples.columns["label"] = buffers.aligned_copy(self._labels[indices])
        return samples

    def _state_fingerprint(self) -> Fingerprint:
        return self._fingerprint_and_revision[0]

    def _cache_revision(self, fields: Fields) -> str:
        return self._fingerprint_and_revision[1]

    def _dataset_traits(self) -> Traits:
        return self._listed_files.traits()

    def _origin_in_repr(self) -> str:
        return f" in {self._root!r}"


def class_name(text: str) -> str:
    """Gives a name in Unicode's NFC form, so that "é" is one class however a system stores it."""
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
