"""Gene maps, renamed and constant columns, label tables and joins, against the same steps in anndata and pandas."""

import anndata
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import sparse

import cellfeed
from cellfeed_proto.errors import DataError
from cellfeed_server.catalog.names import read_gene_map, read_label_map
from cellfeed_server.dataset.members import relabelled
from cellfeed_server.sources.base import Values
from tests.support import Server, labels, make_cells, public, whole

pytestmark = pytest.mark.filterwarnings("ignore")


def write(path, pairs):
    pd.Series(pairs, name="new").rename_axis("old").to_csv(path)
    return path


def mapped(matrix, names, table):
    codes, genes = pd.factorize(pd.Series([table.get(name, name) for name in names]), sort=True)
    kept = np.flatnonzero(codes >= 0)
    sums = sparse.csr_matrix((np.ones(len(kept)), (kept, codes[kept])), (len(codes), len(genes)))
    return anndata.AnnData(sparse.csr_matrix(matrix) @ sums, var=pd.DataFrame(index=genes))


def test_a_corpus_of_public_files_equals_anndatas(tmp_path):
    names = ["counts_scp1884", "counts_cellxgene_mix", "counts_zheng68k", "geo_gse216457_raw_wider"]
    paths = [public(f"{name}.h5ad") for name in [*names, "r_sceasy_marrow_csc", "v070_lzf_raw_layers"]]
    gut, mix, blood, geo, mouse, layered = files = [anndata.read_h5ad(path) for path in paths]
    symbols = dict(zip(geo.raw.var["gene_ids"], geo.raw.var_names, strict=True))
    orthologs = {name: name.upper() for name in mouse.var_names[5:]} | {"Prtn3": "MPO", "Mpo": "MPO", "Elane": None}
    new_labels = {gut.obs["Celltype"].iloc[0]: "merged", blood.obs["celltype"].iloc[0]: "merged", "nowhere": "x"}
    new_labels[mix.obs["cell_type"].iloc[0]] = None
    donors = pd.DataFrame({"donor_id": gut.obs["donor_id"].unique()[1:].astype(str)}).assign(age=lambda t: t.index + 20)
    donors.to_parquet(tmp_path / "donors.parquet")
    (tmp_path / "studies.csv").write_text(f"feed_source,study\n{paths[0].name},gut\n")
    write(tmp_path / "ids.csv", {f"{gene}.7": symbol for gene, symbol in symbols.items()})
    write(tmp_path / "mouse.csv", orthologs)
    options = [",,,"] * 3 + ["raw,gene_ids,ids.csv,", ",,mouse.csv,mouse", "sparse,,,"]
    rows = [f"{path},{row}" for path, row in zip(paths, options, strict=True)]
    (tmp_path / "files.csv").write_text("\n".join(["path,layer,gene_key,gene_map,obs.species", *rows]))
    config = {
        "manifest": tmp_path / "files.csv",
        "allow": ["unlike_genes", "mixed_scales", "unmeasured_genes"],  # The files were chosen to differ.
        "rename": {"Celltype": "cell_type", "celltype": "cell_type"},
        "constants": {"species": "human"},
        "relabel": {"cell_type": write(tmp_path / "labels.csv", new_labels)},
        "obs_file": [
            {"path": tmp_path / "donors.parquet", "on": "donor_id"},
            {"path": tmp_path / "studies.csv", "on": "feed_source"},
        ],
    }
    parts = [mapped(one.X, one.var_names, {}) for one in files[:3]]
    parts += [mapped(geo.raw.X, geo.raw.var["gene_ids"], symbols), mapped(mouse.X, mouse.var_names, orthologs)]
    expected = anndata.concat([*parts, mapped(layered.layers["sparse"], layered.var_names, {})], join="outer")
    obs = pd.concat([one.obs.rename(columns=config["rename"]).astype(object) for one in files])
    with Server(datasets={"corpus": config}) as server:
        cells, batch = whole(server.address, obs=["cell_type", "species", "study", "feed_total"])
        found = cellfeed.connect(server.address).describe()["matches"]
        _, older = whole(server.address, where="age != None and age >= 21")
        alone, part = whole(server.address, sources={paths[4].name: None}, obs=["species", "study"])
    assert list(alone.genes) == list(parts[4].var_names) and (part["X"] != parts[4].X).nnz == 0
    assert alone.categories["species"][0] == "mouse" and set(labels(alone, part, "study")) == {None}
    assert list(cells.genes) == sorted(expected.var_names)
    assert (batch["X"] != expected[:, list(cells.genes)].X).nnz == 0
    np.testing.assert_allclose(batch["obs"]["feed_total"], np.ravel(expected.X.sum(1)), rtol=1e-5)
    assert labels(cells, batch, "cell_type") == [None if pd.isna(x) else new_labels.get(x, x) for x in obs["cell_type"]]
    assert labels(cells, batch, "species") == ["mouse" if f is mouse else "human" for f in files for _ in f.obs_names]
    assert labels(cells, batch, "study") == ["gut"] * len(gut) + [None] * (len(obs) - len(gut))
    ages = obs.merge(donors, on="donor_id", how="left")["age"]
    assert older["index"].tolist() == np.flatnonzero(ages >= 21).tolist()
    unmatched = {(match["option"], match["of"]): match["unmatched"] for match in found}
    assert unmatched["gene_map mouse.csv", "genes"] == list(mouse.var_names[3:5])
    assert unmatched["relabel cell_type labels.csv", "rows"] == ["nowhere"]
    assert gut.obs["donor_id"].iloc[0] in unmatched["obs_file donors.parquet on donor_id", "labels"]


