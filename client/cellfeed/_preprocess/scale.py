"""Normalising and taking logs, in one pass."""

from dataclasses import dataclass

import numpy as np

from cellfeed import _checks as check
from cellfeed._stream.sparse import Csr
from cellfeed_proto.errors import Error
from cellfeed_proto.native import Array, as_element, kernel, ptr

_TABLE = 16  # Counts below this are nearly all of them, and are looked up.


@dataclass(frozen=True)
class Normalize:
    """Scales each cell so that all of its source's genes sum to `target_sum`, whatever `genes=` keeps.

    A cell whose total is zero or negative comes out empty. A NaN makes all of its cell's values NaN.
    """

    target_sum: float = 1e4

    def __post_init__(self) -> None:
        check.settle(self, target_sum=check.number("target_sum", self.target_sum, 0))
        if not self.target_sum:
            raise Error("target_sum=0 would empty every cell; give a positive number")


@dataclass(frozen=True)
class Log1p:
    """The natural log of one plus each value. As in NumPy, -1 gives -inf and anything lower gives NaN."""


def scale(matrix: Csr, totals: Array | None, target_sum: float | None, log: bool, double: bool) -> Csr:
    """Works in place where it can. Sums are in float64 whatever the values' type."""
    values = matrix.values
    if values.dtype.kind != "f" or (double and values.dtype != np.float64):
        values = values.astype(np.float64)
    factors = np.ones(len(matrix.indptr) - 1)
    if target_sum is not None and totals is not None:
        with np.errstate(all="ignore"):
            factors = np.where(totals <= 0, 0.0, target_sum / totals)
    matrix = matrix._replace(values=values)
    return matrix.without_zeros() if _scale(matrix.indptr, values, factors, log) else matrix


@kernel
def _scale(indptr: Array, data: Array, factors: Array, log: bool) -> bool:
    """True if any value became zero."""
    table, codes = np.empty(_TABLE, data.dtype), np.empty(1024, np.uint8)
    zeros = False
    for row in range(len(factors)):
        n, factor, values = indptr[row + 1] - indptr[row], factors[row], ptr(data, indptr[row])
        if not log:
            for i in range(n):
                values[i] = values[i] * factor
        elif n < 2 * _TABLE:
            for i in range(n):
                values[i] = np.log1p(values[i] * factor)
        else:
            for count in range(1, _TABLE):
                table[count] = np.log1p(count * factor)
            for start in range(0, n, len(codes)):
                part, size, code = ptr(values, start), min(len(codes), n - start), ptr(codes, 0)
                # Finding the small counts is a loop of its own, so that it runs in vector registers.
                for i in range(size):
                    inside = (part[i] >= as_element(1, part)) & (part[i] < as_element(_TABLE, part))
                    small = np.int32(part[i] if inside else as_element(0, part))
                    code[i] = np.uint8(small if as_element(small, part) == part[i] else np.int32(0))
                for i in range(size):
                    part[i] = ptr(table, 0)[code[i]] if code[i] else np.log1p(part[i] * factor)
        for i in range(n):
            zeros |= values[i] == as_element(0, values)
    return zeros
