"""A lab's own table of annotations, joined to a dataset's cells by name or by any column."""

import os
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cellfeed_proto.errors import DataError, nearest, some
from cellfeed_proto.fields import counts_up
from cellfeed_proto.findings import Finding, Subject
from cellfeed_proto.frames import record_addresses
from cellfeed_proto.keyed import digest, draw, hash_bytes
from cellfeed_proto.native import Array, kernel
from cellfeed_server.arrow import as_text, is_number, places, spelled_as_numbers
from cellfeed_server.builds import BUILDS
from cellfeed_server.catalog.names import Match, match_of
from cellfeed_server.config.options import is_url, split_secrets
from cellfeed_server.config.settings import JoinedTable
from cellfeed_server.config.sheets import ROW_NUMBER_HEADERS, Doubt, doubt_about, plain_header, read_table, typed
from cellfeed_server.dataset.annotations import Annotations, TableArray, unmatched
from cellfeed_server.dataset.columns import JoinedColumn, code_type
from cellfeed_server.dataset.members import HasMark, Member
from cellfeed_server.naming import naming
from cellfeed_server.sources.base import offsets_of
from cellfeed_server.sources.storage.files import PinnedFile
from cellfeed_server.work import Work, slabs

_NAME_HEADERS = (
    *("feed_name", "", "unnamed:_0", "__index_level_0__", "_index", "obs_names", "obs_name", "obs_id", "cell_name"),
    *("cell", "cell_id", "barcode", "barcodes", "cell_barcode", "index", "name"),
)
_SOURCE_HEADERS = ("source", "source_id")
_PEAK_FACTOR = 6  # Bytes of memory for each byte of the file, while it is read.


class JoinColumn(NamedTuple):
    name: str
    labels: JoinedColumn


def join_table(
    entry: JoinedTable,
    key: str | None,
    members: list[Member],
    taken: set[Subject],
    on: JoinColumn | None,
    has_mark: HasMark,
) -> Annotations:
    """Reads a table and joins it, on cell name if there is no `on`. `taken` is the dataset's names so far."""
    path = entry.path
    with naming(split_secrets(path)[0]):
        if is_url(path):
            raise DataError("an obs_file is a local file; download it")
        if not os.path.isdir(path):
            version = PinnedFile(path).stamp()
            with BUILDS.turn("reading the table", _PEAK_FACTOR * os.path.getsize(path), Work()):
                table = _joined(entry, version, key, members, taken, on)
        elif on is None:
            from cellfeed_server.dataset.results import join_results

            table = join_results(Path(path).absolute(), members, has_mark)
            _refuse_taken(taken, entry.prefix, table.data, table.arrays)
        else:
            raise DataError("a folder that predict wrote has a row for each cell; leave `on` out")
        return table.as_served(entry.prefix, members[0].relabel)


def _refuse_taken(taken: set[Subject], prefix: str, columns: Iterable[str], arrays: Iterable[str]) -> None:
    for kind, names in (("column", columns), ("obsm", arrays)):
        if clash := [prefix + name for name in names if (kind, prefix + name) in taken]:
            remedy = 'rename or remove it there, or in a config file write obs_file = {path = "...", prefix = "my_"}'
            raise DataError(f"the dataset already has the {kind} {some(clash)}; {remedy}")


