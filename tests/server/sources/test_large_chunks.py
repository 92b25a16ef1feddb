"""The limits are lowered here, so that small files count as having large chunks."""

import h5py
import numpy as np
import pytest
from scipy import sparse

from cellfeed_proto.errors import DataError
from cellfeed_server.dataset import tracks
from cellfeed_server.sources import base
from cellfeed_server.sources.formats.hdf5 import direct
from cellfeed_server.sources.matrices import dense, scratch
from cellfeed_server.store import packing, track
from cellfeed_server.store.store import Store
from tests.server.sources.opened import opened, segment_of_x
from tests.support import make_cells

CELLS = make_cells(700, genes=90, density=0.05)
DENSE = CELLS.X.toarray()


@pytest.fixture(autouse=True)
def low_limits(monkeypatch):
    for module in (base, dense, direct):
        monkeypatch.setattr(module, "TILE_BYTES", 3_000)
    monkeypatch.setattr(direct, "_STEPWISE_BYTES", 10_000)
    monkeypatch.setattr(scratch, "_MOST_CHUNK_ENTRIES", 2_000)
    monkeypatch.setattr(scratch, "_MOST_BAND_ENTRIES", 3_000)
    monkeypatch.setattr(track, "_MOST_ENTRIES", 2_000)


def write(path, arrays, x=CELLS.X, **options):
    """Stores the named arrays again, with h5py's options."""
    cells = CELLS.copy()
    cells.X, cells.obsm["wide"] = x, DENSE.reshape(700, 45, 2)
    cells.write_h5ad(path)
    with h5py.File(path, "a") as file:
        for name in arrays:
            values, attributes = file[name][:], dict(file[name].attrs)
            del file[name]
            own = {"chunks": values.shape, "compression": "gzip", **options}
            file.create_dataset(name, data=values, **own).attrs.update(attributes)
    return path


def stored_bytes(path, arrays):
    with h5py.File(path) as file:
        return sum(file[name].id.get_storage_size() for name in arrays)


def pages(segment):
    whole = track.Track([segment])
    segment.prepare()
    assert whole.n_pages > 1
    return [whole.read(0, np.arange(*whole.page_starts[n : n + 2])) for n in range(whole.n_pages)]


def matrix_by_pages(member):
    store = Store(1 << 20, threads=1)
    store.close()  # Only the pass is wanted of it.
    segment = segment_of_x(member, store)
    parts = (packing.unpack(page, 90, DENSE.dtype) for page in pages(segment))
    return sparse.vstack([sparse.csr_matrix(part[::-1], (len(part.indptr) - 1, 90)) for part in parts]).toarray()


@pytest.mark.parametrize(
    ("options", "decodings"),
    [
        ({"chunks": (195, 7)}, 1),
        ({"chunks": (195, 40)}, 1),
        ({"chunks": (700, 1)}, 2),
        ({"chunks": (650, 40), "compression": "lzf"}, 2),
        ({"chunks": (650, 40), "shuffle": True}, 2 * 4),  # Each of a number's four bytes has its own decoder.
        ({}, 2),
    ],
)
def test_tall_dense_chunks_are_not_decoded_again_for_each_page(tmp_path, options, decodings):
    member = opened(path := write(tmp_path / "a.h5ad", ["X"], DENSE, **options))
    np.testing.assert_array_equal(matrix_by_pages(member), DENSE)
    assert member.source.meter.total <= decodings * stored_bytes(path, ["X"])


@pytest.mark.parametrize(("form", "decodings"), [(sparse.csr_matrix, 1), (sparse.csc_matrix, 2)])
def test_a_sparse_matrix_in_one_chunk_is_not_decoded_again_for_each_page(tmp_path, form, decodings):
    arrays = ["X/data", "X/indices"]
    member = opened(path := write(tmp_path / "a.h5ad", arrays, form(CELLS.X)))
    np.testing.assert_array_equal(matrix_by_pages(member), DENSE)
    assert member.source.meter.total <= decodings * stored_bytes(path, arrays) + 8 * 701


@pytest.mark.parametrize("chunks", [(700, 45, 2), (300, 7, 2), (300, 45, 1), (650, 20, 2)])
def test_obsm_in_tall_chunks_is_decoded_once(tmp_path, chunks):
    member = opened(path := write(tmp_path / "a.h5ad", ["obsm/wide"], chunks=chunks))
    found = np.concatenate([page.data for page in pages(tracks.array_segment(member, "wide", DENSE.dtype))])
    assert found.tobytes() == DENSE.tobytes()
    assert member.source.meter.total == stored_bytes(path, ["obsm/wide"])


def test_large_chunks_leave_the_fingerprint_as_it_is(tmp_path):
    paths = write(tmp_path / "a", []), write(tmp_path / "b", ["X/data", "X/indices"], shuffle=True)
    paths += (write(tmp_path / "c", ["X"], DENSE),)
    assert len({opened(path).layers["X"].sample.digest for path in paths}) == 1


def test_damage_at_the_end_of_a_large_chunk_is_an_error(tmp_path):
    with h5py.File(path := write(tmp_path / "a.h5ad", ["X"], DENSE)) as file:
        chunk = file["X"].id.get_chunk_info(0)
    content = bytearray(path.read_bytes())
    content[chunk.byte_offset + chunk.size - 1] ^= 1
    path.write_bytes(content)
    with pytest.raises(DataError, match="corrupt"):
        opened(path)
