"""One attempt to make some rows ready: decide where each page will wait, read what is missing, find the rows."""

import threading
import time
from collections.abc import Callable, Iterator
from enum import IntEnum
from functools import partial

import numpy as np

from cellfeed_proto.native import Array
from cellfeed_server.sources.base import spread
from cellfeed_server.store.disk import Disk
from cellfeed_server.store.disk_rows import ENTRY
from cellfeed_server.store.held import Held
from cellfeed_server.store.memory import Memory
from cellfeed_server.store.packing import Records
from cellfeed_server.store.page import Page
from cellfeed_server.store.track import Tally, Track

Task = Callable[[], None]
WINDOW_SHARE = 0.4  # Of the budget, for one window: a stream holds two.


class Care(IntEnum):
    """How far the disk cache is trusted."""

    TRUST = 0
    VERIFY = 1  # Check its rows now, and read again those that fail.
    READ_ONLY = 2
    AVOID = 3


class NoRoom(Exception):
    """The rows do not fit in memory together. Hold fewer."""


class Hold:
    """Call `claim`, run `tasks` in any threads, then `finish`; or `abandon` once no task is running."""

    def __init__(self, memory: Memory, disk: Disk | None, track: Track, rows: Array, care: Care) -> None:
        self._memory, self._track, self._care = memory, track, care
        self._disk = disk if care < Care.AVOID else None
        self.held = Held(track, rows, self._disk)
        self._row_pages = track.pages_of(rows)
        counts = np.bincount(self._row_pages, minlength=track.n_pages)
        self._pages = np.flatnonzero(counts)
        self._counts = counts[self._pages]
        self._claimed: dict[int, threading.Event] = {}
        self.awaited: set[threading.Event] = set()  # Loads that others have under way.

    def _slots(self, pages: Array) -> Array:
        """The slots of the rows in some pages, in ascending order of row."""
        if not len(pages):
            return np.empty(0, np.int64)
        slots = np.flatnonzero(self._mark(pages)[self._row_pages])
        return slots[np.argsort(self.held.rows[slots])]

    def _mark(self, pages: Array) -> Array:
        marked = np.zeros(self._track.n_pages, np.bool_)
        marked[pages] = True
        return marked

    def _find_on_disk(self, pages: Array) -> Array:
        """Records the entries of the rows in `pages`, and returns the pages that have all of theirs."""
        if self._disk is None or not len(pages):
            return pages[:0]
        slots = self._slots(pages)
        rows = self.held.rows[slots]
        entries = self._disk.look_up(self._track, rows, prefetch=True)
        if self._care >= Care.VERIFY:
            found = np.flatnonzero(entries["offset"])
            scratch = np.empty(int(entries["size"].max()), np.uint8)
            targets = np.full(len(found), scratch.ctypes.data, np.int64)
            entries[found[~self._disk.read_into(self._track, rows[found], entries[found], targets)]] = 0
        if self.held.entries is None:
            self.held.entries = np.zeros(len(self.held.rows), ENTRY)
        self.held.entries[slots] = entries
        return pages[~self._mark(self._row_pages[slots[entries["offset"] == 0]])[pages]]

    def claim(self, must: bool) -> None:
        """Gives each page its place. Unless `must`, raises NoRoom in place of going over the budget."""
        track, memory, pages = self._track, self._memory, self._pages
        with memory.lock:
            leaving = memory.leaving(track)[pages]
        absent = pages[(track.addresses[pages] == 0) | leaving]
        on_disk = self._mark(self._find_on_disk(absent))[pages]
        page_bytes, row_bytes = track.page_bytes(pages), track.row_bytes(pages) * self._counts
        disk_room = 0
        if self._disk is not None and self._care < Care.READ_ONLY and len(absent) > on_disk.sum():
            disk_room = self._disk.room(int(page_bytes[(track.addresses[pages] == 0) & ~on_disk].sum()))
        with memory.lock:
            memory.tracks.add(track)
            leaving &= track.addresses[pages] != 0
            in_ram = (track.sizes[pages] > 0) & ~leaving
            loading = self._mark(np.fromiter(track.loading, np.int64))[pages]
            missing = ~in_ram & ~loading
            cold = missing & ~on_disk
            to_disk = cold & ~leaving & (np.cumsum(page_bytes * cold) * 1.1 <= disk_room)
            track.pins[pages[in_ram]] += 1
            try:
                to_ram = self._admit(missing & ~leaving, cold & ~to_disk, page_bytes, row_bytes, must)
            except NoRoom:
                track.pins[pages[in_ram]] -= 1
                raise
            own = cold & ~to_disk & ~to_ram
            track.pins[pages[to_ram]] += 1
            track.sizes[pages[to_ram]] = page_bytes[to_ram]
            memory.cached += int(page_bytes[to_ram].sum())
            self._pinned, self._own = pages[in_ram | to_ram], pages[own]
            self._to_fill, self._from_disk = pages[to_ram | to_disk], on_disk[to_ram | to_disk]
            self._late_on_disk = pages[~in_ram & ~to_ram & (loading | to_disk)]
            self.awaited = {track.loading[page] for page in pages[loading].tolist()}
            self._claimed = {page: threading.Event() for page in self._to_fill.tolist()}
            track.loading.update(self._claimed)
            self._charge(int(row_bytes[own].sum()))
            track.clock += len(self.held.rows)
            track.used[pages] = track.clock
            ram, source = int(self._counts[in_ram].sum()), int(self._counts[cold].sum())
            self.held.tally = Tally(ram, len(self.held.rows) - ram - source, source)
        self.held.release = partial(_release, memory, track, self._pinned, self.held)

    def _admit(self, missing: Array, homeless: Array, page_bytes: Array, row_bytes: Array, must: bool) -> Array:
        """The missing pages to cache in RAM. Of the other homeless ones, only the rows asked for are kept."""
        memory, track = self._memory, self._track
        whole, window = int(page_bytes[missing].sum()), int(row_bytes[homeless].sum())
        if not whole and not window:
            return missing
        margin = memory.margin(min(window, int(WINDOW_SHARE * memory.limit)))
        memory.evict_stale(whole + margin)
        all_fits = track.total_bytes - int(track.sizes.sum()) <= memory.free
        if whole <= memory.free and (all_fits or whole <= 1.5 * window):
            return missing
        if window and not must and window > min(memory.obtainable, memory.fair(WINDOW_SHARE)):
            if window <= memory.fair(WINDOW_SHARE):
                memory.short_at = time.monotonic()
            raise NoRoom
        room = memory.free - margin
        order = np.argsort(~homeless, kind="stable")
        admitted = np.zeros_like(missing)
        admitted[order] = missing[order] & (np.cumsum((page_bytes * missing)[order]) <= room)
        return admitted

    def _charge(self, own_bytes: int) -> None:
        with self._memory.lock:
            change, self.held.own_bytes = own_bytes - self.held.own_bytes, own_bytes
            self._memory.reserved += change
            self._memory.windows += change
            self._memory.evict(0)

    def tasks(self) -> Iterator[Task]:
        track = self._track
        for segment in np.unique(track.page_segment[np.concatenate((self._to_fill[~self._from_disk], self._own))]):
            track.segments[segment].prepare()
        for pages in (self._to_fill[self._from_disk], self._to_fill[~self._from_disk]):
            segments = track.page_segment[pages]
            # Pages are read several at a time. That spares Python, and a chunk between neighbours is decoded once.
            group = (np.arange(len(pages)) - np.searchsorted(segments, segments)) // (
                track.read_rows[segments] // track.page_rows[segments]
            )
            cuts = np.flatnonzero((np.diff(group) != 0) | (np.diff(segments) != 0)) + 1
            for part in np.split(pages, cuts) if len(pages) else ():
                yield partial(self._fill, part)

        slots = self._slots(self._own)
        pages = self._row_pages[slots]
        segments = track.page_segment[pages]
        group = np.searchsorted(pages, pages) // track.read_rows[segments]
        cuts = np.flatnonzero((np.diff(group) != 0) | (np.diff(segments) != 0)) + 1
        for part in np.split(slots, cuts) if len(slots) else ():
            yield partial(self._keep_rows, part)

    def _fill(self, pages: Array) -> None:
        track, disk = self._track, self._disk
        if disk is not None and disk.paused and not track.sizes[pages].any():
            self._unclaim(pages.tolist())
            return
        segment, firsts, ends = (
            int(track.page_segment[pages[0]]),
            track.page_starts[pages],
            track.page_starts[pages + 1],
        )
        rows = spread(firsts, ends)
        records = disk.read(track, rows) if disk is not None else None
        save = records is None and self._care < Care.READ_ONLY
        offsets, data = records or track.read(segment, rows)
        done = 0
        for page, first, end in zip(pages.tolist(), firsts.tolist(), ends.tolist(), strict=True):
            part, done = Records(offsets[done : done + end - first + 1], data), done + end - first
            if save and disk is not None:
                disk.write(track, segment, first, part)
            if track.sizes[page]:
                self._install(page, Page(*part))
        self._unclaim(pages.tolist())

    def _install(self, number: int, page: Page) -> None:
        track = self._track
        with self._memory.lock:
            self._memory.cached += page.buffer.nbytes - int(track.sizes[number])
            track.pages[number], track.addresses[number], track.sizes[number] = page, page.address, page.buffer.nbytes

    def _unclaim(self, pages: list[int]) -> None:
        track = self._track
        with self._memory.lock:
            for page in pages:
                if not track.addresses[page]:
                    self._memory.cached -= int(track.sizes[page])
                    track.sizes[page] = 0
                del track.loading[page]
                self._claimed.pop(page).set()

    def _keep_rows(self, slots: Array) -> None:
        rows, places = np.unique(self.held.rows[slots], return_inverse=True)
        records: Records = self._track.read(int(self._track.page_segment[self._row_pages[slots[0]]]), rows)
        page = Page(*records)
        self.held.own_pages.append(page)
        self.held.addresses[slots] = page.address + page.offsets[places]
        self.held.sizes[slots] = np.diff(page.offsets)[places]

    def finish(self) -> bool:
        """False if a page did not arrive: another's load was given up, or the disk cache took no more."""
        held, track = self.held, self._track
        if not track.addresses[self._pinned].all():
            return False
        if len(self._find_on_disk(self._late_on_disk)) < len(self._late_on_disk):
            return False
        self._charge(sum(page.buffer.nbytes for page in held.own_pages))
        everywhere = len(self._pinned) == len(self._pages)
        held.locate(
            self._row_pages if everywhere else np.where(self._mark(self._pinned)[self._row_pages], self._row_pages, -1)
        )
        if held.entries is not None:
            np.copyto(held.sizes, held.entries["size"], where=held.addresses == 0)
        with self._memory.lock:
            track.tally.add(held.tally)
        return True

    def abandon(self) -> None:
        self._unclaim(list(self._claimed))
        self.held.release()


def _release(memory: Memory, track: Track, pinned: Array, held: Held) -> None:
    with memory.lock:
        held.release = lambda: None
        track.pins[pinned] -= 1
        memory.reserved -= held.own_bytes
        memory.windows -= held.own_bytes
        held.own_pages.clear()
