"""Where a pass's time goes."""

import time
from typing import Any

_WAITING_SHARE = 0.1


class Stats:
    """Each number has one writer, so none needs a lock."""

    def __init__(self) -> None:
        self.started = self.last = time.monotonic()
        self.batches = self.cells = self.bytes = self.reconnects = 0
        self.shared_bytes = 0  # Those of `bytes` that came through shared memory.
        self.reached = 0  # The position after the batch that the trainer took last.
        self.waiting = 0.0  # The trainer, for a batch.
        self.waiting_since: float | None = None
        self.receiving = self.unpacking = 0.0  # The prefetch thread.
        self.storage = self.server_cpu = 0.0  # The server, by its own account.
        self._mark = self._totals(self.started)

    def count(self, cells: int) -> None:
        """A batch that the trainer takes."""
        self.last = time.monotonic()
        self.batches += 1
        self.cells += cells

    def _totals(self, now: float) -> tuple[float, ...]:
        since = self.waiting_since
        waiting = self.waiting + (0 if since is None else now - since)
        return now - self.started, waiting, self.receiving, self.unpacking, self.storage, self.server_cpu

    def recent_limit(self) -> str:
        """Over the last few seconds."""
        totals = self._totals(time.monotonic())
        mark = self._mark
        if totals[0] - mark[0] > 5:
            self._mark = totals
        return self._limit(*(total - earlier for total, earlier in zip(totals, mark, strict=True)))

    def summary(self) -> dict[str, Any]:
        seconds = self.last - self.started
        return {
            "batches": self.batches,
            "cells": self.cells,
            "bytes": self.bytes,
            "reconnects": self.reconnects,
            "seconds": seconds,
            "wait_seconds": self.waiting,
            "cells_per_second": self.cells / seconds if seconds else 0.0,
            "limit": self._limit(*self._totals(self.last)),
            "transport": self._transport,
        }

    @property
    def _transport(self) -> str:
        """The way that most bytes came."""
        return "shared memory" if 2 * self.shared_bytes > self.bytes else "socket"

    def _limit(
        self, seconds: float, waiting: float, receiving: float, unpacking: float, storage: float, cpu: float
    ) -> str:
        if waiting <= _WAITING_SHARE * seconds or unpacking > receiving:
            return "trainer"
        if storage + cpu < receiving / 2 and self._transport == "socket":
            return "network"
        return "storage" if storage > cpu else "server CPU"
