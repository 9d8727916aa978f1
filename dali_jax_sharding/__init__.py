"""NVIDIA DALI pipelines as sharded JAX arrays, and model state on the same mesh."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from dali_jax_sharding._public import *  # noqa: F403
else:
    # The names in `_public.py` are imported on first use, so that the command line starts without
    # JAX, and can still set its options. A type checker must not see these two functions, or it
    # would accept any misspelt name.

    def __getattr__(name: str) -> Any:
        if name == "orbax":
            return importlib.import_module(f"{__name__}.orbax")
        if name == "__all__" or not name.startswith("_"):
            listed = vars(importlib.import_module(f"{__name__}._public"))
            public = {key: value for key, value in listed.items() if not key.startswith("_")}
            globals().update(public, __all__=sorted(public))
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "__version__"]
