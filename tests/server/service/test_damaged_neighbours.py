"""A file that makes a library spin or crash, or that declares far more than it holds, costs only itself."""

import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pyarrow as pa
import pytest

import cellfeed
from cellfeed import RemoteDataset
from cellfeed_proto import limits
from cellfeed_proto.errors import DataError
from cellfeed_server import helpers
from cellfeed_server.store.store import Store
from tests.damage import (
    PAST_A_LIMIT,
    repeated,
    stuck_at_opening,
    stuck_in_a_column,
    write_cells_as_parquet,
    write_market,
)
from tests.server.sources import parquet_writers
from tests.server.sources.opened import opened, segment_of_x
from tests.support import Server, assert_rows, eventually, make_cells, run
from tests.web import WebServer

STUCK = r"HDF5 library was stuck on it for 10 s; it is damaged"


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(limits, "LIBRARY_SECONDS", 1)


def test_a_reload_names_a_file_that_hdf5_spins_on_and_jobs_go_on(tmp_path):
    cells = make_cells(300)
    cells.write_h5ad(tmp_path / "good.h5ad")
    with Server(tmp_path) as server, ThreadPoolExecutor(1) as pool:
        stuck_at_opening(tmp_path / "new.h5ad")
        reloading = pool.submit(server.reload)
        connection = cellfeed.Connection(server.address, retry_for=0)
        epochs = 0
        while not reloading.done():
            dataset = RemoteDataset(connection, batch_size=100, layout="scipy", obs=["feed_name"])
            assert sum(map(len, assert_rows(dataset, cells.X))) == 300
            epochs += 1
            time.sleep(0.3)
        reloading.result()
        assert epochs > 5
        assert f"new.h5ad: the {STUCK}" in server.log


def test_a_column_that_hdf5_spins_on_is_refused_and_the_rest_of_its_file_is_served(tmp_path):
    cells = stuck_in_a_column(tmp_path / "a.h5ad")
    with Server(tmp_path) as server:
        for seconds in (10, 1):
            with pytest.raises(cellfeed.Error, match=rf"a\.h5ad: the HDF5 library was stuck on it for {seconds} s"):
                RemoteDataset(server.address, batch_size=100, obs=["note"])
        (batch,) = RemoteDataset(server.address, batch_size=1000, layout="scipy", obs=["feed_name", "kind"])
        assert_rows([batch], cells.X)
        assert batch["obs"]["feed_name"] == cells.obs_names[batch["index"]].tolist()


def test_the_same_file_is_refused_by_path_and_by_url(tmp_path, impatient):
    stuck_at_opening(tmp_path / "a.h5ad")
    with WebServer(tmp_path) as web:
        for path in (tmp_path / "a.h5ad", f"{web.url}/a.h5ad"):
            with pytest.raises(DataError, match=r"a\.h5ad: the HDF5 library was stuck on it for 1 s"):
                opened(path)


def test_sigterm_ends_a_server_that_is_opening_such_a_file_and_its_helper_too(tmp_path):
    make_cells(30).write_h5ad(tmp_path / "good.h5ad")
    with Server(tmp_path) as server:
        stuck_at_opening(tmp_path / "new.h5ad")
        server.process.send_signal(signal.SIGHUP)
        (helper,) = psutil.Process(server.process.pid).children()
        eventually(lambda: helper.cpu_times().user > 1.5)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(5) == 0
        assert not helper.is_running()


HOLDS_THE_GIL = """
import re, sys
from cellfeed._cli import main
from cellfeed_server.service.servicer import Service

Service._describe = lambda *arguments: print("held", file=sys.stderr, flush=True) or re.match("(a+)+b", "a" * 99)
sys.argv[1:] = sys.argv[sys.argv.index("serve") :]
main()
"""


def test_sigterm_ends_a_server_whose_gil_is_held(atlas):
    with Server(atlas.folder, prefix=[sys.executable, "-c", HOLDS_THE_GIL], drain=1) as server:
        client = cellfeed.connect(cellfeed.Connection(server.address, retry_for=0))
        with ThreadPoolExecutor(1) as pool:
            pool.submit(client.describe)
            eventually(lambda: "held" in server.log)
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait(15) == signal.SIGALRM


