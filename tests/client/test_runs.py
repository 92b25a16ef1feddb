"""Batches are made in runs, and nothing that a caller gets depends on which run a batch fell in."""

import ctypes
import itertools
import mmap

import anndata
import numpy as np
import pytest
import torch
from scipy import sparse

import cellfeed
from cellfeed import Connection, GeneTokens, Grouped, Log1p, Mask, Normalize, OneHot, RankTokens, RemoteDataset, Thin
from cellfeed._batch.producer import BatchProducer
from cellfeed._memory import BufferPool, Buffers, Cut, shrink
from cellfeed_proto.native import address
from tests.support import Server, assert_rows, dense, eventually, make_cells

GENES = [f"g{i:05}" for i in range(300)]
VOCAB = ["<pad>", "<mask>", "<cls>", "<eos>", *GENES]
MEDIANS = {gene: 1 + i % 7 for i, gene in enumerate(GENES)}
COLUMNS = {
    "obs": ["kind", "age", "note", "feed_name"],
    "obsm": ["pca"],
    "layers": ["spliced"],
    "allow": ["missing_numbers"],
}
FORMS = {
    **{layout: {"layout": layout, **COLUMNS} for layout in ("csr", "coo", "dense", "scipy", "numpy")},
    **{f"{layout} on a device": {"layout": layout, "device": "cpu", **COLUMNS} for layout in ("csr", "coo", "dense")},
    "bfloat16": {"layout": "dense", "dtype": "bfloat16", "preprocess": [Normalize(), Log1p()]},
    "thinned": {"preprocess": [Thin(0.5)], "dtype": "int32"},
    "one hot": {"preprocess": [OneHot("dna", 30)]},
    "sets": {"order": Grouped("kind", 4, controls=cellfeed.Controls("treatment == 'control'", "kind")), **COLUMNS},
    **{
        f"{name}, {padding}": {"preprocess": steps}
        for padding in ("longest", "max_length", "packed")
        for name, steps in {
            "genes": [GeneTokens(VOCAB, max_length=40, bins=5, cls="<cls>", padding=padding), Mask(on="values")],
            "ranks": [RankTokens(VOCAB, MEDIANS, max_length=40, padding=padding), Mask(random=0.1)],
        }.items()
    },
}


def described(item):
    """Plain data, which keeps the kind, type and shape of each array."""
    if isinstance(item, dict):
        return [(name, described(part)) for name, part in item.items()]
    if isinstance(item, list):
        return item
    values = dense(item.double() if torch.is_tensor(item) else item)
    return type(item), getattr(item, "layout", None), item.dtype, values.shape, values.tobytes()


@pytest.fixture
def run_lengths(monkeypatch):
    """The number of batches in each run that is made."""
    lengths, finish = [], BatchProducer._finish

    def counted(self, epoch, begun):
        lengths.append(begun.unpacked.cells.cut.batches)
        return finish(self, epoch, begun)

    monkeypatch.setattr(BatchProducer, "_finish", counted)
    return lengths


@pytest.mark.parametrize("form", FORMS)
def test_batches_are_those_that_are_made_one_at_a_time(atlas, run_lengths, form):
    def batches(**connection):
        options = {"batch_size": 64, "rank": 1, "world_size": 2, **FORMS[form]}
        return list(map(described, RemoteDataset(Connection(atlas.address, **connection), **options)))

    alone = batches(prefetch=0)
    assert set(run_lengths) == {1}
    assert batches() == alone
    assert max(run_lengths) > 1


@pytest.fixture(scope="module")
def served(large):
    with Server(large.folder) as server:
        yield server.address


