"""Parquet with a row for each cell, against the AnnData that it was written from."""

import os
from types import SimpleNamespace

import anndata
import numpy as np
import pyarrow as pa
import pytest
from scipy import sparse

import cellfeed
from cellfeed_proto.errors import DataError
from cellfeed_server.config.options import SourceSpec
from cellfeed_server.dataset.options import meaningless_options
from cellfeed_server.sources.discovery.discover import expand
from tests.server.sources.opened import column, matrix, opened
from tests.server.sources.parquet_writers import tahoe_table, write, write_genes, write_tahoe, write_x_atlas
from tests.support import Server, assert_rows, labels, make_cells, whole

GENES = [f"g{i:05}" for i in range(60)]
OWN = {"gene_column": "ids", "value_column": "counts", "name_column": "cell", "token_column": "id"}


@pytest.fixture(scope="module")
def atlases(tmp_path_factory):
    folder, parts = tmp_path_factory.mktemp("parquet"), [make_cells(n, seed=n, density=0.05) for n in (230, 1, 100)]
    (folder / "h5ad").mkdir()
    for number, part in enumerate(parts):
        part.write_h5ad(folder / f"h5ad/{number}.h5ad")
    paths = {"h5ad": folder / "h5ad", "tahoe": write_tahoe(folder / "tahoe", parts)}
    paths["x-atlas"] = write_x_atlas(folder / "x-atlas", parts)
    with Server(datasets={name: {"paths": [path]} for name, path in paths.items()}) as server:
        yield SimpleNamespace(address=server.address, folder=folder, parts=parts, cells=anndata.concat(parts))


def found(path, **options):
    return [os.path.basename(spec.path) for spec in expand(SourceSpec(path=str(path), **options))]


@pytest.mark.parametrize("name", ["tahoe", "x-atlas"])
def test_an_atlas_gives_the_batches_of_its_h5ad(atlases, name):
    def read(dataset):
        options = {"obs": ["kind", "depth", "score", "feed_name"], "order": cellfeed.Shuffle(8, 64), "seed": 3}
        cells = cellfeed.RemoteDataset(atlases.address, dataset, batch_size=32, **options)
        return cells, list(cells)

    (ours, batches), (theirs, expected) = read(name), read("h5ad")
    assert assert_rows(batches, atlases.cells.X) == assert_rows(expected, atlases.cells.X)
    assert list(ours.genes) == GENES and list(ours.categories["kind"]) == list(theirs.categories["kind"])
    for batch, other in zip(batches, expected, strict=True):
        assert batch["X"].dtype == other["X"].dtype
        for key, values in other["obs"].items():
            assert type(batch["obs"][key]) is type(values) and np.array_equal(batch["obs"][key], values)
    cells, batch = whole(atlases.address, name, obs=["kind"], where="donor == 'D1'")
    assert labels(cells, batch, "kind") == atlases.cells.obs.query("donor == 'D1'")["kind"].tolist()


@pytest.mark.parametrize("path", ["", "data", "data/*", "*", "**/*.parquet"])
def test_only_the_files_of_cells_are_sources(atlases, path):
    assert set(found(atlases.folder / "tahoe" / path)) == {f"train-{n:05}-of-00003.parquet" for n in range(3)}
    assert set(found(atlases.folder / "x-atlas" / path)) == {f"HCT116_Batch{n}.parquet" for n in range(3)}


def test_a_folder_and_a_glob_serve_parquet_beside_other_formats(atlases):
    names = ("{}.h5ad", "train-{:05}-of-00003.parquet", "HCT116_Batch{}.parquet")
    expected = [name.format(number) for name in names for number in range(3)]
    assert found(atlases.folder) == found(atlases.folder / "*") == expected


def test_a_table_of_other_things_is_no_source(atlases, tmp_path):
    write(tahoe_table(atlases.parts[1]), tmp_path / "cells.parquet")
    write(pa.table({"cell": ["a"], "genes": [["KRAS"]]}), tmp_path / "labels.parquet")
    write_genes(tmp_path / "gene_metadata.parquet", GENES)
    assert found(tmp_path) == ["cells.parquet"]
    with pytest.raises(DataError, match=r"only gene_metadata.parquet, sample_metadata.parquet .* gene_column"):
        found(atlases.folder / "tahoe/metadata")
    with pytest.raises(DataError, match=r"gene_metadata.parquet: .* no matrix of cells"):
        opened(tmp_path / "gene_metadata.parquet")


