"""What is known of a transform once it is traced, in terms that need no DALI."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from dali_jax_sharding._util.nesting import KeyPath

Transform = Callable[[dict[str, Any]], Mapping[str, Any]]


@dataclasses.dataclass(frozen=True)
class Graph:
    """What a transform reads and returns. Two traces of one transform are equal."""

    paths: Mapping[str, KeyPath]
    """Each output's dotted name, with its place in the batch."""
    passed: Mapping[str, str]
    """The outputs that are fields as they are, and never enter DALI, with those fields."""
    fed: Mapping[str, str]
    """The fields that DALI is given, with the names of their sources."""
    generators: int = 0
    """How many independent streams of random numbers its operators draw from."""
    operators: tuple[str, ...] = ()
    signature: str = ""
    """A hash of the operators, their arguments and their wiring."""
    opaque: tuple[str, ...] = ()
    """The operators that run code which the signature does not cover."""

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.paths)

    @property
    def computed(self) -> list[str]:
        """The outputs that come out of DALI."""
        return [name for name in self.names if name not in self.passed]
