"""A few of a layer's genes as a track of their own, so that the caches hold only those.

A record is the cut row, packed, and then the whole row's total as a float64, which `Normalize` divides by.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any
from weakref import WeakSet

import numpy as np

from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array, at, copy, kernel, start_of
from cellfeed_server.store import packing
from cellfeed_server.store.records import Records
from cellfeed_server.store.store import Store
from cellfeed_server.store.track import Segment, Track

_MOST_SHARE = 1 / 2  # Of the layer's genes. A larger subset saves too little to be worth a cache of its own.
_TOTAL_BYTES = 8
_MEASURED_ROWS = 64


def is_worth_caching(cut: Array) -> bool:
    return int(np.count_nonzero(cut >= 0)) <= _MOST_SHARE * len(cut)


class GeneSubset:
    """`cut` gives each of the whole track's columns its place among `width`, or -1.

    `siblings` holds the tracks of all the layer's subsets. `file_name` takes a segment's number and its content.
    """

    def __init__(
        self, store: Store, whole: Track, cut: Array, width: int, dtype: Any, siblings: WeakSet[Track],
        file_name: Callable[..., str],
    ) -> None:  # fmt: skip
        content, share = digest(cut, str(width)), np.count_nonzero(cut >= 0) / len(cut)

        def read(first_row: int, rows: Array) -> Records:
            # Whole rows are cached too only if other jobs are about to need them.
            is_shared = whole.users > 0 or sum(track.users > 0 for track in list(siblings)) > 1
            records = store.read_through(whole, rows + first_row, admit=is_shared)
            return _with_totals(packing.recut(records, cut, width, dtype), records.totals)

        def segment(number: int, own: Segment) -> Segment:
            """It keeps the whole rows' pages, which also decide each row's replica."""
            return replace(
                own,
                read=own.read and partial(read, int(whole.segment_starts[number])),
                file=own.file and file_name(number, "genes", own.file, content),
                row_bytes=own.row_bytes * share + _TOTAL_BYTES,
                prepare=cache(partial(_prepare_unless_cached, store, whole, number)),
            )

        self.track = Track([segment(number, own) for number, own in enumerate(whole.segments)], whole.tally)
        self.nbytes = cut.nbytes + self.track.table_bytes
        self._disk, self._measured = store.disk, False
        siblings.add(self.track)

    def measure(self, row: int) -> None:
        """Corrects the estimate of size from the rows at `row`. Chosen genes are often far commoner than the rest."""
        track, number = self.track, int(np.searchsorted(self.track.segment_starts, row, "right")) - 1
        if self._measured or track.segments[number].read is None:
            return
        rows = np.arange(row, min(row + _MEASURED_ROWS, track.segment_starts[number + 1]))
        if self._disk is not None and (records := self._disk.read(track, rows)) is not None:
            track.note_size(number, records)
        else:
            track.read(number, rows)
        self._measured = True


def _prepare_unless_cached(store: Store, whole: Track, number: int) -> None:
    rows = np.arange(*whole.segment_starts[number : number + 2])
    if store.cached(whole, rows) < len(rows):
        whole.segments[number].prepare()


def _with_totals(records: Records, totals: Array | None) -> Records:
    assert totals is not None
    offsets = records.offsets + _TOTAL_BYTES * np.arange(len(records.offsets))
    data = np.empty(offsets[-1], np.uint8)
    _append_totals(records.offsets, records.data, totals, data)
    return Records(offsets, data)


def rows_in(records: Records) -> Records:
    """The packed rows, without their totals."""
    offsets, data = np.empty_like(records.offsets), np.empty_like(records.data)
    return Records(offsets, data[: _drop_totals(records.offsets, records.data, offsets, data)])


def totals_in(records: Records) -> Array:
    totals = np.empty(len(records.offsets) - 1)
    _take_totals(records.offsets, records.data, totals)
    return totals


@kernel
def _append_totals(offsets: Array, data: Array, totals: Array, out: Array) -> None:
    for row in range(len(totals)):
        target, size = start_of(out) + offsets[row] + _TOTAL_BYTES * row, offsets[row + 1] - offsets[row]
        copy(target, start_of(data) + offsets[row], size)
        at(target + size, np.float64)[0] = totals[row]


@kernel
def _drop_totals(offsets: Array, data: Array, out_offsets: Array, out: Array) -> int:
    out_offsets[0] = 0
    for row in range(len(offsets) - 1):
        size = offsets[row + 1] - offsets[row] - _TOTAL_BYTES
        copy(start_of(out) + out_offsets[row], start_of(data) + offsets[row], size)
        out_offsets[row + 1] = out_offsets[row] + size
    return out_offsets[-1]


@kernel
def _take_totals(offsets: Array, data: Array, totals: Array) -> None:
    for row in range(len(totals)):
        totals[row] = at(start_of(data) + offsets[row + 1] - _TOTAL_BYTES, np.float64)[0]
