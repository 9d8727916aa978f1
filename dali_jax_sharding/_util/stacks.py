"""The sharding of a pmap stack, which the loader and the pmap conversions share.

A stack is an `(n, ...)` array whose slice i is on device i, as `jax.pmap` takes and returns it.
"""

from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dali_jax_sharding._util.compat import Device


def stack_sharding(devices: Sequence[Device]) -> NamedSharding:
    """Shards axis 0 over `devices`, so that `jax.pmap` takes the array with no transfer.

    That needs a one-dimensional mesh with an Auto axis, in the order of `pmap`'s own devices.
    """
    devices = list(devices.flat if isinstance(devices, np.ndarray) else devices)
    local = {
        device
        for device in devices
        if isinstance(device, jax.Device) and device.process_index == jax.process_index()
    }
    if not devices or len(local) != len(devices):
        raise ValueError(
            f"devices must be distinct JAX devices of this process, got {devices}; "
            "use a sharding for the devices of several processes"
        )
    # `Mesh` gives Auto axes on every release; pmap refuses Explicit ones.
    return NamedSharding(Mesh(np.array(devices), ("devices",)), PartitionSpec("devices"))
