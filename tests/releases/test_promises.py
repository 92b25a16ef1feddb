"""Programs keep working, and stored data keeps opening: each release, from git history, beside today's code."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import cellfeed
from cellfeed import RemoteDataset, Split, Text
from tests.releases.lab import MANY, annotated, write_lab
from tests.releases.program import HALVES, as_if_alone, first_streams, read, second_streams, stream, taken
from tests.releases.trees import RELEASES, importing, unpacked
from tests.server.sources.gene_major_writers import write_loom
from tests.server.sources.test_rewrites import UNSAMPLED, edit_unseen, large_cells
from tests.server.sources.writers import write
from tests.support import ROOT, Server, assert_rows, flat, whole
from tests.web import WebServer

pytestmark = [pytest.mark.xdist_group("releases"), pytest.mark.timeout(900)]
PROGRAM = Path(__file__).with_name("program.py")
FORMATS = ("h5ad-gzip", "h5ad-csc", "h5ad-dense", "zarr2", "soma")
SINCE_THE_SECOND = pytest.mark.parametrize("commit", RELEASES[1:], indirect=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_lab(folder := tmp_path_factory.mktemp("released"))
    return folder


@pytest.fixture(scope="module", params=RELEASES)
def commit(request):
    return request.param


@pytest.fixture(scope="module")
def tree(commit, request):
    return unpacked(commit, request.config.cache.mkdir("releases"))


def program(tree, *arguments):
    command = [sys.executable, "-P", PROGRAM, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **importing(tree)})
    assert result.returncode == 0, result.stderr[-3000:]
    printed = json.loads(result.stdout)
    assert Path(printed["client"]).is_relative_to(tree)
    return printed["result"]


@pytest.fixture(scope="module")
def release(commit, tree, folder, tmp_path_factory):
    """What a release's client saw of that release's server, what it stored, and what it made of that again."""
    file = tmp_path_factory.mktemp("stored") / "stored.json"
    with Server(config=folder / f"{commit}.toml", env=importing(tree)) as server:
        saw = program(tree, "run", commit, server.address)
        stored = saw.pop("stored")
        file.write_text(json.dumps(stored))
        resumed = program(tree, "resume", commit, server.address, file)
    return SimpleNamespace(saw=saw, stored=stored, file=file, resumed=resumed)


@pytest.fixture(scope="module")
def today(commit, folder):
    """The address of today's server, on the release's config file."""
    with Server(config=folder / f"{commit}.toml") as server:
        yield server.address


def assert_keeps(new, old, where="the result"):
    """A later release may add keys, and nothing else."""
    if isinstance(old, dict):
        for key in old:
            assert key in new, f"{where} has lost {key!r}"
            assert_keeps(new[key], old[key], f"{where}[{key!r}]")
    elif isinstance(old, list) and isinstance(new, list):
        assert len(new) == len(old), where
        for place, pair in enumerate(zip(new, old, strict=True)):
            assert_keeps(*pair, f"{where}[{place}]")
    else:
        assert new == old or (new != new and old != old), where


def test_a_released_program_gets_the_same_results_after_the_upgrade_steps(commit, release, today):
    assert_keeps(program(ROOT, "run", commit, today), release.saw)


def test_released_states_and_provenance_records_open(commit, release, today):
    resumed = program(ROOT, "resume", commit, today, release.file)
    assert_keeps(resumed, release.resumed)
    for name, unbroken in release.saw["streams"].items():
        assert unbroken["rest"], name
        assert_keeps(resumed[name]["rest"], unbroken["rest"], name)


def test_a_released_state_resumes_on_its_own_sources_after_growth(release, today):
    """The first release's states list no sources."""
    name = "before growth"
    state = release.stored[name]["state"]
    sources = state.get("sources", as_if_alone(["old/a.h5ad", "b.h5ad"]))
    cells = stream(today, {**first_streams()[name], "dataset": "grown", "sources": sources})
    cells.load_state_dict(state)
    assert_keeps(taken(cells), release.saw["streams"][name]["rest"])
    assert cells.categories == release.saw["streams"][name]["categories"]


@SINCE_THE_SECOND
@pytest.mark.parametrize("name", ["some sources", "a split of some sources", "a namesake"])
def test_a_released_state_of_listed_sources_resumes_with_its_own_and_is_told_so(release, today, name):
    options, state = second_streams()[name], release.stored[name]["state"]
    with pytest.raises(cellfeed.Error, match=r'create it with sources=state\["sources"\]'):
        stream(today, {**options, "sources": list(options["sources"])}).load_state_dict(state)
    cells = stream(today, {**options, "sources": state["sources"]})
    cells.load_state_dict(state)
    assert cells.state_dict()["sources"] == state["sources"]
    assert_keeps(taken(cells), release.saw["streams"][name]["rest"])


@SINCE_THE_SECOND
def test_a_released_record_refuses_a_split_that_other_ids_have_moved(release, today):
    state, record = (release.stored["before growth"][kind] for kind in ("state", "record"))

    def held_out(dataset, **options):
        split = Split("b", HALVES, "feed_cell")
        return flat(RemoteDataset.from_provenance(today, record, dataset, split=split, **options))

    trained = flat(stream(today, first_streams()["before growth"]))
    assert sorted(trained + held_out("young")) == list(range(150))
    for dataset in ("by_path", "grown"):
        with pytest.raises(cellfeed.Error, match=r'(?s)rests on source ids.*ids = "name".*other_split'):
            held_out(dataset)
        assert held_out(dataset, sources=state["sources"]) == held_out("young")


