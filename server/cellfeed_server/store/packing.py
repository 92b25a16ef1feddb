"""Turns a source's rows into packed rows, and packed rows into sums or other columns."""

from typing import Any, NamedTuple

import numpy as np

from cellfeed_proto.errors import DataError
from cellfeed_proto.native import (
    Array,
    Pointer,
    address,
    as_element,
    at,
    brief_kernel,
    item_size,
    keep_alive,
    kernel,
    ptr,
    start_of,
    trailing_zeros,
)
from cellfeed_proto.rowcodec.decoder import UNSCALED, decode_row, decode_rows, decode_scratch, divide_scratch
from cellfeed_proto.rowcodec.encoder import MAX_HEADER, encode, encode_scratch
from cellfeed_proto.rowcodec.forms import carrier, count, count_rows, row_holds, sum_row, sum_rows
from cellfeed_server.sources.base import CsrRows, Meter, UnreadRows
from cellfeed_server.sources.chunk_reader import (
    FAULTS,
    ChunkLayout,
    close_reader,
    in_memory,
    open_reader,
    refill,
)
from cellfeed_server.sources.formats.anndata.r_missing import NA_INTEGER, NA_REMEDY
from cellfeed_server.sources.matrices.sparse import as_carrier
from cellfeed_server.store.records import Records

_SAME = np.empty(0, np.int32)
_BAD_INDEX = -1
_OVERFLOW = -2
_HOLDS_NA = -5  # The two between are `chunk_reader`'s.


class _Room(NamedTuple):
    """Working memory for one row."""

    columns: Array
    values: Array
    dense: Array
    seen: Array  # A bit for each entry of `dense`.
    scratch: Array  # The encoder's.


def pack(
    block: CsrRows | UnreadRows, n_columns: int, mapping: Array | None, width: int, dtype: Any, refuse_na: bool = False
) -> Records:
    """Packs rows with sorted columns, repeats summed and zeros dropped, and takes their totals in the same pass.

    `mapping` gives each of the `n_columns` its place among `width`, or -1 to leave it out. `refuse_na` is for the
    number that R stores for a missing integer.
    """
    rows, indptr, indices, data, descriptor, meter = _as_unread(block, dtype) if isinstance(block, CsrRows) else block
    kind = data.entries.dtype
    extents = np.empty((2, len(rows)), np.int64)
    longest, entries = _extents(indptr, rows, extents)
    capacity = entries * (4 + kind.itemsize) + MAX_HEADER * len(rows)
    offsets = np.empty(len(rows) + 1, np.int64)
    sums = np.empty(len(rows))
    refused = np.array([NA_INTEGER] if refuse_na else [], kind)
    rules = _Rules(n_columns, _SAME if mapping is None else np.ascontiguousarray(mapping, np.int32), refused)
    room = _room(longest, width, kind)
    out, fault, size = _read_and_pack(descriptor, extents, indices, data, rules, room, capacity, offsets, sums)
    meter.add(size)
    if fault == _BAD_INDEX:
        raise DataError(f"a gene index lies outside its {n_columns:,} genes; it is corrupt, so write it again")
    if fault == _OVERFLOW:
        raise DataError(f"repeated genes sum to more than {kind} holds; store the values in a wider type")
    if fault == _HOLDS_NA:
        raise DataError(f"its matrix holds {NA_INTEGER}, which is R's NA; {NA_REMEDY}")
    if fault:
        raise DataError(FAULTS[fault])
    return Records(offsets, out, sums)


class _Rules(NamedTuple):
    n_columns: int
    mapping: Array  # Empty for none.
    refused: Array  # One value, or none.


def _as_unread(block: CsrRows, dtype: Any) -> UnreadRows:
    """One kernel packs rows from memory and from files."""
    values = as_carrier(block.data, dtype)
    indices = block.indices if block.indices.dtype == np.int32 else block.indices.astype(np.int64, copy=False)
    if block.indptr[-1] != len(indices) or len(indices) != len(values) or np.diff(block.indptr).min(initial=0) < 0:
        raise DataError("its row offsets do not match its values; it is corrupt")
    return UnreadRows(
        np.arange(len(block.indptr) - 1), block.indptr, in_memory(indices), in_memory(values), -1, Meter()
    )


class Unpacked(NamedTuple):
    indptr: Array
    columns: Array
    values: Array


