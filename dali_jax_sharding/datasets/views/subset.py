"""Some samples of a dataset, in any order."""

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
        chosen = self._chosen
        below = (
            chosen.start + indices * chosen.step if isinstance(chosen, range) else chosen[indices]
        )
        return self._parent._read_samples(below, fields, context)

    def _sample_name(self, index: int) -> str:
        return self._parent._sample_name(int(self._chosen[index]))

    def _recipe(self) -> str:
        chosen = self._chosen
        if isinstance(chosen, range):
            which = f"from {chosen.start} by {chosen.step}"
        else:
            which = digests.hash_rows([{"indices": chosen.astype("<i8", copy=False)}])
        return f"subset of {len(chosen)} in {len(self._parent)}: {which}"
