"""Loops and reductions that keep sharded data where it is."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from dali_jax_sharding._util import arguments, compat
from dali_jax_sharding.train import trees
from dali_jax_sharding.train.constraints import constrain


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    *,
    carry_shardings: Any = None,
    data_transform: Callable[[Any], Any] | None = None,
    **lax_scan_options: Any,
) -> tuple[Any, Any]:
    """`jax.lax.scan` with shardings inside the body, where the compiler would otherwise guess.

    Args:
        f: as for `jax.lax.scan`.
        init: the first carry.
        xs: what to scan over.
        carry_shardings: applied, as by `constrain`, to the carry before and after each step.
            Without it, a carry that starts as zeros is replicated.
        data_transform: applied to each slice of `xs` before `f` sees it; typically a call of
            `constrain` on one layer's weights.
        **lax_scan_options: `length`, `reverse`, `unroll` and the like.
    """

    def body(carry: Any, x: Any) -> tuple[Any, Any]:
        x = x if data_transform is None else data_transform(x)
        carry, y = f(constrain(carry, carry_shardings), x)
        return constrain(carry, carry_shardings), y

    return jax.lax.scan(body, constrain(init, carry_shardings), xs, **lax_scan_options)


def microbatches(batch: Any, k: int) -> Any:
    """Splits each `(B, ...)` array into `(k, B / k, ...)`, where part j is rows `j::k`.

    Every part then has rows on every device, so no data moves. `k` must divide a device's rows.
    Inside `jit` on Auto axes these are not known, and only `B` is checked: a `k` that does not
    divide them still gives the right values, but moves data.
    """
    k = arguments.integer("k", k, least=1)
    parts = []
    for keys, leaf in trees.named_leaves(batch):
        name = trees.join(keys) or "the batch"
        if not jnp.ndim(leaf):
            raise ValueError(f"{name} has no rows to split; keep scalars out of the batch")
        traced = compat.is_tracer(leaf)
        sharding = getattr(jax.typeof(leaf) if traced else leaf, "sharding", None)
        rows = sharding.shard_shape(leaf.shape)[0] if sharding else len(leaf)
        if rows % k:
            divisors = [n for n in range(1, rows + 1) if rows % n == 0]
            raise ValueError(
                f"k={k} does not divide the {rows} rows of {name} on a device; "
                f"use one of {divisors}"
            )
        parts.append(leaf.reshape(len(leaf) // k, k, *leaf.shape[1:]).swapaxes(0, 1))
    return jax.tree.unflatten(jax.tree.structure(batch), parts)


def masked_mean(values: ArrayLike, mask: ArrayLike) -> jax.Array:
    """Averages the elements of `values` in the rows where `mask` is true; 0 if there are none.

    Masked values may be NaN, and their gradient is zero. The shape of `mask` must be the leading
    axes of `values`: `(B,)` against `(B, 1)` never becomes `(B, B)`.
    """
    values, mask = jnp.asarray(values), jnp.asarray(mask)
    if mask.shape != values.shape[: mask.ndim]:
        raise ValueError(
            f"mask of shape {mask.shape} does not line up with the leading axes of values of "
            f"shape {values.shape}; give one flag for each row"
        )
    if jnp.issubdtype(mask.dtype, jnp.inexact):
        raise TypeError(f"mask must be boolean, not weights of {mask.dtype}; pass mask != 0")
    flags = mask.astype(bool).reshape(mask.shape + (1,) * (values.ndim - mask.ndim))
    wide = jnp.promote_types(values.dtype, jnp.float32)  # half precision cannot count far
    total = jnp.where(flags, values, jnp.zeros((), values.dtype)).sum(dtype=wide)
    count = flags.sum().astype(wide) * (values.size // max(mask.size, 1))
    mean = total / jnp.maximum(count, 1)
    return mean.astype(values.dtype) if jnp.issubdtype(values.dtype, jnp.inexact) else mean
