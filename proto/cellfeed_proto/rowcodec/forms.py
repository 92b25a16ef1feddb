"""The forms that a packed row takes, its header, and what can be summed or found without unpacking it.

Reading a header trusts nothing in the bytes.
"""

from typing import Any, NamedTuple

import numpy as np

from cellfeed_proto.native import Array, Pointer, at, item_size, kernel, ptr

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
    end = where + size
    tag = np.int64(at(where, np.uint8)[0])
    column_form = tag & 3
    value_form = tag >> 2
    n, where = _take_number(where + 1, end)
    wide, where = _take_number(where, end)
    extras, where = _take_number(where, end)
    column_bytes = (0, n + 4 * wide, 2 * n, 4 * n)[column_form]
    value_bytes = (n + extras * (4 + item), n + extras * item, n * item, (n + 1) // 2 + 4 * extras)[value_form & 3]
    if min(n, wide, extras) < 0 or n > width or value_form > HALVES or where + column_bytes + value_bytes != end:
        n = 0
    return n, Section(int(column_form), where, wide), Section(int(value_form), where + column_bytes, extras)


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
def _sum_values(section: Section, n: int, like: Pointer) -> float:
    form, where, extras = section
    octets = at(where, np.uint8)
    half = (n + 1) // 2
    small = np.int64(0)
    total = 0.0
    if form == HALVES:
        halves = np.int32(0)
        patches = at(where + half, np.uint16)
        for i in range(half):
            halves = np.int32(halves + np.uint8((octets[i] & 15) + (octets[i] >> 4)))
        for i in range(extras):
            place = np.int64(patches[2 * i])
            replaced = np.int64(octets[place % half]) >> 4 * (place // half) & 15
            small += np.int64(patches[2 * i + 1]) - replaced
        small += halves
    elif form == SMALL:
        for i in range(n):
            small += np.int64(octets[i])
        for i in range(extras):
            total += at(where + n + 4 * extras, like)[i]
    elif form == TABLE:
        for i in range(n):
            total += at(where + n, like)[octets[i]]
    elif form == PLAIN:
        for i in range(n):
            total += at(where, like)[i]
    return total + small


@kernel
def sum_row(where: int, size: int, like: Pointer) -> float:
    """Unlike the decoder this checks nothing, so the row must be as the encoder wrote it."""
    if not size:
        return 0.0
    n, _, values = sections(where, size, item_size(like), MAX_WIDTH)
    return _sum_values(values, n, like)


@kernel
def sum_rows(addresses: Array, sizes: Array, like: Array, sums: Array) -> None:
    for row in range(len(addresses)):
        sums[row] = sum_row(addresses[row], sizes[row], ptr(like, 0))


@kernel
def row_holds(where: int, size: int, wanted: Pointer) -> bool:
    """For one negative value of the row's own type, so of a row of counts only the header is read."""
    if not size:
        return False
    n, _, (form, start, extras) = sections(where, size, item_size(wanted), MAX_WIDTH)
    skipped = (n + 4 * extras, n, 0, 0)[form]
    values = at(start + skipped, wanted)
    found = False
    for i in range((extras, extras, n, 0)[form]):
        found |= values[i] == wanted[0]
    return found
