"""A source's options take effect, or are known not to."""

import h5py
import numpy as np
import pytest

from cellfeed_proto.errors import DataError
from cellfeed_server.config.options import SourceSpec
from cellfeed_server.dataset.members import open_member
from tests.server.sources.writers import write
from tests.support import make_cells

GENOMES = ["GRCh38", "mm10", "GRCh38", "mm10", ""]
TYPES = ["Gene Expression"] * 4 + ["Antibody Capture"]


def member(path, **options):
    return open_member(SourceSpec(path=str(path), **options), "source", 8, None, {})


@pytest.mark.parametrize("kind", ["10x-v3", "h5ad", "zarr2"])
def test_genome_chooses_among_the_features_of_any_source_that_names_their_genomes(tmp_path, kind):
    cells, path = make_cells(20, genes="abcde"), tmp_path / "source"
    cells.var["genome"], cells.var["feature_types"] = GENOMES, TYPES
    write(kind, cells, path)
    if kind == "10x-v3":
        with h5py.File(path, "a") as file:
            del file["matrix/features/feature_type"]
            file["matrix/features"].update(genome=np.array(GENOMES, "S"), feature_type=np.array(TYPES, "S"))
    mouse = member(path, genome="mm10")
    assert mouse.views["X"].genes.names.to_pylist() == ["b", "d"]
    assert mouse.views["X"].genes.kept.tolist() == [1, 3]
    assert not mouse.unused_options
    assert member(path, genome="mm10", feature_types="all").views["X"].genes.names.to_pylist() == ["b", "d", "e"]
    with pytest.raises(DataError, match="no genome 'mm39'; choose from 'GRCh38', 'mm10'"):
        member(path, genome="mm39")


def test_options_that_mean_nothing_for_a_source_are_listed(tmp_path):
    cells = make_cells(20)
    write("h5ad", cells, tmp_path / "a.h5ad")
    write("10x-v2", cells, tmp_path / "b.h5")
    options = {"genome": "GRCh38", "measurement": "RNA", "timestamp": 10**12, "attribute": "a"}
    options |= {"tiledb_config": {"a": "b"}, "s3_endpoint": "127.0.0.1", "s3_region": "r", "s3_anonymous": True}
    found = member(tmp_path / "a.h5ad", numeric=["depth", "dept"], **options).unused_options
    assert found == {*options, "numeric 'dept'"}
    assert not member(tmp_path / "a.h5ad", feature_types="all").unused_options
    assert not member(tmp_path / "b.h5", genome="GRCh38").unused_options