def resident_bytes(start, size):
    """Of the pages that a span of addresses touches."""
    first = start // mmap.PAGESIZE * mmap.PAGESIZE
    flags = np.zeros(-((first - start - size) // mmap.PAGESIZE), np.uint8)
    length = ctypes.c_size_t(len(flags) * mmap.PAGESIZE)
    assert not ctypes.CDLL(None).mincore(ctypes.c_void_p(first), length, ctypes.c_void_p(address(flags)))
    return int((flags & 1).sum()) * mmap.PAGESIZE


def test_kept_batches_stay_right_and_do_not_hold_their_runs(large, served, run_lengths):
    cells = RemoteDataset(served, batch_size=64, layout="numpy")
    kept = list(itertools.islice(cells, 5, None, 50))
    assert max(run_lengths) > 10
    for batch in cells:  # Uses whatever memory is free again.
        batch["X"][:] = -1
    assert_rows(kept, large.X)
    lent = [batch["X"] for batch in kept if hasattr(batch["X"].base, "_lease")]
    assert len(lent) > len(kept) / 2
    for matrix in lent:
        allocation = matrix.base._lease._allocation
        assert resident_bytes(allocation.start, allocation.size) <= matrix.nbytes + 4 * mmap.PAGESIZE


def test_a_piece_that_is_dropped_late_frees_its_pages_and_spares_its_neighbours():
    buffers, size = Buffers(BufferPool()), 100_001
    whole = buffers.empty((5 * size,), np.int64)
    whole[:] = np.arange(len(whole))
    pieces = dict(enumerate(map(buffers.pieces(whole, Cut(np.arange(6) * size)), range(4))))
    start = address(whole)
    del whole
    shrink(buffers.lenders)
    del pieces[0], pieces[2]
    for number, piece in pieces.items():
        np.testing.assert_array_equal(piece, np.arange(size) + number * size)
    assert resident_bytes(start, 5 * size * 8) <= 2 * size * 8 + 12 * mmap.PAGESIZE


def test_memory_that_is_going_back_to_the_pool_is_not_shrunk():
    class Pool(BufferPool):
        def give_back(self, allocation):
            shrink(buffers.lenders)  # As another thread may, before the lease's weak references are cleared.
            returned.append(allocation.memory[: 1 << 20].copy())

    buffers, returned = Buffers(Pool()), []
    whole = buffers.empty((1 << 20,), np.uint8)
    whole[:] = 7
    piece = buffers.pieces(whole, Cut(np.array([0, 1 << 19, 1 << 20])))(0)
    del whole, piece
    assert len(returned) == 1 and (returned[0] == 7).all()


def test_a_peek_in_inference_mode_leaves_later_batches_fit_for_training(atlas, run_lengths):
    batches = iter(RemoteDataset(atlas.address, batch_size=16, layout="dense"))
    with torch.inference_mode():
        list(itertools.islice(batches, 5))
    assert not any(batch["X"].is_inference() for batch in batches)
    assert max(run_lengths) > 5


def test_a_batch_that_cannot_be_made_fails_in_its_own_turn(tmp_path):
    cells = make_cells(400)
    values = cells.X.toarray().clip(max=100)
    values[250, 3] = 300
    anndata.AnnData(sparse.csr_matrix(values), obs=cells.obs, var=cells.var).write_h5ad(tmp_path / "cells.h5ad")
    with Server(tmp_path) as server:
        dataset = RemoteDataset(server.address, batch_size=10, order=cellfeed.Sequential(), dtype="uint8")
        batches = iter(dataset)
        assert assert_rows(itertools.islice(batches, 25), values) == np.arange(250).reshape(25, 10).tolist()
        with pytest.raises(cellfeed.Error, match="holds 300"):
            next(batches)
        assert dataset.state_dict()["position"] == 250


@pytest.mark.parametrize("prefetch", [1, 3, 20, 50])
def test_no_more_batches_are_made_ahead_than_prefetch_says(served, run_lengths, prefetch):
    dataset = RemoteDataset(Connection(served, prefetch=prefetch, threads=2), batch_size=8, layout="scipy")
    for taken, _ in enumerate(itertools.islice(dataset, 200), 1):
        assert sum(run_lengths) - taken <= prefetch
        if taken == 199:
            eventually(lambda: sum(run_lengths) > 199)
