import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import cellfeed
from cellfeed import GeneTokens, Log1p, Normalize, OneHot, RankTokens, RemoteDataset
from tests.support import Server, public, whole


@pytest.fixture(scope="module")
def real():
    path = public("counts_scp1884.h5ad")
    with Server(path) as server:
        cells = anndata.read_h5ad(path)
        random = np.random.default_rng(0)
        known = [gene for gene in cells.var_names if random.random() < 0.9]
        vocab = {
            "<pad>": 0,
            "<cls>": 1,
            "<eos>": 2,
            **dict(zip(known, random.permutation(len(known)) + 3, strict=True)),
        }
        yield server.address, cells, vocab


def each_cell(cells, vocab):
    """The ids and values of each cell's known genes."""
    ids = np.array([vocab.get(gene, -1) for gene in cells.var_names])
    for row in cells.X:
        known = ids[row.indices] >= 0
        yield ids[row.indices][known], row.data[known]


def unpadded(batch, key):
    return [row[mask] for row, mask in zip(batch[key], batch["mask"], strict=True)]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_normalize_and_log1p_equal_scanpy_whatever_genes_are_kept(real, dtype):
    import scanpy

    address, cells, _ = real
    expected, genes = cells.copy(), list(cells.var_names[::-7])
    expected.X = expected.X.astype(dtype).toarray()  # For a sparse matrix, scanpy would first compile kernels.
    scanpy.pp.normalize_total(expected, target_sum=1e4)
    tolerance = {"rtol": 1e-6 if dtype == "float32" else 1e-13}
    np.testing.assert_allclose(
        whole(address, preprocess=[Normalize()], dtype=dtype)[1]["X"].data, expected.X[expected.X != 0], **tolerance
    )
    scanpy.pp.log1p(expected)
    for kept in (None, genes):
        got = whole(address, preprocess=[Normalize(), Log1p()], genes=kept, dtype=dtype)[1]["X"]
        np.testing.assert_allclose(got.toarray(), expected[:, kept or slice(None)].X, **tolerance)


@pytest.mark.parametrize("length", [None, 600])
def test_gene_tokens_equal_a_plain_reference(real, length):
    address, cells, vocab = real
    batch = whole(
        address, preprocess=[GeneTokens(vocab, max_length=length, unknown="drop", cls="<cls>", pad_value=-2)]
    )[1]
    assert "X" not in batch and batch["gene_ids"].shape[1] == batch["mask"].sum(1).max()
    assert (batch["gene_ids"][~batch["mask"]] == 0).all() and (batch["values"][~batch["mask"]] == -2).all()
    for got_ids, got, (ids, values) in zip(
        unpadded(batch, "gene_ids"), unpadded(batch, "values"), each_cell(cells, vocab), strict=True
    ):
        kept = np.sort(np.argsort(-values, kind="stable")[: length and length - 1])
        assert (got_ids.tolist(), got.tolist()) == ([1, *ids[kept]], [-2, *values[kept]])
    with pytest.raises(cellfeed.Error, match="unknown='drop'"):
        whole(address, preprocess=[GeneTokens(vocab)])


def test_bins_are_scgpts_and_come_before_a_random_cut(real):
    address, cells, vocab = real
    batch = whole(address, preprocess=[GeneTokens(vocab, max_length=500, keep="random", unknown="drop", bins=51)])[1]
    spread, places = [], []
    for got_ids, bins, (ids, values) in zip(
        unpadded(batch, "gene_ids"), unpadded(batch, "values"), each_cell(cells, vocab), strict=True
    ):
        assert len(set(got_ids)) == len(got_ids) == min(500, len(ids))
        at = pd.Index(ids).get_indexer(got_ids)
        edges, x = np.quantile(values.astype(np.float64), np.linspace(0, 1, 50)).round(6), values[at, None]
        low, high = (edges < x).sum(1), (edges <= x).sum(1)
        assert (at >= 0).all() and (np.minimum(low + 1, high) <= bins).all() and (bins <= high).all()
        spread += list(((bins - low - 0.5) / np.maximum(high - low, 1))[high - low > 10])
        places += [at[0] / len(ids)] if len(ids) > 500 else []
    assert (np.mean(spread), np.var(spread)) == pytest.approx((1 / 2, 1 / 12), abs=0.003)
    assert stats.kstest(places, "uniform").pvalue > 0.001


@pytest.mark.parametrize(("version", "length"), [(1, None), (2, None), (2, 300)])
def test_rank_tokens_equal_a_plain_reference(real, version, length):
    address, cells, vocab = real
    median_of = np.random.default_rng(1).choice([0.5, 1, 1.37, 2.9, 7.1], len(vocab))
    medians = {gene: median_of[id_] for gene, id_ in vocab.items()}
    batch = whole(address, preprocess=[RankTokens(vocab, medians, version=version, max_length=length)])[1]
    assert set(batch) == {"gene_ids", "mask", "obs", "index"}
    for got, (ids, values) in zip(unpadded(batch, "gene_ids"), each_cell(cells, vocab), strict=True):
        ranked = ids[np.lexsort((ids, -(values / median_of[ids]).round(9)))].tolist()
        assert got.tolist() == (ranked[:2048] if version == 1 else [1, *ranked[: (length or 4096) - 2], 2])


