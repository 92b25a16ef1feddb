from types import SimpleNamespace

import anndata
import numpy as np
import pandas as pd
import pytest

import cellfeed
from tests.support import Server, make_cells, public

pytestmark = [pytest.mark.xdist_group("scvi"), pytest.mark.filterwarnings("ignore")]
QUIET = {"enable_progress_bar": False, "accelerator": "cpu"}


def test_scvi_trains_saves_loads_and_embeds_as_it_does_in_memory(tmp_path, monkeypatch):
    import scvi

    from cellfeed.integrations.scvi import ScviDataModule

    monkeypatch.chdir(tmp_path)
    cells = anndata.read_h5ad(public("counts_scp1884.h5ad"))
    scvi.model.SCVI.setup_anndata(cells, batch_key="batch")
    scvi.settings.seed = 0
    in_memory = scvi.model.SCVI(cells, n_hidden=32)
    in_memory.train(max_epochs=5, train_size=1, **QUIET)
    with Server(public("counts_scp1884.h5ad")) as server:
        data = ScviDataModule(server.address, batch_key="batch")
        scvi.settings.seed = 0
        model = scvi.model.SCVI(registry=data.registry, n_hidden=32)
        model.train(max_epochs=5, datamodule=data, **QUIET)
        losses = [float(one.history["elbo_train"].iloc[-1, 0]) for one in (model, in_memory)]
        print("final losses, streamed and in memory:", losses)
        assert losses[0] == pytest.approx(losses[1], rel=0.03)
        model.save("model", datamodule=data)
        loaded = scvi.model.SCVI.load("model", adata=False)
        again = ScviDataModule(server.address, batch_key="batch", registry=loaded.registry, where="n_counts > 3000")
        embedded = loaded.get_latent_representation(dataloader=again.inference_dataloader())
    in_memory.module.load_state_dict(loaded.module.state_dict())
    np.testing.assert_allclose(embedded, in_memory.get_latent_representation()[cells.obs["n_counts"] > 3000], atol=1e-4)


@pytest.mark.parametrize("labels", ["note", "kind"])
def test_scanvi_trains_with_covariates_and_unlabelled_cells(atlas, tmp_path, monkeypatch, labels):
    import scvi

    from cellfeed.integrations.scvi import ScviDataModule

    monkeypatch.chdir(tmp_path)
    parts = {"train": 0.8, "val": 0.2}
    keys = {"batch_key": "donor", "categorical_covariate_keys": ["treatment"], "continuous_covariate_keys": ["score"]}
    splits = {name: {"split": cellfeed.Split(name, parts, "feed_name")} for name in parts}
    data = ScviDataModule(atlas.address, labels_key=labels, unlabeled_category="unknown", **keys, **splits)
    expected = atlas.cells.obs[labels].astype(object).fillna("unknown")
    assert list(data.labels_) == list(expected)
    model = scvi.model.SCANVI(registry=data.registry, datamodule=data)
    model.train(max_epochs=2, datamodule=data, check_val_every_n_epoch=1, **QUIET)
    assert np.isfinite(model.history["train_classification_loss"].to_numpy(float)).all()
    assert len(model.history["elbo_validation"]) == 2
    model.save("model", datamodule=data)
    predicted = scvi.model.SCANVI.load("model", adata=False, datamodule=data).predict(
        dataloader=data.inference_dataloader()
    )
    assert len(predicted) == 1003 and set(predicted) <= set(expected) - {"unknown"}
    with pytest.raises(cellfeed.Error, match="no 'note'"):
        ScviDataModule(atlas.address, batch_key="note")


KEYS = {
    "batch_key": "donor",
    "categorical_covariate_keys": ["treatment"],
    "continuous_covariate_keys": ["score", "depth"],
}


def scanvi_in_memory(cells, **keys):
    """Its categories are in the reverse of the server's order."""
    import scvi

    cells = cells.copy()
    for name in ("donor", "kind", "treatment"):
        values = cells.obs[name].astype(str)
        cells.obs[name] = pd.Categorical(values, sorted(set(values), reverse=True))
    scvi.model.SCANVI.setup_anndata(cells, **{"labels_key": "kind", "unlabeled_category": "NK", **keys})
    return scvi.model.SCANVI(cells, n_hidden=8)


def tensors(data):
    (batch,) = data.inference_dataloader(batch_size=2000)
    return batch


