"""Weighted(replace=False): steady shares, no early repeat, and reads in blocks."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cellfeed
from cellfeed import RemoteDataset, Shuffle, Weighted
from cellfeed_server.plan.groups import Groups
from cellfeed_server.plan.weighted import MixturePlan
from tests.support import Server, assert_rows, write_files

classes = st.lists(st.tuples(st.integers(1, 90_000), st.sampled_from([0, 0.01, 1, 3.7])), min_size=1, max_size=12)


@settings(max_examples=20)
@given(classes.filter(lambda drawn: any(weight for _, weight in drawn)), st.integers(1, 140_000), st.integers(0, 5))
def test_shares_are_steady_and_no_cell_repeats_before_its_class_is_used_up(drawn, length, epoch):
    sizes, weights = map(np.array, zip(*drawn, strict=True))
    codes = np.repeat(np.arange(len(sizes)), sizes)
    plan = MixturePlan(length, Groups.of(np.arange(len(codes)), codes, len(sizes)), weights.astype(float))
    (rows,) = plan.rows(epoch, 0, length)
    assert plan.rows(epoch, length // 3, length // 2 + 1)[0].tolist() == rows[length // 3 : length // 2 + 1].tolist()
    for number, (size, share) in enumerate(zip(sizes, weights / weights.sum(), strict=True)):
        own = codes[rows] == number
        counts = np.cumsum(own)
        assert (np.abs(counts[10_000:] - counts[:-10_000] - 10_000 * share) < 30).all()
        assert own.any() <= (share > 0)
        walked = rows[own]
        laps = np.arange(len(walked)) // size
        assert len(np.unique(laps * len(codes) + walked)) == len(walked)


def test_sources_are_mixed_by_weight_with_the_reads_of_a_shuffle(tmp_path):
    cells = write_files(tmp_path, [120_000, 40_000, 40_000], genes=100, density=0.5, compression="lzf")
    shares = {"part0.h5ad": 0.5, "part1.h5ad": 0.2, "part2.h5ad": 0.3}
    read, seen = {}, {}
    for order in (Shuffle(), Weighted("feed_source", shares, replace=False)):
        with Server(tmp_path, memory="25MiB") as server:
            batches = RemoteDataset(server.address, batch_size=20_000, order=order, layout="scipy")
            seen[type(order)] = np.concatenate(assert_rows(batches, cells.X))
            read[type(order)] = server.counters()["source_bytes"]
    assert read[Weighted] < 1.2 * read[Shuffle]
    for stretch in np.searchsorted([120_000, 160_000], seen[Weighted], "right").reshape(-1, 10_000):
        np.testing.assert_allclose(np.bincount(stretch) / 10_000, list(shares.values()), rtol=0.01)


def test_a_column_of_weights_needs_replacement(atlas):
    with pytest.raises(cellfeed.Error, match="a column of weights makes none"):
        RemoteDataset(atlas.address, batch_size=8, order=Weighted(weights="score", replace=False))
