"""From a rank's positions to finished batches: receive, assemble ahead in threads, and hand over in order.

The threads make a run of batches at a time, since each turn that they take at the GIL holds up the trainer. A run is
the next batch and those after it that have come already, so no batch waits for later ones.
"""

import os
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, islice, pairwise, repeat
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from cellfeed import _checks as check
from cellfeed._batch.assembler import Assembler, Batch, Epoch, UnpackedRun, batch_of
from cellfeed._batch.layouts import Layout, PendingCopies
from cellfeed._batch.prefetch import Ahead, Prefetch, next_result
from cellfeed._connection import Connection
from cellfeed._deal import Deal
from cellfeed._memory import BufferPool, Buffers, Cut, Lease, shrink
from cellfeed._process import own_cores, worker_info
from cellfeed._sources import KeptSources
from cellfeed._terminal import show_compiling, waiting
from cellfeed._transport.receiver import ListReceiver, Receiver
from cellfeed._transport.rows import FrameReader, Rows
from cellfeed._transport.stats import Stats
from cellfeed_proto.errors import DataError, Error
from cellfeed_proto.native import Array
from cellfeed_proto.v1 import feed_pb2 as pb

_RUN_CELLS = 2048
_RUN_BYTES = 16 << 20
_LEAST_RUNS_AHEAD = 3
_MOST_THREADS = 8  # By default. More would queue for the GIL.
_THREADED_BYTES = 1 << 20  # A smaller run is mostly Python's work, which threads only slow down.
_LISTS_AHEAD = 16  # Of a sampler, by default. With half as many, the threads run dry between requests.
_RECENT_RUNS = 4  # A batch that outlives so many later runs is being kept, and its own is shrunk around it.

show_compiling()


class Listed(NamedTuple):
    """A batch whose rows the caller chose."""

    rows: Array
    position: int | None  # Of the first, for random steps. With None, they are keyed on the rows themselves.
    mark: Any = None

    def positions(self) -> Array:
        return self.rows if self.position is None else self.position + np.arange(len(self.rows))


_Groups = SimpleQueue[tuple[int, list[Listed]] | None]  # Lists that were asked for together, with their position.


class _Received(NamedTuple):
    rows: Rows
    cells: Cut


class _Begun(NamedTuple):
    unpacked: UnpackedRun
    buffers: Buffers
    started: float


class _Made(NamedTuple):
    batches: Iterable[Any]  # They are wrapped as they are taken, unless a step of the caller's own needed them.
    sizes: list[int]  # The cells in each batch.
    lenders: list[weakref.ref[Lease]]
    nbytes: int
    seconds: float


class _Raised(NamedTuple):
    """By the caller's own step. It is raised in that batch's turn."""

    error: Exception


class _FailedRun(Exception):
    """One of several batches cannot be made, and it is not known which."""


