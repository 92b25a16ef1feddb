"""Samples, labels and descriptions, as a notebook asks for them."""

import json
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import cellfeed
from cellfeed import RemoteDataset, Split
from tests.support import Server, fails, run, write_files


def test_a_sample_is_of_the_selected_cells_with_their_arrays(atlas):
    client, cells = cellfeed.connect(atlas.address), atlas.cells
    options = {"where": "feed_total > 60", "split": Split("a", {"a": ["D1", "D2"], "b": "rest"}, "donor")}
    selected = cells.obs_names[(cells.X.sum(1).A1 > 60) & cells.obs["donor"].isin(["D1", "D2"])]
    one, again, other = (client.read(sample=50, seed=seed, obsm=["pca"], **options) for seed in (0, 0, 1))
    assert len(set(one.obs_names)) == 50 and set(one.obs_names) < set(selected)
    assert list(one.obs_names) == list(again.obs_names) != list(other.obs_names)
    np.testing.assert_array_equal(one.obsm["pca"], cells[one.obs_names].obsm["pca"])
    assert (one.X != cells[one.obs_names].X).nnz == 0
    assert list(client.read(sample=5_000, layer="X", **options).obs_names) == list(selected)
    assert set(client.read(names=selected[:9], sample=4, layer=None).obs_names) < set(selected[:9])
    with fails("pass sample="):
        client.read(stratify="kind")


@pytest.mark.filterwarnings("ignore")
def test_strata_keep_their_shares_and_a_rare_label_gets_a_cell(tmp_path):
    labels = pd.Categorical(["a"] * 6_000 + ["b"] * 2_997 + [None] * 1_000 + ["rare"] * 3)
    write_files(tmp_path, [10_000], label=labels)
    with Server(tmp_path) as server:
        client = cellfeed.connect(server.address)
        for seed in range(5):
            drawn = client.read(sample=101, stratify="label", seed=seed, layer=None).obs["label"]
            assert len(drawn) == 101 and (drawn == "rare").sum() == 1
            np.testing.assert_allclose(
                [(drawn == "a").sum(), (drawn == "b").sum(), drawn.isna().sum()], [60, 30, 10], atol=1
            )
        assert len(client.read(sample=2, stratify=["label", "kind"], layer=None)) == 2


def test_labels_come_as_dictionaries_with_the_codes_of_batches(tmp_path):
    notes = pd.Categorical(np.array(["x", None, "é"], object)[np.arange(70_000) % 3])
    cells = write_files(tmp_path, [70_000], density=0.01, note=notes, barcode=np.arange(70_000).astype(str))
    with Server(tmp_path) as server:
        client = cellfeed.connect(server.address)
        for columns in (None, ["note", "kind", "barcode"]):
            table = client.obs(columns=columns)
            assert pa.types.is_dictionary(table["note"].type) and not pa.types.is_dictionary(table["barcode"].type)
            frame = table.to_pandas()
            assert frame["note"].cat.codes.tolist() == notes.codes.tolist()
            assert frame["kind"].tolist() == cells.obs["kind"].tolist() and frame["kind"].nbytes < 2 * 70_000
        assert (
            list(frame["kind"].cat.categories) == RemoteDataset(client, batch_size=1, obs=["kind"]).categories["kind"]
        )


def test_a_description_is_a_dict_that_shows_tables_with_label_counts(atlas):
    with Server(atlas.folder) as server:
        client = cellfeed.connect(cellfeed.Connection(server.address, token="never shown"))
        about, unshown = client.describe(), client.describe()
        counts = atlas.cells.obs["kind"].value_counts()
        words = "of 3: " + ", ".join(f"{label} ({count})" for label, count in counts.items())
        assert words in repr(about) and f">{words}</td>" in about._repr_html_()
        assert words in run("describe", server.address).stdout
        assert json.loads(json.dumps(client.describe())) == json.loads(run("describe", server.address, "--json").stdout)
    assert b"never shown" not in pickle.dumps(about) and pickle.loads(pickle.dumps(about)) == about
    assert "1,003 cells" in repr(unshown) and words not in repr(unshown)


def test_a_client_is_an_address_and_the_table_of_variable_genes_is_a_list(atlas):
    client = cellfeed.connect(cellfeed.Connection(atlas.address, prefetch=3))
    table = client.highly_variable_genes(n_top_genes=20, flavor="seurat")
    expected = table.filter(table["highly_variable"])["gene"].to_pylist()
    for genes in (table, table.to_pandas()):
        assert RemoteDataset(client, batch_size=8, genes=genes).genes == expected
        assert list(client.read(rows=[0], genes=genes).var_names) == expected
    with fails("give one column of names"):
        RemoteDataset(client, batch_size=8, genes=client.var())
