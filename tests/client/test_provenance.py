"""A model's record on other data, and a state on other labels."""

import json

import numpy as np
import pytest
from scipy import sparse

import cellfeed
from cellfeed import GeneTokens, Labels, Log1p, Mask, OneHot, RemoteDataset, Split, Thin
from tests.support import Server, flat, make_cells

GENES = [f"g{i:05}" for i in range(300)]
PARTS = {"train": 0.8, "val": 0.2}


def stream(server, *dataset, **options):
    return RemoteDataset(server.address, *dataset, **{"batch_size": 2000, "layout": "scipy", **options})


def record_of(server, *dataset, **options):
    return json.loads(json.dumps(stream(server, *dataset, **options).provenance()))


def with_proteins(cells, names):
    import anndata

    both = anndata.AnnData(sparse.hstack([cells.X, np.ones((cells.n_obs, len(names)), "f4")], "csr"), obs=cells.obs)
    both.var_names = [*cells.var_names, *names]
    both.var["feature_types"] = ["Gene Expression"] * cells.n_vars + ["Antibody Capture"] * len(names)
    return both


@pytest.fixture(scope="module")
def others(tmp_path_factory):
    folder = tmp_path_factory.mktemp("others")
    files = {
        "whole": make_cells(30, GENES, seed=1, kind=["B", "T"] * 15),
        "filtered": make_cells(30, GENES[:120], seed=2, kind=["B", "Z"] * 15),
        "panel": make_cells(30, GENES[:75], seed=3, kind=["A", "T"] * 15),
        "cite": with_proteins(make_cells(30, GENES, seed=4), ["CD3", "CD4", "CD8"]),
        "fewer": with_proteins(make_cells(30, GENES, seed=5), ["CD3", "CD4"]),
    }
    for name, cells in files.items():
        cells.write_h5ad(folder / f"{name}.h5ad")
    datasets = {name: {"sources": [{"path": str(folder / f"{name}.h5ad")}]} for name in files}
    datasets["mixed"] = {"sources": datasets["whole"]["sources"] + datasets["panel"]["sources"]}
    with Server(datasets=datasets) as server:
        yield server


@pytest.mark.parametrize(
    ("split", "named"),
    [
        (Split("test", {"train": 0.8, "val": 0.1, "test": 0.1}, "feed_cell"), "parts"),
        (Split("val", PARTS, "feed_cell", seed=1), "seed"),
        (Split("val", PARTS, "depth"), "by"),
    ],
)
def test_a_split_that_is_not_the_records_is_refused(atlas, split, named):
    record = record_of(atlas, split=Split("train", PARTS, "feed_cell"))
    with pytest.raises(cellfeed.Error, match=f"(?s)the split has {named}=.*other_split"):
        RemoteDataset.from_provenance(atlas.address, record, split=split)
    assert RemoteDataset.from_provenance(atlas.address, record, split=split, allow=["other_split"]).n_cells


def test_no_split_holds_out_cells_from_a_record_that_took_them_all(atlas, others):
    split, record = Split("val", PARTS, "feed_cell"), record_of(atlas)
    with pytest.raises(cellfeed.Error, match=r"(?s)took every cell.*other_split"):
        RemoteDataset.from_provenance(atlas.address, record, split=split)
    assert RemoteDataset.from_provenance(atlas.address, record).n_cells == atlas.n
    assert RemoteDataset.from_provenance(others.address, record, "whole", split=split, obs=()).n_cells
    some = record_of(atlas, rows=range(100))
    assert RemoteDataset.from_provenance(atlas.address, some, split=split, rows=range(100, 500)).n_cells


@pytest.mark.parametrize(
    ("by", "parts", "respelled"),
    [
        ("feed_cell", PARTS, dict(reversed(PARTS.items()))),
        (
            ["kind", "treatment"],
            {"train": "rest", "val": [("B", "a"), ("T", "b")]},
            {"val": [["T", "b"], ["B", "a"]], "train": "rest"},
        ),
    ],
)
def test_the_records_own_split_gives_the_cells_that_were_held_out(atlas, by, parts, respelled):
    train = Split("train", parts, by)
    record = record_of(atlas, split=train)
    if by == "feed_cell":
        record["options"]["split"]["by"] = None  # As a release wrote it.
    held_out = RemoteDataset.from_provenance(atlas.address, record, split=Split("val", respelled, by))
    assert sorted(flat(held_out) + flat(stream(atlas, split=train))) == list(range(atlas.n))
    with pytest.raises(cellfeed.Error, match="other_split"):
        RemoteDataset.from_provenance(atlas.address, record_of(atlas), split=train)


@pytest.fixture(scope="module")
def nested(tmp_path_factory):
    """The same two files under short ids and long ones, and beside a third."""
    folder = tmp_path_factory.mktemp("nested")
    for seed, path in enumerate(["lab/a.h5ad", "lab/b.h5ad", "new/c.h5ad"]):
        (folder / path).parent.mkdir(exist_ok=True)
        make_cells(100, seed=seed).write_h5ad(folder / path)
    datasets = {
        "short": {"paths": [folder / "lab"], "ids": "name"},
        "long": {"paths": [folder / "la*" / "*.h5ad"], "ids": "path"},
        "grown": {"paths": [folder / "*" / "*.h5ad"], "ids": "path"},
    }
    with Server(datasets=datasets) as server:
        yield server


