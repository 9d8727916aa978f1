"""`ImageFolder`."""

import os
import pathlib
import warnings
from collections.abc import Iterable, Iterator

from dali_jax_sharding._util.progress import Progress
from dali_jax_sharding.datasets.formats.labelled_files import (
    LabelledFiles,
    Listing,
    class_list,
    class_name,
)
from dali_jax_sharding.datasets.storage import LOCAL, FileStatus, Path

_EXTENSIONS = tuple(
    ".jpg .jpeg .jpe .jfif .png .bmp .tif .tiff .webp .jp2 .pnm .ppm .pgm .pbm".split()
)


class ImageFolder(LabelledFiles):
    """The images below `root`, labelled by the top-level folder that they are in.

    Its fields are `"data"`, the file's bytes, and `"label"`. Nested folders and symbolic links
    are followed. Hidden folders and folders with no image take no label. Files that are passed
    over are counted in one warning.

    Args:
        root: a folder with one folder for each class.
        classes: the class names in label order. Give a validation set the training set's, so
            that a class which it lacks does not shift the others.

    Attributes:
        classes: the class names; by default the folders' names, sorted.
    """

    classes: list[str]

    def __init__(self, root: Path, *, classes: Iterable[str] | None = None) -> None:
        root = os.path.abspath(root)
        if not os.path.isdir(root):
            raise ValueError(f"{root!r} is not a folder; for a list of files use Manifest")
        given = None if classes is None else class_list(classes)
        listing, scan = Listing(), _Scan(root)
        owners: list[str] = []
        with Progress("Listing images") as progress:
            for folder in scan.class_folders:
                owner = class_name(folder.name)
                for name, status in scan.images(folder):
                    listing.add(name, status)
                    owners.append(owner)
                    progress.advance()
        if not owners:
            raise ValueError(
                f"found no image in a class folder of {root!r}; expected root/class/image, "
                f"ending in one of {' '.join(_EXTENSIONS)}"
            )
        self.classes = given or list(dict.fromkeys(owners))
        label_of = {name: label for label, name in enumerate(self.classes)}
        if unknown := sorted(set(owners) - set(label_of)):
            raise ValueError(
                f"the folders {unknown[:10]} of {root!r} are not in classes; add them to it, or "
                "move them away"
            )
        if scan.passed_over:
            warnings.warn(
                f"passed over {scan.passed_over} file(s) that are hidden, broken links, not "
                f"images or not in a class folder of {root!r}, such as {scan.example!r}",
                stacklevel=2,
            )
        super().__init__(root, listing, [label_of[owner] for owner in owners])


class _Scan:
    """Walks the class folders, in an order that does not depend on the file system."""

    def __init__(self, root: str) -> None:
        self.passed_over, self.example = 0, ""
        self.class_folders = []
        for entry in _entries(root):
            if not _is_folder(entry):
                self._pass_over(entry.name)
            elif not _is_hidden(entry):
                self.class_folders.append(entry)
        plain = {_identity(one.path) for one in self.class_folders if not one.is_symlink()}
        self.class_folders = [  # a link such as `latest` is no second class
            one
            for one in self.class_folders
            if not one.is_symlink() or _identity(one.path) not in plain
        ]
        real = pathlib.Path(root).resolve()
        self._above = {_identity(folder) for folder in (real, *real.parents)}
        self._classes = {_identity(folder.path) for folder in self.class_folders}

    def images(self, folder: os.DirEntry[str]) -> Iterator[tuple[str, FileStatus]]:
        """Yields a class's images. A link up the tree or to a class is not followed."""
        if _identity(folder.path) in self._above:
            return
        pending, seen = [(folder.path, folder.name)], set()
        while pending:
            path, relative = pending.pop()
            below = []
            for entry in _entries(path):
                name = f"{relative}/{entry.name}"
                if _is_folder(entry):
                    identity = _identity(entry.path)
                    known = identity in seen or identity in self._above or identity in self._classes
                    if not known and not _is_hidden(entry):
                        seen.add(identity)
                        below.append((entry.path, name))
                elif status := _image_status(entry):
                    yield name, status
                else:
                    self._pass_over(name)
            pending += reversed(below)

    def _pass_over(self, name: str) -> None:
        self.passed_over += 1
        self.example = self.example or name


def _entries(path: str) -> list[os.DirEntry[str]]:
    return sorted(LOCAL.list(path), key=lambda entry: class_name(entry.name))


def _identity(path: Path) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino


def _is_hidden(entry: os.DirEntry[str]) -> bool:
    return entry.name.startswith(".") or entry.name in ("__MACOSX", "@eaDir")


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


def _image_status(entry: os.DirEntry[str]) -> FileStatus | None:
    if _is_hidden(entry) or not entry.name.lower().endswith(_EXTENSIONS):
        return None
    return LOCAL.status(entry.path)
