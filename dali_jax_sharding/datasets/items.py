"""Datasets that give one sample at a time, of types that must be inferred."""

import itertools
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from dali_jax_sharding.datasets.contract import (
    Field,
    HostRows,
    Records,
    SampleError,
    hash_rows,
    numeric_type,
    spread,
)
from dali_jax_sharding.errors import DataError

_MOST_TRIES = 1000


class Items(Records):
    """Any dataset with `__getitem__`. It is called from one thread at a time."""

    def __init__(self, get: Callable[[int], Any], size: int, own_revision: Any) -> None:
        self._get, self.size, self._own_revision = get, size, own_revision

    def fields(self, candidates: Iterable[int] = (), enough: int = 0) -> dict[str, Field]:
        samples: list[Mapping[str, Any]] = []
        failure = None
        for index in itertools.islice(candidates, _MOST_TRIES):
            try:
                (sample,) = self._each(self._get, [index])
            except SampleError as error:  # it is raised, or skipped, at its own step
                failure = failure or error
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
            raise DataError(f"no sample is readable: {failure}") from failure.__cause__
        names = dict.fromkeys(name for sample in samples for name in sample)
        return {name: _infer([one[name] for one in samples if name in one]) for name in names}

    def read(self, indices: np.ndarray, fields: Mapping[str, Field]) -> dict[str, HostRows]:
        def read_one(index: int) -> list[np.ndarray]:
            sample = self._get(index)
            return [_convert(name, sample[name], field) for name, field in fields.items()]

        samples = self._each(read_one, indices.tolist())
        return {name: [sample[i] for sample in samples] for i, name in enumerate(fields)}

    def fingerprint(self) -> str | None:
        return None  # telling would mean reading rows of other processes

    def revision(self, fields: Mapping[str, Field]) -> str:
        return f"{self._own_revision}{hash_rows([self.read(spread(self.size), fields)])}"


class Lists(Items):
    """A dict with columns that are not plain arrays, such as lists of token lists."""

    def __init__(self, columns: Mapping[str, Any], size: int) -> None:
        super().__init__(lambda index: {name: c[index] for name, c in columns.items()}, size, "")
        self._columns = columns

    def fields(self, candidates: Iterable[int] = (), enough: int = 0) -> dict[str, Field]:
        return {name: _infer(self._telling_values(name)) for name in self._columns}

    def _telling_values(self, name: str) -> Sequence[Any]:
        column = self._columns[name]
        values = [column[i] for i in spread(self.size).tolist()]
        if isinstance(column, list | tuple):  # one float among the integers decides the type
            values += {type(v): v for v in column if isinstance(v, int | float)}.values()
        return values

    def fingerprint(self) -> str:
        arrays = {name: map(_to_array, self._telling_values(name)) for name in self._columns}
        return hash_rows(
            [{name: [a for a in each if a.dtype != object] for name, each in arrays.items()}]
        )

    def revision(self, fields: Mapping[str, Field]) -> str:
        return hash_rows(self.read(np.array([index]), fields) for index in range(self.size))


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
