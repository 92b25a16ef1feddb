"""Tells the servers what this rank is doing, and refuses a pass that the job's other ranks prove wrong.

A rank speaks when its dataset is made, and at a few steps of each pass. It waits only while something looks wrong, and
before its last batch for another rank to begin the pass. A server that cannot be reached proves nothing.
Under torch.distributed it also passes on what its neighbours have posted, since their servers may be others.
"""

import ipaddress
import json
import os
import time
import weakref
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import lru_cache
from importlib import import_module
from typing import Any

from cellfeed import _checks as check
from cellfeed._connection import Connection
from cellfeed._deal import Dealer
from cellfeed._epochs.position import EpochPosition, Pass, is_peek
from cellfeed._process import is_alone_on_its_host, main_process_life
from cellfeed._terminal import waiting
from cellfeed._transport.endpoints import endpoints
from cellfeed._transport.rpc import Rpc, Unreachable
from cellfeed_proto import limits
from cellfeed_proto.errors import Error, short
from cellfeed_proto.findings import Finding
from cellfeed_proto.keyed import digest
from cellfeed_proto.v1 import feed_pb2 as pb

_WAIT_VARIABLE = "CELLFEED_RANK_WAIT"
_WAIT_SECONDS = 90.0
_DOUBT_SECONDS = 10.0  # For the true partner to show itself, if what looks like a wrong rank is another job's.
_FIRST_PAUSE = 0.01
_LONGEST_PAUSE = 1.0
_SECOND_CHECK = 64  # A pass may never end, so ranks that had not yet spoken are compared again at this batch.
_POST_SECONDS = 5.0  # So often, a rank shows that it is taking batches.
_STORE_TIMEOUT = timedelta(seconds=10)
_KEPT_POSTS = 16


