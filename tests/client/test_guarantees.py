"""The stream's guarantees, over every order, with and without random preprocessing."""

import json
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import cellfeed
from cellfeed import (
    Batches,
    Controls,
    GeneTokens,
    Grouped,
    Map,
    Mask,
    Neighbors,
    OneHot,
    RemoteDataset,
    Sequential,
    Shuffle,
    Thin,
    Weighted,
)
from tests.support import Server, assert_rows, flat, indices

VOCAB = [f"g{i:05}" for i in range(300)]
PROTEINS, WITHOUT_PROTEINS = "Antibody Capture", range(100, 140)
orders = st.one_of(
    st.builds(Shuffle, st.sampled_from([1, 7, 64]), st.sampled_from([1, 50, 65_536])),
    st.sampled_from([Shuffle(bucket_by="feed_detected", bucket_size=16), Shuffle(7, 50, "kind", 6)]),
    st.just(Sequential()),
    st.sampled_from([Weighted("kind"), Weighted(weights="score", cells=333), Weighted()]),
    st.sampled_from([Weighted("kind", replace=False), Weighted(["kind", "treatment"], cells=777, replace=False)]),
    st.sampled_from(
        [Grouped("kind", 3), Grouped(["kind", "treatment"], 2, Controls("treatment == 'control'", "kind"))]
    ),
)
tokens = partial(GeneTokens, VOCAB, max_length=9, keep="random", bins=11)
steps = st.sampled_from(
    [
        (),
        [tokens()],
        [OneHot("dna", 20)],
        [Thin(0.5)],
        [Thin(0.5), Map(lambda batch, seeds: {**batch, "seeds": seeds})],
        [tokens(padding="max_length"), Mask(0.4, token=300, random=0.3, unchanged=0.1)],
        [Thin(total=20), tokens(padding="packed"), Mask(0.4, on="values")],
    ]
)
streams = st.fixed_dictionaries(
    {
        "order": orders,
        "preprocess": steps,
        "modalities": st.sampled_from([(), [PROTEINS]]),
        "neighbors": st.sampled_from([None, None, Neighbors("pca", k=2)]),
        "seed": st.integers(0, 3),
        "rows": st.integers(150, 400).map(range),
    }
)
shapes = st.tuples(st.integers(1, 4), st.integers(2, 30))


def proteins_of(rows):
    """Whether each cell has proteins, and their counts."""
    present = ~np.isin(rows, WITHOUT_PROTEINS)
    return present, np.column_stack([rows + 1, rows % 7]) * present[:, None]


@pytest.fixture(scope="module")
def atlas(atlas, tmp_path_factory):
    """The shared cells in files of which all but one have proteins too."""
    import anndata

    folder, edges = tmp_path_factory.mktemp("cite"), [0, WITHOUT_PROTEINS.start, WITHOUT_PROTEINS.stop, 401, atlas.n]
    for number, (start, stop) in enumerate(pairwise(edges)):
        part = atlas.cells[start:stop].copy()
        if start not in WITHOUT_PROTEINS:
            proteins = sparse.csr_matrix(proteins_of(np.arange(start, stop))[1], dtype=np.float32)
            part = anndata.AnnData(sparse.hstack([part.X, proteins], "csr"), obs=part.obs, obsm=dict(part.obsm))
            part.var_names = [*VOCAB, "CD3", "CD4"]
            part.var["feature_types"] = ["Gene Expression"] * len(VOCAB) + [PROTEINS] * 2
        part.write_h5ad(folder / f"part{number}.h5ad", compression=[None, "gzip", "lzf"][number % 3])
    with Server(folder, name="atlas") as server:
        yield SimpleNamespace(address=server.address, folder=folder, cells=atlas.cells, n=atlas.n)


def job(atlas, stream, shape, **options):
    world, sets = shape
    batch = sets * getattr(stream["order"], "size", 1)
    return [
        RemoteDataset(atlas.address, batch_size=batch, rank=rank, world_size=world, layout="scipy", **stream, **options)
        for rank in range(world)
    ]


def tokens_of(batch, name, i):
    real = (i, batch["mask"][i]) if "mask" in batch else slice(*batch["cu_seqlens"][i : i + 2])
    return batch[name][real].tolist()


def cells_of(batch):
    """Each cell with everything random that came with it."""
    cells = [[row] for row in batch["index"].tolist()]
    if "modalities" in batch:
        present, proteins = proteins_of(batch["index"])
        np.testing.assert_array_equal(batch["present"][PROTEINS], present)
        np.testing.assert_array_equal(batch["modalities"][PROTEINS].toarray(), proteins)
    for i, cell in enumerate(cells):
        cell += [tokens_of(batch, name, i) for name in ("gene_ids", "values", "labels") if name in batch]
        cell += [batch["X"].data[slice(*batch["X"].indptr[i : i + 2])].tobytes()] if "X" in batch else []
        cell += [batch[name][i].tobytes() for name in ("one_hot", "seeds") if name in batch]
    if "neighbors" in batch:
        theirs = cells_of(batch["neighbors"])
        for neighbor, i in batch["edge_index"].T:
            cells[i].append(theirs[neighbor])
    return list(zip(cells, cells_of(batch["controls"]), strict=True)) if "controls" in batch else cells


