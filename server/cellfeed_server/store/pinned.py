"""Rows that are ready to be copied out, wherever each one waits."""

from collections.abc import Callable

import numpy as np

from cellfeed_proto.native import Array, address, brief_kernel, copy, kernel
from cellfeed_proto.rowcodec.lanes import prefetch
from cellfeed_server.store.level import DiskLevel
from cellfeed_server.store.records import Records
from cellfeed_server.store.track import Tally, Track


class Damaged(Exception):
    """A row in the disk cache is not what was written. The caller asks for the rows again, with less trust in it."""


class PinnedRows:
    """Slot i holds `rows[i]`, for as long as this object lives. Any number of threads may gather."""

    def __init__(self, track: Track, rows: Array, disk: DiskLevel | None, with_totals: bool) -> None:
        self.track = track
        self.rows = rows
        self._disk = disk
        self.addresses = np.zeros(len(rows), np.int64)  # 0 for rows on disk.
        self.sizes = np.zeros(len(rows), np.int64)
        self.totals = np.zeros(len(rows) if with_totals else 0)  # Of the rows in RAM.
        self.entries: Array | None = None  # Of the rows on disk, if there are any.
        self.kept: list[object] = []  # The pages that the addresses point into, and their room.
        self.evicted_bytes: Callable[[], int] = int  # Of its pages that have left the cache since.
        self.own_bytes = 0  # Of rows that neither cache holds, and that would have to be read again.
        self.tally = Tally()

    @property
    def needs_bytes_for_totals(self) -> bool:
        """Rows on disk have no stored total, so theirs is known only once they are gathered."""
        return bool(len(self.totals)) and self.entries is not None

    def fitting(self, slots: Array, size: int) -> int:
        """How many of the first slots fit in `size` bytes; at least one."""
        return _fitting(self.sizes, slots, size)

    def gather(self, slots: Array) -> Records:
        records = self.room_for(slots)
        self.copy_to(slots, records.offsets, address(records.data))
        return self.track.with_totals(records._replace(totals=None)) if self.needs_bytes_for_totals else records

    def room_for(self, slots: Array) -> Records:
        """Records of the right sizes, whose bytes are not yet written."""
        offsets = np.empty(len(slots) + 1, np.int64)
        data = np.empty(_lay_out(self.sizes, slots, offsets), np.uint8)
        return Records(offsets, data, self.totals[slots] if len(self.totals) else None)

    def copy_to(self, slots: Array, offsets: Array, target: int) -> None:
        if _copy_from_ram(self.addresses, slots, offsets, target):
            assert self._disk is not None
            assert self.entries is not None
            on_disk = _on_disk(self.addresses, self.rows, self.entries, slots, offsets, target)
            if not self._disk.read_into(self.track, *on_disk).all():
                raise Damaged


@brief_kernel
def _fitting(sizes: Array, slots: Array, room: int) -> int:
    for i in range(len(slots)):
        room -= sizes[slots[i]]
        if room < 0:
            return max(i, 1)
    return len(slots)


@brief_kernel
def _lay_out(sizes: Array, slots: Array, offsets: Array) -> int:
    offsets[0] = 0
    for i in range(len(slots)):
        offsets[i + 1] = offsets[i] + sizes[slots[i]]
    return offsets[-1]


@kernel
def _copy_from_ram(addresses: Array, slots: Array, offsets: Array, target: int) -> bool:
    """True if any row is not in RAM."""
    absent = False
    for i in range(len(slots)):
        if i + 1 < len(slots) and addresses[slots[i + 1]]:
            prefetch(addresses[slots[i + 1]], offsets[i + 2] - offsets[i + 1])
        if addresses[slots[i]]:
            copy(target + offsets[i], addresses[slots[i]], offsets[i + 1] - offsets[i])
        else:
            absent = True
    return absent


@brief_kernel
def _on_disk(
    addresses: Array, rows: Array, entries: Array, slots: Array, offsets: Array, target: int
) -> tuple[Array, Array, Array]:
    """The rows that are not in RAM, in ascending order, with their entries and where each goes."""
    keys = np.empty(len(slots), np.int64)
    count = 0
    for place in range(len(slots)):
        keys[count] = rows[slots[place]] * len(slots) + place
        count += not addresses[slots[place]]
    keys[:count].sort()
    found = np.empty(count, np.int64)
    their_entries = np.empty(count, entries.dtype)
    targets = np.empty(count, np.int64)
    for i in range(count):
        found[i], place = divmod(keys[i], len(slots))
        their_entries[i], targets[i] = entries[slots[place]], target + offsets[place]
    return found, their_entries, targets
