"""How one stream's frames leave: through gRPC, or through a ring of shared memory to a trainer on the same host.

The ring is a nameless file, so nothing outlives the two processes. The client opens it, and a pipe, through /proc, and
writes a slot's number to the pipe whenever that slot is free. One that cannot never does, and gets frames by gRPC.
"""

import ctypes
import fcntl
import mmap
import os
import resource
import secrets
import select
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import pyarrow as pa

from cellfeed_proto import frames
from cellfeed_proto.channel import ADD_SEALS, HEARTBEAT_SECONDS, SEAL_GROW, SEAL_SEAL, SEAL_SHRINK, host_identity
from cellfeed_proto.errors import Exhausted, size_text
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.store import policy
from cellfeed_server.store.budget import Grant
from cellfeed_server.store.store import Store
from cellfeed_server.store.track import Track

_SLACK = 1.25  # A frame's size bounds its packed rows, and its other columns come on top.
_SLOT_BYTES = int(_SLACK * policy.LARGEST_FRAME)  # Only what is written takes memory.
_DESCRIPTORS_A_RING = 4
_DESCRIPTOR_SHARE = 1 / 2
_CLOSE_ON_EXEC = 1
_ALLOW_SEALING = 2
_ADMISSION_SECONDS = 20
_ADMISSION_POLL_SECONDS = 0.25
_ATTACH_SECONDS = 0.2


class Ring:
    """Used by one stream's thread. Slots hold no memory beyond the size of its frames."""

    def __init__(self, stack: ExitStack) -> None:
        name = f"cellfeed-{secrets.token_hex(16)}"
        size = policy.RING_SLOTS * _SLOT_BYTES
        memory = _memory_file(name)
        stack.callback(os.close, memory)
        os.ftruncate(memory, size)
        # A mapped file that is cut short would kill whoever reads it.
        fcntl.fcntl(memory, ADD_SEALS, SEAL_SHRINK | SEAL_GROW | SEAL_SEAL)
        self._map = stack.enter_context(mmap.mmap(memory, size))
        self._address = pa.py_buffer(self._map).address
        self._pipe, for_client = os.pipe()
        for descriptor in (self._pipe, for_client):
            stack.callback(os.close, descriptor)
        self._poll = select.poll()
        self._poll.register(self._pipe, select.POLLIN)
        self._free: list[int] = []
        self._written = [0] * policy.RING_SLOTS  # How far each slot holds memory.
        self.attached = False
        self.offer = pb.StreamResponse.Ring(
            pid=os.getpid(), memory=memory, pipe=for_client, name=name, slots=policy.RING_SLOTS
        )

    def wait_for_slot(self, seconds: float) -> bool:
        if not self._free and self._poll.poll(1000 * seconds):
            # Any other byte only ends the wait, as when the client leaves.
            self._free = [slot for slot in os.read(self._pipe, policy.RING_SLOTS) if slot < policy.RING_SLOTS]
            self.attached = True
        return bool(self._free)

    @property
    def held_bytes(self) -> int:
        return sum(self._written)

    def fits(self, frame: frames.Encoded) -> bool:
        return bool(self._free) and frame.size <= _SLOT_BYTES

    def put(self, frame: frames.Encoded) -> pb.StreamResponse.Slot:
        slot = self._free[-1]  # The one freed last is the likeliest to be in the processor's cache.
        frame.write_to(self._address + slot * _SLOT_BYTES)
        self._written[slot] = max(self._written[slot], frame.size)
        return pb.StreamResponse.Slot(number=self._free.pop(), size=frame.size)

    def trim(self, size: int) -> None:
        """Gives back what free slots hold far beyond `size`, as when the stream's share of memory has shrunk."""
        kept = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        for slot in self._free:
            if self._written[slot] > _SLACK * kept + mmap.PAGESIZE:
                self._map.madvise(mmap.MADV_REMOVE, slot * _SLOT_BYTES + kept, _SLOT_BYTES - kept)
                self._written[slot] = kept


