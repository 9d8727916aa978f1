"""Rewords the library's errors and warnings for someone who typed flags, and no Python.

A message also holds text of the user's: file names, labels, cells. That must stay as it is, even
if a folder is called `root=1`. So all that is quoted or is a path is first swapped for a numbered
mark, the rules are applied to the rest, and then the marks are swapped back.
"""

import argparse
import os
import re

from dali_jax_sharding._util import extras
from dali_jax_sharding.cli.kinds import ARGUMENTS, KINDS, flag

_QUOTED = r"""(?<!\w)b?(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")(?!\w)"""
# A path may have spaces, so it is taken to last until the next clause or quotation.
_PATH = r"""(?<![\w/])(?:/|\w+://)(?:{known})?.*?(?=[,:;] | \[?['"]|$)"""
_MARK = r"\0\d+\0"

_NAMES = "|".join((*ARGUMENTS, "storage_options", "batch_size", "seed"))
_FLAG = rf"(?<![\w.-])(?P<flag>{_NAMES})"

_RULES = {
    # Calls, and arguments with a value.
    rf"Table\(path, files=\{{({_MARK}): ({_MARK})\}}\)": r"--as table --files \1=\2",
    r"Table\(path, files=\[[^\]]*\]\)": "--as table --files COLUMN",
    r"as_dataset\(\.\.\., types=[^)]*\)": "as_dataset and its types, in Python",
    r"Files\(paths\)": "their folder or a pattern",
    rf"{_FLAG}=\{{({_MARK}): ({_MARK}|\w+)\}}": r"{flag} \2=\3",
    rf"storage_options=\{{{_MARK}: \.\.\.\}}": """--storage-options '{"region": "..."}'""",
    rf"storage_options=\{{{_MARK}: \{{{_MARK}: \.\.\.\}}\}}": (
        """--storage-options '{"client_options": {"root_certificate": "..."}}'"""
    ),
    rf"(?<=public data pass )\{{{_MARK}: True\}}": """'{"skip_signature": true}'""",
    rf"{_FLAG}=\[({_MARK}(?:, {_MARK})*)\]": r"{flag} \2",
    rf"(--(?:extensions|ragged)(?: {_MARK})+),(?= {_MARK})": r"\1",  # the commas of that list
    r"header=True or (?:header=)?False": "--header or --no-header",
    r"header=False": "--no-header",
    rf"{_FLAG}=(?=\d|{_MARK})": "{flag} ",
    r"\bas field=\.\.\.": "as its field argument",
    rf"To mask bad samples, pass on_error={_MARK}": "The command check lists all bad samples",
    r"\bset jax_enable_x64\b": "set JAX_ENABLE_X64=1",
    # Arguments by their names alone.
    rf"{_FLAG}=(?![\w(\[{{-])": "{flag}",
    r"(?<![\w-])(?P<flag>storage_options|index_dir|cache_dir|skip_rows)\b": "{flag}",
    rf"(?:^|(?<=: )){_FLAG}(?= (?:must|lists|names|gives|reads|makes|cannot|has a)\b)": "{flag}",
    r"(?:(?<=not in )|(?<= is in )|(?<=out of ))(?P<flag>classes|files|types)(?=[,;]|$)": "{flag}",
    rf"(?<=\0 in ){_FLAG}(?= does not take)": "{flag}",
    r"(?:(?<=but )|(?<=leave )|(?<=is the ))(?P<flag>dtype)(?= (?:is|out|right))": "{flag}",
    r"with --index-dir if you pass --index-dir": "with the same --index-dir",
    # Makers.
    **{rf"(?<=use ){kind.maker}\b": f"--as {name}" for name, kind in KINDS.items()},
    r"open a Table for each, and use map and concat": "check them one at a time",
    r"which Manifest does not read": "which is no manifest",
    r"(?<=\}), a list, or a Manifest": ", or list them in a manifest",
    r"(?<=read the files with )Manifest or ImageFolder": "--files",
    r"\b(use|with) map\b": r"\1 a map, in Python",
}


class UserCodeError(Exception):
    """The code behind `--transform` has failed. Its message is the user's, and is not reworded."""


def with_flags(message: str, options: argparse.Namespace) -> str:
    """Spells the Python arguments in a message as the flags that stand for them."""
    if options.command in ("doctor", "demo"):
        return message
    kept: list[str] = []

    def mark(match: re.Match[str]) -> str:
        kept.append(match[0])
        return f"\0{len(kept) - 1}\0"

    # DATA is known, so it stays whole even if it has a comma or a quote.
    data = os.path.abspath(getattr(options, "data", ""))[1:]
    known = f"{re.escape(data)}|{re.escape(os.path.dirname(data))}"
    text = re.sub(f"{_QUOTED}|{_PATH.format(known=known)}|\0", mark, message)
    for pattern, replacement in _RULES.items():
        text = _apply(pattern, replacement, text)
    return re.sub(r"\0(\d+)\0", lambda match: kept[int(match[1])], text)


def _apply(pattern: str, replacement: str, text: str) -> str:
    """Replaces a pattern until it is gone. `{flag}` stands for the argument that it matched."""

    def replace(match: re.Match[str]) -> str:
        return match.expand(replacement).replace("{flag}", flag(match.groupdict().get("flag", "")))

    changed = re.sub(pattern, replace, text)
    return text if changed == text else _apply(pattern, replacement, changed)


def missing_extra(error: ImportError, command: str) -> str:
    """Adds the command that installs what could not be imported."""
    if error.name in extras.EXTRAS:
        _, extra = extras.EXTRAS[error.name]
    elif (error.name or "").partition(".")[0] in ("PIL", "sklearn", "optax"):
        extra = command  # `preview` and `demo` have extras of their own names
    else:
        return str(error)
    return f'{str(error).partition(": install")[0]}; in a clone, run: pip install ".[{extra}]"'
