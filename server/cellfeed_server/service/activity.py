"""Who is streaming, how far each job has come, and where its time goes: for status, metrics and housekeeping."""

import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from cachetools import TTLCache

from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.dataset.dataset import Dataset
from cellfeed_server.plan.listed import ListedPlan
from cellfeed_server.query.resolved import Resolved
from cellfeed_server.service.caller import Caller
from cellfeed_server.service.outlet import Outlet
from cellfeed_server.service.windows import SharedWindows, WindowIterator
from cellfeed_server.store import policy
from cellfeed_server.store.budget import Budget

_KEEP_JOB_SECONDS = 10
_STALLED_SECONDS = 2
_LONGEST_STEP_SECONDS = 30  # Of a trainer that is slow, and not paused.
_EARLIER_JOBS, _EARLIER_SECONDS, _SHOWN_HOSTS = 200, 600, 4
_HISTORY_TICKS = 6
_IDLE_SECONDS = 10
_REPORT_SECONDS = 5


class Wait(IntEnum):
    STORAGE = 0
    CPU = 1
    SENDING = 2


class Traffic(NamedTuple):
    cells: int = 0
    bytes: int = 0
    storage: float = 0.0  # Seconds of each `Wait`.
    cpu: float = 0.0
    sending: float = 0.0

    def plus(self, *others: "Traffic") -> "Traffic":
        return Traffic._make(map(sum, zip(self, *others, strict=True)))


class StreamMeter:
    """One open stream. Its own thread counts; any may read, or set `interrupted`."""

    def __init__(self, dataset: Dataset, caller: Caller, outlet: Outlet, windows: WindowIterator) -> None:
        self.dataset = dataset
        self.caller = caller
        self.outlet = outlet
        self.windows = windows
        self.cells = self.bytes = 0
        self.interrupted: str | None = None  # Why the stream must end at its next frame.
        self._state = [0.0, 0.0, 0.0], Wait.STORAGE, time.monotonic()  # Replaced whole, so that readers need no lock.

    def wait_for(self, what: Wait) -> None:
        now = time.monotonic()
        self._state = self._seconds(now), what, now

    def _seconds(self, now: float) -> list[float]:
        seconds, what, since = self._state
        seconds = seconds.copy()
        seconds[what] += now - since
        return seconds

    @property
    def untaken_for(self) -> float:
        """The seconds for which its last frame has waited to be taken."""
        _, what, since = self._state
        return time.monotonic() - since if what is Wait.SENDING else 0.0

    @property
    def stalled(self) -> bool:
        return self.untaken_for > _STALLED_SECONDS

    @property
    def is_paused(self) -> bool:
        return self.outlet.paused_bytes is not None

    def times(self) -> pb.Times:
        storage, cpu, sending = self._seconds(time.monotonic())
        return pb.Times(storage=storage, cpu=cpu, sending=sending)

    def traffic(self) -> Traffic:
        return Traffic(self.cells, self.bytes, *self._seconds(time.monotonic()))


