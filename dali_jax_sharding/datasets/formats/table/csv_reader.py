"""Reads CSV and TSV files into Arrow tables."""

import contextlib
import csv
import itertools
import os
import re
import threading
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dali_jax_sharding._util.progress import Progress
from dali_jax_sharding.datasets.formats.table import csv_layout, numbers
from dali_jax_sharding.datasets.formats.table.csv_layout import Layout, kind_of
from dali_jax_sharding.datasets.formats.table.part import (
    LONGEST_LINE,
    Origins,
    Part,
    in_batches,
    refuse_other_columns,
)
from dali_jax_sharding.datasets.formats.table.request import Request
from dali_jax_sharding.datasets.formats.text import cells as text_cells
from dali_jax_sharding.datasets.formats.text.cells import SAMPLE_LINES, Row, has_extension
from dali_jax_sharding.datasets.formats.text.lines import LineError, read_lines

_CELL_LIMIT_LOCK = threading.Lock()


def read(paths: Sequence[str], request: Request) -> list[Part]:
    """Reads the files as text first, so that each column gets one type from all of them."""
    texts, delimiters = [], set()
    with _long_cells(), Progress("Reading table") as progress:
        for path in paths:
            try:
                file = _CsvFile(path, request)
                texts.append(file.read(progress))
            except LineError as error:
                raise ValueError(f"{path}, {error}") from None
            delimiters.add(file.delimiter)
            refuse_other_columns(texts[0], texts[-1])
    names = texts[0].table.column_names
    table = pa.concat_tables(part.table.select(names) for part in texts)
    origins = Origins.of(texts)
    parts = origins.cut(numbers.typed(table, request, delimiters, origins))
    for text, part in zip(texts, parts, strict=True):
        _warn_of_totals(text, part)
    return parts


@contextlib.contextmanager
def _long_cells() -> Iterator[None]:
    """Lifts Python's limit of 131,072 characters a cell. It is global, so it is put back."""
    with _CELL_LIMIT_LOCK:
        before = csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
        try:
            yield
        finally:
            csv.field_size_limit(before)


class _StrayQuote(LineError):
    """A quote that no writer of CSV would have put there."""


