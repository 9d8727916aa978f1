"""`mix`: datasets that `load` draws from in given proportions."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from dali_jax_sharding.datasets.contract import WHOLE, Field, Fields, ReadContext, Samples, Traits
from dali_jax_sharding.datasets.dataset import Dataset
from dali_jax_sharding.datasets.views.concat import Concatenation
from dali_jax_sharding.datasets.views.view import View
from dali_jax_sharding.order.mixture import Blend
from dali_jax_sharding.placement import buffers


class Mixture(View):
    """Its samples are those of the sources laid end to end. The mixing is done by `load`'s order.

    So an index counts those samples, while the length counts the rows of an epoch.
    """

    def __init__(self, sources: Sequence[Dataset], blend: Blend, source_as: str | None) -> None:
        super().__init__(Concatenation(sources))
        self._blend, self._source_as = blend, source_as
        self._ends = np.cumsum(blend.lengths)
        taken = [[name, field.path[0]] for name, field in self._parent._sample_fields().items()]
        if any(source_as in names for names in taken):
            raise ValueError(f"there is already a field {source_as!r}; give source_as another name")

    def __len__(self) -> int:
        return self._blend.size

    def _sample_fields(self) -> Fields:
        name = self._source_as
        added = {name: Field(np.dtype(np.int32), (name,), 0)} if name else {}
        return {**self._parent._sample_fields(), **added}

    def _read_samples(self, indices: np.ndarray, fields: Fields, context: ReadContext) -> Samples:
        name = self._source_as
        if name is None or (fields is not WHOLE and name not in fields):
            return self._parent._read_samples(indices, fields, context)
        numbers = buffers.aligned_copy(np.searchsorted(self._ends, indices, side="right"), np.int32)
        if fields is WHOLE:
            samples = self._parent._read_samples(indices, WHOLE, context)
            for row, sample in enumerate(samples.columns[""]):
                if isinstance(sample, dict):
                    sample[name] = numbers[row]
            return samples
        others = {key: field for key, field in fields.items() if key != name}
        samples = self._parent._read_samples(indices, others, context)
        samples.columns[name] = numbers
        return samples

    def _recipe(self) -> str:
        return "mix" if self._source_as is None else f"mix with source_as {self._source_as!r}"

    def _dataset_traits(self) -> Traits:
        return dataclasses.replace(self._parent._dataset_traits(), blend=self._blend)
