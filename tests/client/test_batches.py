import gc
import json
import pickle
import threading
from contextlib import suppress

import numpy as np
import psutil
import pytest
import torch

import cellfeed
from cellfeed import Labels, RemoteDataset, Sequential, Text
from tests.support import Server, assert_rows, dense, eventually, labels, make_cells, public, whole, write_files


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize(
    ("layout", "kind"), [("csr", torch.sparse_csr), ("coo", torch.sparse_coo), ("dense", torch.strided)]
)
def test_torch_layouts_hold_the_sources_values(atlas, layout, kind, device):
    cells = RemoteDataset(atlas.address, batch_size=300, layout=layout, device=device, layers=["spliced"], obs=["kind"])
    batches = list(cells)
    assert_rows(batches, atlas.cells.X)
    for batch in batches:
        x = batch["X"]
        assert (x.layout, x.dtype, batch["index"].dtype) == (kind, torch.float32, torch.int64)
        np.testing.assert_array_equal(
            dense(batch["layers"]["spliced"]), atlas.cells.layers["spliced"][batch["index"].numpy()].toarray()
        )
        if layout == "csr":
            torch.sparse_csr_tensor(x.crow_indices(), x.col_indices(), x.values(), x.shape, check_invariants=True)


def test_everything_goes_to_the_device(atlas):
    batch = RemoteDataset(
        atlas.address, batch_size=9, layout="dense", device="meta", obs=["age", "feed_name"], allow=["missing_numbers"]
    ).batch_at(0, 0)
    assert {t.device.type for t in (batch["X"], batch["index"], batch["obs"]["age"], batch["obs_missing"]["age"])} == {
        "meta"
    }
    assert batch["X"].shape == (9, 300)


def test_every_cell_of_a_real_file_equals_what_anndata_reads():
    import anndata

    path = public("counts_scp1884.h5ad")
    expected = anndata.read_h5ad(path)
    with cellfeed.local(path) as server:
        cells = RemoteDataset(server.address, batch_size=128, obs=["Celltype"])
        batches = list(cells)
    assert sorted(row for rows in assert_rows(batches, expected.X) for row in rows) == list(range(expected.n_obs))
    assert cells.genes == list(expected.var_names)
    for batch in batches:
        assert labels(cells, batch, "Celltype") == list(expected.obs["Celltype"].iloc[batch["index"]])


def test_columns_keep_their_values(atlas):
    obs = atlas.cells.obs
    names = ["kind", "note", "depth", "score", "age", Text("dna"), Text("donor"), "feed_name", "feed_source"]
    cells, batch = whole(
        atlas.address,
        obs=[*names, "feed_total", "feed_detected"],
        obsm=["pca"],
        genes=["g00007"],
        allow=["missing_numbers"],
    )
    assert cells.categories["kind"] == ["B", "NK", "T"]
    assert labels(cells, batch, "kind") == list(obs["kind"])
    assert labels(cells, batch, "note") == [None if x != x else x for x in obs["note"]]
    assert labels(cells, batch, "feed_source") == ["part0.h5ad"] * 401 + ["part1.h5ad"] * 2 + ["part2.h5ad"] * 600
    for name in ("depth", "score"):
        np.testing.assert_array_equal(batch["obs"][name], obs[name].to_numpy(), strict=True)
    np.testing.assert_array_equal(batch["obs_missing"]["age"], obs["age"].isna())
    np.testing.assert_array_equal(batch["obs"]["age"], obs["age"].fillna(0))
    assert [batch["obs"][name] for name in ("dna", "donor", "feed_name")] == [
        list(obs["dna"]),
        list(obs["donor"]),
        list(obs.index),
    ]
    np.testing.assert_array_equal(batch["obs"]["feed_total"], atlas.cells.X.sum(1).A1)
    np.testing.assert_array_equal(batch["obs"]["feed_detected"], atlas.cells.X.getnnz(1))
    np.testing.assert_array_equal(batch["obsm"]["pca"], atlas.cells.obsm["pca"])


def test_one_layer_can_come_both_normalised_and_raw(atlas):
    _, batch = whole(atlas.address, layers=["X"], preprocess=[cellfeed.Log1p()])
    assert (batch["layers"]["X"] != atlas.cells.X).nnz == 0
    np.testing.assert_allclose(batch["X"].data, np.log1p(atlas.cells.X.data), 1e-6)


def test_missing_text_is_masked(atlas):
    _, batch = whole(atlas.address, obs=[Text("note")], layer=None)
    assert set(batch) == {"obs", "obs_missing", "index"}
    assert batch["obs"]["note"] == [x if x == x else "" for x in atlas.cells.obs["note"]]
    np.testing.assert_array_equal(batch["obs_missing"]["note"], atlas.cells.obs["note"].isna())


