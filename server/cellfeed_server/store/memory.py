"""The memory budget, and the pages that fill whatever of it is not reserved.

Epochs are scans: under LRU each page would be evicted just before its next use. So a page is admitted only into free
room, and then stays, which makes the hit rate equal to the cached share. Room is made in two cases only: streams need
it, or pages have gone out of use.
"""

import threading
import time

import numpy as np

from cellfeed_proto.native import Array
from cellfeed_server.store.track import Track

_STALE_AFTER_PASSES = 2.5
_PEAK_SECONDS = 60.0
_FAIR_SECONDS = 10.0
_INDEX_SHARE = 1 / 8


class Memory:
    """`cached + reserved + frames <= limit`, but for errors in size estimates and while pages are leaving.

    Hold `lock` for every method but the last two.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.lock = threading.RLock()
        self.tracks: set[Track] = set()
        self.cached = 0
        self.kept_back = limit // 32  # For frames, so that a new stream can always start.
        self.frames = 0  # Written by the event loop alone, as is `jobs`.
        self.jobs = 1
        self.reserved = 0  # For the spans' indexes, and `windows`.
        self.windows = 0  # Rows that wait in RAM outside the cache.
        self.short_at = -float("inf")  # When a request for room last failed.
        self._peak, self._peak_at = 0, 0.0

    @property
    def free(self) -> int:
        """Room for pages and windows."""
        return self.limit - max(self.kept_back, self.frames) - self.cached - self.reserved

    @property
    def short(self) -> bool:
        return time.monotonic() - self.short_at < 2

    def fair(self, share: float) -> float:
        """The most that one window may take, in bytes. Jobs divide it between them while memory is short."""
        return share * self.limit / (self.jobs if time.monotonic() - self.short_at < _FAIR_SECONDS else 1)

    @property
    def obtainable(self) -> int:
        return self.free + sum(int(track.sizes[_evictable(track)].sum()) for track in self.tracks)

    def margin(self, window: int) -> int:
        """Room to leave free beside a new window of this size, for it and the windows that will follow."""
        now = time.monotonic()
        if self.windows + window >= self._peak or now - self._peak_at > _PEAK_SECONDS:
            self._peak, self._peak_at = self.windows + window, now
        return max(window, max(2 * window, self._peak) - self.windows)

    def evict_stale(self, wanted: int) -> None:
        """Frees up to `wanted` bytes of pages that no stream has been asking for."""
        for track in sorted(self.tracks, key=lambda track: track.users):
            horizon = _STALE_AFTER_PASSES * track.n_rows * track.users
            if self.free < wanted and track.clock >= horizon:
                self._evict(track, _evictable(track) & (track.used <= track.clock - horizon), wanted - self.free)

    def evict(self, wanted: int) -> None:
        """Frees up to `wanted` bytes of any pages that are not in use this moment."""
        self.evict_stale(wanted)
        for track in sorted(self.tracks, key=lambda track: -int(track.sizes.sum())) if self.free < wanted else ():
            self._evict(track, _evictable(track), wanted - self.free)

    def leaving(self, track: Track) -> Array:
        """Marks the pages that must go to meet the budget, but are in use.

        Among many jobs a page may never be out of use, so new spans leave these alone until the old ones end.
        """
        self.evict(0)
        if self.free >= 0 or not self.cached:
            return np.zeros(track.n_pages, np.bool_)
        sizes = track.sizes * (track.addresses != 0)
        return (sizes > 0) & (np.cumsum(sizes) - sizes < -self.free / self.cached * sizes.sum())

    def _evict(self, track: Track, candidates: Array, size: int) -> None:
        pages = np.flatnonzero(candidates) if size > 0 else np.empty(0, np.int64)
        pages = pages[np.argsort(track.used[pages], kind="stable")]
        pages = pages[: np.searchsorted(np.cumsum(track.sizes[pages]), size) + 1]
        self.cached -= int(track.sizes[pages].sum())
        track.addresses[pages] = track.sizes[pages] = 0
        for page in pages.tolist():
            del track.pages[page]

    def forget(self, track: Track) -> None:
        """Frees the pages of a track that is no longer served."""
        self._evict(track, _evictable(track), self.cached)
        if not track.sizes.any():
            self.tracks.discard(track)

    def reserve(self, size: int) -> bool:
        """Takes room for a span's index, evicting if need be."""
        with self.lock:
            if size > _INDEX_SHARE * self.limit / self.jobs:
                return False
            if self.free < size and self.obtainable + self.kept_back < size:
                self.short_at = time.monotonic()
                return False
            self.evict(size)
            self.reserved += size
            return True

    def release(self, size: int) -> None:
        with self.lock:
            self.reserved -= size


def _evictable(track: Track) -> Array:
    return (track.addresses != 0) & (track.pins == 0)