def test_tokens_of_long_cells_with_few_or_many_distinct_values(tmp_path):
    random, lengths = np.random.default_rng(0), [1, 2, 255, 256, 257, 4_095, 4_096, 9_000]
    x = np.zeros((2 * len(lengths), 9_000), np.float32)
    for row, n in enumerate(lengths):
        x[row, :n], x[len(lengths) + row, :n] = random.integers(1, 200, n), random.lognormal(0, 3, n)
    genes = [f"g{i}" for i in range(x.shape[1])]
    anndata.AnnData(x, var=pd.DataFrame(index=genes)).write_h5ad(tmp_path / "a.h5ad")
    with Server(tmp_path) as server:
        for rows in np.split(np.arange(len(x)), 2):
            ranked, top = (
                unpadded(whole(server.address, rows=rows, preprocess=[step])[1], "gene_ids")
                for step in (RankTokens(genes, dict.fromkeys(genes, 2.0)), GeneTokens(genes, max_length=100))
            )
            for values, n, got_ranked, got_top in zip(x[rows], lengths, ranked, top, strict=True):
                order = np.argsort(-values[:n], kind="stable")
                assert (got_ranked.tolist(), got_top.tolist()) == (order[:2048].tolist(), sorted(order[:100]))


def test_odd_cells_have_defined_results(tmp_path):
    x = np.float32([[0, 0, 0, 0], [1, np.nan, 3, 0], [-4, 1, 0, 0], [2, 0, 1, 5], [-0.5, 0, 2.5, 0]])
    anndata.AnnData(x, var=pd.DataFrame(index=["b", "A", "C", "old"])).write_h5ad(tmp_path / "a.h5ad")
    vocab = {"<cls>": 9, "<eos>": 8, "A": 1, "B": 2, "C": 3}
    with Server(tmp_path) as server:

        def get(*steps, **options):
            return whole(server.address, preprocess=steps, allow=["not_counts"], **options)[1]

        nan = np.nan
        expected = [[0, 0, 0, 0], [nan, nan, nan, 0], [0, 0, 0, 0], [2, 0, 1, 5], [-2, 0, 10, 0]]
        np.testing.assert_array_equal(get(Normalize(8))["X"].toarray(), expected)
        assert get(Normalize(8))["X"].nnz == 8
        with np.errstate(invalid="ignore"):
            np.testing.assert_allclose(get(Log1p())["X"].toarray(), np.log1p(x), 1e-6)
        top = get(GeneTokens(["b", "A", "C", "old"], max_length=2, pad=-1))
        assert top["gene_ids"].tolist() == [[-1, -1], [0, 2], [0, 1], [0, 3], [0, 2]]
        summed = get(Log1p(), GeneTokens({"b": 5, "A": 6, "C": 7, "old": 6}), rows=[3])
        np.testing.assert_allclose((summed["gene_ids"][0], summed["values"][0]), ([5, 6, 7], np.log1p([2, 5, 1])), 1e-6)
        ranks = RankTokens(vocab, {"A": 1, "B": 1, "C": 0.4}, aliases={"OLD": "B"})
        assert get(ranks, rows=[0, 3])["gene_ids"].tolist() == [[9, 8, 0, 0], [9, 2, 3, 8]]
        for step in (ranks, GeneTokens(["b", "A", "C", "old"], bins=5)):
            for row in (1, 2):
                with pytest.raises(cellfeed.Error, match="needs counts"):
                    get(step, rows=[row])


def one_hot(text):
    return np.array([[letter == base for base in "ACGT"] for letter in text.upper()], np.float32)


def test_one_hot_pads_or_crops_at_every_offset_or_in_the_centre(atlas):
    def placed(text, shift):
        return one_hot(text[shift : shift + 24] if len(text) > 24 else ("N" * shift + text).ljust(24, "N"))

    texts = atlas.cells.obs["dna"].to_numpy()
    batch = whole(atlas.address, layer=None, preprocess=[OneHot("dna", 24, offset="center")])[1]
    np.testing.assert_array_equal(batch["one_hot"], [placed(text, abs(len(text) - 24) // 2) for text in texts])
    rows = [next(row for row, text in enumerate(texts) if len(text) == size) for size in (19, 29)]
    cells = RemoteDataset(
        atlas.address,
        batch_size=1200,
        rows=rows,
        repeat=True,
        layer=None,
        layout="scipy",
        preprocess=[OneHot("dna", 24)],
    )
    batch = cells.batch_at(0, 0)
    for row in rows:
        seen = [
            (batch["one_hot"][batch["index"] == row] == placed(texts[row], shift)).all((1, 2)).sum()
            for shift in range(6)
        ]
        assert sum(seen) == 600 and stats.chisquare(seen).pvalue > 0.001
