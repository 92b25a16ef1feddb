"""Rows that are cached for one track, as another may take them in place of reading their source."""

from functools import partial

import numpy as np

from cellfeed_proto.native import Array
from cellfeed_server.store.budget import Budget
from cellfeed_server.store.cache import COPIED, PageTable
from cellfeed_server.store.level import DiskLevel
from cellfeed_server.store.page import locate
from cellfeed_server.store.pinned import PinnedRows
from cellfeed_server.store.policy import Place
from cellfeed_server.store.records import Records
from cellfeed_server.store.track import Lender, Segment, Track


def from_ram(budget: Budget, track: Track, table: PageTable, segment: int) -> Lender:
    first = track.segment_starts[segment]

    def has(rows: Array) -> Array:
        return table.addresses[track.pages_of(rows + first)] != 0

    def read(rows: Array) -> Records | None:
        rows = (rows + first).astype(np.int64)
        pages = track.pages_of(rows)
        starts = track.page_starts[pages]
        lengths = track.page_starts[pages + 1] - starts
        numbers, places, counts = np.unique(pages, return_index=True, return_counts=True)
        pinned = PinnedRows(track, rows, None, with_totals=False)
        with budget.lock:
            addresses = table.addresses[pages]
            pinned.kept.append(table.pages[numbers])
            if not track.users:
                table.last_used[numbers[counts == lengths[places]]] = COPIED
        if not addresses.all():
            return None
        slots = np.arange(len(rows))
        locate(slots, addresses, rows - starts, lengths, pinned.addresses, pinned.sizes, pinned.totals)
        return pinned.gather(slots)

    return Lender(Place.RAM, has, read)


def from_disk(disk: DiskLevel, segment: Segment) -> Lender:
    track = Track([segment])  # The disk cache knows files by track.
    return Lender(Place.DISK, lambda rows: disk.look_up(track, rows)["offset"] != 0, partial(disk.read, track))
