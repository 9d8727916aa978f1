"""Picks the `Records` for a dataset, and reads files and arrays a batch at a time."""

import itertools
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from dali_jax_sharding._util import arguments
from dali_jax_sharding.datasets.contract import (
    Field,
    HostRows,
    Records,
    hash_rows,
    numeric_type,
    spread,
)
from dali_jax_sharding.datasets.formats.cache_files import Cache, Ragged
from dali_jax_sharding.datasets.formats.labelled_files import LabelledFiles
from dali_jax_sharding.datasets.items import Items, Lists
from dali_jax_sharding.placement import buffers

_LARGE_ROW_BYTES = 2**16  # from here on, a copy costs more than handing DALI each row on its own


def as_records(dataset: Any) -> Records:
    records: Records
    if getattr(type(dataset), "__getitem__", None) is LabelledFiles.__getitem__:
        records = _Files(dataset)
    elif isinstance(dataset, Cache):
        records = _Stored(dataset)
    elif isinstance(dataset, Mapping):
        records = _from_columns(dataset)
    elif isinstance(dataset, str | bytes | np.ndarray) or not (
        hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    ):
        raise TypeError(
            "dataset must be an ImageFolder(root), a Manifest(path), a dict of arrays, or have "
            f"__len__ and a __getitem__ that returns a dict; got {dataset!r:.80}"
        )
    else:
        records = Items(dataset.__getitem__, len(dataset), getattr(dataset, "_fingerprint", ""))
    if not records.size:
        raise ValueError("the dataset is empty")
    return records


def _from_columns(given: Mapping[str, Any]) -> Records:
    lengths = {}
    for name, column in given.items():
        sized = hasattr(column, "__len__") and getattr(column, "shape", None) != ()
        if not isinstance(name, str) or not sized or isinstance(column, str | Mapping):
            raise TypeError(f"field {name!r} must be named by a string and have one row per sample")
        lengths[name] = len(column)
    if len(set(lengths.values())) != 1:
        raise ValueError(f"the dataset needs fields that are equally long, got {lengths}")
    # `asarray` also makes a pandas column go by position instead of by its own index.
    columns = {
        name: np.asarray(c) if isinstance(c, np.ndarray | jax.Array) or hasattr(c, "iloc") else c
        for name, c in given.items()
    }
    if all(isinstance(c, np.ndarray) and c.dtype != object for c in columns.values()):
        return _Columns(columns)
    return Lists(columns, max(lengths.values()))


class _Files(Records):
    def __init__(self, files: LabelledFiles) -> None:
        self._files, self.size = files, len(files)
        self._readers = min(8, arguments.usable_cores() // 2)

    def fields(self, candidates: Iterable[int] = (), enough: int = 0) -> dict[str, Field]:
        return {"data": Field(np.dtype(np.uint8)), "label": Field(np.dtype(np.int32))}

    def read(self, indices: np.ndarray, fields: Mapping[str, Field]) -> dict[str, HostRows]:
        rows: dict[str, HostRows] = {}
        if "data" in fields:
            rows["data"] = self._contents(indices)
        if "label" in fields:
            rows["label"] = buffers.aligned_copy(self._files._labels[indices])
        return rows

    def _contents(self, indices: np.ndarray) -> list[np.ndarray]:
        if self._readers < 2:
            return self._each(self._files._bytes, indices.tolist())
        with ThreadPoolExecutor(self._readers, "djs-read") as pool:  # hides a network's latency
            parts = pool.map(
                lambda part: self._each(self._files._bytes, part.tolist()),
                np.array_split(indices, self._readers),
            )
            return list(itertools.chain.from_iterable(parts))

    def fingerprint(self) -> str:
        return self._files._fingerprint

    def revision(self, fields: Mapping[str, Field]) -> str:
        return self._files._revision

    def name(self, index: int) -> str:
        return self._files._path(index)


class _Columns(Records):
    def __init__(self, columns: Mapping[str, np.ndarray | Ragged]) -> None:
        self._columns, self.size = columns, len(next(iter(columns.values())))

    def fields(self, candidates: Iterable[int] = (), enough: int = 0) -> dict[str, Field]:
        return {name: Field(numeric_type(column.dtype)) for name, column in self._columns.items()}

    def read(self, indices: np.ndarray, fields: Mapping[str, Field]) -> dict[str, HostRows]:
        return {name: self._gather(name, indices, field) for name, field in fields.items()}

    def _gather(self, name: str, indices: np.ndarray, field: Field) -> HostRows:
        column = self._columns[name]
        if isinstance(column, Ragged):
            return [column[index] for index in indices.tolist()]
        # `take` would first copy the whole of a strided or unaligned column.
        if not (column.flags.c_contiguous and column.flags.aligned and column.dtype.isnative):
            return buffers.aligned_copy(column[indices], field.dtype)
        if field.transient and column.nbytes >= _LARGE_ROW_BYTES * self.size:
            return [column[index] for index in indices.tolist()]
        rows = buffers.aligned_empty((len(indices), *column.shape[1:]), column.dtype)
        return column.take(indices, axis=0, out=rows, mode="clip")  # "raise" goes via a copy

    def fingerprint(self) -> str:
        numeric = {name: field for name, field in self.fields().items() if field.dtype is not None}
        return hash_rows([self.read(spread(self.size), numeric)])

    def revision(self, fields: Mapping[str, Field]) -> str:
        parts = (np.arange(at, min(at + 256, self.size)) for at in range(0, self.size, 256))
        return hash_rows(self.read(part, fields) for part in parts)


class _Stored(_Columns):
    def __init__(self, cache: Cache) -> None:
        super().__init__(cache._columns)
        self._cache = cache

    def fields(self, candidates: Iterable[int] = (), enough: int = 0) -> dict[str, Field]:
        layouts = self._cache._layouts
        return {name: Field(c.dtype, layouts[name]) for name, c in self._columns.items()}

    def fingerprint(self) -> str:
        return self._cache._fingerprint

    def revision(self, fields: Mapping[str, Field]) -> str:
        return self._cache._revision
