"""Datasets that keep each field apart, so that one field is read without the others."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np

from dali_jax_sharding._util import nesting
from dali_jax_sharding._util.nesting import KeyPath
from dali_jax_sharding.datasets import values
from dali_jax_sharding.datasets.contract import (
    WHOLE,
    Field,
    Fields,
    HostRows,
    Readable,
    ReadContext,
    Samples,
)
from dali_jax_sharding.datasets.dataset import Dataset
from dali_jax_sharding.placement import buffers

_LARGE_ROW_BYTES = 2**16  # from here on, a copy costs more than handing DALI each row on its own

ColumnRead = tuple[HostRows, dict[int, Exception]]
"""Some rows of one field, and why each bad one could not be read."""


class Column(Protocol):
    """One field of every sample."""

    field: Field

    def read(self, indices: np.ndarray, wanted: Field, context: ReadContext) -> ColumnRead:
        """Reads some rows. `wanted` is `field`, with the flags that the caller has set."""


@runtime_checkable
class KnowsLengths(Protocol):
    """A column that keeps the lengths of its rows apart from their values."""

    def lengths(self) -> np.ndarray:
        """Gives the length of each sample's first axis, and -1 for a null."""


class ArrayColumn:
    """A numeric NumPy array or memory map, with a row for each sample."""

    def __init__(self, array: np.ndarray, path: KeyPath, layout: str = "") -> None:
        self._array = array
        self.field = Field(values.numeric_type(array.dtype), path, array.ndim - 1, layout)

    def read(self, indices: np.ndarray, wanted: Field, context: ReadContext) -> ColumnRead:
        array = self._array
        # `take` would first copy the whole of a strided or unaligned array.
        if not (array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative):
            return buffers.aligned_copy(array[indices], self.field.dtype), {}
        if wanted.transient and array.nbytes >= _LARGE_ROW_BYTES * len(array):
            return [array[index] for index in indices.tolist()], {}
        rows = buffers.aligned_empty((len(indices), *array.shape[1:]), array.dtype)
        return array.take(indices, axis=0, out=rows, mode="clip"), {}  # "raise" goes via a copy

    def lengths(self) -> np.ndarray:
        return np.full(len(self._array), self._array.shape[1])


@dataclasses.dataclass
class ValueColumn:
    """A field whose values are Python objects that are fetched one by one."""

    name: str
    field: Field
    fetch: Callable[[int], Any]
    name_of: Callable[[int], str]
    """Names a sample, for a warning about a fetch that does not return."""
    user_code: bool = False

    def read(self, indices: np.ndarray, wanted: Field, context: ReadContext) -> ColumnRead:
        listed = indices.tolist()

        def read_row(row: int) -> Any:
            return values.convert(self.name, self.fetch(listed[row]), wanted)

        return context.watch.each(read_row, listed, self.name_of, user_code=self.user_code)


class ColumnDataset(Dataset):
    """Reads from its columns. A subclass adds the fingerprint and the revision."""

    def __init__(self, columns: Mapping[str, Column], size: int) -> None:
        self._columns, self._size = columns, size

    def __len__(self) -> int:
        return self._stored_length()

    def _stored_length(self) -> int:
        return self._size

    def _sample_fields(self) -> Fields:
        return {name: column.field for name, column in self._columns.items()}

    def _read_samples(self, indices: np.ndarray, fields: Fields, context: ReadContext) -> Samples:
        if fields is WHOLE:
            return whole_samples(self, indices, context)
        return read_columns(self._columns, indices, fields, context)

    def _sample_lengths(self, name: str) -> np.ndarray | None:
        column = self._columns[name]
        return column.lengths() if isinstance(column, KnowsLengths) else None


def read_columns(
    columns: Mapping[str, Column], indices: np.ndarray, fields: Fields, context: ReadContext
) -> Samples:
    samples = Samples({})
    for name, field in fields.items():
        samples.columns[name], errors = columns[name].read(indices, field, context)
        samples.errors = errors | samples.errors  # a row's first fault is the one reported
    return samples


def whole_samples(dataset: Readable, indices: np.ndarray, context: ReadContext) -> Samples:
    """Answers a read of `WHOLE` for a dataset that reads field by field."""
    fields = {n: dataclasses.replace(f, as_given=True) for n, f in dataset._sample_fields().items()}
    return as_dicts(dataset._read_samples(indices, fields, context), fields, len(indices))


def as_dicts(samples: Samples, fields: Fields, count: int) -> Samples:
    """Makes one nested dict of each row. It shares no memory with the dataset."""
    columns = [(field.path, samples.columns[name]) for name, field in fields.items()]
    dicts = [
        nesting.nest((path, _own(column[row])) for path, column in columns) for row in range(count)
    ]
    # A field inside a list of dicts is read as one array. A user's code expects the list.
    lists = sorted({field.path[:depth] for field in fields.values() for depth in field.lists_at})
    return Samples(
        {"": [_with_lists(one, lists) for one in dicts] if lists else dicts}, samples.errors
    )


def _with_lists(node: Any, lists: Sequence[KeyPath]) -> Any:
    """Turns the dict of lists at each of these paths into a list of dicts."""
    if () not in lists:
        for key in {path[0] for path in lists}:
            node[key] = _with_lists(node[key], [path[1:] for path in lists if path[0] == key])
        return node
    columns = _dict_leaves(node)
    counts = [len(column) for _, column in columns if column is not None]
    if not counts:
        return None
    items = (
        nesting.nest((path, None if column is None else column[i]) for path, column in columns)
        for i in range(counts[0])
    )
    return [_with_lists(item, [path for path in lists if path]) for item in items]


def _dict_leaves(node: Any, path: KeyPath = ()) -> list[tuple[KeyPath, Any]]:
    if not isinstance(node, dict):
        return [(path, node)]
    return [leaf for key, value in node.items() for leaf in _dict_leaves(value, (*path, key))]


def _own(value: Any) -> Any:
    """Only read-only rows, of a memory map or of Arrow, can still be the dataset's memory."""
    return value.copy() if isinstance(value, np.ndarray) and not value.flags.writeable else value
