"""predict, and its results served back."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from types import ModuleType, SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import cellfeed
from cellfeed import (
    Batches,
    Controls,
    GeneTokens,
    Grouped,
    Log1p,
    Map,
    Neighbors,
    RemoteDataset,
    Split,
    Weighted,
    predict,
)
from tests.support import Server, assert_rows, eventually, fails, flat, make_cells, run, whole, write_files

WEIGHTS = np.random.default_rng(0).integers(-3, 4, (60, 8)).astype(np.float32)  # So that sums are exact.
HALVES = {"train": 0.5, "val": 0.5}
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


def embed(batch):
    z = batch["X"] @ WEIGHTS
    return {"z": z, "first": z[:, 0], "call": np.where(z[:, 1] > 0, "up", "down")}


def stream(address, **options):
    return RemoteDataset(address, **{"batch_size": 700, "layout": "scipy", **options})


def never(batch):
    raise AssertionError("the function was called")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Results of all of 13,005 cells, in four parts."""
    root = tmp_path_factory.mktemp("predicted")
    cells = write_files(root / "data", [6_000, 5, 7_000])
    with Server(root / "data") as server:
        assert predict(stream(server.address), embed, root / "out")
        yield SimpleNamespace(
            data=root / "data", out=root / "out", address=server.address, cells=cells, z=cells.X @ WEIGHTS
        )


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


class Projecting(torch.nn.Module):
    """Its head is never used, and is drawn anew each time."""

    def __init__(self, seed, head=None):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.randn(60, 8, generator=torch.Generator().manual_seed(seed)))
        self.head = head or torch.nn.Linear(8, 2)
        self.calls = []

    def forward(self, batch):
        self.calls.append(len(batch["index"]))
        return {"z": torch.from_numpy(batch["X"].toarray()) @ self.weights}


def through_a_comprehension(batch):
    return {name: GLOBAL.model(batch)[name] for name in ["z"]}


def as_a_global(model):
    GLOBAL.model = model
    return through_a_comprehension


class CallingAGlobal:
    def __call__(self, batch):
        return GLOBAL.model(batch)


GLOBAL = ModuleType("train")
WAYS_TO_HOLD = {
    "itself": lambda model: model,
    "method": lambda model: model.forward,
    "closure": lambda model: torch.inference_mode()(lambda batch: model(batch)),
    "default": lambda model: lambda batch, models=(model,): models[0](batch),
    "partial": lambda model: partial(Projecting.forward, model),
    "global": as_a_global,
    "object": lambda model: as_a_global(model) and CallingAGlobal(),
}


@pytest.mark.parametrize("way", WAYS_TO_HOLD)
def test_a_retrained_model_is_refused_and_the_same_one_runs_only_what_is_missing(made, tmp_path, way):
    hold = WAYS_TO_HOLD[way]
    first = Projecting(0)
    assert not predict(stream(made.address, rank=0, world_size=2), hold(first), tmp_path)
    for is_finished in (False, True):
        before = contents(tmp_path)
        with fails("a model with other weights"):
            predict(stream(made.address), hold(Projecting(1)), tmp_path)
        assert contents(tmp_path) == before
        assert predict(stream(made.address), hold(again := Projecting(0, first.head)), tmp_path)
        assert sum(again.calls) == (0 if is_finished else 13_005 - sum(first.calls))
    expected = made.cells.X @ first.weights.detach().numpy()
    np.testing.assert_allclose(np.stack(pd.read_parquet(tmp_path)["z"]), expected, atol=1e-3)


@pytest.mark.parametrize(
    "form",
    [lambda z: z, lambda z: z.argmax(1), lambda z: z + torch.randn(z.shape)],
    ids=["floats", "labels", "sampled"],
)
def test_an_unused_head_may_be_drawn_anew_and_the_rest_may_not(made, tmp_path, form):
    def function(model):
        return lambda batch: {"z": form(model(batch)["z"])}

    predict(stream(made.address, rank=0, world_size=2), function(Projecting(0)), tmp_path)
    with fails("seed any that are drawn at random"):
        predict(stream(made.address), function(Projecting(1)), tmp_path)
    assert predict(stream(made.address, batch_size=33), function(Projecting(0)), tmp_path)


def test_a_new_head_on_the_same_encoder_is_refused_and_so_are_new_weights_with_the_same_labels(made, tmp_path):
    def with_head(model):
        return lambda batch: {"score": model.head(model(batch)["z"])}

    def one_label(model):
        return lambda batch: {"is_a_number": model(batch)["z"][:, 0].isfinite()}

    for name, function, seed in (("head", with_head, 0), ("labels", one_label, 1)):
        predict(stream(made.address), function(Projecting(0)), tmp_path / name)
        with fails("a model with other weights"):
            predict(stream(made.address), function(Projecting(seed)), tmp_path / name)


