"""Each kind of loader in docs/migrating.md, against a plain statement of its rule."""

from itertools import islice

import h5py
import numpy as np
import pandas as pd
import torch

import cellfeed
from cellfeed import GeneTokens, Labels, Log1p, Normalize, OneHot, RemoteDataset, Sequential, Shuffle, Text, Weighted
from tests.server.sources.writers import write
from tests.support import Server, assert_rows, flat, make_cells


def test_a_multi_file_token_stream(tmp_path):
    files = [
        make_cells(40, genes=genes, seed=seed, tissue=["lung", None, "gut", "odd"] * 10)
        for seed, genes in enumerate((30, 50))
    ]
    for number, cells in enumerate(files):
        cells.raw = cells.copy()
        cells[:, :5].copy().write_h5ad(tmp_path / f"{number}.h5ad")
    (tmp_path / "broken.h5ad").write_text("")
    (tmp_path / "files.csv").write_text("path,id\n0.h5ad,first\nbroken.h5ad,broken\n1.h5ad,second\n")
    vocab, tissues = {f"g{i:05}": 100 - i for i in range(0, 50, 2)}, {"lung": 1, "gut": 2}
    with cellfeed.local(manifest=tmp_path / "files.csv", skip_bad=True) as server:
        columns = [Labels("tissue", tissues, missing=0, unknown=0), Labels("feed_source", {"first": 1, "second": 8})]
        stream = RemoteDataset(
            server.address, batch_size=80, layer="raw", order=Shuffle(block_size=1), repeat=True,
            obs=[*columns, "feed_total", "feed_detected"],
            preprocess=[Normalize(), Log1p(), GeneTokens(vocab, unknown="drop")],
        )  # fmt: skip
        batch, following = islice(stream, 2)
    assert sorted(flat([batch])) == sorted(flat([following])) == list(range(80)) and flat([batch]) != flat([following])
    for i, row in enumerate(batch["index"].tolist()):
        cells = files[row // 40]
        x = cells.X[row % 40].toarray()[0]
        kept = [j for j, gene in enumerate(cells.var_names) if x[j] and gene in vocab]
        assert batch["gene_ids"][i][batch["mask"][i]].tolist() == [vocab[gene] for gene in cells.var_names[kept]]
        np.testing.assert_allclose(
            batch["values"][i][batch["mask"][i]], np.log1p(x[kept] * 1e4 / max(x.sum(), 1)), 1e-6
        )
        expected = [tissues.get(cells.obs["tissue"].iloc[row % 40], 0), [1, 8][row // 40], x.sum(), np.count_nonzero(x)]
        assert [values[i].item() for values in batch["obs"].values()] == expected


def test_random_batches_from_a_tiledb_array(tmp_path):
    cells = make_cells(100, genes=2_100)
    options = write("tiledb", cells, tmp_path / "array")
    with cellfeed.local(options.pop("path"), **options) as server:
        batches = list(
            RemoteDataset(server.address, batch_size=32, order=Weighted(cells=7 * 32), layout="coo", dtype="stored")
        )
        distinct = list(
            RemoteDataset(
                server.address, batch_size=32, order=Shuffle(1), layout="dense", transform=lambda b: b | {"n": 1}
            )
        )
    assert [len(rows) for rows in assert_rows(batches, cells.X)] == [32] * 7
    assert (batches[0]["X"].indices().dtype, batches[0]["X"].dtype, distinct[0]["n"]) == (torch.int64, torch.float32, 1)
    assert sorted(sum(assert_rows(distinct, cells.X), [])) == list(range(100))  # noqa: RUF017


def test_genome_sequences_from_hdf5_tables(tmp_path):
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {"sequence": ["".join(random.choice(list("ACGTacgtn"), n)) for n in random.integers(240, 260, 50)]}
    )
    table = table.assign(chrom=["chr1", "chrX"] * 25, start=np.arange(50) + 2**33, target=random.random(50, np.float32))
    for name, part in (("b.h5", table[20:]), ("a.h5", table[:20])):
        with h5py.File(tmp_path / name, "w") as file:
            file.update({key: values.to_numpy("S" if values.dtype == object else None) for key, values in part.items()})
    with Server(tmp_path) as server:
        options = {"layer": None, "obs": [Text("chrom"), Text("sequence"), "start", "target"]}
        (batch,) = RemoteDataset(
            server.address,
            batch_size=64,
            order=Sequential(),
            preprocess=[OneHot("sequence", offset="center")],
            **options,
        )
        ranks = [
            RemoteDataset(server.address, batch_size=8, drop_last=True, rank=r, world_size=2, **options) for r in (0, 1)
        ]
        assert len({row for rank in ranks for row in flat(rank)}) == 48
    assert {key: list(np.asarray(values)) for key, values in batch["obs"].items()} == table.to_dict("list")
    for got, text in zip(batch["one_hot"], table["sequence"].str.upper(), strict=True):
        shift = abs(len(text) - 249) // 2
        fitted = text[shift : shift + 249] if len(text) > 249 else ("N" * shift + text).ljust(249, "N")
        np.testing.assert_array_equal(got, np.array(list(fitted))[:, None] == np.array(list("ACGT")))


def test_soma_minibatches_and_io_batches(tmp_path):
    cells = make_cells(512, genes=2_100, density=0.001)
    with Server(write("soma", cells, tmp_path / "store")["path"]) as server:
        options = {"obs": ["kind", "soma_joinid"], "layout": "scipy"}
        minibatches = RemoteDataset(server.address, batch_size=100, order=Sequential(), where="depth < 900", **options)
        frames = [minibatches.to_anndata(batch) for batch in minibatches]
        io_batches = RemoteDataset(server.address, batch_size=128, order=Shuffle(16, 128), **options)
        epochs = [assert_rows(io_batches, cells.X) for _ in range(2)]
        assert RemoteDataset(server.address, batch_size=1, layout="dense").batch_at(0, 0)["X"].shape == (1, 2_100)
    kept = np.flatnonzero(cells.obs["depth"] < 900)
    for start, frame in zip(range(0, len(kept), 100), frames, strict=True):
        rows = kept[start : start + 100]
        assert (list(frame.obs["soma_joinid"]), list(frame.obs["kind"])) == (
            list(rows),
            list(cells.obs["kind"].iloc[rows]),
        )
        assert (cells.X[rows] != frame.X).nnz == 0
    assert epochs[0] != epochs[1] and (cells.X.getnnz(1) == 0).any()
    for window in epochs[0] + epochs[1]:
        assert window != sorted(window) and set(np.bincount(np.array(window) // 16)) == {0, 16}
