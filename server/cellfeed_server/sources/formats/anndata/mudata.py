"""MuData over an HDF5 or Zarr tree: several AnnData whose cells are among those of one table."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cellfeed_proto.errors import DataError, nearest, some
from cellfeed_proto.findings import CELLS, Finding, Subject
from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array
from cellfeed_server.config.options import SourceOptions
from cellfeed_server.sources.base import (
    RNA,
    CsrRows,
    Layer,
    Matrix,
    MemoryTable,
    Modality,
    SourceTable,
    Stored,
    Values,
    expand_ranges,
)
from cellfeed_server.sources.empty_runs import Rows, bounded, runs_of
from cellfeed_server.sources.findings import Findings
from cellfeed_server.sources.formats.anndata.absent_chunks import OBS
from cellfeed_server.sources.formats.anndata.layout import read_anndata, read_obsm, said_log_base
from cellfeed_server.sources.formats.anndata.tables import TreeTable
from cellfeed_server.sources.formats.anndata.tree import Node, Opener, scalar
from cellfeed_server.sources.matrices.row_copy import STEP, CopiedByRow, LooseEntries

_RNA_NAME = re.compile(r"(m|sc|sn)?rna(.?seq)?|gex|(gene.?)?expression|transcriptome", re.IGNORECASE)
_STACKED_AXIS = 1
_CHECKED_NAMES = 8


class MuDataParts(NamedTuple):
    """Named as in `Source`."""

    obs: SourceTable
    layers: dict[str, Layer]
    obsm: dict[str, Stored]
    modalities: dict[str, Modality]
    main_modality: str
    reading: tuple[str, ...]
    said_log_base: float


class _Aligned(NamedTuple):
    """One modality, with a row for each of the root's cells."""

    obs: SourceTable
    layers: dict[str, Layer]
    obsm: dict[str, Stored]
    present: Array | None
    rows: Array | None  # Each cell's row in the modality, or -1. None if those are the cells' own numbers.


def is_mudata(top: Node) -> bool:
    return (group := top.get("mod")) is not None and group.is_group


def read_mudata(opener: Opener, top: Node, options: SourceOptions, findings: Findings) -> MuDataParts:
    names = _modality_names(top)
    main = _main_modality(names, options.modality)
    root = top.get("obs")
    cells = _all_cells(opener, top, names) if root is None else TreeTable(opener, root, findings, OBS)
    aligned = dict[str, _Aligned]()
    for name in names:
        own = Findings()
        try:
            aligned[name] = _aligned(opener, top, name, cells, own)
        except DataError as error:
            raise type(error)(f"modality {name!r}: {error}") from None
        own.on_new = partial(_relay, own, findings, name, name == main, options.layer, aligned[name].rows)
        own.on_new()
    # The root's obsm has a mask for each modality.
    obsm = {key: array for key, array in read_obsm(opener, top, findings).items() if key not in names}
    modalities = {}
    for name, part in aligned.items():
        obsm = {f"{name}:{key}": array for key, array in part.obsm.items()} | obsm
        if (layer := part.layers.get(options.layer or "X") or part.layers.get("X")) is not None:
            modalities[name] = Modality(layer, part.present)
        else:
            cause = f"its modality {name!r} has no X, so its cells count as absent"
            findings.add(Finding("left_out", cause, "the option layer chooses a matrix", Subject("modality", name)))
    if main not in modalities:
        raise DataError(f"its modality {main!r} has no X; choose a matrix with the option layer or modality")
    reading = ("mudata", main, *("" if part.rows is None else digest(part.rows) for part in aligned.values()))
    obs = MuDataObs(cells, aligned, main)
    logs = said_log_base(top[f"mod/{main}"])
    return MuDataParts(obs, aligned[main].layers, aligned[main].obsm | obsm, modalities, main, reading, logs)


def _modality_names(top: Node) -> list[str]:
    """In MuData's own order."""
    stored = top["mod"].names()
    names = [name for name in dict.fromkeys([*_listed(top["mod"].attr("mod-order")), *stored]) if name in stored]
    if not names:
        raise DataError("it is MuData with no modality; write it again")
    if scalar(top, "axis") == _STACKED_AXIS:
        raise DataError(
            f"it is MuData with axis 1, so its modalities ({some(names)}) share features and not cells; "
            f"give the path of each as a source, such as PATH/mod/{names[0]}"
        )
    return names


def _listed(attribute: Any) -> list[str]:
    return [attribute] if isinstance(attribute, str) else list(attribute or ())


