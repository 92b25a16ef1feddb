"""A job: the streams that walk one plan together, and the spans they share. It is a cache, and holds no cursor.

Positions here count on from the start of epoch 0, so a position says which epoch it is in.
"""

import asyncio
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from functools import partial

from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.query.orders import span_size
from cellfeed_server.query.resolved import Resolved
from cellfeed_server.service.span import Span
from cellfeed_server.service.threads import in_thread, quiet
from cellfeed_server.store.hold import Care, NoRoom
from cellfeed_server.store.track import Tally

PATIENCE_SECONDS = 2.0


@dataclass(eq=False)
class Slot:
    """A span that is loading or loaded. While it loads, the bounds may still shrink."""

    start: int
    stop: int
    care: Care
    loading: "asyncio.Future[None]" = field(init=False)
    span: Span | None = None  # Still None after loading if a read-ahead found no room.
    users: int = 0
    cancel: threading.Event = field(default_factory=threading.Event)


class Job:
    """`extent` is set for a lone request, so that no more than it asks for is read."""

    def __init__(self, resolved: Resolved, request: pb.StreamRequest, extent: tuple[int, int] | None) -> None:
        self.resolved, self._extent = resolved, extent
        self.frame_rows = 1  # In its latest frame. A span this small is held whatever the budget.
        self.name, self.world_size = request.trainer.job, max(request.trainer.world_size, 1)
        self._part = pb.StreamRequest.Part(
            index=request.part.index, count=request.part.count, by_row=request.part.by_row
        )
        self._slots: list[Slot] = []
        self._level = 0  # Spans are whole windows halved this many times, when memory is short.
        self._patient = True
        self.moved = asyncio.Event()  # Replaced each time it is set.
        self.fronts: dict[object, tuple[int, int]] = {}  # For each open stream, its rank and next position.
        self._finished: dict[int, int] = {}  # For each rank, the position after its last stream.
        self.idle_since = time.monotonic()

        self.cells, self.tally, self.seconds = 0, Tally(), [0.0, 0.0, 0.0]
        self.position = 0
        self.history: deque[tuple[float, int, tuple[float, ...]]] = deque([(self.idle_since, 0, (0.0, 0.0, 0.0))], 6)
        self.instances: set[int] = set()
        self.reported = ("", 0.0)  # A trainer's own word on what limits it, and when it came.

    def move(self, stream: object, rank: int, position: int) -> None:
        if not self.fronts:
            self._patient = True
        self.fronts[stream], self.position = (rank, position), position

    def leave(self, stream: object, position: int) -> None:
        rank, _ = self.fronts.pop(stream)
        self._finished[rank], self.idle_since = position, time.monotonic()
        self._tidy()

    def _awaited(self, slot: Slot) -> bool:
        """Whether a rank has yet to reach a span that would be dear to load again."""
        if not self._patient or slot.span is None or not slot.span.dear or self._extent:
            return False
        streaming = {rank for rank, _ in self.fronts.values()}
        fronts = [front for _, front in self.fronts.values()]
        fronts += [front for rank, front in self._finished.items() if rank not in streaming]
        return len(streaming | self._finished.keys()) < self.world_size or min(fronts) < slot.stop

    def behind(self, position: int) -> int:
        """The number of spans before `position` that are kept for slower ranks."""
        return sum(slot.stop <= position and self._awaited(slot) for slot in self._slots)

    def give_up_waiting(self) -> None:
        self._patient = False
        self._tidy()

    def find(self, position: int) -> Slot | None:
        return next((slot for slot in self._slots if slot.start <= position < slot.stop), None)

    def acquire(self, position: int, ahead: bool = False, care: Care = Care.TRUST) -> Slot:
        slot = self.find(position)
        if slot is None:
            level = max(self._level - 1, 0)
            slot = Slot(*self._bounds(position, level), care)
            loaded = in_thread(partial(self._load, slot, position, level, self._level if ahead else None))
            slot.loading = quiet(asyncio.ensure_future(self._settle(slot, position, loaded)))
            self._slots.append(slot)
        slot.users += 1
        return slot

    def release(self, slot: Slot) -> None:
        slot.users -= 1
        if slot not in self._slots:
            self._free(slot)
        self._tidy()

    def discard(self, slot: Slot) -> None:
        """Keeps a span from any new user."""
        if slot in self._slots:
            self._slots.remove(slot)
            self._free(slot)

    def _free(self, slot: Slot) -> None:
        if not slot.users:
            slot.cancel.set()
            if slot.span is not None:
                slot.span.release()
                slot.span = None

    def _tidy(self) -> None:
        for slot in [slot for slot in self._slots if not slot.users and not self._awaited(slot)]:
            self.discard(slot)
        moved, self.moved = self.moved, asyncio.Event()
        moved.set()

    def _bounds(self, position: int, level: int) -> tuple[int, int]:
        length = self.resolved.plan.length
        whole = min(span_size(self.resolved.plan), length)
        first = position - position % length % whole
        last, size = min(first + whole, position - position % length + length), -(-whole >> level)
        start = position - (position - first) % size
        low, high = self._extent or (start, last)
        return max(start, low), min(start + size, last, high)

    def _load(self, slot: Slot, position: int, level: int, deepest: int | None) -> tuple[Span, int] | None:
        """Halves the span until it fits. A read-ahead gives up past the level that last worked."""
        while deepest is None or level <= deepest:
            start, stop = self._bounds(position, level)
            epoch, first = divmod(start, self.resolved.plan.length)
            must = stop - start <= self.frame_rows
            try:
                return Span(
                    self.resolved, self._part, epoch, first, first + stop - start, slot.care, must, slot.cancel
                ), level
            except NoRoom:
                level += 1
        return None

    async def _settle(self, slot: Slot, position: int, loaded: "asyncio.Future[tuple[Span, int] | None]") -> None:
        try:
            if (result := await loaded) is not None:
                slot.span, self._level = result
                slot.start, slot.stop = self._bounds(position, self._level)
                self.tally.add(slot.span.tally)
        finally:
            if slot.span is None:
                self.discard(slot)
            elif slot not in self._slots:
                self._free(slot)

    def status(self) -> pb.StatusResponse.Job:
        then, cells, seconds = self.history[0]
        now, asked = time.monotonic(), self.tally.ram + self.tally.disk + self.tally.source
        waits = [total - earlier for total, earlier in zip(self.seconds, seconds, strict=True)]
        limit = ("storage", "server CPU", "trainer")[waits.index(max(waits)) if any(waits) else 2]
        epoch, position = divmod(self.position, self.resolved.plan.length)
        return pb.StatusResponse.Job(
            name=self.name or self.resolved.identity[:8],
            dataset=self.resolved.dataset.name,
            streams=len(self.fronts),
            world_size=self.world_size,
            epoch=epoch,
            position=position,
            epoch_length=self.resolved.plan.length,
            cells_per_second=(self.cells - cells) / max(now - then, 1e-3),
            hit_rate=1 - self.tally.source / asked if asked else 0.0,
            limit=self.reported[0] if now - self.reported[1] < 5 else limit,
        )
