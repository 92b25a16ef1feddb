"""The part of the memory budget that frames in flight take. Every stream gets an equal share of it."""

from collections.abc import Iterator
from contextlib import contextmanager

from cellfeed_server.store.memory import Memory

_LARGEST = 3 << 20
_SMALLEST = 8 << 10
_COPIES = 4  # Being gathered, being encoded, queued, and inside gRPC.


def least_room(row_bytes: float) -> int:
    return _COPIES * max(_SMALLEST, int(row_bytes))


class Share:
    """One stream's."""

    def __init__(self, room: "FrameRoom", least: int) -> None:
        self._room, self._least = room, least
        self.charged = 0

    def frame_bytes(self) -> int:
        """The size of the next frame. Frames shrink as streams crowd a small budget, and until pages have made way."""
        memory, streams = self._room.memory, self._room.streams
        # Together they take a 16th of the budget for one stream, a quarter for 64, and never more than half.
        share = int(memory.limit / max(16 * streams ** (2 / 3), 2 * streams))
        left = memory.limit // 2 - (memory.frames - self.charged)  # Stalled streams keep the shares they had.
        share = max(min(share, left, _COPIES * _LARGEST), self._least)
        memory.frames += share - self.charged
        self.charged = share
        granted = max(memory.frames + min(memory.free, 0), min(memory.frames, memory.kept_back))
        return max(share * granted // memory.frames, self._least) // _COPIES


class FrameRoom:
    """Used on the event loop only."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.streams = 0
        self._least = 0

    def admits(self, least: int) -> bool:
        """Frames may take half of the budget, or all of it for a lone stream."""
        return self._least + least <= self.memory.limit // (2 if self.streams else 1)

    @contextmanager
    def share(self, least: int) -> Iterator[Share]:
        share = Share(self, least)
        self.streams, self._least = self.streams + 1, self._least + least
        try:
            yield share
        finally:
            self.streams, self._least = self.streams - 1, self._least - least
            self.memory.frames -= share.charged
