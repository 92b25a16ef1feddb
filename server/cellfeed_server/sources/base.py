"""What every source offers. All of it may be called from several threads at once."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import pyarrow as pa

from cellfeed_proto.errors import DataError
from cellfeed_proto.native import Array
from cellfeed_server.sources.chunk_reader import ChunkLayout
from cellfeed_server.sources.findings import Findings

TILE_BYTES = 8 << 20
RNA = "rna"  # In any case, the modality that is X by default.
GENES = "Gene Expression"
# A column of types that has none of these is not 10x's: CELLxGENE keeps biotypes under the same name.
TENX_TYPES = {GENES, "Antibody Capture", "Antigen Capture", "CRISPR Guide Capture", "Multiplexing Capture", "Peaks"}
Packed = TypeVar("Packed")


class Meter:
    """Counts the bytes taken from storage."""

    def __init__(self) -> None:
        self.total = 0
        self.part_of: Meter | None = None  # It counts them too.
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Meter, ()

    def add(self, size: int) -> None:
        with self._lock:
            self.total += int(size)
        if self.part_of is not None:
            self.part_of.add(size)


class CsrRows(NamedTuple):
    """Rows as CSR with int64 offsets from 0. Columns may be unsorted, repeated or out of range; values may be zero."""

    indptr: Array
    indices: Array
    data: Array


class InFile(NamedTuple):
    """What a kernel needs to read an array by itself."""

    layout: ChunkLayout
    byte_ranges: Callable[[Array, Array], tuple[Array, Array]]  # Where in the file some ranges of entries lie.
    # Takes what gives the byte ranges to be read, which only a remote file needs to know.
    descriptor: Callable[[Callable[[], tuple[Array, Array]]], AbstractContextManager[int]]
    meter: Meter


class UnreadRows(NamedTuple):
    """Some rows of a CSR matrix, which the kernel that packs them reads from an open file."""

    rows: Array
    indptr: Array  # Of the whole matrix.
    indices: ChunkLayout
    data: ChunkLayout
    descriptor: int
    meter: Meter


class Tile(NamedTuple):
    """Part of an array, with the place of its first entry. It spans any axes after the second."""

    row: int
    column: int
    values: Array


class Stored:
    """An array read along its first axis. A band is the chunks that hold the same rows."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunk: int = 1  # Rows that can only be read together.
    chunk_columns: int = 0  # A chunk's width, if that is less than the array's.
    chunk_bytes: int = 0  # A chunk's decoded size, if it cannot be read in part.
    decode_bytes: int = 0  # The same, unless `tiles` decodes a chunk a little at a time.
    fast: bool = False
    kernel_reads: bool = False  # Whether `in_file` is worth trying.
    storage: str = ""

    def in_file(self) -> InFile | None:
        """None if kernels cannot read the array. It holds addresses, so it is only for this process."""
        return None

    def read(self, starts: Array, stops: Array) -> Array:
        """The ascending, disjoint, non-empty ranges end to end, contiguous and in native byte order."""
        raise NotImplementedError

    def slice(self, start: int, stop: int) -> Array:
        if stop <= start:
            return np.empty((0, *self.shape[1:]), self.dtype)
        return self.read(np.array([start], np.int64), np.array([stop], np.int64))

    def take(self, rows: Array) -> Array:
        return self.read(*runs(rows))

    def prepare(self) -> None:
        """Does any slow work that makes many reads cheaper."""

    def box(self, start: int, stop: int, first: int, last: int) -> Array:
        """`[start:stop, first:last]`, for whole chunks' columns in one band. Needed only with `chunk_columns`."""
        raise NotImplementedError

    def tiles(self, start: int, stop: int) -> Iterator[Tile]:
        """Rows of one band in parts of bounded size, from left to right. Every band is cut at the same columns."""
        if not self.chunk_columns:
            yield Tile(start, 0, self.slice(start, stop))
            return
        column_bytes = min(self.chunk, self.shape[0]) * math.prod(self.shape[2:]) * self.dtype.itemsize
        step = max(1, TILE_BYTES // (column_bytes * self.chunk_columns)) * self.chunk_columns
        for first in range(0, self.shape[1], step):
            yield Tile(start, first, self.box(start, stop, first, min(first + step, self.shape[1])))

    def tiles_of(self, rows: Array) -> Iterator[Tile]:
        """`take`, as tiles of its result."""
        for band in np.split(rows, np.flatnonzero(np.diff(rows // self.chunk)) + 1):
            for row, column, values in self.tiles(int(band[0]), int(band[-1]) + 1):
                low, high = np.searchsorted(rows, [row, row + len(values)]).tolist()
                if low < high:
                    yield Tile(low, column, values if high - low == len(values) else values[rows[low:high] - row])


class Matrix:
    """Cells by genes."""

    shape: tuple[int, int]
    dtype: np.dtype[Any]
    stored: int | None = None  # Entries, where that is known without reading them.
    chunk_rows: float = 1.0  # Rows that can only be read together, on average.
    aligned: bool = True  # Whether chunks begin where rows do.
    whole_bands: bool = False  # Whether a page spans a band of chunks, however many numbers that stores.
    whole_pass: bool = False  # Whether no row can be had without reading them all.
    sampled_share: float = 1.0  # Of a row's genes, that `sample` covers.
    decode_bytes: int = 0  # The largest chunk that must be decoded whole.
    fast: bool = False
    kernel_reads: bool = False  # Whether `read_into` can be expected to leave the reading to a kernel.
    storage: str = ""

    def read_into(self, pack: Callable[[CsrRows | UnreadRows], Packed], rows: Array) -> Packed:
        """`pack(self.read(rows))`, but free to leave the reading to `pack`."""
        return pack(self.read(rows))

    def read(self, rows: Array) -> CsrRows:
        """The rows, which are ascending, distinct and at least one."""
        raise NotImplementedError

    def read_in_parts(self, rows: Array) -> Iterator[CsrRows]:
        """`read`, perhaps a few rows at a time, so that each part is packed while it is in the processor's cache."""
        yield self.read(rows)

    def bands(self) -> Iterator[CsrRows]:
        """For `whole_pass`: every row in order, in parts of bounded size. The call itself does all of the reading."""
        raise NotImplementedError

    def prepare(self) -> None:
        """Does any slow work that the first read would."""

    def for_paging(self, row_bytes: float) -> "Matrix":
        """The same rows, in a form that is cheap to read page by page. `row_bytes` is a packed row's usual size."""
        return self

    def row_lengths(self, n_rows: int) -> Array | None:
        """The entries in each of the first rows, if that is known without reading them."""
        return None

    def sample(self, rows: Array) -> CsrRows:
        """Stands for `rows` in the fingerprint, and is cheap."""
        return self.read(rows)


class Values(NamedTuple):
    """Part of a column. Categoricals are dictionary arrays; `nullable` is true of types with a missing value."""

    array: pa.Array
    nullable: bool = False


class SourceTable:
    """A table of cells or genes."""

    length: int
    columns: list[str]

    def read(self, column: str | None, start: int, stop: int) -> Values:
        """Part of a column or, for None, of the row names."""
        raise NotImplementedError


class MemoryTable(SourceTable):
    """A small table held whole; or, with no names, a numbered one of any length."""

    def __init__(self, length: int, names: pa.Array | None = None, columns: dict[str, pa.Array] | None = None) -> None:
        self.length = length
        self._names = names
        self._data = columns or {}
        self.columns = list(self._data)

    def read(self, column: str | None, start: int, stop: int) -> Values:
        if column is not None:
            return Values(self._data[column][start:stop])
        return Values(pa.array(np.arange(start, stop)) if self._names is None else self._names[start:stop])


class Layer(NamedTuple):
    matrix: Matrix
    var: SourceTable


class Modality(NamedTuple):
    """A row for every cell of the source. Those of absent cells are empty."""

    layer: Layer
    present: Array | None  # bool [cell]; None if every cell is.


class Presence(NamedTuple):
    """Which of its genes each part of a source measured."""

    dataset_ids: list[str]
    measured: Array  # bool [dataset, gene]


class LocalFiles(Protocol):
    """A source's files, where they can be rewritten with no change of size or modification time."""

    def stamp(self) -> str:
        """Differs once a file is seen to have been touched in any way. Cheap enough for every read."""

    def changed_at(self) -> int:
        """The latest of their ctimes, in nanoseconds."""

    def sample_bytes(self) -> str:
        """A digest of the files' sizes and modification times, and of some of their bytes as they are now."""


@dataclass(eq=False)
class Source:
    """One file or store."""

    format: str
    obs: SourceTable
    layers: dict[str, Layer]
    obsm: dict[str, Stored]
    version: str  # Differs after any change to the stored data, but for one that `LocalFiles` is needed to see.
    check: Callable[[], None]  # Raises DataError if the source is no longer the one that was opened.
    meter: Meter
    findings: Findings = field(default_factory=Findings)
    session: Callable[[], AbstractContextManager[Any]] = nullcontext  # Makes a series of small reads cheaper.
    files: LocalFiles | None = None  # Set by a local folder whose files may be rewritten.
    # What else decides the rows that the stored bytes give. It is part of the fingerprint and the disk cache's names.
    reading: tuple[str, ...] = ()
    default_layer: str | None = None  # Stands for X in a dataset that has none.
    presence: Callable[[], Presence] | None = None
    graphs: dict[str, Callable[[], Matrix]] = field(default_factory=dict)  # obsp. Each is opened when it is used.
    # By path, the `RangedFile.stamp` of each file that opening read, its own first. Empty for stores and local HDF5.
    stamps: dict[str, str] = field(default_factory=dict)
    modalities: dict[str, Modality] | None = None  # MuData's.
    main_modality: str | None = None  # The one of them that `layers` are from.
    # If the file says that its X was log-transformed, as scanpy's uns["log1p"] does, the base. Else 0.
    said_log_base: float = 0.0


def changed(how: str) -> DataError:
    return DataError(
        f"it {how} while being served; restore it, or send the server SIGHUP to serve what is there now "
        "(write new files elsewhere, then rename them)"
    )


def runs(rows: Array) -> tuple[Array, Array]:
    """Ascending rows as the starts and stops of consecutive runs."""
    breaks = np.flatnonzero(rows[1:] != rows[:-1] + 1) + 1
    starts = np.concatenate((rows[:1], rows[breaks])).astype(np.int64)
    return starts, np.concatenate((rows[breaks - 1], rows[-1:])).astype(np.int64) + 1


def offsets_of(sizes: Array) -> Array:
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return offsets


def expand_ranges(starts: Array, stops: Array) -> Array:
    """Every number in the ranges."""
    offsets = offsets_of(stops - starts)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], stops - starts)


def read_by_slices(get: Callable[[int, int], Array], starts: Array, stops: Array, chunk: int) -> Array:
    """`Stored.read` over a library that reads slices. Ranges that share a chunk share a slice."""
    apart = np.flatnonzero(starts[1:] // chunk > (stops[:-1] - 1) // chunk) + 1
    parts = []
    for first, last in zip([0, *apart], [*apart, len(starts)], strict=True):
        low = int(starts[first])
        part = get(low, int(stops[last - 1]))
        parts.append(part if last - first == 1 else part[expand_ranges(starts[first:last], stops[first:last]) - low])
    whole = parts[0] if len(parts) == 1 else np.concatenate(parts)
    return np.ascontiguousarray(whole, whole.dtype.newbyteorder("="))
