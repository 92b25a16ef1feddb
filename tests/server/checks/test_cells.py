"""Filters, splits and controls keep the cells that were meant, and columns mean what they seem to."""

import numpy as np
import pandas as pd
import pytest

import cellfeed
from cellfeed import Controls, Grouped, Labels, RemoteDataset, Split
from tests.server.checks.refusals import Shelf, refused, sample
from tests.server.sources.census import write_census
from tests.support import Server, flat, labels, told, whole

STAGES = ["E7.5", "E9.5", "E10.5", "E12.5"]
PARTS = {"train": 0.8, "val": 0.2}
SCREEN = {
    "donor": [f"D{i % 4}" for i in range(400)],
    "drug": ["none"] * 200 + ["x", "x", "x", "x", "y", "y", "y", "y"] * 25,
    "depth": np.arange(400) % 7,
}


def ordered(values, order):
    return pd.Categorical(values, order, ordered=True)


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    shelf = Shelf(tmp_path_factory.mktemp("cells"))
    staged = sample(stage=ordered(STAGES * 50, STAGES), grade=ordered(["low", "high"] * 100, ["low", "mid", "high"]))
    shelf.add("staged", staged)
    (shelf.root / "stages.csv").write_text("old,new\nE7.5,gastrula\nE9.5,embryo\n")
    shelf.add("relabelled", staged, relabel={"stage": shelf.root / "stages.csv"})
    halves = (
        sample(seed=i, stage=ordered(own * 100, own)) for i, own in enumerate((STAGES[:2], STAGES[1:3], STAGES[2:]))
    )
    shelf.add("chained", *halves)
    shelf.add("at odds", staged, sample(seed=1, stage=ordered(STAGES * 50, STAGES[::-1])))
    shelf.add("text", sample(stage=STAGES * 50, day=["2020-01", "2020-11"] * 100))
    shelf.add("screen", sample(400, **SCREEN))
    shelf.add(
        "studies",
        sample(species=["human"] * 200, disease=["normal", "cancer"] * 100, cell_type=["B", "T"] * 100, age=range(200)),
        sample(seed=1, species=["mouse"] * 200, CellType=["B", "NK"] * 100)[:, 5:].copy(),
        sample(seed=2, species=["rat"] * 200, disease=["flu"] * 200, age=pd.array([60, None] * 100, "Int64")),
    )
    shelf.add("one", sample(1_000))
    shelf.add("two", sample(seed=1), sample(1_000))
    with Server(datasets=shelf) as server:
        yield server.address


def chosen(address, name, column, where):
    return set(labels(*whole(address, name, where=where, obs=[column]), column))


@pytest.mark.parametrize("name", ["staged", "chained"])
def test_ordered_labels_compare_in_their_stored_order(address, name):
    assert chosen(address, name, "stage", "stage <= 'E9.5'") == set(STAGES[:2])
    assert chosen(address, name, "stage", "'E7.5' < stage") == set(STAGES[1:])


def test_an_order_has_its_unused_labels_and_outlasts_relabelling(address):
    assert chosen(address, "staged", "grade", "grade >= 'mid'") == {"high"}
    assert chosen(address, "staged", "grade", "grade != 'mid'") == {"low", "high"}
    assert chosen(address, "relabelled", "stage", "stage <= 'embryo'") == {"gastrula", "embryo"}


def test_an_order_that_cannot_be_known_is_refused(address):
    with pytest.raises(cellfeed.Error, match="disagree, whether"):
        chosen(address, "at odds", "stage", "stage <= 'E9.5'")
    with pytest.raises(cellfeed.Error, match=r"'E9' has no place in the order.*did you mean 'E9\.5'"):
        chosen(address, "staged", "stage", "stage <= 'E9'")
    with refused("text_order", match=r"'E10\.5', 'E12\.5' would be on the wrong side"):
        chosen(address, "text", "stage", "stage <= 'E9.5'")
    assert chosen(address, "text", "day", "day < '2020-06'") == {"2020-01"}


@pytest.mark.parametrize("where", ["disease != 'cancer'", "not disease == 'cancer'", "share('MT-*') < 0.9"])
def test_a_filter_may_not_lose_a_source_for_want_of_a_value(address, where):
    with refused("dropped_source", match="'1': no cell there has a value"):
        whole(address, "studies", where=where)


@pytest.mark.parametrize(
    ("where", "cells"),
    [
        ("disease != 'cancer' or disease == None", 500),
        ("disease != 'cancer' and disease != None", 300),
        ("disease != 'cancer' and feed_source != '1'", 300),
        ("disease != 'cancer' and species != 'mouse'", 300),
        ("share('MT-*', 'mt-*') < 0.9 or share('MT-*', 'mt-*') == None", 600),
    ],
)
def test_a_filter_that_says_what_is_meant_is_served(address, where, cells):
    with told():
        assert whole(address, "studies", where=where)[0].n_cells == cells


def test_a_label_of_a_source_that_is_left_out_is_no_misspelling(address):
    assert whole(address, "studies", sources=["0"], where="disease != 'flu' and feed_source != '2'")[0].n_cells == 200
    with refused("unknown_label"):
        whole(address, "studies", sources=["0"], where="disease != 'Flu'")


