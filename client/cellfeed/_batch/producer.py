"""From a rank's positions to finished batches: receive, assemble ahead in threads, and hand over in order."""

import os
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from cellfeed import _checks as check
from cellfeed._arrays import BufferPool, Buffers
from cellfeed._batch.assembler import Assembler, Batch, UnpackedBatch
from cellfeed._batch.layouts import Layout, PendingCopies
from cellfeed._connection import Connection
from cellfeed._deal import Deal
from cellfeed._process import own_cores, worker_info
from cellfeed._sources import KeptSources
from cellfeed._terminal import show_compiling, waiting
from cellfeed._transport import forks
from cellfeed._transport.receiver import Receiver
from cellfeed._transport.rows import FrameReader, Rows
from cellfeed._transport.stats import Stats
from cellfeed_proto.errors import Error
from cellfeed_proto.scheduling import schedule_as_batch
from cellfeed_proto.v1 import feed_pb2 as pb

_PREFETCH_CELLS = 1024
_MOST_PREFETCH = 32  # Batches.
_MOST_THREADS = 8  # By default. More would queue for the GIL.
_THREADED_BYTES = 1 << 20  # A smaller batch is mostly Python's work, which threads only slow down.

_MOST_BYTES = 160 << 20  # Of the batches that are made ahead.
_CHECK_SECONDS = 1.0

Stages = Sequence[Callable[[Any], Any]]

