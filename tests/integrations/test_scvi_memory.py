import numpy as np
import pytest

import cellfeed
from tests.integrations.test_scvi import KEYS, QUIET

pytestmark = [pytest.mark.xdist_group("scvi"), pytest.mark.filterwarnings("ignore")]


def test_a_streamed_model_does_differential_expression_and_maps_a_query(atlas, tmp_path, monkeypatch):
    import scvi

    from cellfeed.integrations.scvi import ScviDataModule, in_memory

    monkeypatch.chdir(tmp_path)
    scvi.settings.seed = 0
    client, genes = cellfeed.connect(atlas.address), list(atlas.cells.var_names[:-21:-1])
    data = ScviDataModule(atlas.address, genes=genes, layer="spliced", where="donor != 'D3'", **KEYS)
    model = scvi.model.SCVI(registry=data.registry, n_hidden=8, encode_covariates=True)
    model.train(max_epochs=1, datamodule=data, **QUIET)
    cells = client.read(where="donor == 'D2'", layer="spliced")
    cells.var_names = ["twice", "twice", *cells.var_names[2:]]
    ordinary = in_memory(model, cells)
    streamed = model.get_latent_representation(dataloader=data.inference_dataloader(where="donor == 'D2'"))
    np.testing.assert_allclose(ordinary.get_latent_representation(), streamed, atol=1e-5)
    assert "_scvi_batch" not in cells.obs
    table = ordinary.differential_expression(groupby="kind", group1="T", group2="B", n_samples_overall=50)
    assert sorted(table.index) == sorted(genes) and np.isfinite(table["bayes_factor"]).all()

    ordinary.save("model")
    query = client.read(where="donor == 'D3'", layer="spliced", genes=genes)
    mapped = scvi.model.SCVI.load_query_data(query, "model")
    mapped.train(max_epochs=1, **QUIET)
    assert mapped.summary_stats.n_batch == data.n_batch + 1
    assert mapped.get_latent_representation().shape == (query.n_obs, streamed.shape[1])
    # Mapping adds weights for the new batch, and moves the reference's cells a little.
    moved = mapped.get_latent_representation(ordinary.adata.copy())
    np.testing.assert_allclose(moved, streamed, atol=0.05)

    for wrong, words in [
        (query, "does not know: .?D3"),
        (cells[:, :5], "lacks .* genes"),
        (cells[:, [-1, *range(cells.n_vars)]], "several genes named"),
        (client.read(obs=["kind"]), "obs has no"),
        (None, "not an AnnData"),
    ]:
        with pytest.raises(cellfeed.Error, match=words):
            in_memory(model, wrong)


# scvi-tools puts a new batch's weights last, so that those of any categorical covariates shift by one, in any model.
@pytest.mark.parametrize(("donor", "keys"), [("D3", {"batch_key": "donor"}), ("D1", KEYS)])
def test_until_it_trains_on_a_query_a_model_embeds_the_references_cells_as_before(atlas, tmp_path, donor, keys):
    import scvi

    from cellfeed.integrations.scvi import ScviDataModule, in_memory

    scvi.settings.seed = 0
    client, genes = cellfeed.connect(atlas.address), list(atlas.cells.var_names[:-21:-1])
    data = ScviDataModule(atlas.address, genes=genes, layer="spliced", where="donor != 'D3'", **keys)
    model = scvi.model.SCVI(registry=data.registry, n_hidden=8, encode_covariates=True)
    model.train(max_epochs=1, datamodule=data, **QUIET)
    streamed = model.get_latent_representation(dataloader=data.inference_dataloader(where="donor == 'D2'"))
    ordinary = in_memory(model, client.read(where="donor == 'D2'", layer="spliced"))
    ordinary.save(tmp_path / "model")

    query = client.read(where=f"donor == '{donor}'", layer="spliced", genes=genes)
    mapped = scvi.model.SCVI.load_query_data(query, str(tmp_path / "model"))
    assert mapped.summary_stats.n_batch == data.n_batch + (donor == "D3")
    mapped.is_trained_ = True
    np.testing.assert_allclose(mapped.get_latent_representation(ordinary.adata.copy()), streamed, atol=1e-5)


@pytest.mark.parametrize(("labels", "where"), [("note", None), ("note", "note != None"), ("kind", "kind == 'T'")])
def test_scanvi_predicts_in_memory_as_it_does_from_a_stream(atlas, labels, where):
    import scvi

    from cellfeed.integrations.scvi import ScviDataModule, in_memory

    client = cellfeed.connect(atlas.address)
    data = ScviDataModule(atlas.address, batch_key="donor", labels_key=labels, unlabeled_category="unknown")
    model = scvi.model.SCANVI(registry=data.registry, datamodule=data, n_hidden=8)
    model.is_trained = True  # Its first weights tell models apart as well as trained ones.
    model.module.eval()
    ordinary = in_memory(model, client.read(where=where))
    (batch,) = data.inference_dataloader(where=where, batch_size=2000)
    streamed = model.module.classify(batch["X"], batch["batch"]).softmax(1).detach()
    np.testing.assert_allclose(ordinary.predict(soft=True), streamed, atol=1e-5)
    assert list(ordinary.predict()) == list(model.predict(dataloader=[batch]))
    query = client.read(where=where, obs=["donor"])
    mapped = scvi.model.SCANVI.load_query_data(query, ordinary)
    assert list(mapped.predict()) == list(ordinary.predict())
