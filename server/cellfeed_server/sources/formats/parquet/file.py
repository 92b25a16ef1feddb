"""A Parquet file's row groups, by local path or URL, and which of its columns hold what.

Nothing stays open between reads. The columns are those that an atlas publishes, or those that the options name.
"""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cellfeed_proto import limits
from cellfeed_proto.errors import DataError, Error, nearest, one_line, some
from cellfeed_proto.native import Array
from cellfeed_server import helpers
from cellfeed_server.config.options import SourceOptions
from cellfeed_server.sources.base import offsets_of
from cellfeed_server.sources.formats.parquet import trial
from cellfeed_server.sources.storage.ranged import RangeCursor, RangedFile

MAGIC = b"PAR1"
_KEPT_FOOTERS = 64  # Those of all of an atlas's files would take a gigabyte.
_FETCHED_BYTES = 16 << 20  # Of several row groups at once.
_PANDAS_INDEX = "__index_level_0__"
_USUAL_FOOTER_BYTES = 64 << 10
_TRIED: WeakSet[RangedFile] = WeakSet()  # Those whose footers a helper has survived.


class RowGroups:
    def __init__(self, file: RangedFile) -> None:
        self.file = file
        footer = _footer(file)
        self.starts = offsets_of(np.array([footer.row_group(n).num_rows for n in range(footer.num_row_groups)]))
        self.n_rows = int(self.starts[-1])
        if self.n_rows != footer.num_rows or (np.diff(self.starts) < 0).any():
            raise wrong_row_count()
        limits.within_reason("rows", self.n_rows, file.size)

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
        texts = [field.name for field in map(self.schema().field, names) if is_text(plain_type(field.type))]
        for name in texts:
            self._require_little_text(name, sum(chunk.total_uncompressed_size for chunk in self.chunks(name, groups)))
        fetch = np.cumsum((extents[..., 1] - extents[..., 0]).sum(0)) // _FETCHED_BYTES
        for part in np.split(np.arange(len(groups)), np.flatnonzero(np.diff(fetch)) + 1):
            cursor = _Fetched(self.file, [] if buffer else sorted(extents[:, part].reshape(-1, 2).tolist()))
            wanted = groups[part]
            found = 0
            with _decoding():
                reader = pq.ParquetFile(
                    cursor,
                    metadata=_footer(self.file),
                    read_dictionary=texts,  # So that their size is known before they are spelled out.
                    buffer_size=buffer,
                    pre_buffer=False,
                    page_checksum_verification=True,
                )
                for batch in reader.iter_batches(rows, wanted.tolist(), names, use_threads=False):
                    found += len(batch)
                    _require_utf8(batch)
                    for name in texts:
                        lengths = pc.binary_length(batch[name].dictionary).take(batch[name].indices)
                        self._require_little_text(name, pc.sum(lengths).as_py() or 0)
                    yield batch
            if found != (self.starts[wanted + 1] - self.starts[wanted]).sum():
                raise wrong_row_count()

    def _require_little_text(self, name: str, size: int) -> None:
        limits.within_reason(f"bytes of text in {name!r}", size, self.file.size)


def _require_utf8(batch: pa.RecordBatch) -> None:
    """Arrow takes a file's word for it."""
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if is_text(plain_type(column.type.value_type if is_list(column.type) else column.type)):
            try:
                column.validate(full=True)
            except pa.ArrowInvalid:
                raise DataError(f"its column {name!r} has text that is not UTF-8; write it again") from None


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
        tail = _tail(file)
        if file not in _TRIED:
            helpers.FOR_FILES.call(helpers.Errand("Parquet", (file.path, file.stamp)), trial.look_at_footer, tail)
            _TRIED.add(file)
        with _decoding():
            return pq.read_metadata(pa.BufferReader(tail))
    except _Undecodable:
        _require_whole(file.read(0, 64), file.read(max(file.size - len(MAGIC), 0), file.size))
        raise


