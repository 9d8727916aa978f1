"""Some samples of a dataset, in any order."""

from collections.abc import Sequence

import numpy as np

from dali_jax_sharding.datasets import digests
from dali_jax_sharding.datasets.contract import Fields, ReadContext, Samples
from dali_jax_sharding.datasets.dataset import Dataset
from dali_jax_sharding.datasets.views.view import View


class Subset(View):
    """Sample i is the parent's sample `chosen[i]`. A slice stays a `range`, and takes no memory."""

    def __init__(self, parent: Dataset, chosen: range | np.ndarray) -> None:
        super().__init__(parent)
        self._chosen = chosen

    def __len__(self) -> int:
        return len(self._chosen)

    def _sample_fields(self) -> Fields:
        return self._parent._sample_fields()

    def _read_samples(self, indices: np.ndarray, fields: Fields, context: ReadContext) -> Samples:
        return self._parent._read_samples(self._below(indices), fields, context)

    def _below(self, indices: np.ndarray) -> np.ndarray:
        chosen = self._chosen
        return (
            chosen.start + indices * chosen.step if isinstance(chosen, range) else chosen[indices]
        )

    def _sample_lengths(self, name: str) -> np.ndarray | None:
        lengths = self._parent._sample_lengths(name)
        return None if lengths is None else lengths[self._below(np.arange(len(self)))]

    @staticmethod
    def joined(parts: Sequence[Dataset]) -> "Subset | None":
        """Makes one subset of several that list samples of one dataset, as its groups do."""
        listed = [p for p in parts if isinstance(p, Subset) and isinstance(p._chosen, np.ndarray)]
        if len(listed) < len(parts) or len({id(part._parent) for part in listed}) != 1:
            return None
        return Subset(listed[0]._parent, np.concatenate([part._chosen for part in listed]))

    def _sample_name(self, index: int) -> str:
        return self._parent._sample_name(int(self._chosen[index]))

    def _recipe(self) -> str:
        chosen = self._chosen
        if isinstance(chosen, range):
            which = f"from {chosen.start} by {chosen.step}"
        else:
            which = digests.hash_rows([{"indices": chosen.astype("<i8", copy=False)}])
        return f"subset of {len(chosen)} in {len(self._parent)}: {which}"
