"""A page: a run of records, one for each row, in one buffer; and the memory that such buffers come from."""

import mmap
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from cellfeed_proto.native import Array, address, at, copy, kernel, start_of
from cellfeed_server.store.budget import Grant
from cellfeed_server.store.records import Records

_NO_TOTALS = np.empty(0)
_REGION_BYTES = 64 << 20
_SMALL = 16 * mmap.PAGESIZE  # Below this, rounding to the system's pages would waste too much.


class Page:
    """The buffer holds `n + 1` int64 offsets, counted from its own start, `n` float64 totals if the records have
    them, and then the records. It never changes.
    """

    __slots__ = ("address", "buffer", "grant", "n_rows")

    def __init__(self, buffer: Array, n_rows: int) -> None:
        self.buffer = buffer
        self.address = address(buffer)
        self.n_rows = n_rows
        self.grant: Grant | None = None

    def records(self) -> Records:
        offsets = np.ndarray(self.n_rows + 1, np.int64, self.buffer)
        totals = self.buffer[offsets.nbytes : offsets[0]].view(np.float64)
        return Records(offsets, self.buffer, totals if len(totals) else None)


def pages_of(records: Records, spans: list[tuple[int, int]], allocate: Callable[[int], Array]) -> list[Page]:
    """A page for the records from each start to its stop. One kernel call fills them all."""
    offsets = records.offsets
    totals = _NO_TOTALS if records.totals is None else records.totals
    words = 2 if len(totals) else 1  # For each record.
    pages = []
    places = []
    for start, stop in spans:
        size = 8 * (words * (stop - start) + 1) + offsets.item(stop) - offsets.item(start)
        pages.append(Page(allocate(size), stop - start))
        places.append((start, stop, pages[-1].address))
    _lay_out(offsets, totals, records.data, np.array(places, np.int64).reshape(-1, 3))
    return pages


@kernel
def _lay_out(offsets: Array, totals: Array, data: Array, places: Array) -> None:
    for page in range(len(places)):
        first = places[page, 0]
        n = places[page, 1] - first
        target = places[page, 2]
        totals_size = 8 * n if len(totals) else 0
        head = 8 * (n + 1) + totals_size
        for i in range(n + 1):
            at(target, np.int64)[i] = offsets[first + i] - offsets[first] + head
        copy(target + 8 * (n + 1), start_of(totals) + 8 * first, totals_size)
        copy(target + head, start_of(data) + offsets[first], offsets[first + n] - offsets[first])


@kernel
def locate(
    slots: Array, pages: Array, places: Array, lengths: Array, addresses: Array, sizes: Array, totals: Array
) -> None:
    """Slot `slots[i]` is record `places[i]` of the page at address `pages[i]`, which has `lengths[i]` records.

    Fills in its address and size, and its total unless `totals` is empty. A page at 0 is passed over.
    """
    for i in range(len(slots)):
        if pages[i]:
            slot = slots[i]
            offsets = at(pages[i], np.int64)
            place = places[i]
            addresses[slot], sizes[slot] = pages[i] + offsets[place], offsets[place + 1] - offsets[place]
            if len(totals):
                totals[slot] = at(pages[i], np.float64)[lengths[i] + 1 + place]


class Arena(threading.local):
    """Hands out consecutive stretches of large regions, and never the same one twice.

    A dropped buffer's memory goes straight back to the system, so the gaps cost only addresses and need no free list.
    Each thread has its own region: two that touch a new huge page at once each clear one, and one is thrown away.
    """

    def __init__(self) -> None:
        self._region: mmap.mmap | None = None
        self._used = 0

    def allocate(self, size: int) -> Array:
        if size < _SMALL:
            return np.empty(size, np.uint8)
        rounded = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        if self._region is None or self._used + rounded > len(self._region):
            self._region = mmap.mmap(-1, max(rounded, _REGION_BYTES), mmap.MAP_PRIVATE)
            self._used = 0
            _advise(self._region, "MADV_HUGEPAGE")
        region = self._region
        start = self._used
        self._used += rounded
        buffer = np.frombuffer(region, np.uint8, size, start)
        weakref.finalize(buffer, _give_back, region, start, rounded).atexit = False
        return buffer


def _give_back(region: mmap.mmap, start: int, size: int) -> None:
    _advise(region, "MADV_NOHUGEPAGE")  # Or the system would fill the gap again to make a huge page.
    _advise(region, "MADV_DONTNEED", start, size)


def _advise(region: mmap.mmap, advice: str, *extent: int) -> None:
    with suppress(AttributeError, OSError):  # Not every system has huge pages.
        region.madvise(getattr(mmap, advice), *extent)
