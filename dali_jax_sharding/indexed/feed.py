"""The feed behind `load`: it owns the order, so any position is one step away."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dali_jax_sharding._util import arguments
from dali_jax_sharding.dali.graph import Transform
from dali_jax_sharding.datasets.adapters import as_records
from dali_jax_sharding.feed import state
from dali_jax_sharding.feed.contract import Feed, LocalBatch, Position, State
from dali_jax_sharding.indexed.lane import Lane, Task
from dali_jax_sharding.indexed.program import Program
from dali_jax_sharding.order.permutation import Order
from dali_jax_sharding.placement.geometry import Blocks
from dali_jax_sharding.placement.layout import Layout


@dataclasses.dataclass(frozen=True)
class Sampling:
    """Which samples make up each batch. A position's mark counts the epoch's samples before it."""

    size: int
    batch_size: int
    shuffle: bool
    seed: int
    drop_last: bool

    def order(self) -> Order:
        return Order(self.size, self.seed if self.shuffle else None)

    def position(self, epoch: int, offset: int) -> Position[int]:
        """An offset need not be a multiple of the batch size, which may have changed."""
        left = self.size - offset
        steps = left // self.batch_size if self.drop_last else -(-left // self.batch_size)
        if steps <= 0:
            return self.position(epoch + 1, 0)
        step = -(-offset // self.batch_size)
        return Position(epoch, step, step + steps, self.size, offset)

    def indices(self, order: Order, at: Position[int], first_row: int, rows: int) -> np.ndarray:
        """Lists the samples of some rows of a batch. Padding repeats the batch's real rows."""
        start = at.mark + first_row
        if start + rows <= self.size:
            return order.take(at.epoch, start, start + rows)
        real = order.take(at.epoch, at.mark, self.size)
        return real[np.arange(first_row, first_row + rows) % len(real)]


@dataclasses.dataclass(frozen=True)
class Job:
    """All about a `load` call that does not change as it runs."""

    program: Program
    sampling: Sampling
    blocks: Blocks
    gpus: Sequence[int | None]
    threads: int
    masked: bool
    skip: bool
    fingerprint: str | None


