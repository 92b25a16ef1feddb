"""What SOMA stores and plain TileDB arrays share: a pinned snapshot, row ids, matrices read by tile, and gaps."""

import re
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Generic, TypeVar
from urllib.parse import unquote, urlsplit

import numpy as np

from cellfeed_proto.errors import DataError, Error
from cellfeed_proto.findings import Subject
from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array
from cellfeed_server import helpers, owners
from cellfeed_server.config.options import SourceOptions, is_s3
from cellfeed_server.sources.base import CsrRows, Matrix, Meter, Stored, changed, read_by_slices, runs
from cellfeed_server.sources.empty_runs import Rows, beside, lost_among, merged, mostly_empty, nearly_empty, unwritten
from cellfeed_server.sources.findings import Findings
from cellfeed_server.sources.formats.tiledb import trial
from cellfeed_server.sources.matrices.sparse import from_entries, numeric
from cellfeed_server.sources.storage.clouds import s3_settings
from cellfeed_server.sources.storage.faults import passing_faults
from cellfeed_server.sources.storage.opening import open_folder
from cellfeed_server.sources.storage.web import proxy_for

Handle = TypeVar("Handle")
Result = TypeVar("Result")
Config = tuple[tuple[str, str], ...]

# TileDB's own budgets are gibibytes a read, and none of them is shared between reads.
_READ_BYTES = 2 << 30
_FEWEST_READS = 4
_READS = owners.Turns(_FEWEST_READS)
_BUDGET = "sm.mem.total_budget"
_BUDGETS = {"soma.init_buffer_bytes": str(32 << 20), _BUDGET: str(_READ_BYTES)}
# A tenth of the budget must hold the index of an array's tiles, or each read fails until the array is opened again.
# The budget is only a limit, so the index is taken to be far larger in memory than it has been seen to be.
_BUDGET_OVER_INDEX = 10
_INDEX_EXPANSION = 16
_TRIAL_BYTES = 50 << 30  # A store is given the time of a file of this size.
_MERGED_ROWS = 4096
_FEW_ROWS = 64  # Fewer are asked for one by one, in one query.
_STAMPED = re.compile(r"__(\d+)_(\d+)_")
Entries = tuple[Array, Array, Array]
Box = tuple[Rows, Rows]  # Rows and columns.
# A sparse array keeps no trace of a cell whose values are all zero. Up to so many in a row are taken to be such cells.
FEW_EMPTY_CELLS = 16
_REACH = 32  # Rows that are looked at on each side of a gap.


