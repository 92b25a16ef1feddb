"""Files that are bad neighbours: HDF5 spins on them, they are slow to read, or they declare far more than they hold."""

import gzip
import struct

import h5py
import numpy as np
import pyarrow as pa
from scipy import sparse

from tests.server.sources import parquet_writers
from tests.support import make_cells

_HEAP = b"GCOL\x01\0\0\0"


def _spoil_the_heap_of(path, text):
    """A string's length is made to lead to bytes that read as an object of no size, which HDF5 never gets past."""
    data = bytearray(path.read_bytes())
    place = data.index(text)
    assert data.rindex(_HEAP, 0, place) and data[place - 8 : place] == struct.pack("<Q", len(text))
    data[place - 8 : place + 16] = bytes(24)
    path.write_bytes(data)


def stuck_at_opening(path):
    cells = make_cells(50, seed=7)
    cells.obs_names = ["the first cell's name", *cells.obs_names[1:]]
    cells.write_h5ad(path)
    _spoil_the_heap_of(path, b"the first cell's name")


def stuck_in_a_column(path):
    """Its column `note` has heaps of its own."""
    cells = make_cells(500, note=[f"note {number:04} " + "x" * 2_000 for number in range(500)])
    cells.write_h5ad(path)
    with h5py.File(path, "r+") as file:
        file["obs/note"][250] = "a note of its own " + "x" * 70_000
    _spoil_the_heap_of(path, b"a note of its own " + b"x" * 70_000)
    return cells


def write_long_market(folder, seed, repeats=400):
    """Each of its entries is there many times over, so that a pass over it is long."""
    folder.mkdir()
    cells = sparse.random(2_000, 3_000, 0.02, "coo", random_state=seed)
    lines = "".join(f"{gene + 1} {cell + 1} 1\n" for cell, gene in zip(cells.row, cells.col, strict=True))
    head = f"%%MatrixMarket matrix coordinate integer general\n3000 2000 {cells.nnz * repeats}\n"
    (folder / "matrix.mtx.gz").write_bytes(gzip.compress(head.encode()) + gzip.compress(lines.encode(), 1) * repeats)
    (folder / "features.tsv").write_text("".join(f"E{i}\tg{i}\tGene Expression\n" for i in range(3_000)))
    (folder / "barcodes.tsv").write_text("".join(f"c{seed}-{i}\n" for i in range(2_000)))
    return (cells != 0).tocsr() * repeats


def write_market(folder, shape, entries, barcodes=None):
    (folder / "features.tsv").write_text("".join(f"E{i}\tg{i}\tGene Expression\n" for i in range(shape[0])))
    (folder / "barcodes.tsv.gz").write_bytes(barcodes or gzip.compress(b"".join(b"c%d\n" % i for i in range(shape[1]))))
    count = sum(times for _, times in entries)
    head = b"%%%%MatrixMarket matrix coordinate integer general\n%d %d %d\n" % (*shape, count)
    parts = [gzip.compress(head), *(repeated(line, times) for line, times in entries)]
    (folder / "matrix.mtx.gz").write_bytes(b"".join(parts))
    return folder / "matrix.mtx.gz"


def repeated(line, times):
    whole, rest = divmod(times, 1 << 20)
    return gzip.compress(line * (1 << 20)) * whole + gzip.compress(line * rest)


def barcodes_without_end(folder):
    """A `barcodes.tsv.gz` of 500 MB"""
    return write_market(folder, (3, 2), [(b"1 1 1\n", 1)], repeated(b"A\n", 250 << 20))


def one_entry_without_end(folder):
    """A `.mtx.gz` that repeats one entry 80M times"""
    return write_market(folder, (3, 2), [(b"1 1 1\n", 80_000_000)])


def comments_without_end(folder):
    """A `.mtx.gz` with 500 MB of comments"""
    path = write_market(folder, (3, 2), [])
    path.write_bytes(gzip.compress(b"%%MatrixMarket matrix coordinate integer general\n") + repeated(b"%\n", 250 << 20))
    return path


