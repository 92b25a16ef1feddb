"""Which URLs are the same source, and how soon a change to one is noticed."""

import json
import os
import threading
from contextlib import closing
from urllib.parse import parse_qs

import numpy as np
import pyarrow.parquet as pq
import pytest

import cellfeed
from cellfeed_proto.errors import DataError
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.catalog import freshness
from cellfeed_server.catalog.record import place_of
from cellfeed_server.config.options import SourceSpec
from cellfeed_server.query.resolved import resolve
from cellfeed_server.service.windows import Attempt, Bounds, Window
from cellfeed_server.store.loader import DiskTrust
from cellfeed_server.store.store import Store
from cellfeed_server.work import Work
from tests.server.sources.opened import open_dataset, open_member
from tests.server.sources.parquet_writers import write_genes, write_tahoe
from tests.support import Server, assert_rows, dense, eventually, labels, make_cells, whole, write_files
from tests.web import WebServer

SECRET = "hush-hush"
SIGNATURES = {
    "AWS 2": "AWSAccessKeyId={0}&Expires={0}&Signature={0}&x-amz-security-token={0}",
    "AWS 4": "X-Amz-Algorithm=AWS4-HMAC-SHA256&X-Amz-Credential={0}&X-Amz-Date={0}&X-Amz-Expires={0}"
    "&X-Amz-SignedHeaders=host&X-Amz-Security-Token={0}&X-Amz-Signature={0}",
    "Google 2": "GoogleAccessId={0}&Expires={0}&Signature={0}",
    "Google 4": "X-Goog-Algorithm=GOOG4-RSA-SHA256&X-Goog-Credential={0}&X-Goog-Date={0}&X-Goog-Signature={0}",
    "Azure": "sv={0}&sp=r&st={0}&se={0}&spr=https&sr=b&skoid={0}&ske={0}&sig={0}",
    "CloudFront": "Policy={0}&Signature={0}&Key-Pair-Id={0}",
    "own": "sig={0}&exp={0}",
    "token with an end": "token={0}&expires={0}",
    "tokens": "token={0}&access_token={0}&api_key={0}&jwt={0}",
}


def place(query):
    return place_of(SourceSpec(path=f"https://example.org/get?{query}"))


@pytest.mark.parametrize("signer", SIGNATURES)
def test_a_signature_is_no_part_of_a_urls_identity_and_the_rest_of_its_query_is(signer):
    first, second = (SIGNATURES[signer].format(value) for value in ("1", "2"))
    assert place(first) == place(second) == place("")
    assert place(f"id=a&v=1&{first}") == place(f"{second}&v=1&id=a") != place(f"id=b&v=1&{first}")


@pytest.mark.parametrize("name", ["versionId", "generation", "key", "sp", "policy", "sig=1&st", "exp", "expires"])
def test_a_parameter_that_may_choose_the_file_is_part_of_its_identity(name):
    assert place(f"{name}=a") != place(f"{name}=b")


def make_alike(paths):
    for path in paths:
        os.utime(path, (1.7e9, 1.7e9))
    assert len({(path.stat().st_size, path.read_bytes()[:2048]) for path in paths}) == 1


@pytest.fixture
def twins(tmp_path):
    """A server at which a query's last value chooses among files with one size, ETag and beginning."""
    files = {f"{name}-{SECRET}": make_cells(2_000, seed=seed) for seed, name in enumerate("ab")}
    for name, cells in files.items():
        cells.X = cells.X.toarray()
        cells.write_h5ad(tmp_path / name)
    make_alike([tmp_path / name for name in files])
    with WebServer(tmp_path) as web:
        web.file_of = lambda name, query: query.rpartition("=")[2]
        yield web, files


@pytest.mark.parametrize("parameter", ["id", "token", "exp"])
def test_urls_that_differ_in_their_query_give_their_own_rows(twins, tmp_path, parameter):
    web, files = twins
    datasets = {name[0]: {"paths": [f"{web.url}/get?{parameter}={name}"]} for name in files}
    with Server(datasets=datasets, cache_dir=tmp_path / "cache") as server:
        for _ in ("from the files", "after a restart"):
            for name, cells in files.items():
                assert_rows([whole(server.address, name[0])[1]], cells.X)
            server.kill()
            server.start()


