"""A track: one record for each row of a dataset, cut into pages. Matrices, obsm and text are all tracks."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from cellfeed_proto import frames
from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array, kernel
from cellfeed_server.lazy import cached_property
from cellfeed_server.sources.base import expand_ranges, offsets_of
from cellfeed_server.store.policy import Place
from cellfeed_server.store.records import Records

_READ_ENTRIES = 400_000  # Enough to dwarf the Python around a read; few enough to stay in the processor's cache.
_KERNEL_READ_PAGES = 4
_MOST_ENTRIES = 8_000_000
_MOST_ROWS = 1 << 16
_FIRST_READ_ROWS = 2_048  # Until it is known how large the wanted rows are.
_TRIAL_ROWS = 128
_TRIALS_TO_DOUBLE = 3
_BYTES_A_PAGE, _BYTES_A_SEGMENT = 48, 1_500


class Lender(NamedTuple):
    """Somewhere that a segment's rows are cached already, for another track. Rows are numbered as in the segment."""

    place: Place
    has: Callable[[Array], Array]  # A mask over ascending rows.
    read: Callable[[Array], Records | None]  # None if some have gone since.


class Borrowing(Protocol):
    def is_possible(self, track: "Track") -> bool:
        """False if no segment has a lender, which is quick to tell."""

    def lenders(self, track: "Track", segment: int) -> list[Lender]:
        """Their records are as the track's own would be."""


