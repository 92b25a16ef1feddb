"""GET requests to web servers. obstore would hide a refusal's headers, and where a redirect led."""

import logging
import re
import ssl
import string
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import lru_cache, partial
from typing import Any, NamedTuple
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3

from cellfeed_proto.errors import DataError, Error, one_line
from cellfeed_server.sources.storage.faults import NO_RANGES, UNTRUSTED, PastTheEnd, answered, unreached
from cellfeed_server.sources.storage.hosts import IN_FLIGHT, host

HUB = "https://huggingface.co"
_TIMEOUT = urllib3.Timeout(connect=10, read=20)
_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10
_PEEKED_BYTES = 2048
_MOST_LISTING_BYTES = 64 << 20
_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+)")
_SPENT = re.compile(r"\br=0;\s*t=(\d+)")  # In the header RateLimit: no request is left, for so many seconds.
_DIRECT_LINK = "use a link that gives the file itself to programs"

logging.getLogger("urllib3").setLevel(logging.ERROR)  # Its warnings hold whole URLs, with their signatures.


class Login(NamedTuple):
    """It goes only to one origin, and never on through a redirect."""

    origin: str = ""
    authorization: str = ""
    remedy: str = "check the URL; if it is signed it may have expired, so give a new one and send the server SIGHUP"

    def __repr__(self) -> str:
        return f"Login({self.origin!r})"


class Answer(NamedTuple):
    url: str  # Where it came from in the end.
    status: int
    headers: Mapping[str, str]
    body: bytes


class Identity(NamedTuple):
    size: int
    tag: str  # The ETag, or else the modification time, or else nothing.


def origin_of(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc}"


def proxy_for(url: str) -> SplitResult | None:
    """From the environment, as other programs take it."""
    parts = urlsplit(url)
    proxies = getproxies()
    if not (proxy := proxies.get(parts.scheme) or proxies.get("all")) or proxy_bypass(parts.netloc):
        return None
    return urlsplit(proxy if "://" in proxy else f"http://{proxy}")


@lru_cache(64)
def _connections(origin: str) -> urllib3.PoolManager:
    settings: dict[str, Any] = {"maxsize": IN_FLIGHT, "timeout": _TIMEOUT, "retries": False}
    if origin.startswith("https://"):
        settings["ssl_context"] = context = ssl.create_default_context()
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # From Python 3.13, it refuses many institutes' authorities.
    if (proxy := proxy_for(origin)) is None:
        return urllib3.PoolManager(**settings)
    login = proxy.username and f"{unquote(proxy.username)}:{unquote(proxy.password or '')}"
    return urllib3.ProxyManager(proxy.geturl(), proxy_headers=urllib3.make_headers(proxy_basic_auth=login), **settings)


def send(method: str, url: str, headers: dict[str, str], most_bytes: int) -> Answer:
    """One request, whatever its status. A body is cut at `most_bytes`."""
    try:
        response = _connections(origin_of(url)).request(
            method, url, headers=headers, redirect=False, preload_content=False, decode_content=False
        )
        try:
            is_wanted = response.status == (206 if "Range" in headers else 200)
            body = response.read(most_bytes + 1 if is_wanted else _PEEKED_BYTES)
            if is_wanted and len(body) <= most_bytes:
                body += response.read(1)  # It raises if the body was cut.
        finally:
            if not response.closed:
                response.close()
            response.release_conn()
    except urllib3.exceptions.HTTPError as error:
        if "certificate" in str(error).lower():
            raise DataError(UNTRUSTED) from None
        if isinstance(error, urllib3.exceptions.ProxySchemeUnknown):
            raise DataError("the environment names a proxy that is not HTTP; set https_proxy, or no_proxy") from None
        if isinstance(error, urllib3.exceptions.LocationValueError):
            raise DataError("it is no URL that can be fetched, or redirects to none; check it") from None
        if isinstance(error, urllib3.exceptions.NameResolutionError):
            raise unreached(f"its host's name is not found ({one_line(error.__cause__ or error)})") from None
        raise unreached() from None
    return Answer(url, response.status, response.headers, body)