def _counts(records: Records) -> tuple[Array, Array, Array]:
    addresses, sizes = address(records.data) + records.offsets[:-1], np.diff(records.offsets)
    indptr = np.empty(len(sizes) + 1, np.int64)
    if not count_rows(addresses, sizes, indptr):
        raise DataError("a cached row is malformed; restart the server")
    return addresses, sizes, indptr


def unpack(records: Records, width: int, dtype: Any) -> Unpacked:
    addresses, sizes, indptr = _counts(records)
    columns, values = np.empty(indptr[-1], np.int32), np.empty(indptr[-1], carrier(dtype))
    scratch = decode_scratch(np.diff(indptr).max(initial=0))
    # The client's form of the kernel, so that a first run on one host compiles it only once.
    sound, _ = decode_rows(addresses, sizes, values, width, indptr, columns, values, scratch, UNSCALED, True)
    if not sound:
        raise DataError("a cached row is malformed; restart the server")
    return Unpacked(indptr, columns, values)


def detected(records: Records) -> Array:
    return np.diff(_counts(records)[2])


def totals(records: Records, dtype: Any) -> Array:
    """Each row's sum, in float64."""
    addresses, sizes, _ = _counts(records)
    sums = np.empty(len(sizes))
    sum_rows(addresses, sizes, np.empty(0, carrier(dtype)), sums)
    return sums


def recut(records: Records, mapping: Array, width: int, dtype: Any) -> Records:
    """Packed rows on other columns. `mapping` is as for `pack`."""
    addresses, sizes, indptr = _counts(records)
    kind, n, longest = carrier(dtype), len(sizes), int(np.diff(indptr).max(initial=0))
    capacity = min(int(indptr[-1]), n * width) * (4 + kind.itemsize) + MAX_HEADER * n
    out = Records(np.empty(n + 1, np.int64), np.empty(capacity, np.uint8))
    if _recut(addresses, sizes, mapping, decode_scratch(longest), *_room(longest, width, kind), out.offsets, out.data):
        raise DataError(f"repeated genes sum to more than {kind} holds; store the values in a wider type")
    return out


