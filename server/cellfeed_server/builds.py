"""Lets large results be built a few at a time, and only while the host has room for them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from cellfeed_proto.errors import Exhausted, size_text
from cellfeed_proto.scheduling import CORES
from cellfeed_server import host_memory
from cellfeed_server.memo import free_some
from cellfeed_server.owners import Turns
from cellfeed_server.work import Work

_AT_ONCE = min(max(CORES // 4, 2), 8)
_SMALL_BYTES = 4 << 20  # A build of less never waits.


class BuildQueue:
    """Datasets take turns.

    A build gets its inputs before its turn, and during it asks for no other turn and no shared result. So whoever
    has a turn waits for nobody, and there can be no deadlock.
    """

    def __init__(self, at_once: int, available: Callable[[], int], free_some: Callable[[], bool]) -> None:
        """`free_some` lets go of an idle result, and is false if there is none."""
        self._turns = Turns(at_once)
        self._available = available
        self._free_some = free_some

    @contextmanager
    def turn(self, what: str, size: int, work: Work) -> Iterator[None]:
        """`size` is the most bytes that the block is expected to take."""
        if size < _SMALL_BYTES:
            yield
            return
        with self._turns.take(size, partial(self._has_room, what, size), work.check):
            try:
                yield
            except MemoryError:
                raise self._refusal(what, size) from None

    def _has_room(self, what: str, size: int, running: int) -> bool:
        """Raises if waiting cannot help."""
        if running:
            return size + running <= self._available()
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
