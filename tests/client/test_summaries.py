"""Shares, gene statistics, variable genes and pseudobulk, against scanpy and NumPy."""

import anndata
import numpy as np
import pytest

import cellfeed
from tests.server.checks.refusals import refused
from tests.support import Server, free_port, make_cells, public


@pytest.fixture(scope="module")
def colon():
    with Server(path := public("counts_scp1884.h5ad")) as server:
        yield cellfeed.connect(server.address), anndata.read_h5ad(path), pytest.importorskip("scanpy")


def logged(cells, scanpy):
    cells = cells.copy()
    cells.X = cells.X.astype(np.float64)
    scanpy.pp.normalize_total(cells, target_sum=1e4)
    scanpy.pp.log1p(cells)
    return cells


@pytest.mark.parametrize("batch_key", [None, "batch"])
@pytest.mark.parametrize(("flavor", "score"), [("seurat_v3", "variances_norm"), ("seurat", "dispersions_norm")])
def test_variable_genes_are_scanpys(colon, flavor, score, batch_key):
    client, cells, scanpy = colon
    if flavor == "seurat_v3":
        pytest.importorskip("skmisc")
    options = {"flavor": flavor, "batch_key": batch_key, "n_top_genes": 1000}
    options["span"] = 0.8 if batch_key else 0.3  # Any narrower fit to the smallest batch is singular.
    cells = logged(cells, scanpy) if flavor == "seurat" else cells.copy()
    scanpy.pp.highly_variable_genes(cells, **options)
    found = client.highly_variable_genes(**options).to_pandas().set_index("gene")
    assert set(found) == set(cells.var)
    np.testing.assert_allclose(found[score], cells.var[score], 1e-5, 1e-6)
    differing = found["highly_variable"] != cells.var["highly_variable"]
    # Genes that tie within a batch may swap ranks, which moves the medians of a few.
    assert differing.sum() <= (20 if batch_key else 0) or np.ptp(found[score][differing]) < 1e-6


def test_aggregate_and_share_are_scanpys(colon):
    client, cells, scanpy = colon
    expected = scanpy.get.aggregate(logged(cells, scanpy), ["batch", "Celltype"], "mean")
    found = client.aggregate(by=["batch", "Celltype"], preprocess=[cellfeed.Normalize(), cellfeed.Log1p()])
    np.testing.assert_allclose(found[expected.obs_names].X, expected.layers["mean"], 1e-6)
    assert found.obs["n_cells"].sum() == len(cells)
    cells.var["mt"] = cells.var_names.str.startswith("MT-")
    percent = scanpy.pp.calculate_qc_metrics(cells, qc_vars=["mt"], percent_top=None)[0]["pct_counts_mt"]
    for limit in (0.02003, 0.10003, 0.20003):
        kept = client.obs(columns=["batch"], where=f"share('MT-*') < {limit}")["feed_index"]
        np.testing.assert_array_equal(kept, np.flatnonzero(percent < 100 * limit))


def test_unmeasured_genes_are_not_zeros_on_replicas_of_which_one_is_lost(tmp_path):
    one, two = make_cells(300, genes=["MT-1", "a", "b"], density=0.5), make_cells(200, genes=["a", "b"], seed=1)
    one.write_h5ad(tmp_path / "one.h5ad"), two.write_h5ad(tmp_path / "two.h5ad")
    x, a = one.X.toarray().astype(float), np.r_[one[:, "a"].X.toarray(), two[:, "a"].X.toarray()].astype(float)
    with Server(tmp_path) as first, Server(tmp_path) as second:
        client = cellfeed.connect([first.address, second.address, f"127.0.0.1:{free_port()}"])
        stats = client.gene_stats(genes=["a", "MT-1"], measured_only=True)
        assert stats["measured"].to_pylist() == [500, 300]
        np.testing.assert_allclose(stats["variance"], [a.var(ddof=1), x[:, 0].var(ddof=1)])
        assert first.counters()["source_bytes"] and second.counters()["source_bytes"]
        np.testing.assert_allclose(client.aggregate(by="feed_source").X[:, 0], [x[:, 0].mean(), np.nan])
        with refused("dropped_source", match="'two.h5ad': no cell there has a value"):
            client.obs(columns=["kind"], where="share('MT-*', 'mt-*') >= 0")
        kept = client.obs(columns=["kind"], where="share('MT-*', 'mt-*') >= 0", allow=["dropped_source"])["feed_index"]
        np.testing.assert_array_equal(kept, np.flatnonzero(x.sum(1)))
        with pytest.raises(cellfeed.Error, match="heed case"):
            client.obs(where="share('mt-*') < 0.2")


@pytest.mark.parametrize("base", [2, 10, None])
def test_variable_genes_undo_logs_of_the_base_that_the_file_states(tmp_path, base):
    import scanpy

    random = np.random.default_rng(0)
    cells = make_cells(300, genes=800)
    cells.X = random.poisson(random.gamma(2, 0.5, cells.shape) * np.exp(random.normal(-1, 1.5, 800))).astype(np.float32)
    cells.X *= random.uniform(0.9, 1.1, cells.shape)  # So that the values alone do not show the base.
    scanpy.pp.normalize_total(cells, target_sum=1e4)
    scanpy.pp.log1p(cells, base=base)
    (cells := cells[:, :700].copy()).write_h5ad(tmp_path / "a.h5ad")
    with Server(tmp_path) as server:
        found = cellfeed.connect(server.address).highly_variable_genes(flavor="seurat", n_top_genes=100)
    scanpy.pp.highly_variable_genes(cells, flavor="seurat", n_top_genes=100)
    assert found["highly_variable"].to_pylist() == cells.var["highly_variable"].tolist()
