"""Files that others wrote, against their manifest and against their own libraries."""

import json
import tarfile
import warnings
import zipfile

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest

import cellfeed
from tests.support import PUBLIC, Server, dense, labels, public, run, usable, whole

pytestmark = pytest.mark.xdist_group("public")
LISTED = json.loads((PUBLIC / "manifest.json").read_text())["files"] if (PUBLIC / "manifest.json").exists() else []
ENTRIES = {entry["file"]: entry for entry in LISTED}


def named(*formats):
    return [name for name, entry in ENTRIES.items() if entry["format"].startswith(formats) and entry.get("reference")]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    public("manifest.json")
    paths = {name: PUBLIC / name for name in usable(named(""))}
    for name in paths:
        if name.endswith((".tar.gz", ".zip")):
            folder = tmp_path_factory.mktemp("unpacked")
            with (zipfile.ZipFile if name.endswith(".zip") else tarfile.open)(PUBLIC / name) as archive:
                archive.extractall(folder)
            paths[name] = folder / ENTRIES[name]["store_root_in_archive"]
    datasets = {name: {"paths": [path], "feature_types": "all"} for name, path in paths.items()}
    for name in ("no_x.h5ad", "seq_kipoi_onehot.h5"):  # With no matrix, that option would do nothing.
        datasets[name] = {"paths": [PUBLIC / name]}
    datasets["genes only"] = {"paths": [PUBLIC / "tenx_v3_pbmc_citeseq.h5"]}
    datasets["zipped"] = {"paths": [PUBLIC / "zarr_v070.zarr.zip"]}
    for genome in ENTRIES["tenx_v2_two_genomes.h5"]["reference_per_genome"]:
        datasets[genome] = {"paths": [PUBLIC / "tenx_v2_two_genomes.h5"], "genome": genome}
    with Server(datasets=datasets) as server:
        yield server.address, paths


def assert_matrix(address, name, layer, reference):
    matrix = whole(address, name, layer=layer)[1]["X"]
    assert (list(matrix.shape), matrix.nnz) == (reference["shape"], reference["nnz"])
    assert matrix.data.sum(dtype=np.float64) == pytest.approx(reference["sum"], rel=1e-9, abs=1e-6)
    matrix.check_format(full_check=True)
    return matrix


def assert_columns(address, name, obs):
    cells, batch = whole(address, name, layer=None, obs=list(obs), allow=["missing_numbers"])
    for column, expected in obs.items():
        got = labels(cells, batch, column) if column in cells.categories else batch["obs"][column].tolist()
        missing = batch.get("obs_missing", {}).get(column, np.zeros(len(got), bool))
        got = [None if gone or value != value else value for value, gone in zip(got, missing, strict=True)]
        assert got == [None if pd.isna(value) else value for value in expected], column


@pytest.mark.parametrize("name", named("h5ad", "anndata-zarr", "10x"))
def test_a_file_streams_what_its_own_reader_reads(served, name):
    address, paths = served
    reference, kind = ENTRIES[name]["reference"], ENTRIES[name]["format"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if kind.startswith("10x"):
            import scanpy

            expected = scanpy.read_10x_h5(paths[name], gex_only=False)
        else:
            expected = (anndata.read_h5ad if kind == "h5ad" else anndata.read_zarr)(paths[name])
    matrices = {"X": (reference["X"], expected.X), "raw": (reference["raw_X"], expected.raw and expected.raw.X)}
    matrices |= {layer: (entry, expected.layers[layer]) for layer, entry in reference["layers"].items()}
    for layer, (entry, matrix) in matrices.items():
        if entry is not None:
            np.testing.assert_array_equal(assert_matrix(address, name, layer, entry).toarray(), dense(matrix))
            genes = cellfeed.connect(address).var(name, layer=layer)["feed_gene"].to_pylist()
            assert genes == list((expected.raw if layer == "raw" else expected).var_names)

    obs = expected.obs.copy()
    if "seuratdisk" in name:
        with h5py.File(paths[name]) as file:
            for column, levels in file["obs/__categories"].items():
                obs[column] = levels.asstr()[:][obs[column]]
    for column in obs.select_dtypes("int32"):
        obs[column] = obs[column].astype("Int32").mask(obs[column] == -(2**31))  # R's NA, which anndata does not know.
    assert_columns(address, name, obs)
    numeric = [key for key, value in expected.obsm.items() if key != "df"]
    _, batch = whole(address, name, layer=None, obs=["feed_name"], obsm=numeric)
    assert batch["obs"]["feed_name"] == list(expected.obs_names)
    for key in numeric:
        np.testing.assert_array_equal(batch["obsm"][key], dense(expected.obsm[key]))


@pytest.mark.parametrize("name", named("tiledb-soma"))
def test_a_soma_store_streams_what_tiledbsoma_reads(served, name):
    import tiledbsoma

    address, paths = served
    with tiledbsoma.Experiment.open(str(paths[name])) as experiment:
        assert_columns(address, name, experiment.obs.read().concat().to_pandas())
        for layer, reference in ENTRIES[name]["reference"]["measurements"]["RNA"]["X"].items():
            expected = experiment.ms["RNA"].X[layer].read().coos((80, 230)).concat().to_scipy()
            np.testing.assert_array_equal(assert_matrix(address, name, layer, reference).toarray(), expected.toarray())
        pca = experiment.ms["RNA"].obsm["X_pca"].read().tables().concat()
    got = whole(address, name, obsm=["X_pca"])[1]["obsm"]["X_pca"]
    assert got.size == len(pca)
    np.testing.assert_array_equal(got[pca["soma_dim_0"], pca["soma_dim_1"]], pca["soma_data"])


def test_a_plain_table_has_columns_and_arrays_and_no_matrix(served):
    address, paths = served
    name, ranges = "seq_kipoi_onehot.h5", "metadata/ranges/"
    _, batch = whole(
        address, name, layer=None, obs=[cellfeed.Text(ranges + "chr"), ranges + "end"], obsm=["inputs", "grads"]
    )
    with h5py.File(paths[name]) as file:
        assert batch["obs"][ranges + "chr"] == list(file[ranges + "chr"].asstr())
        np.testing.assert_array_equal(batch["obs"][ranges + "end"], file[ranges + "end"])
        for key in ("inputs", "grads"):
            np.testing.assert_array_equal(batch["obsm"][key], file[key])
    with pytest.raises(cellfeed.Error, match="layer=None"):
        whole(address, name)


def test_antibodies_are_left_out_and_genomes_are_chosen(served):
    address, _ = served
    matrix = assert_matrix(address, "genes only", "X", ENTRIES["tenx_v3_pbmc_citeseq.h5"]["reference"]["X_gex_only"])
    np.testing.assert_array_equal(
        whole(address, "genes only", obs=["feed_total"])[1]["obs"]["feed_total"], matrix.sum(1).A1
    )
    assert_matrix(address, "zipped", "X", ENTRIES["zarr_v070.zarr.zip"]["reference"]["X"])
    for genome, reference in ENTRIES["tenx_v2_two_genomes.h5"]["reference_per_genome"].items():
        assert_matrix(address, genome, "X", reference.get("X", reference))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("tenx_v2_bad_names.h5", "1 barcodes"),
        ("tenx_v2_two_genomes.h5", "option genome"),
        ("soma_pbmc_small.tar.gz", "unpack"),
    ],
)
def test_a_faulty_or_ambiguous_file_gets_its_cause(name, cause):
    (line,) = run("inspect", public(name)).stderr.splitlines()
    assert name in line and cause in line
