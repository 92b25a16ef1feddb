"""Hosts that throttle, limit, redirect or refuse."""

import threading
import time
from email.utils import formatdate

import h5py
import numpy as np
import pytest

import cellfeed
from cellfeed_proto.errors import DataError, Unavailable
from cellfeed_server.config.options import SourceSpec
from cellfeed_server.sources.storage import hosts
from cellfeed_server.sources.storage.opening import open_file
from tests.server.sources.gene_major_writers import write_market
from tests.server.sources.opened import matrix, open_dataset, opened
from tests.support import Server, assert_rows, free_port, make_cells, run, whole, write_files
from tests.web import RangeHandler, WebServer

DATA = np.random.default_rng(0).bytes(9 << 20)


@pytest.fixture
def web(tmp_path):
    (tmp_path / "data").write_bytes(DATA)
    with WebServer(tmp_path) as server:
        yield server


def file_at(url):
    spec = SourceSpec(path=url)
    return open_file(spec.path, spec)


def failing_for(seconds, status, times):
    """A server's `fault`, which begins at its first request. `times` gets those of the failures, from that one."""
    began = []

    def fault():
        began.append(time.monotonic())
        if (since := began[-1] - began[0]) < seconds:
            times.append(since)
            return status
        return None

    return fault


@pytest.mark.parametrize("seconds", [6, pytest.param(60, marks=pytest.mark.slow)])
def test_throttling_at_the_start_drops_no_source(web, tmp_path, seconds):
    joined = write_files(tmp_path, [5] * 40)
    web.fault = failing_for(seconds, 503, failures := [])
    with Server(*(f"{web.url}/part{number}.h5ad" for number in range(40)), skip_bad=True) as server:
        assert_rows([batch := whole(server.address)[1]], joined.X)
    assert len(batch["index"]) == 200 and max(failures) > seconds - 3 and len(failures) < 40 * seconds


def test_a_busy_host_is_asked_a_few_times_and_then_left_to_the_trainer(web):
    web.fault = failing_for(60, 503, failures := [])
    with pytest.raises(Unavailable, match="answered 503"):
        file_at(f"{web.url}/data")
    assert len(failures) == 7 and failures[-1] > 1.5


def test_a_host_that_never_answers_stops_the_start_and_is_not_skipped(tmp_path, store, monkeypatch):
    monkeypatch.setattr(hosts, "_PAUSES", ())
    monkeypatch.setattr(hosts, "_UNREACHED_SECONDS", 0.5)
    write_files(tmp_path, [5])
    with pytest.raises(Unavailable, match=r"a\.h5ad: .*the connection failed"):
        open_dataset(store, paths=[str(tmp_path), f"http://127.0.0.1:{free_port()}/a.h5ad"], skip_bad=True)


@pytest.mark.parametrize("form", ["seconds", "date"])
def test_a_host_is_sent_nothing_while_it_has_said_to_wait(web, form):
    files = [file_at(f"{web.url}/data") for _ in range(2)]
    web.fault_headers = {"Retry-After": 3 if form == "seconds" else formatdate(time.time() + 4, usegmt=True)}
    web.fault = failing_for(2.5, 429, refusals := [])
    later = threading.Timer(1.5, lambda: read.append(files[1].read(5_000, 6_000)))
    read = []
    later.start()
    assert files[0].read(0, len(DATA)) == DATA
    later.join()
    assert read == [DATA[5_000:6_000]] and len(refusals) <= 5


def test_a_trainer_waits_for_longer_than_its_own_patience_when_the_host_says_so(web, tmp_path):
    cells = write_files(tmp_path, [3_000])
    with Server(f"{web.url}/part0.h5ad") as server:
        stream = cellfeed.RemoteDataset(
            cellfeed.Connection(server.address, retry_for=1), batch_size=500, layout="scipy"
        )
        web.fault_headers, web.fault = {"Retry-After": 6}, failing_for(5, 429, refusals := [])
        assert len(np.concatenate(assert_rows(stream, cells.X))) == 3_000 and refusals


