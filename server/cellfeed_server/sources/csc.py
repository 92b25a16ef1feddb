"""CSC matrices, transposed once into a scratch file when their rows are first wanted."""

import os
import tempfile
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from cellfeed_proto.errors import DataError, Exhausted
from cellfeed_proto.native import Array, address
from cellfeed_server.posix import read_pieces
from cellfeed_server.sources.base import CsrRows, Matrix, Stored, offsets_of, runs
from cellfeed_server.sources.matrices import check_compressed, check_shape, from_entries, numeric

STEP = 1 << 20  # Entries handled at a time, which bounds the memory used.


class _Scratch:
    """One nameless file for all transposed matrices: one descriptor, and nothing left behind by a crash."""

    _current: "weakref.ref[_Scratch] | None" = None
    lock = threading.Lock()  # Held for a whole transposition, so that only one uses memory at a time.

    def __init__(self) -> None:
        self.descriptor, name = tempfile.mkstemp(prefix="cellfeed-")
        os.unlink(name)
        weakref.finalize(self, os.close, self.descriptor)
        self.size = 0

    def __getstate__(self) -> None:
        raise TypeError("a descriptor means nothing in another process")

    @classmethod
    def shared(cls) -> "_Scratch":
        scratch = (cls._current() if cls._current else None) or cls()
        cls._current = weakref.ref(scratch)
        return scratch

    def write(self, entries: Array, offset: int) -> None:
        try:
            whole = os.pwrite(self.descriptor, entries.view(np.uint8).data, offset) == entries.nbytes
        except OSError:
            whole = False
        if not whole:
            raise Exhausted(f"no room in {tempfile.gettempdir()} to transpose it; set TMPDIR to a larger disk")

    def read(self, dtype: np.dtype[Any], base: int, starts: Array, stops: Array) -> Array:
        places = offsets_of(stops - starts)
        entries, item = np.empty(places[-1], dtype), dtype.itemsize
        targets = address(entries) + places[:-1] * item
        if not read_pieces(self.descriptor, targets, (stops - starts) * item, base + starts * item):
            raise DataError(f"its transposed copy in {tempfile.gettempdir()} cannot be read; restart the server")
        return entries


class CscMatrix(Matrix):
    def __init__(self, name: str, shape: Any, indptr: Stored, indices: Stored, data: Stored) -> None:
        self.shape, self.dtype = check_shape(name, shape), numeric(data.dtype, name)
        self._name, self._indptr, self._indices, self._data = name, indptr, indices, data
        self._count = self.stored = check_compressed(name, self.shape[1], indptr, indices, data)
        self.storage = f"csc (transposed at first use), {data.storage}"
        self._entry = np.dtype([("row", np.int32), ("column", np.int32), ("value", self.dtype)])
        self._copy: tuple[_Scratch, int, Array] | None = None

    def prepare(self) -> None:
        if self._copy is None:
            with _Scratch.lock:
                self._copy = self._copy or self._transpose()

    def read(self, rows: Array) -> CsrRows:
        self.prepare()
        assert self._copy is not None
        scratch, base, offsets = self._copy
        entries = scratch.read(self._entry, base, *(offsets[edges] for edges in runs(rows)))
        return CsrRows(offsets_of(offsets[rows + 1] - offsets[rows]), entries["column"].copy(), entries["value"].copy())

    def sample(self, rows: Array) -> CsrRows:
        """Stretches of the stored entries stand in for rows, which would take a full scan to find."""
        starts = np.unique(rows * self._count // self.shape[0] // 256) * 256
        if not self._count:
            return CsrRows(np.zeros(2, np.int64), np.empty(0, np.int32), np.empty(0, self.dtype))
        data = self._data.read(starts, np.minimum(starts + 256, self._count))
        columns = self._indices.read(starts, np.minimum(starts + 256, self._count)).astype(np.int64) % self.shape[1]
        return CsrRows(np.arange(len(data) + 1), columns, data)

    def _row_numbers(self) -> Iterator[tuple[int, Array]]:
        for start in range(0, self._count, STEP):
            rows = self._indices.slice(start, min(start + STEP, self._count)).astype(np.int64)
            if rows.min() < 0 or rows.max() >= self.shape[0]:
                raise DataError(f"{self._name} has a cell index outside its {self.shape[0]:,} cells; it is corrupt")
            yield start, rows

    def _transpose(self) -> tuple[_Scratch, int, Array]:
        """Deals the entries into bands of rows, each small enough to sort in memory, then sorts each in place."""
        counts = np.zeros(self.shape[0], np.int64)
        for _, rows in self._row_numbers():
            np.add.at(counts, rows, 1)
        offsets = offsets_of(counts)
        edges = np.unique([0, *np.searchsorted(offsets, np.arange(STEP, self._count, STEP)), self.shape[0]])
        scratch, item = _Scratch.shared(), self._entry.itemsize
        base, cursors = scratch.size, offsets[edges[:-1]].copy()
        column_starts = self._indptr.slice(0, self.shape[1] + 1).astype(np.int64)
        for start, rows in self._row_numbers():
            entries = np.empty(len(rows), self._entry)
            entries["row"], entries["value"] = rows, self._data.slice(start, start + len(rows))
            lengths = np.diff(column_starts.clip(start, start + len(rows)))
            entries["column"] = np.repeat(np.arange(self.shape[1], dtype=np.int32), lengths)
            bands, entries = _sorted_by(np.searchsorted(edges, rows, "right") - 1, len(cursors), entries)
            for band in np.flatnonzero(np.diff(bands)).tolist():
                scratch.write(entries[bands[band] : bands[band + 1]], base + int(cursors[band]) * item)
            cursors += np.diff(bands)
        for band in range(len(cursors)):
            low, high = edges[band : band + 1], edges[band + 1 : band + 2]
            entries = scratch.read(self._entry, base, offsets[low], offsets[high])
            _, entries = _sorted_by(entries["row"] - low.astype(np.int64), int(high[0] - low[0]), entries)
            scratch.write(entries, base + int(offsets[low[0]]) * item)
        scratch.size += self._count * item
        return scratch, base, offsets


def _sorted_by(keys: Array, n_keys: int, entries: Array) -> tuple[Array, Array]:
    order = np.arange(len(keys))
    block = from_entries(n_keys, keys, order, order)
    return block.indptr, entries[block.data]
