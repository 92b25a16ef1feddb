"""Room on a local disk, for copies of arrays whose own layout is too costly to read by row."""

import mmap
import os
import tempfile
import threading
import weakref
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np

from cellfeed_proto.errors import DataError, Exhausted
from cellfeed_proto.native import Array, address
from cellfeed_server.posix import read_pieces
from cellfeed_server.sources.base import offsets_of

COPYING = threading.RLock()  # Held while huge chunks are decoded, so that only one uses memory at a time.


class _ScratchFile:
    """One nameless file for all copies: one descriptor, and nothing left behind by a crash."""

    _current: "weakref.ref[_ScratchFile] | None" = None
    _making = threading.Lock()

    def __init__(self) -> None:
        self.descriptor, name = tempfile.mkstemp(prefix="cellfeed-")
        os.unlink(name)
        weakref.finalize(self, os.close, self.descriptor)
        self._end = 0
        self._gaps: dict[int, int] = {}  # From each free extent's start to its stop.
        self._gap_before: dict[int, int] = {}  # And back.
        self._released = deque[tuple[int, int]]()
        self._lock = threading.Lock()

    @classmethod
    def shared(cls) -> "_ScratchFile":
        with cls._making:
            file = (cls._current() if cls._current else None) or cls()
            cls._current = weakref.ref(file)
        return file

    def take(self, size: int) -> tuple[int, int]:
        """The start and stop of an extent, in a gap if one is large enough."""
        size = (size // mmap.ALLOCATIONGRANULARITY + 1) * mmap.ALLOCATIONGRANULARITY
        with self._lock:
            start = next((start for start, stop in self._gaps.items() if stop - start >= size), self._end)
            if start == self._end:
                self._end += size
            elif (stop := self._remove_gap(start)) > start + size:
                self._gaps[start + size], self._gap_before[stop] = stop, start + size
        self._free_released()
        return start, start + size

    def release(self, start: int, stop: int) -> None:
        """The garbage collector may call this in a thread that holds the lock, so it never waits for that."""
        self._released.append((start, stop))
        self._free_released()

    def _free_released(self) -> None:
        while self._released and self._lock.acquire(blocking=False):
            try:
                while self._released:
                    self._free(*self._released.popleft())
            finally:
                self._lock.release()

    def _remove_gap(self, start: int) -> int:
        stop = self._gaps.pop(start)
        del self._gap_before[stop]
        return stop

    def _free(self, start: int, stop: int) -> None:
        low = self._gap_before.get(start, start)
        if low < start:
            self._remove_gap(low)
        high = self._remove_gap(stop) if stop in self._gaps else stop
        if high == self._end:
            self._end = low
            os.ftruncate(self.descriptor, low)
            return
        self._gaps[low], self._gap_before[high] = high, low
        # Where the system cannot punch a hole, the gap is only used again.
        with (
            suppress(AttributeError, OSError, ValueError),
            mmap.mmap(self.descriptor, stop - start, offset=start) as gap,
        ):
            gap.madvise(mmap.MADV_REMOVE)


class Scratch:
    """`size` bytes in TMPDIR, which are given back when the last reference goes."""

    def __init__(self, size: int) -> None:
        self._file = _ScratchFile.shared()
        (self.start, stop), self._size = self._file.take(size), size
        weakref.finalize(self, self._file.release, self.start, stop).atexit = False

    def __getstate__(self) -> None:
        raise TypeError("a descriptor means nothing in another process")

    def write(self, entries: Array, offset: int) -> None:
        data = np.ascontiguousarray(entries).reshape(-1).view(np.uint8).data
        if offset + len(data) > self._size:  # The room after it is another source's.
            raise DataError("it grew while it was being copied; open it again when it is whole")
        try:
            while data:
                written = os.pwrite(self._file.descriptor, data, self.start + offset)
                data, offset = data[written:], offset + written
        except OSError:
            raise Exhausted(
                f"no room in {tempfile.gettempdir()} to copy it by rows; set TMPDIR to a larger disk"
            ) from None

    def read(self, dtype: np.dtype[Any], starts: Array, stops: Array, offset: int = 0) -> Array:
        """Ranges of the entries that were written from `offset` on, end to end."""
        places = offsets_of(stops - starts)
        entries, item = np.empty(places[-1], dtype), dtype.itemsize
        targets, sources = address(entries) + places[:-1] * item, self.start + offset + starts * item
        if not read_pieces(self._file.descriptor, targets, (stops - starts) * item, sources):
            raise DataError(f"its copy in {tempfile.gettempdir()} cannot be read; restart the server")
        return entries


class GrowingScratch:
    """Scratch room of a size that is not known beforehand. A place is an offset in the file that all copies share."""

    __slots__ = ("_extents",)

    def __init__(self) -> None:
        self._extents: list[Scratch] = []

    def append(self, data: Array) -> int:
        """Gives the place of its first byte."""
        extent = Scratch(data.nbytes)
        extent.write(data, 0)
        self._extents.append(extent)
        return extent.start

    def read(self, starts: Array, stops: Array) -> Array:
        """The bytes of ranges of places, end to end."""
        first = self._extents[0]
        return first.read(np.dtype(np.uint8), starts, stops, -first.start)
