"""Bucketed shuffles, and what `audit` says of them."""

import json

import anndata
import numpy as np
import pytest
from scipy.stats import entropy

import cellfeed
from cellfeed import RemoteDataset, Shuffle
from tests.support import Server, flat, indices, public, run


def test_each_window_keeps_its_cells_in_runs_that_do_not_overlap(atlas):
    plain, bucketed = (
        np.array(flat(RemoteDataset(atlas.address, batch_size=100, order=order, layout="scipy", layer=None)))
        for order in (Shuffle(8, 320), Shuffle(8, 320, "depth", 32))
    )
    for start in range(0, atlas.n, 320):
        rows = bucketed[start : start + 320]
        assert sorted(rows) == sorted(plain[start : start + 320])
        runs = np.split(atlas.cells.obs["depth"].to_numpy()[rows], range(32, len(rows), 32))
        edges = np.ravel(sorted((values.min(), values.max()) for values in runs))
        assert (np.diff(edges) >= 0).all()
        assert len(runs) < 5 or [values.min() for values in runs] != edges[::2].tolist(), "the runs are shuffled"
    with pytest.raises(cellfeed.Error, match="up to the window of 16"):
        RemoteDataset(atlas.address, batch_size=8, order=Shuffle(4, 16, "depth"))


def test_real_cells_need_under_a_tenth_of_padding_and_audit_agrees():
    path = public("counts_scp1884.h5ad")
    lengths = np.asarray((anndata.read_h5ad(path).X != 0).sum(1)).ravel()
    with Server(path) as server:
        order = Shuffle(bucket_by="feed_detected", bucket_size=32)
        batches = indices(RemoteDataset(server.address, batch_size=32, order=order, layout="scipy"))
        unbucketed = indices(RemoteDataset(server.address, batch_size=32, layout="scipy"))
        options = "--bucket-by", "feed_detected", "--bucket-size", 32, "--batch-size", 32, "--label", "donor_id"
        found = json.loads(run("audit", server.address, *options, "--json").stdout)
        assert "without buckets" in run("audit", server.address, *options).stdout
    padding = 1 - lengths.sum() / sum(len(rows) * lengths[rows].max() for rows in batches)
    assert (
        found["padding"]["streamed"] == pytest.approx(padding) and padding < 0.1 < found["padding"]["without buckets"]
    )
    donors = anndata.read_h5ad(path).obs["donor_id"]
    for key, drawn in (("entropy", batches), ("entropy_without_buckets", unbucketed)):
        bits = [entropy(donors.iloc[rows].value_counts(), base=2) for rows in drawn if len(rows) == 32]
        assert found["labels"]["donor_id"][key] == pytest.approx(np.mean(bits))
