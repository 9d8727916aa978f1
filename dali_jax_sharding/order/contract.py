"""The contract of an order: a pure function from an epoch and a position to a dataset's index."""

from typing import Any, Protocol

import numpy as np


class Order(Protocol):
    """Which sample stands at each position.

    An order is a stored format: a state holds only its identity and a position, so what `take`
    returns for them must never change.
    """

    @property
    def length(self) -> int | None:
        """The positions in an epoch, or None if the first epoch never ends."""

    def take(self, epoch: int, start: int, stop: int) -> np.ndarray:
        """Returns the indices at the positions from `start` up to `stop`.

        Its cost does not grow with `start` or `epoch`, which is why a job resumes at once.
        """

    def identity(self) -> dict[str, Any]:
        """Gives the keys of a saved state that tell this order from any other."""
