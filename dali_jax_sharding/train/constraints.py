"""`constrain`: one way to ask for a sharding, whatever the mesh's axis types."""

from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec, Sharding

from dali_jax_sharding._util import compat
from dali_jax_sharding.train import nnx_state, trees
from dali_jax_sharding.train.trees import PyTree


def constrain(tree: PyTree, shardings: PyTree) -> PyTree:
    """Gives the arrays of `tree` their shardings, inside `jit` or outside, on any axis types.

    Args:
        tree: a pytree. Leaves that are not arrays are left alone.
        shardings: a `Sharding`, a `PartitionSpec` or None (no constraint), or a prefix of `tree`
            with those as leaves. A spec refers to the current mesh, which `jit_step` sets, or
            else the array's own; with no mesh it does nothing. Where one entry stands for
            several arrays, it is cut to each one's rank.

    Examples:
        >>> import jax, numpy as np, dali_jax_sharding as djs
        >>> from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
        >>> rows = NamedSharding(Mesh(jax.devices()[:4], ("data",)), P("data"))
        >>> tree = djs.constrain({"x": np.ones((8, 3)), "name": "kept"}, rows)
        >>> tree["x"].addressable_data(0).shape, tree["name"]
        ((2, 3), 'kept')
    """
    # The two trees are matched by their keys, not by their structure, so that a Flax `FrozenDict`
    # of specs fits a plain dict of arrays, and the spec of a parameter fits its box.
    wanted = dict(trees.named_leaves(shardings, is_leaf=_is_entry))
    for keys, entry in wanted.items():
        if not _is_entry(entry):
            raise TypeError(
                f"shardings holds {entry!r} at {trees.join(keys)!r}; use a Sharding, a "
                "PartitionSpec (a tuple is not one) or None"
            )
    unused = {keys for keys, entry in wanted.items() if keys and entry is not None}
    leaves = []
    for keys, leaf in trees.named_leaves(tree):
        prefix = next((keys[:n] for n in range(len(keys) + 1) if keys[:n] in wanted), None)
        unused.discard(prefix)
        if trees.is_array(leaf):
            if prefix is None:
                raise ValueError(
                    f"shardings has no entry for {trees.join(keys)!r}; add one, or None"
                )
            try:
                leaf = _constrain_leaf(leaf, wanted[prefix], shared=prefix != keys)
            except ValueError as error:
                error.add_note(f"The leaf is {trees.join(keys)!r}.")
                raise
        leaves.append(leaf)
    if unused:
        raise ValueError(
            f"shardings has an entry for {trees.join(min(unused))!r}, but tree has none"
        )
    return nnx_state.restore_sharing(tree, jax.tree.unflatten(jax.tree.structure(tree), leaves))


def _is_entry(node: object) -> bool:
    return node is None or isinstance(node, Sharding | PartitionSpec)


def _constrain_leaf(leaf: Any, wanted: Sharding | PartitionSpec | None, *, shared: bool) -> Any:
    """Constrains one array. `shared` says that `wanted` was given for a whole subtree."""
    if isinstance(wanted, PartitionSpec):
        mesh = _mesh_for(leaf)
        wanted = None if mesh is None else NamedSharding(mesh, wanted)
    if wanted is None:
        return leaf
    if shared:
        wanted = compat.fit_to_rank(wanted, leaf.ndim)
    if not isinstance(wanted, NamedSharding):
        return jax.lax.with_sharding_constraint(leaf, wanted)
    if not compat.is_tracer(leaf) and isinstance(wanted.mesh, Mesh):
        return jax.device_put(leaf, wanted)
    # `reshard` acts on Explicit axes alone, and `with_sharding_constraint` on Auto axes alone.
    if (explicit := _keep_axes(wanted, AxisType.Explicit)) is not None:
        leaf = compat.reshard(leaf, explicit)
    if (auto := _keep_axes(wanted, AxisType.Auto)) is not None:
        leaf = jax.lax.with_sharding_constraint(leaf, auto)
    return leaf


def _mesh_for(leaf: Any) -> Mesh | AbstractMesh | None:
    """Returns the mesh that a bare spec refers to: the current one, else the array's own."""
    if compat.is_tracer(leaf):
        meshes = [jax.sharding.get_abstract_mesh(), jax.typeof(leaf).sharding.mesh]
    else:
        own = getattr(getattr(leaf, "sharding", None), "mesh", None)
        meshes = [compat.context_mesh(), jax.sharding.get_abstract_mesh(), own]
        # Moving a real array needs devices, so a mesh that has them goes before an abstract one.
        meshes.sort(key=lambda mesh: not isinstance(mesh, Mesh))
    return next((mesh for mesh in meshes if mesh is not None and not mesh.empty), None)


def _keep_axes(sharding: NamedSharding, kind: AxisType) -> NamedSharding | None:
    """Keeps the mesh axes of one type in a sharding; None if the mesh has no such axis."""
    mesh = sharding.mesh
    types = dict(zip(mesh.axis_names, mesh.axis_types or (), strict=True))
    if kind not in types.values():
        return None
    if len(set(types.values())) == 1:
        return sharding
    entries = []
    for entry in sharding.spec:
        axes = entry if isinstance(entry, tuple) else (entry,)
        entries.append(tuple(axis for axis in axes if types.get(axis) == kind) or None)
    return NamedSharding(mesh, PartitionSpec(*entries))
