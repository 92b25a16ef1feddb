"""All open streams: admission, grouping into jobs, and housekeeping."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable

from cellfeed_proto import limits
from cellfeed_proto.errors import DataError, Error, Exhausted
from cellfeed_proto.report import size_text
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.query.replicas import check_part
from cellfeed_server.query.resolved import Resolved
from cellfeed_server.service.epoch_check import RollCall
from cellfeed_server.service.frame_room import FrameRoom, Share, least_room
from cellfeed_server.service.jobs import Job
from cellfeed_server.service.metrics import Traffic
from cellfeed_server.service.positions import Cursor
from cellfeed_server.service.stream import Stream
from cellfeed_server.store.store import CORES, Store, started_pool

log = logging.getLogger("cellfeed")
_ADMISSION_SECONDS = 20
_KEEP_JOB_SECONDS = 10
_DIFFERENCES = {"data": "its data", "selection": "the selected cells", "sampling": "the sampling columns"}


def checked(request: pb.StreamRequest) -> Cursor:
    trainer = request.trainer
    check_part(request.part)
    limits.within("the epoch", request.epoch, limits.EPOCHS)
    limits.within("the world size", trainer.world_size, limits.WORLD_SIZE)
    limits.within("the length of the job's name", len(trainer.job), limits.NAME_CHARS)
    if trainer.rank >= max(trainer.world_size, 1):
        raise Error(f"rank {trainer.rank} of {trainer.world_size} does not exist; count ranks from 0")
    return Cursor(request.runs)


class Streams:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._builders = started_pool(min(2 * CORES, 32), "frame")
        self._roll_call = RollCall()
        self._room = FrameRoom(store.memory)
        self.jobs: dict[Hashable, Job] = {}
        self.open: set[Stream] = set()
        self.traffic: dict[str, Traffic] = defaultdict(Traffic)

    async def serve(
        self, resolved: Resolved, request: pb.StreamRequest, cursor: Cursor, token: str | None,
        write: Callable[[bytes], Awaitable[None]],
    ) -> None:  # fmt: skip
        for name, expected in request.digests.items():
            if resolved.digests.get(name, expected) != expected:
                raise DataError(
                    f"{_DIFFERENCES.get(name, 'its genes, types or columns')} changed since this stream was prepared; "
                    "serve the same data again, or create the RemoteDataset anew"
                )
        least = least_room(resolved.row_bytes)
        await self._wait_for_room(least, write)
        with self._room.share(least) as share:
            await self._run(resolved, request, cursor, token, write, share)

    async def _wait_for_room(self, room: int, write: Callable[[bytes], Awaitable[None]]) -> None:
        memory, deadline = self._store.memory, time.monotonic() + _ADMISSION_SECONDS
        while room <= memory.limit and time.monotonic() < deadline:
            limits.within(
                "the number of streams", self._room.streams + 1, limits.STREAMS, "use fewer workers, or add a replica"
            )
            if self._room.admits(room):
                return
            await write(b"")
            await asyncio.sleep(0.25)
        raise Exhausted(
            f"the server's {size_text(memory.limit)} has no room for a stream that needs {size_text(room)}; "
            "raise --memory, or run fewer streams at once"
        )

    async def _run(
        self, resolved: Resolved, request: pb.StreamRequest, cursor: Cursor, token: str | None,
        write: Callable[[bytes], Awaitable[None]], share: Share,
    ) -> None:  # fmt: skip
        trainer, name = request.trainer, resolved.dataset.name
        group = (resolved.dataset.version, name, resolved.identity, trainer.job, trainer.world_size)
        if trainer.world_size > 1 and not request.skip_before:
            warning = self._roll_call.arrive((*group, request.part.index), trainer, request.epoch)
            if warning:
                await write(pb.StreamResponse(warning=warning).SerializeToString())
        lone, base = not trainer.world_size, request.epoch * resolved.plan.length
        owner = object() if lone else trainer.instance if trainer.world_size == 1 else None
        key = (*group, request.part.SerializeToString(), owner)
        if key not in self.jobs:
            extent = (base + (cursor.first(0) or 0), base + cursor.end) if lone else None
            self.jobs[key] = Job(resolved, request, extent)
        job = self.jobs[key]
        job.instances.add(trainer.instance)
        stream, started = Stream(job, request, cursor, token, self.traffic[name]), time.monotonic()
        self.open.add(stream)
        self._count(job, 1)
        try:
            await stream.run(write, self._builders, share)
        finally:
            self.open.discard(stream)
            self._count(job, -1)
            if lone:
                del self.jobs[key]
            details = {"dataset": name, "job": trainer.job, "rank": trainer.rank, "epoch": request.epoch}
            log.info("stream ended", extra={**details, "seconds": round(time.monotonic() - started, 3)})

    def _count(self, job: Job, change: int) -> None:
        self._store.count_user(job.resolved.tracks, change)
        self._store.memory.jobs = max(len({stream.job for stream in self.open}), 1)

    def tick(self) -> None:
        """Once a second."""
        now = time.monotonic()
        short = self._store.memory.short
        for stream in self.open:
            stream.tick()
            if short:
                stream.yield_memory_if_stalled()
        for key, job in list(self.jobs.items()):
            job.history.append((now, job.cells, tuple(job.seconds)))
            if not job.fronts and (short or now - job.idle_since > _KEEP_JOB_SECONDS):
                job.give_up_waiting()
                del self.jobs[key]
