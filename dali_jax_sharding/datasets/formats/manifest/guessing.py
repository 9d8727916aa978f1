"""Finds the table in a manifest's lines: its delimiter, its header and its two columns."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence

from dali_jax_sharding.datasets.formats.text.cells import (
    MEDIA_ENDINGS,
    SAMPLE_LINES,
    Row,
    extension,
    has_extension,
    split_rows,
    too_wide,
    used_width,
)
from dali_jax_sharding.datasets.formats.text.lines import LineError

Column = int | str | None

_DELIMITERS = ("\t", ";", ",", " ")
_PATH_NAMES = (
    "path filepath imagepath imgpath audiopath relativepath file filename imagefile fname "
    "image img imagename audio wav"
).split()
_LABEL_NAMES = "label labels class classname classid labelid labelname target category".split()


@dataclasses.dataclass(frozen=True)
class Hints:
    """`Manifest`'s arguments about the file's layout. None means that it is to be guessed."""

    delimiter: str | None
    skip_rows: int | None
    header: bool | None
    path_column: Column
    label_column: Column


def entries(
    lines: Iterator[str], hints: Hints, exists: Callable[[str], bool]
) -> Iterator[tuple[int, str, str]]:
    """Yields the line number, path and label of each row."""
    skipped = sum(1 for _ in itertools.islice(lines, hints.skip_rows or 0))
    sample = list(itertools.islice(lines, SAMPLE_LINES))
    sniffer = _Sniffer(hints, exists)
    delimiter = hints.delimiter or sniffer.delimiter(sample, skipped)
    check = functools.partial(_refuse_swallowed_rows, delimiter)
    rows = split_rows(itertools.chain(sample, lines), delimiter, skipped, check)
    rows = (row for row in rows if not sniffer.is_comment(row[1]))
    top = list(itertools.islice(rows, SAMPLE_LINES))
    if not top:
        return
    header, start = sniffer.start(top)
    if start == len(top):
        return
    path_at, label_at = sniffer.columns(header, top[start:])
    width = len(header[1]) if header else used_width(top[start][1])
    for number, cells in itertools.chain(top[start:], rows):
        if header and cells == header[1]:  # the header comes again where files were joined
            continue
        if len(cells) <= max(path_at, label_at) or not cells[path_at] or not cells[label_at]:
            raise LineError(
                number, f"{cells!r:.200} lacks a path or a label; mend the row, or pass delimiter="
            )
        if len(cells) > width and any(cells[width:]):
            raise too_wide(number, cells, width, delimiter)
        yield number, cells[path_at], cells[label_at]


def _refuse_swallowed_rows(delimiter: str, number: int, cells: list[str], _: list[str]) -> None:
    """Refuses a quoted value whose further lines look like rows, with a delimiter and a file name.

    A value may span lines, but such a one comes from a quote that was never closed.
    """
    for cell in cells:
        for line in cell.split("\n")[1:]:
            if delimiter in line and any(map(has_extension, line.split(delimiter))):
                raise LineError(number, "a quote is left open and takes in the next rows; close it")


def _key(name: str) -> str:
    """Reduces a heading to its letters and digits, so that "File Name" is "filename"."""
    return re.sub(r"[\W_]", "", name).lower()


def _named(cells: Sequence[str], given: Column, usual: Sequence[str]) -> list[int]:
    """Lists the columns whose heading is the given name, or else one of the usual ones.

    The first of the usual names wins over the others: "label" beside "category" is the label.
    """
    if isinstance(given, str):
        exact = [i for i, cell in enumerate(cells) if cell == given]
        return exact or [i for i, cell in enumerate(cells) if cell.lower() == given.lower()]
    keys = [_key(cell) for cell in cells]
    plainest = [i for i, key in enumerate(keys) if key == usual[0]]
    return plainest or [i for i, key in enumerate(keys) if key in usual]


class _Sniffer:
    """Works out the layout from the first rows. If two layouts fit, it raises and does not pick."""

    def __init__(self, hints: Hints, exists: Callable[[str], bool]) -> None:
        self._hints, self._exists = hints, exists
        # The endings of the listed files that exist. `start` fills this in.
        self._extensions: set[str] = set()

    def _is_path(self, cell: str) -> bool:
        """Says whether a cell names a file, which may be missing.

        A missing one must end as the existing files do, or as media files do. Otherwise a heading
        such as `file.name` would be taken for a path.
        """
        likely = not self._extensions or extension(cell) in {*self._extensions, *MEDIA_ENDINGS}
        return bool(cell) and ((likely and has_extension(cell)) or self._exists(cell))

    def _is_data(self, cells: Sequence[str]) -> bool:
        return len(cells) > 1 and any(map(self._is_path, cells))

    def is_comment(self, cells: Sequence[str]) -> bool:
        """Says whether a row was commented out with "#".

        It must name a file, since a header may begin with "#" too. A row whose first cell is an
        existing file, such as `#1.jpg`, is no comment.
        """
        first = cells[0]
        return (
            first.startswith("#")
            and first != "#"
            and any(map(has_extension, cells))
            and not self._exists(first)
        )

    def _is_header(self, cells: Sequence[str]) -> bool:
        """A header names both columns; or it names one, and is neither data nor a long title."""
        hints = self._hints
        path = _named(cells, hints.path_column, _PATH_NAMES)
        label = _named(cells, hints.label_column, _LABEL_NAMES)
        if hints.header is False or len(cells) < 2:
            return False
        return bool(path and label) or (
            bool(path or label) and not any(map(self._is_path, cells)) and len(cells[0]) < 40
        )

    def delimiter(self, sample: Sequence[str], skipped: int) -> str:
        """Tries each delimiter, and picks the one that turns up the most existing files.

        A tie goes to the one that gives the most cells that look like file names, then to one
        that gives a header, and then to the tab.
        """
        scores = {}
        for delimiter in _DELIMITERS:
            rows = [
                cells
                for line in sample
                for _, cells in split_rows([line.rstrip("\n")], delimiter, 0)
                if len(cells) > 1
            ]
            scores[delimiter] = (
                sum(any(map(self._exists, filter(None, cells))) for cells in rows),
                sum(any(map(has_extension, cells)) for cells in rows),
                delimiter != " " and any(map(self._is_header, rows)),
                delimiter == "\t" and bool(rows),  # " " splits at tabs too, and so ties
            )
        best = [one for one in _DELIMITERS if scores[one] == max(scores.values())]
        first = next((i for i, line in enumerate(sample, skipped + 1) if line.strip()), None)
        if len(best) > 1 and first is not None:
            raise LineError(
                first,
                f"cannot tell what separates a path from its label ({' or '.join(map(repr, best))}"
                "); each row needs both; pass delimiter=, or root= if the files are elsewhere",
            )
        return best[0]

    def start(self, top: Sequence[Row]) -> tuple[Row | None, int]:
        """Returns the header, if there is one, and the index of the first row of data."""
        hints = self._hints
        self._extensions = {
            extension(c) for _, cells in top for c in cells if c and self._exists(c)
        }
        if hints.skip_rows is not None and hints.header is not None:
            return (top[0], 1) if hints.header else (None, 0)
        # A header with known names is looked for above the first row that has an existing file.
        real = (i for i, row in enumerate(top) if any(map(self._exists, filter(None, row[1]))))
        first_real = next(real, len(top))
        named = [i for i in range(first_real) if self._is_header(top[i][1])]
        first = next(
            (i for i in range(named[0] + 1 if named else 0, len(top)) if self._is_data(top[i][1])),
            None,
        )
        if named:
            at = max(i for i in named if first is None or i < first)
            return top[at], at + 1
        if first is None:
            if hints.header is not None:
                return (top[0], 1) if hints.header else (None, 0)
            raise LineError(
                top[0][0],
                "no row names a file; pass root= if the files are elsewhere, or header= and "
                "path_column=",
            )
        if first == 0:
            return (top[0], 1) if hints.header else (None, 0)
        # The row above the data has no known names. It is a header if it is as wide as the data,
        # and a title if it is narrower. With numbers where the data has them, it may be data too.
        (number, above), below = top[first - 1], top[first][1]
        as_wide = used_width(above) >= used_width(below)
        numbers = any(a.isdigit() and b.isdigit() for a, b in zip(above, below, strict=False))
        if any(map(self._is_path, above)):
            raise LineError(
                number,
                f"{above!r:.200} has no label; mend the row, or if it is a title pass skip_rows=",
            )
        if as_wide and (hints.header is False or (numbers and hints.header is None)):
            raise LineError(
                number,
                f"{above!r:.200} could be a title, a header or a damaged row; mend it, or pass "
                "skip_rows= and header=",
            )
        return (top[first - 1] if as_wide or hints.header else None), first

    def columns(self, header: Row | None, data: Sequence[Row]) -> tuple[int, int]:
        """Returns the indices of the column of paths and the column of labels."""
        hints, (number, first) = self._hints, data[0]
        titles = header[1] if header else []
        used = sorted({i for _, cells in data for i, cell in enumerate(cells) if cell})
        used = [i for i in used if i < (len(titles) or used_width(first))]

        def choose(role: str, given: Column, usual: Sequence[str], others: list[int]) -> int:
            """Goes by the argument, else by the heading, else by the only one of `others`."""
            if isinstance(given, int):
                if given >= (width := max(len(cells) for _, cells in data)) > 1:
                    raise LineError(
                        number,
                        f"{role}_column={given} is beyond the {width} columns of {first!r:.200}; "
                        "they count from 0",
                    )
                return given
            found = _named(titles, given, usual)
            if given is None and len(found) != 1:
                found = [i for i in found if i in others] or others
            if len(found) != 1:
                raise LineError(
                    header[0] if header else number,
                    f"cannot tell which column of {titles or first!r:.200} holds the {role}; "
                    f"pass {role}_column= with its name, or its index from 0",
                )
            return found[0]

        paths = [i for i, cell in enumerate(first) if self._is_path(cell)]
        present = [i for i in paths if self._exists(first[i])]
        path_at = choose("path", hints.path_column, _PATH_NAMES, present or paths)
        others = [i for i in used if i != path_at]
        return path_at, choose("label", hints.label_column, _LABEL_NAMES, others)
