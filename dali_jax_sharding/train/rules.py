"""The rules that choose a leaf's sharding: `fsdp(axis)`, and `(regex, PartitionSpec)`."""

import dataclasses
import math
import re
from collections.abc import Iterable, Sequence

from jax.sharding import Mesh, PartitionSpec

from dali_jax_sharding._util import arguments
from dali_jax_sharding.train import specs
from dali_jax_sharding.train.specs import Shape


@dataclasses.dataclass(frozen=True)
class Fsdp:
    """The rule that `fsdp` returns."""

    axis: str | tuple[str, ...]
    min_size: int
    combine: bool = False

    def matches(self, names: Sequence[str], shape: Shape) -> bool:
        """Says whether the rule is meant for a leaf with these paths and this shape."""
        return bool(shape) and math.prod(shape) >= self.min_size

    def spec(self, shape: Shape, mesh: Mesh) -> PartitionSpec | None:
        """Returns the spec for a leaf that matches, or None if no dimension divides."""
        return specs.add_axes(PartitionSpec(), self.axis, shape, mesh)

    def __repr__(self) -> str:
        return f"fsdp({self.axis!r}, min_size={self.min_size}{', combine=True' * self.combine})"


def fsdp(axis: str | Sequence[str], *, min_size: int = 2**14, combine: bool = False) -> Fsdp:
    """Makes a rule that shards each large leaf, for fully sharded data parallelism.

    A leaf is split along the longest of its dimensions that the mesh axis divides evenly. A leaf
    with no such dimension is left to later rules, and gives a warning if none of them matches.

    Args:
        axis: the mesh axis to shard over, or several.
        min_size: leaves with fewer elements do not match.
        combine: also adds the axis to leaves that an annotation or an *earlier* rule has sharded,
            as tensor parallelism does. It takes a free dimension, or if none divides, splits a
            sharded one further. A leaf that an earlier rule replicates stays replicated.

    Examples:
        >>> import jax, numpy as np, dali_jax_sharding as djs
        >>> from jax.sharding import Mesh, PartitionSpec as P
        >>> mesh = Mesh(np.reshape(jax.devices(), (4, 2)), ("data", "model"))
        >>> params = {"w": np.zeros((64, 512)), "b": np.zeros(512)}
        >>> shardings = djs.state_shardings(params, mesh, [djs.fsdp("data")])
        >>> shardings["w"].spec == P(None, "data"), shardings["b"].spec == P()
        (True, True)
        >>> rules = [("w", P(None, "model")), djs.fsdp("data", combine=True)]
        >>> djs.state_shardings(params, mesh, rules)["w"].spec == P("data", "model")
        True
    """
    if not isinstance(combine, bool):
        raise TypeError(f"combine must be True or False, got {combine!r:.80}")
    names = axis if isinstance(axis, str) else tuple(axis)
    return Fsdp(names, arguments.integer("min_size", min_size, least=0), combine)


@dataclasses.dataclass(frozen=True)
class PathRule:
    """A `(regex, PartitionSpec)` rule, with the same methods as `Fsdp`."""

    pattern: re.Pattern[str]
    given: PartitionSpec

    def matches(self, names: Sequence[str], shape: Shape) -> bool:
        return any(map(self.pattern.search, names))

    def spec(self, shape: Shape, mesh: Mesh) -> PartitionSpec | None:
        return self.given

    def __repr__(self) -> str:
        return f"({self.pattern.pattern!r}, {self.given})"


Rule = Fsdp | tuple[str | re.Pattern[str], PartitionSpec]


def parse_rules(rules: Iterable[Rule] | Fsdp, mesh: Mesh) -> list[Fsdp | PathRule]:
    checked: list[Fsdp | PathRule] = []
    for rule in [rules] if isinstance(rules, Fsdp) else rules:
        match rule:
            case Fsdp():
                specs.count_parts(rule.axis, mesh, f"fsdp({rule.axis!r})")  # the mesh must have it
                checked.append(rule)
            case (str() | re.Pattern() as pattern, PartitionSpec() as spec):
                try:
                    checked.append(PathRule(re.compile(pattern), spec))
                except re.error as error:
                    raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
            case _:
                raise TypeError(
                    f"rules must be a list of fsdp(axis) and (path regex, PartitionSpec), got "
                    f"{rule!r} in it; logical axis names go in flax.linen.logical_axis_rules"
                )
    return checked
