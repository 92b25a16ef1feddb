"""Mask, padding= and per_cell=."""

import json

import numpy as np
import pytest
from scipy import stats

import cellfeed
from cellfeed import GeneTokens, Mask, OneHot, RankTokens, RemoteDataset, Sequential, Shuffle, Thin
from tests.support import whole

GENES = [f"g{i:05}" for i in range(300)]
VOCAB = ["<pad>", "<cls>", "<eos>", "<mask>", *GENES]
MASK, FIRST_GENE, NO_LABEL, UNLIKELY = 3, 4, -100, 1e-3


def gene_tokens(**options):
    return GeneTokens(VOCAB, cls="<cls>", keep="random", bins=11, **options)


def rank_tokens(**options):
    return RankTokens(VOCAB, dict.fromkeys(GENES, 1.0), **options)


def batch_of(atlas, *steps, **options):
    return whole(atlas.address, preprocess=steps, **options)[1]


@pytest.mark.parametrize("tokens", [gene_tokens(), rank_tokens()])
@pytest.mark.parametrize("share", [0, 0.1])
def test_masks_fall_on_genes_alone_in_the_shares_asked_for(atlas, tokens, share):
    plain = batch_of(atlas, tokens)["gene_ids"]
    batch = batch_of(atlas, tokens, Mask(0.3, random=share, unchanged=share))
    ids, chosen, genes = batch["gene_ids"], batch["labels"] != NO_LABEL, plain >= FIRST_GENE
    assert not chosen[~genes].any()
    np.testing.assert_array_equal(np.where(chosen, batch["labels"], ids), plain)
    swapped = (ids != MASK) & (ids != plain)
    for hits, among, chance in (
        (chosen, genes, 0.3),
        (ids == MASK, chosen, 1 - 2 * share),
        (swapped, chosen, share * (1 - 1 / len(GENES))),
        (chosen[:, 1:] & chosen[:, :-1], chosen[:, :-1] & genes[:, 1:], 0.3),
        (chosen[1:] & chosen[:-1], chosen[:-1] & genes[1:], 0.3),
    ):
        assert stats.binomtest(hits.sum(), among.sum(), chance).pvalue > UNLIKELY
    if share:
        assert stats.kstest(ids[swapped], stats.randint(FIRST_GENE, len(VOCAB)).cdf).pvalue > UNLIKELY
        assert ids[swapped].min() >= FIRST_GENE


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_masking_values_leaves_the_genes(atlas, dtype):
    plain, batch = (batch_of(atlas, gene_tokens(), *more, dtype=dtype) for more in ((), [Mask(on="values")]))
    chosen = batch["values"] == -1
    np.testing.assert_array_equal(batch["gene_ids"], plain["gene_ids"])
    np.testing.assert_array_equal(batch["values"][~chosen], plain["values"][~chosen])
    np.testing.assert_array_equal(batch["labels"], np.where(chosen, plain["values"], NO_LABEL))
    assert batch["labels"].dtype == dtype
    assert (plain["gene_ids"][chosen] >= FIRST_GENE).all()
    assert stats.binomtest(chosen.sum(), (plain["gene_ids"] >= FIRST_GENE).sum(), 0.15).pvalue > UNLIKELY


@pytest.mark.parametrize("tokens", [gene_tokens, rank_tokens])
@pytest.mark.parametrize("length", [12, 400])
def test_every_padding_holds_the_same_tokens_and_masks(atlas, tokens, length):
    longest, fixed, packed = (
        batch_of(atlas, tokens(max_length=length, padding=padding), Mask(random=0.2))
        for padding in ("longest", "max_length", "packed")
    )
    lengths = longest["mask"].sum(1)
    assert fixed["mask"].shape == (len(lengths), length)
    for part, pad in {"gene_ids": 0, "values": 0, "labels": NO_LABEL}.items():
        if part in longest:
            np.testing.assert_array_equal(packed[part], longest[part][longest["mask"]])
            np.testing.assert_array_equal(packed[part], fixed[part][fixed["mask"]])
            assert (fixed[part][~fixed["mask"]] == pad).all()
    assert packed["cu_seqlens"].dtype == np.int32
    assert packed["cu_seqlens"].tolist() == [0, *lengths.cumsum()]
    assert packed["position_ids"].tolist() == [place for n in lengths for place in range(n)]
    assert "mask" not in packed


@pytest.mark.parametrize("per_cell", [False, True])
def test_per_cell_gives_a_cell_the_same_draws_in_any_epoch_order_and_seed(atlas, per_cell):
    steps = [Thin(0.8), gene_tokens(max_length=9, padding="max_length", per_cell=per_cell), Mask()]

    def drawn(epoch, **options):
        cells = RemoteDataset(atlas.address, batch_size=200, rows=range(200), preprocess=steps, **options)
        batch = cells.batch_at(epoch, 0)
        return [batch[part][batch["index"].argsort()].tolist() for part in ("gene_ids", "values", "labels")]

    first = drawn(0, order=Sequential())
    assert (first == drawn(1, order=Sequential())) == (first == drawn(0, order=Shuffle(), seed=5)) == per_cell


def test_a_provenance_record_gives_the_steps_back_but_for_those_that_hide(atlas):
    for steps in (
        [Thin(total=20), gene_tokens(padding="packed", per_cell=True), Mask(0.4, on="values", value=-3)],
        [Thin(0.5), rank_tokens(max_length=8, padding="max_length"), Mask(token=1000, random=0.1, unchanged=0.2)],
    ):
        options = {"batch_size": 8, "order": Sequential(), "layout": "scipy"}
        record = json.loads(json.dumps(RemoteDataset(atlas.address, preprocess=steps, **options).provenance()))
        again = RemoteDataset.from_provenance(atlas.address, record)
        assert again.provenance()["options"]["preprocess"] == record["options"]["preprocess"][1:2]
        whole = RemoteDataset(atlas.address, preprocess=steps[1:2], **options)
        np.testing.assert_equal(again.batch_at(0, 0), whole.batch_at(0, 0))


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (lambda: [Mask()], "put GeneTokens or RankTokens before"),
        (lambda: [OneHot("dna"), Mask()], "put GeneTokens or RankTokens before"),
        (lambda: [Mask(), gene_tokens()], "then Mask"),
        (lambda: [rank_tokens(), Mask(on="values")], "no values"),
        (lambda: [GeneTokens(GENES), Mask()], "no '<mask>'"),
        (lambda: [GeneTokens(GENES), Mask(token=0)], "so has a gene"),
        (lambda: [Mask(15)], "from 0 to 1"),
        (lambda: [Mask(random=0.6, unchanged=0.6)], "sum to 1"),
        (lambda: [Mask(on="values", random=0.1)], "leave it out"),
        (lambda: [gene_tokens(padding="max_length")], "pass max_length"),
        (lambda: [rank_tokens(padding="pack")], "packed"),
    ],
)
def test_steps_that_cannot_work_are_refused(atlas, steps, message):
    with pytest.raises(cellfeed.Error, match=message):
        batch_of(atlas, *steps())
