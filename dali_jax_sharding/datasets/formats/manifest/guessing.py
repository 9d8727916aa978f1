"""Finds the table in a manifest's lines: its delimiter, its header and its two columns."""

import csv
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from dali_jax_sharding.datasets.formats.manifest.text_lines import LineError

Column = int | str | None
Row = tuple[int, list[str]]
"""A line's number, and its cells."""

_SAMPLE_LINES = 100
_DELIMITERS = ("\t", ";", ",", " ")
_EXTENSION = re.compile(r"[^.\s]\.(?![0-9]+$)[A-Za-z0-9]{2,5}$|\s\.[A-Za-z]{3,4}$")
_MEDIA = "jpg jpeg png bmp tif tiff webp gif jp2 ppm pgm wav flac ogg mp3 mp4 npy".split()
_PATH_AND_LABEL = re.compile(r'\s*(?:"(.+)"|(\S.*?))[ \t]+(\S+)\s*')
_PATH_NAMES = (
    "path filepath imagepath imgpath audiopath relativepath file filename imagefile fname "
    "image img imagename audio wav"
).split()
_LABEL_NAMES = "label labels class classname classid labelid labelname target category".split()


@dataclasses.dataclass(frozen=True)
class Hints:
    """`Manifest`'s arguments that settle what a file leaves open."""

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
    sample = list(itertools.islice(lines, _SAMPLE_LINES))
    sniffer = _Sniffer(hints, exists)
    delimiter = hints.delimiter or sniffer.delimiter(sample, skipped)
    rows = _rows(itertools.chain(sample, lines), delimiter, skipped)
    rows = (row for row in rows if not sniffer.is_comment(row[1]))
    top = list(itertools.islice(rows, _SAMPLE_LINES))
    if not top:
        return
    header, start = sniffer.start(top)
    if start == len(top):
        return
    path_at, label_at = sniffer.columns(header, top[start:])
    width = len(header[1]) if header else _filled(top[start][1])
    for number, cells in itertools.chain(top[start:], rows):
        if header and cells == header[1]:  # files that were joined end to end
            continue
        if len(cells) <= max(path_at, label_at) or not cells[path_at] or not cells[label_at]:
            raise LineError(
                number, f"{cells!r:.200} lacks a path or a label; mend the row, or pass delimiter="
            )
        if len(cells) > width and any(cells[width:]):
            raise LineError(
                number,
                f"{cells!r:.200} has more than the table's {width} columns; put quotes around a "
                f"value that holds {delimiter!r}, or pass delimiter=",
            )
        yield number, cells[path_at], cells[label_at]


def has_extension(cell: str) -> bool:
    return bool(_EXTENSION.search(cell))


def _extension(cell: str) -> str:
    return cell.rpartition(".")[2].lower()


def _rows(lines: Iterable[str], delimiter: str, skipped: int) -> Iterator[Row]:
    """Yields the rows that are not blank."""
    if delimiter == " ":  # DALI's form: the label is the last word, and the path may hold spaces
        for number, line in enumerate(lines, skipped + 1):
            if line.strip():
                match = _PATH_AND_LABEL.fullmatch(" ".join(line.rsplit(None, 1)))
                yield number, [match[1] or match[2], match[3]] if match else [line.strip()]
        return
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    number = skipped + 1
    try:
        for cells in reader:
            if skipped + reader.line_num > number:
                _refuse_swallowed_rows(number, cells, delimiter)
            cells = [cell.strip() for cell in cells]
            if any(cells):
                yield number, cells
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise LineError(number, f"{error}; is a quote left open?") from None


def _refuse_swallowed_rows(number: int, cells: Sequence[str], delimiter: str) -> None:
    """A value may span lines, but one that holds further rows comes from a stray quote."""
    for cell in cells:
        for line in cell.split("\n")[1:]:
            if delimiter in line and any(map(has_extension, line.split(delimiter))):
                raise LineError(number, "a quote is left open and takes in the next rows; close it")


def _filled(cells: Sequence[str]) -> int:
    """Counts the cells up to the last that is not empty."""
    return max(i for i, cell in enumerate(cells) if cell) + 1


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _named(cells: Sequence[str], given: Column, usual: Sequence[str]) -> list[int]:
    """Lists the columns whose heading is the given name, or else one of the usual ones."""
    if isinstance(given, str):
        exact = [i for i, cell in enumerate(cells) if cell == given]
        return exact or [i for i, cell in enumerate(cells) if cell.lower() == given.lower()]
    keys = [_key(cell) for cell in cells]
    plainest = [i for i, key in enumerate(keys) if key == usual[0]]
    return plainest or [i for i, key in enumerate(keys) if key in usual]


class _Sniffer:
    """Judges the first rows. Wherever two readings are left, it raises rather than choose."""

    def __init__(self, hints: Hints, exists: Callable[[str], bool]) -> None:
        self._hints, self._exists = hints, exists
        self._extensions: set[str] = set()  # of the files that exist, once `start` has seen some

    def _is_path(self, cell: str) -> bool:
        """A missing file counts if its type is likely; `file.name` in a header is no path."""
        likely = not self._extensions or _extension(cell) in {*self._extensions, *_MEDIA}
        return bool(cell) and ((likely and has_extension(cell)) or self._exists(cell))

    def _is_data(self, cells: Sequence[str]) -> bool:
        return len(cells) > 1 and any(map(self._is_path, cells))

    def is_comment(self, cells: Sequence[str]) -> bool:
        """A row that was commented out. A header may begin with "#" too, and so may a file."""
        first = cells[0]
        return (
            first.startswith("#")
            and first != "#"
            and any(map(has_extension, cells))
            and not self._exists(first)
        )

    def _is_header(self, cells: Sequence[str]) -> bool:
        hints = self._hints
        path = _named(cells, hints.path_column, _PATH_NAMES)
        label = _named(cells, hints.label_column, _LABEL_NAMES)
        if hints.header is False or len(cells) < 2:
            return False
        return bool(path and label) or (
            bool(path or label) and not any(map(self._is_path, cells)) and len(cells[0]) < 40
        )

    def delimiter(self, sample: Sequence[str], skipped: int) -> str:
        scores = {}
        for delimiter in _DELIMITERS:
            rows = [
                cells
                for line in sample
                for _, cells in _rows([line.rstrip("\n")], delimiter, 0)
                if len(cells) > 1
            ]
            scores[delimiter] = (
                sum(any(map(self._exists, filter(None, cells))) for cells in rows),
                sum(any(map(has_extension, cells)) for cells in rows),
                delimiter != " " and any(map(self._is_header, rows)),
                delimiter == "\t" and bool(rows),  # the last-word rule splits at tabs too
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
            _extension(c) for _, cells in top for c in cells if c and self._exists(c)
        }
        if hints.skip_rows is not None and hints.header is not None:
            return (top[0], 1) if hints.header else (None, 0)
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
        (number, above), below = top[first - 1], top[first][1]
        as_wide = _filled(above) >= _filled(below)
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
        hints, (number, first) = self._hints, data[0]
        titles = header[1] if header else []
        used = sorted({i for _, cells in data for i, cell in enumerate(cells) if cell})
        used = [i for i in used if i < (len(titles) or _filled(first))]

        def choose(role: str, given: Column, usual: Sequence[str], others: list[int]) -> int:
            if isinstance(given, int):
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
