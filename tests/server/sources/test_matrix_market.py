import gzip
import json

import numpy as np
import pytest
from scipy.io import mmread

from cellfeed_proto.errors import DataError
from cellfeed_server.config.options import SourceSpec
from cellfeed_server.dataset.options import meaningless_options
from cellfeed_server.sources.discovery.discover import expand
from cellfeed_server.sources.formats.matrix_market import matrix as market
from tests.server.sources.gene_major_writers import V2_NAMES, V3_NAMES, market_text, put, write_market
from tests.server.sources.opened import column, matrix, opened
from tests.support import make_cells, public
from tests.web import WebServer

CELLS = make_cells(40, genes=30)
DENSE = CELLS.X.toarray()
TEXT = market_text(CELLS.X.T.astype(np.int32))
BANNER, _, SIZES, *LINES = TEXT.splitlines()


def text_of(lines, banner=BANNER, end="\n"):
    return "".join(line + end for line in (banner, SIZES, *lines))


def served(path, **options):
    return [spec.path.removeprefix(f"{path}/") for spec in expand(SourceSpec(path=str(path), **options))]


def genes(member):
    return member.layers["X"].genes.names.to_pylist()


@pytest.mark.parametrize("folder", ["mtx_cellranger_v1", "mtx_cellranger_v3", "mtx_geo_prefixed"])
def test_public_folders_match_their_manifest(folder):
    top, entries = public("more"), json.loads(public("more/manifest.json").read_text())["files"]
    entries = [entry for entry in entries if entry["file"].startswith(folder) and "shape" in entry]
    assert [f"{folder}/{name}" for name in served(top / folder)] == [entry["file"] for entry in entries]
    for entry in entries:
        found = matrix(opened(top / entry["file"]))
        assert [list(found.shape), np.count_nonzero(found), found.sum()] == [entry[k] for k in ("shape", "nnz", "sum")]
        np.testing.assert_array_equal(found, mmread(top / entry["file"]).T.toarray())


TEXTS = {
    "in no order": (text_of(np.random.default_rng(0).permutation(LINES)), DENSE),
    "padded": (text_of(["  " + line.replace(" ", " \t ") + " " for line in LINES] + ["", ""], end="\r\n"), DENSE),
    "whole numbers as R writes them": (text_of(f"{line}.0e+00" for line in LINES), DENSE),
    "real": (market_text(CELLS.X.T.astype(np.float64) / 8), DENSE / 8),
    "pattern": (market_text(CELLS.X.T, field="pattern"), DENSE != 0),
    "array": (market_text(DENSE.T), DENSE),
    "cells by genes": (market_text(CELLS.X), DENSE),
    "no entries": (f"{BANNER}\n30 40 0\n", 0 * DENSE),
}


@pytest.mark.parametrize("case", TEXTS)
def test_every_way_of_writing_the_entries(tmp_path, monkeypatch, case):
    monkeypatch.setattr(market, "BLOCK_BYTES", 100)
    text, expected = TEXTS[case]
    np.testing.assert_array_equal(matrix(opened(write_market(tmp_path, CELLS, text=text))), expected)


NAMES = [
    ("GSM{}_matrix.mtx.gz", "GSM{}_barcodes.tsv.gz", "GSM{}_features.tsv.gz"),
    ("GSM{}-matrix.mtx", "GSM{}.barcodes.tsv.gz", "GSM{}_genes.tsv"),
    ("s{}matrix.mtx", "s{}barcodes.tsv", "s{}genes.tsv"),
    ("GSE_matrix_s{}.mtx.gz", "GSE_barcodes_s{}.tsv.gz", "GSE_features_s{}.tsv.gz"),
    ("s{}.mtx.gz", "s{}_barcodes.tsv.gz", "s{}_genes.txt.gz"),
    ("s{}_counts.mtx", "s{}_barcodes.tsv", "GSE_features.tsv"),
    tuple(f"s{{}}_filtered_feature_bc_matrix_{name}" for name in V3_NAMES),
]