def test_a_registry_alone_gives_the_tensors_that_the_model_gets_in_memory(atlas):
    from cellfeed.integrations.scvi import ScviDataModule

    model = scanvi_in_memory(atlas.cells[:, ::-2], layer="spliced", **KEYS)
    (expected,) = model._make_data_loader(model.adata, batch_size=2000)
    data = ScviDataModule(atlas.address, registry=model.registry)
    state = data.state_dict()
    assert "1,003 cells" in str(data) and data.state_dict() == state
    for module in (data, ScviDataModule(atlas.address, registry=data.registry, **KEYS)):
        served = tensors(module)
        for name in ("X", "batch", "labels", "extra_categorical_covs", "extra_continuous_covs"):
            np.testing.assert_array_equal(served[name], expected[name], name)
        assert list(module.labels_) == list(atlas.cells.obs["kind"])
    for name, value in {
        "batch_key": "treatment",
        "labels_key": "donor",
        "unlabeled_category": "T",
        "categorical_covariate_keys": ["donor"],
        "continuous_covariate_keys": ["depth", "score"],
    }.items():
        with pytest.raises(cellfeed.Error, match=f"leave {name} out"):
            ScviDataModule(atlas.address, registry=model.registry, **{name: value})
    with pytest.raises(cellfeed.Error, match=r"trained on 'spliced'.*leave layer out.*\n.*unlike_model"):
        ScviDataModule(atlas.address, registry=model.registry, layer="X")
    with pytest.raises(cellfeed.Error, match=r"leave genes out.*\n.*unlike_model"):
        ScviDataModule(atlas.address, registry=model.registry, genes=["g00001"])
    for stream in (
        lambda: data.inference_dataloader(layer="X"),
        lambda: ScviDataModule(atlas.address, val={"layer": "spliced"}),
    ):
        with pytest.raises(cellfeed.Error, match=r"give layer= to the module alone.*\n.*unlike_model"):
            stream()
    with pytest.raises(cellfeed.Error, match="genes of its own"):
        data.inference_dataloader(genes=list(model.adata.var_names[::-1]))
    in_stored_order = ScviDataModule(atlas.address, registry=model.registry, genes=sorted(model.adata.var_names))
    np.testing.assert_array_equal(tensors(in_stored_order)["X"], expected["X"])


def test_values_that_the_registrys_model_does_not_know_are_told(atlas):
    from cellfeed.integrations.scvi import ScviDataModule

    cells, obs = atlas.cells, atlas.cells.obs
    registry = scanvi_in_memory(cells[obs["donor"] != "D3"], batch_key="donor").registry
    for options in ({}, {"where": "donor != 'D3'", "val": {"where": "depth > 5"}}):
        with pytest.raises(cellfeed.Error, match=r"does not know: .?D3"):
            ScviDataModule(atlas.address, registry=registry, **options)

    registry = scanvi_in_memory(cells[obs["note"].notna()], batch_key="note").registry
    with pytest.raises(cellfeed.Error, match="no 'note'"):
        ScviDataModule(atlas.address, registry=registry)
    with pytest.raises(cellfeed.Error, match="no 'note'"):
        ScviDataModule(atlas.address, registry=registry, where="note != None").inference_dataloader(where=None)
    with pytest.raises(cellfeed.Error, match="no 'note'"):
        ScviDataModule(atlas.address, batch_key="note", where="note != None", val={"where": "depth > 5"})

    registry = scanvi_in_memory(cells[obs["kind"] != "B"]).registry
    with pytest.warns(UserWarning, match=r"does not know: .?B.*count as 'NK'"):
        data = ScviDataModule(atlas.address, registry=registry)
    assert tensors(data)["labels"][:, 0].tolist() == (obs["kind"] != "T").astype(int).tolist()
    with pytest.raises(cellfeed.Error, match="does not know"):
        ScviDataModule(atlas.address, registry=registry, labels_key="kind")


def test_data_with_no_labels_is_unlabelled(atlas):
    from cellfeed.integrations.scvi import ScviDataModule

    cells = atlas.cells.copy()
    cells.obs["annotation"] = cells.obs["kind"]
    model = scanvi_in_memory(cells, labels_key="annotation", unlabeled_category="unknown")
    with pytest.warns(UserWarning, match="no 'annotation'"):
        data = ScviDataModule(atlas.address, registry=model.registry)
    assert set(data.labels_) == {"unknown"} and set(tensors(data)["labels"][:, 0].tolist()) == {3}


