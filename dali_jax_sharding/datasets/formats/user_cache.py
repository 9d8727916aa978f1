"""Where the library keeps what it derives from a user's files, if the user names no folder."""

import os
import pathlib


def default_folder(kind: str) -> pathlib.Path:
    """Follows the XDG convention: `$XDG_CACHE_HOME` if it is an absolute path, else `~/.cache`."""
    chosen = os.environ.get("XDG_CACHE_HOME", "")
    base = pathlib.Path(chosen) if os.path.isabs(chosen) else pathlib.Path.home() / ".cache"
    return base / "dali_jax_sharding" / kind
