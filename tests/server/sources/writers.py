"""One AnnData, written by each format's own library. Each writer returns the source's options."""

import contextlib
import functools
import hashlib
import pickle
import shutil
import tempfile
import warnings
from pathlib import Path

import anndata
import h5py
import hdf5plugin
import numpy as np
from scipy import sparse


def _with(cells, x):
    cells = cells.copy()
    cells.X = x
    return cells


def h5ad(form=lambda x: x, **options):
    def write(cells, path):
        _with(cells, form(cells.X)).write_h5ad(path, **options)

    return write


def h5ad_with_filter(index_type, **filters):
    def write(cells, path):
        cells.write_h5ad(path)
        with h5py.File(path, "a") as file:
            for name, kind, chunk in (("data", "f4", 700), ("indices", index_type, 1100), ("indptr", "u8", 50)):
                values = file["X"].pop(name)[:]
                file["X"].create_dataset(name, data=values.astype(kind), chunks=(chunk,), **filters)

    return write


@contextlib.contextmanager
def zarr_format(version):
    """Has anndata write this version of Zarr. From 0.14 it follows zarr's default, and has no setting of its own."""
    import zarr as library

    own = {"zarr_write_format": version} if hasattr(anndata.settings, "zarr_write_format") else {}
    with library.config.set({"default_zarr_format": version}), anndata.settings.override(**own):
        yield


@functools.cache
def _written_stores():
    return tempfile.TemporaryDirectory(prefix="cellfeed-test-")


def write_zarr(cells, path, version):
    """anndata takes far longer to write a small store than a copy does, so equal cells are written once."""
    first = Path(_written_stores().name, f"{version}-{hashlib.sha256(pickle.dumps(cells)).hexdigest()}")
    if not first.exists():
        with zarr_format(version), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            cells.write_zarr(first)
    shutil.rmtree(path, ignore_errors=True)
    shutil.copytree(first, path, copy_function=shutil.copy)


def zarr(version, form=lambda x: x, shard=False):
    def write(cells, path):
        import zarr as library

        write_zarr(_with(cells, form(cells.X)), path, version)
        assert library.open_group(path, mode="r").metadata.zarr_format == version
        for name in ("data", "indices") if shard else ():
            group = library.open_group(path, use_consolidated=False)["X"]
            group.create_array(name, data=group[name][:], chunks=(500,), shards=(4000,), overwrite=True)

    return write


def soma(dense=False):
    def write(cells, path):
        import tiledbsoma.io

        kind = tiledbsoma.DenseNDArray if dense else tiledbsoma.SparseNDArray
        tiledbsoma.io.from_anndata(str(path), _with(cells, cells.X.toarray() if dense else cells.X), "RNA", X_kind=kind)

    return write


def tile_array(is_sparse):
    def write(cells, path):
        import tiledb

        sizes = zip(("cell", "gene"), cells.shape, (32, min(1000, cells.n_vars)), strict=True)
        domain = tiledb.Domain(*(tiledb.Dim(name, (0, size - 1), tile, dtype=np.uint32) for name, size, tile in sizes))
        attributes = [tiledb.Attr("other", np.int8), tiledb.Attr("counts", np.float32)]
        tiledb.Array.create(str(path), tiledb.ArraySchema(domain, attributes, sparse=is_sparse))
        with tiledb.open(str(path), "w") as array:
            if is_sparse:
                entries = cells.X.tocoo()
                array[entries.row, entries.col] = {"counts": entries.data, "other": np.ones(entries.nnz, np.int8)}
            else:
                array[:] = {"counts": cells.X.toarray(), "other": np.ones(cells.shape, np.int8)}
        return {"attribute": "counts", "tiledb_config": {"sm.compute_concurrency_level": "2"}}

    return write


def consolidate(uri):
    """Merges a TileDB array's fragments, and removes the old ones. Its default buffers take seconds to clear."""
    import tiledb

    tiledb.consolidate(uri, config=tiledb.Config({"sm.mem.total_budget": str(64 << 20)}))
    tiledb.vacuum(uri)


def cellarr(cells, path):
    import cellarr as library

    path.mkdir()
    options = library.MatrixOptions(matrix_name="counts", dtype=np.uint16)
    source = anndata.AnnData(cells.X, obs=cells.obs, var=cells.var, layers={"counts": cells.X})
    frame = cells.obs.reset_index(drop=True).astype(str)
    library.build_cellarrdataset([source], str(path), matrix_options=options, cell_metadata=frame, num_threads=1)
    return {"numeric": ["depth"]}


def tenx(version):
    def write(cells, path):
        with h5py.File(path, "w") as file:
            group, genes = file.create_group("matrix" if version == 3 else "GRCh38"), np.array(cells.var_names, "S")
            parts = {
                "data": cells.X.data.astype("i4"),
                "indices": cells.X.indices.astype("i8"),
                "indptr": cells.X.indptr,
            }
            parts |= {"shape": cells.shape[::-1], "barcodes": np.array(cells.obs_names, "S")}
            if version == 3:
                parts |= {
                    "features/name": genes,
                    "features/id": genes,
                    "features/feature_type": [b"Gene Expression"] * len(genes),
                }
            else:
                parts |= {"gene_names": genes, "genes": genes}
            for name, values in parts.items():
                group.create_dataset(name, data=values, compression="gzip", shuffle=True)

    return write


def to_dense(x):
    return x.toarray()


WRITERS = {
    "h5ad": h5ad(),
    "h5ad-gzip": h5ad(compression="gzip"),
    "h5ad-csc": h5ad(sparse.csc_matrix, compression="lzf"),
    "h5ad-dense": h5ad(to_dense),
    "h5ad-dense-chunked": h5ad(to_dense, compression="gzip"),
    "h5ad-zstd": h5ad_with_filter("u2", **hdf5plugin.Zstd()),
    "h5ad-blosc": h5ad_with_filter(">i8", **hdf5plugin.Blosc()),
    "h5ad-lz4": h5ad_with_filter("u4", **hdf5plugin.LZ4()),
    "zarr2": zarr(2),
    "zarr3-csc": zarr(3, sparse.csc_matrix),
    "zarr3-dense": zarr(3, to_dense),
    "zarr3-sharded": zarr(3, shard=True),
    "soma": soma(),
    "soma-dense": soma(dense=True),
    "tiledb": tile_array(True),
    "tiledb-dense": tile_array(False),
    "cellarr": cellarr,
    "10x-v2": tenx(2),
    "10x-v3": tenx(3),
}


def write(kind, cells, path):
    return {"path": str(path), **(WRITERS[kind](cells, path) or {})}
