"""Saved states depend on these sequences and hashes. They must never change within a format version."""

import json
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from cellfeed import Controls, GeneTokens, Grouped, RemoteDataset, Sequential, Shuffle, Split, Weighted
from tests.support import Server, flat

STORED = Path(__file__).with_name("pinned_v1.json")
STREAMS = {
    "shuffle": {"order": Shuffle(4, 16)},
    "uniform": {"order": Shuffle(1), "where": "n > 0", "seed": 7},
    "listed": {"order": Sequential(), "rows": [30, 2, 17, 5, 9, 40, 1, 3, 22, 4]},
    "split by cell": {"split": Split("a", {"a": 0.5, "b": 0.5}, "feed_cell")},
    "split by group": {"split": Split("b", {"a": 0.5, "b": 0.5}, "n", seed=1)},
    "balanced": {"order": Weighted("kind")},
    "weighted": {"order": Weighted(weights="n", cells=20)},
    "grouped": {"order": Grouped("kind", 4, Controls("n < 3", "kind"))},
    "tokens": {"preprocess": [GeneTokens(list("abcdef"), max_length=2, keep="random", bins=9)]},
}


def serve(folder):
    rows = np.arange(45)
    obs = pd.DataFrame({"kind": np.array(["x", "y", "z"])[rows**2 % 5 % 3], "n": rows % 7}, [f"cell{i}" for i in rows])
    x = sparse.csr_matrix(np.float32((rows[:, None] + np.arange(6) ** 2) % 4))
    anndata.AnnData(x, obs=obs, var=pd.DataFrame(index=list("abcdef"))).write_h5ad(folder / "pinned.h5ad")
    return Server(folder)


def outcome(batches):
    batches = list(batches)
    found = {"rows": flat(batches), "controls": flat(batch["controls"] for batch in batches if "controls" in batch)}
    return found | {
        key: [x for batch in batches if key in batch for x in batch[key].ravel().tolist()]
        for key in ("gene_ids", "values")
    }


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("pinned")) as server:
        yield server.address


@pytest.mark.parametrize("name", STREAMS)
def test_a_version_1_state_resumes_to_the_same_cells(address, name):
    stored, cells = (
        json.loads(STORED.read_text())[name],
        RemoteDataset(address, batch_size=4, layout="scipy", **STREAMS[name]),
    )
    cells.load_state_dict(stored["state"])
    assert outcome(cells) == stored["rest"]