@pytest.mark.parametrize("names", NAMES, ids=lambda names: names[0])
def test_samples_in_one_folder_find_their_own_tables(tmp_path, names):
    samples = {number: make_cells(9, seed=number) for number in (1, 11)}
    paths = [write_market(tmp_path, cells, [name.format(n) for name in names]) for n, cells in samples.items()]
    assert served(tmp_path) == sorted(path.name for path in paths)
    for member, cells in zip(map(opened, paths), samples.values(), strict=True):
        assert (column(member, None), genes(member)) == (list(cells.obs_names), list(cells.var_names))


def test_tables_with_headings_quotes_and_one_column(tmp_path):
    path = write_market(tmp_path, CELLS, features=["gene_name", *CELLS.var_names])
    put(tmp_path / V3_NAMES[1], "".join(f'"{name}"\r\n' for name in ["x", *CELLS.obs_names]))
    assert (column(opened(path), None), genes(opened(path))) == (list(CELLS.obs_names), list(CELLS.var_names))


@pytest.mark.parametrize(("heading", "first"), [('"x"', 1), ('""\t"x"', 1), ("\t0", 0)])
def test_row_numbers_from_r_and_pandas_are_not_taken_for_barcodes(tmp_path, heading, first):
    path = write_market(tmp_path, CELLS)
    rows = (f"{number}\t{name}" for number, name in enumerate(CELLS.obs_names, first))
    put(tmp_path / V3_NAMES[1], "\n".join([heading, *rows]))
    assert column(opened(path), None) == list(CELLS.obs_names)


def test_feature_types_ids_and_genomes(tmp_path):
    human = [f"GRCh38_ENSG{n}\tGRCh38_A{n}\tGene Expression" for n in range(20)]
    mouse = [f"mm10___ENSMUSG{n}\tmm10___B{n}\tGene Expression" for n in range(9)]
    path = write_market(tmp_path, CELLS, features=[*human, *mouse, "007\tCD3\tAntibody Capture"])
    assert len(genes(opened(path))) == 29
    assert genes(opened(path, feature_types="Antibody Capture", gene_key="gene_ids")) == ["007"]
    assert genes(opened(path, genome="mm10")) == [f"mm10___B{n}" for n in range(9)]


def test_a_folder_for_each_genome(tmp_path):
    for genome in ("hg19", "mm10"):
        path = write_market(tmp_path / "filtered_gene_bc_matrices" / genome, CELLS, V2_NAMES)
    with pytest.raises(DataError, match=r"several genomes .*hg19.*mm10"):
        served(tmp_path)
    assert served(tmp_path, genome="mm10") == ["filtered_gene_bc_matrices/mm10/matrix.mtx"]
    assert not meaningless_options(opened(path, genome="mm10"))


@pytest.mark.parametrize(("options", "cause"), [({}, "several genomes"), ({"genome": "GRCh38"}, "no genome 'GRCh38'")])
def test_folders_of_genomes_need_a_choice_beside_another_format_too(tmp_path, options, cause):
    for genome in ("hg19", "mm10"):
        write_market(tmp_path / "filtered_gene_bc_matrices" / genome, CELLS, V2_NAMES)
    (tmp_path / "cells.h5ad").touch()
    (spec,) = expand(SourceSpec(path=str(tmp_path), **options), unserved=(unserved := []))
    assert spec.path.endswith("cells.h5ad") and cause in unserved[0].cause


