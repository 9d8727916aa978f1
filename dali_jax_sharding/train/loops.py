"""Loops and reductions that keep sharded data where it is."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from dali_jax_sharding._util import arguments, compat
from dali_jax_sharding.train import trees
from dali_jax_sharding.train.constraints import constrain
from dali_jax_sharding.train.trees import PyTree

_Carry = TypeVar("_Carry")
_Outputs = TypeVar("_Outputs")


def scan(
    f: Callable[[_Carry, PyTree], tuple[_Carry, _Outputs]],
    init: _Carry,
    xs: PyTree = None,
    *,
    carry_shardings: PyTree = None,
    data_transform: Callable[[PyTree], PyTree] | None = None,
    **lax_scan_options: Any,
) -> tuple[_Carry, _Outputs]:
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

    Examples:
        >>> import jax, numpy as np, dali_jax_sharding as djs
        >>> from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
        >>> rows = NamedSharding(Mesh(jax.devices()[:4], ("data",)), P("data"))
        >>> def add(total, x):
        ...     return total + x, None
        >>> total, _ = djs.scan(add, np.zeros(8), np.ones((3, 8)), carry_shardings=rows)
        >>> total.addressable_data(0).tolist()
        [3.0, 3.0]
    """

    def body(carry: _Carry, x: PyTree) -> tuple[_Carry, _Outputs]:
        x = x if data_transform is None else data_transform(x)
        carry, y = f(constrain(carry, carry_shardings), x)
        return constrain(carry, carry_shardings), y

    return jax.lax.scan(body, constrain(init, carry_shardings), xs, **lax_scan_options)


def microbatches(batch: PyTree, k: int) -> PyTree:
    """Splits each `(B, ...)` array into `(k, B / k, ...)`, where part j is rows `j::k`.

    Every part then has rows on every device, so no data moves. `k` must divide a device's rows.
    Inside `jit` on Auto axes these are not known, and only `B` is checked: a `k` that does not
    divide them still gives the right values, but moves data.

    Examples:
        >>> import numpy as np, dali_jax_sharding as djs
        >>> djs.microbatches({"x": np.arange(6)}, 2)["x"].tolist()
        [[0, 2, 4], [1, 3, 5]]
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
        # The obvious `reshape(k, -1, ...)` would give each part the rows of only some devices.
        parts.append(leaf.reshape(len(leaf) // k, k, *leaf.shape[1:]).swapaxes(0, 1))
    return jax.tree.unflatten(jax.tree.structure(batch), parts)


def masked_mean(
    values: ArrayLike, mask: ArrayLike, *, axis_name: str | Sequence[str] | None = None
) -> jax.Array:
    """Averages the elements of `values` in the rows where `mask` is true; 0 if there are none.

    Masked values may be NaN, and their gradient is zero. The shape of `mask` must be the leading
    axes of `values`: `(B,)` against `(B, 1)` never becomes `(B, B)`.

    Args:
        values: what to average, such as each row's loss.
        mask: a flag for each row, or for each token.
        axis_name: under `pmap` or `shard_map`, the axis or axes to average over as well. Every
            device then gets the mean of the whole batch, and `pmean` of the gradients is its
            gradient. A `pmean` of each device's own mean would be wrong on a padded batch, where
            the devices have different numbers of valid rows.

    Examples:
        >>> import numpy as np, dali_jax_sharding as djs
        >>> losses, valid = np.array([1.0, 2.0, np.nan]), np.array([True, True, False])
        >>> float(djs.masked_mean(losses, valid))
        1.5
        >>> import jax
        >>> mean = jax.pmap(lambda x, flags: djs.masked_mean(x, flags, axis_name="i"), "i")
        >>> mean(losses[:, None], valid[:, None]).tolist()  # the third device has only padding
        [1.5, 1.5, 1.5]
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
    # A float16 sum overflows above 65,504, and a bfloat16 count is inexact above 256.
    wide = jnp.promote_types(values.dtype, jnp.float32)
    # Multiplying by the mask would keep a NaN, so the masked values are replaced.
    total = jnp.where(flags, values, jnp.zeros((), values.dtype)).sum(dtype=wide)
    count = flags.sum().astype(wide) * (values.size // max(mask.size, 1))
    if axis_name is not None:
        axes = tuple(axis_name) if isinstance(axis_name, list) else axis_name
        total, count = jax.lax.psum(total, axes), jax.lax.psum(count, axes)
    mean = total / jnp.maximum(count, 1)
    return mean.astype(values.dtype) if jnp.issubdtype(values.dtype, jnp.inexact) else mean
