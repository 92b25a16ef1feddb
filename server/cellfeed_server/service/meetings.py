"""Compares what the ranks of a job say they are doing. It changes no row, and may forget anything.

Two jobs can have one name, a job can be started again, and a rank can be epochs ahead. So a difference alone proves
nothing: each of two ranks must have done something that the other has not, with nobody else to account for it.
"""

import math
import os
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from cachetools import LRUCache

from cellfeed_proto import limits
from cellfeed_proto.errors import Error
from cellfeed_proto.findings import Finding
from cellfeed_proto.v1 import feed_pb2 as pb

_RECENT_SECONDS = 300
_MOST_ENTRIES = 50_000  # Over all jobs.
_ENTRIES_A_RANK = 32
_STREAMS_A_JOB = 256
_REQUEST_BYTES = 16 << 10  # Without its `others`.
_SHOWN = ("seed", "batch_size", "drop_last", "repeat")  # The other options are hashes.


@dataclass(eq=False)
class _Reader:
    """One dataset on one rank."""

    said: pb.MeetRequest
    made: float
    heard: float
    moved: float = -math.inf  # When it last took a batch.
    reached: int = 0
    met_in: int = 0  # The number of the last pass in which it had company.
    counted_in: int = 0  # And of the last that used that company up.
    spoke_here: bool = False  # Otherwise it is known only through another rank of its run.

    @property
    def is_reading(self) -> bool:
        """Whether its latest pass is more than a peek."""
        return bool(self.said.passes) and self.said.passes[-1].past_a_peek

    def may_be_of(self, run: str) -> bool:
        return self.said.run == run or (self.spoke_here and "" in (self.said.run, run))

    def lived_with(self, other: "_Reader") -> bool:
        return self.heard >= other.made and other.heard >= self.made


@dataclass
class _Attendance:
    """Each rank's passes over one stream, whichever of its datasets made them."""

    begun: Counter[int] = field(default_factory=Counter)
    began_at: dict[int, float] = field(default_factory=dict)
    met: Counter[int] = field(default_factory=Counter)  # Those that it ended, in company.
    met_at: dict[int, float] = field(default_factory=dict)

    def has_company(self, rank: int) -> bool:
        """Whether another rank has begun a pass that none of this rank's earlier ones was set against."""
        since = self.met_at.get(rank, -math.inf)
        began_since = any(when > since for other, when in self.began_at.items() if other != rank)
        return began_since or self._most_begun(rank) > self.met[rank]

    def use_company(self, rank: int, now: float) -> None:
        self.met[rank] = min(self.met[rank] + 1, self._most_begun(rank))
        self.met_at[rank] = now

    def _most_begun(self, rank: int) -> int:
        return max((count for other, count in self.begun.items() if other != rank), default=0)


@dataclass
class _Job:
    ranks: defaultdict[int, dict[int, _Reader]] = field(default_factory=lambda: defaultdict(dict))
    attendance: LRUCache[Hashable, _Attendance] = field(default_factory=lambda: LRUCache(_STREAMS_A_JOB))
    size: int = 1

    def attendance_of(self, said: pb.MeetRequest) -> _Attendance:
        return self.attendance.setdefault((said.run, said.stream), _Attendance())

    def entries(self, rank: int, me: _Reader) -> list[_Reader]:
        """Without those that are known to be of another run."""
        found = self.ranks.get(rank, {}).values()
        return [entry for entry in found if entry.may_be_of(me.said.run) and entry is not me]

    def others(self, me: _Reader) -> Iterator[_Reader]:
        return (entry for rank in self.ranks if rank != me.said.trainer.rank for entry in self.entries(rank, me))


