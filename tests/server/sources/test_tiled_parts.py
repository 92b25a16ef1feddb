"""Which columns name a SOMA store's cells and genes, and the parts of TileDB arrays that were never written."""

import numpy as np
import pytest
from scipy import sparse as sparse_matrices

from cellfeed_server.config.options import SourceSpec
from cellfeed_server.sources.formats.tiledb import tiled
from tests.server.sources.opened import gaps, open_member, opened
from tests.server.sources.writers import consolidate, write
from tests.support import make_cells


def member(path):
    return open_member(SourceSpec(path=str(path)), "source", 8, None, {})


def told(path):
    return {tuple(note.subject): str(note) for note in member(path).source.findings if note.subject}


def append(path, cells):
    import tiledbsoma.io

    names = {"obs_field_name": "obs_id", "var_field_name": "var_id"}
    plan = tiledbsoma.io.register_anndatas(str(path), [cells], measurement_name="RNA", **names)
    plan.prepare_experiment(str(path))
    tiledbsoma.io.from_anndata(str(path), cells, "RNA", registration_mapping=plan)


def with_counts(cells):
    cells.layers["counts"] = cells.X * 2
    return cells


@pytest.mark.parametrize("how", ["id names", "index names"])
def test_a_soma_store_with_its_own_id_columns_is_named_by_them(tmp_path, how):
    import tiledbsoma.io

    cells, options = make_cells(30), {"obs_id_name": "cell", "var_id_name": "gene"}
    if how == "index names":
        cells.obs.index.name, cells.var.index.name, options = "barcode", "symbol", {}
        cells.var["var_id"] = [f"other{i}" for i in range(cells.n_vars)]
    tiledbsoma.io.from_anndata(str(tmp_path / "store"), cells, "RNA", **options)
    opened = member(tmp_path / "store")
    assert opened.layers["X"].genes.names.to_pylist() == list(cells.var_names)
    assert opened.column(None, 0, 30).array.to_pylist() == list(cells.obs_names)


def test_cells_appended_to_a_soma_store_without_a_layer_are_told_and_empty_cells_are_not(tmp_path):

    first, path = make_cells(40, density=0.5), tmp_path / "store"
    first.X.data[first.X.indptr[-4] :] = 0
    first.X.eliminate_zeros()
    first.raw = first.copy()
    first.obsm["pca"] = np.ones((40, 3))
    write("soma", with_counts(first), path)
    assert not told(path)

    append(path, make_cells(2, seed=1, density=0.5))
    found = told(path)
    assert found.keys() == {("layer", "counts"), ("layer", "raw"), ("obsm", "pca")}
    assert "no entries for 2 cells (rows '40-41')" in found["layer", "counts"]

    append(path, make_cells(40, seed=2, density=0.5))
    append(path, with_counts(make_cells(40, seed=3, density=0.5)))
    assert "no entries for 42 cells (rows '40-81')" in told(path)["layer", "counts"]
    for array in ("obs", "ms/RNA/X/counts"):
        consolidate(str(path / array))
    found = told(path)
    assert "rows '37-81'" in found["layer", "counts"]  # The empty cells beside the gap can no longer be told from it.
    assert ("layer", "X") not in found


@pytest.mark.parametrize("sparse", [False, True])
def test_rows_between_the_writes_to_an_array_are_told(tmp_path, sparse):
    import tiledb

    uri, dimensions = str(tmp_path / "array"), [tiledb.Dim("cell", (0, 99), 10), tiledb.Dim("gene", (0, 4), 5)]
    tiledb.Array.create(uri, tiledb.ArraySchema(tiledb.Domain(*dimensions), [tiledb.Attr("x", "f4")], sparse=sparse))

    def fill(start, stop):
        with tiledb.open(uri, "w") as array:
            if sparse:
                array[np.arange(start, stop), np.zeros(stop - start, int)] = np.ones(stop - start, "f4")
            else:
                array[start:stop, :] = np.ones((stop - start, 5), "f4")

    fill(0, 30)
    fill(60, 100)
    assert "30 cells (rows '30-59')" in told(uri)["layer", "X"]
    fill(30, 60)
    assert not told(uri)


@pytest.mark.parametrize("kind", ["soma", "tiledb"])
def test_raw_droplets_that_end_in_empty_ones_are_no_gap(tmp_path, kind):
    cells = make_cells(200, genes=300)
    values = cells.X.toarray()
    values[50:] = 0
    values[50:150, 7] = 1
    cells.X = sparse_matrices.csr_matrix(values)
    assert not gaps(opened(**write(kind, cells, tmp_path / "a")))


def test_empty_cells_of_a_layer_that_was_ingested_whole_are_no_gap_unlike_those_of_one_added_in_part(tmp_path):
    import tiledbsoma.io

    cells = make_cells(100, density=0.5)
    cells.X.data[cells.X.indptr[60] :] = 0
    cells.X.eliminate_zeros()
    write("soma", cells, tmp_path / "a")
    with tiledbsoma.open(str(tmp_path / "a"), "w") as experiment:
        tiledbsoma.io.add_X_layer(experiment, "RNA", "counts", cells.X)
    assert gaps(member(tmp_path / "a")) == {("layer", "counts"): [(60, 100)]}


@pytest.mark.parametrize(("threads", "gibibytes", "reads"), [(3, 1, 4), (64, 24, 12), (9, 500, 9)])
def test_reads_at_a_time_grow_with_threads_and_memory(monkeypatch, threads, gibibytes, reads):
    monkeypatch.setattr(tiled._READS, "at_once", None)
    tiled.allow_reads(threads, gibibytes << 30)
    assert tiled._READS.at_once == reads