def get(url: str, login: Login, span: tuple[int, int] | None = None) -> Answer:
    """Follows redirects, and raises for a refusal. Each step keeps to its own host's policy."""
    for _ in range(_MOST_REDIRECTS):
        answer = host(origin_of(url)).ask(partial(_ask_once, "GET", url, login, span))
        if answer.status not in _REDIRECTS:
            return answer
        url = _location(answer)
    raise DataError(f"its server redirects it without end; {_DIRECT_LINK}")


def _location(answer: Answer) -> str:
    """Python decodes headers as Latin-1, so this gives the bytes that were sent."""
    return urljoin(answer.url, quote(answer.headers["Location"], string.punctuation, "latin-1"))


def _ask_once(method: str, url: str, login: Login, span: tuple[int, int] | None) -> Answer:
    headers = {"User-Agent": "cellfeed"}
    if login.authorization and origin_of(url) == login.origin:
        headers["Authorization"] = login.authorization
    if span is not None:
        headers["Range"] = f"bytes={span[0]}-{span[1] - 1}"
    answer = send(method, url, headers, _MOST_LISTING_BYTES if span is None else span[1] - span[0])
    host(origin_of(url)).wait_for(_seconds_to_wait(answer))
    if answer.status < 300 or (answer.status in _REDIRECTS and "Location" in answer.headers):
        return answer
    raise answered(answer.status, answer.body.decode(errors="replace"), login.remedy)


def _seconds_to_wait(answer: Answer) -> float:
    stated = answer.headers.get("Retry-After", "").strip() if answer.status in (429, 503) else ""
    if stated.isdecimal():
        return float(stated[:9])
    if (date := _timestamp(stated)) is not None:
        return date - (_timestamp(answer.headers.get("Date", "")) or time.time())
    return float(spent[1][:9]) if (spent := _SPENT.search(answer.headers.get("RateLimit", ""))) else 0.0


def _timestamp(date: str) -> float | None:
    with suppress(ValueError):
        return parsedate_to_datetime(date).timestamp()
    return None


class WebAddress:
    """A file's URL. Where that redirects is used until it fails, since hosts count the redirects that they give.

    The Hugging Face Hub may sign its redirect for just the range that was asked for, so it is asked for none.
    """

    def __init__(self, url: str, login: Login, on_hub: bool) -> None:
        self._url = url
        self._login = login
        self._on_hub = on_hub
        self._target: str | None = None
        self._resolving = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return WebAddress, (self._url, self._login, self._on_hub)

    def read(self, start: int, stop: int) -> tuple[memoryview, Identity]:
        """Fewer bytes at the file's end."""
        while True:
            with self._resolving:
                if (target := self._target) is None:
                    answer = get(self._first_step(), self._login, (start, stop))
                    found = _range_in(answer, start)
                    self._target = answer.url
                    return found
            try:
                return _range_in(get(target, self._login, (start, stop)), start)
            except Error as error:
                if target == self._url or isinstance(error, PastTheEnd):
                    raise
                with self._resolving:
                    if self._target is target:
                        self._target = None

    def _first_step(self) -> str:
        if not self._on_hub:
            return self._url
        answer = host(origin_of(self._url)).ask(partial(_ask_once, "HEAD", self._url, self._login, None))
        return _location(answer) if answer.status in _REDIRECTS else self._url


def _range_in(answer: Answer, start: int) -> tuple[memoryview, Identity]:
    found = _RANGE.fullmatch(answer.headers.get("Content-Range", "").strip())
    if answer.status == 206 and found and (int(found[1]), int(found[2]) + 1) == (start, start + len(answer.body)):
        modified = _timestamp(answer.headers.get("Last-Modified", ""))
        tag = answer.headers.get("ETag") or (str(modified) if modified else "")
        return memoryview(answer.body), Identity(int(found[3]), tag)
    if answer.body.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise DataError(f"its server sent a web page, and no file; {_DIRECT_LINK}")
    if answer.status not in (200, 206):
        raise DataError(f"its server answered {answer.status} with no file, as a firewall does; {_DIRECT_LINK}")
    raise DataError(NO_RANGES) if answer.body or answer.status == 206 else PastTheEnd("it is empty")
