"""How much of a Parquet file is read and held, locally and by URL."""

import anndata
import numpy as np
import pyarrow as pa
import pytest
from scipy import sparse

import cellfeed
from cellfeed_proto.errors import DataError
from cellfeed_server.config.options import SourceSpec
from cellfeed_server.sources.discovery.discover import expand
from tests.server.sources.opened import matrix, open_member, opened
from tests.server.sources.parquet_writers import write, write_genes, write_tahoe, write_x_atlas
from tests.server.sources.test_stores import s3  # noqa: F401  (a fixture)
from tests.support import Server, assert_rows, make_cells
from tests.web import WebServer

CELLS, LENGTH = 4_100, 2_000


@pytest.fixture(scope="module")
def huge(tmp_path_factory):
    """One row group of 8.2 million entries, which are 131 MB as Arrow's lists."""
    folder, random = tmp_path_factory.mktemp("huge"), np.random.default_rng(0)
    tokens = (2 * np.arange(LENGTH) + random.integers(0, 2, (CELLS, LENGTH))).ravel()
    values, offsets = random.integers(1, 9, CELLS * LENGTH).astype(np.float64), np.arange(CELLS + 1) * LENGTH
    lists = {"gene_token_id": tokens, "gene_expression": values}
    table = pa.table({name: pa.LargeListArray.from_arrays(offsets, entries) for name, entries in lists.items()})
    write_genes(folder / "metadata/gene_metadata.parquet", [f"g{i}" for i in range(2 * LENGTH)], first=0)
    return write(table, folder / "data/huge.parquet"), sparse.csr_matrix((values, tokens, offsets))


def test_a_huge_row_group_is_decoded_a_little_at_a_time(huge):
    stored, before = opened(huge[0]).layers["X"].matrix, pa.total_allocated_bytes()
    assert (stored.chunk_rows, stored.whole_pass) == (CELLS, True)
    held = [pa.total_allocated_bytes() - before + band.data.nbytes + band.indices.nbytes for band in stored.bands()]
    assert max(held) < 16 * CELLS * LENGTH / 3


@pytest.mark.filterwarnings("ignore::cellfeed.Warning")
def test_a_huge_row_group_is_fetched_once_and_not_after_a_restart(huge, tmp_path):
    path, expected = huge

    def epoch():
        with Server(f"{web.url}/data/huge.parquet", memory="8MiB", cache_dir=tmp_path) as server:
            web.requests.clear()
            cells = cellfeed.RemoteDataset(server.address, batch_size=512, layout="scipy")
            assert sum(map(len, assert_rows(cells, expected))) == CELLS
            return sum(stop - start for _, start, stop in web.requests) / path.stat().st_size

    with WebServer(path.parent.parent) as web:
        assert 0.9 < epoch() < 1.1
        assert epoch() < 0.001


def test_by_url_the_gene_table_is_read_once_and_a_replaced_file_is_named(tmp_path):
    parts = [make_cells(120, seed=seed) for seed in range(3)]
    paths = sorted((write_tahoe(tmp_path, parts) / "data").iterdir())
    with WebServer(tmp_path) as web:
        first = opened(f"{web.url}/data/{paths[0].name}?download=true")
        web.requests.clear()
        others = [opened(f"{web.url}/data/{path.name}") for path in paths[1:]]
        assert sum("gene_metadata" in name for name, *_ in web.requests) == len(others)  # Each asks for its version.
        for member, part in zip([first, *others], parts, strict=True):
            assert np.array_equal(matrix(member), part.X.toarray())
        paths[0].write_bytes(paths[1].read_bytes())
        with pytest.raises(DataError, match="id: it was changed or replaced"), first.reading():
            matrix(first)
        with pytest.raises(DataError, match=r"gene table http://\S+/absent.parquet does not exist"):
            opened(f"{web.url}/data/{paths[1].name}", gene_table=f"{web.url}/absent.parquet?signature=secret")


def test_an_atlas_opens_from_a_bucket(tmp_path, s3, monkeypatch):  # noqa: F811
    (client, endpoint, env), parts = s3, [make_cells(120, seed=seed) for seed in range(2)]
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    write_tahoe(tmp_path / "tahoe", parts)
    write_x_atlas(tmp_path / "orion", parts)
    for path in tmp_path.rglob("*.parquet"):
        client.upload_file(str(path), "cells", str(path.relative_to(tmp_path)))
    for path in ("tahoe", "orion/data/", "orion/data/*.parquet"):
        specs = expand(SourceSpec(path=f"s3://cells/{path}", s3_endpoint=endpoint))
        rows = np.concatenate([matrix(open_member(spec, "id", 2, None, {})) for spec in specs])
        assert np.array_equal(rows, anndata.concat(parts).X.toarray())
