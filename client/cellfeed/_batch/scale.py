"""Normalising and taking logs, in one pass."""

import numpy as np

from cellfeed._batch.sparse import Csr
from cellfeed_proto.native import Array, kernel, ptr
from cellfeed_proto.rowcodec.scaling import LOOKED_UP, Scaling, scale_row


def factors_for(n_rows: int, totals: Array | None, target_sum: float | None, log: bool) -> Scaling:
    if target_sum is None or totals is None:
        return Scaling(np.ones(n_rows), log)
    with np.errstate(all="ignore"):
        return Scaling(np.where(totals <= 0, 0.0, target_sum / totals.astype(np.float64, copy=False)), log)


def scale(matrix: Csr, by: Scaling, double: bool) -> Csr:
    """Works in place where it can."""
    if matrix.values.dtype.kind != "f" or (double and matrix.values.dtype != np.float64):
        matrix = matrix._replace(values=matrix.values.astype(np.float64))
    return matrix.without_zeros() if _scale(matrix.indptr, matrix.values, *by) else matrix


@kernel
def _scale(indptr: Array, data: Array, factors: Array, log: bool) -> bool:
    table, zeros = np.empty(LOOKED_UP, data.dtype), False
    for row in range(len(factors)):
        zeros |= scale_row(ptr(data, indptr[row]), indptr[row + 1] - indptr[row], factors[row], log, ptr(table, 0))
    return zeros
