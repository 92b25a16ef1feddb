"""Folders as other pipelines, R and pandas write them."""

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import cellfeed
from cellfeed_proto.errors import DataError
from cellfeed_server.config.options import SourceSpec
from cellfeed_server.sources.discovery.discover import expand
from tests.server.sources.gene_major_writers import market_text, put
from tests.server.sources.opened import column, matrix, open_dataset, opened
from tests.server.sources.test_folders import sorted_out
from tests.server.sources.writers import write
from tests.support import Server, assert_rows, flat, labels, make_cells, whole

COUNTS, OTHER = np.random.default_rng(0).poisson(1.5, (2, 14, 6))
CELLS = ["".join(letters) for letters in np.random.default_rng(1).choice(list("ACGT"), (14, 16))]
GENES = ["CD19", "GAPDH", "NKG7", "MT-ND1", "IL7R", "LYZ"]
IDS = [f"ENSG{number:011}" for number in range(100, 106)]
TYPED = [f"{one}\t{gene}\tGene Expression" for one, gene in zip(IDS, GENES, strict=True)]


def fill(folder, files):
    """Each is a matrix, or lines."""
    for name, content in files.items():
        is_matrix = isinstance(content, np.ndarray)
        put(folder / name, market_text(sparse.coo_matrix(content)) if is_matrix else "\n".join([*content, ""]))
    return folder


def tenx(prefix, counts=COUNTS, cells=CELLS, genes=TYPED):
    return {f"{prefix}matrix.mtx.gz": counts.T, f"{prefix}barcodes.tsv.gz": cells, f"{prefix}features.tsv.gz": genes}


def parse(prefix, rows=slice(None)):
    genes = map(",".join, zip(IDS, GENES, ["hg38"] * 4 + ["mm10"] * 2, strict=True))
    cells = [f"{cell},{'ctrl' if place < 7 else 'stim'},{place}" for place, cell in enumerate(CELLS)]
    return {
        f"{prefix}count_matrix.mtx": COUNTS[rows],
        f"{prefix}all_genes.csv": ["gene_id,gene_name,genome", *genes],
        f"{prefix}cell_metadata.csv": ["bc_wells,sample,tscp_count", *cells[rows]],
    }


def names(member, name=None):
    return member.layers["X"].var.read(name, 0, len(GENES)).array.to_pylist()


def only(folder, **options):
    (spec,) = expand(SourceSpec(path=str(folder), **options), unserved=(unserved := []))
    assert not unserved
    return opened(spec.path, **options)


def numbered(lines, separator, quote='"', first=1):
    return [separator.join(f"{quote}{field}{quote}" for field in row) for row in enumerate(lines, first)]


