"""Finds, in a traced program, the argument that each result is made from.

`init_state` uses this for pretrained weights. A leaf that is made from a sharded array keeps its
sharding, and one that is only a copy can go straight to its devices, without the program.
`jit_step` uses it to tell a write to a frozen state from a value that is only handed back.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Literal

from dali_jax_sharding._util import compat
from dali_jax_sharding._util.compat import Jaxpr

# JAX's primitives, by name.
_COPIES = {"copy", "device_put", "sharding_constraint", "stop_gradient"}
_ELEMENTWISE = set(
    """abs add and atan2 cbrt ceil clamp cos div eq erf erf_inv exp exp2 expm1 floor ge gt
    integer_pow is_finite le log log1p logistic lt max min mul ne neg not or pow reduce_precision
    rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin sqrt
    square sub tan tanh xor""".split()
)
# A result of these need not depend on every operand: a Linen `scan` makes new parameters while it
# passes a sample batch through.
_CONTROL_FLOW = {"scan", "while", "cond"}


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a value comes from.

    Attributes:
        index: the argument's position.
        dims: for each dimension of the value, that of the argument: `(1, 0)` after a transpose.
            None if they no longer correspond, as after a `reshape`.
        is_copy: whether the value is just `argument.transpose(dims).astype(its dtype)`.
        is_cast: whether the dtype has changed on the way.
    """

    index: int
    dims: tuple[int, ...] | None
    is_copy: bool
    is_cast: bool = False


def find_origins(program: Jaxpr, sharded: Collection[int] = ()) -> list[Origin | None]:
    """Returns the origin of each result.

    Where several arguments go into one result, those at the `sharded` positions are preferred.
    """
    ranks = [variable.aval.ndim for variable in program.invars]
    starts = [Origin(i, tuple(range(rank)), True) for i, rank in enumerate(ranks)]
    return _follow(program, starts, sharded)


def _follow(
    program: Jaxpr, starts: Sequence[Origin | None], sharded: Collection[int]
) -> list[Origin | None]:
    known = dict(zip(program.invars, starts, strict=True))

    def look_up(variables: Sequence[Any]) -> list[Origin | None]:
        return [None if isinstance(one, Literal) else known.get(one) for one in variables]

    for equation in program.eqns:
        operands = look_up(equation.invars)
        if not any(operands) or not equation.outvars:
            continue
        if (inner := compat.called_program(equation)) is not None:
            results = _follow(inner, operands, sharded)
        elif equation.primitive.name in _COPIES:
            results = operands
        else:
            results = [_after(equation, operands, sharded)] * len(equation.outvars)
        known.update(zip(equation.outvars, results, strict=True))
    return look_up(program.outvars)


def _after(
    equation: Any, operands: Sequence[Origin | None], sharded: Collection[int]
) -> Origin | None:
    """Returns the origin of an operation's results: that of its largest operand that has one."""
    name, result = equation.primitive.name, equation.outvars[0].aval
    candidates = [
        (one, x.aval)
        for one, x in zip(operands, equation.invars, strict=True)
        if one and x.aval.ndim
    ]
    if name in _CONTROL_FLOW or not candidates or not getattr(result, "ndim", 0):
        return None  # a scalar has no sharding to pass on, or to get
    origin, operand = max(
        candidates, key=lambda one: (one[1].size, one[0].dims is not None, one[0].index in sharded)
    )
    if name == "transpose":
        dims = origin.dims and tuple(origin.dims[i] for i in equation.params["permutation"])
        return dataclasses.replace(origin, dims=dims)
    if name == "convert_element_type":
        if operand.dtype == result.dtype:
            return origin
        # NumPy and XLA agree on one cast between floats. Two in a row may round twice.
        floats = all(jnp.issubdtype(one.dtype, jnp.floating) for one in (operand, result))
        is_copy = origin.is_copy and floats and not origin.is_cast
        return Origin(origin.index, origin.dims, is_copy, is_cast=True)
    same = name in _ELEMENTWISE and operand.shape == result.shape
    return Origin(origin.index, origin.dims if same else None, is_copy=False)
