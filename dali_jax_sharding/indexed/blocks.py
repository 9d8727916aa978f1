"""Takes a block from its samples to its outputs, and finds the rows at fault when that fails."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Self

import numpy as np

from dali_jax_sharding.datasets import rows
from dali_jax_sharding.datasets.contract import HostRows, NoSample, Samples
from dali_jax_sharding.errors import DataError
from dali_jax_sharding.indexed.prepared import PreparedDataset
from dali_jax_sharding.placement.buffers import Rows
from dali_jax_sharding.placement.collate import Collate
from dali_jax_sharding.transforms.on_host import Resizer
from dali_jax_sharding.transforms.ready import ReadyTransform

if TYPE_CHECKING:
    from dali_jax_sharding.dali.transform_pipeline import TransformPipeline
    from dali_jax_sharding.indexed.ready_pipeline import ReadyPipeline

Outputs = dict[str, Rows]


@dataclasses.dataclass(frozen=True)
class Block:
    """Neighbouring rows of the stream, read but not yet transformed."""

    indices: np.ndarray
    epoch: int
    position: int
    """The place of its first row in the epoch, which keys the random operators."""
    samples: Samples

    def __len__(self) -> int:
        return len(self.indices)

    def part(self, start: int, stop: int) -> "Block":
        """Cuts out some rows. They keep their positions, and therefore their random numbers."""
        columns = {name: column[start:stop] for name, column in self.samples.columns.items()}
        errors = {r - start: e for r, e in self.samples.errors.items() if start <= r < stop}
        indices = self.indices[start:stop]
        return Block(indices, self.epoch, self.position + start, Samples(columns, errors))

    def with_rows(self, replacements: Mapping[int, "Block"]) -> "Block":
        """Puts the only row of each replacement in place of the row of that number."""
        columns: dict[str, HostRows] = {}
        for name, column in self.samples.columns.items():
            columns[name] = listed = list(rows.as_list(column))
            for row, other in replacements.items():
                listed[row] = rows.as_list(other.samples.columns[name])[0]
        errors = {row: e for row, e in self.samples.errors.items() if row not in replacements}
        return dataclasses.replace(self, samples=Samples(columns, errors))


@dataclasses.dataclass(frozen=True)
class Fault:
    """Why one row is bad."""

    stage: str
    """What failed, as a verb: "read", "transform" or "collate"."""
    reason: str
    cause: BaseException | None

    @classmethod
    def of_read(cls, error: Exception) -> Self:
        return cls("read", rows.describe(error), error)

    @property
    def absent(self) -> bool:
        """Says whether the sample is None, which is no mistake."""
        return isinstance(self.cause, NoSample)

    def error(self, sample_name: str) -> DataError:
        error = DataError(f"cannot {self.stage} {sample_name}: {self.reason}")
        error.__cause__ = self.cause
        return error


class BlockTransformer:
    """Runs the transform on one block at a time. With no operator to run, it needs no DALI."""

    def __init__(
        self,
        prepared: PreparedDataset,
        *,
        most_rows: int,
        threads: int,
        gpu: int | None = None,
        seed: int = 0,
        collate: Mapping[str, Collate] | None = None,
        resizer: Resizer | None = None,
    ) -> None:
        self._prepared, self._seed, self._collate = prepared, seed, collate or {}
        self._pipeline: TransformPipeline | ReadyPipeline | None = None
        self._started: Block | None = None
        self._start_failure: DataError | None = None
        if isinstance(prepared.transform, ReadyTransform):
            from dali_jax_sharding.indexed import ready_pipeline

            self._pipeline = ready_pipeline.ReadyPipeline(
                prepared, resizer, rows=most_rows, threads=threads, gpu=gpu
            )
        elif prepared.graph.computed:
            from dali_jax_sharding.dali import transform_pipeline

            self._pipeline = transform_pipeline.TransformPipeline(
                prepared.transform,
                prepared.fields,
                prepared.graph,
                rows=most_rows,
                threads=threads,
                gpu=gpu,
            )

    @property
    def layouts(self) -> dict[str, str]:
        """DALI's layout of each output, once a block has been transformed."""
        fields, passed = self._prepared.fields, self._prepared.graph.passed
        layouts = {output: fields[field].layout for output, field in passed.items()}
        return {**layouts, **(self._pipeline.layouts if self._pipeline else {})}

    def start(self, block: Block) -> None:
        """Sets DALI to work and returns at once. The next call must be `attempt` of this block."""
        self._started, self._start_failure = block, None
        if self._pipeline and not block.samples.errors:
            try:
                columns = block.samples.columns
                self._pipeline.submit(columns, len(block), self._seed, block.epoch, block.position)
            except DataError as error:  # it belongs to this block's step, not to the present one
                self._start_failure = error

    def attempt(self, block: Block) -> Outputs | Fault:
        """Returns the block's outputs, or why there are none, without saying which row is bad."""
        if self._started is not block:
            self.start(block)
        self._started = None
        if block.samples.errors:
            return Fault.of_read(block.samples.errors[min(block.samples.errors)])
        try:
            if self._start_failure:
                raise self._start_failure
            computed = self._pipeline.collect() if self._pipeline else {}
        except DataError as error:
            return Fault("transform", str(error), error.__cause__)
        graph, columns = self._prepared.graph, block.samples.columns
        outputs = {
            name: computed[name] if name in computed else columns[graph.passed[name]]
            for name in graph.names
        }
        for name, collate in self._collate.items():
            if problem := collate.bad_sample(name, outputs[name]):
                return Fault("collate", problem, None)
        return outputs

    def search(
        self, block: Block, result: Outputs | Fault
    ) -> Iterator[tuple[int, Outputs | Fault]]:
        """Takes a block apart, given the result of its `attempt`, until each bad row stands alone.

        It yields the first row of each piece, in order, with the piece's outputs or the fault of
        its only row. DALI does not say which row it failed on, so a piece that fails is halved.
        No sample is read again.
        """
        if not isinstance(result, Fault) or len(block) == 1:
            yield 0, result
            return
        if unread := block.samples.errors:  # these rows are known, so cut around them
            cuts = sorted({0, len(block), *unread, *(row + 1 for row in unread)})
        else:
            cuts = [0, len(block) // 2, len(block)]
        for start, stop in itertools.pairwise(cuts):
            piece = block.part(start, stop)
            for row, found in self.search(piece, self.attempt(piece)):
                yield start + row, found

    def outputs(self, block: Block) -> Outputs:
        """Returns the block's outputs, or raises a `DataError` that names its first bad sample."""
        result = self.attempt(block)
        if not isinstance(result, Fault):
            return result
        for row, found in self.search(block, result):
            if isinstance(found, Fault):
                raise found.error(self._prepared.dataset._sample_name(int(block.indices[row])))
        raise result.error("a block of samples that are each good on their own")

    def close(self) -> None:
        self._started = None
        if self._pipeline:
            self._pipeline.close()
