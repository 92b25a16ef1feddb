import h5py
import numpy as np
import pytest
from scipy import sparse

import cellfeed
from tests.integrations.test_scvi import QUIET
from tests.support import Server, make_cells, public

pytestmark = [pytest.mark.xdist_group("scvi"), pytest.mark.filterwarnings("ignore")]
PROTEINS = "Antibody Capture"
N_CELLS, N_GENES = 60, 15
PANELS = {"full": range(12), "none": range(0), "short": range(2, 12)}


def test_totalvi_trains_saves_and_embeds_as_it_does_in_memory(tmp_path, monkeypatch):
    import scanpy
    import scvi

    from cellfeed.integrations.scvi import TOTALVI, ScviDataModule, in_memory

    monkeypatch.chdir(tmp_path)
    path = public("tenx_v3_pbmc_citeseq.h5")
    both = scanpy.read_10x_h5(path, gex_only=False)
    is_protein = (both.var["feature_types"] == PROTEINS).to_numpy()
    cells = both[:, ~is_protein & ~both.var_names.duplicated(keep=False)]
    cells = cells[:, np.argsort(-cells.X.getnnz(0), kind="stable")[:200]].copy()
    cells.obsm[PROTEINS] = both[:, is_protein].to_df()
    scvi.model.TOTALVI.setup_anndata(cells, PROTEINS)
    scvi.settings.seed = 0
    expected = scvi.model.TOTALVI(cells, n_hidden=32)
    expected.train(8, train_size=1, batch_size=128, early_stopping=False, reduce_lr_on_plateau=False, **QUIET)
    with Server(path) as server:
        data = ScviDataModule(server.address, proteins=PROTEINS, genes=list(cells.var_names))
        scvi.settings.seed = 0
        model = TOTALVI(datamodule=data, n_hidden=32)
        model.train(8, datamodule=data, **QUIET)
        losses = [float(one.history["elbo_train"].iloc[-1, 0]) for one in (model, expected)]
        print("final losses, streamed and in memory:", losses)
        assert losses[0] == pytest.approx(losses[1], rel=0.03)
        model.save("model", datamodule=data)
        loaded = TOTALVI.load("model", adata=False)
        again = ScviDataModule(server.address, registry=loaded.registry)
        embedded = loaded.get_latent_representation(dataloader=again.inference_dataloader())
        ordinary = in_memory(loaded, data.read())
    assert type(ordinary) is scvi.model.TOTALVI
    for one in (ordinary, scvi.model.TOTALVI.load("model", cells)):
        np.testing.assert_allclose(one.get_latent_representation(), embedded, atol=1e-4)
    table = ordinary.differential_expression(idx1=np.arange(30), idx2=np.arange(30, 60), n_samples_overall=50)
    assert len(table) == 210 and np.isfinite(table["bayes_factor"]).all()
    for call in (model.get_latent_representation, model.train, lambda: model.save("other", save_anndata=True)):
        with pytest.raises(cellfeed.Error, match="holds no cells"):
            call()


@pytest.fixture(scope="module")
def panels(tmp_path_factory):
    """Three 10x files, with twelve proteins, none, and ten of the twelve."""
    folder, random = tmp_path_factory.mktemp("panels"), np.random.default_rng(0)
    for name, panel in PANELS.items():
        names = np.array([f"G{i:02}" for i in range(N_GENES)] + [f"P{i:02}" for i in panel], "S")
        counts = sparse.csr_matrix(random.poisson(8, (N_CELLS, len(names))).astype("i4"))
        with h5py.File(folder / f"{name}.h5", "w") as file:
            group = file.create_group("matrix")
            group.update(data=counts.data, indices=counts.indices, indptr=counts.indptr, shape=counts.shape[::-1])
            group["barcodes"] = np.array([f"{name}{i}" for i in range(N_CELLS)], "S")
            group["features/name"], group["features/id"] = names, names
            group["features/feature_type"] = [b"Gene Expression"] * N_GENES + [PROTEINS.encode()] * len(panel)
    with Server(folder) as server:
        yield server.address


