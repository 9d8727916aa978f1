"""`load`: batches from a dataset that is read by index."""

from collections.abc import Mapping, Sequence

from dali_jax_sharding._util.compat import Device
from dali_jax_sharding.dali.graph import Transform
from dali_jax_sharding.datasets.sources import Source
from dali_jax_sharding.indexed.feed import IndexedFeed
from dali_jax_sharding.indexed.plan import plan_load
from dali_jax_sharding.iteration.iterator import ShardedIterator
from dali_jax_sharding.iteration.stream import agreed_stream
from dali_jax_sharding.placement.assembly import Finish
from dali_jax_sharding.placement.collate import Collate
from dali_jax_sharding.placement.layout import Shardings, one_device_layout, whole_job_layout


def load(
    dataset: Source,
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
    layout = whole_job_layout(sharding, devices) or one_device_layout(None, None)

    def make_feed() -> IndexedFeed:
        plan = plan_load(
            dataset,
            transform,
            layout,
            batch_size=batch_size,
            shuffle=shuffle,
            seed=seed,
            drop_last=drop_last,
            masked=mask is not None,
            on_error=on_error,
            prefetch=prefetch,
            num_threads=num_threads,
        )
        return IndexedFeed(plan)

    stream = agreed_stream(make_feed, layout, Finish(mask, collate or {}), prefetch)
    return ShardedIterator(stream, stream.feed.names)