class Rings:
    """Offers rings to this server's neighbours, while that leaves descriptors for the sources."""

    def __init__(self) -> None:
        self.port = 0
        self._host = host_identity()
        descriptors = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] % (1 << 63), 1 << 20)
        self._allowed = threading.Semaphore(int(descriptors * _DESCRIPTOR_SHARE) // _DESCRIPTORS_A_RING)

    @contextmanager
    def ring_for(self, neighbour: pb.StreamRequest.Neighbour) -> Iterator[Ring | None]:
        with ExitStack() as stack:
            ring = None
            if self._host and (neighbour.host, neighbour.port) == (self._host, self.port):
                ring = self._open(stack)
            yield ring

    def _open(self, stack: ExitStack) -> Ring | None:
        if not self._allowed.acquire(blocking=False):
            return None
        stack.callback(self._allowed.release)
        try:
            return Ring(stack)
        except OSError:
            return None


class Outlet:
    """A stream's share of memory: room for its frames, and its tracks' claim on the cache.

    Run `open` first, and `close` at the end. Any thread may `pause` it, and it goes on at its next frame.
    """

    def __init__(self, store: Store, tracks: list[Track], row_bytes: float, ring: Ring | None) -> None:
        self._store = store
        self._budget = store.budget
        self._tracks = tracks
        self._least = policy.least_frame_room(row_bytes)
        self._ring = ring
        self._room: Grant | None = None
        self._by_ring = False
        self._sent_bytes = 0
        self._socket_bytes = 0  # Of the copies of the last frame.
        self.paused_bytes: int | None = None  # While it is paused, those of the frames that are on their way.

    def open(self) -> Iterator[bytes]:
        """Yields heartbeats until the budget admits the stream, and then the offer of its ring."""
        budget = self._budget
        deadline = time.monotonic() + _ADMISSION_SECONDS
        while (room := budget.open_stream(self._least)) is None:
            if self._least > budget.limit or time.monotonic() > deadline:
                raise Exhausted(
                    f"the server's {size_text(budget.limit)} has no room for a stream that needs "
                    f"{size_text(self._least)}; raise --memory, or run fewer streams at once"
                )
            yield b""
            time.sleep(_ADMISSION_POLL_SECONDS)
        self._room = room
        self._store.count_users(self._tracks, 1)
        if self._ring is not None:
            yield pb.StreamResponse(ring=self._ring.offer).SerializeToString()
            self._ring.wait_for_slot(_ATTACH_SECONDS)

    def pause(self) -> None:
        with self._budget.lock:
            if self._room is not None and self.paused_bytes is None:
                self.paused_bytes = self._socket_bytes + (0 if self._ring is None else self._ring.held_bytes)
                self._budget.pause_stream(self._room, self._least, self.paused_bytes)
                self._store.count_users(self._tracks, -1)

    def _resume(self) -> None:
        """Hold the budget's lock."""
        if self._room is not None and self.paused_bytes is not None:
            self._budget.resume_stream(self._room, self._least, self.paused_bytes)
            self.paused_bytes = None
            self._store.count_users(self._tracks, 1)

    def close(self) -> None:
        with self._budget.lock:
            self._resume()
            if self._room is not None:
                self._budget.close_stream(self._room, self._least)
                self._store.count_users(self._tracks, -1)
                self._room = None

    def next_size(self) -> int | None:
        """The size of the next frame. None if the ring has stayed full for a heartbeat's wait."""
        if (size := self._size_in_its_share()) is None:
            return None
        return int(min(size, self._budget.trusted_frame(self._sent_bytes)))

    def _size_in_its_share(self) -> int | None:
        assert self._room is not None
        if self._by_ring and self._ring is not None and not self._ring.wait_for_slot(HEARTBEAT_SECONDS):
            return None
        ring = self._ring if self._ring is not None and (self._ring.attached or self._ring.wait_for_slot(0)) else None
        copies = policy.FRAME_COPIES if ring is None else policy.RING_SLOTS
        with self._budget.lock:
            self._resume()
            room = self._budget.frame_room(self._room, self._least, copies)
        self._by_ring = ring is not None and policy.suits_a_ring(room)
        if ring is None:
            return room // policy.FRAME_COPIES
        if not self._by_ring:
            ring.wait_for_slot(0)
            ring.trim(0)
            return room // policy.FRAME_COPIES
        if not ring.wait_for_slot(HEARTBEAT_SECONDS):
            return None
        ring.trim(room // policy.RING_SLOTS)
        return room // policy.RING_SLOTS

    def message(self, frame: frames.Encoded, rest: pb.StreamResponse) -> bytes:
        self._sent_bytes += frame.size
        if self._by_ring and self._ring is not None and self._ring.fits(frame):
            self._socket_bytes = 0
            rest.slot.CopyFrom(self._ring.put(frame))
            return rest.SerializeToString()
        self._socket_bytes = policy.FRAME_COPIES * frame.size
        return frame.in_response(rest)


def _memory_file(name: str) -> int:
    """conda-forge's Python has no `os.memfd_create`."""
    create = getattr(ctypes.CDLL(None), "memfd_create", None)
    if create is None or (descriptor := create(name.encode(), _CLOSE_ON_EXEC | _ALLOW_SEALING)) < 0:
        raise OSError("the system gives no file in memory")
    return int(descriptor)
