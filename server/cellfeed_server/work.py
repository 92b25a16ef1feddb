"""Long work, and the slabs that it is done in."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

from cellfeed_server.store.store import Cancelled

SLAB = 1 << 18  # Cells handled at a time.
POLL_SECONDS = 0.1  # How often work that waits looks whether its caller has gone.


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
