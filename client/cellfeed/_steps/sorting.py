"""Sorting the rows of a batch."""

import numpy as np

from cellfeed._arrays import Csr
from cellfeed._memory import Buffers
from cellfeed._steps.tokens import fill
from cellfeed_proto.native import Array, Pointer, keep_alive, kernel, ptr

_BANDS = 8
_SLOT_BITS = 10
SLOTS = 1 << _SLOT_BITS
_MOST_DISTINCT = SLOTS // 4
_DIGIT_BITS = 10
_DIGITS = 1 << _DIGIT_BITS
RADIX_COUNTERS = 2 * _DIGITS
UNSORTED_BITS = 32 - 2 * _DIGIT_BITS


def sorted_values(matrix: Csr, wanted: Array, buffers: Buffers) -> tuple[Array, Array]:
    """The ascending values of each wanted row, with NaN as minus infinity, and where each row starts in them."""
    flat = buffers.empty(matrix.values.shape, matrix.values.dtype)
    if _sort_by_counting(matrix.indptr, matrix.values, wanted, flat):
        return flat, matrix.indptr[:-1]
    del flat
    return _sort_in_bands(matrix, np.diff(matrix.indptr) * wanted, buffers)


def _sort_in_bands(matrix: Csr, lengths: Array, buffers: Buffers) -> tuple[Array, Array]:
    """With NumPy's vector sort, over rows of like lengths that are padded to the same width."""
    starts = np.zeros(len(lengths), np.int64)
    widths = np.zeros(len(lengths), np.int64)
    bands = []
    size = 0
    order = np.argsort(lengths)
    for rows in np.array_split(order[lengths[order] > 0], _BANDS):
        if len(rows):
            width = int(lengths[rows[-1]])
            starts[rows] = size + np.arange(len(rows)) * width
            widths[rows] = width
            bands.append((size, len(rows), width))
            size += len(rows) * width
    flat = buffers.empty((size,), matrix.values.dtype)
    _lay_out(matrix.indptr, matrix.values, starts, widths, flat)
    for start, count, width in bands:
        flat[start : start + count * width].reshape(count, width).sort()
    return flat, starts


@kernel
def _lay_out(indptr: Array, values: Array, starts: Array, widths: Array, flat: Array) -> None:
    for row in range(len(starts)):
        if widths[row]:
            n = indptr[row + 1] - indptr[row]
            source = ptr(values, indptr[row])
            target = ptr(flat, starts[row])
            for i in range(n):
                target[i] = source[i] if source[i] == source[i] else -np.inf
            fill(target, n, widths[row], np.inf)


@kernel
def slot_of(value: float) -> int:
    """A place in a hash table of SLOTS."""
    bits = np.float64(value).view(np.uint64)
    return int(np.int64((bits * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(64 - _SLOT_BITS)))


@kernel
def _find(table: Pointer, value: float) -> int:
    """The slot that holds `value`, or else the empty one, marked by NaN, where it belongs."""
    slot = slot_of(value)
    while table[slot] != value and table[slot] == table[slot]:
        slot = (slot + 1) & (SLOTS - 1)
    return slot


@kernel
def _sort_by_counting(indptr: Array, data: Array, wanted: Array, flat: Array) -> bool:
    """Counts, scaled or not, have few distinct values in a cell. False if a row has many, or a NaN."""
    memory = np.full(SLOTS, np.nan, data.dtype), np.zeros(SLOTS, np.int32), np.empty(_MOST_DISTINCT, data.dtype)
    table = ptr(memory[0], 0)
    counts = ptr(memory[1], 0)
    distinct = ptr(memory[2], 0)
    for row in range(len(wanted)):
        values = ptr(data, indptr[row])
        target = ptr(flat, indptr[row])
        found = 0
        for i in range(indptr[row + 1] - indptr[row] if wanted[row] else 0):
            value = values[i]
            slot = slot_of(value)
            if table[slot] != value:
                slot = _find(table, value)
                if not counts[slot]:
                    if found == _MOST_DISTINCT or value != value:
                        return False
                    table[slot] = value
                    distinct[found] = value
                    found += 1
            counts[slot] += 1
        shell_sort(distinct, found)
        for i in range(found):
            slot = _find(table, distinct[i])
            fill(target, 0, np.int64(counts[slot]), distinct[i])
            target = ptr(target, counts[slot])
            counts[slot] = 0
        if found:
            fill(table, 0, SLOTS, np.nan)
    keep_alive(memory)
    return True


@kernel
def shell_sort(keys: Pointer, n: int) -> None:
    gap = n
    while gap > 1:
        gap = max(gap * 5 // 11, 1)
        for i in range(gap, n):
            key = keys[i]
            place = i
            while place >= gap and keys[place - gap] > key:
                keys[place] = keys[place - gap]
                place -= gap
            keys[place] = key


@kernel
def radix_sort(keys: Pointer, n: int, spare: Pointer, counters: Pointer) -> None:
    """A stable sort of uint32 `keys` by all but their UNSORTED_BITS lowest bits. `spare` is room for as many."""
    low = counters
    high = ptr(counters, _DIGITS)
    fill(counters, 0, RADIX_COUNTERS, 0)
    for i in range(n):
        key = np.int64(keys[i])
        low[key >> UNSORTED_BITS & _DIGITS - 1] += 1
        high[key >> UNSORTED_BITS + _DIGIT_BITS] += 1
    below_low = below_high = 0
    for digit in range(_DIGITS):
        low[digit], below_low = below_low, below_low + low[digit]
        high[digit], below_high = below_high, below_high + high[digit]
    _distribute(keys, n, spare, low, UNSORTED_BITS)
    _distribute(spare, n, keys, high, UNSORTED_BITS + _DIGIT_BITS)


@kernel
def _distribute(keys: Pointer, n: int, target: Pointer, places: Pointer, shift: int) -> None:
    for i in range(n):
        key = keys[i]
        digit = np.int64(key) >> shift & _DIGITS - 1
        place = places[digit]
        places[digit] = place + 1
        target[place] = key
