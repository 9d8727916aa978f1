"""Refuses the arguments of a step whose updates would be lost, or that cannot be traced."""

from collections.abc import Sequence
from typing import Any

import jax

from dali_jax_sharding.train import frameworks, packing, trees
from dali_jax_sharding.train.signature import Rest, Roles


def check_arguments(roles: Roles, states: Sequence[Any], live: Sequence[int], rest: Rest) -> None:
    for i in live:
        for path, leaf in jax.tree_util.tree_leaves_with_path(states[i], frameworks.is_nnx_state):
            if frameworks.is_traceable(leaf):
                name = trees.join((roles.name(i), *trees.to_keys(path)))
                raise TypeError(
                    f"{roles.name(i)!r} holds NNX objects, which are updated in place, and "
                    f"{name!r}, which cannot be; pass them as separate states"
                )
    for slot, value in (*rest.traced().items(), *((s, v) for s, _, v in rest.static)):
        if frameworks.is_nnx_state(value) or packing.holds_nnx(value):
            raise TypeError(
                f"{roles.name(slot)!r} is an NNX object but not state, so its updates would be "
                f"lost; put it among the first arguments and raise states={roles.states}"
            )
    for slot, value in rest.traced().items():
        for keys, leaf in trees.named_leaves(value):
            if not frameworks.is_traceable(leaf):
                raise TypeError(
                    f"{trees.join((roles.name(slot), *keys))!r} is {leaf!r:.60}, not an array; "
                    "make the argument static, or a state that the step returns unchanged"
                )
