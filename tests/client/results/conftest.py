"""A folder that predict wrote."""

from types import SimpleNamespace

import pytest

from cellfeed import (
    predict,
)
from tests.client.results.support import WEIGHTS, embed, stream
from tests.support import Server, write_files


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