def test_a_crash_is_the_files_fault_and_a_helper_that_is_killed_once_is_not(tmp_path):
    pool = helpers.Helpers()
    try:
        with pytest.raises(helpers.Fatal, match="the C library crashed on it"):
            pool.call(helpers.Errand("C", "a file"), os.abort)
        os.kill(pool.call(helpers.Errand("C", "another"), os.getpid), signal.SIGKILL)
        assert pool.call(helpers.Errand("C", "another"), abs, -3) == 3
    finally:
        pool.end_all()


def test_waiting_is_not_counted_and_holds_up_no_other_call(impatient):
    pool = helpers.Helpers()
    slow = threading.Thread(target=pool.call, args=(helpers.Errand("C", "slow"), time.sleep, 4))
    slow.start()
    eventually(lambda: pool._busy)
    assert pool.call(helpers.Errand("C", "quick"), abs, -3) == 3
    assert slow.is_alive()
    slow.join()
    pool.end_all()


@pytest.mark.parametrize("write", PAST_A_LIMIT, ids=lambda write: write.__name__)
def test_a_file_past_a_limit_is_refused(tmp_path, write):
    with pytest.raises(DataError, match=PAST_A_LIMIT[write]):
        segment_of_x(opened(write(tmp_path)), Store(1 << 20)).prepare()


def test_a_gzipped_table_of_the_users_has_the_same_limit(tmp_path):
    make_cells(10).write_h5ad(tmp_path / "a.h5ad")
    (tmp_path / "obs.csv.gz").write_bytes(repeated(b"a,b\n", 100 << 20))
    result = run("inspect", tmp_path / "a.h5ad", "--obs-file", tmp_path / "obs.csv.gz")
    assert "obs.csv.gz: it has more bytes of text than the limit" in result.stderr


def test_an_entry_that_is_repeated_within_the_limit_is_summed(tmp_path):
    write_market(tmp_path, (3, 2), [(b"1 1 1\n", 100_000)])
    with Server(tmp_path) as server:
        assert cellfeed.connect(server.address).read().X.toarray().tolist() == [[100_000, 0, 0], [0, 0, 0]]


def test_a_parquet_name_that_is_not_utf8_is_named(tmp_path):
    cells = make_cells(2_000)
    (path,) = write_cells_as_parquet(tmp_path, cells)
    table = parquet_writers.tahoe_table(cells)
    names = [name.encode() for name in cells.obs_names]
    names[777] = b"\xff\xfe"
    place = table.column_names.index("BARCODE_SUB_LIB_ID")
    table = table.set_column(place, "BARCODE_SUB_LIB_ID", pa.array(names).view(pa.string()))
    parquet_writers.write(table, path, row_group_size=50)
    cause = r"\.parquet: its column 'BARCODE_SUB_LIB_ID' has text that is not UTF-8"
    with Server(tmp_path) as server, pytest.raises(cellfeed.Error, match=cause):
        list(RemoteDataset(server.address, batch_size=500, obs=["feed_name"]))


@pytest.mark.parametrize(
    ("where", "limit"),
    [
        (f"share('{'[' * 20_000}') < 1", "length of a pattern is 20,000, past the limit of 200"),
        (" and ".join(f"share('g{i:05}') < 1" for i in range(200)), "number of shares is 33, past the limit of 32"),
        (f"share({[f'*{i}*' for i in range(99)]}) < 1", "is 99, past the limit of 64"),
    ],
    ids=["long", "terms", "wildcards"],
)
def test_a_share_past_a_limit_is_refused(atlas, where, limit):
    with pytest.raises(cellfeed.Error, match=limit):
        RemoteDataset(atlas.address, batch_size=10, where=where)


def test_a_batch_that_is_too_large_names_the_cause(atlas):
    genes = list(atlas.cells.var_names)
    with pytest.raises(cellfeed.Error, match="max_length"):
        cellfeed.GeneTokens(genes, max_length=10**10)
    step = cellfeed.GeneTokens(genes, max_length=1 << 22, padding="max_length")
    with pytest.raises(cellfeed.Error, match=r"would take 31\.\d+ GiB, past the limit of 16 GiB; lower batch_size"):
        next(iter(RemoteDataset(atlas.address, batch_size=1_000, preprocess=[step])))
    order = cellfeed.Weighted(cells=100_000)
    wide = {"genes": [*genes, *map(str, range(50_000))], "unknown_genes": "zero", "layout": "dense"}
    with pytest.raises(cellfeed.Error, match=r"past the limit of 16 GiB.*sparse layout"):
        next(iter(RemoteDataset(atlas.address, batch_size=100_000, order=order, **wide)))
