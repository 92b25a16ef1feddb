"""Classes of cells by their labels, and the groups and pools of controls that `Grouped` draws from."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cellfeed_proto.errors import Error, short, some
from cellfeed_proto.findings import CELLS, Finding
from cellfeed_proto.native import Array
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.arrow import as_text
from cellfeed_server.builds import BUILDS
from cellfeed_server.dataset.columns import JoinedColumn, distinct_in_slabs
from cellfeed_server.dataset.obs import SOURCE
from cellfeed_server.lazy import cached_property
from cellfeed_server.plan.groups import Groups
from cellfeed_server.query import splits
from cellfeed_server.query.filters import Filter
from cellfeed_server.query.selection import Selection, Selector
from cellfeed_server.work import Work, slabs

_BYTES_A_CELL = 24  # At the peak of a build.
_UNFILTERED = "unfiltered_controls"  # Where it is allowed, controls obey no term of `where`.
_CROSS_SPLIT = "let them come from outside the split or rows with cross_split=True"
_LARGEST_TABLE = 1 << 22  # Combinations. Among more, those that occur are sorted and searched.


@dataclass(eq=False)
class Grouping:
    groups: Groups
    digest: str
    controls: tuple[Groups, Array] | None = None  # The pools, and the pool of each entry of `groups.members`.
    candidates: Selection | None = None  # Every cell that may come as a control.
    findings: tuple[Finding, ...] = ()

    @cached_property
    def rows(self) -> Array:
        """Ascending."""
        return np.sort(self.groups.members)

    @property
    def nbytes(self) -> int:
        return self.groups.nbytes + sum(part.nbytes for part in self.controls or ())


def group(selector: Selector, query: pb.Query, selection: Selection) -> Grouping:
    """`selection` is what the query selects."""
    order, work = query.order.grouped, selector.work
    controls = order.controls if order.HasField("controls") else None
    unfiltered = _UNFILTERED in (*query.allow, *selector.dataset.config.allow)

    def build() -> Grouping:
        by = selector.label_columns(order.by)
        if controls is None:
            with BUILDS.turn("grouping the cells", _BYTES_A_CELL * len(selection), work):
                rows = selection.rows()
                codes, count = number_classes(by, rows, len(rows), work)
                return Grouping(Groups.of(rows, codes, count), widened_digest((codes, np.int64)))
        where, findings = _controls_filter("" if unfiltered else query.selection.where, controls.where)
        candidates = _candidates(selector, query.selection, where, controls.cross_split)
        match = selector.label_columns(controls.match)
        with BUILDS.turn("grouping the cells", _BYTES_A_CELL * (len(selection) + len(candidates)), work):
            grouping = _with_controls(selection, by, candidates, match, controls, work)
        if len(grouping.groups.members) < len(selection):
            findings += _lost_for_want_of_controls(selector, query, selection, grouping.groups.members, where)
        return replace(grouping, findings=tuple(findings))

    identity = pb.Order.Grouped(by=order.by, controls=controls).SerializeToString()
    return selector.dataset.results.get(("groups", selection.key, identity, unfiltered), build, work)


def _controls_filter(where: str, own: str) -> tuple[str, list[Finding]]:
    """The controls' own filter, with the `and` terms of `where` that use none of its columns."""
    if not own.strip():
        raise Error("Controls needs a filter that says which cells are controls")
    terms, findings = [own], []
    theirs = Filter(own).columns.keys()
    for term in Filter(where).and_terms() if where.strip() else ():
        used = term.columns.keys() | term.shares.keys()
        if used.isdisjoint(theirs):
            terms.append(term.text)
        elif not used <= theirs:
            cause = f"controls cannot obey {short(term.text, 120)}, which also uses a column of their own filter"
            remedy = "write where= as terms joined by `and`, each on the controls' columns alone or on none of them"
            findings.append(Finding(_UNFILTERED, cause, remedy, CELLS))
    return " and ".join(f"(\n{term}\n)" for term in terms) if len(terms) > 1 else own, findings


def companion_candidates(selector: Selector, selected: pb.Selection, where: str, cross_split: bool) -> Selection:
    """The cells that may come with selected ones, as controls or as neighbours. `where` is for these to pass."""
    wanted = pb.Selection(sources=selected.sources)
    if not cross_split:
        wanted.CopyFrom(selected)
    wanted.where = where
    if where != selected.where and wanted.HasField("split") and not wanted.split.HasField("missing"):
        has_a_part = " and ".join(f"attr({name!r}) != None" for name in splits.columns_of(wanted.split))
        if has_a_part and wanted.split.by_cell:
            has_a_part = f"{has_a_part} or (\n{wanted.split.by_cell}\n)"
        wanted.where = " and ".join(f"(\n{term}\n)" for term in (where, has_a_part) if term.strip())
    return selector.select(wanted)


def _candidates(selector: Selector, selected: pb.Selection, where: str, cross_split: bool) -> Selection:
    try:
        return companion_candidates(selector, selected, where, cross_split)
    except Error as error:
        is_narrowed = not cross_split and (selected.HasField("split") or selected.HasField("rows"))
        ways = f", or {_CROSS_SPLIT}" if is_narrowed else ""
        if selected.where.strip():
            ways += ". Controls obey each `and` term of where= that uses no column of their own filter"
        raise type(error)(f"no controls: {error}{ways}") from None


