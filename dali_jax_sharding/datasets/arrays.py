"""A dataset of equally long NumPy arrays, read a batch at a time."""

from collections.abc import Iterable, Mapping

import numpy as np

from dali_jax_sharding.datasets import rows
from dali_jax_sharding.datasets.contract import (
    Field,
    Fields,
    Fingerprint,
    HostRows,
    Readable,
    ReadContext,
    Samples,
)
from dali_jax_sharding.datasets.items import numeric_type
from dali_jax_sharding.placement import buffers

_LARGE_ROW_BYTES = 2**16  # from here on, a copy costs more than handing DALI each row on its own


def gather(column: np.ndarray, indices: np.ndarray, field: Field) -> HostRows:
    """Takes some rows of an array, into memory that JAX can use with no further copy."""
    # `take` would first copy the whole of a strided or unaligned column.
    if not (column.flags.c_contiguous and column.flags.aligned and column.dtype.isnative):
        return buffers.aligned_copy(column[indices], field.dtype)
    if field.transient and column.nbytes >= _LARGE_ROW_BYTES * len(column):
        return [column[index] for index in indices.tolist()]
    taken = buffers.aligned_empty((len(indices), *column.shape[1:]), column.dtype)
    return column.take(indices, axis=0, out=taken, mode="clip")  # "raise" goes via a copy


class Arrays(Readable):
    def __init__(self, columns: Mapping[str, np.ndarray]) -> None:
        self._columns = columns

    def __len__(self) -> int:
        return len(next(iter(self._columns.values())))

    def _sample_fields(self, candidates: Iterable[int] = (), enough: int = 0) -> Fields:
        return {name: Field(numeric_type(column.dtype)) for name, column in self._columns.items()}

    def _read_samples(self, indices: np.ndarray, fields: Fields, context: ReadContext) -> Samples:
        return Samples(
            {name: gather(self._columns[name], indices, fields[name]) for name in fields}
        )

    def _state_fingerprint(self) -> Fingerprint:
        numeric = {name: f for name, f in self._sample_fields().items() if f.dtype is not None}
        return Fingerprint(
            rows.hash_rows([rows.read_or_raise(self, rows.spread(len(self)), numeric)])
        )

    def _cache_revision(self, fields: Fields) -> str:
        parts = (np.arange(at, min(at + 256, len(self))) for at in range(0, len(self), 256))
        return rows.hash_rows(rows.read_or_raise(self, part, fields) for part in parts)
