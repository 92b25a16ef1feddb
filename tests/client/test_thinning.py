import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import cellfeed
from cellfeed import GeneTokens, Log1p, Normalize, RemoteDataset, Sequential, Thin
from tests.server.checks.refusals import refused
from tests.support import Server, whole

COUNTS, CELLS, UNLIKELY = [1, 3, 64, 65, 1_000, 50_000], 4_000, 1e-3
GENES = [f"n{count}" for count in COUNTS]


def served(folder, x):
    anndata.AnnData(np.float32(x), var=pd.DataFrame(index=GENES)).write_h5ad(folder / "cells.h5ad")
    return Server(folder)


@pytest.fixture(scope="module")
def alike(tmp_path_factory):
    """Many copies of one cell."""
    with served(tmp_path_factory.mktemp("alike"), np.tile(COUNTS, (CELLS, 1))) as server:
        yield server.address


def dense(address, *steps, **options):
    return whole(address, preprocess=steps, **options)[1]["X"].toarray()


def assert_binomial(draws, n, chance):
    """A draw's place in the distribution, spread evenly over its step, is uniform."""
    law, draws = stats.binom(n, chance), np.rint(draws).astype(int)
    places = law.cdf(draws - 1) + np.random.default_rng(0).random(len(draws)) * law.pmf(draws)
    assert stats.kstest(places, "uniform").pvalue > UNLIKELY


@pytest.mark.parametrize(("step", "chance"), [(Thin(0.5), 0.5), (Thin(0.97), 0.97), (Thin(total=900), 900 / 51_133)])
def test_each_gene_is_an_independent_binomial(alike, step, chance):
    x = dense(alike, step)
    for column, count in enumerate(COUNTS):
        assert_binomial(x[:, column], count, chance)
    assert_binomial(x.sum(1), sum(COUNTS), chance)
    assert np.abs(np.corrcoef(x.T) - np.eye(len(COUNTS))).max() < 4 / np.sqrt(CELLS)


@pytest.mark.parametrize("step", [Thin(1), Thin(total=1e6)])
def test_a_cell_that_is_shallow_enough_stays_whole(alike, step):
    assert (dense(alike, step) == COUNTS).all()


def test_later_steps_see_the_thinned_counts_and_layers_do_not(atlas):
    batch = whole(atlas.address, preprocess=[Thin(0.4)], layers=["X"])[1]
    x = batch["X"].toarray()
    assert batch["X"].data.all()
    assert (batch["layers"]["X"] != atlas.cells.X).nnz == 0
    expected = np.log1p(100 * x / np.maximum(x.sum(1, keepdims=True), 1))
    np.testing.assert_allclose(dense(atlas.address, Thin(0.4), Normalize(100), Log1p()), expected, 1e-5)
    vocab = list(atlas.cells.var_names[:150])
    steps = [Thin(0.4), Normalize(100), Log1p(), GeneTokens(vocab, unknown="drop", padding="packed")]
    tokens = whole(atlas.address, preprocess=steps)[1]
    np.testing.assert_allclose(tokens["values"], expected[:, :150][x[:, :150] > 0], 1e-5)


def test_the_total_counts_the_genes_that_are_left_out(alike):
    step, genes = Thin(total=sum(COUNTS) / 4), ["n1000"]
    kept, shares = (dense(alike, step, *more, genes=genes, dtype="float64")[:, 0] for more in ((), [Normalize(1)]))
    assert_binomial(kept, 1_000, 0.25)
    assert_binomial(kept / shares - kept, sum(COUNTS) - 1_000, 0.25)


def test_each_epoch_thins_afresh(alike):
    cells = RemoteDataset(alike, batch_size=50, order=Sequential(), preprocess=[Thin(0.5)], layout="scipy")
    assert (cells.batch_at(0, 0)["X"] != cells.batch_at(1, 0)["X"]).nnz > 100


@pytest.mark.filterwarnings("ignore:cellfeed")
def test_what_is_not_a_count_is_refused(tmp_path):
    with served(tmp_path, [[1, 1, 1, 1, 1, odd] for odd in (0.5, -1, np.nan, np.inf)]) as server:
        for row in range(4):
            with refused("not_counts", match="Thin needs counts"):
                dense(server.address, Thin(0.5), rows=[row])
            with pytest.raises(cellfeed.Error, match="Thin needs counts, and X holds"):
                dense(server.address, Thin(0.5), rows=[row], allow=["not_counts"])
        with pytest.raises(cellfeed.Error, match=r"genes sum to 5\.5"):
            dense(server.address, Thin(total=2), rows=[0], genes=["n1"], allow=["not_counts"])


def test_wrong_options_are_refused(alike):
    for options in ({}, {"fraction": 0.5, "total": 9}, {"fraction": 0}, {"fraction": 1.5}, {"total": -1}):
        with pytest.raises(cellfeed.Error, match="give"):
            Thin(**options)
    with pytest.raises(cellfeed.Error, match="Thin, then Normalize"):
        dense(alike, Normalize(), Thin(0.5))
    with pytest.raises(cellfeed.Error, match="aggregate takes only"):
        cellfeed.connect(alike).aggregate(by="feed_source", preprocess=[Thin(0.5)])
