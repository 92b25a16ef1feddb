"""Windows, and a stream's way through those of its job. Ranks that stay near each other read the source only once.

A window is a stretch of an epoch whose rows are ready, from which any rank's frames can be cut. Positions here count on
from the start of epoch 0, so a position says which epoch it is in.

What is shared is only a cache: any window can be loaded again, and nothing here is a cursor.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from cellfeed_proto.channel import HEARTBEAT_SECONDS
from cellfeed_proto.native import Array
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server import owners
from cellfeed_server.plan import Links
from cellfeed_server.plan.listed import ListedPlan
from cellfeed_server.query.resolved import Resolved, falls_to
from cellfeed_server.service.host import THREADS
from cellfeed_server.store import policy
from cellfeed_server.store.budget import NoRoom, Use
from cellfeed_server.store.loader import DiskTrust
from cellfeed_server.store.pinned import PinnedRows
from cellfeed_server.store.track import Tally, Track

_INDEX_BYTES = 16  # For each row of a window.
_INDEX_BYTES_A_TRACK = 32
MOST_FRAME_ROWS = 1 << 14
PATIENCE_SECONDS = 2.0  # How long a rank waits for a stalled one, once.


class Bounds(NamedTuple):
    start: int
    stop: int

    def holds(self, position: int) -> bool:
        return self.start <= position < self.stop


class Attempt(NamedTuple):
    """One try at loading a window."""

    bounds: Bounds
    trust: DiskTrust
    force: bool  # Whether to load it whatever the budget.
    stop: threading.Event  # Set once nobody waits for it.
    stride: int | None = None  # The size of the windows in which the job walks its epoch. None for a lone request.


class Window:
    """Making one blocks. It raises NoRoom if the rows do not fit, unless forced. It never changes afterwards."""

    def __init__(self, query: Resolved, part: pb.StreamRequest.Part, attempt: Attempt) -> None:
        bounds, trust, force, stop, stride = attempt
        query.dataset.check(streaming=True)
        store = query.dataset.store
        size = bounds.stop - bounds.start
        self.bounds = bounds
        self.trust = trust
        index_bytes = size * query.cells_a_position * (_INDEX_BYTES + _INDEX_BYTES_A_TRACK * len(query.tracks))
        self._index_room = store.budget.ask(Use.INDEXES, int(index_bytes), force)
        epoch, first = divmod(bounds.start, query.plan.length)
        planned = query.plan.rows(epoch, first, first + size)
        self.places = None  # Of the positions that fall to this replica, counted from the start. None for all.
        if part.count > 1:
            self.places = np.flatnonzero(falls_to(part, query.tracks, query.dataset.n_cells, planned[0]))
            planned = np.ascontiguousarray(planned[:, self.places])
        # By slot: the cells, and then each of their companions once. The links' rows are slots too.
        self.rows, self.links = _with_companions(planned[0], query.links(planned))
        self.pinned: dict[Track, PinnedRows] = {}
        pin = partial(store.pin, rows=self.rows, stop=stop, trust=trust, force=force)
        replicas = max(part.count, 1)
        for track in query.tracks if self.rows.size else ():
            if stride is not None:
                is_reread = query.reads.calls_for_scratch(track, stride, query.row_bytes, replicas)
            else:
                is_reread = isinstance(query.plan, ListedPlan) and query.reads.rereads_for(track, self.rows)
            sizes = query.sizes[track]
            self.pinned[track] = pin(track, with_totals=track in query.summed, is_reread=is_reread, sizes=sizes)
        self.row_bytes = query.row_bytes  # The estimate improves as rows are read.

    @property
    def costly(self) -> bool:
        """Whether loading it again would read the source again."""
        return any(rows.own_bytes for rows in self.pinned.values())

    @property
    def worth_reloading(self) -> bool:
        """Whether it keeps more bytes of evicted pages in memory than loading it again would read."""
        return sum(rows.evicted_bytes() - rows.own_bytes for rows in self.pinned.values()) > 0

    @property
    def tally(self) -> Tally:
        return next((rows.tally for rows in self.pinned.values()), Tally())


def _with_companions(cells: Array, links: list[Links]) -> tuple[Array, list[Links]]:
    if not links:
        return cells, links
    distinct, places = np.unique(np.concatenate([one.rows for one in links]), return_inverse=True)
    slots = np.split(places + len(cells), np.cumsum([len(one.rows) for one in links])[:-1])
    return np.concatenate([cells, distinct]), [one._replace(rows=own) for one, own in zip(links, slots, strict=True)]


@dataclass(eq=False)
class _Load:
    """A window that is loading or loaded. It may come out smaller than was asked, or as None for a read-ahead."""

    asked: Bounds
    future: "Future[Window | None]" = field(init=False)
    stop: threading.Event = field(default_factory=threading.Event)
    readers: int = 0

    @property
    def window(self) -> Window | None:
        return self.future.result() if self.future.done() and not self.future.exception() else None

    def holds(self, position: int) -> bool:
        """Until it is loaded, it holds all that was asked. A failed one holds nothing."""
        if not self.future.done():
            return self.asked.holds(position)
        return (window := self.window) is not None and window.bounds.holds(position)


class SharedWindows:
    """The windows of the streams that walk one plan together. `extent` keeps a lone request from reading more."""

    def __init__(self, query: Resolved, part: pb.StreamRequest.Part, world_size: int, extent: Bounds | None) -> None:
        self._query = query
        self._part = part
        self._world_size = world_size
        self._extent = extent
        self.changed = threading.Condition()  # Guards everything here.
        self.tally = Tally()
        self._loads: list[_Load] = []
        self._readers: set[WindowIterator] = set()
        self._finished: dict[int, int] = {}  # For each rank, the position after its last stream.
        self._halvings = 0  # Of the plan's window, in the last one that fitted.
        self._patient = True

    def move_to(self, extent: Bounds) -> None:
        """For a lone request that goes on to more positions, once it has let go of its windows."""
        self._extent = extent

    def join(self, reader: "WindowIterator") -> None:
        self._patient |= not self._readers
        self._readers.add(reader)

    def leave(self, reader: "WindowIterator") -> None:
        length = self._query.plan.length
        self._readers.discard(reader)
        self._finished[reader.rank] = (reader.position // length + 1) * length
        self.drop_unneeded()

    def stop_waiting(self) -> None:
        """Keeps no more windows for ranks that are behind."""
        with self.changed:
            self._patient = False
            self.drop_unneeded()

    def free_evicted_pages(self) -> None:
        """Windows that hold such pages are let go, and loaded again without them."""
        with self.changed:
            for load in list(self._loads):
                if (window := load.window) is not None and window.worth_reloading:
                    self.discard(load)
                    for reader in [reader for reader in self._readers if reader.has_taken(load)]:
                        reader.release()

    def positions(self) -> list[int]:
        """Where each stream stands, and each rank that has none."""
        streaming = {reader.rank for reader in self._readers}
        resting = [self._finished[rank] for rank in self._finished.keys() - streaming]
        positions = [*(reader.position for reader in self._readers), *resting]
        if len(streaming) + len(resting) < self._world_size:
            positions.append(0)  # A rank that has not yet come.
        return sorted(positions)

    def _awaited(self, load: _Load) -> bool:
        """Whether a rank has yet to reach a window that would be costly to load again."""
        window = load.window
        worth_keeping = self._patient and self._extent is None and window is not None and window.costly
        return worth_keeping and window is not None and self.positions()[0] < window.bounds.stop

    def kept_before(self, position: int) -> int:
        return sum(
            load.asked.start < position and not load.holds(position) and self._awaited(load) for load in self._loads
        )

    def drop_unneeded(self) -> None:
        for load in [load for load in self._loads if not load.readers and not self._awaited(load)]:
            self.discard(load)
            load.stop.set()
        self.changed.notify_all()

    def discard(self, load: _Load) -> None:
        """Keeps a window from any new reader."""
        self._loads = [other for other in self._loads if other is not load]

    def find(self, position: int) -> _Load | None:
        return next((load for load in self._loads if load.holds(position)), None)

    def take(self, position: int, trust: DiskTrust, least_bytes: int | None) -> _Load:
        """The window at a position. One of `least_bytes` is loaded whatever the budget; None marks a read-ahead."""
        if (load := self.find(position)) is None:
            choices = self._choices(position, least_bytes)
            load = _Load(choices[0][1])
            work = partial(self._load, choices, load.stop, trust, least_bytes or 0)
            load.future = THREADS.submit(owners.owned, load.stop, owners.Lane(self._query.dataset.name), work)
            self._loads.append(load)
        load.readers += 1
        return load

    def _size(self, halvings: int) -> int:
        return -(-self._query.plan.window_rows >> halvings)

    def _bounds(self, position: int, halvings: int) -> Bounds:
        length = self._query.plan.length
        whole = self._query.plan.window_rows
        epoch_start = position - position % length
        first = position - (position - epoch_start) % whole
        size = self._size(halvings)
        start = position - (position - first) % size
        bounds = Bounds(start, min(start + size, first + whole, epoch_start + length))
        return (
            bounds
            if self._extent is None
            else Bounds(max(start, self._extent.start), min(bounds.stop, self._extent.stop))
        )

    def _choices(self, position: int, least_bytes: int | None) -> list[tuple[int, Bounds]]:
        """Ever smaller bounds, from twice the size that last fitted. A read-ahead tries none smaller than that size."""
        usual = self._halvings
        may_grow = usual and self._bounds(position, usual - 1).start == self._bounds(position, usual).start
        last = usual if least_bytes is None else self._query.plan.window_rows.bit_length()
        return [(halvings, self._bounds(position, halvings)) for halvings in range(usual - bool(may_grow), last + 1)]

    def _load(
        self, choices: list[tuple[int, Bounds]], stop: threading.Event, trust: DiskTrust, least_bytes: int
    ) -> Window | None:
        for halvings, bounds in choices:
            least_rows = min(max(least_bytes / self._query.row_bytes, 1), MOST_FRAME_ROWS) if least_bytes else 0
            force = bounds.stop - bounds.start <= least_rows
            stride = self._size(halvings) if self._extent is None else None
            try:
                window = Window(self._query, self._part, Attempt(bounds, trust, force, stop, stride))
            except NoRoom:
                continue
            except BaseException as error:
                owners.forget_frames(error)
                raise
            with self.changed:
                self._halvings = halvings
                self.tally.add(window.tally)
            return window
        return None


class WindowIterator:
    """One stream's current window, and the next, which loads meanwhile. `following` gives its next due position."""

    def __init__(self, shared: SharedWindows, rank: int, position: int, following: Callable[[int], int | None]) -> None:
        self._shared = shared
        self.rank = rank
        self.position = position
        self._following = following
        self._taken: list[_Load] = []
        self._current: Window | None = None
        self._read_ahead = False  # Whether the window after the current one has been asked for.
        self._trust = DiskTrust.FULL
        self._waiting_on: tuple[list[int], float] | None = None  # Where the ranks stood, and since when.
        with shared.changed:
            shared.join(self)

    @property
    def is_reading_ahead(self) -> bool:
        return any(not load.future.done() for load in self._taken[1:])

    @property
    def holds_any(self) -> bool:
        return bool(self._taken)

    def has_taken(self, load: _Load) -> bool:
        return load in self._taken

    def window_at(self, position: int, least_bytes: int) -> Window | None:
        """Positions ascend. None means that it is not ready after a heartbeat's wait: ask again."""
        self.position = position
        deadline = time.monotonic() + HEARTBEAT_SECONDS
        while (window := self._current) is None or not window.bounds.holds(position):
            del window
            if time.monotonic() >= deadline:
                return None
            self._advance(least_bytes, deadline)
        if not self._read_ahead:
            self._start_next(window.bounds)
        return window

    def _advance(self, least_bytes: int, deadline: float) -> None:
        shared = self._shared
        with shared.changed:
            self._current = None
            self._read_ahead = False
            while self._taken and not self._taken[0].holds(self.position):
                self._let_go(1)
            if not self._taken:
                if self._is_too_far_ahead():
                    shared.changed.wait(deadline - time.monotonic())
                    return
                self._taken.append(shared.take(self.position, self._trust, least_bytes))
            future = self._taken[0].future
        if wait([future], deadline - time.monotonic()).done:
            self._current = future.result()
            self._trust = DiskTrust.FULL

    def _is_too_far_ahead(self) -> bool:
        """A rank loads no new window while others have yet to use those kept for them, unless they have stalled."""
        shared = self._shared
        now = time.monotonic()
        if shared.find(self.position) is not None or shared.kept_before(self.position) < policy.WINDOWS_A_JOB:
            return False
        if self._waiting_on is None or self._waiting_on[0] != shared.positions():
            self._waiting_on = shared.positions(), now
        elif now - self._waiting_on[1] >= PATIENCE_SECONDS:
            shared.stop_waiting()
            return False
        return True

    def _start_next(self, bounds: Bounds) -> None:
        shared = self._shared
        position = self._following(bounds.stop)
        with shared.changed:
            if position is None or not self._taken:
                self._read_ahead = True
            elif shared.find(position) is not None or not shared.kept_before(bounds.start):
                self._taken.append(shared.take(position, DiskTrust.FULL, None))
                self._read_ahead = True

    def move_to(self, extent: Bounds) -> None:
        self._shared.move_to(extent)

    def distrust(self, window: Window) -> None:
        """After damage in the disk cache, the window is loaded again with less trust in it."""
        with self._shared.changed:
            for load in self._taken[:1]:
                self._shared.discard(load)
            self._trust = window.trust.lowered()
            self.release()

    def release(self) -> None:
        """Lets go of its windows, which are loaded again when they are needed. Any thread may call this."""
        with self._shared.changed:
            self._current = None
            self._read_ahead = False
            self._let_go(len(self._taken))

    def _let_go(self, count: int) -> None:
        for _ in range(count):
            self._taken.pop(0).readers -= 1
        self._shared.drop_unneeded()

    def close(self) -> None:
        with self._shared.changed:
            self._shared.leave(self)
            self.release()
