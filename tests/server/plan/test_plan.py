import tracemalloc

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from cellfeed_server.plan.groups import Groups
from cellfeed_server.plan.shuffle import ShufflePlan
from cellfeed_server.plan.weighted import WeightedPlan


@settings(max_examples=300)
@given(st.integers(1, 3000), st.integers(1, 100), st.integers(1, 700), st.integers(0, 2**64 - 1), st.data())
def test_a_shuffle_is_a_permutation_and_any_stretch_stands_alone(n, block, window, seed, data):
    plan = ShufflePlan(n, None, block, window, seed)
    rows = plan.rows(3, 0, n)[0]
    assert sorted(rows) == list(range(n))
    start = data.draw(st.integers(0, n - 1))
    assert plan.rows(3, start, n)[0].tolist() == rows[start:].tolist()
    for first in range(0, n, window):
        assert len(set(rows[first : first + window] // block)) <= window // block + 3


def test_a_window_holds_whole_blocks_from_all_over_the_data():
    rows = ShufflePlan(64 * 4096, None, 64, 64 * 256, 0).rows(0, 0, 64 * 256)[0]
    blocks, sizes = np.unique(rows // 64, return_counts=True)
    assert set(sizes) == {64}
    assert stats.kstest(blocks / 4096, "uniform").pvalue > 0.001


def test_small_permutations_are_even_handed():
    orders = [tuple(ShufflePlan(4, None, 1, 1, 0).rows(epoch, 0, 4)[0]) for epoch in range(12_000)]
    _, seen = np.unique(orders, axis=0, return_counts=True)
    assert len(seen) == 24
    assert stats.chisquare(seen).pvalue > 0.001


def test_seed_and_epoch_do_not_add_up():
    assert (ShufflePlan(999, None, 8, 64, 1).rows(0, 0, 999) != ShufflePlan(999, None, 8, 64, 0).rows(1, 0, 999)).any()


def test_a_billion_rows_need_no_billion_entries():
    ShufflePlan(10, None, 1, 4, 0).rows(0, 0, 10)
    tracemalloc.start()
    rows = ShufflePlan(10**9, None, 1, 65_536, 0).rows(0, 10**9 - 100_000, 10**9)[0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 << 20
    assert len(set(rows)) == 100_000
    assert stats.kstest(rows / 10**9, "uniform").pvalue > 0.001


def test_weighted_draws_reach_every_row_past_two_to_the_24():
    n = 2**25 + 1
    rows = np.arange(n, dtype=np.int32)
    one_class = Groups(np.array([0, n]), rows)
    for plan in (
        WeightedPlan(n, rows, None, np.ones(n, np.float32), 0),
        WeightedPlan(n, rows, one_class, np.ones(1), 0),
    ):
        drawn = plan.rows(0, 0, 40_000)[0]
        assert stats.kstest(drawn / n, "uniform").pvalue > 0.001
        assert stats.chisquare(np.bincount(drawn[drawn > 2**24] % 8)).pvalue > 0.001
