"""The commands and their flags."""

import argparse
import json
import math
from typing import NoReturn

from dali_jax_sharding import __version__

PROGRAM = "dali-jax-sharding"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{PROGRAM}: error: {message} (see {self.prog} --help)\n")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1, got {text!r}")
    return int(text)


def _seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive number, got {text!r}")
    return float(text)


def _column(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def _settings(text: str) -> dict[str, object]:
    try:
        return dict(json.loads(text).items())
    except (ValueError, AttributeError):  # argparse's own message would show the keys in the text
        raise argparse.ArgumentTypeError("expected a JSON object") from None


def _add_shards(command: argparse.ArgumentParser) -> None:
    command.add_argument("paths", nargs="+", metavar="PATHS", help="files, patterns or URLs")
    command.add_argument(
        "--index-dir",
        metavar="DIR",
        help="default: beside the shards if that can be written to, else the user's cache folder",
    )
    command.add_argument("--rebuild", action="store_true", help="scan indexed shards too")
    command.add_argument("--storage-options", type=_settings, metavar="JSON", help="for URLs")


def _add_data(command: argparse.ArgumentParser) -> None:
    command.add_argument("data", metavar="DATA", help="a folder of class folders, or a manifest")
    command.add_argument("--classes", nargs="+", metavar="NAME", help="the classes in label order")
    group = command.add_argument_group("for a manifest, where it cannot be told from the file")
    group.add_argument("--root", help="the folder that its paths are relative to")
    group.add_argument("--delimiter", type=lambda text: text.replace("\\t", "\t"))
    group.add_argument("--encoding")
    group.add_argument("--skip-rows", type=int, metavar="N", help="lines above the table")
    group.add_argument("--header", action=argparse.BooleanOptionalAction)
    group.add_argument(
        "--path-column", type=_column, metavar="COLUMN", help="name, or index from 0"
    )
    group.add_argument("--label-column", type=_column, metavar="COLUMN")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog=PROGRAM,
        description="See what the loader does with your data, on this machine.",
        epilog="Exit codes: 0 all is well, 1 bad data or a failed check, 2 a wrong request.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    check, preview, bench, index, doctor, demo = (
        commands.add_parser(name, help=text, description=text)
        for name, text in (
            ("check", "decode every image; list the bad files, the classes and the sizes"),
            ("preview", "draw one batch as a contact sheet, with its rows grouped by device"),
            ("bench", "measure the standard training transform with several settings"),
            ("index", "index WebDataset or TFRecord shards ahead of their use"),
            ("doctor", "show versions and devices, and send known values through each device"),
            ("demo", "train a small network on handwritten digits"),
        )
    )
    for command in (check, preview, bench):
        _add_data(command)
    preview.add_argument("-o", "--output", default="sheet.png", help="default: %(default)s")
    preview.add_argument("--step", type=int, default=0, help="which batch; -1 is the last")
    preview.add_argument("--seed", type=int, default=0)
    preview.add_argument("--shuffle", action=argparse.BooleanOptionalAction, default=True)
    preview.add_argument("--augment", action="store_true", help="show random crops and flips")
    preview.add_argument("--batch-size", type=_count, help="default: 8 a device, at least 32")
    bench.add_argument("--batch-size", type=_count, help="default: 16 a device, at least 64")
    bench.add_argument("--seconds", type=_seconds, default=1.5, help="for each setting")
    _add_shards(index)
    demo.add_argument("--epochs", type=_count, default=30, help="default: %(default)s")
    for command in (preview, bench, doctor, demo):
        command.add_argument(
            "--cpu-devices",
            type=_count,
            metavar="N",
            default=8 if command is demo else None,
            help="how many devices JAX makes of the CPU, if there is no GPU",
        )
    for command in (check, bench, index, doctor, demo):
        command.add_argument("--json", action="store_true", help="print the figures as JSON")
    return parser
