"""The disk cache: a folder that outlives the server, and that one user's servers on a host may share.

Another user's folder is refused, and no other fault raises. Reads are checked, so writes need no journal: one appends
records, then writes their entries, and whatever a crash leaves fails its checksum. Servers share the size limit through
a counter file, from which each leases room a large piece at a time.
"""

import fcntl
import json
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np

from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array
from cellfeed_server.store import disk_rows, private
from cellfeed_server.store.disk_rows import ENTRY, HEADER, Files
from cellfeed_server.store.level import DiskLevel, entry_runs, file_name, version_name
from cellfeed_server.store.records import Records
from cellfeed_server.store.track import Track

_IN_USE_SECONDS = 60.0
_LEASE_SHARE, _LARGEST_LEASE = 1 / 64, 256 << 20
_FILE_OVERHEAD = 4_096 + 160  # The rest of its last block, and its entry in the folder.
_LEDGER = "ledger"
_RECORD = "place-record"
_LEARNT = ".learnt"
# What was learnt of sources saves far more time for its size than rows do, so a share of the cache is kept for it.
_LEARNT_SHARE, _LARGEST_LEARNT = 1 / 10, 1 << 30
_SWEEP_SECONDS, _SWEEP_REST = 5.0, 20  # Sweeps are so many seconds apart, or so many times as long as one takes.
_TOUCH_SECONDS, _FEWEST_TOUCHED = _IN_USE_SECONDS / 3, 1_000


def record_name(place: str) -> str:
    """The one file of a place that belongs to no version. It stays for as long as any other of that place."""
    return f"{digest(place)}-{_RECORD}"


def learnt_name(place: str, version: str, content: str) -> str:
    return file_name(place, version, content) + _LEARNT


