"""Packed rows: the one form that a sparse row has in RAM, on disk and on the wire.

A row is a self-contained run of bytes, laid out in docs/protocol.md, that holds ascending distinct columns and no
zeros. Packing is lossless and picks the smallest form for each row. Decoding trusts nothing in the bytes.
"""

from typing import Any

import numpy as np

from cellfeed_proto.native import Array, Pointer, as_element, at, kernel, ptr, running_sum

RUN, GAPS, COLUMNS16, COLUMNS32 = 0, 1, 2, 3
SMALL, TABLE, PLAIN = 0, 1, 2
MAX_HEADER = 16
MAX_WIDTH = 1 << 30
TABLE_SLOTS = 1024


def carrier(dtype: Any) -> np.dtype[Any]:
    """The type in which packed rows hold values of `dtype`. It holds each of them exactly."""
    dtype = np.dtype(dtype)
    if dtype.itemsize <= 2:
        return np.dtype(np.float32)
    if dtype.kind == "f":
        return np.dtype(np.float32 if dtype.itemsize == 4 else np.float64)
    return np.dtype(np.int32 if dtype == np.int32 else np.int64)


@kernel
def _put_number(where: int, number: int) -> int:
    while number >= 128:
        at(where, np.uint8)[0] = np.uint8(number & 127 | 128)
        number >>= 7
        where += 1
    at(where, np.uint8)[0] = np.uint8(number)
    return where + 1


@kernel
def _take_number(where: int, end: int) -> tuple[int, int]:
    """A LEB128 number and the address after it; -1 if it is cut short or too long."""
    number = 0
    for shift in range(0, 35, 7):
        if where >= end:
            break
        octet = np.int64(at(where, np.uint8)[0])
        where += 1
        number |= (octet & 127) << shift
        if octet < 128:
            return number, where
    return -1, end


@kernel
def _small(value: Any, like: Pointer) -> Any:
    """`value` cut to a whole number, or 0 if it is outside a byte's range."""
    fits = (value >= as_element(0, like)) & (value <= as_element(255, like))
    return np.int32(value if fits else as_element(0, like))


