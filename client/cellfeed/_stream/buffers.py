"""Memory for batches, used again once the caller has let go of it.

Fresh memory costs a page fault for every 4 KiB, more than unpacking into it, and the trainer's allocator is not ours
to tune.
"""

import math
import weakref
from collections import deque
from typing import Any

import numpy as np

from cellfeed_proto.native import Array

_SMALL = 128 << 10
_SPARE = 12


class Buffers:
    """One thread takes; arrays may die in any."""

    def __init__(self) -> None:
        self._free: deque[Array] = deque(maxlen=_SPARE)
        self.taken = 0  # Bytes, in all.

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        self.taken += size
        if size < _SMALL:
            return np.empty(shape, dtype)
        for _ in range(len(self._free)):
            # The block freed last is the likeliest to be in the processor's cache.
            block = self._free.pop()
            if size <= len(block) <= 2 * size:
                break
            self._free.appendleft(block)
        else:
            block = np.empty(size + size // 8, np.uint8)
        # Every view and tensor made from `flat` keeps it alive, so its death means that the block is free.
        flat = np.frombuffer(block.data, dtype, math.prod(shape))
        weakref.finalize(flat, self._free.append, block).atexit = False
        return flat.reshape(shape)