def test_files_share_one_gene_table_and_find_it_past_links(atlases, tmp_path):
    first, second = (opened(path) for path in sorted((atlases.folder / "tahoe/data").iterdir())[:2])
    assert first.layers["X"].var is second.layers["X"].var
    os.rename(write(tahoe_table(atlases.parts[0]), tmp_path / "blobs/0a1b.parquet"), tmp_path / "blobs/0a1b")
    write_genes(tmp_path / "snapshot/metadata/gene_metadata.parquet", GENES)
    (tmp_path / "snapshot/data").mkdir()
    (link := tmp_path / "snapshot/data/cells.parquet").symlink_to(tmp_path / "blobs/0a1b")
    member = opened(link, gene_key="ensembl_id")
    assert member.layers["X"].genes.names.to_pylist() == [f"E{gene}" for gene in GENES]
    assert np.array_equal(matrix(member), atlases.parts[0].X.toarray())


@pytest.mark.parametrize(
    ("sizes", "chunk_rows", "aligned"), [([50, 50, 0, 50, 50, 30], 50, True), ([30, 0, 200], 40_900 / 230, False)]
)
def test_any_rows_of_any_row_groups(atlases, tmp_path, sizes, chunk_rows, aligned):
    import pyarrow.parquet as pq

    cells, table, random = atlases.parts[0], tahoe_table(atlases.parts[0]), np.random.default_rng(0)
    with pq.ParquetWriter(tmp_path / "cells.parquet", table.schema) as writer:
        for start, size in zip(np.cumsum([0, *sizes]), sizes, strict=False):
            writer.write_table(table.slice(start, size))
    write_genes(tmp_path / "gene_metadata.parquet", GENES)
    member = opened(tmp_path / "cells.parquet")
    stored = member.layers["X"].matrix
    assert (stored.chunk_rows, stored.aligned, stored.whole_pass) == (pytest.approx(chunk_rows), aligned, False)
    for count in (1, 2, 3, 20, 200):
        rows = np.sort(random.choice(230, count, replace=False))
        assert (sparse.csr_matrix(stored.read(rows)[::-1], (count, 60)) != cells.X[rows]).nnz == 0
        names = member.column(None, rows[0], rows[-1] + 1).array.to_pylist()
        assert names == list(cells.obs_names[rows[0] : rows[-1] + 1])


@pytest.mark.parametrize(
    ("tokens", "kind"), [([7, 0, 3], pa.uint16()), ([10**12, -4, 3], pa.int64()), (["z", "a", "m"], pa.string())]
)
@pytest.mark.parametrize("values", [pa.int32(), pa.float16()])
def test_options_name_another_layout(tmp_path, tokens, kind, values):
    last, first, middle = tokens
    columns = {
        "ids": pa.array([[last, first], [], [middle, middle]], pa.list_(kind)),
        "counts": pa.ListArray.from_arrays([0, 2, 2, 4], np.array([1, 2, 3, 4], values.to_pandas_dtype())),
        "cell": ["a", "b", "c"],
        "kind": pa.array(["T", None, "B"]).dictionary_encode(),
        "embedding": [[0.5], [1.5], [2.5]],
    }
    path = write(pa.table(columns), tmp_path / "cells.parquet", row_group_size=2)
    genes = write(pa.table({"id": pa.array(tokens, kind), "gene_name": ["C", "A", None]}), tmp_path / "vocab.parquet")
    assert found(tmp_path, **OWN) == ["cells.parquet"]
    with pytest.raises(DataError, match=r"its lists are .*ids.* gene_column and value_column"):
        opened(path)
    member = opened(path, gene_table=str(genes), **OWN)
    block = member.layers["X"].matrix.read(np.arange(3))
    assert [part.tolist() for part in block] == [[0, 2, 2, 4], [2, 0, 1, 1], [1, 2, 3, 4]]
    assert member.layers["X"].genes.names.to_pylist() == ["A", str(middle), "C"]
    assert member.source.obs.columns == ["kind"] and not meaningless_options(member)
    assert (column(member, None), column(member, "kind")) == (["a", "b", "c"], ["T", None, "B"])


def test_what_decides_the_rows_is_in_the_cache_names_and_the_fingerprint(tmp_path):
    """Each change shows only after the rows that are sampled."""
    lists = {"ids": [[3]] * 99 + [[1, 4]], "counts": [[1]] * 99 + [[5, 6]], "others": [[1]] * 99 + [[5, 7]]}
    path = write(pa.table({**lists, "cell": list(map(str, range(100)))}), tmp_path / "cells.parquet")
    tables = [
        str(write(pa.table({"id": ids, "gene_name": ["A", "B", "C"]}), tmp_path / f"genes{ids[0]}.parquet"))
        for ids in ([1, 3, 4], [2, 3, 4])
    ]
    changes = [{}, {"value_column": "others"}, {"marker_token": 9}, {"gene_table": tables[1]}]
    records = [opened(path, **{**OWN, "gene_table": tables[0], **change}).record for change in changes]
    for mark in (lambda one: one.cache_file("matrix"), lambda one: one.names_digest, lambda one: one.identity):
        assert len(set(map(mark, records))) == len(changes)


