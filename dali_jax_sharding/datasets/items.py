"""Datasets that give one sample at a time, of types that must be inferred."""

import itertools
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from dali_jax_sharding.datasets import rows
from dali_jax_sharding.datasets.contract import (
    Field,
    Fields,
    Fingerprint,
    Readable,
    ReadContext,
    Samples,
    Traits,
)
from dali_jax_sharding.errors import DataError

_MOST_TRIES = 1000


class Items(Readable):
    """Any dataset with `__getitem__`. It is called from one thread at a time."""

    def __init__(self, get: Callable[[int], Any], size: int, own_revision: Any) -> None:
        self._get, self._size, self._own_revision = get, size, own_revision

    def __len__(self) -> int:
        return self._size

    def _dataset_traits(self) -> Traits:
        return Traits(readers=1)

    def _sample_fields(self, candidates: Iterable[int] = (), enough: int = 0) -> Fields:
        samples: list[Mapping[str, Any]] = []
        failure = None
        for index in itertools.islice(candidates, _MOST_TRIES):
            try:
                sample = self._get(index)
            except Exception as error:  # it is raised, or skipped, at its own step
                failure = failure or (index, error)
                continue
            if not isinstance(sample, Mapping) or not all(isinstance(key, str) for key in sample):
                raise TypeError(
                    f"the dataset's __getitem__ must return a dict of named fields, got "
                    f"{sample!r:.80}; wrap it in a class that does"
                )
            samples.append(sample)
            if len(samples) == enough:
                break
        if failure and not samples:
            what = f"cannot read sample {failure[0]}: {rows.describe(failure[1])}"
            raise DataError(f"no sample is readable: {what}") from failure[1]
        names = dict.fromkeys(name for sample in samples for name in sample)
        return {name: _infer([one[name] for one in samples if name in one]) for name in names}

    def _read_samples(self, indices: np.ndarray, fields: Fields, context: ReadContext) -> Samples:
        listed = indices.tolist()

        def read_row(row: int) -> list[np.ndarray]:
            sample = self._get(listed[row])
            return [_convert(name, sample[name], field) for name, field in fields.items()]

        values, errors = context.watch.each(read_row, listed, self._sample_name, user_code=True)
        return Samples(
            {name: [v and v[i] for v in values] for i, name in enumerate(fields)}, errors
        )

    def _state_fingerprint(self) -> Fingerprint:
        return Fingerprint(None)  # telling would mean reading rows of other processes

    def _cache_revision(self, fields: Fields) -> str:
        checked = rows.read_or_raise(self, rows.spread(self._size), fields)
        return f"{self._own_revision}{rows.hash_rows([checked])}"


class Lists(Items):
    """A dict with columns that are not plain arrays, such as lists of token lists."""

    def __init__(self, columns: Mapping[str, Any], size: int) -> None:
        super().__init__(lambda index: {name: c[index] for name, c in columns.items()}, size, "")
        self._columns = columns

    def _sample_fields(self, candidates: Iterable[int] = (), enough: int = 0) -> Fields:
        return {name: _infer(self._telling_values(name)) for name in self._columns}

    def _telling_values(self, name: str) -> Sequence[Any]:
        column = self._columns[name]
        values = [column[i] for i in rows.spread(self._size).tolist()]
        if isinstance(column, list | tuple):  # one float among the integers decides the type
            values += {type(v): v for v in column if isinstance(v, int | float)}.values()
        return values

    def _state_fingerprint(self) -> Fingerprint:
        arrays = {name: map(_to_array, self._telling_values(name)) for name in self._columns}
        plain = {name: [a for a in each if a.dtype != object] for name, each in arrays.items()}
        return Fingerprint(rows.hash_rows([plain]))

    def _cache_revision(self, fields: Fields) -> str:
        each = (rows.read_or_raise(self, np.array([i]), fields) for i in range(self._size))
        return rows.hash_rows(each)


def numeric_type(dtype: np.dtype) -> np.dtype | None:
    """Gives a numeric type in this machine's byte order, and None for any other type."""
    if dtype.kind in "biufc":
        return dtype.newbyteorder("=")
    return dtype if dtype.kind == "V" and jax.dtypes.issubdtype(dtype, np.number) else None


def _to_array(value: Any) -> np.ndarray:
    """Copies a value, since a dataset may reuse its buffer for the next sample."""
    if isinstance(value, bytes | bytearray):
        return np.frombuffer(bytes(value), np.uint8)
    try:
        return np.asarray(value).copy()
    except ValueError:  # nested lists of unequal lengths
        return np.array(None)


def _infer(values: Sequence[Any]) -> Field:
    """Finds the type that holds all the numeric values, and their commonest rank."""
    numeric = [array for array in map(_to_array, values) if numeric_type(array.dtype) is not None]
    if not numeric:
        return Field(None)
    typed = [array for array in numeric if array.size] or numeric  # an empty list is float64
    dtype = np.result_type(*{array.dtype for array in typed})
    return Field(numeric_type(dtype), ndim=statistics.mode(array.ndim for array in numeric))


def _convert(name: str, value: Any, field: Field) -> np.ndarray:
    array = _to_array(value)
    if array.ndim != field.ndim and numeric_type(array.dtype) is not None:
        raise ValueError(
            f"field {name!r} has {field.ndim} axes in other samples, but the shape "
            f"{array.shape} here"
        )
    if array.dtype == field.dtype:
        return array
    if numeric_type(array.dtype) is not None:
        with np.errstate(invalid="ignore", over="ignore"):
            converted = array.astype(field.dtype)
        if np.array_equal(converted, array, equal_nan=True):
            return converted
    raise TypeError(
        f"field {name!r} is {field.dtype} in other samples, but {value!r:.40} here; return the "
        "same type for every sample"
    )
