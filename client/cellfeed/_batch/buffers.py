"""Memory for batches, used again once the caller has let go of it.

Fresh memory costs a page fault for every 4 KiB, more than unpacking into it, and the trainer's allocator is not ours
to tune.
"""

import math
from collections import deque
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from cellfeed_proto.native import Array, address

_SMALL = 128 << 10
_SPARE = 12
_KEPT_BYTES = 48 << 20


class _Allocation(NamedTuple):
    memory: Array
    start: int
    size: int


class _Lease:
    """Every view and tensor of an array made from this keeps it alive, so at its death the memory is free."""

    __slots__ = ("__array_interface__", "_allocation", "_free")

    def __init__(
        self, allocation: _Allocation, free: deque[_Allocation], shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> None:
        self._allocation, self._free = allocation, free
        self.__array_interface__ = {
            "version": 3,
            "data": (allocation.start, False),
            "shape": shape,
            "typestr": dtype.str,
        }

    def __del__(self) -> None:
        self._free.append(self._allocation)


class Buffers:
    """One thread takes; arrays may die in any. Spare memory outlives a pass, so that the next starts with it."""

    _free: deque[_Allocation] = deque(maxlen=_SPARE)

    def __init__(self) -> None:
        self.taken = 0  # Bytes, in all.

    def _spare(self, size: int) -> _Allocation:
        # The allocation freed last is the likeliest to be in the processor's cache.
        try:
            for _ in range(len(self._free)):
                if size <= (allocation := self._free.pop()).size <= 2 * size:
                    return allocation
                self._free.appendleft(allocation)
        except IndexError:
            pass
        memory = np.empty(size + size // 8, np.uint8)
        return _Allocation(memory, address(memory), len(memory))

    def trim(self) -> None:
        """At the end of a pass, lets go of all but a few small allocations."""
        with suppress(IndexError):
            while sum(allocation.size for allocation in self._free.copy()) > _KEPT_BYTES:
                self._free.popleft()

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        dtype = np.dtype(dtype)
        size = math.prod(shape) * dtype.itemsize
        self.taken += size
        if size < _SMALL:
            return np.empty(shape, dtype)
        return np.asarray(_Lease(self._spare(size), self._free, shape, dtype))
