"""Threads that work ahead of the trainer, and give their results in order."""

import os
import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from cellfeed._transport import forks
from cellfeed_proto.scheduling import schedule_as_batch

_MOST_BYTES = 160 << 20  # Of the results that are made ahead.
_CHECK_SECONDS = 1.0

Stages = Sequence[Callable[[Any], Any]]


class Ahead(NamedTuple):
    depth: int  # Results that are ready or being made.
    threads: int = 1
    least_bytes: int = 0  # Results smaller than this are left to one thread.


def next_result(items: Generator[Any, None, None], stages: Stages) -> Any:
    """With no thread."""
    item = next(items)
    for stage in stages:
        item = stage(item)
    return item


class Prefetch:
    """Threads take turns at `items`, and each puts the item that it took through `stages`.

    So no item waits in a queue, and each stage's input is dropped when it returns. The last stage gives something with
    `nbytes`. `cancel` must make a blocked `items` raise. `items` gives None after its last, and so stays open until
    the results have been taken.
    """

    def __init__(
        self, items: Generator[Any, None, None], stages: Stages, ahead: Ahead, cancel: Callable[[], None]
    ) -> None:
        self._items = items
        self._stages = stages
        self._ahead = ahead
        self._cancel = cancel
        self._owner = os.getpid()
        self._turn = threading.Lock()  # Guards `items`, `_begun` and `_outstanding`.
        self._begun = self._outstanding = self._delivered = self._result_bytes = 0
        self._finished: SimpleQueue[tuple[int, Any]] = SimpleQueue()  # Results and exceptions, with their numbers.
        self._early: dict[int, Any] = {}  # Those that have left `_finished`, until it is their turn.
        self._taken: SimpleQueue[None] = SimpleQueue()  # An entry for each result that was delivered.
        self._closed = self._ended = False
        self.threads: list[threading.Thread] = []
        with self._turn:
            self._start_thread()
        forks.PREFETCHES.add(self)

    def _start_thread(self) -> None:
        thread = threading.Thread(target=self._run, name="cellfeed-prefetch", daemon=True)
        thread.start()
        self.threads.append(thread)

    def _run(self) -> None:
        schedule_as_batch()
        while self._make_one():
            pass
        if self._closed:
            self._cancel()
            with self._turn:
                self._items.close()

    def _make_one(self) -> bool:
        """False once there is no more to do."""
        try:
            with self._turn:
                number = self._begun
                self._begun = self._begun + 1
                if self._ended or not self._wait_for_room() or (item := next(self._items)) is None:
                    self._ended = True
                    return False
                if self._needs_a_thread():
                    with suppress(RuntimeError):  # The system allows no more.
                        self._start_thread()
            for stage in self._stages:
                item = stage(item)
            self._result_bytes = item.nbytes
        except BaseException as error:
            self._ended = True
            if not isinstance(error, StopIteration):
                self._finished.put((number, error))
            return False
        self._finished.put((number, item))
        return True

    def _room(self) -> int:
        """How many results may be outstanding, if they are as large as the latest."""
        return min(self._ahead.depth, _MOST_BYTES // (self._result_bytes or 1) or 1)

    def _wait_for_room(self) -> bool:
        while not self._closed and self._outstanding >= self._room():
            self._taken.get()
            self._outstanding -= 1
        self._outstanding += 1
        return not self._closed

    def _needs_a_thread(self) -> bool:
        return self._result_bytes >= self._ahead.least_bytes and len(self.threads) < min(
            self._ahead.threads, self._room(), self._begun
        )

    def __next__(self) -> Any:
        """The caller knows when it has had the last. Those before a failure come before it."""
        while self._delivered not in self._early:
            self._collect()
        result = self._early.pop(self._delivered)
        self._delivered += 1
        if isinstance(result, BaseException):
            try:
                raise result
            finally:
                del result
        self._taken.put(None)
        return result

    def _collect(self) -> None:
        """With no memory left, a thread can die without a word."""
        try:
            number, result = self._finished.get(timeout=_CHECK_SECONDS)
            self._early[number] = result
        except Empty:
            alive = [thread.is_alive() for thread in self.threads]
            if not (any(alive) if self._ended else all(alive)) and self._finished.empty():
                raise MemoryError(
                    "cellfeed's prefetch thread died; raise this process's memory limit (ulimit -v)"
                ) from None

    def close(self) -> None:
        if os.getpid() != self._owner or self._closed:
            return  # A forked child must leave its parent's connection alone.
        self._closed = True
        self._taken.put(None)
        # The garbage collector may end a pass from any thread. One of these cancels on its way out.
        if threading.current_thread() in self.threads:
            return
        self._cancel()
        if threading.current_thread().name.startswith("cellfeed-"):
            return  # A prefetch thread may be waiting for this one.
        for thread in self.threads:
            thread.join()
        self._items.close()
        self._early.clear()
        with suppress(Empty):
            while True:
                self._finished.get_nowait()
