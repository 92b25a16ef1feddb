"""What opening learns of many files is kept in the disk cache, and a later start opens only those that changed."""

import logging
import os
import shutil
from contextlib import ExitStack, closing
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest

import cellfeed
from cellfeed_proto.errors import DataError
from cellfeed_server import memo
from cellfeed_server.catalog import opening as opening_module
from cellfeed_server.catalog import remembered
from cellfeed_server.checks.describe import describe
from cellfeed_server.service import server as server_module
from cellfeed_server.sources.discovery.discover import opening
from cellfeed_server.store.disk import Disk, learnt_name
from cellfeed_server.store.level import file_name
from cellfeed_server.store.store import Store
from cellfeed_server.work import Work
from tests.server.sources.opened import matrix, open_dataset
from tests.server.sources.test_rewrites import overwrite
from tests.support import Server, assert_rows, labels, make_cells, whole

KINDS, CELLS = 4, 6


def part(kind):
    cells = make_cells(CELLS, genes=40 + kind % 2, seed=kind, density=0.3, flag=np.arange(CELLS) % 2 == 0)
    cells.obs["visits"] = pd.array([None, *range(1, CELLS)], "Int32")
    cells.obsm["pca"] = np.full((CELLS, 3), kind, np.float32)
    cells.layers["doubled"] = cells.X * 2
    cells.var["feature_types"] = ["Antibody Capture" if kind == 3 else "Gene Expression"] + ["Gene Expression"] * (
        cells.n_vars - 1
    )
    return cells


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """CSR, CSC, dense, and one with a feature left out and a category code out of range."""
    folder = tmp_path_factory.mktemp("originals")
    for kind in range(KINDS):
        saved = part(kind)
        saved.X = {1: saved.X.tocsc(), 2: saved.X.toarray()}.get(kind, saved.X)
        saved.write_h5ad(folder / f"{kind}.h5ad")
    with h5py.File(folder / "3.h5ad", "r+") as file:
        file["obs/donor/codes"][0] = 100
    return folder


@pytest.fixture
def folder(originals, tmp_path):
    (folder := tmp_path / "served").mkdir()
    for number in range(remembered.FEWEST_SOURCES + 1):
        shutil.copy(originals / f"{number % KINDS}.h5ad", folder / f"{number:02}.h5ad")
    return folder


@pytest.fixture
def opened(monkeypatch):
    """The names of the files that get opened."""
    names = []
    for module in (opening_module, remembered):
        monkeypatch.setattr(
            module, "opening", lambda spec, *rest: names.append(Path(spec.path).stem) or opening(spec, *rest)
        )
    return names


@pytest.fixture
def start(folder, tmp_path, opened):
    def start(cached=True, **options):
        opened.clear()
        disk = Disk(str(tmp_path / "cache"), 1 << 26) if cached else None
        store = stores.enter_context(closing(Store(1 << 26, disk, 1)))
        return open_dataset(store, paths=[str(folder)], **options)

    with ExitStack() as stores:
        yield start


def test_a_second_start_opens_nothing_and_has_the_same_dataset(start, opened):
    first, second = start(), start()
    for layer in first.layers:
        tracks = [dataset.matrix_track(dataset.layer(layer)) for dataset in (first, second)]
        assert tracks[0].paging == tracks[1].paging
        assert [segment.file for segment in tracks[0].segments] == [segment.file for segment in tracks[1].segments]
    second.check()
    assert opened == []
    assert first.fingerprint == second.fingerprint
    assert [member.version for member in first.members] == [member.version for member in second.members]
    assert describe(first) == describe(second)


def test_columns_and_their_findings_are_remembered_until_a_file_is_touched(start, opened, folder):
    def columns(dataset):
        joined = [dataset.column(name, None, Work()) for name in ("donor", "score", "flag", "visits")]
        return [column.digest for column in joined], [list(member.findings) for member in dataset.members]

    expected = columns(start())
    assert any("out of range" in one.cause for one in expected[1][3])
    assert columns(start()) == expected
    assert opened == []
    status = (path := folder / "00.h5ad").stat()
    with h5py.File(path, "r+") as file:
        file["obs/score"][2] = 7
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert start().column("score", None, Work()).values[2] == 7


