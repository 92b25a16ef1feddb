"""Finds the cells that a TileDB array was never written for. It reads them as zeros, or as its fill value."""

from collections.abc import Iterable

import numpy as np

from cellfeed_proto.findings import Subject
from cellfeed_proto.native import Array
from cellfeed_server.sources.base import Matrix
from cellfeed_server.sources.empty_runs import Rows, beside, lost_among, merged, mostly_empty, nearly_empty, unwritten
from cellfeed_server.sources.findings import Findings

Box = tuple[Rows, Rows]  # Rows and columns.

# A sparse array keeps no trace of a cell whose values are all zero. Up to so many in a row are taken to be such cells.
FEW_EMPTY_CELLS = 16
_REACH = 32  # Rows that are looked at on each side of a gap.


def gaps(boxes: Iterable[Box], shape: tuple[int, int]) -> list[Rows]:
    """The runs of rows that the boxes do not cover from the first column to the last."""
    corners = np.array(list(boxes), np.int64).reshape(-1, 2, 2)
    rows, columns = (np.unique([0, size, *corners[:, axis].clip(0, size).ravel()]) for axis, size in enumerate(shape))
    covered = np.zeros((len(rows) - 1, len(columns) - 1), np.bool_)
    for row_range, column_range in corners:
        down, across = rows.searchsorted(row_range.clip(0, shape[0])), columns.searchsorted(column_range)
        covered[down[0] : down[1], across[0] : across[1]] = True
    lacking = np.flatnonzero(~covered.all(axis=1))
    return merged(zip(rows[lacking].tolist(), rows[lacking + 1].tolist(), strict=True))


def long_gaps(written: Iterable[Rows], n_rows: int) -> list[Rows]:
    """The runs of rows that a sparse array has no entries for, if they are too long to be empty cells."""
    found = gaps([(rows, (0, 1)) for rows in written], (n_rows, 1))
    return [(start, stop) for start, stop in found if stop - start > FEW_EMPTY_CELLS]


def among_filled_cells(matrix: Matrix, runs: list[Rows]) -> list[Rows]:
    """Those runs of a sparse array that are not among raw droplets, where long runs of empty cells are ordinary."""

    def empty(rows: slice) -> Array:
        return nearly_empty(np.diff(matrix.read(np.arange(rows.start, rows.stop)).indptr), matrix.shape[1])

    def is_lost(number: int) -> bool:
        sides = beside(runs[number], matrix.shape[0], _REACH, empty)
        return not mostly_empty(sides)

    return lost_among(runs, is_lost)


def note_unwritten(findings: Findings, subject: Subject, runs: list[Rows], sparse: bool) -> None:
    if runs:
        state = "has no entries" if sparse else "was not written in full"
        findings.add(unwritten(f"its {subject.kind} {subject.name!r} {state}", subject, runs))
