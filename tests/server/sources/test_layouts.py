"""Files are read as what they are, or refused as that."""

import ctypes
import inspect
import shutil

import anndata
import h5py
import numpy as np
import pytest
import zarr

from cellfeed_proto.errors import DataError
from cellfeed_server import helpers
from cellfeed_server.config.options import SourceSpec
from cellfeed_server.sources.discovery.discover import expand
from cellfeed_server.sources.formats.hdf5 import library
from cellfeed_server.sources.formats.hdf5.file import LocalHdfFile
from tests.server.sources.opened import cautions, column, matrix, opened
from tests.server.sources.writers import write
from tests.support import PUBLIC, make_cells, public

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def rich_cells():
    cells = make_cells(9, genes=5, density=0.5)
    cells.layers["counts"], cells.obsm["pca"] = cells.X * 2, np.arange(18.0).reshape(9, 2)
    return cells


def assert_serves(member, cells):
    for name, values in {"X": cells.X, **{name: cells.layers[name] for name in cells.layers if name}}.items():
        np.testing.assert_array_equal(matrix(member, name), values.toarray())
    for name, values in cells.obsm.items():
        np.testing.assert_array_equal(member.source.obsm[name].slice(0, len(cells)), values)
    assert {name: column(member, name) for name in member.source.obs.columns} == cells.obs.to_dict("list")
    assert column(member, None) == list(cells.obs_names)
    assert member.layers["X"].genes.names.to_pylist() == list(cells.var_names) and not cautions(member)


def with_slashes(cells):
    cells.layers["spliced/all"], cells.obsm["a/b/c"], cells.obs["CD4/CD8"] = cells.X * 3, cells.obsm["pca"] + 1, 2.5
    return cells


def test_anndata_0_14s_numbered_members_are_read(tmp_path):
    cells = rich_cells()
    cells.write_h5ad(tmp_path / "a")
    with_slashes(cells)
    with h5py.File(tmp_path / "a", "a") as file:
        for name in ("obs", "var", "layers", "obsm"):
            del file[name]
            group, value = file.create_group(name), getattr(cells, name)
            if name in ("obs", "var"):
                items, prefix, names = (
                    {"": value.index.values, **{c: value[c].values for c in value}},
                    "column",
                    "columns",
                )
                group.attrs.update({"encoding-type": "dataframe", "encoding-version": "0.3.0", "df:index": 0})
            else:
                items, prefix, names = {key: item for key, item in value.items() if key}, "item", "keys"
                group.attrs.update({"encoding-type": "dict", "encoding-version": "0.2.0"})
            anndata.io.write_elem(group, names, np.array(list(items), object))
            for number, item in enumerate(items.values()):
                anndata.io.write_elem(group, f"{prefix}_{number}", item)
    assert_serves(opened(tmp_path / "a"), cells)


@pytest.mark.parametrize("writer", ["write_h5ad", "write_zarr"])
def test_what_anndata_0_14_itself_writes_is_read(tmp_path, writer):
    if "compat" not in inspect.signature(getattr(anndata.AnnData, writer)).parameters:
        pytest.skip("needs anndata 0.14")
    cells = with_slashes(rich_cells())
    getattr(cells, writer)(tmp_path / "a", compat="0.14")
    assert_serves(opened(tmp_path / "a"), cells)


def test_names_with_slashes_are_served_whole(tmp_path):
    cells = with_slashes(rich_cells())
    rich_cells().write_h5ad(tmp_path / "a")
    with h5py.File(tmp_path / "a", "a") as file:
        anndata.io.write_elem(file["layers"].create_group("spliced"), "all", cells.layers["spliced/all"])
        file["obsm/a/b/c"], file["obs/CD4/CD8"] = cells.obsm["a/b/c"], cells.obs["CD4/CD8"].to_numpy()
        file["obs"].attrs["column-order"] = list(cells.obs)
    assert_serves(opened(tmp_path / "a"), cells)


def newer(tmp_path, element):
    rich_cells().write_h5ad(tmp_path / "a")
    with h5py.File(tmp_path / "a", "a") as file:
        file[element].attrs["encoding-version"] = "0.10.0"
    return opened(tmp_path / "a")


@pytest.mark.parametrize("element", ["/", "X", "obs", "var", "obs/_index"])
def test_a_newer_encoding_of_a_needed_element_is_refused(tmp_path, element):
    with pytest.raises(DataError, match="newer than cellfeed"):
        newer(tmp_path, element)


def test_a_newer_encoding_of_an_optional_element_costs_only_that(tmp_path):
    for element, subject in (("layers/counts", ("layer", "counts")), ("obsm/pca", ("obsm", "pca"))):
        member = newer(tmp_path, element)
        assert "newer than cellfeed" in cautions(member)[subject]
        assert {*member.layers, *member.source.obsm} == {"X", "counts", "pca"} - {subject[1]}
    member = newer(tmp_path, "obs/kind")
    assert column(member, "depth") == list(rich_cells().obs["depth"])
    with pytest.raises(DataError, match="newer than cellfeed"):
        column(member, "kind")


