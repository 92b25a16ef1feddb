"""One Stream or Take call: for each window, wait for its rows; for each frame, gather and yield."""

import copy
import logging
import time
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, closing
from dataclasses import replace

import numpy as np

from cellfeed_proto import frames, limits
from cellfeed_proto.errors import DataError, Error, Unavailable
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.checks.review import Review
from cellfeed_server.plan.listed import ListedPlan
from cellfeed_server.query.resolved import Resolved, check_part
from cellfeed_server.service import framing
from cellfeed_server.service.activity import Activity, JobRecord, StreamMeter, Wait
from cellfeed_server.service.caller import Caller
from cellfeed_server.service.framing import DuePositions
from cellfeed_server.service.outlet import Outlet, Ring
from cellfeed_server.service.windows import MOST_FRAME_ROWS, Bounds, SharedWindows, WindowIterator
from cellfeed_server.store.pinned import Damaged

log = logging.getLogger("cellfeed")
_DIFFERENCES = {"data": "its data", "selection": "the selected cells", "sampling": "the sampling columns"}


def check_request(request: pb.StreamRequest) -> DuePositions:
    trainer = request.trainer
    check_part(request.part)
    limits.within("the epoch", request.epoch, limits.EPOCHS)
    limits.within("the world size", trainer.world_size, limits.WORLD_SIZE)
    limits.within(
        "the length of the job's name", max(map(len, (trainer.job, trainer.name, trainer.user))), limits.NAME_CHARS
    )
    if trainer.rank >= max(trainer.world_size, 1):
        raise Error(f"rank {trainer.rank} of {trainer.world_size} does not exist; count ranks from 0")
    return DuePositions(request.runs)


def responses(
    query: Resolved, review: Review, request: pb.StreamRequest, due: DuePositions, caller: Caller,
    activity: Activity, ring: Ring | None, lists: Iterator[pb.TakeRequest] | None = None,
) -> Iterator[bytes]:  # fmt: skip
    """Serialised StreamResponses, made as fast as they are taken. With `lists`, those give the rows."""
    _check_digests(query, request)
    review.advice()
    if lists is not None:
        query = replace(query, plan=ListedPlan(query.plan))
    store, trainer, started = query.dataset.store, request.trainer, time.monotonic()
    activity.pause_the_still()
    with closing(Outlet(store, query.tracks, query.row_bytes, ring)) as outlet:
        yield from outlet.open()
        try:
            with _join_job(query, request, due, caller, outlet, activity) as meter:
                sender = _Sender(query, request, meter, outlet, review)
                yield from sender.responses(due, request.skip_before)
                meter.wait_for(Wait.SENDING)
                for asked in lists or ():
                    yield from sender.listed(asked)
        finally:
            job_name = trainer.name or trainer.job
            details = {"dataset": query.dataset.name, "job": job_name, "rank": trainer.rank, "epoch": request.epoch}
            log.info("stream ended", extra={**details, "seconds": round(time.monotonic() - started, 3)})


