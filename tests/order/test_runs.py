import numpy as np
import pytest

import dali_jax_sharding as djs
from dali_jax_sharding.order.runs import RunOrder
from tests.helpers import epochs, rows_on, valid_ids


def cuts(order):
    """Lists the samples that do not follow their neighbour."""
    return set(order[1:][np.diff(order) != 1].tolist())


@pytest.mark.parametrize(
    ("size", "n"), [(1, 16), (5, 16), (16, 16), (37, 1), (37, 4), (1000, 16), (150_001, 16)]
)
def test_each_epoch_is_a_permutation_of_runs_however_it_is_cut(size, n):
    for epoch in range(3):
        whole = RunOrder(size, 1, n).take(epoch, 0, size)
        np.testing.assert_array_equal(np.sort(whole), np.arange(size))
        assert len(cuts(whole)) <= size // n + 1
        order, step = RunOrder(size, 1, n), 1 + size // 23
        parts = [order.take(epoch, at, min(at + step, size)) for at in range(0, size, step)[::-1]]
        np.testing.assert_array_equal(np.concatenate(parts[::-1]), whole)


def test_runs_are_shuffled_and_their_cuts_move():
    orders = [RunOrder(16_000, 0, 16).take(epoch, 0, 16_000) for epoch in range(40)]
    assert all(len(cuts(order)) > 990 for order in orders)
    assert len({np.bincount(order[::16] % 16).argmax() for order in orders}) > 10
    assert abs(np.corrcoef(np.arange(16_000), orders[0])[0, 1]) < 0.1


def test_the_order_never_changes():
    """Saved states depend on these."""
    assert RunOrder(11, 3, 4).take(2, 0, 11).tolist() == [10, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
    assert RunOrder(10**12, 3, 16).take(7, 14, 18).tolist() == [
        87245888595,
        87245888596,
        254835607845,
        254835607846,
    ]


def test_runs_in_load():
    def load(shuffle=djs.runs(8), **options):  # noqa: B008
        return djs.load({"id": np.arange(300)}, shuffle=shuffle, **options)

    first, second = load(batch_size=256, sharding=rows_on(8)), load(batch_size=7)
    state = first.get_state()
    assert valid_ids(epochs(first, 2)) == valid_ids(epochs(second, 2))
    assert sorted(valid_ids(first)) == list(range(300)) and state["version"] == 2
    for other, message in [
        (True, "runs: saved 8, current None"),
        (djs.runs(4), "saved 8, current 4"),
    ]:
        with pytest.raises(ValueError, match=message):
            load(other, batch_size=4).set_state(state)
    with pytest.raises(ValueError, match="n must be at least 1"):
        djs.runs(0)
