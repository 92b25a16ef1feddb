"""Matrices over stored arrays: CSR, and entries in any order."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cellfeed_proto import limits
from cellfeed_proto.errors import DataError
from cellfeed_proto.native import Array, kernel
from cellfeed_proto.rowcodec.forms import MAX_WIDTH, carrier
from cellfeed_server.lazy import cached_property
from cellfeed_server.sources.base import (
    CsrRows,
    InFile,
    Matrix,
    Packed,
    Stored,
    UnreadRows,
    expand_ranges,
    offsets_of,
    runs,
)
from cellfeed_server.sources.matrices.scratch import with_small_chunks

_SCAN = 1 << 22


def numeric(dtype: Any, what: str) -> np.dtype[Any]:
    if np.dtype(dtype).kind not in "biuf" or np.dtype(dtype).itemsize > 8:
        raise DataError(f"{what} holds {dtype}, not real numbers; store it as integers or floats")
    return np.dtype(dtype).newbyteorder("=")


def as_carrier(data: Array, dtype: Any) -> Array:
    """`data` in the type that packed rows of `dtype` use, or an error if that would change a value."""
    result = data.astype(carrier(dtype), copy=False)
    if data.dtype.kind in "iu" and data.dtype.itemsize == 8 and result.dtype != data.dtype and data.size:
        limit = 2**53 if result.dtype.kind == "f" else 2**63 - 1
        if max(int(data.max()), -int(data.min())) > limit:
            raise DataError(f"it holds integers too large for {result.dtype}; store them in a type that fits")
    return result


def check_row_lengths(offsets: Array, width: int) -> None:
    if (longest := np.diff(offsets).max(initial=0)) > (most := limits.most_entries_a_cell(width)):
        raise DataError(
            f"it lists {longest:,} entries or more along an axis of {width:,}, past the limit of {most:,}; "
            "sum its repeated entries, and write it again"
        )


def check_compressed(name: str, n_major: int, n_minor: int, indptr: Stored, indices: Stored, data: Stored) -> int:
    """Checks the three arrays of a CSR or CSC matrix, and returns the number of entries."""
    if any(len(array.shape) != 1 for array in (indptr, indices, data)) or indptr.dtype.kind not in "iu":
        raise DataError(f"{name} is not a sparse matrix: it needs 1-D data, indices and whole-number indptr")
    if indices.dtype.kind not in "iu" and indices.shape[0]:
        raise DataError(f"{name}/indices holds {indices.dtype}, not whole numbers; write the file again")
    if indptr.shape[0] != n_major + 1:
        raise DataError(f"{name}/indptr has {indptr.shape[0]:,} entries, not {n_major + 1:,}; write the file again")
    last = 0
    for start in range(0, n_major + 1, _SCAN):
        part = indptr.slice(start, min(start + _SCAN, n_major + 1)).astype(np.int64)
        if (part[0] < last if start else part[0] != 0) or (part[1:] < part[:-1]).any():
            cause = f"has overflowed {indptr.dtype} or is corrupt" if indptr.dtype.itemsize < 8 else "is corrupt"
            raise DataError(f"{name}/indptr {cause}: it does not rise from 0; write it again with int64 offsets")
        if part[-1] <= data.shape[0]:  # Or else it is corrupt, as is said below.
            check_row_lengths(np.append(last, part), n_minor)
        last = int(part[-1])
    if not last == data.shape[0] == indices.shape[0]:
        raise DataError(
            f"{name}/indptr ends at {last:,} but there are {data.shape[0]:,} values and {indices.shape[0]:,} indices: "
            "it has overflowed or is corrupt; write it again with int64 offsets"
        )
    return last


def check_shape(name: str, shape: Any) -> tuple[int, int]:
    if shape is None or len(shape) != 2 or min(shape) < 0 or shape[1] >= MAX_WIDTH:
        raise DataError(f"{name} has shape {shape}, not that of a matrix of cells by genes")
    limits.of_a_source(int(shape[0]), 0)
    return int(shape[0]), int(shape[1])


class CsrMatrix(Matrix):
    aligned = False

    def __init__(self, name: str, shape: Any, indptr: Stored, indices: Stored, data: Stored) -> None:
        self.shape = check_shape(name, shape)
        self.dtype = numeric(data.dtype, name)
        indptr, indices, data = map(with_small_chunks, (indptr, indices, data))
        self._indptr = indptr
        self._indices = indices
        self._data = data
        self.decode_bytes = max(indices.decode_bytes, data.decode_bytes)
        self.stored = check_compressed(name, *self.shape, indptr, indices, data)
        chunk = max(indices.chunk, data.chunk)
        self.chunk_rows = max(1.0, min(chunk * self.shape[0] / max(self.stored, 1), self.shape[0])) if chunk > 1 else 1
        self.fast = indices.fast and data.fast
        self.storage = f"csr, {data.storage}"
        as_stored = indices.dtype.kind == "i" and carrier(self.dtype) == self.dtype
        self.kernel_reads = indices.kernel_reads and data.kernel_reads and as_stored

    def prepare(self) -> None:
        self._indices.prepare()
        self._data.prepare()

    @cached_property
    def _offsets(self) -> Array:
        small = (self.stored or 0) < 1 << 32
        return self._indptr.slice(0, self.shape[0] + 1).astype(np.uint32 if small else np.int64)

    def read(self, rows: Array) -> CsrRows:
        return self._block(rows, self._offsets)

    @cached_property
    def _in_file(self) -> tuple[InFile, InFile] | None:
        if self.kernel_reads and (indices := self._indices.in_file()) and (data := self._data.in_file()):
            return indices, data
        return None

    def read_into(self, pack: Callable[[CsrRows | UnreadRows], Packed], rows: Array) -> Packed:
        if self._in_file is None:
            return pack(self.read(rows))
        indices, data = self._in_file

        def wanted() -> tuple[Array, Array]:
            entries = [self._offsets[edges].astype(np.int64) for edges in runs(rows)]
            starts, stops = np.hstack((indices.byte_ranges(*entries), data.byte_ranges(*entries)))
            return starts, stops

        with data.descriptor(wanted) as descriptor:  # A matrix's arrays are in one file.
            return pack(UnreadRows(rows, self._offsets, indices.layout, data.layout, descriptor, data.meter))

    def row_lengths(self, n_rows: int) -> Array | None:
        return np.diff(self._offsets[: n_rows + 1].astype(np.int64)).clip(0, self.shape[1])

    def sample(self, rows: Array) -> CsrRows:
        # Offsets are kept only for layers that are streamed.
        wanted = np.union1d(rows, rows + 1)
        return self._block(np.searchsorted(wanted, rows), self._indptr.take(wanted))

    def _block(self, rows: Array, offsets: Array) -> CsrRows:
        indptr = offsets_of(offsets[rows + 1].astype(np.int64) - offsets[rows].astype(np.int64))
        starts, stops = (offsets[edges].astype(np.int64) for edges in runs(rows))
        filled = stops > starts
        if not filled.any():
            return CsrRows(indptr, np.empty(0, np.int32), np.empty(0, self.dtype))
        starts, stops = starts[filled], stops[filled]
        return CsrRows(indptr, self._indices.read(starts, stops), self._data.read(starts, stops))


class Densified(Stored):
    """A sparse matrix, read as a dense array."""

    def __init__(self, matrix: Matrix) -> None:
        self.shape = matrix.shape
        self.dtype = matrix.dtype
        self._matrix = matrix
        self.decode_bytes = matrix.decode_bytes

    def prepare(self) -> None:
        self._matrix.prepare()

    def read(self, starts: Array, stops: Array) -> Array:
        rows = expand_ranges(starts, stops)
        block = self._matrix.read(rows)
        if len(block.indices) and not 0 <= block.indices.min() <= block.indices.max() < self.shape[1]:
            raise DataError("a column index lies outside the array; the file is corrupt")
        dense = np.zeros((len(rows), self.shape[1]), self.dtype)
        np.add.at(dense, (np.repeat(np.arange(len(rows)), np.diff(block.indptr)), block.indices), block.data)
        return dense


def from_entries(n_rows: int, rows: Array, columns: Array, data: Array) -> CsrRows:
    """CSR from entries in any order, whose rows are in [0, n_rows). Entries of one row keep their order."""
    indptr = np.zeros(n_rows + 1, np.int64)
    indices = np.empty(len(rows), np.int32)
    values = np.empty_like(data)
    bits = f"u{data.itemsize}"
    if not _group_by_row(rows, columns, np.ascontiguousarray(data).view(bits), indptr, indices, values.view(bits)):
        raise DataError("an entry lies outside the matrix; the data is corrupt")
    return CsrRows(indptr, indices, values)


@kernel
def _group_by_row(rows: Array, columns: Array, data: Array, indptr: Array, indices: Array, values: Array) -> bool:
    for i in range(len(rows)):
        if not (0 <= rows[i] < len(indptr) - 1 and 0 <= columns[i] < MAX_WIDTH):
            return False
        indptr[rows[i] + 1] += 1
    for row in range(1, len(indptr)):
        indptr[row] += indptr[row - 1]
    cursors = indptr[:-1].copy()
    for i in range(len(rows)):
        place = cursors[rows[i]]
        indices[place], values[place] = columns[i], data[i]
        cursors[rows[i]] = place + 1
    return True