class _Sender:
    """Makes the responses that carry one stream's rows."""

    def __init__(
        self, query: Resolved, request: pb.StreamRequest, meter: StreamMeter, outlet: Outlet, review: Review
    ) -> None:
        self._query = query
        self._meter = meter
        self._outlet = outlet
        self._review = review
        self._base = request.epoch * query.plan.length
        self._parts = max(request.part.count, 1)
        self._encoder = frames.Encoder(query.schema, request.zstd)
        self._row_bytes = query.row_bytes
        self._findings_found = 0

    def listed(self, asked: pb.TakeRequest) -> Iterator[bytes]:
        """The rows before one that is not selected are sent first, so that their batches are whole."""
        plan = self._query.plan
        assert isinstance(plan, ListedPlan)
        if len(asked.rows) % 8:
            raise Error("rows is not whole int64 values")
        rows = np.frombuffer(asked.rows, "<i8").copy()
        limits.within("the number of rows", len(rows), limits.BATCH_SIZE)
        limits.within("the last position", asked.start + len(rows), plan.length)
        outside = np.flatnonzero(~self._query.selection.has(rows))
        if count := int(outside[0]) if len(outside) else len(rows):
            plan.give(asked.start, rows)
            self._meter.windows.move_to(Bounds(self._base + asked.start, self._base + asked.start + count))
            run = pb.StreamRequest.Run(start=asked.start, size=count, count=1)
            yield from self.responses(DuePositions([run]), asked.start)
            self._meter.windows.release()
        if len(outside):
            raise Error(
                f"row {rows[count]} is not among its {len(self._query.selection):,} selected cells; list only rows "
                "that pass sources, where, rows and split, numbered as in batch['index'] and feed_index"
            )

    def responses(self, due: DuePositions, start: int) -> Iterator[bytes]:
        query = self._query
        meter = self._meter
        position = due.first(start)
        while position is not None:
            if meter.interrupted is not None:
                raise Unavailable(meter.interrupted)
            if (size := self._outlet.next_size()) is None:
                yield self._heartbeat()
                continue
            message, through = self._frame(due, position, size) or (self._heartbeat(), position)
            if self._findings_found != query.dataset.findings_found:
                self._findings_found = query.dataset.findings_found
                for finding in self._review.advice():  # Before the frame whose reading may have found it.
                    yield pb.StreamResponse(finding=finding.message()).SerializeToString()
            meter.wait_for(Wait.SENDING)
            yield message
            del message  # The budget allows for one at a time.
            position = due.first(through)

    def _heartbeat(self) -> bytes:
        return pb.StreamResponse(times=self._meter.times()).SerializeToString()

    def _frame(self, due: DuePositions, position: int, size: int) -> tuple[bytes, int] | None:
        """A frame and the position that it reaches, or None if its rows are not ready after a heartbeat's wait.

        The window is named only in here, so that a stream that stalls at a yield can be relieved of it.
        """
        meter, base = self._meter, self._base
        n_rows = min(max(int(size / self._row_bytes), 1), MOST_FRAME_ROWS)
        meter.wait_for(Wait.STORAGE)
        if (window := meter.windows.window_at(base + position, size)) is None:
            return None
        # While rows are being read ahead, that is what takes the cores.
        meter.wait_for(Wait.STORAGE if meter.windows.is_reading_ahead else Wait.CPU)
        self._row_bytes = window.row_bytes
        positions = due.take(position, window.bounds.stop - base, n_rows * self._parts)
        cut = framing.cut(window, positions, window.bounds.start - base, size)
        rest = pb.StreamResponse(through=cut.through, times=meter.times())
        if not len(cut.slots):
            return rest.SerializeToString(), cut.through
        try:
            frame = framing.encode(self._query, window, cut, self._encoder)
            message = self._outlet.message(frame, rest)
        except Damaged:
            meter.windows.distrust(window)
            return None
        meter.cells, meter.bytes = meter.cells + len(cut.slots), meter.bytes + frame.size
        return message, cut.through


def _check_digests(query: Resolved, request: pb.StreamRequest) -> None:
    for name, expected in request.digests.items():
        if query.digests.get(name, expected) != expected:
            raise DataError(
                f"{_DIFFERENCES.get(name, 'its genes, types or columns')} changed since this stream was prepared; "
                "serve the same data again, or create the RemoteDataset anew"
            )


def _job_name(query: Resolved, trainer: pb.StreamRequest.Trainer) -> tuple[Hashable, ...]:
    return query.dataset.name, query.identity, trainer.job, trainer.name, trainer.world_size


def _join_job(
    query: Resolved, request: pb.StreamRequest, due: DuePositions, caller: Caller, outlet: Outlet, activity: Activity
) -> AbstractContextManager[StreamMeter]:
    """Ranks share a job. So do the workers of a lone trainer; a request with no trainer, or with lists, is alone."""
    trainer, base = request.trainer, request.epoch * query.plan.length
    is_shared = trainer.world_size > 0 and not isinstance(query.plan, ListedPlan)
    owner = trainer.instance if trainer.world_size == 1 else None
    key = (*_job_name(query, trainer), id(query.dataset), request.part.SerializeToString(), owner)

    def following(position: int) -> int | None:
        found = due.first(position - base)
        return None if found is None else base + found

    def new_job() -> JobRecord:
        extent = None if is_shared else Bounds(following(base) or base, base + due.end)
        # Copies, since a part of a message keeps the whole of it, and a request may list millions of rows.
        part, about = copy.deepcopy(request.part), copy.deepcopy(trainer)
        return JobRecord(query, about, SharedWindows(query, part, trainer.world_size, extent))

    def new_stream(job: JobRecord) -> StreamMeter:
        job.instances.add(trainer.instance)
        start = following(base + request.skip_before) or base
        job.hosts.add(caller.host)
        if trainer.user and not job.streams and not (request.skip_before and job.progress.reached):
            job.progress.begin(request.epoch, start)
        return StreamMeter(query.dataset, caller, outlet, WindowIterator(job.windows, trainer.rank, start, following))

    return activity.streaming(key if is_shared else None, new_job, new_stream)
