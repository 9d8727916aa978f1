"""Reads byte ranges of large files, such as the shards of a dataset."""

import functools
import mmap
import os
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from dali_jax_sharding.datasets.watch import Watch
from dali_jax_sharding.errors import DataError

_MOST_OPEN_FILES = 128


class FileStatus(NamedTuple):
    size: int
    modified_ns: int


class RangeReader(Protocol):
    """Reads from a fixed list of files. Several threads may use it at once."""

    readers: int
    """How many reads a dataset of these files should have in flight by default."""

    def read(
        self, files: np.ndarray, starts: np.ndarray, stops: np.ndarray, watch: Watch
    ) -> list[np.ndarray]:
        """Returns read-only uint8 arrays: the bytes `starts[i]:stops[i]` of file `files[i]`.

        Raises:
            DataError: if a file cannot be read, or has changed since it was listed. That is a
                fault of the dataset, and never of one sample.
        """


class MappedFiles:
    """Local files as memory maps, of which a bounded number are kept open."""

    readers = 0

    def __init__(self, paths: Sequence[str], statuses: Sequence[FileStatus]) -> None:
        self._paths, self._statuses = paths, statuses
        self._mapped = functools.lru_cache(_MOST_OPEN_FILES)(self._map)

    def _map(self, file: int) -> tuple[mmap.mmap, np.ndarray]:
        path = self._paths[file]
        try:
            with open(path, "rb") as opened:
                status = os.fstat(opened.fileno())
                if (status.st_size, status.st_mtime_ns) != self._statuses[file][:2]:
                    raise changed_error(path)
                mapping = mmap.mmap(opened.fileno(), 0, prot=mmap.PROT_READ)
        except OSError as error:
            raise DataError(f"cannot read {path}: {error}") from error
        return mapping, np.frombuffer(mapping, np.uint8)

    def whole(self, file: int) -> np.ndarray:
        """Gives a view of all of a file's bytes."""
        mapping, view = self._mapped(file)
        if mapping.size() != len(view):  # touching a page beyond the file's end would be a crash
            raise changed_error(self._paths[file])
        return view

    def read(
        self, files: np.ndarray, starts: np.ndarray, stops: np.ndarray, watch: Watch
    ) -> list[np.ndarray]:
        ranges = zip(files.tolist(), starts.tolist(), stops.tolist(), strict=True)
        return [self.whole(file)[start:stop] for file, start, stop in ranges]


def changed_error(path: str) -> DataError:
    return DataError(f"{path} has changed since the dataset was opened; open the dataset again")
