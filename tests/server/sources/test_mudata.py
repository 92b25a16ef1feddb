"""MuData, against what mudata reads."""

import shutil
import zipfile

import h5py
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import cellfeed
from tests.support import Server, dense, labels, make_cells, public, run, whole

mudata = pytest.importorskip("mudata")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")
SAMPLES = ["scuba_aml_citeseq.h5mu", "mudata_v0.1.2_axis0.h5mu", "mudata_v0.4.1_axis0.h5mu"]
ZARR_SAMPLE = "mudata_v0.4.1_axis0.zarr.zip"
FILES = ["plain.h5mu", "plain.zarr", "no_map.h5mu", "stale_map.h5mu"]


def aligned(data, name):
    """By the cells' names, with zeros for those that are absent."""
    frame = pd.DataFrame(dense(data[name].X), data[name].obs_names)
    return frame.reindex(data.obs_names, fill_value=0).to_numpy()


def assert_equal_to(data, address, dataset, main):
    cells, batch = whole(address, dataset, modalities=list(data.mod), obs=[cellfeed.Text("feed_name")])
    assert batch["obs"]["feed_name"] == list(data.obs_names)
    assert cells.genes == list(data[main].var_names)
    np.testing.assert_array_equal(dense(batch["X"]), aligned(data, main))
    for name, modality in data.mod.items():
        assert cells.features[name] == list(modality.var_names)
        np.testing.assert_array_equal(dense(batch["modalities"][name]), aligned(data, name))
        np.testing.assert_array_equal(batch["present"][name], data.obs_names.isin(modality.obs_names))


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    """Of 60 cells, RNA lacks 10; proteins are dense, shuffled and lack 20; and peaks are CSC and reversed."""
    folder, random = tmp_path_factory.mktemp("mudata"), np.random.default_rng(0)
    peaks, rna = make_cells(60, genes=["p1", "p2"], density=0.7), make_cells(60, genes=["CD4", "A", "B"], density=0.7)
    proteins = make_cells(60, genes=["CD4", "CD3", "CD8", "IgG"], density=0.9)[random.permutation(60)[:40]].copy()
    peaks.obsm["lsi"], rna.layers["counts"] = random.random((60, 2)), rna.X * 2
    peaks, rna = peaks[::-1].copy(), rna[10:].copy()
    peaks.X, proteins.X = sparse.csc_matrix(peaks.X), dense(proteins.X)
    data = mudata.MuData({"prot": proteins, "RNA": rna, "atac": peaks})
    data.obs["site"], data.obsm["umap"] = random.choice(["x", "y"], 60), random.random((60, 2))
    data.write_h5mu(folder / "plain.h5mu")
    data.write_zarr(folder / "plain.zarr")
    with h5py.File(shutil.copy(folder / "plain.h5mu", folder / "no_map.h5mu"), "r+") as file:
        del file["obsmap"], file["obs/site"]
        file["obs"].attrs["column-order"] = np.array([], "S")
    with h5py.File(shutil.copy(folder / "plain.h5mu", folder / "stale_map.h5mu"), "r+") as file:
        file["obsmap/atac"][:] = file["obsmap/atac"][:][::-1]
    datasets = {name: {"paths": [folder / name]} for name in FILES}
    datasets["peaks"] = {"paths": [folder / "plain.h5mu"], "modality": "atac"}
    datasets["group"] = {"paths": [folder / "plain.h5mu/mod/RNA"]}
    with Server(datasets=datasets) as server:
        yield server.address, mudata.read_h5mu(folder / "plain.h5mu"), folder


@pytest.mark.parametrize("name", FILES)
def test_absent_and_reordered_cells_are_right(generated, name):
    assert_equal_to(generated[1], generated[0], name, "RNA")


def test_x_can_be_another_modality_or_one_group(generated):
    address, data, _ = generated
    assert_equal_to(data, address, "peaks", "atac")
    np.testing.assert_array_equal(dense(whole(address, "group")[1]["X"]), dense(data["RNA"].X))


def test_cells_that_are_absent_from_x_are_refused_unless_marked_or_filtered(generated):
    address, data, _ = generated
    client, has_rna = cellfeed.connect(address), data.obs_names.isin(data["RNA"].obs_names)
    for ask in (lambda: whole(address, "plain.h5mu", modalities=["prot"]), lambda: client.gene_stats("plain.h5mu")):
        with pytest.raises(cellfeed.Error, match=r"absent from 'RNA'.*has_RNA"):
            ask()
    _, batch = whole(address, "plain.h5mu", where="has_RNA == True", layers=["counts"])
    np.testing.assert_array_equal(dense(batch["layers"]["counts"]), 2 * aligned(data, "RNA")[has_rna])


def test_columns_and_arrays_come_from_the_root_and_the_modalities(generated):
    address, data, _ = generated
    columns = ["site", "donor", "prot:donor", "prot:depth"]
    cells, batch = whole(
        address, "plain.h5mu", layer=None, obs=columns, obsm=["umap", "atac:lsi"], allow=["missing_numbers"]
    )
    assert labels(cells, batch, "site") == list(data.obs["site"])
    for column, name in (("donor", "RNA"), ("prot:donor", "prot")):
        assert labels(cells, batch, column) == [data[name].obs["donor"].get(cell) for cell in data.obs_names]
    depth = data["prot"].obs["depth"].reindex(data.obs_names)
    np.testing.assert_array_equal(batch["obs_missing"]["prot:depth"], depth.isna())
    np.testing.assert_array_equal(batch["obs"]["prot:depth"][depth.notna()], depth.dropna())
    np.testing.assert_array_equal(batch["obsm"]["umap"], data.obsm["umap"])
    np.testing.assert_array_equal(batch["obsm"]["atac:lsi"], data["atac"][data.obs_names].obsm["lsi"])


def test_a_folder_serves_mudata_beside_other_formats_and_x_never_mixes_modalities(generated, tmp_path):
    shutil.copy(generated[2] / "plain.h5mu", tmp_path)
    mudata.MuData({"prot": make_cells(5, genes=["CD4"])}).write_h5mu(tmp_path / "proteins.h5mu")
    assert "X would mix modalities" in run("inspect", tmp_path).stderr
    (tmp_path / "proteins.h5mu").unlink()
    make_cells(7).write_h5ad(tmp_path / "older.h5ad")
    shutil.copytree(generated[2] / "plain.zarr", tmp_path / "plain.zarr")
    described = run("inspect", tmp_path).stdout
    assert f": {7 + generated[1].n_obs} cells" in described
    assert "plain.h5mu (the same cells in another format)" in described


def test_the_public_samples_equal_what_mudata_reads(tmp_path):
    paths = {name: public(f"more/{name}") for name in (*SAMPLES, ZARR_SAMPLE)}
    zipfile.ZipFile(paths[ZARR_SAMPLE]).extractall(tmp_path)
    unpacked = min(tmp_path.rglob("mod"), key=lambda path: len(path.parts)).parent
    chosen = {name: {"modality": "mod2"} if name.startswith("mudata_") else {} for name in paths}  # None is RNA.
    with Server(datasets={name: {"paths": [path], **chosen[name]} for name, path in paths.items()}) as server:
        for name, path in paths.items():
            data = mudata.read_zarr(unpacked) if name == ZARR_SAMPLE else mudata.read_h5mu(path)
            assert_equal_to(data, server.address, name, "RNA" if "RNA" in data.mod else "mod2")


def test_modalities_that_do_not_share_cells_are_refused():
    assert "axis 1" in run("inspect", public("more/mudata_v0.4.1_axis1.h5mu")).stderr