def test_proteins_that_were_not_measured_are_not_in_the_loss(panels, tmp_path, monkeypatch):
    import scvi

    from cellfeed.integrations.scvi import TOTALVI, ScviDataModule, in_memory

    monkeypatch.chdir(tmp_path)
    splits = {
        name: {"split": cellfeed.Split(name, {"train": 0.8, "val": 0.2}, "feed_name")} for name in ("train", "val")
    }
    data = ScviDataModule(panels, proteins=PROTEINS, batch_key="feed_source", **splits)
    model = TOTALVI(datamodule=data, n_hidden=8)
    model.train(2, datamodule=data, **QUIET)
    assert len(model.history["elbo_validation"]) == 2
    model.save("model")
    (batch,) = data.inference_dataloader(batch_size=1000)
    for one in (model, TOTALVI.load("model", adata=False), in_memory(model, data.read())):
        masks = [np.flatnonzero(one.module.protein_batch_mask[str(code)]).tolist() for code in range(3)]
        assert masks == [list(panel) for panel in PANELS.values()]
        losses = one.module(batch)[2].reconstruction_loss["reconst_loss_protein"]
        assert (losses == 0).tolist() == [False] * N_CELLS + [True] * N_CELLS + [False] * N_CELLS
    with pytest.raises(cellfeed.Error, match="would train on zeros"):
        TOTALVI(datamodule=data, override_missing_proteins=True)

    reference = ScviDataModule(panels, proteins=PROTEINS, batch_key="feed_source", rows=range(N_CELLS))
    with pytest.raises(cellfeed.Error, match="not the model's"):
        model.train(1, datamodule=reference)
    model = TOTALVI(datamodule=reference, n_hidden=8, empirical_protein_background_prior=False)
    model.train(1, datamodule=reference, **QUIET)
    query = reference.read(rows=range(N_CELLS, 2 * N_CELLS))
    mapped = scvi.model.TOTALVI.load_query_data(query, in_memory(model, reference.read()))
    mapped.train(1, **QUIET)
    assert not mapped.module.protein_batch_mask["1"].any() and np.isfinite(mapped.get_latent_representation()).all()


def test_cells_without_proteins_are_refused_in_a_batch_that_has_them(panels):
    from cellfeed.integrations.scvi import ScviDataModule

    with pytest.raises(cellfeed.Error, match="would take them for zeros"):
        ScviDataModule(panels, proteins=PROTEINS)
    data = ScviDataModule(panels, proteins=PROTEINS, rows=range(N_CELLS))
    for call in (lambda: list(data.inference_dataloader(rows=None)), lambda: data.read(rows=None)):
        with pytest.raises(cellfeed.Error, match="would take them for zeros"):
            call()
    with pytest.raises(cellfeed.Error, match="no selected cell has a count"):
        ScviDataModule(panels, proteins=PROTEINS, rows=range(N_CELLS, 2 * N_CELLS))


def test_a_short_panel_is_refused_in_a_batch_that_has_measured_more(panels):
    from cellfeed.integrations.scvi import ScviDataModule

    short = range(2 * N_CELLS, 3 * N_CELLS)
    both = [*range(N_CELLS), *short]
    full = ScviDataModule(panels, proteins=PROTEINS, rows=range(N_CELLS))
    for call in (
        lambda: ScviDataModule(panels, proteins=PROTEINS, rows=both),
        lambda: ScviDataModule(panels, registry=full.registry, rows=short),
        lambda: full.inference_dataloader(rows=short),
        lambda: full.read(rows=both),
    ):
        with pytest.raises(
            cellfeed.Error, match=r"'short.h5': the panel lacks.*'feed_source'.*\n.*unmeasured_features"
        ):
            call()
    assert full.read(rows=short).obsm[PROTEINS].any().tolist() == [False] * 2 + [True] * 10
    allowed = ScviDataModule(panels, proteins=PROTEINS, rows=both, allow=["unmeasured_features"])
    assert allowed.read().n_obs == allowed.inference_dataloader().n_cells == 2 * N_CELLS


def test_a_protein_with_nan_is_named_before_training(tmp_path):
    import mudata

    from cellfeed.integrations.scvi import ScviDataModule

    proteins = make_cells(200, [f"P{number}" for number in range(5)], density=1)
    proteins.X[7, 3] = np.nan
    mudata.MuData({"rna": make_cells(200), "prot": proteins}).write(tmp_path / "a.h5mu")
    with Server(tmp_path) as server, pytest.raises(cellfeed.Error, match="NaN or infinity for 'P3'"):
        ScviDataModule(server.address, proteins="prot")
