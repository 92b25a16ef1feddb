"""An absent chunk is served only where its fill value can be right."""

import h5py
import numpy as np
import pandas as pd
import pytest
import zarr
from scipy import sparse

from cellfeed_proto.errors import DataError
from tests.server.sources.opened import cautions, column, gaps, matrix, opened
from tests.server.sources.writers import write, write_zarr
from tests.support import make_cells

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CHUNK = 16
STORES = ["hdf5", "zarr2", "zarr3", "inner chunk", "shard"]


def save(cells, path, store, array, lost):
    """Writes `cells` with `array` in chunks, all but the run of them that is numbered `lost`."""
    if store == "hdf5":
        cells.write_h5ad(path)
        root = h5py.File(path, "a")
    else:
        write_zarr(cells, path, 2 if store == "zarr2" else 3)
        root = zarr.open_group(path, use_consolidated=False)
    if root[array].attrs.get("encoding-type") == "nullable-string-array":  # Names, from pandas 3.
        array += "/values"
    values, attributes, dtype = root[array][:], dict(root[array].attrs), root[array].dtype
    del root[array]
    if store == "hdf5":
        target = root.create_dataset(array, values.shape, dtype, chunks=(CHUNK,), maxshape=(None,))
    else:
        shards = {"inner chunk": (4 * CHUNK,), "shard": (CHUNK,)}.get(store)
        chunks = (CHUNK // 2 if store == "shard" else CHUNK,)
        dtype = str if dtype.kind in "OT" else dtype
        target = root.create_array(array, shape=values.shape, dtype=dtype, chunks=chunks, shards=shards)
    target.attrs.update(attributes)
    for part in (slice(min(lost) * CHUNK), slice((max(lost) + 1) * CHUNK, None)):
        if len(values[part]):
            target[part] = values[part]
    if store == "hdf5":
        root.close()
    return path


@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize(("array", "lost"), [("X/indptr", 0), ("obs/_index", 1), ("var/_index", 1)])
def test_a_chunk_that_cannot_be_fill_is_an_error(tmp_path, store, array, lost):
    with pytest.raises(DataError, match=rf"{array}(/values)? is missing its chunk \d+ \(entries {lost * CHUNK} to"):
        opened(save(make_cells(40), tmp_path / "a", store, array, {lost}))


def cells_of(values, chunk):
    """Those with an entry in a chunk of a sparse matrix's arrays."""
    return sorted(set(values.tocoo().row[chunk * CHUNK : (chunk + 1) * CHUNK].tolist()))


def listed(runs):
    return [row for start, stop in runs for row in range(start, stop)]


@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize(("form", "array"), [("csr", "data"), ("csr", "indices"), ("csc", "data")])
def test_absent_entries_are_refused_for_their_cells(tmp_path, store, form, array):
    cells = make_cells(40, density=0.2)
    cells.X = cells.X.asformat(form)
    member = opened(save(cells, tmp_path / "a", store, f"X/{array}", {3}))
    assert listed(gaps(member)["layer", "X"]) == cells_of(cells.X, 3)
    assert f"X/{array} is missing chunks" in cautions(member)["layer", "X"]


@pytest.mark.parametrize("store", STORES[1:])
def test_zeros_that_a_sparse_zarr_stores_are_no_gap(tmp_path, store):
    cells = make_cells(40, density=0.2)
    cells.X.data[CHUNK + 5 : 4 * CHUNK + 3] = 0
    member = opened(save(cells, tmp_path / "a", store, "X/data", {2, 3}))
    np.testing.assert_array_equal(matrix(member), cells.X.toarray())
    assert not cautions(member)


@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize("array", ["score", "well/codes", "age/values", "note"])
def test_a_lost_chunk_of_a_column_is_refused_for_its_cells(tmp_path, store, array):
    numbers = np.arange(200)
    cells = make_cells(200, well=pd.Categorical(numbers % 37), age=pd.array(numbers + 1, "Int64"))
    cells.obs["note"] = [f"note {number}" for number in numbers]
    member, name = opened(save(cells, tmp_path / "a", store, f"obs/{array}", {5, 6})), array.split("/")[0]
    column(member, name)
    assert gaps(member) == {("column", name): [(5 * CHUNK, 7 * CHUNK)]}


@pytest.mark.parametrize("store", ["hdf5", "zarr2"])
def test_a_lost_chunk_of_a_layer_or_of_categories_costs_only_that(tmp_path, store):
    cells = make_cells(40, well=pd.Categorical([f"w{i}" for i in range(40)]))
    cells.layers["counts"] = cells.X.tocsc()
    member = opened(save(cells, tmp_path / "a", store, "layers/counts/indices", {1}))
    assert gaps(member) == {("layer", "counts"): [(0, 40)]}
    member = opened(save(cells, tmp_path / "b", store, "obs/well/categories", {1}))
    with pytest.raises(DataError, match="categories is missing its chunk 1"):
        column(member, "well")


@pytest.mark.parametrize("store", STORES)
def test_chunks_of_zeros_may_be_left_out(tmp_path, store):
    values = np.zeros((48, 5), np.float32)
    values[16:32, 0], values[32:, 1:] = 3, 4
    cells = make_cells(48, genes=5, group=pd.Categorical(["a"] * 40 + ["b"] * 8))
    cells.X = sparse.csr_matrix(values)
    # HDF5 leaves out only what was never written, so there only a matrix's structure can show zeros to be right.
    for number, array in enumerate(["X/indices", "X/indptr", *(["obs/group/codes"] if store != "hdf5" else [])]):
        member = opened(save(cells, tmp_path / str(number), store, array, {0}))
        np.testing.assert_array_equal(matrix(member), values)
        assert column(member, "group") == list(cells.obs["group"]) and not cautions(member)


def test_one_gene_needs_no_indices(tmp_path):
    cells = make_cells(30, genes=1, density=0.9)
    write("zarr3-sharded", cells, tmp_path / "a")
    assert not (tmp_path / "a/X/indices/c").exists()
    np.testing.assert_array_equal(matrix(opened(tmp_path / "a")), cells.X.toarray())


@pytest.mark.parametrize("array", ["data", "indices", "barcodes", "features/name"])
def test_a_10x_array_that_was_never_written_is_refused(tmp_path, array):
    write("10x-v3", make_cells(30), tmp_path / "a")
    with h5py.File(tmp_path / "a", "a") as file:
        old = file["matrix"].pop(array)
        file["matrix"].create_dataset(array, old.shape, old.dtype)
    if array in ("data", "indices"):
        assert gaps(opened(tmp_path / "a")) == {("layer", "X"): [(0, 30)]}
    else:
        with pytest.raises(DataError, match=f"matrix/{array} is missing"):
            opened(tmp_path / "a")
