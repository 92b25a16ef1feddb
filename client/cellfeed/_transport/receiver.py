"""The rows of one pass, from one server or several, through any number of reconnections.

They come over the socket, or through the ring of a server on this host. docs/protocol.md describes its handshake.
"""

import fcntl
import functools
import math
import mmap
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
from google.protobuf.message import DecodeError

from cellfeed._connection import Connection
from cellfeed._sources import KeptSources
from cellfeed._transport.endpoints import Endpoint, endpoints
from cellfeed._transport.rows import FrameReader, Rows, malformed
from cellfeed._transport.rpc import ClosedForFork, Retries, Rpc, Unreachable
from cellfeed._transport.stats import Stats
from cellfeed_proto import frames, limits
from cellfeed_proto.channel import GET_SEALS, SEAL_SHRINK, host_identity
from cellfeed_proto.errors import DataError
from cellfeed_proto.findings import Finding
from cellfeed_proto.native import Array
from cellfeed_proto.v1 import feed_pb2 as pb

_FAIL_BACK_SECONDS = 30.0  # Until a part tries its own replica again. The wait doubles each time.
_HEAP_BLOCK_BYTES = 12 << 20  # A larger one saves a few more faults, but each thread's heap keeps up to twice its size.
_IDLE_SECONDS = 2.0
_MOST_SLOTS = 64
_LEAVING = 255
_SLOTS_LEFT_TO_THE_SERVER = 1


@cache
def _keep_freed_frames() -> None:
    """glibc gives freed memory back to the system until it has seen a larger block freed.

    Left so, every frame that gRPC allocates is paid for in page faults, which halves the rate.
    """
    np.empty(_HEAP_BLOCK_BYTES, np.uint8)


class PassClosed(Exception):
    """The pass was left."""


class _Part:
    """One replica's share of the stream. Any replica can serve it, and its own is preferred for the cache's sake."""

    def __init__(self, index: int, retries: Retries) -> None:
        self.index = index
        self.retries = retries
        self.rpc: Rpc | None = None
        self.ring: RingReader | None = None
        self.through = 0
        self.pieces: deque[Rows] = deque()
        self.times = (0.0, 0.0)
        self.failovers = 0  # How far along the list of replicas it has moved from its own.
        self.fail_back_at = 0.0
        self.fail_back_seconds = _FAIL_BACK_SECONDS


