"""The reading threads. Each lane has its own, so that waiting on one host or dataset takes none from another."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import NamedTuple

from cellfeed_server import owners
from cellfeed_server.owners import POLL_SECONDS, Cancelled, Lane

_WAITING_READS = 12  # Beyond `threads`, for a job whose reads wait on a network.
_BUDGET_A_REMOTE_READ = 32 << 20  # They are outside the budget, so a small one is taken as a sign of a small machine.
_IDLE_SECONDS = 5.0


class Task(NamedTuple):
    run: Callable[[], None]
    host: str = ""  # That it waits on, if any.


@dataclass
class _Pool:
    executor: ThreadPoolExecutor
    used_at: float = 0.0


class Readers:
    """Any thread may call."""

    def __init__(self, threads: int, memory: int) -> None:
        self._local = threads
        self._remote = max(threads, min(threads + _WAITING_READS, memory // _BUDGET_A_REMOTE_READ))
        self._pools: dict[Lane, _Pool] = {}
        self._lock = threading.Lock()

    def _at_once(self, host: str) -> int:
        """For one caller."""
        return self._remote if host else self._local

    def _submit(self, task: Task, stop: threading.Event) -> Future[None]:
        lane = owners.lane()._replace(host=task.host)
        with self._lock:
            if lane not in self._pools:
                # Twice what one caller may use, so that one stuck on slow storage leaves threads for the rest.
                self._pools[lane] = _Pool(ThreadPoolExecutor(2 * self._at_once(task.host), "read"))
            self._pools[lane].used_at = time.monotonic()
            return self._pools[lane].executor.submit(owners.owned, stop, lane, task.run)

    def run(self, tasks: Iterable[Task], stop: threading.Event) -> None:
        """Only a few tasks are queued at a time, so callers take turns. None is left running when it returns."""
        running: dict[Future[None], str] = {}

        def finish_some() -> None:
            if stop.is_set():
                raise Cancelled
            for future in wait(running, POLL_SECONDS, FIRST_COMPLETED).done:
                del running[future]
                future.result()

        try:
            for task in tasks:
                while Counter(running.values())[task.host] >= self._at_once(task.host):
                    finish_some()
                running[self._submit(task, stop)] = task.host
            while running:
                finish_some()
        finally:
            wait([future for future in running if not future.cancel()])

    def end_idle(self, seconds: float = _IDLE_SECONDS) -> None:
        """Lets go of the threads of lanes that have had nothing new to do. What they have begun, they finish."""
        with self._lock:
            for lane in [lane for lane, pool in self._pools.items() if time.monotonic() - pool.used_at >= seconds]:
                self._pools.pop(lane).executor.shutdown(wait=False)
