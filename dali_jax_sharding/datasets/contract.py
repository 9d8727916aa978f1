"""The contract that every dataset implements, and the values that pass through it."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from dali_jax_sharding.datasets.watch import Watch

HostRows = np.ndarray | list[Any]
"""One field of several samples: one array with a row for each, or a list of their values."""


@dataclasses.dataclass(frozen=True)
class Field:
    """What is known of one field, in every sample."""

    dtype: np.dtype | None
    """None where the field is not numeric."""
    layout: str = ""
    """DALI's names for the axes, such as "HWC", if they are known."""
    ndim: int | None = None
    """The rank of a sample, where the dataset does not guarantee one."""
    transient: bool = False
    """Set by the caller of a read: the rows are not kept, so they may be views of the dataset."""


Fields = Mapping[str, Field]


@dataclasses.dataclass(frozen=True)
class ReadContext:
    """Where in the stream a read takes place. Random draws depend on this and on nothing else."""

    seed: int
    epoch: int
    positions: np.ndarray
    """The place in the epoch of each row that is read."""
    watch: Watch = dataclasses.field(default_factory=Watch)

    def of_rows(self, rows: np.ndarray | slice) -> "ReadContext":
        """Gives the context for reading only some of the rows."""
        return ReadContext(self.seed, self.epoch, self.positions[rows], self.watch)


def outside_load(indices: np.ndarray) -> ReadContext:
    """Gives the context of a read that is in no stream: seed 0, epoch 0, and sample i at i."""
    return ReadContext(0, 0, indices)


@dataclasses.dataclass
class Samples:
    """The result of a read."""

    columns: dict[str, HostRows]
    """The rows of each field. What stands in a bad row means nothing."""
    errors: dict[int, Exception] = dataclasses.field(default_factory=dict)
    """Why each bad row could not be read, by its number from 0 in this read."""


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """Identifies the data in a saved state. It is equal for a copy on another host."""

    contents: str | None
    """A hash of the data, or None where only the length is known."""


@dataclasses.dataclass(frozen=True)
class Traits:
    """What the engine needs to know of a dataset besides its samples."""

    readers: int = 0
    """How many reads should be in flight by default. 0 is for data in memory, which never waits."""


class Readable:
    """A dataset as the library sees it: anything whose samples can be read by index.

    The methods begin with an underscore because they are not for users, and they have long names
    because users subclass datasets and must not override one by accident. The whole library calls
    them.
    """

    def __len__(self) -> int:
        raise NotImplementedError

    def _sample_fields(self, candidates: Iterable[int] = (), enough: int = 0) -> Fields:
        """Lists the fields. If that takes samples, it reads `enough` good ones of `candidates`."""
        raise NotImplementedError

    def _read_samples(self, indices: np.ndarray, fields: Fields, context: ReadContext) -> Samples:
        """Reads some fields of some samples, into memory that nothing will write to.

        A sample that cannot be read is reported in the result, and the others are still read. An
        exception means that the dataset as a whole has failed. Several threads may call this at
        once.
        """
        raise NotImplementedError

    def _sample_name(self, index: int) -> str:
        """Gives what errors and warnings call a sample."""
        return f"sample {index}"

    def _state_fingerprint(self) -> Fingerprint:
        raise NotImplementedError

    def _cache_revision(self, fields: Fields) -> str:
        """Identifies the data for a cache, where a missed change is worse than a false one."""
        raise NotImplementedError

    def _dataset_traits(self) -> Traits:
        return Traits()
