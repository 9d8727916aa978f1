"""Text for a terminal."""

from collections.abc import Iterable, Sequence


def plain(text: object) -> str:
    """Spells out control characters, so that a file's name cannot act on the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def columns(rows: Iterable[Sequence[object]]) -> str:
    """Aligns rows, with an indent."""
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