@pytest.mark.parametrize("ids", ["name", "path"])
def test_such_urls_share_a_dataset_under_ids_that_outlast_signing_and_growth(twins, tmp_path, ids):
    web, files = twins
    (a, b), manifest = files, tmp_path / "list.csv"

    def publish(signature, *names):
        web.admits = lambda method, query, headers: parse_qs(query)["sig"] == [signature]
        manifest.write_text("path\n" + "".join(f"{web.url}/get?sig={signature}&id={name}\n" for name in names))

    def assert_resumes(state, *names):
        cells, batch = whole(server.address, sources=state["sources"])
        cells.load_state_dict(state)
        np.testing.assert_array_equal(dense(batch["X"]), np.vstack([files[name].X for name in names]))

    publish(f"1{SECRET}", b)
    with Server(manifest, ids=ids, cache_dir=tmp_path / "cache") as server:
        alone = whole(server.address)[0].state_dict()
        assert list(alone["sources"]) == ["get" if ids == "name" else f"{web.url}/get"]
        publish(f"2{SECRET}", a)
        server.reload()
        assert_rows([whole(server.address)[1]], files[a].X)

        publish(f"3{SECRET}", a, b)
        server.reload()
        cells, batch = whole(server.address, obs=["feed_source"])
        assert len(set(labels(cells, batch, "feed_source"))) == 2
        assert_resumes(alone, b)

        server.kill()
        publish(f"4{SECRET}", a, b)
        server.start()
        assert_resumes(cells.state_dict(), a, b)
        assert server.counters()["source_bytes"] == 0
        shown = server.log + json.dumps([cells.state_dict(), cellfeed.connect(server.address).describe()], default=str)
    cached = [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    assert SECRET not in shown + str(cached)
    assert not any(SECRET.encode() in path.read_bytes() for path in cached)


def test_gene_tables_that_differ_in_their_query_name_their_own_genes(tmp_path):
    cells = make_cells(30, genes=3_000)
    (path,) = (write_tahoe(tmp_path, [cells]) / "data").iterdir()
    names = {"a": list(cells.var_names), "b": [*cells.var_names[:1_500], "x01500", *cells.var_names[1_501:]]}
    for table, genes in names.items():
        write_genes(tmp_path / table, genes)
        pq.write_table(pq.read_table(tmp_path / table), tmp_path / table, compression="none")
    make_alike([tmp_path / table for table in names])
    with WebServer(tmp_path) as web:
        web.file_of = lambda name, query: query.rpartition("=")[2]
        for table, genes in names.items():
            member = open_member(SourceSpec(path=str(path), gene_table=f"{web.url}/get?id={table}"), "m", 2, None, {})
            assert member.layers["X"].genes.names.to_pylist() == genes


def test_a_new_job_gets_no_cached_row_of_any_url_that_was_replaced(tmp_path):
    cells = write_files(tmp_path, [3] * 70)
    with WebServer(tmp_path) as web, Server(*(f"{web.url}/part{number}.h5ad" for number in range(70))) as server:
        assert_rows([whole(server.address)[1]], cells.X)
        for number in (69, 40, 0):
            before = (path := tmp_path / f"part{number}.h5ad").stat()
            os.utime(path, (1e9, 1e9))
            with pytest.raises(cellfeed.Error, match=rf"part{number}\.h5ad: it was changed or replaced"):
                eventually(lambda: not whole(server.address), 120)  # At once, unless the last check was slow.
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_stream_that_is_under_way_has_its_sources_checked_when_that_is_due(tmp_path, monkeypatch):
    write_files(tmp_path, [3])
    monkeypatch.setattr(freshness, "_QUICK", np.inf)
    with WebServer(tmp_path) as web, closing(Store(1 << 26)) as store:
        dataset = open_dataset(store, paths=[f"{web.url}/part0.h5ad"])
        query = resolve(dataset, pb.Query(layer="X", order={"sequential": {}}), Work())

        def window():
            return Window(
                query, pb.StreamRequest.Part(), Attempt(Bounds(0, 3), DiskTrust.FULL, True, threading.Event())
            )

        window()
        os.utime(tmp_path / "part0.h5ad", (1e9, 1e9))
        monkeypatch.setattr(freshness, "WHILE_STREAMING", np.inf)
        window()
        monkeypatch.setattr(freshness, "WHILE_STREAMING", 0)
        with pytest.raises(DataError, match="changed or replaced"):
            window()