VELOCITY = {"barcodes.tsv": CELLS, "features.tsv": TYPED, "spliced.mtx": COUNTS.T, "unspliced.mtx": OTHER.T}
KB = {
    f"cells_x_genes.{name}.txt": lines for name, lines in (("barcodes", CELLS), ("genes", IDS), ("genes.names", GENES))
}
BEADS = [f"BEAD{number}N" for number in range(30)]
FOLDERS = {
    "velocity": VELOCITY,
    "kb": {**KB, "cells_x_genes.mtx": COUNTS},
    "kb nac": {
        **KB,
        **{f"cells_x_genes.{name}.mtx": OTHER for name in ("cell", "nucleus", "mature")},
        "cells_x_genes.total.mtx": COUNTS,
    },
    "kb lamanno": {
        f"{kind}.{name}": content
        for kind, counts in (("spliced", COUNTS), ("unspliced", OTHER))
        for name, content in (("mtx", counts), ("barcodes.txt", CELLS), ("genes.txt", GENES))
    },
    "reads beside molecules": {**tenx("umi_count/"), **tenx("read_count/", COUNTS * 3)},
    "introns beside exons": {**tenx("s1_exon_"), **tenx("s1_intron_", OTHER)},
    "beads beside cells": {**tenx("filter_matrix/"), **tenx("raw_matrix/", np.ones((30, 6), int), BEADS)},
    "alevin-fry": {"quants_mat.mtx": COUNTS, "quants_mat_rows.txt": CELLS, "quants_mat_cols.txt": GENES},
    "rows and columns": {"GSE1_m.mtx": COUNTS.T, "GSE1_m.columns.txt": CELLS, "GSE1_m.rows.txt": GENES},
    "expression atlas": {"E-1.counts.mtx": COUNTS.T, "E-1.counts.mtx_cols": CELLS, "E-1.counts.mtx_rows": GENES},
    "kb with cellranger": {**KB, "cells_x_genes.mtx": COUNTS, **tenx("cellranger/")},
    "starsolo's ways to deduplicate": {
        **tenx("Gene/filtered/"),
        **{f"Gene/raw/umiDedup-{way}.mtx": OTHER.T for way in ("1MM_CR", "1MM_All", "Exact")},
        **{"Gene/raw/barcodes.tsv": CELLS, "Gene/raw/features.tsv": TYPED},
    },
    "starsolo's smart-seq": {
        "umiDedup-Exact.mtx": COUNTS.T,
        "umiDedup-NoDedup.mtx": OTHER.T,
        **{"barcodes.tsv": CELLS, "features.tsv": TYPED},
    },
    "unfiltered beside an unmarked one": {
        **tenx("S_RSEC_MolsPerCell_MEX/"),
        **tenx("S_RSEC_MolsPerCell_Unfiltered_MEX/", np.ones((30, 6), int), [str(n) for n in range(30)]),
    },
    "a short first line": tenx("", genes=[TYPED[0], *(f"{line}\tchr1" for line in TYPED[1:])]),
    "an index beside barcodes": tenx("", cells=["index,barcode", *(f"{cell},{cell[0]}" for cell in CELLS)]),
    "counts beside genes": tenx("", genes=[",n_cells,n_counts", *(f"{gene},5,50" for gene in GENES)]),
    "axes alone": {"counts.mtx": COUNTS.T, "colnames.txt": CELLS, "rownames.txt": GENES},
    "one known name": {"a_matrix.mtx": COUNTS.T, "a_barcodes.tsv": CELLS, "a_transcripts.tsv": GENES},
    "write.table": tenx("", cells=['"x"', *numbered(CELLS, " ")], genes=['"x"', *numbered(GENES, " ")]),
    "write.table unquoted": tenx("", cells=["x", *numbered(CELLS, " ", "")], genes=["x", *numbered(GENES, "\t", "")]),
    "write.table headless": tenx("", cells=numbered(CELLS, " "), genes=numbered(GENES, " ")),
    "write.csv": tenx("", cells=['"","x"', *numbered(CELLS, ",")], genes=['"","x"', *numbered(GENES, ",")]),
    "pandas": tenx("", cells=[",0", *numbered(CELLS, ",", "", 0)], genes=["\t0", *numbered(GENES, "\t", "", 0)]),
    "headed": tenx("", cells=["Barcode", *CELLS], genes=["gene_symbol", *GENES]),
    "symbols and types": tenx("", genes=[f"{gene}\tGene Expression" for gene in GENES]),
    "types first": tenx("", genes=[f"Gene\u00a0Expression\t{IDS[n]}\t{GENES[n]}" for n in range(6)]),
    "ragged": tenx("", genes=[f"{line}\tchr1\t5\t9" if place < 3 else line for place, line in enumerate(TYPED)]),
    "parse": parse("DGE_filtered/"),
}  # fmt: skip


@pytest.mark.parametrize("case", FOLDERS)
def test_each_cell_is_served_once_under_its_own_name(tmp_path, case):
    member = only(fill(tmp_path, FOLDERS[case]))
    np.testing.assert_array_equal(matrix(member), COUNTS)
    assert (column(member, None), names(member)) == (CELLS, GENES)


VAR = pd.DataFrame({"gene_ids": IDS, "feature_types": "Gene Expression"}, GENES)
HEADED = {
    "scanpy's var": VAR.to_csv(sep="\t"),
    "ids as the index": pd.DataFrame({"gene_symbols": GENES}, IDS).to_csv(),
    "numbered": pd.DataFrame({"gene_id": IDS, "gene_name": GENES, "genome": "hg38"}).to_csv(),
    "some rows": pd.DataFrame({"symbol": GENES, "id": IDS}, [4, 9, 11, 30, 31, 77]).to_csv(),
    "unnamed": pd.DataFrame({"V1": IDS, "V2": GENES}).to_csv(index=False, sep=";"),
}


@pytest.mark.parametrize("case", HEADED)
def test_headings_say_which_column_is_which(tmp_path, case):
    member = only(fill(tmp_path, tenx("", genes=HEADED[case].splitlines())))
    assert (names(member), names(member, "gene_ids")) == (GENES, IDS)


