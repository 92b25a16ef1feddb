"""The cells that a query selects."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cellfeed_proto import limits
from cellfeed_proto.errors import Error, short, some
from cellfeed_proto.findings import CELLS, Finding
from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.builds import BUILDS
from cellfeed_server.dataset.columns import JoinedColumn
from cellfeed_server.dataset.dataset import Dataset
from cellfeed_server.dataset.obs import SOURCE
from cellfeed_server.lazy import cached_property
from cellfeed_server.query import splits
from cellfeed_server.query.filters import Columns, Comparison, Filter, Texts
from cellfeed_server.query.shares import match_share, share_column
from cellfeed_server.work import Work, slabs

_DIGEST_ROWS = 1 << 20  # Saved states hold hashes that are made of so many rows at a time.
_SAMPLED = 1 << 16  # Cells whose groups a message draws on.
_BYTES_A_CELL, _BYTES_A_LISTED_ROW = 7, 16  # At the peak of a build.


class Unsplit(NamedTuple):
    """What a selection's filter and rows leave, in all parts of its split."""

    key: str
    wanted: pb.Selection
    n_cells: int
    sources: list[int]  # The numbers of those cells' members.


@dataclass(eq=False)
class Selection:
    key: Hashable  # Equal for equal requests.
    n_cells: int  # Of the dataset.
    listed: Array | None  # In the order asked for; None for every cell.
    whole: Unsplit
    ascending: bool = True
    findings: tuple[Finding, ...] = ()

    def __len__(self) -> int:
        return self.n_cells if self.listed is None else len(self.listed)

    @property
    def nbytes(self) -> int:
        rows = 0 if self.listed is None else self.listed.nbytes * (1 if self.ascending else 2)
        return rows + self.whole.wanted.ByteSize()

    @cached_property
    def sorted(self) -> Array | None:
        rows = self.listed if self.ascending or self.listed is None else np.sort(self.listed)
        return None if len(self) == self.n_cells else rows

    def rows(self, places: slice = slice(None)) -> Array:
        """Ascending."""
        if self.sorted is None:
            return np.arange(*places.indices(self.n_cells), dtype=row_type(self.n_cells))
        return self.sorted[places]

    def places_of(self, rows: Array) -> Array:
        """Among its ascending rows, for some of them."""
        return rows if self.sorted is None else self.sorted.searchsorted(rows.astype(self.sorted.dtype, copy=False))

    def has(self, rows: Array) -> Array:
        """For any numbers."""
        if self.sorted is None:
            return (rows >= 0) & (rows < self.n_cells)
        return self.sorted[np.minimum(self.places_of(rows), len(self) - 1)] == rows

    def digest(self, keep_order: bool) -> str:
        rows = self.listed if keep_order and not self.ascending else self.sorted
        if rows is None:
            return "all"
        return digest(*(digest(rows[slab].astype("<i8")) for slab in slabs(len(rows), _DIGEST_ROWS)))


def rows_of(*selections: Selection) -> list[Array] | None:
    """The ascending rows of each, or None if one of them has every cell."""
    lists = [selection.sorted for selection in selections if selection.sorted is not None]
    return lists if len(lists) == len(selections) else None


def row_type(n_cells: int) -> type[np.signedinteger]:
    return np.int32 if n_cells < 1 << 31 else np.int64


