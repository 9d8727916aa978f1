"""Turns the text after a flag into its value. Each function is a `type` for argparse."""

import argparse
import json
import math


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1, got {text!r}")
    return int(text)


def seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive number, got {text!r}")
    return float(text)


def column(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def settings(text: str) -> dict[str, object]:
    try:
        return dict(json.loads(text).items())
    except (ValueError, AttributeError):  # argparse's own message would show the keys in the text
        raise argparse.ArgumentTypeError("expected a JSON object") from None


def file_column(text: str) -> tuple[str, str]:
    return _pair(text, "COLUMN or COLUMN=PATTERN", default="{}")


def column_type(text: str) -> tuple[str, str]:
    return _pair(text, "COLUMN=TYPE, such as id=str", default="")


def field(text: str) -> tuple[str, str]:
    return _pair(text, "SOURCE or NAME=SOURCE", default=text)


def _pair(text: str, form: str, default: str) -> tuple[str, str]:
    """Splits `name=value`. A name alone gets `default`."""
    name, equals, value = text.partition("=")
    value = value if equals else default
    if not (name and value):
        raise argparse.ArgumentTypeError(f"expected {form}, got {text!r}")
    return name, value
