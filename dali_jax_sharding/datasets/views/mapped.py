"""A dataset with a user's function applied to each sample."""

import collections
import dataclasses
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from dali_jax_sharding._util import hashing
from dali_jax_sharding.datasets.contract import WHOLE, Fields, ReadContext, Sample, Traits
from dali_jax_sharding.datasets.dataset import Dataset
from dali_jax_sharding.datasets.samplewise import SampleWise
from dali_jax_sharding.datasets.views.view import View


class Mapped(View, SampleWise):
    """The result of `map` or `random_map`."""

    def __init__(self, parent: Dataset, fn: Callable[..., Any], *, random: bool) -> None:
        if not callable(fn):
            raise TypeError(f"map and random_map need a function, got {fn!r:.80}")
        super().__init__(parent)
        self._fn, self._random = fn, random
        below = parent._dataset_traits()
        self._traits = dataclasses.replace(
            below,
            readers=max(below.readers, 1),
            mapped=True,
            random_maps=below.random_maps + random,
        )
        self._usual_keys: frozenset[str] | None = None

    def _sample_getter(self, indices: np.ndarray, context: ReadContext) -> Callable[[int], Any]:
        below = self._parent._read_samples(indices, WHOLE, context)
        samples = below.columns[""]
        # The count of random maps so far tells stacked ones apart. This key is a stored format.
        key = hashing.key64("random_map", context.seed, context.epoch, self._traits.random_maps)

        def get(row: int) -> Any:
            if row in below.errors:
                raise below.errors[row]
            if not self._random:
                return self._fn(samples[row])
            bits = np.random.PCG64([key % 2**32, key >> 32, int(context.positions[row])])
            return self._fn(samples[row], np.random.Generator(bits))

        return get

    def _probes(self, wants_more: Callable[[], bool]) -> Iterator[Sample]:
        """Also notes which keys most of the samples have. One with other keys is a bad sample."""
        seen: collections.Counter[frozenset[str]] = collections.Counter()
        for sample in super()._probes(wants_more):
            seen[frozenset(sample)] += 1
            self._usual_keys = seen.most_common(1)[0][0]
            yield sample

    def _find_fields(self, typed: Collection[str] = ()) -> Fields:
        fields = super()._find_fields(typed)
        return {
            n: field for n, field in fields.items() if field.path[0] in (self._usual_keys or ())
        }

    def _check_sample(self, sample: Any) -> None:
        super()._check_sample(sample)
        if self._usual_keys is not None and sample.keys() != self._usual_keys:
            raise ValueError(
                f"the map changes its fields: it returns {sorted(map(str, sample))} here, and "
                f"{sorted(self._usual_keys)} for other samples; return the same for all"
            )

    def _not_a_dict(self, sample: Any) -> TypeError:
        return TypeError(f"a map must return a dict of named fields, or None; got {sample!r:.80}")

    def _recipe(self) -> str:
        return "random_map" if self._random else "map"

    def _cache_revision(self, fields: Fields) -> str:
        return self._parent._cache_revision(WHOLE)

    def _dataset_traits(self) -> Traits:
        return self._traits