def _main_modality(names: list[str], wanted: str | None) -> str:
    if wanted in names:
        return wanted
    if wanted is not None:
        if len(alike := [name for name in names if name.lower() == wanted.lower()]) != 1:
            raise DataError(f"it has no modality {wanted!r}; {nearest(wanted, names)}")
        return alike[0]
    alike = [name for name in names if name.lower() == RNA] or list(filter(_RNA_NAME.fullmatch, names)) or names
    if len(alike) > 1:
        raise DataError(f"none of its modalities ({some(names)}) is plainly the RNA; choose X with the option modality")
    return alike[0]


def _all_cells(opener: Opener, top: Node, names: list[str]) -> SourceTable:
    """For a file with no obs of its own: the modalities' cells, in the order in which mudata joins them."""
    tables = [TreeTable(opener, top[f"mod/{name}/obs"], Findings(), OBS) for name in names]
    own = [_names(table, 0, table.length) for table in tables]
    cells = own[0] if all(one.equals(own[0]) for one in own) else pa.concat_arrays(own).unique()
    return MemoryTable(len(cells), cells)


def _relay(own: Findings, findings: Findings, name: str, is_main: bool, layer: str | None, rows: Array | None) -> None:
    """Gives the source a modality's findings, each about what its subject is served as."""
    for finding in own:
        subject = finding.subject
        cells = _realigned_runs(finding.rows, rows)
        if finding.rows and not cells:
            continue
        subjects = [subject] if is_main or subject is None else []
        if subject is not None and subject.kind in ("column", "obsm"):
            subjects.append(subject._replace(name=f"{name}:{subject.name}"))
        elif subject is not None and (subject.kind != "layer" or subject.name in ("X", layer)):
            subjects.append(Subject("modality", name))
        for served in subjects or [None]:
            findings.add(replace(finding, cause=f"modality {name!r}: {finding.cause}", subject=served, rows=cells))


def _realigned_runs(own: tuple[Rows, ...], rows: Array | None) -> tuple[Rows, ...]:
    """The cells whose rows in a modality lie in some ascending runs."""
    if rows is None or not own:
        return own
    return bounded(runs_of(np.ravel(own).searchsorted(rows, "right") % 2 == 1))


def _aligned(opener: Opener, top: Node, name: str, cells: SourceTable, findings: Findings) -> _Aligned:
    obs, layers, obsm = read_anndata(opener, top[f"mod/{name}"].path.lstrip("/"), findings)
    rows = _mapped_rows(top.get(f"obsmap/{name}"), cells, obs)
    rows = _rows_by_name(cells, obs) if rows is None else rows
    if obs.length == cells.length and np.array_equal(rows, np.arange(cells.length)):
        return _Aligned(obs, layers, obsm, None, None)
    present = rows >= 0
    if unlisted := obs.length - int(present.sum()):
        if not present.any():
            raise DataError("none of its cells is in the file's obs, so they are not shared; serve PATH/mod/NAME")
        cause = f"{unlisted:,} of its cells are not in the file's obs, and so would be left out"
        remedy = "to serve them, call update() on the MuData and write it again, or serve PATH/mod/NAME"
        findings.add(Finding("damaged_data", cause, remedy, CELLS))
    layers = {key: Layer(RealignedMatrix(matrix, rows), var) for key, (matrix, var) in layers.items()}
    arrays: dict[str, Stored] = {}
    for key, array in obsm.items():
        if present.all() and array.shape[0] == obs.length:
            arrays[key] = RealignedArray(array, rows)
        else:
            cause = f"obsm {key!r} is left out: it lacks some of the file's cells"
            findings.add(Finding("left_out", cause, "to read it, serve PATH/mod/NAME", Subject("obsm", key)))
    return _Aligned(RealignedTable(obs, rows), layers, arrays, None if present.all() else present, rows)


