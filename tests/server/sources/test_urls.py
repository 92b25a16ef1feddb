"""HDF5 files by URL: on a web server, on S3, and behind Google Cloud's protocol."""

import itertools
import json
import os
import threading

import anndata
import h5py
import numpy as np
import pytest

import cellfeed
from cellfeed_proto.errors import DataError
from cellfeed_server.config.options import SourceSpec
from cellfeed_server.sources.discovery.discover import expand
from cellfeed_server.sources.formats.hdf5.file import LocalHdfFile
from cellfeed_server.sources.formats.hdf5.remote_file import RemoteHdfFile
from cellfeed_server.sources.storage import ranged
from cellfeed_server.sources.storage.opening import open_file
from tests.server.sources.opened import open_member
from tests.server.sources.test_stores import s3  # noqa: F401  (a fixture)
from tests.support import Server, assert_rows, labels, make_cells, public, run, told, whole, write_files
from tests.web import CUT_BODY, NO_ANSWER, WebServer

SECRET = "hush-hush"


@pytest.fixture
def web(tmp_path):
    with WebServer(tmp_path) as server:
        yield server


@pytest.fixture(scope="module")
def cells():
    made = make_cells(3_000, genes=2_500, density=0.1)
    made.obsm["pca"], made.layers["dense"] = np.random.default_rng(0).random((3_000, 5)), made.X.toarray()
    return made


def member_at(path, **options):
    return open_member(SourceSpec(path=str(path), **options), "m", 2, None, {})


def remote_hdf(url):
    return RemoteHdfFile(open_file(url, SourceSpec(path=url)), ranged.DiskNotes())


def shuffled(address, dataset=None):
    order = cellfeed.Shuffle(16, 256)
    return cellfeed.RemoteDataset(address, dataset, batch_size=128, order=order, layout="scipy", obs=["kind"])


def test_a_file_gives_the_same_batches_by_path_and_by_every_scheme(web, tmp_path, cells, s3, monkeypatch):  # noqa: F811
    (client, endpoint, env), folder = s3, tmp_path / "cells" / "a"
    folder.mkdir(parents=True)
    cells.write_h5ad(folder / "x.h5ad", compression="gzip")
    cells.write_h5ad(tmp_path / "plain")
    client.upload_file(str(folder / "x.h5ad"), "cells", "urls/a/x.h5ad")
    billed = set()
    web.admits = lambda method, query, headers: billed.add(headers["x-goog-user-project"]) or method == "GET"
    sources = {
        "local": {"path": folder / "x.h5ad"},
        "web": {"path": f"{web.url}/moved/cells/a/x.h5ad?sig={SECRET}"},
        "plain": {"path": f"{web.url}/plain", "id": "x.h5ad"},
        "s3": {"path": "s3://cells/urls/*/*.h5ad", "s3_endpoint": endpoint, "requester_pays": True},
        "gs": {"path": "gs://cells/a/x.h5ad", "requester_pays": "lab-7"},
    }
    datasets = {name: {"sources": [source]} for name, source in sources.items()}
    for name, value in {**env, "STORAGE_EMULATOR_HOST": web.url}.items():
        monkeypatch.setenv(name, value)
    with Server(datasets=datasets) as server:
        feeds = [shuffled(server.address, name) for name in sources]
        orders = [assert_rows(feed, cells.X) for feed in feeds]
        assert all(order == orders[0] for order in orders) and sorted(np.concatenate(orders[0])) == list(range(3_000))
        assert len({cellfeed.connect(server.address).describe(name)["fingerprint"] for name in sources}) == 1
        for name in ("web", "plain"):
            feed, batch = whole(server.address, name, layer="dense", obs=["kind", "feed_name"], obsm=["pca"])
            assert_rows([batch], cells.X)
            assert labels(feed, batch, "kind") == list(cells.obs["kind"])
            assert list(batch["obs"]["feed_name"]) == list(cells.obs_names)
            np.testing.assert_allclose(batch["obsm"]["pca"], cells.obsm["pca"], rtol=1e-6)
        assert SECRET not in server.log + json.dumps(cellfeed.connect(server.address).describe("web"), default=str)
    assert billed == {None, "lab-7"}


def test_many_urls_keep_their_order_and_a_bad_one_can_be_skipped(web, tmp_path):
    joined = write_files(tmp_path, range(5, 17), "gzip")
    urls = [f"{web.url}/part{number}.h5ad" for number in (*range(6), 99, *range(6, 12))]
    with Server(*urls, skip_bad=True) as server, told("left out: .*part99.h5ad: no such file"):
        feed, batch = whole(server.address, obs=["kind"])
    assert_rows([batch], joined.X)
    assert labels(feed, batch, "kind") == list(joined.obs["kind"])


