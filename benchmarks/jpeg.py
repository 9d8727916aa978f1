"""JPEG, random crop, 224x224, flip: from files, and from a cache of the decoded images."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import tensorflow as tf
from nvidia.dali import fn, types

import dali_jax_sharding as djs
from benchmarks import harness, peers, sources
from benchmarks.harness import OURS, Loader, Result, Setting, Target, endless
from benchmarks.sources import AREA, ASPECT, ATTEMPTS, SIDE

BATCH = 64
CACHED = f"{OURS} (cache)"


def decode(contents: Any, random: bool) -> Any:
    decoder = fn.decoders.image_random_crop if random else fn.decoders.image
    return decoder(contents, device=djs.decoder_device())


def resize(image: Any) -> Any:
    return fn.resize(image, size=[SIDE, SIDE], antialias=False)  # bilinear, like the peers


def flip(image: Any, random: bool) -> Any:
    return fn.flip(image, horizontal=fn.random.coin_flip()) if random else image


def _crop_flip(image: Any, on_gpu: bool) -> Any:
    """One operator for both: on the CPU it takes half the time of `fn.slice` and `fn.flip`."""
    _, size = fn.random_crop_generator(image.shape())
    return fn.crop_mirror_normalize(
        image.gpu() if on_gpu else image,
        crop=fn.cast(size, dtype=types.FLOAT),
        crop_pos_x=fn.random.uniform(range=[0, 1]),
        crop_pos_y=fn.random.uniform(range=[0, 1]),
        mirror=fn.random.coin_flip(),
        dtype=types.UINT8,
        output_layout="HWC",
    )


def reader_pipeline(setting: Setting, random: bool = True) -> Any:
    """Plain DALI. Without `random`, the shards together begin with the first files, in order."""

    def define(shard_id: int, num_shards: int) -> Any:
        count = len(setting.files) if random else BATCH
        contents, label = fn.readers.file(
            files=setting.files[:count],
            labels=setting.labels[:count],
            shard_id=shard_id,
            num_shards=num_shards,
            random_shuffle=random,
            initial_fill=64,
        )
        return flip(resize(decode(contents, random)), random), label[0]

    return define


def _tf_box(shape: tf.Tensor) -> tf.Tensor:
    """Draws a crop as DALI does; TensorFlow's own sampler gives other sizes."""
    size = tf.cast(shape[:2], tf.float32)
    draws = tf.random.uniform([4, ATTEMPTS])
    area = (AREA[0] + (AREA[1] - AREA[0]) * draws[0]) * size[0] * size[1]
    aspect = tf.exp((2 * draws[1] - 1) * math.log(ASPECT[1]))
    sides = tf.sqrt(tf.stack([area / aspect, area * aspect], 1))
    chosen = tf.minimum(sides[tf.argmax(tf.reduce_all(sides <= size, 1))], size)
    return tf.cast(tf.concat([(size - chosen) * draws[2:, 0], chosen], 0), tf.int32)


def _tf_data(setting: Setting, random: bool, cached: bool) -> tf.data.Dataset:
    def finish(image: tf.Tensor, label: tf.Tensor) -> dict[str, tf.Tensor]:
        image = tf.cast(tf.image.resize(image, [SIDE, SIDE]), tf.uint8)
        return {
            "image": tf.image.random_flip_left_right(image) if random else image,
            "label": label,
        }

    def whole(path: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.io.decode_jpeg(tf.io.read_file(path), channels=3), label

    def from_file(path: tf.Tensor, label: tf.Tensor) -> dict[str, tf.Tensor]:
        if not random:
            return finish(*whole(path, label))
        contents = tf.io.read_file(path)
        box = _tf_box(tf.image.extract_jpeg_shape(contents))
        return finish(tf.io.decode_and_crop_jpeg(contents, box, channels=3), label)

    def from_pixels(image: tf.Tensor, label: tf.Tensor) -> dict[str, tf.Tensor]:
        if random:
            box = _tf_box(tf.shape(image))
            image = tf.slice(image, [box[0], box[1], 0], [box[2], box[3], 3])
        return finish(image, label)

    dataset = tf.data.Dataset.from_tensor_slices((setting.files, setting.labels))
    if cached:
        dataset = dataset.map(whole, tf.data.AUTOTUNE).cache()
        dataset.reduce(0, lambda count, _: count + 1)  # fills the cache before the clock starts
    dataset = (dataset.shuffle(len(setting.files)) if random else dataset).repeat()
    return dataset.map(from_pixels if cached else from_file, tf.data.AUTOTUNE).batch(BATCH)


def _loaders(setting: Setting, random: bool) -> dict[str, Loader]:
    sharding, on_gpu = harness.rows_on(4), jax.default_backend() == "gpu"
    manifest = djs.Manifest(setting.manifest)
    cached = djs.cache(
        manifest,
        lambda sample: {"image": fn.decoders.image(sample["data"]), "label": sample["label"]},
        setting.scratch / "cache",
    )

    def ours(dataset: Any) -> Iterator[Any]:
        def transform(sample: dict[str, Any]) -> dict[str, Any]:
            if "data" in sample:
                image = flip(decode(sample["data"], random), random)
            else:
                image = _crop_flip(sample["image"], on_gpu) if random else sample["image"]
            return {"image": resize(image.gpu()) if on_gpu else image, "label": sample["label"]}

        collate = None if on_gpu else {"image": djs.resize_to(SIDE, SIDE)}
        options = {"sharding": sharding, "shuffle": random, "drop_last": True, "mask": None}
        return endless(djs.load(dataset, transform, batch_size=BATCH, collate=collate, **options))

    def plugin() -> Iterator[Any]:
        pipelines = peers.device_pipelines(reader_pipeline(setting, random), BATCH, sharding)
        return peers.nvidia(pipelines, ["image", "label"], sharding)

    files, in_memory = _tf_data(setting, random, False), _tf_data(setting, random, True)
    source = sources.Source(sources.read_jpeg, (setting.files, setting.labels))
    return {
        OURS: lambda: ours(manifest),
        peers.NVIDIA: plugin,
        "tf.data": lambda: peers.tf_data(files, sharding, ordered=not random),
        **peers.python_loaders(source, sources.crop_resize_flip, BATCH, sharding, random),
        CACHED: lambda: ours(cached),
        "tf.data (cache)": lambda: peers.tf_data(in_memory, sharding, ordered=not random),
    }


def run(setting: Setting) -> Iterator[Result]:
    # Decoders and resizers round differently; a wrong image or channel order is off by over 20.
    harness.require_agreement(_loaders(setting, random=False), tolerance=8)
    both = harness.race("JPEG", _loaders(setting, random=True), BATCH, setting)
    files, cached = (
        harness.Work(
            name, both.unit, {k: v for k, v in both.values.items() if ("cache" in k) == flag}
        )
        for name, flag in (("JPEG, crop, 224x224, flip", False), ("The same from a cache", True))
    )
    yield from (files, cached)
    yield Target("JPEG: against plain per-device DALI", files.ratios(OURS, peers.NVIDIA), 1.5)
    yield Target("JPEG: against tf.data", files.ratios(OURS, "tf.data"), 1)
    yield Target("JPEG: against Grain", files.ratios(OURS, files.best("Grain")), 1)
    yield Target("Cache: against the fastest uncached peer", both.ratios(CACHED, files.best()), 3)
    yield Target("Cache: against tf.data's cache", both.ratios(CACHED, "tf.data (cache)"), 1)
