import json
from collections import Counter

import numpy as np
import pytest
from scipy import stats

import cellfeed
from cellfeed import Controls, Grouped, RemoteDataset, Split, Weighted
from tests.server.checks.refusals import refused
from tests.support import Server, assert_rows, flat, run, whole

SHARES = {"train": 0.6, "val": 0.3, "test": 0.1}


def stream(atlas, order, batch_size=1200, **options):
    return RemoteDataset(atlas.address, batch_size=batch_size, order=order, layout="scipy", **options)


def names(address, split, **options):
    return set(whole(address, layer=None, obs=["feed_name"], split=split, **options)[1]["obs"]["feed_name"])


def test_parts_are_disjoint_and_complete_and_stay_when_files_are_added(atlas):
    by_donor = {"train": 0.5, "val": 0.5}
    with Server(atlas.folder / "part2.h5ad") as fewer:
        for shares, by in ((SHARES, "feed_cell"), (by_donor, "donor")):
            parts = {name: names(atlas.address, Split(name, shares, by)) for name in shares}
            assert sorted(name for part in parts.values() for name in part) == sorted(atlas.cells.obs_names)
            for name, part in parts.items():
                reordered = Split(name, dict(reversed(shares.items())), by)
                assert names(fewer.address, reordered) == {cell for cell in part if cell.startswith("c2")}
            if by == "feed_cell":
                assert (
                    stats.chisquare([len(parts[name]) for name in shares], [1003 * x for x in shares.values()]).pvalue
                    > 0.001
                )
    assert not set.intersection(*(set(atlas.cells.obs["donor"][list(part)]) for part in parts.values()))
    assert names(atlas.address, Split("val", SHARES, "feed_cell", seed=1)) != names(
        atlas.address, Split("val", SHARES, "feed_cell")
    )


def test_parts_by_name(atlas):
    parts, obs = {"val": ["D3", "D5"], "train": "rest"}, atlas.cells.obs
    assert names(atlas.address, Split("val", parts, "donor")) == set(obs.index[obs["donor"].isin(["D3", "D5"])])
    assert names(atlas.address, Split("train", parts, "donor")) == set(obs.index[~obs["donor"].isin(["D3", "D5"])])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            lambda: {"split": Split("a", {"a": 0.9999, "b": 0.0001}, "donor")},
            "part 'b' of the split is empty; give it a larger",
        ),
        (
            lambda: {"split": Split("a", {"a": ["x"], "b": "rest"}, "note")},
            "have no 'note' to split by; leave them out with where=",
        ),
        (lambda: {"split": Split("a", {"a": ["D1"], "b": ["D2"]}, "donor")}, "no part of the split lists"),
        (lambda: {"split": Split("a", {"a": ["D11"], "b": "rest"}, "donor")}, "did you mean 'D1'"),
        (lambda: {"split": Split("a", {"a": 0.5, "b": 0.4}, "feed_cell")}, "sum to 1"),
        (lambda: {"order": Weighted("kind", {"T": 1, "B": 1})}, "no entry for 'NK'"),
        (lambda: {"order": Weighted(weights="age")}, "must be present"),
        (lambda: {"order": Weighted("note")}, "no 'note' to sample by"),
        (lambda: {"order": Grouped("kind", 1000, short="drop")}, "no group has 1,000 cells"),
        (lambda: {"order": Grouped("kind", 2, Controls("kind == 'T'", "kind"))}, "have no control.*missing='drop'"),
    ],
)
def test_what_cannot_be_drawn_is_an_error_with_the_remedy(atlas, options, message):
    with pytest.raises(cellfeed.Error, match=message):
        RemoteDataset(atlas.address, batch_size=1000, **options())


@pytest.mark.parametrize("case", ["uniform", "balanced", "mapping", "column"])
def test_draws_follow_their_weights(atlas, case):
    obs = atlas.cells.obs
    per_class = 1 / obs["kind"].map(obs["kind"].value_counts()).astype(float)
    order, weights = {
        "uniform": ({}, np.ones(1003)),
        "balanced": ({"by": "kind"}, per_class),
        "mapping": (
            {"by": "kind", "weights": {"T": 1, "B": 3, "NK": 0}},
            per_class * obs["kind"].map({"T": 1, "B": 3, "NK": 0}).astype(float),
        ),
        "column": ({"weights": "depth"}, obs["depth"]),
    }[case]
    drawn = np.bincount(flat(stream(atlas, Weighted(**order, cells=200_000), 50_000, layer=None)), minlength=1003)
    expected = np.asarray(weights / weights.sum() * 200_000)
    assert drawn.sum() == 200_000 and not drawn[expected == 0].any()
    assert stats.chisquare(drawn[expected > 0], expected[expected > 0]).pvalue > 0.001


