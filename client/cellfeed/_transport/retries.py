"""Failures that may pass, and the rule for trying again."""

import logging
import threading
import time

from cellfeed._connection import Connection
from cellfeed_proto.errors import Error

log = logging.getLogger("cellfeed")
_QUIET_SECONDS = 3.0  # A shorter outage is not worth a line in the log.
_PAUSE_SECONDS = (0.1, 0.2, 0.4, 0.8)  # After each round of the replicas. The last repeats.


class Unreachable(Exception):
    """The server or its data is out of reach, perhaps for a moment. `since` is when it was last known to be there."""

    def __init__(self, cause: str, since: float) -> None:
        super().__init__(cause)
        self.since = since


class ClosedForFork(Unreachable):
    """The call was closed because this process forked. The server is not at fault."""


class StorageUnavailable(Unreachable):
    """The server answered, and said that it cannot read a source for now."""


class Retries:
    """Counts the failures since the last progress, and says when to give up."""

    def __init__(self, connection: Connection, stop: threading.Event | None = None) -> None:
        self._connection, self._stop = connection, stop or threading.Event()
        self.failures, self._since, self._warned = 0, 0.0, False

    def failed(self, failure: Unreachable, replicas: int) -> None:
        """Raises once every replica has been tried and the time is up. Pauses after each round of them."""
        if isinstance(failure, ClosedForFork):
            return
        if not self.failures:
            self._since = failure.since
        self.failures += 1
        rounds, tried = divmod(self.failures, replicas)
        if tried:
            return
        waited, connection = time.monotonic() - self._since, self._connection
        if isinstance(failure, StorageUnavailable):
            fault, remedy = f"{connection} could not read its data", "check that storage from the server's host"
        else:
            fault = f"no answer from {connection}"
            remedy = "check that `cellfeed serve` runs there with the same TLS settings"
        if waited >= connection.retry_for:
            raise Error(
                f"{fault} within {connection.retry_for:g} s ({failure}); {remedy}, or raise Connection(retry_for=...)"
            )
        if waited > _QUIET_SECONDS and not self._warned:
            self._warned = True
            log.warning("cellfeed: %s (%s); trying for %g s", fault, failure, connection.retry_for)
        pause = _PAUSE_SECONDS[min(rounds, len(_PAUSE_SECONDS)) - 1]
        self._stop.wait(min(pause, connection.retry_for - waited))
