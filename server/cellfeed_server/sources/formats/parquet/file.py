"""A Parquet file's row groups, by local path or URL. Nothing stays open between reads."""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cellfeed_proto.errors import DataError, Error, one_line
from cellfeed_proto.native import Array
from cellfeed_server.sources.base import offsets_of
from cellfeed_server.sources.storage.ranged import RangeCursor, RangedFile

MAGIC = b"PAR1"
_KEPT_FOOTERS = 64  # Those of all of an atlas's files would take a gigabyte.
_FETCHED_BYTES = 16 << 20  # Of several row groups at once.


class RowGroups:
    def __init__(self, file: RangedFile) -> None:
        self.file = file
        footer = _footer(file)
        self.starts = offsets_of(np.array([footer.row_group(n).num_rows for n in range(footer.num_row_groups)]))
        self.n_rows = int(self.starts[-1])
        if self.n_rows != footer.num_rows or (np.diff(self.starts) < 0).any():
            raise wrong_row_count()

    def schema(self) -> pa.Schema:
        return _footer(self.file).schema.to_arrow_schema()

    def groups_of(self, rows: Array) -> Array:
        return np.unique(np.searchsorted(self.starts, rows, "right") - 1)

    def chunks(self, name: str, groups: Array | None = None) -> list[Any]:
        """What the footer says of a column that holds plain values or lists of them, in each group."""
        footer = _footer(self.file)
        leaf = next(number for number, column in enumerate(footer.schema) if _belongs(column, name))
        numbers = range(footer.num_row_groups) if groups is None else groups.tolist()
        return [footer.row_group(number).column(leaf) for number in numbers]

    def batches(self, names: list[str], groups: Array, rows: int, buffer: int = 0) -> Iterator[pa.RecordBatch]:
        """Some columns of some groups, up to `rows` at a time.

        With a `buffer`, that many bytes of a column are fetched at a time. Without, a few whole groups are.
        """
        extents = np.array([[_extent(chunk) for chunk in self.chunks(name, groups)] for name in names], np.int64)
        fetch = np.cumsum((extents[..., 1] - extents[..., 0]).sum(0)) // _FETCHED_BYTES
        for part in np.split(np.arange(len(groups)), np.flatnonzero(np.diff(fetch)) + 1):
            cursor = _Fetched(self.file, [] if buffer else sorted(extents[:, part].reshape(-1, 2).tolist()))
            wanted, found = groups[part], 0
            with _decoding():
                reader = pq.ParquetFile(
                    cursor, metadata=_footer(self.file), buffer_size=buffer, pre_buffer=False,
                    page_checksum_verification=True,
                )  # fmt: skip
                for batch in reader.iter_batches(rows, wanted.tolist(), names, use_threads=False):
                    found += len(batch)
                    yield batch
            if found != (self.starts[wanted + 1] - self.starts[wanted]).sum():
                raise wrong_row_count()


def wrong_row_count() -> DataError:
    return DataError("its row groups do not hold the rows that its footer counts; it is corrupt, so write it again")


def _belongs(leaf: Any, name: str) -> bool:
    return bool(leaf.path.startswith(f"{name}.") if leaf.max_repetition_level else leaf.path == name)


def _extent(chunk: Any) -> tuple[int, int]:
    start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset or 1 << 62)
    return start, start + chunk.total_compressed_size


@lru_cache(_KEPT_FOOTERS)
def _footer(file: RangedFile) -> Any:
    try:
        with _decoding():
            return pq.read_metadata(_Fetched(file, []))
    except _Undecodable:
        _require_whole(file.read(0, 64), file.read(max(file.size - len(MAGIC), 0), file.size))
        raise


def _require_whole(head: bytes, tail: bytes) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise DataError("it is a Git LFS pointer, not a Parquet file; fetch the data with git lfs pull")
    if not head.startswith(MAGIC):
        raise DataError(f"it is {'not' if head else 'empty, not'} a Parquet file; copy or write it again")
    if not tail.endswith(MAGIC):
        raise DataError("it is cut short: the Parquet footer is missing; copy or write it again")


class _Undecodable(DataError):
    pass


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except (Error, MemoryError):
        raise
    except (pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None):  # The system's, and not Arrow's.
            raise
        raise _Undecodable(f"its Parquet data is corrupt ({one_line(error)}); copy or write it again") from None


class _Fetched(RangeCursor):
    """Arrow asks a Python file for one range at a time, so those that it will want are fetched together first."""

    def __init__(self, file: RangedFile, extents: list[list[int]]) -> None:
        super().__init__(file)
        self._starts, stops = [start for start, _ in extents], [stop for _, stop in extents]
        self._parts = file.read_ranges(self._starts, stops) if extents else []

    def read(self, size: int = -1) -> Any:
        """Arrow takes any buffer for bytes, which spares two copies."""
        return self.read_buffer(self._file.size if size < 0 else size)

    def read_buffer(self, size: int) -> pa.Buffer:
        start, stop = (min(self._position + offset, self._file.size) for offset in (0, size))
        self._position, number = stop, bisect_right(self._starts, start) - 1
        if number >= 0 and stop - self._starts[number] <= len(self._parts[number]):
            return pa.py_buffer(self._parts[number][start - self._starts[number] : stop - self._starts[number]])
        return pa.py_buffer(self._file.read_joined([start], [stop]))
