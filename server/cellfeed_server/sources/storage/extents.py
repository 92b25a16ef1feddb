"""Parts of a file, held in memory, that kernels read as they would read the file."""

import numpy as np

from cellfeed_proto.native import Array, address
from cellfeed_server.sources.base import offsets_of

Ranges = tuple[Array, Array]  # Starts and stops.


def union(starts: Array, stops: Array) -> Ranges:
    """The same bytes, as ascending ranges of which no two touch."""
    kept = np.flatnonzero(stops > starts)
    order = kept[np.argsort(starts[kept], kind="stable")]
    starts, reach = starts[order], np.maximum.accumulate(stops[order])
    apart = np.flatnonzero(starts[1:] > reach[:-1])
    return np.concatenate((starts[:1], starts[apart + 1])), np.concatenate((reach[apart], reach[-1:]))


class Extents:
    """`data` holds the ranges of a `union` end to end."""

    def __init__(self, starts: Array, stops: Array, data: Array) -> None:
        self._starts, self._stops, self._places, self.data = starts, stops, offsets_of(stops - starts)[:-1], data
        self._table = np.concatenate(([len(starts)], starts, stops, address(data) + self._places), dtype=np.int64)

    @property
    def descriptor(self) -> int:
        """For `posix.read_fully`, for as long as this lives. A read outside the ranges fails."""
        return -address(self._table)

    def find(self, start: int, stop: int) -> Array | None:
        number = int(self._starts.searchsorted(start, "right")) - 1
        if number < 0 or stop > self._stops[number]:
            return None
        place = self._places[number] + start - self._starts[number]
        return self.data[place : place + stop - start]
