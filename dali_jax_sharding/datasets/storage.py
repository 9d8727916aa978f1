"""Where the bytes of a dataset's files come from."""

import os
import pathlib
import stat
from collections.abc import Hashable, Sequence
from typing import BinaryIO, Protocol

import numpy as np

from dali_jax_sharding.datasets.ranges import FileStatus as FileStatus
from dali_jax_sharding.datasets.ranges import MappedFiles, RangeReader

Path = str | os.PathLike[str]

FILE_READERS = 16
"""How many files are read at once by default. They may be on a network."""


class Storage(Protocol):
    """What a format needs from the place that holds its files."""

    def list(self, folder: str) -> list[os.DirEntry[str]]:
        """Lists a folder's entries, in any order."""

    def status(self, path: str) -> FileStatus | None:
        """Describes a file. None means that there is no regular file at that path."""

    def read(self, path: str, start: int = 0, stop: int | None = None) -> bytes:
        """Reads a range of bytes, by default all. It is shorter only where the file ends."""

    def open(self, path: str) -> BinaryIO:
        """Opens a file that is too large to read at once. The result can seek."""

    def is_folder(self, path: str) -> bool: ...

    def identity(self, path: str) -> Hashable | None:
        """Gives a value that all links to one file or folder share, or None if nothing is there."""

    def ancestry(self, folder: str) -> set[Hashable]:
        """Gives the identities of a folder and of all folders above it."""

    def mappable(self, path: str) -> str | None:
        """Gives the path by which a file can be memory-mapped, or None if it cannot be."""

    def ranges(self, paths: Sequence[str], statuses: Sequence[FileStatus]) -> RangeReader:
        """Opens files, as they were when `status` described them, for reading parts of them."""


class LocalStorage:
    """The file system of this machine."""

    def list(self, folder: str) -> list[os.DirEntry[str]]:
        with os.scandir(folder) as entries:
            return list(entries)

    def status(self, path: str) -> FileStatus | None:
        try:
            status = os.stat(path)
        except (OSError, ValueError):  # a ValueError is a name that no file can have
            return None
        regular = stat.S_ISREG(status.st_mode)
        return FileStatus(status.st_size, status.st_mtime_ns) if regular else None

    def read(self, path: str, start: int = 0, stop: int | None = None) -> bytes:
        # A buffer would only slow a whole file down, but without one a range could come short.
        with open(path, "rb", buffering=0 if stop is None else -1) as file:
            if start:
                file.seek(start)
            return file.read(-1 if stop is None else stop - start)

    def open(self, path: str) -> BinaryIO:
        return open(path, "rb")

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def identity(self, path: str) -> Hashable | None:
        try:
            status = os.stat(path)
        except (OSError, ValueError):
            return None
        return status.st_dev, status.st_ino

    def ancestry(self, folder: str) -> set[Hashable]:
        real = pathlib.Path(folder).resolve()
        return {self.identity(str(one)) for one in (real, *real.parents)}

    def mappable(self, path: str) -> str | None:
        return path

    def ranges(self, paths: Sequence[str], statuses: Sequence[FileStatus]) -> RangeReader:
        return MappedFiles(paths, statuses)


LOCAL: Storage = LocalStorage()


def read_sample_file(path: str) -> np.ndarray:
    """Reads a file that is one sample's bytes. No decoder takes an empty one."""
    data = LOCAL.read(path)
    if not data:
        raise OSError(f"the file is empty: {path!r}")
    return np.frombuffer(data, np.uint8)
