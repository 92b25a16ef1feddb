"""A bounded run-ahead in a thread."""

import os
import threading
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from queue import Empty, SimpleQueue
from typing import Any

from cellfeed._transport import forks
from cellfeed_proto.scheduling import schedule_as_batch

_MOST_BYTES = 256 << 20
_CHECK_SECONDS = 1.0


class Prefetch:
    """Runs a generator of (item, bytes) up to `depth` items ahead. `cancel` must make a blocked one raise."""

    def __init__(self, items: Generator[tuple[Any, int], None, None], depth: int, cancel: Callable[[], None]) -> None:
        self._depth, self._cancel, self._owner = depth, cancel, os.getpid()
        self._ready: SimpleQueue[tuple[Any, int] | BaseException] = SimpleQueue()
        self._taken: SimpleQueue[int] = SimpleQueue()  # The size of each item that has left `_ready`.
        self._closed = False
        self._thread = threading.Thread(target=self._run, args=(items,), name="cellfeed-prefetch", daemon=True)
        self._thread.start()
        forks.PREFETCHES.add(self)

    def _run(self, items: Generator[tuple[Any, int], None, None]) -> None:
        count = size = 0
        schedule_as_batch()
        try:
            with closing(items):
                for entry in items:
                    count, size = count + 1, size + entry[1]
                    self._ready.put(entry)
                    del entry
                    while not self._closed and (count >= self._depth or size > _MOST_BYTES):
                        count, size = count - 1, size - self._taken.get()
                    if self._closed:
                        return
        except BaseException as error:
            self._ready.put(error)

    def __next__(self) -> tuple[Any, int]:
        """The caller knows how many items there are. Those made before a failure come before it."""
        entry = self._wait()
        if isinstance(entry, BaseException):
            try:
                raise entry
            finally:
                del entry
        self._taken.put(entry[1])
        return entry

    def _wait(self) -> tuple[Any, int] | BaseException:
        """With no memory left, the thread can die without a word."""
        while self._thread.is_alive() or not self._ready.empty():
            with suppress(Empty):
                return self._ready.get(timeout=_CHECK_SECONDS)
        return MemoryError("cellfeed's prefetch thread died; raise this process's memory limit (ulimit -v)")

    def close(self) -> None:
        if os.getpid() != self._owner or self._closed:
            return  # A forked child must leave its parent's connection alone.
        self._closed = True
        # The garbage collector may end a pass from any thread, this one too.
        if self._thread is threading.current_thread():
            return
        self._taken.put(0)
        self._cancel()
        if threading.current_thread().name.startswith("cellfeed-"):
            return  # The prefetch thread may be waiting for this one.
        self._thread.join()
        with suppress(Empty):
            while True:
                self._ready.get_nowait()
