"""Independent draws with replacement."""

import numpy as np

from cellfeed_proto.keyed import below, key, uniform
from cellfeed_proto.native import Array, kernel
from cellfeed_server.plan import Plan
from cellfeed_server.plan.groups import Groups


class WeightedPlan(Plan):
    """Draws a class by weight, then one of its rows evenly. With no `classes`, each row is its own class."""

    def __init__(self, length: int, rows: Array, classes: Groups | None, weights: Array, seed: int) -> None:
        self.length, self.seed = length, seed
        self._offsets = np.empty(0, np.int64) if classes is None else classes.offsets
        self._members = rows if classes is None else classes.members
        # In float32, weights past the first 2^24 would add nothing.
        self._cumulative = np.cumsum(weights[: np.flatnonzero(weights)[-1] + 1] / np.float64(weights.max()))

    @property
    def nbytes(self) -> int:
        return self._offsets.nbytes + self._members.nbytes + self._cumulative.nbytes

    def rows(self, epoch: int, start: int, stop: int) -> Array:
        places = np.empty(stop - start, np.int64)
        _draw(key("weighted", self.seed, epoch), self._cumulative, self._offsets, start, places)
        return self._members[places].astype(np.int64)[None]


@kernel
def _draw(key: np.uint64, cumulative: Array, offsets: Array, start: int, out: Array) -> None:
    for i in range(len(out)):
        point = uniform(key, 2 * (start + i)) * cumulative[-1]
        chosen = min(np.searchsorted(cumulative, point, side="right"), len(cumulative) - 1)
        if len(offsets):
            chosen = offsets[chosen] + below(key, 2 * (start + i) + 1, offsets[chosen + 1] - offsets[chosen])
        out[i] = chosen
