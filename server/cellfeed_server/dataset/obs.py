"""A dataset's table of cells: whole columns of labels or numbers, and free text a stretch at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from cellfeed_proto.errors import Error, nearest, short
from cellfeed_proto.findings import Subject
from cellfeed_server.arrow import as_text, is_number
from cellfeed_server.builds import BUILDS
from cellfeed_server.dataset import columns
from cellfeed_server.dataset.annotations import Annotations
from cellfeed_server.dataset.columns import JoinedColumn, Piece
from cellfeed_server.dataset.members import Member
from cellfeed_server.dataset.scan import Reducer, ScannedRows, scan
from cellfeed_server.memo import Learnt, Memo
from cellfeed_server.sources.base import offsets_of
from cellfeed_server.sources.findings import recalled, recorded
from cellfeed_server.store import packing
from cellfeed_server.store.store import Store
from cellfeed_server.store.track import Track
from cellfeed_server.work import Work, in_order, slabs

NAME, SOURCE, TOTAL, DETECTED = BUILT_IN = ("feed_name", "feed_source", "feed_total", "feed_detected")
_PIECE = 1 << 20  # Cells read at a time. Each read of a categorical column also reads its categories.
_PROBED_CELLS = 4_096
_COLUMN_BYTES, _UNIQUE_TEXT_BYTES, _CODE_BYTES = 16, 200, 4  # For each cell, at the peak of a build.
_ROW_SUM_BYTES = 17
LearntOf = Callable[[str], Learnt | None]  # Where something of that name is kept on disk, if it is.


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


@dataclass(eq=False)
class RowSums:
    """Cells whose source lacks the matrix are missing."""

    total: JoinedColumn
    detected: JoinedColumn

    @property
    def nbytes(self) -> int:
        return self.total.nbytes + self.detected.nbytes


class ObsTable:
    """The members' columns, and those of the tables that are joined to them. It reads a column when it is asked for."""

    def __init__(self, members: list[Member], tables: Sequence[Annotations], results: Memo, learnt: LearntOf) -> None:
        self._members = members
        self._results = results
        self._learnt = learnt
        self._starts = offsets_of(np.array([member.n_cells for member in members]))
        self._n_cells = int(self._starts[-1])
        self.annotations = {column: table for table in tables for column in table.data}
        stored = dict.fromkeys(column for member in members for column in member.columns)
        self.names = [*(column for column in stored if column not in BUILT_IN), *self.annotations]

    def require(self, name: str) -> None:
        if name not in BUILT_IN and name not in self.names:
            raise Error(f"there is no column {short(name)}; {nearest(name, [*self.names, *BUILT_IN])}")

    def column(self, name: str, work: Work) -> JoinedColumn:
        """Any but the two that are computed from a matrix."""
        self.require(name)
        work.check()
        if name in (TOTAL, DETECTED):
            raise Error(f"{name} is computed from a matrix; give a layer")
        return self._results.get(("column", name), partial(self._recall_or_join, name, work), work)

    def _recall_or_join(self, name: str, work: Work) -> JoinedColumn:
        """It is remembered with the findings that reading it gave its sources."""
        is_stored = name not in BUILT_IN and name not in self.annotations
        if not is_stored or (learnt := self._learnt(f"column {name}")) is None:
            return self._join(name, work)
        if (found := learnt.recall()) is not None:
            (facts, findings), arrays = found
            for number, finding in findings:
                self._members[number].findings.add(recalled(finding))
            return JoinedColumn.from_parts(facts, arrays)
        column = self._join(name, work)
        findings = [
            (number, recorded(finding))
            for number, member in enumerate(self._members)
            for finding in member.findings
            if member.as_served(finding.subject) == Subject("column", name)
        ]
        facts, arrays = column.parts()
        learnt.keep([facts, findings], arrays)
        return column

    def _join(self, name: str, work: Work) -> JoinedColumn:
        size = (_UNIQUE_TEXT_BYTES if self.looks_unique(name, work) else _COLUMN_BYTES) * self._n_cells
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
            return member.column(name, start, stop) if name in member.columns else stop - start

        def steps() -> Iterator[tuple[bool, Callable[[], Piece]]]:
            for member, first in zip(self._members, self._starts.tolist(), strict=False):
                for start in range(0, max(member.n_cells, 1), _PIECE):
                    work.advance(first + start, self._n_cells)
                    yield bool(member.host) and name not in self.annotations, partial(read, member, first, start)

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
            if name not in member.columns:
                form.nullable = True
                continue
            stored = member.column(name, 0, 0)
            kind, plain = stored.array.type, _is_text(stored.array.type)
            if pa.types.is_dictionary(kind):
                kind = kind.value_type
                categorical.append(member)
            form.free |= plain
            form.has_numbers |= is_number(kind)
            # Every column of a SOMA table may hold nulls.
            form.nullable |= not plain or stored.nullable or member.facts.format == "soma"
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
        if not self.looks_unique(name, work):
            return None
        if (table := self.annotations.get(name)) is not None:
            return lambda rows: as_text(table.read(name, rows.start, rows.stop).array)
        if self.text_form(name, work).has_numbers:
            return None
        return partial(self._texts, name, self.categoricals(name, work))

    def looks_unique(self, name: str, work: Work) -> bool:
        """Judged on the first cells of the largest source that has the column. No value depends on the answer."""

        def judge() -> bool:
            if name in self.annotations:
                probe = self.annotations[name].head(name, _PROBED_CELLS)
            else:
                holders = (member for member in self._members if name in member.columns)
                largest = max(holders, key=lambda member: member.n_cells)
                probe = largest.column(name, 0, min(largest.n_cells, _PROBED_CELLS)).array
            return _is_text(probe.type) and 2 * len(probe.unique().drop_null()) > len(probe)

        return name == NAME if name in BUILT_IN else self._results.fact(("unique", name), judge, work)

    def _texts(self, name: str, categoricals: Categoricals, rows: slice) -> pa.Array:
        cuts = np.clip(self._starts, rows.start, rows.stop)
        parts = []
        for number in np.flatnonzero(np.diff(cuts)):
            start, stop = (cuts[number : number + 2] - self._starts[number]).tolist()
            parts.append(member_texts(self._members[number], name, categoricals, start, stop))
        return parts[0] if len(parts) == 1 else pa.concat_arrays(parts)