def test_one_process_of_a_group_checks_its_own_weights_and_no_shard_makes_a_call_more(made, tmp_path):
    program = """
import cellfeed, sys, torch
address, path = sys.argv[1:]
torch.distributed.init_process_group("gloo", f"file://{path}/group", rank=int(input()), world_size=2)
cells = cellfeed.RemoteDataset(address, batch_size=500, layout="dense", rank=0, world_size=1)
def attempt():
    model, calls = torch.nn.Linear(60, 2), []
    try:
        cellfeed.predict(cells, lambda batch: calls.append(1) or {"z": model(batch["X"])}, f"{path}/out")
        print(len(calls))
    except cellfeed.Error:
        print("refused after", len(calls))
for turn in (0, 1, 0):
    if turn == torch.distributed.get_rank():
        attempt()
    torch.distributed.barrier()
"""
    command = [sys.executable, "-c", program, made.address, tmp_path]

    def output(rank):
        env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
        return subprocess.check_output(command, input=str(rank), text=True, timeout=100, env=env).splitlines()

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(output, (0, 1))
    assert first[-2:] == ["27", "refused after 0"] and second[-1] == "0"


def test_a_rank_with_other_weights_writes_nothing_though_it_began_first(made, tmp_path):
    mine = Projecting(1)

    def overtaken(batch):
        if not mine.calls:
            predict(stream(made.address, rank=0, world_size=2), Projecting(0), tmp_path)
        return mine(batch)

    with fails("the same weights on every rank"):
        predict(stream(made.address, rank=1, world_size=2), overtaken, tmp_path)
    assert sorted(path.name for path in tmp_path.glob("part*")) == ["part-000000.parquet", "part-000002.parquet"]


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


@pytest.mark.parametrize("memory", ["1MiB", "1GiB"])
def test_results_are_columns_and_obsm_and_no_split_or_state_moves(made, memory):
    split = Split("val", HALVES, "feed_cell")
    before = stream(made.address, split=split)
    with Server(made.data, obs_file=made.out, memory=memory) as server:
        after = stream(server.address, split=split, obsm=["z"], obs=["first", "call"])
        after.load_state_dict(before.state_dict())
        batches = list(after)
        assert assert_rows(batches, made.cells.X) == assert_rows(before, made.cells.X)
        for batch in batches:
            np.testing.assert_array_equal(batch["obsm"]["z"], made.z[batch["index"]])
            np.testing.assert_array_equal(batch["obs"]["first"], made.z[batch["index"], 0])
            np.testing.assert_array_equal(batch["obs"]["call"], made.z[batch["index"], 1] > 0)
        up = Split("a", {"a": ["up"], "b": "rest"}, "call")
        expected = np.flatnonzero((made.z[:, 0] > 1) & (made.z[:, 1] > 0))
        assert sorted(flat(stream(server.address, layer=None, where="first > 1", split=up))) == expected.tolist()
        near = stream(server.address, neighbors=Neighbors("z", k=1)).take([7])
        assert near["edge_weight"] == np.linalg.norm(np.delete(made.z[:6_000], 7, 0) - made.z[7], axis=1).min()
        assert cellfeed.connect(server.address).describe()["obsm"] == [{"name": "z", "dtype": "float32", "shape": [8]}]


def test_results_outlast_added_and_removed_files_and_may_lie_among_them(made, tmp_path):
    data = tmp_path / "data"
    shutil.copytree(made.data, data / "old")
    out = shutil.copytree(made.out, data / "out")
    with Server(datasets={"data": {"paths": [data], "obs_file": str(out)}}) as server:
        running = iter(stream(server.address, obsm=["z"], batch_size=50))
        batches = [next(running)]
        write_files(data / "new", [40], prefix="new", density=0.3)
        server.reload()
        for batch in (*batches, *running):
            np.testing.assert_array_equal(batch["obsm"]["z"], made.z[batch["index"]])
        with fails("40 selected cells have no obsm 'z'"):
            stream(server.address, obsm=["z"])
        _, batch = whole(server.address, obsm=["z"], where="first != None and feed_source != 'new/part0.h5ad'")
        np.testing.assert_array_equal(batch["obsm"]["z"], made.z)
    with Server(made.data / "part2.h5ad", obs_file=out) as server:
        np.testing.assert_array_equal(whole(server.address, obsm=["z"])[1]["obsm"]["z"], made.z[6_005:])


