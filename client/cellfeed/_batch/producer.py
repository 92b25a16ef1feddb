"""From steps to finished batches: receive, assemble ahead in a thread, and hand over."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

from cellfeed import _checks as check
from cellfeed._batch.assembler import Assembler, Batch
from cellfeed._batch.buffers import Buffers
from cellfeed._batch.layouts import Layout
from cellfeed._connection import Connection
from cellfeed._torch import worker_info
from cellfeed._transport.prefetch import Prefetch
from cellfeed._transport.receiver import Receiver
from cellfeed._transport.rows import FrameReader, Rows
from cellfeed._transport.stats import Stats
from cellfeed_proto.deal import Deal
from cellfeed_proto.errors import Error
from cellfeed_proto.v1 import feed_pb2 as pb

_PREFETCH_CELLS = 1024
_LEAST_PREFETCH, _MOST_PREFETCH = 2, 32  # Batches.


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
        self.layout.begin(worker_info() is not None)
        receiver = Receiver(self.connection, request, self.reader, self.by_row, stats)
        assembled = self._assemble_all(receiver, epoch, (deal.bounds(step, rank) for step in steps), stats)
        depth = self._prefetch_depth(deal.batch)
        with closing(Prefetch(assembled, depth, receiver.cancel) if depth else assembled) as ready:
            for _ in steps:
                yield self._hand_over(ready, receiver, stats)

    def _prefetch_depth(self, batch_size: int) -> int:
        if self.connection.prefetch is not None:
            return self.connection.prefetch
        return min(max(_PREFETCH_CELLS // batch_size, _LEAST_PREFETCH), _MOST_PREFETCH)

    def _assemble_all(
        self, receiver: Receiver, epoch: int, bounds: Iterator[tuple[int, int]], stats: Stats
    ) -> Generator[tuple[Batch, int], None, None]:
        """Each batch with its size in bytes. This runs in the prefetch thread."""
        buffers = Buffers()
        with ExitStack() as stack:
            stack.callback(buffers.trim)
            stack.callback(receiver.close)
            for start, stop in bounds:
                yield self._assemble(receiver.take(start, stop), epoch, buffers, stats)

    def _assemble(self, rows: Rows, epoch: int, buffers: Buffers, stats: Stats) -> tuple[Batch, int]:
        before, started = buffers.taken, time.monotonic()
        try:
            batch = self.assembler.batch(rows, epoch, buffers)
        except Error as error:
            raise type(error)(f"dataset {self.name!r}: {error}") from None
        stats.unpacking += time.monotonic() - started
        return batch, buffers.taken - before

    def _hand_over(self, ready: Prefetch | Iterator[tuple[Batch, int]], receiver: Receiver, stats: Stats) -> Any:
        """Waits for the next batch and finishes it, in the trainer's thread."""
        stats.waiting_since = started = time.monotonic()
        batch, _ = next(ready)
        stats.last, stats.waiting_since = time.monotonic(), None
        stats.waiting += stats.last - started
        stats.batches += 1
        stats.cells += batch["index"].shape[0]
        while receiver.warnings:
            self.warn(receiver.warnings.popleft())
        batch = self.layout.arrive(batch)
        return batch if self.transform is None else self.transform(batch)
