"""`on_error="skip"`: fills the rows of bad samples with a good one, so that they can be masked."""

import numpy as np

from dali_jax_sharding.datasets.contract import ReadContext
from dali_jax_sharding.datasets.watch import Watch
from dali_jax_sharding.errors import DataError
from dali_jax_sharding.indexed.blocks import Block, BlockTransformer, Fault, Outputs
from dali_jax_sharding.indexed.prepared import PreparedDataset
from dali_jax_sharding.order.permutation import Permutation

_STAND_IN_TRIES = 1000


class Skipper:
    """Mends the blocks of one feed. Every good row stays exactly as it would have been."""

    def __init__(self, prepared: PreparedDataset, watch: Watch) -> None:
        self._prepared, self._watch = prepared, watch
        self._stand_in: Block | None = None

    def mend(
        self, transformer: BlockTransformer, block: Block, fault: Fault
    ) -> tuple[Outputs, dict[int, Fault]]:
        """Returns the outputs of a block whose `attempt` gave `fault`, and its bad rows."""
        found = transformer.search(block, fault)
        bad = {row: result for row, result in found if isinstance(result, Fault)}
        if self._stand_in is None:
            self._stand_in = self._find_stand_in(transformer)
        return transformer.outputs(block.with_rows(dict.fromkeys(bad, self._stand_in))), bad

    def _find_stand_in(self, transformer: BlockTransformer) -> Block:
        """Finds a good sample. It is the same one whatever the seed and the blocks are."""
        dataset = self._prepared.dataset
        tries = Permutation(len(dataset), 0).take(0, 0, min(len(dataset), _STAND_IN_TRIES))
        context = ReadContext(0, 0, np.zeros(1, np.int64), self._watch)
        for indices in tries.reshape(-1, 1):
            samples = dataset._read_samples(indices, self._prepared.needed, context)
            block = Block(indices, 0, 0, samples)
            result = transformer.attempt(block)
            if not isinstance(result, Fault):
                return block
            fault = result
        last = fault.error(dataset._sample_name(int(tries[-1])))
        raise DataError(
            f"all {len(tries)} samples that were tried fail, so the transform or the whole "
            f"dataset is at fault: {last}"
        ) from fault.cause
