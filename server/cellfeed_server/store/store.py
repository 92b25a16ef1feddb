"""The two cache levels and the reading threads, as one thing that all streams share. Every call blocks."""

import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import numpy as np

from cellfeed_proto.native import Array
from cellfeed_proto.scheduling import CORES
from cellfeed_server import owners
from cellfeed_server.owners import POLL_SECONDS, Cancelled
from cellfeed_server.store import lending
from cellfeed_server.store.budget import NoRoom
from cellfeed_server.store.cache import PageCache
from cellfeed_server.store.disk import Disk
from cellfeed_server.store.level import DiskLevel
from cellfeed_server.store.loader import DiskTrust, RowLoader
from cellfeed_server.store.page import Arena
from cellfeed_server.store.pinned import Damaged, PinnedRows
from cellfeed_server.store.policy import Place
from cellfeed_server.store.readers import Readers, Task
from cellfeed_server.store.records import Records
from cellfeed_server.store.scratch_rows import ScratchRows
from cellfeed_server.store.track import Lender, RowSizes, Segment, Track

_MOST_THREADS = 64
_SCAN_BYTES = 32 << 20
_PIECE_BYTES = 1 << 20
_PIECE_ROWS = 12_000  # A reply to `obs` has a piece's rows, with every column.
_INDEX_BYTES = 64  # For each row that is pinned.


