"""NVIDIA DALI pipelines as sharded JAX arrays, and model state on the same mesh."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dali_jax_sharding.builders import data_iterator as data_iterator
    from dali_jax_sharding.builders import decoder_device as decoder_device
    from dali_jax_sharding.builders import load as load
    from dali_jax_sharding.caching import cache as cache
    from dali_jax_sharding.datasets.folder import ImageFolder as ImageFolder
    from dali_jax_sharding.datasets.manifest import Manifest as Manifest
    from dali_jax_sharding.errors import DataError as DataError
    from dali_jax_sharding.iterator import ShardedIterator as ShardedIterator
    from dali_jax_sharding.placement.collate import pad_to as pad_to
    from dali_jax_sharding.placement.collate import resize_to as resize_to
    from dali_jax_sharding.train.constraints import constrain as constrain
    from dali_jax_sharding.train.init import init_state as init_state
    from dali_jax_sharding.train.loops import masked_mean as masked_mean
    from dali_jax_sharding.train.loops import microbatches as microbatches
    from dali_jax_sharding.train.loops import scan as scan
    from dali_jax_sharding.train.pmap import from_pmap as from_pmap
    from dali_jax_sharding.train.pmap import replicate as replicate
    from dali_jax_sharding.train.pmap import to_pmap as to_pmap
    from dali_jax_sharding.train.pmap import unreplicate as unreplicate
    from dali_jax_sharding.train.shardings import fsdp as fsdp
    from dali_jax_sharding.train.shardings import state_shardings as state_shardings
    from dali_jax_sharding.train.step import jit_step as jit_step

__version__ = "0.1.0"

# Names are imported on first use, so that the command line starts without JAX.
_HOMES = {
    "DataError": "errors",
    "ImageFolder": "datasets.folder",
    "Manifest": "datasets.manifest",
    "ShardedIterator": "iterator",
    "cache": "caching",
    "constrain": "train.constraints",
    "data_iterator": "builders",
    "decoder_device": "builders",
    "from_pmap": "train.pmap",
    "fsdp": "train.shardings",
    "init_state": "train.init",
    "jit_step": "train.step",
    "load": "builders",
    "masked_mean": "train.loops",
    "microbatches": "train.loops",
    "pad_to": "placement.collate",
    "replicate": "train.pmap",
    "resize_to": "placement.collate",
    "scan": "train.loops",
    "state_shardings": "train.shardings",
    "to_pmap": "train.pmap",
    "unreplicate": "train.pmap",
}

if not TYPE_CHECKING:  # a type checker should still report a misspelt name
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> Any:
        if name == "orbax":
            return importlib.import_module(f"{__name__}.orbax")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
