"""Shares, gene statistics, variable genes and pseudobulk, against scanpy and NumPy."""

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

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


FUNCTIONS = ["sum", "mean", "var", "count_nonzero"]


@pytest.mark.parametrize("functions", [FUNCTIONS, ["sum", "mean"], ["var"]])
@pytest.mark.parametrize("is_logged", [False, True])
def test_each_function_of_aggregate_is_scanpys(colon, functions, is_logged):
    client, cells, scanpy = colon
    cells = logged(cells, scanpy) if is_logged else cells.copy()
    cells.X = cells.X.astype(np.float64)
    expected = scanpy.get.aggregate(cells, ["batch", "Celltype"], functions)
    steps = [cellfeed.Normalize(), cellfeed.Log1p()] * is_logged
    found = client.aggregate(by=["batch", "Celltype"], func=functions, preprocess=steps)[expected.obs_names]
    assert set(found.layers) == {*functions, "measured"} and found.X is None
    for name in functions:
        np.testing.assert_allclose(found.layers[name], expected.layers[name], 1e-6, 1e-9)
    if "sum" in functions and not is_logged:
        np.testing.assert_array_equal(found.layers["sum"], expected.layers["sum"])


def test_aggregate_goes_by_the_cells_that_were_measured(tmp_path):
    one, two = make_cells(300, genes=["a", "b", "c"], density=0.5), make_cells(200, genes=["b", "a"], seed=1)
    one.write_h5ad(tmp_path / "one.h5ad"), two.write_h5ad(tmp_path / "two.h5ad")
    frames = [cells.to_df().astype(float).assign(kind=cells.obs["kind"].astype(str)) for cells in (one, two)]
    values = pd.concat(frames).set_index("kind")
    with Server(tmp_path) as first, Server(tmp_path) as second:
        client = cellfeed.connect([first.address, second.address])
        for by, groups in (("kind", values.groupby("kind")), ([], values.groupby(lambda kind: "all"))):
            found = client.aggregate(by=by, func=FUNCTIONS)
            expected = groups.sum(), groups.mean(), groups.var(), groups.agg(lambda x: (x > 0).sum()), groups.count()
            for name, table in zip([*FUNCTIONS, "measured"], expected, strict=True):
                np.testing.assert_allclose(found.to_df(name).loc[table.index, table.columns], table)
        with pytest.raises(cellfeed.Error, match="func='median' is unknown"):
            client.aggregate(func="median")


def nonzero_medians(matrix):
    columns = (column[column != 0] for column in matrix.toarray().T)
    return [np.median(column) if len(column) else np.nan for column in columns]


def test_geneformers_medians_are_within_a_hundredth(colon):
    client, cells, _ = colon
    scaled = sparse.diags(1e4 / np.asarray(cells.X.sum(1, dtype=float)).ravel()) @ cells.X
    found = client.gene_stats(preprocess=[cellfeed.Normalize()], nonzero_median=True)
    np.testing.assert_allclose(found["nonzero_median"], nonzero_medians(scaled), 0.01)
    np.testing.assert_allclose(found["mean"], np.asarray(scaled.mean(0)).ravel(), 1e-6)


def test_medians_of_few_negative_or_no_values_on_replicas(tmp_path):
    cells = make_cells(2_000, density=0.002)
    cells.X = cells.X.multiply(np.geomspace(1e-5, 1e6, 60) * np.resize([1, -1, 1, 0], 60)).tocsr()
    cells.write_h5ad(tmp_path / "a.h5ad")
    with Server(tmp_path) as first, Server(tmp_path) as second:
        client = cellfeed.connect([first.address, second.address])
        found = client.gene_stats(nonzero_median=True, where="depth > 300", genes=cells.var_names[::-1])
        expected = nonzero_medians(cells.X[cells.obs["depth"].to_numpy() > 300][:, ::-1])
        np.testing.assert_allclose(found["nonzero_median"], expected, 0.01)
        assert np.isnan(client.gene_stats(nonzero_median=True, genes=["g00003"])["nonzero_median"]).all()
