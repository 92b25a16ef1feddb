"""Rows that are ready to be copied out, wherever each one waits."""

from collections.abc import Callable

import numpy as np

from cellfeed_proto.lanes import prefetch
from cellfeed_proto.native import Array, address, at, copy, kernel
from cellfeed_server.store.disk import Disk
from cellfeed_server.store.packing import Records
from cellfeed_server.store.page import Page
from cellfeed_server.store.track import Tally, Track


class Damaged(Exception):
    """A row in the disk cache is not what was written. Hold the rows again, with more care."""


class Held:
    """Slot i holds `rows[i]`. The rows stay valid until `release`; any number of threads may gather."""

    def __init__(self, track: Track, rows: Array, disk: Disk | None) -> None:
        self.track, self.rows, self._disk = track, rows, disk
        self.addresses = np.zeros(len(rows), np.int64)  # 0 for rows on disk.
        self.sizes = np.zeros(len(rows), np.int64)
        self.entries: Array | None = None  # For rows on disk.
        self.own_pages: list[Page] = []
        self.own_bytes = 0  # Reserved for rows that the cache had no room for.
        self.tally = Tally()
        self.release: Callable[[], None] = lambda: None

    def locate(self, pages: Array) -> None:
        """Finds the rows whose pages are in RAM and pinned. `pages` is -1 for the others."""
        _locate(self.rows, pages, self.track.page_starts, self.track.addresses, self.addresses, self.sizes)

    def fitting(self, slots: Array, size: int) -> int:
        """How many of the first slots fit in `size` bytes; at least one."""
        return _fitting(self.sizes, slots, size)

    def gather(self, slots: Array) -> Records:
        records = self.room_for(slots)
        self.copy_to(slots, records.offsets, address(records.data))
        return records

    def room_for(self, slots: Array) -> Records:
        """Records of the right sizes, not yet written."""
        offsets = np.empty(len(slots) + 1, np.int64)
        return Records(offsets, np.empty(_lay_out(self.sizes, slots, offsets), np.uint8))

    def copy_to(self, slots: Array, offsets: Array, target: int) -> None:
        if _gather(self.addresses, slots, offsets, target) and self.entries is not None and self._disk is not None:
            places = np.flatnonzero(self.addresses[slots] == 0)
            places = places[np.argsort(self.rows[slots[places]])]
            wanted, targets = slots[places], target + offsets[places]
            if not self._disk.read_into(self.track, self.rows[wanted], self.entries[wanted], targets).all():
                raise Damaged


@kernel
def _locate(rows: Array, pages: Array, starts: Array, bases: Array, addresses: Array, sizes: Array) -> None:
    for i in range(len(rows)):
        if pages[i] >= 0:
            offsets, row = at(bases[pages[i]], np.int64), rows[i] - starts[pages[i]]
            addresses[i], sizes[i] = bases[pages[i]] + offsets[row], offsets[row + 1] - offsets[row]


@kernel
def _fitting(sizes: Array, slots: Array, room: int) -> int:
    for i in range(len(slots)):
        room -= sizes[slots[i]]
        if room < 0:
            return max(i, 1)
    return len(slots)


@kernel
def _lay_out(sizes: Array, slots: Array, offsets: Array) -> int:
    offsets[0] = 0
    for i in range(len(slots)):
        offsets[i + 1] = offsets[i] + sizes[slots[i]]
    return offsets[-1]


@kernel
def _gather(addresses: Array, slots: Array, offsets: Array, target: int) -> bool:
    """Copies the rows that are in RAM. True if any is not."""
    absent = False
    for i in range(len(slots)):
        if i + 1 < len(slots) and addresses[slots[i + 1]]:
            prefetch(addresses[slots[i + 1]], offsets[i + 2] - offsets[i + 1])
        if addresses[slots[i]]:
            copy(target + offsets[i], addresses[slots[i]], offsets[i + 1] - offsets[i])
        else:
            absent = True
    return absent
