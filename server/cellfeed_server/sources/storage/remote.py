"""A file at a URL. Every request is a ranged GET, as signed URLs refuse HEAD. All answers must be of one version."""

import base64
import os
import random
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes, urlsplit
from weakref import WeakValueDictionary

import numpy as np
from cachetools import LRUCache, cached
from obstore.store import HTTPStore

from cellfeed_proto.errors import DataError, Error, Unavailable
from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array
from cellfeed_server.config.options import SourceOptions, SourceSpec, UrlSecrets, in_bucket
from cellfeed_server.sources.base import Meter, changed
from cellfeed_server.sources.storage.buckets import bucket_store, object_stamp, split_bucket
from cellfeed_server.sources.storage.faults import http_status, passing_faults, refusal
from cellfeed_server.sources.storage.ranged import RangedFile

IN_FLIGHT = 64  # Requests to one host or bucket.
_MERGED_GAP = 64 << 10  # Reading across a gap this small costs less than another request.
_LARGEST_REQUEST = 2 << 20
_HEAD_BYTES = 2048
_SAMPLES = 6
_SAMPLE_BYTES = 4096
_PAUSES = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6)  # Seconds before each retry. Clients outwait a longer fault.
_RETRY_SECONDS = 20
_CLIENT: dict[str, Any] = {"timeout": timedelta(minutes=10), "read_timeout": timedelta(seconds=20)}
# obstore would not ask again for a body that is cut, unless it had an ETag, so all retries are made here.
_NO_RETRIES: Any = {"max_retries": 0, "retry_timeout": timedelta(seconds=_RETRY_SECONDS)}
_STORES = 32


class NoSuchObject(DataError, FileNotFoundError):
    pass


class _PastTheEnd(DataError):
    pass


class _Identity(NamedTuple):
    size: int
    tag: str  # The ETag, or else the modification time, or else nothing.

    @classmethod
    def of(cls, meta: Any) -> "_Identity":
        modified = meta["last_modified"].timestamp()  # 0 if the server gave none.
        return cls(meta["size"], meta["e_tag"] or (str(modified) if modified else ""))


class _Request(NamedTuple):
    start: int
    stop: int
    pieces: list[tuple[int, int, int]]  # Each one's start and stop in the file, and its place in the result.


@dataclass
class _Access:
    """Shared by all who opened one version of a file, so that a newly signed URL renews it for running jobs too."""

    options: SourceOptions


_accesses: WeakValueDictionary[tuple[str, str], _Access] = WeakValueDictionary()


class RemoteFile(RangedFile):
    def __init__(self, url: str, options: SourceOptions) -> None:
        self.path = url
        self.meter = Meter()
        self._access = _Access(options)
        self.head, self._identity = self._first_bytes()
        self.size = self._identity.size
        secrets = _secrets(options)
        # Two files' tags may be alike, as nginx's are if their sizes and times are.
        self._sample = self._take_sample() if secrets.has_token or not self.versioned else ""
        chosen_by = [secrets.identity] if secrets.identity else []
        self.version = digest(repr(tuple(self._identity)), self.head, self._sample, *chosen_by)
        self.stamp = self.version if self.versioned else ""
        if in_bucket(url):
            self.stamp = self.stamp and object_stamp(*self._identity)
        else:
            self._access = _accesses.setdefault((url, self.version), self._access)
            self._access.options = options

    @property
    def versioned(self) -> bool:
        """Whether its server tells of a change. If not, samples of it are compared after each read."""
        return bool(self._identity.tag)

    def renewed(self, spec: SourceSpec) -> SourceSpec:
        newest = self._access.options
        if not isinstance(newest, SourceSpec) or newest.secrets == spec.secrets:
            return spec
        return spec.with_secrets(newest.secrets)

    def _first_bytes(self) -> tuple[bytes, _Identity]:
        try:
            data, identity = self._get(0, _HEAD_BYTES)
        except _PastTheEnd:
            return b"", _Identity(0, "empty")
        return bytes(data), identity

    def read(self, start: int, stop: int) -> bytes:
        return self.head[start:stop] if stop <= len(self.head) else super().read(start, stop)

    def check(self) -> None:
        if self.size:
            self._get_pinned(0, 1)
        self._check_sample()

    def _check_sample(self) -> None:
        if not self.versioned and self._take_sample() != self._sample:
            raise changed("was changed or replaced")

    def _take_sample(self) -> str:
        length = min(_SAMPLE_BYTES, self.size)
        starts = np.linspace(0, self.size - length, _SAMPLES).astype(np.int64)
        out = np.empty(_SAMPLES * length, np.uint8)
        self._fetch(out, np.arange(_SAMPLES) * length, starts, starts + length)
        return digest(out)

    def _read_to(self, out: Array, places: Array, starts: Array, stops: Array) -> None:
        if len(out):
            self._fetch(out, places, starts, stops)
            self._check_sample()

    def _fetch(self, out: Array, places: Array, starts: Array, stops: Array) -> None:
        target = out.data
        failures = list[Exception]()

        def send(request: _Request) -> None:
            try:
                if not failures:
                    data = self._get_pinned(request.start, request.stop)
                    for start, stop, place in request.pieces:
                        target[place : place + stop - start] = data[start - request.start : stop - request.start]
            except Exception as error:
                failures.append(error)

        requests = list(_merged(starts, stops, places))
        if len(requests) == 1:
            send(requests[0])
        else:
            senders = _senders(urlsplit(self.path).netloc)
            wait([senders.submit(send, request) for request in requests])
        if failures:
            raise failures[0]

    def _get_pinned(self, start: int, stop: int) -> memoryview:
        try:
            data, identity = self._get(start, stop)
        except NoSuchObject:
            raise changed("was deleted or moved") from None
        except _PastTheEnd:
            raise changed("was changed or replaced") from None
        if identity != self._identity:
            raise changed("was changed or replaced")
        if len(data) != stop - start:
            raise DataError(f"its server sent {len(data):,} bytes for a range of {stop - start:,}; download the file")
        return data

    def _get(self, start: int, stop: int) -> tuple[memoryview, _Identity]:
        deadline = time.monotonic() + _RETRY_SECONDS
        for pause in _PAUSES:
            try:
                return self._get_once(start, stop)
            except Unavailable:
                if time.monotonic() > deadline:
                    raise
            time.sleep(pause * random.uniform(0.5, 1.5))
        return self._get_once(start, stop)

    def _get_once(self, start: int, stop: int) -> tuple[memoryview, _Identity]:
        try:
            with passing_faults():
                store, key = _store_and_key(self.path, self._access.options)
                result = store.get(key, options={"range": (start, stop)})
                identity = _Identity.of(result.meta)
                return memoryview(result.bytes()), identity
        except Error:
            raise
        except Exception as error:
            kind = {404: NoSuchObject, 416: _PastTheEnd}.get(http_status(error) or 0, DataError)
            raise kind(str(refusal(error, self.path))) from None


