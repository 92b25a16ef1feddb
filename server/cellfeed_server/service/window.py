"""A window: a stretch of an epoch whose rows are ready, from which any rank's frames can be cut.

Positions here count on from the start of epoch 0, so a position says which epoch it is in.
"""

import threading
from typing import NamedTuple

import numpy as np

from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.query.resolved import Resolved, falls_to
from cellfeed_server.store.budget import Use
from cellfeed_server.store.loader import DiskTrust
from cellfeed_server.store.track import Tally

_INDEX_BYTES, _INDEX_BYTES_A_TRACK = 16, 32  # For each row of a window.


class Bounds(NamedTuple):
    start: int
    stop: int

    def holds(self, position: int) -> bool:
        return self.start <= position < self.stop


class Window:
    """Making one blocks. It raises NoRoom if the rows do not fit, unless `force`. It never changes afterwards."""

    def __init__(
        self, query: Resolved, part: pb.StreamRequest.Part, bounds: Bounds, stop: threading.Event, trust: DiskTrust,
        force: bool,
    ) -> None:  # fmt: skip
        query.dataset.check(streaming=True)
        store, size = query.dataset.store, bounds.stop - bounds.start
        self.bounds, self.trust = bounds, trust
        index_bytes = size * (1 + query.paired) * (_INDEX_BYTES + _INDEX_BYTES_A_TRACK * len(query.tracks))
        self._index_room = store.budget.ask(Use.INDEXES, index_bytes, force)
        epoch, first = divmod(bounds.start, query.plan.length)
        self.rows = query.plan.rows(epoch, first, first + size)  # The cells, and then their controls if they have any.
        self.places = None  # Of the positions that fall to this replica, counted from the start. None for all.
        if part.count > 1:
            self.places = np.flatnonzero(falls_to(part, query.tracks, query.dataset.n_cells, self.rows[0]))
            self.rows = np.ascontiguousarray(self.rows[:, self.places])
        self.pinned = {
            track: store.pin(track, self.rows.reshape(-1), stop, trust, force=force, with_totals=track in query.summed)
            for track in (query.tracks if self.rows.size else ())
        }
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