def _room(longest: int, width: int, dtype: Any) -> _Room:
    row = np.empty(longest + 1, np.int32), np.empty(longest + 1, dtype)
    return _Room(*row, np.empty(width, dtype), np.zeros(width // 64 + 1, np.uint64), encode_scratch(longest))


@kernel
def _is_tidy(columns: Pointer, values: Pointer, n: int) -> bool:
    untidy = n > 0 and (columns[0] < 0 or values[0] == 0)
    for i in range(1, n):
        untidy |= (columns[i] <= columns[i - 1]) | (values[i] == as_element(0, values))
    return not untidy


@kernel
def _remap(columns: Pointer, values: Pointer, n: int, mapping: Pointer, out: Pointer) -> int:
    """Maps `columns` in place and copies the values that are kept to `out`, which may be `values`."""
    kept = 0
    for i in range(n):
        column = mapping[columns[i]]
        columns[kept], out[kept] = column, values[i]
        kept += column >= 0
    return kept


@kernel
def _tidy(columns: Pointer, values: Pointer, n: int, dense: Pointer, seen: Pointer, out: Pointer) -> int:
    """Sorts, sums repeats and drops zeros, by way of a dense row. `seen` is all zero before and after."""
    low, high, overflow = 1 << 40, -1, False
    for i in range(n):
        column = columns[i]
        word, bit = column >> 6, np.uint64(1) << np.uint64(column & 63)
        low, high = min(low, word), max(high, word)
        if seen[word] & bit:
            total = dense[column] + values[i]
            dense[column] = total
            overflow |= dense[column] != total and total == total
        else:
            seen[word] |= bit
            dense[column] = values[i]
    kept = 0
    for word in range(low, high + 1):
        bits, seen[word] = seen[word], 0
        while bits:
            place = word * 64 + np.int64(trailing_zeros(bits))
            bits &= bits - np.uint64(1)
            columns[kept], out[kept] = place, dense[place]
            kept += dense[place] != 0
    return _OVERFLOW if overflow else kept


@brief_kernel
def _extents(indptr: Array, rows: Array, extents: Array) -> tuple[int, int]:
    """Fills in the rows' starts and stops. Gives the entries of the longest, and those of all."""
    longest = entries = 0
    for i in range(len(rows)):
        extents[0, i] = indptr[rows[i]]
        extents[1, i] = indptr[rows[i] + 1]
        longest = max(longest, extents[1, i] - extents[0, i])
        entries += extents[1, i] - extents[0, i]
    return longest, entries


@kernel
def _read_and_pack(
    descriptor: int, extents: Array, indices: ChunkLayout, data: ChunkLayout, rules: _Rules, room: _Room,
    capacity: int, offsets: Array, sums: Array,
) -> tuple[Array, int, int]:  # fmt: skip
    """Fills the records' offsets and totals. Gives their data, a fault or 0, and the bytes taken from the file."""
    out = np.empty(capacity, np.uint8)  # NumPy would make system calls for so large an array, with the GIL held.
    base = start_of(out)
    starts = ptr(extents, 0)
    stops = ptr(extents, len(sums))
    index_reader = open_reader(indices, descriptor, len(room.columns))
    data_reader = open_reader(data, descriptor, len(room.columns))
    work = _RowWork(
        rules.n_columns,
        start_of(rules.mapping) if len(rules.mapping) else 0,
        ptr(room.columns, 0),
        ptr(room.values, 0),
        ptr(room.dense, 0),
        ptr(room.seen, 0),
        start_of(room.scratch),
    )
    offsets[0] = last = fault = 0
    for row in range(len(sums)):
        n = stops[row] - starts[row]
        if not n:
            offsets[row + 1] = offsets[row]
            sums[row] = 0
            continue
        last = max(last, row)  # Of the rows that follow this one in storage.
        while last + 1 < len(sums) and starts[last + 1] == stops[last]:
            last += 1
        columns = refill(index_reader, starts[row], stops[row], stops[last])
        values = refill(data_reader, starts[row], stops[row], stops[last])
        if min(columns, values) < 0:
            fault = min(columns, values)
            break
        where = base + offsets[row]
        size = _pack_row(at(columns, indices.entries), at(values, data.entries), n, work, where)
        if size < 0 or (len(rules.refused) > 0 and row_holds(where, size, ptr(rules.refused, 0))):
            fault = size if size < 0 else _HOLDS_NA
            break
        offsets[row + 1] = offsets[row] + size
        sums[row] = sum_row(where, size, work.values)
    keep_alive((indices, data, rules, room, extents))
    return out, fault, close_reader(index_reader, indices.free_inflater) + close_reader(data_reader, data.free_inflater)


class _RowWork(NamedTuple):
    """`_Rules` and `_Room`, as pointers and addresses."""

    n_columns: int
    mapping: int  # 0 for none.
    columns: Pointer
    values: Pointer
    dense: Pointer
    seen: Pointer
    scratch: int


@kernel
def _pack_row(stored: Pointer, values: Pointer, n: int, work: _RowWork, where: int) -> int:
    """Gives the record's size, or a negative fault."""
    limit = as_element(work.n_columns, stored)
    if not work.mapping and stored[n - 1] < limit and _is_tidy(stored, values, n):
        return encode(stored, values, n, item_size(values), where, work.scratch) - where
    columns = work.columns
    outside = False
    for i in range(n):
        columns[i] = stored[i]
        outside |= (stored[i] < 0) | (stored[i] >= limit)
    if outside:
        return _BAD_INDEX
    if work.mapping:
        n = _remap(columns, values, n, at(work.mapping, np.int32), work.values)
        values = work.values
    if not _is_tidy(columns, values, n):
        n = _tidy(columns, values, n, work.dense, work.seen, work.values)
        values = work.values
    return n if n < 0 else encode(columns, values, n, item_size(values), where, work.scratch) - where


@kernel
def _recut(
    addresses: Array, sizes: Array, mapping: Array, decoder_memory: Array,
    row_columns: Array, row_values: Array, dense: Array, seen: Array, scratch: Array, offsets: Array, out: Array,
) -> int:  # fmt: skip
    base, columns, values = start_of(out), ptr(row_columns, 0), ptr(row_values, 0)
    offsets[0], work = 0, divide_scratch(decoder_memory)
    for row in range(len(sizes)):
        where, size = addresses[row], sizes[row]
        n = count(where, size)
        if n and not decode_row(where, size, values, len(mapping), columns, values, work, None, None)[0]:
            return _BAD_INDEX
        n = _remap(columns, values, n, ptr(mapping, 0), values)
        if not _is_tidy(columns, values, n):
            n = _tidy(columns, values, n, ptr(dense, 0), ptr(seen, 0), values)
            if n < 0:
                return n
        offsets[row + 1] = encode(columns, values, n, dense.itemsize, base + offsets[row], start_of(scratch)) - base
    return 0
