"""Reports the writes that a step makes to its frozen states, since they are dropped."""

import warnings
from collections.abc import Mapping

from dali_jax_sharding.train import trees
from dali_jax_sharding.train.trees import Keys, PyTree


def snapshot(frozen: Mapping[str, PyTree]) -> dict[Keys, object]:
    """Notes each leaf of the frozen states, which are pure and listed by name."""
    return dict(trees.named_leaves(dict(frozen)))


def warn_of_changes(before: Mapping[Keys, object], after: Mapping[Keys, object]) -> None:
    """Compares the snapshots from before and after the step ran."""
    # A leaf that was not written to is still the very tracer that it came in as.
    written = [
        trees.join(keys) for keys in {**before, **after} if before.get(keys) is not after.get(keys)
    ]
    if written:
        warnings.warn(
            f"the step writes to {written[:5]}, and update=False drops that; call eval() on "
            "the model first, or use update=True to keep metrics and random state",
            stacklevel=2,
        )