def test_globs_and_folders_in_a_bucket(s3, monkeypatch, tmp_path):  # noqa: F811
    client, endpoint, env = s3
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    with h5py.File(tmp_path / "two", "w") as file:
        for name, n in (("a", 5), ("b", 7)):
            anndata.io.write_elem(file, name, make_cells(n))
    for key in ("1.h5ad", "p/2.h5ad", "p/q/3.h5ad", "p/notes.txt", "p/bare"):
        client.upload_file(str(tmp_path / "two"), "cells", f"globs/{key}", {"ACL": "public-read"})

    def found(pattern):
        specs = expand(SourceSpec(path=f"s3://cells/globs{pattern}", s3_endpoint=endpoint))
        return [spec.path.removeprefix("s3://cells/globs/") for spec in specs]

    assert found("") == found("/**/*.h5ad") == ["1.h5ad", "p/2.h5ad", "p/q/3.h5ad"]
    assert (found("/?/*.h5ad"), found("/p/bare"), found("/1.h5ad/b")) == (["p/2.h5ad"], ["p/bare"], ["1.h5ad/b"])
    assert member_at("s3://cells/globs/1.h5ad/b", s3_endpoint=endpoint).n_cells == 7
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", endpoint)  # Google's XML API lists and reads as S3 does.
    assert [spec.path for spec in expand(SourceSpec(path="gs://cells/globs/p/*.h5ad"))] == ["gs://cells/globs/p/2.h5ad"]
    assert member_at("gs://cells/globs/p/2.h5ad/a").n_cells == 5
    with pytest.raises(DataError, match=r"globs/4\.h5ad: no such file"):
        member_at("s3://cells/globs/4.h5ad", s3_endpoint=endpoint)


