"""One Stream call: frames cut from the job's spans, as fast as the client takes them."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor
from typing import Any

from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.service.frame_room import Share
from cellfeed_server.service.jobs import PATIENCE_SECONDS, Job, Slot
from cellfeed_server.service.metrics import Traffic
from cellfeed_server.service.positions import Cursor
from cellfeed_server.service.threads import beating, quiet
from cellfeed_server.store.held import Damaged
from cellfeed_server.store.hold import Care

STORAGE, CPU, SENDING = range(3)
_FRAME_ROWS = 1 << 14


class Retry(Exception):
    """The client should ask again, here or elsewhere."""


class Stream:
    def __init__(
        self, job: Job, request: pb.StreamRequest, cursor: Cursor, token: str | None, traffic: Traffic
    ) -> None:
        self.job, self.token, self._cursor, self._traffic = job, token, cursor, traffic
        self._rank, self._zstd, self._skip = request.trainer.rank, request.zstd, request.skip_before
        self._base = request.epoch * job.resolved.plan.length
        self._parts = max(request.part.count, 1)
        self._seconds = [0.0, 0.0, 0.0]
        self._slots: list[Slot] = []  # The current span, then the one read ahead.
        self._ahead_tried = False
        self._sending: asyncio.Future[Any] | None = None
        self._waiting: tuple[int, float] | None = None  # For what, and counted until when.
        self._since = 0.0  # When that wait began.
        self.interrupted: str | None = None  # Why the stream must end at its next frame.

    def tick(self) -> None:
        """Counts a wait that is still going on, so that a stalled stream shows in the status."""
        if self._waiting is not None:
            kind, since = self._waiting
            now = time.monotonic()
            for seconds in (self._seconds, self.job.seconds, self._traffic.seconds):
                seconds[kind] += now - since
            self._waiting = kind, now

    def _wait_for(self, kind: int) -> None:
        self.tick()
        self._since = time.monotonic()
        self._waiting = kind, self._since

    def yield_memory_if_stalled(self) -> None:
        """Its spans are loaded again when the trainer comes back."""
        if self._waiting is not None and self._waiting[0] == SENDING and time.monotonic() - self._since > 3:
            self._drop(len(self._slots))
            self.job.give_up_waiting()

    def _drop(self, count: int) -> None:
        for _ in range(count):
            self.job.release(self._slots.pop(0))
        self._ahead_tried = False

    def _frame_size(self, share: Share) -> tuple[int, int]:
        """The positions to take for the next frame, and the most bytes to gather."""
        resolved = self.job.resolved
        # Rows shrink when genes are cut from them, so more are gathered for a frame.
        size = share.frame_bytes() * (2 if resolved.cut else 1)
        self.job.frame_rows = min(max(int(size / resolved.row_bytes), 1), _FRAME_ROWS)
        return self.job.frame_rows * self._parts, size * 3 // 2

    async def run(self, write: Callable[[bytes], Awaitable[None]], builders: Executor, share: Share) -> None:
        job, care, building = self.job, Care.TRUST, None
        notes_found = job.resolved.notes_found

        async def send(message: bytes) -> None:
            if self._sending is not None:
                await self._sending
            self._sending = quiet(asyncio.ensure_future(write(message)))

        async def beat() -> None:
            self._check()
            if self._sending is None or self._sending.done():
                await send(pb.StreamResponse(times=self._times()).SerializeToString())

        position = self._cursor.first(self._skip)
        job.move(self, self._rank, self._base + (position or 0))
        try:
            while position is not None:
                self._check()
                self._wait_for(STORAGE)
                frame_rows, frame_bytes = self._frame_size(share)
                slot = await self._span_at(self._base + position, care, beat)
                assert slot.span is not None
                self._read_ahead(slot)
                # While rows are being read ahead, that is what takes the cores.
                self._wait_for(CPU if self._slots[-1].loading.done() else STORAGE)
                positions = self._cursor.take(position, slot.stop - self._base, frame_rows)
                origin = slot.start - self._base
                building = builders.submit(slot.span.frame, positions, origin, frame_bytes, self._times(), self._zstd)
                try:
                    message, through, rows = await asyncio.wrap_future(building)
                except Damaged:
                    care = Care(min(slot.care + 1, Care.AVOID))
                    job.discard(slot)
                    self._drop(len(self._slots))
                    continue
                self._wait_for(SENDING)
                care = Care.TRUST
                if notes_found != job.resolved.dataset.notes_found:
                    notes_found = job.resolved.dataset.notes_found
                    for warning in job.resolved.late_warnings():
                        await send(
                            pb.StreamResponse(
                                warning=f"dataset {job.resolved.dataset.name!r}: {warning}"
                            ).SerializeToString()
                        )
                # The next frame is built while this one is on its way.
                await send(message)
                job.cells += rows
                self._traffic.cells += rows
                self._traffic.bytes += len(message)
                position = self._cursor.first(through)
                job.move(self, self._rank, self._base + (through - 1 if position is None else position))
            self._drop(len(self._slots))
            if self._sending is not None:
                await self._sending
        except asyncio.CancelledError:
            raise
        except Exception:
            # A status cannot be sent while a message is.
            if self._sending is not None:
                await asyncio.wait([self._sending])
            raise
        finally:
            self.tick()
            self._waiting = None
            length, loop = job.resolved.plan.length, asyncio.get_running_loop()
            job.leave(self, (job.fronts[self][1] // length + 1) * length)
            if building is None or building.done():
                self._drop(len(self._slots))
            else:
                # A thread is still copying out of the span.
                building.add_done_callback(lambda _: loop.call_soon_threadsafe(self._drop, len(self._slots)))

    def _check(self) -> None:
        if self.interrupted is not None:
            raise Retry(self.interrupted)

    def _times(self) -> pb.Times:
        self.tick()
        return pb.Times(storage=self._seconds[STORAGE], cpu=self._seconds[CPU], sending=self._seconds[SENDING])

    async def _span_at(self, position: int, care: Care, beat: Callable[[], Awaitable[None]]) -> Slot:
        while True:
            if not self._slots:
                await self._let_others_catch_up(position, beat)
                self._slots.append(self.job.acquire(position, care=care))
            slot = self._slots[0]
            if slot.start <= position < slot.stop:
                await beating(slot.loading, beat)
                if slot.span is not None and slot.start <= position < slot.stop:
                    return slot
            self._drop(1)

    async def _let_others_catch_up(self, position: int, beat: Callable[[], Awaitable[None]]) -> None:
        """Ranks that stay within two spans of each other read the source once between them."""
        job = self.job
        while job.find(position) is None and job.behind(position) >= 2:
            before = (sorted(job.fronts.values()), job.behind(position))
            try:
                await asyncio.wait_for(job.moved.wait(), PATIENCE_SECONDS)
            except TimeoutError:
                if before == (sorted(job.fronts.values()), job.behind(position)):
                    job.give_up_waiting()
                await beat()

    def _read_ahead(self, slot: Slot) -> None:
        if self._ahead_tried or (following := self._cursor.first(slot.stop - self._base)) is None:
            return
        if self.job.find(self._base + following) is not None or not self.job.behind(slot.start):
            self._slots.append(self.job.acquire(self._base + following, ahead=True))
            self._ahead_tried = True
