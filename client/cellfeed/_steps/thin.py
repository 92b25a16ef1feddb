"""Binomial thinning: the same cells, as if sequenced less deeply."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from cellfeed import _checks as check
from cellfeed._arrays import Csr
from cellfeed._steps import TOTALS, Recipe, Step
from cellfeed_proto.errors import Error
from cellfeed_proto.keyed import draw, uniform
from cellfeed_proto.native import Array, kernel, ptr
from cellfeed_proto.scales import COUNTS

_GENES, _OTHER_GENES = 4, 5  # Which of a cell's draws. GeneTokens and Mask have those before.
_MOST_COUNT = 2.0**53
_TOSSED = 64  # Up to this count, a coin for each is quicker than halving.


@dataclass(frozen=True)
class Thin(Step):
    """`Thin(fraction=0.5)` keeps about half of the counts. `Thin(total=1000)` thins deeper cells to about 1,000.

    The total is over all of the source's genes, whatever `genes=` keeps. A cell with no more than that stays whole.
    Values that are not counts are refused.
    """

    fraction: float | None = None
    total: float | None = None

    stage = 0
    fit_scales = (COUNTS,)

    def __post_init__(self) -> None:
        if (self.fraction is None) == (self.total is None):
            raise Error("Thin takes either fraction= or total=; give one of them")
        check.settle(
            self,
            fraction=None if self.fraction is None else check.share("fraction", self.fraction),
            total=None if self.total is None else check.number("total", self.total, 0),
        )
        if not (self.fraction or self.total):
            raise Error("thinning to 0 would empty every cell; give a positive number")

    def add_to(self, recipe: Recipe) -> None:
        recipe.thin = partial(_thinned, self)
        recipe.is_random = True
        if self.total is not None:
            recipe.fields.append(TOTALS)

    def for_inference(self) -> None:
        return None


def _thinned(step: Thin, matrix: Csr, totals: Array | None, keys: Array) -> tuple[Csr, Array]:
    """In place. Also gives the cells' new totals.

    The genes that `genes=` left out are thinned as one count, since a sum of binomials with one chance is binomial.
    """
    totals = np.zeros(len(keys)) if totals is None else totals.astype(np.float64)
    if (place := _first_non_count(matrix.values)) >= 0:
        raise Error(f"Thin needs counts, and X holds {matrix.values[place]}; choose a layer of counts")
    if (place := _first_non_count(totals)) >= 0:
        raise Error(f"Thin needs counts, and a cell's genes sum to {totals[place]}; choose a layer of counts")
    chances = np.full(len(keys), step.fraction) if step.total is None else step.total / np.maximum(totals, step.total)
    kept = _thin(*matrix, chances, keys, totals)
    return Csr(matrix.indptr, matrix.columns[:kept], matrix.values[:kept]), totals


@kernel
def _first_non_count(values: Array) -> int:
    for i in range(len(values)):
        value = np.float64(values[i])
        if not (0 <= value <= _MOST_COUNT and value == np.floor(value)):
            return i
    return -1


@kernel
def _gamma(key: np.uint64, shape: int) -> float:
    """By Marsaglia and Tsang's method, with normal draws by Box and Muller's."""
    d = shape - 1 / 3
    counter = 0
    while True:
        normal = math.sqrt(-2 * math.log(1 - uniform(key, counter))) * math.cos(math.tau * uniform(key, counter + 1))
        v = (1 + normal / math.sqrt(9 * d)) ** 3
        if v > 0 and math.log(1 - uniform(key, counter + 2)) < normal * normal / 2 + d * (1 - v + math.log(v)):
            return d * v
        counter += 3


@kernel
def _binomial(key: np.uint64, n: int, chance: float) -> int:
    """How many of n uniform draws are below `chance`. Their median has a beta distribution, and settles half."""
    kept = 0
    counter = _TOSSED
    while n > _TOSSED:
        half = (n + 1) // 2
        lower = _gamma(draw(key, counter), half)
        upper = _gamma(draw(key, counter + 1), n + 1 - half)
        median = lower / (lower + upper)
        counter = counter + 2
        if median < chance:
            kept = kept + half
            n = n - half
            chance = (chance - median) / (1 - median)
        else:
            n = half - 1
            chance = chance / median
    for i in range(n):
        kept += uniform(key, i) < chance
    return kept


@kernel
def _thin(indptr: Array, all_columns: Array, all_values: Array, chances: Array, keys: Array, totals: Array) -> int:
    columns = ptr(all_columns, 0)
    values = ptr(all_values, 0)
    kept = 0
    stop = 0
    for row in range(len(keys)):
        start = stop
        stop = indptr[row + 1]
        key = draw(keys[row], _GENES)
        others = np.int64(totals[row])
        total = 0
        for i in range(start, stop):
            count = np.int64(values[i])
            left = _binomial(draw(key, columns[i]), count, chances[row])
            columns[kept] = columns[i]
            values[kept] = left
            kept = kept + (left > 0)
            others = others - count
            total = total + left
        indptr[row + 1] = kept
        totals[row] = total + _binomial(draw(keys[row], _OTHER_GENES), max(others, 0), chances[row])
    return kept
