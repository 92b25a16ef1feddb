"""Builds a thing once, shares it, and can keep it in the disk cache for a later start."""

import json
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar
from weakref import WeakSet, WeakValueDictionary

import h5py
import pyarrow as pa
from cachetools import LRUCache

import cellfeed_proto
import cellfeed_server
from cellfeed_proto.keyed import digest
from cellfeed_server.owners import POLL_SECONDS
from cellfeed_server.store.disk import Disk
from cellfeed_server.work import Work

FORMAT = 1
_ENTRY_BYTES = 16 << 10  # For a result's Python objects. It also bounds their number.
_COMPRESSED = pa.ipc.IpcWriteOptions(compression="zstd")


class Sized(Protocol):
    @property
    def nbytes(self) -> int:
        """Without the other shared results that it refers to."""


Value = TypeVar("Value", bound=Sized)
Plain = TypeVar("Plain")


@dataclass(eq=False)
class _Fact:
    value: Any
    nbytes: int = 0


class Memo:
    """A result can be found for as long as anything refers to it. The recently used are also kept, up to `limit` bytes.

    To share another result's arrays, a result refers to that result itself. Then each is counted once.
    """

    def __init__(self, limit: int) -> None:
        self._lock = threading.Lock()
        self._live: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
        self._recent: LRUCache[Hashable, Any] = LRUCache(limit, lambda value: min(value.nbytes + _ENTRY_BYTES, limit))
        self._building: dict[Hashable, threading.Event] = {}
        with _EVERY_LOCK:
            _EVERY.add(self)

    @property
    def kept_bytes(self) -> int:
        return int(self._recent.currsize)

    def get(self, key: Hashable, build: Callable[[], Value], work: Work) -> Value:
        """Callers that want one key at the same time build it once. If the builder fails or leaves, the next tries."""
        while True:
            with self._lock:
                if (value := self._live.get(key)) is not None:
                    if self._recent.get(key) is None:
                        self._keep(key, value)
                    return value
                if (built := self._building.get(key)) is None:
                    self._building[key] = threading.Event()
                    break
            while not built.wait(POLL_SECONDS):
                work.check()
        try:
            value = build()
            with self._lock:
                self._live[key] = value
                self._keep(key, value)
            return value
        finally:
            with self._lock:
                self._building.pop(key).set()

    def fact(self, key: Hashable, find: Callable[[], Plain], work: Work, learnt: "Learnt | None" = None) -> Plain:
        """`get`, for a little plain data. What is kept as `learnt` is JSON, so its tuples may come back as lists."""
        return self.get(key, lambda: _Fact(find() if learnt is None else learnt.fact(find)), work).value

    def _keep(self, key: Hashable, value: Sized) -> None:
        """A result that outlives its eviction is in use, however long ago it was asked for, so it comes back once."""
        self._recent[key] = value
        returned = {key}
        while evicted := set(self._live).difference(self._recent, returned):
            returned |= evicted
            for other in evicted:
                self._put_back(other)

    def _put_back(self, key: Hashable) -> None:
        if (value := self._live.get(key)) is not None:
            self._recent[key] = value

    def free_one(self) -> bool:
        """Lets go of the idle result that was used longest ago. False if all are in use."""
        with self._lock:
            for _ in range(len(self._recent)):
                key = self._recent.popitem()[0]
                if key not in self._live:
                    return True
                self._put_back(key)
            return False


_EVERY: WeakSet[Memo] = WeakSet()
_EVERY_LOCK = threading.Lock()


def free_some() -> bool:
    """Lets go of one idle result, from the memo that keeps the most. False if there is none."""
    with _EVERY_LOCK:
        every = sorted(_EVERY, key=lambda memo: -memo.kept_bytes)
    return any(memo.free_one() for memo in every)


class Learnt(NamedTuple):
    """A place in the disk cache for something that was learnt from sources: JSON, and Arrow for what is long."""

    disk: Disk
    name: str  # A `learnt_name`. It holds one thing at a time.
    state: str  # Tells the data that the thing is true of from any other.

    def fact(self, find: Callable[[], Plain]) -> Plain:
        if (found := self.recall()) is not None:
            return found[0]
        facts = find()
        self.keep(facts)
        return facts

    def has_room_for(self, size: int) -> bool:
        """Whether arrays of so many bytes are worth compressing."""
        return size <= 2 * self.disk.largest_learnt

    def keep(self, facts: Any, arrays: dict[str, pa.Array] | None = None) -> None:
        parts: list[Any] = [self._heading() + json.dumps(facts).encode()]
        if arrays:
            # Each array is one entry of a list column, since their lengths differ.
            table = pa.table({key: pa.LargeListArray.from_arrays([0, len(one)], one) for key, one in arrays.items()})
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, table.schema, options=_COMPRESSED) as writer:
                writer.write(table)
            parts.append(sink.getvalue())
        self.disk.keep_learnt(self.name, b"\n".join(parts))

    def recall(self) -> tuple[Any, dict[str, pa.Array]] | None:
        """None if it is absent, damaged, of another state, or from other code."""
        stored = self.disk.recall_bytes(self.name)
        heading = self._heading()
        if stored is None or not stored.startswith(heading):
            return None
        text, _, body = stored[len(heading) :].partition(b"\n")
        if not body:
            return json.loads(text), {}
        table = pa.ipc.open_stream(body).read_all()
        table.validate(full=True)
        return json.loads(text), {key: table[key][0].values for key in table.column_names}

    def _heading(self) -> bytes:
        return f"{FORMAT} {code_version()} {self.state}\n".encode()


@cache
def code_version() -> str:
    """Differs after any change to the code that what is learnt could depend on."""
    folders = (Path(package.__path__[0]) for package in (cellfeed_server, cellfeed_proto))
    code = (path.read_bytes() for folder in folders for path in sorted(folder.rglob("*.py")))
    return digest(h5py.__version__, pa.__version__, *code)
