"""How memory is divided: pure functions of sizes and use, with no files, threads or clocks.

Epochs are scans, so LRU would evict each page just before its next use. Instead a page is admitted only into free
room and then stays, which makes the hit rate equal to the cached share. Pages give way in three cases only: streams
need the room, the pages have gone out of use, or another track has far less than its part.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from cellfeed_proto.native import Array

WINDOWS_A_JOB = 2  # The one being sent, and the one being read.
FRAME_COPIES = 2  # Ours and gRPC's.
RING_SLOTS = 4  # In shared memory: one being written, one waiting, and two that a batch may straddle.
_WINDOW_SHARE = 0.4  # Of the budget. Two windows then leave room for indexes and frames.
_INDEX_SHARE = 1 / 8
_FRAME_SHARE = 1 / 16
_MOST_FRAME_SHARE = 1 / 2
LARGEST_FRAME = 4 << 20  # Larger ones lose more to page faults than they save in calls.
_EFFICIENT_FRAME = 256 << 10  # Below this, the calls around a frame cost more than its rows.
_SMALLEST_FRAME = 8 << 10
_WHOLE_PAGE_WASTE = 1.5  # Pages up to this many times their wanted rows are as well kept whole.
_DISK_SLACK = 1.1  # Page sizes are estimates, and a write that finds no room means a second read.
_STALE_AFTER_PASSES = 2.5
_FAIR_ENOUGH = 0.8
_PAUSED_BYTES = 256 << 20
_FIRST_FRAME = 64 << 10
_FRAMES_TO_GROW = 16


class Place(IntEnum):
    """Where the wanted rows of a page that is not in RAM wait until they are sent."""

    RAM = 0  # The page is cached.
    DISK = 1  # The page is in the disk cache, or is written to it.
    WINDOW = 2  # Only those rows are read, and they go with the window.


class Demand(NamedTuple):
    """The pages that a window needs and that are neither in RAM nor on their way."""

    page_bytes: Array
    wanted_bytes: Array  # Of the window's own rows.
    on_disk: Array
    uncached_bytes: int  # Of the whole track.


class Room(NamedTuple):
    free: int
    disk: int
    window_limit: float
    windows: int  # Bytes that windows' rows take now.
    lull: int  # How far streams' use of memory is below its recent peak.


def window_limit(budget: int, contending_jobs: int = 1) -> float:
    """The most that one window's own rows may take."""
    return _WINDOW_SHARE * budget / contending_jobs


def index_limit(budget: int, jobs: int) -> float:
    """The most that one window's index may take."""
    return _INDEX_SHARE * budget / jobs


def cache_room(free: int, window: int, windows: int = 0, lull: int = 0) -> int:
    """Free room, less what a new window and those after it will ask for."""
    return free - max(window, WINDOWS_A_JOB * window - windows, lull)


def bound_for_disk(demand: Demand, disk_room: int) -> Array:
    """The pages that are on disk, and as many more as it has room for."""
    return demand.on_disk | (np.cumsum(demand.page_bytes * ~demand.on_disk) * _DISK_SLACK <= disk_room)


def room_wanted(demand: Demand, room: Room) -> int:
    """The free room in which every page would be cached. Stale pages are evicted up to this."""
    window = min(int(demand.wanted_bytes[~bound_for_disk(demand, room.disk)].sum()), int(room.window_limit))
    return int(demand.page_bytes.sum()) - cache_room(0, window, room.windows, room.lull)


def place(demand: Demand, room: Room) -> Array | None:
    """A `Place` for each page, or None if the window is too large."""
    on_disk = bound_for_disk(demand, room.disk)
    whole = int(demand.page_bytes.sum())
    window = int(demand.wanted_bytes[~on_disk].sum())
    if whole <= room.free and (demand.uncached_bytes <= room.free or whole <= _WHOLE_PAGE_WASTE * window):
        return np.full(len(on_disk), Place.RAM)
    if window > room.window_limit:
        return None
    places = np.where(on_disk, Place.DISK, Place.WINDOW)
    neediest_first = np.argsort(on_disk, kind="stable")
    fitting = np.cumsum(demand.page_bytes[neediest_first]) <= cache_room(room.free, window, room.windows, room.lull)
    places[neediest_first[fitting]] = Place.RAM
    return places


def forecast(budget: int, disk: int, data_bytes: int, window_rows: int, row_bytes: float) -> tuple[int, float]:
    """For a lone stream: the rows in its windows and the share of its data that is cached, by the rules above."""
    free = budget - frame_room(budget, 1, 0)
    if data_bytes <= max(free, disk):
        return window_rows, 1.0
    uncached_row = row_bytes * (1 - disk / data_bytes)
    while window_rows > 1 and window_rows * uncached_row > window_limit(budget):
        window_rows = (window_rows + 1) // 2
    return window_rows, max(cache_room(free, int(window_rows * uncached_row)), disk, 0) / data_bytes


def stale_before(rows_asked: int, track_rows: int, users: int) -> float:
    """Pages last used at or before this count of rows asked are out of use. With no user, all are."""
    return rows_asked - _STALE_AFTER_PASSES * track_rows * users


def is_new(rows_asked: int, track_rows: int) -> bool:
    """Whether a track may yet borrow pages that it has not asked for. Until then, its idle kin keep theirs."""
    return stale_before(rows_asked, track_rows, 1) < 0


def due_to(cached: int, equal_part: int, wanted: int) -> int:
    """What a track may take from others. It stops short of an equal part, so that two never take turns to evict."""
    return min(wanted, int(_FAIR_ENOUGH * equal_part) - cached)


def victims(sizes: Array, last_used: Array, wanted: int, used_before: float = np.inf) -> Array:
    """The fewest pages that free `wanted` bytes, longest unused first. A size of 0 is a page that is not cached."""
    pages = np.flatnonzero((sizes > 0) & (last_used <= used_before))
    pages = pages[np.argsort(last_used[pages], kind="stable")]
    return pages[np.cumsum(sizes[pages]) - sizes[pages] < wanted]


def least_frame_room(row_bytes: float) -> int:
    return FRAME_COPIES * max(_SMALLEST_FRAME, int(row_bytes))


def admits_stream(budget: int, least_of_others: int, least: int) -> bool:
    """Frames may take half of the budget, or all of it for a lone stream."""
    return least_of_others + least <= budget * (_MOST_FRAME_SHARE if least_of_others else 1)


def paused_limit(budget: int) -> float:
    """The most that paused streams' frames may take, outside the budget. They are on their way, so cannot be freed."""
    return max(budget * _FRAME_SHARE, _PAUSED_BYTES)


def trusted_frame(budget: int, paused_bytes: int, sent_bytes: int) -> float:
    """While many streams are pausing, a new one may be next. So its frames grow only as they are taken."""
    return max(_FIRST_FRAME, sent_bytes / _FRAMES_TO_GROW) if paused_bytes > paused_limit(budget) / 4 else np.inf


def suits_a_ring(room: int) -> bool:
    """In less room, the socket's fewer and larger frames are the quicker."""
    return room >= RING_SLOTS * _EFFICIENT_FRAME


def frame_room(budget: int, streams: int, held_by_others: int, copies: int = FRAME_COPIES) -> int:
    """Streams share a sixteenth of the budget equally, or up to half of it where frames would otherwise be small."""
    share = max(budget * _FRAME_SHARE / streams, FRAME_COPIES * _EFFICIENT_FRAME)
    most = budget * _MOST_FRAME_SHARE
    return int(min(share, copies * LARGEST_FRAME, most / streams, most - held_by_others))
