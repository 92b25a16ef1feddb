from contextlib import closing
from pathlib import Path

import anndata
import pytest

import cellfeed
from cellfeed_server.catalog import openers
from cellfeed_server.catalog import opening as opening_module
from cellfeed_server.config.options import SourceSpec
from cellfeed_server.sources.discovery.discover import opening
from cellfeed_server.store.store import Store
from tests.support import Server, assert_rows, labels, make_cells, whole


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Enough files for a helper process, as links to a few: CSR, CSC and dense, on two gene lists."""
    folder, parts = tmp_path_factory.mktemp("many"), []
    for number in range(2 * openers.FILES_A_PROCESS):
        path, kind = folder / f"{number:03}.h5ad", number % 5
        if number > kind:
            path.hardlink_to(folder / f"{kind:03}.h5ad")
            parts.append(parts[kind])
            continue
        parts.append(make_cells(6, genes=40 + kind % 2, seed=kind, density=0.3))
        saved = parts[-1].copy()
        saved.X = {1: saved.X.tocsc(), 2: saved.X.toarray()}.get(kind, saved.X)
        saved.write_h5ad(path, compression="gzip")
    return folder, anndata.concat(parts, join="outer", index_unique="-")


def test_files_opened_by_helpers_serve_the_right_cells(files, tmp_path):
    folder, cells = files
    with Server(datasets={"d": {"paths": [folder], "join": "union"}}, cache_dir=tmp_path) as server:
        stream, batch = whole(server.address, obs=["kind"], allow=["same_cells"])
    assert assert_rows([batch], cells[:, stream.genes].X.tocsr()) == [list(range(len(cells)))]
    assert labels(stream, batch, "kind") == cells.obs["kind"].tolist()


def test_a_helper_takes_its_share_and_leaves_errors_to_the_server(files, tmp_path, monkeypatch):
    (tmp_path / "bad.h5ad").write_text("not HDF5")
    paths, here = [*sorted(files[0].iterdir())[:11], tmp_path / "bad.h5ad"], []
    monkeypatch.setattr(openers, "FILES_A_PROCESS", 6)
    monkeypatch.setattr(openers, "CORES", 2)
    monkeypatch.setattr(openers, "_FILES_A_TASK", 1)
    monkeypatch.setattr(
        opening_module, "opening", lambda spec, notes: here.append(Path(spec.path).stem) or opening(spec, notes)
    )
    with closing(Store(2 << 30)) as store:
        specs = [SourceSpec(path=str(path)) for path in paths]
        *records, error = dict(openers.open_records(specs, store)).values()
    assert here == ["000", "002", "004", "006", "008", "010", "bad"]
    assert isinstance(error, cellfeed.Error) and "bad.h5ad" in str(error)
    assert len({id(record.matrices["layer", "X"].genes) for record in records}) == 2
