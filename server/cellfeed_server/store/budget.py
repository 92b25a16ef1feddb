"""The one owner of `--memory`. Everything else asks it for room, and gives room back by dropping its grant."""

import threading
import time
from collections.abc import Callable
from enum import Enum, auto

from cellfeed_proto import limits
from cellfeed_server.store import policy

_SHORT_SECONDS = 2.0
_CONTENDED_SECONDS = 10.0
_PEAK_SECONDS = 60.0
_STARVED_SHARE = 1 / 4  # Of what frames have. Lacking more than this slows them.


class Use(Enum):
    CACHE = auto()
    EVICTED = auto()  # Pages that have left the cache, and that a window still holds.
    WINDOWS = auto()  # Rows that neither cache holds.
    INDEXES = auto()
    FRAMES = auto()


class NoRoom(Exception):
    """The rows do not fit in memory together. Ask for fewer."""


class Grant:
    __slots__ = ("_budget", "size", "use")

    def __init__(self, budget: "Budget", use: Use) -> None:
        self._budget = budget
        self.use = use
        self.size = 0

    def __del__(self) -> None:
        self._budget.resize(self, 0)


class Budget:
    """Grants add up to at most `limit`, but for errors in size estimates and the least that a stream needs.

    `evict` is asked to free some bytes of the cache. Any thread may call; `lock` also guards the cache's tables.
    """

    def __init__(self, limit: int, evict: Callable[[int], None]) -> None:
        self.limit = limit
        self._evict = evict
        self.lock = threading.RLock()
        self._used = dict.fromkeys(Use, 0)
        self._jobs = self._streams = self._least_for_frames = 0
        self._paused_streams = 0
        self._paused_at = -float("inf")
        self._paused_bytes = 0  # Of their frames, which are outside the budget.
        self._refused_at = self._peak_at = -float("inf")
        self._peak = 0

    @property
    def cached(self) -> int:
        return self._used[Use.CACHE] + self._used[Use.EVICTED]

    @property
    def for_streams(self) -> int:
        return self._used[Use.WINDOWS] + self._used[Use.INDEXES] + self._used[Use.FRAMES]

    @property
    def free(self) -> int:
        return self.limit - self.cached - self.for_streams

    @property
    def _owed_to_frames(self) -> int:
        """How far the streams are below their shares. The cache makes way for all of it at once."""
        shares = self._streams * policy.frame_room(self.limit, self._streams, 0) if self._streams else 0
        return max(shares - self._used[Use.FRAMES], 0)

    @property
    def frames_wait_for_evicted_pages(self) -> bool:
        """Small frames are slow to finish the windows that hold those pages, so waiting could last for good."""
        lacking = min(self._used[Use.EVICTED], self._owed_to_frames - min(self.free, 0))
        return lacking > _STARVED_SHARE * self._used[Use.FRAMES]

    @property
    def short(self) -> bool:
        """Whether room was refused a moment ago, so that whoever can spare some should."""
        return time.monotonic() - self._refused_at < _SHORT_SECONDS

    @property
    def is_wanted(self) -> bool:
        """Whether a job that is under way could use more room than is free."""
        return self._jobs > 0 and self.free < policy.WINDOWS_A_JOB * policy.window_limit(self.limit)

    def forget_peak(self) -> None:
        """For when jobs have given their room up, so that the recent past says nothing of what is needed."""
        with self.lock:
            self._peak = self.for_streams

    def room(self, disk: int) -> policy.Room:
        """What the policy decides by. Jobs get equal room for their windows while memory is contended."""
        contended = time.monotonic() - self._refused_at < _CONTENDED_SECONDS
        most = policy.window_limit(self.limit, max(self._jobs, 1) if contended else 1)
        free = self.free - self._owed_to_frames
        lull = max(self._peak - self.for_streams, 0)
        return policy.Room(free, disk, most, self._used[Use.WINDOWS], lull)

    def resize(self, grant: Grant, size: int) -> None:
        """Whether or not there is room."""
        with self.lock:
            self._used[grant.use] += size - grant.size
            grant.size = size

    def charge(self, use: Use, size: int) -> Grant:
        """Whether or not there is room."""
        grant = Grant(self, use)
        self.resize(grant, size)
        return grant

    def mark_evicted(self, grant: Grant) -> None:
        with self.lock:
            self._used[grant.use] -= grant.size
            self._used[Use.EVICTED] += grant.size
            grant.use = Use.EVICTED

    def make_room(self, size: int = 0) -> bool:
        """Evicts until `size` bytes are free, or will be once windows let go of evicted pages. True if they are."""
        with self.lock:
            if (lacking := size - self.free - self._used[Use.EVICTED]) > 0:
                self._evict(lacking)
            return size <= self.free

    def ask(self, use: Use, size: int, force: bool = False) -> Grant:
        """Room for a window's rows or index. Unless `force`, raises NoRoom in place of going over the budget."""
        with self.lock:
            if use is Use.INDEXES and size > policy.index_limit(self.limit, max(self._jobs, 1)) and not force:
                raise NoRoom
            possible = force or size <= self.limit - self.for_streams
            # An index need not wait for evicted pages to be let go: it is small, and frames shrink meanwhile.
            if size and not (possible and (self.make_room(size) or use is Use.INDEXES)):
                self._refused_at = time.monotonic()
                if not force:
                    raise NoRoom
            grant = self.charge(use, size)
            self._note_peak()
            return grant

    def _note_peak(self) -> None:
        now = time.monotonic()
        if self.for_streams >= self._peak or now - self._peak_at > _PEAK_SECONDS:
            self._peak = self.for_streams
            self._peak_at = now

    @property
    def share_of_a_job(self) -> int:
        return self.limit // max(self._jobs, 1)

    def count_jobs(self, jobs: int) -> None:
        self._jobs = jobs

    def open_stream(self, least: int) -> Grant | None:
        """Room for a new stream's frames, if they can have `least` bytes. End it with `close_stream`."""
        with self.lock:
            streams = self._streams + self._paused_streams + 1
            limits.within("the number of streams", streams, limits.STREAMS, "use fewer workers, or add a replica")
            if not policy.admits_stream(self.limit, self._least_for_frames, least):
                return None
            self._streams += 1
            self._least_for_frames += least
            return self.charge(Use.FRAMES, least)

    def close_stream(self, grant: Grant, least: int) -> None:
        with self.lock:
            self._streams -= 1
            self._least_for_frames -= least
            self.resize(grant, 0)

    def pause_stream(self, grant: Grant, least: int, held: int) -> None:
        """Until `resume_stream`, it has no share and takes none from others."""
        with self.lock:
            self.close_stream(grant, least)
            self._paused_streams += 1
            self._paused_bytes += held
            self._paused_at = time.monotonic()

    def resume_stream(self, grant: Grant, least: int, held: int) -> None:
        with self.lock:
            self._paused_streams -= 1
            self._paused_bytes -= held
            self._streams += 1
            self._least_for_frames += least
            self.resize(grant, least)

    def trusted_frame(self, sent_bytes: int) -> float:
        """The largest frame for a stream that has sent so much."""
        is_pausing = time.monotonic() - self._paused_at < _SHORT_SECONDS
        return policy.trusted_frame(self.limit, self._paused_bytes if is_pausing else 0, sent_bytes)

    def frame_room(self, grant: Grant, least: int, copies: int = policy.FRAME_COPIES) -> int:
        """The room for a stream's next frames. Its grant follows its share, as far as the cache has made way."""
        held_by_others = self._used[Use.FRAMES] - grant.size
        share = max(policy.frame_room(self.limit, self._streams, held_by_others, copies), least)
        if share != grant.size or self._owed_to_frames:
            with self.lock:
                self.make_room(max(share - grant.size, self._owed_to_frames))
                # Until it has, the streams that came first hold no more than the others can have.
                equal_part = (self._used[Use.FRAMES] + self.free) // self._streams
                self.resize(grant, max(min(share, equal_part, grant.size + self.free), least))
                self._note_peak()
        return grant.size
