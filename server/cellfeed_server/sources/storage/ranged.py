"""A file that is read by ranges, all of one version; and the parts of one that are held in memory."""

import io
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache

from cellfeed_proto.errors import DataError
from cellfeed_proto.native import Array, address
from cellfeed_server.config.options import SourceSpec
from cellfeed_server.posix import read_pieces
from cellfeed_server.sources.base import Meter, expand_ranges, offsets_of
from cellfeed_server.sources.chunk_reader import CUT_SHORT, FAULTS
from cellfeed_server.sources.storage.files import PinnedFile

Offsets = Sequence[int] | Array
Ranges = tuple[Array, Array]  # Starts and stops.
BLOCK_BYTES = 64 << 10
_MOST_KEPT_BYTES = 64 << 20  # Of what one file's opening reads.
_OPENING = "blocks read by opening"
_recent: "LRUCache[tuple[int, int], bytes]" = LRUCache(32 << 20, len)  # Of all files, by owner and block number.
_recent_lock = threading.Lock()
_owners = itertools.count()


class RangedFile:
    """Threads may share it, and it holds nothing open.

    A read raises DataError if the file has changed, and Unavailable for a fault that may pass.
    """

    path: str  # Fit to be shown.
    size: int
    version: str
    stamp: str  # Differs after anything is done to the file. Empty if its server does not tell.
    meter: Meter
    files: PinnedFile | None = None  # What `Source.files` takes. None for a URL.

    def renewed(self, spec: SourceSpec) -> SourceSpec:
        """The spec, with the newest signature that was given for this file."""
        return spec

    def check(self) -> None:
        raise NotImplementedError

    def _read_to(self, out: Array, places: Array, starts: Array, stops: Array) -> None:
        raise NotImplementedError

    def read_joined(self, starts: Offsets, stops: Offsets, meter: Meter | None = None) -> Array:
        """The ranges end to end, as uint8. They may be in any order. By URL, near ones are merged and all go at once.

        The bytes are counted on `meter`, if one is given in place of the file's own.
        """
        starts, stops = np.asarray(starts, np.int64), np.asarray(stops, np.int64)
        if ((starts < 0) | (stops < starts) | (stops > self.size)).any():
            raise DataError(FAULTS[CUT_SHORT])
        places = offsets_of(stops - starts)
        out = np.empty(places[-1], np.uint8)
        self._read_to(out, places[:-1], starts, stops)
        (meter or self.meter).add(len(out))
        return out

    def read_ranges(self, starts: Offsets, stops: Offsets) -> list[Array]:
        """`read_joined`, as an array for each range."""
        return np.split(self.read_joined(starts, stops), np.cumsum(np.subtract(stops, starts), dtype=np.int64))[:-1]

    def read(self, start: int, stop: int) -> bytes:
        """Fewer bytes at the file's end."""
        return self.read_joined([min(start, self.size)], [min(stop, self.size)]).tobytes()

    def stream(self, buffer_bytes: int = 1 << 16) -> io.BufferedReader:
        """A seekable binary file, for one thread. To scan a URL give a buffer of some MiB, which fills in parallel."""
        return io.BufferedReader(RangeCursor(self), buffer_bytes)


class RangeCursor(io.RawIOBase):
    """A file object with no buffer."""

    def __init__(self, file: RangedFile) -> None:
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError("cannot seek before the file's start")
        self._position = position
        return position

    def readall(self) -> bytes:
        return self.read(max(self._file.size - self._position, 0)) or b""

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        start, stop = (min(self._position + size, self._file.size) for size in (0, len(target)))
        target[: stop - start] = self._bytes(start, stop)
        self._position += stop - start
        return stop - start

    def _bytes(self, start: int, stop: int) -> Any:
        return self._file.read_joined([start], [stop]).data


class LocalFile(RangedFile):
    files: PinnedFile

    def __init__(self, path: str) -> None:
        self.files = PinnedFile(path)
        self.meter = Meter()
        self.path = self.files.path
        self.size = self.files.status.size
        self.version = self.files.version
        self.stamp = self.files.status.stamp

    def check(self) -> None:
        self.files.check()

    def _read_to(self, out: Array, places: Array, starts: Array, stops: Array) -> None:
        with self.files.descriptor() as descriptor:
            if not read_pieces(descriptor, address(out) + places, stops - starts, np.ascontiguousarray(starts)):
                raise DataError(FAULTS[CUT_SHORT])


def union(starts: Array, stops: Array) -> Ranges:
    """The same bytes, as ascending ranges of which no two touch."""
    kept = np.flatnonzero(stops > starts)
    order = kept[np.argsort(starts[kept], kind="stable")]
    starts = starts[order]
    reach = np.maximum.accumulate(stops[order])
    apart = np.flatnonzero(starts[1:] > reach[:-1])
    return np.concatenate((starts[:1], starts[apart + 1])), np.concatenate((reach[apart], reach[-1:]))


