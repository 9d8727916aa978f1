"""Turns the `paths` argument of a dataset into a list of files.

The order decides each sample's index, so it is part of what a saved state depends on.
"""

import fnmatch
import itertools
import os
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

from dali_jax_sharding.datasets.formats import folders
from dali_jax_sharding.datasets.formats.file_names import in_form
from dali_jax_sharding.datasets.storage import LOCAL, Path, Storage

Paths = Path | Iterable[Path]

_WILDCARD = re.compile(r"[*?]|\[.+\]")
_BRACES = re.compile(r"\{(?:([0-9]+)\.\.([0-9]+)|([^{}]*,[^{}]*))\}")


def locate(paths: Paths, storage_options: Mapping[str, Any] | None) -> tuple[Storage, list[str]]:
    """Gives the storage that holds the files, and their paths there, as `expand` lists them."""
    if storage_options:
        raise ValueError("storage_options is for URLs, and these paths are local; leave it out")
    return LOCAL, expand(paths)


def expand(paths: Paths, *, enter_folders: bool = False) -> list[str]:
    """Lists the files, by absolute path.

    A list keeps its order. The files of one pattern or folder are sorted by path, as text. A
    broken link is listed too, so that whoever reads it reports it.

    Args:
        paths: a path, a pattern, or a list of them. A pattern may have `*`, `?`, `[a-z]`, `**`
            for any depth of folders, a range such as `{000..127}`, and choices such as `{a,b}`.
            A name that exists as it is written is never taken for a pattern.
        enter_folders: whether a folder stands for all files below it. Otherwise it is an error.

    Raises:
        ValueError: if a path does not exist, or a pattern matches nothing.
    """
    if isinstance(paths, set | frozenset):
        raise TypeError("paths is a set, whose order differs between processes; pass sorted(paths)")
    listed = [*paths] if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
    if not listed:
        raise ValueError("paths is an empty list; give at least one file")
    files = []
    for one in listed:
        if not isinstance(one, str | os.PathLike) or not os.fspath(one):
            raise TypeError(f"paths must be a path, a pattern or a list of them, got {one!r:.80}")
        files += _files_of(os.path.abspath(os.fsdecode(one)), enter_folders)
    return files


def _files_of(pattern: str, enter_folders: bool) -> list[str]:
    if LOCAL.status(pattern):
        return [pattern]
    found = set()
    for path in _matches(pattern):
        if not LOCAL.is_folder(path):
            found.add(path)
        elif enter_folders:
            below = folders.walk(path, LOCAL.ancestry(path))
            found.update(e.path for _, e in below if _is_file(e) and not folders.is_hidden(e))
        else:
            raise ValueError(
                f"{path!r} is a folder; give a pattern for the files in it, such as "
                f"{os.path.join(path, '*' + _commonest_ending(path))!r}"
            )
    if not found:
        raise ValueError(f"there is no file in {pattern!r}")
    return sorted(found, key=lambda path: (in_form("NFC", path), path))


def _commonest_ending(folder: str) -> str:
    endings = [os.path.splitext(entry.name)[1] for entry in folders.entries(folder)][:100]
    return max(endings, key=endings.count, default="")


def _is_file(entry: folders.Entry) -> bool:
    """Counts a broken link, but not a pipe or a device, whose read might never return."""
    if entry.is_symlink():
        return LOCAL.status(entry.path) is not None or LOCAL.identity(entry.path) is None
    return entry.is_file()


def _matches(pattern: str) -> Iterator[str]:
    """Yields the files and folders that a pattern matches."""
    # The leading part that exists is no pattern, even if it is a folder named "data [v2]".
    base = pattern
    while LOCAL.identity(base) is None:
        base = os.path.dirname(base)
    rest = pattern[len(base) :].lstrip("/")
    # A missing shard must not pass unnoticed, so each choice in braces must match something.
    # Choices after a wildcard need not: `*.{jpg,png}` may find only JPEGs.
    for _, group in itertools.groupby(_choices(rest), lambda one: _WILDCARD.split(one)[0]):
        choices = list(group)
        matched = [path for one in choices for path in _glob(base, one.split("/"), frozenset())]
        if not matched:
            missing = os.path.join(base, choices[0])
            how = "matches no file" if _WILDCARD.search(choices[0]) else "does not exist"
            origin = "" if missing == pattern else f", which {pattern!r} names,"
            raise ValueError(f"{missing!r}{origin} {how}")
        yield from matched


def _choices(pattern: str) -> Iterator[str]:
    """Expands braces as a shell does: `a-{08..10}` is `a-08`, `a-09` and `a-10`."""
    match = _BRACES.search(pattern)
    if match is None:
        yield pattern
        return
    first, last, listed = match.groups()
    if listed is None:
        padded = any(len(end) > 1 and end.startswith("0") for end in (first, last))
        width = max(len(first), len(last)) if padded else 1
        low, high = sorted((int(first), int(last)))
        choices: Iterable[str] = (f"{number:0{width}}" for number in range(low, high + 1))
    else:
        choices = listed.split(",")
    for choice in choices:
        yield from _choices(pattern[: match.start()] + choice + pattern[match.end() :])


def _glob(path: str, parts: list[str], inside: frozenset[Hashable]) -> Iterator[str]:
    """Matches the remaining parts of a pattern below `path`.

    `inside` holds the folders that `**` has passed through, so that a link cannot lead in a
    circle. As in a shell, a wildcard matches no hidden name. After `**`, only files match.
    """
    if not parts:
        if not (inside and LOCAL.is_folder(path)):
            yield path
        return
    part, rest = parts[0], parts[1:]
    literal = os.path.join(path, part) if part else path
    if LOCAL.identity(literal) is not None:
        yield from _glob(literal, rest, inside)
    elif _WILDCARD.search(part) and LOCAL.is_folder(path):
        visible = [e for e in LOCAL.list(path) if part[0] == "." or not folders.is_hidden(e)]
        if part == "**":
            inside |= LOCAL.ancestry(path)
            yield from _glob(path, rest or ["*"], inside)
            for entry in filter(folders.is_folder, visible):
                if LOCAL.identity(entry.path) not in inside:
                    yield from _glob(entry.path, parts, inside)
            return
        wanted = in_form("NFC", part).decode(errors="surrogateescape")
        for entry in visible:
            name = in_form("NFC", entry.name).decode(errors="surrogateescape")
            if fnmatch.fnmatchcase(name, wanted) and (folders.is_folder(entry) or _is_file(entry)):
                yield from _glob(entry.path, rest, inside)
