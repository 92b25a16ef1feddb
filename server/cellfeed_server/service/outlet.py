"""How one stream's frames leave: through gRPC or through a ring, at the size that its share of memory allows."""

import time
from collections.abc import Iterator

from cellfeed_proto import frames
from cellfeed_proto.channel import HEARTBEAT_SECONDS
from cellfeed_proto.errors import Exhausted, size_text
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.service.ring import Ring
from cellfeed_server.store import policy
from cellfeed_server.store.budget import Budget, Grant

_ADMISSION_SECONDS, _ADMISSION_POLL_SECONDS = 20, 0.25
_ATTACH_SECONDS = 0.2


class Outlet:
    """Run `open` first, and `close` at the end."""

    def __init__(self, budget: Budget, row_bytes: float, ring: Ring | None) -> None:
        self._budget, self._least, self._ring = budget, policy.least_frame_room(row_bytes), ring
        self._room: Grant | None = None
        self._by_ring = False

    def open(self) -> Iterator[bytes]:
        """Yields heartbeats until the budget admits the stream, and then the offer of its ring."""
        budget, deadline = self._budget, time.monotonic() + _ADMISSION_SECONDS
        while (room := budget.open_stream(self._least)) is None:
            if self._least > budget.limit or time.monotonic() > deadline:
                raise Exhausted(
                    f"the server's {size_text(budget.limit)} has no room for a stream that needs "
                    f"{size_text(self._least)}; raise --memory, or run fewer streams at once"
                )
            yield b""
            time.sleep(_ADMISSION_POLL_SECONDS)
        self._room = room
        if self._ring is not None:
            yield pb.StreamResponse(ring=self._ring.offer).SerializeToString()
            self._ring.wait_for_slot(_ATTACH_SECONDS)

    def close(self) -> None:
        if self._room is not None:
            self._budget.close_stream(self._room, self._least)

    def next_size(self) -> int | None:
        """The size of the next frame. None if the ring has stayed full for a heartbeat's wait."""
        assert self._room is not None
        ring = self._ring if self._ring is not None and (self._ring.attached or self._ring.wait_for_slot(0)) else None
        copies = policy.FRAME_COPIES if ring is None else policy.RING_SLOTS
        room = self._budget.frame_room(self._room, self._least, copies)
        self._by_ring = ring is not None and policy.suits_a_ring(room)
        if ring is not None:
            if not ring.wait_for_slot(HEARTBEAT_SECONDS * self._by_ring) and self._by_ring:
                return None
            ring.trim(room // policy.RING_SLOTS * self._by_ring)
        return room // (policy.RING_SLOTS if self._by_ring else policy.FRAME_COPIES)

    def message(self, frame: frames.Encoded, rest: pb.StreamResponse) -> bytes:
        if self._by_ring and self._ring is not None and self._ring.fits(frame):
            rest.slot.CopyFrom(self._ring.put(frame))
            return rest.SerializeToString()
        return frame.in_response(rest)