@pytest.mark.filterwarnings("ignore:Observation names")
def test_names_may_repeat_and_a_rewritten_source_is_refused(tmp_path):
    cells = make_cells(50)
    cells.obs_names = ["twin", "twin", *cells.obs_names[:1:-1]]
    cells.write_h5ad(path := tmp_path / "a.h5ad")
    with Server(path) as server:
        predict(stream(server.address, rows=range(49, 0, -1)), embed, out := tmp_path / "out")
    with Server(path, obs_file=out) as server:
        first = cellfeed.connect(server.address).obs(columns=["first"], allow=["missing_labels"])["first"]
        np.testing.assert_array_equal(first, [np.nan, *(cells.X @ WEIGHTS)[1:, 0]])
    for changed, cause in (
        (cells[[0, *range(2, 50), 1]], "cell 1 of 'a.h5ad' was 'twin'"),
        (cells[:9], "had 50 cells then"),
    ):
        changed.write_h5ad(path)
        assert cause in run("inspect", path, "--obs-file", out).stderr
    assert "give it as obs_file" in run("inspect", out).stderr


def test_new_results_at_one_path_are_not_served_from_the_cache_and_a_prefix_parts_two(made, tmp_path):
    for sign in (1, -1):
        shutil.rmtree(out := tmp_path / "out", ignore_errors=True)
        predict(stream(made.address), lambda batch, sign=sign: {"z": sign * (batch["X"] @ WEIGHTS)}, out)
        tables = [str(made.out), {"path": str(out), "prefix": "my_"}]
        with Server(datasets={"data": {"paths": [made.data], "obs_file": tables}}, cache_dir=tmp_path / "c") as server:
            arrays = whole(server.address, obsm=["z", "my_z"])[1]["obsm"]
            np.testing.assert_array_equal([arrays["z"], arrays["my_z"]], [made.z, sign * made.z])
            eventually(lambda: server.counters()["disk_cache_bytes"])
            with nullcontext() if sign == 1 else fails("results of other labels, obsm or controls"):
                predict(stream(server.address, obsm=["my_z"]), embed, tmp_path / "second")
    assert "already has the obsm 'z'" in run("inspect", made.data, "--obs-file", out, "--obs-file", out).stderr


def test_a_running_server_gives_no_new_job_results_that_were_replaced(made, tmp_path):
    out = shutil.copytree(made.out, tmp_path / "out")
    uses = ({"obsm": ["z"]}, {"obs": ["first"]}, {"where": "first > 0"}, {"neighbors": Neighbors("z", k=1)})
    with Server(made.data, obs_file=out) as server:
        for options in uses:
            whole(server.address, **options)
        shutil.rmtree(out)
        predict(stream(server.address), lambda batch: {"z": -embed(batch)["z"], "first": batch["index"]}, out)
        for options in uses:
            with fails("out: .*was changed or replaced.*SIGHUP"):
                stream(server.address, **options)
        with fails("was changed or replaced"):
            cellfeed.connect(server.address).obs(columns=["first"])
        server.reload()
        np.testing.assert_array_equal(whole(server.address, obsm=["z"])[1]["obsm"]["z"], -made.z)


def test_a_damaged_part_or_a_later_format_is_refused(made, tmp_path):
    out = shutil.copytree(made.out, tmp_path / "out")
    data = (part := out / "part-000001.parquet").read_bytes()
    place = data.index(made.z[5_000:5_004].tobytes())
    part.write_bytes(data[:place] + b"flip" + data[place + 4 :])
    with Server(made.data, obs_file=out) as server, fails("out: part-000001.parquet: cannot be read"):
        whole(server.address, obsm=["z"])
    manifest = out / "_cellfeed.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "version": 2}))
    with fails("format version 2.*upgrade"):
        predict(stream(made.address), never, out)


def test_lists_in_a_table_that_pandas_saved_are_obsm(made, tmp_path):
    table = pd.read_parquet(made.out).assign(ragged=[[1] * (row % 3) for row in range(13_005)])
    table.sample(frac=1, random_state=0).to_parquet(tmp_path / "saved.parquet", index=False)
    with Server(made.data, obs_file=tmp_path / "saved.parquet") as server:
        np.testing.assert_array_equal(whole(server.address, obsm=["z"])[1]["obsm"]["z"], made.z)


def test_numbered_cells_must_have_the_data_that_they_had(tmp_path):
    cells = make_cells(50)
    cells.obs_names = [f"cell_{row + 1}" for row in range(50)]
    cells.write_h5ad(path := tmp_path / "a.h5ad")
    with Server(path) as server:
        predict(stream(server.address), embed, out := tmp_path / "out")
    cells.obs["added"] = 1
    cells.write_h5ad(path)
    assert run("inspect", path, "--obs-file", out).returncode == 0
    cells.X = cells.X[::-1]
    cells.write_h5ad(path)
    assert "have only numbers, and its data is not as it was" in run("inspect", path, "--obs-file", out).stderr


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