def test_a_wait_of_hours_is_told_and_not_waited(web):
    web.fault_headers, web.fault = {"Retry-After": 7_200}, failing_for(9, 429, refusals := [])
    for _ in range(2):
        with pytest.raises(Unavailable, match=r"limits requests, for 7,\d\d\d s more"):
            file_at(f"{web.url}/data")
    assert len(refusals) == 1
    del hosts._hosts[web.url]  # Another test's server may get this port.


def test_a_redirect_is_used_until_it_is_refused_and_gets_no_login(web, tmp_path):
    with WebServer(tmp_path) as first, WebServer(tmp_path) as second:
        logins = set()
        first.admits = second.admits = lambda method, query, headers: logins.add(headers["Authorization"]) or True
        web.moved_to = first.url
        file = file_at(web.url.replace("//", "//me:secret@") + "/moved/data")
        assert file.read(0, len(DATA)) == DATA and web.redirects == 1
        web.moved_to, first.admits = second.url, lambda *request: False
        assert file.read(0, len(DATA)) == DATA and web.redirects == 2
        second.admits = first.admits
        with pytest.raises(DataError, match="403"):
            file.read(0, len(DATA))
    assert logins == {None}


def test_a_certificate_must_be_trusted(web, tmp_path, monkeypatch):
    with WebServer(tmp_path).with_tls(tmp_path) as secure, pytest.raises(DataError, match="not trusted"):
        file_at(f"{secure.url}/data")
    with WebServer(tmp_path).with_tls(tmp_path) as secure:
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        assert file_at(f"{secure.url}/data").read(0, len(DATA)) == DATA


def test_requests_go_through_the_proxy_that_the_environment_names(tmp_path, web, monkeypatch):
    origin = f"127.0.0.1:{free_port()}"
    web.file_of = lambda name, query: name.removeprefix(f"ttp://{origin}/")  # A proxy is sent the whole URL.
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", web.url)
    assert file_at(f"http://{origin}/data").read(9, 9_000) == DATA[9:9_000]


@pytest.mark.parametrize(
    ("status", "body", "cause"),
    [(202, b"", "answered 202 with no file"), (200, b"<!DOCTYPE html>" * 30, "sent a web page"), (302, b"", "302")],
)
def test_what_came_back_is_named(web, status, body, cause):
    class OneAnswer(RangeHandler):
        def do_GET(self):
            self.answer(status, body=body)

    web.RequestHandlerClass = OneAnswer
    with pytest.raises(DataError, match=cause):
        opened(f"{web.url}/files/1234")


def test_a_url_that_hides_its_suffix_gets_advice(web, tmp_path):
    write_market(tmp_path, make_cells(5))
    web.file_of = lambda name, query: name.removesuffix("/content")
    with pytest.raises(DataError, match="one that ends in the file's own name"):
        opened(f"{web.url}/matrix.mtx.gz/content")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_user_block_keeps_the_fast_path_by_url(web, tmp_path, compression):
    mudata = pytest.importorskip("mudata")
    mudata.MuData({"rna": (cells := make_cells(500))}).write(tmp_path / "a.h5mu", compression=compression)
    with h5py.File(tmp_path / "a.h5mu") as file:
        assert file.userblock_size
    member = opened(f"{web.url}/a.h5mu")
    np.testing.assert_array_equal(matrix(member), cells.X.toarray())
    assert member.layers["X"].matrix._in_file is not None


def test_inspect_opens_what_serve_opens(tmp_path):
    make_cells(5).write_h5ad(tmp_path / "a.h5ad")
    with h5py.File(tmp_path / "a.h5ad", "a") as file:
        file["obsm"].create_dataset(
            "wide", data=np.ones((5, 9)), chunks=(5, 1 << 22), maxshape=(5, None), compression="lzf"
        )
    assert "left out" not in run("inspect", tmp_path / "a.h5ad").stdout