@dataclass(eq=False)
class Meeting:
    dataset: str
    connection: Connection
    options: Mapping[str, str]  # All that ranks must agree on.
    epochs_differ: bool  # In their order.
    made_in_worker: bool
    allowed: tuple[str, ...]
    _posted: float = field(default=0.0, init=False)

    def announce(self, position: EpochPosition) -> None:
        """If the rank is not known yet, its first pass will say all this."""
        with suppress(Error):
            if position.rank()[1] > 1:
                self._post(position)
                self._ask(self._request(position))

    def attend(self, position: EpochPosition, current: Pass, step: int) -> None:
        """Call before yielding the batch of `step`, once the position has moved. Of workers, one speaks for all."""
        steps = current.steps
        if steps.start or not (current.trainer.world_size > 1 or self.made_in_worker):
            return
        leaves_peek = is_peek(current.surely_taken(step - steps.step)) and not is_peek(current.surely_taken(step))
        speaks = leaves_peek or step in (0, steps[-1], _SECOND_CHECK * steps.step)
        if speaks or abs(time.monotonic() - self._posted) > _POST_SECONDS:
            self._post(position)
        if not speaks:
            return
        # With other streams than its fellows on purpose, a rank is always alone.
        alone_is_meant = {"lone_rank", "ranks_disagree"} & set(self.allowed)
        expects_others = current.trainer.world_size > 1 and position.rank_is_detected and not alone_is_meant
        with waiting("waiting for the other ranks"):
            self._settle(position, ending=step == steps[-1], needs_company=step == steps[-1] and expects_others)

    def leave(self, position: EpochPosition, current: Pass) -> None:
        """Call when the trainer asks beyond the last batch. Only that tells a pass of one batch from a peek."""
        if current.trainer.world_size > 1 and not current.ahead and current.steps and is_peek(len(current.steps)):
            request = self._request(position)
            request.ending = request.exhausted = True
            self._ask(request)

    def _post(self, position: EpochPosition) -> None:
        self._posted = time.monotonic()
        if board := self._board(position):
            board.post()

    def _board(self, position: EpochPosition) -> "Board | None":
        """A dataset that a worker made has none, since the other ranks' workers may not know the run."""
        if self.made_in_worker or (address := position.store_address()) is None:
            return None
        return Board(tuple(address), self._request(position))

    def _settle(self, position: EpochPosition, ending: bool, needs_company: bool) -> None:
        started = time.monotonic()
        pause = _FIRST_PAUSE
        patience = _patience()
        while True:
            request = self._request(position)
            request.ending = ending
            if board := self._board(position):
                if (posts := board.posts()) is None:
                    return
                request.others.extend(posts)
            replies = self._ask(request)
            waited = time.monotonic() - started
            if finding := self._finding(replies):
                if finding.code == "lost_epoch" or waited >= min(_DOUBT_SECONDS, patience):
                    check.judge([finding], dataset=self.dataset)
            elif not needs_company or not self._is_alone(replies, position, board):
                return
            elif min(waited, *(reply.quiet_seconds for reply in replies)) >= patience:
                check.judge([_lone_rank(request.trainer, patience)], dataset=self.dataset)
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _finding(self, replies: list[pb.MeetResponse]) -> Finding | None:
        """A replica that finds nothing may know of a rank that the others missed."""
        if not replies or not all(reply.findings for reply in replies):
            return None
        return next((Finding.of(found) for found in replies[0].findings if found.code not in self.allowed), None)

    def _is_alone(self, replies: list[pb.MeetResponse], position: EpochPosition, board: "Board | None") -> bool:
        """Only a server that was up when the others could have begun, and that would hear of them, can tell."""
        seconds = position.seconds_since_earlier_pass()
        if not replies or any(reply.met or reply.up_seconds < seconds for reply in replies):
            return False
        if any(reply.knows_others for reply in replies):
            return True
        if board is not None:
            return board.is_only_mine()
        if position.account().run:
            return False
        # Without torch.distributed, it has to be a server that the other ranks would use too.
        only_for_this_host = is_alone_on_its_host() and all(_is_loopback(e.host) for e in endpoints(self.connection))
        return not (replies[0].in_a_rank or only_for_this_host)

    def _request(self, position: EpochPosition) -> pb.MeetRequest:
        request = position.account()
        trainer = request.trainer
        request.dataset = self.dataset
        request.options.update(self.options)
        request.stream = digest(json.dumps(self.options, sort_keys=True))[:16]
        request.epochs_differ = self.epochs_differ
        if self.made_in_worker and position.is_untold():
            request.loader = main_process_life()
            trainer.job = trainer.job if trainer.world_size > 1 else request.loader
        made = _streams_made(self.dataset, trainer.job, trainer.name, trainer.rank, trainer.world_size)
        made.enter(self, position, request)
        return request

    def _ask(self, request: pb.MeetRequest) -> list[pb.MeetResponse]:
        replies = []
        for endpoint in endpoints(self.connection):
            with suppress(Unreachable), closing(Rpc(self.connection, endpoint, "Meet", request)) as call:
                if (reply := call.receive()) is not None:
                    replies.append(pb.MeetResponse.FromString(reply))
        return replies


def agreed_options(identity: Mapping[str, Any], dealer: Dealer) -> dict[str, str]:
    """`identity` is that of a saved state. Fields may differ, as they do between the stages of a pipeline."""
    order = json.dumps(identity["order"], sort_keys=True)
    options = {
        "data": identity["fingerprint"],
        "selected cells": identity["selection"],
        "order": digest(order),
        "seed": identity["seed"],
        "batch_size": dealer.batch_size,
        "drop_last": dealer.drop_last,
        "repeat": dealer.repeat,
    }
    return {name: str(value) for name, value in options.items()}


class _StreamsMade:
    """By this process as one rank. Each request has them all, since a server may have restarted."""

    def __init__(self) -> None:
        self._read: set[str] = set()
        self._dropped: set[str] = set()
        # A position outlives its dataset here, to tell whether workers read it.
        self._live: dict[weakref.ref[Meeting], tuple[str, EpochPosition]] = {}

    def enter(self, meeting: Meeting, position: EpochPosition, request: pb.MeetRequest) -> None:
        """Notes the request's own stream, and fills in its `streams` and `dropped`."""
        self._live.setdefault(weakref.ref(meeting), (request.stream, position))
        for owner, (stream, its_position) in self._live.copy().items():
            if owner() is None and self._live.pop(owner, None) is not None:
                (self._read if its_position.has_begun() else self._dropped).add(stream)
        streams = self._read | {stream for stream, _ in self._live.copy().values()}
        request.streams.extend(list(streams)[: limits.MEETING_STREAMS])
        request.dropped.extend(list(self._dropped - streams)[: limits.MEETING_STREAMS])


