"""A gene has one column, and a zero means that it was measured."""

import numpy as np
import pandas as pd
import pytest

import cellfeed
from cellfeed import GeneTokens, RankTokens, RemoteDataset
from tests.server.checks.refusals import IDS, SYMBOLS, Shelf, refused, sample
from tests.support import Server, dense, public, told, whole

PROTEINS = "Antibody Capture"
PARTS = [sample(seed=seed) for seed in range(4)]
TRUTH = np.vstack([part.X.toarray() for part in PARTS])


def named(cells, names, **columns):
    cells = cells.copy()
    cells.var = pd.DataFrame(columns, index=pd.Index(names, dtype=object))
    return cells


def cite_seq(seed, genes, proteins):
    cells = sample(seed=seed, genes=[*genes, *proteins])
    cells.var["feature_types"] = ["Gene Expression"] * len(genes) + [PROTEINS] * len(proteins)
    return cells


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    shelf, (a, b, c, d) = Shelf(tmp_path_factory.mktemp("genes")), PARTS
    numbers = [str(i) for i in range(400)]
    by_id = [named(part, IDS, symbol=SYMBOLS) for part in (c, d)]
    shelf.add("ids", a, b[:, 1:].copy(), by_id[0], by_id[1][:, 1:].copy())
    shelf.add("ids joined", a, by_id[0], join="union")
    shelf.add("ids keyed", a, by_id[0])
    shelf["ids keyed"]["sources"][1]["gene_key"] = "symbol"
    shelf.add("some ids", named(a, SYMBOLS[:280] + IDS[280:]), by_id[0])
    shelf.add("mouse", a, named(b, [gene.title() for gene in SYMBOLS]))
    shelf.add("mouse with spike-ins", a, named(b, SYMBOLS[:40] + [gene.title() for gene in SYMBOLS[40:]]))
    shelf.add("other picks", a[:, :212].copy(), b[:, 188:].copy())
    shelf.add("numbered", named(a, numbers, name=SYMBOLS), named(b[:, ::-1], numbers, name=SYMBOLS[::-1]))
    shelf.add("numbered alike", named(a, numbers, name=SYMBOLS), named(b, numbers, name=SYMBOLS))
    versions = ([f"{gene}.5" for gene in IDS], [f"{gene}.{5 + i % 2}" for i, gene in enumerate(IDS)], IDS)
    shelf.add("versions", *map(named, PARTS, versions))
    shelf.add("one version", named(a, versions[1]))
    shelf.add("panel", a, b[:, :40].copy())
    shelf.add("panel joined", a, b[:, :40].copy(), join="union")
    shelf.add("panel alone", b[:, :40].copy())
    shelf.add("union", a[:, :250].copy(), b[:, 100:].copy(), c[:, 100:260].copy())
    cut = a[:, :40].copy()
    cut.raw = a
    shelf.add("cut", cut)
    shelf.add("panels", cite_seq(0, SYMBOLS, ["CD3", "CD4"]), cite_seq(1, SYMBOLS, ["CD3"]), cite_seq(2, SYMBOLS, []))
    shelf.add("antibodies", cite_seq(0, SYMBOLS[:4], []), cite_seq(1, [], SYMBOLS[:3]))
    with Server(datasets=shelf) as server:
        yield server.address


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("ids", "gene_key = 'symbol' for '2', '3'"),
        ("some ids", "gene_key = 'symbol' for '1'"),
        ("mouse", "gene_map"),
        ("mouse with spike-ins", "gene_map"),
        ("numbered", "gene_key = 'name' for '0', '1'"),
        ("antibodies", "'1': its features are 'Antibody Capture'"),
    ],
)
def test_genes_that_would_not_meet_are_refused_with_what_would_join_them(address, name, remedy):
    with refused("unlike_genes", match=remedy):
        whole(address, name)


def test_the_remedies_work(address):
    with told():
        np.testing.assert_array_equal(
            dense(whole(address, "ids keyed")[1]["X"]), TRUTH[[*range(200), *range(400, 600)]]
        )
        np.testing.assert_array_equal(dense(whole(address, "numbered alike")[1]["X"]), TRUTH[:400])
        assert len(whole(address, "ids joined")[0].genes) == 800
        assert whole(address, "ids", where="feed_source in ['2', '3']")[0].n_cells == 400


