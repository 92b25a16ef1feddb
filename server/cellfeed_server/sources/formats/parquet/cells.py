"""From each cell's lists of tokens and values to CSR rows."""

from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cellfeed_proto.errors import DataError, short
from cellfeed_proto.native import Array, copy, kernel, ptr, start_of
from cellfeed_server.sources.base import CsrRows, offsets_of
from cellfeed_server.sources.formats.parquet.file import CellColumns
from cellfeed_server.sources.formats.parquet.genes import GeneTable

_REWRITE = "write the file again"


def to_csr(batch: pa.RecordBatch, rows: Array, columns: CellColumns, genes: GeneTable) -> CsrRows:
    """`rows` are the batch's numbers in its file, for messages."""
    tokens, lengths = _flattened(batch, columns.genes, rows)
    entries, value_lengths = _flattened(batch, columns.values, rows)
    if len(unequal := np.flatnonzero(lengths != value_lengths)):
        cell = unequal[0]
        _refuse(rows[cell], f"has {lengths[cell]:,} tokens but {value_lengths[cell]:,} values; {_REWRITE}")
    offsets = offsets_of(lengths)
    values = entries.to_numpy(zero_copy_only=False)
    marked = _begin_with_marker(tokens, values, offsets, rows, columns)
    indptr = offsets_of(lengths - marked)
    starts = offsets[:-1] + marked
    keys, lookup = genes.keys(tokens)
    indices = np.empty(indptr[-1], np.int32)
    kept = np.empty(indptr[-1] if marked.any() else 0, values.dtype)
    if not _look_up(keys, values.view(np.uint8), starts, lookup, indptr, indices, kept.view(np.uint8)):
        first = int(indices.argmin())
        cell = np.searchsorted(indptr, first, "right") - 1
        row = rows[cell]
        token = tokens[int(starts[cell] + first - indptr[cell])].as_py()
        if token == columns.marker:
            _refuse(row, f"has the marker token {token} after its start; if that is a gene, set marker_token to none")
        _refuse(row, f"has the token {short(token)}, which {genes.name} lacks; check gene_table and marker_token")
    return CsrRows(indptr, indices, kept if marked.any() else values)


def _refuse(row: int, fault: str) -> NoReturn:
    raise DataError(f"its row {row:,} {fault}")


def _flattened(batch: pa.RecordBatch, name: str, rows: Array) -> tuple[pa.Array, Array]:
    """A column's lists end to end, and their lengths."""
    lists = batch.column(name)
    if lists.null_count:
        _refuse(rows[pc.index(lists.is_null(), True).as_py()], f"has a null for its list {name!r}; {_REWRITE}")
    entries = lists.flatten()
    lengths = lists.value_lengths().to_numpy().astype(np.int64)
    if entries.null_count:
        cell = np.searchsorted(np.cumsum(lengths), pc.index(entries.is_null(), True).as_py(), "right")
        _refuse(rows[cell], f"has a null in its list {name!r}; {_REWRITE}")
    return entries, lengths


def _begin_with_marker(tokens: pa.Array, values: Array, offsets: Array, rows: Array, columns: CellColumns) -> Array:
    """For each cell. A marker's token without its value, or the reverse, shows that the two lists are out of step."""
    marked = np.zeros(len(rows), np.bool_)
    if columns.marker is None or not pa.types.is_integer(tokens.type):
        return marked
    filled = np.flatnonzero(np.diff(offsets))
    first_tokens = tokens.to_numpy()[offsets[filled]]
    first_values = values[offsets[filled]]
    marked[filled] = first_tokens == columns.marker
    if columns.marker_value is not None:
        odd = np.flatnonzero(marked[filled] != (first_values == columns.marker_value))
        if len(odd):
            _refuse(
                rows[filled[odd[0]]],
                f"begins with token {first_tokens[odd[0]]} and value {first_values[odd[0]]}, but the marker is token "
                f"{columns.marker} with value {columns.marker_value}; {_REWRITE}, or set marker_token to none",
            )
    return marked


@kernel
def _look_up(
    keys: Array, values: Array, starts: Array, lookup: Array, indptr: Array, columns: Array, kept: Array
) -> bool:
    """Each cell's columns, from its start on. False if one is -1, as the last in `lookup` must be.

    Unless `kept` is empty, their values are copied to it. Both are bytes.
    """
    last = np.uint64(len(lookup) - 1)
    table = ptr(lookup, 0)
    item = len(kept) // max(len(columns), 1)
    signs = np.int32(0)
    for cell in range(len(starts)):
        n = indptr[cell + 1] - indptr[cell]
        own = ptr(keys, starts[cell])
        out = ptr(columns, indptr[cell])
        for i in range(n):
            out[i] = table[min(np.uint64(own[i]), last)]  # A negative key becomes huge.
            signs |= out[i]
        copy(start_of(kept) + item * indptr[cell], start_of(values) + item * starts[cell], item * n)
    return bool(signs >= 0)
