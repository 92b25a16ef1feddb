"""The store in this process, on records that a formula gives."""

import gc
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np
import psutil
import pytest

from cellfeed_server.dataset import scan
from cellfeed_server.store import disk
from cellfeed_server.store.budget import Budget, NoRoom, Use
from cellfeed_server.store.disk import Disk
from cellfeed_server.store.page import Arena
from cellfeed_server.store.records import Records
from cellfeed_server.store.store import Store
from cellfeed_server.store.track import Segment, Track
from cellfeed_server.work import Work
from tests.support import eventually

MIB, ROWS, ROW_BYTES = 1 << 20, 4_096, 1_024
NEVER = threading.Event()


def expected(rows):
    return np.repeat(rows.astype("<i8"), ROW_BYTES // 8).view(np.uint8)


def track(reads=None, name="a"):
    def read(rows):
        if reads is not None:
            reads.extend(rows.tolist())
        return Records(np.arange(len(rows) + 1) * ROW_BYTES, expected(rows))

    return Track([Segment(ROWS, read, f"{name}-0-0", ROW_BYTES, ROW_BYTES)])


def assert_holds(pinned):
    np.testing.assert_array_equal(pinned.gather(np.arange(len(pinned.rows))).data, expected(pinned.rows))


def test_a_dropped_grant_gives_its_room_back():
    budget = Budget(100, evict=lambda size: None)
    grant = budget.ask(Use.WINDOWS, 70)
    with pytest.raises(NoRoom):
        budget.ask(Use.WINDOWS, 31)
    assert budget.short and budget.free == 30
    del grant
    assert budget.free == 100


def test_concurrent_misses_read_each_row_once():
    reads = []
    with closing(Store(16 * MIB)) as store, ThreadPoolExecutor(8) as pool:
        shared = track(reads)
        orders = [np.random.default_rng(seed).permutation(ROWS) for seed in range(8)]
        for pinned in pool.map(lambda rows: store.pin(shared, rows, NEVER), orders):
            assert_holds(pinned)
    assert Counter(reads) == Counter(range(ROWS))


def test_evicted_pages_stay_valid_and_charged_while_they_are_pinned():
    with closing(Store(5 * MIB)) as store:
        pinned = store.pin(track(), np.arange(ROWS), NEVER)
        with pytest.raises(NoRoom):
            store.budget.ask(Use.WINDOWS, 3 * MIB)
        assert store.budget.cached > ROWS * ROW_BYTES
        assert_holds(pinned)
        kept = pinned.track
        del pinned
        assert store.budget.ask(Use.WINDOWS, 3 * MIB).size and store.cached(kept, np.arange(ROWS)) > ROWS / 3


@pytest.mark.parametrize("disk_bytes", [0, 3 * MIB, 64 * MIB])
def test_windows_of_many_threads_stay_exact_and_within_the_budget(tmp_path, disk_bytes):
    def pinned_if_room(own, rows):
        with suppress(NoRoom):
            return store.pin(own, rows, NEVER)

    def walk(seed):
        random, own = np.random.default_rng(seed), tracks[seed % 2]
        with store.using(own):
            for _ in range(40):
                rows = random.integers(0, ROWS, random.integers(1, 300))
                assert_holds(eventually(lambda rows=rows: pinned_if_room(own, rows)))
                used.append(store.budget.limit - store.budget.free)

    tracks, used = [track(name=name) for name in "ab"], []
    with closing(Store(3 * MIB, Disk(str(tmp_path), disk_bytes) if disk_bytes else None)) as store:
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(walk, range(6)))
        assert max(used) <= 1.01 * 3 * MIB
        store.forget(tracks)
        gc.collect()
        assert store.budget.free == 3 * MIB
    assert sum(path.stat().st_size for path in tmp_path.rglob("*-*-*")) <= disk_bytes


def test_the_arena_gives_a_dropped_buffers_memory_back_to_the_system():
    arena, process = Arena(), psutil.Process()
    buffers = [arena.allocate(MIB + 1) for _ in range(100)]
    for number, buffer in enumerate(buffers):
        buffer[:] = number
    before = process.memory_info().rss
    del buffers[::2]
    assert before - process.memory_info().rss > 45 * MIB
    assert all((buffer == 2 * number + 1).all() for number, buffer in enumerate(buffers))


@pytest.mark.parametrize("workers", [1, 2, 16])
@pytest.mark.parametrize("is_damaged", [False, True])
def test_each_worker_of_a_scan_gets_its_owners_rows_once_and_in_order(tmp_path, monkeypatch, workers, is_damaged):
    def take(worker, piece):
        np.testing.assert_array_equal(piece.records.data, expected(piece.rows))
        np.testing.assert_array_equal(piece.owners, piece.rows // 7)
        taken[worker].extend(piece.rows.tolist())
        return True

    monkeypatch.setattr(scan, "WORKERS", workers)
    taken, own, wanted = [[] for _ in range(workers)], track(), np.arange(1, ROWS, 2)
    with closing(Store(MIB, Disk(str(tmp_path), 64 * MIB))) as store:
        list(store.scan(own, None, NEVER))
        if is_damaged:
            (path,) = tmp_path.rglob("*-*-*")
            np.memmap(path, np.uint8)[MIB :: 50 * ROW_BYTES + 1] ^= 0x10
        reducer = scan.Reducer(take, lambda rows: rows // 7, needs_totals=False)
        scan.scan(store, own, np.array_split(wanted, 3), len(wanted), reducer, Work())
        assert (store.level.faults > 0) == is_damaged
    assert taken == [wanted[wanted // 7 % workers == worker].tolist() for worker in range(workers)]


def test_a_scan_outlasts_a_disk_that_spoils_whatever_is_written(tmp_path, monkeypatch):
    def take(worker, piece):
        np.testing.assert_array_equal(piece.records.data, expected(piece.rows))
        taken.extend(piece.rows.tolist())
        return True

    append, taken = disk._append, []
    monkeypatch.setattr(disk, "_append", lambda path, data: append(path, memoryview(b"\xff" * len(data))))
    monkeypatch.setattr(scan, "WORKERS", 8)
    with closing(Store(MIB, Disk(str(tmp_path), 64 * MIB))) as store:
        reducer = scan.Reducer(take, lambda rows: rows, needs_totals=False)
        scan.scan(store, track(), [np.arange(ROWS)], ROWS, reducer, Work())
        assert store.level.faults
    assert sorted(taken) == list(range(ROWS))
