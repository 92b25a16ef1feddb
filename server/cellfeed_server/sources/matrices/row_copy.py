"""Matrices that cannot be read by row where they lie, such as CSC. One pass over their entries sorts them by row."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from cellfeed_proto.errors import DataError
from cellfeed_proto.native import Array
from cellfeed_proto.rowcodec.forms import carrier
from cellfeed_server import owners
from cellfeed_server.sources.base import CsrRows, Matrix, Stored
from cellfeed_server.sources.matrices.scratch import with_small_chunks
from cellfeed_server.sources.matrices.sorted_runs import SortedRuns
from cellfeed_server.sources.matrices.sparse import as_carrier, check_compressed, check_shape, from_entries, numeric

STEP = 1 << 20  # Entries handled at a time, which bounds the memory used.
_ROWS_AN_ENTRY = 4  # Sorting a run walks every row, so runs grow with a matrix that has very many.


class LooseEntries(NamedTuple):
    """In any order. Rows are int64 and columns int32, and both are inside the matrix."""

    rows: Array
    columns: Array
    values: Array


class CopiedByRow(Matrix):
    """Layers are taken by `bands`. `read` is for an obsm array, and keeps the sorted entries in scratch."""

    whole_pass = True
    _copy: SortedRuns | None = None

    def __init__(self, shape: tuple[int, int], dtype: np.dtype[Any]) -> None:
        self.shape = shape
        self.dtype = dtype
        self._work = owners.SharedWork()

    def entries(self) -> Iterator[LooseEntries]:
        """All of the matrix, at most about `STEP` entries at a time."""
        raise NotImplementedError

    def bands(self) -> Iterator[CsrRows]:
        runs = self._runs()
        first, is_all = next(runs)
        if is_all:
            return iter([first])
        return self._sorted(chain([first], (run for run, _ in runs))).bands(STEP)

    def prepare(self) -> None:
        if self._copy is None:
            self._work.run(self._copy_once)

    def _copy_once(self) -> None:
        if self._copy is None:
            with owners.PASSES.take():
                self._copy = self._sorted(run for run, _ in self._runs())

    def read(self, rows: Array) -> CsrRows:
        self.prepare()
        assert self._copy is not None
        return self._copy.read(rows)

    def _sorted(self, runs: Iterable[CsrRows]) -> SortedRuns:
        return SortedRuns(self.shape, carrier(self.dtype), runs)

    def _runs(self) -> Iterator[tuple[CsrRows, bool]]:
        """One or more matrices that add up to this one, each with whether it is the last."""
        parts = list[LooseEntries]()
        count = 0
        size = max(STEP, self.shape[0] // _ROWS_AN_ENTRY)
        for part in self.entries():
            owners.check()
            if parts and count + len(part.rows) > size:
                yield self._by_row(parts), False
                parts = []
                count = 0
            parts.append(part)
            count += len(part.rows)
        yield self._by_row(parts), True

    def _by_row(self, parts: list[LooseEntries]) -> CsrRows:
        if not parts:
            return CsrRows(np.zeros(self.shape[0] + 1, np.int64), np.empty(0, np.int32), np.empty(0, self.dtype))
        rows, columns, values = parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))
        return from_entries(self.shape[0], rows, columns, as_carrier(values, self.dtype))


class CscMatrix(CopiedByRow):
    def __init__(self, name: str, shape: Any, indptr: Stored, indices: Stored, data: Stored) -> None:
        super().__init__(check_shape(name, shape), numeric(data.dtype, name))
        self._name = name
        self._indptr = indptr
        self._indices = indices
        self._data = data
        self.decode_bytes = max(indices.decode_bytes, data.decode_bytes)
        self._count = self.stored = check_compressed(name, self.shape[1], self.shape[0], indptr, indices, data)
        self.storage = f"csc (transposed at first use), {data.storage}"

    def sample(self, rows: Array) -> CsrRows:
        """Stretches of the stored entries stand in for rows, which would take a full scan to find."""
        starts = np.unique(rows * self._count // self.shape[0] // 256) * 256
        if not self._count:
            return CsrRows(np.zeros(2, np.int64), np.empty(0, np.int32), np.empty(0, self.dtype))
        stops = np.minimum(starts + 256, self._count)
        data = with_small_chunks(self._data).read(starts, stops)
        columns = with_small_chunks(self._indices).read(starts, stops).astype(np.int64) % self.shape[1]
        return CsrRows(np.arange(len(data) + 1), columns, data)

    def entries(self) -> Iterator[LooseEntries]:
        indices = with_small_chunks(self._indices)
        data = with_small_chunks(self._data)
        indices.prepare()
        data.prepare()
        column_starts = self._indptr.slice(0, self.shape[1] + 1).astype(np.int64)
        chunk = max(indices.chunk, data.chunk)
        step = max(1, STEP // chunk) * chunk
        for start in range(0, self._count, step):
            stop = min(start + step, self._count)
            rows = indices.slice(start, stop)
            if rows.min() < 0 or rows.max() >= self.shape[0]:
                raise DataError(f"{self._name} has a cell index outside its {self.shape[0]:,} cells; it is corrupt")
            columns = np.repeat(np.arange(self.shape[1], dtype=np.int32), np.diff(column_starts.clip(start, stop)))
            yield LooseEntries(rows.astype(np.int64), columns, data.slice(start, stop))
