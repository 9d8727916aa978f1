"""The sharding of a pmap stack, which the loader and the pmap conversions share."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dali_jax_sharding._util.compat import Device


def stack_sharding(devices: Sequence[Device]) -> NamedSharding:
    """Shards axis 0 over `devices`, in the one form that `jax.pmap` takes with no transfer."""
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
