"""From steps to finished batches: receive, assemble ahead in threads, and hand over."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from cellfeed import _checks as check
from cellfeed._batch.assembler import Assembler, Batch, UnpackedBatch
from cellfeed._batch.buffers import BufferPool, Buffers
from cellfeed._batch.cores import own_cores
from cellfeed._batch.layouts import Layout
from cellfeed._batch.pinned import PendingCopies
from cellfeed._connection import Connection
from cellfeed._sources import KeptSources
from cellfeed._torch import worker_info
from cellfeed._transport.prefetch import Prefetch, RunAhead, next_result
from cellfeed._transport.receiver import Receiver
from cellfeed._transport.rows import FrameReader, Rows
from cellfeed._transport.stats import Stats
from cellfeed_proto.deal import Deal
from cellfeed_proto.errors import Error
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_proto.waiting import waiting

_PREFETCH_CELLS = 1024
_MOST_PREFETCH = 32  # Batches.
_MOST_THREADS = 8  # By default. More would queue for the GIL.
_THREADED_BYTES = 1 << 20  # A smaller batch is mostly Python's work, which threads only slow down.


class _Begun(NamedTuple):
    unpacked: UnpackedBatch
    buffers: Buffers
    started: float


class _Made(NamedTuple):
    batch: Batch
    nbytes: int
    seconds: float


@dataclass
class BatchProducer:
    """All that is needed to turn steps into batches. It can be pickled, and holds no connection.

    Its generators keep no batch in a variable, so a batch's buffers are free as soon as the trainer drops it.
    """

    name: str
    connection: Connection
    request: bytes  # A StreamRequest with the query and digests filled in.
    reader: FrameReader
    by_row: bool
    assembler: Assembler
    layout: Layout
    transform: Callable[[Batch], Any] | None
    sources: KeptSources
    warned: set[str] = field(default_factory=set)

    def warn(self, message: str) -> None:
        """Once for each dataset, however many passes and replicas repeat it."""
        if message not in self.warned:
            self.warned.add(message)
            check.warn(message)

    def batches(
        self, epoch: int, deal: Deal, rank: int, steps: range, trainer: pb.StreamRequest.Trainer | None, stats: Stats
    ) -> Generator[Any, None, None]:
        if not steps:
            return
        request = pb.StreamRequest.FromString(self.request)
        request.MergeFrom(pb.StreamRequest(epoch=epoch, runs=deal.runs(rank, steps), trainer=trainer))
        pool, copies = self.layout.begin(worker_info() is not None), PendingCopies()
        receiver = Receiver(self.connection, request, self.reader, self.by_row, stats, self.sources)
        rows = _receive_all(receiver, (deal.bounds(step, rank) for step in steps))
        stages = partial(self._unpack, pool), partial(self._finish, epoch)
        ahead = self._run_ahead(len(steps), deal.batch)
        with ExitStack() as stack:
            stack.callback(pool.trim)
            stack.callback(copies.finish)
            if ahead.depth:
                prefetch = stack.enter_context(closing(Prefetch(rows, stages, ahead, receiver.cancel)))
                take, threads = prefetch.__next__, prefetch.threads
            else:
                take, threads = partial(next_result, stack.enter_context(closing(rows)), stages), []
            first = partial(_take_first, take)
            for number in range(len(steps)):
                yield self._hand_over(self._wait(take if number else first, len(threads) or 1, stats), receiver, copies)

    def _run_ahead(self, count: int, batch_size: int) -> RunAhead:
        depth, chosen = self.connection.prefetch, self.connection.threads
        threads = chosen or min(own_cores(), _MOST_THREADS)
        if depth is None:
            depth = max(min(_PREFETCH_CELLS // batch_size, _MOST_PREFETCH), threads + 1)
        return RunAhead(count, depth, threads, 0 if chosen else _THREADED_BYTES)

    def _unpack(self, pool: BufferPool, rows: Rows) -> _Begun:
        buffers, started = Buffers(pool), time.monotonic()
        try:
            return _Begun(self.assembler.unpack(rows, buffers), buffers, started)
        except Error as error:
            raise self._named(error) from None

    def _finish(self, epoch: int, begun: _Begun) -> _Made:
        try:
            batch = self.assembler.finish(begun.unpacked, epoch, begun.buffers)
        except Error as error:
            raise self._named(error) from None
        return _Made(batch, begun.buffers.taken, time.monotonic() - begun.started)

    def _named(self, error: Error) -> Error:
        return type(error)(f"dataset {self.name!r}: {error}")

    def _wait(self, take: Callable[[], _Made], threads: int, stats: Stats) -> Batch:
        stats.waiting_since = started = time.monotonic()
        batch, _, seconds = take()
        stats.last, stats.waiting_since = time.monotonic(), None
        stats.waiting += stats.last - started
        stats.unpacking += seconds / threads
        stats.batches += 1
        stats.cells += batch["index"].shape[0]
        return batch

    def _hand_over(self, batch: Batch, receiver: Receiver, copies: PendingCopies) -> Any:
        """The last steps, in the trainer's thread."""
        while receiver.warnings:
            self.warn(receiver.warnings.popleft())
        batch = self.layout.deliver(batch, copies)
        return batch if self.transform is None else self.transform(batch)


def _take_first(take: Callable[[], Any]) -> Any:
    """Later waits are not shown, since by then the terminal belongs to the trainer's own progress bar."""
    with waiting("waiting for the first batch"):
        return take()


def _receive_all(receiver: Receiver, bounds: Iterator[tuple[int, int]]) -> Generator[Rows, None, None]:
    with closing(receiver):
        for start, stop in bounds:
            yield receiver.take(start, stop)
