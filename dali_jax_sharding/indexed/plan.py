"""Checks the arguments of `load`, and settles all that does not change as it runs."""

import dataclasses
from collections.abc import Iterator, Sequence

from dali_jax_sharding._util import arguments
from dali_jax_sharding.dali.graph import Transform
from dali_jax_sharding.datasets.contract import Fingerprint
from dali_jax_sharding.datasets.sources import Source, readable
from dali_jax_sharding.indexed.batching import Batching
from dali_jax_sharding.indexed.prepared import PreparedDataset
from dali_jax_sharding.order.permutation import Permutation, Sequential
from dali_jax_sharding.placement.geometry import Blocks
from dali_jax_sharding.placement.layout import Layout


@dataclasses.dataclass(frozen=True)
class LoadPlan:
    """One call of `load`. Each of its feeds starts from this at a position of its own."""

    prepared: PreparedDataset
    fingerprint: Fingerprint
    batching: Batching
    seed: int
    blocks: Blocks
    gpus: Sequence[int | None]
    """The CUDA ordinal for each local block's pipeline."""
    dali_threads: int
    """The threads of each pipeline."""
    read_threads: int
    """The size of the read stage's pool. With 0 the feed reads on its own thread."""
    read_ahead: bool
    masked: bool
    skip: bool


def plan_load(
    source: Source,
    transform: Transform | None,
    layout: Layout,
    *,
    batch_size: int,
    shuffle: bool,
    seed: int,
    drop_last: bool,
    masked: bool,
    on_error: str,
    prefetch: int,
    num_threads: int | None,
) -> LoadPlan:
    batch_size = arguments.integer("batch_size", batch_size, least=1)
    seed = arguments.integer("seed", seed, least=0)
    threads = arguments.usable_cores() if num_threads is None else num_threads
    threads = arguments.integer("num_threads", threads, least=1)
    if on_error not in ("raise", "skip"):
        raise ValueError(f"on_error must be 'raise' or 'skip', got {on_error!r}")
    if not masked and on_error == "skip":
        raise ValueError("mask=None would hide the rows that on_error='skip' skips; keep the mask")
    blocks = _choose_blocks(layout, batch_size, threads if transform else None)
    gpus = layout.gpus(blocks.count)

    dataset = readable(source)
    size = len(dataset)
    order = Permutation(size, seed) if shuffle else Sequential(size)
    batching = Batching(order, size, batch_size, bool(drop_last))
    if drop_last and size < batch_size:
        raise ValueError(
            f"every epoch would be empty: drop_last drops all {size} samples, which do "
            f"not fill batch_size={batch_size}; leave drop_last out"
        )
    if not masked:
        batching.refuse_padding(0)
    own_rows = blocks.rows * len(blocks.local)
    prepared = PreparedDataset.of(
        dataset, transform, _own_samples(batching, blocks), gpus[0], own_rows
    )

    read_threads = dataset._dataset_traits().readers
    # One reading thread gains nothing over the prefetch thread, unless DALI works meanwhile.
    if read_threads == 1 and not (prepared.graph.computed and prefetch):
        read_threads = 0
    return LoadPlan(
        prepared=prepared,
        fingerprint=dataset._state_fingerprint(),
        batching=batching,
        seed=seed,
        blocks=blocks,
        gpus=gpus,
        dali_threads=max(1, threads // len(gpus)),
        read_threads=read_threads,
        read_ahead=bool(read_threads or prepared.graph.computed),
        masked=masked,
        skip=on_error == "skip",
    )


def _choose_blocks(layout: Layout, batch_size: int, dali_threads: int | None) -> Blocks:
    """Cuts the batch into blocks for speed alone, since the rows do not depend on the blocks.

    `dali_threads` is None where there is no transform.
    """
    blocks = layout.blocks(batch_size, layout.bands)
    if dali_threads and any(gpu is not None for gpu in layout.gpus(blocks.count)):
        return blocks  # each GPU decodes its own rows
    # A pipeline runs its operators one after another, so on the host the fastest is as many
    # pipelines as threads, and no more.
    return layout.blocks(batch_size, layout.merged_blocks(dali_threads or 1))


def _own_samples(batching: Batching, blocks: Blocks) -> Iterator[int]:
    """Yields the samples that this process reads in the first epoch."""
    for offset in range(0, batching.dataset_size, batching.batch_size):
        for block in blocks.local:
            at = batching.at(0, offset)
            yield from batching.indices(at, block * blocks.rows, blocks.rows).tolist()
