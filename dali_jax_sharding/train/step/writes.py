"""Reports the writes that a step makes to its frozen states, since they are dropped."""

import warnings
from collections.abc import Callable, Mapping, Sequence

import jax

from dali_jax_sharding._util import compat
from dali_jax_sharding.train import trees
from dali_jax_sharding.train.origins import find_origins
from dali_jax_sharding.train.trees import Keys, PyTree

Changes = dict[str, tuple[object, object]]
"""For each leaf that is another object after the step than before it, those two objects."""


def snapshot(frozen: Mapping[str, PyTree]) -> dict[Keys, object]:
    """Notes each leaf of the frozen states, which are pure and listed by name."""
    return dict(trees.named_leaves(dict(frozen)))


def changes(before: Mapping[Keys, object], after: Mapping[Keys, object]) -> Changes:
    """Compares the snapshots from before and after the step ran."""
    pairs = {trees.join(keys): (before.get(keys), after.get(keys)) for keys in {**before, **after}}
    return {name: (old, new) for name, (old, new) in pairs.items() if old is not new}


def trace_and_warn(
    step: Callable[[list[jax.Array]], tuple[PyTree, Changes]], frozen: list[jax.Array], nnx: bool
) -> PyTree:
    """Returns the result of `step(frozen)`, and warns of its changes. It runs under `jit`."""
    if nnx:
        result, written = _trace_apart(step, frozen)
    else:
        result, changed = step(frozen)
        written = list(changed)
    if written:
        warnings.warn(
            f"the step writes to {written[:5]}, and update=False drops that; call eval() on "
            "the model first, or use update=True to keep metrics and random state",
            stacklevel=2,
        )
    return result


def _trace_apart(
    step: Callable[[list[jax.Array]], tuple[PyTree, Changes]], frozen: Sequence[jax.Array]
) -> tuple[PyTree, list[str]]:
    """Returns the step's result, and the names of the leaves whose values it really changes.

    `nnx.remat` and `nnx.jit` write every variable back, changed or not. Only the traced program
    shows which ones merely pass through, so the step is traced on its own, once, and that program
    is then run inside the caller's trace.
    """
    changed: Changes = {}
    suspects: list[str] = []
    treedef = None

    def flat(*arrays: jax.Array) -> list[object]:
        nonlocal treedef
        result, found = step(list(arrays))
        changed.update(found)
        suspects.extend(name for name, pair in found.items() if all(map(compat.is_tracer, pair)))
        leaves, treedef = jax.tree.flatten(result)
        return [*(value for name in suspects for value in found[name]), *leaves]

    program, captured = compat.trace_program(flat, frozen)
    origins = find_origins(program)
    same = {
        name
        for name, old, new in zip(suspects, origins[::2], origins[1::2], strict=False)
        if old is not None and old == new and old.is_copy
    }
    leaves = compat.run_program(program, *captured, *frozen)[2 * len(suspects) :]
    return jax.tree.unflatten(treedef, leaves), [name for name in changed if name not in same]
