"""`Manifest`."""

import array
import functools
import os
import sys
import warnings
from collections.abc import Iterable

import numpy as np

from dali_jax_sharding._util import arguments
from dali_jax_sharding._util.progress import Progress
from dali_jax_sharding.datasets.formats.labelled_files import (
    LabelledFiles,
    Listing,
    class_list,
)
from dali_jax_sharding.datasets.formats.manifest import guessing, labels
from dali_jax_sharding.datasets.formats.manifest.text_lines import LineError, read_lines
from dali_jax_sharding.datasets.storage import LOCAL, FileStatus, Path


class Manifest(LabelledFiles):
    """The files that a CSV, a TSV or one of DALI's `path label` lists names, in its order.

    Its fields are `"data"`, the file's bytes, and `"label"`. The encoding, the delimiter, a title,
    a header and the two columns are found from the file. Where that is ambiguous, the error gives
    the line and the argument that settles it. A line may have 65,536 characters, and an integer
    label may be from 0 to 9,999,999.

    Args:
        path: the manifest.
        root: the folder that its paths are relative to; by default its own.
        classes: the class names in label order; by default the names that occur, sorted.
        delimiter: one character. A space means that the label is a line's last word.
        encoding: the name of a Python codec.
        skip_rows: how many lines stand above the table.
        header: whether the table's first row names its columns.
        path_column: the name of the column with the paths, or its index from 0.
        label_column: the same for the labels.
    """

    def __init__(
        self,
        path: Path,
        root: Path | None = None,
        *,
        classes: Iterable[str] | None = None,
        delimiter: str | None = None,
        encoding: str | None = None,
        skip_rows: int | None = None,
        header: bool | None = None,
        path_column: int | str | None = None,
        label_column: int | str | None = None,
    ) -> None:
        path = os.path.abspath(path)
        self._root = os.path.dirname(path) if root is None else os.path.abspath(root)
        if not os.path.isfile(path):
            raise ValueError(f"{path!r} is not a file; for class folders use ImageFolder")
        if not os.path.isdir(self._root):
            raise ValueError(f"root={self._root!r} is not a folder")
        if delimiter is not None and not (isinstance(delimiter, str) and len(delimiter) == 1):
            raise ValueError(f"delimiter must be one character, got {delimiter!r}")
        try:
            "".encode(encoding or "utf-8")
        except LookupError:
            raise ValueError(
                f"encoding={encoding!r} is not a text encoding that Python knows"
            ) from None
        hints = guessing.Hints(
            delimiter,
            None if skip_rows is None else arguments.integer("skip_rows", skip_rows, least=0),
            header,
            _column("path_column", path_column),
            _column("label_column", label_column),
        )
        given = None if classes is None else class_list(classes)
        try:
            listing, codes, first_lines = self._read(path, encoding, hints)
            numbers, self._class_names = labels.number_labels(first_lines, given)
        except LineError as error:
            raise ValueError(f"{path}, {error}") from None
        super().__init__(self._root, listing, np.array(numbers, np.int32)[codes])

    @functools.cached_property
    def classes(self) -> list[str]:  # type: ignore[override]
        """The class names. For integer labels they are "0" up to the highest label."""
        return self._class_names or [str(label) for label in range(self._labels.max() + 1)]

    def _read(
        self, path: str, encoding: str | None, hints: guessing.Hints
    ) -> tuple[Listing, np.ndarray, dict[str, int]]:
        """Returns the files, each one's index into the distinct labels, and those labels."""
        listing, codes, found = Listing(), array.array("i"), 0
        code_of: dict[str, int] = {}
        first_lines: dict[str, int] = {}

        def exists(name: str) -> bool:  # a title may well name the manifest itself
            name, status = self._find(name)
            return status is not None and not os.path.samefile(os.path.join(self._root, name), path)

        rows = guessing.entries(read_lines(path, encoding), hints, exists)
        with Progress("Reading manifest") as progress:
            for line, written, label in rows:
                name, status = self._find(written)
                if status is None and found and not guessing.has_extension(name):
                    raise LineError(line, f"{name!r:.200} is not a file; mend or remove the row")
                found += status is not None
                listing.add(name, status)
                codes.append(code_of.setdefault(label, len(code_of)))
                first_lines.setdefault(label, line)
                progress.advance()
        if not codes:
            raise ValueError(f"{path} lists no file; each row needs a path and a label")
        if not found:
            warnings.warn(
                f"none of the files in {path} is in {self._root!r}; pass root= with their folder",
                stacklevel=3,
            )
        return listing, np.asarray(codes), first_lines

    def _find(self, written: str) -> tuple[str, FileStatus | None]:
        """Looks for a file as it is written, then with a Windows path's backslashes turned."""
        if not written.isascii() and sys.getfilesystemencoding() == "ascii":
            written = os.fsdecode(written.encode())  # a job's locale may be unset; names are UTF-8
        for name in dict.fromkeys((written, written.replace("\\", "/"))):
            if status := LOCAL.status(os.path.join(self._root, name)):
                return name, status
        return name, None


def _column(argument: str, column: guessing.Column) -> guessing.Column:
    if column is None or isinstance(column, str):
        return column
    return arguments.integer(argument, column, least=0)
