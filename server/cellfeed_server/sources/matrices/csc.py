"""CSC matrices, transposed in one pass when their rows are first wanted."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from cellfeed_proto.errors import DataError
from cellfeed_proto.native import Array
from cellfeed_server.sources.base import CsrRows, Stored
from cellfeed_server.sources.matrices.large_chunks import with_small_chunks
from cellfeed_server.sources.matrices.row_copy import STEP, CopiedByRow, LooseEntries
from cellfeed_server.sources.matrices.sparse import check_compressed, check_shape, numeric


class CscMatrix(CopiedByRow):
    def __init__(self, name: str, shape: Any, indptr: Stored, indices: Stored, data: Stored) -> None:
        super().__init__(check_shape(name, shape), numeric(data.dtype, name))
        self._name, self._indptr, self._indices, self._data = name, indptr, indices, data
        self.decode_bytes = max(indices.decode_bytes, data.decode_bytes)
        self._count = self.stored = check_compressed(name, self.shape[1], indptr, indices, data)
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
        indices, data = with_small_chunks(self._indices), with_small_chunks(self._data)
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