class Store:
    """Rows that RAM cannot hold go to `level`. That is either `disk`, which also outlives the server, or `scratch`."""

    def __init__(self, memory: int, level: DiskLevel | None = None, threads: int | None = None) -> None:
        self._cache = PageCache(memory)
        self._arena = Arena()
        self._repairing = threading.Lock()
        self.level = level
        self.disk = level if isinstance(level, Disk) else None
        self.scratch = level if isinstance(level, ScratchRows) else None
        self.budget = self._cache.budget
        self.threads = threads or min(CORES + 1, _MOST_THREADS)
        self.readers = Readers(self.threads, memory)

    def close(self) -> None:
        self.readers.end_idle(0)

    @contextmanager
    def using(self, *tracks: Track) -> Iterator[None]:
        """A track with no users gives up its pages to any that wants the room."""
        self.count_users(tracks, 1)
        try:
            yield
        finally:
            self.count_users(tracks, -1)

    def count_users(self, tracks: Iterable[Track], change: int) -> None:
        with self.budget.lock:
            for track in tracks:
                track.users += change

    def forget(self, tracks: Iterable[Track]) -> None:
        """Evicts the pages of tracks that are no longer served."""
        for track in tracks:
            with self.budget.lock:
                self._cache.clear(track)

    def drop_copied(self, track: Track) -> None:
        """Evicts those of its pages whose rows it could borrow from RAM."""
        with self.budget.lock:
            table = self._cache.table(track)
        cached = np.flatnonzero(table.addresses)
        copied = cached[track.lent_from(cached) == Place.RAM]
        with self.budget.lock:
            table.remove(self.budget, copied[table.addresses[copied] != 0])

    def has_pages(self, track: Track) -> bool:
        with self.budget.lock:
            return self._cache.table(track).cached_bytes > 0

    def has_kin(self, track: Track) -> bool:
        with self.budget.lock:
            return bool(self._cache.kin(track))

    def lenders(self, track: Track, segment: int, file: str) -> list[Lender]:
        """Where the rows of a file are cached, other than for `track`. They are a segment's, in some packing."""
        with self.budget.lock:
            kin = [(other, table) for other, table in self._cache.kin(track) if file in other.segment_of]
        found = [lending.from_ram(self.budget, other, table, other.segment_of[file]) for other, table in kin]
        own = track.segments[segment]
        if self.level is not None and file != own.file and self.level.touch(file):
            found.append(lending.from_disk(self.level, replace(own, file=file)))
        return found + [kept() for other, _ in kin if (kept := other.segments[other.segment_of[file]].kept)]

    def pin(
        self, track: Track, rows: Array, stop: threading.Event, trust: DiskTrust = DiskTrust.FULL, *,
        force: bool = False, with_totals: bool = False, is_reread: bool = False, sizes: RowSizes | None = None,
    ) -> PinnedRows:  # fmt: skip
        """Makes int64 rows ready, in any order and with any repeats. Unless `force`, it may raise NoRoom.

        `is_reread` says that the caller would read their chunks again and again, so that scratch should keep them.
        `sizes` is used and improved. If the rows prove far larger than it says, that is NoRoom even with `force`.
        """
        while True:
            loader = RowLoader(self._cache, self._arena, self.level, track, rows, trust, with_totals, sizes)
            loader.claim(force, is_reread=is_reread)
            self._prepare(loader.segments_to_read(), stop)
            self.readers.run(loader.tasks(), stop)
            while wait([load.loaded for load in loader.loads], POLL_SECONDS).not_done:
                if stop.is_set():
                    raise Cancelled
            if not loader.was_abandoned:
                if (pinned := loader.finish()) is not None:
                    with self.budget.lock:
                        track.tally.add(pinned.tally)
                    return pinned
                trust = trust.lowered()
            del loader  # Its room is needed for the next attempt.

    def read_through(self, track: Track, rows: Array, admit: bool, with_totals: bool = True) -> Records:
        """A few rows, from wherever they are. It waits for no reading thread, so one may call it."""
        trust = DiskTrust.FULL
        while True:
            loader = RowLoader(self._cache, self._arena, self.level, track, rows, trust, with_totals)
            loader.claim(force=True, admit=admit)
            for segment in loader.segments_to_read():
                segment.prepare()
            for task in loader.tasks():
                task.run()
            wait([load.loaded for load in loader.loads])
            if loader.was_abandoned:
                continue
            with suppress(Damaged):
                if (pinned := loader.finish()) is not None:
                    return pinned.gather(np.arange(len(rows)))
            trust = trust.lowered()

    def _prepare(self, segments: list[Segment], stop: threading.Event) -> None:
        """Whole passes run side by side. They may take minutes, so they have threads of their own."""
        lane = owners.lane()
        steps = [partial(owners.owned, stop, lane._replace(host=one.host), one.prepare) for one in segments]
        if sum(segment.whole_pass for segment in segments) <= 1:
            for step in steps:
                step()
            return
        pool = ThreadPoolExecutor(self.threads, "pass")
        try:
            for future in [pool.submit(step) for step in steps]:
                future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def scan(self, track: Track, rows: Array | None, stop: threading.Event) -> Iterator[Records]:
        """The records of ascending rows (None for all), in small pieces, by way of the cache."""
        with self.using(track):
            for pinned in self.pin_in_steps(track, rows, stop):
                yield from self.pieces(pinned, np.arange(len(pinned.rows)), stop)
                del pinned  # Its room is needed for the next.

    def pin_in_steps(
        self, track: Track, rows: Array | None, stop: threading.Event, with_totals: bool = False
    ) -> Iterator[PinnedRows]:
        """Ascending rows (None for all), as many at a time as there is room for."""
        total = track.n_rows if rows is None else len(rows)
        sizes = RowSizes(track)
        most = total  # Rows, which only ever fall.
        done = 0
        while done < total:
            row_bytes = int(sizes.row_bytes) + _INDEX_BYTES
            step = max(1, min(most, min(_SCAN_BYTES, self.budget.limit // 8) // row_bytes))  # A caller may hold two.
            part = np.arange(done, min(done + step, total)) if rows is None else rows[done : done + step]
            if done + step < total:
                # Ending on a page's edge keeps a tile from being read for two steps.
                part = part[: np.searchsorted(part, track.page_starts[track.pages_of(part[-1:])[0]]) or None]
            force = step <= max(1, _PIECE_BYTES // row_bytes)
            try:
                yield self.pin(track, part.astype(np.int64), stop, force=force, with_totals=with_totals, sizes=sizes)
                done += len(part)
            except NoRoom:
                most = step // 2

    def pieces(self, pinned: PinnedRows, slots: Array, stop: threading.Event) -> Iterator[Records]:
        """The records in some slots, in pieces that fit the processor's cache. Any number of threads may call."""
        while len(slots):
            if stop.is_set():
                raise Cancelled
            count = pinned.fitting(slots[:_PIECE_ROWS], _PIECE_BYTES)
            try:
                records = pinned.gather(slots[:count])
            except Damaged:
                records = self._repair(pinned, slots[:count], stop)
            yield records
            slots = slots[count:]

    def _repair(self, pinned: PinnedRows, slots: Array, stop: threading.Event) -> Records:
        """One at a time, since these reads are outside the pools and the budget."""
        with self._repairing:
            if stop.is_set():
                raise Cancelled
            return self.read_through(pinned.track, pinned.rows[slots], admit=True, with_totals=len(pinned.totals) > 0)

    def save(self, track: Track, numbers: Array, stop: threading.Event) -> None:
        """Writes to disk those of some pages that are only in RAM, as after the disk was full or emptied."""
        with self.budget.lock:
            table = self._cache.table(track)

        def save_one(disk: Disk, number: int) -> None:
            page, rows = table.pages[number], np.arange(*track.page_starts[number : number + 2])
            if page is not None and not disk.look_up(track, rows)["offset"].all():
                disk.write(track, int(track.page_segment[number]), rows, page.records())

        if self.disk is not None:
            cached = numbers[table.addresses[numbers] != 0].tolist()
            self.readers.run((Task(partial(save_one, self.disk, number)) for number in cached), stop)

    def cached(self, track: Track, rows: Array) -> int:
        """How many of the ascending rows are in either level."""
        with self.budget.lock:
            table = self._cache.table(track)
        found = table.addresses[track.pages_of(rows)] != 0
        if self.level is not None:
            found |= self.level.look_up(track, rows.astype(np.int64))["offset"] != 0
        return int(found.sum())
