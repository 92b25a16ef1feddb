"""A bounded run-ahead in a thread."""

import atexit
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any

from numba.core.compiler_lock import global_compiler_lock

_MOST_BYTES = 256 << 20
_LIVE: "weakref.WeakSet[Prefetch]" = weakref.WeakSet()


class Prefetch:
    """Runs a generator of (item, bytes) up to `depth` items ahead. `cancel` must make a blocked one raise."""

    def __init__(self, items: Generator[tuple[Any, int], None, None], depth: int, cancel: Callable[[], None]) -> None:
        self._depth, self._cancel, self._owner = depth, cancel, os.getpid()
        self._ready: deque[tuple[Any, int]] = deque()
        self._bytes, self._closed, self._error = 0, False, None
        self._changed = threading.Condition(threading.Lock())
        self._thread = threading.Thread(target=self._run, args=(items,), name="cellfeed-prefetch", daemon=True)
        self._thread.start()
        _LIVE.add(self)

    def _run(self, items: Generator[tuple[Any, int], None, None]) -> None:
        try:
            with closing(items):
                for entry in items:
                    with self._changed:
                        self._ready.append(entry)
                        self._bytes += entry[1]
                        del entry
                        self._changed.notify()
                        while not self._closed and (len(self._ready) >= self._depth or self._bytes > _MOST_BYTES):
                            self._changed.wait()
                        if self._closed:
                            return
        except BaseException as error:
            with self._changed:
                self._error = error  # type: ignore[assignment]
                self._changed.notify()

    def __next__(self) -> tuple[Any, int]:
        """The caller knows how many items there are. Those made before a failure come before it."""
        with self._changed:
            while not self._ready:
                if self._error is not None:
                    raise self._error
                self._changed.wait()
            entry = self._ready.popleft()
            self._bytes -= entry[1]
            self._changed.notify()
            return entry

    def close(self) -> None:
        if os.getpid() != self._owner or self._closed:
            return  # A forked child must leave its parent's connection alone.
        self._closed = True
        # The garbage collector may end a pass from any thread, this one too.
        if self._thread is threading.current_thread():
            return
        with self._changed:
            self._changed.notify()
        self._cancel()
        if threading.current_thread().name.startswith("cellfeed-"):
            return  # The prefetch thread may be waiting for this one.
        self._thread.join()
        self._ready.clear()
        self._error = None


@atexit.register
def _close_all() -> None:
    for prefetch in list(_LIVE):
        prefetch.close()


# A fork while a prefetch thread compiles would leave the child's compiler locked for good.
os.register_at_fork(
    before=global_compiler_lock.acquire,
    after_in_parent=global_compiler_lock.release,
    after_in_child=global_compiler_lock.release,
)
