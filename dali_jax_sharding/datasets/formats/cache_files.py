"""The files of one cache: writing them, and opening them as a dataset.

header.json   the version, the length, and each field's type and shape; written last
N.bin         field N's samples, one after another, in C order
N.index       for a ragged field: each sample's offset in elements and its shape, as int64
"""

import contextlib
import dataclasses
import json
import math
import os
import pathlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from dali_jax_sharding.datasets.arrays import gather
from dali_jax_sharding.datasets.contract import (
    Field,
    Fields,
    Fingerprint,
    HostRows,
    Readable,
    ReadContext,
    Samples,
)
from dali_jax_sharding.errors import DataError

VERSION = 1
_HEADER = "header.json"


@dataclasses.dataclass(frozen=True)
class Ragged:
    """A column whose samples differ in shape."""

    values: np.ndarray
    index: np.ndarray

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, row: int) -> np.ndarray:
        offset, *shape = self.index[row].tolist()
        return self.values[offset : offset + math.prod(shape)].reshape(shape)


class Cache(Readable):
    """The dataset that `cache` returns. `classes` is the source's, or None."""

    def __init__(self, folder: pathlib.Path) -> None:
        try:
            header = json.loads((folder / _HEADER).read_text(encoding="utf-8"))
            readable = header["version"] <= VERSION
            if readable:
                self._open(folder, header)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ValueError(
                f"the cache in {folder} is damaged ({error!r}); delete that folder to rebuild it"
            ) from error
        if not readable:
            raise ValueError(
                f"the cache in {folder} has version {header['version']}, and this release reads "
                f"up to version {VERSION}; upgrade dali_jax_sharding, or delete that folder"
            )

    def _open(self, folder: pathlib.Path, header: Mapping[str, Any]) -> None:
        self.classes: list[str] | None = header["classes"]
        self._size: int = header["size"]
        self._fingerprint: str = header["fingerprint"]
        self._revision = folder.name
        self._columns: dict[str, np.ndarray | Ragged] = {}
        self._layouts: dict[str, str] = {}
        for i, field in enumerate(header["fields"]):
            values = _map(folder / f"{i}.bin", field["dtype"], field["elements"])
            self._layouts[field["name"]] = field["layout"]
            if field["shape"] is None:
                index = _map(folder / f"{i}.index", "<i8", self._size * (1 + field["ndim"]))
                self._columns[field["name"]] = Ragged(values, index.reshape(self._size, -1))
            else:
                self._columns[field["name"]] = values.reshape(self._size, *field["shape"])

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {name: column[index] for name, column in self._columns.items()}

    def _sample_fields(self, candidates: Iterable[int] = (), enough: int = 0) -> Fields:
        return {name: Field(c.dtype, self._layouts[name]) for name, c in self._columns.items()}

    def _read_samples(self, indices: np.ndarray, fields: Fields, context: ReadContext) -> Samples:
        columns: dict[str, HostRows] = {}
        for name, field in fields.items():
            column = self._columns[name]
            if isinstance(column, Ragged):
                columns[name] = [column[index] for index in indices.tolist()]
            else:
                columns[name] = gather(column, indices, field)
        return Samples(columns)

    def _state_fingerprint(self) -> Fingerprint:
        return Fingerprint(self._fingerprint)

    def _cache_revision(self, fields: Fields) -> str:
        return self._revision


def _map(path: pathlib.Path, dtype_name: str, elements: int) -> np.ndarray:
    dtype = np.dtype(dtype_name)
    if dtype.kind not in "biufc":  # above all, never objects
        raise ValueError(f"{dtype} is not a numeric type")
    if path.stat().st_size != elements * dtype.itemsize:
        raise ValueError(f"{path.name} should have {elements * dtype.itemsize} bytes")
    return np.asarray(np.memmap(path, dtype, "r")) if elements else np.empty(0, dtype)


class _FieldWriter:
    """Appends with `write`: a full disk then raises, where a memory map would kill the process."""

    def __init__(self, stem: pathlib.Path, name: str, files: contextlib.ExitStack) -> None:
        self._name, self._index_path = name, stem.with_suffix(".index")
        self._values = files.enter_context(stem.with_suffix(".bin").open("wb"))
        self._index = files.enter_context(self._index_path.open("wb"))
        self._first: np.ndarray | None = None
        self._elements, self._ragged = 0, False

    def append(self, samples: Iterable[Any]) -> None:
        for sample in map(np.asarray, samples):
            first = self._first = sample if self._first is None else self._first
            if (sample.dtype, sample.ndim) != (first.dtype, first.ndim) or first.dtype.kind == "V":
                raise DataError(
                    f"cannot cache {self._name!r}: it needs one NumPy type and one rank, but has "
                    f"{first.dtype}{list(first.shape)} and {sample.dtype}{list(sample.shape)}"
                )
            self._ragged |= sample.shape != first.shape
            self._index.write(np.array([self._elements, *sample.shape], "<i8").tobytes())
            self._values.write(sample.tobytes())
            self._elements += sample.size

    def finish(self, layout: str) -> dict[str, Any]:
        for file in (self._values, self._index):
            file.flush()
            os.fsync(file.fileno())
        if not self._ragged:
            self._index_path.unlink()
        first = np.asarray(self._first)
        return {
            "name": self._name,
            "dtype": first.dtype.str,
            "ndim": first.ndim,
            "shape": None if self._ragged else first.shape,
            "layout": layout,
            "elements": self._elements,
        }


def write(
    folder: pathlib.Path,
    batches: Iterable[Mapping[str, Iterable[Any]]],
    layouts: Mapping[str, str],
    facts: Mapping[str, Any],
) -> None:
    """Fills an empty folder. `layouts` is read once the batches have been."""
    with contextlib.ExitStack() as files:
        writers: dict[str, _FieldWriter] = {}
        for batch in batches:
            for name, samples in batch.items():
                if name not in writers:
                    writers[name] = _FieldWriter(folder / str(len(writers)), name, files)
                writers[name].append(samples)
        fields = [writer.finish(layouts.get(name, "")) for name, writer in writers.items()]
        header = files.enter_context((folder / _HEADER).open("w", encoding="utf-8"))
        json.dump({"version": VERSION, **facts, "fields": fields}, header, indent=1)
        header.flush()
        os.fsync(header.fileno())
