"""`state_shardings` and `fsdp`: which sharding each leaf of a state gets."""

import dataclasses
import itertools
import math
import re
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dali_jax_sharding._util import arguments
from dali_jax_sharding.train import frameworks, trees
from dali_jax_sharding.train.trees import Keys


@dataclasses.dataclass(frozen=True)
class Fsdp:
    """See `fsdp`."""

    axis: str | tuple[str, ...]
    min_size: int

    def spec(
        self, names: Sequence[str], shape: tuple[int, ...], mesh: Mesh
    ) -> PartitionSpec | None:
        parts = _parts(self.axis, mesh, f"fsdp({self.axis!r})")
        fitting = [i for i, length in enumerate(shape) if length % parts == 0]
        if math.prod(shape) < self.min_size or not fitting:
            return None
        longest = max(fitting, key=shape.__getitem__)
        return PartitionSpec(*(self.axis if i == longest else None for i in range(len(shape))))


def fsdp(axis: str | Sequence[str], *, min_size: int = 2**14) -> Fsdp:
    """A rule that shards each large leaf over mesh `axis`, along its longest axis that divides.

    It passes over leaves with fewer than `min_size` elements, and those with no such axis.
    """
    names = axis if isinstance(axis, str) else tuple(axis)
    return Fsdp(names, arguments.integer("min_size", min_size, least=0))


@dataclasses.dataclass(frozen=True)
class _PathRule:
    pattern: re.Pattern[str]
    given: PartitionSpec

    def spec(
        self, names: Sequence[str], shape: tuple[int, ...], mesh: Mesh
    ) -> PartitionSpec | None:
        return self.given if any(map(self.pattern.search, names)) else None

    def __repr__(self) -> str:
        return f"({self.pattern.pattern!r}, {self.given})"


Rule = Fsdp | tuple[str | re.Pattern[str], PartitionSpec]


def _checked(rules: Iterable[Rule] | Fsdp) -> list[Fsdp | _PathRule]:
    checked: list[Fsdp | _PathRule] = []
    for rule in [rules] if isinstance(rules, Fsdp) else rules:
        match rule:
            case Fsdp():
                checked.append(rule)
            case (str() | re.Pattern() as pattern, PartitionSpec() as spec):
                try:
                    checked.append(_PathRule(re.compile(pattern), spec))
                except re.error as error:
                    raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
            case _:
                raise TypeError(
                    f"rules must be a list of fsdp(axis) and (path regex, PartitionSpec), got "
                    f"{rule!r} in it; logical axis names go in flax.linen.logical_axis_rules"
                )
    return checked


@dataclasses.dataclass(frozen=True)
class _Leaf:
    keys: Keys
    shape: tuple[int, ...]
    annotation: PartitionSpec | None
    in_optimizer: bool


class _Parameters:
    """Finds the parameter that an optimizer's leaf belongs to: its path ends like the leaf's."""

    def __init__(self, leaves: Sequence[_Leaf]) -> None:
        self._by_ending: dict[Keys, list[_Leaf]] = {}
        for leaf in leaves:
            # A state such as `(array, opt_state)` has no key in common with its moments.
            for start in range(len(leaf.keys) + (len(leaf.keys) == 1 or leaf.in_optimizer)):
                if leaf.shape:
                    self._by_ending.setdefault(leaf.keys[start:], []).append(leaf)

    def owner(self, leaf: _Leaf) -> _Leaf | None:
        for start in range(len(leaf.keys) + 1):
            alike = self._by_ending.get(leaf.keys[start:], [])
            if found := [one for one in alike if not one.in_optimizer]:
                break
        else:
            return None

        def distance(one: _Leaf) -> tuple[bool, int, bool, int]:
            shared = _shared_keys(one, leaf)
            return one.shape != leaf.shape, -shared, "params" not in one.keys, len(one.keys)

        nearest = min(map(distance, found))
        tied = [one for one in found if distance(one) == nearest]
        # Models side by side with their optimizers, as in a GAN, are paired in order.
        depth = _shared_keys(tied[0], leaf) + 1
        optimizers = list(dict.fromkeys(one.keys[:depth] for one in alike if one.in_optimizer))
        paired = len(optimizers) == len(tied) and leaf.keys[:depth] in optimizers
        return tied[optimizers.index(leaf.keys[:depth]) if paired else 0]


