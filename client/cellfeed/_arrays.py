"""A batch's arrays while they are worked on: their memory, and sparse matrices in it.

Memory is used again once the caller has let go of it. Fresh memory costs a page fault for every 4 KiB, more than
unpacking into it, and the trainer's allocator is not ours to tune.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cellfeed._transport.rows import malformed
from cellfeed_proto.errors import Error
from cellfeed_proto.native import Array, Pointer, address, brief_kernel, item_size, keep_alive, kernel, ptr, start_of
from cellfeed_proto.rowcodec.decoder import UNSCALED, Scaling, decode_rows, decode_scratch
from cellfeed_proto.rowcodec.forms import count_rows
from cellfeed_proto.rowcodec.lanes import copy_nontemporal, fence

_SMALL = 128 << 10


class _Allocation:
    __slots__ = ("memory", "size", "start")

    def __init__(self, memory: Array) -> None:
        self.memory = memory
        self.start = address(memory)
        self.size = len(memory)


def _pageable(size: int) -> Array:
    return np.empty(size + size // 8, np.uint8)


class BufferPool:
    """Spare allocations. It has no lock, since arrays die in any thread and at any moment: each list call is atomic."""

    # Arrays also die at exit, when a module's own names are gone.
    _FEW = 6  # Allocations, which are kept during a pass whatever their size.
    _MOST = 64
    _SPARE_BYTES = 96 << 20  # During a pass.
    _KEPT_BYTES = 48 << 20  # After it.

    def __init__(self, allocate: Callable[[int], Array] = _pageable) -> None:
        self._allocate = allocate
        self._free: list[_Allocation] = []

    def take(self, size: int) -> _Allocation:
        # The allocation freed last is the likeliest to be in the processor's cache.
        for allocation in self._free[::-1]:
            if size <= allocation.size <= 2 * size:
                try:
                    self._free.remove(allocation)
                except ValueError:  # Another thread was quicker.
                    continue
                return allocation
        self.trim()  # What is spare did not fit, and should not pile up beside new memory.
        return _Allocation(self._allocate(size))

    def give_back(self, allocation: _Allocation) -> None:
        self._free.append(allocation)
        del self._free[: -self._MOST]
        if len(self._free) * allocation.size > self._SPARE_BYTES:  # An estimate, since this runs for every array.
            self.trim(self._SPARE_BYTES, self._FEW)

    def trim(self, most_bytes: int = _KEPT_BYTES, spared: int = 0) -> None:
        """Lets go of the oldest allocations."""
        while len(self._free) > spared and sum([each.size for each in self._free]) > most_bytes:
            del self._free[:1]


PAGEABLE = BufferPool()  # It outlives a pass, so that the next starts with spare memory.


class _Lease:
    """Every view and tensor of an array made from this keeps it alive, so at its death the memory is free."""

    __slots__ = ("__array_interface__", "_allocation", "_pool")

    def __init__(self, allocation: _Allocation, pool: BufferPool, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._allocation = allocation
        self._pool = pool
        self.__array_interface__ = {
            "version": 3,
            "data": (allocation.start, False),
            "shape": shape,
            "typestr": dtype.str,
        }

    def __del__(self) -> None:
        self._pool.give_back(self._allocation)


class Buffers:
    """The arrays of one batch."""

    def __init__(self, pool: BufferPool = PAGEABLE) -> None:
        self._pool = pool
        self.taken = 0  # Bytes, in all.

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        dtype = np.dtype(dtype)
        size = math.prod(shape) * dtype.itemsize
        self.taken += size
        if size < _SMALL:
            return np.empty(shape, dtype)
        return np.asarray(_Lease(self._pool.take(size), self._pool, shape, dtype))


class Csr(NamedTuple):
    """int64 offsets, ascending int32 columns, and values that are not zero."""

    indptr: Array
    columns: Array
    values: Array

    def keep(self, kept: Array) -> "Csr":
        """Without the entries where `kept` is false."""
        before = np.concatenate(([0], np.cumsum(kept)))
        return Csr(before[self.indptr], self.columns[kept], self.values[kept])

    def without_zeros(self) -> "Csr":
        return self if self.values.all() else self.keep(self.values != 0)

    def dense(self, width: int, buffers: Buffers) -> Array:
        out = buffers.empty((len(self.indptr) - 1, width), self.values.dtype)
        bits = f"u{out.itemsize}"
        _scatter(self.indptr, self.columns, self.values.view(bits), out.view(bits))
        return out

    def coordinates(self, buffers: Buffers) -> Array:
        out = buffers.empty((2, len(self.columns)), np.int64)
        _coordinates(self.indptr, self.columns, out)
        return out


def unpack(
    addresses: Array, sizes: Array, packed: Any, width: int, dtype: Any, buffers: Buffers, by: Scaling = UNSCALED
) -> Csr:
    """Packed rows, whose wide values are of type `packed`, with values of `dtype`. Only float32 may be scaled."""
    indptr = np.empty(len(sizes) + 1, np.int64)
    entries, longest = _measure(addresses, sizes, indptr)
    if entries >= 0:
        matrix = Csr(indptr, buffers.empty((entries,), np.int32), buffers.empty((entries,), dtype))
        like = np.empty(0, packed)
        scratch = decode_scratch(longest)
        sound, zeros = decode_rows(addresses, sizes, like, width, *matrix, scratch, by, nontemporal=True)
        if sound:
            return matrix.without_zeros() if zeros else matrix
    raise malformed("a packed row is inconsistent, or has a gene out of range")


def cast(values: Array, dtype: str, what: str) -> Array:
    """Floats round; any other change of value raises. bfloat16, which NumPy lacks, stays in float32."""
    if values.dtype.name == dtype:
        return values
    with np.errstate(all="ignore"):
        if dtype == "bfloat16":
            import torch

            result = torch.from_numpy(values).to(torch.bfloat16).float().numpy()
        else:
            result = values.astype(dtype)
        wrong = np.isinf(result) if result.dtype.kind == "f" else result != values
    if result.dtype.kind == "f" and wrong.any():
        wrong &= np.isfinite(values)
    elif result.dtype.kind in "iu" and values.dtype.kind == "f":
        wrong |= values >= float(np.iinfo(result.dtype).max + 1)
    if wrong.any():
        raise Error(
            f"{what} holds {values[wrong][0]}, which overflows or does not fit dtype {dtype}; choose a wider dtype"
        )
    return result


@brief_kernel
def _measure(addresses: Array, sizes: Array, indptr: Array) -> tuple[int, int]:
    """Fills `indptr`. Gives the number of entries, or -1 if a row is malformed, and the most in a row."""
    if not count_rows(addresses, sizes, indptr):
        return -1, 0
    longest = 0
    for row in range(len(sizes)):
        longest = max(longest, indptr[row + 1] - indptr[row])
    return indptr[len(sizes)], longest


@kernel
def write_row(out: Pointer, row: int, width: int, source: Pointer) -> None:
    """Around the processor's caches, which a dense batch is too large for. The caller ends with `fence`."""
    copy_nontemporal(start_of(ptr(out, row * width)), start_of(source), width * item_size(out))


@kernel
def _scatter(indptr: Array, all_columns: Array, all_values: Array, out: Array) -> None:
    memory = np.zeros(out.shape[1], out.dtype)
    line = ptr(memory, 0)
    columns = ptr(all_columns, 0)
    values = ptr(all_values, 0)
    for row in range(out.shape[0]):
        for i in range(indptr[row], indptr[row + 1]):
            line[columns[i]] = values[i]
        write_row(ptr(out, 0), row, out.shape[1], line)
        for i in range(indptr[row], indptr[row + 1]):
            line[columns[i]] = 0
    fence()
    keep_alive(memory)


@kernel
def _coordinates(indptr: Array, columns: Array, out: Array) -> None:
    for row in range(len(indptr) - 1):
        out[0, indptr[row] : indptr[row + 1]] = row
    for i in range(len(columns)):
        out[1, i] = columns[i]
