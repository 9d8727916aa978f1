"""Makes donation safe. A buffer that is donated twice, or donated and read, can crash JAX."""

import collections
import operator
import weakref
from collections.abc import Sequence
from typing import Any

import jax

# The outputs of a step are distinct buffers, so a state that comes straight back needs no check.
# A few are remembered, for loops that alternate between steps.
_recent: collections.deque[list["weakref.ref[Any]"]] = collections.deque(maxlen=8)


def remember(arrays: Sequence[Any]) -> None:
    _recent.appendleft(list(map(weakref.ref, arrays)))


def is_remembered(arrays: Sequence[Any]) -> bool:
    return any(
        len(refs) == len(arrays) and all(map(operator.is_, map(operator.call, refs), arrays))
        for refs in tuple(_recent)
    )


def unshare(donated: Sequence[Any], kept: Sequence[Any]) -> list[Any]:
    """Copies each donated array whose memory a kept one, or an earlier donated one, also uses."""
    arrays = [x for x in (*kept, *donated) if isinstance(x, jax.Array)]
    # Asking for an address may wait for the array, so ask only where there is a possible twin.
    kinds = collections.Counter(map(kind, arrays))
    wanted = {kind(x) for x in donated if isinstance(x, jax.Array) and kinds[kind(x)] > 1}
    seen: set[tuple[Any, int]] = set()
    result = []
    for i, array in enumerate((*kept, *donated)):
        if isinstance(array, jax.Array) and kind(array) in wanted:
            addresses = _addresses(array)
            if i >= len(kept) and not seen.isdisjoint(addresses):
                array = array.copy()
            seen.update(addresses)
        result.append(array)
    return result[len(kept) :]


def kind(array: Any) -> tuple[int, ...]:
    """Only arrays that agree in this can be the same buffer."""
    return array.sharding.shard_shape(array.shape)


def _addresses(array: jax.Array) -> list[tuple[Any, int]]:
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return [
        (shard.device, shard.data.unsafe_buffer_pointer()) for shard in array.addressable_shards
    ]
