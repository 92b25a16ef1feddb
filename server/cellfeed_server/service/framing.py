"""From the positions that a stream has still to send to its next frame, which is cut out of a window."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cellfeed_proto import frames, limits
from cellfeed_proto.errors import Error
from cellfeed_proto.native import Array
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.query.resolved import Resolved
from cellfeed_server.service.windows import Window
from cellfeed_server.sources.base import offsets_of

_LARGE = 512 << 10  # Records of this many bytes in all are copied straight into the message.


class DuePositions:
    def __init__(self, runs: Sequence[pb.StreamRequest.Run]) -> None:
        limits.within("the number of runs", len(runs), limits.RUNS)
        self._runs = [(run.start, run.size, run.stride if run.count > 1 else run.size, run.count) for run in runs]
        self.end = 0
        for start, size, stride, count in self._runs:
            limits.within("the batch size", size, limits.BATCH_SIZE)
            if start < self.end or not size or not count or stride < size:
                raise Error("the runs of positions must be non-empty and ascending, and must not overlap")
            self.end = start + (count - 1) * stride + size
            limits.within("the last position", self.end, limits.POSITION)

    def _find(self, position: int) -> tuple[int, int, int, int, int] | None:
        """The run of the first position due at or after `position`, and that position's number within it."""
        for start, size, stride, count in self._runs:
            batch, offset = divmod(max(position - start, 0), stride)
            if (number := batch * size + min(offset, size)) < size * count:
                return start, size, stride, count, number
        return None

    def first(self, position: int) -> int | None:
        """The first position due at or after `position`."""
        if (found := self._find(position)) is None:
            return None
        start, size, stride, _, number = found
        return start + number // size * stride + number % size

    def take(self, position: int, stop: int, most: int) -> Array:
        """Up to `most` positions from `position`, which is due, and before `stop`."""
        found = self._find(position)
        assert found is not None
        start, size, stride, count, number = found
        batch, offset = divmod(stop - start, stride)
        numbers = np.arange(number, min(number + most, size * count, batch * size + min(offset, size)))
        return start + numbers if size == stride else start + numbers // size * stride + numbers % size


class FrameCut(NamedTuple):
    """The positions that go into a frame, their slots in the window, and the position up to which all is then sent."""

    positions: Array
    slots: Array
    through: int


def cut(window: Window, positions: Array, origin: int, most_bytes: int) -> FrameCut:
    """The first of `positions` that fall to this replica and fit. The window starts at position `origin`."""
    slots = positions - origin
    through = positions.item(-1) + 1
    if window.places is not None:
        found = np.searchsorted(window.places, slots)
        mine = np.append(window.places, -1)[found] == slots
        positions = positions[mine]
        slots = found[mine]
    kept = min((rows.fitting(slots, most_bytes) for rows in window.pinned.values()), default=len(slots))
    if window.links and kept > 1:
        kept = _fitting_with_companions(window, slots[:kept], most_bytes)
    if kept < len(slots):
        return FrameCut(positions[:kept], slots[:kept], positions.item(kept - 1) + 1)
    return FrameCut(positions, slots, through)


def _fitting_with_companions(window: Window, slots: Array, most_bytes: int) -> int:
    """A companion is counted for each cell that has it, though it is sent once."""
    sizes = np.zeros(len(slots), np.int64)
    for pinned in window.pinned.values():
        sizes += pinned.sizes[slots]
    sizes = sizes.cumsum()
    for offsets, companions, _ in (links.of(slots) for links in window.links):
        for pinned in window.pinned.values():
            sizes += offsets_of(pinned.sizes[companions])[offsets[1:]]
    return max(int(sizes.searchsorted(most_bytes, "right")), 1)


def _with_companions(window: Window, chosen: FrameCut) -> tuple[Array, Array, list[pa.Array]]:
    """The positions and slots of all of a frame's rows, and its columns of links."""
    if not window.links:
        return chosen.positions, chosen.slots, []
    every = [links.of(chosen.slots) for links in window.links]
    companions = np.unique(np.concatenate([links.rows for links in every]))
    columns = []
    for links in every:
        entries = np.empty(len(links.rows), frames.LINK)
        entries["row"] = len(chosen.slots) + companions.searchsorted(links.rows)
        entries["weight"] = links.weights
        offsets = np.append(links.offsets, np.full(len(companions), len(entries))) * frames.LINK.itemsize
        columns.append(frames.records(offsets, entries.view(np.uint8)))
    return np.append(chosen.positions, np.full(len(companions), -1)), np.append(chosen.slots, companions), columns


def encode(query: Resolved, window: Window, chosen: FrameCut, encoder: frames.Encoder) -> frames.Encoded:
    """This, or writing the frame, raises Damaged if a row in the disk cache fails its checksum."""
    positions, slots, links = _with_companions(window, chosen)
    rows = window.rows[slots]
    unfilled = {}
    records = {}
    for track, pinned in window.pinned.items():
        room = pinned.room_for(slots) if track in query.verbatim and not encoder.zstd else None
        if room is not None and len(room.data) >= _LARGE and not pinned.needs_bytes_for_totals:
            records[track] = room
            unfilled[pa.py_buffer(room.data).address] = partial(pinned.copy_to, slots, room.offsets)
        else:
            records[track] = pinned.gather(slots)
    columns = [field.fill(rows if field.track is None else records[field.track]) for field in query.fields]
    return encoder.encode([frames.numbers(positions), frames.numbers(rows), *columns, *links], unfilled)
