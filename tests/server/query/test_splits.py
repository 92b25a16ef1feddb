"""Splits on several columns, and a part for cells with no value."""

import pytest

import cellfeed
from cellfeed import Split

BY, SHARES = ["kind", "note"], {"a": 0.5, "b": 0.5}


def part(atlas, name, parts, by=BY, where=None, **options):
    table = cellfeed.connect(atlas.address).obs(columns=["kind"], where=where, split=Split(name, parts, by, **options))
    return atlas.cells.obs.iloc[table["feed_index"].to_numpy()]


def groups(obs):
    return set(obs.dropna(subset="note")[BY].itertuples(index=False, name=None))


def test_each_combination_is_in_one_part_and_cells_with_no_value_are_in_theirs(atlas):
    obs, (a, b) = atlas.cells.obs, (part(atlas, name, SHARES, missing="b") for name in SHARES)
    assert len(a) + len(b) == atlas.n and groups(a) | groups(b) == groups(obs) and not groups(a) & groups(b)
    assert b["note"].isna().sum() == obs["note"].isna().sum() > 0
    assert set(a["kind"]) & set(b.dropna(subset="note")["kind"]), "the second column must count"
    assert groups(part(atlas, "a", SHARES, where="note != None and depth > 100")) == groups(a)


def test_combinations_can_be_listed(atlas):
    obs, parts = atlas.cells.obs, {"val": [("B", "x")], "train": "rest", "unknown": []}
    assert part(atlas, "val", parts, missing="unknown").equals(obs[(obs["kind"] == "B") & (obs["note"] == "x")])
    assert part(atlas, "unknown", parts, missing="unknown").equals(obs[obs["note"].isna()])


def test_a_list_of_one_column_is_that_column(atlas):
    assert part(atlas, "a", SHARES, ["age"], missing="a").equals(part(atlas, "a", SHARES, "age", missing="a"))


@pytest.mark.parametrize(
    ("parts", "options", "message"),
    [
        (SHARES, {}, "no 'note' to split by.*missing="),
        (SHARES, {"missing": "c"}, "no part 'c'"),
        (SHARES, {"by": None, "missing": "a"}, "pass by="),
        ({"a": ["B"], "b": "rest"}, {}, "a value for each of 'kind', 'note'"),
        ({"a": [("x", "B")], "b": "rest"}, {}, "'x', which 'kind' lacks"),
        ({"a": [("B", "x")], "b": [("B", "x")]}, {}, "in two parts"),
        ({"a": [("B", "x")], "b": [("B", "é y")]}, {"missing": "a"}, "no part of the split lists"),
    ],
)
def test_a_wrong_split_is_refused(atlas, parts, options, message):
    with pytest.raises(cellfeed.Error, match=message):
        part(atlas, "a", parts, **options)