@pytest.mark.parametrize(("then", "now"), [("short", "long"), ("long", "short"), ("short", "grown")])
@pytest.mark.parametrize("by", ["feed_cell", ["feed_source", "donor"]])
def test_a_split_on_ids_that_have_changed_is_refused(nested, then, now, by):
    trained, val = stream(nested, then, split=Split("train", PARTS, by)), Split("val", PARTS, by)
    record = json.loads(json.dumps(trained.provenance()))
    with pytest.raises(cellfeed.Error, match=r"(?s)rests on source ids.*other_split"):
        RemoteDataset.from_provenance(nested.address, record, now, split=val)
    if then == "short":
        sources = trained.state_dict()["sources"]
        held_out = RemoteDataset.from_provenance(nested.address, record, now, split=val, sources=sources)
        assert sorted(flat(trained) + flat(held_out)) == list(range(200))


@pytest.mark.parametrize(("then", "by"), [("long", "feed_cell"), ("short", "feed_name"), ("short", "donor")])
def test_a_split_that_cannot_have_moved_is_served_after_growth(nested, then, by):
    trained = stream(nested, then, split=Split("train", PARTS, by))
    held_out = RemoteDataset.from_provenance(
        nested.address, trained.provenance(), "grown", split=Split("val", PARTS, by)
    )
    assert sorted(flat(trained) + flat(held_out))[:200] == list(range(200))


def test_inference_sees_every_count(atlas):
    (batch,) = RemoteDataset.from_provenance(atlas.address, record_of(atlas, preprocess=[Thin(0.5), Log1p()]))
    np.testing.assert_allclose(batch["X"].toarray(), np.log1p(atlas.cells.X.toarray()), 1e-6)


@pytest.mark.parametrize(
    ("steps", "key"),
    [
        ([GeneTokens(GENES, max_length=5, keep="random"), Mask(0.5, token=-7)], "gene_ids"),
        ([OneHot("dna", 20)], "one_hot"),
    ],
)
def test_inference_is_not_masked_and_gives_a_cell_the_same_input_each_time(atlas, steps, key):
    record = record_of(atlas, preprocess=steps)
    whole = RemoteDataset.from_provenance(atlas.address, record).batch_at(0, 0)
    some = RemoteDataset.from_provenance(atlas.address, record, rows=range(900, 500, -1), seed=3).batch_at(4, 0)
    assert "labels" not in whole and -7 not in whole[key]
    np.testing.assert_array_equal(some[key], whole[key][900:500:-1])


def test_a_selected_source_that_lacks_most_of_the_genes_is_refused(others):
    record = record_of(others, "whole")
    for name in ("panel", "mixed"):
        with pytest.raises(cellfeed.Error, match=r"(?s)'panel.h5ad': .*75 of the 300 genes.*unmeasured_genes"):
            RemoteDataset.from_provenance(others.address, record, name)
    assert RemoteDataset.from_provenance(others.address, record, "mixed", rows=range(30)).n_cells == 30
    assert RemoteDataset.from_provenance(others.address, record, "panel", unknown_genes="zero").n_cells == 30
    with pytest.warns(cellfeed.Warning, match="lacks 180 of the record's genes"):
        RemoteDataset.from_provenance(others.address, record, "filtered")


def test_a_source_that_lacks_one_of_the_records_proteins_is_refused(others):
    record = record_of(others, "cite", modalities=["Antibody Capture"])
    with pytest.raises(cellfeed.Error, match=r"(?s)CD8.*unmeasured_features"):
        RemoteDataset.from_provenance(others.address, record, "fewer")
    (batch,) = RemoteDataset.from_provenance(others.address, record, "fewer", unknown_genes="zero")
    assert batch["modalities"]["Antibody Capture"].toarray().tolist() == [[1, 1, 0]] * 30


def test_one_error_has_all_of_a_records_refusals(others):
    record = record_of(others, "whole", split=Split("train", PARTS, "feed_cell"))
    with pytest.raises(cellfeed.Error, match=r"allow=\['other_split', 'unmeasured_genes'\]"):
        RemoteDataset.from_provenance(others.address, record, "panel", split=Split("val", PARTS, "feed_cell", 1))


def test_a_state_is_refused_if_label_codes_have_moved(atlas):
    kinds = stream(atlas, obs=["kind"]).categories["kind"]
    state, moved = stream(atlas, obs=["kind"]).state_dict(), [Labels("kind", ["new", *kinds])]
    with pytest.raises(
        cellfeed.Error, match=r"(?s)labels of 'kind' have changed.*Labels\(column, record.*changed_labels"
    ):
        stream(atlas, obs=moved).load_state_dict(state)
    stream(atlas, obs=moved, allow=["changed_labels"]).load_state_dict(state)
    stream(atlas, obs=[Labels("kind", [*kinds, "new"])]).load_state_dict(state)
