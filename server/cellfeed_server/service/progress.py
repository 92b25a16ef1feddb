"""How far a job's trainer has come, by its own reports."""

import time

from cellfeed_proto.v1 import feed_pb2 as pb

_IDLE_SECONDS = 10
_REPORT_SECONDS = 5


class Progress:
    """Positions count on from the start of epoch 0."""

    def __init__(self, epoch_length: int) -> None:
        self._length = epoch_length
        self._epoch = 0
        self.reached: int | None = None
        self._moved_at = time.monotonic()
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
