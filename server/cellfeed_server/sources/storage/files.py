"""Local files, with the means to notice that they have changed; and folders of files, which may be zipped.

Another size or modification time is a change. Another inode or ctime only may be one: `cp -p` over a file and `chmod`
look alike, and a mounted bucket numbers its files anew. Such a file has a new `stamp`, and must be read afresh.
"""

import os
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from cellfeed_proto.errors import DataError
from cellfeed_proto.keyed import digest
from cellfeed_server.sources.base import changed

_WHOLE_BYTES = 1 << 20
_RANGES = 16
_RANGE_BYTES = 16 << 10
_REST = 20
_LONGEST_TRUST = 300.0
_ZIP_HEADER = struct.Struct("<4s22xHH")  # Before each member: a signature, then the lengths of two fields that follow.
_ZIP_ENCRYPTED = 0x1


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


class Folder:
    """Named files under one root."""

    def children(self, under: str = "") -> list[str]:
        """The names of the files and folders directly inside."""
        folders, files = self.entries(under)
        return folders + files

    def entries(self, under: str = "") -> tuple[list[str], list[str]]:
        """`children`, as folders and files. Only those at URLs need have it."""
        raise NotImplementedError

    def listing(self) -> dict[str, FileStatus]:
        """Every file, at any depth."""
        raise NotImplementedError

    def read(self, key: str, start: int, stop: int) -> tuple[bytes, FileStatus]:
        """Bytes of a file, and its status when they were read. FileNotFoundError if it is gone."""
        raise NotImplementedError


class LocalFolder(Folder):
    def __init__(self, root: str) -> None:
        self._root = os.path.abspath(root)

    def children(self, under: str = "") -> list[str]:
        try:
            return os.listdir(os.path.join(self._root, under))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def listing(self) -> dict[str, FileStatus]:
        def fail(error: OSError) -> None:
            raise error

        found = {}
        for folder, _, names in os.walk(self._root, onerror=fail, followlinks=True):
            prefix = folder[len(self._root) + 1 :]
            for name in names:
                found[os.path.join(prefix, name)] = FileStatus.of(os.stat(os.path.join(folder, name)))
        return found

    def read(self, key: str, start: int, stop: int) -> tuple[bytes, FileStatus]:
        with open(os.path.join(self._root, key), "rb") as file:
            file.seek(start)
            return file.read(stop - start), FileStatus.of(os.fstat(file.fileno()))


class ZipFolder(Folder):
    """Each read has a descriptor of its own: threads that share a `ZipFile` get wrong bytes on some Pythons."""

    def __init__(self, path: str) -> None:
        self._file = PinnedFile(path)
        with self._file.unchanged(), zipfile.ZipFile(path) as archive:
            members = {member.filename: member for member in archive.infolist()}
        names = [name for name in members if name.endswith((".zgroup", "zarr.json"))]
        top = min((name.rpartition("/")[0] for name in names if not name.startswith("__MACOSX")), key=len, default="")
        prefix = top + "/" if top else ""
        self._members = {name[len(prefix) :]: member for name, member in members.items() if name.startswith(prefix)}

    def children(self, under: str = "") -> list[str]:
        return sorted({key[len(under) :].lstrip("/").split("/")[0] for key in self._members if key.startswith(under)})

    def listing(self) -> dict[str, FileStatus]:
        self._file.check()
        return {key: self._status(member) for key, member in self._members.items()}

    def _status(self, member: zipfile.ZipInfo) -> FileStatus:
        return self._file.status._replace(size=member.file_size)

    def read(self, key: str, start: int, stop: int) -> tuple[bytes, FileStatus]:
        member = self._members[key]
        if member.flag_bits & _ZIP_ENCRYPTED:
            raise DataError("it is an encrypted zip archive; unpack it")
        with self._file.descriptor() as descriptor:
            signature, *lengths = _ZIP_HEADER.unpack(os.pread(descriptor, _ZIP_HEADER.size, member.header_offset))
            if signature != b"PK\x03\x04":
                raise _damaged(member)
            read = _read_stored if member.compress_type == zipfile.ZIP_STORED else _read_compressed
            data = read(descriptor, member, member.header_offset + _ZIP_HEADER.size + sum(lengths), start, stop)
        return data, self._status(member)


def _read_stored(descriptor: int, member: zipfile.ZipInfo, offset: int, start: int, stop: int) -> bytes:
    size = min(stop, member.file_size) - start
    data = b""
    while len(data) < size:  # One call gives 2 GiB at most.
        if not (part := os.pread(descriptor, size - len(data), offset + start + len(data))):
            raise _damaged(member)
        data += part
    if size == member.file_size and zlib.crc32(data) != member.CRC:
        raise _damaged(member)
    return data


def _read_compressed(descriptor: int, member: zipfile.ZipInfo, offset: int, start: int, stop: int) -> bytes:
    with open(descriptor, "rb", closefd=False) as file:
        file.seek(offset)
        with zipfile.ZipExtFile(file, "r", member) as stream:
            stream.seek(start)
            return stream.read(stop - start)


def _damaged(member: zipfile.ZipInfo) -> DataError:
    return DataError(f"its member {member.filename} is damaged; copy or write the archive again")
