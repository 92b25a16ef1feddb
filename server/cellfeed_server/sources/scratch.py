"""Room on a local disk, for copies of arrays whose own layout is too costly to read by row."""

import mmap
import os
import tempfile
import threading
import weakref
from contextlib import suppress
from typing import Any

import numpy as np

from cellfeed_proto.errors import DataError, Exhausted
from cellfeed_proto.native import Array, address
from cellfeed_server.posix import read_pieces
from cellfeed_server.sources.base import offsets_of

COPYING = threading.RLock()  # Held while a copy is made, so that only one uses memory at a time.


class _ScratchFile:
    """One nameless file for all copies: one descriptor, and nothing left behind by a crash."""

    _current: "weakref.ref[_ScratchFile] | None" = None

    def __init__(self) -> None:
        self.descriptor, name = tempfile.mkstemp(prefix="cellfeed-")
        os.unlink(name)
        weakref.finalize(self, os.close, self.descriptor)
        self._taken: dict[int, int] = {}  # From each extent's start to its stop.
        self._lock = threading.RLock()  # The garbage collector may release an extent in a thread that holds it.

    @classmethod
    def shared(cls) -> "_ScratchFile":
        file = (cls._current() if cls._current else None) or cls()
        cls._current = weakref.ref(file)
        return file

    def take(self, size: int) -> int:
        """The start of the first gap that is large enough."""
        size = (size // mmap.ALLOCATIONGRANULARITY + 1) * mmap.ALLOCATIONGRANULARITY
        with self._lock:
            start = 0
            for other_start, other_stop in sorted(self._taken.copy().items()):
                if start + size <= other_start:
                    break
                start = other_stop
            self._taken[start] = start + size
        return start

    def release(self, start: int) -> None:
        with self._lock:
            stop = self._taken.pop(start)
            end = max(self._taken.copy().values(), default=0)
            if end < stop:
                os.ftruncate(self.descriptor, end)
                return
            # Where the system cannot punch a hole, the gap is only used again.
            with (
                suppress(AttributeError, OSError, ValueError),
                mmap.mmap(self.descriptor, stop - start, offset=start) as gap,
            ):
                gap.madvise(mmap.MADV_REMOVE)


class Scratch:
    """`size` bytes in TMPDIR, which are given back when the last reference goes. Make it with `COPYING` held."""

    def __init__(self, size: int) -> None:
        self._file = _ScratchFile.shared()
        self._start, self._size = self._file.take(size), size
        weakref.finalize(self, self._file.release, self._start).atexit = False

    def __getstate__(self) -> None:
        raise TypeError("a descriptor means nothing in another process")

    def write(self, entries: Array, offset: int) -> None:
        data = np.ascontiguousarray(entries).reshape(-1).view(np.uint8).data
        if offset + len(data) > self._size:  # The room after it is another source's.
            raise DataError("it grew while it was being copied; open it again when it is whole")
        try:
            while data:
                written = os.pwrite(self._file.descriptor, data, self._start + offset)
                data, offset = data[written:], offset + written
        except OSError:
            raise Exhausted(
                f"no room in {tempfile.gettempdir()} to copy it by rows; set TMPDIR to a larger disk"
            ) from None

    def read(self, dtype: np.dtype[Any], starts: Array, stops: Array, offset: int = 0) -> Array:
        """Ranges of the entries that were written from `offset` on, end to end."""
        places = offsets_of(stops - starts)
        entries, item = np.empty(places[-1], dtype), dtype.itemsize
        targets, sources = address(entries) + places[:-1] * item, self._start + offset + starts * item
        if not read_pieces(self._file.descriptor, targets, (stops - starts) * item, sources):
            raise DataError(f"its copy in {tempfile.gettempdir()} cannot be read; restart the server")
        return entries