@pytest.mark.parametrize("short", ["resample", "drop"])
def test_a_batch_is_whole_sets_of_one_group(atlas, short):
    groups = (atlas.cells.obs["kind"].astype(str) + atlas.cells.obs["donor"].astype(str)).to_numpy()
    cells = stream(atlas, Grouped(["kind", "donor"], 16, short=short), 64)
    sets = np.array(flat(cells)).reshape(-1, 16)
    assert all(len(set(groups[one])) == 1 for one in sets)
    rounding = np.ceil if short == "resample" else np.floor
    assert Counter(groups[sets[:, 0]]) == +Counter({group: rounding(n / 16) for group, n in Counter(groups).items()})
    distinct = [row for one in sets for row in set(one)]
    assert len(distinct) == len(set(distinct)) == (1003 if short == "resample" else sets.size)
    assert set(map(frozenset, sets)) != set(map(frozenset, np.array(flat(cells)).reshape(-1, 16)))


@pytest.mark.parametrize("cross_split", [False, True])
def test_controls_match_row_for_row_and_keep_to_their_split(atlas, cross_split):
    obs, split = atlas.cells.obs, Split("val", {"val": ["D1", "D2", "D3"], "train": "rest"}, "donor")
    order = Grouped(["kind", "treatment"], 4, Controls("treatment == 'control'", "kind", cross_split=cross_split))
    (batch,) = stream(atlas, order, split=split, where="treatment != 'control'", obs=["kind"])
    assert_rows([batch, batch["controls"]], atlas.cells.X)
    cells, controls = obs.iloc[batch["index"]], obs.iloc[batch["controls"]["index"]]
    assert list(cells["kind"]) == list(controls["kind"])
    assert batch["obs"]["kind"].tolist() == batch["controls"]["obs"]["kind"].tolist()
    assert set(controls["treatment"]) == {"control"} and "control" not in set(cells["treatment"])
    assert (set(controls["donor"]) <= {"D1", "D2", "D3"}) != cross_split
    assert all(len(set(four)) == 4 for four in batch["controls"]["index"].reshape(-1, 4))


def test_groups_without_controls_are_left_out_on_request(atlas):
    order = Grouped("kind", 2, Controls("kind == 'B' and depth > 500", "kind", missing="drop"))
    with refused("dropped_group", match="'part1.h5ad' lacks a control"):
        stream(atlas, order)
    cells = stream(atlas, order, allow=["dropped_group"])
    assert set(flat(cells)) == set(np.flatnonzero(atlas.cells.obs["kind"] == "B"))
    assert cells.n_cells == (atlas.cells.obs["kind"] == "B").sum()


def test_audit_reports_what_the_stream_would_hold(atlas, tmp_path):
    (tmp_path / "genes.txt").write_text("g00001\r\n\r\n g00002 \r\nabsent\r\ng00003\r\n", "utf-8-sig")
    common = ["audit", atlas.address, "--batch-size=50", "--json"]
    found = json.loads(
        run(*common, "--order=sequential", "--drop-last", "--world-size=3", "--genes", tmp_path / "genes.txt").stdout
    )
    kinds = atlas.cells.obs["kind"]
    bits = [stats.entropy(kinds[start : start + 50].value_counts(), base=2) for start in range(0, 1000, 50)]
    assert (found["labels"]["kind"]["entropy"], found["labels"]["kind"]["entropy_deviation"]) == pytest.approx(
        (np.mean(bits), np.std(bits))
    )
    assert found["labels"]["feed_source"]["entropy_ratio"] < 0.1
    assert (found["cells"]["per_epoch"], found["cells"]["dropped_by_drop_last"]) == (900, 103)
    assert set(found["gene_coverage"].values()) == {0.75}

    options = [
        "--order=weighted",
        "--by=kind",
        "--split=a=0.5,b=0.5",
        "--split-by=donor",
        "--plot",
        tmp_path / "audit.png",
    ]
    found = json.loads(run(*common, *options).stdout)
    assert [share["streamed"] for share in found["labels"]["kind"]["shares"]] == pytest.approx([1 / 3] * 3, abs=0.08)
    (overlap,) = found["overlaps"]
    assert (overlap["labels"]["donor"], overlap["labels"]["kind"], sum(found["splits"].values())) == (0, 3, 1003)
    assert (tmp_path / "audit.png").read_bytes().startswith(b"\x89PNG")
    assert "true shuffle" in run(*common[:-1], *options[:4]).stdout


def test_resampled_marks_the_repeats_that_fill_short_sets(atlas):
    batches = list(RemoteDataset(atlas.address, batch_size=120, order=Grouped(["kind", "treatment"], 40), layer=None))
    rows, resampled = (np.concatenate([batch[key] for batch in batches]) for key in ("index", "resampled"))
    assert sorted(rows[~resampled]) == list(range(atlas.n)) and resampled.any()
