"""Finds the cells that were added to a SOMA experiment without one of its arrays."""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from cellfeed_server.sources.tiledb.tiled import Ids, Snapshot
from cellfeed_server.sources.tiledb.unwritten import FEW_EMPTY_CELLS, Rows, gaps, long_gaps, merged

_MOST_APPENDS = 32  # Each that is looked into costs two openings of obs and a read.
_PROBES = 8


class SomaGaps:
    """`last_id_at` gives the highest id that obs had at a time. Only bounds and a few rows of an array are read."""

    def __init__(self, obs: Snapshot[Any], cells: Ids, last_id_at: Callable[[int], int]) -> None:
        self._cells, self._last_id_at = cells, cache(last_id_at)
        self._writes = obs.writes() if obs.handle.index_column_names[0] == "soma_joinid" else []

    def of(self, array: Snapshot[Any], columns: Ids) -> list[Rows]:
        n_cells = self._cells.length
        bounds = array.read(lambda handle: handle.non_empty_domain()) if array.writes() else None
        if bounds is None:
            return [(0, n_cells)] if n_cells and columns.length else []
        written = self._cells.between(*bounds[0])
        if not array.handle.is_sparse:
            return gaps([(written, columns.between(*bounds[1]))], (n_cells, columns.length))
        suspects = [*self._appended_without(array), *self._probes()]
        return merged([*long_gaps([written], n_cells), *(rows for rows in suspects if self._is_empty(array, rows))])

    def _appended_without(self, array: Snapshot[Any]) -> list[Rows]:
        """The rows of each write to obs that no write to the array followed before the next."""
        times, own = sorted({last for _, last in self._writes}), sorted(last for _, last in array.writes())
        followed = [bisect_left(own, time) for time in times] + [len(own)]
        alone = [i for i in range(len(times)) if followed[i] == followed[i + 1]] if len(times) > 1 else []
        found = []
        for i in alone[:: max(1, -(-len(alone) // _MOST_APPENDS))]:
            first = self._last_id_at(times[i - 1]) + 1 if i else self._cells.first
            found.append(self._cells.between(first, self._last_id_at(times[i])))
        return [(start, stop) for start, stop in found if start < stop]

    def _probes(self) -> list[Rows]:
        """Consolidation hides which rows were added together, so some runs spread over the store stand in for them."""
        length = FEW_EMPTY_CELLS + 1
        if all(first == last for first, last in self._writes) or self._cells.length < length:
            return []
        starts = np.unique(np.linspace(0, self._cells.length - length, _PROBES + 2).astype(np.int64)[1:-1])
        return [(start, start + length) for start in starts.tolist()]

    def _is_empty(self, array: Snapshot[Any], rows: Rows) -> bool:
        def empty(start: int, stop: int) -> bool:
            wanted = (slice(*self._cells.span(start, stop)),)
            return array.read(lambda handle: not any(map(len, handle.read(wanted).tables())))

        # Rows that were written mostly show it in the first, which is far cheaper to read than all.
        return empty(rows[0], rows[0] + 1) and empty(*rows)
