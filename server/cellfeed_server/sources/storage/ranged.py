"""A file that is read by ranges, all of one version. Threads may share it, and it holds nothing open."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from cellfeed_proto.errors import DataError
from cellfeed_proto.native import Array, address
from cellfeed_server.config.options import SourceSpec
from cellfeed_server.posix import read_pieces
from cellfeed_server.sources.base import Meter, offsets_of
from cellfeed_server.sources.chunk_reader import CUT_SHORT, FAULTS
from cellfeed_server.sources.storage.files import PinnedFile

Offsets = Sequence[int] | Array


class RangedFile:
    """A read raises DataError if the file has changed, and Unavailable for a fault that may pass."""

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
        self._file, self._position = file, 0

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
        self.files, self.meter = PinnedFile(path), Meter()
        self.path, self.size, self.version = self.files.path, self.files.status.size, self.files.version
        self.stamp = self.files.status.stamp

    def check(self) -> None:
        self.files.check()

    def _read_to(self, out: Array, places: Array, starts: Array, stops: Array) -> None:
        with self.files.descriptor() as descriptor:
            if not read_pieces(descriptor, address(out) + places, stops - starts, np.ascontiguousarray(starts)):
                raise DataError(FAULTS[CUT_SHORT])
