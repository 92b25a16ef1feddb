"""`client.read` against anndata's own reading of the files."""

import os

import numpy as np
import pytest

import cellfeed
from tests.support import Server, dense, make_cells


def assert_same(found, expected, columns):
    assert list(found.obs_names) == list(expected.obs_names) and list(found.var_names) == list(expected.var_names)
    np.testing.assert_array_equal(dense(found.X), dense(expected.X))
    for name in columns:
        mine, theirs = (cells.obs[name].astype(object).where(cells.obs[name].notna()) for cells in (found, expected))
        assert mine.equals(theirs), name


def test_everything_and_a_filter(atlas):
    client, stored = cellfeed.connect(atlas.address), list(atlas.cells.obs)
    whole = client.read()
    assert_same(whole, atlas.cells, stored)
    assert set(whole.obs) == {*stored, "feed_source"}
    few = client.read(where="kind == 'B'", genes=["g00007", "g00002"], obs="kind")
    assert_same(few, atlas.cells[atlas.cells.obs["kind"] == "B", ["g00007", "g00002"]], ["kind"])
    assert list(few.obs) == ["kind"] and list(few.obs["kind"].cat.categories) == ["B"]


@pytest.mark.filterwarnings("ignore:Observation names are not unique")
def test_rows_and_names_keep_their_order_and_repeats(atlas):
    client, rows = cellfeed.connect(atlas.address), [900, 3, 402, 3]
    assert_same(client.read(rows=rows), atlas.cells[rows], ["age"])
    assert_same(client.read(names=atlas.cells.obs_names[rows]), atlas.cells[rows], ["note"])
    assert (
        client.read(rows=rows[:3], layer=None).obs["depth"].tolist() == atlas.cells.obs["depth"].iloc[rows[:3]].tolist()
    )
    with pytest.raises(cellfeed.Error, match="no cell has 1 of the names: 'nobody'"):
        client.read(names=[atlas.cells.obs_names[0], "nobody"])


@pytest.mark.filterwarnings("ignore:.*same cells")
def test_var_shared_names_and_a_result_too_large(tmp_path):
    cells = make_cells(4_000, genes=2_000, density=0.9)
    cells.var["length"] = np.arange(2_000) * 3
    cells.write_h5ad(tmp_path / "0.h5ad")
    for number in range(1, 100):
        os.link(tmp_path / "0.h5ad", tmp_path / f"{number}.h5ad")
    with Server(tmp_path) as server:
        client, name = cellfeed.connect(server.address), cells.obs_names[5]
        with pytest.raises(cellfeed.Error, match=r"400,000 cells would take about 5\.\d+ GiB"):
            client.read()
        with pytest.raises(cellfeed.Error, match=r"several cells are named.*feed_source"):
            client.read(names=name)
        one = client.read(names=name, where="feed_source == '7.h5ad'", genes=list(cells.var_names[[9, 2]]))
        assert_same(one, cells[5, [9, 2]], ["kind"])
        assert one.var["length"].tolist() == [27, 6]
