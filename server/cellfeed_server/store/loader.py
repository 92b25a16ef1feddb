"""One attempt to make a window's rows ready: find their pages, place the missing ones, read them, and pin the rows."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future
from enum import IntEnum
from functools import partial
from itertools import pairwise

import numpy as np

from cellfeed_proto.native import Array, kernel
from cellfeed_server.owners import Cancelled
from cellfeed_server.store import policy
from cellfeed_server.store.budget import Budget, NoRoom, Use
from cellfeed_server.store.cache import PageCache, PageTable
from cellfeed_server.store.disk_rows import ENTRY
from cellfeed_server.store.level import DiskLevel
from cellfeed_server.store.page import Arena, Page, locate, pages_of
from cellfeed_server.store.pinned import PinnedRows
from cellfeed_server.store.policy import Place
from cellfeed_server.store.readers import Task
from cellfeed_server.store.track import RowSizes, Segment, Tally, Track

_MISJUDGED = 1.5  # Times its estimate, for a read.
_MISJUDGED_SHARE = 1 / 8  # Of a job's share of the budget. After so much error, the rows are given up.


class DiskTrust(IntEnum):
    """How far the disk cache is relied on. Each failure moves one step down."""

    FULL = 0
    VERIFY = 1  # Check its rows now, and read again those that fail.
    READ_ONLY = 2
    NONE = 3

    def lowered(self) -> "DiskTrust":
        return DiskTrust(min(self + 1, DiskTrust.NONE))


class RowLoader:
    """Call `claim`, run `tasks` in any threads, wait for `loads`, then call `finish`. Dropping it abandons it.

    Arrays named for pages have an entry for each page that holds one of the rows.
    """

    def __init__(
        self,
        cache: PageCache,
        arena: Arena,
        disk: DiskLevel | None,
        track: Track,
        rows: Array,
        trust: DiskTrust,
        with_totals: bool,
        sizes: RowSizes | None = None,
    ) -> None:
        self._may_give_up = sizes is not None and len(rows) > 2
        self._sizes = sizes or RowSizes(track)
        self._scale = self._sizes.scale
        self._expected_bytes = 1.0  # This and the next are of the reads that were misjudged.
        self._taken_bytes = 0
        self._cache = cache
        self._budget = cache.budget
        self._arena = arena
        self._track = track
        self._trust = trust
        self._disk = disk if trust < DiskTrust.NONE else None
        self._pinned = PinnedRows(track, rows, self._disk, with_totals)
        self._numbers, self._counts, self._page_of_slot = _group_by_page(rows, track.page_starts)
        self._in_window = np.zeros(len(self._numbers), np.bool_)
        self._on_disk = np.zeros(len(self._numbers), np.bool_)
        self._from_source = np.zeros(len(self._numbers), np.bool_)
        self.loads: list[PageLoad] = []
        with self._budget.lock:
            self._table = cache.table(track)
            self._table.touch(self._numbers, len(rows))
            self._pages, self._addresses = self._table.pages[self._numbers], self._table.addresses[self._numbers]

    def _take_new_pages(self) -> None:
        """Those that others have loaded meanwhile. Any that they evicted are still held here."""
        lacking = np.flatnonzero(self._addresses == 0)
        self._pages[lacking] = self._table.pages[self._numbers[lacking]]
        self._addresses[lacking] = self._table.addresses[self._numbers[lacking]]

    def _slots(self, marked_pages: Array) -> Array:
        """The slots of the rows in some pages, in ascending order of row."""
        slots = np.flatnonzero(marked_pages[self._page_of_slot])
        return slots[np.argsort(self._pinned.rows[slots])]

    def claim(self, force: bool, admit: bool = True, is_reread: bool = False) -> None:
        """Gives each page its place. Unless `force`, raises NoRoom in place of going over the budget.

        Without `admit`, nothing is added to either cache. Scratch takes rows only if `is_reread`.
        """
        if not self._addresses.all():
            self._on_disk = self._find_on_disk(self._addresses == 0)
            disk_room = self._disk_room(is_reread) if admit else 0
            with self._budget.lock:
                self._take_new_pages()
                unclaimed = (self._addresses == 0) & ~self._join_loads()
                self._place(np.flatnonzero(unclaimed), disk_room, force, admit)
        else:
            unclaimed = self._in_window
        unread = (self._addresses == 0) & ~self._on_disk
        origins = np.where(self._addresses != 0, Place.RAM, Place.DISK)
        origins[unread] = self._track.lent_from(self._numbers[unread])
        self._from_source = origins == Place.WINDOW
        in_ram = int(self._counts[origins == Place.RAM].sum())
        read = int(self._counts[unclaimed & self._from_source].sum())
        self._pinned.tally = Tally(in_ram, len(self._pinned.rows) - in_ram - read, read)

    def _find_on_disk(self, marked_pages: Array) -> Array:
        """Records the entries of the rows in some pages, and marks the pages that have all of theirs."""
        if self._disk is None or self._disk.is_empty or not marked_pages.any():
            return np.zeros_like(marked_pages)
        slots = self._slots(marked_pages)
        pinned = self._pinned
        look_up = self._disk.look_up_verified if self._trust >= DiskTrust.VERIFY else self._disk.look_up_for_reading
        entries = look_up(self._track, pinned.rows[slots])
        if pinned.entries is None:
            pinned.entries = np.zeros(len(pinned.rows), ENTRY)
        pinned.entries.put(slots, entries)
        complete = marked_pages.copy()
        complete[self._page_of_slot[slots[entries["offset"] == 0]]] = False
        return complete

    def _disk_room(self, is_reread: bool) -> int:
        unread = self._numbers[(self._addresses == 0) & ~self._on_disk]
        if self._disk is None or self._trust >= DiskTrust.READ_ONLY or not len(unread):
            return 0
        if not (is_reread or self._disk.keeps_everything):
            return 0
        return self._disk.room(int(self._track.page_bytes(unread).sum()))

    def _join_loads(self) -> Array:
        """Marks the pages that others are loading, and takes a share in those loads."""
        loading = dict(self._table.loading.items())
        joined = np.isin(self._numbers, np.fromiter(loading, np.int64, len(loading)), assume_unique=True)
        self.loads += dict.fromkeys(loading[number] for number in self._numbers[joined].tolist())
        return joined

    def _place(self, missing: Array, disk_room: int, force: bool, admit: bool) -> None:
        track = self._track
        budget = self._budget
        numbers = self._numbers[missing]
        row_bytes = track.first_row_bytes(numbers) * self._scale
        distinct = np.minimum(self._counts[missing], track.page_starts[numbers + 1] - track.page_starts[numbers])
        demand = policy.Demand(
            np.maximum(track.page_bytes(numbers), (row_bytes * distinct).astype(np.int64)),
            row_bytes * self._counts[missing],
            self._on_disk[missing],
            track.total_bytes - self._table.cached_bytes,
        )
        if admit:
            wanted = self._cache.evict_stale(policy.room_wanted(demand, budget.room(disk_room)) - budget.free)
            self._cache.evict_for(track, wanted)
        room = budget.room(disk_room) if admit else budget.room(0)._replace(free=0)
        places = policy.place(demand, room._replace(window_limit=np.inf) if force else room)
        if places is None:
            raise NoRoom
        self._in_window[missing] = places == Place.WINDOW
        self._window_room = budget.ask(Use.WINDOWS, int(demand.wanted_bytes[places == Place.WINDOW].sum()), force)
        to_ram = places == Place.RAM
        # Where RAM overflows, the pages that it does take may soon be evicted, so scratch keeps those too.
        overflows = bool(((places == Place.DISK) & ~demand.on_disk).any())
        is_written = self._disk is not None and (overflows or self._disk.keeps_everything)
        # Pages from the disk cache and from the source are loaded apart, so that neither makes the other be read.
        for chosen in (to_ram & demand.on_disk, (places != Place.WINDOW) & ~demand.on_disk):
            for part in self._runs_of_pages(np.flatnonzero(chosen), numbers):
                estimate = int(demand.page_bytes[part] @ to_ram[part])
                load = PageLoad(track, self._table, numbers[part], to_ram[part], is_written, estimate, budget)
                self.loads.append(load)

    def _runs_of_pages(self, chosen: Array, numbers: Array) -> list[Array]:
        """Pages are read several at a time. That spares Python, and a chunk between neighbours is decoded once."""
        segments = self._track.page_segment[numbers[chosen]]
        pages_a_read = np.maximum(self._sizes.read_rows(segments) // self._track.page_rows[segments], 1)
        return _split(chosen, segments, (np.arange(len(chosen)) - np.searchsorted(segments, segments)) // pages_a_read)

    def segments_to_read(self) -> list[Segment]:
        """Those with rows that neither cache has."""
        from_source = self._numbers[self._from_source]
        return [self._track.segments[number] for number in np.unique(self._track.page_segment[from_source]).tolist()]

    def tasks(self) -> Iterator[Task]:
        """Prepare `segments_to_read` first."""
        track = self._track
        for load in self.loads:
            self._check_sizes()
            yield Task(partial(self._load, load), track.segments[load.segment].host)
        if self._in_window.any():
            slots = self._slots(self._in_window)
            numbers = self._numbers[self._page_of_slot[slots]]
            segments = track.page_segment[numbers]
            before = np.searchsorted(numbers, numbers)  # The rows in earlier pages.
            for part in _split(slots, segments, before // self._sizes.read_rows(segments), self._sizes.trials(before)):
                self._check_sizes()
                segment = int(track.page_segment[self._numbers[self._page_of_slot[part[0]]]])
                yield Task(partial(self._read_for_window, segment, part), track.segments[segment].host)

    def _check_sizes(self) -> None:
        """Raises NoRoom once the rows have proved far larger than the room that was asked for them."""
        expected = self._expected_bytes
        taken = self._taken_bytes
        slack = _MISJUDGED_SHARE * self._budget.share_of_a_job
        if self._may_give_up and taken > expected + slack:
            scale = self._scale * taken / expected
            self._sizes.measure(scale, scale * self._first_estimate() / len(self._pinned.rows))
            raise NoRoom

    def _first_estimate(self) -> float:
        return float(self._track.first_row_bytes(self._numbers) @ self._counts)

    def _load(self, load: "PageLoad") -> None:
        if taken := load.run(self._arena, self._disk, self._trust < DiskTrust.READ_ONLY):
            self._count(load.expected_bytes, taken)

    def _count(self, expected: float, taken: int) -> None:
        if taken > _MISJUDGED * expected:
            with self._budget.lock:
                self._expected_bytes += expected
                self._taken_bytes += taken

    @property
    def was_abandoned(self) -> bool:
        """Whether one of its loads was begun for a caller who then left. Ask once they are all over."""
        return any(isinstance(load.loaded.exception(), Cancelled) for load in self.loads)

    def _read_for_window(self, segment: int, slots: Array) -> None:
        track = self._track
        pinned = self._pinned
        rows, places = _distinct(pinned.rows[slots])
        records = track.read(segment, rows)
        records = track.with_totals(records) if len(pinned.totals) else records._replace(totals=None)
        (page,) = pages_of(records, [(0, len(rows))], partial(np.empty, dtype=np.uint8))
        pinned.kept.append(page)
        row_bytes = track.first_row_bytes(self._numbers[self._page_of_slot[slots[0]]]) * self._scale
        self._count(float(row_bytes) * len(rows), page.buffer.nbytes)
        pages = np.full(len(slots), page.address)
        lengths = np.full(len(slots), len(rows))
        locate(slots, pages, places, lengths, pinned.addresses, pinned.sizes, pinned.totals)

    def finish(self) -> PinnedRows | None:
        """None if a page did not arrive, because the disk cache took no more."""
        pinned = self._pinned
        track = self._track
        loaded = {number: page for load in self.loads for number, page in load.loaded.result().items()}
        for place in np.flatnonzero(np.isin(self._numbers, list(loaded))).tolist() if loaded else ():
            page = self._pages[place] = loaded[self._numbers.item(place)]
            self._addresses[place] = page.address
        for_disk = (self._addresses == 0) & ~self._in_window
        late = for_disk & ~self._on_disk
        if (self._find_on_disk(late) != late).any():
            return None
        if self._in_window.any():
            pinned.own_bytes = sum(page.buffer.nbytes for page in pinned.kept if isinstance(page, Page))
            self._budget.resize(self._window_room, pinned.own_bytes)
            pinned.kept.append(self._window_room)
        pinned.kept.append(self._pages)
        pinned.evicted_bytes = partial(_evicted_bytes, track, self._table, self._numbers, self._addresses)
        where = _in_pages(pinned.rows, self._page_of_slot, self._numbers, self._addresses, track.page_starts)
        locate(*where, pinned.addresses, pinned.sizes, pinned.totals)
        if pinned.entries is not None and for_disk.any():
            np.copyto(pinned.sizes, pinned.entries["size"], where=pinned.addresses == 0)
        else:
            pinned.entries = None
        if n_rows := len(pinned.rows):
            size = float(pinned.sizes.sum()) + track.overhead * n_rows
            self._sizes.measure(size / self._first_estimate(), size / n_rows)
        with self._budget.lock:
            self._budget.make_room()  # Sizes were estimates until now.
        return pinned


class PageLoad:
    """Some ascending pages of one segment. Whoever needs them calls `run`, and the first to do so reads them.

    Make it with the budget's lock held. `loaded` gives those of the pages that `to_ram` marks, by number.
    """

    def __init__(
        self,
        track: Track,
        table: PageTable,
        numbers: Array,
        to_ram: Array,
        to_disk: bool,
        estimate: int,
        budget: Budget,
    ) -> None:
        self._track = track
        self._table = table
        self._numbers = numbers
        self._to_ram = to_ram
        self._to_disk = to_disk
        self._budget = budget
        self.expected_bytes = estimate
        self._estimate = budget.charge(Use.CACHE, estimate)
        self._first_caller = threading.Lock()
        self.segment = int(track.page_segment[numbers[0]])
        self.loaded: Future[dict[int, Page]] = Future()
        table.loading.update(dict.fromkeys(numbers.tolist(), self))

    def run(self, arena: Arena, disk: DiskLevel | None, write: bool) -> int:
        """Gives the bytes that this call added to RAM."""
        if not self._first_caller.acquire(blocking=False):
            return 0
        try:
            pages = self._read(arena, disk, write)
        except BaseException as error:
            self._finish({})
            self.loaded.set_exception(error)
            raise
        self._finish(pages)
        self.loaded.set_result(pages)
        return sum(page.buffer.nbytes for page in pages.values())

    def _read(self, arena: Arena, disk: DiskLevel | None, write: bool) -> dict[int, Page]:
        track = self._track
        if not self._to_ram.any() and (disk is None or disk.paused):
            return {}
        # Plain Python, since NumPy lets go of the GIL for each step, and a load has only a few pages.
        numbers = self._numbers.tolist()
        runs = [np.arange(track.page_starts.item(number), track.page_starts.item(number + 1)) for number in numbers]
        rows = np.concatenate(runs)
        records = disk.read(track, rows) if disk is not None else None
        if records is None:
            records = track.read(self.segment, rows)
            track.note_size(self.segment, records)
            if write and self._to_disk and disk is not None:
                disk.write(track, self.segment, rows, records)
        spans = {}
        start = 0
        for number, run, to_ram in zip(numbers, runs, self._to_ram.tolist(), strict=True):
            if to_ram:
                spans[number] = start, start + len(run)
            start += len(run)
        pages = pages_of(track.with_totals(records), list(spans.values()), arena.allocate) if spans else []
        return dict(zip(spans, pages, strict=True))

    def _finish(self, pages: dict[int, Page]) -> None:
        with self._budget.lock:
            self._budget.resize(self._estimate, 0)
            for number, page in pages.items():
                page.grant = self._budget.charge(Use.CACHE, page.buffer.nbytes)
                self._table.insert(number, page)
            for number in self._numbers.tolist():
                del self._table.loading[number]


def _evicted_bytes(track: Track, table: PageTable, numbers: Array, addresses: Array) -> int:
    """Of the pages that were at these addresses, and are no longer in the table. An address of 0 is no page."""
    return int(track.page_bytes(numbers[(addresses != 0) & (addresses != table.addresses[numbers])]).sum())


def _split(values: Array, *keys: Array) -> list[Array]:
    """`values`, cut wherever any key changes."""
    changes = np.flatnonzero(np.logical_or.reduce([key[1:] != key[:-1] for key in keys])) + 1
    return [values[start:stop] for start, stop in pairwise([0, *changes.tolist(), len(values)]) if stop > start]


@kernel
def _group_by_page(rows: Array, page_starts: Array) -> tuple[Array, Array, Array]:
    """The ascending numbers of the rows' pages, how many of the rows each holds, and each row's place among them."""
    page_of_slot = np.empty(len(rows), np.int64)
    tally = np.zeros(len(page_starts), np.int32)
    n_pages = 0
    for slot in range(len(rows)):
        number = 0
        size = len(page_starts)
        while size > 1:  # A search with no branch to mispredict.
            half = size // 2
            number += half * (page_starts[number + half] <= rows[slot])
            size -= half
        n_pages += tally[number] == 0
        page_of_slot[slot] = number
        tally[number] += 1
    numbers = np.empty(n_pages, np.int64)
    counts = np.empty(n_pages, np.int64)
    place = 0
    for number in range(len(tally)):
        if tally[number]:
            numbers[place], counts[place], tally[number] = number, tally[number], place
            place += 1
    for slot in range(len(rows)):
        page_of_slot[slot] = tally[page_of_slot[slot]]
    return numbers, counts, page_of_slot


@kernel
def _in_pages(
    rows: Array, page_of_slot: Array, numbers: Array, addresses: Array, page_starts: Array
) -> tuple[Array, Array, Array, Array]:
    """The first four arguments of `locate`, for every slot."""
    slots = np.empty(len(rows), np.int64)
    pages = np.empty(len(rows), np.int64)
    places = np.empty(len(rows), np.int64)
    lengths = np.empty(len(rows), np.int64)
    for slot in range(len(rows)):
        number = numbers[page_of_slot[slot]]
        slots[slot], pages[slot] = slot, addresses[page_of_slot[slot]]
        places[slot], lengths[slot] = rows[slot] - page_starts[number], page_starts[number + 1] - page_starts[number]
    return slots, pages, places, lengths


@kernel
def _distinct(ascending: Array) -> tuple[Array, Array]:
    """The distinct values, and each value's place among them."""
    distinct = np.empty(len(ascending), np.int64)
    places = np.empty(len(ascending), np.int64)
    n = 0
    for i in range(len(ascending)):
        n += i == 0 or ascending[i] != ascending[i - 1]
        distinct[n - 1] = ascending[i]
        places[i] = n - 1
    return distinct[:n], places