def _tail(file: RangedFile) -> bytes:
    """The end of the file, with all of its footer."""
    tail = file.read(max(file.size - _USUAL_FOOTER_BYTES, 0), file.size)
    size = int.from_bytes(tail[-8:-4], "little") + 8 + len(MAGIC)
    if tail.endswith(MAGIC) and len(tail) < size <= file.size:
        return file.read(file.size - size, file.size - len(tail)) + tail
    return tail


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
        self._position = stop
        number = bisect_right(self._starts, start) - 1
        if number >= 0 and stop - self._starts[number] <= len(self._parts[number]):
            return pa.py_buffer(self._parts[number][start - self._starts[number] : stop - self._starts[number]])
        return pa.py_buffer(self._file.read_joined([start], [stop]))


class CellColumns(NamedTuple):
    genes: str
    values: str
    names: str | None = None
    marker: int | None = None  # A token that may begin a cell, and is no gene.
    marker_value: int | None = None  # The value that goes with it, where that is known.


_TAHOE = CellColumns("genes", "expressions", "BARCODE_SUB_LIB_ID", marker=1, marker_value=-2)
_X_ATLAS = CellColumns("gene_token_id", "gene_expression", "cell_barcode")
_PUBLISHED = (_TAHOE, _X_ATLAS)


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def plain_type(kind: pa.DataType) -> pa.DataType:
    """Each row group has a dictionary of its own, so those are decoded."""
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return pa.large_string() if is_text(kind) else kind


def _lists(schema: pa.Schema) -> list[str]:
    return [field.name for field in schema if is_list(field.type)]


def find_lists(schema: pa.Schema, options: SourceOptions) -> CellColumns | None:
    """None if the table is no matrix of cells."""
    lists = _lists(schema)
    candidates = [known for known in _PUBLISHED if options.gene_column in (None, known.genes)]
    for known in candidates or [CellColumns(options.gene_column or "", "")]:
        values = options.value_column or known.values
        if known.genes in lists and values in lists:
            # Other values beside an atlas's tokens still have its marker, but perhaps not with the same value.
            return known if values == known.values else known._replace(values=values, marker_value=None)
    return None


def cell_columns(schema: pa.Schema, options: SourceOptions) -> CellColumns:
    if len(set(schema.names)) < len(schema.names):
        raise DataError("two of its columns have the same name; write it again with one of each")
    if (found := find_lists(schema, options)) is None:
        raise DataError(_why_no_lists(schema, options))
    _check_entries(schema, found)
    if options.name_column is not None and options.name_column not in schema.names:
        name = options.name_column
        raise DataError(f"it has no column {name!r} for name_column; {nearest(name, schema.names)}")
    names = next((name for name in (options.name_column, found.names, _PANDAS_INDEX) if name in schema.names), None)
    if names is not None and pa.types.is_nested(schema.field(names).type):
        raise DataError(f"its column {names!r} does not hold one name for each cell; choose another as name_column")
    if options.marker_token not in (None, found.marker):
        marker = options.marker_token if isinstance(options.marker_token, int) else None
        found = found._replace(marker=marker, marker_value=None)
    return found._replace(names=names)


def _why_no_lists(schema: pa.Schema, options: SourceOptions) -> str:
    lists = _lists(schema)
    if not lists:
        return "it is a Parquet table with no lists of genes and values, so no matrix of cells; check the path"
    for option, name in (("gene_column", options.gene_column), ("value_column", options.value_column)):
        if name is not None and name not in lists:
            return f"it has no column of lists {name!r} for {option}; {nearest(name, lists)}"
    expected = " or ".join(f"{known.genes!r} and {known.values!r}" for known in _PUBLISHED)
    return f"its lists are {some(lists)}, not {expected}; name them with the options gene_column and value_column"


def _check_entries(schema: pa.Schema, found: CellColumns) -> None:
    if found.genes == found.values:
        raise DataError(f"gene_column and value_column are both {found.genes!r}; name two columns")
    tokens, values = (schema.field(name).type.value_type for name in (found.genes, found.values))
    if not (pa.types.is_integer(tokens) or is_text(plain_type(tokens))):
        raise DataError(f"its {found.genes!r} lists {tokens}, not whole numbers or text; check gene_column")
    if not (pa.types.is_integer(values) or pa.types.is_floating(values) or pa.types.is_boolean(values)):
        raise DataError(f"its {found.values!r} lists {values}, not numbers; check value_column")
