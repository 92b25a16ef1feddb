"""Signals, taken on a thread of their own, so that SIGTERM ends the server even while something holds the GIL."""

import asyncio
import ctypes
import math
import os
import signal
import threading

import numpy as np
from numba import types

from cellfeed_proto.native import Array, kernel, start_of

_GRACE_SECONDS = 3
_TERM = int(signal.SIGTERM)
_INT = int(signal.SIGINT)
_read = types.ExternalFunction("read", types.int64(types.int32, types.int64, types.int64))
_alarm = types.ExternalFunction("alarm", types.uint32(types.uint32))


def listen(stop: asyncio.Event, reload: asyncio.Event, drain: float) -> None:
    """Call it in the running loop. The system ends the process if it outlives its `drain` by a few seconds."""
    loop = asyncio.get_running_loop()
    pipe, for_python = os.pipe()
    os.set_blocking(for_python, False)
    signal.set_wakeup_fd(for_python)
    libc = ctypes.CDLL(None)
    libc.signal(signal.SIGALRM, libc._exit)  # The first process of a container is spared the default action.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, frame: None)

    def pass_on() -> None:
        seconds = min(math.ceil(drain) + _GRACE_SECONDS, 1 << 30)
        while not loop.is_closed():
            number = _next_signal(pipe, seconds, np.zeros(1, np.uint8))
            if number in (_TERM, _INT):
                seconds = 0
                loop.call_soon_threadsafe(stop.set)
            elif number == signal.SIGHUP:
                loop.call_soon_threadsafe(reload.set)

    threading.Thread(target=pass_on, name="signals", daemon=True).start()


@kernel
def _next_signal(pipe: int, seconds: int, number: Array) -> int:
    """A signal to stop sets the alarm, unless `seconds` is 0. That needs no GIL."""
    _read(pipe, start_of(number), 1)
    if seconds and (number[0] == _TERM) | (number[0] == _INT):
        _alarm(seconds)
    return number[0]
