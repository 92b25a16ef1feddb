"""What `inspect` advises, and the config that it drafts."""

import json
import shutil
import tomllib

import numpy as np
import pytest

import cellfeed
from tests.support import Server, make_cells, public, run, whole

SYMBOLS, IDS = [f"SYM{i}" for i in range(60)], [f"ENSG{i:05}" for i in range(60)]
ODD = 'sym"bol\\\n\x7f[é] # x'


def write(path, names, seed=0, logged=False, var=None, **obs):
    cells = make_cells(9, seed=seed, density=0.5, prefix=f"s{seed}-", **obs)
    cells.var_names = names
    for column, values in (var or {}).items():
        cells.var[column] = values
    counts = cells.X.copy()
    if logged:
        cells.layers["counts"], cells.X = counts, counts.log1p()
    cells.write_h5ad(path)
    return counts.toarray()


def inspected(*arguments):
    result = run("inspect", *arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_the_draft_serves_counts_under_one_naming_and_replaces_no_file(tmp_path):
    (data := tmp_path / 'da"ta').mkdir()
    draft, var = tmp_path / "cellfeed.toml", {ODD: SYMBOLS, "chromosome": ["1"] * 60, "mean": np.arange(60) / 7}
    expected = [
        write(data / "a.h5ad", SYMBOLS, 1, tissue_kind=["lung"] * 9),
        write(data / "b.h5ad", IDS, 2, logged=True, var=var, **{"Tissue.Kind": ["gut"] * 9}),
    ]
    before = inspected(data, "--name", "my.cells", "--write-config", draft)
    assert [source["example_genes"] for source in before["sources"]] == [SYMBOLS[:2], IDS[:2]]
    assert [source["gene_keys"] for source in before["sources"]] == [{}, {ODD: "SYM0"}]
    remedies = {"unlike_genes": "set gene_key", "mixed_scales": "layer = 'counts'", "misnamed_column": "rename"}
    assert [finding["code"] for finding in before["findings"]] == list(remedies)
    assert all(remedies[finding["code"]] in finding["remedy"] for finding in before["findings"])
    text = draft.read_text()
    assert "it exists" in run("inspect", data, "--write-config", draft).stderr and draft.read_text() == text

    (moved := tmp_path / "moved").mkdir()
    for path in (data, draft):
        shutil.move(path, moved)
    with Server(config=moved / draft.name) as server:
        assert cellfeed.connect(server.address).describe()["findings"] == []
        cells, batch = whole(server.address, "my.cells", genes=SYMBOLS, obs=["tissue_kind"])
        assert np.array_equal(batch["X"].toarray(), np.vstack(expected))
        assert sorted(cells.categories["tissue_kind"]) == ["gut", "lung"]


def test_many_sources_give_a_short_report_and_a_short_draft(tmp_path):
    (data := tmp_path / "data").mkdir()
    write(data / "0.h5ad", IDS, logged=True, var={"symbol": SYMBOLS})
    for number in range(1, 105):
        shutil.copy(data / "0.h5ad", data / f"{number}.h5ad")
    run("inspect", data, "--join", "intersection", "--write-config", tmp_path / "alike.toml")
    drafted = tomllib.loads((tmp_path / "alike.toml").read_text())["datasets"]
    assert drafted == {"data": {"paths": ["data"], "join": "intersection", "layer": "counts"}}

    write(data / "odd.h5ad", SYMBOLS, 1)
    report = run("inspect", data, "--write-config", tmp_path / "mixed.toml").stdout
    assert len(report.splitlines()) < 80 and "20 of 106 sources" in report and "mixed.sources.json" in report
    assert len((tmp_path / "mixed.toml").read_text().splitlines()) < 12
    after = inspected("--config", tmp_path / "mixed.toml")
    assert (len(after["sources"]), after["n_genes"], after["layers"][0]["values"]) == (106, 60, "counts")


@pytest.mark.filterwarnings("ignore::cellfeed.Warning")
def test_five_public_files_give_few_findings_and_a_draft_that_serves(tmp_path):
    names = ["counts_scp1884", "counts_zheng68k", "counts_cellxgene_mix", "r_sceasy_marrow_csc"]
    paths = [*(public(f"{name}.h5ad") for name in names), public("tenx_v3_pbmc_citeseq.h5")]
    assert len(inspected(*paths, "--write-config", tmp_path / "cellfeed.toml")["findings"]) <= 10
    with Server(config=tmp_path / "cellfeed.toml") as server:
        assert "Still to mend (unlike_genes): 'r_sceasy" in (tmp_path / "cellfeed.toml").read_text()  # It is a mouse's.
        assert cellfeed.connect(server.address).describe()["n_cells"] == 1020 + 165 + 220 + 2660 + 892
        cells, batch = whole(server.address, obs=["cell_type"], where="feed_source != 'r_sceasy_marrow_csc.h5ad'")
        assert batch["X"].shape[0] == 1020 + 165 + 220 + 892
        assert cells.categories["cell_type"]
