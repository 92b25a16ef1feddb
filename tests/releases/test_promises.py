"""Programs keep working, and stored data keeps opening: each release, from git history, beside today's code."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from cellfeed import RemoteDataset, Text
from tests.releases.trees import RELEASES, importing, unpacked
from tests.server.sources.writers import write
from tests.support import ROOT, Server, assert_rows, counts, make_cells, whole

pytestmark = [pytest.mark.xdist_group("releases"), pytest.mark.timeout(900)]
PROGRAM = Path(__file__).with_name("program.py")
FORMATS = ("h5ad-gzip", "h5ad-csc", "h5ad-dense", "zarr2", "soma")
CONFIG = """version = 1
[server]
memory = "256MiB"
threads = 2

[datasets.cells]
paths = ["a.h5ad"]
manifest = "manifest.csv"
join = "union"
obs_file = "calls.csv"
obs_key = "cell"
skip_bad = true
gene_key = "_index"

[[datasets.cells.sources]]
path = "c.h5ad"
id = "third"
layer = "spliced"
"""


def annotated(n, seed, genes=40):
    random = np.random.default_rng([seed, 3])
    cells = make_cells(
        n,
        genes=genes,
        seed=seed,
        density=0.3,
        dose=random.choice(np.float32([0.1, 0.5, 3, 10]), n),
        age=pd.array(np.where(random.random(n) < 0.2, None, random.integers(1, 90, n)), "Int64"),
        dna=["".join(random.choice(list("ACGT"), size)) for size in random.integers(8, 20, n)],
    )
    cells.layers["spliced"], cells.obsm["pca"] = counts(n, genes, seed + 10, 0.2), random.random((n, 3))
    return cells


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    parts = annotated(90, 0), annotated(60, 1, genes=35), annotated(30, 2)
    for name, part in zip("abc", parts, strict=True):
        part.write_h5ad(folder / f"{name}.h5ad", compression="gzip" if name == "b" else None)
    (folder / "manifest.csv").write_text("path,id\nb.h5ad,second\n")
    names = [name for part in parts for name in part.obs_names]
    (folder / "calls.csv").write_text("cell;call\n" + "".join(f"{name};{i % 5},5\n" for i, name in enumerate(names)))
    (folder / "cellfeed.toml").write_text(CONFIG)
    return folder / "cellfeed.toml"


def program(tree, *arguments):
    command = [sys.executable, "-P", PROGRAM, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **importing(tree)})
    assert result.returncode == 0, result.stderr[-3000:]
    printed = json.loads(result.stdout)
    assert Path(printed["client"]).is_relative_to(tree)
    return printed["result"]


@pytest.fixture(scope="module", params=RELEASES)
def release(request, config):
    """A release's code and server, and what its client saw of that server."""
    tree = unpacked(request.param, request.config.cache.mkdir("releases"))
    with Server(config=config, env=importing(tree)) as server:
        yield SimpleNamespace(tree=tree, address=server.address, saw=program(tree, "run", server.address))


@pytest.fixture(scope="module")
def today(config):
    with Server(config=config) as server:
        yield SimpleNamespace(tree=ROOT, address=server.address)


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


@pytest.mark.parametrize("pair", ["old client, new server", "new client, old server", "both new", "mixed replicas"])
def test_a_released_program_gets_the_same_results(release, today, pair):
    client, *servers = {
        "old client, new server": (release, today),
        "new client, old server": (today, release),
        "both new": (today, today),
        "mixed replicas": (today, today, release),
    }[pair]
    assert_keeps(program(client.tree, "run", *(server.address for server in servers)), release.saw)


def test_released_states_and_provenance_records_open(release, today, tmp_path):
    (tmp_path / "stored.json").write_text(json.dumps(release.saw["stored"]))
    then, now = (program(side.tree, "resume", tmp_path / "stored.json", side.address) for side in (release, today))
    assert_keeps(now, then)
    for name, unbroken in release.saw["streams"].items():
        assert unbroken["rest"]
        assert_keeps(now[name]["rest"], unbroken["rest"], name)


def test_no_released_name_argument_flag_or_field_is_gone(release):
    assert set(program(release.tree, "surface")) - set(program(ROOT, "surface")) == set()


def test_a_released_disk_cache_serves_without_the_sources_being_read(release, tmp_path):
    cells = annotated(300, 4)
    datasets = {kind: {"sources": [write(kind, cells, tmp_path / kind)]} for kind in FORMATS}
    fields = {"layers": ["spliced"], "obsm": ["pca"], "obs": ["feed_name", Text("dna")]}
    with Server(datasets=datasets, cache_dir=tmp_path / "cache", env=importing(release.tree)) as old:
        for kind in FORMATS:
            whole(old.address, kind, **fields)
        assert old.counters()["source_bytes"] > 0
    for memory in ("1MiB", "1GiB"):
        with Server(datasets=datasets, cache_dir=tmp_path / "cache", memory=memory) as new:
            for kind in FORMATS:
                assert len(assert_rows(RemoteDataset(new.address, kind, batch_size=50, layout="scipy"), cells.X)) == 6
                _, batch = whole(new.address, kind, **fields)
                assert (batch["layers"]["spliced"] != cells.layers["spliced"]).nnz == 0
                np.testing.assert_array_equal(batch["obsm"]["pca"], cells.obsm["pca"])
                assert batch["obs"] == {"feed_name": list(cells.obs_names), "dna": list(cells.obs["dna"])}
            counters = new.counters()
            assert counters["source_bytes"] == counters["misses"] == counters["disk_cache_faults"] == 0
