"""Matrices that cannot be read by row where they lie. Their entries are sorted by row, once, in a scratch file."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from cellfeed_proto.native import Array
from cellfeed_server.sources.base import CsrRows, Matrix, offsets_of, runs
from cellfeed_server.sources.matrices import from_entries
from cellfeed_server.sources.scratch import COPYING, Scratch

STEP = 1 << 20  # Entries handled at a time, which bounds the memory used.


class LooseEntries(NamedTuple):
    """In any order. Rows are int64, and inside the matrix."""

    rows: Array
    columns: Array
    values: Array


class CopiedByRow(Matrix):
    whole_pass = True

    def __init__(self, shape: tuple[int, int], dtype: np.dtype[Any]) -> None:
        self.shape, self.dtype = shape, dtype
        self._entry = np.dtype([("row", np.int32), ("column", np.int32), ("value", dtype)])
        self._copy: tuple[Scratch, Array] | None = None

    def entries(self) -> Iterator[LooseEntries]:
        """All of the matrix, about `STEP` entries at a time."""
        raise NotImplementedError

    def entry_rows(self) -> Iterator[Array]:
        """Only the rows of `entries`, which may cost less."""
        return (part.rows for part in self.entries())

    def prepare(self) -> None:
        if self._copy is None:
            with COPYING:
                self._copy = self._copy or self._write_copy()

    def read(self, rows: Array) -> CsrRows:
        self.prepare()
        assert self._copy is not None
        scratch, offsets = self._copy
        starts, stops = runs(rows)
        entries = scratch.read(self._entry, offsets[starts], offsets[stops])
        return CsrRows(offsets_of(offsets[rows + 1] - offsets[rows]), entries["column"].copy(), entries["value"].copy())

    def _write_copy(self) -> tuple[Scratch, Array]:
        """Deals the entries into buckets of rows, each small enough to sort in memory, then sorts each in place."""
        counts = np.zeros(self.shape[0], np.int64)
        for rows in self.entry_rows():
            np.add.at(counts, rows, 1)
        offsets = offsets_of(counts)
        edges = np.unique([0, *np.searchsorted(offsets, np.arange(STEP, offsets[-1], STEP)), self.shape[0]])
        scratch = Scratch(int(offsets[-1]) * self._entry.itemsize)
        self._deal(scratch, edges, offsets[edges[:-1]])
        for bucket in range(len(edges) - 1):
            low, high = edges[bucket : bucket + 1], edges[bucket + 1 : bucket + 2]
            entries = scratch.read(self._entry, offsets[low], offsets[high])
            _, entries = _sorted_by(entries["row"] - low.astype(np.int64), int(high[0] - low[0]), entries)
            scratch.write(entries, int(offsets[low[0]]) * self._entry.itemsize)
        return scratch, offsets

    def _deal(self, scratch: Scratch, edges: Array, cursors: Array) -> None:
        """Bucket i holds the rows from `edges[i]` on, and is written from entry `cursors[i]` on."""
        for rows, columns, values in self.entries():
            entries = np.empty(len(rows), self._entry)
            entries["row"], entries["column"], entries["value"] = rows, columns, values
            cuts, entries = _sorted_by(np.searchsorted(edges, rows, "right") - 1, len(cursors), entries)
            for bucket in np.flatnonzero(np.diff(cuts)).tolist():
                scratch.write(entries[cuts[bucket] : cuts[bucket + 1]], int(cursors[bucket]) * entries.itemsize)
            cursors += np.diff(cuts)


def _sorted_by(keys: Array, n_keys: int, entries: Array) -> tuple[Array, Array]:
    order = np.arange(len(keys))
    block = from_entries(n_keys, keys, order, order)
    return block.indptr, entries[block.data]
