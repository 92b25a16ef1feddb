"""An external sort of a matrix's entries by row. Sorted runs wait in scratch, in about 2 bytes an entry for counts.

A run is cut into blocks that decode alone. An entry is the step from the last column, with a bit that says whether
the row changes; then any step from the last row; then a small count in one byte, or a mark and the value's own bytes.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from cellfeed_proto.native import Array, copy, kernel, start_of
from cellfeed_server.sources.base import CsrRows, offsets_of
from cellfeed_server.sources.matrices.scratch import GrowingScratch
from cellfeed_server.sources.matrices.sparse import check_row_lengths, from_entries

_BLOCK = 1024  # Entries.
_LONGEST_ENTRY = 24  # Bytes.
_OTHER_VALUE = 255
_PLACE = np.dtype([("first_row", np.int64), ("last_row", np.int64), ("start", np.int64), ("stop", np.int64)])


class SortedRuns:
    """Each of `runs` has all of the rows, and some of their entries."""

    def __init__(self, shape: tuple[int, int], dtype: np.dtype[Any], runs: Iterable[CsrRows]) -> None:
        self._dtype = dtype
        self._scratch = GrowingScratch()
        self._offsets = np.zeros(shape[0] + 1, np.int64)
        blocks = []
        for run in runs:
            self._offsets += run.indptr
            check_row_lengths(self._offsets, shape[1])
            blocks.append(self._write(run))
        self._blocks = np.concatenate(blocks)
        self._n_runs = len(blocks)

    def _write(self, run: CsrRows) -> Array:
        blocks = np.empty(-(-len(run.data) // _BLOCK), _PLACE)
        out = np.empty(_LONGEST_ENTRY * len(run.data), np.uint8)
        size = _encode(run.indptr, run.indices, run.data.astype(self._dtype, copy=False), blocks, out)
        start = self._scratch.append(out[:size])
        blocks["start"] += start
        blocks["stop"] += start
        return blocks

    def bands(self, entries: int) -> Iterator[CsrRows]:
        """Every row in order, with about so many entries at a time."""
        # Each run has a block that straddles a band's edge and is decoded twice. Bands must outweigh those.
        step = max(entries, self._n_runs * _BLOCK)
        cuts = np.searchsorted(self._offsets, np.arange(step, self._offsets[-1], step))
        for start, stop in pairwise(np.unique([0, *cuts, len(self._offsets) - 1]).tolist()):
            yield self.read(np.arange(start, stop))

    def read(self, rows: Array) -> CsrRows:
        """Ascending, distinct rows. Each one's entries keep the order in which they came."""
        low, high = int(rows[0]), int(rows[-1])
        blocks = self._blocks[(self._blocks["first_row"] <= high) & (self._blocks["last_row"] >= low)]
        blocks = blocks[np.searchsorted(rows, blocks["first_row"]) < np.searchsorted(rows, blocks["last_row"], "right")]
        places = np.full(high - low + 1, -1, np.int64)
        places[rows - low] = np.arange(len(rows))
        room = int((self._offsets[rows + 1] - self._offsets[rows]).sum()) + 1
        found = np.empty(room, np.int64), np.empty(room, np.int32), np.empty(room, self._dtype)
        data = self._scratch.read(blocks["start"], blocks["stop"])
        edges = offsets_of(blocks["stop"] - blocks["start"])
        _decode(data, edges, blocks["first_row"] - low, places, *found)
        return from_entries(len(rows), *(part[:-1] for part in found))


@kernel
def _put_number(number: int, out: Array, place: int) -> int:
    while number >= 0x80:
        out[place] = number & 0x7F | 0x80
        number = number >> 7
        place = place + 1
    out[place] = number
    return place + 1


@kernel
def _get_number(data: Array, place: int) -> tuple[int, int]:
    number = shift = 0
    while True:
        byte = int(np.int64(data[place]))
        place = place + 1
        number = number | (byte & 0x7F) << shift
        shift = shift + 7
        if byte < 0x80:
            return number, place


@kernel
def _encode(indptr: Array, columns: Array, values: Array, blocks: Array, out: Array) -> int:
    place = last_row = last_column = 0
    for row in range(len(indptr) - 1):
        for i in range(indptr[row], indptr[row + 1]):
            block = blocks[i // _BLOCK]
            if i % _BLOCK == 0:
                block["first_row"] = row
                block["start"] = place
                last_row = row
                last_column = 0
            step = np.int64(columns[i]) - last_column
            place = _put_number(((step << 1) ^ (step >> 63)) << 1 | (row != last_row), out, place)
            if row != last_row:
                place = _put_number(row - last_row, out, place)
            if 0 <= values[i] < _OTHER_VALUE and values[i] == np.int64(values[i]):
                out[place] = np.int64(values[i])
                place = place + 1
            else:
                out[place] = _OTHER_VALUE
                copy(start_of(out) + place + 1, start_of(values) + i * values.itemsize, values.itemsize)
                place += 1 + values.itemsize
            block["last_row"], block["stop"], last_row, last_column = row, place, row, int(np.int64(columns[i]))
    return place


@kernel
def _decode(
    data: Array, edges: Array, first_rows: Array, places: Array, rows: Array, columns: Array, values: Array
) -> None:
    """Keeps the entries whose row has a place that is not -1. The results have room for one more."""
    kept = 0
    for block in range(len(first_rows)):
        place = edges[block]
        row = first_rows[block]
        column = 0
        while place < edges[block + 1]:
            code, place = _get_number(data, place)
            column += (code >> 2) ^ -(code >> 1 & 1)
            if code & 1:
                step, place = _get_number(data, place)
                row += step
            if data[place] == _OTHER_VALUE:
                copy(start_of(values) + kept * values.itemsize, start_of(data) + place + 1, values.itemsize)
                place += values.itemsize
            else:
                values[kept] = data[place]
            place += 1
            if 0 <= row < len(places) and places[row] >= 0:
                rows[kept] = places[row]
                columns[kept] = column
                kept += 1
