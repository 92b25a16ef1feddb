"""10x files' feature types as modalities, joined across sources."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

import cellfeed
from cellfeed import RemoteDataset
from tests.server.checks.refusals import refused
from tests.support import Server, dense, make_cells, public, run, whole

ANTIBODIES, GENES = "Antibody Capture", "Gene Expression"
pytestmark = pytest.mark.filterwarnings("ignore:Variable names are not unique")
UNEVEN = ["unmeasured_features"]


def cite_seq(n, proteins, seed):
    cells = make_cells(n, genes=["CD4", "ACTB", "CD8", *proteins], seed=seed, density=0.6)
    cells.var["feature_types"] = [GENES] * 3 + [ANTIBODIES] * len(proteins)
    return cells


@pytest.fixture(scope="module")
def panels(tmp_path_factory):
    """Two panels, and a file of genes alone between them."""
    folder = tmp_path_factory.mktemp("panels")
    parts = [
        cite_seq(30, ["CD4", "CD3"], 0),
        make_cells(20, genes=["CD4", "ACTB", "CD8"]),
        cite_seq(40, ["IgG", "CD4"], 2),
    ]
    for name, part in zip("abc", parts, strict=True):
        part.write_h5ad(folder / f"{name}.h5ad")
    proteins = np.zeros((90, 3))
    proteins[:30, [1, 0]], proteins[50:, [2, 1]] = dense(parts[0].X[:, 3:]), dense(parts[2].X[:, 3:])
    datasets = {
        "all": {"paths": [folder]},
        "shared": {"paths": [folder], "join": "intersection"},
        "proteins": {"paths": [folder / "a.h5ad"], "modality": ANTIBODIES},
    }
    genes = np.vstack([dense(part.X[:, :3]) for part in parts])
    with Server(datasets=datasets) as server:
        yield SimpleNamespace(address=server.address, folder=folder, genes=genes, proteins=proteins)


def test_proteins_are_joined_by_name_and_stay_apart_from_genes(panels):
    with refused(*UNEVEN):
        whole(panels.address, "all", modalities=[ANTIBODIES])
    cells, batch = whole(panels.address, "all", modalities=[ANTIBODIES], allow=UNEVEN)
    assert (cells.genes, cells.features) == (["CD4", "ACTB", "CD8"], {ANTIBODIES: ["CD3", "CD4", "IgG"]})
    np.testing.assert_array_equal(dense(batch["X"]), panels.genes)
    np.testing.assert_array_equal(dense(batch["modalities"][ANTIBODIES]), panels.proteins)
    assert batch["present"][ANTIBODIES].tolist() == [True] * 30 + [False] * 20 + [True] * 40
    converted = cells.to_anndata(batch)
    np.testing.assert_array_equal(dense(converted.obsm[ANTIBODIES]), panels.proteins)
    assert converted.obs[f"has_{ANTIBODIES}"].sum() == 70
    assert converted.uns["features"] == cells.features


def test_an_intersection_and_sources_served_alone_have_their_own_features(panels):
    cells, batch = whole(panels.address, "shared", modalities=[ANTIBODIES], layer=None)
    assert cells.features == {ANTIBODIES: ["CD4"]}
    np.testing.assert_array_equal(dense(batch["modalities"][ANTIBODIES]), panels.proteins[:, [1]])
    cells, batch = whole(panels.address, "all", modalities=[ANTIBODIES], sources={"c.h5ad": None})
    assert cells.features == {ANTIBODIES: ["IgG", "CD4"]}
    np.testing.assert_array_equal(dense(batch["modalities"][ANTIBODIES]), panels.proteins[50:, [2, 1]])


def test_the_option_modality_chooses_x(panels):
    cells, batch = whole(panels.address, "proteins", modalities=[GENES])
    assert (cells.genes, cells.features) == (["CD4", "CD3"], {GENES: ["CD4", "ACTB", "CD8"]})
    np.testing.assert_array_equal(dense(batch["X"]), panels.proteins[:30, [1, 0]])
    np.testing.assert_array_equal(dense(batch["modalities"][GENES]), panels.genes[:30])
    assert "it has no modality" in run("inspect", panels.folder, "--modality", ANTIBODIES).stderr


def test_provenance_pins_the_features(panels):
    trained, _ = whole(panels.address, "all", modalities=[ANTIBODIES], sources={"c.h5ad": None})
    record = json.loads(json.dumps(trained.provenance()))
    with refused(*UNEVEN):
        RemoteDataset.from_provenance(panels.address, record, "all")
    (batch,) = RemoteDataset.from_provenance(panels.address, record, "all", unknown_genes="zero")
    np.testing.assert_array_equal(dense(batch["modalities"][ANTIBODIES]), panels.proteins[:, [2, 1]])


@pytest.mark.parametrize(
    ("modalities", "cause"),
    [
        (["Antibody"], "there is no modality 'Antibody'"),
        ({ANTIBODIES: ["CD4", "ACTB"]}, "lacks 1 of the features: 'ACTB'"),
        ({ANTIBODIES: ["CD4", "CD4"]}, "more than once"),
        ({ANTIBODIES: []}, "lists no features"),
    ],
)
def test_a_wrong_request_is_refused(panels, modalities, cause):
    with pytest.raises(cellfeed.Error, match=cause):
        whole(panels.address, "all", modalities=modalities)


def test_read_gives_them_as_obsm(panels):
    client = cellfeed.connect(panels.address)
    sources = RemoteDataset(panels.address, "all", batch_size=1).state_dict()[
        "sources"
    ]  # Other tests number otherwise.
    cells = client.read("all", sources=sources, rows=[60, 35, 2], modalities=[ANTIBODIES], allow=UNEVEN)
    np.testing.assert_array_equal(dense(cells.obsm[ANTIBODIES]), panels.proteins[[60, 35, 2]])
    assert cells.obs[f"has_{ANTIBODIES}"].tolist() == [True, False, True]


def test_describe_lists_them(panels):
    about = cellfeed.connect(panels.address).describe("all")
    assert [layer["name"] for layer in about["layers"]] == ["X"]
    assert {"name": ANTIBODIES, "n_features": 3, "dtype": "float32", "n_cells": 70} in about["modalities"]


def test_remembered_files_keep_their_modalities_across_restarts_and_replicas(tmp_path):
    parts = [cite_seq(5, ["CD4", "CD3"], seed) for seed in range(20)]
    for number, part in enumerate(parts):
        part.write_h5ad(tmp_path / f"{number:02}.h5ad")
    expected, files = np.vstack([dense(part.X[:, 3:]) for part in parts]), tmp_path / "*.h5ad"
    with Server(files) as other:
        for _ in range(2):
            with Server(files, cache_dir=tmp_path / "cache") as server:
                for address in (server.address, [server.address, other.address]):
                    _, batch = whole(address, modalities=[ANTIBODIES])
                    np.testing.assert_array_equal(dense(batch["modalities"][ANTIBODIES]), expected)


def test_a_public_cite_seq_file_equals_what_scanpy_reads():
    path = public("tenx_v3_pbmc_citeseq.h5")
    expected = pytest.importorskip("scanpy").read_10x_h5(path, gex_only=False)
    proteins = expected[:, expected.var["feature_types"] == ANTIBODIES]
    with Server(path) as server:
        cells, batch = whole(server.address, modalities=[ANTIBODIES], layout="dense")
    assert cells.features[ANTIBODIES] == list(proteins.var_names)
    np.testing.assert_array_equal(batch["modalities"][ANTIBODIES], dense(proteins.X))
    assert batch["present"][ANTIBODIES].all()
