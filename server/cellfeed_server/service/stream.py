"""One Stream call: for each window, wait for its rows; for each frame, gather and yield."""

import copy
import logging
import time
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, closing

from cellfeed_proto import frames, limits
from cellfeed_proto.errors import DataError, Error, Unavailable
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.checks.review import Review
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
    activity: Activity, ring: Ring | None,
) -> Iterator[bytes]:  # fmt: skip
    """Serialised StreamResponses, made as fast as they are taken."""
    _check_digests(query, request)
    review.advice()
    store, trainer, started = query.dataset.store, request.trainer, time.monotonic()
    activity.pause_the_still()
    with closing(Outlet(store, query.tracks, query.row_bytes, ring)) as outlet:
        yield from outlet.open()
        try:
            with _join_job(query, request, due, caller, outlet, activity) as meter:
                yield from _Sender(query, request, due, meter, outlet).responses(request.skip_before, review)
        finally:
            job_name = trainer.name or trainer.job
            details = {"dataset": query.dataset.name, "job": job_name, "rank": trainer.rank, "epoch": request.epoch}
            log.info("stream ended", extra={**details, "seconds": round(time.monotonic() - started, 3)})


class _Sender:
    """Makes the responses that carry one stream's rows."""

    def __init__(
        self, query: Resolved, request: pb.StreamRequest, due: DuePositions, meter: StreamMeter, outlet: Outlet
    ) -> None:
        self._query, self._due, self._meter, self._outlet = query, due, meter, outlet
        self._base, self._parts = request.epoch * query.plan.length, max(request.part.count, 1)
        self._encoder, self._row_bytes = frames.Encoder(query.schema, request.zstd), query.row_bytes

    def responses(self, start: int, review: Review) -> Iterator[bytes]:
        query, meter, findings_found = self._query, self._meter, 0
        position = self._due.first(start)
        while position is not None:
            if meter.interrupted is not None:
                raise Unavailable(meter.interrupted)
            if (size := self._outlet.next_size()) is None:
                yield self._heartbeat()
                continue
            message, through = self._frame(position, size) or (self._heartbeat(), position)
            if findings_found != query.dataset.findings_found:
                findings_found = query.dataset.findings_found
                for finding in review.advice():  # Before the frame whose reading may have found it.
                    yield pb.StreamResponse(finding=finding.message()).SerializeToString()
            meter.wait_for(Wait.SENDING)
            yield message
            del message  # The budget allows for one at a time.
            position = self._due.first(through)

    def _heartbeat(self) -> bytes:
        return pb.StreamResponse(times=self._meter.times()).SerializeToString()

    def _frame(self, position: int, size: int) -> tuple[bytes, int] | None:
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
        positions = self._due.take(position, window.bounds.stop - base, n_rows * self._parts)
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
    """Ranks share a job. So do the workers of a lone trainer; a request with no trainer shares with nobody."""
    trainer, base = request.trainer, request.epoch * query.plan.length
    owner = trainer.instance if trainer.world_size == 1 else None
    key = (*_job_name(query, trainer), id(query.dataset), request.part.SerializeToString(), owner)

    def following(position: int) -> int | None:
        found = due.first(position - base)
        return None if found is None else base + found

    def new_job() -> JobRecord:
        extent = None if trainer.world_size else Bounds(following(base) or base, base + due.end)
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

    return activity.streaming(key if trainer.world_size else None, new_job, new_stream)
