"""Memory for cached pages, in huge pages. From malloc, page faults cost six times as much as filling it."""

import mmap
import threading
import weakref
from contextlib import suppress

import numpy as np

from cellfeed_proto.native import Array

_REGION_BYTES = 64 << 20
_SMALL = 16 * mmap.PAGESIZE  # Below this, rounding to the system's pages would waste too much.


class Arena(threading.local):
    """Hands out consecutive stretches of large regions, and never the same one twice.

    A dropped buffer's memory goes straight back to the system, so the gaps cost only addresses and need no free list.
    Each thread has its own region: two that touch a new huge page at once each clear one, and one is thrown away.
    """

    def __init__(self) -> None:
        self._region: mmap.mmap | None = None
        self._used = 0

    def allocate(self, size: int) -> Array:
        if size < _SMALL:
            return np.empty(size, np.uint8)
        rounded = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        if self._region is None or self._used + rounded > len(self._region):
            self._region, self._used = mmap.mmap(-1, max(rounded, _REGION_BYTES), mmap.MAP_PRIVATE), 0
            _advise(self._region, "MADV_HUGEPAGE")
        region, start = self._region, self._used
        self._used += rounded
        buffer = np.frombuffer(region, np.uint8, size, start)
        weakref.finalize(buffer, _give_back, region, start, rounded).atexit = False
        return buffer


def _give_back(region: mmap.mmap, start: int, size: int) -> None:
    _advise(region, "MADV_NOHUGEPAGE")  # Or the system would fill the gap again to make a huge page.
    _advise(region, "MADV_DONTNEED", start, size)


def _advise(region: mmap.mmap, advice: str, *extent: int) -> None:
    with suppress(AttributeError, OSError):  # Not every system has huge pages.
        region.madvise(getattr(mmap, advice), *extent)
