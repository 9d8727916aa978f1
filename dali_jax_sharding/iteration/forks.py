"""Lets a forked child exit, though it has inherited pipelines and JAX's clients.

A child has none of its parent's threads. The destructors of a DALI pipeline and of a JAX client
wait for their threads, so in a child they hang or crash. There they must never run.
"""

import ctypes
import os
import sys

from dali_jax_sharding._util.compat import Device

_clients: set[object] = set()


def watch(device: Device) -> None:
    """Notes that batches are placed on a device, so that children leave its client alone."""
    _clients.add(device.client)


def _abandon_inherited() -> None:
    inherited = list(_clients)
    if "dali_jax_sharding.dali.private" in sys.modules:  # otherwise we have built no pipeline
        from dali_jax_sharding.dali import private

        inherited += private.disown_built_pipelines()
    # A reference that nobody owns. One in a global would be dropped when the interpreter ends.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


os.register_at_fork(after_in_child=_abandon_inherited)
