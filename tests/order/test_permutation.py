import collections
import math

import numpy as np
import pytest
from scipy import stats

from dali_jax_sharding.order.permutation import Permutation


@pytest.mark.parametrize("size", [1, 2, 7, 8192, 8193, 9025, 9026, 40_001])
def test_each_epoch_is_a_permutation_however_it_is_cut(size):
    whole = Permutation(size, 5).take(2, 0, size)
    np.testing.assert_array_equal(np.sort(whole), np.arange(size))
    order = Permutation(size, 5)
    parts = {at: order.take(2, at, min(at + 700, size)) for at in reversed(range(0, size, 700))}
    np.testing.assert_array_equal(np.concatenate([parts[at] for at in sorted(parts)]), whole)


@pytest.mark.parametrize("size", [2, 3, 4, 5])
@pytest.mark.parametrize("varied", ["seed", "epoch"])
def test_every_permutation_of_a_tiny_dataset_is_equally_likely(size, varied):
    keys = [(i, 0) if varied == "seed" else (0, i) for i in range(3000)]
    counts = collections.Counter(tuple(Permutation(size, s).take(e, 0, size)) for s, e in keys)
    assert len(counts) == math.factorial(size)
    assert stats.chisquare(list(counts.values())).pvalue > 1e-3


@pytest.mark.parametrize("size", [5000, 8193, 100_003])
def test_a_large_order_shows_no_structure(size):
    first, second = (Permutation(size, 0).take(epoch, 0, size) for epoch in (0, 1))
    side = math.isqrt(size - 1) + 1
    pairs = [(np.arange(size), first), (first, second), (first[1:], first[:-1])]
    pairs.append((first[side:], first[:-side]))
    for a, b in pairs:
        for cell in (lambda v: v * 12 // size, lambda v: v % 12):
            table = np.histogram2d(cell(a), cell(b), bins=12)[0]
            assert stats.chi2_contingency(table).pvalue > 1e-4


def test_one_position_of_a_huge_dataset_is_uniform():
    firsts = [Permutation(10**9, seed).take(0, 0, 1)[0] / 10**9 for seed in range(300)]
    assert stats.kstest(firsts, "uniform").pvalue > 1e-3


@pytest.mark.parametrize(
    ("size", "seed", "epoch", "expected"),
    [
        (10, 0, 0, [9, 4, 6, 1, 3, 8]),
        (10, 0, 1, [9, 0, 3, 4, 2, 5]),
        (10, 1, 0, [1, 4, 2, 8, 9, 3]),
        (8192, 7, 3, [1037, 4138, 1668, 7301, 2004, 7072]),
        (8193, 7, 3, [3707, 6913, 2228, 1360, 4576, 4855]),
        (
            1000000000,
            1099511627776,
            90,
            [479162362, 368350200, 101189524, 190790657, 962070771, 71578340],
        ),
    ],
)
def test_the_order_never_changes(size, seed, epoch, expected):
    """Saved states depend on these."""
    assert Permutation(size, seed).take(epoch, 0, 6).tolist() == expected
