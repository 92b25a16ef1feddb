"""The level below RAM: rows on a local disk, each read alone and checked. It is the disk cache, or else scratch.

Any row may be lost at any time, and no fault raises: a failed write pauses writing, and a failed read is a miss.
"""

import logging
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from cellfeed_proto import limits
from cellfeed_proto.errors import Exhausted, one_line
from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array, address
from cellfeed_server.sources.base import offsets_of, runs
from cellfeed_server.store import disk_rows
from cellfeed_server.store.disk_rows import ENTRY, Files
from cellfeed_server.store.records import Records
from cellfeed_server.store.track import Track

log = logging.getLogger("cellfeed")
_PAUSE_SECONDS = 30.0
_LONGEST_READ = 1 << 30


def file_name(place: str, version: str, content: str) -> str:
    """Files with the same place and another version are stale."""
    return f"{version_name(place, version)}-{digest(content)}"


def version_name(place: str, version: str) -> str:
    """What the names of one version's files have before their last dash."""
    return f"{digest(place)}-{digest(version)}"


class DiskLevel(ABC):
    """It holds a file for each segment, under the segment's name for it. Any thread may call."""

    title: str  # For the log.
    keeps_everything: bool  # Whether it takes all rows that are read, or only those that a job would read again.

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.faults = 0
        self._paused_until = -float("inf")
        self._files: weakref.WeakKeyDictionary[Track, Files] = weakref.WeakKeyDictionary()
        self._files_lock = threading.Lock()

    @property
    @abstractmethod
    def is_empty(self) -> bool:
        """True only if it is sure to hold no row."""

    @abstractmethod
    def room(self, wanted: int) -> int:
        """Bytes that may be written, after removing files that no stream is using if `wanted` calls for it."""

    @abstractmethod
    def write(self, track: Track, segment: int, rows: Array, records: Records) -> None:
        """Stores ascending rows of one segment, numbered as in the dataset, if there is room."""

    @abstractmethod
    def touch(self, name: str) -> bool:
        """Marks a file as in use. False if it is not there."""

    @abstractmethod
    def files(self, track: Track) -> Files:
        """They stay in `_files` for as long as the track lives."""

    @abstractmethod
    def _heads(self, track: Track, rows: Array) -> Array:
        """By segment, the offset of the first entry or -1. Only the segments of these ascending rows matter."""

    @property
    def paused(self) -> bool:
        return time.monotonic() < self._paused_until

    @contextmanager
    def _tolerant(self) -> Iterator[None]:
        try:
            yield
        except (OSError, Exhausted) as error:
            self.faults += 1
            if not self.paused:
                log.warning(f"{self.title} cannot be written", extra={"folder": self.folder, "cause": one_line(error)})
            self._pause()

    def _pause(self) -> None:
        self._paused_until = time.monotonic() + _PAUSE_SECONDS

    def _files_in_use(self) -> set[str]:
        with self._files_lock:
            tracks = [track for track in self._files if track.users]
        return {segment.file for track in tracks for segment in track.segments if segment.file}

    def look_up(self, track: Track, rows: Array, prefetch: bool = False) -> Array:
        """The entries of ascending rows."""
        entries = np.zeros(len(rows), ENTRY)
        if self.is_empty:
            return entries
        files = self.files(track)
        where = files.paths, files.starts, files.shared, self._heads(track, rows), rows
        if prefetch:
            disk_rows.ask_for_entries(*where)
        disk_rows.look_up(*where, entries, limits.MESSAGE_BYTES, prefetch)
        # A damaged entry must not claim memory, so one that is far larger than the track's rows is checked now.
        usual = (1 << 20) + 1000 * track.total_bytes // max(track.n_rows, 1)
        self._drop_unsound(track, rows, entries, np.flatnonzero(entries["size"] > usual))
        return entries

    def _drop_unsound(self, track: Track, rows: Array, entries: Array, places: Array) -> None:
        if len(places):
            scratch = np.empty(int(entries["size"][places].max()), np.uint8)
            targets = np.full(len(places), address(scratch))
            entries[places[~self.read_into(track, rows[places], entries[places], targets)]] = 0

    def look_up_for_reading(self, track: Track, rows: Array) -> Array:
        """`look_up`, and the system starts to read the rows."""
        return self.look_up(track, rows, prefetch=True)

    def look_up_verified(self, track: Track, rows: Array) -> Array:
        """`look_up`, where a row that fails its checksum is absent."""
        entries = self.look_up_for_reading(track, rows)
        self._drop_unsound(track, rows, entries, np.flatnonzero(entries["offset"]))
        return entries

    def read_into(self, track: Track, rows: Array, entries: Array, targets: Array) -> Array:
        """Reads ascending rows to their addresses. True for each one that is sound."""
        good = np.empty(len(rows), np.bool_)
        if len(rows):
            disk_rows.read_rows(*self._files[track], rows, entries, targets, good)
        self.faults += not good.all()
        return good

    def read(self, track: Track, rows: Array) -> Records | None:
        """Ascending rows, if all are there and sound."""
        entries = self.look_up(track, rows)
        offsets = offsets_of(entries["size"])
        if not entries["offset"].all() or offsets[-1] > _LONGEST_READ:
            return None
        data = np.empty(offsets[-1], np.uint8)
        return (
            Records(offsets, data) if self.read_into(track, rows, entries, address(data) + offsets[:-1]).all() else None
        )


def entry_runs(rows: Array, entries: Array) -> Iterator[tuple[int, Array]]:
    """For each run of consecutive rows, its first row and its entries."""
    done = 0
    for first, end in zip(*(edges.tolist() for edges in runs(rows)), strict=True):
        yield first, entries[done : done + end - first]
        done += end - first
