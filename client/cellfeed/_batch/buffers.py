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


class Block(NamedTuple):
    memory: Array
    start: int
    size: int


class _Loan:
    """Every view and tensor of an array made from this keeps it alive, so its death means that the block is free."""

    __slots__ = ("__array_interface__", "_block", "_free")

    def __init__(self, block: Block, free: deque[Block], shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._block, self._free = block, free
        self.__array_interface__ = {"version": 3, "data": (block.start, False), "shape": shape, "typestr": dtype.str}

    def __del__(self) -> None:
        self._free.append(self._block)


class Buffers:
    """One thread takes; arrays may die in any. Spare blocks outlive a pass, so that the next starts with them."""

    _free: deque[Block] = deque(maxlen=_SPARE)

    def __init__(self) -> None:
        self.taken = 0  # Bytes, in all.

    def _spare(self, size: int) -> Block:
        # The block freed last is the likeliest to be in the processor's cache.
        try:
            for _ in range(len(self._free)):
                if size <= (block := self._free.pop()).size <= 2 * size:
                    return block
                self._free.appendleft(block)
        except IndexError:
            pass
        memory = np.empty(size + size // 8, np.uint8)
        return Block(memory, address(memory), len(memory))

    def trim(self) -> None:
        """At the end of a pass, lets go of all but a few small blocks."""
        with suppress(IndexError):
            while sum(block.size for block in self._free.copy()) > _KEPT_BYTES:
                self._free.popleft()

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        dtype = np.dtype(dtype)
        size = math.prod(shape) * dtype.itemsize
        self.taken += size
        if size < _SMALL:
            return np.empty(shape, dtype)
        return np.asarray(_Loan(self._spare(size), self._free, shape, dtype))
