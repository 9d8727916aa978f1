"""`shuffle=runs(n)`: a shuffle that keeps short runs of neighbouring samples together."""

import dataclasses
from typing import Any

import numpy as np

from dali_jax_sharding._util import arguments, hashing
from dali_jax_sharding.order.contract import Order
from dali_jax_sharding.order.permutation import Permutation, Sequential


@dataclasses.dataclass(frozen=True)
class Runs:
    """See `runs`."""

    n: int


def runs(n: int) -> Runs:
    """A value for `load`'s `shuffle` that permutes runs of about `n` neighbouring samples.

    One request to an object store then fetches a whole run. Every sample still comes exactly once,
    in an order that does not depend on the batch size, and the cuts between runs move from epoch
    to epoch. Use it only on data that was written in shuffled order.

    Examples:
        >>> import numpy as np, dali_jax_sharding as djs
        >>> ids = next(djs.load({"id": np.arange(12)}, batch_size=12, shuffle=djs.runs(4)))["id"]
        >>> (np.diff(ids.reshape(3, 4)) % 12).tolist()
        [[1, 1, 1], [1, 1, 1], [1, 1, 1]]
    """
    return Runs(arguments.integer("n", n, least=1))


class RunOrder:
    """Cuts the dataset into runs, beginning at a random sample and wrapping round at its end.

    The whole runs are permuted. The samples that are left over make one short run, which is put
    between two of the others.
    """

    def __init__(self, length: int, seed: int, n: int) -> None:
        self.length, self._seed, self._n = length, seed, n
        self._whole, self._short = divmod(length, n)
        self._runs = Permutation(self._whole, hashing.key64("runs", seed))

    def take(self, epoch: int, start: int, stop: int) -> np.ndarray:
        n, key = self._n, hashing.key64("cuts", self._seed, epoch)
        first_cut = key % self.length
        short_at = hashing.key64("short run", key) % (self._whole + 1) * n
        positions = np.arange(start, stop)
        in_short = (short_at <= positions) & (positions < short_at + self._short)
        rotated = self._whole * n + positions - short_at  # right for the short run
        others = positions[~in_short]
        if len(others):
            slots, within = np.divmod(others - self._short * (others >= short_at), n)
            chosen = self._runs.take(epoch, int(slots[0]), int(slots[-1]) + 1)
            rotated[~in_short] = chosen[slots - slots[0]] * n + within
        return (rotated + first_cut) % self.length

    def identity(self) -> dict[str, Any]:
        return {"shuffle": True, "runs": self._n}


def order_for(shuffle: bool | Runs, length: int, seed: int) -> Order:
    """Gives the order that `load`'s `shuffle` argument asks for."""
    if isinstance(shuffle, Runs):
        return RunOrder(length, seed, shuffle.n)
    return Permutation(length, seed) if shuffle else Sequential(length)
