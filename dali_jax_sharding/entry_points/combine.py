"""The functions that make one dataset of several."""

from collections.abc import Iterable, Mapping

from dali_jax_sharding.datasets.dataset import Dataset
from dali_jax_sharding.datasets.sources.convert import Source, as_dataset
from dali_jax_sharding.datasets.views.concat import Concatenation


def concat(datasets: Iterable[Source]) -> Dataset:
    """Gives the samples of several datasets, one dataset after another.

    They must have the same fields, of the same types and ranks, and the same `classes`.

    Example:
        >>> import dali_jax_sharding as djs
        >>> djs.concat([{"x": [1, 2]}, {"x": [3]}]).column("x").tolist()
        [1, 2, 3]
    """
    if isinstance(datasets, Dataset | Mapping | str) or not isinstance(datasets, Iterable):
        raise TypeError(f"concat takes a list of datasets, got {datasets!r:.80}")
    parts = [as_dataset(one) for one in datasets]
    if not parts:
        raise ValueError("concat needs at least one dataset")
    return Concatenation(parts)
