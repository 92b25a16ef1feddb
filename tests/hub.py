"""A server on loopback that lists, redirects, gates and limits as the Hugging Face Hub does, for one dataset."""

import hashlib
import json
import math
import threading
import time
from pathlib import Path
from urllib.parse import parse_qs, unquote

from tests.web import RangeHandler, WebServer

REPOSITORY = "lab/atlas"
ROOT = f"hf://datasets/{REPOSITORY}"
PAGE = 1_000
IN_FLIGHT_SECONDS = 0.5  # A request that comes sooner after a refusal may have been on its way.


class HubHandler(RangeHandler):
    def do_GET(self):
        hub, (path, _, query) = self.server, self.path.partition("?")
        api, files = f"/api/datasets/{REPOSITORY}/", f"/datasets/{REPOSITORY}/resolve/"
        if not path.startswith((api, files)):
            return self.answer(401)
        if hub.is_too_soon():
            return self.answer(429, {"RateLimit": f'"resolvers";r=0;t={hub.seconds_left()}'})
        kind, _, revision = path.removeprefix(api).partition("/")
        if kind == "revision":
            sha = hub.revisions.get(unquote(revision))
            return self.answer(404) if sha is None else self.answer(200, body=json.dumps({"sha": sha}).encode())
        if kind == "tree":
            return self.list_tree(hub.commits[revision], path, int(parse_qs(query).get("cursor", [0])[0]))
        if hub.token is not None and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        if not hub.may_resolve():
            return self.answer(429, {"Retry-After": hub.seconds_left()})
        sha, _, name = unquote(path.removeprefix(files)).partition("/")
        hub.resolved.append(name)
        signature = f"{hub.signature}{self.headers['Range'] or ''}"  # It holds only for a range that was asked for.
        self.answer(302, {"Location": f"{hub.store.url}/{hub.commits[sha][name]['oid']}?sig={signature}"})

    do_HEAD = do_GET

    def list_tree(self, files, path, start):
        folders = {str(folder) for name in files for folder in Path(name).parents[:-1]}
        entries = [*({"type": "directory", "path": folder, "size": 0} for folder in sorted(folders)), *files.values()]
        link = f'<{self.server.url}{path}?recursive=true&cursor={start + PAGE}>; rel="next"'
        headers = {"Link": link} if start + PAGE < len(entries) else {}
        self.answer(200, headers, json.dumps(entries[start : start + PAGE]).encode())


class HubServer(WebServer):
    """It resolves up to `limit` files in each `window` of seconds. `store` has the files themselves."""

    def __init__(self, blobs, token=None, limit=math.inf, window=2):
        super().__init__(blobs)
        blobs.mkdir(exist_ok=True)
        self.RequestHandlerClass, self.store = HubHandler, WebServer(blobs)
        self.token, self.limit, self.window, self.signature = token, limit, window, "first"
        self.commits, self.revisions, self.resolved, self.logins_at_store = {}, {}, [], set()
        self.refusals = self.sent_while_told_to_wait = self._used = 0
        self._refused_at, self._lock = None, threading.Lock()
        self.store.admits = self._admits

    def _admits(self, method, query, headers):
        self.logins_at_store.add(headers["Authorization"])
        return query in (f"sig={self.signature}", f"sig={self.signature}{headers['Range']}")

    def commit(self, folder, revision="main"):
        files = {}
        for path in sorted(filter(Path.is_file, folder.rglob("*"))):
            oid, name = hashlib.sha1(data := path.read_bytes()).hexdigest(), str(path.relative_to(folder))
            (self.folder / oid).write_bytes(data)
            files[name] = {"type": "file", "path": name, "size": len(data), "oid": oid}
        sha = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[sha], self.revisions[revision], self.revisions[sha] = files, sha, sha
        return sha

    def seconds_left(self):
        return math.ceil((self._refused_at or time.monotonic()) + self.window - time.monotonic())

    def is_too_soon(self):
        with self._lock:
            if self._refused_at is None:
                return False
            if (waited := time.monotonic() - self._refused_at) >= self.window:
                self._refused_at, self._used = None, 0
                return False
            self.sent_while_told_to_wait += waited > IN_FLIGHT_SECONDS
            return True

    def may_resolve(self):
        with self._lock:
            self._used += 1
            if self._used > self.limit and self._refused_at is None:
                self._refused_at, self.refusals = time.monotonic(), self.refusals + 1
            return self._used <= self.limit

    def __enter__(self):
        self.store.__enter__()
        return super().__enter__()

    def __exit__(self, *error):
        self.store.__exit__()
        super().__exit__()
