"""`state_shardings`: which sharding each leaf of a state gets."""

import dataclasses
import math
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dali_jax_sharding.train import frameworks, moments, nnx_state, specs, trees
from dali_jax_sharding.train.moments import Inheritance, Leaf, ParameterIndex
from dali_jax_sharding.train.rules import Fsdp, PathRule, Rule, parse_rules
from dali_jax_sharding.train.trees import PyTree


class _Choice(NamedTuple):
    """The spec that a leaf gets if `owner` is its parameter.

    Attributes:
        spec: None if nothing gives one.
        failed: the `fsdp` rule that could not divide the leaf, if any.
    """

    owner: Leaf | None
    spec: PartitionSpec | None
    failed: Fsdp | None = None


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

    Examples:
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
    state: PyTree,
    mesh: Mesh,
    rules: Iterable[Rule],
    given: PyTree = None,
    inheritances: Sequence[Inheritance | None] | None = None,
    new: Collection[int] = (),
) -> list[NamedSharding | None]:
    """Lists `state_shardings` in the order of the leaves.

    `given` holds the arguments of `init_state`. With `init_state(optimizer.init, params)`, the
    parameters are there and not in `state`, and their moments must still follow them.

    `inheritances` has an entry for each leaf. It counts where no annotation or rule applies.
    `new` holds the positions of the leaves that are made from no input at all.
    """
    require_mesh(mesh)
    nnx_state.refuse_untested(state)
    checked = parse_rules(rules, mesh)
    values = jax.tree.leaves(state)
    inheritances = inheritances or [None] * len(values)
    leaves = _describe_leaves(state, mesh, inheritances)
    arguments = _given_parameters(given, mesh)
    leaves = _with_twins(leaves, arguments, new)
    own, others = ParameterIndex(leaves), ParameterIndex(arguments)
    doubts = _Doubts(list(checked))
    shardings: list[NamedSharding | None] = []
    for leaf, value in zip(leaves, values, strict=True):
        if not trees.is_traceable(value):
            shardings.append(None)
            continue
        owners: Sequence[Leaf | None] = [None]
        if leaf.in_optimizer:
            owners = own.owners(leaf) or others.owners(leaf) or owners
        choices = []
        for owner in owners:
            # A rule that names a parameter matches its moments too. Every rule is tried, even
            # after one has matched, so that a rule which is only overridden gives no warning.
            names = [trees.join(one.keys) for one in (leaf, owner) if one]
            matching = [rule for rule in checked if rule.matches(names, leaf.shape)]
            doubts.unmatched = [rule for rule in doubts.unmatched if rule not in matching]
            choices.append(_choose(leaf, owner, matching, mesh))
        # In doubt, as between a student and its teacher, take the choice that needs least memory.
        choices.sort(key=lambda choice: -math.prod(_parts(choice.spec, leaf, mesh)))
        doubts.note(leaf, choices, mesh)
        spec = choices[0].spec
        shardings.append(NamedSharding(mesh, PartitionSpec() if spec is None else spec))
    for problem in doubts.messages(leaves, mesh):
        warnings.warn(problem, stacklevel=3)
    return shardings


@dataclasses.dataclass
class _Doubts:
    """Collects what is worth a warning, so that each kind gets one however many leaves it has."""

    unmatched: list[Fsdp | PathRule]
    undivided: dict[Fsdp, list[Leaf]] = dataclasses.field(default_factory=dict)
    gathered: list[Leaf] = dataclasses.field(default_factory=list)
    ambiguous: list[tuple[Leaf, list[Leaf]]] = dataclasses.field(default_factory=list)

    def note(self, leaf: Leaf, choices: Sequence[_Choice], mesh: Mesh) -> None:
        """Looks at a leaf's choices, of which the first is taken."""
        owner, spec, failed = choices[0]
        if len({_parts(choice.spec, leaf, mesh) for choice in choices}) > 1:
            self.ambiguous.append((leaf, [choice.owner for choice in choices if choice.owner]))
        if failed and not owner:  # naming the parameter is enough
            self.undivided.setdefault(failed, []).append(leaf)
        if spec is None and (leaf.inheritance or (owner and owner.inheritance)):
            self.gathered.append(leaf)

    def messages(self, leaves: Sequence[Leaf], mesh: Mesh) -> Iterator[str]:
        for rule in self.unmatched:
            yield f"the rule {rule} matches no leaf; the leaves include {_examples(leaves)}"
        for fsdp, whole in self.undivided.items():
            yield (
                f"{fsdp} leaves {_examples(whole)} whole along that axis, since no dimension "
                f"divides into {specs.count_parts(fsdp.axis, mesh)} parts; pad a dimension, or add "
                "a rule for it"
            )
        if self.gathered:
            yield (
                f"{_examples(self.gathered)} will be replicated, though made from sharded arrays: "
                "their sharding does not carry over to this shape and mesh; add a rule for them"
            )
        if self.ambiguous:
            yield (
                f"{_examples([leaf for leaf, _ in self.ambiguous])} could belong to any of several "
                "parameters that are sharded differently, such as "
                f"{_examples(self.ambiguous[0][1])}, and follow the first; to choose, put the "
                "optimizer's state beside its model, or add a rule for it"
            )


