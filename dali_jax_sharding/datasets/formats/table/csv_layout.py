"""Works out a CSV file's delimiter, and where its header and its rows begin.

`Manifest` finds these from the files that the rows name. A table need not name any, so here the
clue is that a column of numbers or file names has a word at its top.
"""

import collections
import dataclasses
import re
from collections.abc import Callable, Sequence

from dali_jax_sharding.datasets.formats.table.numbers import MISSING_WORDS
from dali_jax_sharding.datasets.formats.text.cells import (
    MEDIA_ENDINGS,
    Row,
    extension,
    has_extension,
    split_rows,
    used_width,
)
from dali_jax_sharding.datasets.formats.text.lines import LineError
from dali_jax_sharding.datasets.formats.text.options import TextOptions

_DELIMITERS = "\t;,|"
_NUMBER = re.compile(r"[-+\u2212]?[.,]?[0-9][0-9.,]*([eE][-+]?[0-9]+)?|true|false", re.I)
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\n?', re.I)
_ONLY_HEADER, _ONLY_DATA = (True, False), (False, True)  # results of `_Columns.signs`
_WAYS_OUT = "pass skip_rows= with the number of lines above the table, and header=True or False"


@dataclasses.dataclass(frozen=True)
class Layout:
    header: Row | None
    start: int
    """The index of the first row of data, among the rows that are not blank."""
    width: int
    first_kind: str | None
    """What the first column holds, as `kind_of` names it."""


def kind_of(cell: str) -> str | None:
    """Gives "number", "file" or "text", or None for a missing value."""
    if not cell or cell in MISSING_WORDS or cell.lower() == "nan":
        return None
    return "number" if _NUMBER.fullmatch(cell) else "file" if has_extension(cell) else "text"


def declared_delimiter(line: str) -> str | None:
    """Reads the line `sep=;` with which a file can tell Excel its delimiter."""
    match = _SEPARATOR_LINE.fullmatch(line)
    return match[1] if match else None


