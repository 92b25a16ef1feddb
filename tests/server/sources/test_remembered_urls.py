"""Files by URL, and formats with side files, are remembered too."""

import os
from contextlib import ExitStack, closing

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
import scipy.sparse

from cellfeed_proto.errors import DataError
from cellfeed_server.catalog import openers
from cellfeed_server.checks.describe import describe
from cellfeed_server.sources.storage.remote import RemoteFile
from cellfeed_server.store.disk import Disk
from cellfeed_server.store.store import Store
from tests.server.sources.opened import matrix, open_dataset
from tests.server.sources.test_stores import s3  # noqa: F401  (a fixture)
from tests.support import make_cells
from tests.web import WebServer

FILES = 3


def values(seed):
    return np.arange(1, 13, dtype=np.float32).reshape(4, 3) + seed


def write(folder, kind, number, seed):
    if kind == "h5ad":
        cells = make_cells(4, genes=3)
        cells.X = scipy.sparse.csr_matrix(values(seed))
        cells.write_h5ad(folder / f"{number}_matrix.h5ad")
    elif kind == "parquet":
        table = pa.table({"gene_token_id": [[0, 1, 2]] * 4, "gene_expression": values(seed).tolist()})
        pq.write_table(table, folder / f"{number}_matrix.parquet")
    else:
        scipy.io.mmwrite(folder / f"{number}_matrix.mtx", scipy.sparse.coo_matrix(values(seed).T))
        (folder / f"{number}_barcodes.tsv").write_text("".join(f"c{number}{i}\n" for i in range(4)))


def write_genes(folder, names):
    pq.write_table(pa.table({"gene_token_id": [0, 1, 2], "gene_name": list(names)}), folder / "gene_metadata.parquet")
    for number in range(FILES):
        (folder / f"{number}_features.tsv").write_text("".join(f"{name}\t{name}\n" for name in names))


@pytest.mark.parametrize("kind", ["h5ad", "parquet", "mtx"])
@pytest.mark.parametrize("where", ["local", "web", "s3"])
def test_a_second_start_opens_only_what_changed(where, kind, tmp_path, monkeypatch, s3):  # noqa: F811
    (client, endpoint, env), folder, gets, get = s3, tmp_path / "cells", [], RemoteFile._get
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(openers, "FEWEST_SOURCES", FILES)
    monkeypatch.setattr(RemoteFile, "_get", lambda file, *span: gets.append(file.path) or get(file, *span))
    folder.mkdir()
    write_genes(folder, "abc")
    for number in range(FILES):
        write(folder, kind, number, number)

    def publish(pattern):
        for path in folder.glob(pattern) if where == "s3" else ():
            client.put_object(Bucket="cells", Key=f"kept-{kind}/{path.name}", Body=path.read_bytes())

    def start():
        gets.clear()
        root = {"local": folder, "web": web.url, "s3": f"s3://cells/kept-{kind}"}[where]
        options = {"s3_endpoint": endpoint} if where == "s3" else {}
        paths = [f"{root}/{number}_matrix.{kind}" for number in range(FILES)]
        store = stores.enter_context(closing(Store(1 << 26, Disk(str(tmp_path / "cache"), 1 << 26), 1)))
        return open_dataset(store, paths=paths, **options)

    def remembered(dataset):
        return [not member.record.reader.is_open for member in dataset.members]

    publish("*")
    with WebServer(folder) as web, ExitStack() as stores:
        first, second = start(), start()
        assert remembered(second) == [True] * FILES
        assert sum("_matrix" in os.path.basename(path) for path in gets) == (FILES if where == "web" else 0)
        gets.clear()
        second.check()
        assert len(gets) == FILES * (0 if where == "local" else 3 if kind == "mtx" else 1)
        assert first.fingerprint == second.fingerprint
        assert [member.version for member in first.members] == [member.version for member in second.members]
        np.testing.assert_array_equal(matrix(second.members[0]), values(0))

        assert describe(first) == describe(start())

        write(folder, kind, 1, 5)
        publish("1_*")
        with pytest.raises(DataError, match="changed or replaced"):
            matrix(second.members[1])
        third = start()
        assert remembered(third) == [True, False, True]
        np.testing.assert_array_equal(matrix(third.members[1]), values(5))

        if kind != "h5ad":
            write_genes(folder, "xyz")
            publish("*")
            with pytest.raises(DataError, match="changed or replaced"):
                matrix(third.members[2])
            assert start().layers["X"].axis.names.to_pylist() == list("xyz")
