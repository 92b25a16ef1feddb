"""Tables of old and new names. Genes, labels and columns are all renamed through one."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cellfeed_proto.ensembl import without_versions
from cellfeed_proto.errors import DataError, some
from cellfeed_proto.findings import MATRIX, Finding
from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array
from cellfeed_server.arrow import as_text, is_number, places, spelled_as_numbers
from cellfeed_server.config.options import split_secrets
from cellfeed_server.config.sheets import ROW_NUMBER_HEADERS, plain_header, read_table, with_missing
from cellfeed_server.lazy import cached_property
from cellfeed_server.naming import naming

_EXAMPLES = 100
_HEADER_REMEDY = "put a header on the first line, and call two of the columns old and new"
_MONTH = "(Feb|Mar|Mär|Mrz|Apr|Sept?|Oct|Okt|Nov|Dec|Dez)"
# What spreadsheets make of MARCH1, SEPT2 and 2310009E13. The worm's sep-1 and the alias Oct-4 are not among them.
_MANGLED = (
    rf"^(\d\d?[-./ ]+(?i:{_MONTH})\.?([-./ ]\d+)?|{_MONTH}[-. ]\d\d"
    r"|\d\d?[/.]\d\d?[/.]\d\d(\d\d)?|\d{4}-\d\d-\d\d([ T].*)?|\d[.,]\d+E\+\d+)$"
)
_DATE_LIKE = r"(?i)^((feb|marc?h?|apr|sept?|oct|nov|dec)-?\d\d?|\d+e\d+)$"  # The names that it does this to.
_DAY_NUMBER = r"^[34]\d{4}$"  # A date, once its cell is formatted as a number or as text.
_MANGLED_REMEDY = "a spreadsheet turns names such as MARCH1 into dates, so import the columns as text and save it again"


class Match(NamedTuple):
    """How much of something an option found, for `inspect` and `describe`."""

    option: str
    of: str
    matched: int
    total: int
    unmatched: list[str]  # The first few.


def match_of(option: str, of: str, total: int, unmatched: pa.Array | list[str]) -> Match:
    first = unmatched[:_EXAMPLES]
    return Match(option, of, total - len(unmatched), total, first if isinstance(first, list) else first.to_pylist())


@dataclass(frozen=True, eq=False)
class NameTable:
    """A name that it does not list stays as it is."""

    path: str
    targets: dict[str, str | None]  # By the key of each old name. None drops the name.
    key: Callable[[pa.Array], pa.Array] = as_text  # Gives what is compared of names.
    # The first column's heading, unless it is `old`. If the data has this name, the heading was meant as a row.
    heading: str | None = None
    # For each old name that has two new ones, what to say if the data has it. Tables of orthologs list many such.
    conflicts: dict[str, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @cached_property
    def digest(self) -> str:
        return digest(repr(self.targets), *self.conflicts)

    @cached_property
    def old(self) -> pa.Array:
        return pa.array(list(self.targets), pa.large_string())

    @cached_property
    def new(self) -> pa.Array:
        return pa.array(list(self.targets.values()), pa.large_string())

    @cached_property
    def _old_as_numbers(self) -> pa.Array:
        return spelled_as_numbers(self.old)

    def rows_of(self, names: pa.Array) -> Array:
        """Each name's row, or -1. Among numbers, 1.0 is 1."""
        keys = self.key(names)
        if self.heading is not None:
            heading = self.key(pa.array([self.heading]))
            if places(heading, keys)[0] >= 0 and heading[0].as_py() not in self.targets:
                cause = f"its first line is taken as a header, but {self.heading!r} is in the data"
                raise DataError(f"{self.path}: {cause}; add a first line old,new")
        return places(keys, self._old_as_numbers if is_number(names.type) else self.old)

    def renamed(self, names: pa.Array) -> pa.Array:
        """As text. A name that is dropped is missing."""
        rows = self.rows_of(names)
        for old in self.old.take(rows[rows >= 0]).to_pylist() if self.conflicts else ():
            if old in self.conflicts:
                raise DataError(f"{self.path}: {self.conflicts[old]}")
        return pc.if_else(rows >= 0, self.new.take(pa.array(rows, mask=rows < 0)), as_text(names))

    def spelled(self, names: pa.Array) -> pa.Array:
        """Each name as the table has it, or would."""
        rows = self.rows_of(names)
        return pc.if_else(rows >= 0, self.old.take(pa.array(rows, mask=rows < 0)), self.key(names))

    def unmatched(self, names: pa.Array) -> tuple[pa.Array, pa.Array]:
        """Those of the names that it does not list, and those of its old names that are not among them."""
        rows = self.rows_of(names)
        used = np.zeros(len(self.old), np.bool_)
        used[rows[rows >= 0]] = True
        return names.filter(rows < 0), self.old.filter(~used)

    def matches(self, option: str, of: str, names: pa.Array) -> Iterator[Match]:
        """`names` are distinct, and `of` says what they are."""
        unlisted, unused = self.unmatched(names)
        yield match_of(option, of, len(self.old) - len(unused) + len(unlisted), unlisted)
        yield match_of(option, "rows", len(self.old), unused)


