"""A span: a stretch of an epoch whose rows are ready, from which any rank's frames can be cut. Every call blocks."""

import threading
from functools import partial

import numpy as np
import pyarrow as pa

from cellfeed_proto import frames
from cellfeed_proto.native import Array, address
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.query.replicas import falls_to
from cellfeed_server.query.resolved import Resolved
from cellfeed_server.store.held import Held
from cellfeed_server.store.hold import Care, NoRoom
from cellfeed_server.store.track import Tally, Track

_LARGE = 64 << 10  # Rows of this many bytes are copied straight into the message.


class Span:
    """Positions `start` to `stop` of an epoch. Raises NoRoom if they do not fit, unless `must`."""

    def __init__(
        self, resolved: Resolved, part: pb.StreamRequest.Part, epoch: int, start: int, stop: int,
        care: Care, must: bool, cancel: threading.Event,
    ) -> None:  # fmt: skip
        self._resolved, self._store = resolved, resolved.dataset.store
        self._held: dict[Track, Held] = {}
        self._index_bytes = 0 if must else (stop - start) * (1 + resolved.paired) * (16 + 32 * len(resolved.tracks))
        if not must and not self._store.memory.reserve(self._index_bytes):
            raise NoRoom
        try:
            self._rows = resolved.plan.rows(epoch, start, stop)
            self._places = None  # The positions that fall to this replica, counted from `start`.
            if part.count > 1:
                self._places = np.flatnonzero(falls_to(part, resolved.tracks, resolved.dataset.n_cells, self._rows[0]))
                self._rows = np.ascontiguousarray(self._rows[:, self._places])
            for track in resolved.tracks if self._rows.size else ():
                self._held[track] = self._store.hold(track, self._rows.reshape(-1), cancel, care, must)
        except BaseException:
            self.release()
            raise
        self.dear = any(held.own_bytes for held in self._held.values())  # Loading it again would read the source.
        self.tally = next((held.tally for held in self._held.values()), Tally())

    def release(self) -> None:
        for held in self._held.values():
            held.release()
        self._store.memory.release(self._index_bytes)
        self._held, self._index_bytes = {}, 0

    def frame(
        self, positions: Array, origin: int, most_bytes: int, times: pb.Times, zstd: bool
    ) -> tuple[bytes, int, int]:
        """A response for the first of `positions`, where the span starts at `origin`; its `through`; and its rows."""
        slots, through = positions - origin, int(positions[-1]) + 1
        if self._places is not None:
            found = np.searchsorted(self._places, slots)
            mine = np.append(self._places, -1)[found] == slots
            positions, slots = positions[mine], found[mine]
        if not len(slots):
            return pb.StreamResponse(through=through, times=times).SerializeToString(), through, 0
        kept = min((held.fitting(slots, most_bytes) for held in self._held.values()), default=len(slots))
        if kept < len(slots):
            positions, slots, through = positions[:kept], slots[:kept], int(positions[kept - 1]) + 1

        columns, unfilled = [frames.numbers(positions)], {}
        for role, all_rows in enumerate(self._rows):
            rows, places, records = all_rows[slots], slots + role * len(all_rows) if role else slots, {}
            for track, held in self._held.items():
                records[track] = offsets, data = held.room_for(places)
                if len(data) >= _LARGE and not zstd and track in self._resolved.verbatim:
                    unfilled[address(data)] = partial(held.copy_to, places, offsets)
                else:
                    held.copy_to(places, offsets, address(data))
            columns.append(frames.numbers(rows))
            columns += [
                field.fill(rows if field.track is None else records[field.track]) for field in self._resolved.fields
            ]
        batch = pa.RecordBatch.from_arrays(columns, schema=self._resolved.schema)
        return frames.wrap(batch, pb.StreamResponse(through=through, times=times), zstd, unfilled), through, len(slots)
