"""The programs that tests/test_bad_files.py runs, each in a process of its own.

DALI's image decoder only crashes from 32 rows on, and not every time. So every pipeline here has
256 rows, and meets bad files many times over.
"""

import contextlib
import io
import itertools
import json
import pathlib
import re
import warnings

import cv2
import numpy as np
import pytest
from nvidia.dali import fn

import dali_jax_sharding as djs
from dali_jax_sharding.cli import main
from tests import data
from tests.helpers import ROOT, epochs, host, pipeline

ROWS = 256
JPEG = data.encode(data.noise(0, (16, 16, 3)), "JPEG")
SMALL = data.encode(data.noise(0, (4, 4, 3)), "JPEG")
_HEIGHT = JPEG.index(b"\xff\xc0") + 5


def with_height(height):
    return JPEG[:_HEIGHT] + height.to_bytes(2, "big") + JPEG[_HEIGHT + 2 :]


def damaged(content, header):
    return {
        "empty": b"",
        "garbage": data.noise(1, 999).tobytes(),
        "html": b"<!DOCTYPE html><html><body>404</body></html>",
        "header cut": content[:header],
    }


BAD_IMAGES = {
    **damaged(JPEG, 100),
    "body cut": JPEG[:-60],
    "no height": with_height(0),
}
TOO_HIGH_TO_CROP = with_height(50_000)
BAD_DEPTH = cv2.imencode(".tif", np.ones((16, 16), np.int32))[1].tobytes()


def in_a_branch(encoded):
    if encoded.shape()[0] == 1:  # no file is that short, so all rows take the other branch
        image = fn.decoders.image(encoded)
    else:
        image = fn.decoders.image_crop(encoded, crop=[8, 8])
    return image


WHOLE = [
    fn.decoders.image,
    fn.decoders.image_random_crop,
    fn.experimental.decoders.image,
    fn.experimental.decoders.image_random_crop,
    fn.image_decoder,
    fn.image_decoder_random_crop,
]
WINDOWED = [
    lambda x: fn.decoders.image_crop(x, crop=[8, 8], crop_pos_x=fn.random.uniform(range=[0, 1])),
    lambda x: fn.decoders.image_slice(x, start=[1, 1], shape=[8, 8]),
    lambda x: fn.decoders.image_slice(x, np.int32([1, 1]), np.int32([8, 8])),
    lambda x: fn.experimental.decoders.image_crop(x, crop=[8, 8]),
    lambda x: fn.experimental.decoders.image_slice(x, end=[8, 8]),
    lambda x: fn.image_decoder_crop(x, crop=[8, 8]),
    lambda x: fn.image_decoder_slice(x, end=[8, 8]),
    in_a_branch,
]


def transform_of(decode):
    return lambda sample: {"size": decode(sample["data"]).shape()}


def dataset(good, bad, size=ROWS):
    """`bad` maps rows to their contents."""
    return {"data": [np.frombuffer(bad.get(i, good), np.uint8) for i in range(size)]}


def fails_again_and_again(batches, message, times=3):
    with batches:
        start = batches.get_state()
        for _ in range(times):
            with pytest.raises(djs.DataError, match=message):
                next(batches)
            batches.set_state(start)


def through_load(root):
    one_pipeline = {"batch_size": ROWS, "num_threads": 1, "prefetch": 0}
    everything = [*BAD_IMAGES.values(), BAD_DEPTH]
    for i, decode in enumerate([*WHOLE, *WINDOWED]):
        causes = [BAD_IMAGES["html"], everything[i % len(everything)]]
        for content in [*causes, SMALL] if decode in WINDOWED else causes:
            rows = dataset(JPEG, {1: content, 17: content})
            batches = djs.load(rows, transform_of(decode), **one_pipeline)
            fails_again_and_again(batches, r"sample 1\b", times=2)
    for content in [*everything, TOO_HIGH_TO_CROP]:
        rows = dataset(JPEG, {1: content, 17: content})
        batches = djs.load(rows, transform_of(fn.decoders.image_random_crop), **one_pipeline)
        fails_again_and_again(batches, r"sample 1\b")
    for content in everything:
        rows = dataset(JPEG, {1: content, 17: content})
        with pytest.raises(djs.DataError, match=r"sample 1\b"):
            djs.cache(rows, transform_of(fn.decoders.image), root)

    bad = {37 * i: content for i, content in enumerate(everything * 2)}
    rows = dataset(JPEG, bad, 3 * ROWS)
    skipping = djs.load(rows, transform_of(fn.decoders.image), on_error="skip", **one_pipeline)
    valid = np.concatenate([batch["valid"] for batch in epochs(skipping)])
    assert np.flatnonzero(~valid).tolist() == list(bad)

    sound = data.wav(root / "sound.wav", range(100)).read_bytes()
    bad = {16 * i + 1: content for i, content in enumerate(damaged(sound, 30).values())}
    rows = dataset(sound, {**bad, 200: sound[:-20]})
    listen = transform_of(lambda x: fn.decoders.audio(x)[0])
    fails_again_and_again(djs.load(rows, listen, **one_pipeline), r"sample 1\b")
    with pytest.raises(djs.DataError, match=r"sample 1\b"):
        djs.cache(rows, listen, root)
    batch = next(djs.load(rows, listen, on_error="skip", **one_pipeline))
    assert np.flatnonzero(~batch["valid"]).tolist() == [*bad, 200]
    piped = sound[:40] + b"\xff" * 4 + sound[44:]  # its writer could not know the length
    assert next(djs.load(dataset(piped, {}), listen, **one_pipeline))["size"][0, 0] == 100


