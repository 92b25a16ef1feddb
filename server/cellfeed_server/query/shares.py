"""`share(...)` in a filter: the part of each cell's total that lies in the genes that match some patterns."""

import fnmatch
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from cellfeed_proto.ensembl import respelled
from cellfeed_proto.errors import Error, some
from cellfeed_proto.findings import CELLS, Finding
from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array, kernel, ptr
from cellfeed_server.builds import BUILDS
from cellfeed_server.dataset.columns import JoinedColumn
from cellfeed_server.dataset.dataset import Dataset, JoinedLayer
from cellfeed_server.dataset.scan import LANES, RowRoom, row_edges, row_room, run_lanes, unpack_row
from cellfeed_server.store.records import Records
from cellfeed_server.work import Work

_WILDCARDS = frozenset("*?[")


class Share:
    """Making one only matches the patterns, so that a mistake is refused before any row is read."""

    def __init__(self, dataset: Dataset, layer: str | None, patterns: Sequence[str], work: Work) -> None:
        if layer is None:
            raise Error("share(...) is computed from a matrix; give a layer")
        self._dataset, self._layer, self._work = dataset, dataset.layer(layer), work
        self._wanted, unmatched = _match(self._layer, patterns, work)
        self.findings = [found for pattern in unmatched if (found := self._about_unmatched(pattern))]
        if not self._wanted.any():
            raise Error(str(self.findings[0]))
        axis, name = self._layer.axis, self._layer.name
        with_any = {mark for mark, genes in axis.lists.items() if (axis.held_by(genes) & self._wanted).any()}
        measures = (name in member.views and member.views[name].genes.digest in with_any for member in dataset.members)
        self._lacking = [number for number, found in enumerate(measures) if not found]

    def _about_unmatched(self, pattern: str) -> Finding | None:
        """A pattern for another species' spelling of genes that are matched already is as it should be."""
        names = self._layer.axis.stored.to_pylist()
        cause = f"no gene of layer {self._layer.name!r} matches {pattern!r}"
        in_other_case = [i for i, name in enumerate(names) if fnmatch.fnmatchcase(name.lower(), pattern.lower())]
        if not in_other_case:
            remedy = f"use * and ? as in a shell; its genes are named like {some(names[:3])}"
            return Finding("unmatched_pattern", cause, remedy, CELLS)
        if missed := [names[i] for i in in_other_case if not self._wanted[i]]:
            return Finding("unknown_pattern", cause, f"patterns heed case, and it has {some(missed[:3])}", CELLS)
        return None

    def column(self) -> JoinedColumn:
        """It is shared by all filters whose patterns match the same genes."""
        return self._dataset.results.get(("share", self._layer.name, digest(self._wanted)), self._scan, self._work)

    def _scan(self) -> JoinedColumn:
        dataset, layer, work = self._dataset, self._layer, self._work
        # The scan may take hours, so the turn lasts only until the column's memory is taken.
        with BUILDS.turn("taking each cell's share", 8 * dataset.n_cells, work):
            shares = np.full(dataset.n_cells, np.nan)
        rooms = [row_room(len(self._wanted), layer.dtype) for _ in range(LANES)]

        def pieces() -> Iterator[tuple[Records, Array, Array]]:
            done = 0
            for records in dataset.store.scan(dataset.matrix_track(layer.name), None, work.stop, with_totals=True):
                start, done = done, done + len(records.offsets) - 1
                yield records, row_edges(records), shares[start:done]
                work.advance(done, dataset.n_cells)

        def visit(lane: int, piece: tuple[Records, Array, Array]) -> bool:
            records, edges, out = piece
            start, stop = len(out) * lane // LANES, len(out) * (lane + 1) // LANES
            return _take_shares(edges, records.totals, start, stop, self._wanted, rooms[lane], out)

        run_lanes(pieces(), visit)
        for number in self._lacking:
            shares[dataset.starts[number] : dataset.starts[number + 1]] = np.nan
        return JoinedColumn(shares)


def _match(layer: JoinedLayer, patterns: Sequence[str], work: Work) -> tuple[Array, list[str]]:
    """A mask over the stored genes, and the patterns that match none. A gene's own name always matches it."""
    names = layer.axis.stored.to_pylist()
    known, matched, unmatched = set(names), set[str](), []
    for pattern in respelled(pa.array(patterns, pa.large_string()), layer.axis.stored).to_pylist():
        work.check()
        found = fnmatch.filter(names, pattern) if _WILDCARDS.intersection(pattern) else []
        found += [pattern] * (pattern in known)
        matched.update(found)
        unmatched += [] if found else [pattern]
    return np.array([name in matched for name in names], np.bool_), unmatched


@kernel
def _take_shares(edges: Array, totals: Array, start: int, stop: int, wanted: Array, room: RowRoom, out: Array) -> bool:
    """For the rows from `start` to `stop`. False if one is malformed."""
    columns, values, is_wanted = ptr(room.columns, 0), ptr(room.values, 0), ptr(wanted.view(np.uint8), 0)
    for row in range(start, stop):
        n, part = unpack_row(edges[row], edges[row + 1], room), 0.0
        if n < 0:
            return False
        for i in range(n):
            if is_wanted[columns[i]]:
                part += values[i]
        out[row] = part / totals[row] if totals[row] > 0 else np.nan
    return True
