"""Tells counts from normalised values and logs, by a few cells' non-zero values.

Fractions alone prove nothing, since correcting for ambient RNA or sharing out reads leaves them in counts.
"""

from typing import NamedTuple

import numpy as np

from cellfeed_proto.native import Array
from cellfeed_proto.scales import COUNTS, FRACTIONS, LOGS, NORMALISED, SIGNED, UNKNOWN

_WHOLE_SHARE = 0.5  # Of the values above 1, for counts of which some were shared out.
_FEWEST_CELLS = 4
_EQUAL_SUMS = 1e-3  # Their range over their mean.
LARGEST_LOG = 20  # Even log2 of a million stays below it.
_BASES = (np.e, 2.0, 10.0)
_LARGEST_MULTIPLE, _TOLERANCE, _FEWEST_MULTIPLES = 12, 0.03, 8


class Judgement(NamedTuple):
    kind: str | None  # One of `scales`; None if it would take whole cells to tell.
    base: float = 0.0  # Of logs, if that is known.
    total: float = 0.0  # What each cell was normalised to, if that is a power of ten.


def judge_values(values: Array) -> str | None:
    """What finite values show in any order, or None if that takes whole cells."""
    if not len(values):
        return UNKNOWN
    if values.min() < 0:
        return SIGNED
    # The log2 of one plus a count of one is whole too.
    is_whole = values == np.floor(values)
    larger = values > 1
    return COUNTS if is_whole.all() or (larger.any() and is_whole[larger].mean() >= _WHOLE_SHARE) else None


def judge_rows(cells: list[Array]) -> Judgement:
    cells = [cell[np.isfinite(cell)].astype(np.float64) for cell in cells]
    cells = [cell for cell in cells if len(cell)]
    if (kind := judge_values(np.concatenate([np.empty(0), *cells]))) is not None:
        return Judgement(kind)
    if _have_one_sum(cells):
        return Judgement(NORMALISED, total=_round_total(cells))
    if max(cell.max() for cell in cells) < LARGEST_LOG:
        undone = {base: [base**cell - 1 for cell in cells] for base in _BASES}
        for base, linear in undone.items():
            if _are_multiples(linear) or _have_one_sum(linear):
                return Judgement(LOGS, base, _round_total(linear))
        # Logs of corrected counts, less a few genes.
        if any(_are_more_alike(_sums(linear), _sums(cells)) for linear in undone.values()):
            return Judgement(LOGS)
    # Normalised, and then cut to some genes.
    depths = _sums(cells) / [cell.min() for cell in cells]
    return Judgement(NORMALISED if _are_multiples(cells) and _are_more_alike(_sums(cells), depths) else FRACTIONS)


def _round_total(cells: list[Array]) -> float:
    """Other totals are each file's median depth, and differ a little by nature."""
    power = 10.0 ** round(np.log10(_sums(cells).mean()))
    return power if np.allclose(_sums(cells), power, rtol=0.01) else 0.0


def _sums(cells: list[Array]) -> Array:
    return np.array([cell.sum() for cell in cells])


def _spread(sums: Array) -> float:
    return float(np.ptp(sums) / sums.mean())


def _have_one_sum(cells: list[Array]) -> bool:
    """Equal cells have equal sums on any scale."""
    distinct = {cell.tobytes() for cell in cells}
    return len(distinct) >= _FEWEST_CELLS and _spread(_sums(cells)) < _EQUAL_SUMS


def _are_more_alike(sums: Array, others: Array) -> bool:
    return len(sums) >= 2 * _FEWEST_CELLS and _spread(sums) < _spread(others) / 4


def _are_multiples(cells: list[Array]) -> bool:
    """Whether each cell's values are whole multiples of its least, as counts stay when a cell is scaled."""
    ratios = np.concatenate([np.unique(cell) / cell.min() for cell in cells])
    ratios = ratios[(ratios > 1 + _TOLERANCE) & (ratios < _LARGEST_MULTIPLE)]
    fitting = int(np.count_nonzero(abs(ratios - np.rint(ratios)) < _TOLERANCE))
    return fitting >= max(_FEWEST_MULTIPLES, 0.8 * len(ratios))
