"""A Parquet file of cells as a source, and which of a folder's Parquet files are such."""

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial

import numpy as np
import pyarrow as pa

from cellfeed_proto import limits
from cellfeed_proto.errors import Unavailable, some
from cellfeed_proto.findings import Finding
from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array
from cellfeed_server.config.options import SourceSpec
from cellfeed_server.sources.base import CsrRows, Layer, Matrix, MemoryTable, Source, SourceTable, Values, offsets_of
from cellfeed_server.sources.findings import Findings
from cellfeed_server.sources.formats.parquet.cells import to_csr
from cellfeed_server.sources.formats.parquet.file import (
    CellColumns,
    RowGroups,
    cell_columns,
    find_lists,
    is_text,
    plain_type,
    wrong_row_count,
)
from cellfeed_server.sources.formats.parquet.genes import GeneTable, gene_table
from cellfeed_server.sources.storage.opening import open_file
from cellfeed_server.sources.storage.ranged import RangedFile

_SHARD = re.compile(r"-\d+-of-\d+\.parquet$")
_FOOTERS_AT_ONCE = 16
_BATCH_ENTRIES = 1 << 18  # Decoded at a time: few enough to stay in the processor's cache.
# A row group with more cannot be one page, and so would be decoded again for each.
_MOST_GROUP_ENTRIES = 8_000_000
_MOST_GROUP_ROWS = 1 << 16
_PASS_BUFFER = 8 << 20  # Bytes of a column that are fetched at a time.
_SAMPLE_BUFFER = 128 << 10


def open_parquet(file: RangedFile, spec: SourceSpec) -> Source:
    groups = RowGroups(file)
    findings = Findings()
    schema = groups.schema()
    columns = cell_columns(schema, spec)
    genes, table = gene_table(spec, columns)
    genes.check_kind(schema.field(columns.genes).type.value_type)
    if columns.names is None:
        findings.add(Finding("read_as", "its cells are numbered", "the option name_column names them"))
    others = [field for field in schema if field.name not in (columns.genes, columns.values, columns.names)]
    if nested := [field.name for field in others if pa.types.is_nested(field.type)]:
        cause = f"its columns {some(nested)} are left out: they hold more than one value for a cell"
        findings.add(Finding("left_out", cause))
    obs = CellTable(groups, columns, [field.name for field in others if field.name not in nested])
    layers = {"X": Layer(ListMatrix(groups, columns, genes), genes)}
    version = digest(file.version, table.version)
    reading = (repr(tuple(columns)), genes.digest)
    return Source(
        "parquet",
        obs,
        layers,
        {},
        version,
        file.check,
        file.meter,
        findings,
        files=file.files,
        reading=reading,
        stamps={file.path: file.stamp, table.path: table.stamp},
    )


class CellTable(SourceTable):
    def __init__(self, file: RowGroups, columns: CellColumns, names: list[str]) -> None:
        self._file = file
        self._index = columns.names
        self.length = file.n_rows
        self.columns = names
        schema = file.schema()
        self._types = {name: _column_type(schema.field(name).type) for name in names}
        if columns.names is not None:
            self._types[columns.names] = plain_type(schema.field(columns.names).type)
        self._nullable = {name for name in names if is_text(self._types[name]) and _may_hold_nulls(file, name)}

    def read(self, column: str | None, start: int, stop: int) -> Values:
        if (name := self._index if column is None else column) is None:
            return MemoryTable(self.length).read(None, start, stop)
        if stop <= start:
            return Values(pa.array([], self._types[name]), name in self._nullable)
        first, last = self._file.groups_of(np.array([start, stop - 1]))[[0, -1]].tolist()
        whole = (_kept_groups if stop - start < self.length else _groups)(self._file, name, first, last)
        part = whole.slice(start - int(self._file.starts[first]), stop - start)
        return Values(part.cast(self._types[name]).combine_chunks(), name in self._nullable)


def _column_type(kind: pa.DataType) -> pa.DataType:
    """Only a dictionary can hold the order of ordered labels."""
    if pa.types.is_dictionary(kind) and kind.ordered:
        return pa.dictionary(pa.int32(), plain_type(kind), ordered=True)
    return plain_type(kind)


def _may_hold_nulls(file: RowGroups, name: str) -> bool:
    found = (chunk.statistics for chunk in file.chunks(name) if chunk.num_values)
    return any(counts is None or not counts.has_null_count or counts.null_count for counts in found)


def _groups(file: RowGroups, name: str, first: int, last: int) -> pa.ChunkedArray:
    groups = first + np.flatnonzero(np.diff(file.starts[first : last + 2]))
    batches = file.batches([name], groups, int(file.starts[last + 1] - file.starts[first]))
    return pa.chunked_array([batch.column(name) for batch in batches])


# Text is read a page at a time, and a tall row group holds many pages.
_kept_groups = lru_cache(maxsize=4)(_groups)


