"""Turns what a user passes as a dataset into one that implements the contract."""

from collections.abc import Mapping
from typing import Any, Protocol

import jax
import numpy as np

from dali_jax_sharding.datasets.arrays import Arrays
from dali_jax_sharding.datasets.contract import Readable
from dali_jax_sharding.datasets.items import Items, Lists


class Indexable(Protocol):
    """Any object with a length whose samples are found by index."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


Source = Indexable | Mapping[str, Any]
"""What `load` and `cache` take as a dataset."""


def readable(source: Source) -> Readable:
    dataset: Readable
    # A subclass that overrides `__getitem__` is the user's code, which is never bypassed.
    if isinstance(source, Readable) and source.__getitem__.__module__.startswith("dali_jax_sh"):
        dataset = source
    elif isinstance(source, Mapping):
        dataset = _from_columns(source)
    elif isinstance(source, str | bytes | np.ndarray) or not (
        hasattr(source, "__len__") and hasattr(source, "__getitem__")
    ):
        raise TypeError(
            "dataset must be an ImageFolder(root), a Manifest(path), a dict of arrays, or have "
            f"__len__ and a __getitem__ that returns a dict; got {source!r:.80}"
        )
    else:
        dataset = Items(source.__getitem__, len(source), getattr(source, "_fingerprint", ""))
    if not len(dataset):
        raise ValueError("the dataset is empty")
    return dataset


def _from_columns(given: Mapping[str, Any]) -> Readable:
    lengths = {}
    for name, column in given.items():
        sized = hasattr(column, "__len__") and getattr(column, "shape", None) != ()
        if not isinstance(name, str) or not sized or isinstance(column, str | Mapping):
            raise TypeError(f"field {name!r} must be named by a string and have one row per sample")
        lengths[name] = len(column)
    if len(set(lengths.values())) != 1:
        raise ValueError(f"the dataset needs fields that are equally long, got {lengths}")
    # `asarray` also makes a pandas column go by position instead of by its own index.
    columns = {
        name: np.asarray(c) if isinstance(c, np.ndarray | jax.Array) or hasattr(c, "iloc") else c
        for name, c in given.items()
    }
    if all(isinstance(c, np.ndarray) and c.dtype != object for c in columns.values()):
        return Arrays(columns)
    return Lists(columns, max(lengths.values()))