def save_groups(path, kind, groups):
    root = h5py.File(path, "w") if kind == "hdf5" else zarr.open_group(path, mode="w", zarr_format=int(kind[-1]))
    root.create_group("images")
    for name, cells in groups.items():
        parent, _, last = name.rpartition("/")
        anndata.io.write_elem(root.require_group(parent), last, cells)
    if kind == "hdf5":
        root.close()
    return shutil.make_archive(path, "zip", path) if kind.startswith("zip") else path


@pytest.mark.parametrize("kind", ["hdf5", "zarr2", "zarr3", "zip2"])
def test_one_table_inside_is_served_and_several_are_named(tmp_path, kind):
    cells = rich_cells()
    assert_serves(opened(save_groups(tmp_path / "one", kind, {"table/table": cells})), cells)
    path = save_groups(tmp_path / "two", kind, {"tables/a": cells, "tables/ab": make_cells(2)})
    with pytest.raises(DataError, match="'tables/a', 'tables/ab'") as refusal:
        opened(path)
    (spec,) = expand(SourceSpec(path=str(refusal.value).split()[-1]))
    assert_serves(opened(spec.path), cells)
    with pytest.raises(DataError, match="tables/c"):
        opened(f"{path}/tables/c")


SPARSE = {"data": [1.0, 2, 3], "indices": [0, 1, 0], "indptr": [0, 2, 3]}


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"cell.names": [b"a", b"b"], **{f"assays/RNA/counts/{k}": v for k, v in SPARSE.items()}}, "h5Seurat"),
        ({name: [1, 2] for name in ("barcode_idx", "feature_idx", "count", "umi")}, "molecules"),
        (SPARSE, "sparse matrix"),
        ({f"m/{k}": v for k, v in {**SPARSE, "shape": [2, 2]}.items()}, "sparse matrix"),
        ({"m/x": [1.0, 2], "m/i": [0, 1], "m/p": [0, 1, 2]}, "sparse matrix"),
    ],
)
def test_other_formats_are_not_taken_for_tables(tmp_path, arrays, cause):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(arrays)
    with pytest.raises(DataError, match=cause):
        opened(tmp_path / "a.h5")


def test_a_10x_matrix_without_barcodes_has_numbered_cells(tmp_path):
    cells = rich_cells()
    write("10x-v2", cells, tmp_path / "a")
    for name in ("barcodes", "gene_names", "genes"):
        with h5py.File(tmp_path / "a", "a") as file:
            del file["GRCh38"][name]
        member = opened(tmp_path / "a")
        np.testing.assert_array_equal(matrix(member), cells.X.toarray())
        assert column(member, None) == list(range(9))


def test_scvis_10x_file_is_read():
    values = matrix(opened(public("more/scvi_brain_large.h5")))
    assert (values.shape, values.sum()) == ((70, 4000), 42374)


@pytest.mark.parametrize("filters", [["deflate"], ["shuffle"], ["shuffle", "deflate"]])
def test_partial_chunks_may_be_stored_unfiltered(tmp_path, filters):
    values, plist = np.arange(1000, 1025, dtype="i4"), h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    plist.set_chunk((10,))
    for name in filters:
        getattr(plist, f"set_{name}")()
    assert ctypes.CDLL(h5py.h5p.__file__).H5Pset_chunk_opts(ctypes.c_int64(plist.id), 2) == 0
    with h5py.File(tmp_path / "a.h5", "w", libver="latest") as file:
        space = h5py.h5s.create_simple(values.shape)
        h5py.Dataset(h5py.h5d.create(file.id, b"a", h5py.h5t.STD_I32LE, space, plist))[:] = values
    with LocalHdfFile(str(tmp_path / "a.h5")).open() as root:
        np.testing.assert_array_equal(root["a"].stored().slice(0, 25), values)


def test_an_h5py_that_cannot_list_chunks_reads_them_itself(tmp_path, monkeypatch):
    cells = rich_cells()
    cells.write_h5ad(tmp_path / "a", compression="gzip")
    # h5py's compiled classes cannot lose a method.
    monkeypatch.setattr(library, "hasattr", lambda item, name: name != "chunk_iter", raising=False)
    monkeypatch.setattr(helpers.FOR_FILES, "_is_a_helper", True)
    member = opened(tmp_path / "a")
    assert not member.layers["X"].matrix.fast
    assert_serves(member, cells)


def test_sound_public_files_get_no_caution():
    public("manifest.json")
    for path in [*PUBLIC.glob("*.h5ad"), *PUBLIC.glob("*.zip"), *PUBLIC.glob("tenx_v3*"), *PUBLIC.glob("seq_*")]:
        member = opened(path)
        for frame in {member.source.obs, *(view.var for view in member.layers.values())}:
            for name in frame.columns:
                frame.read(name, 0, frame.length)
        assert not cautions(member), path.name
