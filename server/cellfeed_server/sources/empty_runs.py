"""Tells data that was lost or never written from data that is truly empty, by what lies beside it.

A loss begins and ends where a chunk or a write does, in the middle of filled cells. True zeros take no notice of
storage: they carry on past its edges, or are common beside them.
"""

from collections.abc import Callable, Iterable

import numpy as np

from cellfeed_proto.errors import some
from cellfeed_proto.findings import Finding, Subject
from cellfeed_proto.native import Array

Rows = tuple[int, int]  # From one row to before another.

_CHANCE_OF_A_LOSS = 1e-8  # An empty run that is less likely than this is no accident.
_CHANCE_OF_A_SPILL = 0.01
_LONGEST_WEIGHED = 4096
_MOST_JUDGED = 16
_MOST_RANGES = 10_000  # In a finding.
_REMEDY = "write or copy it again, or leave those cells out of the selection"


def beside(run: Rows, length: int, reach: int, is_empty: Callable[[slice], Array]) -> list[Array]:
    """For each side that a run has, whether each of the next few rows is empty, from the nearest outwards."""
    start, stop = run
    sides = []
    if start > 0:
        sides.append(is_empty(slice(max(start - reach, 0), start))[::-1])
    if stop < length:
        sides.append(is_empty(slice(stop, min(stop + reach, length))))
    return sides


def leading(side: Array) -> int:
    """The number of empty rows before the first filled one."""
    return int(np.argmin(np.append(side, False)))


def spills(side: Array) -> bool:
    """Whether an empty run carries on into this side, for longer than the rest of the side would explain."""
    count = leading(side)
    share = side[count:].mean() if count < len(side) else 0.0
    return bool(share**count < _CHANCE_OF_A_SPILL)


def mostly_empty(sides: list[Array]) -> bool:
    return any(2 * side.sum() > len(side) for side in sides)


def stands_out(sides: list[Array], length: int) -> bool:
    """Whether an empty run of this length has sharp edges, and is too long to be chance."""
    if not sides or mostly_empty(sides) or any(map(spills, sides)):
        return False
    seen = np.concatenate(sides)
    steps = np.arange(min(length, _LONGEST_WEIGHED))
    # Laplace's rule of succession, for each row of the run in turn.
    return bool(np.prod((seen.sum() + 1 + steps) / (len(seen) + 2 + steps)) < _CHANCE_OF_A_LOSS)


def nearly_empty(entries: Array, width: int) -> Array:
    """For rows with so many entries. Droplets that are sorted by depth have only a few before they have none."""
    return entries <= min(width // 100, 20)


def lost_among(suspects: list[Rows], is_lost: Callable[[int], bool]) -> list[Rows]:
    """`is_lost` takes a suspect's number. Only the longest are judged, and the others go with most of those."""
    order = sorted(range(len(suspects)), key=lambda number: suspects[number][0] - suspects[number][1])
    lost = [number for number in order[:_MOST_JUDGED] if is_lost(number)]
    if 2 * len(lost) > _MOST_JUDGED:
        lost += order[_MOST_JUDGED:]
    return [suspects[number] for number in lost]


def runs_of(marked: Array, height: int = 1, length: int | None = None) -> list[Rows]:
    """The runs of rows that are marked, where each mark stands for `height` rows of `length` in all."""
    edges = np.flatnonzero(np.diff(marked, prepend=False, append=False)) * height
    return [(start, stop) for start, stop in edges.clip(0, length).reshape(-1, 2).tolist()]


def merged(runs: Iterable[Rows]) -> list[Rows]:
    found: list[Rows] = []
    for start, stop in sorted(runs):
        if found and start <= found[-1][1]:
            found[-1] = (found[-1][0], max(stop, found[-1][1]))
        else:
            found.append((start, stop))
    return found


def bounded(runs: list[Rows]) -> tuple[Rows, ...]:
    """Ascending runs, or one that spans them if they are too many for a finding."""
    return tuple(runs) if len(runs) <= _MOST_RANGES else ((runs[0][0], runs[-1][1]),)


def unwritten(fault: str, subject: Subject, runs: Iterable[Rows]) -> Finding:
    """The finding for some cells. `fault` reads on with "for 12 cells"."""
    rows = merged(runs)
    count = sum(stop - start for start, stop in rows)
    where = some((f"{a}-{b - 1}" for a, b in rows), 3)
    return Finding(
        "unwritten_data", f"{fault} for {count:,} cells (rows {where})", _REMEDY, subject, rows=bounded(rows)
    )
