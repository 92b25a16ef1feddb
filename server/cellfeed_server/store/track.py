"""A track: one record for each row of a dataset, cut into pages. Matrices, obsm and text are all tracks."""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array
from cellfeed_server.sources.base import offsets_of
from cellfeed_server.store.packing import Records
from cellfeed_server.store.page import Page

_READ_ENTRIES = 400_000  # Enough to dwarf the Python around a read; few enough to stay in the processor's cache.
_TAPED_READS = 4
_MOST_ENTRIES = 8_000_000
_MOST_ROWS = 1 << 16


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
    taped: bool = False  # Whether rows are packed as they are read, so that a long read needs little room.

    def paging(self, track_rows: int) -> tuple[int, int]:
        """Rows in a page, and the most rows worth reading at once."""
        entries = max(self.row_entries, 1.0)
        read = min(max(_READ_ENTRIES / entries, 1), _MOST_ROWS / 4)
        # Small datasets get small pages, so that a cache or a replica can hold a fair share of them.
        page = min(read, max(track_rows / 256, 16))
        if self.aligned:
            step = int(self.chunk_rows) if self.chunk_rows > 1 else 64 if page >= 64 else 1
            page = min(max(1, int(page) // step) * step, 2 * _MOST_ENTRIES / entries + 1)
        else:
            # A chunk on a page's edge is decoded for both neighbours, so a page spans many.
            most = max(_MOST_ENTRIES / entries, self.chunk_rows)
            read = max(read, min(16 * self.chunk_rows, most))
            page = min(read, max(track_rows / 256, 8 * self.chunk_rows, 16))
        page = min(math.ceil(page), _MOST_ROWS)
        return page, max(page, int(read)) * (_TAPED_READS if self.taped else 1)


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
    """The layout is fixed. What follows it is the RAM cache's, and is guarded by the cache's lock."""

    segments: list[Segment]
    tally: Tally = field(default_factory=Tally)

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
        self._row_bytes = np.array([segment.row_bytes + 8 for segment in self.segments])
        self._seen = [1.0, 1.0]  # Bytes read so far: actual, and as first estimated.

        self.pages: dict[int, Page] = {}
        self.addresses = np.zeros(self.n_pages, np.int64)  # 0 unless the page is in RAM.
        self.sizes = np.zeros(self.n_pages, np.int64)  # Bytes charged to the budget, from the moment of a claim.
        self.pins = np.zeros(self.n_pages, np.int32)
        self.used = np.zeros(self.n_pages, np.int64)  # The clock at each page's last use.
        self.clock = 0  # Rows asked for.
        self.loading: dict[int, threading.Event] = {}
        self.users = 0

    def pages_of(self, rows: Array) -> Array:
        return np.searchsorted(self.page_starts, rows, "right") - 1

    def row_bytes(self, pages: Array) -> Array:
        """The estimated size of a row in each page."""
        return self._row_bytes[self.page_segment[pages]] * (self._seen[0] / self._seen[1])

    def page_bytes(self, pages: Array) -> Array:
        return (self.row_bytes(pages) * (self.page_starts[pages + 1] - self.page_starts[pages])).astype(np.int64) + 8

    @property
    def total_bytes(self) -> int:
        return int(self._row_bytes @ np.diff(self.segment_starts) * self._seen[0] / self._seen[1])

    def read(self, segment: int, rows: Array) -> Records:
        """Rows of one segment, numbered as in the dataset, from the source."""
        reader = self.segments[segment].read
        assert reader is not None
        records = reader(rows - self.segment_starts[segment])
        actual, estimated = float(records.offsets[-1]) + 8 * len(rows), self._row_bytes[segment] * len(rows)
        self._seen = [self._seen[0] + actual, self._seen[1] + estimated]
        return records

    def chunk_rows_touched(self, rows: Array) -> float:
        """How many rows' worth of source chunks must be read to get `rows`, which are ascending and distinct."""
        total = 0.0
        cuts = np.searchsorted(rows, self.segment_starts)
        for number in np.flatnonzero(np.diff(cuts)):
            segment, local = self.segments[number], rows[cuts[number] : cuts[number + 1]] - self.segment_starts[number]
            first, last = local // segment.chunk_rows, np.ceil((local + 1) / segment.chunk_rows)
            chunks = (last - np.maximum(first, np.r_[0, last[:-1]])).sum()
            total += min(chunks * segment.chunk_rows, segment.n_rows)
        return total