def test_a_pattern_in_the_wrong_case_is_refused_and_an_absent_gene_is_advice(address):
    with refused("unknown_pattern", match="heed case, and it has 'GENE1'"):
        whole(address, "one", where="share('MT-*', 'gene1') < 0.5")
    with told("no gene of layer 'X' matches 'HBM'"):
        whole(address, "one", where="share('MT-*', 'HBM') < 0.5")


def test_a_column_under_another_name_is_refused_and_one_that_is_absent_is_served(address):
    for column in ("cell_type", Labels("cell_type", ["B", "T"])):
        with refused("misnamed_column", match="'1': column 'cell_type' is missing there, and 'CellType'"):
            whole(address, "studies", obs=[column])
    with told("'2': column 'cell_type' is missing there"):
        cells, batch = whole(address, "studies", obs=["cell_type"], where="feed_source != '1'")
    assert labels(cells, batch, "cell_type") == ["B", "T"] * 100 + [None] * 200


def test_a_missing_integer_is_refused_only_where_it_is_selected(address):
    with refused("missing_numbers", match="300 selected cells have no 'age', and would get 0"):
        whole(address, "studies", obs=["age"])
    ages = whole(address, "studies", obs=["age"], where="age != None")[1]["obs"]["age"]
    assert ages.tolist() == [*range(200), *[60] * 100]


def controls_of(address, where, own="drug == 'none'", allow=(), **options):
    order = Grouped("drug", 5, Controls(own, **options))
    cells = RemoteDataset(address, "screen", batch_size=200, where=where, order=order, layout="scipy", allow=allow)
    return {row for _ in range(20) for batch in cells for row in batch["controls"]["index"].tolist()}


@pytest.mark.parametrize("cross_split", [False, True])
@pytest.mark.parametrize(
    "where", ["drug != 'none' and donor != 'D3' and depth > 0", "(0 < depth < 9) & ((donor != 'D3') & (drug == 'x'))"]
)
def test_controls_obey_the_terms_that_are_not_about_their_own_columns(address, where, cross_split):
    assert controls_of(address, where, cross_split=cross_split) == {i for i in range(200) if i % 4 != 3 and i % 7}


def test_a_filter_that_does_not_divide_is_refused(address):
    where = "drug == 'x' or (drug == 'y' and donor != 'D3')"
    with refused("unfiltered_controls", match="controls cannot obey"):
        controls_of(address, where)
    assert controls_of(address, where, allow=["unfiltered_controls"]) == set(range(200))


def test_a_group_may_not_vanish_because_its_controls_are_held_out(address):
    def donors(own, **options):
        order = Grouped(["donor", "drug"], 5, Controls(own, "donor", "drop", **options))
        split = Split("train", {"test": [("D1", "none")], "train": "rest"}, ["donor", "drug"])
        cells = RemoteDataset(address, "screen", batch_size=50, where="drug != 'none'", split=split, order=order)
        return {row % 4 for row in flat(cells)}

    with refused("dropped_group", match="every cell whose 'donor' is 'D1' lacks a control.*cross_split=True"):
        donors("drug == 'none'")
    assert donors("drug == 'none'", cross_split=True) == {0, 1, 2, 3}
    assert donors("drug == 'none' and donor != 'D1'") == {0, 2, 3}


def test_a_split_needs_its_column_and_by_name_rests_on_the_name_alone(address):
    with pytest.raises(cellfeed.Error, match=r"Split needs by=.*'feed_name'.*'feed_cell'"):
        Split("val", PARTS)
    client, split = cellfeed.connect(address), Split("val", PARTS, "feed_name")
    alone, beside = (client.obs(name, ["feed_name"], split=split)["feed_name"].to_pylist() for name in ("one", "two"))
    assert 160 < len(alone) < 240 and alone == [name for name in beside if name.startswith("s0_")]


def test_a_census_is_refused_its_duplicates_and_summed_by_its_presence_matrix_in_soma(tmp_path):
    x, studies, measured = sample(300).X.toarray(), np.arange(300) // 100, np.ones((3, 400), bool)
    measured[1, 100:] = measured[2, :50] = False
    known = np.where(measured[studies], x, np.nan)
    primary = np.arange(300) % 3 > 0
    with Server(
        write_census(tmp_path / "census", sample(300).X.multiply(measured[studies]).tocsr(), studies, measured)
    ) as server:
        client = cellfeed.connect(server.address)
        for call in (lambda: whole(server.address), client.gene_stats):
            with refused("census_duplicates", match="100 selected cells"):
                call()
        assert whole(server.address, rows=np.flatnonzero(primary))[0].n_cells == 200
        stats = client.gene_stats(where="is_primary_data == True")
        np.testing.assert_allclose(stats["mean"], np.nanmean(known[primary], 0), rtol=1e-5)
        assert stats["measured"].to_pylist() == measured[studies][primary].sum(0).tolist()
        means = client.aggregate(by="is_primary_data", where="is_primary_data in [True, False]").X
        np.testing.assert_allclose(means, [np.nanmean(known[side], 0) for side in (~primary, primary)], rtol=1e-5)
