"""The disk cache: a folder that outlives the server and may be shared with others on the host.

Nothing here raises for a fault of the folder's. Reads are checked, so writes need no journal: a writer takes room
under a lock, then writes records, then their entries, and whatever a crash leaves fails its checksum.
"""

import fcntl
import json
import logging
import os
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from cellfeed_proto.errors import one_line
from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array, address
from cellfeed_server.sources.base import offsets_of
from cellfeed_server.store import disk_rows
from cellfeed_server.store.disk_rows import ENTRY, HEADER, Files
from cellfeed_server.store.packing import Records
from cellfeed_server.store.track import Track

log = logging.getLogger("cellfeed")
_PAUSE_SECONDS = 30.0
_IN_USE_SECONDS = 60.0
_LONGEST_READ = 1 << 30
_RECORD = "place-record"


def file_name(place: str, version: str, content: str) -> str:
    """Files with the same place and another version are stale."""
    return f"{digest(place)}-{digest(version)}-{digest(content)}"


def record_name(place: str) -> str:
    """The one file of a place that belongs to no version. It stays for as long as any other of that place."""
    return f"{digest(place)}-{_RECORD}"


class Disk:
    def __init__(self, folder: str, limit: int) -> None:
        self.folder, self.limit = os.path.join(os.path.abspath(folder), f"v{disk_rows.FORMAT}"), limit
        self.used = 0
        self.faults = 0
        self._versions: set[str] = set()
        self._paused_until = self._swept_at = self._touched_at = -float("inf")
        self._files: weakref.WeakKeyDictionary[Track, Files] = weakref.WeakKeyDictionary()
        with self._tolerant():
            os.makedirs(self.folder, mode=0o700, exist_ok=True)
            self._sweep(lambda name, status, used: used > limit)

    def __reduce__(self) -> tuple[Any, ...]:
        return Disk, (os.path.dirname(self.folder), self.limit)

    @property
    def paused(self) -> bool:
        return time.monotonic() < self._paused_until

    @contextmanager
    def _tolerant(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.faults += 1
            if not self.paused:
                log.warning("the disk cache cannot be written", extra={"folder": self.folder, "cause": one_line(error)})
            self._paused_until = time.monotonic() + _PAUSE_SECONDS

    @contextmanager
    def _ledger(self) -> Iterator[None]:
        """Loads `used` from the count that all servers share, and stores it again, under their lock."""
        os.makedirs(self.folder, mode=0o700, exist_ok=True)
        descriptor = os.open(os.path.join(self.folder, "ledger"), os.O_RDWR | os.O_CREAT, 0o666)
        try:
            deadline = time.monotonic() + 2  # A frozen server must not hold up the others.
            while True:
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    if time.monotonic() > deadline:
                        raise
                    time.sleep(0.0005)
            stored = os.pread(descriptor, 16, 0)
            sound = len(stored) == 16 and stored[:8] == stored[8:]
            self.used = int.from_bytes(stored[:8], "little") if sound else sum(s.st_size for _, s in self._listing())
            yield
            os.pwrite(descriptor, self.used.to_bytes(8, "little") * 2, 0)
        finally:
            os.close(descriptor)

    def _listing(self) -> list[tuple[str, os.stat_result]]:
        with os.scandir(self.folder) as entries:
            return [(entry.name, entry.stat()) for entry in entries if entry.name.count("-") == 2 and entry.is_file()]

    def _sweep(self, remove: Callable[[str, os.stat_result, int], bool]) -> None:
        """Recounts, then offers each file for removal, the longest unused first."""
        with self._ledger():
            files = sorted(self._listing(), key=lambda file: file[1].st_mtime)
            self.used = sum(status.st_size for _, status in files)
            self._versions = {name.rpartition("-")[0] for name, _ in files}
            left = Counter(name.partition("-")[0] for name, _ in files)
            for name, status in sorted(files, key=lambda file: file[0].endswith(_RECORD)):
                place = name.partition("-")[0]
                if (left[place] == 1 or not name.endswith(_RECORD)) and remove(name, status, self.used):
                    os.unlink(os.path.join(self.folder, name))
                    self.used -= status.st_size
                    left[place] -= 1

    def recount(self) -> None:
        with suppress(OSError):
            self._versions = {name.rpartition("-")[0] for name, _ in self._listing()}

    def holds(self, place: str, version: str) -> bool:
        """Whether there were files of this version when the folder was last listed."""
        return f"{digest(place)}-{digest(version)}" in self._versions

    def drop_stale(self, current: list[tuple[str, str]]) -> None:
        """Removes the files of earlier versions of these (place, version) pairs."""
        places, versions = {digest(p) for p, _ in current}, {(digest(p), digest(v)) for p, v in current}

        def stale(name: str, *_: object) -> bool:
            place, version, _content = name.split("-")
            return place in places and (place, version) not in versions and not name.endswith(_RECORD)

        with self._tolerant():
            self._sweep(stale)

    def room(self, wanted: int) -> int:
        """Bytes that may be written, after removing files that no stream is using if `wanted` calls for it."""
        if self.paused:
            return 0
        with self._tolerant():
            if self.limit - self.used < wanted and time.monotonic() - self._swept_at > 5:
                self._swept_at, recent = time.monotonic(), time.time() - _IN_USE_SECONDS
                busy = {segment.file for track in list(self._files) if track.users for segment in track.segments}

                def unused(name: str, status: os.stat_result, used: int) -> bool:
                    idle = name not in busy and status.st_mtime < recent
                    return idle and self.limit - used < wanted

                self._sweep(unused)
            return self.limit - self.used
        return 0

    def files(self, track: Track) -> Files:
        if track not in self._files:
            names = [segment.file for segment in track.segments]
            self._files[track] = Files.of(self.folder, names, track.segment_starts)
        if time.monotonic() - self._touched_at > _IN_USE_SECONDS / 3:
            # Other servers judge from its time whether a file is in use.
            self._touched_at = time.monotonic()
            for name in {s.file for other in list(self._files) if other.users for s in other.segments if s.file}:
                with suppress(OSError):
                    os.utime(os.path.join(self.folder, name))
        return self._files[track]

    def look_up(self, track: Track, rows: Array, prefetch: bool = False) -> Array:
        """The entries of ascending rows."""
        files, entries = self.files(track), np.zeros(len(rows), ENTRY)
        disk_rows.look_up(files.paths, files.starts, rows, entries, prefetch)
        # A damaged entry must not claim more memory than any row of this track could need.
        entries[entries["size"] > (1 << 20) + 1000 * track.total_bytes // max(track.n_rows, 1)] = 0
        return entries

    def read_into(self, track: Track, rows: Array, entries: Array, targets: Array) -> Array:
        """Reads ascending rows to their addresses. True for each one that is sound."""
        good = np.empty(len(rows), np.bool_)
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

    def write(self, track: Track, segment: int, first_row: int, records: Records) -> None:
        """Stores consecutive rows if there is room. `first_row` is numbered as in the dataset."""
        row, (offsets, data) = first_row - int(track.segment_starts[segment]), records
        body, entries = data[offsets[0] : offsets[-1]], np.empty(len(offsets) - 1, ENTRY)
        file_key, start = self.files(track).keys[segment], disk_rows.data_start(track.segments[segment].n_rows)
        with self._tolerant(), self._extended(track.segments[segment].file, start, len(body)) as (descriptor, place):
            if descriptor >= 0:
                disk_rows.describe(file_key, row, offsets, data, place, entries)
                _write(descriptor, HEADER, 0)
                _write(descriptor, body.data, place)
                _write(descriptor, entries.tobytes(), disk_rows.data_start(row))

    @contextmanager
    def _extended(self, name: str, least: int, size: int) -> Iterator[tuple[int, int]]:
        """Adds `size` bytes to a file, at `least` or later. Gives a descriptor (-1 if full) and their offset."""
        path, descriptor, place = os.path.join(self.folder, name), -1, 0
        try:
            if not self.paused and self.used + size <= self.limit:
                with self._ledger():
                    length = os.path.getsize(path) if os.path.exists(path) else 0
                    place = max(length, least)
                    if self.used + place + size - length <= self.limit:
                        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
                        os.ftruncate(descriptor, place + size)
                        self.used += place + size - length
            yield descriptor, place
        finally:
            if descriptor >= 0:
                os.close(descriptor)

    def recall(self, name: str) -> Any:
        """A small JSON value, or None if it is absent or damaged."""
        with suppress(OSError, ValueError):
            with open(os.path.join(self.folder, name), encoding="ascii") as file:
                checksum, text = file.read(1 << 20).split(" ", 1)
            if checksum == digest(name, text):
                return json.loads(text)
        return None

    def keep(self, name: str, value: Any) -> None:
        """Stores a small JSON value, if there is room, in place of any other of that name."""
        text = json.dumps(value)
        stored = f"{digest(name, text)} {text}".encode()
        with suppress(OSError):
            os.unlink(os.path.join(self.folder, name))
        with self._tolerant(), self._extended(name, 0, len(stored)) as (descriptor, place):
            if descriptor >= 0 and place == 0:
                _write(descriptor, stored, 0)


def _write(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    if os.pwrite(descriptor, data, offset) != len(data):
        raise OSError("the disk is full")
