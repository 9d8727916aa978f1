"""The order of a mixture: which source each position draws from, and which of its samples.

stream position   `epoch * size + position`. The stream runs on from one epoch into the next
rank              how many earlier positions of the stream have drawn from the same source

The sources are the leaves of a binary tree. Each fork deals the positions that reach it to its two
branches, as evenly as their weights allow: of its first n, the left one gets `round(n * share)`.
That is a closed formula, so any position is found without the ones before it.

Rounding puts a branch at most 1/2 off, and a fork passes its own error on in proportion to the
weights. The tree is Huffman's, in which the weights on the way to the root grow at least as the
Fibonacci numbers do. So a source is never more than (1 + 1 + 1/2 + 1/3 + 1/5 + ...) / 2, which is
below 1.7, from its share of any prefix of the stream.
"""

import dataclasses
import heapq
import itertools
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np

from dali_jax_sharding._util import hashing
from dali_jax_sharding.order.repeated import Repeated
from dali_jax_sharding.order.runs import Runs, order_for

_ONE = 2**64  # shares are in fixed point, so that NumPy's uint64 arithmetic on them is exact
_TINY = 64
_SOURCES_SHOWN = 10


@dataclasses.dataclass(frozen=True)
class Blend:
    """All that the order needs to know of a mixture."""

    lengths: tuple[int, ...]
    shares: tuple[float, ...]
    """The weights, divided by their sum."""
    size: int
    """The rows of an epoch."""

    def __str__(self) -> str:
        lines = [
            f"  source {i}: {100 * share:.3g}% of the rows, "
            f"{share * self.size / max(length, 1):.3g} passes an epoch over its {length:,} samples"
            for i, (length, share) in enumerate(zip(self.lengths, self.shares, strict=True))
        ]
        if len(lines) > _SOURCES_SHOWN + 1:
            lines[_SOURCES_SHOWN:] = [f"  and {len(lines) - _SOURCES_SHOWN:,} more"]
        return "\n".join(lines)


@dataclasses.dataclass(frozen=True)
class _Fork:
    left: "_Fork | int"
    right: "_Fork | int"
    """A branch is another fork, or the number of a source."""
    left_share: int


def _tree(shares: tuple[float, ...]) -> _Fork | int:
    """Joins the two lightest branches until one is left. Ties go by the order of creation."""
    heap: list[tuple[Fraction, int, _Fork | int]]
    heap = sorted((Fraction(share), i, i) for i, share in enumerate(shares) if share)
    created = itertools.count(len(shares))
    while len(heap) > 1:
        (light, _, left), (heavy, _, right) = heapq.heappop(heap), heapq.heappop(heap)
        fork = _Fork(left, right, round(light / (light + heavy) * _ONE))
        heapq.heappush(heap, (light + heavy, next(created), fork))
    return heap[0][2]


def _deal(root: _Fork | int, first: int, count: int) -> Iterator[tuple[int, int, np.ndarray]]:
    """Deals `count` stream positions from `first` on.

    For each source that gets any, it yields its number, its first rank, and which of the positions
    it gets, counted from 0.
    """
    pending = [(root, first, np.arange(count))]
    while pending:
        node, rank, places = pending.pop()
        if not len(places):
            continue
        if isinstance(node, int):
            yield node, rank, places
            continue
        left_rank, fraction = divmod(rank * node.left_share + _ONE // 2, _ONE)
        # A position goes left if adding the share once more carries into the whole part.
        share = np.uint64(node.left_share)
        left = np.arange(len(places), dtype=np.uint64) * share + np.uint64(fraction) > ~share
        pending += [
            (node.left, left_rank, places[left]),
            (node.right, rank - left_rank, places[~left]),
        ]


class MixtureOrder:
    """Gives indices into the sources laid end to end. Each source is gone through pass by pass."""

    def __init__(self, blend: Blend, shuffle: bool | Runs, seed: int) -> None:
        self.length, self._blend, self._shuffle = blend.size, blend, shuffle
        self._root = _tree(blend.shares)
        self._starts = [0, *itertools.accumulate(blend.lengths)]
        self._seeds = [hashing.key64("source", seed, i) for i in range(len(blend.lengths))]
        self._passes = [
            Repeated(order_for(shuffle, length, own_seed), length)
            for length, own_seed in zip(blend.lengths, self._seeds, strict=True)
        ]
        # Python's cost for each source outweighs a batch's arithmetic, so compute many batches.
        self._window_length = max(8192, 128 * len(blend.lengths))
        self._window = (0, np.empty(0, np.int64))  # its first stream position, and its indices

    def take(self, epoch: int, start: int, stop: int) -> np.ndarray:
        start, stop = epoch * self.length + start, epoch * self.length + stop
        first, indices = self._window
        if start < first or stop > first + len(indices):
            first, indices = start, np.empty(max(stop - start, self._window_length), np.int64)
            for source, rank, places in _deal(self._root, first, len(indices)):
                indices[places] = self._starts[source] + self._samples(source, rank, len(places))
            self._window = first, indices
        return indices[start - first : stop - first]

    def _samples(self, source: int, rank: int, count: int) -> np.ndarray:
        length, shuffle = self._blend.lengths[source], self._shuffle
        if not shuffle:
            return (rank + np.arange(count)) % length
        if length > (min(shuffle.n, _TINY) if isinstance(shuffle, Runs) else _TINY):
            return self._passes[source].take(0, rank, rank + count)
        # A tiny source may make thousands of passes here, so they are shuffled all at once.
        first, skipped = divmod(rank, length)
        ranks = np.arange(first * length, (first - (skipped + count) // -length) * length)
        hashes = hashing.mix64(ranks, self._seeds[source]).reshape(-1, length)
        return np.argsort(hashes, axis=1).ravel()[skipped : skipped + count]

    def identity(self) -> dict[str, Any]:
        return {**order_for(self._shuffle, 1, 0).identity(), "weights": list(self._blend.shares)}