@kernel
def _tabulate(values: Pointer, n: int, table: Pointer, codes: Pointer, slots: Pointer, most: int) -> int:
    """Fills `table` with the distinct values and `codes` with their places; -1 if there are more than `most`."""
    for slot in range(TABLE_SLOTS):
        slots[slot] = -1
    count = 0
    for i in range(n):
        value = values[i]
        slot = np.int64((np.float64(value).view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(54))
        while slots[slot] >= 0 and table[slots[slot]] != value:
            slot = (slot + 1) & (TABLE_SLOTS - 1)
        if slots[slot] < 0:
            if count == most:
                return -1
            table[count] = value
            slots[slot] = count
            count += 1
        codes[i] = np.uint8(slots[slot])
    return count


def encode_scratch(longest: int) -> Array:
    """The working memory that `encode` needs for rows of up to `longest` entries."""
    return np.empty(4096 + longest, np.uint8)


@kernel
def encode(columns: Pointer, values: Pointer, n: int, item: int, where: int, scratch: int) -> int:
    """Packs one tidy row at `where` and returns its end. It needs MAX_HEADER + n * (4 + item) bytes at most."""
    if n == 0:
        return where
    wide, misfits = np.int32(columns[0] > 255), np.int32(0)
    for i in range(1, n):
        wide = np.int32(wide + (np.int32(columns[i] - columns[i - 1]) > np.int32(256)))
    for i in range(n):
        misfits = np.int32(misfits + (as_element(_small(values[i], values), values) != values[i]))

    last = columns[n - 1]
    plain = 2 * n if last < 1 << 16 else 4 * n
    if last == n - 1:
        column_form = RUN
    elif n + 4 * wide < plain and n < 1 << 16 and last < 1 << 24:
        column_form = GAPS
    else:
        column_form = COLUMNS16 if last < 1 << 16 else COLUMNS32

    value_form, extras, size = SMALL, np.int64(misfits), n + misfits * (4 + item)
    if size > n * item:
        value_form, extras, size = PLAIN, 0, n * item
    table, codes = at(scratch, values), at(scratch + 4096, np.uint8)
    if 2 * size > 3 * n:
        distinct = _tabulate(values, n, table, codes, at(scratch + 2048, np.int16), min(256, (size - n - 1) // item))
        if distinct > 0:
            value_form, extras = TABLE, distinct

    at(where, np.uint8)[0] = np.uint8(column_form | value_form << 2)
    where = _put_number(where + 1, n)
    where = _put_number(where, np.int64(wide) if column_form == GAPS else 0)
    where = _put_number(where, extras)

    if column_form == GAPS:
        gaps, patches = at(where, np.uint8), at(where + n, np.uint16)
        gaps[0] = np.uint8(columns[0])
        for i in range(1, n):
            gaps[i] = np.uint8(columns[i] - columns[i - 1] - 1)
        found = 0
        if columns[0] > 255:
            patches[0], patches[1], found = 0, columns[0] >> 8, 1
        block = 1
        while found < wide:
            # Most blocks hold no wide gap, and a fixed-length test of a whole block is one vector step.
            any_wide = block + 16 > n
            if not any_wide:
                for i in range(16):
                    any_wide |= np.int32(columns[block + i] - columns[block + i - 1]) > np.int32(256)
            if any_wide:
                for i in range(block, min(block + 16, n)):
                    high = (columns[i] - columns[i - 1] - 1) >> 8
                    if high:
                        patches[2 * found], patches[2 * found + 1] = i, high
                        found += 1
            block += 16
        where += n + 4 * wide
    elif column_form == COLUMNS16:
        for i in range(n):
            at(where, np.uint16)[i] = columns[i]
        where += plain
    elif column_form == COLUMNS32:
        for i in range(n):
            at(where, np.int32)[i] = columns[i]
        where += plain

    octets = at(where, np.uint8)
    if value_form == SMALL:
        for i in range(n):
            small = _small(values[i], values)
            octets[i] = np.uint8(small if as_element(small, values) == values[i] else np.int32(0))
        places, others = at(where + n, np.uint32), at(where + n + 4 * extras, values)
        found = block = 0
        while found < extras:
            # No stored value is zero, so a zero byte marks a misfit.
            any_misfit = block + 32 > n
            if not any_misfit:
                for i in range(32):
                    any_misfit |= octets[block + i] == 0
            if any_misfit:
                for i in range(block, min(block + 32, n)):
                    if octets[i] == 0:
                        places[found], others[found] = i, values[i]
                        found += 1
            block += 32
        return where + n + extras * (4 + item)
    if value_form == TABLE:
        for i in range(n):
            octets[i] = codes[i]
        for i in range(extras):
            at(where + n, values)[i] = table[i]
        return where + n + extras * item
    for i in range(n):
        at(where, values)[i] = values[i]
    return where + n * item


@kernel
def count(where: int, size: int) -> int:
    """The number of entries in a packed row; negative if the row is malformed."""
    if size == 0:
        return 0
    n, _ = _take_number(where + 1, where + size)
    return n if 0 < n < size else -1


@kernel
def decode(where: int, size: int, like: Array, width: int, columns: Pointer, values: Pointer) -> bool:
    """Unpacks a row whose `count` is positive into that many columns and values. False if it is malformed.

    `like` is any array of the row's carrier type.
    """
    end, item = where + size, like.itemsize
    tag = np.int64(at(where, np.uint8)[0])
    column_form, value_form = tag & 3, tag >> 2
    n, where = _take_number(where + 1, end)
    wide, where = _take_number(where, end)
    extras, where = _take_number(where, end)
    column_bytes = (0, n + 4 * wide, 2 * n, 4 * n)[column_form]
    value_bytes = (n + extras * (4 + item), n + extras * item, n * item)[min(value_form, 2)]
    if min(n - 1, wide, extras) < 0 or n > width or value_form > PLAIN or where + column_bytes + value_bytes != end:
        return False

    if column_form == RUN:
        for i in range(n):
            columns[i] = i
    elif column_form == GAPS:
        gaps, patches = at(where, np.uint8), at(where + n, np.uint16)
        for i in range(n):
            columns[i] = np.int32(gaps[i]) + 1
        reach = 256 * n
        for i in range(wide):
            if patches[2 * i] >= n:
                return False
            columns[patches[2 * i]] += np.int64(patches[2 * i + 1]) << 8
            reach += np.int64(patches[2 * i + 1]) << 8
        if reach > MAX_WIDTH:
            return False
        running_sum(columns, n, -1)
    else:
        for i in range(n):
            columns[i] = np.int32(at(where, np.uint16)[i]) if column_form == COLUMNS16 else at(where, np.int32)[i]
        disorder = columns[0] < 0
        for i in range(1, n):
            disorder |= columns[i] <= columns[i - 1]
        if disorder:
            return False
    if columns[n - 1] >= width:
        return False

    where += column_bytes
    octets = at(where, np.uint8)
    if value_form == SMALL:
        for i in range(n):
            values[i] = np.int32(octets[i])
        places, others = at(where + n, np.uint32), at(where + n + 4 * extras, like)
        for i in range(extras):
            if places[i] >= n:
                return False
            values[places[i]] = others[i]
    elif value_form == TABLE:
        beyond = False
        for i in range(n):
            beyond |= np.int32(octets[i]) >= np.int32(min(extras, 256))
        if beyond:
            return False
        for i in range(n):
            values[i] = at(where + n, like)[octets[i]]
    else:
        for i in range(n):
            values[i] = at(where, like)[i]
    return True


@kernel
def count_rows(addresses: Array, sizes: Array, indptr: Array) -> bool:
    """Fills the int64 CSR offsets of packed rows. False if one is malformed."""
    indptr[0] = 0
    for row in range(len(addresses)):
        n = count(addresses[row], sizes[row])
        if n < 0:
            return False
        indptr[row + 1] = indptr[row] + n
    return True


@kernel
def decode_rows(
    addresses: Array, sizes: Array, like: Array, width: int, indptr: Array, columns: Array, values: Array
) -> bool:
    """Unpacks rows as CSR, at the offsets from `count_rows`. False if one is malformed."""
    for row in range(len(addresses)):
        start = indptr[row]
        if sizes[row] and not decode(addresses[row], sizes[row], like, width, ptr(columns, start), ptr(values, start)):
            return False
    return True


@kernel
def sum_rows(addresses: Array, sizes: Array, like: Array, sums: Array) -> None:
    """Each row's sum in float64, without unpacking its columns. The rows must be well formed."""
    for row in range(len(addresses)):
        sums[row] = 0
        if sizes[row] == 0:
            continue
        end, item = addresses[row] + sizes[row], like.itemsize
        form = at(addresses[row], np.uint8)[0] >> 2
        n, where = _take_number(addresses[row] + 1, end)
        extras, _ = _take_number(_take_number(where, end)[1], end)
        wide, total = at(end - (n if form == PLAIN else extras) * item, like), 0.0
        if form == SMALL:
            octets, small = at(end - extras * (4 + item) - n, np.uint8), 0
            for i in range(n):
                small += np.int64(octets[i])
            total += small
        if form == TABLE:
            for i in range(n):
                total += wide[at(end - extras * item - n, np.uint8)[i]]
        else:
            for i in range(n if form == PLAIN else extras):
                total += wide[i]
        sums[row] = total
