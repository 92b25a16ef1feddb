"""Lets large results be built a few at a time, and only while the host has room for them."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cellfeed_proto.errors import Exhausted, size_text
from cellfeed_proto.scheduling import CORES
from cellfeed_server import host_memory
from cellfeed_server.memo import free_some
from cellfeed_server.work import POLL_SECONDS, Work

_AT_ONCE = min(max(CORES // 4, 2), 8)
_SMALL_BYTES = 4 << 20  # A build of less never waits.


class BuildQueue:
    """First come, first served.

    A build gets its inputs before its turn, and during it asks for no other turn and no shared result. So whoever
    has a turn waits for nobody, and there can be no deadlock.
    """

    def __init__(self, at_once: int, available: Callable[[], int], free_some: Callable[[], bool]) -> None:
        """`free_some` lets go of an idle result, and is false if there is none."""
        self._at_once, self._available, self._free_some = at_once, available, free_some
        self._changed = threading.Condition()
        self._waiting: deque[object] = deque()
        self._running: list[int] = []  # Their sizes.

    @contextmanager
    def turn(self, what: str, size: int, work: Work) -> Iterator[None]:
        """`size` is the most bytes that the block is expected to take."""
        if size < _SMALL_BYTES:
            yield
            return
        self._wait(what, size, work)
        try:
            yield
        except MemoryError:
            raise self._refusal(what, size) from None
        finally:
            with self._changed:
                self._running.remove(size)
                self._changed.notify_all()

    def _wait(self, what: str, size: int, work: Work) -> None:
        with self._changed:
            self._waiting.append(ticket := object())
            try:
                while self._waiting[0] is not ticket or not self._may_start(what, size):
                    work.check()
                    self._changed.wait(POLL_SECONDS)
                self._running.append(size)
            finally:
                self._waiting.remove(ticket)
                self._changed.notify_all()

    def _may_start(self, what: str, size: int) -> bool:
        """Raises if waiting cannot help."""
        if self._running:
            return len(self._running) < self._at_once and size + sum(self._running) <= self._available()
        while size > self._available():
            if size > host_memory.limit() or not self._free_some():
                raise self._refusal(what, size)
        return True

    def _refusal(self, what: str, size: int) -> Exhausted:
        return Exhausted(
            f"{what} needs about {size_text(size)} outside the cache, and the server's host has "
            f"{size_text(max(self._available(), 0))} free; run fewer different queries at once, lower --memory, "
            "or use a larger host"
        )


BUILDS = BuildQueue(_AT_ONCE, host_memory.available, free_some)  # One for the process, as its memory is.
