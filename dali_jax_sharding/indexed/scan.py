"""Reads a dataset from its first sample to its last, for `cache` and the `check` command."""

from collections.abc import Iterator

import numpy as np

from dali_jax_sharding._util import arguments
from dali_jax_sharding.datasets.contract import outside_load
from dali_jax_sharding.indexed.blocks import Block, BlockTransformer
from dali_jax_sharding.indexed.prepared import PreparedDataset
from dali_jax_sharding.indexed.reading import ReadStage

_MOST_ROWS = 64


def transformer_for(prepared: PreparedDataset) -> BlockTransformer:
    """Makes a transformer that takes the blocks of `scan`, on the CPU."""
    return BlockTransformer(prepared, most_rows=_MOST_ROWS, threads=arguments.usable_cores())


def scan(prepared: PreparedDataset) -> Iterator[Block]:
    """Yields the whole dataset as blocks. Close the generator to stop its threads early."""
    dataset = prepared.dataset
    threads = dataset._dataset_traits().readers
    stage = ReadStage(dataset, prepared.needed, threads if threads > 1 else 0)
    try:
        for start in range(0, len(dataset), _MOST_ROWS):
            indices = np.arange(start, min(start + _MOST_ROWS, len(dataset)))
            yield Block(indices, 0, start, stage.submit(indices, outside_load(indices)).result())
    finally:
        stage.close()
