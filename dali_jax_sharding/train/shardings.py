"""`state_shardings` and `fsdp`: which sharding each leaf of a state gets."""

import dataclasses
import itertools
import math
import re
import warnings
from collections.abc import Iterable, Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dali_jax_sharding._util import arguments
from dali_jax_sharding.train import frameworks, trees
from dali_jax_sharding.train.trees import Keys, PyTree


@dataclasses.dataclass(frozen=True)
class Fsdp:
    """The rule that `fsdp` returns."""

    axis: str | tuple[str, ...]
    min_size: int

    def spec(
        self, names: Sequence[str], shape: tuple[int, ...], mesh: Mesh
    ) -> PartitionSpec | None:
        """Returns the spec for a leaf with these paths and this shape, or None for no match."""
        parts = _parts(self.axis, mesh, f"fsdp({self.axis!r})")
        fitting = [i for i, length in enumerate(shape) if length % parts == 0]
        if math.prod(shape) < self.min_size or not fitting:
            return None
        longest = max(fitting, key=shape.__getitem__)
        return PartitionSpec(*(self.axis if i == longest else None for i in range(len(shape))))


def fsdp(axis: str | Sequence[str], *, min_size: int = 2**14) -> Fsdp:
    """Makes a rule that shards each large leaf, for fully sharded data parallelism.

    A leaf is split along the longest of its dimensions that the mesh axis divides evenly. A leaf
    with no such dimension does not match, and is left to later rules.

    Args:
        axis: the mesh axis to shard over, or several.
        min_size: leaves with fewer elements do not match.

    Example:
        >>> import jax, numpy as np, dali_jax_sharding as djs
        >>> from jax.sharding import Mesh, PartitionSpec as P
        >>> mesh = Mesh(jax.devices()[:4], ("data",))
        >>> params = {"w": np.zeros((64, 512)), "b": np.zeros(512)}
        >>> shardings = djs.state_shardings(params, mesh, [djs.fsdp("data")])
        >>> shardings["w"].spec == P(None, "data"), shardings["b"].spec == P()
        (True, True)
    """
    names = axis if isinstance(axis, str) else tuple(axis)
    return Fsdp(names, arguments.integer("min_size", min_size, least=0))


@dataclasses.dataclass(frozen=True)
class _PathRule:
    """A `(regex, PartitionSpec)` rule, with the same method as `Fsdp`."""

    pattern: re.Pattern[str]
    given: PartitionSpec

    def spec(
        self, names: Sequence[str], shape: tuple[int, ...], mesh: Mesh
    ) -> PartitionSpec | None:
        return self.given if any(map(self.pattern.search, names)) else None

    def __repr__(self) -> str:
        return f"({self.pattern.pattern!r}, {self.given})"


Rule = Fsdp | tuple[str | re.Pattern[str], PartitionSpec]


def _parse_rules(rules: Iterable[Rule] | Fsdp) -> list[Fsdp | _PathRule]:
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
    """What decides the sharding of one leaf. The shape is `()` if it is not an array."""

    keys: Keys
    shape: tuple[int, ...]
    annotation: PartitionSpec | None
    in_optimizer: bool


class _ParameterIndex:
    """Finds the parameter that a leaf of an optimizer's state belongs to.

    Optax records no such link. But its moments are trees like the parameters, so their paths end
    alike: `opt/0/mu/dense/kernel` belongs to `params/dense/kernel`.
    """

    def __init__(self, leaves: Sequence[_Leaf]) -> None:
        self._by_ending: dict[Keys, list[_Leaf]] = {}
        for leaf in leaves:
            # Each leaf is listed under every ending of its path. The empty ending is for a state
            # such as `(array, opt_state)`, whose parameter has no key in common with its moments.
            for start in range(len(leaf.keys) + (len(leaf.keys) == 1 or leaf.in_optimizer)):
                if leaf.shape:
                    self._by_ending.setdefault(leaf.keys[start:], []).append(leaf)

    def owner(self, leaf: _Leaf) -> _Leaf | None:
        """Returns the parameter that has the longest ending in common with `leaf`, or None."""
        for start in range(len(leaf.keys) + 1):
            alike = self._by_ending.get(leaf.keys[start:], [])
            if found := [one for one in alike if not one.in_optimizer]:
                break
        else:
            return None

        # Several may end alike, such as a model and its moving average. Prefer one of the same
        # shape, then the nearest in the tree, then one under "params", then the shortest path.
        def distance(one: _Leaf) -> tuple[bool, int, bool, int]:
            shared = _shared_keys(one, leaf)
            return one.shape != leaf.shape, -shared, "params" not in one.keys, len(one.keys)

        nearest = min(map(distance, found))
        tied = [one for one in found if distance(one) == nearest]
        # A tie remains for a GAN's `(generator, critic, generator_opt, critic_opt)`. If there are
        # as many optimizers as models, the first goes with the first, and so on.
        depth = _shared_keys(tied[0], leaf) + 1
        optimizers = list(dict.fromkeys(one.keys[:depth] for one in alike if one.in_optimizer))
        paired = len(optimizers) == len(tied) and leaf.keys[:depth] in optimizers
        return tied[optimizers.index(leaf.keys[:depth]) if paired else 0]


