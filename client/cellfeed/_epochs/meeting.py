"""Tells the servers what this rank is doing, and refuses a pass that the job's other ranks prove wrong.

A rank speaks when its dataset is made, and at a few steps of each pass. It waits only while something looks wrong, and
before its last batch for another rank to begin the pass. A server that cannot be reached proves nothing.
"""

import ipaddress
import json
import os
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from cellfeed import _checks as check
from cellfeed._connection import Connection
from cellfeed._epochs import ranks
from cellfeed._epochs.dealer import Dealer
from cellfeed._epochs.position import EpochPosition, Pass
from cellfeed._transport.endpoints import endpoints
from cellfeed._transport.retries import Unreachable
from cellfeed._transport.rpc import Rpc
from cellfeed_proto import limits
from cellfeed_proto.errors import Error, short
from cellfeed_proto.findings import Finding
from cellfeed_proto.keyed import digest
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_proto.waiting import waiting

_WAIT_VARIABLE, _WAIT_SECONDS = "CELLFEED_RANK_WAIT", 90.0
_DOUBT_SECONDS = 10.0  # For the true partner to show itself, if what looks like a wrong rank is another job's.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 1.0
_LATE_BATCH = 64  # By now, a rank that only looked at a few batches has gone on to its next pass.


@dataclass(frozen=True)
class Meeting:
    dataset: str
    connection: Connection
    options: Mapping[str, str]  # All that ranks must agree on.
    epochs_differ: bool  # In their order.
    made_in_worker: bool
    allowed: tuple[str, ...]

    def announce(self, position: EpochPosition) -> None:
        """If the rank is not known yet, its first pass will say all this."""
        with suppress(Error):
            if position.rank()[1] > 1:
                self._ask(self._request(position))

    def attend(self, position: EpochPosition, current: Pass, step: int) -> None:
        """Call before yielding the batch of `step`, once the position has moved. Of workers, one speaks for all."""
        steps = current.steps
        if steps.start or not (current.trainer.world_size > 1 or self.made_in_worker):
            return
        past_a_peek = current.surely_taken(step - steps.step) < 2 <= current.surely_taken(step)
        if step not in (0, steps[-1], _LATE_BATCH * steps.step) and not past_a_peek:
            return
        # With other streams than its fellows on purpose, a rank is always alone.
        alone_is_meant = {"lone_rank", "ranks_disagree"} & set(self.allowed)
        expects_others = current.trainer.world_size > 1 and position.rank_is_detected and not alone_is_meant
        with waiting("waiting for the other ranks"):
            self._settle(position, ending=step == steps[-1], needs_company=step == steps[-1] and expects_others)

    def _settle(self, position: EpochPosition, ending: bool, needs_company: bool) -> None:
        started, pause, patience = time.monotonic(), _FIRST_PAUSE, _patience()
        while True:
            request = self._request(position)
            request.ending = ending
            replies, waited = self._ask(request), time.monotonic() - started
            if finding := self._finding(replies):
                if finding.code == "lost_epoch" or waited >= min(_DOUBT_SECONDS, patience):
                    check.judge([finding], dataset=self.dataset)
            elif not needs_company or not self._is_alone(replies, position.seconds_since_earlier_pass()):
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

    def _is_alone(self, replies: list[pb.MeetResponse], seconds: float) -> bool:
        """Only a server that has been up for `seconds`, and that the other ranks would use too, can tell."""
        if not replies or any(reply.met or reply.up_seconds < seconds for reply in replies):
            return False
        if any(reply.knows_others for reply in replies):
            return True
        if (elsewhere := ranks.others_stream()) is not None:
            return not elsewhere
        started_by_a_rank = replies[0].in_a_rank or (replies[0].parent == ranks.main_process() and ranks.run_token())
        only_for_this_host = ranks.is_alone_on_its_host() and all(
            _is_loopback(e.host) for e in endpoints(self.connection)
        )
        return not (started_by_a_rank or only_for_this_host)

    def _request(self, position: EpochPosition) -> pb.MeetRequest:
        request = position.account()
        trainer, request.dataset = request.trainer, self.dataset
        request.options.update(self.options)
        request.stream = digest(json.dumps(self.options, sort_keys=True))[:16]
        request.epochs_differ = self.epochs_differ
        if self.made_in_worker and position.is_untold():
            request.loader = ranks.main_process_life()
            trainer.job = trainer.job if trainer.world_size > 1 else request.loader
        streams = _streams_made(self.dataset, trainer.job, trainer.name, trainer.rank, trainer.world_size)
        if len(streams) < limits.MEETING_STREAMS:
            streams[request.stream] = None
        request.streams.extend(list(streams))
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


@lru_cache(64)
def _streams_made(*rank_of_job: object) -> dict[str, None]:
    """By this process. The caller adds to it, and sends it whole, since a server may have restarted."""
    return {}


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
