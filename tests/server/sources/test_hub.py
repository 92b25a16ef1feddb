"""Datasets on the Hugging Face Hub, as `tests.hub` imitates it."""

import anndata
import numpy as np
import pytest

import cellfeed
from cellfeed_proto.errors import DataError
from cellfeed_server.config.options import SourceSpec
from cellfeed_server.sources.discovery.discover import expand
from tests.hub import ROOT, HubServer
from tests.server.sources import parquet_writers as parquet
from tests.server.sources.gene_major_writers import write_market
from tests.server.sources.opened import matrix, opened
from tests.server.sources.writers import write
from tests.support import Server, assert_rows, make_cells, whole

TOKEN = "hf_not-to-be-shown"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with HubServer(tmp_path / "blobs") as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        yield server


def shuffled(server, dataset=None):
    order = cellfeed.Shuffle(4, 512)
    return cellfeed.RemoteDataset(server.address, dataset, batch_size=64, order=order, layout="scipy", obs=["kind"])


@pytest.mark.parametrize("files", [40, pytest.param(3_388, marks=[pytest.mark.slow, pytest.mark.timeout(900)])])
def test_an_atlas_streams_as_its_download_does_and_a_limit_only_delays_it(hub, tmp_path, monkeypatch, files):
    cells = make_cells(3 * files, density=0.5)
    folder = parquet.write_tahoe(tmp_path / "atlas", [cells[start : start + 3] for start in range(0, len(cells), 3)])
    hub.commit(folder)
    hub.token, hub.limit = TOKEN, files * 3_000 // 3_388
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    with Server(folder) as local, Server(ROOT, cache_dir=tmp_path / "cache") as server:
        expected = assert_rows(shuffled(local), cells.X)
        assert assert_rows(shuffled(server), cells.X) == expected
        ours, theirs = (cellfeed.connect(one.address).describe() for one in (server, local))
        assert (ours["name"], ours["fingerprint"]) == (theirs["name"], theirs["fingerprint"])
        assert hub.refusals and not hub.sent_while_told_to_wait
        assert len(hub.resolved) == len(set(hub.resolved)) > files
        assert hub.logins_at_store == {None} and TOKEN not in server.log + str(ours)

        server.kill()
        hub.resolved.clear()
        hub.store.requests.clear()
        server.start()
        assert assert_rows(shuffled(server), cells.X) == expected
        assert len(hub.resolved) <= 2  # One footer, which shows that the shards hold cells, and the table of genes.
        assert len(hub.store.requests) <= 4


def test_files_folders_globs_and_revisions(hub, tmp_path):
    folder, parts = tmp_path / "repository", [make_cells(20, seed=seed) for seed in range(3)]
    write_market(folder / "b" / "sample one", parts[1])
    write("zarr3-sharded", parts[2], folder / "c.zarr")
    parts[0].write_h5ad(folder / "a.h5ad")
    (folder / "README.md").write_text("Cells.")
    first = hub.commit(folder, "refs/pr/7")
    parts[1].write_h5ad(folder / "a.h5ad")
    hub.commit(folder)

    def found(end):
        return [spec.path.removeprefix(f"{ROOT}/") for spec in expand(SourceSpec(path=ROOT + end))]

    assert found("") == found("/") == ["a.h5ad", "b/sample one/matrix.mtx.gz", "c.zarr"]
    assert found("/**/*.mtx.gz") == found("/?/sample*") == found("/b") == found("")[1:2]
    for path, part in zip(found(""), [parts[1], *parts[1:]], strict=True):
        np.testing.assert_array_equal(matrix(opened(f"{ROOT}/{path}")), part.X.toarray())
    for revision in (first, "refs/pr/7", "refs%2Fpr%2F7"):
        np.testing.assert_array_equal(matrix(opened(f"{ROOT}@{revision}/a.h5ad")), parts[0].X.toarray())
    causes = {
        f"{ROOT}/d.h5ad": "no such file is in commit",
        f"{ROOT}@v9/a.h5ad": "no dataset lab/atlas at revision 'v9'",
        "hf://datasets/lab/other/a.h5ad": "401.*check its name",
        "hf://lab/atlas/a.h5ad": "write hf://datasets/OWNER/NAME",
    }
    for path, cause in causes.items():
        with pytest.raises(DataError, match=cause):
            opened(path)


def test_a_server_keeps_to_its_commit_until_a_reload_and_outlasts_a_signature(hub, tmp_path):
    (folder := tmp_path / "repository").mkdir()
    parts = [make_cells(3_000, 2_000, seed) for seed in range(3)]
    for name, part in zip("ab", parts, strict=False):
        part.write_h5ad(folder / f"{name}.h5ad")
    hub.commit(folder)
    with Server(ROOT) as server:
        parts[2].write_h5ad(folder / "b.h5ad")
        hub.commit(folder)
        hub.signature = "second"
        assert_rows([whole(server.address)[1]], anndata.concat(parts[:2]).X)
        assert sorted(hub.resolved) == ["a.h5ad", "a.h5ad", "b.h5ad", "b.h5ad"]
        server.reload()
        assert_rows([whole(server.address)[1]], anndata.concat(parts[::2]).X)


def test_gated_data_needs_a_login_and_takes_the_saved_one(hub, tmp_path):
    (folder := tmp_path / "repository").mkdir()
    (cells := make_cells(20)).write_h5ad(folder / "a.h5ad")
    hub.commit(folder)
    hub.token = TOKEN
    with pytest.raises(DataError, match=r"a\.h5ad: its server answered 401.*accept its terms.*HF_TOKEN"):
        opened(f"{ROOT}/a.h5ad")
    (tmp_path / "home").mkdir()
    (tmp_path / "home/token").write_text(f"{TOKEN}\n")
    with Server(ROOT, env={}) as server:
        assert_rows([whole(server.address)[1]], cells.X)
    assert hub.logins_at_store == {None}