def through_crops(root):
    one_pipeline = {"batch_size": ROWS, "num_threads": 1, "prefetch": 0}
    random, center = djs.random_resized_crop(8), djs.center_crop(8, resize=9)
    bad = {17 + 37 * i: one for i, one in enumerate([*BAD_IMAGES.values(), BAD_DEPTH])}
    for crop in (random, center):
        rows = dataset(JPEG, {1: BAD_IMAGES["html"], 17: BAD_IMAGES["html"]})
        fails_again_and_again(djs.load(rows, crop, **one_pipeline), r"sample 1\b.*HTML", times=2)
        wanted = next(djs.load(dataset(JPEG, {}), crop, **one_pipeline))["image"]
        batch = host(next(djs.load(dataset(JPEG, bad), crop, on_error="skip", **one_pipeline)))
        assert np.flatnonzero(~batch["valid"]).tolist() == list(bad)
        assert np.array_equal(batch["image"][batch["valid"]], np.array(wanted)[batch["valid"]])
    with pytest.raises(djs.DataError, match=r"sample 17\b"):
        djs.cache(dataset(JPEG, bad), center, root)


def through_readers(root):
    numbers = itertools.count()

    def listing(good, content):
        """New files each time: an earlier pipeline may still have its own mapped into memory."""
        files = [str(data.write(root / str(next(numbers)), good))] * ROWS
        files[1] = files[17] = str(data.write(root / str(next(numbers)), content))
        return files

    def iterator(decode, good, content, **options):
        files = listing(good, content)

        @djs.data_iterator(prefetch=0, prepare_first_batch=False)
        def make():
            return {"size": decode(fn.readers.file(files=files)[0]).shape()}

        return make(batch_size=ROWS, num_threads=2, **options)

    for decode in [*WHOLE, *WINDOWED]:
        for content in [BAD_IMAGES["html"], SMALL] if decode in WINDOWED else [BAD_IMAGES["html"]]:
            batches = iterator(decode, JPEG, content, enable_conditionals=decode is in_a_branch)
            fails_again_and_again(batches, "decoder.* failed", times=2)
    for content in [*BAD_IMAGES.values(), TOO_HIGH_TO_CROP]:
        fails_again_and_again(iterator(fn.decoders.image_random_crop, JPEG, content), "failed")
    sound = data.wav(root / "sound.wav", range(100)).read_bytes()
    for content in damaged(sound, 30).values():
        fails_again_and_again(iterator(lambda x: fn.decoders.audio(x)[0], sound, content), "failed")

    # A pipeline that the user built, with the guard as the manual gives it.
    page, names = (ROOT / "docs/decoding.md").read_text(), {"fn": fn}
    exec(re.search(r"^def checked.*?\n\n\n", page, re.S | re.M)[0], names)
    for kind in ["garbage", "html", "header cut", "body cut"] * 4:
        files = listing(JPEG, BAD_IMAGES[kind])

        def define(files=files):
            return fn.decoders.image(names["checked"](fn.readers.file(files=files)[0]))

        with pytest.raises(djs.DataError):
            next(djs.ShardedIterator(pipeline(define, ROWS, num_threads=2), ["image"]))


def through_commands(root):
    def command(*arguments):
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            return main(list(map(str, arguments))), out.getvalue(), err.getvalue()

    # A process has as many pipelines as cores, but no more than devices. This one has one device.
    folder, bad = root / "photos", dict(zip(range(1, 999, 32), [*BAD_IMAGES.values(), BAD_DEPTH]))
    paths = [data.write(folder / "a" / f"{i:03}.jpg", bad.get(i, JPEG)) for i in range(ROWS)]
    code, out, _ = command("check", folder, "--json")
    assert code == 1 and [one["path"] for one in json.loads(out)["bad"]] == [
        str(paths[i]) for i in bad
    ]
    for more in ([], ["--augment"]):
        sheet = root / "sheet.jpg"
        assert command("preview", folder, "--batch-size", ROWS, "-o", sheet, *more)[0] == 0
    for _ in range(4):
        code, _, err = command("bench", folder, "--batch-size", ROWS)
        assert code == 1 and int(re.search(r"(\d+)\.jpg", err)[1]) in bad


def run(name, root):
    warnings.showwarning = lambda *arguments: None  # of skipped rows and deprecated decoders
    globals()[name](pathlib.Path(root))
    print("survived")
