import gc
import os

import numpy as np
import pytest
from scipy import sparse

from cellfeed_server.sources.matrices.scratch import Scratch, _ScratchFile
from tests.server.sources.opened import matrix, opened
from tests.support import make_cells


@pytest.fixture
def quick_collections():
    """A collection then walks only what the test has made, and not every library's objects."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


def test_a_source_that_is_opened_again_and_again_reuses_its_scratch_room(tmp_path, quick_collections):
    cells = make_cells(300, density=0.5)
    cells.X = sparse.csc_matrix(cells.X)
    cells.write_h5ad(tmp_path / "a.h5ad")
    gc.collect()
    file, sizes = _ScratchFile.shared(), []
    for _ in range(6):
        member = opened(tmp_path / "a.h5ad")  # As on a reload, the last one lives until this one is open.
        np.testing.assert_array_equal(matrix(member), cells.X.toarray())
        gc.collect()
        sizes.append(os.fstat(file.descriptor).st_size)
    assert 0 < max(sizes[2:]) <= max(sizes[:2])


def test_room_that_is_given_back_leaves_its_neighbours_whole():
    random, live = np.random.default_rng(0), {}
    for key in random.integers(0, 6, 100).tolist():
        values = random.integers(0, 99, random.integers(1, 5_000))
        live[key] = Scratch(values.nbytes), values
        live[key][0].write(values, 0)
        for scratch, expected in live.values():
            found = scratch.read(expected.dtype, np.array([0]), np.array([len(expected)]))
            np.testing.assert_array_equal(found, expected)
