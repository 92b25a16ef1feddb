"""Datasets on the Hugging Face Hub, each pinned to a commit.

One listing gives every file's size and hash. So opening a file or checking it takes no request, and its cached rows
outlive the commits that leave it alone.
"""

import json
import os
import re
import threading
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urljoin

from cellfeed_proto.errors import DataError
from cellfeed_proto.files import read_text
from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array
from cellfeed_server.config.options import split_root
from cellfeed_server.sources.base import Meter
from cellfeed_server.sources.storage import web
from cellfeed_server.sources.storage.faults import NoSuchObject
from cellfeed_server.sources.storage.files import FileStatus, Folder
from cellfeed_server.sources.storage.hosts import host
from cellfeed_server.sources.storage.ranged import RangedFile
from cellfeed_server.sources.storage.remote import fetch

_NEXT_PAGE = re.compile(r'<([^>]+)>\s*;\s*rel="next"')
_REMEDY = (
    "check its name; if it is gated or private, accept its terms on its page, and set HF_TOKEN or run `hf auth login`"
)
_lock = threading.Lock()
_commits: dict[tuple[str, str], "_Commit"] = {}  # By endpoint and root.
_current: set[tuple[str, str]] = set()  # Those whose revisions need not be asked for.


def _endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or web.HUB).rstrip("/")


def _login() -> web.Login:
    """From where Hugging Face's own libraries look."""
    env = os.environ.get
    home = env("HF_HOME") or Path(env("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    saved = os.path.expanduser(env("HF_TOKEN_PATH") or Path(home, "token"))
    token = env("HF_TOKEN") or env("HUGGING_FACE_HUB_TOKEN") or (read_text(saved) if os.path.isfile(saved) else "")
    token = token.strip()
    if not re.fullmatch(r"[!-~]*", token):
        raise DataError("the Hugging Face token holds spaces or other odd characters; copy it again")
    return web.Login(web.origin_of(_endpoint()), token and f"Bearer {token}", _REMEDY)


def _pages(url: str | None, login: web.Login) -> Iterator[Any]:
    while url is not None:
        answer = web.get(url, login)
        try:
            page = json.loads(answer.body)
        except ValueError:
            raise DataError("its host does not answer as the Hugging Face Hub does; check HF_ENDPOINT") from None
        yield page
        url = urljoin(answer.url, link[1]) if (link := _NEXT_PAGE.search(answer.headers.get("Link", ""))) else None


class _Commit:
    def __init__(self, repository: str, sha: str, login: web.Login) -> None:
        self.sha = sha
        self.login = login
        self.url = f"{_endpoint()}/datasets/{repository}/resolve/{sha}"
        self.files: dict[str, FileStatus] = {}
        self.inside: dict[str, set[str]] = defaultdict(set)  # By folder.
        self._addresses: dict[str, web.WebAddress] = {}
        for page in _pages(f"{_endpoint()}/api/datasets/{repository}/tree/{sha}?recursive=true", login):
            for entry in page:
                if entry["type"] == "file":
                    self._add(entry["path"], FileStatus(entry["size"], entry["oid"], entry["oid"]))

    def _add(self, path: str, status: FileStatus) -> None:
        self.files[path] = status
        while path:
            path, _, name = path.rpartition("/")
            self.inside[path].add(name)

    def address(self, key: str) -> web.WebAddress:
        """All who open a file share where it resolved to."""
        return self._addresses.setdefault(key, web.WebAddress(f"{self.url}/{quote(key)}", self.login, on_hub=True))


def _commit_of(url: str) -> _Commit:
    root, _ = split_root(url)
    place = _endpoint(), root
    with _lock:
        if place not in _current:
            repository, _, revision = root.removeprefix("hf://datasets/").partition("@")
            revision = unquote(revision) or "main"
            login = _login()
            about = f"{_endpoint()}/api/datasets/{repository}/revision/{quote(revision, safe='')}?expand=sha"
            try:
                sha = next(_pages(about, login))["sha"]
            except NoSuchObject:
                raise DataError(f"the Hub has no dataset {repository} at revision {revision!r}; {_REMEDY}") from None
            if place not in _commits or (_commits[place].sha, _commits[place].login) != (sha, login):
                _commits[place] = _Commit(repository, sha, login)
            _current.add(place)
        return _commits[place]


def look_again(url: str) -> None:
    """Files that are opened from now on are of the commit that its revision then names."""
    with _lock:
        _current.discard((_endpoint(), split_root(url)[0]))


class HubFile(RangedFile):
    def __init__(self, url: str) -> None:
        commit = _commit_of(url)
        key = split_root(url)[1]
        if key not in commit.files:
            raise NoSuchObject(f"no such file is in commit {commit.sha[:8]}; check the path")
        self.path = url
        self.meter = Meter()
        self.size = commit.files[key].size
        self.version = self.stamp = digest(str(self.size), commit.files[key].version)
        self._address = commit.address(key)

    def check(self) -> None:
        """A commit never changes."""

    def _read_to(self, out: Array, places: Array, starts: Array, stops: Array) -> None:
        fetch(self._get, host(web.origin_of(_endpoint())), out, places, starts, stops)

    def _get(self, start: int, stop: int) -> memoryview:
        data, identity = self._address.read(start, stop)
        if identity.size != self.size:
            raise DataError(f"the Hub lists it with {self.size:,} bytes, but serves {identity.size:,}; download it")
        return data


class HubFolder(Folder):
    def __init__(self, url: str) -> None:
        self._commit = _commit_of(url)
        self._prefix = f"{split_root(url)[1]}/".lstrip("/")

    def entries(self, under: str = "") -> tuple[list[str], list[str]]:
        folder = (self._prefix + under).rstrip("/")
        names = self._commit.inside.get(folder, set())
        files = {name for name in names if f"{folder}/{name}".lstrip("/") in self._commit.files}
        return sorted(names - files), sorted(files)

    def listing(self) -> dict[str, FileStatus]:
        files = self._commit.files.items()
        return {key.removeprefix(self._prefix): status for key, status in files if key.startswith(self._prefix)}

    def read(self, key: str, start: int, stop: int) -> tuple[bytes, FileStatus]:
        status = self._commit.files[self._prefix + key]
        data = self._commit.address(self._prefix + key).read(start, stop)[0] if stop > start else b""
        return bytes(data), status