def test_changed_tables_are_reread_and_meet_nothing_stale(tmp_path):
    (tmp_path / "data").mkdir()
    parts = [make_cells(5, genes=4, seed=n, density=0.9, prefix=f"s{n}-", note=list("abcde")) for n in range(20)]
    for number, part in enumerate(parts):
        part.write_h5ad(tmp_path / "data" / f"{number:02}.h5ad")
    stored, fingerprints = anndata.concat(parts), set()
    one, two, three, _ = stored.var_names
    genes, notes = write(tmp_path / "genes.csv", {one: "A"}), write(tmp_path / "notes.csv", {"a": "z"})
    options = {"gene_map": genes, "rename": {"note": "remark"}, "relabel": {"remark": notes}}
    with Server(tmp_path / "data", cache_dir=tmp_path / "cache", **options) as server:
        for table, label in [({one: "A", two: "A", three: "B"}, "x"), ({one: "A", two: "B", three: "A"}, "y")]:
            write(genes, table)
            write(notes, {"a": label})
            server.reload()
            cells, batch = whole(server.address, obs=["remark"])
            assert (batch["X"] != mapped(stored.X, stored.var_names, table).X).nnz == 0
            assert labels(cells, batch, "remark") == [label, *"bcde"] * 20
            fingerprints.add(cellfeed.connect(server.address).describe()["fingerprint"])
    assert len(fingerprints) == 2


@pytest.mark.parametrize(
    "text",
    ["\ufeffOld;New\r\nA ;B\r\n;\r\nC;#N/A\r\n", '"","from","to"\n"1","A","B"\n"2","C",NA\n', "new\told\nB\tA\n\tC\n"],
)
def test_a_spreadsheets_map_is_the_clean_one(tmp_path, text):
    (tmp_path / "saved.csv").write_bytes(text.encode())
    clean = write(tmp_path / "clean.csv", {"A": "B", "C": None})
    assert read_gene_map(str(tmp_path / "saved.csv")).digest == read_gene_map(str(clean)).digest


@pytest.mark.parametrize(
    ("rows", "cause"),
    [("March1,1-Mar", "'1-Mar'.*dates"), ("1-Mar,A\n1-Mar,B", "'1-Mar'.*dates"), ("A,B\nA,C", "'A' two new names")],
)
def test_a_spoilt_map_is_refused(tmp_path, rows, cause):
    (tmp_path / "map.csv").write_text(f"old,new\n{rows}\n")
    with pytest.raises(DataError, match=f"map.csv.*{cause}"):
        read_gene_map(str(tmp_path / "map.csv")).renamed(pa.array(["A"]))


def test_labels_match_however_spaces_and_accents_are_typed(tmp_path):
    table = read_label_map(str(write(tmp_path / "labels.csv", {"T\u00a0cell": "T", "nai\u0308ve": "N"})))
    assert relabelled(Values(pa.array(["T cell ", "na\u00efve", "B", None])), table).array.to_pylist() == [
        "T",
        "N",
        "B",
        None,
    ]


def test_a_table_that_changes_nothing_is_refused_where_it_matters(tmp_path):
    (data := tmp_path / "data").mkdir()
    for seed, kind in enumerate("TB"):
        make_cells(9, genes=["MARCH1", "CD4"], seed=seed, kind=[kind] * 9).write_h5ad(data / f"{kind}.h5ad")
    right, wrong = write(tmp_path / "right.csv", {"T": "T cell"}), write(tmp_path / "wrong.csv", {"t": "T cell"})
    options = {
        "right": {"relabel": {"kind": right}},
        "wrong": {"relabel": {"kind": wrong}},
        "misspelt": {"relabel": {"knid": right}},
        "no gene": {"gene_map": wrong},
        "date": {"gene_map": write(tmp_path / "dates.csv", {"1-Mar": "MARCHF1", "CD4": "Cd4"})},
    }
    with Server(datasets={name: {"paths": [data], **own} for name, own in options.items()}) as server:
        address = server.address
        assert labels(*whole(address, "right", obs=["kind"], sources=["B.h5ad"]), "kind") == ["B"] * 9
        assert labels(*whole(address, "right", obs=["kind"]), "kind") == ["B"] * 9 + ["T cell"] * 9
        assert whole(address, "wrong", obs=["donor"])[0].n_cells == 18
        for name, query, cause in [
            ("wrong", {"obs": ["kind"]}, "matches no label of 'kind'"),
            ("wrong", {"where": "kind == 'T'", "sources": ["T.h5ad"]}, "matches no label of 'kind'"),
            ("misspelt", {}, "no column 'knid'.*did you mean 'kind'"),
            ("misspelt", {"sources": ["T.h5ad"]}, "no column 'knid'"),
            ("no gene", {}, "matches no gene"),
            ("date", {}, "'1-Mar'.*lacks 'MARCH1'"),
        ]:
            with pytest.raises(cellfeed.Error, match=cause):
                whole(address, name, **query)