def assert_a_moved_split_is_refused(release, address, **changes):
    options = first_streams()["before growth"] | {"obs": ["feed_name"]}
    trained, moved = stream(address, options), stream(address, options | changes)
    names = [{name for batch in cells for name in batch["obs"]["feed_name"]} for cells in (trained, moved)]
    assert names[0] - names[1]
    with pytest.raises(cellfeed.Error, match="the state is from another stream"):
        moved.load_state_dict(release.stored["before growth"]["state"])


@pytest.mark.parametrize(
    "changes", [{"dataset": "grown"}, {"split": Split("a", HALVES, "feed_name")}], ids=["a namesake", "another rule"]
)
def test_a_released_state_refuses_a_split_that_has_moved(release, today, changes):
    assert_a_moved_split_is_refused(release, today, **changes)


@SINCE_THE_SECOND
def test_a_released_state_refuses_a_split_that_other_ids_have_moved(release, today):
    assert_a_moved_split_is_refused(release, today, dataset="by_path")


def test_no_released_name_argument_or_flag_is_gone(tree):
    assert set(program(tree, "surface")) - set(program(ROOT, "surface")) == set()


def assert_nothing_was_read(server):
    counters = server.counters()
    assert counters["source_bytes"] == counters["misses"] == counters["disk_cache_faults"] == 0


def test_a_released_disk_cache_serves_without_the_sources_being_read(tree, tmp_path):
    cells = annotated(300, 4)
    datasets = {kind: {"sources": [write(kind, cells, tmp_path / kind)]} for kind in FORMATS}
    fields = {"layers": ["spliced"], "obsm": ["pca"]}
    with Server(datasets=datasets, cache_dir=tmp_path / "cache", env=importing(tree)) as old:
        program(tree, "read", old.address, json.dumps(dict.fromkeys(FORMATS, fields | {"texts": ["feed_name", "dna"]})))
    for memory in ("1MiB", "1GiB"):
        with Server(datasets=datasets, cache_dir=tmp_path / "cache", memory=memory) as new:
            for kind in FORMATS:
                assert len(assert_rows(RemoteDataset(new.address, kind, batch_size=50, layout="scipy"), cells.X)) == 6
                _, batch = whole(new.address, kind, obs=["feed_name", Text("dna")], **fields)
                assert (batch["layers"]["spliced"] != cells.layers["spliced"]).nnz == 0
                np.testing.assert_array_equal(batch["obsm"]["pca"], cells.obsm["pca"])
                assert batch["obs"] == {"feed_name": list(cells.obs_names), "dna": list(cells.obs["dna"])}
            assert_nothing_was_read(new)


def test_a_released_disk_cache_gives_no_rows_of_a_file_that_was_edited_since(tree, tmp_path):
    """The release is started again after the edit of one file, and keeps its old rows."""
    files = {name: large_cells() for name in ("seen", "unseen")}
    datasets = {name: {"sources": [write("h5ad", cells, tmp_path / name)]} for name, cells in files.items()}
    with Server(datasets=datasets, cache_dir=tmp_path / "cache", env=importing(tree)) as old:
        for name in files:
            warm = [sys.executable, "-P", "-m", "cellfeed", "warm", old.address, name]
            subprocess.run(warm, env={**os.environ, **importing(tree)}, capture_output=True, check=True)
        old.kill()
        edit_unseen(tmp_path / "seen", files["seen"], UNSAMPLED)
        old.start()
    edit_unseen(tmp_path / "unseen", files["unseen"], UNSAMPLED)
    with Server(datasets=datasets, cache_dir=tmp_path / "cache") as new:
        for name, cells in files.items():
            assert_rows([whole(new.address, name)[1]], cells.X)


@SINCE_THE_SECOND
def test_a_released_disk_cache_serves_many_sources_modalities_and_urls(commit, tree, folder, tmp_path):
    queries = {
        "many": {"obs": ["donor"]},
        "mudata": {"modalities": ["prot"]},
        "tenx": {"modalities": ["Antibody Capture"]},
        "harmonised": {"obs": ["cell_type"]},
        "loom": {},
        "web": {},
    }
    write_loom(tmp_path / "a.loom", annotated(40, 5))
    config = Path(shutil.copy(folder / f"{commit}.toml", folder / f"cached-{commit}.toml"))
    released = config.read_text() + f'[datasets.loom]\npaths = ["{tmp_path}/a.loom"]\n[datasets.web]\n'
    with WebServer(folder) as web:
        config.write_text(released + f'paths = ["{web.url}/a.h5ad", "{web.url}/b.h5ad?Expires=1&Signature=first"]')
        with Server(config=config, cache_dir=tmp_path / "cache", env=importing(tree)) as old:
            expected = program(tree, "read", old.address, json.dumps(queries))
        assert len(list((tmp_path / "cache").rglob("*.learnt"))) > MANY
        config.write_text(config.read_text().replace("Expires=1&Signature=first", "Expires=2&Signature=second"))
        for _ in ("it opens the files", "it remembers them"):
            with Server(config=config, cache_dir=tmp_path / "cache") as new:
                assert_keeps(read(new.address, json.dumps(queries)), expected)
                assert_nothing_was_read(new)
