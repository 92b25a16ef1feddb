"""The pages in RAM. Hold the budget's lock for every call; none takes longer than the pages that it names."""

import weakref
from typing import Any

import numpy as np

from cellfeed_proto.native import Array
from cellfeed_server.store import policy
from cellfeed_server.store.budget import Budget
from cellfeed_server.store.page import Page
from cellfeed_server.store.track import Track

_SWEEP_PAGES = 4096  # Looked at in one step of a search for pages to evict.
COPIED = 0  # The `last_used` of an idle track's page, once another track has borrowed all of it.


class PageTable:
    """One track's pages, by number."""

    def __init__(self, track: Track) -> None:
        self.pages = np.empty(track.n_pages, object)
        self.addresses = np.zeros(track.n_pages, np.int64)  # 0 unless the page is cached.
        self.sizes = np.zeros(track.n_pages, np.int64)
        self.last_used = np.zeros(track.n_pages, np.int64)  # `rows_asked`, at the time.
        self.rows_asked = self.cached_bytes = 0
        # A load that nobody waits for any more goes by itself.
        self.loading: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._hand = 0

    def touch(self, numbers: Array, n_rows: int) -> None:
        self.rows_asked += n_rows
        self.last_used[numbers] = self.rows_asked

    def insert(self, number: int, page: Page) -> None:
        self.cached_bytes += page.buffer.nbytes - int(self.sizes[number])
        self.pages[number], self.addresses[number], self.sizes[number] = page, page.address, page.buffer.nbytes

    def evict(self, budget: Budget, wanted: int, used_before: float = np.inf, one_step: bool = False) -> int:
        """Gives the bytes evicted. Each search goes on where the last one stopped."""
        before = self.cached_bytes
        for _ in range(1 if one_step else -(-len(self.pages) // _SWEEP_PAGES)):
            left = wanted - (before - self.cached_bytes)
            if left <= 0 or not self.cached_bytes or used_before < 0:
                break
            step = slice(self._hand, self._hand + _SWEEP_PAGES)
            self.remove(budget, self._hand + policy.victims(self.sizes[step], self.last_used[step], left, used_before))
            self._hand = step.stop if step.stop < len(self.pages) else 0
        return before - self.cached_bytes

    def remove(self, budget: Budget, numbers: Array) -> None:
        for page in self.pages[numbers]:
            budget.mark_evicted(page.grant)
        self.cached_bytes -= int(self.sizes[numbers].sum())
        self.addresses[numbers] = self.sizes[numbers] = 0
        self.pages[numbers] = None


class PageCache:
    """A track's pages go with it."""

    def __init__(self, limit: int) -> None:
        self.budget = Budget(limit, self._evict)
        self._tables: weakref.WeakKeyDictionary[Track, PageTable] = weakref.WeakKeyDictionary()

    def table(self, track: Track) -> PageTable:
        if track not in self._tables:
            self._tables[track] = PageTable(track)
        return self._tables[track]

    def kin(self, track: Track) -> list[tuple[Track, PageTable]]:
        """The other tracks of its family, the newest first."""
        tables = reversed(list(self._tables.items()))
        return [(other, table) for other, table in tables if other is not track and other.family == track.family]

    def evict_stale(self, wanted: int) -> int:
        """Evicts up to `wanted` bytes of pages that no stream has been asking for. Gives what is still wanted."""
        tables = sorted(self._tables.items(), key=lambda item: item[0].users)
        borrowing = {
            track.family
            for track, table in tables
            if track.users and track.family and policy.is_new(table.rows_asked, track.n_rows)
        }
        for track, table in tables:
            stale = policy.stale_before(table.rows_asked, track.n_rows, track.users)
            if not track.users and track.family in borrowing:
                stale = COPIED
            # A track in use seldom has stale pages, and a full cache asks at every window.
            wanted -= table.evict(self.budget, wanted, stale, one_step=track.users > 0)
        return wanted

    def evict_for(self, track: Track, wanted: int) -> None:
        """A track that has less than an equal part of the cache takes up to `wanted` bytes from those with more."""
        if wanted <= 0:
            return
        tables = [table for other, table in self._tables.items() if other is track or table.cached_bytes]
        part = sum(table.cached_bytes for table in tables) // len(tables)
        wanted = policy.due_to(self.table(track).cached_bytes, part, wanted)
        for table in sorted(tables, key=lambda table: -table.cached_bytes):
            wanted -= table.evict(self.budget, min(wanted, table.cached_bytes - part))

    def _evict(self, wanted: int) -> None:
        wanted = self.evict_stale(wanted)
        for table in sorted(self._tables.values(), key=lambda table: -table.cached_bytes):
            wanted -= table.evict(self.budget, wanted)

    def clear(self, track: Track) -> None:
        if (table := self._tables.get(track)) is not None:
            table.evict(self.budget, table.cached_bytes)
