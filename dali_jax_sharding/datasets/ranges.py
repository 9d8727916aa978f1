"""Reads byte ranges of large files, such as the shards of a dataset."""

import contextlib
import dataclasses
import functools
import mmap
import os
import re
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from dali_jax_sharding.datasets.watch import Watch
from dali_jax_sharding.errors import StorageError

FILE_READERS = 16
"""How many files are read at once where each read may wait, as on a network."""

_MOST_OPEN_FILES = 128
_MOST_GAP_BYTES = 4096  # copying this much costs less than another system call
_NETWORK_FILE_SYSTEM = re.compile(
    r"nfs|cifs|smb|fuse|virtiofs|9p|lustre|gpfs|ceph|beegfs|weka|panfs"
)
_NOTHING = np.frombuffer(b"", np.uint8)


class FileStatus(NamedTuple):
    size: int
    modified_ns: int
    """Only ever compare it for equality: for an object in a store, it is a hash of the ETag."""


class RangeReader(Protocol):
    """Reads from a fixed list of files. Several threads may use it at once."""

    readers: int
    """How many reads a dataset of these files should have in flight by default."""
    remote: bool
    """What such a dataset puts in its `Traits.remote`."""

    def read(
        self,
        files: np.ndarray,
        starts: np.ndarray,
        stops: np.ndarray,
        watch: Watch,
        samples: np.ndarray | None = None,
    ) -> list[np.ndarray]:
        """Returns read-only uint8 arrays: the bytes `starts[i]:stops[i]` of file `files[i]`.

        Ranges that touch or overlap are fetched together. So are those that nearly touch, if
        `samples` gives them the same or neighbouring numbers: no other sample lies in such a gap.

        Raises:
            StorageError: if a file cannot be read, or has changed since it was listed. That is a
                fault of the dataset, and never of one sample.
        """


class MappedFiles:
    """Local files, of which few are open at once, however many there are.

    `whole` maps a file, which suits many tiny reads. `read` copies, because its results are kept
    for some batches. A view of a map would hold its file open all that time, would wait for a cold
    disk in whichever thread touched it first, and would crash the process if the file were
    rewritten meanwhile.
    """

    remote = False

    def __init__(
        self, paths: Sequence[str], statuses: Sequence[FileStatus], scattered: bool = False
    ) -> None:
        """With `scattered`, touching a page of a map does not read its neighbours from the disk."""
        self._paths, self._statuses, self._scattered = paths, statuses, scattered
        # One thread keeps a disk busy, since `read` announces its ranges, and more would only fight
        # over the GIL. On a network, even opening a file waits. A user of `whole` needs no thread.
        self.readers = FILE_READERS if paths and is_on_a_network(paths[0]) else 1

    def _require_unchanged(self, file: int, status: os.stat_result) -> None:
        if (status.st_size, status.st_mtime_ns) != self._statuses[file][:2]:
            raise changed_error(self._paths[file])

    def whole(self, file: int) -> np.ndarray:
        """Gives a view of all of a file's bytes. Copy what is needed from it at once.

        Each call checks the file, since touching a page beyond a new end would be a crash.
        """
        try:
            self._require_unchanged(file, status := os.stat(self._paths[file]))
            version = status.st_ino, status.st_size, status.st_mtime_ns
            return _mapped(self._paths[file], version, self._scattered)
        except OSError as error:
            raise StorageError(f"cannot read {self._paths[file]}: {error}") from error

    def read(
        self,
        files: np.ndarray,
        starts: np.ndarray,
        stops: np.ndarray,
        watch: Watch,
        samples: np.ndarray | None = None,
    ) -> list[np.ndarray]:
        order = np.lexsort((starts, files))
        by_file: dict[int, list[_Span]] = {}
        in_order = (one.tolist() for one in (order, files[order], starts[order], stops[order]))
        for place, file, start, stop in zip(*in_order, strict=True):
            spans = by_file.setdefault(file, [])
            if not spans or start > spans[-1].stop + _MOST_GAP_BYTES:
                spans.append(_Span(start, stop, []))
            spans[-1].stop = max(spans[-1].stop, stop)
            spans[-1].ranges.append((place, start, stop))
        found, listed = [_NOTHING] * len(files), list(by_file)

        def announce(row: int) -> None:
            """Has the kernel start reading, so that a cold disk works on all ranges at once."""
            descriptor = os.open(self._paths[listed[row]], os.O_RDONLY)
            try:
                for span in by_file[listed[row]]:
                    size = max(span.stop - span.start, 1)  # 0 would mean the rest of the file
                    os.posix_fadvise(descriptor, span.start, size, os.POSIX_FADV_WILLNEED)
            finally:
                os.close(descriptor)

        def read_file(row: int) -> None:
            file = listed[row]
            descriptor = os.open(self._paths[file], os.O_RDONLY)
            try:
                for span in by_file[file]:
                    data = _read_fully(descriptor, span.start, span.stop)
                    for place, start, stop in span.ranges:
                        found[place] = data[start - span.start : stop - span.start]
                # Checked last, so that a write during the read is noticed too.
                self._require_unchanged(file, os.fstat(descriptor))
            finally:
                os.close(descriptor)

        if self.readers == 1 and len(files) > 1:  # its failures show again in the read
            watch.each(announce, listed, self._paths.__getitem__, user_code=False)
        _, errors = watch.each(read_file, listed, self._paths.__getitem__, user_code=False)
        for row, error in errors.items():
            if isinstance(error, StorageError):
                raise error
            raise StorageError(f"cannot read {self._paths[listed[row]]}: {error}") from error
        return found


@functools.lru_cache(_MOST_OPEN_FILES)
def _mapped(path: str, version: tuple[int, int, int], scattered: bool) -> np.ndarray:
    """A map keeps its file open, so all datasets share one bound: a mixture may have hundreds."""
    with open(path, "rb") as opened:
        status = os.fstat(opened.fileno())
        if (status.st_ino, status.st_size, status.st_mtime_ns) != version:
            raise changed_error(path)
        if not status.st_size:  # an empty file cannot be mapped
            return _NOTHING
        mapping = mmap.mmap(opened.fileno(), 0, prot=mmap.PROT_READ)
    if scattered:
        mapping.madvise(mmap.MADV_RANDOM)
    return np.frombuffer(mapping, np.uint8)


@dataclasses.dataclass(slots=True)
class _Span:
    """Neighbouring ranges that one system call reads."""

    start: int
    stop: int
    ranges: list[tuple[int, int, int]]
    """Each one's place in the result, its start and its stop."""


def is_on_a_network(path: str) -> bool:
    with contextlib.suppress(OSError), open("/proc/self/mountinfo", errors="replace") as mounts:
        device = os.stat(path).st_dev
        for line in mounts:  # its third word is the device, and the one after " - " is the type
            if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                return bool(_NETWORK_FILE_SYSTEM.match(line.partition(" - ")[2]))
    return False


def _read_fully(descriptor: int, start: int, stop: int) -> np.ndarray:
    data = os.pread(descriptor, stop - start, start)
    while len(data) < stop - start:  # one call gives at most 2 GiB
        if not (more := os.pread(descriptor, stop - start - len(data), start + len(data))):
            if os.fstat(descriptor).st_size >= stop:
                raise OSError(f"a read ended at byte {start + len(data):,}, inside the file")
            break
        data += more
    return np.frombuffer(data, np.uint8)


def changed_error(path: str) -> StorageError:
    return StorageError(f"{path} has changed since the dataset was opened; open the dataset again")
