"""Local files, with the means to notice that they have changed.

Another size or modification time is a change. Another inode or ctime only may be one: `cp -p` over a file and `chmod`
look alike, and a mounted bucket numbers its files anew. Such a file has a new `stamp`, and must be read afresh.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from cellfeed_proto.keyed import digest
from cellfeed_server.sources.base import changed

_WHOLE_BYTES = 1 << 20
_RANGES, _RANGE_BYTES = 16, 16 << 10
_REST, _LONGEST_TRUST = 20, 300.0


class FileStatus(NamedTuple):
    size: int
    written: str  # The size and modification time, or an object's tag.
    version: str  # Released disk caches name their files by it, so its form must stay.
    stamp: str = ""  # Differs after anything at all is done to a local file.
    changed_at: int = 0  # Its ctime, in nanoseconds.

    @classmethod
    def of(cls, status: os.stat_result) -> "FileStatus":
        written = f"{status.st_size}:{status.st_mtime_ns}"
        version = f"{written}:{status.st_ino}"
        return cls(status.st_size, written, version, f"{version}:{status.st_ctime_ns}", status.st_ctime_ns)


def trusted_for(took: float) -> float:
    """Seconds until a slow check is due again, so that checking takes a small share of the time."""
    return min(_REST * took, _LONGEST_TRUST)


def sample_bytes(read: Callable[[int, int], bytes], size: int, share: int = 1) -> str:
    """A digest of a small file, or of ranges spread over a large one. With a `share` of n, an nth as much is read."""
    if size <= _WHOLE_BYTES // share:
        return digest(read(0, size))
    length = min(_RANGE_BYTES, _WHOLE_BYTES // share // 2)
    starts = np.linspace(0, size - length, max(2, _RANGES // share)).astype(np.int64).tolist()
    return digest(*(read(start, start + length) for start in starts))


class PinnedFile:
    """A file that must keep the size and modification time that it was first seen with."""

    def __init__(self, path: str) -> None:
        self.path = os.path.abspath(path)
        self.status = FileStatus.of(os.stat(path))

    @property
    def version(self) -> str:
        return self.status.version

    def _now(self, descriptor: int | None) -> FileStatus:
        try:
            now = FileStatus.of(os.stat(self.path if descriptor is None else descriptor))
        except FileNotFoundError:
            raise changed("was deleted or moved") from None
        if now.written != self.status.written:
            raise changed("was changed or replaced")
        return now

    def check(self, descriptor: int | None = None) -> None:
        self._now(descriptor)

    def stamp(self) -> str:
        return self._now(None).stamp

    def changed_at(self) -> int:
        return self._now(None).changed_at

    def has_stamp(self, stamp: str) -> bool:
        """Each new job asks this of every file, so it does no more than it must."""
        try:
            now = os.stat(self.path)
        except OSError:
            return False
        return stamp == f"{now.st_size}:{now.st_mtime_ns}:{now.st_ino}:{now.st_ctime_ns}"

    def sample_bytes(self) -> str:
        with self.descriptor() as descriptor:
            sample = sample_bytes(lambda start, stop: os.pread(descriptor, stop - start, start), self.status.size)
        return digest(self.status.written, sample)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Around a read. A change explains any failure inside, and spoils any success."""
        self.check()
        try:
            yield
        finally:
            self.check()

    @contextmanager
    def descriptor(self) -> Iterator[int]:
        try:
            descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        except FileNotFoundError:
            raise changed("was deleted or moved") from None
        try:
            try:
                yield descriptor
            finally:
                self.check(descriptor)
        finally:
            os.close(descriptor)