def test_codes_ignore_the_filter_and_labels_pins_them(atlas):
    cells, batch = whole(atlas.address, obs=["kind"], where="kind == 'T'")
    assert (cells.categories["kind"], set(batch["obs"]["kind"])) == (["B", "NK", "T"], {2})
    _, batch = whole(
        atlas.address, obs=[Labels("note", {"x": 7}, missing=0, unknown=3), Labels("depth", ["5"], unknown=9)]
    )
    assert batch["obs"]["note"].tolist() == [{"x": 7, "é y": 3}.get(x, 0) for x in atlas.cells.obs["note"]]
    assert batch["obs"]["depth"].tolist() == [0 if x == 5 else 9 for x in atlas.cells.obs["depth"]]
    with pytest.raises(cellfeed.Error, match="vocab lacks: 'NK'"):
        whole(atlas.address, obs=[Labels("kind", ["T", "B"])])
    assert whole(atlas.address, obs=[Labels("kind", ["T", "B"])], where="kind != 'NK'")[0].categories["kind"] == [
        "T",
        "B",
    ]


def test_genes_and_rows_come_in_the_order_asked(atlas):
    genes, rows = ["g00250", "absent", "g00003", "g00100"], [900, 2, 402, 17]
    cells, batch = whole(atlas.address, genes=genes, unknown_genes="zero", rows=rows, layers=["spliced"])
    assert (cells.genes, batch["index"].tolist(), cells.measured.tolist()) == (
        genes,
        rows,
        [[True, False, True, True]] * 3,
    )
    for got, source in ((batch["X"], atlas.cells.X), (batch["layers"]["spliced"], atlas.cells.layers["spliced"])):
        np.testing.assert_array_equal(got.toarray(), source[rows][:, [250, 0, 3, 100]].toarray() * [1, 0, 1, 1])
        got.check_format(full_check=True)


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16", torch.int32, np.int64])
def test_dtypes(atlas, dtype):
    batch = RemoteDataset(atlas.address, batch_size=500, dtype=dtype, layout="dense").batch_at(0, 0)
    expected = torch.from_numpy(atlas.cells.X[batch["index"].numpy()].toarray())
    assert torch.equal(batch["X"], expected.to(batch["X"].dtype))
    assert str(batch["X"].dtype).removeprefix("torch.") in str(dtype)


def test_overflow_raises_and_stored_types_are_widened_for_torch(tmp_path):
    cells = make_cells(3, genes=3)
    cells.X = np.array([[0, 65_535, 1]] * 3, np.uint16)
    cells.layers["tiny"] = np.array([[1e-60, 0.5, 1]] * 3)
    cells.write_h5ad(tmp_path / "a.h5ad")
    with Server(tmp_path) as server:
        assert whole(server.address)[1]["X"].dtype == np.uint16
        assert whole(server.address, layout="csr")[1]["X"].dtype == torch.int32
        assert whole(server.address, layer="tiny", dtype="float32")[1]["X"].nnz == 6
        for options in ({"dtype": "float16"}, {"dtype": "int16"}, {"dtype": "int32", "layer": "tiny"}):
            with pytest.raises(cellfeed.Error, match="overflows"):
                whole(server.address, layout="csr", **options)


def test_a_batch_of_20000_cells_arrives_and_its_memory_is_the_callers(tmp_path):
    expected = write_files(tmp_path, [20_001], genes=2_000, density=0.15)
    with Server(tmp_path) as server:
        (batch,) = RemoteDataset(server.address, batch_size=20_000, drop_last=True, layout="scipy")
        assert batch["X"].shape == (20_000, 2_000)
        assert_rows([batch], expected.X)
        kept = []
        for step, batch in enumerate(RemoteDataset(server.address, batch_size=500)):
            if step % 3:
                batch["X"].values().zero_()
            else:
                kept.append((batch["index"].numpy(), batch["X"].values()[5:]))
    for rows, values in kept:
        np.testing.assert_array_equal(values, expected.X[rows].data[5:])


def test_transform_len_repr_and_pickle(atlas):
    cells = RemoteDataset(atlas.address, batch_size=600, order=Sequential(), obs=["kind"], transform=len)
    assert list(pickle.loads(pickle.dumps(cells))) == list(cells) == [3, 3]
    assert "'atlas'" in repr(cells) and "1,003 cells, 300 genes" in repr(cells)
    assert "atlas" in repr(cellfeed.connect(atlas.address))
    assert cells.stats()["cells"] == 1003
    with pytest.raises(TypeError, match="no length"):
        len(RemoteDataset(atlas.address, batch_size=8, repeat=True))