@dataclass(frozen=True)
class Selector:
    """One caller's access to a dataset's cells. `layer` is the matrix that totals come from."""

    dataset: Dataset
    layer: str | None
    work: Work

    def column(self, name: str) -> JoinedColumn:
        return self.dataset.column(name, self.layer, self.work)

    def labels(self, name: str) -> JoinedColumn:
        return self.dataset.labels(name, self.layer, self.work)

    def label_columns(self, names: Sequence[str]) -> dict[str, JoinedColumn]:
        limits.within("the number of columns", len(names), limits.FIELDS)
        return {name: self.labels(name) for name in names}

    def select(self, wanted: pb.Selection) -> Selection:
        """Raises if no cell is selected."""
        key = ("selection", digest(wanted.SerializeToString()), self.layer)
        return self.dataset.results.get(key, lambda: self._build(key, wanted), self.work)

    def _build(self, key: Hashable, wanted: pb.Selection) -> Selection:
        n = self.dataset.n_cells
        if not n:
            raise Error("it has no cells; serve a source that has some")
        test = Filter(wanted.where) if wanted.where.strip() else None
        rows = _listed(wanted.rows, n).astype(row_type(n)) if wanted.HasField("rows") else None
        if wanted.sources:
            rows = self._in_sources(rows, wanted.sources)
        findings: list[Finding] = []
        columns = self._columns_of(test, findings) if test else {}
        parts = self._assign(wanted.split, findings) if wanted.HasField("split") else None
        size = _BYTES_A_CELL * n + (0 if rows is None else _BYTES_A_LISTED_ROW * len(rows))
        with BUILDS.turn("selecting the cells", size if wanted.ByteSize() else 0, self.work):
            comparisons: list[Comparison] = []
            if test is not None:
                rows, comparisons = self._filtered(rows, test, columns, findings)
            whole = self._unsplit(wanted, rows)
            if parts is not None:
                rows = self._in_part(rows, wanted.split, parts)
            ascending = rows is None or all((np.diff(rows[s.start : s.stop + 1]) > 0).all() for s in slabs(len(rows)))
        for comparison in comparisons:
            self.work.check()
            findings += comparison.findings()
        return Selection(key, n, rows, whole, ascending, tuple(findings))

    def _columns_of(self, test: Filter, findings: list[Finding]) -> Columns:
        """It adds to `findings`."""
        columns = {name: self._compared(name) for name in test.columns}
        shares = {name: match_share(self.dataset, self.layer, own, self.work) for name, own in test.shares.items()}
        findings += (finding for share in shares.values() for finding in share.findings)
        return columns | {name: share_column(self.dataset, share, self.work) for name, share in shares.items()}

    def _assign(self, split: pb.Split, findings: list[Finding]) -> splits.Assignment:
        """It adds to `findings`."""
        if not split.by_cell.strip():
            return splits.assign(self.dataset, split, None, self.layer, self.work)
        try:
            alone = self.select(pb.Selection(where=split.by_cell))
        except Error as error:
            raise type(error)(f"by_cell: {error}") from None
        findings += (finding for finding in alone.findings if finding.code != "dropped_source")
        return splits.assign(self.dataset, split, alone.rows, self.layer, self.work)

    def _in_sources(self, rows: Array | None, ids: Sequence[str]) -> Array | None:
        chosen = np.zeros(len(self.dataset.members), np.bool_)
        for name in ids:
            if chosen[number := self.dataset.ids.one(name)]:
                raise Error(f"sources= lists {short(self.dataset.members[number].id)} twice; list each source once")
            chosen[number] = True
        with BUILDS.turn("selecting the cells", _BYTES_A_CELL * self.dataset.n_cells, self.work):
            kept = self._kept(rows, np.repeat(chosen, np.diff(self.dataset.starts)).__getitem__)
        if kept is not None and not len(kept):
            what = "cells" if rows is None else "cell that rows= lists"
            raise Error(f"the sources {some(ids)} have no {what}; list others in sources=")
        return kept

    def _filtered(
        self, rows: Array | None, test: Filter, columns: Columns, findings: list[Finding]
    ) -> tuple[Array | None, list[Comparison]]:
        """Those of `rows` that pass. It adds to `findings`."""
        outcome = test.apply(columns, self.dataset.n_cells, self.work)
        findings += test.findings()
        kept = self._kept(rows, outcome.passing.__getitem__)
        if kept is not None and not len(kept):
            findings += (found for one in outcome.comparisons for found in one.findings())
            raise Error(f"filter {short(test.text, 120)} selects no cell; {findings[-1] if findings else 'loosen it'}")
        if kept is not rows and SOURCE not in test.columns and outcome.undecided.any():
            undecided = self._kept(rows, outcome.undecided.__getitem__)
            findings += self._dropped_sources(test, columns, set(self._sources(undecided)) - set(self._sources(kept)))
        return kept, outcome.comparisons

    def _dropped_sources(self, test: Filter, columns: Columns, numbers: set[int]) -> Iterator[Finding]:
        """`numbers` are sources of which no cell passes, and some only for want of a value."""
        for number in sorted(numbers):
            member, cells = self.dataset.members[number], slice(*self.dataset.starts[number : number + 2].tolist())
            for name in (name for name in columns if name not in test.asks_for_missing):
                if _has_no_value(columns[name], cells):
                    term, way = f"attr({name!r})", "give them the column with the option rename or constants"
                    if name in test.shares:
                        term, way = name, "add a pattern for their genes"
                    cause = f"no cell there has a value for {name}, so the filter leaves all of them out"
                    remedy = f"{way}, or say what is meant with `or {term} == None` or `and {term} != None`"
                    yield Finding("dropped_source", cause, remedy, CELLS, (member.id,))

    def _sources(self, rows: Array | None) -> list[int]:
        """The numbers of the members that hold some rows, in any order."""
        starts = self.dataset.starts
        if rows is None:
            return np.flatnonzero(np.diff(starts)).tolist()
        held = np.zeros(len(starts), np.bool_)
        for slab in slabs(len(rows)):
            part = np.sort(rows[slab])
            held[:-1] |= np.diff(part.searchsorted(starts.astype(part.dtype))) > 0
        return np.flatnonzero(held).tolist()

    def _unsplit(self, wanted: pb.Selection, rows: Array | None) -> Unsplit:
        unsplit = pb.Selection(where=wanted.where, rows=wanted.rows if wanted.HasField("rows") else None)
        unsplit.sources.extend(wanted.sources)
        n_cells = self.dataset.n_cells if rows is None else len(rows)
        return Unsplit(digest(unsplit.SerializeToString()), unsplit, n_cells, self._sources(rows))

    def _compared(self, name: str) -> JoinedColumn | Texts:
        if (read := self.dataset.obs.unique_text(name, self.work)) is None:
            return self.column(name)
        last = lru_cache(1)(lambda start, stop: read(slice(start, stop)))  # For several comparisons of one column.
        return lambda slab: last(slab.start, slab.stop)

    def _kept(self, rows: Array | None, passes: Callable[[Array | slice], Array]) -> Array | None:
        """Those of `rows` that pass, in their order. None stands for every cell, in both."""
        n = self.dataset.n_cells
        length = n if rows is None else len(rows)
        count = sum(np.count_nonzero(passes(slab if rows is None else rows[slab])) for slab in self.work.slabs(length))
        if count == length:
            return rows
        kept, done = np.empty(count, row_type(n)), 0
        for slab in self.work.slabs(length):
            found = slab.start + np.flatnonzero(passes(slab)) if rows is None else rows[slab][passes(rows[slab])]
            kept[done : done + len(found)] = found
            done += len(found)
        return kept

    def _in_part(self, rows: Array | None, split: pb.Split, parts: splits.Assignment) -> Array | None:
        def assigned_to(part: int) -> Array | None:
            return self._kept(rows, lambda cells: parts.of_cell[cells] == part)

        if parts.by and parts.of_cell.min() < 0:
            # Some cell is in each part, so neither kind is ever every cell.
            if (lacking := assigned_to(splits.NO_VALUE)) is not None and len(lacking):
                name = next(name for name, column in parts.by.items() if (column.values[lacking] < 0).any())
                remedy = f'leave them out with where="attr({name!r}) != None", or give them a part with missing='
                raise Error(f"{len(lacking):,} selected cells have no {name!r} to split by; {remedy}")
            if (unlisted := assigned_to(splits.UNLISTED)) is not None and len(unlisted):
                groups = zip(
                    *(column.decoded(unlisted[:_SAMPLED]).to_pylist() for column in parts.by.values()), strict=True
                )
                labels = dict.fromkeys(group if len(group) > 1 else group[0] for group in groups)
                raise Error(f"no part of the split lists {some(labels)}; list them, or make one part 'rest'")
        if (mine := assigned_to(splits.part_names(split).index(split.take))) is not None and not len(mine):
            raise Error(f"part {short(split.take)} of the split is empty among the selected cells; loosen the filter")
        return mine


def _has_no_value(column: JoinedColumn | Texts, cells: slice) -> bool:
    if isinstance(column, JoinedColumn):
        return bool(column.missing(cells).all())
    parts = (slice(cells.start + slab.start, cells.start + slab.stop) for slab in slabs(cells.stop - cells.start))
    return not any(column(part).is_valid().true_count for part in parts)


def _listed(data: bytes, n_cells: int) -> Array:
    if len(data) % 8 or not data:
        raise Error("rows is empty, or is not whole int64 values; list at least one row")
    rows = np.frombuffer(data, "<i8")
    if rows.min() < 0 or rows.max() >= n_cells:
        raise Error(f"rows has {rows.min() if rows.min() < 0 else rows.max()}; give numbers from 0 to {n_cells - 1}")
    seen = np.zeros(n_cells, np.bool_)
    seen[rows] = True
    if np.count_nonzero(seen) < len(rows):
        ordered = np.sort(rows)
        twice = ordered[1:][ordered[1:] == ordered[:-1]][0]
        raise Error(f"rows has {twice} more than once; list each row once, or draw with Weighted")
    return rows
