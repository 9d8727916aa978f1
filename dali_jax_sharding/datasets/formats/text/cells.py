"""Splits the lines of a CSV-like file into cells."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from dali_jax_sharding.datasets.formats.text.lines import LineError

Row = tuple[int, list[str]]
"""The number of the line on which a row begins, and its cells."""

QuoteCheck = Callable[[int, list[str], list[str]], None]
"""Gets the line number, the cells and the lines of a row that has quotes, and may refuse it."""

SAMPLE_LINES = 100
"""How many lines at the top of a file are used to work out its layout."""

MEDIA_ENDINGS = "jpg jpeg png bmp tif tiff webp gif jp2 ppm pgm wav flac ogg mp3 mp4 npy".split()

# A dot and two to five letters or digits end the cell. They are not all digits, as in "3.14".
_EXTENSION = re.compile(r"[^.\s]\.(?![0-9]+$)[A-Za-z0-9]{2,5}$|\s\.[A-Za-z]{3,4}$")
_PATH_AND_LABEL = re.compile(r'\s*(?:"(.+)"|(\S.*?))[ \t]+(\S+)\s*')


def has_extension(cell: str) -> bool:
    """Says whether a cell ends as a file name does."""
    return bool(_EXTENSION.search(cell))


def extension(cell: str) -> str:
    return cell.rpartition(".")[2].lower()


def used_width(cells: Sequence[str]) -> int:
    """Counts a row's cells, without the empty ones that a spreadsheet adds at its end."""
    return max(i for i, cell in enumerate(cells) if cell) + 1


def split_rows(
    lines: Iterable[str],
    delimiter: str,
    skipped: int = 0,
    check: QuoteCheck | None = None,
    *,
    quoted: bool = True,
) -> Iterator[Row]:
    """Yields the rows that are not blank, with the spaces around each cell removed.

    Args:
        lines: the text.
        delimiter: one character. A space stands for DALI's `path label` lists, in which the last
            word is one cell and all before it is the other, so that a path may hold spaces.
        skipped: how many lines of the file come before `lines`.
        check: judges each row that has quotes. Python's parser accepts any, even an open one.
        quoted: False makes a quote an ordinary character.
    """
    if delimiter == " ":
        yield from _split_at_last_word(lines, skipped)
        return
    row_lines: list[str] = []

    def recorded() -> Iterator[str]:
        for line in lines:
            row_lines.append(line)
            yield line

    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    number = skipped + 1
    try:
        for cells in csv.reader(
            recorded(), delimiter=delimiter, skipinitialspace=True, quoting=quoting
        ):
            if check and '"' in row_lines[0]:
                check(number, cells, row_lines)
            cells = [cell.strip() for cell in cells]
            if any(cells):
                yield number, cells
            number += len(row_lines)
            row_lines.clear()
    except csv.Error as error:
        raise LineError(number, f"{error}; is a quote left open?") from None


def _split_at_last_word(lines: Iterable[str], skipped: int) -> Iterator[Row]:
    for number, line in enumerate(lines, skipped + 1):
        if line.strip():
            match = _PATH_AND_LABEL.fullmatch(" ".join(line.rsplit(None, 1)))
            yield number, [match[1] or match[2], match[3]] if match else [line.strip()]


def too_wide(number: int, cells: Sequence[str], width: int, delimiter: str) -> LineError:
    return LineError(
        number,
        f"{cells!r:.200} has more than the table's {width} columns; put quotes around a value "
        f"that holds {delimiter!r}, or pass delimiter=",
    )