def _shared_keys(one: _Leaf, other: _Leaf) -> int:
    """Counts the keys that two paths have in common at their start."""
    pairs = zip(one.keys, other.keys, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def state_shardings(state: PyTree, mesh: Mesh, rules: Iterable[Rule] = ()) -> PyTree:
    """Returns a tree like `state` with a `NamedSharding` for each array, and None for other leaves.

    A leaf follows its Flax annotation, else the first rule that matches, else it is replicated.
    An optimizer's moments follow their parameter, unless an earlier rule names them. Scalars,
    and statistics of another shape than their parameter (Adafactor's), are replicated.

    Args:
        state: a pytree of arrays or of `jax.ShapeDtypeStruct`s.
        mesh: the mesh.
        rules: `fsdp(axis)`, or `(regex, PartitionSpec)`. The regex is searched for in a leaf's
            path, such as `params/Dense_0/kernel`. A rule that matches nothing gives a warning.

    Example:
        >>> import jax, numpy as np, dali_jax_sharding as djs
        >>> from jax.sharding import Mesh, PartitionSpec as P
        >>> mesh = Mesh(jax.devices()[:4], ("model",))
        >>> params = {"dense": {"kernel": np.zeros((8, 16)), "bias": np.zeros(16)}}
        >>> dense = djs.state_shardings(params, mesh, [("dense/kernel", P(None, "model"))])["dense"]
        >>> dense["kernel"].shard_shape((8, 16)), dense["bias"].is_fully_replicated
        ((8, 4), True)
    """
    return jax.tree.unflatten(jax.tree.structure(state), leaf_shardings(state, mesh, rules))


def leaf_shardings(
    state: PyTree, mesh: Mesh, rules: Iterable[Rule], given: PyTree = ()
) -> list[NamedSharding | None]:
    """Lists `state_shardings` in the order of the leaves.

    `given` holds the arguments of `init_state`. With `init_state(optimizer.init, params)`, the
    parameters are there and not in `state`, and their moments must still follow them.
    """
    require_mesh(mesh)
    checked = _parse_rules(rules)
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
    # The spec that a given array already has counts as its annotation.
    outside = [
        _Leaf(keys, value.shape, value.sharding.spec, False)
        for keys, value in trees.named_leaves(given)
        if getattr(getattr(value, "sharding", None), "mesh", None) == mesh
    ]
    own, others = _ParameterIndex(leaves), _ParameterIndex(outside)
    matched: set[int] = set()
    shardings: list[NamedSharding | None] = []
    for leaf, (_, value) in zip(leaves, named, strict=True):
        if not trees.is_traceable(value):
            shardings.append(None)
            continue
        owner = own.owner(leaf) or others.owner(leaf) if leaf.in_optimizer else None
        # A rule that names a parameter matches its moments too. Every rule is tried, even after
        # one has matched, so that a rule which is only overridden gives no warning.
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


def require_mesh(mesh: object) -> None:
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, got {mesh!r:.80}")


def _is_statistic(leaf: _Leaf, owner: _Leaf | None, spec: PartitionSpec) -> bool:
    """Says whether an optimizer's leaf has another shape than its parameter, so `spec` is not its.

    Adafactor keeps a row and a column of statistics for a matrix, and a `(1,)` placeholder for what
    it does not use. Without the parameter to compare with, these are recognised by their shapes.
    """
    if owner:
        return owner.shape != leaf.shape
    return len(spec) > len(leaf.shape) or leaf.shape == (1,)


def _parts(entry: str | tuple[str, ...] | None, mesh: Mesh, who: str) -> int:
    """Counts the parts that one entry of a spec cuts a dimension into. `who` is for errors."""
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
