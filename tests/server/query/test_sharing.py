"""What does not depend on the seed is built once, and a slab at a time. Datasets are opened in this process."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import psutil
import pytest

import cellfeed
from cellfeed import _query
from cellfeed_proto.errors import Error
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server import work
from cellfeed_server.dataset.tracks import texts_of
from cellfeed_server.query.resolved import resolve
from cellfeed_server.store.store import Store
from cellfeed_server.work import Work
from tests.server.sources.opened import open_dataset
from tests.support import make_cells

GROUPED = cellfeed.Grouped(["donor", "kind"], 4, cellfeed.Controls("kind == 'T'", "donor"))
ORDERS = [GROUPED, cellfeed.Weighted(by="kind"), cellfeed.Weighted(weights="score"), cellfeed.Shuffle()]
PARTS = {"train": 0.8, "val": 0.2}


@pytest.fixture(scope="module")
def store():
    return Store(1 << 26, threads=1)


def opened(folder, store):
    return open_dataset(store, "cells", paths=[str(folder)])


def resolved(dataset, order=None, seed=0, where=None, split=None, rows=None, **fields):
    query = _query.query(None, "X", _query.CellSelection(None, where, rows, split))
    _query.set_order(query, order or cellfeed.Sequential(), seed)
    query.MergeFrom(pb.Query(**fields))
    return resolve(dataset, query, Work())


def epoch(query):
    return query.plan.rows(0, 0, query.plan.length).tolist()


@pytest.mark.parametrize("order", ORDERS, ids=repr)
def test_jobs_that_differ_only_in_seed_keep_no_more_than_one(atlas, store, order):
    alone, shared = opened(atlas.folder, store), opened(atlas.folder, store)
    first = resolved(alone, order, 7, "depth > 100")
    with ThreadPoolExecutor(30) as pool:
        jobs = list(pool.map(lambda seed: resolved(shared, order, seed, "depth > 100"), range(30)))
    assert shared.results.kept_bytes == alone.results.kept_bytes
    assert all(job.fields is jobs[0].fields for job in jobs)
    assert epoch(jobs[7]) == epoch(first)
    assert len({str(epoch(job)) for job in jobs}) == len({job.identity for job in jobs}) == 30


def test_leaving_out_the_name_makes_the_same_query(atlas, store):
    dataset = opened(atlas.folder, store)
    nameless = resolved(dataset, GROUPED)
    kept, query = dataset.results.kept_bytes, pb.Query(dataset="cells", layer="X")
    _query.set_order(query, GROUPED, 0)
    assert resolve(dataset, query, Work()).identity == nameless.identity
    assert dataset.results.kept_bytes == kept


def test_the_matrix_is_scanned_once_for_all_parts_and_passes(atlas, store):
    dataset = opened(atlas.folder, store)
    resolved(dataset)
    before = sum(vars(dataset.caches.tally).values())
    for name in [*PARTS, *PARTS]:
        resolved(dataset, where="feed_total > 1 and feed_detected > 1", split=cellfeed.Split(name, PARTS, "feed_cell"))
    assert sum(vars(dataset.caches.tally).values()) - before == atlas.n


def test_an_idle_query_can_be_freed_and_one_in_use_is_not(atlas, store):
    dataset = opened(atlas.folder, store)
    gc.disable()  # Memory that is needed now cannot wait for the collector.
    try:
        busy, idle = resolved(dataset, GROUPED, where="depth > 1"), resolved(dataset, GROUPED, where="depth > 2")
        selection = weakref.ref(idle.selection)
        del idle
        while dataset.results.free_one():
            pass
        assert selection() is None
    finally:
        gc.enable()
    assert resolved(dataset, GROUPED, 1, "depth > 1").selection is busy.selection


@pytest.mark.parametrize("order", [*ORDERS, cellfeed.Sequential()], ids=repr)
@pytest.mark.parametrize("rows", [None, range(1002, 0, -2)])
def test_the_size_of_a_slab_changes_nothing(atlas, store, monkeypatch, order, rows):
    def outcome():
        where, split = "feed_name > 'c0-2' and (dna < 'g' or age > 30)", cellfeed.Split("train", PARTS, "feed_cell")
        query = resolved(opened(atlas.folder, store), order, 3, where, split, rows, labels=["depth"], text=["note"])
        return epoch(query), query.digests

    expected = outcome()
    monkeypatch.setattr(work.slabs, "__defaults__", (97,))
    assert outcome() == expected


def test_a_filter_on_names_keeps_no_names(atlas, store):
    dataset, names = opened(atlas.folder, store), atlas.cells.obs_names
    query = resolved(dataset, where="feed_name not in ['c0-5', 'c2-599', 'C2-1']")
    assert epoch(query) == [np.flatnonzero(~names.isin(["c0-5", "c2-599"])).tolist()]
    assert [str(finding) for finding in query.findings] == [
        "the filter names 'C2-1', which no cell has as 'feed_name'; did you mean 'c2-1'?"
    ]
    assert not resolved(dataset, where="feed_name not in ['c0-5', 'filtered out']").findings
    before = dataset.results.kept_bytes
    dataset.column("feed_name", None, Work())
    assert dataset.results.kept_bytes > before
    with pytest.raises(Error, match="holds text, and 3 is not"):
        resolved(dataset, where="feed_name == 3")


def test_text_reads_a_categorical_source_once(tmp_path, store):
    notes = [f"a note about cell {i}" for i in range(40_000)]
    make_cells(len(notes), 2, note=pd.Categorical(notes)).write_h5ad(tmp_path / "a.h5ad")
    make_cells(3, 2, seed=1, note=notes[:3]).write_h5ad(tmp_path / "b.h5ad")
    dataset, process, size = opened(tmp_path, store), psutil.Process(), sum(map(len, notes))
    before = process.io_counters().read_chars
    query = resolved(dataset, text=["note"])
    prepared, track = process.io_counters().read_chars, query.fields[-1].track
    texts = [text for part in store.scan(track, None, Work().stop) for text in texts_of(part).to_pylist()]
    assert texts == notes + notes[:3]
    assert track.n_pages > 5
    assert prepared - before > size
    assert process.io_counters().read_chars - prepared < size


def test_each_source_is_marked_with_the_genes_that_it_has(tmp_path, store):
    lists = [["a", "b", "c"], ["d", "c", "c"], [], ["b", "e"]]
    for number, genes in enumerate(lists):
        make_cells(5, genes, number, 0.5).write_h5ad(tmp_path / f"{number}.h5ad")
    asked = ["e", "z", "c", "a"]
    prepared = resolved(opened(tmp_path, store), genes=asked, zero_unknown_genes=True).prepared(1)
    bits = [np.unpackbits(np.frombuffer(prepared.measured[axis], np.uint8), count=4) for axis in prepared.source_axis]
    assert list(prepared.genes) == asked
    assert np.array_equal(bits, [np.isin(asked, genes) for genes in lists])
