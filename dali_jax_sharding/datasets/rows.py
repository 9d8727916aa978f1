"""Helpers for the results of reads: joining, measuring and hashing them."""

import hashlib
import itertools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from dali_jax_sharding.datasets.contract import Fields, HostRows, Readable, Samples, outside_load
from dali_jax_sharding.errors import DataError
from dali_jax_sharding.placement import buffers

SPOT_CHECKS = 64


def spread(size: int, count: int = SPOT_CHECKS) -> np.ndarray:
    """Picks up to `count` evenly spaced indices, the first and the last among them."""
    count = min(size, count)
    return np.array([i * (size - 1) // max(count - 1, 1) for i in range(count)], np.int64)


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def read_or_raise(dataset: Readable, indices: np.ndarray, fields: Fields) -> dict[str, HostRows]:
    """Reads outside any stream, where a bad sample is an error."""
    samples = dataset._read_samples(indices, fields, outside_load(indices))
    if samples.errors:
        row, error = min(samples.errors.items())
        name = dataset._sample_name(int(indices[row]))
        raise DataError(f"cannot read {name}: {describe(error)}") from error
    return samples.columns


def join(parts: Sequence[Samples], lengths: Sequence[int]) -> Samples:
    """Puts the results of several reads, of these lengths, one after another."""
    if len(parts) == 1:
        return parts[0]
    starts = itertools.accumulate(lengths, initial=0)
    errors = {
        start + row: error
        for start, part in zip(starts, parts, strict=False)
        for row, error in part.errors.items()
    }
    columns = {name: join_rows([part.columns[name] for part in parts]) for name in parts[0].columns}
    return Samples(columns, errors)


def join_rows(parts: Sequence[HostRows]) -> HostRows:
    """Gives one array if the parts are arrays whose rows are alike, and otherwise a list."""
    arrays = [part for part in parts if isinstance(part, np.ndarray)]
    if len(arrays) == len(parts) and len({(one.shape[1:], one.dtype) for one in arrays}) == 1:
        shape = (sum(map(len, arrays)), *arrays[0].shape[1:])
        return np.concatenate(arrays, out=buffers.aligned_empty(shape, arrays[0].dtype))
    return [row for part in parts for row in as_list(part)]


def as_list(rows: HostRows) -> list[np.ndarray]:
    """Lists the rows as arrays. Iterating would turn a row with no axes into a NumPy scalar."""
    return rows if isinstance(rows, list) else [rows[i, ...] for i in range(len(rows))]


def size_in_bytes(columns: Iterable[HostRows]) -> int:
    parts = itertools.chain.from_iterable(c if isinstance(c, list) else [c] for c in columns)
    return sum(getattr(part, "nbytes", 0) for part in parts)


def hash_rows(batches: Iterable[Mapping[str, HostRows]]) -> str:
    """Hashes names, types, shapes and values. States and caches hold this, so it cannot change."""
    hasher = hashlib.blake2b(digest_size=16)
    for batch in batches:
        for name in sorted(batch):
            rows = batch[name]
            for part in rows if isinstance(rows, list) else [rows]:
                hasher.update(f"{name} {part.dtype.name} {part.shape}".encode())
                hasher.update(part.tobytes())
    return hasher.hexdigest()