def _joined(
    entry: JoinedTable, version: str, key: str | None, members: list[Member], taken: set[Subject], on: JoinColumn | None
) -> Annotations:
    path = entry.path
    name = os.path.basename(path)
    relabel = members[0].relabel
    ids = pa.array([member.id for member in members], pa.large_string())
    if on is None:
        data, keys, delimiter = _read_table(path, key, "obs_key")
        sources = _take_sources(data, ids)
    else:
        data, keys, delimiter = _read_table(path, on.name, "on")
        sources = places(as_text(data.pop("feed_source")), ids) if "feed_source" in data else None
    for nameless in ("", "__index_level_0__"):
        data.pop(nameless, None)
    arrays = {column: _as_array(data.pop(column)) for column in list(data) if _is_array(data[column])}
    _refuse_taken(taken, entry.prefix, data, arrays)
    rows = _join_by_name(keys, sources, members) if on is None else _join_by_column(keys, sources, members, on.labels)

    findings = []
    for column in data if delimiter else ():
        data[column], doubt = _typed(column, data[column], delimiter, keys, rows)
        if doubt is not None:
            is_measure = doubt.is_measure and entry.prefix + column not in relabel
            findings.append(doubt_about(column, doubt._replace(is_measure=is_measure)))
    if on is None:
        findings += _about_names(keys, rows, members)
    for cause, remedy in _mismatches(keys, sources, rows, members, on):
        findings += (Finding("unused_option", cause, remedy, Subject("column", column)) for column in data)
    matches = () if on is None else _matches(f"obs_file {name} on {on.name}", keys, rows, on.labels)
    return Annotations(name, version, data, arrays, rows, tuple(findings), by_name=on is None, matches=matches)


def _is_array(column: pa.Array) -> bool:
    """pandas saves lists of one length as it does any others."""
    kind = column.type
    if not isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType) or not is_number(kind.value_type):
        return False
    has_gaps = column.null_count or (column.flatten().null_count and not pa.types.is_floating(kind.value_type))
    return not has_gaps and len(pc.list_value_length(column).unique()) == 1 and len(column[0]) > 0


def _as_array(lists: pa.Array) -> TableArray:
    values = lists.flatten().to_numpy(zero_copy_only=False).reshape(len(lists), -1)
    return TableArray(values.dtype, values.shape[1:], 1, digest(values), values.__getitem__)


def _typed(name: str, texts: pa.Array, delimiter: str, keys: pa.Array, rows: Array) -> tuple[pa.Array, Doubt | None]:
    """A row that matches no cell, such as one of units, does not make labels of amounts."""
    blank = pa.scalar("", texts.type)
    has_key = pc.not_equal(keys, "")
    values, doubt = typed(name, pc.if_else(has_key, texts, blank) if has_key.false_count else texts, delimiter)
    if doubt is None or not doubt.is_measure:
        return values, doubt
    used = np.zeros(len(texts) + 1, np.bool_)  # The last takes the -1s.
    used[rows] = True
    return typed(name, pc.if_else(used[:-1], texts, blank), delimiter)


def _matches(option: str, keys: pa.Array, rows: Array, column: JoinedColumn) -> tuple[Match, ...]:
    labels = as_text(column.labels)
    # The last entry of each takes the -1s.
    used = np.zeros(len(keys) + 1, np.bool_)
    lacking = np.zeros(len(labels) + 1, np.bool_)
    for slab in slabs(len(rows)):
        used[rows[slab]] = True
        lacking[column.values[slab][rows[slab] < 0]] = True
    return (
        match_of(option, "labels", len(labels), labels.filter(lacking[:-1])),
        match_of(option, "rows", len(keys), keys.fill_null("").filter(~used[:-1])),
    )


def _about_names(names: pa.Array, rows: Array, members: list[Member]) -> Iterator[Finding]:
    if rows.max(initial=-1) < 0:
        cells = as_text(members[0].column(None, 0, min(2, members[0].n_cells)).array).to_pylist()
        raise DataError(
            f"none of its rows names a served cell: it has {some(names[:2].to_pylist())} and the cells are "
            f"named like {some(cells)}; name the right column with obs_key"
        )
    yield from unmatched(len(names), rows)