def _shared_keys(one: _Leaf, other: _Leaf) -> int:
    pairs = zip(one.keys, other.keys, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def state_shardings(state: Any, mesh: Mesh, rules: Iterable[Rule] = ()) -> Any:
    """Returns a tree like `state` with a `NamedSharding` for each array, and None for other leaves.

    A leaf follows its Flax annotation, else the first rule that matches, else it is replicated.
    An optimizer's moments follow their parameter, unless an earlier rule names them. Scalars,
    and statistics of another shape than their parameter (Adafactor's), are replicated.

    Args:
        state: a pytree of arrays or of `jax.ShapeDtypeStruct`s.
        mesh: the mesh.
        rules: `fsdp(axis)`, or `(regex, PartitionSpec)`. The regex is searched for in a leaf's
            path, such as `params/Dense_0/kernel`. A rule that matches nothing gives a warning.
    """
    return jax.tree.unflatten(jax.tree.structure(state), leaf_shardings(state, mesh, rules))


def leaf_shardings(
    state: Any, mesh: Mesh, rules: Iterable[Rule], given: Any = ()
) -> list[NamedSharding | None]:
    """Lists `state_shardings` in the order of the leaves.

    Moments whose parameter is not in `state` follow it if it is among the arrays `given`.
    """
    require_mesh(mesh)
    checked = _checked(rules)
    named = trees.named_leaves(state)
    boxes = trees.nodes_above(state, frameworks.is_box)
    optimizers = trees.nodes_above(state, frameworks.is_optimizer_state)
    leaves = [
        _Leaf(
            keys,
            np.shape(value) if trees.is_array(value) else (),
            None if box is None else frameworks.annotation(box, mesh.axis_names),
            optimizer is not None,
        )
        for (keys, value), box, optimizer in zip(named, boxes, optimizers, strict=True)
    ]
    outside = [
        _Leaf(keys, value.shape, value.sharding.spec, False)
        for keys, value in trees.named_leaves(given)
        if getattr(getattr(value, "sharding", None), "mesh", None) == mesh
    ]
    own, others = _Parameters(leaves), _Parameters(outside)
    matched: set[int] = set()
    shardings: list[NamedSharding | None] = []
    for leaf, (_, value) in zip(leaves, named, strict=True):
        if not trees.is_traceable(value):
            shardings.append(None)
            continue
        owner = own.owner(leaf) or others.owner(leaf) if leaf.in_optimizer else None
        names = [trees.join(one.keys) for one in (leaf, owner) if one]
        by_rule = [rule.spec(names, leaf.shape, mesh) for rule in checked]
        matched.update(i for i, spec in enumerate(by_rule) if spec is not None)
        choices = [leaf.annotation, owner.annotation if owner else None, *by_rule]
        spec = next((choice for choice in choices if choice is not None), PartitionSpec())
        if not leaf.shape or (leaf.in_optimizer and _is_statistic(leaf, owner, spec)):
            spec = PartitionSpec()
        _check_fit(names[0], leaf.shape, spec, mesh)
        shardings.append(NamedSharding(mesh, spec))
    for i, rule in enumerate(checked):
        if i not in matched:
            examples = [f"{trees.join(leaf.keys)} {leaf.shape}" for leaf in leaves if leaf.shape]
            warnings.warn(
                f"the rule {rule} matches no leaf; the leaves include {examples[:3]}", stacklevel=3
            )
    return shardings


def require_mesh(mesh: Any) -> None:
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, got {mesh!r:.80}")


def _is_statistic(leaf: _Leaf, owner: _Leaf | None, spec: PartitionSpec) -> bool:
    if owner:
        return owner.shape != leaf.shape
    return len(spec) > len(leaf.shape) or leaf.shape == (1,)


def _parts(entry: Any, mesh: Mesh, who: str) -> int:
    """Counts the parts that one entry of a spec cuts an axis into."""
    axes = () if entry is None else entry if isinstance(entry, tuple) else (entry,)
    for axis in axes:
        if axis not in mesh.shape:
            raise ValueError(
                f"{who} names the axis {axis!r}, but the mesh has {mesh.axis_names}; map a "
                "logical name to a mesh axis with flax.linen.logical_axis_rules"
            )
    return math.prod(mesh.shape[axis] for axis in axes)


def _check_fit(name: str, shape: tuple[int, ...], spec: PartitionSpec, mesh: Mesh) -> None:
    parts = [_parts(entry, mesh, f"the spec of {name!r}") for entry in spec]
    if len(parts) > len(shape) or any(n % p for n, p in zip(shape, parts, strict=False)):
        raise ValueError(
            f"{spec} does not divide {name!r} of shape {shape} into {tuple(parts)} parts; give "
            "that leaf another spec, or change its size"
        )