class Disk(DiskLevel):
    title = "the disk cache"
    keeps_everything = True

    def __init__(self, folder: str, limit: int) -> None:
        super().__init__(os.path.join(os.path.abspath(folder), f"v{disk_rows.FORMAT}"))
        self.limit = limit
        self._counted = 0  # By all servers, leases included, when the counter was last read.
        self._leased, self._lease_lock = 0, threading.Lock()
        self._versions: set[str] = set()
        self._next_sweep = self._round_began = -float("inf")
        self._learnt_bytes = 0  # At the last sweep.
        self._round: list[str] = []  # Files in use, of which the first `_touched` have had their times renewed.
        self._touched = 0
        private.refuse_another_users(self.folder)
        with self._tolerant():
            private.make_folder(self.folder)
            private.close_files(self.folder, lambda name: name == _LEDGER or name.count("-") == 2)
            self._sweep(lambda name, status, used: used > limit)

    def __reduce__(self) -> tuple[Any, ...]:
        return _in_a_helper, (os.path.dirname(self.folder), self.limit)

    @property
    def used(self) -> int:
        return self._counted - self._leased

    @property
    def is_empty(self) -> bool:
        return False  # Another server may write to it at any time.

    @contextmanager
    def _counter(self) -> Iterator[None]:
        """Loads the count that all servers share, and stores it again, under their lock."""
        private.make_folder(self.folder)
        descriptor = private.open_file(os.path.join(self.folder, _LEDGER), os.O_RDWR | os.O_CREAT)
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
            self._counted = int.from_bytes(stored[:8], "little") if sound else _room_of(self._listing())
            yield
            os.pwrite(descriptor, self._counted.to_bytes(8, "little") * 2, 0)
        finally:
            os.close(descriptor)

    def _listing(self) -> list[tuple[str, os.stat_result]]:
        with os.scandir(self.folder) as entries:
            return [(entry.name, entry.stat()) for entry in entries if entry.name.count("-") == 2 and entry.is_file()]

    def _sweep(self, remove: Callable[[str, os.stat_result, int], bool]) -> None:
        """Recounts, then offers each file for removal, the longest unused first."""
        with self._lease_lock, self._counter():
            files = sorted(self._listing(), key=lambda file: file[1].st_mtime)
            self._counted = _room_of(files)
            self._leased = 0
            self._versions = {name.rpartition("-")[0] for name, _ in files}
            self._learnt_bytes = _room_of([file for file in files if file[0].endswith(_LEARNT)])
            left = Counter(name.partition("-")[0] for name, _ in files)
            for name, status in sorted(files, key=lambda file: (file[0].endswith(_RECORD), file[0].endswith(_LEARNT))):
                place = name.partition("-")[0]
                if (left[place] == 1 or not name.endswith(_RECORD)) and remove(name, status, self.used):
                    os.unlink(os.path.join(self.folder, name))
                    self._counted -= _room_for(status.st_size)
                    self._learnt_bytes -= _room_for(status.st_size) if name.endswith(_LEARNT) else 0
                    left[place] -= 1

    def recount(self) -> None:
        with suppress(OSError):
            self._versions = {name.rpartition("-")[0] for name, _ in self._listing()}

    def holds(self, place: str, version: str) -> bool:
        """Whether there were files of this version when the folder was last listed."""
        return version_name(place, version) in self._versions

    def drop_stale(self, current: list[tuple[str, str]]) -> None:
        """Removes the files of earlier versions of these (place, version) pairs."""
        places, versions = {digest(p) for p, _ in current}, {(digest(p), digest(v)) for p, v in current}

        def stale(name: str, *_: object) -> bool:
            place, version, _content = name.split("-")
            return place in places and (place, version) not in versions and not name.endswith(_RECORD)

        with self._tolerant():
            self._sweep(stale)

    def room(self, wanted: int) -> int:
        if self.paused:
            return 0
        with self._tolerant():
            if self.limit - self.used < wanted and (started := time.monotonic()) > self._next_sweep:
                self._next_sweep, recent = started + _SWEEP_SECONDS, time.time() - _IN_USE_SECONDS
                busy = self._files_in_use()

                def unused(name: str, status: os.stat_result, used: int) -> bool:
                    idle = name not in busy and status.st_mtime < recent
                    spared = name.endswith(_LEARNT) and self._learnt_bytes <= self.limit * _LEARNT_SHARE
                    return idle and not spared and self.limit - used < wanted

                self._sweep(unused)
                self._next_sweep = started + max(_SWEEP_SECONDS, _SWEEP_REST * (time.monotonic() - started))
            return self.limit - self.used
        return 0

    def files(self, track: Track) -> Files:
        if track not in self._files:
            names = [segment.file for segment in track.segments]
            with self._files_lock:
                self._files[track] = Files.of(self.folder, names, track.segment_starts)
        for name in self._due_for_a_touch():
            self.touch(name)
        return self._files[track]

    def touch(self, name: str) -> bool:
        with suppress(OSError):
            os.utime(os.path.join(self.folder, name))
            return True
        return False

    def _due_for_a_touch(self) -> list[str]:
        """Other servers judge from its time whether a file is in use. Many files are spread evenly over each round."""
        now = time.monotonic()
        if now - self._round_began > _TOUCH_SECONDS and self._touched >= len(self._round):
            self._round_began, self._touched, self._round = now, 0, list(self._files_in_use())
        with self._files_lock:
            share = min((now - self._round_began) / _TOUCH_SECONDS, 1)
            due = self._round[self._touched : _FEWEST_TOUCHED + int(share * len(self._round))]
            self._touched += len(due)
        return due

    def _heads(self, track: Track, rows: Array) -> Array:
        return np.full(len(track.segments), len(HEADER))

    def write(self, track: Track, segment: int, rows: Array, records: Records) -> None:
        offsets, rows = records.offsets, rows - track.segment_starts[segment]
        body, entries = records.data[offsets[0] : offsets[-1]], np.empty(len(rows), ENTRY)
        path, file_key = os.path.join(self.folder, track.segments[segment].file), self.files(track).keys[segment]
        with self._tolerant():
            if self._start_file(path, disk_rows.data_start(track.segments[segment].n_rows)) and self._take_room(
                len(body)
            ):
                disk_rows.describe(file_key, rows, offsets, records.data, _append(path, body.data), entries)
                with _opened(path, 0) as descriptor:
                    _write(descriptor, HEADER, 0)
                    for first, run in entry_runs(rows, entries):
                        _write(descriptor, run.tobytes(), disk_rows.data_start(first))

    def _start_file(self, path: str, data_start: int) -> bool:
        """Makes a file long enough for its entries, once. False if there is no room."""
        if _length(path) >= data_start:
            return True
        if not self._take_room(_room_for(data_start) - _length(path)):
            return False
        with self._lease_lock, self._counter(), _opened(path, os.O_CREAT) as descriptor:
            if os.fstat(descriptor).st_size < data_start:
                os.ftruncate(descriptor, data_start)
        return True

    def _take_room(self, size: int) -> bool:
        if self.paused or self.used + size > self.limit:
            return False
        with self._lease_lock:
            if self._leased < size:
                with self._counter():
                    lease = max(size - self._leased, min(int(self.limit * _LEASE_SHARE), _LARGEST_LEASE))
                    lease = max(min(lease, self.limit - self._counted), 0)
                    self._counted, self._leased = self._counted + lease, self._leased + lease
            if self._leased < size:
                return False
            self._leased -= size
            return True

    def recall(self, name: str) -> Any:
        """A small JSON value, or None if it is absent or damaged."""
        stored = self.recall_bytes(name)
        return None if stored is None else json.loads(stored)

    def recall_bytes(self, name: str) -> bytes | None:
        with suppress(OSError), open(os.path.join(self.folder, name), "rb", buffering=0) as file:
            checksum, _, data = file.read(min(os.fstat(file.fileno()).st_size, 2 * _LARGEST_LEARNT)).partition(b" ")
            if checksum == digest(name, data).encode():
                return data
        return None

    def keep(self, name: str, value: Any) -> None:
        """Stores a small JSON value, if there is room, in place of any other of that name."""
        self._keep_bytes(name, json.dumps(value).encode())

    @property
    def largest_learnt(self) -> float:
        return min(self.limit * _LEARNT_SHARE / 4, _LARGEST_LEARNT)

    def keep_learnt(self, name: str, data: bytes) -> None:
        """`keep`, for a `learnt_name`. Nothing is stored that would take most of the share of such files."""
        if len(data) <= self.largest_learnt:
            self._keep_bytes(name, data)

    def _keep_bytes(self, name: str, data: bytes) -> None:
        stored = f"{digest(name, data)} ".encode() + data
        with suppress(OSError):
            os.unlink(os.path.join(self.folder, name))
        with self._tolerant():
            if self._take_room(_room_for(len(stored))):
                with _opened(os.path.join(self.folder, name), os.O_CREAT) as descriptor:
                    _write(descriptor, stored, 0)


@cache
def _in_a_helper(folder: str, limit: int) -> Disk:
    """Making a Disk lists the whole folder, so a helper process makes one, and not one for each task."""
    return Disk(folder, limit)


@contextmanager
def _opened(path: str, flags: int) -> Iterator[int]:
    descriptor = private.open_file(path, os.O_WRONLY | flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _room_for(size: int) -> int:
    """The most of the disk that a file takes."""
    return size + _FILE_OVERHEAD


def _room_of(files: list[tuple[str, os.stat_result]]) -> int:
    return sum(_room_for(status.st_size) for _, status in files)


def _length(path: str) -> int:
    try:
        return os.stat(path).st_size
    except FileNotFoundError:
        return 0


def _append(path: str, data: memoryview) -> int:
    """Gives the offset at which the data begins. The system keeps appends by several writers apart."""
    with _opened(path, os.O_APPEND) as descriptor:
        if os.write(descriptor, data) != len(data):
            raise OSError("the disk is full")
        return os.lseek(descriptor, 0, os.SEEK_CUR if len(data) else os.SEEK_END) - len(data)


def _write(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    if os.pwrite(descriptor, data, offset) != len(data):
        raise OSError("the disk is full")