show_compiling()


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
    """All that is needed to turn a deal's steps into batches. It can be pickled, and holds no connection.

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
        pool = self.layout.begin(worker_info() is not None)
        copies = PendingCopies()
        receiver = Receiver(self.connection, request, self.reader, self.by_row, stats, self.sources)
        rows = _receive_all(receiver, (deal.bounds(step, rank) for step in steps))
        stages = partial(self._unpack, pool), partial(self._finish, epoch)
        ahead = self._run_ahead(len(steps), deal.batch)
        with ExitStack() as stack:
            stack.callback(pool.trim)
            stack.callback(copies.finish)
            if ahead.depth:
                prefetch = stack.enter_context(closing(Prefetch(rows, stages, ahead, receiver.cancel)))
                take = prefetch.__next__
                threads = prefetch.threads
            else:
                take = partial(next_result, stack.enter_context(closing(rows)), stages)
                threads = []
            first = partial(_take_first, take)
            for number in range(len(steps)):
                yield self._hand_over(self._wait(take if number else first, len(threads) or 1, stats), receiver, copies)

    def _run_ahead(self, count: int, batch_size: int) -> "RunAhead":
        depth = self.connection.prefetch
        chosen = self.connection.threads
        threads = chosen or min(own_cores(), _MOST_THREADS)
        if depth is None:
            depth = max(min(_PREFETCH_CELLS // batch_size, _MOST_PREFETCH), threads + 1)
        return RunAhead(count, depth, threads, 0 if chosen else _THREADED_BYTES)

    def _unpack(self, pool: BufferPool, rows: Rows) -> _Begun:
        buffers = Buffers(pool)
        started = time.monotonic()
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
        stats.last = time.monotonic()
        stats.waiting_since = None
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


class RunAhead(NamedTuple):
    total: int  # Of the items. They stay open after the last, until the results have been taken.
    depth: int  # Results that are ready or being made.
    threads: int = 1
    least_bytes: int = 0  # Results smaller than this are left to one thread.


def next_result(items: Generator[Any, None, None], stages: Stages) -> Any:
    """With no thread."""
    item = next(items)
    for stage in stages:
        item = stage(item)
    return item


class Prefetch:
    """Threads take turns at `items`, and each puts the item that it took through `stages`.

    So no item waits in a queue, and each stage's input is dropped when it returns. The last stage gives something with
    `nbytes`. `cancel` must make a blocked `items` raise.
    """

    def __init__(
        self, items: Generator[Any, None, None], stages: Stages, ahead: RunAhead, cancel: Callable[[], None]
    ) -> None:
        self._items = items
        self._stages = stages
        self._ahead = ahead
        self._cancel = cancel
        self._owner = os.getpid()
        self._turn = threading.Lock()  # Guards `items`, `_begun` and `_outstanding`.
        self._begun = self._outstanding = self._delivered = self._result_bytes = 0
        self._finished: SimpleQueue[tuple[int, Any]] = SimpleQueue()  # Results and exceptions, with their numbers.
        self._early: dict[int, Any] = {}  # Those that have left `_finished`, until it is their turn.
        self._taken: SimpleQueue[None] = SimpleQueue()  # An entry for each result that was delivered.
        self._closed = self._ended = False
        self.threads: list[threading.Thread] = []
        with self._turn:
            self._start_thread()
        forks.PREFETCHES.add(self)

    def _start_thread(self) -> None:
        thread = threading.Thread(target=self._run, name="cellfeed-prefetch", daemon=True)
        thread.start()
        self.threads.append(thread)

    def _run(self) -> None:
        schedule_as_batch()
        while self._make_one():
            pass
        if self._closed:
            self._cancel()
            with self._turn:
                self._items.close()

    def _make_one(self) -> bool:
        """False once there is no more to do."""
        try:
            with self._turn:
                number = self._begun
                self._begun = self._begun + 1
                self._ended |= number >= self._ahead.total
                if number >= self._ahead.total or not self._wait_for_room():
                    return False
                item = next(self._items)
                if self._needs_a_thread():
                    with suppress(RuntimeError):  # The system allows no more.
                        self._start_thread()
            for stage in self._stages:
                item = stage(item)
            self._result_bytes = item.nbytes
        except BaseException as error:
            self._ended = True
            if not isinstance(error, StopIteration):
                self._finished.put((number, error))
            return False
        self._finished.put((number, item))
        return True

    def _room(self) -> int:
        """How many results may be outstanding, if they are as large as the latest."""
        return min(self._ahead.depth, _MOST_BYTES // (self._result_bytes or 1) or 1)

    def _wait_for_room(self) -> bool:
        while not self._closed and self._outstanding >= self._room():
            self._taken.get()
            self._outstanding -= 1
        self._outstanding += 1
        return not self._closed

    def _needs_a_thread(self) -> bool:
        return self._result_bytes >= self._ahead.least_bytes and len(self.threads) < min(
            self._ahead.threads, self._room(), self._begun
        )

    def __next__(self) -> Any:
        """The caller knows how many items there are. Those before a failure come before it."""
        while self._delivered not in self._early:
            self._collect()
        result = self._early.pop(self._delivered)
        self._delivered += 1
        if isinstance(result, BaseException):
            try:
                raise result
            finally:
                del result
        self._taken.put(None)
        return result

    def _collect(self) -> None:
        """With no memory left, a thread can die without a word."""
        try:
            number, result = self._finished.get(timeout=_CHECK_SECONDS)
            self._early[number] = result
        except Empty:
            alive = [thread.is_alive() for thread in self.threads]
            if not (any(alive) if self._ended else all(alive)) and self._finished.empty():
                raise MemoryError(
                    "cellfeed's prefetch thread died; raise this process's memory limit (ulimit -v)"
                ) from None

    def close(self) -> None:
        if os.getpid() != self._owner or self._closed:
            return  # A forked child must leave its parent's connection alone.
        self._closed = True
        self._taken.put(None)
        # The garbage collector may end a pass from any thread. One of these cancels on its way out.
        if threading.current_thread() in self.threads:
            return
        self._cancel()
        if threading.current_thread().name.startswith("cellfeed-"):
            return  # A prefetch thread may be waiting for this one.
        for thread in self.threads:
            thread.join()
        self._items.close()
        self._early.clear()
        with suppress(Empty):
            while True:
                self._finished.get_nowait()