class Meetings:
    """Any thread may call."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._started = time.monotonic()
        self._jobs: LRUCache[Hashable, _Job] = LRUCache(_MOST_ENTRIES, lambda job: min(job.size, _MOST_ENTRIES))
        self._by_instance: WeakValueDictionary[tuple[str, int], _Reader] = WeakValueDictionary()

    def meet(self, dataset: str, request: pb.MeetRequest) -> pb.MeetResponse:
        others = [_alone(said) for said in request.others]
        request = _alone(request)
        trainer = request.trainer
        limits.within("the number of requests passed on", len(others), 2 * _ENTRIES_A_RANK)
        limits.within("the world size", trainer.world_size, limits.WORLD_SIZE)
        for said in (request, *others):
            limits.within("the request's size", said.ByteSize(), _REQUEST_BYTES)
            if said.trainer.rank >= trainer.world_size:
                raise Error(f"rank {said.trainer.rank} of {trainer.world_size} does not exist; count ranks from 0")
        response = pb.MeetResponse(in_a_rank=any(name.endswith("WORLD_SIZE") for name in os.environ))
        with self._lock:
            key = (dataset, trainer.job, trainer.name, trainer.user, trainer.world_size)
            now = time.monotonic()
            job = self._jobs.get(key) or _Job()
            for said in others:
                _enter_relayed(job, said, now - max(request.said_at - said.said_at, 0))
            me = self._by_instance[dataset, trainer.instance] = _enter(job, request, now, most_passes=1)
            me.spoke_here = True
            self._jobs[key] = job
            response.findings.extend(finding.message() for finding in _findings(job, me))
            response.up_seconds = now - self._started
            if request.ending and request.passes and not response.findings:
                attendance = job.attendance_of(request)
                response.met = me.met_in == request.begun or attendance.has_company(trainer.rank)
                # A pass so short that a peek ends it must not use up the company of the real one.
                if (
                    response.met
                    and me.counted_in != request.begun
                    and (request.exhausted or request.passes[-1].least > 1)
                ):
                    me.counted_in = request.begun
                    attendance.use_company(trainer.rank, now)
                if response.met:
                    me.met_in = request.begun
                else:
                    moved = [other.moved for other in job.others(me)]
                    response.knows_others = bool(moved)
                    response.quiet_seconds = now - max(moved, default=-math.inf)
        return response

    def report(self, dataset: str, report: pb.ReportRequest) -> None:
        with self._lock:
            if (entry := self._by_instance.get((dataset, report.instance))) is not None:
                entry.heard = time.monotonic()
                if report.reached != entry.reached:
                    entry.reached = report.reached
                    entry.moved = entry.heard


def _alone(request: pb.MeetRequest) -> pb.MeetRequest:
    """A copy without `others`. It is parsed anew, since a message keeps the memory of all that it once held."""
    copy = pb.MeetRequest.FromString(request.SerializeToString())
    copy.ClearField("others")
    return pb.MeetRequest.FromString(copy.SerializeToString())


def _enter_relayed(job: _Job, said: pb.MeetRequest, when: float) -> None:
    """A rank posts only as it takes batches, and may have made several passes since its last post came here."""
    known = job.ranks[said.trainer.rank].get(said.trainer.instance)
    if known is None or known.said.said_at < said.said_at:
        entry = _enter(job, said, when, most_passes=said.begun)
        if said.passes:
            entry.moved = when


def _enter(job: _Job, request: pb.MeetRequest, now: float, most_passes: int) -> _Reader:
    rank = request.trainer.rank
    instance = request.trainer.instance
    entries = job.ranks[rank]
    job.size -= len(entries)
    me = entries.pop(instance) if instance in entries else _Reader(pb.MeetRequest(), now - request.age_seconds, now)
    entries[instance] = me  # Last, so that the one heard longest ago is dropped.
    if len(entries) > _ENTRIES_A_RANK:
        del entries[next(iter(entries))]
    job.size += len(entries)
    if request.begun > me.said.begun:
        attendance = job.attendance_of(request)
        attendance.begun[rank] += min(request.begun - me.said.begun, most_passes)
        attendance.began_at[rank] = me.moved = now
    me.said = request
    me.heard = now
    return me


def _findings(job: _Job, me: _Reader) -> Iterator[Finding]:
    """Wherever ranks differ, two neighbours do. So a call costs the same in a job of any size."""
    trainer = me.said.trainer
    beside = job.entries(trainer.rank, me)
    if any(_starts_again(me, earlier) for earlier in beside):
        yield Finding(
            "lost_epoch",
            "it is made anew inside a DataLoader worker for each pass, so every pass is epoch 0, in the same order",
            "make it outside the workers, or call its set_epoch",
        )
    if not me.is_reading:
        return
    # What a rank did before this dataset was made is of this job only if the job has a name, and this is its first run.
    first_run = bool(trainer.job or trainer.name or me.said.run) and not any(entry.said.passes for entry in beside)
    since = min(me.made, me.heard - _RECENT_SECONDS) if first_run else me.made
    for rank in {(trainer.rank + step) % trainer.world_size for step in (-1, 1)} - {trainer.rank}:
        theirs = job.entries(rank, me)
        if finding := _other_stream(me, beside, theirs, since) or _other_epoch(me, beside, theirs, since):
            yield finding
            return


def _starts_again(me: _Reader, earlier: _Reader) -> bool:
    same = (earlier.said.loader, earlier.said.stream) == (me.said.loader, me.said.stream)
    is_first = me.said.begun == 1 and me.said.epochs_differ
    return bool(me.said.loader) and same and is_first and earlier.is_reading and earlier.heard < me.made


def _may_have(entries: list[_Reader], stream: str) -> bool:
    """Whether the rank of these datasets has read the stream, or holds it by the last that was heard."""
    if any(entry.said.stream == stream and entry.said.passes for entry in entries):
        return True
    dropped = max((entry.heard for entry in entries if stream in entry.said.dropped), default=-math.inf)
    lists = (entry.said.streams for entry in entries if entry.heard > dropped)
    return any(stream in streams or len(streams) >= limits.MEETING_STREAMS for streams in lists)


def _other_stream(me: _Reader, beside: list[_Reader], theirs: list[_Reader], since: float) -> Finding | None:
    """Each of two ranks reads a stream that the other neither holds nor has read."""
    if _may_have(theirs, me.said.stream):
        return None
    for other in theirs:
        partners = [me, *(entry for entry in beside if entry.lived_with(other))]
        if other.is_reading and other.heard >= since and not _may_have(partners, other.said.stream):
            own = me.said.options
            their = other.said.options
            differences = [
                f"{name} ({own[name]} and {their.get(name)})" if name in _SHOWN else name
                for name in sorted(own)
                if own[name] != their.get(name)
            ]
            return Finding(
                "ranks_disagree",
                f"ranks {me.said.trainer.rank} and {other.said.trainer.rank} differ in {', '.join(differences)}, "
                "so they would repeat some cells and miss others",
                "give every rank the same options, since each takes its own share; for a stream of one rank's own, "
                "pass rank=0, world_size=1; if these are two jobs, name each with job=",
            )
    return None


def _other_epoch(me: _Reader, beside: list[_Reader], theirs: list[_Reader], since: float) -> Finding | None:
    """Every dataset that could be this one's partner on the other rank is out of step with it."""
    stream = me.said.stream
    unused_since = me.made - _RECENT_SECONDS
    partners = [e for e in theirs if e.said.stream == stream and e.heard >= (since if e.said.passes else unused_since)]
    rivals = [entry for entry in beside if entry.said.stream == stream and entry.said.passes]
    if not partners or not all(other.is_reading and _out_of_step(me.said, other.said) for other in partners):
        return None
    if any(rival.lived_with(other) for rival in rivals for other in partners):
        return None
    if _samplers_differ(me.said, partners[-1].said):
        return Finding(
            "ranks_disagree",
            f"the samplers of ranks {me.said.trainer.rank} and {partners[-1].said.trainer.rank} give other batches, or "
            "another number of them",
            "seed them alike; or if each gives its own rank's share, pass sharded=True and make them equally long",
        )
    return Finding(
        "ranks_disagree",
        f"{_standing(me.said)} but {_standing(partners[-1].said)}, so they would repeat some cells and miss others",
        "peek with batch_at, and call set_epoch or load_state_dict alike on every rank; if these are two jobs, "
        "name each with job=",
    )


