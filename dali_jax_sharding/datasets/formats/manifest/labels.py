"""A manifest's labels, from text to integers."""

import decimal
import re
from collections.abc import Mapping, Sequence

from dali_jax_sharding.datasets.formats.labelled_files import class_name
from dali_jax_sharding.datasets.formats.manifest.text_lines import LineError

HIGHEST_LABEL = 9_999_999

_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]{1,4})?")
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")
_NAME_THEM = "if the labels are names, list them in classes="


def number_labels(
    first_lines: Mapping[str, int], classes: Sequence[str] | None
) -> tuple[list[int], list[str] | None]:
    """Numbers distinct labels, given with their first lines. Returns any class names too."""
    names = {text: class_name(text) for text in first_lines}
    numeric = [text for text in first_lines if _NUMBER.fullmatch(text)]
    if classes is not None:
        index = {name: label for label, name in enumerate(classes)}
        unknown = [text for text in first_lines if names[text] not in index]
        if not unknown:
            return [index[name] for name in names.values()], list(classes)
        # Numbers are indices into `classes`, unless the classes are themselves named by numbers.
        by_name = any(name != str(i) and _NUMBER.fullmatch(name) for name, i in index.items())
        if by_name or len(numeric) < len(first_lines):
            text = next((text for text in unknown if not _NUMBER.fullmatch(text)), unknown[0])
            raise LineError(first_lines[text], f"the label {text!r:.80} is not in classes; add it")
        highest = len(classes) - 1
        return [_integer(text, line, highest) for text, line in first_lines.items()], list(classes)
    if len(numeric) == len(first_lines):
        return [_integer(text, line, HIGHEST_LABEL) for text, line in first_lines.items()], None
    if numeric:
        word = next(text for text in first_lines if not _NUMBER.fullmatch(text))
        raise LineError(
            first_lines[word],
            f"the label {word!r:.80} is a name, but {numeric[0]!r:.80} on line "
            f"{first_lines[numeric[0]]} is a number; mend the row, or {_NAME_THEM}",
        )
    spelling: dict[str, str] = {}
    for text, name in names.items():
        if spelling.setdefault(name.casefold(), name) != name:
            raise LineError(
                first_lines[text],
                f"the labels {name!r:.80} and {spelling[name.casefold()]!r:.80} differ only in "
                "case; spell them alike, or list both in classes=",
            )
    return number_labels(first_lines, sorted(spelling.values()))


def _integer(text: str, line: int, highest: int) -> int:
    if _THOUSANDS.fullmatch(text):
        raise LineError(
            line,
            f"the label {text!r} could have a decimal point or a thousands separator; write it "
            f"without one, or {_NAME_THEM}",
        )
    value = decimal.Decimal(text.replace(",", "."))
    if not 0 <= value <= highest or value != value.to_integral_value():
        raise LineError(
            line, f"the label {text!r:.80} is not an integer from 0 to {highest:,}; {_NAME_THEM}"
        )
    return int(value)
