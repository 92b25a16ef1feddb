"""The orders that draw classes by weight: independently, or as a mixture that walks each in its own block shuffle.

In a mixture, a binary tree deals the positions among the classes, so that every stretch holds each class's share to
within a few cells. A class's draws within one window are shuffled among themselves, so a window reads whole blocks.
"""

import numpy as np

from cellfeed_proto.keyed import below, draw, key, permute, uniform
from cellfeed_proto.native import Array, kernel
from cellfeed_server.plan import Plan
from cellfeed_server.plan.groups import Groups

_BLOCK = 64
_WINDOW = 65_536
_TURN = 64  # Positions whose classes are put in random order. The dealing alone would repeat a pattern.


class WeightedPlan(Plan):
    """Draws a class by weight, then one of its rows evenly. With no `classes`, each row is its own class."""

    def __init__(self, length: int, rows: Array, classes: Groups | None, weights: Array, seed: int) -> None:
        self.length = length
        self.seed = seed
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


class MixturePlan(Plan):
    window = _WINDOW

    def __init__(self, length: int, classes: Groups, weights: Array) -> None:
        self.length = length
        self._classes = classes
        # Node i has the children 2i and 2i + 1, and class c is the leaf `len(weights) + c`.
        self._weights = np.concatenate([np.zeros(len(weights)), weights / weights.max()])
        _sum_up(self._weights)

    @property
    def nbytes(self) -> int:
        return self._classes.nbytes + self._weights.nbytes

    def rows(self, epoch: int, start: int, stop: int) -> Array:
        first, last = start - start % _TURN, min(stop + -stop % _TURN, self.length)
        # For each position: its class, how many that class has had before it, and before and after its window.
        draws = np.empty((last - first, 4), np.int64)
        places = np.empty(last - first, np.int64)
        _deal(key("shares", self.seed, epoch), self._weights, self.length, first, draws)
        _take_turns(key("turns", self.seed, epoch), len(self._weights) // 2, first, draws)
        _walk(key("walks", self.seed, epoch), self._classes.offsets, draws, places)
        return self._classes.members[places[start - first : stop - first]].astype(np.int64)[None]


@kernel
def _sum_up(weights: Array) -> None:
    for node in range(len(weights) // 2 - 1, 0, -1):
        weights[node] = weights[2 * node] + weights[2 * node + 1]


@kernel
def _deal(key: np.uint64, weights: Array, length: int, start: int, draws: Array) -> None:
    """Of a node's first n draws, its lighter child gets `int(n * share + phase)`."""
    n_classes = len(weights) // 2
    for i in range(len(draws)):
        node = 1
        count = start + i
        low = count - count % _WINDOW
        high = min(low + _WINDOW, length)
        while node < n_classes:
            lighter = 2 * node + (weights[2 * node + 1] < weights[2 * node])
            share = weights[lighter] / weights[node]
            phase = uniform(key, node)
            before = int(count * share + phase)
            from_low = int(low * share + phase)
            to_high = int(high * share + phase)
            if int((count + 1) * share + phase) > before:
                node = lighter
                count = before
                low = from_low
                high = to_high
            else:
                node = lighter ^ 1
                count = count - before
                low = low - from_low
                high = high - to_high
        draws[i, 0] = node - n_classes
        draws[i, 1] = count
        draws[i, 2] = low
        draws[i, 3] = high


@kernel
def _take_turns(key: np.uint64, n_classes: int, start: int, draws: Array) -> None:
    """Reorders the classes within each turn. A class's own draws stay in order."""
    next_draw = np.empty(n_classes, np.int64)
    for first in range(0, len(draws), _TURN):
        dealt = draws[first : first + _TURN].copy()
        for i in range(len(dealt) - 1, -1, -1):
            next_draw[dealt[i, 0]] = dealt[i, 1]
        for i in range(len(dealt)):
            taken = permute(draw(key, start + first), len(dealt), i, False)
            chosen = dealt[taken, 0]
            draws[first + i, 0], draws[first + i, 1] = chosen, next_draw[chosen]
            draws[first + i, 2], draws[first + i, 3] = dealt[taken, 2], dealt[taken, 3]
            next_draw[chosen] += 1


@kernel
def _walk(key: np.uint64, offsets: Array, draws: Array, places: Array) -> None:
    """A class that is used up begins another lap, in another order."""
    for i in range(len(draws)):
        chosen = draws[i, 0]
        count = draws[i, 1]
        size = offsets[chosen + 1] - offsets[chosen]
        lap_start = count - count % size
        lap_key = draw(draw(key, chosen), lap_start)
        low, high = max(draws[i, 2], lap_start), min(draws[i, 3], lap_start + size)
        place = low - lap_start + permute(draw(lap_key, low), high - low, count - low, False)
        places[i] = offsets[chosen] + _in_shuffled_blocks(draw(lap_key, -2), size, place)


@kernel
def _in_shuffled_blocks(key: np.uint64, size: int, place: int) -> int:
    n_blocks = (size + _BLOCK - 1) // _BLOCK
    # The last block may be short, and everything after its slot moves up to close the gap.
    gap = n_blocks * _BLOCK - size
    if place >= (permute(key, n_blocks, n_blocks - 1, True) + 1) * _BLOCK - gap:
        place += gap
    return permute(key, n_blocks, place // _BLOCK, False) * _BLOCK + place % _BLOCK
