"""Whether the obs columns that a query uses mean what they seem to in all of its cells."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from cellfeed_proto.findings import CELLS, Finding, Subject
from cellfeed_proto.labels import find
from cellfeed_proto.native import Array
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.checks.reach import Reach
from cellfeed_server.dataset.dataset import Dataset
from cellfeed_server.dataset.members import Member
from cellfeed_server.dataset.obs import BUILT_IN
from cellfeed_server.query.selection import Selector
from cellfeed_server.work import Work, slabs

_PRIMARY = "is_primary_data"


def absent(reach: Reach) -> Iterator[Finding]:
    """Columns that some of the selected cells' sources lack."""
    obs = reach.dataset.obs
    for name in (name for name in reach.columns if name in obs.names):
        subject = Subject("column", name)
        if name in obs.annotations:
            if unlisted := obs.annotations[name].unlisted(reach.rows):
                cause = f"{obs.annotations[name].name}: {unlisted:,} cells have no row, and count as missing"
                yield Finding("missing_labels", cause, subject=subject)
            continue
        lacking = [member for member in reach.members if name not in member.columns]
        spellings = _other_spellings(reach.dataset, name) if lacking else []
        for member in lacking:
            if other := next((other for other in spellings if other in member.columns), None):
                yield misnamed(name, other, (member.id,))
            else:
                cause = f"column {name!r} is missing there, so those cells have no value for it"
                yield Finding("missing_labels", cause, subject=subject, sources=(member.id,))


def misnamed(name: str, other: str, sources: tuple[str, ...]) -> Finding:
    cause = f"column {name!r} is missing there, and {other!r} looks like the same one"
    remedy = f"join them with the option rename = {{{other!r} = {name!r}}}"
    return Finding("misnamed_column", cause, remedy, Subject("column", name), sources)


def _other_spellings(dataset: Dataset, name: str) -> list[str]:
    """A source that has two spellings means two things by them."""
    alike = [other for other in dataset.obs.names if other != name and _stem(other) == _stem(name)]
    holders = [member for member in dataset.members if name in member.columns] if alike else []
    return [other for other in alike if not any(other in member.columns for member in holders)]


def misread(reach: Reach, selector: Selector, names: Sequence[str]) -> Iterator[Finding]:
    """`names` are the columns that go into a batch as they are, with no vocabulary and not as text."""
    for name in (name for name in names if name not in BUILT_IN):
        column, subject = selector.column(name), Subject("column", name)
        if column.mixed_kinds:
            yield mixed_kinds(name)
        elif column.mask is not None and (missing := _count(column.mask, reach.rows)):
            cause = f"{missing:,} selected cells have no {name!r}, and would get {column.values.dtype.type(0)}"
            remedy = f'leave them out with where="attr({name!r}) != None", or mask them with batch["obs_missing"]'
            yield Finding("missing_numbers", cause, remedy, subject)


def mixed_kinds(name: str) -> Finding:
    cause = f"column {name!r} holds numbers in some sources and labels in others, so numbers would come as codes"
    remedy = (
        "for numbers, blank the other labels with the option relabel and set numeric, or serve the sources with "
        "numbers as a dataset of their own; for codes, ask with Labels"
    )
    return Finding("mixed_kinds", cause, remedy, Subject("column", name))


def _count(marked: Array, rows: list[Array] | None) -> int:
    if rows is None:
        return int(np.count_nonzero(marked))
    return sum(int(np.count_nonzero(marked[part[slab]])) for part in rows for slab in slabs(len(part)))


def census_duplicates(reach: Reach, work: Work) -> Iterator[Finding]:
    """A study's own file has the column too, but its other copies are in files that may not be served."""
    if _PRIMARY not in reach.dataset.obs.names or any(_PRIMARY in test.columns for test in reach.filters):
        return
    if not (holders := [member for member in reach.members if _holds_many_studies(member)]):
        return
    column = reach.dataset.labels(_PRIMARY, None, work)
    assert column.labels is not None
    code = max(find([False, "False"], column.labels))
    secondary = np.zeros(len(column.values), np.bool_)
    for member in holders if code >= 0 else ():
        own = slice(start := reach.dataset.start_of(member), start + member.n_cells)
        secondary[own] = column.values[own] == code
    if count := _count(secondary, reach.rows):
        cause = f"{count:,} selected cells are second copies of cells that another study has"
        remedy = f"add {_PRIMARY} == True to where="
        yield Finding("census_duplicates", cause, remedy, CELLS, tuple(member.id for member in holders))


def _holds_many_studies(member: Member) -> bool:
    """A Census, or what was exported from one."""
    columns = member.columns
    is_export = "soma_joinid" in columns and "dataset_id" in columns
    return _PRIMARY in columns and (is_export or (member.facts.format == "soma" and "dataset_id" in columns))


def alike_columns(dataset: Dataset, columns: Iterable[pb.DescribeResponse.Column]) -> dict[str, list[str]]:
    """For a column, its other spellings in other sources. A source that has two spellings means two things by them."""
    layouts = Counter(tuple(member.columns) for member in dataset.members)
    holders: dict[str, set[int]] = {}
    for number, layout in enumerate(layouts):
        for name in layout:
            holders.setdefault(name, set()).add(number)
    spellings: dict[tuple[str, bool], list[str]] = {}
    for column in columns:
        if column.name in holders:
            spellings.setdefault((_stem(column.name), column.type == "labels"), []).append(column.name)
    fixed, sources, found = _named_by_options(dataset), list(layouts.values()), {}
    for names in spellings.values():
        held = [number for name in names for number in holders[name]]
        if len(names) > 1 and len(held) == len(set(held)) and len(fixed.intersection(names)) < 2:
            best = max(names, key=lambda n: (n in fixed, sum(sources[i] for i in holders[n]), n.islower(), "_" in n))
            found[best] = [name for name in names if name != best]
    return found


def _stem(column: str) -> str:
    """The same for `Cell.Type`, `cell_type` and `cell_types`, and for `donor` and `donor_id`."""
    return (
        re.sub(r"[\s._-]+", "", re.sub(r"(?:[\s._-](?i:id)|(?<=[a-z])I[Dd])$", "", column)).casefold().removesuffix("s")
    )


def _named_by_options(dataset: Dataset) -> set[str]:
    """Renaming these columns would break an option."""
    names = {*dataset.config.relabel, *(table.on for table in dataset.config.obs_file)}
    for member in dataset.members:
        names.update(member.spec.rename.values(), member.spec.constants, member.spec.numeric)
    return names
