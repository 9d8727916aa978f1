"""`Dataset`: what users can do with any dataset."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, SupportsIndex, overload

import numpy as np
from numpy.typing import ArrayLike

from dali_jax_sharding.datasets import rows, selection
from dali_jax_sharding.datasets.contract import (
    WHOLE,
    NoSample,
    Readable,
    Sample,
    index_count,
    outside_load,
    refuse_mixture,
)

_FIELDS_SHOWN = 12

# The views are datasets themselves, so the methods that make one import it when they are called.


class Dataset(Readable):
    """Samples that are read by index. Every dataset of this library is one.

    A sample is a dict, possibly nested, of numbers, arrays, bytes and `str`. Subsets and maps are
    lazy views that copy no data, and keep their parent's sample names and `classes`. Use
    `as_dataset` to get one from your own data.

    Attributes:
        classes: the class names in label order, or None.

    Examples:
        >>> import numpy as np, dali_jax_sharding as djs
        >>> ds = djs.as_dataset({"x": np.arange(10), "label": np.arange(10) % 2})
        >>> ds[2:8].map(lambda sample: {"square": sample["x"] ** 2}).column("square").tolist()
        [4, 9, 16, 25, 36, 49]
        >>> train, val = ds.split([0.8, 0.2], stratify="label")
        >>> len(train), sorted(val.column("label").tolist())
        (8, [0, 1])
    """

    classes: list[str] | None = None

    @overload
    def __getitem__(self, index: int | np.integer) -> Sample: ...

    @overload
    def __getitem__(self, index: slice | Sequence[int] | np.ndarray) -> "Dataset": ...

    def __getitem__(self, index: Any) -> "Sample | Dataset | None":
        """Gives one sample; or a subset, for a slice, a list of indices, or one flag per sample."""
        from dali_jax_sharding.datasets.views.subset import Subset

        refuse_mixture(self, "indexed")
        if not hasattr(index, "__index__") or np.ndim(index):
            if overrides_getitem(self):
                # This is the subclass's `super().__getitem__`, whose result it would change.
                raise TypeError(
                    f"{type(self).__name__} has its own __getitem__, so it takes one index at a "
                    "time; take a subset with as_dataset(dataset)[...]"
                )
            return Subset(self, selection.chosen(index, len(self)))
        indices = np.array([selection.one(index, self._stored_length())])
        samples = self._read_samples(indices, WHOLE, outside_load(indices))
        if (error := samples.errors.get(0)) is None:
            return samples.columns[""][0]
        if isinstance(error, NoSample):
            return None
        error.add_note(f"The sample is {self._sample_name(int(indices[0]))}.")
        raise error

    def __iter__(self) -> Iterator[Sample]:
        # Python's default would take an IndexError from a user's function for the end.
        return (self[index] for index in range(len(self)))

    def name(self, index: SupportsIndex) -> str:
        """Gives what errors call a sample: its path, or else its number in the source."""
        return effective(self)._sample_name(selection.one(index, index_count(self)))

    def column(self, field: str) -> np.ndarray | list[Any]:
        """Reads one field of every sample, and no other field.

        Args:
            field: its name, with dots if it is nested.

        Returns:
            An array with a row for each sample, or a list if they differ in shape. Strings come
            as an array of objects, so that `ds[ds.column("part") == "train"]` works.

        Raises:
            DataError: if a sample is bad.
        """
        return rows.column(effective(self), field)

    def split(
        self, fractions: ArrayLike, *, seed: int = 0, stratify: str | None = None
    ) -> list["Dataset"]:
        """Divides the samples at random into subsets that cover the dataset, each in its order.

        The subsets are the same on every process and in every release. Adding or removing a sample
        draws them all anew, so a split that must outlive such changes belongs in a column.

        Args:
            fractions: the share of each subset. They sum to 1.
            seed: decides which samples go where.
            stratify: a field, such as "label", whose values are each divided in these shares.
        """
        from dali_jax_sharding.datasets.views.subset import Subset

        dataset = effective(self)
        refuse_mixture(dataset, "split")
        sizes = selection.part_sizes(fractions, len(dataset))
        groups = None if stratify is None else selection.group_numbers(dataset, stratify)
        return [Subset(dataset, part) for part in selection.split(sizes, seed, groups)]

    def groups(self, field: str) -> list["Dataset"]:
        """Gives one subset for each value of a field, sorted by value."""
        from dali_jax_sharding.datasets.views.subset import Subset

        dataset = effective(self)
        return [Subset(dataset, part) for part in selection.groups(dataset, field)]

    def map(self, fn: Callable[[Sample], Sample | None]) -> "Dataset":
        """Gives the dataset whose samples are `fn(sample)`, computed whenever they are read.

        `fn` gets a copy that it may change. It must return the same fields for every sample, or
        None for a sample that `load` is to mask. It must not be random: use `random_map` for that.
        """
        from dali_jax_sharding.datasets.views.mapped import Mapped

        return Mapped(effective(self), fn, random=False)

    def random_map(self, fn: Callable[[Sample, np.random.Generator], Sample | None]) -> "Dataset":
        """Like `map`, with `fn(sample, rng)`.

        The NumPy generator depends only on `load`'s seed, the epoch and the sample's position in
        it. Outside `load`, sample i draws as at seed 0, epoch 0 and position i.
        """
        from dali_jax_sharding.datasets.views.mapped import Mapped

        return Mapped(effective(self), fn, random=True)

    def __repr__(self) -> str:
        head = f"{type(self).__name__} of {len(self):,} samples{self._origin_in_repr()}"
        # Finding a subclass's fields would run its code, which may itself ask for this.
        if overrides_getitem(self):
            return f"<{head}>"
        try:
            shown = [f"{name} {field}" for name, field in self._sample_fields().items()]
        except Exception as error:
            shown = [f"fields unknown ({type(error).__name__})"]
        if len(shown) > _FIELDS_SHOWN:
            shown[_FIELDS_SHOWN:] = [f"and {len(shown) - _FIELDS_SHOWN} more"]
        blend = self._dataset_traits().blend
        return f"<{head}: {', '.join(shown)}" + (f"\n{blend}>" if blend else ">")

    def _origin_in_repr(self) -> str:
        return ""

    def _stored_length(self) -> int:
        """Counts the samples that can be read, even if a user's subclass overrides `__len__`."""
        return len(self)


def overrides_getitem(dataset: Dataset) -> bool:
    return type(dataset).__getitem__ is not Dataset.__getitem__


def effective(dataset: Dataset) -> Dataset:
    """Gives what to read. A subclass's own `__getitem__` is never bypassed."""
    from dali_jax_sharding.datasets.sources.items import Items

    return Items(dataset) if overrides_getitem(dataset) else dataset