def allow_reads(threads: int, memory: int) -> None:
    """Lets this process read from TileDB on each of its threads, as far as it has a read's memory for each."""
    _READS.at_once = max(_FEWEST_READS, min(threads, memory // _READ_BYTES))


def context_config(uri: str, options: SourceOptions, metadata_bytes: int = 0) -> Config:
    """`metadata_bytes` is the stored size of an array's fragments' metadata, which follows its number of tiles."""
    config = _BUDGETS | (_s3_config(uri, options) if is_s3(uri) else {}) | options.tiledb_config
    budget = config[_BUDGET]
    needed = metadata_bytes * _INDEX_EXPANSION * _BUDGET_OVER_INDEX
    if budget.isdecimal() and needed > int(budget):
        config[_BUDGET] = str(1 << needed.bit_length())  # Few values, so that arrays share contexts.
    return tuple(sorted(config.items()))


def _s3_config(uri: str, options: SourceOptions) -> dict[str, str]:
    settings = s3_settings(urlsplit(uri).netloc, options)
    config = {
        "region": settings["region"],
        "request_timeout_ms": "30000",
        "no_sign_request": str(options.s3_anonymous).lower(),
        "requester_pays": str(bool(options.requester_pays)).lower(),
    }
    if endpoint := settings.get("endpoint"):
        config["scheme"], config["endpoint_override"] = endpoint.rstrip("/").split("://", 1)
        config["use_virtual_addressing"] = "false"
    if (proxy := proxy_for(endpoint or f"https://s3.{settings['region']}.amazonaws.com")) is not None:
        config["proxy_scheme"] = proxy.scheme
        config["proxy_host"] = proxy.hostname
        config["proxy_port"] = str(proxy.port or (443 if proxy.scheme == "https" else 80))
        config["proxy_username"] = unquote(proxy.username or "")
        config["proxy_password"] = unquote(proxy.password or "")
    return {f"vfs.s3.{name}": value for name, value in config.items()}


def pin(options: SourceOptions) -> int:
    """The time, in milliseconds, at which every array of a source is read."""
    if options.timestamp is not None and options.timestamp < 10**11:
        raise DataError(f"timestamp {options.timestamp} looks like seconds; give milliseconds since 1970")
    return options.timestamp or time.time_ns() // 1_000_000


def try_in_a_helper(kind: str, uri: str, options: SourceOptions) -> None:
    """Raises if the library crashes on a "tiledb" array or a "soma" experiment, or is stuck on it."""
    threading.Thread(target=trial.load, args=(kind,), daemon=True).start()  # Meanwhile.
    errand = helpers.Errand("TileDB", object(), _TRIAL_BYTES)
    helpers.FOR_STORES.call(errand, trial.open_all, kind, uri, dict(context_config(uri, options)), pin(options))


class Snapshot(Generic[Handle]):
    """One array at one time. Consolidation breaks open handles without changing the data, so those are reopened."""

    def __init__(self, uri: str, options: SourceOptions, timestamp: int, opener: Callable[[Config], Handle]) -> None:
        self._folder = open_folder(uri.removeprefix("file://"), options)
        sizes = {key: file.size for key, file in self._folder.listing().items()}
        self.stored_bytes = sum(sizes.values())
        metadata_bytes = sum(size for key, size in sizes.items() if key.endswith("__fragment_metadata.tdb"))
        self._opener = partial(opener, context_config(uri, options, metadata_bytes))
        self._timestamp = timestamp
        self._schemas = self._names("__schema")
        self._fragments = self._names("__fragments")
        # Deletes, and whether a fragment is visible yet, are recorded only among the commits.
        self.version = digest(*sorted(self._schemas | self._fragments | self._names("__commits")))
        self.handle = handle = self._opener()
        self._dense = False in (
            getattr(handle, "is_sparse", True),
            getattr(getattr(handle, "schema", None), "sparse", True),
        )

    def _names(self, under: str) -> set[str]:
        names = self._folder.children(under) or self._folder.children()
        return {name for name in names if (match := _STAMPED.match(name)) and int(match[1]) <= self._timestamp}

    def writes(self) -> list[tuple[int, int]]:
        """The first and last time of each fragment, in order. The two differ for one that was consolidated."""
        return sorted(map(_times, self._fragments))

    def created(self) -> int:
        return min((_times(name)[0] for name in self._schemas), default=0)

    def check(self) -> None:
        now = self._names("__fragments")
        merged = [_times(name) for name in now - self._fragments]
        # A dense fragment keeps no time for each cell, so one that ends after the pin is invisible at it.
        merged = [times for times in merged if not self._dense or times[1] <= self._timestamp]
        lost = map(_times, self._fragments - now)
        kept = all(any(low <= first and last <= high for low, high in merged) for first, last in lost)
        if not kept or not self._schemas <= self._names("__schema"):
            raise changed("was deleted or replaced")

    def read(self, action: Callable[[Handle], Result]) -> Result:
        with _READS.take(), passing_faults():
            try:
                with passing_faults():
                    return action(self.handle)
            except Error:
                raise
            except Exception:
                self.check()
                self.handle = self._opener()
                return action(self.handle)


def _times(name: str) -> tuple[int, int]:
    _, _, first, last, *_ = name.split("_")
    return int(first), int(last)


def watch(snapshots: Iterable[Snapshot[Any]]) -> tuple[str, Callable[[], None]]:
    """A source's version and its check."""
    listed = list(snapshots)

    def check() -> None:
        for snapshot in listed:
            snapshot.check()

    return digest(*(snapshot.version for snapshot in listed)), check


class Ids:
    """The stored coordinates of densely numbered rows. They are kept only if they have gaps."""

    def __init__(self, first: int, length: int, listed: Array | None = None) -> None:
        self.first = first
        self.length = length
        self._listed = listed

    @classmethod
    def of(cls, ids: Array) -> "Ids":
        ids = np.sort(ids.astype(np.int64, copy=False))
        if (ids[1:] == ids[:-1]).any():
            raise DataError("a table has repeated row ids; write the store again")
        first = int(ids[0]) if len(ids) else 0
        return cls(first, len(ids), ids if len(ids) and ids[-1] - first + 1 != len(ids) else None)

    def at(self, rows: Array) -> Array:
        return rows.astype(np.int64) + self.first if self._listed is None else self._listed[rows]

    def span(self, start: int, stop: int) -> tuple[int, int]:
        """The first and last id of rows that are at least one."""
        low, high = self.at(np.array([start, stop - 1])).tolist()
        return low, high

    def between(self, low: int, high: int) -> tuple[int, int]:
        """The start and stop of the rows whose ids are from `low` to `high`, both included."""
        if self._listed is not None:
            return int(self._listed.searchsorted(low)), int(self._listed.searchsorted(high, "right"))
        start, stop = (min(max(int(edge) - self.first, 0), self.length) for edge in (low, int(high) + 1))
        return start, stop

    def rows(self, ids: Array) -> Array:
        """The rows with these ids; -1 for an id that no row has."""
        ids = ids.astype(np.int64, copy=False)
        if self._listed is not None:
            rows = np.searchsorted(self._listed, ids).clip(max=self.length - 1)
            return np.where(self._listed[rows] == ids, rows, -1)
        rows = ids - self.first if self.first else ids
        inside = not len(rows) or (rows.min() >= 0 and rows.max() < self.length)
        return rows if inside else np.where((rows >= 0) & (rows < self.length), rows, -1)


class TiledMatrix(Matrix):
    """A sparse array. `fetch` gives the entries in inclusive ranges of row ids, in any order."""

    def __init__(
        self, cells: Ids, genes: Ids, dtype: Any, tile: int, size: int, meter: Meter, fetch: Callable[..., Entries]
    ) -> None:
        self._cells = cells
        self._genes = genes
        self._meter = meter
        self._fetch = fetch
        self.shape = (cells.length, genes.length)
        self.dtype = numeric(dtype, "the matrix")
        self.chunk_rows = self._tile = max(1, min(tile, cells.length))
        self._tile_bytes = size * self._tile // max(1, cells.length)
        self.storage = f"sparse, tiles of {self._tile:,} rows"

    def read(self, rows: Array) -> CsrRows:
        self._meter.add(self._tile_bytes * len(np.unique(rows // self._tile)))
        starts, stops = runs(rows)
        if len(rows) < _FEW_ROWS:
            return from_entries(len(rows), *self._entries(rows, starts, stops))
        # Tiles are read whole for each query, and TileDB is slow to test entries against many ranges.
        band = min(self._tile, _MERGED_ROWS)
        apart = np.flatnonzero(starts[1:] // band > (stops[:-1] - 1) // band)
        spans = zip(starts[np.r_[0, apart + 1], None], stops[np.r_[apart, -1], None], strict=True)
        parts = [self._entries(rows, *span) for span in spans]
        return from_entries(
            len(rows), *(parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True)))
        )

    def _entries(self, rows: Array, starts: Array, stops: Array) -> Entries:
        """Those in some ranges that belong to `rows`: each one's place among them, its gene and its value."""
        cell_ids, gene_ids, data = self._fetch(self._cells.at(starts), self._cells.at(stops - 1))
        places = _places(self._cells.rows(cell_ids), rows, starts[0], stops[-1])
        genes = self._genes.rows(gene_ids)
        if len(data) and (places.min() < 0 or genes.min() < 0):
            # Entries of cells or genes that the tables do not list belong to no row, as in a SOMA query.
            kept = (places >= 0) & (genes >= 0)
            places = places[kept]
            genes = genes[kept]
            data = data[kept]
        return places, genes, data


def _places(cells: Array, rows: Array, start: int, stop: int) -> Array:
    """The place among `rows`, or -1, of cells that are from `start` to `stop`, or are -1."""
    low, high = np.searchsorted(rows, [start, stop])
    if stop - start > len(cells):
        found = np.searchsorted(rows, cells).clip(max=len(rows) - 1)
        return np.where(rows[found] == cells, found, -1)
    among = np.full(stop - start + 1, -1, np.int64)
    among[rows[low:high] - start] = np.arange(low, high)
    return among[(cells - start).clip(-1)]


class TiledDense(Stored):
    """A dense array. `fetch` gives the rows and columns in two inclusive ranges of ids."""

    def __init__(
        self, cells: Ids, genes: Ids, dtype: Any, tile: tuple[int, int], meter: Meter, fetch: Callable[..., Array]
    ) -> None:
        self._cells = cells
        self._genes = genes
        self._meter = meter
        self._fetch = fetch
        self.shape = (cells.length, genes.length)
        self.dtype = np.dtype(dtype)
        self.chunk, width = (max(1, min(extent, size)) for extent, size in zip(tile, self.shape, strict=True))
        self.chunk_columns = width if width < genes.length else 0
        self.chunk_bytes = self.decode_bytes = self.chunk * width * self.dtype.itemsize
        self.storage = f"tiles of {self.chunk:,} rows"

    def read(self, starts: Array, stops: Array) -> Array:
        return read_by_slices(lambda start, stop: self.box(start, stop, 0, self.shape[1]), starts, stops, self.chunk)

    def box(self, start: int, stop: int, first: int, last: int) -> Array:
        ids = self._cells.at(np.arange(start, stop))
        columns = self._genes.at(np.arange(first, last))
        # Ids may have wide gaps, and a dense read fills them in.
        pieces = np.split(ids, np.flatnonzero(np.diff(ids) > self.chunk) + 1)
        parts = []
        for piece in pieces:
            box = self._fetch((int(piece[0]), int(piece[-1])), (int(columns[0]), int(columns[-1])))
            self._meter.add(box.nbytes)
            whole = box.shape == (len(piece), len(columns))
            parts.append(box if whole else box[np.ix_(piece - piece[0], columns - columns[0])])
        return (parts[0] if len(parts) == 1 else np.concatenate(parts)).astype(self.dtype, copy=False)


def gaps(boxes: Iterable[Box], shape: tuple[int, int]) -> list[Rows]:
    """The runs of rows that the boxes do not cover from the first column to the last."""
    corners = np.array(list(boxes), np.int64).reshape(-1, 2, 2)
    rows, columns = (np.unique([0, size, *corners[:, axis].clip(0, size).ravel()]) for axis, size in enumerate(shape))
    covered = np.zeros((len(rows) - 1, len(columns) - 1), np.bool_)
    for row_range, column_range in corners:
        down = rows.searchsorted(row_range.clip(0, shape[0]))
        across = columns.searchsorted(column_range)
        covered[down[0] : down[1], across[0] : across[1]] = True
    lacking = np.flatnonzero(~covered.all(axis=1))
    return merged(zip(rows[lacking].tolist(), rows[lacking + 1].tolist(), strict=True))


def long_gaps(written: Iterable[Rows], n_rows: int) -> list[Rows]:
    """The runs of rows that a sparse array has no entries for, if they are too long to be empty cells."""
    found = gaps([(rows, (0, 1)) for rows in written], (n_rows, 1))
    return [(start, stop) for start, stop in found if stop - start > FEW_EMPTY_CELLS]


def among_filled_cells(matrix: Matrix, runs: list[Rows]) -> list[Rows]:
    """Those runs of a sparse array that are not among raw droplets, where long runs of empty cells are ordinary."""

    def empty(rows: slice) -> Array:
        return nearly_empty(np.diff(matrix.read(np.arange(rows.start, rows.stop)).indptr), matrix.shape[1])

    def is_lost(number: int) -> bool:
        sides = beside(runs[number], matrix.shape[0], _REACH, empty)
        return not mostly_empty(sides)

    return lost_among(runs, is_lost)


def note_unwritten(findings: Findings, subject: Subject, runs: list[Rows], sparse: bool) -> None:
    if runs:
        state = "has no entries" if sparse else "was not written in full"
        findings.add(unwritten(f"its {subject.kind} {subject.name!r} {state}", subject, runs))
