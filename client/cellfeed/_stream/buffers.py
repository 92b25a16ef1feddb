"""Memory for batches, used again once the caller has let go of it.

Fresh memory costs a page fault for every 4 KiB, more than unpacking into it, and the trainer's allocator is not ours
to tune.
"""

import math
import weakref
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np

from cellfeed_proto.native import Array

_SMALL = 128 << 10
_SPARE = 12
_KEPT_BYTES = 48 << 20


class Buffers:
    """One thread takes; arrays may die in any. Spare blocks outlive a pass, so that the next starts with them."""

    _free: deque[Array] = deque(maxlen=_SPARE)

    def __init__(self) -> None:
        self.taken = 0  # Bytes, in all.

    def _spare(self, size: int) -> Array:
        # The block freed last is the likeliest to be in the processor's cache.
        with suppress(IndexError):
            for _ in range(len(self._free)):
                if size <= len(block := self._free.pop()) <= 2 * size:
                    return block
                self._free.appendleft(block)
        return np.empty(size + size // 8, np.uint8)

    def trim(self) -> None:
        """At the end of a pass, lets go of all but a few small blocks."""
        with suppress(IndexError):
            while sum(map(len, self._free.copy())) > _KEPT_BYTES:
                self._free.popleft()

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        self.taken += size
        if size < _SMALL:
            return np.empty(shape, dtype)
        block = self._spare(size)
        # Every view and tensor made from `flat` keeps it alive, so its death means that the block is free.
        flat = np.frombuffer(block.data, dtype, math.prod(shape))
        weakref.finalize(flat, self._free.append, block).atexit = False
        return flat.reshape(shape)
