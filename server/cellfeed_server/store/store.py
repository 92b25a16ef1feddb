"""The two cache levels and the reading threads, as one thing that all streams share. Every call blocks."""

import os
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial

import numpy as np

from cellfeed_proto.native import Array
from cellfeed_server.store.disk import Disk
from cellfeed_server.store.held import Damaged, Held
from cellfeed_server.store.hold import Care, Hold, NoRoom, Task
from cellfeed_server.store.memory import Memory
from cellfeed_server.store.packing import Records
from cellfeed_server.store.track import Track

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_SCAN_BYTES = 32 << 20
_PIECE_BYTES = 1 << 20


class Cancelled(Exception):
    """Whoever asked has gone."""


def started_pool(threads: int, name: str) -> ThreadPoolExecutor:
    """A pool whose threads all exist from the start, so that the server's thread count is steady."""
    pool, barrier = ThreadPoolExecutor(threads, name), threading.Barrier(threads)
    wait([pool.submit(barrier.wait) for _ in range(threads)])
    return pool


class Store:
    def __init__(self, memory: int, disk: Disk | None = None, threads: int | None = None) -> None:
        self.memory, self.disk = Memory(memory), disk
        self.threads = threads or min(CORES + 1, 32)
        # Twice what one caller may use, so that one stuck on slow storage leaves threads for the rest.
        self._readers = started_pool(2 * self.threads, "read")

    def close(self) -> None:
        self._readers.shutdown(wait=False, cancel_futures=True)

    def count_user(self, tracks: Iterable[Track], change: int) -> None:
        """A track with no users gives up its pages to any that wants the room."""
        with self.memory.lock:
            for track in tracks:
                track.users += change

    @contextmanager
    def using(self, track: Track) -> Iterator[None]:
        self.count_user([track], 1)
        try:
            yield
        finally:
            self.count_user([track], -1)

    def hold(
        self, track: Track, rows: Array, stop: threading.Event, care: Care = Care.TRUST, must: bool = False
    ) -> Held:
        """Makes rows ready, in any order and with any repeats. The caller releases the result."""
        while True:
            attempt = Hold(self.memory, self.disk, track, rows, care)
            attempt.claim(must)
            try:
                self._run(attempt.tasks(), stop)
                for event in attempt.awaited:
                    while not event.wait(0.2):
                        if stop.is_set():
                            raise Cancelled
                if attempt.finish():
                    return attempt.held
            except BaseException:
                attempt.abandon()
                raise
            attempt.abandon()
            care = Care(min(care + 1, Care.AVOID))

    def _run(self, tasks: Iterable[Task], stop: threading.Event) -> None:
        """Only a few tasks are queued at a time, so callers take turns."""
        running: set[Future[None]] = set()
        try:
            for task in tasks:
                if len(running) >= self.threads:
                    done, running = wait(running, return_when=FIRST_COMPLETED)
                    for future in done:
                        future.result()
                if stop.is_set():
                    raise Cancelled
                running.add(self._readers.submit(task))
        finally:
            wait(running)
        for future in running:
            future.result()

    def scan(self, track: Track, rows: Array | None, stop: threading.Event) -> Iterator[Records]:
        """The records of ascending rows (None for all), in small pieces, by way of the cache."""
        total = track.n_rows if rows is None else len(rows)
        row_bytes = track.total_bytes // max(track.n_rows, 1) + 64
        step, piece = max(1, min(_SCAN_BYTES, self.memory.limit // 4) // row_bytes), max(1, _PIECE_BYTES // row_bytes)
        done, care = 0, Care.TRUST
        with self.using(track):
            while done < total:
                part = np.arange(done, min(done + step, total)) if rows is None else rows[done : done + step]
                if done + step < total:
                    # Ending on a page's edge keeps a tile from being read for two steps.
                    part = part[: np.searchsorted(part, track.page_starts[track.pages_of(part[-1:])[0]]) or None]
                try:
                    held = self.hold(track, part.astype(np.int64), stop, care, must=step <= piece)
                except NoRoom:
                    step //= 2
                    continue
                try:
                    for start in range(0, len(part), piece):
                        if stop.is_set():
                            raise Cancelled
                        slots = np.arange(start, min(start + piece, len(part)))
                        yield held.gather(slots)
                        done += len(slots)
                    care = Care.TRUST
                except Damaged:
                    care = Care(care + 1)
                finally:
                    held.release()

    def save(self, track: Track, pages: Array, stop: threading.Event) -> None:
        """Writes to disk those of `pages` that are only in RAM, as after the disk was full or emptied."""

        def save_one(disk: Disk, number: int) -> None:
            page, (first, last) = track.pages.get(number), track.page_starts[number : number + 2]
            if page is not None and not disk.look_up(track, np.arange(first, last))["offset"].all():
                disk.write(track, int(track.page_segment[number]), int(first), Records(page.offsets, page.buffer))

        if self.disk is not None:
            self._run(
                (partial(save_one, self.disk, page) for page in pages[track.addresses[pages] != 0].tolist()), stop
            )

    def cached(self, track: Track, rows: Array) -> int:
        """How many of the ascending rows are in either level."""
        found = track.addresses[track.pages_of(rows)] != 0
        if self.disk is not None:
            found |= self.disk.look_up(track, rows.astype(np.int64))["offset"] != 0
        return int(found.sum())
