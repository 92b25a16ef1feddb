"""A modality's matrix, table and arrays, with a row for each cell of the whole MuData.

`rows` gives each of those cells its row in the modality, or -1. No row is given twice.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from cellfeed_proto.native import Array
from cellfeed_server.sources.base import CsrRows, Matrix, SourceTable, Stored, Values, expand_ranges
from cellfeed_server.sources.matrices.row_copy import STEP, CopiedByRow, LooseEntries


class RealignedMatrix(CopiedByRow):
    """Absent cells have empty rows. Neighbouring cells may lie anywhere in the modality, so it is read in one pass."""

    def __init__(self, matrix: Matrix, rows: Array) -> None:
        super().__init__((len(rows), matrix.shape[1]), matrix.dtype)
        self._matrix, self._rows = matrix, rows
        self.stored, self.decode_bytes = matrix.stored, matrix.decode_bytes
        self.storage = f"{matrix.storage}, realigned at first use"

    def sample(self, rows: Array) -> CsrRows:
        if not self._matrix.shape[0]:
            return self._by_row([])
        return self._matrix.sample(np.unique(rows * self._matrix.shape[0] // self.shape[0]))

    def entries(self) -> Iterator[LooseEntries]:
        cell_of = np.full(self._matrix.shape[0], -1, np.int64)
        cell_of[self._rows[self._rows >= 0]] = np.flatnonzero(self._rows >= 0)
        for rows, columns, values in _entries(self._matrix.for_paging(self.shape[1])):
            cells = cell_of[rows]
            kept = cells >= 0
            yield LooseEntries(cells[kept], columns[kept], values[kept])


def _entries(matrix: Matrix) -> Iterator[LooseEntries]:
    if isinstance(matrix, CopiedByRow):
        yield from matrix.entries()
        return
    (n_rows, width), band = matrix.shape, int(matrix.chunk_rows)
    step = max(1, STEP * n_rows // max(matrix.stored or 0, 1) // band) * band
    matrix.prepare()
    for start in range(0, n_rows, step):
        rows = np.arange(start, min(start + step, n_rows))
        indptr, columns, values = matrix.read(rows)
        # A corrupt index stays outside the matrix, and is reported when the rows are packed.
        columns = columns.astype(np.int64).clip(-1, width).astype(np.int32)
        yield LooseEntries(np.repeat(rows, np.diff(indptr)), columns, values)


class RealignedTable(SourceTable):
    """Absent cells have missing values."""

    def __init__(self, table: SourceTable, rows: Array) -> None:
        self.length, self.columns, self._table, self._rows = len(rows), table.columns, table, rows
        self._has_gaps = bool((rows < 0).any())

    def read(self, column: str | None, start: int, stop: int) -> Values:
        rows = self._rows[start:stop]
        last = int(rows.max(initial=-1)) + 1
        first = int(rows.min(initial=last, where=rows >= 0))
        array, nullable = self._table.read(column, first, last)
        return Values(array.take(pa.array(rows - first, mask=rows < 0)), nullable or self._has_gaps)


class RealignedArray(Stored):
    """Only for a modality that has every cell."""

    def __init__(self, array: Stored, rows: Array) -> None:
        self.shape, self.dtype, self._array, self._rows = (len(rows), *array.shape[1:]), array.dtype, array, rows
        self.decode_bytes = array.decode_bytes

    def prepare(self) -> None:
        self._array.prepare()

    def read(self, starts: Array, stops: Array) -> Array:
        rows, places = np.unique(self._rows[expand_ranges(starts, stops)], return_inverse=True)
        return self._array.take(rows.astype(np.int64))[places]
