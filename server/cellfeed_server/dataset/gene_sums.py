"""Sums packed rows by group and gene, unpacking one row at a time.

Each lane takes a stretch of the genes in every row. So all write to one table, whose size does not depend on their
number, and each gene's values are added in the cells' order.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from cellfeed_proto.moments import Moments
from cellfeed_proto.native import Array, kernel, ptr
from cellfeed_proto.rowcodec.decoder import LOOKED_UP, scale_row
from cellfeed_server.dataset.builds import BUILDS
from cellfeed_server.dataset.dataset import JoinedLayer
from cellfeed_server.dataset.lanes import LANES, RowRoom, row_edges, row_room, run_lanes, unpack_row
from cellfeed_server.dataset.work import Work
from cellfeed_server.store import packing
from cellfeed_server.store.records import Records

_MOMENTS = 4  # The number of values; the first of them; and the sum and the squares about that one.


class ValueSteps(NamedTuple):
    """What is done to each value before it is added, in this order."""

    target_sum: float = 0.0  # 0 for none.
    log1p: bool = False
    expm1: bool = False
    ceilings: Array = np.empty(0)  # By group and gene, flat. Empty for none.


class GeneSums:
    def __init__(
        self, layer: JoinedLayer, cut: Array | None, shape: tuple[int, int], moments: bool, work: Work
    ) -> None:
        """`shape` is the numbers of groups and of genes, and `cut` is from `Axis.cut`."""
        self._dtype, self._width = layer.dtype, len(layer.axis.stored)
        self._cut = np.empty(0, np.int32) if cut is None else np.ascontiguousarray(cut, np.int32)
        depth = _MOMENTS if moments else 1
        with BUILDS.turn(f"summing {shape[1]:,} genes in {shape[0]:,} groups", 8 * depth * shape[0] * shape[1], work):
            self.table = np.full((*shape, depth), 0.0)

    def add(self, pieces: Iterable[tuple[Records, Array]], steps: ValueSteps) -> None:
        """Each piece is some rows and their int64 groups. For a `target_sum`, the rows have their totals."""
        rooms = [(row_room(self._width, self._dtype), np.empty(self._width + LOOKED_UP)) for _ in range(LANES)]
        ceilings, stretches = np.array(steps.ceilings), list[int]()

        def prepared() -> Iterator[tuple[Records, Array, Array, Array]]:
            for records, groups in pieces:
                stretches.extend([] if stretches else self._even_stretches(records))
                yield records, row_edges(records), groups, _factors(records, steps.target_sum)

        def visit(lane: int, piece: tuple[Records, Array, Array, Array]) -> bool:
            how = (steps.log1p, steps.expm1, ceilings, self._cut)
            return _add_rows(*piece[1:], *how, *stretches[lane : lane + 2], *rooms[lane], self.table)

        run_lanes(prepared(), visit)

    def _even_stretches(self, sample: Records) -> list[int]:
        """The first column of each lane, and the width, so that the lanes have about as many entries each."""
        columns = np.sort(np.append(packing.unpack(sample, self._width, self._dtype)[1], 0))
        return [*columns[len(columns) * np.arange(LANES) // LANES].tolist(), self._width]

    def moments(self, groups: slice | int) -> Moments:
        """Of the stored values, which leave out the zeros."""
        n, shift, first, second = np.moveaxis(self.table[groups], -1, 0)
        with np.errstate(invalid="ignore"):
            divisor = np.maximum(n, 1)
            return Moments(n, shift + first / divisor, np.maximum(second - first**2 / divisor, 0))


def _factors(records: Records, target_sum: float) -> Array:
    if not target_sum:
        return np.ones(len(records.offsets) - 1)
    assert records.totals is not None
    with np.errstate(all="ignore"):
        return np.where(records.totals <= 0, 0.0, target_sum / records.totals)


@kernel
def _add_rows(
    edges: Array, groups: Array, factors: Array, log1p: bool, expm1: bool, ceilings: Array, cut: Array,
    low: int, high: int, room: RowRoom, spare: Array, table: Array,
) -> bool:  # fmt: skip
    """Adds the columns from `low` to `high`. False if a row is malformed."""
    n_genes, depth = table.shape[1:]
    looked_up, values, places = ptr(spare, 0), ptr(spare, LOOKED_UP), ptr(cut, 0)
    for row in range(len(groups)):
        n = unpack_row(edges[row], edges[row + 1], room)
        if n < 0:
            return False
        first = np.searchsorted(room.columns[:n], low)
        n = np.searchsorted(room.columns[:n], high) - first
        genes, stored = ptr(room.columns, first), ptr(room.values, first)
        if len(cut):
            kept = 0
            for i in range(n):
                genes[kept], stored[kept] = places[genes[i]], stored[i]
                kept += genes[kept] >= 0
            n = kept
        for i in range(n):
            values[i] = stored[i]
        if log1p or factors[row] != 1:
            scale_row(values, n, factors[row], log1p, looked_up)
        if expm1:
            for i in range(n):
                values[i] = np.expm1(values[i])
        if len(ceilings):
            own = ptr(ceilings, groups[row] * n_genes)
            for i in range(n):
                values[i] = min(values[i], own[genes[i]])
        sums = ptr(table, groups[row] * n_genes * depth)
        if depth == 1:
            for i in range(n):
                sums[genes[i]] += values[i]
            continue
        for i in range(n):
            gene = ptr(sums, _MOMENTS * genes[i])
            if gene[0] == 0:
                gene[1] = values[i]  # Sums are about it, so that a large mean does not swamp a small variance.
            offset = values[i] - gene[1]
            gene[0] += 1
            gene[2] += offset
            gene[3] += offset * offset
    return True
