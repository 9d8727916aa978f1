"""Hashes that stay the same across machines and releases. Saved formats depend on them."""

import hashlib
import json
from typing import Any


def digest(*parts: Any) -> str:
    """Hashes JSON-serialisable values to 32 hexadecimal digits."""
    text = json.dumps(parts, sort_keys=True, separators=(",", ":"))
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def key64(*parts: Any) -> int:
    """Derives a 64-bit random key from JSON-serialisable values."""
    return int(digest(*parts)[:16], 16)