def test_intervals_and_names_with_commas_stay_whole(tmp_path):
    junctions = [f"chr1\t{start}\t{start + 49}\t1\t1\t0\t5" for start in range(11, 611, 100)]
    spots = [f"{place // 4},{place % 4}" for place in range(14)]
    member = only(fill(tmp_path, tenx("", cells=spots, genes=junctions)))
    assert (column(member, None), names(member)[:2]) == (spots, ["chr1:11-60", "chr1:111-160"])


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (tenx("", genes=["gene_symbol", *GENES[1:]]), "features.tsv.gz has 5"),
        (tenx("", genes=["x", "CD19", "", *GENES[2:]]), "has 5.*a blank name"),
        (tenx("", genes=["XIST", *GENES]), "features.tsv.gz has 7"),
        ({"m.mtx": COUNTS, "m_a.txt": "abcdefghijklmn", "m_b.txt": "uvwxyz"}, "any of 'm_a.txt', 'm_b.txt'"),
        ({"matrix.mtx": COUNTS.T, "features.tsv": TYPED, "clusters.csv": CELLS[::-1]}, "missing.*cell_table"),
    ],
)  # fmt: skip
def test_tables_that_may_be_the_wrong_ones_are_refused(tmp_path, files, cause):
    with pytest.raises(DataError, match=cause):
        only(fill(tmp_path, files))


def test_options_name_the_tables(tmp_path, store):
    fill(tmp_path, {"data/m.mtx": COUNTS, "one.txt": CELLS, "two.txt": GENES})
    options = {"cell_table": str(tmp_path / "one.txt"), "gene_table": str(tmp_path / "two.txt")}
    dataset = open_dataset(store, paths=[str(tmp_path / "data")], **options)
    assert (column(dataset.members[0], None), names(dataset.members[0])) == (CELLS, GENES)
    with pytest.raises(DataError, match=r"three\.txt does not exist; check cell_table"):
        only(tmp_path / "data", cell_table=str(tmp_path / "three.txt"))


def test_matrices_that_share_tables_need_a_choice_unless_they_are_numbered_samples(tmp_path):
    tables = {"barcodes.tsv": CELLS, "features.tsv": TYPED}
    fill(tmp_path / "plates", {**tables, "plate1_matrix.mtx": COUNTS.T, "plate2_matrix.mtx": OTHER.T})
    assert sorted_out(tmp_path / "plates") == [["plate1_matrix.mtx", "plate2_matrix.mtx"], []]
    for folder, pair in (("a", ("PBMC_matrix", "PBMC_stim_matrix")), ("b", ("unspliced", "ambiguous"))):
        fill(tmp_path / folder, {**tables, f"{pair[0]}.mtx": COUNTS.T, f"{pair[1]}.mtx": OTHER.T})
        with pytest.raises(DataError, match=f"{', '.join(sorted(f'{name}.mtx' for name in pair))} share their tables"):
            only(tmp_path / folder)
        assert list(only(tmp_path / folder / f"{pair[0]}.mtx").layers) == ["X"]


def test_words_for_counts_pass_over_no_other_cells(tmp_path):
    others = [cell[::-1] for cell in CELLS]
    fill(
        tmp_path, {**tenx("mature/"), **tenx("nascent/", OTHER, others), **tenx("ALL/"), **tenx("AML/", OTHER, others)}
    )
    assert sorted_out(tmp_path / "[mn]*")[0] == [f"{tmp_path}/{name}/matrix.mtx.gz" for name in ("mature", "nascent")]
    assert len(sorted_out(tmp_path / "A*")[0]) == 2


def test_slides_that_share_their_barcodes_are_samples_whatever_their_names(tmp_path):
    slides = ["ALL_1", "AML_1", "KO", "KO_rescue", "P1", "P1_norm", "combined"]
    for slide in slides:
        fill(tmp_path, tenx(f"{slide}/filtered_feature_bc_matrix/"))
    assert sorted_out(tmp_path) == [[f"{slide}/filtered_feature_bc_matrix/matrix.mtx.gz" for slide in slides], []]


def test_a_matrix_keeps_to_the_tables_of_its_own_stem(tmp_path):
    own = {"lung_tumor.mtx": OTHER.T, "lung_tumor_cols.txt": CELLS[::-1], "lung_tumor_rows.txt": GENES[::-1]}
    for prefix in ("lung_", ""):
        folder = fill(tmp_path / f"in{prefix}", tenx(prefix) | own)
        assert len(sorted_out(folder)[0]) == 2
        member = opened(folder / "lung_tumor.mtx")
        assert (column(member, None), names(member)) == (CELLS[::-1], GENES[::-1])


