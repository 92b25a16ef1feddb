"""Unpacks rows, for the client and the server alike. It trusts nothing in the bytes.

A batch is larger than the processor's caches, so an ordinary store first reads the memory that it overwrites, at three
times the cost. The client therefore passes `nontemporal=True`. The server's scans read each row straight back, and
pass None. A `scaling` of None likewise leaves the code for scaling out of the kernel.
"""

from typing import Any, NamedTuple

import numpy as np

from cellfeed_proto.native import Array, Pointer, as_element, at, is_float32, item_size, kernel, ptr, start_of
from cellfeed_proto.rowcodec.forms import COLUMNS16, GAPS, HALVES, MAX_WIDTH, RUN, SMALL, TABLE, Section, sections
from cellfeed_proto.rowcodec.lanes import copy_nontemporal, fence, prefetch, write_columns, write_halves

LOOKED_UP = 16  # Counts below this are nearly all of them, and are looked up.
_TABLE_BYTES = 4 * LOOKED_UP
_ROW_ITEM = 8
_PATCH_ITEM = 4


class Scaling(NamedTuple):
    factors: Array  # One for each row, never negative. Empty for no scaling.
    log: bool


class RowScaling(NamedTuple):
    """One row's part. It holds no array, whose atomic reference count would stall non-temporal stores."""

    applies: bool
    factor: float
    log: bool


UNSCALED = Scaling(np.empty(0), False)


@kernel
def scaled(value: Any, factor: float, log: bool) -> Any:
    return np.log1p(value * factor) if log else value * factor


@kernel
def fill_table(table: Pointer, factor: float, log: bool) -> None:
    for count in range(1, LOOKED_UP):
        table[count] = scaled(count, factor, log)


@kernel
def scale_row(values: Pointer, n: int, factor: float, log: bool, table: Pointer) -> bool:
    """True if any value became zero. `table` is room for LOOKED_UP values."""
    if log and n >= 2 * LOOKED_UP:
        fill_table(table, factor, log)
        for i in range(n):
            count = np.int32(values[i]) if 1 <= values[i] < LOOKED_UP else np.int32(1)
            values[i] = table[count] if count == values[i] else scaled(values[i], factor, log)
    else:
        for i in range(n):
            values[i] = scaled(values[i], factor, log)
    zeros = False
    for i in range(n):
        zeros |= values[i] == as_element(0, values)
    return zeros


class DecodeScratch(NamedTuple):
    """Addresses in the decoder's working memory."""

    table: int  # The scaled value of each small count, as float32.
    row: int  # One row's columns or values, on their way to a non-temporal copy.
    patches: int  # An int32 or float32 for each entry of a row. All zero between uses.


def decode_scratch(longest: int) -> Array:
    """The working memory for rows of up to `longest` entries. It cannot be used again after a malformed row."""
    return np.zeros(_TABLE_BYTES + (_ROW_ITEM + _PATCH_ITEM) * longest, np.uint8)


@kernel
def divide_scratch(memory: Array) -> DecodeScratch:
    table = start_of(memory)
    longest = (len(memory) - _TABLE_BYTES) // (_ROW_ITEM + _PATCH_ITEM)
    return DecodeScratch(table, table + _TABLE_BYTES, table + _TABLE_BYTES + _ROW_ITEM * longest)


@kernel
def decode_rows(
    addresses: Array, sizes: Array, like: Array, width: int, indptr: Array, columns: Array, values: Array,
    memory: Array, scaling: Scaling | None, nontemporal: bool | None,
) -> tuple[bool, bool]:  # fmt: skip
    """Fills a CSR matrix whose `indptr` is from `count_rows`. Gives whether the rows are sound, and hold a new zero.

    `like` is any array of the rows' carrier type, and `memory` is from `decode_scratch`. Only float32 may be scaled.
    """
    packed = ptr(like, 0)
    scratch = divide_scratch(memory)
    sound = True
    zeros = False
    if scaling is not None:
        applies = len(scaling.factors) > 0
        factors = ptr(scaling.factors, 0)
        log = scaling.log
    for row in range(len(sizes)):
        if not sizes[row]:
            continue
        if row + 1 < len(sizes):
            prefetch(addresses[row + 1], sizes[row + 1])
        row_columns = ptr(columns, indptr[row])
        row_values = ptr(values, indptr[row])
        by = None if scaling is None else RowScaling(applies, factors[row] if applies else 1.0, log)
        sound, zero = decode_row(
            addresses[row], sizes[row], packed, width, row_columns, row_values, scratch, by, nontemporal
        )
        zeros |= zero
        if not sound:
            break
    fence()
    return sound, zeros


