"""Dense matrices, made sparse a tile at a time."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from cellfeed_proto.native import Array, kernel
from cellfeed_proto.rowcodec.forms import carrier
from cellfeed_server.sources.base import TILE_BYTES, CsrRows, Matrix, Stored, Tile, offsets_of
from cellfeed_server.sources.matrices.row_copy import CopiedByRow, LooseEntries
from cellfeed_server.sources.matrices.scratch import band_fits_a_page
from cellfeed_server.sources.matrices.sparse import as_carrier, check_shape, numeric

_PACKED_ENTRY_BYTES = 1.5  # For counts. Other values take more, and so are overcounted.
_LEAST_DENSITY = 1 / 32  # A sample may be emptier than the rest.


class DenseMatrix(Matrix):
    whole_bands = True

    def __init__(self, name: str, array: Stored) -> None:
        self.shape = check_shape(name, array.shape)
        self.dtype = numeric(array.dtype, name)
        self._array = array
        self.stored = self.shape[0] * self.shape[1]
        self.decode_bytes = array.decode_bytes
        self.chunk_rows = max(1, min(array.chunk, self.shape[0]))
        self.fast = array.fast
        self.storage = f"dense, {array.storage}"

    def for_paging(self, row_bytes: float) -> Matrix:
        non_zeros = min(max(row_bytes / _PACKED_ENTRY_BYTES, self.shape[1] * _LEAST_DENSITY), self.shape[1])
        return self if band_fits_a_page(self._array, non_zeros) else _DenseCopy(self)

    def read(self, rows: Array) -> CsrRows:
        counts = np.zeros(len(rows), np.int64)
        parts = list(self.sparse_tiles(rows))
        for row, own_counts, _, _ in parts:
            counts[row : row + len(own_counts)] += own_counts
        indptr = offsets_of(counts)
        out = CsrRows(indptr, np.empty(indptr[-1], np.int32), np.empty(indptr[-1], carrier(self.dtype)))
        cursors = indptr[:-1].copy()
        for row, own_counts, indices, data in parts:
            _append_to_rows(own_counts, indices, data, cursors[row:], out.indices, out.data)
        return out

    def sparse_tiles(self, rows: Array) -> Iterator[tuple[int, Array, Array, Array]]:
        """For each tile: its first place in `rows`, its rows' numbers of non-zeros, and their columns and values."""
        for row, column, values in self._tiles(rows):
            step = max(1, TILE_BYTES // max(1, values[0].nbytes))  # A tile is larger only if it is a single chunk.
            for start in range(0, len(values), step):
                counts, indices, data = self._sparse(values[start : start + step])
                yield row + start, counts, indices + column if column else indices, data

    def _tiles(self, rows: Array) -> Iterator[Tile]:
        chunk = self._array.chunk
        bands_a_tile = TILE_BYTES // max(1, chunk * self.shape[1] * self.dtype.itemsize)
        if chunk > 1 and not bands_a_tile:
            yield from self._array.tiles_of(rows)
            return
        step = max(1, bands_a_tile) * chunk
        cuts = (np.flatnonzero(np.diff(rows // step)) + 1).tolist() if len(rows) > step else []
        for start, stop in pairwise([0, *cuts, len(rows)]):
            yield Tile(start, 0, self._array.take(rows[start:stop]))

    def _sparse(self, dense: Array) -> tuple[Array, Array, Array]:
        dense = np.ascontiguousarray(as_carrier(dense, self.dtype))
        total = np.count_nonzero(dense)
        counts = np.empty(len(dense), np.int64)
        indices = np.empty(total + 1, np.int32)
        data = np.empty(total + 1, dense.dtype)
        _keep_nonzero(dense, counts, indices, data)
        return counts, indices[:total], data[:total]


class _DenseCopy(CopiedByRow):
    """The non-zeros of a dense matrix whose chunks are too tall for a page."""

    def __init__(self, matrix: DenseMatrix) -> None:
        super().__init__(matrix.shape, matrix.dtype)
        self._matrix = matrix

    def entries(self) -> Iterator[LooseEntries]:
        for row, counts, columns, values in self._matrix.sparse_tiles(np.arange(self.shape[0])):
            yield LooseEntries(np.repeat(np.arange(row, row + len(counts)), counts), columns, values)


@kernel
def _keep_nonzero(dense: Array, counts: Array, indices: Array, data: Array) -> None:
    kept = 0
    for row in range(dense.shape[0]):
        before = kept
        for column in range(dense.shape[1]):
            indices[kept], data[kept] = column, dense[row, column]
            kept += dense[row, column] != 0
        counts[row] = kept - before


@kernel
def _append_to_rows(counts: Array, indices: Array, data: Array, cursors: Array, to_indices: Array, to: Array) -> None:
    taken = 0
    for row in range(len(counts)):
        for i in range(counts[row]):
            to_indices[cursors[row] + i], to[cursors[row] + i] = indices[taken + i], data[taken + i]
        taken += counts[row]
        cursors[row] += counts[row]
