"""Results that take long to build, shared by every query that needs them."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar
from weakref import WeakSet, WeakValueDictionary

from cachetools import LRUCache

from cellfeed_server.work import POLL_SECONDS, Work

_ENTRY_BYTES = 16 << 10  # For a result's Python objects. It also bounds their number.


class Sized(Protocol):
    @property
    def nbytes(self) -> int:
        """Without the other shared results that it refers to."""


Value = TypeVar("Value", bound=Sized)


class SharedResults:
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


_EVERY: WeakSet[SharedResults] = WeakSet()
_EVERY_LOCK = threading.Lock()


def free_some() -> bool:
    """Lets go of one idle result, from the dataset that keeps the most. False if there is none."""
    with _EVERY_LOCK:
        every = sorted(_EVERY, key=lambda results: -results.kept_bytes)
    return any(results.free_one() for results in every)
