"""Reads and transforms one block after another, and deals with bad samples."""

import dataclasses
import functools
from typing import TYPE_CHECKING

import numpy as np

from dali_jax_sharding.datasets.contract import HostRows, SampleError
from dali_jax_sharding.errors import DataError
from dali_jax_sharding.indexed.program import Program
from dali_jax_sharding.order.permutation import Order
from dali_jax_sharding.placement.buffers import Rows

if TYPE_CHECKING:
    from dali_jax_sharding.dali.transform_pipeline import TransformPipeline

_STAND_IN_TRIES = 1000


@dataclasses.dataclass
class Task:
    """One block on its way through a lane."""

    indices: np.ndarray
    epoch: int
    position: int
    """The place of its first row in the epoch, which keys the random operators."""
    fields: dict[str, HostRows] = dataclasses.field(default_factory=dict)
    error: DataError | None = None
    """Held until `finish`, because a block is read before the previous one is delivered."""


def reason(fault: DataError) -> str:
    """Says why one sample failed, without naming it."""
    cause = fault.__cause__
    return f"{type(cause).__name__}: {cause}" if isinstance(fault, SampleError) else str(fault)


class Lane:
    """Takes each task through `read`, `start` and `finish`. Only reading may run ahead."""

    def __init__(
        self, program: Program, *, rows: int, threads: int, gpu: int | None = None, seed: int = 0
    ) -> None:
        self._program, self._needed, self._seed = program, program.needed, seed
        self._worker: TransformPipeline | None = None
        if program.graph.computed:
            from dali_jax_sharding.dali import transform_pipeline

            self._worker = transform_pipeline.TransformPipeline(
                program.transform,
                program.fields,
                program.graph,
                rows=rows,
                threads=threads,
                gpu=gpu,
            )

    @property
    def layouts(self) -> dict[str, str]:
        """DALI's layout of each output, once a block has been finished."""
        passed = {name: self._needed[f].layout for name, f in self._program.graph.passed.items()}
        return {**passed, **(self._worker.layouts if self._worker else {})}

    def read(self, indices: np.ndarray, epoch: int, position: int) -> Task:
        task = Task(indices, epoch, position)
        try:
            task.fields = self._program.records.read(indices, self._needed)
        except SampleError as error:
            task.error = error
        return task

    def start(self, task: Task) -> Task:
        if self._worker and not task.error:
            try:
                rows = len(task.indices)
                self._worker.submit(task.fields, rows, self._seed, task.epoch, task.position)
            except DataError as error:
                task.error = error
        return task

    def finish(self, task: Task, *, skip: bool) -> tuple[dict[str, Rows], dict[int, str]]:
        """Returns the outputs, and the reason for each row that was skipped."""
        try:
            return self._outputs(task), {}
        except DataError as error:
            if isinstance(error, SampleError) and not skip:
                raise
            failure = error
        # DALI does not say which row failed, so each is tried alone.
        bad, singles = {}, []
        for row, index in enumerate(task.indices):
            single = self.read(task.indices[row : row + 1], task.epoch, task.position + row)
            try:
                self._outputs(self.start(single))
            except DataError as fault:
                if not skip:
                    name = self._program.records.name(index)
                    raise DataError(f"cannot transform {name}: {fault}") from fault.__cause__
                bad[row], single = reason(fault), self._stand_in
            singles.append(single)
        if not skip:
            raise failure
        # Every good row keeps its position, and therefore its random numbers. None is read again.
        fields: dict[str, HostRows] = {
            name: [np.asarray(single.fields[name][0]) for single in singles]
            for name in self._needed
        }
        return self._outputs(self.start(Task(task.indices, task.epoch, task.position, fields))), bad

    def run(self, indices: np.ndarray) -> dict[str, Rows]:
        """Takes some samples through the lane, and raises if any is bad."""
        return self._outputs(self.start(self.read(indices, 0, 0)))

    def _outputs(self, task: Task) -> dict[str, Rows]:
        if task.error:
            raise task.error
        graph = self._program.graph
        computed = self._worker.collect() if self._worker else {}
        return {
            name: computed[name] if name in computed else task.fields[graph.passed[name]]
            for name in graph.names
        }

    @functools.cached_property
    def _stand_in(self) -> Task:
        """Finds a good sample to fill skipped rows: the same one, whatever the blocks are."""
        size = self._program.records.size
        tries = Order(size, 0).take(0, 0, min(size, _STAND_IN_TRIES))
        for index in tries:
            task = self.read(np.array([index]), 0, 0)
            try:
                self._outputs(self.start(task))
            except DataError as error:
                failure = error
            else:
                return task
        raise DataError(
            f"all {len(tries)} samples that were tried fail, so the transform or the whole "
            f"dataset is at fault: {failure}"
        ) from failure.__cause__

    def close(self) -> None:
        if self._worker:
            self._worker.close()
