"""A lab's own table of annotations, joined to a dataset's cells by name or by any column."""

import os
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cellfeed_proto.errors import DataError, nearest, some
from cellfeed_proto.findings import Finding, Subject
from cellfeed_proto.native import Array
from cellfeed_server.config.options import is_url, split_secrets
from cellfeed_server.config.sheets import ROW_NUMBER_HEADERS, plain_header, read_table, typed
from cellfeed_server.dataset.builds import BUILDS
from cellfeed_server.dataset.column_join import join_by_column
from cellfeed_server.dataset.columns import JoinedColumn
from cellfeed_server.dataset.genes import places
from cellfeed_server.dataset.matches import Match, match_of
from cellfeed_server.dataset.members import Member
from cellfeed_server.dataset.name_join import join_by_name
from cellfeed_server.dataset.text import as_text
from cellfeed_server.dataset.work import Work, slabs
from cellfeed_server.naming import naming
from cellfeed_server.sources.base import Values, offsets_of
from cellfeed_server.sources.findings import Findings
from cellfeed_server.sources.storage.files import PinnedFile

_NAME_HEADERS = (
    *("feed_name", "", "unnamed:_0", "__index_level_0__", "_index", "obs_names", "obs_name", "obs_id", "cell_name"),
    *("cell", "cell_id", "barcode", "barcodes", "cell_barcode", "index", "name"),
)
_SOURCE_HEADERS = ("source", "source_id")
_PEAK_FACTOR = 6  # Bytes of memory for each byte of the file, while it is read.


class JoinColumn(NamedTuple):
    name: str
    labels: JoinedColumn


