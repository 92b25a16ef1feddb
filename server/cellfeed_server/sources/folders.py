"""Files and folders of files, local, zipped or on S3, with the means to notice that they have changed."""

import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cellfeed_proto.errors import DataError
from cellfeed_server.sources.base import changed
from cellfeed_server.sources.spec import SourceOptions


def _version(status: os.stat_result) -> str:
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ino}"


class PinnedFile:
    """A file that must stay as it was first seen."""

    def __init__(self, path: str) -> None:
        self.path = os.path.abspath(path)
        self.version = _version(os.stat(path))

    def check(self, descriptor: int | None = None) -> None:
        try:
            now = _version(os.stat(self.path if descriptor is None else descriptor))
        except FileNotFoundError:
            raise changed("was deleted or moved") from None
        if now != self.version:
            raise changed("was changed or replaced")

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
        raise NotImplementedError

    def listing(self) -> dict[str, tuple[int, str]]:
        """Every file's size and version."""
        raise NotImplementedError

    def read(self, key: str, start: int, stop: int) -> tuple[bytes, str]:
        """Bytes of a file, and its version when they were read. FileNotFoundError if it is gone."""
        raise NotImplementedError


class LocalFolder(Folder):
    def __init__(self, root: str) -> None:
        self._root = os.path.abspath(root)

    def children(self, under: str = "") -> list[str]:
        try:
            return os.listdir(os.path.join(self._root, under))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def listing(self) -> dict[str, tuple[int, str]]:
        def fail(error: OSError) -> None:
            raise error

        found = {}
        for folder, _, names in os.walk(self._root, onerror=fail, followlinks=True):
            prefix = folder[len(self._root) + 1 :]
            for name in names:
                status = os.stat(os.path.join(folder, name))
                found[os.path.join(prefix, name)] = (status.st_size, _version(status))
        return found

    def read(self, key: str, start: int, stop: int) -> tuple[bytes, str]:
        with open(os.path.join(self._root, key), "rb") as file:
            file.seek(start)
            return file.read(stop - start), _version(os.fstat(file.fileno()))


class ZipFolder(Folder):
    def __init__(self, path: str) -> None:
        self._file = PinnedFile(path)
        self._archive = zipfile.ZipFile(path)
        names = [name for name in self._archive.namelist() if name.endswith((".zgroup", "zarr.json"))]
        top = min((name.rpartition("/")[0] for name in names if not name.startswith("__MACOSX")), key=len, default="")
        self._prefix = top + "/" if top else ""

    def children(self, under: str = "") -> list[str]:
        return sorted({key[len(under) :].lstrip("/").split("/")[0] for key in self.listing() if key.startswith(under)})

    def listing(self) -> dict[str, tuple[int, str]]:
        self._file.check()
        files = [item for item in self._archive.infolist() if item.filename.startswith(self._prefix)]
        return {item.filename[len(self._prefix) :]: (item.file_size, self._file.version) for item in files}

    def read(self, key: str, start: int, stop: int) -> tuple[bytes, str]:
        with self._file.unchanged(), self._archive.open(self._prefix + key) as member:
            member.seek(start)
            return member.read(stop - start), self._file.version


def is_s3(path: str) -> bool:
    return path.startswith("s3://")


def s3_settings(options: SourceOptions) -> tuple[str | None, str]:
    """The endpoint's URL, if it is not Amazon's, and the region."""
    env = os.environ.get
    endpoint = options.s3_endpoint or env("AWS_ENDPOINT_URL_S3") or env("AWS_ENDPOINT_URL")
    if endpoint and "@" in endpoint:
        raise DataError("the S3 endpoint holds a credential; put it in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
    if endpoint and "://" not in endpoint:
        endpoint = "https://" + endpoint
    return endpoint, options.s3_region or env("AWS_REGION") or env("AWS_DEFAULT_REGION") or "us-east-1"


class S3Folder(Folder):
    def __init__(self, uri: str, options: SourceOptions) -> None:
        from datetime import timedelta

        from obstore.store import S3Store

        bucket, _, prefix = uri.removeprefix("s3://").strip("/").partition("/")
        endpoint, region = s3_settings(options)
        settings: dict[str, Any] = {"region": region, "skip_signature": options.s3_anonymous}
        if endpoint:
            settings["endpoint"] = endpoint
        no_lookup = os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true"
        if no_lookup and not options.s3_anonymous and "AWS_ACCESS_KEY_ID" not in os.environ:
            raise DataError("no S3 credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or s3_anonymous")
        self._store = S3Store(
            bucket,
            prefix=prefix or None,
            client_options={"allow_http": bool(endpoint and endpoint.startswith("http://"))},
            retry_config={"max_retries": 5, "retry_timeout": timedelta(seconds=60)},
            **settings,
        )

    def children(self, under: str = "") -> list[str]:
        found = self._store.list_with_delimiter(under or None)
        paths = [*found["common_prefixes"], *(item["path"] for item in found["objects"])]
        return [path.rpartition("/")[2] for path in paths if path and path != under]

    def listing(self) -> dict[str, tuple[int, str]]:
        return {item["path"]: (item["size"], _tag(item)) for page in self._store.list(chunk_size=1000) for item in page}

    def read(self, key: str, start: int, stop: int) -> tuple[bytes, str]:
        result = self._store.get(key, options={"range": (start, stop)} if stop > start else None)
        version = _tag(result.meta)
        return bytes(result.bytes()), version


def _tag(item: Any) -> str:
    return (item["e_tag"] or str(item["last_modified"])).strip('"')


def open_folder(path: str, options: SourceOptions) -> Folder:
    if is_s3(path):
        return S3Folder(path, options)
    return LocalFolder(path) if os.path.isdir(path) else ZipFolder(path)