class Receiver:
    """One thread at a time may use it, but any may call `cancel`."""

    def __init__(
        self,
        connection: Connection,
        request: pb.StreamRequest,
        reader: FrameReader,
        by_row: bool,
        stats: Stats,
        sources: KeptSources,
    ) -> None:
        """`sources` may be many, so they are sent only once a server says that it serves others."""
        self._sources = sources
        request.can_list_sources = True
        self._connection = connection
        self._request = request
        self._reader = reader
        self._stats = stats
        _keep_freed_frames()
        self._stop = threading.Event()
        self._by_row = by_row
        self._endpoints = endpoints(connection)
        self._parts = [_Part(index, Retries(connection, self._stop)) for index in range(len(self._endpoints))]
        self.warnings: deque[str] = deque()

    @property
    def epoch(self) -> int:
        return self._request.epoch

    def has(self, stop: int) -> bool:
        """Whether all of the rows before this position have come."""
        return all(part.through >= stop for part in self._parts)

    def wait_for(self, stop: int) -> None:
        for part in self._parts:
            if part.rpc is None and not part.through:
                self._open(part)  # All at once, so that the replicas read side by side.
        for part in self._parts:
            while part.through < stop:
                self._receive(part)

    def take(self, expected: Array) -> Rows:
        """The next rows, which are at these positions and have come."""
        stop = expected[-1] + 1 if len(expected) else 0
        pieces = []
        for part in self._parts:
            while part.pieces:
                positions = part.pieces[0].columns["position"]
                if positions[-1] >= stop:
                    if count := int(positions.searchsorted(stop)):
                        pieces.append(part.pieces[0].cut(0, count))
                        part.pieces[0] = part.pieces[0].cut(count, None)
                    break
                pieces.append(part.pieces.popleft())
        rows = Rows.merged(pieces or [self._reader.empty()], len(self._parts) > 1)
        if rows.columns["position"].tobytes() != expected.tobytes():
            raise DataError(
                f"{self._connection} sent other rows than were asked for; run one version on the same files everywhere"
            )
        return rows

    def _open(self, part: _Part) -> None:
        request = pb.StreamRequest()
        request.CopyFrom(self._request)
        request.skip_before = part.through
        if len(self._parts) > 1:
            request.part.CopyFrom(pb.StreamRequest.Part(index=part.index, count=len(self._parts), by_row=self._by_row))
        endpoint = self._endpoints[(part.index + part.failovers) % len(self._endpoints)]
        if self._connection.shared_memory and not (request.zstd or self._connection.proxy):
            request.neighbour.CopyFrom(introduction(endpoint))
        self._call(part, endpoint, request)
        assert part.rpc is not None
        part.times = (0.0, 0.0)
        if request.trainer.world_size:
            part.rpc.report = self._reporter(left=False)

    def _call(self, part: _Part, endpoint: Endpoint, request: pb.StreamRequest) -> None:
        part.rpc = Rpc(self._connection, endpoint, "Stream", request)

    def _reporter(self, left: bool) -> Callable[[], pb.ReportRequest]:
        """It does not refer to this receiver, so a call's threads keep nothing of it alive."""
        stats = self._stats
        request = self._request
        about = {"dataset": request.query.dataset, "instance": request.trainer.instance, "epoch": request.epoch}
        return lambda: pb.ReportRequest(limit=stats.recent_limit(), reached=stats.reached, left=left, **about)  # type: ignore[arg-type]

    def _receive(self, part: _Part) -> None:
        if part.failovers and not part.retries.failures and time.monotonic() > part.fail_back_at:
            self._close_rpc(part)
            part.failovers = 0
            part.fail_back_seconds = part.fail_back_seconds * 2
        if part.rpc is None:
            self._open(part)
        assert part.rpc is not None
        if self._stop.is_set():
            raise PassClosed
        target = part.rpc.endpoint.target
        started = time.monotonic()
        try:
            message = part.rpc.receive()
            if message is None:
                raise Unreachable("it ended the stream early", time.monotonic())
        except Unreachable as failure:
            if self._stop.is_set():
                raise PassClosed from None  # `close` ends the call, and says where the pass was left.
            self._close_rpc(part)
            if isinstance(failure, ClosedForFork):
                return
            self._stats.reconnects += 1
            self._endpoints = endpoints(self._connection)
            part.failovers = (part.failovers + 1) % len(self._endpoints)
            part.fail_back_at = time.monotonic() + part.fail_back_seconds
            part.retries.failed(failure, len(self._endpoints))
            return
        finally:
            self._stats.receiving += time.monotonic() - started
        try:
            self._accept(part, message)
        except DataError as error:
            raise DataError(f"{target}: {error}") from None

    def _accept(self, part: _Part, message: bytes) -> None:
        try:
            frame, response = frames.unwrap(message)
        except DecodeError:
            raise malformed("it is not a StreamResponse") from None
        if response.wants_sources:
            self._sources.pin(self._request.query)
            self._close_rpc(part)
            return
        stats = self._stats
        times = (response.times.storage, response.times.cpu)
        stats.bytes += len(message)
        if times > part.times:
            stats.storage += (times[0] - part.times[0]) / len(self._parts)
            stats.server_cpu += (times[1] - part.times[1]) / len(self._parts)
            part.times = times
        if response.HasField("finding"):
            self.warnings.append(f"dataset {self._request.query.dataset!r}: {Finding.of(response.finding)}")
        if response.HasField("ring") and self._connection.shared_memory:
            part.ring = RingReader.attach(response.ring)
        if response.HasField("slot"):
            if part.ring is None:
                raise malformed("it lies in shared memory that this client does not have")
            frame = part.ring.frame(response.slot, len(part.pieces))
            stats.bytes = stats.bytes + len(frame)
            stats.shared_bytes = stats.shared_bytes + len(frame)
        if len(frame):
            rows = self._reader.read(frame)
            positions = rows.columns["position"]
            if not len(positions) or int(positions[0]) < part.through or int(positions[-1]) >= response.through:
                raise malformed("its positions are out of order")
            part.pieces.append(rows)
        if response.through > part.through:
            part.through = response.through
            part.retries.failures = 0

    def _close_rpc(self, part: _Part) -> None:
        rpc = part.rpc
        ring = part.ring
        part.rpc = None
        part.ring = None
        if rpc is not None:
            rpc.close()
        if ring is not None:
            ring.leave()

    def cancel(self) -> None:
        self._stop.set()
        for part in self._parts:
            if (rpc := part.rpc) is not None:
                rpc.cancel()

    def close(self) -> None:
        for part in self._parts:
            if part.rpc is not None and self._request.trainer.world_size:
                part.rpc.last_report = self._reporter(left=True)()
            self._close_rpc(part)
            part.pieces.clear()


