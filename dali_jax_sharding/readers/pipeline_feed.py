"""The feed for pipelines that read their own data, through a reader or an `external_source`."""

import base64
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from dali_jax_sharding.dali import private
from dali_jax_sharding.dali.pipelines import Pipeline, build
from dali_jax_sharding.dali.reader_pipeline import ReaderPipeline
from dali_jax_sharding.errors import DataError, MisfitError
from dali_jax_sharding.feed import state
from dali_jax_sharding.feed.contract import Feed, LocalBatch, Position, State
from dali_jax_sharding.placement.buffers import Rows
from dali_jax_sharding.placement.layout import Layout, default_layout
from dali_jax_sharding.readers import shards
from dali_jax_sharding.readers.epochs import Epochs
from dali_jax_sharding.readers.schedule import Cursor

Checkpoints = tuple[bytes, ...]


def _output_names(output_map: object, pipelines: Sequence[Pipeline]) -> tuple[str, ...]:
    if not isinstance(output_map, list | tuple) or not all(
        isinstance(name, str) and name for name in output_map
    ):
        raise TypeError(f"output_map must be a list of names, got {output_map!r}")
    if len(set(output_map)) < len(output_map):
        raise ValueError(f"output_map has a name twice: {list(output_map)}")
    for pipeline in pipelines:
        if pipeline.num_outputs != len(output_map):
            raise ValueError(
                f"output_map has {len(output_map)} names, {list(output_map)}, but the pipeline "
                f"has {pipeline.num_outputs} outputs; name each output once"
            )
    return tuple(output_map)


@dataclasses.dataclass(frozen=True)
class Seating:
    """Which block of the global batch each of this process's pipelines fills."""

    count: int
    """The number of blocks, over all processes."""
    blocks: Sequence[int]
    """The block of each pipeline, in the order in which the pipelines are listed."""
    sized: int
    """How many pipelines the `size` argument counts the samples of."""


