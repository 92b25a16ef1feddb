"""A file at a URL. Every request is a ranged GET, as signed URLs refuse HEAD. All answers must be of one version."""

import base64
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple
from urllib.parse import unquote_to_bytes
from weakref import WeakValueDictionary

import numpy as np

from cellfeed_proto.errors import DataError
from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array
from cellfeed_server import owners
from cellfeed_server.config.options import SourceOptions, SourceSpec, UrlSecrets, in_bucket, split_root
from cellfeed_server.sources.base import Meter, changed
from cellfeed_server.sources.storage.buckets import Bucket, object_stamp
from cellfeed_server.sources.storage.faults import NoSuchObject, PastTheEnd
from cellfeed_server.sources.storage.hosts import Host, host
from cellfeed_server.sources.storage.ranged import RangedFile
from cellfeed_server.sources.storage.web import HUB, Identity, Login, WebAddress, origin_of

_MERGED_GAP = 64 << 10  # Reading across a gap this small costs less than another request.
_LARGEST_REQUEST = 2 << 20
_HEAD_BYTES = 2048
_SAMPLES = 6
_SAMPLE_BYTES = 4096
Reach = Callable[[int, int], tuple[memoryview, Identity]]  # Takes a start and a stop.


class _Request(NamedTuple):
    start: int
    stop: int
    pieces: list[tuple[int, int, int]]  # Each one's start and stop in the file, and its place in the result.


@dataclass
class _Access:
    """Shared by all who opened one version of a file, so that a newly signed URL renews it for running jobs too."""

    options: SourceOptions
    reach: Reach


_accesses: WeakValueDictionary[tuple[str, str], _Access] = WeakValueDictionary()


class RemoteFile(RangedFile):
    def __init__(self, url: str, options: SourceOptions) -> None:
        self.path = url
        self.meter = Meter()
        self._access = _Access(options, _reach(url, options))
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
            newest = self._access
            self._access = _accesses.setdefault((url, self.version), newest)
            self._access.options = newest.options
            self._access.reach = newest.reach

    @property
    def versioned(self) -> bool:
        """Whether its server tells of a change. If not, samples of it are compared after each read."""
        return bool(self._identity.tag)

    def renewed(self, spec: SourceSpec) -> SourceSpec:
        newest = self._access.options
        if not isinstance(newest, SourceSpec) or newest.secrets == spec.secrets:
            return spec
        return spec.with_secrets(newest.secrets)

    def _first_bytes(self) -> tuple[bytes, Identity]:
        try:
            data, identity = self._get(0, _HEAD_BYTES)
        except PastTheEnd:
            return b"", Identity(0, "empty")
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
        fetch(self._get_pinned, host(origin_of(self.path)), out, places, starts, stops)

    def _get_pinned(self, start: int, stop: int) -> memoryview:
        try:
            data, identity = self._get(start, stop)
        except NoSuchObject:
            raise changed("was deleted or moved") from None
        except PastTheEnd:
            raise changed("was changed or replaced") from None
        if identity != self._identity:
            raise changed("was changed or replaced")
        return data

    def _get(self, start: int, stop: int) -> tuple[memoryview, Identity]:
        return self._access.reach(start, stop)


def fetch(
    get: Callable[[int, int], memoryview], origin: Host, out: Array, places: Array, starts: Array, stops: Array
) -> None:
    """Puts each range of a file at its place in `out`, with all requests in flight together."""
    target = out.data
    failures = list[Exception]()

    def send(request: _Request) -> None:
        try:
            if failures:
                return
            size = request.stop - request.start
            if len(data := get(request.start, request.stop)) != size:
                raise DataError(f"its server sent {len(data):,} bytes for a range of {size:,}; download the file")
            for start, stop, place in request.pieces:
                target[place : place + stop - start] = data[start - request.start : stop - request.start]
        except Exception as error:
            failures.append(error)

    requests = list(_merged(starts, stops, places))
    if len(requests) == 1:
        send(requests[0])
    else:
        sent = [origin.senders.submit(owners.carried(partial(send, request))) for request in requests]
        while wait(sent, owners.POLL_SECONDS).not_done:
            owners.check()
        for future in sent:
            future.result()
    if failures:
        raise failures[0]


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


def _secrets(options: SourceOptions) -> UrlSecrets:
    return options.secrets if isinstance(options, SourceSpec) else UrlSecrets()


def _reach(url: str, options: SourceOptions) -> Reach:
    if in_bucket(url):
        return partial(Bucket(url, options).read, split_root(url)[1])
    secrets = _secrets(options)
    login = Login()
    if secrets.login:
        pair = unquote_to_bytes(secrets.login if ":" in secrets.login else f"{secrets.login}:")
        login = Login(origin_of(url), f"Basic {base64.b64encode(pair).decode()}")
    return WebAddress(url + secrets.query, login, on_hub=origin_of(url) == HUB).read