def test_versions_of_an_ensembl_id_share_a_column(address):
    cells, batch = whole(address, "versions")
    assert cells.genes == IDS and cells.measured.all()
    np.testing.assert_array_equal(dense(batch["X"]), TRUTH[:600])
    assert cellfeed.connect(address).var("versions")["feed_gene"].to_pylist() == IDS
    for name in ("versions", "one version"):
        cells, batch = whole(address, name, genes=(asked := [f"{gene}.5" for gene in IDS[::-1]]))
        assert cells.genes == asked and cells.measured.all()
        np.testing.assert_array_equal(dense(batch["X"]), TRUTH[: cells.n_cells, ::-1])


def test_a_vocabulary_and_a_share_find_an_id_in_any_version(address):
    vocab = ["<pad>", *(f"{gene}.7" for gene in IDS)]
    where = f"share('{IDS[3]}.7') > 0"
    batch = whole(address, "versions", where=where, preprocess=[GeneTokens(vocab)], dtype="float32")[1]
    rows = np.flatnonzero(TRUTH[:600, 3])
    assert batch["index"].tolist() == rows.tolist()
    assert batch["gene_ids"][0][batch["mask"][0]].tolist() == (np.flatnonzero(TRUTH[rows[0]]) + 1).tolist()


@pytest.mark.parametrize(
    ("name", "options"),
    [("panel", {}), ("panel", {"genes": SYMBOLS[30:]}), ("cut", {"layer": "raw", "layers": ["X"]})],
)
def test_a_source_that_lacks_most_of_the_genes_is_refused(address, name, options):
    with refused("unmeasured_genes", match="has as few as [14]0 of the"):
        whole(address, name, **options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("union", {}),
        ("other picks", {}),
        ("panel joined", {}),
        ("panel alone", {}),
        ("panel", {"genes": SYMBOLS[:40]}),
        ("panel", {"where": "feed_source == '0'"}),
        ("panel", {"sources": {"1": None}}),
        ("panel alone", {"genes": SYMBOLS, "unknown_genes": "zero"}),
        ("panels", {"modalities": {PROTEINS: ["CD3"]}}),
        ("panels", {"modalities": [PROTEINS], "where": "feed_source != '1'"}),
    ],
)
def test_ordinary_unions_and_what_an_option_asks_for_are_served(address, name, options):
    with told():
        assert whole(address, name, **options)[0].n_cells


def test_public_samples_that_kept_other_genes_are_served():
    with Server(public("more/mtx_geo_prefixed")) as server, told():
        assert len(whole(server.address)[1]["index"]) == 2_000


def test_ranking_a_panel_against_a_whole_vocabulary_is_refused(address):
    steps = [RankTokens(SYMBOLS, dict.fromkeys(SYMBOLS, 1.0))]
    with refused("unmeasured_genes", match="40 of the vocab's 400"):
        RemoteDataset(address, "panel alone", batch_size=10, preprocess=steps)
    assert RemoteDataset(address, "panel alone", batch_size=10, preprocess=steps, genes=SYMBOLS[:40]).n_cells == 200


def test_a_protein_that_a_panel_lacks_is_refused(address):
    with refused("unmeasured_features", match="'1': modality 'Antibody Capture' lacks 'CD4'"):
        whole(address, "panels", modalities=[PROTEINS])


def test_statistics_are_over_measured_cells(address):
    client, x = cellfeed.connect(address), TRUTH[:400].copy()
    x[200:, 40:] = np.nan
    stats = client.gene_stats("panel", genes=SYMBOLS)
    np.testing.assert_allclose(stats["mean"], np.nanmean(x, 0), rtol=1e-5)
    np.testing.assert_allclose(stats["variance"], np.nanvar(x, 0, ddof=1), rtol=1e-4)
    as_zeros = client.gene_stats("panel", genes=SYMBOLS, measured_only=False)
    np.testing.assert_allclose(as_zeros["mean"], np.nan_to_num(x).mean(0), rtol=1e-5)
