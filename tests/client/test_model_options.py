"""Split(by_cell=), Normalize(over=) and GeneTokens(ties=, fill=)."""

import numpy as np
import pytest

import cellfeed
from cellfeed import Controls, GeneTokens, Grouped, Normalize, RemoteDataset, Split, Thin
from tests.support import dense, fails, whole

VOCAB = [f"g{i:05}" for i in range(300)]
IS_CONTROL = "treatment == 'control'"


def rows_of(atlas, split):
    return set(cellfeed.connect(atlas.address).obs(columns=["kind"], split=split)["feed_index"].to_pylist())


@pytest.mark.parametrize("parts", [{"train": 0.7, "val": 0.3}, {"val": ["D1", "D5"], "train": "rest"}])
def test_cells_that_pass_by_cell_are_split_by_name_and_the_rest_by_group(atlas, parts):
    controls = set(np.flatnonzero(atlas.cells.obs["treatment"] == "control"))
    shares = parts if parts["train"] != "rest" else {"train": 0.5, "val": 0.5}
    for name in parts:
        split = Split(name, parts, "donor", seed=2, by_cell=IS_CONTROL)
        by_name, by_group = Split(name, shares, "feed_name", seed=2), Split(name, parts, "donor", seed=2)
        rows = rows_of(atlas, split)
        assert rows == (rows_of(atlas, by_name) & controls) | (rows_of(atlas, by_group) - controls)
        order = Grouped("kind", 2, Controls(IS_CONTROL))
        dataset = RemoteDataset(atlas.address, batch_size=64, split=split, order=order)
        assert {row for batch in dataset for row in batch["controls"]["index"].tolist()} <= rows & controls
    with fails("by_cell=None and the record's has"):
        RemoteDataset.from_provenance(atlas.address, dataset.provenance(), split=by_group)
    with fails("by_cell: .*contrl"):
        rows_of(atlas, Split("val", parts, "donor", by_cell="treatment == 'contrl'"))


def test_a_total_over_the_streamed_genes(atlas):
    genes, step = VOCAB[200:100:-1], Normalize(100, over="genes")
    counts = dense(atlas.cells[:, genes].X)
    expected = 100 * counts / np.maximum(counts.sum(1, keepdims=True), 1)
    np.testing.assert_allclose(dense(whole(atlas.address, genes=genes, preprocess=[step])[1]["X"]), expected, rtol=1e-6)
    totals = dense(whole(atlas.address, genes=genes, preprocess=[Thin(0.5), step])[1]["X"]).sum(1)
    np.testing.assert_allclose(totals[totals > 0], 100, rtol=1e-5)
    means = cellfeed.connect(atlas.address).aggregate(by="kind", genes=genes, preprocess=[step])
    np.testing.assert_allclose(means["T"].X[0], expected[atlas.cells.obs["kind"] == "T"].mean(0), rtol=1e-5)


def test_low_ties_count_the_edges_below(atlas):
    _, batch = whole(atlas.address, preprocess=[GeneTokens(VOCAB, bins=11, ties="low")])
    for row, bins, real in zip(atlas.cells.X, batch["values"], batch["mask"], strict=True):
        edges = np.quantile(row.data.astype(float), np.arange(10) / 9).round(9)
        assert bins[real].tolist() == (1 + edges.searchsorted(row.data)).tolist()


@pytest.mark.parametrize(("length", "known"), [(40, 300), (200, 300), (500, 250)])
def test_short_cells_are_filled_with_distinct_genes_of_value_zero(atlas, length, known):
    options = {"max_length": length, "unknown": "drop", "cls": 999}
    plain = whole(atlas.address, preprocess=[GeneTokens(VOCAB[:known], **options)])[1]
    batch = whole(atlas.address, preprocess=[GeneTokens(VOCAB[:known], fill=True, **options)])[1]
    ids, values = batch["gene_ids"][:, 1:], batch["values"][:, 1:]
    assert batch["mask"].all() and ids.shape[1] == min(length - 1, known) and ids.max() < known
    assert (np.diff(np.sort(ids)) > 0).all()
    np.testing.assert_array_equal(values, np.take_along_axis(dense(atlas.cells.X), ids, 1))
    width = plain["mask"].shape[1]
    np.testing.assert_array_equal(batch["gene_ids"][:, :width][plain["mask"]], plain["gene_ids"][plain["mask"]])
    drawn = np.bincount(ids[values == 0], minlength=known)
    assert abs(drawn - drawn.mean()).max() < 5 * drawn.mean() ** 0.5


def test_a_part_with_only_cells_that_are_split_by_name_is_empty(atlas):
    parts = {"val": ["control"], "train": "rest"}
    with fails("part 'val' of the split is empty"):
        RemoteDataset(
            atlas.address, batch_size=8, split=Split("val", parts, "treatment", by_cell="treatment == 'control'")
        )
