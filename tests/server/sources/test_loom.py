import json

import h5py
import numpy as np
import pytest

from cellfeed_proto.errors import DataError
from tests.server.sources.gene_major_writers import write_loom
from tests.server.sources.opened import column, matrix, opened
from tests.support import counts, make_cells, public
from tests.web import WebServer

CELLS = make_cells(150, genes=[f"β{number}" for number in range(70)], prefix="é&")
CELLS.layers["spliced"], CELLS.obsm["pca"] = counts(150, 70, 5).astype(np.uint16), np.arange(450.0).reshape(150, 3)


@pytest.mark.parametrize("name", ["loompy_test.loom", "scvi_mpfc-starmap.loom"])
def test_public_files_match_their_manifest(name):
    (entry,) = (e for e in json.loads(public("more/manifest.json").read_text())["files"] if e["file"] == name)
    found = matrix(opened(public(f"more/{name}")))
    assert [list(found.shape), np.count_nonzero(found), found.sum()] == [entry[key] for key in ("shape", "nnz", "sum")]


@pytest.mark.parametrize(
    ("version", "storage"),
    [
        (2, {}),
        (3, {}),
        (3, {"chunks": None}),
        (3, {"chunks": (1, 150), "compression": "lzf"}),
        (2, {"chunks": (70, 1)}),
    ],
)
def test_matrices_and_attributes(tmp_path, version, storage):
    member = opened(write_loom(tmp_path / "a.loom", CELLS, version, **storage))
    np.testing.assert_array_equal(matrix(member), CELLS.X.toarray())
    np.testing.assert_array_equal(matrix(member, "spliced"), CELLS.layers["spliced"].toarray())
    np.testing.assert_array_equal(member.source.obsm["pca"].slice(0, 150), CELLS.obsm["pca"])
    assert member.layers["X"].genes.names.to_pylist() == list(CELLS.var_names)
    assert column(member, None) == list(CELLS.obs_names)
    assert [column(member, name) for name in ("kind", "depth")] == [list(CELLS.obs[n]) for n in ("kind", "depth")]
    assert member.layers["X"].sample.row_entries == pytest.approx(CELLS.X.nnz / 150, rel=0.5)


def test_on_a_web_server(tmp_path):
    write_loom(tmp_path / "a.loom", CELLS)
    with WebServer(tmp_path) as web:
        member = opened(f"{web.url}/a.loom")
        np.testing.assert_array_equal(matrix(member), CELLS.X.toarray())
        assert column(member, "depth") == list(CELLS.obs["depth"])


def test_a_damaged_file_is_named_with_the_cause(tmp_path):
    path = write_loom(tmp_path / "a.loom", CELLS)
    with h5py.File(path, "a") as file:
        file["col_attrs/short"] = np.arange(149)
    with pytest.raises(DataError, match=r"a\.loom: its matrix has 150 cells but col_attrs/short has 149"):
        opened(path)
    with h5py.File(path, "a") as file:
        del file["matrix"]
    with pytest.raises(DataError, match=r"a\.loom: /matrix is missing"):
        opened(path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(DataError, match=r"a\.loom: it is truncated"):
        opened(path)
