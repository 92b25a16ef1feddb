"""The verdict of `audit`, and what `bench` says of its limit."""

import json

import numpy as np
import pandas as pd
import pytest

from cellfeed._cli.audit.measure import is_origin
from tests.support import Server, make_cells, public, run

HALVES, BY_CELL = "--split=a=0.5,b=0.5", "--split-by=feed_cell"


@pytest.fixture(scope="module")
def studies(tmp_path_factory):
    """Two studies of 600 cells, whose donors have the same names. The second has half of the genes."""
    folder = tmp_path_factory.mktemp("studies")
    for seed, genes in enumerate((60, 30)):
        types = pd.Categorical([f"type {i % 30}" if i % 4 == 0 else None for i in range(600)])
        make_cells(600, genes, seed, cell_type=types, study=[f"s{seed}"] * 600).write_h5ad(folder / f"s{seed}.h5ad")
    with Server(folder) as server:
        yield server


def audit(server, *options):
    result = run("audit", server.address, "--json", *options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def about(found, kind):
    return [name for finding in found["findings"] if finding["kind"] == kind for name in finding["about"]]


def test_origins_are_known_by_name():
    assert all(map(is_origin, ["donor", "donor_id", "PatientID", "biosample_id", "Sample.Name", "orig.ident"]))
    assert not any(map(is_origin, ["cell_type", "donor_age", "sample_type", "sex"]))


@pytest.mark.parametrize(
    ("options", "columns"),
    [
        ([BY_CELL], ["donor"]),
        ([BY_CELL, "--label=kind", "--label=cell_type"], ["kind", "donor"]),
        (["--split-by=study", "--split-by=donor"], []),
    ],
)
def test_only_labels_that_belong_on_one_side_are_findings(studies, options, columns):
    found = audit(studies, HALVES, *options)
    assert about(found, "label_on_both_sides") == columns
    if columns:
        assert found["split_labels"]["donor"] == {"labels": 8, "shared": 8} and not about(found, "split_share")


def test_whole_numbers_are_labels_and_numbered_donors_are_origins(tmp_path):
    rows = np.arange(600)
    clusters = pd.array(np.where(rows % 10, rows // 200 * 5, None), "Int64")
    numbers = {"cluster": clusters, "patient": rows % 7, "is_even": rows % 2 == 0, "score": rows / 7}
    make_cells(600, **numbers).write_h5ad(tmp_path / "a.h5ad")
    with Server(tmp_path) as server:
        found = audit(server, "--label=cluster", "--label=is_even", "--order=sequential", "--batch-size=50")
        shares = {x["label"]: x["selected"] for x in found["labels"]["cluster"]["shares"]}
        assert shares == pytest.approx({None: 0.1, 0: 0.3, 5: 0.3, 10: 0.3})
        assert found["labels"]["is_even"]["entropy"] == 1 and about(found, "poor_mixing") == ["cluster"]
        assert "patient" in about(audit(server, HALVES, BY_CELL), "label_on_both_sides")
        assert "holds no labels" in run("audit", server.address, "--label=score").stderr


def test_a_split_by_few_groups_is_uneven(studies):
    """Of the kinds, T has 70% of the cells, so no parts of them are halves."""
    results = (
        run("audit", studies.address, "--json", HALVES, "--split-by=kind", f"--split-seed={n}") for n in range(9)
    )
    found = json.loads(next(result for result in results if result.returncode == 0).stdout)
    assert about(found, "split_share") == ["a", "b"]
    assert found["split_shares"]["a"] == {"asked": 0.5, "got": found["splits"]["a"] / 1200}


def test_the_stored_order_is_poorly_mixed_and_a_weighted_one_is_not(studies):
    assert set(about(audit(studies, "--order=sequential", "--batch-size=50"), "poor_mixing")) >= {"study"}
    found = audit(studies, "--order=weighted", "--by=kind", "--no-replace", "--batch-size=50")
    assert not about(found, "poor_mixing")
    assert [x["streamed"] for x in found["labels"]["kind"]["shares"]] == pytest.approx([1 / 3] * 3, abs=0.005)
    assert "--order weighted" in run("audit", studies.address, "--no-replace").stderr


def test_strict_fails_on_low_coverage_unless_the_filter_excludes_the_source(studies):
    failed = run("audit", studies.address, "--strict")
    assert failed.returncode == 1 and "1 finding:" in failed.stdout and "down to 50.0%" in failed.stdout
    assert "... and 4 more" in failed.stdout  # 15 cell types and the missing, of which 12 are shown.
    passed = run("audit", studies.address, "--strict", "--where", "study == 's0'")
    assert passed.returncode == 0 and passed.stdout.endswith("No findings.\n") and "s1.h5ad" not in passed.stdout


def test_the_plot_shows_the_split_and_leaves_missing_labels_out(studies, tmp_path):
    pytest.importorskip("matplotlib")
    missing = audit(studies, HALVES, BY_CELL, "--plot", tmp_path / "audit.svg")["labels"]["cell_type"]["shares"][0]
    assert missing["label"] is None and np.isclose(missing["selected"], 0.75, atol=0.05)
    drawn = (tmp_path / "audit.svg").read_text()
    assert all(text in drawn for text in ("Split", "asked", f"{missing['selected']:.1%} have no label"))


def test_real_donors_are_on_both_sides_until_the_split_is_by_donor():
    options = ["--label=donor_id", "--split=train=0.8,val=0.2"]
    with Server(public("counts_scp1884.h5ad")) as server:
        assert "donor_id" in about(audit(server, *options, BY_CELL), "label_on_both_sides")
        assert not about(audit(server, *options, "--split-by=donor_id"), "label_on_both_sides")


def test_it_lists_what_a_trainer_would_be_refused_for(studies, tmp_path):
    where = "--where=donor != 'd3' and (kind == 'T' or depth > 5)"
    grouped = ["--order=grouped", "--by=kind", "--controls=kind == 'B'"]
    found = audit(studies, where, *grouped, "--allow=low_coverage")["findings"]
    assert [(x["kind"], x["severity"]) for x in found] == [
        ("unknown_label", "refusal"),
        ("unfiltered_controls", "refusal"),
    ]
    assert "--split needs --split-by" in run("audit", studies.address, HALVES).stderr
    for name in "ab":
        make_cells(200).write_h5ad(tmp_path / f"{name}.h5ad")
    with Server(tmp_path) as server:
        assert about(audit(server, HALVES, "--split-by=feed_cell"), "same_cells") == ["a.h5ad", "b.h5ad"]
        assert run("audit", server.address, "--strict").returncode == 1
        assert run("audit", server.address, "--strict", "--allow=same_cells").returncode == 0


def test_bench_names_the_transport_and_no_trainer(studies):
    for options, transport in (([], "shared memory"), (["--compression=zstd"], "socket")):
        said = run("bench", studies.address, "--seconds=0.5", *options).stdout
        assert f"/s by {transport}" in said and "limit: " in said and "trainer" not in said


def test_a_label_with_no_validation_cell_is_found_and_the_plot_says_so(tmp_path):
    cells = make_cells(400)
    cells.obs["cell_type"] = np.where(cells.obs["donor"] == "D1", "rare", cells.obs["kind"])
    cells.write_h5ad(tmp_path / "a.h5ad")
    with Server(tmp_path / "a.h5ad") as server:
        options = '--split={"train": "rest", "val": ["D2"]}', "--split-by=donor", f"--plot={tmp_path / 'a.svg'}"
        found = audit(server, *options)
        assert about(found, "label_on_one_side") == ["cell_type"]
        assert "val has no cell of 'rare'" in (tmp_path / "a.svg").read_text()
        assert not about(audit(server, *options, "--where=cell_type != 'rare'"), "label_on_one_side")
