"""Decodes a gzip chunk a little at a time. libdeflate is faster, but needs all of a chunk in memory, twice."""

import zlib
from collections.abc import Callable, Iterator

import numpy as np

from cellfeed_proto.errors import DataError
from cellfeed_proto.native import Array
from cellfeed_server.sources.base import Meter
from cellfeed_server.sources.chunk_reader import CUT_SHORT, FAULTS, UNDECODABLE

_STEP = 1 << 20
ReadAt = Callable[[int, int], bytes]  # Takes a size and an offset, as `os.pread` does.


class _GzipStream:
    def __init__(self, read_at: ReadAt, offset: int, size: int, meter: Meter) -> None:
        self._read_at = read_at
        self._offset = offset
        self._end = offset + size
        self._meter = meter
        self._inflater = zlib.decompressobj()

    def fork(self) -> "_GzipStream":
        """Another stream, at the same place."""
        other = _GzipStream(self._read_at, self._offset, self._end - self._offset, self._meter)
        other._inflater = self._inflater.copy()
        return other

    def _next(self, most: int) -> bytes:
        """Up to `most` bytes, or none at the end."""
        while not self._inflater.eof:
            source = self._inflater.unconsumed_tail or self._more_input()
            try:
                part = self._inflater.decompress(source, most)
            except zlib.error:
                raise DataError(FAULTS[UNDECODABLE]) from None
            if part:
                return part
            if not source:
                break
        return b""

    def _more_input(self) -> bytes:
        size = min(_STEP, self._end - self._offset)
        if len(source := self._read_at(size, self._offset)) < size:
            raise DataError(FAULTS[CUT_SHORT])
        self._offset += size
        self._meter.add(size)
        return source

    def parts(self, size: int) -> Iterator[bytes]:
        while size:
            if not (part := self._next(min(size, _STEP))):
                raise DataError(FAULTS[UNDECODABLE])
            size -= len(part)
            yield part

    def skip(self, size: int) -> None:
        for _ in self.parts(size):
            pass

    def finish(self) -> None:
        """The checksum comes last, so nothing is known to be sound until this returns."""
        if self._next(1) or not self._inflater.eof:
            raise DataError(FAULTS[UNDECODABLE])


def inflate_in_steps(
    read_at: ReadAt, offset: int, size: int, decoded_size: int, step: int, planes: int, meter: Meter
) -> Iterator[Array]:
    """A chunk's bytes, `step` at a time. After HDF5's shuffle filter, it has a plane for each byte of a number."""
    streams = [_GzipStream(read_at, offset, size, meter)]
    for _ in range(1, planes):
        streams.append(streams[-1].fork())
        streams[-1].skip(decoded_size // planes)
    for start in range(0, decoded_size, step):
        out = np.empty((min(step, decoded_size - start) // planes, planes), np.uint8)
        for plane, stream in enumerate(streams):
            out[:, plane] = np.frombuffer(b"".join(stream.parts(len(out))), np.uint8)
        yield out.reshape(-1)
    streams[-1].finish()