class ListMatrix(Matrix):
    fast = True

    def __init__(self, file: RowGroups, columns: CellColumns, genes: GeneTable) -> None:
        self._file = file
        self._columns = columns
        self._genes = genes
        chunks = file.chunks(columns.genes)
        sizes = np.diff(file.starts)
        self._entries = np.array([chunk.num_values for chunk in chunks], np.int64)
        for column in (columns.genes, columns.values):
            limits.within_reason("entries", sum(chunk.num_values for chunk in file.chunks(column)), file.file.size)
        sizes = sizes[sizes > 0]
        self.shape = file.n_rows, genes.length
        self.dtype = np.dtype(file.schema().field(columns.values).type.value_type.to_pandas_dtype())
        # An empty list counts as one entry, so this is near enough for estimates.
        self.stored = max(0, int(self._entries.sum()) - file.n_rows * (columns.marker is not None))
        self.aligned = bool((sizes[:-1] == sizes[:1]).all() and (sizes[-1:] <= sizes[:1]).all())
        self.chunk_rows = float(sizes.max(initial=1) if self.aligned else max(1, sizes @ sizes / max(file.n_rows, 1)))
        self.whole_pass = bool((self._entries > _MOST_GROUP_ENTRIES).any() or (sizes > _MOST_GROUP_ROWS).any())
        codec = chunks[0].compression.lower() if chunks else "empty"
        self.storage = f"lists, {codec}, row groups of up to {sizes.max(initial=0):,} cells"

    def read(self, rows: Array) -> CsrRows:
        return _joined(list(self.read_in_parts(rows)))

    def read_in_parts(self, rows: Array) -> Iterator[CsrRows]:
        return self._blocks(rows, _PASS_BUFFER if self.whole_pass else 0)

    def bands(self) -> Iterator[CsrRows]:
        """Nothing is read ahead: each read of the file checks its version."""
        return self._blocks(np.arange(self.shape[0]), _PASS_BUFFER)

    def sample(self, rows: Array) -> CsrRows:
        """The first rows stand in, since any other is reached only by decoding all before it in its group."""
        return _joined(list(self._blocks(np.arange(len(rows)), _SAMPLE_BUFFER)))

    def _blocks(self, rows: Array, buffer: int) -> Iterator[CsrRows]:
        """The rows, a few at a time. With no `buffer`, their groups are fetched whole and at once."""
        starts = self._file.starts
        names = [self._columns.genes, self._columns.values]
        groups = self._file.groups_of(rows)
        sizes = starts[groups + 1] - starts[groups]
        # Each row's place among those of the groups that are read.
        group = np.searchsorted(starts[groups], rows, "right") - 1
        places = rows - starts[groups][group] + offsets_of(sizes)[group]
        step = int(min(places[-1] + 1, _BATCH_ENTRIES / (self._entries[groups] / sizes).max(initial=1) + 1))
        first = 0
        for batch in self._file.batches(names, groups, step, buffer):
            low, high = np.searchsorted(places, [first, first + len(batch)]).tolist()
            if low < high:
                wanted = batch if high - low == len(batch) else batch.take(pa.array(places[low:high] - first))
                yield to_csr(wanted, rows[low:high], self._columns, self._genes)
            if high == len(rows):
                return
            first += len(batch)
        raise wrong_row_count()


def _joined(blocks: list[CsrRows]) -> CsrRows:
    if len(blocks) == 1:
        return blocks[0]
    indptrs, indices, values = zip(*blocks, strict=True)
    lengths = np.concatenate([np.diff(indptr) for indptr in indptrs])
    return CsrRows(offsets_of(lengths), np.concatenate(indices), np.concatenate(values))


def cell_files(paths: list[str], spec: SourceSpec) -> list[str]:
    """Those that hold cells, or that cannot be read. The shards of one table go together."""
    atlases = {root for path in paths if (root := _before("data", path)) is not None}
    tables: dict[str, list[str]] = {}
    for path in paths:
        if _before("metadata", path) not in atlases:
            tables.setdefault(_SHARD.sub("-", path), []).append(path)
    with ThreadPoolExecutor(_FOOTERS_AT_ONCE) as pool:
        verdicts = list(pool.map(lambda shards: any(map(partial(_may_hold_cells, spec), shards)), tables.values()))
    return [path for shards, taken in zip(tables.values(), verdicts, strict=True) if taken for path in shards]


def _before(folder: str, path: str) -> str | None:
    root, found, _ = f"/{path}".rpartition(f"/{folder}/")
    return root if found else None


def _may_hold_cells(spec: SourceSpec, path: str) -> bool:
    try:
        return find_lists(RowGroups(open_file(path, spec)).schema(), spec) is not None
    except Unavailable:
        raise
    except Exception:
        return True  # Opening it says what is wrong.