class ObsFile:
    def __init__(
        self, path: str, key: str | None, members: list[Member], taken: set[str], on: JoinColumn | None = None
    ) -> None:
        """`taken` is the column names that the dataset has already. Without `on`, it is joined on cell name."""
        self.matches: list[Match] = []
        self._by_name = on is None
        self.name, self.findings = path.rpartition("/")[2], Findings()
        with naming(split_secrets(path)[0]):
            if is_url(path):
                raise DataError("an obs_file is a local file; download it")
            self.version = PinnedFile(path).stamp()
            with BUILDS.turn("reading the table", _PEAK_FACTOR * os.path.getsize(path), Work()):
                self._data, self._rows = self._load(path, key, members, taken, on)
            self.before_relabelling = {name: self._data[name] for name in members[0].relabel if name in self._data}
            for name, column in self.before_relabelling.items():
                self._data[name] = members[0].relabel[name].apply(Values(column)).array
        self.columns = list(self._data)

    def _load(
        self, path: str, key: str | None, members: list[Member], taken: set[str], on: JoinColumn | None
    ) -> tuple[dict[str, pa.Array], Array]:
        """The table's columns, and each cell's row in it or -1."""
        data, names, delimiter = _read_table(path, key, "obs_key") if on is None else _read_table(path, on.name, "on")
        ids = pa.array([member.id for member in members], pa.large_string())
        if on is None:
            sources = _take_sources(data, ids)
        else:
            sources = places(as_text(data.pop("feed_source")), ids) if "feed_source" in data else None
        for nameless in ("", "__index_level_0__"):
            data.pop(nameless, None)
        if clash := [name for name in data if name in taken]:
            raise DataError(f"the dataset already has the column {some(clash)}; rename or remove it in the table")
        rows = (
            join_by_name(names, sources, members) if on is None else join_by_column(names, sources, members, on.labels)
        )
        for name in data if delimiter else ():
            data[name], doubt = typed(name, data[name], delimiter)
            if doubt is not None:
                cause = f"{self.name}: column {name!r}: {doubt.cause}"
                if doubt.is_measure and name not in members[0].relabel:
                    self.findings.add(Finding("mixed_kinds", cause, doubt.remedy, Subject("column", name)))
                else:
                    self.findings.add(Finding("read_as", cause))
        if on is None:
            self._report_names(names, rows, members)
        else:
            self._report_labels(names, rows, on, list(data))
        if sources is not None and (rows >= 0).any():
            self._report_sources(names, sources, rows, members, list(data))
        return data, rows

    def _report_labels(self, keys: pa.Array, rows: Array, on: JoinColumn, columns: list[str]) -> None:
        assert on.labels.labels is not None
        option, labels = f"obs_file {self.name} on {on.name}", as_text(on.labels.labels)
        # The last entry of each takes the -1s.
        used, lacking = np.zeros(len(keys) + 1, np.bool_), np.zeros(len(labels) + 1, np.bool_)
        for slab in slabs(len(rows)):
            used[rows[slab]] = True
            lacking[on.labels.values[slab][rows[slab] < 0]] = True
        self.matches += [
            match_of(option, "labels", len(labels), labels.filter(lacking[:-1])),
            match_of(option, "rows", len(keys), keys.fill_null("").filter(~used[:-1])),
        ]
        if not used[:-1].any():
            cause = (
                f"{self.name}: none of its rows matches a cell: it has {some(keys[:2].to_pylist())} and the column "
                f"{on.name!r} has {some(labels[:2].to_pylist())}"
            )
            self._refuse_columns(columns, cause, "spell them alike, or join on another column")

    def _report_sources(
        self, keys: pa.Array, sources: Array, rows: Array, members: list[Member], columns: list[str]
    ) -> None:
        """A source that has rows, none of which finds a cell, would pass for one that has no labels."""
        starts = offsets_of(np.array([member.n_cells for member in members]))
        for number in np.unique(sources[sources >= 0]).tolist():
            if members[number].n_cells and rows[starts[number] : starts[number + 1]].max() < 0:
                example = keys[int(np.argmax(sources == number))].as_py()
                cause = f"{self.name}: none of its rows for {members[number].id!r}, such as {example!r}, matches a cell"
                self._refuse_columns(columns, cause, "spell them as that source does, or remove them")
                return

    def _refuse_columns(self, columns: list[str], cause: str, remedy: str) -> None:
        for name in columns:
            self.findings.add(Finding("unused_option", cause, remedy, Subject("column", name)))

    def _report_names(self, names: pa.Array, rows: Array, members: list[Member]) -> None:
        matched = int(np.count_nonzero(rows >= 0))
        if not matched:
            cells = as_text(members[0].column(None, 0, min(2, members[0].n_cells)).array).to_pylist()
            raise DataError(
                f"none of its rows names a served cell: it has {some(names[:2].to_pylist())} and the cells are "
                f"named like {some(cells)}; name the right column with obs_key"
            )
        if matched < len(names):
            cause = f"{self.name}: {len(names) - matched:,} of its {len(names):,} rows match no cell"
            self.findings.add(Finding("unmatched_rows", cause))
        if matched < len(rows):
            cause = f"{self.name}: {len(rows) - matched:,} cells have no row, and count as missing"
            self.findings.add(Finding("unmatched_rows", cause))

    def unlisted(self, rows: list[Array] | None) -> int:
        """How many cells in some lists of rows (None for all cells) have no row in the table."""
        if rows is None:
            return int(np.count_nonzero(self._rows < 0))
        return sum(int(np.count_nonzero(self._rows[part[slab]] < 0)) for part in rows for slab in slabs(len(part)))

    def head(self, column: str, length: int) -> pa.Array:
        """Some cells' values. In a table of cells, they are in its own order."""
        return self._data[column][:length] if self._by_name else self.read(column, 0, length).array

    def read(self, column: str, start: int, stop: int) -> Values:
        rows = self._rows[start:stop]
        return Values(self._data[column].take(pa.array(rows, mask=rows < 0)))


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
    likely = (name for name in found if plain_header(name) == "feed_name" or not _counts_up(table[name]))
    return next(likely, (headed or found)[0])


def _counts_up(column: pa.ChunkedArray) -> bool:
    head = [str(value) for value in column[:20].to_pylist()]
    return any(head == [str(first + i) for i in range(len(head))] for first in (0, 1))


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
