"""Frames in the ring of a server on this host. docs/protocol.md describes the handshake."""

import fcntl
import functools
import mmap
import os
import weakref
from contextlib import ExitStack
from typing import Any

import pyarrow as pa

from cellfeed._transport.endpoints import Endpoint
from cellfeed._transport.rows import malformed
from cellfeed_proto.neighbours import GET_SEALS, SEAL_SHRINK, host_identity
from cellfeed_proto.v1 import feed_pb2 as pb

_MOST_SLOTS = 64
_LEAVING = 255
_SLOTS_LEFT_TO_THE_SERVER = 1


def introduction(endpoint: Endpoint) -> pb.StreamRequest.Neighbour:
    return pb.StreamRequest.Neighbour(host=_identity(os.geteuid()), port=int(endpoint.target.rpartition(":")[2]))


@functools.cache
def _identity(user: int) -> str:
    return host_identity()


class RingReader:
    """A slot goes back to the server when the last reference to its frame dies, in whichever thread."""

    def __init__(self, memory: mmap.mmap, pipe: int, slots: int) -> None:
        self._memory, self._pipe, self._owner = pa.py_buffer(memory), pipe, os.getpid()
        self._slots, self._slot_bytes = slots, len(memory) // slots
        self._closing = weakref.finalize(self, os.close, pipe)
        self._closing.atexit = False
        self._tell(*range(slots))

    @classmethod
    def attach(cls, offer: pb.StreamResponse.Ring) -> "RingReader | None":
        """None if this process may not open the ring. The server then keeps to the socket."""
        descriptors = f"/proc/{offer.pid}/fd"
        memory, pipe = f"{descriptors}/{offer.memory}", f"{descriptors}/{offer.pipe}"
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
        frame = pa.foreign_buffer(start, slot.size, _Loan(self, slot.number))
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


class _Loan:
    __slots__ = ("_ring", "_slot")

    def __init__(self, ring: RingReader, slot: int) -> None:
        self._ring, self._slot = ring, slot

    def __del__(self) -> None:
        self._ring.give_back(self._slot)


def _is_a_ring(memory: str, pipe: str, name: str) -> bool:
    """An offer must not make this process open any other file, or write to one."""
    named = name.startswith("cellfeed-") and os.readlink(memory) == f"/memfd:{name} (deleted)"
    return named and os.readlink(pipe).startswith("pipe:")
