"""Where epochs end and which rows are padding, for pipelines that own their order.

shard   one reader's part of the dataset; shard v of S holds N*(v+1)//S - N*v//S samples
pull    one run of every pipeline; a pull is delivered as a step, or dropped
"""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Cursor:
    """The next step."""

    epoch: int = 0
    step: int = 0
    skip: int = 0
    """Pulls to drop first: the incomplete end of the previous epoch."""
    ahead: tuple[int, ...] = ()
    """Samples of this epoch that each shard gave to fill the previous one's last batch."""
    turn: int = 0
    """How far the shard sizes have rotated against `ahead`."""


@dataclasses.dataclass(frozen=True)
class Schedule:
    """`samples` in `shards`, each read `rows` at a time.

    A source that has only a `size` is one shard, read by all its pipelines together.
    """

    samples: int
    shards: int
    rows: int
    padded: bool
    sticky: bool
    drop: bool

    def shard_size(self, shard: int) -> int:
        shard %= self.shards
        return self.samples * (shard + 1) // self.shards - self.samples * shard // self.shards

    def size(self, cursor: Cursor) -> int:
        """Counts the samples that one shard gives in the cursor's epoch, as NVIDIA's `size`."""
        if self.drop:
            return self.samples // self.shards
        if self.padded:
            return _ceil(self.samples, self.shards)
        return _ceil(max(self._unread(cursor)), self.rows) * self.rows

    def steps(self, cursor: Cursor) -> int:
        size = self.size(cursor)
        return size // self.rows if self.drop else _ceil(size, self.rows)

    def real_rows(self, cursor: Cursor, shard_id: int) -> int:
        """Counts the rows of a reader's next block that belong to this epoch. They come first."""
        if self.drop:
            return self.rows
        shard = shard_id if self.sticky else shard_id + cursor.epoch
        read = min(cursor.ahead, default=0) + cursor.step * self.rows
        return max(0, min(self.rows, self.shard_size(shard) - read))

    def after(self, cursor: Cursor) -> Cursor:
        if cursor.step + 1 < self.steps(cursor):
            return Cursor(cursor.epoch, cursor.step + 1, 0, cursor.ahead, cursor.turn)
        return self._next_epoch(cursor)

    def seek(self, epoch: int, pulls: int) -> Cursor:
        """Finds the cursor `pulls` after a fresh start in `epoch`."""
        cursor = Cursor(epoch)
        while pulls >= cursor.skip + self.steps(cursor):
            pulls -= cursor.skip + self.steps(cursor)
            cursor = self._next_epoch(cursor)
        return dataclasses.replace(
            cursor, step=max(0, pulls - cursor.skip), skip=max(0, cursor.skip - pulls)
        )

    def _unread(self, cursor: Cursor) -> list[int]:
        ahead = cursor.ahead or (0,) * self.shards
        return [self.shard_size(i - cursor.turn) - read for i, read in enumerate(ahead)]

    def _next_epoch(self, cursor: Cursor) -> Cursor:
        steps = self.steps(cursor)
        if self.drop:
            # A padding reader's own epoch can be a pull longer than the shortest shard's.
            span = _ceil(self.samples, self.shards) if self.padded else self.size(cursor)
            return Cursor(cursor.epoch + 1, skip=_ceil(span, self.rows) - steps)
        if self.padded:
            return Cursor(cursor.epoch + 1)
        # The stream is continuous, and these are the boundaries that NVIDIA's iterator draws.
        ahead = tuple(steps * self.rows - unread for unread in self._unread(cursor))
        following = Cursor(cursor.epoch + 1, ahead=ahead, turn=cursor.turn + (not self.sticky))
        if self.steps(following) > 0:
            return following
        return Cursor(following.epoch, turn=following.turn + 1)


def _ceil(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)