class Progress:
    """How far a job's trainer has come, by its own reports. Positions count on from the start of epoch 0."""

    def __init__(self, epoch_length: int) -> None:
        self._length = epoch_length
        self._epoch = 0
        self.reached: int | None = None
        self._moved_at = time.monotonic()
        self._steps: deque[float] = deque(maxlen=2)  # When it was last seen to move.
        self._heard_at = -float("inf")
        self._limit = ""
        self._left = False

    def begin(self, epoch: int, position: int) -> None:
        self._epoch = epoch
        self.reached = position
        self._moved_at = time.monotonic()
        self._left = False

    def take(self, report: pb.ReportRequest) -> None:
        self._limit = report.limit
        self._heard_at = time.monotonic()
        if not report.HasField("reached") or self.reached is None or report.epoch < self._epoch:
            return
        self._epoch = report.epoch
        self._left = report.left
        if (reached := report.epoch * self._length + report.reached) > self.reached:
            self.reached = reached
            self._moved_at = time.monotonic()
            self._steps.append(self._moved_at)

    @property
    def is_still(self) -> bool:
        """Whether it has taken no batch for twice as long as its last step took. A slow trainer is not still."""
        if not self._steps:
            return True
        patience = min(max(2 * (self._steps[-1] - self._steps[0]), _STALLED_SECONDS), _LONGEST_STEP_SECONDS)
        return time.monotonic() - self._steps[-1] > patience

    @property
    def limit(self) -> str:
        """What the trainer says holds it back, or "" if it has not said so lately."""
        return self._limit if time.monotonic() - self._heard_at < _REPORT_SECONDS else ""

    @property
    def in_a_pass(self) -> bool:
        """A trainer works on what was sent ahead, after its streams have ended."""
        return bool(self.limit) and self.reached is not None and not self._left

    def place(self, sent: int) -> tuple[int, int]:
        """The epoch and position. The end of an epoch belongs to that epoch."""
        reached = sent if self.reached is None else self.reached
        epoch = max((reached - 1) // self._length, self._epoch)
        return epoch, reached - epoch * self._length

    def state(self, streaming: bool, sent: int) -> str:
        if not streaming and not self.in_a_pass:
            return "finished" if self.place(sent)[1] == self._length else "idle"
        still = self.reached is not None and time.monotonic() - self._moved_at > _IDLE_SECONDS
        return "idle" if still and self.limit in ("trainer", "") else "running"


@dataclass(eq=False)
class JobRecord:
    """The streams that share windows, as status shows them. It outlasts them for a moment, to span epochs."""

    query: Resolved
    trainer: pb.StreamRequest.Trainer
    windows: SharedWindows
    streams: set[StreamMeter] = field(default_factory=set)
    instances: set[int] = field(default_factory=set)
    ended: Traffic = field(default_factory=Traffic)  # Of its streams that have ended.
    position: int = 0  # Of the last of those.
    idle_since: float = field(default_factory=time.monotonic)
    history: deque[tuple[float, Traffic]] = field(default_factory=lambda: deque(maxlen=_HISTORY_TICKS))
    hosts: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.progress = Progress(self.query.plan.length)

    @property
    def is_paused(self) -> bool:
        """Or has no stream."""
        return all(stream.is_paused for stream in self.streams)

    @property
    def holds_memory(self) -> bool:
        return any(not stream.is_paused or stream.windows.holds_any for stream in self.streams)

    def traffic(self) -> Traffic:
        return self.ended.plus(*(stream.traffic() for stream in self.streams))

    def status(self) -> pb.StatusResponse.Job:
        (then, before), now, traffic, tally = self.history[0], time.monotonic(), self.traffic(), self.windows.tally
        waits = {
            "trainer": traffic.sending - before.sending,
            "storage": traffic.storage - before.storage,
            "server CPU": traffic.cpu - before.cpu,
        }
        furthest = max((stream.windows.position for stream in self.streams), default=self.position)
        epoch, position = self.progress.place(furthest)
        is_listed = isinstance(self.query.plan, ListedPlan)
        asked = tally.ram + tally.disk + tally.source
        return pb.StatusResponse.Job(
            name=self.trainer.name or self.trainer.job or self.query.identity[:8],
            user=self.trainer.user,
            client=", ".join(sorted(self.hosts)[:_SHOWN_HOSTS]) + ", ..." * (len(self.hosts) > _SHOWN_HOSTS),
            state=self.progress.state(bool(self.streams), furthest),
            dataset=self.query.dataset.name,
            streams=len(self.streams),
            world_size=max(self.trainer.world_size, 1),
            epoch=epoch,
            position=position % self.query.plan.length if is_listed else position,
            epoch_length=0 if is_listed else self.query.plan.length,
            cells_per_second=(traffic.cells - before.cells) / max(now - then, 1e-3),
            hit_rate=1 - tally.source / asked if asked else 0.0,
            limit=self.progress.limit or max(waits, key=waits.__getitem__),
        )


class Activity:
    """Any thread may call."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self._lock = budget, threading.Lock()
        self._jobs: dict[Hashable, JobRecord] = {}
        # All but those that had given up everything at the last tick, so that they cost a new stream nothing.
        self._holding: set[JobRecord] = set()
        self._ended: dict[str, Traffic] = defaultdict(Traffic)  # For each dataset.
        self._earlier: TTLCache[Hashable, pb.StatusResponse.Job] = TTLCache(_EARLIER_JOBS, _EARLIER_SECONDS)

    @contextmanager
    def streaming(
        self, key: Hashable | None, new_job: Callable[[], JobRecord], new_stream: Callable[[JobRecord], StreamMeter]
    ) -> Iterator[StreamMeter]:
        """A stream of the job under `key`. None stands for a job of its own, which ends with it."""
        own_key = object() if key is None else key
        with self._lock:
            if own_key not in self._jobs:
                self._earlier.pop(own_key, None)
                self._jobs[own_key] = new_job()
                self._jobs[own_key].history.append((time.monotonic(), Traffic()))
            job = self._jobs[own_key]
            job.streams.add(stream := new_stream(job))
            self._holding.add(job)
            self._count_jobs()
            self._take_back_windows()
        try:
            yield stream
        finally:
            stream.windows.close()
            traffic, name = stream.traffic(), job.query.dataset.name
            with self._lock:
                job.streams.discard(stream)
                job.ended, job.position, job.idle_since = (
                    job.ended.plus(traffic),
                    stream.windows.position,
                    time.monotonic(),
                )
                self._ended[name] = self._ended[name].plus(traffic)
                if not job.streams:
                    self._holding.discard(job)
                if key is None:
                    del self._jobs[own_key]
                self._count_jobs()

    def _count_jobs(self) -> None:
        self._budget.count_jobs(sum(not job.is_paused for job in self._holding))

    def streams(self) -> list[StreamMeter]:
        with self._lock:
            return [stream for job in self._jobs.values() for stream in job.streams]

    def statuses(self) -> list[pb.StatusResponse.Job]:
        with self._lock:
            return [job.status() for job in self._jobs.values()]

    def earlier_statuses(self) -> list[pb.StatusResponse.Job]:
        with self._lock:
            return list(self._earlier.values())

    def report(self, dataset: str, report: pb.ReportRequest) -> None:
        with self._lock:
            for job in self._jobs.values():
                if report.instance in job.instances and job.query.dataset.name == dataset:
                    job.progress.take(report)

    def by_dataset(self) -> tuple[dict[str, Traffic], Counter[str]]:
        """All traffic so far, and the number of open streams."""
        with self._lock:
            traffic, streams = defaultdict(Traffic, self._ended), Counter[str]()
            for job in self._jobs.values():
                name = job.query.dataset.name
                traffic[name] = traffic[name].plus(*(stream.traffic() for stream in job.streams))
                streams[name] += len(job.streams)
            return traffic, streams

    def pause_the_still(self) -> None:
        """Takes their shares of memory from the streams whose trainers have stopped taking batches."""
        with self._lock:
            for job in self._holding:
                for stream in job.streams:
                    if stream.stalled and job.progress.is_still:
                        stream.outlet.pause()
            self._count_jobs()

    def _end_the_longest_paused(self) -> None:
        """Only that frees frames which are on their way. Their trainers ask again when they go on."""
        room = policy.paused_limit(self._budget.limit)
        for stream in sorted(self.streams(), key=lambda stream: stream.untaken_for):
            room -= stream.outlet.paused_bytes or 0
            if room < 0 and stream.is_paused:
                stream.caller.cancel()

    def _take_back_windows(self) -> None:
        """From paused streams if anyone has a use for the room, and from a stalled rank if room was refused."""
        is_wanted = self._budget.is_wanted
        is_short = self._budget.short
        for job in self._holding:
            has_others = not all(stream.stalled for stream in job.streams)
            for stream in job.streams:
                is_due = (is_wanted and stream.is_paused) or (is_short and has_others and stream.stalled)
                if is_due and stream.windows.holds_any:
                    stream.windows.release()
                    job.windows.stop_waiting()
                    self._budget.forget_peak()

    def tick(self) -> None:
        """Once a second: forgets idle jobs, and takes back memory that others need."""
        with self._lock:
            self._holding = {job for job in self._jobs.values() if job.holds_memory}
        self.pause_the_still()
        self._end_the_longest_paused()
        now = time.monotonic()
        is_short = self._budget.short
        is_starved = self._budget.frames_wait_for_evicted_pages
        with self._lock:
            self._take_back_windows()
            for key, job in list(self._jobs.items()):
                job.history.append((now, job.traffic()))
                if is_starved:
                    job.windows.free_evicted_pages()
                if not job.streams and (is_short or now - job.idle_since > _KEEP_JOB_SECONDS):
                    job.windows.stop_waiting()
                    if not job.progress.in_a_pass:
                        self._earlier[key] = self._jobs.pop(key).status()
