"""Refuses the arguments of a step whose updates would be lost, or that cannot be traced."""

from collections.abc import Sequence

import jax

from dali_jax_sharding.train import frameworks, nnx_state, trees
from dali_jax_sharding.train.step.signature import OtherArguments, StepSignature
from dali_jax_sharding.train.trees import PyTree


def check_arguments(
    signature: StepSignature,
    states: Sequence[PyTree],
    nnx_positions: Sequence[int],
    others: OtherArguments,
) -> None:
    """Raises a `TypeError` that names the first argument that cannot work."""
    # A state with NNX objects is not returned, so a plain array beside them could never change.
    for i in nnx_positions:
        parts = jax.tree_util.tree_leaves_with_path(states[i], frameworks.is_updated_in_place)
        for path, leaf in parts:
            if trees.is_traceable(leaf):
                name = trees.join((signature.name(i), *trees.to_keys(path)))
                raise TypeError(
                    f"{signature.name(i)!r} holds NNX objects, which are updated in place, and "
                    f"{name!r}, which cannot be; pass them as separate states"
                )
    for slot, value in (*others.traced().items(), *others.static_values().items()):
        if frameworks.is_updated_in_place(value) or nnx_state.holds_nnx(value):
            raise TypeError(
                f"{signature.name(slot)!r} is an NNX object but not state, so its updates would "
                f"be lost; put it among the first arguments and raise states={signature.states}"
            )
    for slot, value in others.traced().items():
        for keys, leaf in trees.named_leaves(value):
            if not trees.is_traceable(leaf):
                raise TypeError(
                    f"{trees.join((signature.name(slot), *keys))!r} is {leaf!r:.60}, not an "
                    "array; make the argument static, or a state that is frozen with update="
                )
