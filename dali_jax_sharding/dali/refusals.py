"""What the `transform` of `load` and `cache` may not do, and what to do instead."""

from collections.abc import Container, Mapping, Sequence

import numpy as np

from dali_jax_sharding.dali import private
from dali_jax_sharding.dali.private import Operator

_DALI_TYPES = (
    "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64".split()
)


def check_types(fed: Mapping[str, np.dtype | None]) -> None:
    """Raises if an operator reads a field of a numeric type that DALI does not have."""
    for name, dtype in fed.items():
        if dtype is not None and dtype.name not in _DALI_TYPES:
            raise TypeError(
                f"field {name!r} is {dtype.name}, which DALI's operators cannot read; return it "
                "from the transform unchanged, or convert it to float32 in the dataset"
            )


def check_operators(listed: Sequence[Operator], own_sources: Container[str]) -> None:
    """Raises if a row's result could depend on the other rows of its block, or on earlier steps."""
    depths: list[int] = []  # how many `if` statements each operator is inside
    for op in listed:
        depth = max((depths[source] for source, _ in op.inputs), default=0)
        depths.append(depth + op.nesting)
        if op.name not in own_sources and (why := _objection(op, inside_if=depth > 0)):
            raise ValueError(
                f"the transform cannot be keyed by position, so its results would depend on the "
                f"hardware: {op.label} {why}"
            )


def _objection(op: Operator, *, inside_if: bool) -> str | None:
    if op.random and inside_if:
        return (
            f"is random and inside an `if`; move the call of {op.label} before the `if`, and use "
            "its result inside"
        )
    if op.kind == "Pad" and np.min(op.arguments.get("shape", 0)) < 1:
        return "pads to the longest row of its block; give it a fixed shape, or use pad_to"
    if _mixes_rows(op):
        return "mixes the rows of a block; do that in the training step"
    if op.stateful and not op.random and not op.runs_python:
        return "has a state of its own; put its data in the dataset, or use data_iterator"
    return None


def _mixes_rows(op: Operator) -> bool:
    """A test lists the operators that were reviewed for this, and fails when DALI adds one."""
    if op.kind == "MultiPaste":
        return private.has_argument(op, "in_ids")
    if op.kind in ("BatchPermutation", "PermuteBatch"):
        return True
    return any(op.arguments.get(flag) for flag in ("batch", "batch_processing"))
