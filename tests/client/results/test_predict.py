"""predict writes each selected cell once, on any ranks, and through stops."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from cellfeed import (
    Batches,
    Controls,
    GeneTokens,
    Grouped,
    Log1p,
    Map,
    Split,
    Weighted,
    predict,
)
from tests.client.results.support import HALVES, WEIGHTS, contents, embed, never, stream
from tests.support import Server, eventually, fails, flat, run, whole, write_files

PROGRAM = """
import cellfeed, numpy as np, os, sys, time
address, path, limit = sys.argv[1:]
weights, seen = np.random.default_rng(0).integers(-3, 4, (60, 8)).astype(np.float32), []
def embed(batch):
    seen.extend(batch["index"])
    if len(seen) > int(limit):
        print("stalled", flush=True), time.sleep(600)
    return {"z": batch["X"] @ weights, "depth_of_batch": np.full(len(batch["index"]), batch["X"].sum())}
cellfeed.predict(cellfeed.RemoteDataset(address, batch_size=500, layout="scipy"), embed, path)
print(len(seen))
"""


def test_two_ranks_are_killed_and_three_finish(tmp_path):
    cells = write_files(tmp_path / "data", [120_000, 80_000], density=0.03)

    def start(world, path, limit=10**9):
        command = [sys.executable, "-c", PROGRAM, server.address, path, str(limit)]
        envs = ({**os.environ, "RANK": str(rank), "WORLD_SIZE": str(world)} for rank in range(world))
        return [subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) for env in envs]

    with Server(tmp_path / "data") as server:
        for rank in start(2, out := tmp_path / "out", 55_000):
            with rank:
                assert rank.stdout.readline() == "stalled\n"
                eventually(lambda: len(list(out.glob("part-*"))) == 8)
                rank.kill()
        kept = sum(len(pd.read_parquet(part)) for part in out.glob("part-*"))
        assert kept == 100_000
        with pytest.raises(pa.ArrowInvalid, match="UNFINISHED"):
            pd.read_parquet(out)
        assert "unfinished, and lacks" in run("inspect", tmp_path / "data", "--obs-file", out).stderr
        done = [int(rank.communicate()[0]) for rank in (*start(3, out), *start(1, tmp_path / "unbroken"))]
        assert sum(done[:3]) == 200_000 - kept and min(done) > 0
        assert predict(stream(server.address), never, out)
    found, unbroken = pd.read_parquet(out), pd.read_parquet(tmp_path / "unbroken")
    pd.testing.assert_frame_equal(found, unbroken)
    assert list(found) == ["feed_source", "feed_name", "z", "depth_of_batch"]
    assert found["feed_name"].tolist() == cells.obs_names.tolist() and found.index.tolist() == list(range(200_000))
    assert found["feed_source"].tolist() == ["part0.h5ad"] * 120_000 + ["part1.h5ad"] * 80_000
    np.testing.assert_array_equal(np.stack(found["z"]), cells.X @ WEIGHTS)
    assert not [name for name in os.listdir(out) if not name.startswith(("part-", "_cellfeed"))]


def test_thirty_ranks_at_once(made, tmp_path):
    ranks = [stream(made.address, rank=rank, world_size=30) for rank in range(30)]
    with ThreadPoolExecutor(30) as pool:
        assert any(list(pool.map(lambda rank: predict(rank, embed, tmp_path), ranks)))
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path), pd.read_parquet(made.out))


@pytest.mark.parametrize(
    "order", [{"order": Weighted("kind"), "repeat": True}, {"order": Batches([]), "batch_size": None}]
)
def test_each_selected_cell_comes_once_whatever_the_order_and_the_form(made, tmp_path, order):
    selection = {"where": "feed_total > 5", "split": Split("val", HALVES, "donor"), "sources": ["part2.h5ad"]}
    steps = [Log1p(), Map(lambda batch, seeds: (batch["X"], batch["obs"]["feed_name"]))]
    dataset = stream(made.address, **selection, **order, obs=["feed_name"], preprocess=steps, layout="dense")
    state, scale, reused = dataset.state_dict(), torch.ones((), requires_grad=True), torch.zeros(700, 2, 3)

    def function(batch):
        x, names = batch
        reused[: len(x)] = x[:, :6].reshape(-1, 2, 3)
        assert not (x * scale).requires_grad
        return {"grid": reused[: len(x)], "half": x[:, 0].bfloat16(), "any": x.sum(1) > 3, "name": names}

    predict(dataset, function, tmp_path)
    found, rows = pd.read_parquet(tmp_path), sorted(flat(stream(made.address, **selection)))
    assert found.index.tolist() == rows and dataset.state_dict() == state
    assert found["name"].tolist() == found["feed_name"].tolist() == made.cells.obs_names[rows].tolist()
    x = np.log1p(made.cells.X[rows].toarray())
    np.testing.assert_allclose(found["half"], x[:, 0], rtol=1e-2)
    with Server(made.data, obs_file=tmp_path) as server:
        _, batch = whole(server.address, obsm=["grid"], obs=["any"], **selection, allow=["missing_numbers"])
        np.testing.assert_allclose(batch["obsm"]["grid"], x[:, :6].reshape(-1, 2, 3), rtol=1e-6)
        np.testing.assert_array_equal(batch["obs"]["any"], x.sum(1) > 3)
        with fails(f"{13_005 - len(rows):,} selected cells have no obsm 'grid'"):
            stream(server.address, obsm=["grid"])


def test_another_folder_is_refused_and_left_alone(made, atlas, tmp_path):
    out = shutil.copytree(made.out, tmp_path / "out")
    (out / "part-000002.parquet").rename(tmp_path / "part")
    (out / "UNFINISHED").write_bytes(b"x")
    before = {name: data for name, data in contents(out).items() if name != "UNFINISHED"}
    for dataset, function, cause in [
        (stream(atlas.address), never, "results of other data"),
        (stream(made.address, where="depth > 5"), never, "another selection, of 13,005 cells"),
        (stream(made.address, preprocess=[Log1p()]), never, "other preprocess"),
        (stream(made.address, seed=1), never, "other seed"),
        (stream(made.address, obs=["kind"]), never, "other obs"),
        (
            stream(made.address, order=Grouped("kind", 7, Controls("depth < 99"))),
            never,
            "other labels, obsm or controls",
        ),
        (stream(made.address, genes=["g00001"]), never, "other genes"),
        (stream(made.address), lambda batch: {**embed(batch), "z": batch["X"] @ WEIGHTS[:, :3]}, r"float32\[3\]"),
        (stream(made.address), lambda batch: {"other": batch["index"]}, "it has the columns"),
    ]:
        with fails(cause):
            predict(dataset, function, out)
    assert {name: data for name, data in contents(out).items() if name != "UNFINISHED"} == before
    with fails("is no folder of predict's"):
        predict(stream(made.address), never, made.data)
    assert sorted(os.listdir(made.data)) == ["part0.h5ad", "part1.h5ad", "part2.h5ad"]
    with fails("cannot be written"):
        predict(stream(made.address), never, tmp_path / "part")
    assert predict(stream(made.address, batch_size=33), embed, out)
    pd.testing.assert_frame_equal(pd.read_parquet(out), pd.read_parquet(made.out))


@pytest.mark.parametrize(
    ("results", "cause"),
    [
        (lambda batch: batch["index"], "return a dict of arrays"),
        (lambda batch: {"loss": 0.5}, "for each of the batch's 700 cells"),
        (lambda batch: {"x": batch["X"]}, "dense array"),
        (lambda batch: {"x": [[1] * row for row in batch["index"]]}, "dense array"),
        (lambda batch: {"feed_name": batch["index"]}, "does not begin with feed_"),
    ],
)
def test_wrong_results_are_named_and_the_folder_stays_usable(made, tmp_path, results, cause):
    with fails(cause):
        predict(stream(made.address), results, tmp_path)
    assert predict(stream(made.address), embed, tmp_path)


def test_the_functions_own_error_passes_and_leaves_no_half_of_a_part(made, tmp_path):
    def function(batch):
        if batch["index"][0] > 7_000:
            raise FileExistsError("mine")
        return {"wide": np.zeros((len(batch["index"]), 500))}

    with pytest.raises(FileExistsError, match="mine"):
        predict(stream(made.address), function, tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["UNFINISHED", "_cellfeed.json", "part-000000.parquet"]


def test_random_steps_and_a_restart_change_no_result(made, tmp_path):
    steps = [GeneTokens(list(made.cells.var_names), max_length=3, keep="random", padding="max_length")]
    with Server(made.data) as server:

        def restarting(batch):
            if batch["index"][0] == 1_400:
                server.kill()
                server.start()
            return {"tokens": batch["gene_ids"]}

        predict(stream(server.address, preprocess=steps), restarting, tmp_path / "a")
        predict(stream(server.address, preprocess=steps, batch_size=123), restarting, tmp_path / "b")
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "a"), pd.read_parquet(tmp_path / "b"))


def test_cells_that_are_dropped_for_want_of_a_control_are_left_out(made, tmp_path):
    obs = made.cells.obs
    order = Grouped("kind", 7, Controls("depth < 50 and donor != 'D1'", "donor", missing="drop"))
    dataset = stream(made.address, order=order, allow=["dropped_group"])
    assert predict(dataset, lambda batch: {"control": batch["controls"]["index"]}, tmp_path)
    found = pd.read_parquet(tmp_path)
    assert found.index.tolist() == np.flatnonzero(obs["donor"] != "D1").tolist()
    assert obs["donor"].iloc[found["control"]].tolist() == obs["donor"].iloc[found.index].tolist()


def test_a_full_disk_is_named_and_leaves_no_half_of_a_part(made, tmp_path):
    command = ["prlimit", "--fsize=100000", sys.executable, "-c", PROGRAM, made.address, tmp_path, "1000000"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert f"{tmp_path}: it cannot be written" in result.stderr
    assert sorted(os.listdir(tmp_path)) == ["UNFINISHED", "_cellfeed.json"]