def find_delimiter(sample: Sequence[str], skipped: int, path: str) -> str:
    """Picks the delimiter that splits the most rows, and the most of them into equal parts.

    If two do equally well, the one that leaves more numbers and file names whole wins:
    `a.jpg;2,5` is split at the semicolon.
    """
    scores = {}
    for delimiter in _DELIMITERS:
        rows = [cells for _, cells in split_rows(sample, delimiter, skipped)]
        divided = [cells for cells in rows if len(cells) > 1]
        if divided and 2 * len(divided) >= len(rows):
            even = max(collections.Counter(map(len, divided)).values())
            kinds = [kind_of(cell) for cells in divided for cell in cells]
            whole = (kinds.count("number") + kinds.count("file")) / len(kinds)
            scores[delimiter] = (len(divided) / len(rows), even / len(rows), whole)
    usual = "\t" if extension(path) in ("tsv", "tab") else ","
    if not scores:
        return " " if _is_path_and_label(sample) else usual
    if usual == "\t" and usual in scores:
        return usual
    best = [one for one, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        number, line = next(one for one in enumerate(sample, skipped + 1) if one[1].strip())
        raise LineError(
            number,
            f"cannot tell whether {' or '.join(map(repr, best))} separates the columns of "
            f"{line.strip()!r:.80}; pass delimiter=",
        )
    return best[0]


def _is_path_and_label(sample: Sequence[str]) -> bool:
    """Recognises DALI's lists. Any other text with spaces is one column."""
    rows = [cells for _, cells in split_rows(sample, " ")]
    fit = sum(len(c) == 2 and has_extension(c[0]) and not has_extension(c[1]) for c in rows)
    return fit > 0 and 2 * fit >= len(rows)


def find_layout(
    top: Sequence[Row], options: TextOptions, is_blank: Callable[[int], bool]
) -> Layout:
    """Finds the header among the first rows. `is_blank` tells whether a line holds no row."""
    columns = _Columns(top)
    at = 0 if options.skip_rows is not None else _title_rows(top, columns, is_blank)
    number, cells = top[at]
    headed = options.header
    if headed is None:
        headed = _is_header(top[at:], columns, after_title=at > 0 and not is_blank(number - 1))
    elif at and not headed and options.skip_rows is None and columns.signs(cells) != _ONLY_DATA:
        raise LineError(top[0][0], f"{top[0][1]!r:.200} could be a title or a row; {_WAYS_OUT}")
    if not headed:
        return Layout(None, at, columns.width, columns.kinds[0])
    if len(top) > at + 2 and options.skip_rows is None:
        second = top[at + 1]
        if columns.is_all_words(second[1]) and second[1] != cells:
            raise LineError(
                second[0],
                f"{second[1]!r:.200} has words where the rows below have numbers or file names. "
                f"If it is the header, pass skip_rows={second[0] - 1}; if it is data, pass "
                f"skip_rows={number - 1}; if it holds units, remove it",
            )
    return Layout(top[at], at + 1, used_width(cells), columns.kinds[0])


class _Columns:
    """What the columns hold, judged by the rows that have the commonest width."""

    def __init__(self, top: Sequence[Row]) -> None:
        widths = collections.Counter(len(cells) for _, cells in top)
        self.width = max(widths, key=lambda width: (widths[width], width))
        rows = [cells for _, cells in top if len(cells) == self.width]
        body = rows[len(rows) // 2 :]  # the upper half may hold titles and the header
        self.kinds: list[str | None] = []
        self._endings: list[set[str]] = []
        for cells in zip(*body, strict=True):
            kinds = collections.Counter(filter(None, map(kind_of, cells)))
            self.kinds.append(kinds.most_common(1)[0][0] if kinds else None)
            self._endings.append({*map(extension, cells), *MEDIA_ENDINGS})

    def _fits(self, cells: Sequence[str]) -> list[tuple[str, bool]]:
        """Gives each column of numbers or files, with whether the row's cell is one of those."""
        found = []
        for cell, kind, endings in zip(cells, self.kinds, self._endings, strict=False):
            if kind in ("number", "file") and (own := kind_of(cell)):
                # The heading "Sepal.Width" looks like a file name, but not like those below it.
                known = kind == "number" or extension(cell) in endings or "/" in cell
                found.append((kind, own == kind and known))
        return found

    def signs(self, cells: Sequence[str]) -> tuple[bool, bool]:
        """Says whether a row has a cell that suggests a header, and one that suggests data."""
        fits = [fit for _, fit in self._fits(cells)]
        return not all(fits), any(fits)

    def names_a_file(self, cells: Sequence[str]) -> bool:
        return ("file", True) in self._fits(cells)

    def is_all_words(self, cells: Sequence[str]) -> bool:
        """One word may be a faulty value, but words in several such columns are a heading."""
        fits = [fit for _, fit in self._fits(cells)]
        return len(fits) > 1 and not any(fits)


def _title_rows(top: Sequence[Row], columns: _Columns, is_blank: Callable[[int], bool]) -> int:
    """Counts the rows above the table: a title, comments, or details of an export."""
    # A blank line and then a clear header end a title, unless the table seems to begin above them.
    for at, (number, cells) in enumerate(top[:-1]):
        if len(cells) < columns.width:
            continue
        signs = columns.signs(cells)
        if signs == _ONLY_DATA and sum(map(bool, cells)) > 2:  # a detail has a name and a value
            break
        if at and signs == _ONLY_HEADER and is_blank(number - 1):
            above = [one for _, one in top[:at] if len(one) >= columns.width]
            rival = any(all(one) and columns.signs(one) == _ONLY_HEADER for one in above)
            certain = columns.is_all_words(cells) and not is_blank(top[at + 1][0] - 1)
            if (certain or not rival) and _ONLY_DATA not in map(columns.signs, above[1:]):
                return at
    # Otherwise a title has one cell, or begins with "#" and is narrower than the table.
    for at, (_, cells) in enumerate(top[:-1]):
        lone = used_width(cells) == 1 < columns.width and not columns.signs(cells)[1]
        comment = cells[0].startswith("#") and len(cells) < columns.width
        if not (lone or comment):
            return at
    return len(top) - 1


def _is_header(rows: Sequence[Row], columns: _Columns, *, after_title: bool) -> bool:
    """Judges the table's first row. Unless something speaks against it, it is the header."""
    (number, cells), below = rows[0], [cells for _, cells in rows[1:]]
    header_like, data_like = columns.signs(cells)
    if columns.names_a_file(cells):
        return False
    if data_like:
        raise LineError(
            number,
            f"{cells!r:.200} has a number where the rows have them, so it could be a header or a "
            "row; pass header=True or header=False, or delimiter= if these are not its cells",
        )
    others = [row for row in below if row != cells]
    repeated = any(a and a == b for row in others for a, b in zip(cells, row, strict=False))
    if not header_like and (repeated or after_title):
        raise LineError(
            number,
            f"cannot tell whether {cells!r:.200} is the header; {_WAYS_OUT}, or delimiter= if "
            "these are not its cells",
        )
    return True
