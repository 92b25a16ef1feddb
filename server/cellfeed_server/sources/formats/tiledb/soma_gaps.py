"""Finds the cells that were added to a SOMA experiment without one of its arrays."""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from cellfeed_server.sources.base import Matrix
from cellfeed_server.sources.empty_runs import Rows, merged
from cellfeed_server.sources.formats.tiledb.tiled import Ids, Snapshot
from cellfeed_server.sources.formats.tiledb.unwritten import FEW_EMPTY_CELLS, among_filled_cells, gaps, long_gaps

_MOST_APPENDS = 32  # Each that is looked into costs two openings of obs and a read.
_PROBES = 8


class SomaGaps:
    """`last_id_at` gives the highest id that obs had at a time. Only bounds and a few rows of an array are read."""

    def __init__(self, obs: Snapshot[Any], cells: Ids, last_id_at: Callable[[int], int]) -> None:
        self._cells, self._last_id_at = cells, cache(last_id_at)
        self._writes = obs.writes() if obs.handle.index_column_names[0] == "soma_joinid" else []

    def of(self, array: Snapshot[Any], columns: Ids, layer: Matrix | None, is_whole: Callable[[], bool]) -> list[Rows]:
        """`layer` is None for an obsm. `is_whole` says that a sparse array's writer is known to have finished."""
        n_cells = self._cells.length
        bounds = array.read(lambda handle: handle.non_empty_domain()) if array.writes() else None
        if bounds is None:
            return [(0, n_cells)] if n_cells and columns.length else []
        written = self._cells.between(*bounds[0])
        if not array.handle.is_sparse:
            return gaps([(written, columns.between(*bounds[1]))], (n_cells, columns.length))
        appended = [rows for rows in self._appended_without(array) if self._is_empty(array, rows)]
        probed = [self._widened(array, rows) for rows in self._probes(array) if self._is_empty(array, rows)]
        suspects = merged([*long_gaps([written], n_cells), *probed])
        if suspects and layer is not None:
            suspects = [] if is_whole() else among_filled_cells(layer, suspects)
        return merged([*appended, *suspects])

    def _widened(self, array: Snapshot[Any], rows: Rows) -> Rows:
        """The whole of the empty run that some rows lie in."""
        start, stop = rows
        later = range(stop + 1, self._cells.length + 1)
        before = bisect_left(range(start), True, key=lambda first: self._is_empty(array, (first, start)))
        after = bisect_left(later, True, key=lambda end: not self._is_empty(array, (stop, end)))
        return before, stop + after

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

    def _probes(self, array: Snapshot[Any]) -> list[Rows]:
        """Some runs spread over the store, where consolidation or an array's own writes may hide a gap."""
        length = FEW_EMPTY_CELLS + 1
        consolidated = any(first != last for first, last in self._writes)
        if not (consolidated or len(array.writes()) > len(self._writes)) or self._cells.length < length:
            return []
        starts = np.unique(np.linspace(0, self._cells.length - length, _PROBES + 2).astype(np.int64)[1:-1])
        return [(start, start + length) for start in starts.tolist()]

    def _is_empty(self, array: Snapshot[Any], rows: Rows) -> bool:
        def empty(start: int, stop: int) -> bool:
            wanted = (slice(*self._cells.span(start, stop)),)
            return array.read(lambda handle: not any(map(len, handle.read(wanted).tables())))

        # Rows that were written mostly show it in the first, which is far cheaper to read than all.
        return empty(rows[0], rows[0] + 1) and empty(*rows)
