"""Plans: which rows stand at which positions of an epoch.

A plan does no I/O and holds no cursor. Any stretch of any epoch is computed directly, from the selected rows, the
order and the seed. Saved states rely on these sequences, which tests pin.
"""

import copy
from typing import NamedTuple

from cellfeed_proto.native import Array
from cellfeed_server.sources.base import expand_ranges, offsets_of

_USUAL_WINDOW = 16_384
_SMALLEST_WINDOW = 1_024


class Links(NamedTuple):
    """The companions of some cells: cell i has `rows[offsets[i]:offsets[i + 1]]`, each with a float32 weight."""

    offsets: Array
    rows: Array
    weights: Array

    def of(self, cells: Array) -> "Links":
        starts = self.offsets[cells]
        stops = self.offsets[cells + 1]
        edges = expand_ranges(starts, stops)
        return Links(offsets_of(stops - starts), self.rows[edges], self.weights[edges])


class Plan:
    length: int  # Positions in an epoch.
    seed: int = 0
    window: int | None = None  # Aligned stretches of this many positions are cheapest to read together.

    @property
    def window_rows(self) -> int:
        """The positions that a stream reads together: whole windows, and enough of them to be worth a read."""
        rows = self.window or _USUAL_WINDOW
        while rows < _SMALLEST_WINDOW:
            rows *= 2
        return min(rows, self.length)

    def with_seed(self, seed: int) -> "Plan":
        """The same order under another seed. The two plans share their arrays."""
        plan = copy.copy(self)
        plan.seed = seed
        return plan

    def rows(self, epoch: int, start: int, stop: int) -> Array:
        """int64 [1, stop - start], or [2, stop - start] with each cell's control in the second row."""
        raise NotImplementedError

    def listed(self, epoch: int, rows: Array) -> Array:
        """As `rows`, for int64 rows that a caller has listed."""
        return rows[None]
