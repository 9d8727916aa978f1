"""Cuts an order into batches.

position   a place in an epoch of the order, counted in samples from 0
offset     the position of a batch's first row. After a change of batch size it need not be a
           multiple of the batch size
"""

import dataclasses

import numpy as np

from dali_jax_sharding.feed.contract import Position
from dali_jax_sharding.order.contract import Order


@dataclasses.dataclass(frozen=True)
class Batching:
    """Which samples make up each batch. The `mark` of a `Position` here is the batch's offset."""

    order: Order
    dataset_size: int
    batch_size: int
    drop_last: bool

    def at(self, epoch: int, offset: int) -> Position[int]:
        """Describes the batch at an offset, or the next epoch's first if none is left."""
        step = -(-offset // self.batch_size)
        if self.order.length is None:
            return Position(epoch, step, None, self.dataset_size, offset)
        left = self.order.length - offset
        steps = left // self.batch_size if self.drop_last else -(-left // self.batch_size)
        if steps <= 0:
            return self.at(epoch + 1, 0)
        return Position(epoch, step, step + steps, self.dataset_size, offset)

    def after(self, batch: Position[int]) -> Position[int]:
        return self.at(batch.epoch, batch.mark + self.batch_size)

    def real_rows(self, batch: Position[int]) -> int:
        """Counts the rows of a batch that are not padding. They come first."""
        length = self.order.length
        return self.batch_size if length is None else min(self.batch_size, length - batch.mark)

    def indices(self, batch: Position[int], first_row: int, rows: int) -> np.ndarray:
        """Lists the samples of some rows of a batch. Padding repeats the batch's real rows."""
        start, real = batch.mark + first_row, self.real_rows(batch)
        if first_row + rows <= real:
            return self.order.take(batch.epoch, start, start + rows)
        last = self.order.take(batch.epoch, batch.mark, batch.mark + real)
        return last[np.arange(first_row, first_row + rows) % real]

    def refuse_padding(self, offset: int) -> None:
        """Raises if the epoch from `offset` on ends in padding, for a stream that has no mask."""
        if self.order.length is None or self.drop_last:
            return
        left = self.order.length - offset
        if left > 0 and left % self.batch_size:
            raise ValueError(
                f"mask=None would hide the padding that {left} samples need in batches of "
                f"{self.batch_size}; keep the mask, or pass drop_last=True"
            )
