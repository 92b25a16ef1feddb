"""Each cell's total and number of detected genes, from one scan of a matrix."""

from dataclasses import dataclass

import numpy as np

from cellfeed_server.builds import BUILDS
from cellfeed_server.dataset.columns import JoinedColumn
from cellfeed_server.store import packing
from cellfeed_server.store.store import Store
from cellfeed_server.store.track import Track
from cellfeed_server.work import Work

_BYTES_A_CELL = 17


@dataclass(eq=False)
class RowSums:
    total: JoinedColumn
    detected: JoinedColumn

    @property
    def nbytes(self) -> int:
        return self.total.nbytes + self.detected.nbytes


def scan_row_sums(store: Store, track: Track, work: Work) -> RowSums:
    """Cells whose source lacks the matrix are missing."""
    n, done = track.n_rows, 0
    # The scan may take hours, within the budget, so the turn lasts only until the columns' memory is taken.
    with BUILDS.turn("summing each cell's row", _BYTES_A_CELL * n, work):
        totals, detected = np.full(n, np.nan), np.full(n, 0, np.int64)
        lacking = np.repeat([segment.read is None for segment in track.segments], np.diff(track.segment_starts))
        rows = np.flatnonzero(~lacking) if lacking.any() else None
    for records in store.scan(track, rows, work.stop, with_totals=True):
        stop = done + len(records.offsets) - 1
        places = slice(done, stop) if rows is None else rows[done:stop]
        totals[places], detected[places] = records.totals, packing.detected(records)
        work.advance(done := stop, n)
    return RowSums(JoinedColumn(totals), JoinedColumn(detected, mask=None if rows is None else lacking))