class _RunLength:
    """How many batches the next run may have. The first has one, which shows how large they are."""

    def __init__(self, most: int) -> None:
        self._most = most
        self.batches = 1

    def learn(self, made: _Made) -> _Made:
        self.batches = max(min(self._most, _RUN_BYTES * len(made.sizes) // (made.nbytes or 1)), 1)
        return made


class _Ready:
    """The trainer's end of the runs: it holds the batches of the latest, and frees what is left of earlier ones."""

    def __init__(self, layout: Layout, stats: Stats) -> None:
        self._layout = layout
        self._stats = stats
        self.batches: deque[tuple[Any, int]] = deque()  # With the number of cells in each.
        self._lenders: deque[list[weakref.ref[Lease]]] = deque()

    def add(self, made: _Made) -> None:
        """Wraps all of a run's batches now. Between steps, with the processor's caches cold, that takes far longer."""
        with self._layout.wrapping():
            self.batches.extend(zip(made.batches, made.sizes, strict=False))
        self._lenders.append(made.lenders)
        if len(self._lenders) > _RECENT_RUNS:
            shrink(self._lenders.popleft())

    def take(self) -> Batch:
        batch, cells = self.batches.popleft()
        if type(batch) is _Raised:
            raise batch.error
        self._stats.count(cells)
        return batch

    def close(self) -> None:
        self.batches.clear()
        while self._lenders:
            shrink(self._lenders.pop())


class _Feed(NamedTuple):
    receiver: Receiver
    runs: Generator[_Received | None, None, None]
    cancel: Callable[[], None]  # Makes a blocked `runs` raise.
    turns: Iterator[None]  # One for each batch. The trainer's thread takes it just before that batch.


class _DueLists:
    """The batches that a sampler has given and the trainer has not had. They are asked for several at a time."""

    def __init__(self, lists: Iterator[Listed], most_ahead: int, note: Callable[[Any], None]) -> None:
        self._lists = lists
        self._most = most_ahead + 1
        self._note = note
        self._due: deque[Listed] = deque()
        self._failure: Exception | None = None

    def turns(self, receiver: ListReceiver, groups: _Groups) -> Iterator[None]:
        """Each group goes to the server, and to the queue with its position. A sampler's error comes in its turn."""
        unasked = list(self._due)
        while True:
            if len(self._due) <= self._most // 2:
                unasked += self._draw()
            if unasked:
                groups.put((receiver.ask(np.concatenate([one.rows for one in unasked])), unasked))
                unasked = []
            if not self._due:
                break
            self._note(self._due[0].mark)
            yield
            self._due.popleft()
        if self._failure is not None:
            raise self._failure

    def _draw(self) -> list[Listed]:
        drawn: list[Listed] = []
        try:
            for listed in islice(self._lists, self._most - len(self._due)):
                drawn.append(listed)
        except Exception as error:
            self._failure = error
        self._due += drawn
        return drawn


@dataclass(eq=False)
class BatchProducer:
    """All that is needed to turn a deal's steps into batches. It can be pickled, and holds no connection.

    Its generators keep no batch in a variable, so a run's buffers are free once the trainer is done with its batches.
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
        """A batch that cannot be made raises in its own turn, whatever run it fell in."""
        ahead, longest = self._plan(deal.batch)
        given = stats.batches
        while rest := steps[stats.batches - given :]:
            request = pb.StreamRequest.FromString(self.request)
            request.MergeFrom(pb.StreamRequest(epoch=epoch, runs=deal.runs(rank, rest), trainer=trainer))
            bounds = (deal.bounds(step, rank) for step in rest)
            receiver = Receiver(self.connection, request, self.reader, self.by_row, stats, self.sources)
            length = _RunLength(longest)
            feed = _Feed(receiver, _receive_runs(receiver, bounds, length), receiver.cancel, repeat(None, len(rest)))
            try:
                yield from self._stream(feed, Epoch(epoch, deal.length), ahead, length, stats)
            except _FailedRun:
                longest = 1

    def listed(
        self,
        epoch: int,
        lists: Iterator[Listed],
        trainer: pb.StreamRequest.Trainer | None,
        stats: Stats,
        note: Callable[[Any], None] = lambda mark: None,
    ) -> Generator[Any, None, None]:
        """As `batches`. `lists` is read in the caller's thread, and `note` is given each batch's mark before it."""
        most = _LISTS_AHEAD if self.connection.prefetch is None else self.connection.prefetch
        ahead = self._plan(1)[0]
        due = _DueLists(lists, most, note)
        for longest in (most + 1, 1):
            receiver = self._list_receiver(epoch, trainer, stats)
            length = _RunLength(longest)
            groups: _Groups = SimpleQueue()
            runs = _receive_lists(receiver, groups, length)
            feed = _Feed(receiver, runs, partial(_cancel, receiver, groups), due.turns(receiver, groups))
            with suppress(_FailedRun):
                yield from self._stream(feed, Epoch(epoch), ahead, length, stats)
                return

    def _list_receiver(self, epoch: int, trainer: pb.StreamRequest.Trainer | None, stats: Stats) -> ListReceiver:
        request = pb.StreamRequest.FromString(self.request)
        request.MergeFrom(pb.StreamRequest(epoch=epoch, trainer=trainer))
        return ListReceiver(self.connection, request, self.reader, self.by_row, stats, self.sources)

    def take(self, epoch: int, rows: Array) -> Any:
        """One batch, in the caller's thread. The call stays open for a moment, since opening one takes longer."""
        idle = _IDLE_TAKERS.setdefault(self, [])
        try:
            process, receiver = idle.pop()
        except IndexError:
            process, receiver = 0, None
        if receiver is None or process != os.getpid() or receiver.epoch != epoch:
            receiver = self._list_receiver(epoch, None, Stats())
        try:
            start = receiver.ask(rows)
            (received,) = _runs_of_lists(receiver, start, [Listed(rows, None)], _RunLength(1))
        except BaseException:
            receiver.close()
            raise
        idle.append((os.getpid(), receiver))
        pool = self.layout.begin(worker_info() is not None)
        copies = PendingCopies()
        with closing(_Ready(self.layout, Stats())) as ready:
            ready.add(self._finish(Epoch(epoch), self._unpack(pool, received)))
            batch = self._hand_over(ready.take(), receiver, copies)
        copies.finish()
        return batch

    def _plan(self, batch_size: int) -> tuple[Ahead, int]:
        """How far ahead to work, and the most batches in a run."""
        chosen = self.connection.threads
        threads = chosen or min(own_cores(), _MOST_THREADS)
        depth = max(threads + 1, _LEAST_RUNS_AHEAD)
        longest = max(_RUN_CELLS // batch_size, 1)
        if (most := self.connection.prefetch) is not None:
            longest = min(longest, max(most // (depth + 1), 1))
            depth = (most - (longest - 1)) // longest  # The rest of the run that the trainer is in counts too.
        return Ahead(depth, threads, 0 if chosen else _THREADED_BYTES), longest

    def _stream(
        self, feed: "_Feed", epoch: Epoch, ahead: Ahead, length: _RunLength, stats: Stats
    ) -> Generator[Any, None, None]:
        pool = self.layout.begin(worker_info() is not None)
        copies = PendingCopies()
        receiver, runs, cancel, turns = feed
        stages = partial(self._unpack, pool), partial(self._finish, epoch), length.learn
        with ExitStack() as stack:
            stack.callback(pool.trim)
            stack.callback(copies.finish)
            ready = stack.enter_context(closing(_Ready(self.layout, stats)))
            if ahead.depth:
                prefetch = stack.enter_context(closing(Prefetch(runs, stages, ahead, cancel)))
                take = prefetch.__next__
                threads = prefetch.threads
            else:
                take = partial(next_result, stack.enter_context(closing(runs)), stages)
                threads = []
            for number, _ in enumerate(turns):
                if not ready.batches:
                    ready.add(_wait(take if number else partial(_take_first, take), len(threads) or 1, stats))
                yield self._hand_over(ready.take(), receiver, copies)

    def _unpack(self, pool: BufferPool, received: _Received) -> _Begun:
        buffers = Buffers(pool)
        started = time.monotonic()
        try:
            return _Begun(self.assembler.unpack(*received, buffers), buffers, started)
        except Error as error:
            raise self._failure(error, received.cells) from None

    def _finish(self, epoch: Epoch, begun: _Begun) -> _Made:
        cells = begun.unpacked.cells.cut
        buffers = begun.buffers
        try:
            run = self.assembler.finish(begun.unpacked, epoch, buffers)
        except Error as error:
            raise self._failure(error, cells) from None
        batches: Iterable[Any] = map(partial(batch_of, run), range(cells.batches))
        if (own_step := self.assembler.own_step) is not None:
            with self.layout.wrapping():
                batches = list(_through(own_step, batches, self.assembler.seeds(begun.unpacked, epoch)))
        sizes = np.diff(cells.edges).tolist()
        return _Made(batches, sizes, buffers.lenders, buffers.taken, time.monotonic() - begun.started)

    def _failure(self, error: Error, cells: Cut) -> Exception:
        return _FailedRun() if cells.batches > 1 else type(error)(f"dataset {self.name!r}: {error}")

    def _hand_over(self, batch: Batch, receiver: Receiver, copies: PendingCopies) -> Any:
        """The last steps, in the trainer's thread."""
        while receiver.warnings:
            self.warn(receiver.warnings.popleft())
        batch = self.layout.deliver(batch, copies)
        return batch if self.transform is None else self.transform(batch)


# For each dataset, the calls that `take` has left open, each with its process.
_IDLE_TAKERS: weakref.WeakKeyDictionary[BatchProducer, list[tuple[int, ListReceiver]]] = weakref.WeakKeyDictionary()


def _through(step: Callable[[Batch, Array], Any], batches: Iterable[Batch], seeds: list[Array]) -> Iterator[Any]:
    try:
        for batch, own in zip(batches, seeds, strict=True):
            yield step(batch, own)
    except Exception as error:
        yield _Raised(error)


def _take_first(take: Callable[[], Any]) -> Any:
    """Later waits are not shown, since by then the terminal belongs to the trainer's own progress bar."""
    with waiting("waiting for the first batch"):
        return take()


def _wait(take: Callable[[], _Made], threads: int, stats: Stats) -> _Made:
    stats.waiting_since = started = time.monotonic()
    made = take()
    stats.waiting_since = None
    stats.waiting += time.monotonic() - started
    stats.unpacking += made.seconds / threads
    return made


def _receive_runs(
    receiver: Receiver, bounds: Iterator[tuple[int, int]], length: _RunLength
) -> Generator[_Received | None, None, None]:
    with closing(receiver):
        yield from _runs_of(receiver, bounds, length)
        yield None


def _receive_lists(receiver: Receiver, groups: _Groups, length: _RunLength) -> Generator[_Received | None, None, None]:
    with closing(receiver):
        for start, lists in iter(groups.get, None):
            yield from _runs_of_lists(receiver, start, lists, length)
        yield None


def _cancel(receiver: Receiver, groups: _Groups) -> None:
    receiver.cancel()
    groups.put(None)


def _runs_of_lists(receiver: Receiver, start: int, lists: list[Listed], length: _RunLength) -> Iterator[_Received]:
    """The rows are checked against the lists, and are given the positions that random steps are keyed on."""
    edges = list(accumulate((len(listed.rows) for listed in lists), initial=start))
    remaining = iter(lists)

    def as_listed(received: _Received) -> _Received:
        own = list(islice(remaining, received.cells.batches))
        columns = received.rows.columns
        if not np.array_equal(columns["index"], np.concatenate([listed.rows for listed in own])):
            raise DataError("the server sent other rows than were listed; check that it is a cellfeed server")
        columns["position"] = np.concatenate([listed.positions() for listed in own])
        return received

    return map(as_listed, _runs_of(receiver, pairwise(edges), length))


def _runs_of(receiver: Receiver, bounds: Iterator[tuple[int, int]], length: _RunLength) -> Iterator[_Received]:
    run: list[tuple[int, int]] = []
    for start, stop in bounds:
        if run and (len(run) >= length.batches or not receiver.has(stop)):
            yield _take_run(receiver, run)
            run = []
        if not run and start < stop:
            receiver.wait_for(stop)
        run.append((start, stop))
    yield _take_run(receiver, run)


def _take_run(receiver: Receiver, bounds: list[tuple[int, int]]) -> _Received:
    starts, stops = np.array(bounds, np.int64).T
    sizes = stops - starts
    edges = np.concatenate(([0], sizes.cumsum()))
    positions = (starts - edges[:-1]).repeat(sizes) + np.arange(edges[-1])
    return _Received(receiver.take(positions), Cut(edges))
