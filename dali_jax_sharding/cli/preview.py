"""`preview`: one batch as a contact sheet."""

import argparse
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from nvidia.dali import fn
from PIL import Image, ImageDraw, ImageFont

from dali_jax_sharding._util.progress import Progress
from dali_jax_sharding.cli import inputs
from dali_jax_sharding.cli.output import plain
from dali_jax_sharding.entry_points.data_iterator import decoder_device
from dali_jax_sharding.entry_points.load import load
from dali_jax_sharding.transforms.ready import random_resized_crop

_TILE, _GAP, _LINE, _PER_LINE = 112, 10, 22, 8
_MOST_ROWS = 4096
_MOST_PIXELS_HIGH = {".png": math.inf, ".jpg": 65_500, ".jpeg": 65_500, ".webp": 16_383}
_INK, _MARK, _PAPER, _PANEL = "#1c2330", "#c62828", "#ffffff", "#e9eef5"


def _whole_image(sample: dict[str, Any]) -> dict[str, Any]:
    image = fn.decoders.image(sample["data"], device=decoder_device())
    image = fn.resize(image, size=[_TILE, _TILE], mode="not_larger")
    image = fn.crop(image, crop=[_TILE, _TILE], out_of_bounds_policy="pad", fill_values=255)
    return {"image": image, "label": sample["label"]}


def run(options: argparse.Namespace) -> int:
    extension = os.path.splitext(options.output)[1].lower()
    if extension not in _MOST_PIXELS_HIGH:
        raise ValueError(f"--output must end in .png, .jpg or .webp, got {options.output!r}")
    batch_size = options.batch_size or inputs.default_batch_size(8, 32)
    if batch_size > _MOST_ROWS:
        raise ValueError(f"a sheet holds up to {_MOST_ROWS} rows; lower --batch-size")
    devices = jax.local_device_count()
    _, height = _heights(devices, batch_size // devices)
    if height > _MOST_PIXELS_HIGH[extension]:
        raise ValueError(
            f"a sheet of {batch_size} rows is {height:,} pixels high, and a {extension} file holds "
            f"up to {_MOST_PIXELS_HIGH[extension]:,}; write a .png file, or lower --batch-size"
        )
    dataset = inputs.open_dataset(options)
    with load(
        dataset,
        random_resized_crop(_TILE) if options.augment else _whole_image,
        batch_size=batch_size,
        sharding=inputs.over_local_devices(),
        shuffle=options.shuffle,
        seed=options.seed,
        on_error="skip",
        prefetch=0,
    ) as batches:
        steps = len(batches)
        if not -steps <= options.step < steps:
            raise ValueError(f"--step must be from 0 to {steps - 1}, or count back from -1")
        step = options.step % steps
        with Progress("Reading", step + 1) as progress:
            for _ in range(step + 1):
                batch = next(batches)
                progress.advance()
    title = f"Step {step} of 0-{steps - 1}, batch size {batch_size}: {options.data}"
    _sheet(title, batch, dataset.classes, len(dataset) - step * batch_size).save(options.output)
    print(f"wrote {plain(options.output)}")
    return 0


def _heights(devices: int, rows: int) -> tuple[int, int]:
    """Gives the heights of one device's panel of `rows` images, and of the whole sheet."""
    panel = _LINE + _GAP + math.ceil(rows / _PER_LINE) * (_TILE + _LINE)
    return panel, _LINE + _GAP + devices * (panel + _GAP)


def _sheet(
    title: str, batch: Mapping[str, jax.Array], classes: Sequence[str], real_rows: int
) -> Image.Image:
    """Draws a panel for each device, from the shard that it really holds."""
    shards = sorted(batch["image"].addressable_shards, key=lambda shard: shard.index[0].start or 0)
    labels, valid = np.asarray(batch["label"]), np.asarray(batch["valid"])
    rows = len(shards[0].data)
    panel, height = _heights(len(shards), rows)
    width = max(min(rows, _PER_LINE), 3) * (_TILE + _GAP) + 3 * _GAP
    sheet = Image.new("RGB", (width, height), _PAPER)
    draw, font = ImageDraw.Draw(sheet), _font()

    def write(x: int, y: int, text: str, room: int, colour: str = _INK) -> None:
        text = plain(text)[:200]
        while len(text) > 4 and draw.textlength(text, font) > room:
            text = text[:-4] + "..."
        draw.text((x, y), text, colour, font)

    write(_GAP, _GAP, title, width - 2 * _GAP)
    for n, shard in enumerate(shards):
        top, first = _LINE + _GAP + n * (panel + _GAP), shard.index[0].start or 0
        draw.rounded_rectangle((_GAP, top, width - _GAP, top + panel), 6, _PANEL)
        heading = f"{shard.device.platform}:{shard.device.id}, rows {first}-{first + rows - 1}"
        write(2 * _GAP, top + 6, heading, width)
        for i, pixels in enumerate(np.asarray(shard.data)):
            x = 2 * _GAP + i % _PER_LINE * (_TILE + _GAP)
            y = top + _LINE + 6 + i // _PER_LINE * (_TILE + _LINE)
            sheet.paste(Image.fromarray(pixels if valid[first + i] else pixels // 4 + 191), (x, y))
            if valid[first + i]:
                write(x, y + _TILE + 2, classes[labels[first + i]], _TILE)
            else:
                draw.rectangle((x, y, x + _TILE - 1, y + _TILE - 1), outline=_MARK, width=2)
                draw.line((x, y, x + _TILE - 1, y + _TILE - 1), _MARK, 2)
                why = "bad file" if first + i < real_rows else "padding"
                write(x, y + _TILE + 2, why, _TILE, _MARK)
    return sheet


def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    try:
        return ImageFont.truetype("DejaVuSans.ttf", 13)  # it has more scripts than Pillow's own
    except OSError:
        return ImageFont.load_default(13)