def test_cells_with_numbers_for_names_keep_them_and_their_columns(tmp_path):
    obs = pd.DataFrame({"sample": ["a", "b"] * 7, "cell": "T"}, np.arange(14) * 91 + 5)
    member = only(fill(tmp_path, tenx("", cells=obs.to_csv().splitlines())))
    assert (column(member, None), column(member, "sample")) == (list(map(str, obs.index)), list(obs["sample"]))


def test_types_under_any_heading_keep_antibodies_out(tmp_path):
    rows = [*TYPED[:5], "CD3\tCD3_TotalSeq\tAntibody Capture"]
    assert (
        only(fill(tmp_path, tenx("", genes=["id\tname\tmodality", *rows]))).layers["X"].genes.names.to_pylist()
        == GENES[:5]
    )


def test_a_pool_gives_way_only_to_samples_that_have_its_cells(tmp_path):
    fill(tmp_path, {**parse("all-sample/DGE_filtered/"), **parse("ctrl/DGE_filtered/", slice(7))})
    assert sorted_out(tmp_path) == [[f"{name}/DGE_filtered/count_matrix.mtx"] for name in ("ctrl", "all-sample")]
    fill(tmp_path, {**parse("stim/DGE_filtered/", slice(7, 14)), **parse("all-sample/DGE_unfiltered/")})
    with Server(tmp_path, genome="hg38") as server:
        cells, batch = whole(server.address, obs=["sample", "tscp_count"])
    assert_rows([batch], COUNTS[:, :4])
    assert labels(cells, batch, "sample") == ["ctrl"] * 7 + ["stim"] * 7
    assert batch["obs"]["tscp_count"].tolist() == list(range(14))


def test_layers_stream_from_a_remembered_start_and_leave_saved_states_alone(tmp_path):
    data = tmp_path / "data"
    for number in range(20):
        files = VELOCITY | {"spliced.mtx": COUNTS.T * (number + 1), "barcodes.tsv": [f"{number}{c[:9]}" for c in CELLS]}
        fill(data / f"s{number:02}", {name: files[name] for name in list(files)[:3]})
    with Server(data, cache_dir=tmp_path / "cache", allow="same_cells") as server:
        job = cellfeed.RemoteDataset(server.address, batch_size=32, layout="scipy")
        next(batches := iter(job))
        state, rest = job.state_dict(), flat(batches)
        for change in range(2):
            for number in range(20):
                fill(data / f"s{number:02}", {"unspliced.mtx": OTHER.T + change})
            for _ in range(2):
                server.kill()
                server.start()
                batch = whole(server.address, layers=["unspliced"])[1]
                np.testing.assert_array_equal(batch["layers"]["unspliced"].toarray(), np.tile(OTHER + change, (20, 1)))
        resumed = cellfeed.RemoteDataset(server.address, batch_size=32, layout="scipy")
        resumed.load_state_dict(state)
        assert flat(resumed) == rest


def test_a_whole_gzip_with_too_few_entries_blames_its_header(tmp_path):
    text, count = market_text(sparse.coo_matrix(COUNTS.T)), np.count_nonzero(COUNTS)
    put(fill(tmp_path, tenx("")) / "matrix.mtx.gz", text.replace(f"6 14 {count}\n", "6 14 9000\n"))
    with pytest.raises(DataError, match=f"header gives 9,000 entries, but the whole file has {count}"):
        only(tmp_path)


def test_loom_names_under_other_keys_join_by_name(tmp_path):
    for name, order in (("a", slice(None)), ("b", slice(None, None, -1))):
        with h5py.File(tmp_path / f"{name}.loom", "w") as file:
            file["matrix"] = (COUNTS if name == "a" else OTHER)[:, order].T
            file["row_attrs/gene_symbols"], file["row_attrs/gene_ids"] = (np.array(x[order], "S") for x in (GENES, IDS))
            file["col_attrs/barcodes"] = np.array([name + cell for cell in CELLS], "S")
    with Server(tmp_path) as server:
        _, batch = whole(server.address, genes=GENES, obs=["feed_name"])
    assert_rows([batch], np.vstack([COUNTS, OTHER]))
    assert batch["obs"]["feed_name"][:14] == [f"a{cell}" for cell in CELLS]


@pytest.mark.filterwarnings("ignore")
def test_mudata_takes_for_x_only_what_is_plainly_rna(tmp_path):
    mudata = pytest.importorskip("mudata")
    rna, proteins = make_cells(9), make_cells(9, genes=["p1", "p2"], density=0.9)
    for name in ("GEX", "RNA-seq", "counts"):
        mudata.MuData({"adt": proteins, name: rna}).write(tmp_path / f"{name}.h5mu")
    for name in ("GEX", "RNA-seq"):
        np.testing.assert_array_equal(matrix(opened(tmp_path / f"{name}.h5mu")), rna.X.toarray())
    with pytest.raises(DataError, match=r"'adt', 'counts'.*choose X with the option modality"):
        opened(tmp_path / "counts.h5mu")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("lacking", [(), ("obsmap", "varmap", "obsm", "varm", "uns"), ("obs", "var", "obsmap", "obsm")])
