"""A few genes are cached as such, with the totals of their whole rows."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cellfeed import Normalize, RemoteDataset, Shuffle
from tests.support import Server, assert_rows, dense, make_cells, run


def chosen(seed=0, n=100, of=2_000):
    columns = np.random.default_rng(seed).choice(of, n, replace=False)
    return columns, [f"g{column:05}" for column in columns]


def epoch(server, matrix, seed=0, **options):
    columns, genes = chosen(seed)
    cells = RemoteDataset(server.address, batch_size=4_096, genes=genes, layout="scipy", **options)
    assert sum(map(len, assert_rows(cells, matrix[:, columns]))) == matrix.shape[0]


def test_the_cache_holds_the_subset_alone_and_jobs_share_it(large):
    with Server(large.folder, memory="16MiB") as server:
        epoch(server, large.X)
        first = server.counters()
        # Up to two bytes a non-zero, and for each row its header, total and offset.
        assert first["ram_cache_bytes"] < 2 * large.X[:, chosen()[0]].nnz + 24 * large.n < large.packed / 8
        epoch(server, large.X, order=Shuffle(1), obs=["kind"], preprocess=[])
        later = server.counters()
        assert (later["source_bytes"], later["ram_cache_bytes"]) == (first["source_bytes"], first["ram_cache_bytes"])


def test_a_subset_outlives_a_restart_with_its_totals(large, tmp_path):
    columns, genes = chosen()
    expected = large.X[:, columns].multiply(1e4 / large.X.sum(1)).tocsr()
    for start in range(2):
        with Server(large.folder, memory="1MiB", cache_dir=tmp_path) as server:
            options = {"genes": genes, "preprocess": [Normalize()], "obs": ["feed_total"], "layout": "scipy"}
            for batch in RemoteDataset(server.address, batch_size=4_096, **options):
                np.testing.assert_allclose(dense(batch["X"]), dense(expected[batch["index"]]), rtol=1e-6)
                np.testing.assert_array_equal(batch["obs"]["feed_total"], large.X[batch["index"]].sum(1).A1)
            assert (server.counters()["source_bytes"] == 0) == bool(start)
    assert sum(path.stat().st_size for path in tmp_path.glob("v1/*")) < large.packed / 6


@pytest.mark.parametrize("memory", ["256MiB", "2MiB"])
def test_a_subset_is_cut_from_whole_rows_that_either_cache_holds(large, tmp_path, memory):
    with Server(large.folder, memory=memory, cache_dir=tmp_path) as server:
        assert run("warm", server.address).returncode == 0
        before = server.counters()["source_bytes"]
        epoch(server, large.X)
        assert server.counters()["source_bytes"] == before


def test_a_sweep_over_gene_lists_shares_its_reads_of_the_source(large):
    with Server(large.folder) as server, ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda seed: epoch(server, large.X, seed), range(8)))
        assert server.counters()["source_bytes"] < 4 * large.stored


def test_detected_genes_are_counted_over_the_whole_row(large):
    with Server(large.folder) as server:
        options = {"genes": chosen()[1], "obs": ["feed_detected"], "layout": "scipy"}
        batch = next(iter(RemoteDataset(server.address, batch_size=256, **options)))
        np.testing.assert_array_equal(batch["obs"]["feed_detected"], large.X[batch["index"]].getnnz(1))


def test_a_damaged_subset_on_disk_is_read_again(tmp_path):
    cells = make_cells(12_000, genes=2_000, density=0.25)
    cells.write_h5ad(tmp_path / "a.h5ad")
    with Server(tmp_path / "a.h5ad", memory="1MiB", cache_dir=tmp_path / "cache") as server:
        epoch(server, cells.X)
        largest = max((tmp_path / "cache/v1").iterdir(), key=lambda path: path.stat().st_size)
        with largest.open("r+b") as file:
            file.seek(-20_000, 2)
            file.write(bytes(range(250)) * 40)
        epoch(server, cells.X)
        assert server.counters()["disk_cache_faults"]
