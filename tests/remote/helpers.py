import numpy as np

import dali_jax_sharding as djs
from tests import data
from tests.helpers import assert_same_batches, epochs, host

QUICK = {"retry_config": {"max_retries": 3, "backoff": {"init_backoff": 0.001}}}


def numbered(folder, count, size=16):
    """Files `000.bin` and so on. Each holds its number as int32, repeated."""
    for i in range(count):
        data.write(folder / f"{i:03}.bin", np.full(size // 4, i, "<i4").tobytes())
    return folder


def token_file(path, rows, length):
    """Token i is i, so the first token of row r is `r * length`."""
    return data.write(path, np.arange(rows * length + 1, dtype="<i4").tobytes())


def assert_like_local(remote, local, url, folder, **options):
    """Compares names and batches, and resumes each from the other's state."""
    names = [remote.name(i).replace(url, str(folder)) for i in range(len(remote))]
    assert names == [local.name(i) for i in range(len(local))]
    assert remote.classes == local.classes
    # Few readers fetch few batches of the next epoch, which keeps the tests quick.
    options = {"batch_size": 4, "shuffle": True, "readers": 4, "prefetch": 0, **options}
    with djs.load(remote, **options) as there, djs.load(local, **options) as here:
        first = [host(next(there))]
        state = there.get_state()
        expected = epochs(here)
        here.set_state(state)
        assert here.get_state() == state
        there.set_state(here.get_state())
        assert_same_batches(first + epochs(there), expected)
