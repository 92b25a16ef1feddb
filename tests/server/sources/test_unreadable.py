import h5py
import numpy as np
import pytest

from cellfeed_proto.errors import DataError
from cellfeed_server.config.options import SourceSpec
from tests.server.sources.opened import cautions, matrix, open_member, opened
from tests.support import make_cells

CELLS = make_cells(50)


def with_a_layer(path, **options):
    cells = CELLS.copy()
    cells.layers["counts"] = cells.X
    cells.write_h5ad(path, **options)
    return path


@pytest.mark.parametrize("options", [{"compression": "gzip"}, {"compression": "gzip", "fletcher32": True}])
def test_a_corrupt_layer_costs_only_itself_unless_it_is_served_as_x(tmp_path, options):
    with h5py.File(path := with_a_layer(tmp_path / "a.h5ad"), "a") as file:
        group = file["layers/counts"]
        array = group.create_dataset("data", data=group.pop("data")[:], **options)
        array.id.write_direct_chunk((0,), b"not a gzip stream")
    member = opened(path)
    assert list(member.layers) == ["X"] and "left out" in cautions(member)["layer", "counts"]
    np.testing.assert_array_equal(matrix(member), CELLS.X.toarray())
    with pytest.raises(DataError, match=r"a\.h5ad"):
        opened(path, layer="counts")


def test_a_chunk_that_must_be_decoded_whole_needs_twice_its_size_in_the_budget(tmp_path):
    with h5py.File(path := with_a_layer(tmp_path / "a.h5ad"), "a") as file:
        del file["layers/counts"]
        for name in ("layers/counts", "obsm/wide"):
            file.create_dataset(name, CELLS.shape, "f4", chunks=(10**6, 60), maxshape=(None, 60), compression="lzf")
    member = open_member(SourceSpec(path=str(path)), "id", 8, None, {}, 128 << 20)
    assert list(member.layers) == ["X"] and set(cautions(member)) == {("layer", "counts"), ("obsm", "wide")}
    with pytest.raises(DataError, match=r"chunks of 240 MB.*--memory to 458MiB"):
        open_member(SourceSpec(path=str(path), layer="counts"), "id", 8, None, {}, 128 << 20)
    assert "counts" in open_member(SourceSpec(path=str(path)), "id", 8, None, {}, 458 << 20).layers