def _lost_for_want_of_controls(
    selector: Selector, query: pb.Query, selection: Selection, kept: Array, where: str
) -> Iterator[Finding]:
    """Dropping a few cells is what was asked for, but not a whole source, nor a label whose controls are held out."""

    def codes_in(column: JoinedColumn, rows: Array) -> Array:
        return distinct_in_slabs(column.values[rows[slab]] for slab in slabs(len(rows)))

    names_sources = bool(query.selection.where.strip()) and SOURCE in Filter(query.selection.where).columns
    for name in dict.fromkeys([*query.order.grouped.controls.match, *([] if names_sources else [SOURCE])]):
        column = selector.labels(name)
        lost = np.setdiff1d(codes_in(column, selection.rows()), codes_in(column, kept))
        remedy = "match on fewer columns, or leave them out with a filter on feed_source"
        if len(lost) and name != SOURCE:
            lost = np.intersect1d(
                lost,
                codes_in(column, selector.select(pb.Selection(where=where, sources=query.selection.sources)).rows()),
            )
            remedy = f"their controls are held out, so {_CROSS_SPLIT}, or leave those cells out with where="
        if len(lost) and column.labels is not None:
            cause = f"every cell whose {name!r} is {some(column.labels.take(lost).to_pylist())} lacks a control"
            yield Finding("dropped_group", f"{cause}, and would be left out", remedy, CELLS)


def _with_controls(
    selection: Selection, by: Mapping[str, JoinedColumn], candidates: Selection, match: Mapping[str, JoinedColumn],
    controls: pb.Order.Controls, work: Work,
) -> Grouping:  # fmt: skip
    rows = selection.rows()
    codes, count = number_classes(match, np.concatenate((rows, candidates.rows())), len(rows), work)
    pools, pool_of = Groups.of(candidates.rows(), codes[len(rows) :], count), codes[: len(rows)]
    if not (matched := (pools.sizes > 0)[pool_of]).all():
        if not matched.any() or not controls.drop_unmatched:
            raise _unmatched(rows[~matched], match, controls)
        rows, pool_of = rows[matched], pool_of[matched]
    codes, count = number_classes(by, rows, len(rows), work)
    digest = widened_digest(
        (codes, np.int64), (rows, np.int64), (pool_of, rows.dtype), (pools.offsets, np.int64), (pools.members, np.int64)
    )
    work.check()
    groups = Groups.of(rows, codes, count)
    return Grouping(groups, digest, (pools, groups.arrange(pool_of, codes)), candidates)


def _unmatched(rows: Array, match: Mapping[str, JoinedColumn], controls: pb.Order.Controls) -> Error:
    example = {name: as_text(column.decoded(rows[:1]))[0].as_py() for name, column in match.items()}
    remedy = "" if controls.cross_split else f"{_CROSS_SPLIT}, "
    return Error(
        f"{len(rows):,} cells have no control, such as those with {short(example, 200)}; "
        f"{remedy}match on fewer columns, or leave them out with missing='drop'"
    )


def number_classes(columns: Mapping[str, JoinedColumn], rows: Array, required: int, work: Work) -> tuple[Array, int]:
    """Each row's class, and their number. Classes are the combinations of labels that occur, in sorted order.

    The first `required` rows may lack no label.
    """
    codes, count = np.zeros(len(rows), np.uint8), 1
    for name, column in columns.items():
        if lacking := sum(int((column.values[rows[slab]] < 0).sum()) for slab in work.slabs(required)):
            remedy = f'leave them out with where="attr({name!r}) != None"'
            raise Error(f"{lacking:,} selected cells have no {name!r} to sample by; {remedy}")
        codes, count = _divide(codes, count, column, rows, work)
    return codes, count


def _divide(codes: Array, count: int, column: JoinedColumn, rows: Array, work: Work) -> tuple[Array, int]:
    """The classes that one more column makes of these."""
    assert column.labels is not None
    width = len(column.labels) + 1

    def combined(slab: slice) -> Array:
        return codes[slab].astype(np.int64) * width + column.values[rows[slab]] + 1

    renumber: Callable[[Array], Array]
    if count * width <= _LARGEST_TABLE:
        occurs = np.zeros(count * width, np.bool_)
        for slab in work.slabs(len(rows)):
            occurs[combined(slab)] = True
        renumber, count = (np.cumsum(occurs, dtype=np.int32) - 1).take, int(occurs.sum())
    else:
        distinct = distinct_in_slabs(map(combined, work.slabs(len(rows))))
        renumber, count = distinct.searchsorted, len(distinct)
    divided = np.empty(len(rows), np.min_scalar_type(count))
    for slab in work.slabs(len(rows)):
        divided[slab] = renumber(combined(slab))
    return divided, count


def widened_digest(*parts: tuple[Array, Any]) -> str:
    """What `keyed.digest` gives for each array converted to the type beside it. Saved states hold these."""
    state = hashlib.sha256()
    for array, dtype in parts:
        state.update((len(array) * np.dtype(dtype).itemsize).to_bytes(8, "little"))
        for slab in slabs(len(array)):
            state.update(np.ascontiguousarray(array[slab], dtype).data)
    return state.hexdigest()[:24]
