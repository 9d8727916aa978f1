"""Where the bytes of a dataset's files come from."""

import builtins
import os
import pathlib
import stat
from collections.abc import Hashable, Iterable, Sequence
from typing import BinaryIO, Protocol

import numpy as np

from dali_jax_sharding._util import arguments
from dali_jax_sharding.datasets.ranges import FILE_READERS as FILE_READERS
from dali_jax_sharding.datasets.ranges import FileStatus as FileStatus
from dali_jax_sharding.datasets.ranges import MappedFiles, RangeReader, is_on_a_network
from dali_jax_sharding.datasets.watch import Watch

Path = str | os.PathLike[str]

FilesRead = tuple[list[np.ndarray | None], dict[int, Exception]]
"""The bytes of some files, and why each bad one could not be read, by its number from 0."""


class Entry(Protocol):
    """A file or a folder in a listing, as `os.DirEntry` describes it."""

    @property
    def name(self) -> str: ...

    @property
    def path(self) -> str: ...

    def is_dir(self) -> bool: ...

    def is_file(self) -> bool: ...

    def is_symlink(self) -> bool: ...


class Storage(Protocol):
    """What a format needs from the place that holds its files. `paths.storage_for` gives one."""

    remote: bool
    """Every question takes a round trip, so ask many at once with `look_up` and `list_ahead`."""

    def readers(self, example: str) -> int:
        """Says how many files a dataset should read at once by default, given one of its paths."""

    def path_of(self, given: str) -> str:
        """Gives the absolute path for what a user wrote. It is safe to show and to store."""

    def look_up(self, paths: Iterable[str]) -> None:
        """Prepares for `status` to be asked about each of these."""

    def list_ahead(self, folders: Iterable[str]) -> None:
        """Prepares for each of these to be listed."""

    def forget(self) -> None:
        """Frees what has been looked up and listed. Later answers are fresh."""

    def list(self, folder: str) -> Sequence[Entry]:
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

    def read_files(
        self, paths: builtins.list[str], statuses: np.ndarray, watch: Watch
    ) -> FilesRead:
        """Reads files that are one sample each.

        `statuses` has a row with each file's `FileStatus`, whose time is 0 if it is not known. A
        remote storage fills those rows in, and raises if any other file has changed or is gone.
        """


class LocalStorage:
    """The file system of this machine."""

    remote = False

    def readers(self, example: str) -> int:
        # Reading from a local disk is mostly copying, so more threads than cores only slow it.
        on_a_disk = min(max(arguments.usable_cores(), 2), FILE_READERS)
        return FILE_READERS if is_on_a_network(example) else on_a_disk

    def path_of(self, given: str) -> str:
        return os.path.abspath(given)

    def look_up(self, paths: Iterable[str]) -> None:
        pass

    def list_ahead(self, folders: Iterable[str]) -> None:
        pass

    def forget(self) -> None:
        pass

    def list(self, folder: str) -> Sequence[Entry]:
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

    def read_files(
        self, paths: builtins.list[str], statuses: np.ndarray, watch: Watch
    ) -> FilesRead:
        sizes = statuses[:, 0].tolist()
        return watch.each(
            lambda row: read_sample_file(paths[row], sizes[row]),
            range(len(paths)),
            paths.__getitem__,
            user_code=False,
        )


LOCAL: Storage = LocalStorage()


def read_sample_file(path: str, size: int = 0) -> np.ndarray:
    """Reads a local file that is one sample's bytes. `size` is what it probably has."""
    data = b""
    if size > 0:
        # This takes three system calls, where a file object takes seven. Each gives up the GIL.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            data = os.read(descriptor, size + 1)
        finally:
            os.close(descriptor)
    if not data or len(data) != size:
        data = LOCAL.read(path)
    if not data:
        raise empty_error(path)
    return np.frombuffer(data, np.uint8)


def empty_error(path: str) -> OSError:
    """No decoder takes an empty file."""
    return OSError(f"the file is empty: {path!r}")
