"""A source's options take effect, or are known not to."""

import anndata
import h5py
import numpy as np
import pytest

import cellfeed
from cellfeed_proto.errors import DataError
from cellfeed_server.config.options import SourceSpec
from cellfeed_server.config.settings import DatasetConfig
from cellfeed_server.dataset.options import meaningless_options, unused_options
from tests.server.sources.opened import open_member
from tests.server.sources.writers import write
from tests.support import Server, make_cells, whole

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
    assert mouse.layers["X"].genes.names.to_pylist() == ["b", "d"]
    assert mouse.layers["X"].genes.kept.tolist() == [1, 3]
    assert not meaningless_options(mouse)
    assert member(path, genome="mm10", feature_types="all").layers["X"].genes.names.to_pylist() == ["b", "d", "e"]
    with pytest.raises(DataError, match="no genome 'mm39'; choose from 'GRCh38', 'mm10'"):
        member(path, genome="mm39")


def test_options_that_mean_nothing_for_a_source_are_listed(tmp_path):
    cells = make_cells(20)
    write("h5ad", cells, tmp_path / "a.h5ad")
    write("10x-v2", cells, tmp_path / "b.h5")
    options = {"genome": "GRCh38", "measurement": "RNA", "timestamp": 10**12, "attribute": "a"}
    options |= {"tiledb_config": {"a": "b"}, "s3_endpoint": "127.0.0.1", "s3_region": "r", "s3_anonymous": True}
    assert meaningless_options(member(tmp_path / "a.h5ad", **options)) == {*options}
    (finding,) = unused_options(DatasetConfig(), [member(tmp_path / "a.h5ad", numeric=["depth", "dept"])], [])
    assert finding.code == "unused_option" and "numeric 'dept'" in finding.cause
    assert not meaningless_options(member(tmp_path / "a.h5ad", feature_types="all"))
    assert not meaningless_options(member(tmp_path / "b.h5", genome="GRCh38"))


def named(path, genes, seed=0, **var):
    cells = make_cells(20, genes=genes, seed=seed, density=0.5)
    cells.var = cells.var.assign(**var)
    cells.write_h5ad(path)
    return cells


def test_genome_chooses_by_prefix_where_no_column_names_it(tmp_path):
    genes = ["hg19_A", "mm10___B", "hg19_C", "mm10___D", "CD3_TotalSeqB"]
    named(path := tmp_path / "a.h5ad", genes, feature_types=TYPES)
    assert member(path, genome="mm10").layers["X"].genes.kept.tolist() == [1, 3]
    assert member(path, genome="mm10", feature_types="all").layers["X"].genes.kept.tolist() == [1, 3, 4]
    assert not meaningless_options(member(path, genome="mm10"))
    with pytest.raises(DataError, match="no genome 'mm39'; choose from 'hg19', 'mm10'"):
        member(path, genome="mm39")


IDLE = {
    "genome": "mm10",
    "measurement": "RNA",
    "timestamp": 10**12,
    "attribute": "a",
    "gene_column": "ids",
    "marker_token": 0,
    "numeric": ["dept"],
    "rename": {"knid": "type"},
    "constants": {"feed_source": "x"},
    "obs_key": "cell",
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("options")
    plain = named(folder / "plain.h5ad", ["mm10_B", "mm10_D"])
    named(folder / "bare.h5ad", "AB", 1)
    parts = [
        named(folder / "column.h5ad", ["hg19_A", "mm10_B", "mm10_D"], 2, genome=["hg19", "mm10", "mm10"])[:, 1:],
        named(folder / "prefix.h5ad", ["hg19_A", "mm10_B", "mm10_D"], 3)[:, 1:],
        plain,
    ]
    named(folder / "ids.h5ad", ["mm10_B", "mm10_D"], 4)
    named(folder / "mixed.h5ad", "AB", 5, gene_ids=["ENSG00000000001", "ENSMUSG00000000001"])
    bare = {"paths": [folder / "bare.h5ad"]}
    datasets = {option: {**bare, option: value} for option, value in IDLE.items()}
    datasets["access"] = {**bare, "s3_region": "r", "requester_pays": True, "tiledb_config": {"a": "b"}}
    datasets["some"] = {"paths": [folder / f"{name}.h5ad" for name in ("column", "prefix", "plain")], "genome": "mm10"}
    datasets["mixed"] = {"paths": [folder / "plain.h5ad", folder / "mixed.h5ad"], "genome": "mm10"}
    datasets["two"] = {"paths": [folder / "plain.h5ad", folder / "ids.h5ad"], "measurement": "RNA"}
    with Server(datasets=datasets) as server:
        yield server.address, parts


@pytest.mark.parametrize("option", IDLE)
def test_an_option_that_chooses_or_changes_nothing_is_refused(served, option):
    with pytest.raises(cellfeed.Error, match=f"(?s){option}.*unused_option"):
        whole(served[0], option)
    assert whole(served[0], option, allow=["unused_option"])[0].n_cells == 20


def test_an_option_that_says_where_data_is_may_do_nothing(served):
    assert whole(served[0], "access")[0].n_cells == 20


def test_a_job_on_some_sources_is_refused_too(served):
    with pytest.raises(cellfeed.Error, match="measurement does nothing"):
        whole(served[0], "two", sources=["ids.h5ad"])


def test_a_shared_genome_holds_for_every_source_or_is_refused(served):
    address, parts = served
    assert (whole(address, "some")[1]["X"] != anndata.concat(parts).X).nnz == 0
    with pytest.raises(cellfeed.Error, match=r"mixed\.h5ad.*cannot tell them apart"):
        whole(address, "mixed")
    assert whole(address, "mixed", sources=["plain.h5ad"])[0].n_cells == 20
