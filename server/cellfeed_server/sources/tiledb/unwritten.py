"""Finds the cells that a TileDB array was never written for. It reads them as zeros, or as its fill value."""

from collections.abc import Iterable

import numpy as np

from cellfeed_proto.errors import some
from cellfeed_proto.findings import Finding, Subject
from cellfeed_server.sources.findings import Findings

Rows = tuple[int, int]  # From one row to before another.
Box = tuple[Rows, Rows]  # Rows and columns.

# A sparse array keeps no trace of a cell whose values are all zero. Up to so many in a row are taken to be such cells.
FEW_EMPTY_CELLS = 16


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


def merged(runs: Iterable[Rows]) -> list[Rows]:
    found: list[Rows] = []
    for start, stop in sorted(runs):
        if found and start <= found[-1][1]:
            found[-1] = (found[-1][0], max(stop, found[-1][1]))
        else:
            found.append((start, stop))
    return found


def note_unwritten(findings: Findings, subject: Subject, runs: list[Rows], sparse: bool) -> None:
    if not runs:
        return
    count, where = sum(stop - start for start, stop in runs), some((f"{a}-{b - 1}" for a, b in runs), 3)
    state, reading = ("has no entries", "zeros") if sparse else ("was not written in full", "its fill value")
    cause = f"its {subject.kind} {subject.name!r} {state} for {count:,} cells (rows {where}), which read as {reading}"
    remedy = "if they were added without it, write it for them or leave them out of the selection"
    findings.add(Finding("unwritten_data", cause, remedy, subject, rows=tuple(runs)))