class _CsvFile:
    """Reads one file into columns of text."""

    def __init__(self, path: str, request: Request) -> None:
        self._path, self._request = path, request
        self._skipped = request.options.skip_rows or 0
        self._warned_of_quotes = False
        self._finder = request.finder(os.path.dirname(path))
        self._sample = list(itertools.islice(self._lines(), SAMPLE_LINES))
        declared = next(filter(None, map(csv_layout.declared_delimiter, self._sample[:5])), None)
        self.delimiter = (
            request.options.delimiter
            or declared
            or csv_layout.find_delimiter(self._sample, self._skipped, path)
        )
        mark = re.escape(self.delimiter)
        spaces = " *+" if self.delimiter == "\t" else "[ \t]*+"
        cell = rf' *+(?:"[^"]*+(?:""[^"]*+)*+"{spaces}|(?!")[^{mark}\n]*+)'
        self._well_quoted = re.compile(rf"{cell}(?:{mark}{cell})*+\n?")

    def _lines(self) -> Iterator[str]:
        request = self._request
        lines = read_lines(request.storage, self._path, request.options.encoding, LONGEST_LINE)
        return itertools.islice(lines, self._skipped, None)

    def read(self, progress: Progress) -> Part:
        try:
            return self._read(progress, quoted=True)
        except _StrayQuote as error:
            if self.delimiter != "\t":
                raise
            # Many TSV files of text have no quoting at all, and a sentence may begin with a quote.
            warnings.warn(
                f"{self._path}, line {error.line}: a quote does not enclose a whole cell, so every "
                "quote in this file is kept as part of its text",
                stacklevel=1,
            )
            return self._read(progress, quoted=False)

    def _read(self, progress: Progress, *, quoted: bool) -> Part:
        check = self._check_quotes if quoted else None
        lines = self._lines()
        # Excel's `sep=;` becomes a blank line, which keeps the numbers of the other lines.
        head = ["\n" if csv_layout.declared_delimiter(x) else x for x in itertools.islice(lines, 5)]
        rows = text_cells.split_rows(
            itertools.chain(head, lines), self.delimiter, self._skipped, check, quoted=quoted
        )
        top = list(itertools.islice(rows, SAMPLE_LINES))
        top = [row for row in top if not self._is_commented_file(row[1])]
        if not top:
            raise ValueError(f"{self._path} has no rows")
        layout = csv_layout.find_layout(top, self._request.options, self._is_blank)
        names = _column_names(layout)
        chunks: list[list[pa.Array]] = [[] for _ in names]
        line_numbers = [np.empty(0, np.int64)]
        data = self._data(itertools.chain(top[layout.start :], rows), layout)
        for batch in in_batches(data, lambda row: sum(map(len, row[1]))):
            # One flat list, since keeping a list for each row would busy the garbage collector.
            starts, flat = [], []
            for number, cells in batch:
                starts.append(number)
                flat += cells
            line_numbers.append(np.array(starts))
            for i, column in enumerate(chunks):
                column.append(pa.array(flat[i :: layout.width], pa.large_string()))
            progress.advance(len(starts))
        columns = {}
        for i, (name, column) in enumerate(zip(names, chunks, strict=True)):
            values = pa.chunked_array(column, pa.large_string())
            named = layout.header and layout.header[1][i]
            if named or pc.any(pc.not_equal(values, "")).as_py():
                columns[name] = values
        return Part(self._path, pa.table(columns), np.concatenate(line_numbers))

    def _is_blank(self, number: int) -> bool:
        line = self._sample[number - 1 - self._skipped :][:1]
        return bool(line) and (
            not line[0].strip(f'{self.delimiter}" \t\n')
            or csv_layout.declared_delimiter(line[0]) is not None
        )

    def _is_commented_file(self, cells: Sequence[str]) -> bool:
        """Recognises `#cat/1.jpg,0` as `Manifest` does, but only if that file exists."""
        first = cells[0]
        if not first.startswith("#") or not has_extension(first) or self._finder.exists(first):
            return False
        return self._finder.exists(first.lstrip("# "))

    def _data(self, rows: Iterator[Row], layout: Layout) -> Iterator[Row]:
        """Yields the rows of data, each with exactly the table's number of cells."""
        width, header = layout.width, layout.header[1] if layout.header else None
        if width == 1:  # in a list of words, one may well equal the heading
            header = None
        short: list[Row] = []
        for number, cells in rows:
            if cells == header:  # the header comes again where files were joined
                continue
            if cells[0][:1] == "#" and (
                self._is_commented_file(cells)
                or (layout.first_kind in ("number", "file") and len(cells) < width)
            ):
                continue
            if len(cells) > width:
                if any(cells[width:]):
                    raise text_cells.too_wide(number, cells, width, self.delimiter)
                cells = cells[:width]
            elif len(cells) == 1 < width:
                raise LineError(
                    number,
                    f"{cells[0]!r:.200} is one cell in a table of {width} columns; mend or remove "
                    "the line, and put quotes around a value that has a line break",
                )
            elif len(cells) < width:
                short = short or [(number, cells)]
                cells = cells + [""] * (width - len(cells))
            yield number, cells
        for number, cells in short:
            warnings.warn(
                f"{self._path}, line {number}: {cells!r:.200} has fewer than the table's {width} "
                "columns. The last cells of such rows are taken as empty; is the file cut short?",
                stacklevel=1,
            )

    def _check_quotes(self, number: int, cells: list[str], lines: list[str]) -> None:
        """Refuses quotes that Python's parser would drop, or let swallow the rows below."""
        if not self._well_quoted.fullmatch("".join(lines)):
            raise _StrayQuote(
                number,
                f"in {lines[0].strip()!r:.200} a quote is left open, or text follows the closing "
                'one; enclose the whole value in quotes, and write a quote inside it as ""',
            )
        if len(lines) == 1 or len(cells) == 1:
            return
        # Two stray quotes can pair up. Then each line, split at every delimiter, is a full row.
        plain = [line.split(self.delimiter) for line in lines]
        kinds = {kind_of(row[0].strip()) for row in plain}
        like_rows = {len(row) for row in plain} == {len(cells)} and kinds in ({"number"}, {"file"})
        if not like_rows:
            return
        doubt = f"a quote in {lines[0].strip()!r:.200} takes in lines that look like rows"
        if self.delimiter == "\t" or not self._request.text:
            raise _StrayQuote(
                number,
                f"{doubt}; close it, or if they are one value, give its column the type str in "
                "types=",
            )
        if not self._warned_of_quotes:  # `types` may have been given for another reason
            self._warned_of_quotes = True
            warnings.warn(
                f"{self._path}, line {number}: {doubt}. They are read as one value; if they are "
                "rows, close the quote",
                stacklevel=1,
            )


def _column_names(layout: Layout) -> list[str]:
    """A column with no heading goes by its index."""
    number, headings = layout.header or (0, [""] * layout.width)
    names = [name or str(i) for i, name in enumerate(headings[: layout.width])]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise LineError(
            number,
            f"two columns are named {twice!r:.80}; rename one, or pass skip_rows={number} and "
            "header=False to number them",
        )
    return names


def _warn_of_totals(text: Part, typed: Part) -> None:
    """A spreadsheet may end in a row of totals, which would pass for a sample."""
    if len(text.table) < 3 or text.lines is None:
        return
    last = [column[-1].as_py() for column in text.table.columns]
    if any(re.fullmatch(r"(grand )?(totals?|sum):?", cell, re.I) for cell in last) and (
        "" in last or any(map(_ends_in_its_sum, typed.table.columns))
    ):
        warnings.warn(
            f"{text.path}, line {text.lines[-1]}: {last!r:.200} looks like a row of totals, and is "
            "read as a sample; remove it, or leave it out with a slice such as table[:-1]",
            stacklevel=1,
        )


def _ends_in_its_sum(column: pa.ChunkedArray) -> bool:
    if not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
        return False
    values = column.to_numpy().astype(np.float64)
    return bool(np.isclose(np.nansum(values[:-1]), values[-1], rtol=1e-3))
