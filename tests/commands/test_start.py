"""What a new interpreter loads on its way to a first batch. Other tests' servers are copies of one that has it all."""

from pathlib import Path

import cellfeed
from tests.server.sources.writers import write
from tests.support import assert_rows, labels, make_cells, whole, write_files


def test_serving_h5ad_loads_no_library_that_it_does_not_need(tmp_path):
    cells = write_files(tmp_path, [30, 40])
    with cellfeed.local(tmp_path) as server:
        _, batch = whole(server.address, obs=["kind"])
        mapped = Path(f"/proc/{server.pid}/maps").read_text()
    assert_rows([batch], cells.X)
    assert "/h5py/" in mapped
    assert [name for name in ("/pandas/", "/pyarrow/_parquet", "/tiledb", "/torch/") if name in mapped] == []


def test_soma_and_cellarr_get_the_pandas_that_was_put_off(tmp_path):
    cells = make_cells(40)
    for kind in ("soma", "cellarr"):
        with cellfeed.local(write(kind, cells, tmp_path / kind)["path"]) as server:
            dataset, batch = whole(server.address, obs=["kind"])
        assert_rows([batch], cells.X)
        assert labels(dataset, batch, "kind") == list(cells.obs["kind"])
