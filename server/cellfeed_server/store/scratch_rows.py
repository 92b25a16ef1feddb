"""Rows in scratch space, for a server with no disk cache. They go with the process, and no other can open them."""

import threading
import time
from collections.abc import Iterable

import numpy as np

from cellfeed_proto.native import Array
from cellfeed_server.sources.matrices import scratch
from cellfeed_server.sources.matrices.scratch import GrowingScratch, Scratch
from cellfeed_server.store import disk_rows
from cellfeed_server.store.disk_rows import ENTRY, Files
from cellfeed_server.store.level import DiskLevel, entry_runs, version_name
from cellfeed_server.store.records import Records
from cellfeed_server.store.track import Segment, Track

_DISK_SHARE = 1 / 2  # Of the room that the disk would have without these rows.
_LARGEST_STEP = 64 << 20


class _SegmentRows:
    """What a file of the disk cache holds. Its room is given back when the last reference goes."""

    __slots__ = ("entries", "last_used", "records", "size")

    def __init__(self, segment: Segment) -> None:
        self.entries = Scratch(ENTRY.itemsize * segment.n_rows, optional=True)
        # Entries that were never written must read as zeros, and not lie beyond the end of the file.
        self.entries.write(np.zeros(1, ENTRY), self.entries.size - ENTRY.itemsize)
        self.records = GrowingScratch(min(int(segment.row_bytes * segment.n_rows), _LARGEST_STEP), optional=True)
        self.size = 0
        self.last_used = time.monotonic()


class ScratchRows(DiskLevel):
    """`most` limits its bytes, in place of a share of the free disk. It writes nothing to a file system in memory."""

    title = "scratch space"
    keeps_everything = False

    def __init__(self, most: int | None = None) -> None:
        super().__init__(scratch.folder())
        self.used = 0
        self._most = most
        self._kept: dict[str, _SegmentRows] = {}
        self._anchor: Scratch | None = None  # Keeps the descriptor open, and every record away from offset 0.
        self._lock = threading.Lock()
        scratch.OPTIONAL_USERS.add(self)

    @property
    def limit(self) -> int:
        """It follows the free disk, so that servers which share one never fill it."""
        without_these = scratch.free_disk() + self.used
        return int(without_these * _DISK_SHARE) if self._most is None else min(self._most, without_these)

    @property
    def is_empty(self) -> bool:
        return not self._kept

    def room(self, wanted: int) -> int:
        if self.paused:
            return 0
        limit = self.limit
        if limit - self.used < wanted:
            busy = self._files_in_use()
            with self._lock:
                for name in sorted(self._kept.keys() - busy, key=lambda name: self._kept[name].last_used):
                    if limit - self.used < wanted:
                        self._remove(name)
        return max(limit - self.used, 0)

    def keep_only(self, versions: Iterable[tuple[str, str]]) -> None:
        """Removes the rows of all but these (place, version) pairs."""
        current = {version_name(*pair) for pair in versions}
        with self._lock:
            for name in [name for name in self._kept if name.rpartition("-")[0] not in current]:
                self._remove(name)

    def give_way(self) -> None:
        """A copy that a source cannot be read without has found the disk full."""
        self._pause()
        self.keep_only([])

    def _remove(self, name: str) -> None:
        self.used -= self._kept.pop(name).size

    def write(self, track: Track, segment: int, rows: Array, records: Records) -> None:
        rows = rows - track.segment_starts[segment]
        body = records.data[records.offsets[0] : records.offsets[-1]]
        entries = np.empty(len(rows), ENTRY)
        with self._tolerant():
            if (kept := self._take_room(track.segments[segment], body.nbytes + entries.nbytes)) is not None:
                place = kept.records.append(body)
                disk_rows.describe(self.files(track).keys[segment], rows, records.offsets, records.data, place, entries)
                for first, run in entry_runs(rows, entries):
                    kept.entries.write(run, first * ENTRY.itemsize)

    def _take_room(self, segment: Segment, size: int) -> _SegmentRows | None:
        with self._lock:
            if self.paused or self.used + size > self.limit:
                return None
            self._anchor = self._anchor or Scratch(0)
            kept = self._kept[segment.file] = self._kept.get(segment.file) or _SegmentRows(segment)
            kept.size += size
            self.used += size
            return kept

    def touch(self, name: str) -> bool:
        if (kept := self._kept.get(name)) is not None:
            kept.last_used = time.monotonic()
        return kept is not None

    def files(self, track: Track) -> Files:
        assert self._anchor is not None
        if track not in self._files:
            names = [segment.file for segment in track.segments]
            with self._files_lock:
                self._files[track] = Files.within(self._anchor.descriptor, names, track.segment_starts)
        return self._files[track]

    def _heads(self, track: Track, rows: Array) -> Array:
        heads = np.full(len(track.segments), -1)
        now = time.monotonic()
        for number in np.flatnonzero(np.diff(np.searchsorted(rows, track.segment_starts))).tolist():
            if (kept := self._kept.get(track.segments[number].file)) is not None:
                heads[number] = kept.entries.start
                kept.last_used = now
        return heads
