"""A lab's own table of annotations, joined to a dataset's cells by name."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cellfeed_proto.errors import DataError, nearest, some
from cellfeed_proto.native import Array
from cellfeed_server.config.sheets import plain_header, read_sheet, typed
from cellfeed_server.dataset.genes import places
from cellfeed_server.dataset.members import Member
from cellfeed_server.dataset.text import as_text
from cellfeed_server.naming import naming
from cellfeed_server.sources.base import Values
from cellfeed_server.sources.notes import Notes, Subject
from cellfeed_server.sources.storage.files import PinnedFile

_NAME_HEADERS = (
    *("feed_name", "", "unnamed:_0", "__index_level_0__", "_index", "obs_names", "obs_name", "obs_id", "cell_name"),
    *("cell", "cell_id", "barcode", "barcodes", "cell_barcode", "index", "name"),
)
_SOURCE_HEADERS = ("source", "source_id")


class ObsFile:
    def __init__(self, path: str, key: str | None, members: list[Member], taken: set[str]) -> None:
        """`taken` is the column names that the dataset has already."""
        self.name, ids = path.rpartition("/")[2], pa.array([member.id for member in members], pa.large_string())
        with naming(path):
            self.version = PinnedFile(path).stamp()
            with open(path, "rb") as file:
                parquet = file.read(4) == b"PAR1"
            table, delimiter = (pq.read_table(path).unify_dictionaries(), None) if parquet else read_sheet(path)
            data = {name: table[name].combine_chunks() for name in table.column_names}
            names = as_text(data.pop(_name_column(table, key)))
            sources = _take_sources(data, ids)
            for nameless in ("", "__index_level_0__"):
                data.pop(nameless, None)
            if clash := [name for name in data if name in taken]:
                raise DataError(f"the dataset already has the column {some(clash)}; rename or remove it in the table")
            self._rows = _match(names, sources, members)
            self._data, doubts = data, {}
            for name in data if delimiter else ():
                data[name], doubts[name] = typed(name, data[name], delimiter or "")
            matched = int((self._rows >= 0).sum())
            if not matched:
                cells = as_text(members[0].column(None, 0, min(2, members[0].n_cells)).array).to_pylist()
                raise DataError(
                    f"none of its rows names a served cell: it has {some(names[:2].to_pylist())} and the cells are "
                    f"named like {some(cells)}; name the right column with obs_key"
                )
        self.columns = list(self._data)
        self.notes = Notes()
        for name, doubt in doubts.items():
            if doubt is not None:
                self.notes.add(f"{self.name}: column {name!r}: {doubt}", Subject("column", name))
        if matched < len(names):
            self.notes.add(f"{self.name}: {len(names) - matched:,} of its {len(names):,} rows match no cell")
        if matched < len(self._rows):
            self.notes.add(f"{self.name}: {len(self._rows) - matched:,} cells have no row, and count as missing")

    def unlisted(self, rows: Array | None) -> int:
        """How many of the cells (None for all) have no row in the table."""
        return int(np.count_nonzero((self._rows if rows is None else self._rows[rows]) < 0))

    def read(self, column: str, start: int, stop: int) -> Values:
        rows = self._rows[start:stop]
        return Values(self._data[column].take(pa.array(rows, mask=rows < 0)))


def _name_column(table: pa.Table, key: str | None) -> str:
    headers = {plain_header(name): name for name in reversed(table.column_names)}
    if key is not None:
        if key not in table.column_names and plain_header(key) not in headers:
            raise DataError(f"it has no column {key!r} for obs_key; {nearest(key, table.column_names)}")
        return key if key in table.column_names else headers[plain_header(key)]
    found = [headers[name] for name in _NAME_HEADERS if name in headers]
    found += [name for name in (table.schema.pandas_metadata or {}).get("index_columns", []) if isinstance(name, str)]
    if not found:
        raise DataError(
            f"its header ({some(table.column_names)}) has no column of cell names; "
            "put the header on the first line, and call that column feed_name or name it with obs_key"
        )
    # R and pandas put row numbers in a nameless first column when the names are in another.
    headed = [name for name in found if plain_header(name) not in ("", "unnamed:_0", "__index_level_0__")]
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


def _match(names: pa.Array, sources: Array | None, members: list[Member]) -> Array:
    """For each cell, its row in the table or -1."""
    encoded = names.dictionary_encode()
    keys = encoded.indices.fill_null(-1).to_numpy().astype(np.int64)
    cell_names = pa.chunked_array([as_text(member.column(None, 0, member.n_cells).array) for member in members])
    cells = pc.index_in(cell_names, value_set=encoded.dictionary).fill_null(-1).to_numpy().astype(np.int64)
    if sources is not None:
        owners = np.repeat(np.arange(len(members)), [member.n_cells for member in members])
        keys = np.where((keys >= 0) & (sources >= 0), keys * len(members) + sources, -1)
        cells = np.where(cells >= 0, cells * len(members) + owners, -1)
    remedy = "keep one row for each cell" if sources is not None or len(members) == 1 else "add a column feed_source"
    listed = np.flatnonzero(keys >= 0)
    listed = listed[np.argsort(keys[listed], kind="stable")]
    if len(twice := np.flatnonzero(np.diff(keys[listed]) == 0)):
        raise DataError(f"it has several rows for the cell {names[listed[twice[0]]].as_py()!r}; {remedy}")
    if not len(listed):
        return np.full(len(cells), -1, np.int32)
    rows = listed[np.searchsorted(keys[listed], cells).clip(max=len(listed) - 1)]
    rows = np.where(keys[rows] == cells, rows, -1).astype(np.int32)
    if len(shared := np.flatnonzero(np.bincount(rows[rows >= 0]) > 1)):
        remedy = "make the cells' names unique" if sources is not None or len(members) == 1 else remedy
        raise DataError(f"several served cells are named {names[shared[0]].as_py()!r}; {remedy}")
    return rows