def one_pass(ranks, limit=None):
    """The ranks' cells in global order. `zip` fails unless all have the same number of batches."""
    passes = [iter(rank) for rank in ranks]
    steps = zip(*passes, strict=True) if limit is None else ([next(p) for p in passes] for _ in range(limit))
    return [cell for step in steps for batch in step for cell in cells_of(batch)]


@settings(max_examples=40)
@given(streams, shapes, shapes)
def test_the_sequence_depends_on_neither_world_size_nor_batch_size(atlas, stream, one, other):
    assert one_pass(job(atlas, stream, one)) == one_pass(job(atlas, stream, other))


@settings(max_examples=40)
@given(streams, shapes, st.booleans())
def test_ranks_get_equal_steps_and_every_cell_comes_once(atlas, stream, shape, drop_last):
    ranks = job(atlas, {**stream, "preprocess": ()}, shape, drop_last=drop_last)
    seen = [assert_rows(rank, atlas.cells.X) for rank in ranks]
    assert {len(batches) for batches in seen} == {len(rank) for rank in ranks} == {len(ranks[0])}
    unit = getattr(stream["order"], "size", 1)
    sizes = np.array([[len(batch) for batch in batches] for batches in seen])
    assert (sizes % unit == 0).all()
    assert (sizes == shape[1] * unit).all() if drop_last else (np.ptp(sizes, axis=0) <= unit).all()
    if isinstance(stream["order"], Shuffle | Sequential):
        rows = [row for batches in seen for batch in batches for row in batch]
        assert len(set(rows)) == len(rows)
        assert drop_last or sorted(rows) == list(stream["rows"])


@settings(max_examples=40)
@given(streams, shapes, shapes, st.floats(0, 1))
def test_a_state_resumes_on_any_shape_with_no_repeat_or_gap(atlas, stream, before, after, share):
    (plain,) = job(atlas, stream, (1, 50))
    expected = [one_pass([plain]) for _ in range(3)]
    ranks = job(atlas, stream, before)
    head = one_pass(ranks, int(share * len(ranks[0])))
    states = [json.loads(json.dumps(rank.state_dict())) for rank in ranks]
    assert all(state == states[0] for state in states)
    resumed = job(atlas, stream, after, allow_empty=True)
    for rank in resumed:
        rank.load_state_dict(states[0])
    if len(head) < len(expected[0]):
        head += one_pass(resumed, resumed[0].steps_left)
    assert [head, one_pass(resumed), one_pass(resumed)] == expected


@settings(max_examples=25)
@given(streams.filter(lambda stream: stream["order"] != Sequential()), shapes, st.integers(1, 2))
def test_each_pass_is_a_new_epoch_finished_or_not(atlas, stream, shape, taken):
    ranks = job(atlas, stream, shape)
    first, second = one_pass(ranks, min(taken, len(ranks[0]))), one_pass(ranks)
    assert first != second[: len(first)] or len(first) < 8
    for rank in ranks:
        rank.set_epoch(1)
    assert one_pass(ranks) == second


