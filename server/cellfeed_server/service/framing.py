"""Cuts one frame out of a window."""

from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cellfeed_proto import frames
from cellfeed_proto.native import Array
from cellfeed_server.query.resolved import Resolved
from cellfeed_server.service.window import Window

_LARGE = 512 << 10  # Records of this many bytes in all are copied straight into the message.


class Cut(NamedTuple):
    """The positions that go into a frame, their slots in the window, and the position up to which all is then sent."""

    positions: Array
    slots: Array
    through: int


def cut(window: Window, positions: Array, origin: int, most_bytes: int) -> Cut:
    """The first of `positions` that fall to this replica and fit. The window starts at position `origin`."""
    slots, through = positions - origin, positions.item(-1) + 1
    if window.places is not None:
        found = np.searchsorted(window.places, slots)
        mine = np.append(window.places, -1)[found] == slots
        positions, slots = positions[mine], found[mine]
    kept = min((rows.fitting(slots, most_bytes) for rows in window.pinned.values()), default=len(slots))
    if kept < len(slots):
        return Cut(positions[:kept], slots[:kept], positions.item(kept - 1) + 1)
    return Cut(positions, slots, through)


def encode(query: Resolved, window: Window, chosen: Cut, encoder: frames.Encoder) -> frames.Encoded:
    """This, or writing the frame, raises Damaged if a row in the disk cache fails its checksum."""
    columns, unfilled = [frames.numbers(chosen.positions)], {}
    for role, window_rows in enumerate(window.rows):
        rows, slots = window_rows[chosen.slots], chosen.slots + role * len(window_rows) if role else chosen.slots
        records = {}
        for track, pinned in window.pinned.items():
            room = pinned.room_for(slots) if track in query.verbatim and not encoder.zstd else None
            if room is not None and len(room.data) >= _LARGE and not pinned.needs_bytes_for_totals:
                records[track] = room
                unfilled[pa.py_buffer(room.data).address] = partial(pinned.copy_to, slots, room.offsets)
            else:
                records[track] = pinned.gather(slots)
        columns.append(frames.numbers(rows))
        columns += [field.fill(rows if field.track is None else records[field.track]) for field in query.fields]
    return encoder.encode(columns, unfilled)
