"""Data that is already in memory: small images, and rows of tokens."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from nvidia.dali import fn, types

import dali_jax_sharding as djs
from benchmarks import harness, peers, sources
from benchmarks.harness import OURS, Loader, Result, Setting, Target, endless

BATCH = 256


def _crop_flip(image: Any, random: bool) -> Any:
    image = image.gpu() if djs.decoder_device() == "mixed" else image
    if not random:
        return fn.crop(image, crop=[32, 32])
    x, y = fn.random.uniform(range=[0, 1]), fn.random.uniform(range=[0, 1])
    options = {"crop_pos_x": x, "crop_pos_y": y, "mirror": fn.random.coin_flip()}
    return fn.crop_mirror_normalize(
        image, crop=[32, 32], dtype=types.UINT8, output_layout="HWC", **options
    )


def _ours(dataset: Any, transform: Any, random: bool) -> Iterator[Any]:
    options = {"sharding": harness.rows_on(4), "shuffle": random, "drop_last": True, "mask": None}
    return endless(djs.load(dataset, transform, batch_size=BATCH, **options))


def _index_batches(count: int, random: bool) -> tf.data.Dataset:
    indices = tf.data.Dataset.range(count)
    return (indices.shuffle(count) if random else indices).repeat().batch(BATCH, True)


def _image_loaders(images: np.ndarray, labels: np.ndarray, random: bool) -> dict[str, Loader]:
    sharding = harness.rows_on(4)

    def transform(sample: dict[str, Any]) -> dict[str, Any]:
        return {**sample, "image": _crop_flip(sample["image"], random)}

    def define(shard_id: int, num_shards: int) -> Any:
        own = np.arange(len(images)).reshape(-1, num_shards, BATCH // num_shards)[:, shard_id]

        def source() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for rows in np.random.permutation(own.ravel()).reshape(own.shape) if random else own:
                yield images[rows], labels[rows]

        image, label = fn.external_source(source, num_outputs=2, cycle="quiet")
        return _crop_flip(image, random), label

    def tf_batch(rows: tf.Tensor) -> dict[str, tf.Tensor]:
        """Crops and flips a whole batch with two gathers, which is faster than a map per image."""
        image = tf.gather(constants[0], rows)
        top, left = (
            tf.unstack(tf.random.uniform([2, BATCH, 1], 0, 9, tf.int32)) if random else (4, 4)
        )
        span = tf.tile(tf.range(32)[None], [BATCH, 1])
        across = tf.where(tf.random.uniform([BATCH, 1]) < 0.5, span, 31 - span) if random else span
        image = tf.gather(image, top + span, axis=1, batch_dims=1)
        image = tf.gather(image, left + across, axis=2, batch_dims=1)
        return {"image": image, "label": tf.gather(constants[1], rows)}

    constants = tf.constant(images), tf.constant(labels)
    batched = _index_batches(len(images), random).map(tf_batch, tf.data.AUTOTUNE)
    source = sources.Source(sources.read_image, (images, labels))
    return {
        OURS: lambda: _ours({"image": images, "label": labels}, transform, random),
        peers.NVIDIA: lambda: peers.nvidia(
            peers.device_pipelines(define, BATCH, sharding), ["image", "label"], sharding
        ),
        "tf.data": lambda: peers.tf_data(batched, sharding, ordered=not random),
        **peers.python_loaders(source, sources.crop_flip, BATCH, sharding, random),
    }


def _token_loaders(tokens: np.ndarray, random: bool) -> dict[str, Loader]:
    sharding, constant = harness.rows_on(4), tf.constant(tokens)
    gathered = _index_batches(len(tokens), random).map(
        lambda rows: {"tokens": tf.gather(constant, rows)}, tf.data.AUTOTUNE
    )
    source = sources.Source(sources.read_tokens, (tokens,))
    return {
        OURS: lambda: _ours({"tokens": tokens}, None, random),
        "tf.data": lambda: peers.tf_data(gathered, sharding, ordered=not random),
        **peers.python_loaders(source, None, BATCH, sharding, random),
    }


def run(setting: Setting) -> Iterator[Result]:
    rng, count = np.random.default_rng(0), BATCH * (2 if setting.toy else 80)
    images = rng.integers(0, 256, (count, 40, 40, 3), np.uint8)
    labels = rng.integers(0, 10, count, np.int32)
    harness.require_agreement(_image_loaders(images, labels, random=False), tolerance=0)
    loaders = _image_loaders(images, labels, random=True)
    yield (work := harness.race("32x32 crop and flip from memory", loaders, BATCH, setting))
    yield Target("32x32: against the fastest peer", work.ratios(OURS, work.best()), 2)

    tokens = rng.integers(0, 50_000, (count, 1024), np.int32)
    harness.require_agreement(_token_loaders(tokens, random=False), tolerance=0)
    loaders = _token_loaders(tokens, random=True)
    yield (work := harness.race("Shuffled rows of 1,024 tokens", loaders, BATCH, setting))
    yield Target("Tokens: against Grain", work.ratios(OURS, work.best("Grain")), 5)
    yield Target("Tokens: against tf.data's batched gather", work.ratios(OURS, "tf.data"), 1)