def test_cells_never_get_a_real_label_that_is_not_theirs(atlas):
    import scvi

    from cellfeed.integrations.scvi import ScviDataModule

    cells = atlas.cells[atlas.cells.obs["kind"] != "B"].copy()
    scvi.model.SCVI.setup_anndata(cells, labels_key="kind")
    model = scvi.model.SCVI(cells, n_hidden=8)
    model.is_trained = True
    with pytest.warns(UserWarning, match=r"does not know: .?B.*get no label"):
        data = ScviDataModule(atlas.address, registry=model.registry)
    assert (tensors(data)["labels"][:, 0] == -1).tolist() == list(atlas.cells.obs["kind"] == "B")
    assert len(model.get_latent_representation(dataloader=data.inference_dataloader())) == atlas.n

    cells.obs["treatment"] = cells.obs["kind"]
    registry = scanvi_in_memory(cells, labels_key="treatment", unlabeled_category="unknown").registry
    with pytest.warns(UserWarning, match="all cells count as 'unknown'"):
        assert set(ScviDataModule(atlas.address, registry=registry).labels_) == {"unknown"}


def test_a_models_size_factors_are_served(atlas):
    import scvi

    from cellfeed.integrations.scvi import ScviDataModule

    cells = atlas.cells.copy()
    scvi.model.SCVI.setup_anndata(cells, size_factor_key="score")
    model = scvi.model.SCVI(cells, n_hidden=8)
    (expected,) = model._make_data_loader(cells, batch_size=2000)
    data = ScviDataModule(atlas.address, registry=model.registry)
    np.testing.assert_array_equal(tensors(data)["size_factor"], expected["size_factor"])
    assert model.module(tensors(data))[1]["px"].mean.shape == cells.shape
    assert scvi.model.SCVI(registry=data.registry).module.use_size_factor_key


@pytest.fixture(scope="module")
def scaled(tmp_path_factory):
    """X holds logs. The layers hold counts, a copy of them, and counts less some ambient RNA."""
    import scanpy

    cells, path = make_cells(200, genes=200, density=0.5), tmp_path_factory.mktemp("scaled") / "a.h5ad"
    cells.layers.update(counts=cells.X.copy(), copy=cells.X.copy(), soupx=cells.X.astype("float32"))
    cells.layers["soupx"].data -= np.random.default_rng(0).random(cells.X.nnz, "float32") / 2
    scanpy.pp.normalize_total(cells, target_sum=1e4)
    scanpy.pp.log1p(cells)
    cells.write_h5ad(path)
    with Server(path) as server:
        yield SimpleNamespace(address=server.address, cells=cells)


def test_scvi_is_fed_only_counts(scaled):
    import scvi

    from cellfeed.integrations.scvi import ScviDataModule, in_memory

    for options in ({}, {"train": None}):
        with pytest.raises(cellfeed.Error, match=r"scVI needs counts.*holds logs.*layer='counts'.*\n.*not_counts"):
            ScviDataModule(scaled.address, **options)
    with pytest.raises(cellfeed.Error, match=r"preprocess has .?Log1p.*\n.*not_counts"):
        ScviDataModule(scaled.address, layer="counts", preprocess=[cellfeed.Log1p()])
    for layer in ("soupx", "counts"):
        data = ScviDataModule(scaled.address, layer=layer)
        np.testing.assert_array_equal(tensors(data)["X"], scaled.cells.layers[layer].toarray())
        model = scvi.model.SCVI(registry=data.registry, n_hidden=8)
        in_memory(model, data.read())
    logs = cellfeed.connect(scaled.address).read()
    with pytest.raises(cellfeed.Error, match=r"adata.X holds logs; read it with layer='counts'"):
        in_memory(model, logs)
    in_memory(model, logs, allow=["not_counts"])


def test_allow_reaches_every_stream_of_the_module(scaled):
    import scvi

    from cellfeed.integrations.scvi import ScviDataModule

    options = {"batch_key": "donor", "where": "kind != 'nk'", "val": {"allow": ["overlapping_streams"]}}
    data = ScviDataModule(scaled.address, allow=["not_counts", "unknown_label"], **options)
    scvi.model.SCVI(registry=data.registry, gene_likelihood="normal", n_hidden=8).train(1, datamodule=data, **QUIET)
    for served in (tensors(data)["X"], data.read().X.toarray()):
        np.testing.assert_allclose(served, scaled.cells.X.toarray(), rtol=1e-6)


@pytest.mark.parametrize("trained_on", [None, "copy", "umis"])
def test_other_data_may_keep_the_models_counts_in_another_layer(scaled, trained_on):
    import scvi

    from cellfeed.integrations.scvi import ScviDataModule

    counts = scaled.cells.layers["counts"]
    cells = anndata.AnnData(counts, var=scaled.cells.var, layers={"copy": counts, "umis": counts})
    scvi.model.SCVI.setup_anndata(cells, layer=trained_on)
    registry = scvi.model.SCVI(cells, n_hidden=8).registry
    data = ScviDataModule(scaled.address, registry=registry, layer="counts")
    np.testing.assert_array_equal(tensors(data)["X"], counts.toarray())
