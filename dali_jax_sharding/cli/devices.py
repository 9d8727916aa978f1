"""The devices that the commands load onto."""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def over_local_devices() -> NamedSharding:
    return NamedSharding(Mesh(np.array(jax.local_devices()), ("data",)), PartitionSpec("data"))


def default_batch_size(per_device: int, least: int) -> int:
    """Gives a size that the devices divide, with at least `least` rows in all."""
    devices = jax.local_device_count()
    return devices * max(per_device, -(-least // devices))
