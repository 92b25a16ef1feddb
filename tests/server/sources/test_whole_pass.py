"""CSC, Matrix Market and loom are read once, whole, and their rows are kept."""

import threading
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from scipy import sparse

import cellfeed
from cellfeed_server.sources.base import CsrRows
from cellfeed_server.sources.matrices import row_copy
from cellfeed_server.sources.matrices.sorted_runs import SortedRuns
from cellfeed_server.store import packing
from cellfeed_server.store.disk import Disk
from cellfeed_server.store.records import Records
from cellfeed_server.store.store import Store
from cellfeed_server.store.track import Segment, Track
from tests.server.sources.gene_major_writers import V2_NAMES, write_loom, write_market
from tests.server.sources.opened import opened, segment_of_x
from tests.support import Server, assert_rows, make_cells, whole

CELLS = make_cells(900, genes=200)


def write_csc(path):
    cells = CELLS.copy()
    cells.X = cells.X.tocsc()
    cells.write_h5ad(path)
    return path


def test_each_format_gives_the_same_batches_and_is_not_read_again_after_a_restart(tmp_path):
    CELLS.write_h5ad(tmp_path / "csr.h5ad")
    paths = {"csc": write_csc(tmp_path / "csc.h5ad"), "loom": write_loom(tmp_path / "a.loom", CELLS)}
    paths |= {"mtx": write_market(tmp_path / "mtx", CELLS).parent, "csr": tmp_path / "csr.h5ad"}
    datasets = {name: {"sources": [{"path": str(path)}]} for name, path in paths.items()}
    with Server(datasets=datasets, cache_dir=tmp_path / "cache", cache_size="64MiB") as server:
        load = partial(cellfeed.RemoteDataset, server.address, batch_size=128, layout="scipy")
        for name in ("csc", "loom", "mtx"):
            assert assert_rows(load(name, where="feed_name == 'c0-7'"), CELLS.X) == [[7]]
        server.kill()
        server.start()
        orders = [assert_rows(load(name), CELLS.X) for name in ("csc", "loom", "mtx")]
        assert server.counters()["source_bytes"] == 0
        assert orders == [assert_rows(load("csr"), CELLS.X)] * 3


def test_a_fault_that_only_the_pass_finds_names_the_file(tmp_path):
    path = write_market(tmp_path, make_cells(900, genes=200, density=0.2), V2_NAMES)
    path.write_text(path.read_text().rsplit("\n", 2)[0] + "\n")
    with Server(tmp_path) as server, pytest.raises(cellfeed.Error, match=r"matrix\.mtx: it is cut short"):
        whole(server.address)


@pytest.mark.parametrize("room", [None, 30_000, 1 << 20])
def test_rows_that_the_disk_cache_lacks_wait_in_scratch(tmp_path, monkeypatch, room):
    monkeypatch.setattr(row_copy, "STEP", 4_000)
    member, disk = opened(write_csc(tmp_path / "a.h5ad")), room and Disk(str(tmp_path / "cache"), room)
    store = Store(1 << 20, disk, threads=1)
    store.close()
    segment = segment_of_x(member, store)

    def bytes_read_for(rows):
        before, found = member.source.meter.total, packing.unpack(segment.read(rows), 200, CELLS.X.dtype)
        assert (sparse.csr_matrix(found[::-1], (len(rows), 200)) != CELLS.X[rows]).nnz == 0
        return member.source.meter.total - before

    assert bytes_read_for(np.array([5])) == pytest.approx(8 * CELLS.X.nnz, rel=0.01)
    assert bytes_read_for(np.arange(3, 900, 7)) == 0
    if disk is not None:
        file = tmp_path / "cache/v1" / segment.file
        file.write_bytes(file.read_bytes()[:-500] + bytes(500))
        assert bytes_read_for(np.arange(900)) > 0
        assert bytes_read_for(np.arange(900)) == 0


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_sorted_runs_keep_every_value(dtype):
    random, values = np.random.default_rng(0), np.array([1, 254, 255, 256, -1, 2.5, 2**40], dtype)
    parts = [sparse.random(5_000, 100_000, density, "csr", dtype, random) for density in (1e-5, 0, 1e-7, 2e-5)]
    for part in parts:
        part.data = random.choice(values, part.nnz)
    runs = SortedRuns(
        parts[0].shape, np.dtype(dtype), (CsrRows(p.indptr.astype(np.int64), p.indices, p.data) for p in parts)
    )
    bands = [sparse.csr_matrix(band[::-1], (len(band.indptr) - 1, 100_000)) for band in runs.bands(100)]
    assert len(bands) > 2 and (sparse.vstack(bands) != sum(parts)).nnz == 0


def test_passes_over_several_files_run_at_once():
    both_began, store = threading.Barrier(2, timeout=30), Store(1 << 20, threads=2)
    segment = Segment(1, lambda rows: Records(np.array([0, 1]), np.ones(1, np.uint8)), prepare=both_began.wait)
    pinned = store.pin(Track([replace(segment, whole_pass=True)] * 2), np.arange(2), threading.Event())
    store.close()
    assert pinned.gather(np.arange(2)).data.tolist() == [1, 1]