def _mapped_rows(obsmap: Node | None, cells: SourceTable, own: SourceTable) -> Array | None:
    """Each cell's row in the modality, or -1. None if there is no map, or it is not true of the cells' names."""
    if obsmap is None or obsmap.shape not in ((cells.length,), (cells.length, 1)) or obsmap.dtype.kind not in "iuf":
        return None
    rows = np.nan_to_num(obsmap.stored().slice(0, cells.length)).reshape(-1).astype(np.int64) - 1
    held = np.flatnonzero(rows >= 0)
    if len(held) != own.length or rows.max(initial=-1) >= own.length or np.bincount(rows[held]).max(initial=0) > 1:
        return None
    for cell in held[:: max(1, len(held) // _CHECKED_NAMES)].tolist():
        if not _names(cells, cell, cell + 1).equals(_names(own, int(rows[cell]), int(rows[cell]) + 1)):
            return None
    return rows


def _rows_by_name(cells: SourceTable, own: SourceTable) -> Array:
    wanted = _names(cells, 0, cells.length)
    held = _names(own, 0, own.length)
    if wanted.equals(held):
        return np.arange(cells.length)
    if len(wanted.unique()) < len(wanted) or len(held.unique()) < len(held):
        raise DataError("its obsmap is missing or wrong, and cells' names repeat; write the file again with mudata")
    return pc.index_in(wanted, value_set=held).fill_null(-1).to_numpy().astype(np.int64)


def _names(table: SourceTable, start: int, stop: int) -> pa.Array:
    return table.read(None, start, stop).array.cast(pa.large_string())


class MuDataObs(SourceTable):
    """The root's columns; each modality's as NAME:COLUMN, and the main one's by their own names too; and has_NAME."""

    def __init__(self, root: SourceTable, modalities: dict[str, _Aligned], main: str) -> None:
        self.length = root.length
        self._root = root
        self._stored = {column: (root, column) for column in root.columns}
        for prefix, name in (("", main), *((f"{name}:", name) for name in modalities)):
            for column in modalities[name].obs.columns:
                self._stored.setdefault(prefix + column, (modalities[name].obs, column))
        self._present = {f"has_{name}": part.present for name, part in modalities.items()}
        self.columns = list(dict.fromkeys([*self._stored, *self._present]))

    def read(self, column: str | None, start: int, stop: int) -> Values:
        if column is None:
            return self._root.read(None, start, stop)
        if column in self._stored:
            table, stored = self._stored[column]
            return table.read(stored, start, stop)
        present = self._present[column]
        return Values(pa.array(np.ones(stop - start, np.bool_) if present is None else present[start:stop]))


# A modality's matrix, table and arrays follow, with a row for each cell of the whole MuData. In each, `rows` gives each
# of those cells its row in the modality, or -1. No row is given twice.


class RealignedMatrix(CopiedByRow):
    """Absent cells have empty rows. Neighbouring cells may lie anywhere in the modality, so it is read in one pass."""

    def __init__(self, matrix: Matrix, rows: Array) -> None:
        super().__init__((len(rows), matrix.shape[1]), matrix.dtype)
        self._matrix = matrix
        self._rows = rows
        self.stored = matrix.stored
        self.decode_bytes = matrix.decode_bytes
        self.storage = f"{matrix.storage}, realigned at first use"

    def sample(self, rows: Array) -> CsrRows:
        if not self._matrix.shape[0]:
            return self._by_row([])
        return self._matrix.sample(np.unique(rows * self._matrix.shape[0] // self.shape[0]))

    def entries(self) -> Iterator[LooseEntries]:
        cell_of = np.full(self._matrix.shape[0], -1, np.int64)
        cell_of[self._rows[self._rows >= 0]] = np.flatnonzero(self._rows >= 0)
        for rows, columns, values in _entries(self._matrix.for_paging(self.shape[1])):
            cells = cell_of[rows]
            kept = cells >= 0
            yield LooseEntries(cells[kept], columns[kept], values[kept])


def _entries(matrix: Matrix) -> Iterator[LooseEntries]:
    if isinstance(matrix, CopiedByRow):
        yield from matrix.entries()
        return
    n_rows, width = matrix.shape
    band = int(matrix.chunk_rows)
    step = max(1, STEP * n_rows // max(matrix.stored or 0, 1) // band) * band
    matrix.prepare()
    for start in range(0, n_rows, step):
        rows = np.arange(start, min(start + step, n_rows))
        indptr, columns, values = matrix.read(rows)
        # A corrupt index stays outside the matrix, and is reported when the rows are packed.
        columns = columns.astype(np.int64).clip(-1, width).astype(np.int32)
        yield LooseEntries(np.repeat(rows, np.diff(indptr)), columns, values)


class RealignedTable(SourceTable):
    """Absent cells have missing values."""

    def __init__(self, table: SourceTable, rows: Array) -> None:
        self.length = len(rows)
        self.columns = table.columns
        self._table = table
        self._rows = rows
        self._has_gaps = bool((rows < 0).any())

    def read(self, column: str | None, start: int, stop: int) -> Values:
        rows = self._rows[start:stop]
        last = int(rows.max(initial=-1)) + 1
        first = int(rows.min(initial=last, where=rows >= 0))
        array, nullable = self._table.read(column, first, last)
        return Values(array.take(pa.array(rows - first, mask=rows < 0)), nullable or self._has_gaps)


class RealignedArray(Stored):
    """Only for a modality that has every cell."""

    def __init__(self, array: Stored, rows: Array) -> None:
        self.shape = (len(rows), *array.shape[1:])
        self.dtype = array.dtype
        self._array = array
        self._rows = rows
        self.decode_bytes = array.decode_bytes

    def prepare(self) -> None:
        self._array.prepare()

    def read(self, starts: Array, stops: Array) -> Array:
        rows, places = np.unique(self._rows[expand_ranges(starts, stops)], return_inverse=True)
        return self._array.take(rows.astype(np.int64))[places]
