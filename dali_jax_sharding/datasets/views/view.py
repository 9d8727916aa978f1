"""What every view of one parent inherits from it."""

import functools

from dali_jax_sharding.datasets.contract import Fields, Fingerprint, Traits
from dali_jax_sharding.datasets.dataset import Dataset


class View(Dataset):
    """Has its parent's length, names and classes, unless a subclass says otherwise."""

    def __init__(self, parent: Dataset) -> None:
        self._parent = parent

    @functools.cached_property
    def classes(self) -> list[str] | None:  # type: ignore[override]
        return self._parent.classes

    def _recipe(self) -> str:
        """Describes what this view does to its parent, for a state or a cache."""
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self._parent)

    def _sample_name(self, index: int) -> str:
        return self._parent._sample_name(index)

    def _state_fingerprint(self) -> Fingerprint:
        below = self._parent._state_fingerprint()
        return Fingerprint(below.portable, below.check, (*below.recipe, self._recipe()))

    def _cache_revision(self, fields: Fields) -> str:
        # The recipe need not be in it: a cache is also named after the fingerprint.
        return self._parent._cache_revision(fields)

    def _dataset_traits(self) -> Traits:
        return self._parent._dataset_traits()
