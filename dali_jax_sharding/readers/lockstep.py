"""Runs a process's pipelines side by side, and follows them from epoch to epoch."""

import dataclasses
from collections.abc import Mapping, Sequence

from dali_jax_sharding.dali import private
from dali_jax_sharding.dali.pipelines import Pipeline
from dali_jax_sharding.dali.reader_pipeline import ReaderPipeline
from dali_jax_sharding.errors import DataError, MisfitError
from dali_jax_sharding.placement.buffers import Rows
from dali_jax_sharding.readers.schedule import Cursor, Schedule

Checkpoints = tuple[bytes, ...]


class Lockstep:
    """Takes one batch from every pipeline at each step.

    An epoch ends where the schedule says, or with no schedule when the sources raise
    `StopIteration`. Sources that end with an epoch are started again for the next.

    Args:
        pipelines: the built pipeline of each local block, in the order of the blocks.
        schedule: where epochs end, if that is known.
        epoch: the first epoch's number, where a saved state knows it better than the pipelines.
    """

    def __init__(
        self, pipelines: Mapping[int, Pipeline], schedule: Schedule | None, epoch: int | None
    ) -> None:
        self._running = {block: ReaderPipeline(one) for block, one in pipelines.items()}
        self._schedule = schedule
        self.cursor = self._first_cursor()
        """The next step."""
        if epoch is not None:
            self.cursor = dataclasses.replace(self.cursor, epoch=epoch)

    @property
    def pipelines(self) -> list[Pipeline]:
        return [one.pipeline for one in self._running.values()]

    def _first_cursor(self) -> Cursor:
        """Finds where the pipelines stand: at the start, or where their checkpoints put them."""
        reached = set(map(private.progress, self.pipelines))
        if len(reached) > 1:
            raise ValueError(
                "the pipelines were restored to different steps; give each its own checkpoint "
                "from one call of checkpoints()"
            )
        epoch, pulls = reached.pop()
        # A checkpoint may be from just after a source's last batch. Only calling it can tell.
        if pulls and any(map(private.sources, self.pipelines)) and self._restart_if_ended():
            return Cursor(epoch + 1)
        return self._schedule.seek(epoch, pulls) if self._schedule else Cursor(epoch, pulls)

    def step(self) -> list[list[Rows]]:
        """Returns the outputs of each pipeline, and moves the cursor on."""
        cursor = self.cursor
        for _ in range(cursor.skip):
            self._pull()
            if self._restart_if_ended():
                break
        blocks = self._pull()
        if self._schedule is None:
            ended = self._restart_if_ended()
            self.cursor = Cursor(cursor.epoch + ended, 0 if ended else cursor.step + 1)
        else:
            self.cursor = self._schedule.after(cursor)
            if self.cursor.step == 0 and self._restart_if_ended():
                self.cursor = Cursor(cursor.epoch + 1)
        return blocks

    def checkpoints(self) -> Checkpoints:
        """Returns checkpoints from which new pipelines continue at the cursor."""
        return tuple([one.checkpoint() for one in self.pipelines])

    def close(self) -> None:
        self._running.clear()

    def _ended(self) -> list[int]:
        """Lists the blocks whose source has ended, and whose batches have all been taken."""
        for one in self._running.values():
            one.start()
        return [block for block, one in self._running.items() if one.ended]

    def _restart_if_ended(self) -> bool:
        if len(self._ended()) < len(self._running):
            return False
        for one in self._running.values():
            one.restart()
        return True

    def _pull(self) -> list[list[Rows]]:
        if ended := self._ended():
            raise self._ended_early(ended)
        blocks = []
        for block, one in self._running.items():
            try:
                blocks.append(one.pull())
            except Exception as error:
                raise DataError(
                    f"the pipeline of block {block} failed: {private.reason(error)}"
                ) from error
        return blocks

    def _ended_early(self, ended: Sequence[int]) -> DataError:
        cursor = self.cursor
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