@lru_cache(64)
def _streams_made(*rank_of_job: object) -> _StreamsMade:
    return _StreamsMade()


def _patience() -> float:
    text = os.environ.get(_WAIT_VARIABLE) or _WAIT_SECONDS
    try:
        return check.number(_WAIT_VARIABLE, float(text), 0)
    except ValueError:
        raise Error(f"{_WAIT_VARIABLE}={short(text)} is wrong; give a number of seconds") from None


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    return host == "localhost"


def _lone_rank(trainer: pb.StreamRequest.Trainer, seconds: float) -> Finding:
    return Finding(
        "lone_rank",
        f"this process was found to be rank {trainer.rank} of {trainer.world_size}, so it gets only its share of the "
        f"cells, but no other rank began this pass in {seconds:g} s",
        f"to read all cells on one rank, pass rank=0, world_size=1; if the others are slow, raise {_WAIT_VARIABLE}",
    )


@dataclass(frozen=True)
class Board:
    """Where the ranks of a torch.distributed run leave word for each other, whatever their servers: torch's own store.

    No call waits for another rank. Each process has a connection of its own, so DataLoader workers can post too.
    Once the store has gone with the rank that held it, nothing is posted and nothing known.
    """

    address: tuple[Any, ...]  # From `store_address`.
    mine: pb.MeetRequest

    def post(self) -> None:
        """A rank has one key, with the latest word of each of its datasets. Its workers may write there at once."""
        key = self._posts_key(self.mine.trainer.rank)
        instance = self.mine.trainer.instance
        with suppress(RuntimeError):
            store = self._store()
            store.set(self._stream_key(self.mine.trainer.rank), "made")
            found = _read(store, key)
            wanted = None
            while found != wanted:
                kept = [said for said in _posts(found) if said.trainer.instance != instance]
                wanted = pb.MeetRequest(others=[*kept, self.mine][-_KEPT_POSTS:]).SerializeToString()
                found = store.compare_set(key, found, wanted)

    def posts(self) -> list[pb.MeetRequest] | None:
        """The next ranks', and this rank's own, since a server that it has just started knows of neither."""
        with suppress(RuntimeError):
            store = self._store()
            near = {self.mine.trainer.rank, *self._next_ranks()}
            return [said for rank in near for said in _posts(_read(store, self._posts_key(rank)))]
        return None

    def is_only_mine(self) -> bool:
        """Whether neither of the next ranks has made this stream, even under another name of job or dataset."""
        with suppress(RuntimeError):
            store = self._store()
            return not any(store.check([self._stream_key(rank)]) for rank in self._next_ranks())
        return False

    def _next_ranks(self) -> set[int]:
        trainer = self.mine.trainer
        return {(trainer.rank + step) % trainer.world_size for step in (-1, 1)}

    def _posts_key(self, rank: int) -> str:
        trainer = self.mine.trainer
        job = digest(json.dumps([self.mine.dataset, trainer.job, trainer.name, trainer.world_size]))
        return f"cellfeed/{self.mine.run}/{job}/{rank}"

    def _stream_key(self, rank: int) -> str:
        return f"cellfeed/{self.mine.run}/{self.mine.stream}/{rank}"

    def _store(self) -> Any:
        """A file store is opened for each use, since torch deletes its file only once nobody holds it."""
        if len(self.address) == 1:
            store = (
                import_module("torch.distributed").FileStore(self.address[0], -1)
                if os.path.exists(self.address[0])
                else None
            )
        else:
            store = _connected(*self.address, self.mine.run, os.getpid())
        if store is None:
            raise RuntimeError("the store has gone")
        return store


@lru_cache(4)
def _connected(host: str, port: int, run: str, process: int) -> Any:
    """None if it cannot be reached, which is not tried again."""
    with suppress(RuntimeError):
        return import_module("torch.distributed").TCPStore(host, port, timeout=_STORE_TIMEOUT, wait_for_workers=False)
    return None


def _read(store: Any, key: str) -> bytes:
    """`get` alone would wait for the key."""
    return store.get(key) if store.check([key]) else b""


def _posts(value: bytes) -> list[pb.MeetRequest]:
    return list(pb.MeetRequest.FromString(value).others)
