"""Packed rows: the one form that a sparse row has in RAM, on disk and on the wire.

A row is a self-contained run of bytes, laid out in docs/protocol.md, that holds ascending distinct columns and no
zeros. Decoding trusts nothing in the bytes.
"""

from typing import Any, NamedTuple

import numpy as np

from cellfeed_proto.native import Array, Pointer, at, kernel
from cellfeed_proto.rowcodec.lanes import running_sum

RUN, GAPS, COLUMNS16, COLUMNS32 = 0, 1, 2, 3
SMALL, TABLE, PLAIN, HALVES = 0, 1, 2, 3
MAX_WIDTH = 1 << 30


def carrier(dtype: Any) -> np.dtype[Any]:
    """The type in which packed rows hold values of `dtype`. It holds each of them exactly."""
    dtype = np.dtype(dtype)
    if dtype.itemsize <= 2:
        return np.dtype(np.float32)
    if dtype.kind == "f":
        return np.dtype(np.float32 if dtype.itemsize == 4 else np.float64)
    return np.dtype(np.int32 if dtype == np.int32 else np.int64)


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
def count(where: int, size: int) -> int:
    """The number of entries in a packed row; negative if the row is malformed."""
    if size == 0:
        return 0
    n, _ = _take_number(where + 1, where + size)
    return n if 0 < n < 2 * size else -1


class Section(NamedTuple):
    """A row's columns or its values."""

    form: int
    start: int
    extras: int


@kernel
def sections(where: int, size: int, item: int, width: int) -> tuple[int, Section, Section]:
    """A row's number of entries, which is 0 if its sizes do not add up, and its columns and values."""
    end, tag = where + size, np.int64(at(where, np.uint8)[0])
    column_form, value_form = tag & 3, tag >> 2
    n, where = _take_number(where + 1, end)
    wide, where = _take_number(where, end)
    extras, where = _take_number(where, end)
    column_bytes = (0, n + 4 * wide, 2 * n, 4 * n)[column_form]
    value_bytes = (n + extras * (4 + item), n + extras * item, n * item, (n + 1) // 2 + 4 * extras)[value_form & 3]
    if min(n, wide, extras) < 0 or n > width or value_form > HALVES or where + column_bytes + value_bytes != end:
        n = 0
    return n, Section(int(column_form), where, wide), Section(int(value_form), where + column_bytes, extras)


@kernel
def add_wide_gaps(section: Section, n: int, steps: Pointer) -> bool:
    """Adds the patches of a GAPS section to `steps`. False if one is out of place, or their sum could overflow."""
    patches, reach = at(section.start + n, np.uint16), 256 * n
    for i in range(section.extras):
        if patches[2 * i] >= n:
            return False
        steps[patches[2 * i]] += np.int64(patches[2 * i + 1]) << 8
        reach += np.int64(patches[2 * i + 1]) << 8
    return reach <= MAX_WIDTH


@kernel
def put_large_values(section: Section, n: int, values: Pointer) -> bool:
    """Writes the patches of a HALVES section to `values`. False if one is out of place, or zero."""
    patches = at(section.start + (n + 1) // 2, np.uint16)
    for i in range(section.extras):
        if patches[2 * i] >= n or not patches[2 * i + 1]:
            return False
        values[patches[2 * i]] = patches[2 * i + 1]
    return True


@kernel
def decode_columns(section: Section, n: int, width: int, columns: Pointer) -> bool:
    form, where, _ = section
    if form == RUN:
        for i in range(n):
            columns[i] = i
    elif form == GAPS:
        for i in range(n):
            columns[i] = np.int32(at(where, np.uint8)[i]) + 1
        if not add_wide_gaps(section, n, columns):
            return False
        running_sum(columns, n, -1)
    else:
        for i in range(n):
            columns[i] = np.int32(at(where, np.uint16)[i]) if form == COLUMNS16 else at(where, np.int32)[i]
        disorder = columns[0] < 0
        for i in range(1, n):
            disorder |= columns[i] <= columns[i - 1]
        if disorder:
            return False
    return columns[n - 1] < width


@kernel
def decode_values(section: Section, n: int, like: Array, values: Pointer) -> bool:
    """`like` is any array of the row's carrier type."""
    form, where, extras = section
    octets, half = at(where, np.uint8), (n + 1) // 2
    if form == HALVES:
        for i in range(half):
            values[i] = np.int32(octets[i] & 15)
        for i in range(n - half):
            values[half + i] = np.int32(octets[i] >> 4)
        return put_large_values(section, n, values)
    if form == SMALL:
        for i in range(n):
            values[i] = np.int32(octets[i])
        places, others = at(where + n, np.uint32), at(where + n + 4 * extras, like)
        for i in range(extras):
            if places[i] >= n:
                return False
            values[places[i]] = others[i]
    elif form == TABLE:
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
def decode(where: int, size: int, like: Array, width: int, columns: Pointer, values: Pointer) -> bool:
    """Unpacks a row whose `count` is positive into that many columns and values. False if it is malformed."""
    n, column_section, value_section = sections(where, size, like.itemsize, width)
    return n > 0 and decode_columns(column_section, n, width, columns) and decode_values(value_section, n, like, values)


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