class PipelineFeed(Feed[Checkpoints]):
    """Pulls built pipelines in step. A position's mark is their checkpoints, in block order."""

    made_by = "pipelines"

    def __init__(
        self,
        pipelines: Sequence[Pipeline],
        output_map: Sequence[str],
        epochs: Epochs,
        layout: Layout,
        seating: Seating,
        epoch: int | None = None,
    ) -> None:
        """`epoch` numbers the first epoch, where a state knows better than the pipelines."""
        self.names = _output_names(output_map, pipelines)
        self._seats = seating.blocks
        self.blocks = layout.blocks(seating.count * pipelines[0].max_batch_size, seating.count)
        pipelines = [pipelines[self._seats.index(block)] for block in self.blocks.local]
        self._layout, self._epochs = layout, epochs
        self._readers = shards.find_readers(pipelines, epochs.reader_name)
        self._schedule = epochs.schedule(self._readers, self.blocks.rows, seating.sized)
        if self._schedule is None and len(layout.processes) > 1:
            raise ValueError(
                "the source's length is unknown, so the processes could take different numbers "
                "of steps and hang; pass reader_name or size, or use load()"
            )
        self._claims = [
            shards.claim(block, pipeline, self._readers[i] if self._readers else None)
            for i, (block, pipeline) in enumerate(zip(self.blocks.local, pipelines, strict=True))
        ]
        self._operators = [op.kind for op in private.operators(pipelines[0])]
        self._sources = [source for p in pipelines for source in private.sources(p)]
        self._fed_by_hand = any(map(private.has_iter_setup, pipelines))
        self.endless = (
            self._schedule is None
            and not self._fed_by_hand
            and all(source.endless for source in self._sources)
        )
        self._checkpointing = all(map(private.is_checkpointing, pipelines))
        self._running = [ReaderPipeline(pipeline) for pipeline in pipelines]
        self._cursor = self._first_cursor()
        if epoch is not None:
            self._cursor = dataclasses.replace(self._cursor, epoch=epoch)
        self.start = self._position()

    def _first_cursor(self) -> Cursor:
        reached = {private.progress(one.pipeline) for one in self._running}
        if len(reached) > 1:
            raise ValueError(
                "the pipelines were restored to different steps; give each its own checkpoint "
                "from one call of checkpoints()"
            )
        epoch, pulls = reached.pop()
        # A checkpoint may be from just after a source's last batch.
        if pulls and self._sources and self._restart_if_ended():
            return Cursor(epoch + 1)
        return self._schedule.seek(epoch, pulls) if self._schedule else Cursor(epoch, pulls)

    def _position(self) -> Position[Checkpoints]:
        cursor, schedule = self._cursor, self._schedule
        size = schedule.size(cursor) if schedule and self._epochs.reader_name else self._epochs.size
        mark = tuple([r.pipeline.checkpoint() for r in self._running if self._checkpointing])
        steps = schedule.steps(cursor) if schedule else None
        return Position(cursor.epoch, cursor.step, steps, size or -1, mark)

    def read(self) -> LocalBatch[Checkpoints]:
        cursor = self._cursor
        for _ in range(cursor.skip):
            self._pull()
            if self._restart_if_ended():
                break
        blocks = self._pull()
        self._check_rows(blocks)
        if self._schedule is None:
            ended = self._restart_if_ended()
            self._cursor = Cursor(cursor.epoch + ended, 0 if ended else cursor.step + 1)
        else:
            self._cursor = self._schedule.after(cursor)
            if self._cursor.step == 0 and self._restart_if_ended():
                self._cursor = Cursor(cursor.epoch + 1)
        outputs = dict(zip(self.names, zip(*blocks, strict=True), strict=True))
        return LocalBatch(outputs, self._valid(cursor), self._position())

    def _ended(self) -> list[int]:
        for one in self._running:
            one.start()
        return [b for b, r in zip(self.blocks.local, self._running, strict=True) if r.ended]

    def _restart_if_ended(self) -> bool:
        if len(self._ended()) < len(self._running):
            return False
        for one in self._running:
            one.restart()
        return True

    def _pull(self) -> list[list[Rows]]:
        if ended := self._ended():
            raise self._ended_early(ended)
        blocks = []
        for block, one in zip(self.blocks.local, self._running, strict=True):
            try:
                blocks.append(one.pull())
            except Exception as error:
                raise DataError(
                    f"the pipeline of block {block} failed: {private.reason(error)}"
                ) from error
        return blocks

    def _ended_early(self, ended: Sequence[int]) -> DataError:
        cursor = self._cursor
        if len(ended) < len(self._running):
            return DataError(
                f"the sources of blocks {list(ended)} ended after {cursor.step} steps while the "
                "others go on; give every source the same number of batches"
            )
        if cursor.step and self._schedule:
            return DataError(
                f"the sources ended after {cursor.step} of the epoch's "
                f"{self._schedule.steps(cursor)} steps; correct size, or leave it out"
            )
        return MisfitError(
            "the epoch is empty: the source gave no batch; an iterable needs cycle='raise' to "
            "start again for each epoch"
        )

    def _check_rows(self, blocks: Sequence[Sequence[Rows]]) -> None:
        may_be_short = self._layout.plain and self._schedule is None and self.blocks.count == 1
        for block, outputs in zip(self.blocks.local, blocks, strict=True):
            rows = len(outputs[0])
            if rows != self.blocks.rows and not (may_be_short and rows):
                raise DataError(
                    f"block {block} is short: it has {rows} rows, not {self.blocks.rows}; pad or "
                    "drop the source's last batch, or use load(), which pads and masks it"
                )

    def _valid(self, cursor: Cursor) -> np.ndarray | None:
        if self._schedule is None or not self._epochs.reader_name:
            return None
        real = [self._schedule.real_rows(cursor, reader.shard_id) for reader in self._readers]
        if min(real) == self.blocks.rows:
            return None
        return np.arange(self.blocks.rows) < np.array(real)[:, None]

    def identity(self) -> State:
        reader = self._readers[0].shared() if self._readers else {}
        return {
            "made_by": self.made_by,
            "dataset_size": reader.pop("dataset_size", None),
            "size": self._epochs.size,
            "batch_size": self.blocks.batch_size,
            "num_shards": self.blocks.count,
            "last_batch_policy": "drop" if self._epochs.drop else "fill",
            "last_batch_padded": self._epochs.padded,
            "reader": reader,
            "outputs": sorted(self.names),
            "operators": list(self._operators),
        }

    def claims(self) -> Any:
        return self._claims

    def check_claims(self, claims: Sequence[Any]) -> None:
        whole_job = len(self._layout.processes) == jax.process_count()
        shards.check_claims([one for each in claims for one in each], whole_job=whole_job)

    def save(self, position: Position[Checkpoints]) -> State:
        if self._fed_by_hand or not all(source.indexed for source in self._sources):
            raise ValueError(
                "this iterator cannot resume: an external_source that is an iterable, or takes "
                "no argument, would start again from its beginning; make it a function of "
                "SampleInfo, BatchInfo or the step's index, or use load()"
            )
        self._require_checkpoints()
        checkpoints = {
            str(block): base64.b64encode(checkpoint).decode()
            for block, checkpoint in zip(self.blocks.local, position.mark, strict=True)
        }
        place = {"epoch": position.epoch, "step": position.step, "checkpoints": checkpoints}
        return state.seal({**self.identity(), **place})

    def restored(self, states: Sequence[State]) -> Feed[Checkpoints]:
        raise ValueError(
            "set_state cannot rebuild pipelines that you built; save checkpoints() and pass each "
            "to a new Pipeline(checkpoint=...), or use data_iterator"
        )

    def checkpoints(self, position: Position[Checkpoints]) -> list[bytes]:
        self._require_checkpoints()
        return [position.mark[self.blocks.local.index(block)] for block in self._seats]

    def _require_checkpoints(self) -> None:
        if not self._checkpointing:
            raise ValueError(
                "this iterator cannot resume: its pipelines take no checkpoints; they need "
                "enable_checkpointing=True, and operators and an executor that support it"
            )

    def close(self) -> None:
        self._running.clear()


def layout_of_built(pipelines: Pipeline | Sequence[Pipeline], stacked: bool | None) -> Layout:
    """Lays out a user's own pipelines that came with no sharding and no devices."""
    return default_layout([private.output_gpu(one) for one in build(pipelines)], stacked)


def feed_of_built(
    pipelines: Pipeline | Sequence[Pipeline],
    output_map: Sequence[str],
    epochs: Epochs,
    layout: Layout,
) -> PipelineFeed:
    """Makes the feed for a user's own pipelines. Their `size` counts this process alone."""
    built = build(pipelines)
    count, blocks = layout.seat([private.output_gpu(one) for one in built])
    return PipelineFeed(built, output_map, epochs, layout, Seating(count, blocks, len(built)))
