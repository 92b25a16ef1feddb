"""How far a job's trainer has come, by its own reports."""

import time

from cellfeed_proto.v1 import feed_pb2 as pb

_IDLE_SECONDS = 10
_REPORT_SECONDS = 5


class Progress:
    """Positions count on from the start of epoch 0."""

    def __init__(self, epoch_length: int) -> None:
        self._length, self._epoch = epoch_length, 0
        self.reached: int | None = None
        self._moved_at, self._heard_at, self._limit, self._left = time.monotonic(), -float("inf"), "", False

    def begin(self, epoch: int, position: int) -> None:
        self._epoch, self.reached = epoch, position
        self._moved_at, self._left = time.monotonic(), False

    def take(self, report: pb.ReportRequest) -> None:
        self._limit, self._heard_at = report.limit, time.monotonic()
        if not report.HasField("reached") or self.reached is None or report.epoch < self._epoch:
            return
        self._epoch, self._left = report.epoch, report.left
        if (reached := report.epoch * self._length + report.reached) > self.reached:
            self.reached, self._moved_at = reached, time.monotonic()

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