def require_mesh(mesh: object) -> None:
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, got {mesh!r:.80}")


def _describe_leaves(
    state: PyTree, mesh: Mesh, inheritances: Sequence[Inheritance | None]
) -> list[Leaf]:
    boxes = trees.nodes_above(state, frameworks.is_box)
    optimizers = trees.nodes_above(state, frameworks.is_optimizer_state)
    return [
        Leaf(
            keys,
            np.shape(value) if trees.is_array(value) else (),
            None if box is None else frameworks.annotation(box, mesh.axis_names),
            inheritance,
            optimizer is not None or "opt_state" in keys,  # where a `TrainState` keeps any kind
        )
        for (keys, value), box, optimizer, inheritance in zip(
            trees.named_leaves(state), boxes, optimizers, inheritances, strict=True
        )
    ]


def _given_parameters(given: PyTree, mesh: Mesh) -> list[Leaf]:
    """Lists the arguments that are on a mesh. On one like `mesh`, a spec is like an annotation.

    A replicated argument settles nothing, so that a rule can shard its moments alone (ZeRO-1).
    """
    leaves = []
    for keys, value in trees.named_leaves(given):
        sharding = getattr(value, "sharding", None)
        if specs.is_split(value):
            settled = isinstance(sharding, NamedSharding) and sharding.mesh.shape == mesh.shape
            annotation = value.sharding.spec if settled else None
            inheritance = Inheritance(specs.spec_on(mesh, value))
            leaves.append(Leaf(keys, value.shape, annotation, inheritance, False))
        elif isinstance(sharding, NamedSharding):
            leaves.append(Leaf(keys, value.shape, None, None, False))
    return leaves


def _with_twins(
    leaves: Sequence[Leaf], arguments: Sequence[Leaf], new: Collection[int]
) -> list[Leaf]:
    """Lets a new leaf inherit from a sharded weight of the same name and shape.

    A hand-written optimizer makes its moments with `zeros_like`, which leaves no trace of the
    weight in the program, and nothing marks them as an optimizer's.
    """
    weights = ParameterIndex([one for one in (*leaves, *arguments) if one.inheritance])
    found = list(leaves)
    for i in new:
        leaf = leaves[i]
        twins = [one for one in weights.owners(leaf) if one.shape == leaf.shape]
        if twins and not leaf.in_optimizer:
            found[i] = dataclasses.replace(leaf, inheritance=twins[0].inheritance)
    return found


def _parts(spec: PartitionSpec | None, leaf: Leaf, mesh: Mesh) -> tuple[int, ...]:
    """Counts the parts that a spec cuts each of a leaf's dimensions into."""
    entries = specs.entries(PartitionSpec() if spec is None else spec, len(leaf.shape))
    return tuple(specs.count_parts(entry, mesh) for entry in entries)


def _choose(
    leaf: Leaf, owner: Leaf | None, matching: Sequence[Fsdp | PathRule], mesh: Mesh
) -> _Choice:
    """`owner` is the parameter of an optimizer's leaf, and `matching` are the rules that match."""
    family = [one for one in (leaf, owner) if one]
    annotation = next((one.annotation for one in family if one.annotation is not None), None)
    carried = (one.inheritance.spec for one in family if one.inheritance)
    inherited = next((spec for spec in carried if spec is not None), None)
    if not leaf.shape or (owner and owner.shape != leaf.shape):
        return _Choice(owner, PartitionSpec())  # a scalar, or one of Adafactor's statistics
    orphan = leaf.in_optimizer and not owner
    spec, failed = annotation, None
    for rule in matching:
        if isinstance(rule, Fsdp) and rule.combine and spec is None:
            spec = inherited
        if spec is None:
            spec = rule.spec(leaf.shape, mesh)
            failed = rule if spec is None and isinstance(rule, Fsdp) else None
            if spec is not None and not specs.used_axes(spec):
                break  # a rule that replicates the leaf has the last word
        elif isinstance(rule, Fsdp) and rule.combine:
            if orphan and moments.is_statistic(leaf, spec):
                break
            specs.require_fit(trees.join(leaf.keys), leaf.shape, spec, mesh)
            combined = specs.add_axes(spec, rule.axis, leaf.shape, mesh)
            spec, failed = (spec, rule) if combined is None else (combined, failed)
    if spec is None and inherited is not None:
        spec, failed = inherited, None
    if spec is not None:
        if orphan and moments.is_statistic(leaf, spec):
            return _Choice(owner, PartitionSpec())
        specs.require_fit(trees.join(leaf.keys), leaf.shape, spec, mesh)
    return _Choice(owner, spec, failed)


def _examples(leaves: Sequence[Leaf]) -> str:
    """Names the first few arrays, for a warning."""
    named = [f"{trees.join(leaf.keys)!r} {leaf.shape}" for leaf in leaves if leaf.shape]
    return ", ".join(named[:3]) + (f" and {len(named) - 3} more" if named[3:] else "")
