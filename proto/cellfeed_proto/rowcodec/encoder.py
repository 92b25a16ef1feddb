"""Packs one row, losslessly, in the smallest of its forms."""

from typing import Any

import numpy as np

from cellfeed_proto.native import Array, Pointer, as_element, at, copy, kernel
from cellfeed_proto.rowcodec.forms import COLUMNS16, COLUMNS32, GAPS, HALVES, PLAIN, RUN, SMALL, TABLE
from cellfeed_proto.rowcodec.lanes import FIND_SLACK, count_outside, find_outside

MAX_HEADER = 16
_TABLE_SLOTS = 1024
_TABLE_BYTES = 4096  # 256 values and their slots.


@kernel
def _put_number(where: int, number: int) -> int:
    while number >= 128:
        at(where, np.uint8)[0] = np.uint8(number & 127 | 128)
        number >>= 7
        where += 1
    at(where, np.uint8)[0] = np.uint8(number)
    return where + 1


@kernel
def _small(value: Any, like: Pointer) -> Any:
    """`value` cut to a whole number, or 0 if it is outside a byte's range."""
    fits = (value >= as_element(0, like)) & (value <= as_element(255, like))
    return np.int32(value if fits else as_element(0, like))


@kernel
def _tabulate(values: Pointer, n: int, table: Pointer, codes: Pointer, slots: Pointer, most: int) -> int:
    """Fills `table` with the distinct values and `codes` with their places; -1 if there are more than `most`."""
    for slot in range(_TABLE_SLOTS):
        slots[slot] = -1
    count = 0
    for i in range(n):
        value = values[i]
        slot = int(np.int64((np.float64(value).view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(54)))
        while slots[slot] >= 0 and table[slots[slot]] != value:
            slot = (slot + 1) & (_TABLE_SLOTS - 1)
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
    return np.empty(_TABLE_BYTES + 5 * (longest + FIND_SLACK), np.uint8)


@kernel
def _put_columns(columns: Pointer, n: int, where: int, work: int) -> tuple[int, int, int]:
    """Writes the column section. Gives its form, its number of patches and its end."""
    last = np.int64(columns[n - 1])
    if last == n - 1:
        return RUN, 0, where
    plain = 2 * n if last < 1 << 16 else 4 * n
    if n < 1 << 16 and last < 1 << 24:
        gaps = at(where, np.uint8)
        is_wide = at(work, np.uint8)
        places = at(work + n + FIND_SLACK, np.int32)
        gaps[0] = np.uint8(columns[0])
        is_wide[0] = np.uint8(columns[0] > 255)
        for i in range(1, n):
            gap = np.int32(columns[i] - columns[i - 1] - 1)
            gaps[i] = np.uint8(gap)
            is_wide[i] = np.uint8(gap > np.int32(255))
        wide = find_outside(is_wide, n, 0, 0, places)
        if n + 4 * wide < plain:
            patches = at(where + n, np.uint16)
            for i in range(wide):
                place = places[i]
                before = np.int64(columns[place - 1]) if place else -1
                patches[2 * i], patches[2 * i + 1] = place, (columns[place] - before - 1) >> 8
            return GAPS, wide, where + n + 4 * wide
    if last < 1 << 16:
        for i in range(n):
            at(where, np.uint16)[i] = columns[i]
        return COLUMNS16, 0, where + plain
    for i in range(n):
        at(where, np.int32)[i] = columns[i]
    return COLUMNS32, 0, where + plain


@kernel
def _put_halves(values: Pointer, codes: Pointer, n: int, where: int, places: Pointer) -> int:
    """Writes values as half bytes, and gives the end; -1 if one is not a whole number that 16 bits hold."""
    half = (n + 1) // 2
    octets = at(where, np.uint8)
    patches = at(where + half, np.uint16)
    large = find_outside(codes, n, 1, 15, places)
    for i in range(large):
        value = values[places[i]]
        if not (1 <= value < 1 << 16 and np.int64(value) == value):
            return -1
        patches[2 * i], patches[2 * i + 1] = places[i], np.int64(value)
    codes[n] = 0
    for i in range(half):
        octets[i] = np.uint8(codes[i] & 15 | codes[half + i] << 4)
    return where + half + 4 * large


@kernel
def _put_values(values: Pointer, n: int, item: int, where: int, scratch: int) -> tuple[int, int, int]:
    """Writes the value section. Gives its form, its number of extras and its end."""
    work = scratch + _TABLE_BYTES
    octets = at(where, np.uint8)
    codes = at(work, np.uint8)
    places = at(work + n + FIND_SLACK, np.int32)
    # No stored value is zero, so a zero code marks one that a byte cannot hold.
    for i in range(n):
        small = _small(values[i], values)
        codes[i] = np.uint8(small if as_element(small, values) == values[i] else np.int32(0))
    misfits = count_outside(codes, n, 1, 255)
    large = count_outside(codes, n, 1, 15)
    size = min(n + misfits * (4 + item), n * item)

    if n < 1 << 16 and (n + 1) // 2 + 4 * large < min(size, 3 * n // 2):
        end = _put_halves(values, codes, n, where, places)
        if end >= 0:
            return HALVES, large, end
    if 2 * size > 3 * n:
        table = at(scratch, values)
        slots = at(scratch + _TABLE_BYTES // 2, np.int16)
        distinct = _tabulate(values, n, table, octets, slots, min(256, (size - n - 1) // item))
        if distinct > 0:
            copy(where + n, scratch, distinct * item)
            return TABLE, distinct, where + n + distinct * item
    if size == n * item:
        for i in range(n):
            at(where, values)[i] = values[i]
        return PLAIN, 0, where + size
    copy(where, work, n)
    for i in range(find_outside(codes, n, 1, 255, places)):
        at(where + n, np.uint32)[i] = places[i]
        at(where + n + 4 * misfits, values)[i] = values[places[i]]
    return SMALL, misfits, where + size


@kernel
def encode(columns: Pointer, values: Pointer, n: int, item: int, where: int, scratch: int) -> int:
    """Packs one tidy row at `where` and returns its end. It needs MAX_HEADER + n * (4 + item) bytes at most."""
    if n == 0:
        return where
    body = _put_number(where + 1, n) + 2  # As nearly always, if the other two numbers take a byte each.
    column_form, patches, end = _put_columns(columns, n, body, scratch + _TABLE_BYTES)
    value_form, extras, end = _put_values(values, n, item, end, scratch)
    head = _put_number(_put_number(scratch, patches), extras) - scratch
    if head > 2:
        copy(body - 2 + head, body, end - body)
    at(where, np.uint8)[0] = np.uint8(column_form | value_form << 2)
    copy(body - 2, scratch, head)
    return end - 2 + head
