"""One way to read batches from every kind of dataset that `load` takes."""

import abc
import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from dali_jax_sharding import arguments
from dali_jax_sharding.datasets.files import LabelledFiles
from dali_jax_sharding.datasets.store import Cache, Ragged
from dali_jax_sharding.errors import DataError
from dali_jax_sharding.placement import buffers

HostRows = np.ndarray | list[np.ndarray]

_SPOT_CHECKS = 64
_PROBES = 1000
_LARGE_ROW_BYTES = 2**16  # from here on, a copy costs more than handing DALI each row on its own


@dataclasses.dataclass(frozen=True)
class Field:
    dtype: np.dtype | None
    """None where the field is not numeric."""
    layout: str = ""
    transient: bool = False
    """Only DALI reads it, so its rows may be views of the dataset."""


class SampleError(DataError):
    """One sample could not be read. The reason is the cause."""


class Records(abc.ABC):
    size: int

    @abc.abstractmethod
    def fields(self, candidates: Iterable[int]) -> dict[str, Field]:
        """Lists the fields. If samples must be read to tell, they are among `candidates`."""

    @abc.abstractmethod
    def read(self, indices: np.ndarray, fields: Mapping[str, Field]) -> dict[str, HostRows]:
        """Returns some fields of some samples, in memory that nothing will write to."""

    @abc.abstractmethod
    def fingerprint(self) -> str | None:
        """Identifies the data in a saved state. It is equal for a copy on another host."""

    @abc.abstractmethod
    def revision(self, fields: Mapping[str, Field]) -> str:
        """Identifies the data for a cache, where a missed change is worse than a false one."""

    def name(self, index: int) -> str:
        return f"sample {index}"

    def _each(self, read_one: Callable[[int], Any], indices: Sequence[int]) -> list[Any]:
        samples = []
        for index in indices:
            try:
                samples.append(read_one(index))
            except Exception as error:
                raise SampleError(
                    f"cannot read {self.name(index)}: {type(error).__name__}: {error}"
                ) from error
        return samples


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
        records = _Items(dataset.__getitem__, len(dataset), getattr(dataset, "_fingerprint", ""))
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
    return _Lists(columns, max(lengths.values()))


def _numeric(dtype: np.dtype) -> np.dtype | None:
    if dtype.kind in "biufc":
        return dtype.newbyteorder("=")
    return dtype if dtype.kind == "V" and jax.dtypes.issubdtype(dtype, np.number) else None


def _spread(size: int) -> np.ndarray:
    count = min(size, _SPOT_CHECKS)
    return np.array([i * (size - 1) // max(count - 1, 1) for i in range(count)])


def _hash(batches: Iterable[Mapping[str, HostRows]]) -> str:
    hasher = hashlib.blake2b(digest_size=16)
    for batch in batches:
        for name in sorted(batch):
            rows = batch[name]
            for part in rows if isinstance(rows, list) else [rows]:
                hasher.update(f"{name} {part.dtype.name} {part.shape}".encode())
                hasher.update(part.tobytes())
    return hasher.hexdigest()


class _Files(Records):
    def __init__(self, files: LabelledFiles) -> None:
        self._files, self.size = files, len(files)
        self._readers = min(8, arguments.usable_cores() // 2)

    def fields(self, candidates: Iterable[int]) -> dict[str, Field]:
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

    def fields(self, candidates: Iterable[int]) -> dict[str, Field]:
        return {name: Field(_numeric(column.dtype)) for name, column in self._columns.items()}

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
        numeric = {
            name: field for name, field in self.fields(()).items() if field.dtype is not None
        }
        return _hash([self.read(_spread(self.size), numeric)])

    def revision(self, fields: Mapping[str, Field]) -> str:
        parts = (np.arange(at, min(at + 256, self.size)) for at in range(0, self.size, 256))
        return _hash(self.read(part, fields) for part in parts)


class _Stored(_Columns):
    def __init__(self, cache: Cache) -> None:
        super().__init__(cache._columns)
        self._cache = cache

    def fields(self, candidates: Iterable[int]) -> dict[str, Field]:
        layouts = self._cache._layouts
        return {name: Field(c.dtype, layouts[name]) for name, c in self._columns.items()}

    def fingerprint(self) -> str:
        return self._cache._fingerprint

    def revision(self, fields: Mapping[str, Field]) -> str:
        return self._cache._revision


class _Items(Records):
    """Any dataset with `__getitem__`. It is called from one thread at a time."""

    def __init__(self, get: Callable[[int], Any], size: int, own_revision: Any) -> None:
        self._get, self.size, self._own_revision = get, size, own_revision

    def fields(self, candidates: Iterable[int]) -> dict[str, Field]:
        fields: dict[str, Field] = {}
        typed: set[str] = set()  # an empty list does not show its field's type
        failure = None
        for index in itertools.islice(candidates, _PROBES):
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
            for name in sample:
                if name not in typed:
                    fields[name] = Field(_numeric(_to_array(sample[name]).dtype))
                    if not (isinstance(sample[name], list | tuple) and not sample[name]):
                        typed.add(name)
            if len(typed) == len(fields):
                break
        if failure and not fields:
            raise DataError(f"no sample is readable: {failure}") from failure.__cause__
        return fields

    def read(self, indices: np.ndarray, fields: Mapping[str, Field]) -> dict[str, HostRows]:
        def read_one(index: int) -> list[np.ndarray]:
            sample = self._get(index)
            return [_convert(name, sample[name], field) for name, field in fields.items()]

        samples = self._each(read_one, indices.tolist())
        return {name: [sample[i] for sample in samples] for i, name in enumerate(fields)}

    def fingerprint(self) -> str | None:
        return None  # telling would mean reading rows of other processes

    def revision(self, fields: Mapping[str, Field]) -> str:
        return f"{self._own_revision}{_hash([self.read(_spread(self.size), fields)])}"


class _Lists(_Items):
    """A dict with columns that are not plain arrays, such as lists of token lists."""

    def __init__(self, columns: Mapping[str, Any], size: int) -> None:
        super().__init__(lambda index: {name: c[index] for name, c in columns.items()}, size, "")

    def revision(self, fields: Mapping[str, Field]) -> str:
        return _hash(self.read(np.array([index]), fields) for index in range(self.size))


def _to_array(value: Any) -> np.ndarray:
    """Copies a value, since a dataset may reuse its buffer for the next sample."""
    if isinstance(value, bytes | bytearray):
        return np.frombuffer(bytes(value), np.uint8)
    try:
        return np.asarray(value).copy()
    except ValueError:  # nested lists of unequal lengths
        return np.array(None)


def _convert(name: str, value: Any, field: Field) -> np.ndarray:
    array = _to_array(value)
    if array.dtype == field.dtype:
        return array
    if _numeric(array.dtype) is not None:
        with np.errstate(invalid="ignore", over="ignore"):
            converted = array.astype(field.dtype)
        if np.array_equal(converted, array, equal_nan=True):
            return converted
    raise TypeError(
        f"field {name!r} is {field.dtype} in other samples, but {value!r:.40} here; return the "
        "same type for every sample"
    )
