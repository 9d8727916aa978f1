"""`repeat=True`: the epochs of another order, joined into one that never ends."""

from typing import Any

import numpy as np

from dali_jax_sharding.order.contract import Order


class Repeated:
    """Pass k over the dataset has the order that epoch k would have."""

    length = None

    def __init__(self, order: Order, pass_length: int) -> None:
        self._order, self._pass_length = order, pass_length

    def take(self, epoch: int, start: int, stop: int) -> np.ndarray:
        length, parts = self._pass_length, []
        for number in range(start // length, -(-stop // length)):
            first = number * length
            parts.append(self._order.take(number, max(start - first, 0), min(stop - first, length)))
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def identity(self) -> dict[str, Any]:
        return {**self._order.identity(), "repeat": True}