LAYOUTS = {
    "B-tree": ("earliest", {"chunks": (8,), "compression": "gzip", "shuffle": True}),
    "unfiltered": ("earliest", {"chunks": (64,)}),
    "checksums": ("earliest", {"chunks": (64,), "fletcher32": True}),
    "fixed array": ("latest", {"chunks": (8,), "compression": "lzf"}),
    "extensible array": ("latest", {"chunks": (8,), "maxshape": (None,), "compression": "gzip"}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_request_is_waited_for_under_h5pys_lock(web, tmp_path, monkeypatch, layout):
    monkeypatch.setattr(ranged, "BLOCK_BYTES", 2048)
    values, (libver, options) = np.arange(40_000, dtype=np.int32) ** 2, LAYOUTS[layout]
    texts = [f"cell {i}" for i in range(3_000)] + ["long" * 40_000]
    with h5py.File(tmp_path / "a.h5", "w", libver=libver) as file:
        file.create_dataset("x", data=values, **options)
        file.create_dataset("texts", data=texts, compression="gzip")
    blocked = []

    def use_h5py():
        user = threading.Thread(target=h5py.h5p.create, args=(h5py.h5p.FILE_ACCESS,))
        user.start()
        user.join(2)
        blocked.append(user.is_alive())

    web.fault = use_h5py
    with remote_hdf(f"{web.url}/a.h5").open() as root:
        array, rows = root["x"].stored(), np.r_[0:3, 70:300, 20_001, 39_990:40_000]
        assert root["x"].gaps() == []
        assert root["texts"].values().to_pylist() == texts
    np.testing.assert_array_equal(array.take(rows), values[rows])
    assert blocked and not any(blocked)


def test_the_nodes_of_a_chunk_index_are_asked_for_together(web, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=np.arange(20_000), chunks=(1,))
    with remote_hdf(f"{web.url}/a.h5").open() as root, LocalHdfFile(str(tmp_path / "a.h5")).open() as local:
        np.testing.assert_array_equal(root.file.chunks_of(root["x"]), local.file.chunks_of(local["x"]))
    assert len(web.requests) < 14  # It has 350 nodes, in 17 blocks.


def test_public_files_read_by_url_as_they_do_by_path(monkeypatch):
    monkeypatch.setattr(ranged, "BLOCK_BYTES", 4096)
    folder, opened = public(""), 0
    small = [path for path in sorted(folder.rglob("*.h5*")) if path.is_file() and path.stat().st_size < 1 << 20]
    with WebServer(folder) as web:
        for path in small[:: max(1, len(small) // 8)]:
            try:
                local = member_at(path)
            except DataError:
                continue
            remote, opened = member_at(f"{web.url}/{path.relative_to(folder)}"), opened + 1
            assert [view.sample for view in remote.layers.values()] == [view.sample for view in local.layers.values()]
            for name in (None, *local.source.obs.columns):
                ours, theirs = (member.column(name, 0, local.n_cells).array for member in (remote, local))
                assert repr(ours.to_pylist()) == repr(theirs.to_pylist()), (path, name)
    assert opened


def after_requests(count, action, fault):
    """A server's `fault`: none for some requests, then an action, and this one from there on."""
    numbers = itertools.count()

    def next_fault():
        if (number := next(numbers)) == count:
            action()
        return fault if number >= count else None

    return next_fault


@pytest.mark.filterwarnings("ignore:.*times over")
def test_faults_that_pass_change_no_batch_and_a_replaced_file_is_named(web, tmp_path, cells):
    cells.write_h5ad(tmp_path / "x.h5ad", compression="gzip")
    with Server(f"{web.url}/x.h5ad?sig={SECRET}", memory="1MiB", scratch_size=0) as server:
        expected = assert_rows(shuffled(server.address), cells.X)
        web.fault = itertools.cycle([503, None, None, CUT_BODY, *[None] * 9, NO_ANSWER, *[None] * 40]).__next__
        assert assert_rows(shuffled(server.address), cells.X) == expected

        outage = threading.Timer(5, setattr, (web, "fault", lambda: None))  # Longer than the server's own retries.
        web.fault = after_requests(10, outage.start, NO_ANSWER)
        assert assert_rows(shuffled(server.address), cells.X) == expected and outage.finished.is_set()

        cells[::-1].copy().write_h5ad(tmp_path / "new", compression="gzip")
        web.fault = after_requests(10, lambda: os.replace(tmp_path / "new", tmp_path / "x.h5ad"), None)
        with pytest.raises(cellfeed.Error, match=r"x\.h5ad: it was changed or replaced") as caught:
            for batch in shuffled(server.address):
                assert_rows([batch], cells.X)
        assert SECRET not in str(caught.value) + server.log


def test_a_newly_signed_url_renews_a_running_server_and_finds_the_disk_cache(web, tmp_path, cells):
    cells.write_h5ad(tmp_path / "x.h5ad", compression="gzip")

    def sign(signature):
        web.admits = lambda method, query, headers: query == f"sig={signature}"
        (tmp_path / "list.csv").write_text(f"path\n{web.url}/x.h5ad?sig={signature}\n")

    sign("first")
    with Server(tmp_path / "list.csv", cache_dir=tmp_path / "cache") as server:
        sign("second")
        with pytest.raises(cellfeed.Error, match=r"x\.h5ad: its server answered 403.*expired"):
            whole(server.address)
        server.reload()
        expected = assert_rows(shuffled(server.address), cells.X)
        server.kill()
        sign("third")
        web.requests.clear()
        server.start()
        assert assert_rows(shuffled(server.address), cells.X) == expected
    with h5py.File(tmp_path / "x.h5ad") as file:
        chunks = []
        for array in file["X"].values():
            array.id.chunk_iter(lambda chunk: chunks.append((chunk.byte_offset, chunk.byte_offset + chunk.size)))
    assert not any(first < stop and start < last for _, first, last in web.requests for start, stop in chunks)


def test_what_cannot_be_read_by_url_is_refused_with_its_cause(web, tmp_path):
    make_cells(200).write_h5ad(tmp_path / "x.h5ad")
    contents = {"truncated": (tmp_path / "x.h5ad").read_bytes()[:9_000], "web page": b"<html>", "empty": b""}
    for cause, content in contents.items():
        (tmp_path / "bad.h5ad").write_bytes(content)
        with pytest.raises(DataError, match=rf"/bad\.h5ad: .*{cause}"):
            member_at(f"{web.url}/bad.h5ad")
    with pytest.raises(DataError, match="list the URLs in a manifest"):
        expand(SourceSpec(path=f"{web.url}/*.h5ad"))
    web.ranges = False
    result = run("inspect", f"{web.url.replace('//', f'//me:{SECRET}@')}/x.h5ad?sig={SECRET}")
    assert "x.h5ad: its server ignores range requests" in " ".join(result.stderr.split())
    assert SECRET not in result.stdout + result.stderr