def _merged(starts: Array, stops: Array, places: Array) -> Iterator[_Request]:
    """Requests that cover the ranges. Near ranges share one, and a long range takes several."""
    order = np.argsort(starts, kind="stable")
    low = 0
    high = 0
    pieces = list[tuple[int, int, int]]()
    for first, last, place in zip(starts[order].tolist(), stops[order].tolist(), places[order].tolist(), strict=True):
        for start in range(first, last, _LARGEST_REQUEST):
            stop = min(start + _LARGEST_REQUEST, last)
            if pieces and not (low <= start <= high + _MERGED_GAP and stop - low <= _LARGEST_REQUEST):
                yield _Request(low, high, pieces)
                pieces = []
            low, high = (low, max(high, stop)) if pieces else (start, stop)
            pieces.append((start, stop, place + start - first))
    if pieces:
        yield _Request(low, high, pieces)


@cache
def _senders(host: str) -> ThreadPoolExecutor:
    """Each host has threads of its own, so that one which is down holds up no other. They start when needed."""
    return ThreadPoolExecutor(IN_FLIGHT, "request")


def _secrets(options: SourceOptions) -> UrlSecrets:
    return options.secrets if isinstance(options, SourceSpec) else UrlSecrets()


def _store_and_key(url: str, options: SourceOptions) -> tuple[Any, str]:
    """Files share a store, and so its connections, where they can."""
    if in_bucket(url):
        bucket, key = split_bucket(url)
        return _bucket(bucket, options), key
    secrets = _secrets(options)
    parts = urlsplit(url)
    if secrets.query or "%" in url or "" in parts.path.split("/")[1:]:  # obstore would rewrite such a key.
        return _web_server(url + secrets.query, secrets.login), ""
    return _web_server(f"{parts.scheme}://{parts.netloc}", secrets.login), parts.path[1:]


def _bucket_settings(bucket: str, options: SourceOptions) -> tuple[Any, ...]:
    given = options.s3_endpoint, options.s3_region, options.s3_anonymous, options.requester_pays
    return bucket, *given, *map(os.environ.get, ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "STORAGE_EMULATOR_HOST"))


@cached(LRUCache(_STORES), _bucket_settings, threading.Lock())
def _bucket(bucket: str, options: SourceOptions) -> Any:
    return bucket_store(bucket, options, _CLIENT, retry_config=_NO_RETRIES)


@cached(LRUCache(_STORES), lock=threading.Lock())
def _web_server(url: str, login: str) -> Any:
    client: Any = {**_CLIENT, "allow_http": url.startswith("http://")}
    if login:
        pair = unquote_to_bytes(login if ":" in login else f"{login}:")
        client["default_headers"] = {"Authorization": f"Basic {base64.b64encode(pair).decode()}"}
    return HTTPStore(url, client_options=client, retry_config=_NO_RETRIES)
