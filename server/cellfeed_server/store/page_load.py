"""Reading whole pages into the caches, once however many windows wait for them."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future

import numpy as np

from cellfeed_proto.native import Array
from cellfeed_server.sources.base import expand_ranges
from cellfeed_server.store.arena import Arena
from cellfeed_server.store.budget import Budget, Use
from cellfeed_server.store.cache import PageTable
from cellfeed_server.store.disk import Disk
from cellfeed_server.store.page import Page
from cellfeed_server.store.records import Records
from cellfeed_server.store.track import Track


class PageLoad:
    """Some ascending pages of one segment. Whoever needs them calls `run`, and the first to do so reads them.

    Make it with the budget's lock held. `loaded` gives those of the pages that `to_ram` marks, by number.
    """

    def __init__(
        self, track: Track, table: PageTable, numbers: Array, to_ram: Array, estimate: int, budget: Budget
    ) -> None:
        self._track, self._table, self._numbers, self._to_ram = track, table, numbers, to_ram
        self._budget, self._estimate = budget, budget.charge(Use.CACHE, estimate)
        self._first_caller = threading.Lock()
        self.segment = int(track.page_segment[numbers[0]])
        self.loaded: Future[dict[int, Page]] = Future()
        table.loading.update(dict.fromkeys(numbers.tolist(), self))

    def run(self, arena: Arena, disk: Disk | None, write: bool) -> None:
        if not self._first_caller.acquire(blocking=False):
            return
        try:
            pages = self._read(arena, disk, write)
        except BaseException as error:
            self._finish({})
            self.loaded.set_exception(error)
            raise
        self._finish(pages)
        self.loaded.set_result(pages)

    def _read(self, arena: Arena, disk: Disk | None, write: bool) -> dict[int, Page]:
        track = self._track
        if not self._to_ram.any() and (disk is None or disk.paused):
            return {}
        firsts, ends = track.page_starts[self._numbers], track.page_starts[self._numbers + 1]
        rows = expand_ranges(firsts, ends)
        records = disk.read(track, rows) if disk is not None else None
        if records is None:
            records = track.read(self.segment, rows)
            if write and disk is not None:
                disk.write(track, self.segment, rows, records)
        parts = _parts(track.with_totals(records) if self._to_ram.any() else records, ends - firsts)
        listed = zip(self._numbers.tolist(), self._to_ram.tolist(), parts, strict=True)
        return {number: Page(part, arena.allocate) for number, to_ram, part in listed if to_ram}

    def _finish(self, pages: dict[int, Page]) -> None:
        with self._budget.lock:
            self._budget.resize(self._estimate, 0)
            for number, page in pages.items():
                page.grant = self._budget.charge(Use.CACHE, page.buffer.nbytes)
                self._table.insert(number, page)
            for number in self._numbers.tolist():
                del self._table.loading[number]


def _parts(records: Records, lengths: Array) -> Iterator[Records]:
    start = 0
    for stop in np.cumsum(lengths).tolist():
        yield records.part(start, stop)
        start = stop
