"""What the guard before an image decoder costs, in CPU time, with the decoder alone."""

import io
import time
from collections.abc import Callable, Iterator

import numpy as np
from nvidia.dali import Pipeline, fn
from PIL import Image

from benchmarks.harness import OURS, Result, Setting, Target, Work
from dali_jax_sharding.dali import bit_depths, guards

BATCH = 64
BARE = "no guard"


def _thumbnail(path: str) -> np.ndarray:
    buffer = io.BytesIO()
    Image.open(path).convert("RGB").resize((32, 32)).save(buffer, "JPEG")
    return np.frombuffer(buffer.getvalue(), np.uint8)


def _decoder(*, guarded: bool) -> Callable[[list[np.ndarray]], float]:
    """Gives a function that decodes one batch, and returns the CPU time that it took."""
    options = {"num_threads": 1, "device_id": None, "prefetch_queue_depth": 1, "seed": 0}
    with Pipeline(batch_size=BATCH, **options) as pipeline:
        encoded = fn.external_source(name="files", no_copy=True)
        pipeline.set_outputs(fn.decoders.image_random_crop(encoded))
    if guarded:
        guards.add(pipeline)

    def decode(files: list[np.ndarray]) -> float:
        start = time.process_time()
        for file in files if guarded else ():
            bit_depths.is_unusual(file)
        pipeline.run(files=files)
        return time.process_time() - start

    return decode


def _compare(name: str, files: list[np.ndarray], setting: Setting) -> Work:
    """The two draw the same crops and take turns at every batch, since the difference is small."""
    values: dict[str, list[float]] = {OURS: [], BARE: []}
    for round_number in range(setting.rounds):
        order = list(values)[:: -1 if round_number % 2 else 1]
        decoders = {who: _decoder(guarded=who == OURS) for who in order}
        for decode in decoders.values():
            decode(files)  # the first batch also builds the pipeline
        spent, images = dict.fromkeys(order, 0.0), 0
        while min(spent.values()) < setting.seconds:
            for who, decode in decoders.items():
                spent[who] += decode(files)
            images += len(files)
        for who, seconds in spent.items():
            values[who].append(images / seconds)
    return Work(name, "samples per CPU second", values)


def run(setting: Setting) -> Iterator[Result]:
    paths = setting.files[:BATCH]
    photos = _compare("Decoding JPEGs", [np.fromfile(path, np.uint8) for path in paths], setting)
    yield photos
    yield _compare("Decoding 32x32 JPEGs", list(map(_thumbnail, paths)), setting)
    yield Target("JPEG: guarded against bare decoder", photos.ratios(OURS, BARE), 0.97)
