"""Normalising and taking logs, which are done in one pass."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from cellfeed import _checks as check
from cellfeed._arrays import Csr
from cellfeed._steps import TOTALS, Recipe, Step
from cellfeed_proto.errors import Error
from cellfeed_proto.native import Array, kernel, ptr
from cellfeed_proto.rowcodec.decoder import LOOKED_UP, Scaling, scale_row
from cellfeed_proto.scales import LINEAR


@dataclass(frozen=True)
class Normalize(Step):
    """Scales each cell so that all of its source's genes sum to `target_sum`, whatever `genes=` keeps.

    With `over="genes"`, the streamed genes sum to it.

    A cell whose total is zero or negative comes out empty. A NaN makes all of its cell's values NaN.
    """

    target_sum: float = 1e4
    over: Literal["source", "genes"] = "source"

    stage = 1
    fit_scales = LINEAR

    def __post_init__(self) -> None:
        check.settle(self, target_sum=check.number("target_sum", self.target_sum, 0))
        check.choice("over", self.over, ("source", "genes"))
        if not self.target_sum:
            raise Error("target_sum=0 would empty every cell; give a positive number")

    def add_to(self, recipe: Recipe) -> None:
        recipe.target_sum = self.target_sum
        recipe.total_of_genes = self.over == "genes"
        if not recipe.total_of_genes:
            recipe.fields.append(TOTALS)


@dataclass(frozen=True)
class Log1p(Step):
    """The natural log of one plus each value. As in NumPy, -1 gives -inf and anything lower gives NaN."""

    stage = 2
    fit_scales = LINEAR

    def add_to(self, recipe: Recipe) -> None:
        recipe.log = True


def factors_for(n_rows: int, totals: Array | None, target_sum: float | None, log: bool) -> Scaling:
    if target_sum is None or totals is None:
        return Scaling(np.ones(n_rows), log)
    with np.errstate(all="ignore"):
        return Scaling(np.where(totals <= 0, 0.0, target_sum / totals.astype(np.float64, copy=False)), log)


def totals_of(matrix: Csr) -> Array:
    totals = np.empty(len(matrix.indptr) - 1)
    _sum_rows(matrix.indptr, matrix.values, totals)
    return totals


@kernel
def _sum_rows(indptr: Array, values: Array, totals: Array) -> None:
    for row in range(len(totals)):
        total = 0.0
        for i in range(indptr[row], indptr[row + 1]):
            total += values[i]
        totals[row] = total


def scale(matrix: Csr, by: Scaling, double: bool) -> Csr:
    """Works in place where it can."""
    if matrix.values.dtype.kind != "f" or (double and matrix.values.dtype != np.float64):
        matrix = matrix._replace(values=matrix.values.astype(np.float64))
    return matrix.without_zeros() if _scale(matrix.indptr, matrix.values, *by) else matrix


@kernel
def _scale(indptr: Array, data: Array, factors: Array, log: bool) -> bool:
    table = np.empty(LOOKED_UP, data.dtype)
    zeros = False
    for row in range(len(factors)):
        zeros |= scale_row(ptr(data, indptr[row]), indptr[row + 1] - indptr[row], factors[row], log, ptr(table, 0))
    return zeros