@kernel
def decode_row(
    where: int, size: int, like: Pointer, width: int, columns: Pointer, values: Pointer,
    scratch: DecodeScratch, scaling: RowScaling | None, nontemporal: bool | None,
) -> tuple[bool, bool]:  # fmt: skip
    """`decode_rows`, for one row whose `count` is positive."""
    n, column_section, value_section = sections(where, size, item_size(like), width)
    if not n:
        return False, False
    if nontemporal is not None:  # The lines at the ends of each run take ordinary stores all the same.
        for end in (start_of(ptr(columns, n)), start_of(ptr(values, (n + 1) // 2)), start_of(ptr(values, n))):
            prefetch(end, np.int64(1))
    if not _decode_columns(column_section, n, width, columns, scratch, nontemporal):
        return False, False
    if value_section.form == HALVES and is_float32(values):
        return _decode_halves(value_section, n, start_of(values), scratch, scaling, nontemporal)

    out = values if nontemporal is None else at(scratch.row, values)
    zeros = False
    if not _read_values(value_section, n, like, out):
        return False, False
    if scaling is not None and scaling.applies:
        table = at(scratch.table, np.float32)
        zeros = scale_row(at(start_of(out), np.float32), n, scaling.factor, scaling.log, table)
    if nontemporal is not None:
        copy_nontemporal(start_of(values), scratch.row, item_size(values) * n)
    return True, zeros


@kernel
def _decode_columns(
    section: Section, n: int, width: int, columns: Pointer, scratch: DecodeScratch, nontemporal: bool | None
) -> bool:
    if section.form == GAPS:
        if not _add_wide_gaps(section, n, at(scratch.patches, np.int32)):
            return False
        last = write_columns(start_of(columns), section.start, scratch.patches, n, nontemporal)
        _clear_patches(scratch.patches, section.start + n, section.extras)
        return last < width
    out = columns if nontemporal is None else at(scratch.row, columns)
    if not _read_columns(section, n, out) or out[n - 1] >= width:
        return False
    if nontemporal is not None:
        copy_nontemporal(start_of(columns), scratch.row, 4 * n)
    return True


@kernel
def _decode_halves(
    section: Section, n: int, target: int, scratch: DecodeScratch,
    scaling: RowScaling | None, nontemporal: bool | None,
) -> tuple[bool, bool]:  # fmt: skip
    """The usual case, counts to float32, which is unpacked and scaled in one pass."""
    half = (n + 1) // 2
    large = at(scratch.patches, np.float32)
    table = 0
    zeros = False
    if not _put_large_values(section, n, large):
        return False, False
    if scaling is not None and scaling.applies:
        table = scratch.table
        factor = scaling.factor
        patches = at(section.start + half, np.uint16)
        fill_table(at(table, np.float32), factor, scaling.log)
        zeros = at(table, np.float32)[1] == 0
        for i in range(section.extras):
            large[patches[2 * i]] = scaled(np.int64(patches[2 * i + 1]), factor, scaling.log)
    for first, count, shift in ((np.int64(0), half, np.int64(0)), (half, n - half, np.int64(4))):
        write_halves(target + 4 * first, section.start, shift, table, scratch.patches + 4 * first, count, nontemporal)
    _clear_patches(scratch.patches, section.start + half, section.extras)
    return True, zeros


@kernel
def _add_wide_gaps(section: Section, n: int, gaps: Pointer) -> bool:
    """Adds the patches of a GAPS section to `gaps`. False if one is out of place, or their sum could overflow."""
    patches = at(section.start + n, np.uint16)
    reach = 256 * n
    for i in range(section.extras):
        if patches[2 * i] >= n:
            return False
        gaps[patches[2 * i]] += np.int64(patches[2 * i + 1]) << 8
        reach += np.int64(patches[2 * i + 1]) << 8
    return reach <= MAX_WIDTH


@kernel
def _put_large_values(section: Section, n: int, values: Pointer) -> bool:
    """Writes the patches of a HALVES section to `values`. False if one is out of place, or zero."""
    patches = at(section.start + (n + 1) // 2, np.uint16)
    for i in range(section.extras):
        if patches[2 * i] >= n or not patches[2 * i + 1]:
            return False
        values[patches[2 * i]] = patches[2 * i + 1]
    return True


@kernel
def _clear_patches(scratch: int, patches: int, count: int) -> None:
    for i in range(count):
        at(scratch, np.int32)[at(patches, np.uint16)[2 * i]] = 0


@kernel
def _read_columns(section: Section, n: int, columns: Pointer) -> bool:
    """Any form but GAPS. False if the columns do not ascend."""
    form, where, _ = section
    if form == RUN:
        for i in range(n):
            columns[i] = i
        return True
    for i in range(n):
        columns[i] = np.int32(at(where, np.uint16)[i]) if form == COLUMNS16 else at(where, np.int32)[i]
    disorder = columns[0] < 0
    for i in range(1, n):
        disorder |= columns[i] <= columns[i - 1]
    return not disorder


@kernel
def _read_values(section: Section, n: int, like: Pointer, values: Pointer) -> bool:
    form, where, extras = section
    octets = at(where, np.uint8)
    half = (n + 1) // 2
    if form == HALVES:
        for i in range(half):
            values[i] = np.int32(octets[i] & 15)
        for i in range(n - half):
            values[half + i] = np.int32(octets[i] >> 4)
        return _put_large_values(section, n, values)
    if form == SMALL:
        for i in range(n):
            values[i] = np.int32(octets[i])
        places = at(where + n, np.uint32)
        others = at(where + n + 4 * extras, like)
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