@dataclass(frozen=True)
class Segment:
    """One source's share of a track."""

    n_rows: int
    read: Callable[[Array], Records] | None  # Takes ascending, distinct rows. None if the source lacks the track.
    file: str = ""  # Its name in the disk cache.
    row_bytes: float = 0.0  # An estimate of a record's size.
    row_entries: float = 1.0  # Numbers read for each row.
    chunk_rows: float = 1.0
    aligned: bool = True
    prepare: Callable[[], None] = field(default=lambda: None)  # Slow work to do before any read, outside the pool.
    kernel_reads: bool = False  # Whether rows are packed as they are read, so that a long read needs little room.
    whole_bands: bool = False  # Whether a page holds all the rows of its chunks, however many entries they have.
    whole_pass: bool = False  # Whether the source is read whole for the first of its rows.
    host: str = ""  # That its reads wait on, if any.
    kept: Callable[[], Lender] | None = None  # Gives what a whole pass has left.

    def paging(self, track_rows: int) -> tuple[int, int]:
        """Rows in a page, and the most rows worth reading at once."""
        entries = max(self.row_entries, 1.0)
        read = min(max(_READ_ENTRIES / entries, 1), _MOST_ROWS / 4)
        # Small datasets get small pages, so that a cache or a replica can hold a fair share of them.
        page = min(read, max(track_rows / 256, 16))
        if self.aligned:
            step = int(self.chunk_rows) if self.chunk_rows > 1 else 64 if page >= 64 else 1
            page = max(1, int(page) // step) * step
            if not self.whole_bands:
                page = min(page, 2 * _MOST_ENTRIES / entries + 1)
        else:
            # A chunk on a page's edge is decoded for both neighbours, so a page spans many.
            most = max(_MOST_ENTRIES / entries, self.chunk_rows)
            read = max(read, min(16 * self.chunk_rows, most))
            page = min(read, max(track_rows / 256, 8 * self.chunk_rows, 16))
        page = min(math.ceil(page), _MOST_ROWS)
        return page, max(page, int(read)) * (_KERNEL_READ_PAGES if self.kernel_reads else 1)


@dataclass
class Tally:
    """Rows asked for, by where they were found."""

    ram: int = 0
    disk: int = 0
    source: int = 0

    def add(self, other: "Tally") -> None:
        self.ram, self.disk, self.source = self.ram + other.ram, self.disk + other.disk, self.source + other.source


@dataclass(eq=False)
class Track:
    """The layout is fixed; the estimates of size improve as rows are read."""

    segments: list[Segment]
    tally: Tally = field(default_factory=Tally)
    sum_rows: Callable[[Records], Array] | None = None  # For packed rows, whose totals are kept with their pages.
    family: Hashable = None  # Equal for tracks of one thing, as before and after sources are added. None for no other.
    borrowing: Borrowing | None = None
    users: int = 0  # Streams and scans. The store counts them.

    def __post_init__(self) -> None:
        self.segment_starts = offsets_of(np.array([segment.n_rows for segment in self.segments]))
        self.n_rows = int(self.segment_starts[-1])
        self.page_rows, self.read_rows = np.array([segment.paging(self.n_rows) for segment in self.segments]).T
        edges = zip(self.segment_starts, self.segment_starts[1:], self.page_rows, strict=False)
        firsts = [np.arange(start, stop, step) for start, stop, step in edges]
        self.page_starts = np.concatenate([*firsts, [self.n_rows]]).astype(np.int64)
        self.page_segment = np.repeat(np.arange(len(firsts)), [len(first) for first in firsts])
        self.n_pages = len(self.page_segment)
        self.paging = digest(self.page_starts)
        self.overhead = 16 if self.sum_rows else 8  # A row's offset and total.
        self._row_bytes = np.array([segment.row_bytes + self.overhead for segment in self.segments])
        self._first_estimate = float(self._row_bytes @ np.diff(self.segment_starts))
        entries = sum(segment.row_entries * segment.n_rows for segment in self.segments)
        self.row_entries = entries / max(self.n_rows, 1)
        self._seen = [1.0, 1.0]  # Bytes read so far: actual, and as first estimated.

    def pages_of(self, rows: Array) -> Array:
        return np.searchsorted(self.page_starts, rows, "right") - 1

    def pages_holding(self, rows: Array) -> Array:
        """The pages that hold any of the ascending rows."""
        return np.flatnonzero(np.diff(np.searchsorted(rows, self.page_starts.astype(rows.dtype))))

    @property
    def scale(self) -> float:
        """The size of the pages that have been read, over the first estimate of it."""
        return self._seen[0] / self._seen[1]

    def first_row_bytes(self, pages: Array) -> Array:
        """The first estimate of a row's size in each page."""
        return self._row_bytes[self.page_segment[pages]]

    def page_bytes(self, pages: Array) -> Array:
        rows = self.page_starts[pages + 1] - self.page_starts[pages]
        return (self.first_row_bytes(pages) * self.scale * rows).astype(np.int64) + 8

    @property
    def table_bytes(self) -> int:
        """The memory that the track and its page table take with nothing cached, roughly."""
        return _BYTES_A_PAGE * self.n_pages + _BYTES_A_SEGMENT * len(self.segments)

    @property
    def total_bytes(self) -> int:
        return int(self._first_estimate * self.scale)

    def read(self, segment: int, rows: Array) -> Records:
        """Ascending rows of one segment, numbered as in the dataset: from a lender, or else from the source."""
        reader = self.segments[segment].read
        assert reader is not None
        rows = rows - self.segment_starts[segment]
        left = np.arange(len(rows))
        parts: list[tuple[Array, Records]] = []
        for lender in self._lenders(segment):
            found = lender.has(rows[left])
            if found.any() and (lent := lender.read(rows[left[found]])) is not None:
                parts.append((left[found], lent))
                left = left[~found]
                if not len(left):
                    break
        if len(left):
            parts.append((left, reader(rows[left])))
        return parts[0][1] if len(parts) == 1 else _in_order(parts)

    def lent_from(self, pages: Array) -> Array:
        """For each of some ascending pages, the `Place` of the lenders that have all of it, or WINDOW if none do."""
        found = np.full(len(pages), Place.WINDOW)
        if not len(pages) or self.borrowing is None or not self.borrowing.is_possible(self):
            return found
        segments = self.page_segment[pages]
        for own in np.split(np.arange(len(pages)), np.flatnonzero(np.diff(segments)) + 1):
            segment = int(segments[own[0]])
            if lenders := self.borrowing.lenders(self, segment):
                starts, stops = self.page_starts[pages[own]], self.page_starts[pages[own] + 1]
                rows = expand_ranges(starts, stops) - self.segment_starts[segment]
                places = np.minimum.reduce([np.where(one.has(rows), one.place, Place.WINDOW) for one in lenders])
                found[own] = np.maximum.reduceat(places, offsets_of(stops - starts)[:-1])
        return found

    def _lenders(self, segment: int) -> list[Lender]:
        return self.borrowing.lenders(self, segment) if self.borrowing and self.borrowing.is_possible(self) else []

    @cached_property
    def segment_of(self) -> dict[str, int]:
        """By the name of its file."""
        return {segment.file: number for number, segment in enumerate(self.segments)}

    def note_size(self, segment: int, records: Records) -> None:
        """Improves the estimates with some consecutive records of one segment."""
        n_rows = len(records.offsets) - 1
        actual, estimated = float(records.offsets[-1]) + self.overhead * n_rows, self._row_bytes[segment] * n_rows
        self._seen = [self._seen[0] + actual, self._seen[1] + estimated]

    def with_totals(self, records: Records) -> Records:
        """With totals if the track keeps them, and else without."""
        if self.sum_rows is None:
            return records._replace(totals=None)
        return records if records.totals is not None else records._replace(totals=self.sum_rows(records))

    def chunk_rows_touched(self, rows: Array) -> float:
        """How many rows' worth of source chunks must be read to get `rows`, which are ascending and distinct."""
        total = 0.0
        cuts = np.searchsorted(rows, self.segment_starts.astype(rows.dtype))
        for number in np.flatnonzero(np.diff(cuts)):
            segment, own = self.segments[number], rows[cuts[number] : cuts[number + 1]]
            chunks = _count_chunks(own, self.segment_starts[number], float(segment.chunk_rows))
            total += min(chunks * segment.chunk_rows, segment.n_rows)
        return total


class RowSizes:
    """The size of the rows that one reader wants, which may be a hundred times their track's mean."""

    def __init__(self, track: Track) -> None:
        self._track = track
        self._measured: tuple[float, float] | None = None  # As `scale` and `row_bytes`.

    @property
    def scale(self) -> float:
        """Their size, over the track's first estimate of it."""
        return self._track.scale if self._measured is None else self._measured[0]

    @property
    def row_bytes(self) -> float:
        return self._track.total_bytes / max(self._track.n_rows, 1) if self._measured is None else self._measured[1]

    def measure(self, scale: float, row_bytes: float) -> None:
        self._measured = scale, row_bytes

    def trials(self, places: Array) -> Array:
        """Numbers the reads of rows at some places. Until any is measured, they begin small and grow."""
        if self._measured is not None:
            return np.zeros_like(places)
        return (_TRIALS_TO_DOUBLE * np.log2(1 + np.minimum(places / _TRIAL_ROWS, _TRIAL_ROWS))).astype(np.int64)

    def read_rows(self, segments: Array) -> Array:
        """The most rows to read at once from each of some segments."""
        usual = self._track.read_rows[segments]
        if self._measured is None:
            return np.minimum(usual, _FIRST_READ_ROWS)
        return np.maximum(usual // max(int(self.scale / self._track.scale), 1), 1)


def _in_order(parts: list[tuple[Array, Records]]) -> Records:
    """Each part comes with the places of its records."""
    every = pa.concat_arrays([frames.records(records.offsets, records.data) for _, records in parts])
    _, offsets, data = every.take(np.argsort(np.concatenate([places for places, _ in parts]))).buffers()
    return Records(np.frombuffer(offsets, np.int64, len(every) + 1).copy(), np.frombuffer(data or b"", np.uint8).copy())


@kernel
def _count_chunks(rows: Array, first_row: int, chunk_rows: float) -> int:
    chunks = counted_to = 0
    for row in rows:
        first, last = int((row - first_row) // chunk_rows), math.ceil((row - first_row + 1) / chunk_rows)
        chunks, counted_to = chunks + last - max(first, counted_to), last
    return chunks
