"""A shuffle whose windows are sorted into buckets of like values, such as cells of like length."""

import numpy as np

from cellfeed_proto.keyed import key, permute
from cellfeed_proto.native import Array, kernel
from cellfeed_server.plan import Plan


class BucketedPlan(Plan):
    """Each window keeps its cells. Buckets begin at multiples of `size`, so that batches line up with them."""

    window: int

    def __init__(self, shuffled: Plan, window: int, values: Array, size: int) -> None:
        self._shuffled, self._values, self._size = shuffled, values, size
        self.length, self.window = shuffled.length, window

    def rows(self, epoch: int, start: int, stop: int) -> Array:
        first = start - start % self.window
        windows = [self._window(epoch, at) for at in range(first, stop, self.window)]
        return np.concatenate(windows)[None, start - first : stop - first]

    def _window(self, epoch: int, start: int) -> Array:
        stop = min(start + self.window, self.length)
        (rows,) = self._shuffled.with_seed(self.seed).rows(epoch, start, stop)
        edges = np.arange(start - start % self._size, stop + self._size, self._size).clip(start, stop) - start
        bucketed = np.empty_like(rows)
        ascending = np.argsort(self._values[rows], kind="stable")
        _fill_buckets(key("buckets", self.seed, epoch, start), rows, ascending, edges, bucketed)
        return bucketed


@kernel
def _fill_buckets(key: np.uint64, rows: Array, ascending: Array, edges: Array, bucketed: Array) -> None:
    """The buckets take the ascending cells in random turn. Within one, the cells keep their shuffled order."""
    bucket_of, taken = np.empty(len(rows), np.int64), 0
    for turn in range(len(edges) - 1):
        bucket = permute(key, len(edges) - 1, turn, False)
        for _ in range(edges[bucket], edges[bucket + 1]):
            bucket_of[ascending[taken]] = bucket
            taken += 1
    cursors = edges.copy()
    for place in range(len(rows)):
        bucketed[cursors[bucket_of[place]]] = rows[place]
        cursors[bucket_of[place]] += 1
