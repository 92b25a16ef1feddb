"""Turns a source's rows into packed rows, and packed rows into sums or other columns."""

from typing import Any, NamedTuple

import numpy as np

from cellfeed_proto.errors import DataError
from cellfeed_proto.native import Array, Pointer, address, as_element, kernel, ptr, start_of, trailing_zeros
from cellfeed_proto.rowcodec.decoder import decode_row, decode_rows, decode_scratch, divide_scratch
from cellfeed_proto.rowcodec.encoder import MAX_HEADER, encode, encode_scratch
from cellfeed_proto.rowcodec.forms import (
    any_row_holds,
    carrier,
    count,
    count_rows,
    sum_rows,
)
from cellfeed_server.sources.base import CsrRows, Meter, UnreadRows
from cellfeed_server.sources.chunk_reader import (
    FAULTS,
    ChunkLayout,
    ChunkReader,
    close_reader,
    in_memory,
    open_reader,
    refill,
)
from cellfeed_server.sources.formats.anndata.r_missing import NA_INTEGER, NA_REMEDY
from cellfeed_server.sources.matrices.sparse import as_carrier
from cellfeed_server.store.records import Records

_SAME = np.empty(0, np.int32)
_BAD_INDEX, _OVERFLOW = -1, -2
Room = tuple[Array, Array, Array, Array, Array]


def pack(block: CsrRows | UnreadRows, n_columns: int, mapping: Array | None, width: int, dtype: Any) -> Records:
    """Packs rows with sorted columns, repeats summed and zeros dropped.

    `mapping` gives each of the `n_columns` its place among `width`, or -1 to leave it out.
    """
    rows, indptr, indices, data, descriptor, meter = _as_unread(block, dtype) if isinstance(block, CsrRows) else block
    (starts, stops, longest, entries), kind = _extents(indptr, rows), data.entries.dtype
    capacity = entries * (4 + kind.itemsize) + MAX_HEADER * len(rows)
    arguments = n_columns, _SAME if mapping is None else mapping, _room(longest, width, kind), capacity
    offsets, out, fault, size = _read_and_pack(descriptor, starts, stops, indices, data, *arguments)
    meter.add(size)
    if fault == _BAD_INDEX:
        raise DataError(f"a gene index lies outside its {n_columns:,} genes; it is corrupt, so write it again")
    if fault == _OVERFLOW:
        raise DataError(f"repeated genes sum to more than {kind} holds; store the values in a wider type")
    if fault:
        raise DataError(FAULTS[fault])
    return Records(offsets, out)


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
    sound, _ = decode_rows(addresses, sizes, values, width, indptr, columns, values, scratch, None, None)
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


def refuse_na(records: Records, dtype: Any) -> Records:
    """The same rows, unless one holds the number that R stores for a missing integer."""
    addresses, sizes = address(records.data) + records.offsets[:-1], np.diff(records.offsets)
    if any_row_holds(addresses, sizes, np.array([NA_INTEGER], carrier(dtype))):
        raise DataError(f"its matrix holds {NA_INTEGER}, which is R's NA; {NA_REMEDY}")
    return records


def recut(records: Records, mapping: Array, width: int, dtype: Any) -> Records:
    """Packed rows on other columns. `mapping` is as for `pack`."""
    addresses, sizes, indptr = _counts(records)
    kind, n, longest = carrier(dtype), len(sizes), int(np.diff(indptr).max(initial=0))
    capacity = min(int(indptr[-1]), n * width) * (4 + kind.itemsize) + MAX_HEADER * n
    out = Records(np.empty(n + 1, np.int64), np.empty(capacity, np.uint8))
    if _recut(addresses, sizes, mapping, decode_scratch(longest), *_room(longest, width, kind), out.offsets, out.data):
        raise DataError(f"repeated genes sum to more than {kind} holds; store the values in a wider type")
    return out


def _room(longest: int, width: int, dtype: Any) -> Room:
    """Working memory: one row's columns and values, a dense row with a bit for each entry, and the encoder's."""
    row = np.empty(longest + 1, np.int32), np.empty(longest + 1, dtype)
    return *row, np.empty(width, dtype), np.zeros(width // 64 + 1, np.uint64), encode_scratch(longest)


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


@kernel
def _extents(indptr: Array, rows: Array) -> tuple[Array, Array, int, int]:
    """The rows' starts and stops, the entries of the longest, and those of all."""
    starts, stops, longest, entries = np.empty(len(rows), np.int64), np.empty(len(rows), np.int64), 0, 0
    for i in range(len(rows)):
        starts[i], stops[i] = indptr[rows[i]], indptr[rows[i] + 1]
        longest, entries = max(longest, stops[i] - starts[i]), entries + stops[i] - starts[i]
    return starts, stops, longest, entries


@kernel
def _read_and_pack(
    descriptor: int, starts: Array, stops: Array, indices: ChunkLayout, data: ChunkLayout, n_columns: int,
    mapping: Array, room: Room, capacity: int,
) -> tuple[Array, Array, int, int]:  # fmt: skip
    """Gives the records' offsets and data, a fault or 0, and the bytes taken from the file."""
    # NumPy would make system calls for so large an array, with the GIL held.
    offsets, out, longest = np.empty(len(starts) + 1, np.int64), np.empty(capacity, np.uint8), len(room[0])
    index_reader, data_reader = open_reader(indices, descriptor, longest), open_reader(data, descriptor, longest)
    fault = _pack(starts, stops, index_reader, data_reader, n_columns, mapping, room, offsets, out)
    return offsets, out, fault, close_reader(index_reader, indices) + close_reader(data_reader, data)


@kernel
def _pack(
    starts: Array, stops: Array, indices: ChunkReader, data: ChunkReader, n_columns: int, mapping: Array, room: Room,
    offsets: Array, out: Array,
) -> int:  # fmt: skip
    row_columns, row_values, dense, seen, scratch = room
    base, columns, own = start_of(out), ptr(row_columns, 0), ptr(row_values, 0)
    limit, item = indices.buffer.dtype.type(n_columns), data.buffer.itemsize
    offsets[0] = last = 0
    for row in range(len(starts)):
        n = stops[row] - starts[row]
        if not n:
            offsets[row + 1] = offsets[row]
            continue
        last = max(last, row)  # Of the rows that follow this one in storage.
        while last + 1 < len(starts) and starts[last + 1] == stops[last]:
            last += 1
        first_index = refill(indices, starts[row], stops[row], stops[last])
        first_value = refill(data, starts[row], stops[row], stops[last])
        if min(first_index, first_value) < 0:
            return min(first_index, first_value)
        stored, values = ptr(indices.buffer, first_index), ptr(data.buffer, first_value)
        where, work = base + offsets[row], start_of(scratch)
        if not len(mapping) and stored[n - 1] < limit and _is_tidy(stored, values, n):
            offsets[row + 1] = encode(stored, values, n, item, where, work) - base
            continue
        outside = False
        for i in range(n):
            columns[i] = stored[i]
            outside |= (stored[i] < 0) | (stored[i] >= limit)
        if outside:
            return _BAD_INDEX
        if len(mapping):
            n, values = _remap(columns, values, n, ptr(mapping, 0), own), own
        if not _is_tidy(columns, values, n):
            n, values = _tidy(columns, values, n, ptr(dense, 0), ptr(seen, 0), own), own
            if n < 0:
                return n
        offsets[row + 1] = encode(columns, values, n, item, where, work) - base
    return 0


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
