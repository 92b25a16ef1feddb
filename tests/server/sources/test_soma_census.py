"""A store laid out as the CELLxGENE Census is, and a shuffle that suits its tiles."""

import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import sparse

import cellfeed
from cellfeed import RemoteDataset, Shuffle
from cellfeed_server.sources.formats.tiledb.tiled import Snapshot
from tests.server.sources.census import write_census
from tests.server.sources.opened import opened
from tests.support import Server, assert_rows, counts, indices, run, told

pytestmark = pytest.mark.xdist_group("census")
CELLS, GENES, TILE = 150_001, 400, 512


@pytest.fixture(scope="module")
def census(tmp_path_factory):
    pytest.importorskip("tiledbsoma")
    root, x = tmp_path_factory.mktemp("census") / "soma", counts(CELLS, GENES, 0, 0.2)
    measured = np.random.default_rng(0).random((3, GENES)) < 0.7
    human = write_census(root, x, np.arange(CELLS) * 3 // CELLS, measured, TILE)
    with Server(human, memory=2 * x.nnz // 10) as server:
        yield SimpleNamespace(root=root, human=human, x=x, measured=measured, server=server, address=server.address)


def stream(census, **options):
    options = {"order": Shuffle("auto"), "allow": ["census_duplicates"], **options}
    return RemoteDataset(census.address, batch_size=4_096, layout="scipy", **options)


def test_the_root_names_its_organisms(census):
    result = run("inspect", census.root)
    assert result.returncode and "census_data/homo_sapiens" in result.stderr and "mus_musculus" in result.stderr


@pytest.mark.parametrize("where", [None, "is_primary_data == True"])
def test_auto_reads_each_tile_about_once_from_a_store_ten_times_the_memory(census, where):
    one_pass = sum(file.stat().st_size for file in (census.human / "ms/RNA/X/raw").rglob("*") if file.is_file())
    before = census.server.counters()["source_bytes"]
    seen = np.concatenate(assert_rows(stream(census, where=where), census.x))
    assert sorted(seen) == [row for row in range(CELLS) if row % 3 or not where]
    assert census.server.counters()["source_bytes"] - before < (1.25 if where else 1.2) * one_pass
    assert census.server.counters()["scratch_bytes"] == 0


def test_states_and_provenance_hold_the_numbers_chosen(census):
    auto = stream(census)
    order = auto.state_dict()["order"]
    assert order["block_size"] == TILE and order["window"] % TILE == 0 and order["window"] <= CELLS / 32
    assert auto.provenance()["options"]["order"] == order
    fixed = stream(census, order=Shuffle(order["block_size"], order["window"]), layer="raw")
    fixed.load_state_dict(auto.state_dict(steps_done=35))
    assert indices(fixed) == [auto.batch_at(0, step)["index"].tolist() for step in (35, 36)]
    assert stream(census, order=Shuffle("auto", 2_048)).state_dict()["order"] == {**order, "window": 2_048}


def test_the_default_shuffle_warns_with_no_scratch_and_audit_shows_what_auto_chooses(census):
    with told():
        stream(census, order=Shuffle())
    with (
        Server(census.human, memory=2 * census.x.nnz // 10, scratch_size=0) as server,
        pytest.warns(cellfeed.Warning, match=r'times over.*Shuffle\("auto"\)'),
    ):
        stream(server, order=Shuffle())
    found = json.loads(run("audit", census.address, "--block-size", "auto", "--json").stdout)
    assert f"block_size={TILE}," in found["order"] and found["labels"]["dataset_id"]["entropy_ratio"] < 0.99


def test_presence_follows_the_genes_asked_for(census):
    whole, few = stream(census), stream(census, genes=["ENSG00301", "absent", "ENSG00007"], unknown_genes="zero")
    assert list(whole.presence) == ["study-9", "study-8", "study-7"]
    np.testing.assert_array_equal(np.stack(list(whole.presence.values())), census.measured)
    np.testing.assert_array_equal(np.stack(list(few.presence.values())), census.measured[:, [301, 0, 7]] & [1, 0, 1])


def test_other_data_has_no_presence_and_keeps_small_blocks(atlas):
    cells = RemoteDataset(atlas.address, batch_size=64, order=Shuffle("auto"), layer=None)
    assert cells.state_dict()["order"] == {"kind": "Shuffle", **vars(cellfeed.Shuffle(64, 65_536))}
    with pytest.raises(cellfeed.Error, match="no source has a Census's presence matrix"):
        _ = RemoteDataset(atlas.address, batch_size=64).presence


def test_a_store_with_the_census_s_share_of_tiles_is_read_on_four_threads_with_no_reopening(tmp_path, monkeypatch):
    pytest.importorskip("tiledbsoma")
    tiles, x = 100_000, counts(8_000, 500)
    budget = (2 << 30) * tiles // (160_000_000 * 2_000 // 65_536)
    path = write_census(tmp_path / "soma", x, np.zeros(8_000, int), np.ones((1, 500), bool), 256, x.nnz // tiles)
    failures = []
    monkeypatch.setattr(Snapshot, "check", lambda snapshot: failures.append(snapshot))  # It precedes each reopening.
    stored = opened(path, tiledb_config={"sm.mem.total_budget": str(budget)}).layers["raw"].matrix
    with ThreadPoolExecutor(4) as pool:
        blocks = list(pool.map(stored.read, np.arange(8_000).reshape(-1, 250)))
    assert not failures
    assert (sparse.vstack([sparse.csr_matrix(block[::-1], (250, 500)) for block in blocks]) != x).nnz == 0
