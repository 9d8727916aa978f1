"""Imports the packages that only some features need, and names the extra that installs them."""

import importlib
from typing import Any

EXTRAS = {
    "pyarrow": ("pyarrow", "arrow"),
    "obstore": ("obstore", "remote"),
    "google.protobuf": ("protobuf", "tfrecord"),
    "google_crc32c": ("google-crc32c", "tfrecord"),
    "cv2": ("opencv-python-headless", "resize"),
    "orbax.checkpoint": ("orbax-checkpoint", "orbax"),
}
"""For each module, its package and the extra."""


def require(module: str, feature: str) -> Any:
    """Returns a module of `EXTRAS`, or raises an `ImportError` that says how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package, extra = EXTRAS[module]
        raise type(error)(
            f"{feature} needs {package}: install the {extra!r} extra, or {package} itself",
            name=module,
        ) from error
