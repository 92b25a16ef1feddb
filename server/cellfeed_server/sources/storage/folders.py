"""Folders of files: local, zipped or in a bucket."""

import os
import struct
import zipfile
import zlib

from cellfeed_proto.errors import DataError
from cellfeed_server.config.options import SourceOptions
from cellfeed_server.config.urls import in_bucket, is_url
from cellfeed_server.sources.storage.files import FileStatus, PinnedFile

_ZIP_HEADER = struct.Struct("<4s22xHH")  # Before each member: a signature, then the lengths of two fields that follow.
_ZIP_ENCRYPTED = 0x1


class Folder:
    """Named files under one root."""

    def children(self, under: str = "") -> list[str]:
        """The names of the files and folders directly inside."""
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
    size, data = min(stop, member.file_size) - start, b""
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


def open_folder(path: str, options: SourceOptions) -> Folder:
    if in_bucket(path):
        from cellfeed_server.sources.storage.buckets import BucketFolder

        return BucketFolder(path, options)
    if is_url(path):
        raise DataError("a web server's folders cannot be listed; give each file's URL, or the s3:// or gs:// path")
    return LocalFolder(path) if os.path.isdir(path) else ZipFolder(path)
