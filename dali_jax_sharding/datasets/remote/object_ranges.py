"""Reads parts of objects: many at once for a dataset, or one after another as from a file."""

import io
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dali_jax_sharding.datasets.ranges import FileStatus
from dali_jax_sharding.datasets.remote.client import Client
from dali_jax_sharding.datasets.remote.event_loop import REMOTE_READERS, run_all
from dali_jax_sharding.datasets.watch import Watch

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

LARGEST_REQUEST = 8 * 2**20
"""Beyond this, several connections are faster than one."""

_LARGEST_GAP = 2**16  # fetching this much and dropping it costs less than another request
_FIRST_PIECE, _LARGEST_PIECE = 2**18, 4 * LARGEST_REQUEST
_NOTHING = np.frombuffer(b"", np.uint8)


class _Span(NamedTuple):
    """The bytes of one request."""

    file: int
    start: int
    stop: int


class ObjectRanges:
    """A `RangeReader` that fetches neighbouring ranges with one request."""

    readers, remote = REMOTE_READERS, True

    def __init__(
        self, client: Client, paths: Sequence[str], statuses: Sequence[FileStatus]
    ) -> None:
        self._client, self._paths, self._statuses = client, paths, statuses

    def read(
        self,
        files: np.ndarray,
        starts: np.ndarray,
        stops: np.ndarray,
        watch: Watch,
        samples: np.ndarray | None = None,
    ) -> list[np.ndarray]:
        spans, span_of = _join(files, starts, stops, samples)
        paths = [self._paths[span.file] for span in spans]

        async def fetch(i: int) -> np.ndarray:
            file, start, stop = spans[i]
            status = FileStatus(*map(int, self._statuses[file]))
            return await self._client.get_unchanged(paths[i], status, start, stop)

        fetched = run_all(fetch, paths, watch)
        return [
            _NOTHING if i is None else fetched[i][start - spans[i].start : stop - spans[i].start]
            for i, start, stop in zip(span_of, starts.tolist(), stops.tolist(), strict=True)
        ]


def _join(
    files: np.ndarray, starts: np.ndarray, stops: np.ndarray, samples: np.ndarray | None
) -> tuple[list[_Span], list[int | None]]:
    """Gives the spans to fetch, and the number of the one that holds each range that is not empty.

    A gap is fetched only between neighbouring samples. Any other gap, however small, holds samples
    that another batch or another process fetches.
    """
    order = np.lexsort((starts, files))
    order = order[stops[order] > starts[order]]
    gaps = np.zeros(len(order), np.int64)  # the largest that may come before each range
    if samples is not None:
        gaps[1:] = _LARGEST_GAP * (abs(np.diff(samples[order].astype(np.int64))) <= 1)
    spans: list[_Span] = []
    span_of: list[int | None] = [None] * len(files)
    columns = (one.tolist() for one in (order, files[order], starts[order], stops[order], gaps))
    for i, file, start, stop, gap in zip(*columns, strict=True):
        last = spans[-1] if spans else None
        near = last and last.file == file and start <= last.stop + gap
        if last and near and stop <= max(last.stop, last.start + LARGEST_REQUEST):
            spans[-1] = _Span(file, last.start, max(last.stop, stop))
        else:
            spans.append(_Span(file, start, stop))
        span_of[i] = len(spans) - 1
    return spans, span_of


class ObjectFile(io.RawIOBase):
    """An object as a file that can seek. It reads further ahead while it is read in order."""

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        """`read(start, stop)` fetches bytes."""
        self._read, self._size, self._position = read, size, 0
        self._piece, self._piece_start = memoryview(b""), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(f"cannot seek to {position}")
        self._position = position
        return position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        target, position, held = memoryview(buffer).cast("B"), self._position, len(self._piece)
        if position >= self._size:
            return 0
        if not 0 <= position - self._piece_start < held:
            # A short jump forward, as over a member of a tar, still counts as reading in order.
            in_order = 0 <= position - self._piece_start - held <= _FIRST_PIECE * 4
            ahead = min(4 * held, _LARGEST_PIECE) if in_order else 0
            stop = position + max(ahead, _FIRST_PIECE, len(target))
            self._piece, self._piece_start = memoryview(self._read(position, stop)), position
        found = self._piece[position - self._piece_start :][: len(target)]
        target[: len(found)] = found
        self._position += len(found)
        return len(found)

    def readall(self) -> bytes:
        rest = self._read(self._position, self._size)
        self._position += len(rest)
        return rest
