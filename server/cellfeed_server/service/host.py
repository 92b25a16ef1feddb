"""What the server takes from the machine it runs on: memory, disk and threads."""

import ctypes
import gc
import math
import platform
import shutil
import threading
import time
from collections.abc import Callable, Generator
from concurrent.futures import Executor, Future, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from numba.core import event

from cellfeed_proto.channel import HEARTBEAT_SECONDS
from cellfeed_proto.scheduling import CORES
from cellfeed_server import host_memory

_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_ARENA_MAX = -8
_CORES_A_HEAP = 2  # Threads queue at a single heap, and each further one keeps freed memory of its own.
Result = TypeVar("Result")


def default_memory() -> int:
    """Half of what the machine, or the tightest control group above this process, allows."""
    return host_memory.limit() // 2


def default_cache_size(folder: str) -> int:
    """Half of the room that the cache's disk would have without it."""
    path = Path(folder).absolute()
    with suppress(OSError):
        used = sum(file.lstat().st_size for file in path.glob("v*/*"))
        return (shutil.disk_usage(next(p for p in (path, *path.parents) if p.exists())).free + used) // 2
    return 0


def tune_allocator() -> None:
    """Keeps freed buffers for reuse. Handing them back costs a page fault for every 4 KiB of every frame."""
    if _LIBC is not None:
        for setting, value in (
            (_MMAP_THRESHOLD, 32 << 20),
            (_TRIM_THRESHOLD, 64 << 20),
            (_ARENA_MAX, max(CORES // _CORES_A_HEAP, 1)),
        ):
            _LIBC.mallopt(setting, value)


def return_memory() -> None:
    """Abandoned streams leave cycles, through their exceptions, that hold frames."""
    gc.collect()
    if _LIBC is not None:
        _LIBC.malloc_trim(0)


class CompilerWatch(event.Listener):
    """On a busy host, compiling kernels may keep the server quiet for longer than a client would otherwise wait."""

    def __init__(self) -> None:
        self._depth = 0
        self._ended_at = -math.inf
        event.register("numba:compile", self)

    def on_start(self, event: Any) -> None:
        self._depth += 1

    def on_end(self, event: Any) -> None:
        self._depth -= 1
        self._ended_at = time.monotonic()

    @property
    def is_busy(self) -> bool:
        return self._depth > 0 or time.monotonic() - self._ended_at < 2 * HEARTBEAT_SECONDS


class ThreadPerTask(Executor):
    """No task queues behind another. The standard pool would keep its busiest moment's threads for good."""

    def submit(self, function: Callable[..., Result], /, *arguments: Any, **keywords: Any) -> "Future[Result]":
        future: Future[Result] = Future()
        future.set_running_or_notify_cancel()
        # Only the list holds the future, so that a failure's traceback makes no cycle with it.
        threading.Thread(target=_run, args=([future], function, arguments, keywords), name="task", daemon=True).start()
        return future


def _run(future: "list[Future[Any]]", function: Callable[..., Any], arguments: Any, keywords: Any) -> None:
    try:
        result = function(*arguments, **keywords)
    except BaseException as error:
        future.pop().set_exception(error)
    else:
        future.pop().set_result(result)


THREADS = ThreadPerTask()


def with_heartbeats(work: Callable[[], Result], heartbeat: Callable[[], bytes]) -> Generator[bytes, None, Result]:
    """Runs `work` in another thread, and yields a heartbeat each second until it is done."""
    future = THREADS.submit(work)
    try:
        while wait([future], HEARTBEAT_SECONDS).not_done:
            yield heartbeat()
        return future.result()
    finally:
        del future  # It holds any failure, whose traceback holds this frame.
