import h5py
import hdf5plugin
import numpy as np
import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st
from scipy import sparse

from cellfeed_proto.errors import DataError
from cellfeed_server.sources.base import UnreadRows
from cellfeed_server.sources.formats.anndata.tree import to_arrow
from cellfeed_server.sources.formats.hdf5.file import LocalHdfFile
from cellfeed_server.sources.matrices import row_copy
from cellfeed_server.store import packing

CODECS = {
    "none": {},
    "gzip": {"compression": "gzip"},
    "lzf": {"compression": "lzf"},
    "zstd": dict(hdf5plugin.Zstd()),
    "blosc": dict(hdf5plugin.Blosc()),
    "lz4": dict(hdf5plugin.LZ4()),
    "checksummed": {"compression": "gzip", "fletcher32": True},
}


@settings(max_examples=400)
@given(st.data())
def test_the_direct_reader_equals_h5py(tmp_path_factory, data):
    draw, path = data.draw, tmp_path_factory.getbasetemp() / "layout.h5"
    shape = (draw(st.integers(1, 200)), *draw(st.lists(st.integers(1, 12), max_size=2)))
    dtype = np.dtype(draw(st.sampled_from(["u1", "<i2", ">u2", "<f2", "<i4", ">i4", "<f4", ">f4", ">f8", "<u8", "?"])))
    random = np.random.default_rng(draw(st.integers(0, 99)))
    # Noise does not shrink, so lzf and blosc skip it and set the chunk's filter mask.
    values = (
        (random.normal(size=shape) * 100 if draw(st.booleans()) else random.integers(0, 2, shape))
        .astype(np.int64)
        .astype(dtype)
    )
    options, codec = {"fillvalue": dtype.type(draw(st.sampled_from([0, 1])))}, draw(st.sampled_from([None, *CODECS]))
    if codec is not None:
        options |= {"chunks": tuple(draw(st.integers(1, size) | st.just(size)) for size in shape), **CODECS[codec]}
        options |= {
            "shuffle": draw(st.booleans()),
            "maxshape": tuple(draw(st.sampled_from([size, None])) for size in shape),
        }
    with h5py.File(
        path, "w", userblock_size=draw(st.sampled_from([0, 512])), libver=draw(st.sampled_from([None, "latest"]))
    ) as file:
        dataset, written = (
            file.create_dataset("a", shape, dtype, **options),
            draw(st.sampled_from([shape[0], shape[0] // 2])),
        )
        dataset[:written] = values[:written]
    with h5py.File(path) as file:
        expected = file["a"][:]
    with LocalHdfFile(str(path)).open() as root:
        stored = root["a"].stored()
    rows = (
        np.flatnonzero(random.random(shape[0]) < draw(st.sampled_from([0.1, 0.7, 1])))
        if shape[0] > 30
        else np.arange(shape[0])
    )
    if len(rows):
        np.testing.assert_array_equal(stored.take(rows), expected[rows].astype(dtype.newbyteorder("=")), strict=True)
    if written and codec not in ("lz4", "checksummed") and None not in options.get("maxshape", ())[1:]:
        event("direct")
        assert stored.fast and stored._table is not None


def write_csr(path, matrix, index_type="i4", **options):
    with h5py.File(path, "w") as file:
        for name, array in (("indices", matrix.indices.astype(index_type)), ("data", matrix.data)):
            chunks = {"chunks": (min(options["chunks"], len(array)),)} if "chunks" in options else {}
            file.create_dataset(name, data=array, **options | chunks)


def pack_in_the_kernel(path, matrix, rows):
    with LocalHdfFile(str(path)).open() as root:
        indices, values = root["indices"].stored(), root["data"].stored()
    (first, _, opening, meter), second, width = indices.in_file(), values.in_file().layout, matrix.shape[1]
    with opening(None) as descriptor:
        block = UnreadRows(rows, matrix.indptr.astype("i8"), first, second, descriptor, meter)
        records = packing.pack(block, width, None, width, matrix.dtype)
    return sparse.csr_matrix(packing.unpack(records, width, matrix.dtype)[::-1], (len(rows), width))


@settings(max_examples=150)
@given(st.data())
def test_rows_read_inside_the_kernel_equal_those_written(tmp_path_factory, data):
    draw, path = data.draw, tmp_path_factory.getbasetemp() / "kernel.h5"
    random = np.random.default_rng(draw(st.integers(0, 99)))
    n, width = draw(st.sampled_from([(3, 90_000), (60, 3_000), (400, 6)]))
    table = random.integers(1, 18, (n, width)) * (random.random((n, width)) < random.random((n, 1)) * 1.2 - 0.1)
    table[0, 0] = 1
    matrix = sparse.csr_matrix(table.astype(draw(st.sampled_from(["f4", "f8"]))))
    options = draw(st.sampled_from([{}, {"compression": "gzip"}, {"compression": "gzip", "shuffle": True}]))
    if options or draw(st.booleans()):
        options = {**options, "chunks": draw(st.sampled_from([97, 1_000, 40_000, 10**6]))}
    write_csr(path, matrix, draw(st.sampled_from(["i4", "i8"])), **options)
    rows = np.union1d(np.flatnonzero(random.random(n) < draw(st.sampled_from([0.1, 0.7, 1]))), [n - 1])
    assert (pack_in_the_kernel(path, matrix, rows) != matrix[rows]).nnz == 0


def test_a_damaged_gzip_chunk_is_an_error(tmp_path):
    path, matrix = tmp_path / "a.h5", sparse.random(50, 500, 0.3, "csr", np.float32, 0)
    write_csr(path, matrix, compression="gzip", chunks=1_000)
    with h5py.File(path) as file:
        place = file["data"].id.get_chunk_info(3).byte_offset + 100
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)
    with pytest.raises(DataError, match="corrupt"):
        pack_in_the_kernel(path, matrix, np.arange(50))


@pytest.mark.parametrize(
    "options", [{}, {"compression": "gzip"}, {"compression": "lzf", "shuffle": True}, {"chunks": (700,)}]
)
def test_strings_from_the_heap_equal_h5pys(tmp_path, options):
    texts = [("é" * (i % 5) + str(i)) * (i % 7) * (3000 if i == 4321 else 1) for i in range(9_000)]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", data=texts, dtype=h5py.string_dtype(), **options)[17] = "rewritten"
        expected = file["a"].asstr()[:].tolist()
    with LocalHdfFile(str(tmp_path / "a.h5")).open() as root:
        assert root["a"].values(10, 8_000).to_pylist() == expected[10:8_000]
        assert "shuffle" in options or root["a"]._strings(0, 9_000) is not None


def test_bytes_that_are_not_utf8_are_latin1():
    assert to_arrow(np.array(["naïve".encode("latin-1"), "naïve".encode()])).to_pylist() == ["naïve"] * 2


def test_csc_is_transposed_once_in_small_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(row_copy, "STEP", 97)
    matrix = sparse.random(300, 80, 0.2, "csc", np.float64, 0)
    with h5py.File(tmp_path / "a.h5", "w") as handle:
        handle.update(indptr=matrix.indptr, indices=matrix.indices, data=matrix.data)
    file = LocalHdfFile(str(tmp_path / "a.h5"))
    with file.open() as root:
        reader = row_copy.CscMatrix("X", matrix.shape, *(root[part].stored() for part in ("indptr", "indices", "data")))
    reader.read(np.array([0]))
    before, rows = file.meter.total, np.flatnonzero(np.arange(300) % 7)
    indptr, columns, values = reader.read(rows)
    assert (sparse.csr_matrix((values, columns, indptr), (len(rows), 80)) != matrix.tocsr()[rows]).nnz == 0
    assert file.meter.total == before