def loom_of_no_cells(folder, cells=10**9):
    """A loom file that declares 10⁹ cells"""
    with h5py.File(folder / "a.loom", "w") as file:
        file.create_dataset("matrix", (64, cells), "f4", chunks=(64, 64))
        file.create_group("col_attrs")
        file["row_attrs/Gene"] = [f"g{i}" for i in range(64)]
    return folder / "a.loom"


def groups_in_circles(folder):
    """HDF5 groups that link to themselves"""
    with h5py.File(folder / "a.h5", "w") as file:
        group = file.create_group("g")
        group.update({f"link{number}": group for number in range(30)})
    return folder / "a.h5"


def too_many_features(folder):
    """10M features"""
    with h5py.File(folder / "a.h5", "w") as file:
        file.update({"m/data": [1], "m/indices": [0], "m/indptr": [0, 1], "m/shape": [10**7, 1], "m/barcodes": ["a"]})
    return folder / "a.h5"


def zarr_of_no_chunks(folder):
    """A Zarr store that declares 400M cells"""
    import zarr

    cells = make_cells(10)
    cells.X = cells.X.toarray()
    cells.write_zarr(folder / "a.zarr")
    store = zarr.open_group(folder / "a.zarr", mode="r+", use_consolidated=False)
    for name in ("X", "obs/_index"):
        store[name].resize((4 * 10**8, *store[name].shape[1:]))
    return folder / "a.zarr"


def parquet_of_one_token(folder):
    """A Parquet cell with 20M entries"""
    (path,) = write_cells_as_parquet(folder, make_cells(1))
    offsets = [0, 20_000_000]
    lists = [pa.ListArray.from_arrays(offsets, np.full(offsets[1], 3, kind)) for kind in (np.int8, np.int8)]
    parquet_writers.write(pa.table(dict(zip(["genes", "expressions"], lists, strict=True))), path)
    return path


def parquet_of_one_long_name(folder):
    """A Parquet file whose 2,000 names are one of 500 KB"""
    cells = make_cells(2_000, density=0)
    (path,) = write_cells_as_parquet(folder, cells)
    table = parquet_writers.tahoe_table(cells)
    names = pa.DictionaryArray.from_arrays(np.zeros(2_000, np.int32), ["a" * 500_000])
    place = table.column_names.index("BARCODE_SUB_LIB_ID")
    parquet_writers.write(table.set_column(place, "BARCODE_SUB_LIB_ID", names), path, store_schema=False)
    return path


def names_of_a_vast_width(folder):
    """An H5AD whose genes' names are 4 MB wide"""
    make_cells(10).write_h5ad(folder / "a.h5ad")
    with h5py.File(folder / "a.h5ad", "r+") as file:
        del file["var/_index"]
        names = np.array([b"%d" % number for number in range(60)], "S4000000")
        file.create_dataset("var/_index", data=names, chunks=(1,), compression="gzip")
    return folder / "a.h5ad"


def write_cells_as_parquet(folder, cells):
    parquet_writers.write_tahoe(folder, [cells])
    return list(folder.glob("data/*.parquet"))


PAST_A_LIMIT = {
    barcodes_without_end: r"barcodes\.tsv\.gz: it has more bytes of text than the limit",
    one_entry_without_end: "past the limit of 1,048,576; sum its repeated",
    comments_without_end: "over 1 MiB of comments",
    loom_of_no_cells: r"more entries in /matrix than the limit of 1\d,\d+,\d+ for a file of",
    groups_in_circles: "its links lead to the same groups over 200 times",
    too_many_features: "10,000,000 features, past the limit of 8,000,000",
    zarr_of_no_chunks: "lacks more than 200,000 of its",
    parquet_of_one_long_name: "more bytes of text in 'BARCODE_SUB_LIB_ID' than the limit",
    names_of_a_vast_width: "more bytes of text in /var/_index than the limit",
    parquet_of_one_token: "more entries than the limit",
}
