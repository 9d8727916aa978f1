"""`data_iterator` and `load`: from their arguments to a feed and a layout."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from dali_jax_sharding.compat import Device
from dali_jax_sharding.feeds.graph import Transform
from dali_jax_sharding.feeds.indexed import IndexedFeed, plan_job
from dali_jax_sharding.iterator import ShardedIterator, open_feed
from dali_jax_sharding.placement.assembly import Finish
from dali_jax_sharding.placement.collate import Collate
from dali_jax_sharding.placement.layout import Layout, Shardings, default_layout, requested_layout


def data_iterator(
    pipeline_fn: Callable[..., Any] | None = None,
    output_map: Sequence[str] = (),
    size: int = -1,
    reader_name: str | None = None,
    auto_reset: bool | str | None = False,
    last_batch_padded: bool = False,
    last_batch_policy: Any = "fill",
    prepare_first_batch: bool = True,
    sharding: Shardings | None = None,
    devices: Sequence[Device] | None = None,
    pmap_compatible: bool | None = None,
    *,
    mask: str | None = None,
    collate: Mapping[str, Collate] | None = None,
    prefetch: int = 2,
) -> Callable[..., Any]:
    """Makes a pipeline function return a `ShardedIterator`, with one pipeline for each block.

    The arguments are `ShardedIterator`'s, except that `size` counts the samples of all processes.
    The function may return a dict in place of `output_map`. It is given `shard_id` and
    `num_shards` if it takes them.

    The call takes the function's own arguments, any argument of `Pipeline`, and these:

    - `batch_size`: the size of the global batch.
    - `num_shards`: the number of blocks; by default, of distinct row ranges in the sharding.
    - `seed`: each block's seed is derived from it. If none is given, one is drawn and saved.
    - `checkpoints`: what `checkpoints()` returned, here or from NVIDIA's iterator.

    With neither `sharding` nor `devices`, one pipeline runs, and `shard_id`, `num_shards` and
    `device_id` pass through as given.
    """
    from dali_jax_sharding.feeds.epochs import Epochs
    from dali_jax_sharding.feeds.function import Call, FunctionFeed, Recipe, agreed_call

    epochs = Epochs.from_arguments(size, reader_name, last_batch_padded, last_batch_policy, mask)
    requested = _whole_job_layout(sharding, devices)

    def decorate(function: Callable[..., Any]) -> Callable[..., ShardedIterator]:
        if not callable(function) or getattr(function, "_is_pipeline_def", False):
            raise TypeError(
                f"data_iterator decorates a plain function, without @pipeline_def; got {function!r}"
            )

        @functools.wraps(function)
        def create(
            *args: Any, checkpoints: Sequence[bytes] | None = None, **kwargs: Any
        ) -> ShardedIterator:
            if requested and (refused := sorted({"shard_id", "device_id"} & set(kwargs))):
                raise TypeError(f"the sharding or the devices decide {refused}; leave that out")
            among = requested.processes if requested else (jax.process_index(),)
            call, seed = agreed_call(lambda: Call.parse(function, args, kwargs), among)
            layout = requested or _one_device(call.options.get("device_id"), pmap_compatible)
            count = call.shard.get("num_shards", layout.bands) if requested else 1
            recipe = Recipe(call, output_map, epochs, layout, placed=requested is not None)
            return open_feed(
                lambda: FunctionFeed(recipe, count, seed, checkpoints or None),
                layout,
                Finish(mask, collate or {}),
                prefetch,
                auto_reset,
                prepare_first_batch,
            )

        return create

    return decorate if pipeline_fn is None else decorate(pipeline_fn)


def decoder_device() -> str:
    """Returns `"mixed"` inside a pipeline that has a GPU, and otherwise `"cpu"`.

    Pass it as a decoder's `device`, and one function runs on both kinds of machine.
    """
    from dali_jax_sharding.feeds.function import current_gpu

    return "cpu" if current_gpu() is None else "mixed"


def load(
    dataset: Any,
    transform: Transform | None = None,
    *,
    batch_size: int,
    sharding: Shardings | None = None,
    devices: Sequence[Device] | None = None,
    shuffle: bool = False,
    seed: int = 0,
    drop_last: bool = False,
    mask: str | None = "valid",
    collate: Mapping[str, Collate] | None = None,
    on_error: str = "raise",
    prefetch: int = 2,
    num_threads: int | None = None,
) -> ShardedIterator:
    """Iterates a dataset, in batches that depend on neither the mesh nor the processes.

    Args:
        dataset: an `ImageFolder`, a `Manifest`, a `cache`, a dict of equally long arrays or
            memmaps, or any object with `__len__` and a `__getitem__` that returns a dict.
        transform: maps a dict of DALI nodes, one per field, to a dict of outputs. Its random
            operators are keyed by seed, epoch and position. With none, the fields are the outputs.
        batch_size: the size of the global batch.
        sharding: gives global arrays. One sharding, or a dict with one per output.
        devices: gives stacks for `jax.pmap`.
        shuffle: whether each epoch is a new permutation of the whole dataset.
        seed: decides the order and the random operators.
        drop_last: whether to drop an incomplete last batch instead of padding it.
        mask: the name of the output that is false on padding and on skipped rows. None is
            allowed only where there can be neither.
        collate: `pad_to(...)` or `resize_to(...)` for each ragged output.
        on_error: `"raise"` a `DataError` for a bad sample, or `"skip"` it with a warning.
        prefetch: how many batches a background thread assembles ahead; 0 means no thread.
        num_threads: DALI's threads in this process; by default, the cores it may use.
    """
    layout = _whole_job_layout(sharding, devices) or _one_device(None, None)

    def make_feed() -> IndexedFeed:
        job = plan_job(
            dataset,
            transform,
            layout,
            batch_size=batch_size,
            shuffle=shuffle,
            seed=seed,
            drop_last=drop_last,
            masked=mask is not None,
            on_error=on_error,
            num_threads=num_threads,
        )
        return IndexedFeed(job)

    return open_feed(make_feed, layout, Finish(mask, collate or {}), prefetch)


def _whole_job_layout(
    sharding: Shardings | None, devices: Sequence[Device] | None
) -> Layout | None:
    layout = requested_layout(sharding, devices)
    if devices is not None and jax.process_count() > 1:
        raise ValueError(
            "with devices, every process would read the same samples; use a sharding over all "
            "processes, or build this process's pipelines for ShardedIterator yourself"
        )
    return layout


def _one_device(gpu: int | None, pmap_compatible: bool | None) -> Layout:
    return default_layout([None if gpu is None or gpu < 0 else gpu], pmap_compatible)
