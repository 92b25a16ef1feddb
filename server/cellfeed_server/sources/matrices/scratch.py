"""Room on a local disk, for copies of arrays whose own layout is too costly to read by row.

One such layout is chunks that are too large to decode again for each page. They are decoded once, into scratch.
"""

import math
import mmap
import os
import shutil
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from cellfeed_proto.errors import DataError, Exhausted
from cellfeed_proto.native import Array, address
from cellfeed_server import owners
from cellfeed_server.posix import read_pieces
from cellfeed_server.sources.base import Stored, Tile, expand_ranges, offsets_of

_COPIES = owners.Turns(1)  # At decoding huge chunks, so that few of them are in memory at a time.
_MOST_CHUNK_ENTRIES = 8_000_000  # Of a sparse matrix's arrays. A page has no more, unless one chunk does.
_MOST_BAND_ENTRIES = 6_000_000  # Making a page of a band takes 16 bytes an entry.
_MOST_BAND_ROWS = 1 << 16  # No page has more.
_MOST_CHUNK_BYTES = 64 << 20  # Each reading thread may hold one.
_IN_MEMORY = {"tmpfs", "ramfs", "devtmpfs", "hugetlbfs", "rootfs"}
_LASTING_FOLDER = "/var/tmp"


class GivesWay(Protocol):
    def give_way(self) -> None:
        """Drops its optional room."""


OPTIONAL_USERS: "weakref.WeakSet[GivesWay]" = weakref.WeakSet()


def folder() -> str:
    """TMPDIR. Without one it is /tmp, or /var/tmp on the systems that keep /tmp in memory."""
    if chosen := os.environ.get("TMPDIR"):
        return os.path.abspath(chosen)
    has_a_better = _is_in_memory("/tmp") and os.access(_LASTING_FOLDER, os.W_OK) and not _is_in_memory(_LASTING_FOLDER)
    return _LASTING_FOLDER if has_a_better else "/tmp"


def free_disk() -> int:
    """The bytes that are free for scratch. A file system in memory has none."""
    with suppress(OSError):
        return 0 if _is_in_memory(folder()) else shutil.disk_usage(folder()).free
    return 0


@cache
def _is_in_memory(path: str) -> bool:
    with suppress(OSError):
        device = os.stat(path).st_dev
        for mount in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
            place, _, kind = mount.partition(" - ")
            if place.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                return kind.split()[0] in _IN_MEMORY
    return False


class _ScratchFile:
    """One nameless file for all copies: one descriptor, and nothing left behind by a crash."""

    _current: "weakref.ref[_ScratchFile] | None" = None
    _making = threading.Lock()

    def __init__(self) -> None:
        try:
            with tempfile.TemporaryFile(prefix="cellfeed-", dir=folder()) as file:
                self.descriptor = os.dup(file.fileno())
        except OSError as error:
            cause = f"no file can be made in {folder()} ({error.strerror}) to copy it by rows"
            raise Exhausted(f"{cause}; set TMPDIR to a folder on a disk with room") from None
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
                self._gaps[start + size] = stop
                self._gap_before[stop] = start + size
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
            with suppress(OSError):  # Where the room before it is not yet written, this grows the file.
                os.ftruncate(self.descriptor, low)
            return
        self._gaps[low] = high
        self._gap_before[high] = low
        # Where the system cannot punch a hole, the gap is only used again.
        with (
            suppress(AttributeError, OSError, ValueError),
            mmap.mmap(self.descriptor, stop - start, offset=start) as gap,
        ):
            gap.madvise(mmap.MADV_REMOVE)


class Scratch:
    """`size` bytes in `folder()`, which are given back when the last reference goes.

    On a full disk, room that is `optional` gives way to room that is not.
    """

    def __init__(self, size: int, optional: bool = False) -> None:
        self._optional = optional
        self._file = _ScratchFile.shared()
        self.start, stop = self._file.take(size)
        self.size = size
        self.descriptor = self._file.descriptor
        weakref.finalize(self, self._file.release, self.start, stop).atexit = False

    def __getstate__(self) -> None:
        raise TypeError("a descriptor means nothing in another process")

    def write(self, entries: Array, offset: int) -> None:
        data = np.ascontiguousarray(entries).reshape(-1).view(np.uint8).data
        if offset + len(data) > self.size:  # The room after it is another source's.
            raise DataError("it grew while it was being copied; open it again when it is whole")
        if self._wrote(data, offset):
            return
        if not self._optional:
            for user in list(OPTIONAL_USERS):
                user.give_way()
        if self._optional or not self._wrote(data, offset):
            raise Exhausted(f"no room in {folder()} to copy it by rows; set TMPDIR to a larger disk")

    def _wrote(self, data: memoryview, offset: int) -> bool:
        try:
            while data:
                written = os.pwrite(self._file.descriptor, data, self.start + offset)
                data = data[written:]
                offset = offset + written
        except OSError:
            return False
        return True

    def read(self, dtype: np.dtype[Any], starts: Array, stops: Array, offset: int = 0) -> Array:
        """Ranges of the entries that were written from `offset` on, end to end."""
        places = offsets_of(stops - starts)
        entries = np.empty(places[-1], dtype)
        item = dtype.itemsize
        targets = address(entries) + places[:-1] * item
        sources = self.start + offset + starts * item
        if not read_pieces(self._file.descriptor, targets, (stops - starts) * item, sources):
            raise DataError(f"its copy in {folder()} cannot be read; restart the server")
        return entries


