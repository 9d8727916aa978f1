"""The guards change no result. tests/test_bad_files.py shows that they prevent the crashes."""

import warnings

import numpy as np
import pytest
from nvidia.dali import fn, ops, pipeline_def, types
from PIL import Image

import dali_jax_sharding as djs
from dali_jax_sharding.dali import guards, private
from tests import data
from tests.helpers import epochs, pipeline

TURNED = Image.Exif()
TURNED[0x0112] = 6  # the orientation: it is stored as 24x32, and shown as 32x24
FILES = [
    np.frombuffer(data.encode(data.noise(0), "JPEG", **options), np.uint8)
    for options in ({}, {"exif": TURNED})
]
TALL = [FILES[1]] * 2


def run(decode, files, *, guarded, **options):
    with warnings.catch_warnings(record=True):  # some decoders are deprecated
        made = pipeline(
            lambda: decode(fn.external_source(lambda step: files)),
            len(files),
            seed=1,
            enable_checkpointing=True,
            **options,
        )
    if guarded:
        guards.add(made)
    return [np.array(row).tolist() for batch in made.run() for row in batch], made.checkpoint()


def anywhere():
    return fn.random.uniform(range=[0, 1])


DECODERS = {
    "whole": (fn.decoders.image, FILES),
    "twice, which DALI merges": (lambda x: [fn.decoders.image(x) + i for i in (1, 2)], FILES),
    "two inputs": (lambda x: fn.decoders.image_random_crop([x, fn.copy(x)]), FILES),
    "crop": (lambda x: fn.decoders.image_crop(x, crop=[24, 24], crop_pos_x=anywhere()), FILES),
    "turned": (lambda x: fn.decoders.image_crop(x, crop=[32, 24]), TALL),
    "unturned": (
        lambda x: fn.decoders.image_crop(x, crop=[24, 32], adjust_orientation=False),
        TALL,
    ),
    "late": (lambda x: ops.decoders.ImageCrop()(x, crop=[24, 32], adjust_orientation=False), TALL),
    "slice": (lambda x: fn.decoders.image_slice(x, start=[1, 2], end=[24, 32]), TALL),
    "positional": (lambda x: fn.decoders.image_slice(x, *np.float32([[0.5] * 2] * 2)), FILES),
    "axis 0": (lambda x: fn.decoders.image_slice(x, end=[32], axes=[0]), TALL),
    "axis -2": (lambda x: fn.decoders.image_slice(x, end=[32], axes=np.int32([-2])), TALL),
    "experimental": (lambda x: fn.experimental.decoders.image_crop(x, crop=[9, 9]), FILES),
    "old name": (lambda x: fn.image_decoder_random_crop(x), FILES),
    "not flat": (fn.decoders.image, [file.view(np.int8)[None] for file in FILES]),
}


@pytest.mark.parametrize("name", DECODERS)
def test_pixels_and_checkpoints_are_those_of_plain_dali(name):
    dynamic = {"exec_dynamic": len(name) % 2 == 0}  # both executors, in turns
    guarded, plain = (run(*DECODERS[name], guarded=flag, **dynamic) for flag in (True, False))
    assert guarded == plain


def test_a_decoder_still_knows_the_name_of_its_file(tmp_path):
    path = data.write(tmp_path / "cut.jpg", FILES[0].tobytes()[:-200])
    made = pipeline(lambda: fn.decoders.image(fn.readers.file(files=[str(path)])[0]), 1)
    guards.add(made)
    with pytest.raises(RuntimeError, match=r"cut\.jpg"):
        made.run()


@pytest.mark.parametrize("cached", [False, True])
def test_a_decoder_on_a_gpu_is_guarded_unless_the_reader_skips_what_it_has_cached(cached):
    """A graph for a GPU can be defined without one."""

    @pipeline_def(batch_size=64, num_threads=1, device_id=0)
    def define():
        encoded, _ = fn.readers.file(files=["a.jpg"], skip_cached_images=cached)
        if cached:
            return fn.decoders.image(encoded, device="mixed", cache_size=100)
        return fn.decoders.image_crop(encoded, device="mixed", crop=[8, 8], crop_pos_x=anywhere())

    made = define()
    guards.add(made)
    private.start_workers(made)
    decoder = private.operators(made)[-1].handle
    assert decoder.spec.InputDevice(0) == "cpu" and decoder.outputs[0].device == "gpu"
    assert ("Reshape" in decoder.spec.InputName(0)) != cached


def cutout(image):
    image[:8] = 0
    return image


def erase_last(image):
    image[-8:] = 0
    return image


@pytest.mark.parametrize("kind", ["array", "r", "r+", "cache"])
def test_a_python_function_may_write_to_its_argument(kind, tmp_path):
    images = 1 + np.stack([data.noise(i, (224, 224, 3)) // 2 for i in range(4)])
    np.save(tmp_path / "x.npy", images)
    dataset = {"x": np.load(tmp_path / "x.npy", mmap_mode=kind if "r" in kind[0] else None)}
    if kind == "cache":
        dataset = djs.cache(dataset, None, tmp_path)

    def transform(sample):
        x = sample["x"]
        doubled = x * types.Constant(2, types.UINT8)
        return {
            "top": fn.python_function(x, function=cutout),
            "bottom": fn.python_function(x, function=erase_last),
            "doubled top": fn.python_function(doubled, function=cutout),
            "doubled": doubled,
            "x": x,
        }

    expected = {
        "top": [cutout(image.copy()) for image in images],
        "bottom": [erase_last(image.copy()) for image in images],
        "doubled top": [cutout(2 * image) for image in images],
        "doubled": 2 * images,
        "x": images,
    }
    for batch in epochs(djs.load(dataset, transform, batch_size=4, num_threads=1), 2):
        for name, rows in expected.items():
            assert np.array_equal(batch[name], rows), name
    assert np.array_equal(np.load(tmp_path / "x.npy"), images)


def test_a_function_of_dlpack_tensors_gets_a_copy_too():
    x = np.ones((2, 99), np.int32)
    addresses = []

    def look(tensor):
        row = np.from_dlpack(Capsule(tensor))
        addresses.append(row.ctypes.data)
        return row.copy().__dlpack__()

    def transform(sample):
        y = fn.dl_tensor_python_function(sample["x"], function=look, batch_processing=False)
        return {"y": y}

    assert np.array_equal(next(djs.load({"x": x}, transform, batch_size=2))["y"], x)
    assert addresses and not {row.ctypes.data for row in x} & set(addresses)


class Capsule:
    """DALI hands over a bare DLPack capsule, and NumPy wants an object that gives one."""

    def __init__(self, capsule):
        self.capsule = capsule

    def __dlpack__(self, **options):
        return self.capsule


def test_a_python_function_in_data_iterator_leaves_the_readers_files_alone(tmp_path):
    np.save(tmp_path / "0.npy", np.ones(99, np.int32))

    @djs.data_iterator
    def make():
        x = fn.readers.numpy(file_root=str(tmp_path))  # it maps the file, read-only
        return {"cut": fn.python_function(x, function=cutout), "x": x}

    with make(batch_size=1) as batches:
        batch = next(batches)
    assert (int(batch["cut"].sum()), int(batch["x"].sum())) == (91, 99)
