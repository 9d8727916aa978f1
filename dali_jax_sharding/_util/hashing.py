"""Hashes that stay the same across machines and releases. Saved formats depend on them."""

import hashlib
import json
from typing import Any

import numpy as np


def digest(*parts: Any) -> str:
    """Hashes JSON-serialisable values to 32 hexadecimal digits."""
    text = json.dumps(parts, sort_keys=True, separators=(",", ":"))
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def key64(*parts: Any) -> int:
    """Derives a 64-bit random key from JSON-serialisable values."""
    return int(digest(*parts)[:16], 16)


def mix64(values: np.ndarray, key: int) -> np.ndarray:
    """Hashes each integer to a uint64, as the SplitMix64 generator does. No two collide."""
    mixed = values.astype(np.uint64, copy=False) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(31))
