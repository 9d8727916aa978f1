"""Walks folders, in an order that is the same on every file system."""

import os
import unicodedata
from collections.abc import Collection, Hashable, Iterator

from dali_jax_sharding.datasets.storage import LOCAL

Entry = os.DirEntry[str]


def entries(folder: str) -> list[Entry]:
    """Lists a folder by name. A name sorts alike whichever Unicode form its accents have."""
    return sorted(LOCAL.list(folder), key=lambda entry: unicodedata.normalize("NFC", entry.name))


def is_hidden(entry: Entry) -> bool:
    """Also counts the folders of metadata that macOS's archiver and Synology's servers add."""
    return entry.name.startswith(".") or entry.name in ("__MACOSX", "@eaDir")


def is_folder(entry: Entry) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


def walk(folder: str, fences: Collection[Hashable]) -> Iterator[tuple[str, Entry]]:
    """Yields all that is below a folder and is no folder itself, with its path from there.

    A folder's files come before those of its subfolders. Links are followed, but no folder is
    entered twice, and neither are hidden folders and those whose identity is in `fences`.
    """
    pending, seen = [(folder, "")], set()
    while pending:
        path, prefix = pending.pop()
        below = []
        for entry in entries(path):
            if not is_folder(entry):
                yield prefix + entry.name, entry
                continue
            identity = LOCAL.identity(entry.path)
            if identity not in seen and identity not in fences and not is_hidden(entry):
                seen.add(identity)
                below.append((entry.path, f"{prefix}{entry.name}/"))
        pending += reversed(below)
