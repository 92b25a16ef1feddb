"""Notices ranks of one job that start on different epochs, which would repeat some cells and miss others."""

import threading
import time
from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

from cellfeed_proto.v1 import feed_pb2 as pb

_RECENT_SECONDS = 300
_MOST_JOBS = 1_000


class _Seen(NamedTuple):
    instance: int
    epoch: int
    when: float


class EpochCheck:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._jobs: OrderedDict[Hashable, dict[int, _Seen]] = OrderedDict()

    def arrive(self, job: Hashable, trainer: pb.StreamRequest.Trainer, epoch: int) -> str:
        """Records the start of a rank's pass, and returns a warning or "". Any thread may call."""
        with self._lock:
            return self._record(job, trainer, epoch)

    def _record(self, job: Hashable, trainer: pb.StreamRequest.Trainer, epoch: int) -> str:
        ranks = self._jobs[job] = self._jobs.pop(job, {})
        if len(self._jobs) > _MOST_JOBS:
            self._jobs.popitem(last=False)
        last, now = ranks.get(trainer.rank), time.monotonic()
        if last is not None and last.instance != trainer.instance:
            ranks.clear()  # The job was started again.
            last = None
        ranks[trainer.rank] = _Seen(trainer.instance, epoch, now)
        # The first rank into a new epoch finds the others in the one it left, which is as it should be.
        fine = {epoch} if last is None or trainer.peeked else {epoch, last.epoch}
        for rank, other in ranks.items() if last is None or last.epoch != epoch else ():
            if other.epoch not in fine and now - other.when < _RECENT_SECONDS:
                return (
                    f"rank {trainer.rank} is on epoch {epoch} but rank {rank} is on epoch {other.epoch}, "
                    "so their cells will overlap; call set_epoch on every rank, and peek with batch_at"
                )
        return ""