def test_mudata_as_r_writes_it(tmp_path, lacking):
    mudata = pytest.importorskip("mudata")
    rna, proteins = make_cells(9), make_cells(7, genes=["p1", "p2"], density=0.9)[::-1].copy()
    mudata.MuData({"RNA": rna, "ADT": proteins}).write(tmp_path / "a.h5mu")
    with h5py.File(tmp_path / "a.h5mu", "a") as file:
        for group in file["mod"].values():
            group.attrs["encoding-type"] = "AnnData"
        for name in lacking:
            file.pop(name, None)
        for name in ("axis", "encoding-version") if lacking else ():
            del file.attrs[name]
    member = opened(tmp_path / "a.h5mu")
    np.testing.assert_array_equal(matrix(member), rna.X.toarray())
    assert column(member, None) == list(rna.obs_names) and column(member, "has_ADT") == [True] * 7 + [False] * 2


def test_a_file_browser_does_not_change_a_store(tmp_path):
    member = opened(write("zarr2", cells := make_cells(9), tmp_path / "a.zarr")["path"])
    for name in (".DS_Store", "X/.DS_Store", "X/._data"):
        (tmp_path / "a.zarr" / name).write_bytes(b"view")
    member.record.check()
    np.testing.assert_array_equal(matrix(member), cells.X.toarray())


def test_a_table_in_another_encoding_is_refused(tmp_path, store):
    make_cells(5).write_h5ad(tmp_path / "a.h5ad")
    for encoding, label in (("gbk", "T细胞"), ("cp1252", "naïve")):
        (tmp_path / "labels.csv").write_bytes(f"old,new\nT,{label}\n".encode(encoding))
        with pytest.raises(DataError, match=r"labels\.csv: its line 2 is not UTF-8.*CSV UTF-8"):
            open_dataset(store, paths=[str(tmp_path / "a.h5ad")], relabel={"kind": str(tmp_path / "labels.csv")})


@pytest.mark.filterwarnings("ignore::cellfeed.Warning")
def test_remarks_in_users_tables_make_no_labels_of_amounts(tmp_path):
    for seed in range(3):
        make_cells(40, ["Cd3e", "Lyz2"], seed, 0.9).write_h5ad(tmp_path / f"{seed}.h5ad")
    ages = {f"D{number}": 20 + 7 * number for number in range(8)}
    rows = [f"{donor},{age}" for donor, age in ages.items()]
    tables = {
        "units.csv": ["donor,age", ",-", *rows],
        "total.csv": ["donor,age", "unit,years", *rows],
        "doses.csv": ["path,obs.dose", "0.h5ad,about 0.5", "1.h5ad,12.5", "2.h5ad,25"],
        "mart.csv": ["Gene name,Human gene name", "Cd3e,CD3E", "Mt1,MT1A", "Mt1,MT1F"],
    }
    fill(tmp_path, tables)
    paths = {"paths": [tmp_path / "0.h5ad"]}
    datasets = {
        name: {**paths, "obs_file": [{"path": tmp_path / f"{name}.csv", "on": "donor"}]} for name in ("units", "total")
    }
    datasets |= {"doses": {"manifest": tmp_path / "doses.csv"}, "mart": {**paths, "gene_map": tmp_path / "mart.csv"}}
    with Server(datasets=datasets) as server:
        for name in ("units", "total"):
            expected = anndata.read_h5ad(tmp_path / "0.h5ad").obs["donor"].map(ages).tolist()
            assert whole(server.address, name, obs=["age"])[1]["obs"]["age"].tolist() == expected
        with pytest.raises(cellfeed.Error, match=r"(?s)'about 0\.5'.*mixed_kinds"):
            whole(server.address, "doses", obs=["dose"])
        assert list(whole(server.address, "mart")[0].genes) == ["CD3E", "Lyz2"]


def test_a_manifests_other_columns_get_advice(tmp_path, store):
    fill(tmp_path, {"list.csv": ["path,Remarks", "a.h5ad,checked"]})
    with pytest.raises(cellfeed.Error, match=r"list\.csv: its column 'remarks' is no option.*head it obs\.remarks"):
        open_dataset(store, manifest=str(tmp_path / "list.csv"))
