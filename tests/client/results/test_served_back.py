"""Results as columns and obsm of the cells that they are of."""

import json
import shutil
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest

import cellfeed
from cellfeed import (
    Neighbors,
    Split,
    predict,
)
from tests.client.results.support import HALVES, WEIGHTS, embed, never, stream
from tests.support import Server, assert_rows, eventually, fails, flat, make_cells, run, whole, write_files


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