class GrowingScratch:
    """Scratch room of a size that is not known beforehand. A place is an offset in the file that all copies share.

    It grows by at least `step` bytes at a time, which take no disk until they are written. Any thread may append.
    """

    __slots__ = ("_extents", "_filled", "_lock", "_optional", "_step")

    def __init__(self, step: int = 0, optional: bool = False) -> None:
        self._optional = optional
        self._step = step
        self._extents: list[Scratch] = []
        self._filled = 0  # Of the last extent.
        self._lock = threading.Lock()

    def append(self, data: Array) -> int:
        """Gives the place of its first byte."""
        with self._lock:
            if not self._extents or self._filled + data.nbytes > self._extents[-1].size:
                self._extents.append(Scratch(max(data.nbytes, self._step), self._optional))
                self._filled = 0
            extent = self._extents[-1]
            offset = self._filled
            self._filled += data.nbytes
        extent.write(data, offset)
        return extent.start + offset

    def read(self, starts: Array, stops: Array) -> Array:
        """The bytes of ranges of places, end to end."""
        first = self._extents[0]
        return first.read(np.dtype(np.uint8), starts, stops, -first.start)


class Unchunked(Stored):
    """Until `prepare` has made the copy, each read passes through the chunks again. That suits a sample."""

    def __init__(self, array: Stored) -> None:
        self._array = array
        self.shape = array.shape
        self.dtype = array.dtype
        self.fast = array.fast
        self.decode_bytes = array.decode_bytes
        self.storage = f"{array.storage} (decoded at first use)"
        self._copy: tuple[Scratch, dict[int, int]] | None = None  # With each strip's first column and width.
        self._work = owners.SharedWork()
        self._width = array.shape[1] if len(array.shape) > 1 else 1
        self._entry = np.dtype((self.dtype, (math.prod(array.shape[2:]),)))

    def prepare(self) -> None:
        if self._copy is None:
            self._work.run(self._copy_once)

    def _copy_once(self) -> None:
        if self._copy is None:
            with _COPIES.take():
                self._copy = self._write_copy()

    def _strip_start(self, column: int) -> int:
        return column * self.shape[0] * self._entry.itemsize

    def _write_copy(self) -> tuple[Scratch, dict[int, int]]:
        """The copy keeps the tiles' columns as strips, each in row order, so that a tile is one write."""
        scratch = Scratch(self._strip_start(self._width))
        strips = {}
        band = self._array.chunk
        for start in range(0, self.shape[0], band):
            for row, column, values in self._tiles_in_3d(start, min(start + band, self.shape[0])):
                owners.check()
                strips[column] = values.shape[1]
                scratch.write(values, self._strip_start(column) + row * values[0].nbytes)
        return scratch, strips

    def _tiles_in_3d(self, start: int, stop: int) -> Iterator[Tile]:
        for row, column, values in self._array.tiles(start, stop):
            yield Tile(row, column, values.reshape(len(values), -1, *self._entry.shape))

    def read(self, starts: Array, stops: Array) -> Array:
        rows = expand_ranges(starts, stops)
        out = np.empty((len(rows), self._width), self._entry)
        if self._copy is None:
            for place, column, values in self._array.tiles_of(rows):
                values = values.reshape(len(values), -1, *self._entry.shape)
                out[place : place + len(values), column : column + values.shape[1]] = values
        else:
            scratch, strips = self._copy
            for column, width in strips.items():
                strip = scratch.read(self._entry, starts * width, stops * width, self._strip_start(column))
                out[:, column : column + width] = strip.reshape(len(rows), width, -1)
        return out.reshape(len(rows), *self.shape[1:])


def with_small_chunks(array: Stored) -> Stored:
    """For one of a sparse matrix's arrays."""
    return Unchunked(array) if array.chunk > _MOST_CHUNK_ENTRIES and 0 not in array.shape else array


def band_fits_a_page(array: Stored, row_entries: float) -> bool:
    """Whether a page that keeps `row_entries` numbers of each row can span a band, so that a chunk is decoded once."""
    band = min(array.chunk, array.shape[0])
    if band <= 1 or not row_entries:
        return True
    small = band <= _MOST_BAND_ROWS and band * row_entries <= _MOST_BAND_ENTRIES
    return small and array.chunk_bytes <= _MOST_CHUNK_BYTES