class ListReceiver(Receiver):
    """For rows that are listed as it goes. Their positions count on from 0. Any thread may `ask`."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._asked: deque[tuple[int, Array]] = deque()  # What has not been taken yet, by its first position.
        self._end = 0
        self._asking = threading.Lock()
        self._used_at = [time.monotonic()]

    def ask(self, rows: Array) -> int:
        """Gives the position of the first."""
        with self._asking:
            start = self._end
            self._end += len(rows)
            self._used_at[0] = math.inf
            for first in range(0, len(rows), limits.BATCH_SIZE):
                self._asked.append((start + first, rows[first : first + limits.BATCH_SIZE]))
                for part in self._parts:
                    if (rpc := part.rpc) is not None:
                        rpc.send(pb.TakeRequest(start=start + first, rows=self._asked[-1][1].tobytes()))
        return start

    def take(self, expected: Array) -> Rows:
        rows = super().take(expected)
        with self._asking:
            while self._asked and len(expected) and self._asked[0][0] + len(self._asked[0][1]) <= expected[-1] + 1:
                self._asked.popleft()
            if not self._asked:
                self._used_at[0] = time.monotonic()
        return rows

    def _call(self, part: _Part, endpoint: Endpoint, request: pb.StreamRequest) -> None:
        """A call with no trainer closes itself when it has been idle, and is opened again when it is needed."""
        rpc = Rpc(self._connection, endpoint, "Take", pb.TakeRequest(stream=request))
        if not request.trainer.world_size:
            used_at = self._used_at
            rpc.is_spent = lambda: time.monotonic() - used_at[0] > _IDLE_SECONDS
        with self._asking:
            for start, rows in self._asked:
                if len(due := rows[max(part.through - start, 0) :]):
                    rpc.send(pb.TakeRequest(start=max(start, part.through), rows=due.tobytes()))
            part.rpc = rpc


def introduction(endpoint: Endpoint) -> pb.StreamRequest.Neighbour:
    return pb.StreamRequest.Neighbour(host=_identity(os.geteuid()), port=int(endpoint.target.rpartition(":")[2]))


@functools.cache
def _identity(user: int) -> str:
    return host_identity()


class RingReader:
    """A slot goes back to the server when the last reference to its frame dies, in whichever thread."""

    def __init__(self, memory: mmap.mmap, pipe: int, slots: int) -> None:
        self._memory = pa.py_buffer(memory)
        self._pipe = pipe
        self._owner = os.getpid()
        self._slots = slots
        self._slot_bytes = len(memory) // slots
        self._closing = weakref.finalize(self, os.close, pipe)
        self._closing.atexit = False
        self._tell(*range(slots))

    @classmethod
    def attach(cls, offer: pb.StreamResponse.Ring) -> "RingReader | None":
        """None if this process may not open the ring. The server then keeps to the socket."""
        descriptors = f"/proc/{offer.pid}/fd"
        memory = f"{descriptors}/{offer.memory}"
        pipe = f"{descriptors}/{offer.pipe}"
        try:
            if not 1 < offer.slots <= _MOST_SLOTS or not _is_a_ring(memory, pipe, offer.name):
                return None
            with ExitStack() as stack:
                stack.callback(os.close, opened := os.open(memory, os.O_RDONLY | os.O_CLOEXEC))
                if not fcntl.fcntl(opened, GET_SEALS) & SEAL_SHRINK:
                    return None  # A mapped file that is cut short kills its reader.
                mapped = mmap.mmap(opened, 0, prot=mmap.PROT_READ)
            # As a reader too, so that writing cannot fail once the server has gone.
            return cls(mapped, os.open(pipe, os.O_RDWR | os.O_NONBLOCK | os.O_CLOEXEC), offer.slots)
        except (OSError, ValueError):
            return None

    def frame(self, slot: pb.StreamResponse.Slot, frames_held: int) -> Any:
        """A batch that spans many frames gets copies of the later ones, or it would wait for slots that it holds."""
        if slot.number >= self._slots or not 0 < slot.size <= self._slot_bytes:
            raise malformed("its place in shared memory is out of range")
        start = self._memory.address + slot.number * self._slot_bytes
        frame = pa.foreign_buffer(start, slot.size, _SlotLoan(self, slot.number))
        return frame if frames_held < self._slots - _SLOTS_LEFT_TO_THE_SERVER else frame.to_pybytes()

    def give_back(self, slot: int) -> None:
        self._tell(slot)

    def leave(self) -> None:
        """Wakes a server that waits for a slot, so that it sees the end of the call at once."""
        self._tell(_LEAVING)

    def _tell(self, *numbers: int) -> None:
        # A forked child must leave its parent's slots alone. In a cycle, the pipe is closed before a pass is ended.
        if os.getpid() == self._owner and self._closing.alive:
            os.write(self._pipe, bytes(numbers))


class _SlotLoan:
    __slots__ = ("_ring", "_slot")

    def __init__(self, ring: RingReader, slot: int) -> None:
        self._ring = ring
        self._slot = slot

    def __del__(self) -> None:
        self._ring.give_back(self._slot)


def _is_a_ring(memory: str, pipe: str, name: str) -> bool:
    """An offer must not make this process open any other file, or write to one."""
    named = name.startswith("cellfeed-") and os.readlink(memory) == f"/memfd:{name} (deleted)"
    return named and os.readlink(pipe).startswith("pipe:")
