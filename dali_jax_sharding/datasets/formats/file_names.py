"""Finds a file whose name was written down on another system.

An accented letter has two forms in Unicode: one character (NFC), or a letter followed by its accent
(NFD), which macOS often stores. They look alike, but on Linux they are different file names, and
copying a dataset may turn one into the other.
"""

import contextlib
import os
import sys
import unicodedata
from typing import Literal

from dali_jax_sharding.datasets.storage import LOCAL, FileStatus


def in_form(form: Literal["NFC", "NFD"], name: str) -> bytes:
    """Gives a file name's bytes in one Unicode form, whatever this process's locale is."""
    if name.isascii():
        return name.encode()
    text = os.fsencode(name).decode("utf-8", "surrogateescape")
    return unicodedata.normalize(form, text).encode("utf-8", "surrogateescape")


def for_this_system(written: str) -> str:
    """A job's locale is often unset. Python then takes names for ASCII, though they are UTF-8."""
    if not written.isascii() and sys.getfilesystemencoding() == "ascii":
        return os.fsdecode(written.encode(errors="surrogateescape"))
    return written


class FileFinder:
    """Looks up the paths that a manifest or a table gives, below one root."""

    def __init__(self, root: str) -> None:
        self.root = root
        self._accented: dict[str, dict[bytes, list[str]]] = {}

    def find(self, written: str) -> tuple[str, FileStatus | None]:
        """Returns the file's real name and its status. A missing file has no status.

        The name is tried as it is written, then with Windows's backslashes as slashes, and then
        with its accents in whichever form the folders have them.
        """
        written = for_this_system(written)
        for name in dict.fromkeys((written, written.replace("\\", "/"))):
            if status := LOCAL.status(os.path.join(self.root, name)):
                return name, status
        if not name.isascii():
            respelt = self._respelt(name)
            if status := LOCAL.status(os.path.join(self.root, respelt)):
                return respelt, status
        return name, None

    def _respelt(self, name: str) -> str:
        """Goes part by part, since a folder's name may have one form and a file's the other."""
        found = "/" if name.startswith("/") else ""
        for part in filter(None, name.split("/")):
            if not part.isascii():
                spellings = self._names_in(os.path.join(self.root, found)).get(in_form("NFC", part))
                if spellings and len(spellings) == 1:
                    part = spellings[0]
            found = os.path.join(found, part)
        return found

    def _names_in(self, folder: str) -> dict[bytes, list[str]]:
        """Lists a folder's names that are not ASCII, by their NFC form."""
        if folder not in self._accented:
            names: dict[bytes, list[str]] = {}
            with contextlib.suppress(OSError, ValueError):  # then the file counts as missing
                for entry in LOCAL.list(folder):
                    if not entry.name.isascii():
                        names.setdefault(in_form("NFC", entry.name), []).append(entry.name)
            self._accented[folder] = names
        return self._accented[folder]
