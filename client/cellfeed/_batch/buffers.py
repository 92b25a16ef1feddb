"""Memory for batches, used again once the caller has let go of it.

Fresh memory costs a page fault for every 4 KiB, more than unpacking into it, and the trainer's allocator is not ours
to tune.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cellfeed_proto.native import Array, address

_SMALL = 128 << 10


class _Allocation:
    __slots__ = ("memory", "size", "start")

    def __init__(self, memory: Array) -> None:
        self.memory, self.start, self.size = memory, address(memory), len(memory)


def _pageable(size: int) -> Array:
    return np.empty(size + size // 8, np.uint8)


class BufferPool:
    """Spare allocations. It has no lock, since arrays die in any thread and at any moment: each list call is atomic."""

    # Arrays also die at exit, when a module's own names are gone.
    _FEW, _MOST = 6, 64  # Allocations. A few are kept during a pass whatever their size.
    _SPARE_BYTES, _KEPT_BYTES = 96 << 20, 48 << 20  # During a pass, and after it.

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
        self._allocation, self._pool = allocation, pool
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
