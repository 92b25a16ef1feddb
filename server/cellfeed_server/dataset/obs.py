"""A dataset's table of cells: whole columns of labels or numbers, and free text a stretch at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from cellfeed_proto.errors import Error, nearest, short
from cellfeed_proto.findings import CELLS, Finding, Subject
from cellfeed_server.arrow import as_text
from cellfeed_server.builds import BUILDS
from cellfeed_server.catalog.opening import Member
from cellfeed_server.config.settings import DatasetConfig
from cellfeed_server.dataset import columns
from cellfeed_server.dataset.ahead import in_order
from cellfeed_server.dataset.columns import JoinedColumn, Piece
from cellfeed_server.dataset.joins import JoinColumn, ObsFile
from cellfeed_server.dataset.remembered_results import RememberedResults
from cellfeed_server.dataset.row_sums import RowSums
from cellfeed_server.memo import SharedResults
from cellfeed_server.sources.base import offsets_of
from cellfeed_server.sources.findings import Findings
from cellfeed_server.work import Work

NAME, SOURCE, TOTAL, DETECTED = BUILT_IN = ("feed_name", "feed_source", "feed_total", "feed_detected")
_PIECE = 1 << 20  # Cells read at a time. Each read of a categorical column also reads its categories.
_PROBED_CELLS = 4_096
_COLUMN_BYTES, _UNIQUE_TEXT_BYTES, _CODE_BYTES = 16, 200, 4  # For each cell, at the peak of a build.


@dataclass(eq=False)
class TextForm:
    """How the sources store a column."""

    free: bool  # Some store it as strings, not as labels or numbers.
    nullable: bool = False
    has_numbers: bool = False
    categorical: tuple[Member, ...] = ()
    nbytes: int = 0


@dataclass(eq=False)
class Categoricals:
    """A column of free text, in the sources that store it as codes. They may have as many categories as cells."""

    arrays: dict[Member, pa.DictionaryArray]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())


class ObsTable:
    """`layer`, wherever it is taken, is the matrix that totals come from."""

    def __init__(
        self, members: list[Member], config: DatasetConfig, findings: Findings, results: SharedResults,
        row_sums: Callable[[str, Work], RowSums], remembered: RememberedResults | None,
    ) -> None:  # fmt: skip
        self._remembered = remembered
        self._members, self._findings, self._results, self._row_sums = members, findings, results, row_sums
        self._starts = offsets_of(np.array([member.n_cells for member in members]))
        self._n_cells = int(self._starts[-1])
        stored = dict.fromkeys(column for member in members for column in member.source.obs.columns)
        for hidden in (column for column in stored if column in BUILT_IN):
            cause = f"the stored column {hidden!r} is hidden by cellfeed's own"
            findings.add(Finding("read_as", cause, "to serve it, use the option rename", Subject("column", hidden)))
        self._unique = {name: name == NAME for name in BUILT_IN}
        self.annotations: dict[str, ObsFile] = {}
        self.names = [column for column in stored if column not in BUILT_IN]
        for entry in config.obs_file:
            on = None if entry.on == NAME else JoinColumn(entry.on, self._join_labels(entry.on))
            table = ObsFile(entry.path, config.obs_key, members, {*self.names, *BUILT_IN}, on)
            self.annotations.update(dict.fromkeys(table.columns, table))
            self.names += table.columns
            for finding in table.findings:
                findings.add(finding)

    def _join_labels(self, name: str) -> JoinedColumn:
        """The column that a table is joined on. If no source has it, no cell has a row."""
        if name == SOURCE or name in self.names:
            return self.labels(name, None, Work())
        cause = f"no source has the column {name!r} to join on"
        self._findings.add(Finding("unused_option", cause, nearest(name, self.names), CELLS))
        return columns.join(name, [self._n_cells])

    def add_tables(self, tables: dict[str, ObsFile]) -> None:
        """Columns of tables that are joined already."""
        self.annotations.update(tables)
        self.names += tables
        for table in dict.fromkeys(tables.values()):
            for finding in table.findings:
                self._findings.add(finding)

    def require(self, name: str) -> None:
        if name not in BUILT_IN and name not in self.names:
            raise Error(f"there is no column {short(name)}; {nearest(name, [*self.names, *BUILT_IN])}")

    def column(self, name: str, layer: str | None, work: Work) -> JoinedColumn:
        self.require(name)
        work.check()
        if name in (TOTAL, DETECTED):
            if layer is None:
                raise Error(f"{name} is computed from a matrix; give a layer")
            sums = self._row_sums(layer, work)
            return sums.total if name == TOTAL else sums.detected
        return self._results.get(("column", name), partial(self._recall_or_join, name, work), work)

    def labels(self, name: str, layer: str | None, work: Work) -> JoinedColumn:
        """The column with each distinct number as a label."""
        column = self.column(name, layer, work)

        def build() -> JoinedColumn:
            with BUILDS.turn(f"making labels of {name!r}", _COLUMN_BYTES * self._n_cells, work):
                return column.as_labels()

        key = ("labels", name, layer if name in (TOTAL, DETECTED) else None)
        return column if column.labels is not None else self._results.get(key, build, work)

    def _recall_or_join(self, name: str, work: Work) -> JoinedColumn:
        if self._remembered is None or name in BUILT_IN or name in self.annotations:
            return self._join(name, work)
        return self._remembered.column(name, partial(self._join, name, work))

    def _join(self, name: str, work: Work) -> JoinedColumn:
        size = (_UNIQUE_TEXT_BYTES if self._looks_unique(name) else _COLUMN_BYTES) * self._n_cells
        with BUILDS.turn(f"reading the column {name!r}", size, work):
            return self._sources() if name == SOURCE else columns.join(name, self._pieces(name, work))

    def _pieces(self, name: str, work: Work) -> Iterator[Piece]:
        def read(member: Member, first: int, start: int) -> Piece:
            stop = min(start + _PIECE, member.n_cells)
            if name in self.annotations:
                return self.annotations[name].read(name, first + start, first + stop)
            if name == NAME:
                values = member.column(None, start, stop)
                return values._replace(array=as_text(values.array))
            return member.column(name, start, stop) if name in member.source.obs.columns else stop - start

        def steps() -> Iterator[tuple[bool, Callable[[], Piece]]]:
            for member, first in zip(self._members, self._starts.tolist(), strict=False):
                for start in range(0, max(member.n_cells, 1), _PIECE):
                    work.advance(first + start, self._n_cells)
                    yield member.source.remote and name not in self.annotations, partial(read, member, first, start)

        return in_order(steps())

    def _sources(self) -> JoinedColumn:
        ids = [member.id for member in self._members]
        order = {source: code for code, source in enumerate(sorted(ids))}
        codes = np.array([order[source] for source in ids], columns.code_type(len(ids)))
        return JoinedColumn(np.repeat(codes, np.diff(self._starts)), pa.array(list(order), pa.large_string()))

    def text_form(self, name: str, work: Work) -> TextForm:
        self.require(name)
        if name in BUILT_IN:
            return TextForm(free=name == NAME)
        return self._results.get(("text form", name), partial(self._find_form, name, work), work)

    def _find_form(self, name: str, work: Work) -> TextForm:
        form, categorical = TextForm(free=False), []
        for done, member in enumerate(self._members):
            work.advance(done, len(self._members))
            if name not in member.source.obs.columns:
                form.nullable = True
                continue
            stored = member.column(name, 0, 0)
            kind, plain = stored.array.type, _is_text(stored.array.type)
            if pa.types.is_dictionary(kind):
                kind = kind.value_type
                categorical.append(member)
            form.free |= plain
            form.has_numbers |= columns.is_number(kind)
            # Every column of a SOMA table may hold nulls.
            form.nullable |= not plain or stored.nullable or member.source.format == "soma"
        form.categorical = tuple(categorical)
        return form

    def categoricals(self, name: str, work: Work) -> Categoricals:
        """Whoever reads a text for long keeps this, so that it is read once."""

        def read(member: Member) -> pa.DictionaryArray:
            work.check()
            array = member.column(name, 0, member.n_cells).array
            return pa.DictionaryArray.from_arrays(array.indices, as_text(array.dictionary), safe=False)

        def build() -> Categoricals:
            members = self.text_form(name, work).categorical
            with BUILDS.turn(f"reading the column {name!r}", _CODE_BYTES * sum(m.n_cells for m in members), work):
                return Categoricals({member: read(member) for member in members})

        return self._results.get(("categoricals", name), build, work)

    def unique_text(self, name: str, work: Work) -> Callable[[slice], pa.Array] | None:
        """A reader of stretches of the column, if it is nothing but text and most cells have their own.

        As labels, such a column would take some 200 bytes a cell.
        """
        self.require(name)
        if not self._looks_unique(name):
            return None
        if (table := self.annotations.get(name)) is not None:
            return lambda rows: as_text(table.read(name, rows.start, rows.stop).array)
        if self.text_form(name, work).has_numbers:
            return None
        return partial(self._texts, name, self.categoricals(name, work))

    def _looks_unique(self, name: str) -> bool:
        """Judged on the first cells of the largest source that has the column. No value depends on the answer."""
        if name not in self._unique:
            if name in self.annotations:
                probe = self.annotations[name].head(name, _PROBED_CELLS)
            else:
                holders = (member for member in self._members if name in member.source.obs.columns)
                largest = max(holders, key=lambda member: member.n_cells)
                probe = largest.column(name, 0, min(largest.n_cells, _PROBED_CELLS)).array
            self._unique[name] = _is_text(probe.type) and 2 * len(probe.unique().drop_null()) > len(probe)
        return self._unique[name]

    def _texts(self, name: str, categoricals: Categoricals, rows: slice) -> pa.Array:
        cuts = np.clip(self._starts, rows.start, rows.stop)
        parts = []
        for number in np.flatnonzero(np.diff(cuts)):
            start, stop = (cuts[number : number + 2] - self._starts[number]).tolist()
            parts.append(member_texts(self._members[number], name, categoricals, start, stop))
        return parts[0] if len(parts) == 1 else pa.concat_arrays(parts)


def member_texts(member: Member, name: str, categoricals: Categoricals, start: int, stop: int) -> pa.Array:
    """Part of one source's column, as text."""
    if member in categoricals.arrays:
        return as_text(categoricals.arrays[member][start:stop])
    if name != NAME and name not in member.source.obs.columns:
        return pa.nulls(stop - start, pa.large_string())
    return as_text(member.column(None if name == NAME else name, start, stop).array)


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string())