def test_only_files_that_changed_are_opened_again(start, opened, folder, tmp_path):
    start()
    other = part(0)
    other.X.data += 1
    other.write_h5ad(tmp_path / "other.h5ad")
    overwrite(tmp_path / "other.h5ad", folder / "04.h5ad")
    shutil.copy(folder / "01.h5ad", folder / "06.h5ad")
    (folder / "07.h5ad").chmod(0o600)
    (folder / "08.h5ad").rename(folder / "99.h5ad")
    dataset = start()
    assert opened == ["04", "06", "07", "99"]
    np.testing.assert_array_equal(matrix(dataset.members[4]), other.X.toarray())
    assert dataset.fingerprint == start(cached=False).fingerprint == start().fingerprint
    assert opened == []


def test_a_file_rewritten_before_its_first_read_is_refused(start, folder, tmp_path):
    other = part(0)
    other.X.data += 1
    other.write_h5ad(tmp_path / "other.h5ad")
    start()
    dataset = start()
    overwrite(tmp_path / "other.h5ad", folder / "04.h5ad")
    for action in (dataset.check, lambda: dataset.matrix_track(dataset.layer("X")).read(4, np.array([4 * CELLS]))):
        with pytest.raises(DataError, match=r"04\.h5ad: it was changed or replaced"):
            action()


def test_records_that_are_damaged_or_of_other_code_or_options_are_ignored(start, opened, tmp_path, monkeypatch):
    fingerprint, count = start().fingerprint, len(opened)
    for number, path in enumerate((tmp_path / "cache").rglob("*.learnt")):
        data = path.read_bytes()
        path.write_bytes(data[: len(data) // 2] if number % 2 else data[:-1] + b"?")
    assert (start().fingerprint, len(opened)) == (fingerprint, count)
    monkeypatch.setattr(memo, "code_version", lambda: "another")
    assert (start().fingerprint, len(opened)) == (fingerprint, count)
    assert start(layer="doubled").fingerprint != fingerprint
    np.testing.assert_array_equal(matrix(start(layer="doubled").members[1]), part(1).X.toarray() * 2)
    assert opened == ["01"]


def test_a_remembering_server_serves_the_right_cells_with_the_same_findings(folder, tmp_path):
    parts = [part(number % KINDS)[:, int(number % KINDS == 3) :] for number in range(remembered.FEWEST_SOURCES + 1)]
    cells = anndata.concat(parts, join="outer", index_unique="-")
    with Server(folder, cache_dir=tmp_path / "cache") as server:
        server.kill()
        for first in (True, False):
            server.start()
            fields = {"obs": ["kind", "donor"], "obsm": ["pca"], "layers": ["doubled"]}
            with pytest.raises(cellfeed.Error, match=r"(?s)the same cells.*'donor' has category codes out of range"):
                whole(server.address, **fields)
            stream, batch = whole(server.address, allow=["same_cells", "damaged_data"], **fields)
            assert assert_rows([batch], cells[:, stream.genes].X.tocsr()) == [list(range(len(cells)))]
            assert (batch["layers"]["doubled"] != 2 * batch["X"]).nnz == 0
            assert labels(stream, batch, "kind") == cells.obs["kind"].tolist()
            np.testing.assert_array_equal(batch["obsm"]["pca"], cells.obsm["pca"])
            assert cellfeed.connect(server.address).var()["feature_types"].unique().to_pylist() == ["Gene Expression"]
            assert bool(server.counters()["source_bytes"]) == first
            server.kill()


def test_rows_give_way_before_what_was_learnt(tmp_path):
    disk, learnt, rows = Disk(str(tmp_path), 100_000), learnt_name("a", "1", ""), file_name("b", "1", "")
    disk.keep_learnt(learnt, b"x" * 100)
    disk.keep(rows, "x" * 50_000)
    for age, name in enumerate((learnt, rows)):
        os.utime(Path(disk.folder, name), (age, age))
    assert disk.room(100_000) > 90_000
    assert disk.recall_bytes(learnt) == b"x" * 100


def test_a_slow_opening_logs_its_progress(monkeypatch, caplog):
    with caplog.at_level(logging.INFO, "cellfeed"):
        server_module._logged("quick")(1, 2)
        monkeypatch.setattr(server_module, "_PROGRESS_SECONDS", 0)
        server_module._logged("slow")(3, 4)
    assert [(line.message, line.dataset, line.opened, line.sources) for line in caplog.records] == [
        ("opening", "slow", 3, 4)
    ]