def row_sums(store: Store, track: Track, work: Work) -> RowSums:
    """Each cell's total and number of detected genes."""
    # The scan may take hours, within the budget, so the turn lasts only until the columns' memory is taken.
    with BUILDS.turn("summing each cell's row", _ROW_SUM_BYTES * track.n_rows, work):
        totals = np.full(track.n_rows, np.nan)
        detected = np.full(track.n_rows, 0, np.int64)
        lacking = np.repeat([segment.read is None for segment in track.segments], np.diff(track.segment_starts))

    def take(worker: int, piece: ScannedRows) -> bool:
        totals[piece.rows] = piece.records.totals
        detected[piece.rows] = packing.detected(piece.records)
        return True

    rows = (slab.start + np.flatnonzero(~lacking[slab]) for slab in slabs(track.n_rows))
    scan(store, track, rows, int(np.count_nonzero(~lacking)), Reducer(take), work)
    return RowSums(JoinedColumn(totals), JoinedColumn(detected, mask=lacking if lacking.any() else None))


def member_texts(member: Member, name: str, categoricals: Categoricals, start: int, stop: int) -> pa.Array:
    """Part of one source's column, as text."""
    if member in categoricals.arrays:
        return as_text(categoricals.arrays[member][start:stop])
    if name != NAME and name not in member.columns:
        return pa.nulls(stop - start, pa.large_string())
    return as_text(member.column(None if name == NAME else name, start, stop).array)


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string())
