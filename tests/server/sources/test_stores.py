"""What is particular to SOMA, and to S3."""

import time
from contextlib import closing
from http.client import HTTPConnection

import numpy as np
import pyarrow as pa
import pytest

import cellfeed
from cellfeed_server.config.options import SourceSpec
from cellfeed_server.sources.discovery.discover import expand
from tests.server.sources.gene_major_writers import write_market
from tests.server.sources.opened import matrix, opened
from tests.server.sources.writers import consolidate, write
from tests.support import Server, assert_rows, make_cells, run, usable, whole

SECRET = "a-secret-that-must-not-be-shown"


def test_a_soma_store_is_a_snapshot_that_survives_consolidation(tmp_path):
    import tiledbsoma

    cells = make_cells(50)
    source, uri = write("soma", cells, tmp_path / "store"), str(tmp_path / "store/ms/RNA/X/data")

    def set_value(row, value):
        time.sleep(0.01)
        with tiledbsoma.open(uri, "w") as array:
            array.write(
                pa.table({"soma_dim_0": [row], "soma_dim_1": [0], "soma_data": pa.array([value], pa.float32())})
            )

    first, early, later = cells.X.toarray(), time.time_ns() // 10**6, cells.X.toarray()
    set_value(20, 777)
    later[20, 0] = 777
    datasets = {name: {"sources": [source]} for name in ("now", "unread")}
    with Server(datasets={**datasets, "early": {"sources": [{**source, "timestamp": early}]}}) as server:
        assert_rows([whole(server.address, "early")[1]], first)
        consolidate(uri)
        assert_rows([whole(server.address, "unread")[1]], later)
        set_value(21, 888)
        assert_rows([whole(server.address, "now")[1]], later)
        server.reload()
        later[21, 0] = 888
        assert_rows([whole(server.address, "now")[1]], later)
    assert "looks like seconds" in run("inspect", tmp_path / "store", "--timestamp", early // 1000).stderr
    assert "did you mean 'RNA'" in run("inspect", tmp_path / "store", "--measurement", "rna").stderr


def test_a_dense_array_merged_with_later_writes_is_an_error_and_never_other_rows(tmp_path):
    import tiledb

    cells, uri = make_cells(50), str(tmp_path / "array")
    with Server(datasets={"d": {"sources": [write("tiledb-dense", cells, tmp_path / "array")]}}) as server:
        time.sleep(0.01)
        with tiledb.open(uri, "w") as array:
            array[:] = {"counts": np.ones(cells.shape, np.float32), "other": np.ones(cells.shape, np.int8)}
        consolidate(uri)
        with pytest.raises(cellfeed.Error, match="deleted or replaced"):
            whole(server.address)


@pytest.fixture
def s3(moto):
    """A client, the endpoint and the variables that hold the keys. Its one bucket, `cells`, is empty."""
    client, port = moto
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/moto-api/reset")
        assert connection.getresponse().status == 200
    client.create_bucket(Bucket="cells")
    return client, f"http://127.0.0.1:{port}", {"AWS_ACCESS_KEY_ID": "an-access-key", "AWS_SECRET_ACCESS_KEY": SECRET}


def test_stores_are_read_from_s3_and_credentials_stay_on_the_server(tmp_path, s3, monkeypatch):
    client, endpoint, env = s3
    cells, kinds = make_cells(120, genes=2_100, density=0.02), usable(["soma", "tiledb", "zarr3-sharded"])
    sources = {kind: {**write(kind, cells, tmp_path / kind), "path": f"s3://cells/lab/{kind}"} for kind in kinds}
    for path in tmp_path.rglob("*"):
        if path.is_file():
            client.upload_file(str(path), "cells", f"lab/{path.relative_to(tmp_path)}")
    datasets = {kind: {"sources": [source], "s3_endpoint": endpoint} for kind, source in sources.items()}
    datasets["glob"] = {"paths": ["s3://cells/lab/[sz]*"], "s3_endpoint": endpoint}
    with monkeypatch.context() as only_the_server:
        for name, value in env.items():
            only_the_server.setenv(name, value)
        server = Server(datasets=datasets, log_level="debug")
    with server:
        for kind in kinds:
            rows = assert_rows(cellfeed.RemoteDataset(server.address, kind, batch_size=50, layout="scipy"), cells.X)
            assert sorted(np.concatenate(rows)) == list(range(120))
        described = cellfeed.connect(server.address).describe("glob")
        assert [source["id"] for source in described["sources"]] == usable(["soma", "zarr3-sharded"])
        client.put_object(Bucket="cells", Key="lab/zarr3-sharded/X/data/c/0", Body=b"changed")
        with pytest.raises(cellfeed.Error, match="zarr3-sharded: it was changed") as caught:
            whole(server.address, "glob")
        assert SECRET not in server.log + str(described) + str(caught.value)


def test_cells_deleted_from_a_soma_store_make_its_disk_cache_stale(tmp_path):
    import tiledbsoma

    cells = make_cells(50)
    with Server(write("soma", cells, tmp_path / "store")["path"], cache_dir=tmp_path / "cache") as server:
        whole(server.address)
        with tiledbsoma.Experiment.open(str(tmp_path / "store"), "d") as experiment:
            experiment.obs_axis_delete(coords=(slice(10, 19),))
        server.reload()
        assert assert_rows([whole(server.address)[1]], cells.X[np.r_[:10, 20:50]]) == [list(range(40))]


def test_a_matrix_market_folder_is_read_from_s3(tmp_path, s3, monkeypatch):
    (client, endpoint, env), cells = s3, make_cells(20)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    for path in write_market(tmp_path, cells).parent.iterdir():
        client.upload_file(str(path), "cells", f"geo/GSM1_{path.name}")
    (spec,) = expand(SourceSpec(path="s3://cells/geo", s3_endpoint=endpoint))
    np.testing.assert_array_equal(matrix(opened(spec.path, s3_endpoint=endpoint)), cells.X.toarray())
