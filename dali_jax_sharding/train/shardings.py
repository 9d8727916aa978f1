"""`state_shardings`: which sharding each leaf of a state gets."""

import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dali_jax_sharding.train import frameworks, moments, nnx_state, specs, trees
from dali_jax_sharding.train.moments import Leaf, ParameterIndex
from dali_jax_sharding.train.rules import Fsdp, PathRule, Rule, parse_rules
from dali_jax_sharding.train.trees import PyTree


class Inheritance(NamedTuple):
    """Says that a leaf is made from a sharded array.

    `spec` is that array's, for this leaf and this mesh. It is None if it cannot be carried over,
    as after a `reshape`.
    """

    spec: PartitionSpec | None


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
    state: PyTree,
    mesh: Mesh,
    rules: Iterable[Rule],
    given: PyTree = (),
    inheritances: Sequence[Inheritance | None] | None = None,
) -> list[NamedSharding | None]:
    """Lists `state_shardings` in the order of the leaves.

    `given` holds the arguments of `init_state`. With `init_state(optimizer.init, params)`, the
    parameters are there and not in `state`, and their moments must still follow them.

    `inheritances` has an entry for each leaf. It counts where no annotation or rule applies.
    """
    require_mesh(mesh)
    nnx_state.refuse_untested(state)
    checked = parse_rules(rules, mesh)
    values = jax.tree.leaves(state)
    inheritances = inheritances or [None] * len(values)
    leaves = _describe_leaves(state, mesh, inheritances)
    own, others = ParameterIndex(leaves), ParameterIndex(_given_parameters(given, mesh))
    unmatched = list(checked)
    undivided: dict[Fsdp, list[Leaf]] = {}
    gathered: list[Leaf] = []
    shardings: list[NamedSharding | None] = []
    for leaf, value, inheritance in zip(leaves, values, inheritances, strict=True):
        if not trees.is_traceable(value):
            shardings.append(None)
            continue
        owner = own.owner(leaf) or others.owner(leaf) if leaf.in_optimizer else None
        # A rule that names a parameter matches its moments too. Every rule is tried, even after
        # one has matched, so that a rule which is only overridden gives no warning.
        names = [trees.join(one.keys) for one in (leaf, owner) if one]
        matching = [rule for rule in checked if rule.matches(names, leaf.shape)]
        unmatched = [rule for rule in unmatched if rule not in matching]
        spec, failed = _choose(leaf, owner, matching, mesh)
        if failed and not owner:  # naming the parameter is enough
            undivided.setdefault(failed, []).append(leaf)
        if spec is None and inheritance:
            gathered.append(leaf)
        shardings.append(NamedSharding(mesh, PartitionSpec() if spec is None else spec))

    problems = [
        f"the rule {rule} matches no leaf; the leaves include {_examples(leaves)}"
        for rule in unmatched
    ]
    problems += [
        f"{rule} leaves {_examples(whole)} whole along that axis, since no dimension divides "
        f"into {specs.count_parts(rule.axis, mesh)} parts; pad a dimension, or add a rule for it"
        for rule, whole in undivided.items()
    ]
    if gathered:
        problems.append(
            f"{_examples(gathered)} will be replicated, though made from sharded arrays: their "
            "sharding does not carry over to this shape and mesh; add a rule for them"
        )
    for problem in problems:
        warnings.warn(problem, stacklevel=3)
    return shardings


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
            inheritance.spec if inheritance else None,
            optimizer is not None,
        )
        for (keys, value), box, optimizer, inheritance in zip(
            trees.named_leaves(state), boxes, optimizers, inheritances, strict=True
        )
    ]


def _given_parameters(given: PyTree, mesh: Mesh) -> list[Leaf]:
    """Lists the arguments that are on a mesh. On one like `mesh`, a spec is like an annotation."""
    leaves = []
    for keys, value in trees.named_leaves(given):
        sharding = getattr(value, "sharding", None)
        if isinstance(sharding, NamedSharding):
            settled = sharding.spec if sharding.mesh.shape == mesh.shape else None
            leaves.append(Leaf(keys, value.shape, settled, specs.spec_on(mesh, value), False))
    return leaves


def _choose(
    leaf: Leaf, owner: Leaf | None, matching: Sequence[Fsdp | PathRule], mesh: Mesh
) -> tuple[PartitionSpec | None, Fsdp | None]:
    """Returns a leaf's spec, or None if nothing gives one; and the `fsdp` that could not divide it.

    `owner` is the parameter of an optimizer's leaf, and `matching` are the rules that match.
    """
    family = [one for one in (leaf, owner) if one]
    annotation = next((one.annotation for one in family if one.annotation is not None), None)
    inherited = next((one.inherited for one in family if one.inherited is not None), None)
    if not leaf.shape or (owner and owner.shape != leaf.shape):
        return PartitionSpec(), None  # a scalar, or one of Adafactor's statistics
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
            return PartitionSpec(), None
        specs.require_fit(trees.join(leaf.keys), leaf.shape, spec, mesh)
    return spec, failed


def _examples(leaves: Sequence[Leaf]) -> str:
    """Names the first few arrays, for a warning."""
    named = [f"{trees.join(leaf.keys)!r} {leaf.shape}" for leaf in leaves if leaf.shape]
    return ", ".join(named[:3]) + (f" and {len(named) - 3} more" if named[3:] else "")