def plan_job(
    dataset: Any,
    transform: Transform | None,
    layout: Layout,
    *,
    batch_size: int,
    shuffle: bool,
    seed: int,
    drop_last: bool,
    masked: bool,
    on_error: str,
    num_threads: int | None,
) -> Job:
    """Checks the arguments of `load`."""
    batch_size = arguments.integer("batch_size", batch_size, least=1)
    seed = arguments.integer("seed", seed, least=0)
    threads = arguments.usable_cores() if num_threads is None else num_threads
    threads = arguments.integer("num_threads", threads, least=1)
    if on_error not in ("raise", "skip"):
        raise ValueError(f"on_error must be 'raise' or 'skip', got {on_error!r}")
    blocks = layout.blocks(batch_size, layout.bands)
    if transform is None or not any(gpu is not None for gpu in layout.gpus(blocks.count)):
        # The stream does not depend on the blocks. A pipeline runs its operators one after another,
        # so on the host the fastest is as many pipelines as threads, and no more.
        blocks = layout.blocks(batch_size, layout.merged_blocks(threads if transform else 1))
    gpus = layout.gpus(blocks.count)
    records = as_records(dataset)
    sampling = Sampling(records.size, batch_size, bool(shuffle), seed, bool(drop_last))
    if drop_last and records.size < batch_size:
        raise ValueError(
            f"every epoch would be empty: drop_last drops all {records.size} samples, which do "
            f"not fill batch_size={batch_size}; leave drop_last out"
        )
    if not masked and on_error == "skip":
        raise ValueError("mask=None would hide the rows that on_error='skip' skips; keep the mask")
    if not masked:
        _refuse_padding(sampling, 0)
    own_rows = blocks.rows * len(blocks.local)
    program = Program.plan(records, transform, _own_samples(sampling, blocks), gpus[0], own_rows)
    threads = max(1, threads // len(gpus))
    skip = on_error == "skip"
    return Job(program, sampling, blocks, gpus, threads, masked, skip, records.fingerprint())


def _refuse_padding(sampling: Sampling, offset: int) -> None:
    left = sampling.size - offset
    if not sampling.drop_last and left % sampling.batch_size:
        raise ValueError(
            f"mask=None would hide the padding that {left} samples need in batches of "
            f"{sampling.batch_size}; keep the mask, or pass drop_last=True"
        )


def _own_samples(sampling: Sampling, blocks: Blocks) -> Iterator[int]:
    """Yields the samples that this process reads in the first epoch."""
    order = sampling.order()
    for offset in range(0, sampling.size, sampling.batch_size):
        for block in blocks.local:
            at = sampling.position(0, offset)
            yield from sampling.indices(order, at, block * blocks.rows, blocks.rows).tolist()


class IndexedFeed(Feed[int]):
    def __init__(self, job: Job, epoch: int = 0, offset: int = 0) -> None:
        self._job, self._order = job, job.sampling.order()
        self.names, self.blocks = job.program.graph.names, job.blocks
        self.start = self._next = job.sampling.position(epoch, offset)
        rows, seed = job.blocks.rows, job.sampling.seed
        self._lanes = [
            Lane(job.program, rows=rows, threads=job.threads, gpu=gpu, seed=seed)
            for gpu in job.gpus
        ]
        self._running: list[Task] = []

    def read(self) -> LocalBatch[int]:
        job, at = self._job, self._next
        self._next = job.sampling.position(at.epoch, at.mark + job.blocks.batch_size)
        tasks = self._running or list(map(Lane.start, self._lanes, self._read(at)))
        # The next batch is read while DALI works on this one, and runs while this one is placed.
        upcoming = self._read(self._next) if job.program.graph.computed else []
        results, self._running = [], []
        for i, lane in enumerate(self._lanes):
            results.append(lane.finish(tasks[i], skip=job.skip))
            if upcoming:
                self._running.append(lane.start(upcoming[i]))

        valid, skipped = None, {}
        if at.mark + job.blocks.batch_size > at.size or any(bad for _, bad in results):
            firsts = np.array([task.position for task in tasks])
            valid = firsts[:, None] + np.arange(job.blocks.rows) < at.size
            for flags, task, (_, bad) in zip(valid, tasks, results, strict=True):
                for row, reason in bad.items():
                    if flags[row]:
                        skipped[job.program.records.name(task.indices[row])] = reason
                        flags[row] = False
        outputs = {name: [block[name] for block, _ in results] for name in self.names}
        return LocalBatch(outputs, valid, self._next, skipped)

    def _read(self, at: Position[int]) -> list[Task]:
        tasks, rows = [], self.blocks.rows
        for block, lane in zip(self.blocks.local, self._lanes, strict=True):
            indices = self._job.sampling.indices(self._order, at, block * rows, rows)
            tasks.append(lane.read(indices, at.epoch, at.mark + block * rows))
        return tasks

    def _stream_identity(self) -> State:
        """Lists what decides the samples at each position. The batch size does not."""
        job = self._job
        return {
            "made_by": "load",
            "dataset_size": job.sampling.size,
            "dataset_contents": job.fingerprint,
            "shuffle": job.sampling.shuffle,
            "seed": job.sampling.seed,
            "outputs": sorted(self.names),
            "operators": list(job.program.graph.operators),
        }

    def identity(self) -> State:
        job = self._job
        return {
            **self._stream_identity(),
            "batch_size": job.sampling.batch_size,
            "drop_last": job.sampling.drop_last,
            "on_error": "skip" if job.skip else "raise",
            "types": {
                name: [str(field.dtype), field.ndim] for name, field in job.program.needed.items()
            },
            "samples_delivered": self.start.mark,
        }

    def save(self, position: Position[int]) -> State:
        place = {"epoch": position.epoch, "samples_delivered": position.mark}
        return state.seal({**self._stream_identity(), **place})

    def restored(self, states: Sequence[State]) -> Feed[int]:
        saved = states[0]
        state.require_match(saved, self._stream_identity(), ("epoch", "samples_delivered"))
        if not self._job.masked:
            _refuse_padding(self._job.sampling, saved["samples_delivered"])
        return IndexedFeed(self._job, saved["epoch"], saved["samples_delivered"])

    def at_epoch(self, epoch: int) -> Feed[int]:
        return IndexedFeed(self._job, epoch)

    def checkpoints(self, position: Position[int]) -> list[bytes]:
        raise ValueError("an iterator from load() has no DALI checkpoints; use get_state()")

    def close(self) -> None:
        self._running = []
        for lane in self._lanes:
            lane.close()
