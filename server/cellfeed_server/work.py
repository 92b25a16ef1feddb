"""Long work: its link to whoever waits for it, the slabs that it is done in, and steps that wait side by side."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

from cellfeed_server.owners import Cancelled, carried

SLAB = 1 << 18  # Cells handled at a time.
_AT_ONCE = 8
Result = TypeVar("Result")


@dataclass
class Work:
    """Long work's link to whoever waits for it."""

    stop: threading.Event = field(default_factory=threading.Event)
    done: int = 0
    total: int = 0

    def check(self) -> None:
        if self.stop.is_set():
            raise Cancelled

    def advance(self, done: int, total: int) -> None:
        self.check()
        self.done, self.total = done, total

    def slabs(self, length: int) -> Iterator[slice]:
        """`slabs`, with progress reported before each."""
        for slab in slabs(length):
            self.advance(slab.start, length)
            yield slab


def slabs(length: int, size: int = SLAB) -> Iterator[slice]:
    return (slice(start, min(start + size, length)) for start in range(0, length, size))


def in_order(
    steps: Iterable[tuple[bool, Callable[[], Result]]], at_once: int = _AT_ONCE
) -> Generator[Result, None, None]:
    """Each step comes with whether it waits on a network. The others run in the caller's thread, at their turn."""
    pool, pending = ThreadPoolExecutor(at_once, "ahead"), deque[Callable[[], Result]]()
    try:
        for waits, step in steps:
            pending.append(pool.submit(carried(step)).result if waits else step)
            while len(pending) > (at_once if waits else 0):
                yield pending.popleft()()
        while pending:
            yield pending.popleft()()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