@settings(max_examples=15)
@given(streams, shapes)
def test_repeat_gives_full_batches_across_epochs(atlas, stream, shape):
    (plain,) = job(atlas, stream, (1, 50))
    expected = [cell for _ in range(4) for cell in one_pass([plain])]
    if (
        stream["neighbors"] and stream["preprocess"]
    ):  # Cells of two epochs in one batch would share a neighbour's draws.
        shape = shape[0], 1
    ranks, per_step = job(atlas, stream, shape, repeat=True), shape[0] * shape[1] * getattr(stream["order"], "size", 1)
    steps = len(expected) // per_step
    head = one_pass(ranks, steps // 2)
    resumed = job(atlas, stream, shape, repeat=True)
    for rank in resumed:
        rank.load_state_dict(ranks[0].state_dict())
    assert head + one_pass(resumed, steps - steps // 2) == expected[: steps * per_step]


@settings(max_examples=25)
@given(streams, st.integers(1, 4), st.integers(1, 4), st.floats(0, 1))
def test_a_sampler_resumes_on_any_ranks_with_no_repeat_or_gap(atlas, stream, before, after, share):
    random = np.random.default_rng(stream["seed"])
    lists = [random.choice(stream["rows"], random.integers(1, 30)) for _ in range(13)]
    stream = {**stream, "order": Batches(lists), "allow_empty": True, "layout": "scipy"}

    def ranks_of(world):
        return [RemoteDataset(atlas.address, rank=rank, world_size=world, **stream) for rank in range(world)]

    plain, ranks, resumed = ranks_of(1), ranks_of(before), ranks_of(after)
    expected = [one_pass(plain) for _ in range(2)]
    assert [cell[0] for cell in expected[0]] == np.concatenate(lists).tolist()
    head = one_pass(ranks, int(share * (12 // before)))
    for rank in resumed:
        rank.load_state_dict(json.loads(json.dumps(ranks[-1].state_dict())))
    assert [head + one_pass(resumed), one_pass(resumed)] == expected


def test_a_state_from_every_step_on_two_ranks_resumes_on_three(atlas):
    stream = {"order": Shuffle(8, 64), "rows": range(203)}
    two = job(atlas, stream, (2, 10))
    epochs = [one_pass(two) for _ in range(3)]
    assert all(sorted(cell[0] for cell in epoch) == list(range(203)) for epoch in epochs)
    for step in range(len(two[0])):
        for rank in two:
            rank.set_epoch(0)
        head, three = one_pass(two, step), job(atlas, stream, (3, 7))
        for rank in three:
            rank.load_state_dict(two[1].state_dict())
            rank.set_epoch(0)
        assert [head + one_pass(three), one_pass(three), one_pass(three)] == epochs


@pytest.mark.parametrize("order", [Shuffle(4, 256), Weighted("kind"), Grouped("donor", 4, Controls("depth < 500"))])
def test_the_stream_depends_on_neither_memory_nor_threads_nor_compression(atlas, order):
    expected = indices(RemoteDataset(atlas.address, batch_size=100, order=order, layout="scipy"))
    with Server(atlas.folder, memory="1MiB", threads=1) as server:
        connection = cellfeed.Connection(server.address, prefetch=0, compression="zstd")
        assert (
            assert_rows(RemoteDataset(connection, batch_size=100, order=order, layout="scipy"), atlas.cells.X)
            == expected
        )


def test_drop_last_drops_other_cells_each_epoch(atlas):
    cells = RemoteDataset(atlas.address, batch_size=300, drop_last=True, layout="scipy")
    assert set(flat(cells)) != set(flat(cells))


def test_an_unavoidable_empty_batch_is_refused_before_the_pass(atlas):
    options = {"batch_size": 4, "rows": [5, 6], "rank": 0, "world_size": 3, "layout": "scipy", "obs": ["kind"]}
    with pytest.raises(cellfeed.Error, match="allow_empty"):
        next(iter(RemoteDataset(atlas.address, **options)))
    (batch,) = RemoteDataset(atlas.address, **{**options, "rank": 2}, allow_empty=True)
    assert batch["X"].shape == (0, 300)
    assert batch["obs"]["kind"].shape == (0,)


@pytest.mark.parametrize(
    ("change", "named"),
    [({"seed": 1}, "seed"), ({"order": Shuffle(32)}, "order"), ({"where": "depth > 5"}, "selection")],
)
def test_a_state_of_another_stream_is_refused_with_what_differs(atlas, change, named):
    state = RemoteDataset(atlas.address, batch_size=8, layout="scipy").state_dict()
    with pytest.raises(cellfeed.Error, match=f"the {named}"):
        RemoteDataset(atlas.address, batch_size=8, layout="scipy", **change).load_state_dict(state)


def test_an_end_of_epoch_state_starts_the_next_and_batch_at_moves_nothing(atlas):
    cells, resumed = (RemoteDataset(atlas.address, batch_size=200, layout="scipy") for _ in range(2))
    peeked = indices(cells.batch_at(1, step) for step in range(len(cells)))
    assert indices(cells) != peeked
    resumed.load_state_dict(cells.state_dict())
    assert resumed.steps_left == len(resumed) == 6
    assert indices(resumed) == indices(cells) == peeked
    resumed.load_state_dict(cells.state_dict())
    resumed.set_epoch(1)
    assert list(resumed) == []


def test_ranks_on_different_epochs_are_refused(atlas, monkeypatch):
    monkeypatch.setenv("CELLFEED_RANK_WAIT", "0")
    ranks = job(atlas, {"order": Shuffle(3, 99), "seed": 77}, (2, 100))
    for _ in range(2):
        one_pass(ranks)
    ranks[1].set_epoch(5)
    with pytest.raises(cellfeed.Error, match="rank 1 is on epoch 5 but rank 0 is on epoch 2"):
        one_pass(ranks)


def test_rank_is_found_at_each_pass(atlas, monkeypatch):
    cells = RemoteDataset(atlas.address, batch_size=100, order=Sequential(), layout="scipy")
    assert len(cells) == 11
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    with pytest.raises(cellfeed.Error, match="Slurm"):
        next(iter(cells))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert len(cells) == 6
    assert next(iter(cells))["index"].tolist() == list(range(100, 200))
