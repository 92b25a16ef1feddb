"""Chunks that were lost or never written. HDF5 and Zarr both read one as a fill value, with no error.

HDF5 stores every chunk that was written to, so there an absent one is a gap. Zarr's writers leave out any chunk that is
all fill value, so there it takes more proof: an array's structure, or what lies beside the chunk.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from cellfeed_proto.errors import DataError
from cellfeed_proto.findings import CELLS, MATRIX, Finding, Subject
from cellfeed_proto.native import Array
from cellfeed_server.sources import empty_runs
from cellfeed_server.sources.base import runs
from cellfeed_server.sources.empty_runs import Rows, beside, lost_among, runs_of, spills, stands_out, unwritten
from cellfeed_server.sources.findings import Findings
from cellfeed_server.sources.formats.anndata.tree import AbsentChunks, Gap, Node

_REMEDY = "the data was not written or copied to its end, so write or copy it again"
_REACH = 128  # Rows that are looked at on each side of a gap.
_LEAST_REACH = 32
_LARGEST_DECODED = 256 << 20  # A larger chunk is not read for evidence, and is taken to be filled.
_TALL_CHUNK = 8  # Lower ones are often absent by chance.
# Zarr's own smallest choice. Smaller chunks were shaped by hand, and so may follow blocks of true zeros.
_ARBITRARY_CHUNK = 1 << 15
_WIDENED_GAPS = 16
_MOST_LISTED_ENTRIES = 1 << 24
# These stand for whichever column of the table a finding is about.
OBS = Subject("column")
VAR = Subject("var")
_CHOOSING_GENES = ("feature_types", "feature_type", "genome")  # Columns of var that decide which genes are served.


def check_distinct(node: Node, empty_is_right: bool = False) -> None:
    """For names and categories, of which no two are the fill value."""
    gaps = node.gaps()
    absent = sum(gap.stop - gap.start for gap in gaps)
    if absent > 1 or (absent and not empty_is_right and node.values(gaps[0].start, gaps[0].stop)[0].as_py() == ""):
        raise _lost(node, gaps[0])


def check_sparse(group: Node, shape: tuple[int, int], by_cell: bool, findings: Findings, subject: Subject) -> None:
    """For a matrix of cells by genes whose offsets rise. It is CSR if `by_cell`, else CSC."""
    indptr = group["indptr"]
    indices = group["indices"]
    data = group["data"]
    width = shape[1] if by_cell else shape[0]
    _check_offsets(indptr, indices, width)
    for node, entries in ((indices, list(_lost_indices(indptr, indices, width))), (data, _lost_values(data))):
        if not entries:
            continue
        if by_cell:
            cells = _rows_holding(indptr, entries)
        elif node is data and sum(stop - start for start, stop in entries) <= _MOST_LISTED_ENTRIES:
            cells = _listed_in(indices, entries)
        else:
            cells = [(0, shape[0])]
        findings.add(_finding(node, subject, cells))


def check_dense(node: Node, findings: Findings, subject: Subject, by_cell: bool = True) -> None:
    """For an array whose first axis is the cells if `by_cell`, else its second."""
    if node.dtype.kind in "biuf" and (absent := node.absent()) is not None:
        array = _Holed(node, absent, by_cell)
        if cells := array.lost_cells() if node.drops_filled_chunks else array.unwritten_cells():
            findings.add(_finding(node, subject, cells))


def lost_in_column(node: Node, is_codes: bool = False) -> list[Rows]:
    """The rows of a column that would read as a value that they were never given."""
    absent = node.absent()
    if absent is None or node.dtype.names or absent.fill != absent.fill or (is_codes and absent.fill == -1):
        return []  # NaN and -1 say that the value is missing, which is true.
    column = _Holed(node, absent)
    if not node.drops_filled_chunks:
        return column.unwritten_cells()
    gaps = column.empty_cells()
    return lost_among(gaps, lambda number: column.lost_among_varied(gaps[number]))


class ColumnChecks:
    """For one table, which is OBS, VAR or an obsm. The column None is the names of its rows."""

    def __init__(self, findings: Findings, table: Subject) -> None:
        self._findings = findings
        self._table = table
        self._looked_at: set[str | None] = set()

    def add(self, column: str | None, code: str, fault: str, remedy: str = "") -> None:
        self._add(column, Finding(code, f"{self._name(column)} {fault}", remedy))

    def look_for_gaps(self, column: str | None, node: Node, is_codes: bool = False) -> None:
        """Once for each column. `node` is an array, or a group of values and their mask."""
        if column in self._looked_at:
            return
        parts = [node["values"], node["mask"]] if node.is_group else [node]
        if rows := [run for part in parts for run in lost_in_column(part, is_codes)]:
            if self._table == VAR:
                self.add(column, "unwritten_data", "is missing chunks", "write or copy it again")
            else:
                self._add(column, unwritten(f"{self._name(column)} is missing chunks", self._table, rows))
        self._looked_at.add(column)

    def _name(self, column: str | None) -> str:
        if self._table == OBS:
            return "the index of its cells" if column is None else f"its column {column!r}"
        table = "its genes" if self._table == VAR else f"its obsm {self._table.name!r}"
        return f"the index of {table}" if column is None else f"the column {column!r} of {table}"

    def _add(self, column: str | None, finding: Finding) -> None:
        if self._table not in (OBS, VAR):
            subjects = [self._table]
        elif column is None:
            subjects = [CELLS if self._table == OBS else MATRIX]
        else:
            subjects = [self._table._replace(name=column)]
            if self._table == VAR and column in _CHOOSING_GENES:
                subjects.append(MATRIX)
        for subject in subjects:
            self._findings.add(replace(finding, subject=subject))


class _Holed:
    """An array with absent chunks, seen as cells by genes. A column has one gene, and further axes are folded in."""

    def __init__(self, node: Node, absent: AbsentChunks, by_cell: bool = True) -> None:
        self._node = node
        self._fill = absent.fill
        self._by_cell = by_cell
        self._decodable = math.prod(absent.chunk) * node.dtype.itemsize <= _LARGEST_DECODED
        order = slice(None, None, 1 if by_cell else -1)
        self._n_cells, self._n_genes = (*node.shape, 1)[:2][order]
        self._height, self._width = (*absent.chunk, 1)[:2][order]
        folded = absent.marks.reshape(*(*absent.marks.shape, 1)[:2], -1)
        marks = np.asarray(folded.all(axis=2) if node.drops_filled_chunks else folded.any(axis=2))
        self._marks: Any = marks if by_cell else marks.T  # Bands of cells by strips of genes.

    def _cells(self, bands: Array) -> list[Rows]:
        return runs_of(bands, self._height, self._n_cells)

    def empty_cells(self) -> list[Rows]:
        return self._cells(self._marks.all(axis=1))

    def _filled(self, cells: slice, genes: slice) -> Any:
        """Whether each entry differs from the fill value."""
        shape = cells.stop - cells.start, genes.stop - genes.start
        if not self._decodable:
            return np.ones(shape, np.bool_)
        index = (cells, genes) if self._by_cell else (genes, cells)
        values = self._node.part(index[: len(self._node.shape)])
        filled = values == values if self._fill != self._fill else values != self._fill
        return (filled if self._by_cell else filled.T).reshape(*shape, -1).any(axis=2)

    def unwritten_cells(self) -> list[Rows]:
        """A write may have stopped inside a chunk, so each gap takes in the empty cells that touch it."""
        gaps = self._cells(self._marks.any(axis=1))
        return [*map(self._widened, gaps[:_WIDENED_GAPS]), *gaps[_WIDENED_GAPS:]]

    def _widened(self, gap: Rows) -> Rows:
        def empty(cells: slice) -> Array:
            return ~self._filled(cells, slice(0, self._n_genes)).any(axis=1)

        start, stop = gap
        for _ in range(0, self._height, _REACH):
            sides = beside((start, stop), self._n_cells, min(self._height, _REACH), empty)
            counts = [empty_runs.leading(side) for side in sides]
            if not any(counts):
                break
            start -= counts[0] if start > 0 else 0
            stop += counts[-1] if stop < self._n_cells else 0
        return start, stop

    def lost_cells(self) -> list[Rows]:
        """Those in absent chunks that cannot be true zeros."""
        whole = self.empty_cells()
        lost = lost_among(whole, lambda number: self._stands_out(whole[number], self._marks.all(axis=1), None))
        if self._height * self._width < _ARBITRARY_CHUNK:
            return lost
        in_part = self._marks & ~self._marks.all(axis=1, keepdims=True)
        holes = [(gap, strip) for strip, marks in enumerate(in_part.T) for gap in self._cells(marks)]
        return lost + lost_among([gap for gap, _ in holes], lambda number: self._hole_is_lost(*holes[number]))

    def _stands_out(self, gap: Rows, absent_bands: Array, strip: int | None) -> bool:
        """Judged on the genes of one strip of chunks, or for None on all."""
        first = 0 if strip is None else strip * self._width
        last = self._n_genes if strip is None else min(first + self._width, self._n_genes)

        def empty(cells: slice) -> Array:
            entries = self._filled(cells, slice(first, last)).sum(axis=1)
            if self._height >= _TALL_CHUNK:  # Another loss nearby says nothing of how common empty cells are.
                entries = entries[~absent_bands[np.arange(cells.start, cells.stop) // self._height]]
            return empty_runs.nearly_empty(entries, last - first)

        reach = min(max(self._height, _LEAST_REACH), _REACH)
        return stands_out(beside(gap, self._n_cells, reach, empty), gap[1] - gap[0])

    def _hole_is_lost(self, gap: Rows, strip: int) -> bool:
        """For chunks that hold some of their cells' genes. Genes that a batch did not measure spill sideways."""
        one_band = len(self._marks) == 1
        if not one_band and not self._stands_out(gap, self._marks[:, strip], strip):
            return False
        strips = self._marks[gap[0] // self._height : -(-gap[1] // self._height)].all(axis=0)
        genes = next(run for run in runs_of(strips, self._width, self._n_genes) if run[1] > strip * self._width)
        cells = slice(gap[0], min(gap[1], gap[0] + 8 * _REACH))
        sides = beside(genes, self._n_genes, _REACH, lambda some: ~self._filled(cells, some).any(axis=0))
        return stands_out(sides, genes[1] - genes[0]) if one_band else not any(map(spills, sides))

    def lost_among_varied(self, gap: Rows) -> bool:
        """For a column. Sorted labels and equal batches do give runs that end where a chunk does."""
        windows = beside(gap, self._n_cells, _REACH, lambda cells: self._node.part((cells,)))
        if not all(4 * (values[1:] != values[:-1]).sum() > len(values) for values in windows):
            return False
        sides = [values == self._fill for values in windows]
        return (len(sides) == 2 or any(map(np.any, sides))) and stands_out(sides, gap[1] - gap[0])

    def lost_among_entries(self, gap: Rows) -> bool:
        """For a sparse matrix's values. Few such matrices store zeros, so this one must be seen to."""
        sides = beside(gap, self._n_cells, _REACH, lambda some: ~self._filled(some, slice(0, 1))[:, 0])
        return not any(map(np.any, sides)) or stands_out(sides, gap[1] - gap[0])


def _lost_values(data: Node) -> list[Rows]:
    if (absent := data.absent()) is None:
        return []
    values = _Holed(data, absent)
    if not data.drops_filled_chunks:
        return values.unwritten_cells()
    gaps = [] if np.nan_to_num(absent.fill) else values.empty_cells()
    return lost_among(gaps, lambda number: values.lost_among_entries(gaps[number]))


def _check_offsets(indptr: Node, indices: Node, width: int) -> None:
    """Offsets that read as the fill value give the entries of all their rows to one row, where indices then repeat."""
    for gap in indptr.gaps():
        for row in (gap.start - 1, gap.stop - 1):
            if 0 <= row < indptr.shape[0] - 1:
                start, stop = indptr.stored().slice(row, row + 2).tolist()
                if stop - start > width or len(np.unique(indices.stored().slice(start, stop))) < stop - start:
                    raise _lost(indptr, gap)


def _lost_indices(indptr: Node, indices: Node, width: int) -> Iterator[Rows]:
    """Absent indices can be right only if each of them begins a row."""
    absent = indices.absent() if width > 1 else None
    if absent is None:
        return
    edges = np.unique(indptr.stored().slice(0, indptr.shape[0])).astype(np.int64)
    array = _Holed(indices, absent)
    lost = [gap for gap in array.empty_cells() if np.diff(edges.searchsorted(gap)) < gap[1] - gap[0]]
    yield from array.unwritten_cells() if lost and not indices.drops_filled_chunks else lost


def _rows_holding(indptr: Node, entries: list[Rows]) -> list[Rows]:
    offsets = indptr.stored().slice(0, indptr.shape[0]).astype(np.int64)
    edges = np.array(entries)
    firsts = offsets.searchsorted(edges[:, 0], "right") - 1
    ends = offsets.searchsorted(edges[:, 1])
    return list(zip(firsts.tolist(), ends.tolist(), strict=True))


def _listed_in(indices: Node, entries: list[Rows]) -> list[Rows]:
    listed = indices.stored().read(*np.array(empty_runs.merged(entries), np.int64).T)
    starts, stops = runs(np.unique(listed))
    return list(zip(starts.tolist(), stops.tolist(), strict=True))


def _finding(node: Node, subject: Subject, cells: list[Rows]) -> Finding:
    return unwritten(f"{node.path.lstrip('/')} is missing chunks", subject, cells)


def _lost(node: Node, gap: Gap) -> DataError:
    where = f"its chunk {gap.chunk} (entries {gap.start:,} to {gap.stop - 1:,})"
    return DataError(f"{node.path.lstrip('/')} is missing {where}; {_REMEDY}")
