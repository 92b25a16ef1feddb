"""Every hook that runs at a fork or at exit. The objects that they act on enter themselves in the sets here."""

import atexit
import os
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from numba.core.compiler_lock import global_compiler_lock

_GRPC_THREADS = ("grpc", "event_engine", "lifeguard")
_GRPC_STOP_SECONDS = 0.25
_POLL_SECONDS = 0.002


class Closable(Protocol):
    def close(self) -> None: ...


class CountsLaunches(Protocol):
    def count_launch(self) -> None: ...


OPEN_RPCS: set[Closable] = set()
RPC_LOCK = threading.RLock()  # Held while a call opens.
last_rpc_closed = -1.0

PREFETCHES: "weakref.WeakSet[Closable]" = weakref.WeakSet()

SHARED_STATES: "weakref.WeakSet[CountsLaunches]" = weakref.WeakSet()
SHARED_STATE_LOCK = threading.RLock()  # Held during an edit. File locks keep out other processes, not other threads.


def _close_rpcs() -> None:
    """gRPC can crash or hang either side of a fork that finds a call open. Streams resume where they were."""
    for rpc in list(OPEN_RPCS):
        rpc.close()
    # gRPC stops its own threads a moment after its last channel goes. If the program has other channels, they stay.
    while time.monotonic() < last_rpc_closed + _GRPC_STOP_SECONDS and _grpc_is_running():
        time.sleep(_POLL_SECONDS)


def _grpc_is_running() -> bool:
    try:
        return any(name.read_text().startswith(_GRPC_THREADS) for name in Path("/proc/self/task").glob("*/comm"))
    except OSError:
        return True


def _count_launch() -> None:
    """DataLoader workers tell their pass from another by the number of processes started before them."""
    for state in list(SHARED_STATES):
        state.count_launch()


def _hold_across_fork(lock: Any, prepare: Callable[[], None] = lambda: None) -> None:
    def before() -> None:
        lock.acquire()
        prepare()

    os.register_at_fork(before=before, after_in_parent=lock.release, after_in_child=lock.release)


# Before a fork these run from last to first, so calls are closed once nothing else is left to wait for.
_hold_across_fork(RPC_LOCK, _close_rpcs)
_hold_across_fork(SHARED_STATE_LOCK, _count_launch)
# A fork while a prefetch thread compiles would leave the child's compiler locked for good.
_hold_across_fork(global_compiler_lock)


@atexit.register
def _close_all() -> None:
    """Prefetch threads first, since they would open their calls again."""
    for prefetch in list(PREFETCHES):
        prefetch.close()
    for rpc in list(OPEN_RPCS):
        rpc.close()