def _standing(said: pb.MeetRequest) -> str:
    current = said.passes[-1]
    resumed = f" from position {current.start:,}" if current.start else ""
    return f"rank {said.trainer.rank} is on epoch {current.epoch}{resumed}"


def _samplers_differ(one: pb.MeetRequest, other: pb.MeetRequest) -> bool:
    mine = one.passes[-1]
    theirs = [p.sampler for p in other.passes if (p.epoch, p.start) == (mine.epoch, mine.start) and p.sampler]
    return bool(mine.sampler and theirs) and mine.sampler not in theirs


def _out_of_step(one: pb.MeetRequest, other: pb.MeetRequest) -> bool:
    def place(said: pb.MeetRequest, of: pb.MeetRequest.Pass) -> tuple[int, int]:
        return of.epoch if said.epochs_differ else 0, of.start

    def taken_of_their_pass(said: pb.MeetRequest, they: pb.MeetRequest) -> int | None:
        return max((p.most for p in said.passes if place(said, p) == place(they, they.passes[-1])), default=None)

    if _samplers_differ(one, other):
        return True
    if place(one, one.passes[-1]) == place(other, other.passes[-1]):
        return False
    by_one = taken_of_their_pass(one, other)
    by_other = taken_of_their_pass(other, one)
    if by_one is None and by_other is None:
        # Further apart, the leader may only have forgotten the other's pass.
        return abs(one.begun - other.begun) <= limits.MEETING_PASSES // 2
    # One has left a pass early, and the other has gone far beyond that point.
    return any(
        taken is not None and still_there.passes[-1].least >= max(2 * taken, 2)
        for taken, still_there in ((by_one, other), (by_other, one))
    )
