"""The orders that give every selected cell once: in sequence, shuffled, or shuffled and then sorted into buckets."""

import numpy as np

from cellfeed_proto.keyed import draw, key, permute
from cellfeed_proto.native import Array, kernel
from cellfeed_server.plan import Plan


class SequentialPlan(Plan):
    """`selected` lists the rows; None stands for all `length` of them."""

    def __init__(self, length: int, selected: Array | None) -> None:
        self.length = length
        self._selected = selected

    def _places(self, epoch: int, start: int, stop: int) -> Array:
        return np.arange(start, stop, dtype=np.int64)

    def rows(self, epoch: int, start: int, stop: int) -> Array:
        places = self._places(epoch, start, stop)
        return (places if self._selected is None else self._selected[places].astype(np.int64))[None]


class ShufflePlan(SequentialPlan):
    """Permutes blocks of consecutive selected rows, then the rows within each window."""

    def __init__(self, length: int, selected: Array | None, block_size: int, window: int, seed: int) -> None:
        super().__init__(length, selected)
        self._block_size = block_size
        self._window = window
        self.seed = seed
        self.window = window if block_size > 1 else None

    def _places(self, epoch: int, start: int, stop: int) -> Array:
        places = np.empty(stop - start, np.int64)
        keys = key("blocks", self.seed, epoch), key("windows", self.seed, epoch)
        _shuffle(*keys, self.length, self._block_size, self._window, start, places)
        return places


@kernel
def _shuffle(
    blocks_key: np.uint64, windows_key: np.uint64, n: int, block: int, window: int, start: int, out: Array
) -> None:
    n_blocks = (n + block - 1) // block
    # The last block may be short, and everything after its slot moves up to close the gap.
    gap = n_blocks * block - n
    gap_at = (permute(blocks_key, n_blocks, n_blocks - 1, True) + 1) * block - gap
    # Separate loops keep each one's steps independent, so the processor overlaps them.
    for i in range(len(out)):
        number = (start + i) // window
        first = number * window
        place = first + permute(draw(windows_key, number), min(window, n - first), start + i - first, False)
        out[i] = place + gap if place >= gap_at else place
    for i in range(len(out)):
        out[i] = permute(blocks_key, n_blocks, out[i] // block, False) * block + out[i] % block


class BucketedPlan(Plan):
    """Each window keeps its cells. Buckets begin at multiples of `size`, so that batches line up with them."""

    window: int

    def __init__(self, shuffled: Plan, window: int, values: Array, size: int) -> None:
        self._shuffled = shuffled
        self._values = values
        self._size = size
        self.length = shuffled.length
        self.window = window
        self._recent: dict[tuple[int, int, int], Array] = {}  # By seed, epoch and start. It is replaced, never changed.

    def rows(self, epoch: int, start: int, stop: int) -> Array:
        firsts = range(start - start % self.window, stop, self.window)
        return np.concatenate([self._kept(epoch, at)[max(start - at, 0) : stop - at] for at in firsts])[None]

    def _kept(self, epoch: int, start: int) -> Array:
        """A window that is read in parts is sorted once. The one before stays too, for ranks that are behind."""
        name = self.seed, epoch, start
        if (rows := self._recent.get(name)) is None:
            rows = self._window(epoch, start)
            self._recent = dict([*list(self._recent.items())[-1:], (name, rows)])
        return rows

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
    bucket_of = np.empty(len(rows), np.int64)
    taken = 0
    for turn in range(len(edges) - 1):
        bucket = permute(key, len(edges) - 1, turn, False)
        for _ in range(edges[bucket], edges[bucket + 1]):
            bucket_of[ascending[taken]] = bucket
            taken += 1
    cursors = edges.copy()
    for place in range(len(rows)):
        bucketed[cursors[bucket_of[place]]] = rows[place]
        cursors[bucket_of[place]] += 1
