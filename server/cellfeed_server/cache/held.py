"""Rows that are ready to be copied out, wherever each one waits."""

from collections.abc import Callable

import numpy as np

from cellfeed_proto.native import Array, address, at, copy, kernel
from cellfeed_server.cache.disk import Disk
from cellfeed_server.cache.packing import Records
from cellfeed_server.cache.page import Page
from cellfeed_server.cache.track import Tally, Track
from cellfeed_server.sources.base import offsets_of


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

    def gather(self, slots: Array) -> Records:
        offsets = offsets_of(self.sizes[slots])
        data = np.empty(offsets[-1], np.uint8)
        sources = self.addresses[slots]
        _gather(sources, offsets, data)
        if self.entries is not None and self._disk is not None and not sources.all():
            places = np.flatnonzero(sources == 0)
            places = places[np.argsort(self.rows[slots[places]])]
            wanted, targets = slots[places], address(data) + offsets[places]
            if not self._disk.read_into(self.track, self.rows[wanted], self.entries[wanted], targets).all():
                raise Damaged
        return Records(offsets, data)


@kernel
def _locate(rows: Array, pages: Array, starts: Array, bases: Array, addresses: Array, sizes: Array) -> None:
    for i in range(len(rows)):
        if pages[i] >= 0:
            offsets, row = at(bases[pages[i]], np.int64), rows[i] - starts[pages[i]]
            addresses[i], sizes[i] = bases[pages[i]] + offsets[row], offsets[row + 1] - offsets[row]


@kernel
def _gather(sources: Array, offsets: Array, data: Array) -> None:
    for i in range(len(sources)):
        if sources[i]:
            copy(np.int64(data.ctypes.data) + offsets[i], sources[i], offsets[i + 1] - offsets[i])
