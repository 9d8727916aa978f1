"""The order of `load`: a pure function of seed, epoch and position.

It is part of the saved state's format and must never change, so it uses no library's generator.
"""

import math

import numpy as np

from dali_jax_sharding._util import hashing

_WINDOW = 8192
_ROUNDS = 8


class Order:
    """Maps positions in an epoch to indices in the dataset, in constant memory."""

    def __init__(self, size: int, seed: int | None) -> None:
        """A seed of None leaves the dataset's order."""
        self._size, self._seed = size, seed
        self._window = (-1, 0, np.empty(0, np.int64))  # its epoch, first position and indices

    def take(self, epoch: int, start: int, stop: int) -> np.ndarray:
        """Returns the indices at positions `start` up to `stop`."""
        if self._seed is None:
            return np.arange(start, stop)
        cached_epoch, first, indices = self._window
        if cached_epoch != epoch or start < first or stop > first + len(indices):
            # NumPy's cost per call outweighs a batch's arithmetic, so compute many batches.
            keys = [hashing.key64("order", self._seed, epoch, i) for i in range(_ROUNDS)]
            if self._size <= _WINDOW:
                first, indices = 0, _sorted_by_hash(self._size, keys[0])
            else:
                end = min(self._size, max(stop, start + _WINDOW))
                first, indices = start, _feistel(np.arange(start, end), self._size, keys)
            self._window = epoch, first, indices
        return indices[start - first : stop - first]


def _mix(values: np.ndarray, key: int) -> np.ndarray:
    """Hashes uint64 values, with the constants of the SplitMix64 generator."""
    mixed = values * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(31))


def _sorted_by_hash(size: int, key: int) -> np.ndarray:
    """Permutes a small dataset. A Feistel network is measurably uneven on a tiny one."""
    return np.argsort(_mix(np.arange(size, dtype=np.uint64), key), kind="stable")


def _feistel(positions: np.ndarray, size: int, keys: list[int]) -> np.ndarray:
    """Permutes a square grid just large enough, again wherever that lands beyond `size`."""
    side = np.uint64(math.isqrt(size - 1) + 1)
    values = positions.astype(np.uint64)
    outside = np.arange(len(values))
    while len(outside):
        left, right = np.divmod(values[outside], side)
        for key in keys:
            left, right = right, (left + (_mix(right, key) >> np.uint64(1))) % side
        values[outside] = left * side + right
        outside = outside[values[outside] >= size]
    return values.astype(np.int64)
