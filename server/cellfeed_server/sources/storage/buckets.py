"""Requests to buckets on S3 and Google Cloud, and the folders in them."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import lru_cache
from itertools import chain, islice
from typing import Any, TypeVar

from obstore.store import GCSStore, S3Store

from cellfeed_proto.errors import DataError, Error
from cellfeed_server.config.options import SourceOptions, is_s3, split_root
from cellfeed_server.sources.storage import logins
from cellfeed_server.sources.storage.clouds import gcs_settings, learn_region, s3_settings
from cellfeed_server.sources.storage.faults import http_status, library_fault, unreached
from cellfeed_server.sources.storage.files import FileStatus, Folder
from cellfeed_server.sources.storage.hosts import host
from cellfeed_server.sources.storage.web import Identity

Result = TypeVar("Result")
_CLIENT: dict[str, Any] = {"timeout": timedelta(minutes=10), "read_timeout": timedelta(seconds=20)}
_NO_RETRIES: Any = {"max_retries": 0, "retry_timeout": timedelta(seconds=20)}  # They are the host's policy.
_TOO_OLD = re.compile("ExpiredToken|TokenRefreshRequired|AuthenticationRequired")
_REMEDIES = {
    "s3": "check the credentials; a public bucket needs s3_anonymous, some need requester_pays, and a profile needs "
    "cellfeed[aws]",
    "gs": "check the credentials; a public bucket needs s3_anonymous, and some need requester_pays",
}


class Bucket:
    def __init__(self, url: str, options: SourceOptions) -> None:
        """Of any URL in it."""
        if options.requester_pays and options.s3_anonymous:
            raise DataError("requester_pays needs credentials to bill; leave out s3_anonymous")
        self._url = split_root(url)[0]
        self._scheme, _, self._name = self._url.partition("://")
        self._options = options

    def _settings(self) -> dict[str, Any]:
        return s3_settings(self._name, self._options) if is_s3(self._url) else gcs_settings(self._options)

    def ask(self, action: Callable[[Any], Result]) -> Result:
        """`action` takes obstore's store, and may be called again."""

        def send() -> Result:
            settings = self._settings()
            try:
                return action(_store(self._url, tuple(settings.items()), logins.cloud_variables()))
            except Exception as error:
                raise self._fault(error, settings) from None

        return host(self._url).ask(send)

    def _fault(self, error: Exception, settings: dict[str, Any]) -> Error:
        if _TOO_OLD.search(str(error)) and settings.keys() & {"access_key_id", "bearer_token"}:
            logins.read_again()
            return unreached("its login has expired; log in again")
        may_be_elsewhere = http_status(error) in (301, 400) or "redirect without LOCATION" in str(error)
        if is_s3(self._url) and may_be_elsewhere and learn_region(self._name, settings):
            return unreached("its bucket is in another region")
        return library_fault(error, _REMEDIES[self._scheme])

    def read(self, key: str, start: int, stop: int) -> tuple[memoryview, Identity]:
        def get(store: Any) -> tuple[memoryview, Identity]:
            result = store.get(key, options={"range": (start, stop)})
            modified = result.meta["last_modified"].timestamp()  # 0 if the server gave none.
            identity = Identity(result.meta["size"], result.meta["e_tag"] or (str(modified) if modified else ""))
            return memoryview(result.bytes()), identity

        return self.ask(get)


@lru_cache(32)
def _store(url: str, settings: tuple[tuple[str, Any], ...], variables: object) -> Any:
    """Files share a store, and so its connections. obstore reads the environment's `variables` by itself."""
    config = dict(settings)
    client: Any = {
        **_CLIENT,
        "allow_http": (config.get("endpoint") or config.get("base_url", "")).startswith("http://"),
    }
    if project := config.pop("project", None):
        client["default_headers"] = {"x-goog-user-project": project}
    kind: Any = S3Store if is_s3(url) else GCSStore
    return kind(url.partition("://")[2], client_options=client, retry_config=_NO_RETRIES, **config)


def object_stamp(size: int, tag: str) -> str:
    """The same from a listing as from a read."""
    return f"{size} " + tag.strip('"')


class BucketFolder(Folder):
    def __init__(self, url: str, options: SourceOptions) -> None:
        self._bucket = Bucket(url, options)
        self._prefix = f"{split_root(url)[1]}/".lstrip("/")

    def entries(self, under: str = "") -> tuple[list[str], list[str]]:
        prefix = (self._prefix + under).rstrip("/")
        found = self._bucket.ask(lambda store: store.list_with_delimiter(prefix or None))

        def names(paths: list[str]) -> list[str]:
            return [path.rpartition("/")[2] for path in paths if path and path != prefix]

        return names(found["common_prefixes"]), names([item["path"] for item in found["objects"]])

    def _objects(self, most: int | None) -> dict[str, Any]:
        def first(store: Any) -> list[Any]:
            return list(
                islice(chain.from_iterable(store.list(self._prefix.rstrip("/") or None, chunk_size=1000)), most)
            )

        return {(item["path"] + "/").removeprefix(self._prefix)[:-1]: item for item in self._bucket.ask(first)}

    def listing(self) -> dict[str, FileStatus]:
        return {key: _status(item) for key, item in self._objects(None).items()}

    def stamps(self, most: int) -> dict[str, str]:
        """Of the first files, at any depth. A reader of a public bucket may be refused a listing, and gets none."""
        with suppress(DataError):
            items = self._objects(most).items()
            return {key: object_stamp(item["size"], item["e_tag"]) for key, item in items if item["e_tag"]}
        return {}

    def read(self, key: str, start: int, stop: int) -> tuple[bytes, FileStatus]:
        def get(store: Any) -> tuple[bytes, FileStatus]:
            result = store.get(self._prefix + key, options={"range": (start, stop)} if stop > start else None)
            status = _status(result.meta)
            return bytes(result.bytes()), status

        return self._bucket.ask(get)


def _status(item: Any) -> FileStatus:
    tag = (item["e_tag"] or str(item["last_modified"])).strip('"')
    return FileStatus(item["size"], tag, tag)