@pytest.mark.parametrize(
    ("tokens", "values", "message"),
    [
        ([1, 63], [-2, 1], "row 99 has the token 63, which gene_metadata.parquet lacks"),
        ([1, 2], [-2, 1], "row 99 has the token 2, which"),
        ([1, -1], [-2, 1], "row 99 has the token -1, which"),
        ([1, 2**32 + 5], [-2, 1], "row 99 has the token 4294967301, which"),
        ([1, 5], [-2, 1, 2], "row 99 has 2 tokens but 3 values"),
        (None, [-2], "row 99 has a null for its list 'genes'"),
        ([1, None], [-2, 1], "row 99 has a null in its list 'genes'"),
        ([1, 5], [-2, None], "row 99 has a null in its list 'expressions'"),
        ([5, 1], [1, -2], "row 99 has the marker token 1 after its start"),
        ([1, 1], [-2, -2], "row 99 has the marker token 1 after its start"),
        ([1, 5], [3, -2], "row 99 begins with token 1 and value 3.0, but the marker"),
        ([5, 6], [-2, 1], "row 99 begins with token 5 and value -2.0, but the marker"),
    ],
)
def test_a_malformed_cell_is_refused(tmp_path, tokens, values, message):
    lists = {"genes": [[1, 3]] * 99 + [tokens], "expressions": [[-2.0, 1.0]] * 99 + [values]}
    write_genes(tmp_path / "gene_metadata.parquet", GENES)
    member = opened(write(pa.table(lists), tmp_path / "cells.parquet", row_group_size=40))
    with pytest.raises(DataError, match=f"^id: its {message}"), member.reading():
        matrix(member)


def test_a_marker_can_be_switched_off(tmp_path):
    write_genes(tmp_path / "gene_metadata.parquet", ["A", "B", "C"], first=0)
    path = write(pa.table({"genes": [[1, 2]], "expressions": [[4, 5]]}), tmp_path / "cells.parquet")
    with pytest.raises(DataError, match="set marker_token to none"):
        opened(path)
    assert matrix(opened(path, marker_token="none")).tolist() == [[0, 4, 5]]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[: len(data) // 2], "is cut short"),
        (lambda data: b"", "is empty"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: data[:4] + bytes(200) + data[204:], "is corrupt"),
        (lambda data: data[:-40] + b"\xff" * 34 + data[-6:], "is corrupt"),
    ],
)
@pytest.mark.parametrize("name", ["data/train-00000-of-00001.parquet", "metadata/gene_metadata.parquet"])
def test_a_damaged_file_is_named_with_the_cause(atlases, tmp_path, name, damage, message):
    path = write_tahoe(tmp_path, atlases.parts[2:]) / name
    path.write_bytes(damage(path.read_bytes()))
    (spec,) = expand(SourceSpec(path=str(tmp_path)))
    with pytest.raises(DataError, match=f"{name}: it.* {message}"):
        opened(spec.path)


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (None, {}, "gene table is missing: there is no .*/metadata/gene_metadata.parquet"),
        (None, {"gene_table": "absent.parquet"}, "gene table absent.parquet does not exist"),
        ({"token_id": [3, 3]}, {}, "has the token 3 more than once"),
        ({"token_id": [3, None]}, {}, "1 of its genes have no 'token_id'"),
        ({"id": [3]}, {}, "no column 'token_id' of tokens; set token_column"),
        ({"token_id": ["3"]}, {}, "its tokens are int64, and those of gene_metadata.parquet large_string"),
        ({"token_id": [3]}, {"value_column": "expression"}, "no column of lists 'expression' .* 'expressions'"),
        ({"token_id": [3]}, {"name_column": "cell"}, "no column 'cell' for name_column"),
    ],
)
def test_a_wrong_gene_table_or_option_is_refused(tmp_path, table, options, message):
    path = write(pa.table({"genes": [[1, 3]], "expressions": [[-2, 1]]}), tmp_path / "data/cells.parquet")
    if table is not None:
        write(pa.table(table), tmp_path / "metadata/gene_metadata.parquet")
    with pytest.raises(DataError, match=f"cells.parquet: .*{message}"):
        opened(path, **options)


def test_a_file_of_no_cells_opens(atlases, tmp_path):
    write_genes(tmp_path / "gene_metadata.parquet", GENES)
    member = opened(write(tahoe_table(atlases.parts[0]).slice(0, 0), tmp_path / "cells.parquet"))
    assert member.layers["X"].matrix.shape == (0, 60) and column(member, "kind") == []


def test_a_file_replaced_while_served_is_named(atlases, tmp_path):
    path = write_tahoe(tmp_path, atlases.parts[:1]) / "data/train-00000-of-00001.parquet"
    member = opened(path)
    write(tahoe_table(atlases.parts[2]), path)
    with pytest.raises(DataError, match="id: it was changed or replaced"), member.reading():
        matrix(member)
