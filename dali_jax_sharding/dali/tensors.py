"""DALI's batches as the rows that placement takes."""

import ctypes
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from nvidia.dali import tensors, types

from dali_jax_sharding._util import compat
from dali_jax_sharding.errors import DataError
from dali_jax_sharding.placement import buffers
from dali_jax_sharding.placement.buffers import DeviceRows, Rows

Batch: TypeAlias = tensors.TensorListCPU | tensors.TensorListGPU
"""One output of one step."""


def to_rows(batch: Batch, *, copy: bool) -> Rows:
    """Wraps a `TensorList`. With `copy`, the result survives DALI's overwriting the buffer."""
    if not isinstance(batch, tensors.TensorListCPU):
        return copied_on_device(batch) if copy else device_rows(batch)
    if batch.is_dense_tensor():
        array = np.asarray(batch.as_tensor())
        return buffers.aligned_copy(array) if copy else array
    return [np.array(sample) if copy else np.asarray(sample) for sample in batch]


def device_rows(batch: Batch) -> DeviceRows:
    """Hands a batch over through DLPack, so that it never visits the host."""
    return DeviceRows(
        shapes=[tuple(shape) for shape in batch.shape()],
        dtype=np.dtype(types.to_numpy_type(batch.dtype)),
        export=lambda shape: batch.as_reshaped_tensor(list(shape)),
        export_row=lambda row: batch[row],
        copy_row=lambda row, address: batch[row].copy_to_external(ctypes.c_void_p(address)),
    )


def copied_on_device(batch: Batch) -> jax.Array:
    """Copies a GPU batch into memory that JAX owns."""
    if not batch.is_dense_tensor():
        raise DataError(
            f"a GPU output is ragged ({batch.shape()[:4]}) in a pipeline that reuses its "
            "buffers; give the samples one shape, or use exec_dynamic=True without no_copy"
        )
    with compat.enable_x64(True):
        # The copy must have finished before DALI gets the buffer back.
        return jnp.copy(buffers.from_dlpack(batch.as_tensor())).block_until_ready()
