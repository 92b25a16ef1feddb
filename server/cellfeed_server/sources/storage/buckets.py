"""Buckets on S3 and Google Cloud, and the folders in them."""

from contextlib import suppress
from datetime import timedelta
from itertools import chain, islice
from typing import Any

from obstore.exceptions import BaseError

from cellfeed_proto.errors import DataError
from cellfeed_server.config.options import SourceOptions, is_s3
from cellfeed_server.sources.storage.clouds import gcs_store, s3_store
from cellfeed_server.sources.storage.faults import passing_faults
from cellfeed_server.sources.storage.files import FileStatus, Folder

_RETRIES: dict[str, Any] = {"max_retries": 5, "retry_timeout": timedelta(seconds=60)}


def split_bucket(url: str) -> tuple[str, str]:
    """The bucket's own URL, and the key within it."""
    scheme, _, rest = url.partition("://")
    bucket, _, key = rest.strip("/").partition("/")
    return f"{scheme}://{bucket}", key


def bucket_store(bucket_url: str, options: SourceOptions, client: dict[str, Any], **common: Any) -> Any:
    """obstore's store. `client` and `common` are its client options and other arguments."""
    if options.requester_pays and options.s3_anonymous:
        raise DataError("requester_pays needs credentials to bill; leave out s3_anonymous")
    return (s3_store if is_s3(bucket_url) else gcs_store)(bucket_url.partition("://")[2], options, client, **common)


def object_stamp(size: int, tag: str) -> str:
    """The same from a listing as from a read."""
    return f"{size} " + tag.strip('"')


class BucketFolder(Folder):
    def __init__(self, url: str, options: SourceOptions) -> None:
        bucket, prefix = split_bucket(url)
        self._store = bucket_store(bucket, options, {}, prefix=prefix or None, retry_config=_RETRIES)

    @passing_faults()
    def entries(self) -> tuple[list[str], list[str]]:
        """The names of the folders, and of the files, directly inside."""
        found = self._store.list_with_delimiter(None)
        return [path for path in found["common_prefixes"] if path], [o["path"] for o in found["objects"] if o["path"]]

    @passing_faults()
    def children(self, under: str = "") -> list[str]:
        found = self._store.list_with_delimiter(under or None)
        paths = [*found["common_prefixes"], *(item["path"] for item in found["objects"])]
        return [path.rpartition("/")[2] for path in paths if path and path != under]

    @passing_faults()
    def listing(self) -> dict[str, FileStatus]:
        return {item["path"]: _status(item) for page in self._store.list(chunk_size=1000) for item in page}

    @passing_faults()
    def stamps(self, most: int) -> dict[str, str]:
        """Of the first files, at any depth. A reader of a public bucket may be refused a listing, and gets none."""
        with suppress(BaseError, OSError):
            items = islice(chain.from_iterable(self._store.list(chunk_size=1000)), most)
            return {item["path"]: object_stamp(item["size"], item["e_tag"]) for item in items if item["e_tag"]}
        return {}

    @passing_faults()
    def read(self, key: str, start: int, stop: int) -> tuple[bytes, FileStatus]:
        result = self._store.get(key, options={"range": (start, stop)} if stop > start else None)
        status = _status(result.meta)
        return bytes(result.bytes()), status


def _status(item: Any) -> FileStatus:
    tag = (item["e_tag"] or str(item["last_modified"])).strip('"')
    return FileStatus(item["size"], tag, tag)
