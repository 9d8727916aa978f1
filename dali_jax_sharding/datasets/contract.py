"""One way to read batches from every kind of dataset that `load` takes."""

import abc
import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from dali_jax_sharding.errors import DataError

HostRows = np.ndarray | list[np.ndarray]

_SPOT_CHECKS = 64


@dataclasses.dataclass(frozen=True)
class Field:
    dtype: np.dtype | None
    """None where the field is not numeric."""
    layout: str = ""
    ndim: int | None = None
    """The rank of a sample, where the dataset does not guarantee one."""
    transient: bool = False
    """Only DALI reads it, so its rows may be views of the dataset."""


class SampleError(DataError):
    """One sample could not be read. The reason is the cause."""


class Records(abc.ABC):
    size: int

    @abc.abstractmethod
    def fields(self, candidates: Iterable[int] = (), enough: int = 0) -> dict[str, Field]:
        """Lists the fields. If that takes samples, it reads `enough` good ones of `candidates`."""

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


def numeric_type(dtype: np.dtype) -> np.dtype | None:
    if dtype.kind in "biufc":
        return dtype.newbyteorder("=")
    return dtype if dtype.kind == "V" and jax.dtypes.issubdtype(dtype, np.number) else None


def spread(size: int) -> np.ndarray:
    count = min(size, _SPOT_CHECKS)
    return np.array([i * (size - 1) // max(count - 1, 1) for i in range(count)])


def hash_rows(batches: Iterable[Mapping[str, HostRows]]) -> str:
    hasher = hashlib.blake2b(digest_size=16)
    for batch in batches:
        for name in sorted(batch):
            rows = batch[name]
            for part in rows if isinstance(rows, list) else [rows]:
                hasher.update(f"{name} {part.dtype.name} {part.shape}".encode())
                hasher.update(part.tobytes())
    return hasher.hexdigest()
