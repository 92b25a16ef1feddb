"""Cells that lie in a lost chunk of a dense array are refused, and true zeros are served."""

import shutil
import warnings

import h5py
import numpy as np
import pytest
import zarr

import cellfeed
from tests.server.sources.opened import gaps, matrix, opened
from tests.server.sources.writers import write_zarr
from tests.support import Server, dense, make_cells, whole

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
ZARRS = ["zarr2", "zarr3", "sharded"]


def filled(n=200, genes=60):
    return make_cells(n, genes=genes, density=0.3).X.toarray()


def save(path, store, values, chunks, lost=None, name="X"):
    """Writes `values` as the element `name`, all but the entries that `lost` indexes."""
    cells = make_cells(len(values), genes=values.shape[1])
    cells.raw = cells.copy()
    if store == "hdf5":
        cells.write_h5ad(path)
        with h5py.File(path, "a") as file:
            file.pop(name, None)
            write_around(file.create_dataset(name, values.shape, values.dtype, chunks=chunks), values, lost)
        return path
    write_zarr(cells, path, 2 if store == "zarr2" else 3)
    shards = (2 * chunks[0], 2 * chunks[1]) if store == "sharded" else None
    root = zarr.open_group(path, use_consolidated=False)
    array = root.create_array(
        name, shape=values.shape, dtype=values.dtype, chunks=chunks, shards=shards, overwrite=True
    )
    write_around(array, values, lost)
    return path


def write_around(array, values, lost):
    rows, columns = lost or np.s_[0:0, :]
    left, right, _ = columns.indices(values.shape[1])
    for part in (np.s_[: rows.start, :], np.s_[rows.stop :, :], np.s_[rows, :left], np.s_[rows, right:]):
        if values[part].size:
            array[part] = values[part]


@pytest.mark.parametrize("store", ["hdf5", *ZARRS])
@pytest.mark.parametrize("rows", [(0, 20), (100, 140), (180, 200)])
def test_cells_in_lost_chunks_are_found(tmp_path, store, rows):
    path = save(tmp_path / "a", store, filled(), (20, 25), np.s_[rows[0] : rows[1], :])
    assert gaps(opened(path)) == {("layer", "X"): [rows]}


@pytest.mark.parametrize("store", ["hdf5", "zarr2"])
@pytest.mark.parametrize(
    ("name", "subject"), [("layers/a", ("layer", "a")), ("raw/X", ("layer", "raw")), ("obsm/a", ("obsm", "a"))]
)
def test_a_gap_costs_only_its_own_element(tmp_path, store, name, subject):
    assert gaps(opened(save(tmp_path / "a", store, filled(), (50, 60), np.s_[50:100, :], name))) == {
        subject: [(50, 100)]
    }


@pytest.mark.parametrize("store", ["hdf5", *ZARRS])
@pytest.mark.parametrize("height", [200, 600])
def test_a_lost_chunk_with_some_of_its_cells_genes_is_found(tmp_path, store, height):
    rows = (200, 400) if height == 200 else (0, 600)
    path = save(tmp_path / "a", store, filled(600, 600), (height, 200), np.s_[rows[0] : rows[1], 200:400])
    assert gaps(opened(path)) == {("layer", "X"): [rows]}


def test_many_lost_chunks_in_a_zipped_store_are_all_found(tmp_path):
    save(tmp_path / "a", "zarr2", filled(400), (10, 60))
    for band in range(1, 40, 2):
        (tmp_path / f"a/X/{band}.0").unlink()
    member = opened(shutil.make_archive(tmp_path / "a.zarr", "zip", tmp_path / "a"))
    assert gaps(member) == {("layer", "X"): [(start, start + 10) for start in range(10, 400, 20)]}


def test_an_hdf5_write_that_stopped_inside_a_chunk_loses_the_rest_of_that_chunk_too(tmp_path):
    assert gaps(opened(save(tmp_path / "a", "hdf5", filled(), (50, 60), np.s_[130:200, :]))) == {
        ("layer", "X"): [(130, 200)]
    }


def test_cells_that_a_loom_file_never_got_are_found(tmp_path):
    with h5py.File(tmp_path / "a.loom", "w") as file:
        file["row_attrs/Gene"], file["col_attrs/CellID"] = np.arange(60).astype("S"), np.arange(200).astype("S")
        file.create_dataset("matrix", (60, 200), "f4", chunks=(32, 64))[:, :100] = filled().T[:, :100]
    assert gaps(opened(tmp_path / "a.loom")) == {("layer", "X"): [(100, 200)]}


TRUE_ZEROS = {
    "every value": (np.s_[:], (200, 200)),
    "unexpressed genes": (np.s_[:, 200:400], (200, 200)),
    "genes that a batch lacks": (np.s_[200:400, 333:], (200, 200)),
    "a small block": (np.s_[50:100, 100:200], (50, 100)),
    "a run of empty cells": (np.s_[170:450], (100, 600)),
    "one empty cell": (np.s_[7], (1, 600)),
    "raw droplets": (np.random.default_rng(0).random(600) < 0.95, (8, 600)),
    "half of the cells": (np.random.default_rng(0).random(600) < 0.5, (2, 600)),
}


@pytest.mark.parametrize("kind", TRUE_ZEROS)
def test_chunks_that_zarr_left_out_for_their_zeros_are_served(tmp_path, kind):
    values, (zeros, chunks) = filled(600, 600), TRUE_ZEROS[kind]
    values[zeros] = 0
    member = opened(save(tmp_path / "a", "zarr2", values, chunks))
    assert len(list((tmp_path / "a/X").glob("[0-9]*"))) < values.size / np.prod(chunks)
    assert not gaps(member)
    np.testing.assert_array_equal(matrix(member), values)


def test_only_a_query_with_a_cell_in_the_gap_is_refused_also_through_a_realigned_modality(tmp_path):
    mudata = pytest.importorskip("mudata")
    rna, proteins = make_cells(200), make_cells(200, genes=["CD4", "CD8"])[::-1].copy()
    proteins.X = values = np.arange(1, 401, dtype="f4").reshape(200, 2)
    data = mudata.MuData({"rna": rna, "prot": proteins})
    data.obs["row"] = np.arange(200)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        data.write_h5mu(tmp_path / "a.h5mu")
    with h5py.File(tmp_path / "a.h5mu", "a") as file:
        del file["mod/prot/X"]
        file.create_dataset("mod/prot/X", values.shape, "f4", chunks=(50, 2))[:150] = values[:150]
    with Server(tmp_path / "a.h5mu") as server:
        np.testing.assert_array_equal(dense(whole(server.address)[1]["X"]), rna.X.toarray())
        with pytest.raises(cellfeed.Error, match=r"(?s)mod/prot/X is missing chunks for 50 cells.*unwritten_data"):
            whole(server.address, modalities=["prot"], where="row >= 49")
        batch = whole(server.address, modalities=["prot"], where="row >= 50")[1]
        np.testing.assert_array_equal(dense(batch["modalities"]["prot"]), values[::-1][50:])