def _mismatches(
    keys: pa.Array, sources: Array | None, rows: Array, members: list[Member], on: JoinColumn | None
) -> Iterator[tuple[str, str]]:
    """A cause and a remedy, if rows that find no cell would let the dataset or a source pass for having no labels."""
    if on is not None and rows.max(initial=-1) < 0:
        labels = as_text(on.labels.labels)[:2].to_pylist()
        found = f"it has {some(keys[:2].to_pylist())} and the column {on.name!r} has {some(labels)}"
        yield f"none of its rows matches a cell: {found}", "spell them alike, or join on another column"
    elif sources is not None:
        starts = offsets_of(np.array([member.n_cells for member in members]))
        for number in np.unique(sources[sources >= 0]).tolist():
            if members[number].n_cells and rows[starts[number] : starts[number + 1]].max() < 0:
                example = keys[int(np.argmax(sources == number))].as_py()
                cause = f"none of its rows for {members[number].id!r}, such as {example!r}, matches a cell"
                yield cause, "spell them as that source does, or remove them"
                return


def _read_table(path: str, key: str | None, option: str) -> tuple[dict[str, pa.Array], pa.Array, str]:
    """The other columns, the one to join on, and the delimiter or "" for Parquet."""
    table, delimiter = read_table(path)
    data = {name: _in_one_piece(table[name]) for name in table.column_names}
    return data, as_text(data.pop(_name_column(table, key, option))), delimiter


def _in_one_piece(column: pa.ChunkedArray) -> pa.Array:
    """`combine_chunks` copies even a single chunk."""
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _name_column(table: pa.Table, key: str | None, option: str) -> str:
    headers = {plain_header(name): name for name in reversed(table.column_names)}
    if key is not None:
        if key not in table.column_names and plain_header(key) not in headers:
            raise DataError(f"it has no column {key!r} for {option}; {nearest(key, table.column_names)}")
        return key if key in table.column_names else headers[plain_header(key)]
    found = [headers[name] for name in _NAME_HEADERS if name in headers]
    found += [name for name in (table.schema.pandas_metadata or {}).get("index_columns", []) if isinstance(name, str)]
    if not found:
        raise DataError(
            f"its header ({some(table.column_names)}) has no column of cell names; "
            "put the header on the first line, and call that column feed_name or name it with obs_key"
        )
    # R and pandas put row numbers in a nameless first column when the names are in another.
    headed = [name for name in found if plain_header(name) not in ROW_NUMBER_HEADERS]
    likely = (name for name in found if plain_header(name) == "feed_name" or not counts_up(table[name]))
    return next(likely, (headed or found)[0])


def _take_sources(data: dict[str, pa.Array], ids: pa.Array) -> Array | None:
    """Removes the column of source ids, if there is one, and gives each row's member or -1."""
    for wanted in ("feed_source", *_SOURCE_HEADERS):
        for name in [name for name in data if plain_header(name) == wanted]:
            members = places(as_text(data[name]), ids)
            if (members >= 0).any():
                del data[name]
                return members
            if wanted == "feed_source":
                raise DataError(f"its column {name!r} names no source; the ids are {some(ids.to_pylist())}")
    return None


def _join_by_column(keys: pa.Array, sources: Array | None, members: list[Member], column: JoinedColumn) -> Array:
    """For each cell, its row in the table or -1. `sources` is each row's member or -1, if the table has them."""
    assert column.labels is not None
    keys = pc.utf8_trim_whitespace(spelled_as_numbers(keys) if is_number(column.labels.type) else keys)
    distinct = keys.filter(pc.not_equal(keys, "")).unique()
    key_of_row = places(keys, distinct)
    key_of_label = np.append(places(pc.utf8_trim_whitespace(as_text(column.labels)), distinct), -1)
    owners = np.zeros(len(keys), np.int64) if sources is None else sources.astype(np.int64)
    listed = np.flatnonzero((key_of_row >= 0) & (owners >= 0))
    pairs = owners[listed] * len(distinct) + key_of_row[listed]
    order = np.argsort(pairs, kind="stable")
    listed, pairs = listed[order], pairs[order]
    if len(twice := listed[1:][pairs[1:] == pairs[:-1]]):
        remedy = "keep one" + ", or add a column feed_source" * (sources is None and len(members) > 1)
        raise DataError(f"it has several rows for {keys[twice[0]].as_py()!r}; {remedy}")

    rows = np.full(len(column.values), -1, code_type(len(keys)))
    ends = np.cumsum([member.n_cells for member in members])
    for slab in slabs(len(rows) if len(pairs) else 0):
        key = key_of_label[column.values[slab]]
        owner = 0 if sources is None else ends.searchsorted(np.arange(slab.start, slab.stop), "right")
        wanted = owner * len(distinct) + key
        at = pairs.searchsorted(wanted).clip(max=len(pairs) - 1)
        rows[slab] = np.where((key >= 0) & (pairs[at] == wanted), listed[at], -1)
    return rows


