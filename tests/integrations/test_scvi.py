import anndata
import numpy as np
import pytest

import cellfeed
from tests.support import Server, public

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
    splits = {name: {"split": cellfeed.Split(name, parts)} for name in parts}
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
