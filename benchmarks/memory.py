"""Data that is already in memory: small images, and rows of tokens."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf
from nvidia.dali import fn, types

import dali_jax_sharding as djs
from benchmarks import harness, peers, sources
from benchmarks.harness import OURS, Loader, Result, Setting, Target, endless

BATCH = 256
JITTED, IN_DALI = f"{OURS} (keys, jitted vmap)", f"{OURS} (DALI)"
TF_JITTED, TF_GATHERS = "tf.data (jitted vmap)", "tf.data (gathers)"


def _crop_flip(image: Any, random: bool) -> Any:
    image = image.gpu() if djs.decoder_device() == "mixed" else image
    if not random:
        return fn.crop(image, crop=[32, 32])
    x, y = fn.random.uniform(range=[0, 1]), fn.random.uniform(range=[0, 1])
    options = {"crop_pos_x": x, "crop_pos_y": y, "mirror": fn.random.coin_flip()}
    return fn.crop_mirror_normalize(
        image, crop=[32, 32], dtype=types.UINT8, output_layout="HWC", **options
    )


@functools.partial(jax.jit, static_argnums=2)
@functools.partial(jax.vmap, in_axes=(0, 0, None))
def _crop_flip_in_jax(image: jax.Array, key: jax.Array, random: bool) -> jax.Array:
    bits = jax.random.bits(key)  # one draw is enough for all three numbers
    top, left, flip = (bits % 9, bits // 9 % 9, bits >> 31) if random else (4, 4, 0)
    image = jax.lax.dynamic_slice(image, (top, left, 0 * top), (32, 32, 3))
    return jnp.where(flip, image[:, ::-1], image)


def _augmented(batches: Iterator[Any], random: bool) -> Iterator[Any]:
    """Runs the jitted function on each batch. The harness waits for its result."""
    with contextlib.closing(batches):
        for batch in batches:
            key = batch["key"]
            key = jax.random.wrap_key_data(key) if key.dtype == np.uint32 else key
            yield {"image": _crop_flip_in_jax(batch["image"], key, random), "label": batch["label"]}


def _ours(dataset: Any, transform: Any, random: bool, **more: Any) -> Iterator[Any]:
    options = {"sharding": harness.rows_on(4), "shuffle": random, "drop_last": True, "mask": None}
    return endless(djs.load(dataset, transform, batch_size=BATCH, **options, **more))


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

    def tf_keyed(rows: tf.Tensor) -> dict[str, tf.Tensor]:
        bits = tf.random.uniform([BATCH, 2], -(2**31), 2**31 - 1, tf.int32)
        image, label = (tf.gather(constant, rows) for constant in constants)
        return {"image": image, "label": label, "key": tf.bitcast(bits, tf.uint32)}

    def with_tf(make_batch: Any) -> Iterator[Any]:
        batches = peers.tf_index_batches(len(images), BATCH, random)
        return peers.tf_data(
            batches.map(make_batch, tf.data.AUTOTUNE), sharding, ordered=not random
        )

    constants, dataset = (
        (tf.constant(images), tf.constant(labels)),
        {"image": images, "label": labels},
    )
    source = sources.Source(sources.read_image, (images, labels))
    one_by_one = peers.python_loaders(source, sources.crop_flip, BATCH, sharding, random)
    del one_by_one["Grain (threads)"]  # the GIL holds them to one core
    return {
        JITTED: lambda: _augmented(_ours(dataset, None, random, keys="key"), random),
        IN_DALI: lambda: _ours(dataset, transform, random),
        peers.NVIDIA: lambda: peers.nvidia(
            peers.device_pipelines(define, BATCH, sharding), ["image", "label"], sharding
        ),
        TF_GATHERS: lambda: with_tf(tf_batch),
        TF_JITTED: lambda: _augmented(with_tf(tf_keyed), random),
        **one_by_one,
    }


def _token_loaders(tokens: np.ndarray, random: bool) -> dict[str, Loader]:
    """Every contender gathers a batch at once, which is many times faster than row by row."""
    sharding, constant = harness.rows_on(4), tf.constant(tokens)
    gathered = peers.tf_index_batches(len(tokens), BATCH, random).map(
        lambda rows: {"tokens": tf.gather(constant, rows)}, tf.data.AUTOTUNE
    )
    return {
        OURS: lambda: _ours({"tokens": tokens}, None, random),
        "tf.data": lambda: peers.tf_data(gathered, sharding, ordered=not random),
        **peers.grain_gathers({"tokens": tokens}, BATCH, sharding, random),
    }


def run(setting: Setting) -> Iterator[Result]:
    rng, count = np.random.default_rng(0), BATCH * (2 if setting.toy else 80)
    images = rng.integers(0, 256, (count, 40, 40, 3), np.uint8)
    labels = rng.integers(0, 10, count, np.int32)
    harness.require_agreement(_image_loaders(images, labels, random=False), tolerance=0)
    loaders = _image_loaders(images, labels, random=True)
    yield (work := harness.race("32x32 crop and flip from memory", loaders, BATCH, setting))
    yield Target("32x32: against tf.data's gathers", work.ratios(JITTED, TF_GATHERS), 2)
    yield Target("32x32: against tf.data and the same vmap", work.ratios(JITTED, TF_JITTED), 1)

    tokens = rng.integers(0, 50_000, (count, 1024), np.int32)
    harness.require_agreement(_token_loaders(tokens, random=False), tolerance=0)
    loaders = _token_loaders(tokens, random=True)
    yield (work := harness.race("Shuffled rows of 1,024 tokens", loaders, BATCH, setting))
    yield Target("Tokens: against the fastest peer", work.ratios(OURS, work.best()), 1.5)
    yield Target("Tokens: against tf.data", work.ratios(OURS, "tf.data"), 1.5)