GZ = "_feature_bc_matrix/matrix.mtx.gz"
# What is served, and what is passed over.
OUTPUTS = {
    "count": ([f"outs/filtered{GZ}"], [f"outs/raw{GZ}"]),
    "with hdf5": (["outs/filtered_feature_bc_matrix.h5"], [f"outs/filtered{GZ}", "velocyto/a.loom"]),
    "v2": (["filtered_gene_bc_matrices/hg19/matrix.mtx"], ["raw_gene_bc_matrices/hg19/matrix.mtx"]),
    "multi": ([f"per_sample_outs/a/count/sample_filtered{GZ}"], [f"multi/count/raw{GZ}"]),
    "visium hd": ([f"square_008um/filtered{GZ}"], [f"square_008um/raw{GZ}", f"square_002um/filtered{GZ}"]),
    "geo": (["1_filtered_matrix.mtx", "2_raw_matrix.mtx"], ["1_raw_matrix.mtx.gz", "2_raw_matrix.mtx.gz"]),
    "starsolo": (
        ["Gene/filtered/matrix.mtx"],
        ["Gene/raw/UniqueAndMult-EM.mtx", "GeneFull/filtered/matrix.mtx", "Velocyto/raw/spliced.mtx"],
    ),
}


@pytest.mark.parametrize("case", OUTPUTS)
def test_a_pipelines_output_serves_each_cell_once(tmp_path, case):
    wanted, others = OUTPUTS[case]
    for name in wanted + others:
        put(tmp_path / name, "")
    assert served(tmp_path) == wanted
    assert len(served(tmp_path / others[0])) == 1


@pytest.mark.parametrize("place", ["a", "a/", "a/matrix.mtx.gz", "GSM1_matrix.mtx"])
def test_on_a_web_server(tmp_path, place):
    write_market(tmp_path / "a", CELLS)
    write_market(tmp_path, CELLS, [f"GSM1_{name}" for name in V2_NAMES])
    with WebServer(tmp_path) as web:
        (spec,) = expand(SourceSpec(path=f"{web.url}/{place}"))
        np.testing.assert_array_equal(matrix(opened(spec.path)), DENSE)


ZIPPED = gzip.compress(TEXT.encode())
FAULTS = {
    "is empty": "",
    "begins with": "gene,cell,count\n",
    "symmetric": text_of(LINES, BANNER.replace("general", "symmetric")),
    "before its line of sizes": BANNER + "\n",
    "numbers of rows": f"{BANNER}\n30 40\n",
    "cut short, with 119 of its 120": text_of(LINES[:-1]),
    "cut short, in the middle of a line": text_of([*LINES[1:], "1 1 123"])[:-2],
    "cut short, in the middle of its gzip": ZIPPED[:-5],
    "gzip stream is corrupt": ZIPPED[:-8] + bytes(4) + ZIPPED[-4:],
    "more than the 120": text_of([*LINES, "1 1 1"]),
    "feature 0, outside 1 to 30": text_of([*LINES[1:], "0 1 1"]),
    "cell 41, outside 1 to 40": text_of([*LINES[1:], "1 41 1"]),
    "no entry.*Expected 3 columns": text_of([*LINES[1:], "1 1"]),
    "no entry.*2.5": text_of([*LINES[1:], "1 1 2.5"]),
    "no entry.*3000000000": text_of([*LINES[1:], "1 1 3000000000"]),
    "no entry.*NA": text_of([*LINES[1:], "1 1 NA"]),
    "barcodes.tsv has 40 lines": f"{BANNER}\n30 39 0\n",
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_damaged_matrix_is_named_with_the_cause(tmp_path, cause):
    path, content = write_market(tmp_path, CELLS, V2_NAMES), FAULTS[cause]
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(DataError, match=rf"matrix\.mtx: .*{cause}"):
        opened(path)


def test_a_table_that_is_changed_cut_short_or_missing_is_named(tmp_path):
    member, barcodes = opened(path := write_market(tmp_path, CELLS)), tmp_path / V3_NAMES[1]
    barcodes.write_bytes(barcodes.read_bytes()[:-9])
    with pytest.raises(DataError, match=r"barcodes\.tsv\.gz: it was changed"):
        member.record.check()
    with pytest.raises(DataError, match=r"barcodes\.tsv\.gz: it is cut short"):
        opened(path)
    barcodes.unlink()
    with pytest.raises(DataError, match=r"barcodes is missing; put barcodes\.tsv\.gz"):
        opened(path)