class Extents:
    """`data` holds the ranges of a `union` end to end."""

    def __init__(self, starts: Array, stops: Array, data: Array) -> None:
        self._starts = starts
        self._stops = stops
        self._places = offsets_of(stops - starts)[:-1]
        self.data = data
        self._table = np.concatenate(([len(starts)], starts, stops, address(data) + self._places), dtype=np.int64)

    @property
    def descriptor(self) -> int:
        """For `posix.read_fully`, for as long as this lives. A read outside the ranges fails."""
        return -address(self._table)

    def find(self, start: int, stop: int) -> Array | None:
        number = int(self._starts.searchsorted(start, "right")) - 1
        if number < 0 or stop > self._stops[number]:
            return None
        place = self._places[number] + start - self._starts[number]
        return self.data[place : place + stop - start]


class DiskNotes(NamedTuple):
    """Named bytes about one version of one file, which outlive the server if it has a disk cache."""

    recall: Callable[[str], bytes | None] = lambda name: None
    keep: Callable[[str, bytes], object] = lambda name, data: None


class BlockCache:
    def __init__(self, file: RangedFile, notes: DiskNotes) -> None:
        self._file = file
        self._notes = notes
        self._owner = next(_owners)
        self._kept: dict[int, bytes] | None = None

    @contextmanager
    def opening(self) -> Iterator[None]:
        """The blocks that are read inside are noted on disk, and the next server starts with them."""
        self._kept = kept = _unpacked(self._notes.recall(_OPENING))
        recalled = len(kept)
        try:
            yield
        finally:
            self._kept = None
        if len(kept) > recalled:
            self._notes.keep(_OPENING, _packed(kept))
        with _recent_lock:
            _recent.update(((self._owner, number), block) for number, block in kept.items())

    def has_room_to_keep(self, size: int) -> bool:
        return self._kept is not None and size + len(self._kept) * BLOCK_BYTES <= _MOST_KEPT_BYTES

    def _block(self, number: int) -> bytes | None:
        if self._kept is not None and number in self._kept:
            return self._kept[number]
        with _recent_lock:
            return _recent.get((self._owner, number))

    def find(self, start: int, stop: int) -> bytes | None:
        """The range, if that takes no request."""
        parts = [(self._block(number), part) for number, part in _parts(start, stop)]
        return None if any(block is None for block, _ in parts) else b"".join(b[part] for b, part in parts if b)

    def holds(self, starts: Array, stops: Array) -> bool:
        return all(self._block(number) is not None for number in _numbers(starts, stops))

    def read_joined(self, starts: Array, stops: Array) -> Array:
        """`RangedFile.read_joined`, for ranges that lie within the file."""
        blocks = {number: self._block(number) or b"" for number in _numbers(starts, stops)}
        missing = np.array([number for number, block in blocks.items() if not block], np.int64)
        fetched = self._file.read_ranges(
            missing * BLOCK_BYTES, np.minimum((missing + 1) * BLOCK_BYTES, self._file.size)
        )
        for number, data in zip(missing.tolist(), fetched, strict=True):
            blocks[number] = data.tobytes()
            self._add(number, blocks[number])
        ranges = zip(starts.tolist(), stops.tolist(), strict=True)
        parts = (blocks[number][part] for start, stop in ranges for number, part in _parts(start, stop))
        return np.frombuffer(b"".join(parts), np.uint8)

    def _add(self, number: int, block: bytes) -> None:
        if self._kept is not None and self.has_room_to_keep(BLOCK_BYTES):
            self._kept[number] = block
        else:
            with _recent_lock:
                _recent[self._owner, number] = block


def _numbers(starts: Array, stops: Array) -> list[int]:
    return np.unique(expand_ranges(starts // BLOCK_BYTES, -(-stops // BLOCK_BYTES))).tolist()


def _parts(start: int, stop: int) -> Iterator[tuple[int, slice]]:
    for number in range(start // BLOCK_BYTES, -(-stop // BLOCK_BYTES)):
        yield number, slice(max(start - number * BLOCK_BYTES, 0), stop - number * BLOCK_BYTES)


def _packed(blocks: dict[int, bytes]) -> bytes:
    """Their count, their ascending numbers, and their bytes. Only a file's last block is short."""
    numbers = sorted(blocks)
    return b"".join([np.array([len(numbers), *numbers], "<i8").tobytes(), *(blocks[number] for number in numbers)])


def _unpacked(data: bytes | None) -> dict[int, bytes]:
    if data is None:
        return {}
    numbers = np.frombuffer(data, "<i8", int.from_bytes(data[:8], "little"), 8)
    places = range(8 + numbers.nbytes, len(data), BLOCK_BYTES)
    return {number: data[place : place + BLOCK_BYTES] for number, place in zip(numbers.tolist(), places, strict=True)}
