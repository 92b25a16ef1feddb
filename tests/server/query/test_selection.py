"""Filters, tables and the lab's own annotations."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cellfeed
from cellfeed_server.dataset.columns import join
from cellfeed_server.query.filters import Filter
from cellfeed_server.sources.base import Values
from cellfeed_server.work import Work
from tests.support import Server, flat, labels, run, whole, write_files

TABLE = {
    "tissue": pa.array(["lung", "gut", None, "lung", "it's"]),
    "n": pa.array([250, 251, 3, None, -1], pa.int16()),
    "score": pa.array([0.1, 0.5, float("nan"), 2, 0.1], pa.float32()),
    "ok": pa.array([True, False, True, None, False]),
    "orig.ident": pa.array([3, 1, 3, 2, 1]).dictionary_encode(),
}


def passing(text):
    test = Filter(text)
    columns = {name: join(name, [Values(TABLE.get(name, TABLE["n"]))]) for name in test.columns}
    return np.flatnonzero(test.apply(columns, len(TABLE["n"]), Work()).passing).tolist()


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("tissue == 'lung'", [0, 3]),
        ("tissue != 'lung'", [1, 4]),
        ("not tissue == 'lung'", [1, 4]),
        ("tissue not in ['gut', 'absent']", [0, 3, 4]),
        ("tissue in ['gut', None]", [1, 2]),
        ('tissue == "it\'s"', [4]),
        ("tissue == None or n > 250", [1, 2]),
        ("tissue < 'j'", [1, 4]),
        ("tissue in []", []),
        ("n >= 250.5", [1]),
        ("0 < n <= 250", [0, 2]),
        ("-1 == n", [4]),
        ("n < 99999999999999999999", [0, 1, 2, 4]),
        ("n in [3.0, 3.5, 70000]", [2]),
        ("score == 0.1", [0, 4]),
        ("score != 0.1", [1, 3]),
        ("score != None", [0, 1, 3, 4]),
        ("ok", [0, 2]),
        ("ok == False", [1, 4]),
        ("(n > 0) & ~(ok == True) | (attr('score') == val(2))", [1, 3]),
        ("not (n > 0 and tissue == 'gut')", [0, 3, 4]),
        ("orig.ident > 1\n and n != None  # why not", [0, 2]),
    ],
)
def test_filters_follow_the_written_rules(text, rows):
    assert passing(text) == rows


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os').system('true')",
        "tissue.upper() == 'LUNG'",
        "n > score",
        "n + 1 > 2",
        "n > 1 & ok",
        "tissue == lung",
        "tissue == 5",
        "n == '5'",
        "n < None",
        "tissue in 'lung'",
        "[x for x in n]",
        "tissue = 'lung'",
        "(" * 500 + "ok" + ")" * 500,
        "not " * 5000 + "ok",
        "ok" + "&ok" * 30_000,
        " or ".join(["n == 1"] * 1001),
        "x" * 100_001,
        "ok\0",
    ],
    ids=lambda text: text[:25],
)
def test_anything_else_is_refused(text):
    with pytest.raises(cellfeed.Error):
        passing(text)


WORDS = [
    *TABLE,
    "==",
    "!=",
    "<",
    ">=",
    "in",
    "not",
    "and",
    "or",
    "is",
    "&",
    "~",
    "-",
    "(",
    ")",
    "[",
    "]",
    ",",
    ".",
    "None",
]


@settings(max_examples=1500)
@given(
    st.lists(
        st.sampled_from([*WORDS, "1", "1e999", "9" * 400, "'a'", "'\\ud800'", "b''", "attr(", "True", "1j"]), max_size=7
    )
)
def test_any_text_is_a_filter_or_an_error_of_ours(words):
    try:
        assert set(passing(" ".join(words))) <= set(range(5))
    except cellfeed.Error as error:
        assert "filter" in str(error)


def test_filters_can_use_the_built_in_columns(atlas):
    where = "feed_total > 100 and feed_detected < 33 and feed_source != 'part1.h5ad' and feed_name != 'c0-1'"
    x, names = atlas.cells.X, atlas.cells.obs_names
    expected = (x.sum(1).A1 > 100) & (x.getnnz(1) < 33) & ~names.str.startswith("c1") & (names != "c0-1")
    assert whole(atlas.address, where=where)[1]["index"].tolist() == np.flatnonzero(expected).tolist()


def test_obs_var_and_gene_stats(atlas):
    client, expected = cellfeed.connect(atlas.address), atlas.cells[atlas.cells.obs["kind"] == "B"]
    obs = client.obs(where="kind == 'B'").to_pandas().set_index("feed_name")
    assert (list(obs.index), list(obs["donor"]), list(obs["depth"])) == (
        list(expected.obs_names),
        *(list(expected.obs[c]) for c in ("donor", "depth")),
    )
    assert client.var()["feed_gene"].to_pylist() == list(expected.var_names)
    split = cellfeed.Split("a", {"a": ["D1", "D2", "D3"], "b": "rest"}, by="donor")
    stats = client.gene_stats(layer="spliced", where="kind == 'B'", split=split)
    x = expected[expected.obs["donor"].isin(["D1", "D2", "D3"])].layers["spliced"].toarray().astype(np.float64)
    np.testing.assert_allclose(stats["mean"], x.mean(0), 1e-12)
    np.testing.assert_allclose(stats["variance"], x.var(0, ddof=1), 1e-10)
    np.testing.assert_array_equal(stats["detected"], (x != 0).sum(0))


def test_unselected_pages_are_not_read_and_genes_are_cut_on_the_server(tmp_path):
    cells = write_files(tmp_path, [4_000], genes=1_000, density=0.2)
    with Server(tmp_path) as server:
        assert (
            len(flat(cellfeed.RemoteDataset(server.address, batch_size=99, rows=range(1000, 1400), layout="scipy")))
            == 400
        )
        before = server.counters()
        assert before["source_bytes"] < 0.12 * 8 * cells.X.nnz
        whole(server.address, rows=range(1000, 1400), genes=list(cells.var_names[:50]))
        assert server.counters()["sent_bytes"] - before["sent_bytes"] < before["sent_bytes"] / 5


CLEAN = """feed_name,feed_source,call,p,doublet
c0-1,part0.h5ad,été,0.25,True
c1-0,part1.h5ad,007,1.5,False
zz,part1.h5ad,x,2,True
"""
SAVED = {
    "clean.csv": CLEAN.encode(),
    "excel.csv": ("sep=;\n" + CLEAN.replace(",", ";").replace("0.25", "0,25").replace("1.5", "1,5"))
    .replace("\n", "\r\n")
    .encode("utf-8-sig"),
    "marked.csv": (
        "\n" + CLEAN.replace("feed_name,feed_source", "Feed_Name, FEED_SOURCE").replace("\n", "\n,,,,\n\n")
    ).encode("utf-8-sig"),
    "unicode.txt": CLEAN.replace(",", "\t").replace("True", "TRUE").encode("utf-16"),
    "pandas.csv": b"",
    "table.parquet": b"",
}


def test_annotations_join_alike_however_they_were_saved(tmp_path):
    write_files(tmp_path / "data", [3, 2])
    for name, data in SAVED.items():
        (tmp_path / name).write_bytes(data)
    frame = pd.read_csv(tmp_path / "clean.csv", index_col=0)
    frame.drop(columns="feed_source").rename_axis(None).to_csv(tmp_path / "pandas.csv")
    frame.to_parquet(tmp_path / "table.parquet")
    with Server(
        datasets={name: {"paths": [tmp_path / "data"], "obs_file": tmp_path / name} for name in SAVED}
    ) as server:
        for name in SAVED:
            cells, batch = whole(server.address, name, obs=["call", "p", "doublet"], allow=["missing_numbers"])
            assert labels(cells, batch, "call") == [None, "été", None, "007", None]
            np.testing.assert_array_equal(batch["obs"]["p"], [np.nan, 0.25, np.nan, 1.5, np.nan])
            assert batch["obs_missing"]["doublet"].tolist() == [True, False, True, False, True]
            assert whole(server.address, name, where="doublet == False")[1]["index"].tolist() == [3]
            findings = cellfeed.connect(server.address).describe(name)["findings"]
            assert [finding["cause"] for finding in findings] == [
                f"{name}: 1 of its 3 rows match no cell",
                f"{name}: 3 cells have no row, and count as missing",
            ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("cell,x\nc0-0,1\n", "several served cells are named 'c0-0'; add a column feed_source"),
        ("cell,source,x\nc0-0,a.h5ad,1\nc0-0,a.h5ad,2\n", "several rows for the cell 'c0-0'"),
        ('cell,source,x\nc0-0,a.h5ad,"1,234"\n', "ambiguous number '1,234'"),
        ("cell;source;x\nc0-0;a.h5ad;1.234\nc0-1;a.h5ad;987\n", "ambiguous number '1.234'"),
        ("cell,kind\nc0-0,1\n", "already has the column 'kind'"),
        ("My title\ncell,x\nc0-0,1\n", "put the header on the first line"),
        ("cell,x\nAAAC-1,1\n", "none of its rows names a served cell"),
    ],
)
def test_a_table_that_cannot_be_joined_gets_its_cause(atlas, tmp_path, text, cause):
    for name in ("a.h5ad", "b.h5ad"):
        (tmp_path / name).symlink_to(atlas.folder / "part0.h5ad")
    (tmp_path / "t.csv").write_text(text)
    (line,) = run("inspect", tmp_path, "--obs-file", tmp_path / "t.csv").stderr.splitlines()
    assert "t.csv" in line and cause in line