@pytest.mark.parametrize("layout", ["csr", "coo", "dense", "scipy"])
def test_to_anndata_gives_labels(atlas, layout):
    cells = RemoteDataset(
        atlas.address,
        batch_size=50,
        obs=["note", "age", "feed_name"],
        obsm=["pca"],
        layout=layout,
        allow=["missing_numbers"],
    )
    result = cells.to_anndata(cells.batch_at(0, 0))
    expected = atlas.cells[result.obs_names]
    np.testing.assert_array_equal(dense(result.X), expected.X.toarray())
    np.testing.assert_array_equal(result.obsm["pca"], expected.obsm["pca"])
    assert result.obs["age"].equals(expected.obs["age"])
    assert result.obs["note"].astype(object).equals(expected.obs["note"].astype(object))


def test_settings_that_would_silently_stall_training_give_warnings(atlas, monkeypatch):
    with pytest.raises(cellfeed.Error, match="drop_last leaves no batch"):
        list(RemoteDataset(atlas.address, batch_size=2_000, drop_last=True))
    monkeypatch.setenv("GRPC_ENABLE_FORK_SUPPORT", "0")
    with pytest.warns(UserWarning, match="makes forked workers hang"):
        RemoteDataset(atlas.address, batch_size=8)


def test_provenance_gives_the_same_columns_and_codes_on_other_data(atlas, tmp_path):
    trained = RemoteDataset(
        atlas.address, batch_size=64, obs=["kind", "depth"], genes=["g00009", "g00200", "g00002"], layout="scipy",
        preprocess=[cellfeed.Log1p()], where="depth > 3", split=cellfeed.Split("a", {"a": 0.5, "b": 0.5}, "feed_cell"),
    )  # fmt: skip
    record = json.loads(json.dumps(trained.provenance()))
    assert (record["fingerprint"], record["options"]["where"]) == (trained.state_dict()["fingerprint"], "depth > 3")
    other = make_cells(30, genes=[f"g{i:05}" for i in range(20)][::-1], density=0.9, kind=["T", "new", "NK"] * 10)
    other.write_h5ad(tmp_path / "other.h5ad")
    with Server(tmp_path) as server, pytest.warns(UserWarning) as caught:
        (batch,) = RemoteDataset.from_provenance(server.address, record)
    assert batch["obs"]["kind"].tolist() == [2, -1, 1] * 10
    np.testing.assert_allclose(
        batch["X"].toarray(), np.log1p(other[:, ["g00009", "g00000", "g00002"]].X.toarray()) * [1, 0, 1], 1e-6
    )
    assert "lacks 1 of the record's genes" in str(caught[1].message) and "'new'" in str(caught[0].message)


@pytest.mark.parametrize("ending", [None, KeyboardInterrupt])
def test_leaving_a_loop_leaves_no_thread_or_stream(atlas, ending):
    gc.collect()
    before, sockets = set(threading.enumerate()), len(psutil.Process().net_connections())
    with suppress(KeyboardInterrupt):
        for _ in RemoteDataset(atlas.address, batch_size=8, repeat=True):
            if ending:
                raise ending
            break
    eventually(lambda: set(threading.enumerate()) <= before and len(psutil.Process().net_connections()) <= sockets, 5)
    eventually(lambda: atlas.server.counters()["streams"] == 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"obs": ["knid"]}, r"dataset 'atlas'.*no column 'knid'; did you mean 'kind'"),
        ({"layer": "splicd"}, "did you mean 'spliced'"),
        ({"obsm": ["PCA"]}, "did you mean 'pca'"),
        ({"dataset": "altas"}, "did you mean 'atlas'"),
        ({"genes": ["g00001", "g0002"]}, "lacks 1 of the genes: 'g0002'.*unknown_genes"),
        ({"genes": ["g00001", "g00001"]}, "more than once"),
        ({"rows": [3, 1003]}, "0 to 1002"),
        ({"rows": [3, 3]}, "more than once"),
        ({"rows": [True, False]}, "flatnonzero"),
        ({"where": "kind == 't'"}, "selects no cell.*did you mean 'T'"),
        ({"batch_size": 0}, "batch_size=0"),
        ({"batch_size": 2.5}, "batch_size=2.5"),
        ({"layout": "crs"}, "did you mean 'csr'"),
        ({"dtype": "float"}, "dtype='float'"),
        ({"rank": 2, "world_size": 2}, "rank=2"),
        ({"order": "shuffle"}, "order='shuffle'"),
        ({"order": cellfeed.Grouped("kind", 3)}, "multiple"),
        ({"preprocess": [cellfeed.Log1p(), cellfeed.Normalize()]}, "Normalize, then Log1p"),
        ({"device": "nowhere"}, "device='nowhere'"),
    ],
)
def test_a_bad_argument_is_named_in_one_line(atlas, options, message):
    with pytest.raises(cellfeed.Error, match=message) as caught:
        RemoteDataset(atlas.address, **{"batch_size": 8, **options})
    assert "\n" not in str(caught.value)