def _join_by_name(names: pa.Array, sources: Array | None, members: list[Member]) -> Array:
    """For each cell, its row in the table or -1. `sources` is each row's member or -1, if the table has them."""
    ambiguous = sources is None and len(members) > 1
    index = _NameIndex(names, np.zeros(len(names), np.int32) if sources is None else sources)
    if index.twice is not None:
        remedy = "add a column feed_source" if ambiguous else "keep one row for each cell"
        raise DataError(f"it has several rows for the cell {index.twice!r}; {remedy}")
    rows, first = np.empty(sum(member.n_cells for member in members), np.int32), 0
    for number, member in enumerate(members):
        for slab in slabs(member.n_cells):
            cells = as_text(member.column(None, slab.start, slab.stop).array)
            rows[first + slab.start : first + slab.stop] = index.find(cells, 0 if sources is None else number)
        first += member.n_cells
    used = np.sort(rows[rows >= 0])
    if len(shared := used[1:][used[1:] == used[:-1]]):
        remedy = "add a column feed_source" if ambiguous else "make the cells' names unique"
        raise DataError(f"several served cells are named {names[shared[0]].as_py()!r}; {remedy}")
    return rows


class _NameIndex:
    """Rows sorted by a hash of name and source, in less memory than a hash table. Every match is compared in full."""

    def __init__(self, names: pa.Array, sources: Array) -> None:
        self._names, self._sources = names, sources
        self.twice: str | None = None  # A name that two rows of one source have.
        listed = np.flatnonzero((sources >= 0) & names.is_valid().to_numpy(zero_copy_only=False))
        for self._salt in count():  # Another salt parts different names that have one hash.
            hashes = self._hash(names, sources)
            self._rows = listed[np.argsort(hashes[listed], kind="stable")]
            self._hashes = hashes[self._rows]
            clashes = np.flatnonzero(self._hashes[1:] == self._hashes[:-1])
            if not len(clashes):
                return
            clash = clashes[self._rows[clashes].argmin()]
            one, other = self._rows[clash : clash + 2]
            if names[one] == names[other] and sources[one] == sources[other]:
                self.twice = names[one].as_py()
                return

    def _hash(self, names: pa.Array, sources: Array) -> Array:
        hashes = np.empty(len(names), np.uint64)
        _hash_names(np.uint64(self._salt), sources, *record_addresses(names), hashes)
        return hashes

    def find(self, names: pa.Array, source: int) -> Array:
        """Each name's row, or -1."""
        if not len(self._rows):
            return np.full(len(names), -1)
        places = self._hashes.searchsorted(self._hash(names, np.full(len(names), source, np.int32)))
        rows = self._rows[places.clip(max=len(self._rows) - 1)]
        same = pc.equal(self._names.take(rows), names).fill_null(False).to_numpy(zero_copy_only=False)
        return np.where(same & (self._sources[rows] == source), rows, -1)


@kernel
def _hash_names(salt: np.uint64, sources: Array, addresses: Array, sizes: Array, hashes: Array) -> None:
    for i in range(len(hashes)):
        hashes[i] = hash_bytes(draw(salt, sources[i]), addresses[i], sizes[i])