def read_label_map(path: str) -> NameTable:
    shown = split_secrets(path)[0]
    with naming(shown):
        old, new, heading = _read_columns(path)
        new = with_missing(pc.utf8_trim_whitespace(as_text(new)))
        targets, conflicts = _targets(_label_keys(old).fill_null(""), new)
        if conflicts:
            raise DataError(next(iter(conflicts.values())))
        if targets.pop("", None) is not None:
            raise DataError("a row has a new label but no old one; fill it in, since missing values stay missing")
    return NameTable(shown, targets, _label_keys, heading)


def read_gene_map(path: str) -> NameTable:
    shown = split_secrets(path)[0]
    with naming(shown):
        old, new, heading = _read_columns(path)
        old = _gene_keys(_gene_names(old))
        new = _gene_names(new).filter(old.is_valid())
        old = old.drop_null()
        if mangled := _mangled(new.drop_null()):
            raise DataError(f"its new names include {some(mangled)}; {_MANGLED_REMEDY}")
        if twice := _mangled(old, twice=True):
            raise DataError(f"its old names include {some(twice)} more than once; {_MANGLED_REMEDY}")
        targets, conflicts = _targets(old, new)
        return NameTable(shown, targets, _gene_keys, heading, conflicts)


def about_gene_map(table: NameTable, genes: pa.Array) -> Iterator[Finding]:
    """What shows that the table is not the one that was meant for these genes."""
    unlisted, unused = table.unmatched(genes)
    if len(unused) == len(table.old):
        cause = (
            f"gene_map {table.name} matches no gene: its old names are like {some(unused[:2].to_pylist())} and "
            f"the genes like {some(unlisted[:2].to_pylist())}"
        )
        yield Finding("unused_option", cause, "call its columns old and new, or set gene_key", MATRIX)
    elif mangled := [name for name in _mangled(table.old) if unused.index(name).as_py() >= 0]:
        cause = f"gene_map {table.name} has the old names {some(mangled)}, which match no gene"
        if meant := unlisted.filter(pc.match_substring_regex(unlisted, _DATE_LIKE)).to_pylist():
            yield Finding("damaged_data", f"{cause}, and lacks {some(meant)}", _MANGLED_REMEDY, MATRIX)
        else:
            yield Finding("unmatched_rows", cause, _MANGLED_REMEDY)


def _read_columns(path: str) -> tuple[pa.Array, pa.Array, str | None]:
    """The columns `old` and `new`, or else the only two; and the heading for `NameTable`."""
    table, _ = read_table(path)
    data = {name: table[name].combine_chunks() for name in table.column_names}
    headers = {plain_header(name): name for name in data}
    names = [name for name in data if len(data) == 2 or plain_header(name) not in ROW_NUMBER_HEADERS]
    if {"old", "new"} <= headers.keys():
        old, new = headers["old"], headers["new"]
        heading = None
    elif len(names) == 2 and names[1]:
        # pandas writes an index last in Parquet.
        old, new = sorted(names, key=lambda name: plain_header(name) not in ("old", *ROW_NUMBER_HEADERS))
        heading = old or None
    else:
        raise DataError(f"its header ({some(data)}) does not tell old names from new ones; {_HEADER_REMEDY}")
    if not table.num_rows:
        raise DataError(f"it has no rows under its header ({some(data)}); {_HEADER_REMEDY}")
    return data[old], data[new], heading


def _targets(old: pa.Array, new: pa.Array) -> tuple[dict[str, str | None], dict[str, str]]:
    """A `NameTable`'s targets and conflicts. A row may be repeated."""
    targets: dict[str, str | None] = {}
    conflicts = {}
    for name, target in zip(old.to_pylist(), new.to_pylist(), strict=True):
        if targets.setdefault(name, target) != target:
            both = " and ".join("a blank" if one is None else repr(one) for one in (targets[name], target))
            conflicts[name] = f"it gives {name!r} two new names, {both}; keep one row for each old name"
    return targets, conflicts


def _label_keys(labels: pa.Array) -> pa.Array:
    """Labels that look the same are the same, however their spaces and accents were typed."""
    spaced = pc.replace_substring(pc.utf8_trim_whitespace(as_text(labels)), "\u00a0", " ")
    return pc.utf8_normalize(spaced, "NFD")


def _gene_keys(names: pa.Array) -> pa.Array:
    """Ensembl ids have no version."""
    return without_versions(pc.utf8_trim_whitespace(as_text(names)))


def _gene_names(column: pa.Array) -> pa.Array:
    """With blanks and the likes of NA as missing, but for the fly's gene nan."""
    texts = pc.utf8_trim_whitespace(as_text(column))
    return pc.if_else(pc.equal(texts, "nan"), texts, with_missing(texts))


def _mangled(names: pa.Array, twice: bool = False) -> list[str]:
    """Numbers count only among symbols, since Entrez ids are numbers too."""
    found = pc.match_substring_regex(names, _MANGLED)
    if 2 * pc.utf8_is_digit(names).true_count < len(names):
        found = pc.or_(found, pc.match_substring_regex(names, _DAY_NUMBER))
    counts = names.filter(found).value_counts()
    return counts.field("values").filter(pc.greater(counts.field("counts"), int(twice))).to_pylist()
