"""Arithmetic on `PartitionSpec`s: whether one fits a shape and a mesh, and how to extend it."""

import math

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from dali_jax_sharding._util import compat

Shape = tuple[int, ...]
Entry = str | tuple[str, ...] | None
"""What a spec says about one dimension: the mesh axes that it is split over."""


def axes_in(entry: Entry) -> tuple[str, ...]:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def used_axes(spec: PartitionSpec) -> set[str]:
    return {axis for entry in spec for axis in axes_in(entry)}


def entries(spec: PartitionSpec, rank: int) -> list[Entry]:
    """Lists an entry for each dimension. A spec may leave out those at the end."""
    return [*spec, *[None] * (rank - len(spec))]


def count_parts(entry: Entry, mesh: Mesh, who: str = "a spec") -> int:
    """Counts the parts that one entry of a spec cuts a dimension into. `who` is for errors."""
    for axis in axes_in(entry):
        if axis not in mesh.shape:
            raise ValueError(
                f"{who} names the axis {axis!r}, but the mesh has {mesh.axis_names}; map a "
                "logical name to a mesh axis with flax.linen.logical_axis_rules"
            )
    return math.prod(mesh.shape[axis] for axis in axes_in(entry))


def require_fit(name: str, shape: Shape, spec: PartitionSpec, mesh: Mesh) -> None:
    parts = [count_parts(entry, mesh, f"the spec of {name!r}") for entry in spec]
    if len(parts) > len(shape) or any(n % p for n, p in zip(shape, parts, strict=False)):
        raise ValueError(
            f"{spec} does not divide {name!r} of shape {shape} into {tuple(parts)} parts; give "
            "that leaf another spec, or change its size"
        )


def add_axes(spec: PartitionSpec, axes: Entry, shape: Shape, mesh: Mesh) -> PartitionSpec | None:
    """Splits one more dimension over those of `axes` that `spec` lacks; None if none divides.

    The longest free dimension is chosen. If no free one divides, a dimension that is already split
    is split further. GPT-2's `(50257, 768)` embedding needs that, as its first length is odd.
    """
    added = tuple(axis for axis in axes_in(axes) if axis not in used_axes(spec))
    if not added:
        return spec
    result = entries(spec, len(shape))
    joined = [axes_in(entry) + added for entry in result]
    fitting = [i for i, length in enumerate(shape) if length % count_parts(joined[i], mesh) == 0]
    if not fitting:
        return None
    best = max(fitting, key=lambda i: (not result[i], shape[i]))
    result[best] = joined[best] if len(joined[best]) > 1 else joined[best][0]
    return PartitionSpec(*result)


def _sharding_of(array: object) -> Sharding | None:
    if not compat.is_tracer(array):
        return getattr(array, "sharding", None)
    typed = jax.typeof(array).sharding  # inside a transform, only Explicit axes are known
    return typed if used_axes(typed.spec) else None


def is_split(array: object) -> bool:
    """Says whether an array, or a shape with a sharding, is divided among devices."""
    sharding = _sharding_of(array)
    return sharding is not None and not sharding.is_fully_replicated


def spec_on(mesh: Mesh, array: object) -> PartitionSpec | None:
    """Returns an array's own spec, if it splits the array and also means something on `mesh`.

    The array may be on another mesh. Axes are matched by name, and those that `mesh` lacks are
    dropped, as are the entries that no longer divide their dimension.
    """
    sharding = _sharding_of(array)
    if not isinstance(sharding, NamedSharding):
        return None
    kept: list[Entry] = []
    for entry, length in zip(sharding.spec, getattr(array, "shape", ()), strict=False):
        axes = tuple(axis for axis in axes_in(entry) if axis in mesh.shape)
        fits = axes and length % count_parts(axes, mesh) == 0
        kept.append((axes if len(axes) > 1 else axes[0]) if fits else None)
    return PartitionSpec(*kept) if any(kept) else None


def transpose(spec: PartitionSpec, dims: tuple[int, ...]) -> PartitionSpec:
    """Returns the spec of `array.transpose(dims)`, given that of the array."""
    if dims == tuple(sorted(dims)):
        return spec
    own = entries(spec, len(dims))
    return PartitionSpec(*(own[i] for i in dims))
