"""Helper processes, in which other people's compiled code reads a file's metadata.

On a damaged file such code may crash, or spin while it holds the GIL. In a helper, that costs only the call. The limit
is on CPU, so slow storage or a busy host refuses no file.

A helper imports this module and those of the functions that it is sent. They import little, so that it starts quickly.
"""

import io
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from cellfeed_proto import limits
from cellfeed_proto.errors import DataError, StorageFault, one_line
from cellfeed_server import owners

Result = TypeVar("Result")
Read = Callable[[int, int], Any]  # Gives a file's bytes from a start to a stop.
_MOST_HELPERS = 6
_PATIENCE_SECONDS = 0.1  # With busy helpers, before another is started.
_IDLE_SECONDS = 60.0
_SILENT_SECONDS = 600.0
_RESTING_SECONDS = 0.5
_SUSPECT_SECONDS = 1.0
_READY, _READ, _RESULT, _ERROR = range(4)
when_resting: list[Callable[[], None]] = []  # Called in a helper that has had nothing to do for a moment.


class Fatal(DataError):
    """A file killed a helper, or passed the limit."""


class Errand(NamedTuple):
    """What a call is about."""

    library: str
    state: object  # Equal for as long as the file is unchanged.
    size: int = 0
    read: Read | None = None  # Serves the function's `ForwardedFile`.


class _Died(Exception):
    pass


class _Helper:
    def __init__(self, modules: tuple[str, ...]) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as h; h.serve({theirs.fileno()})", *modules],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,
            )
        self._connection = Connection(ours.detach())
        self.is_ready = False
        self.used_at = time.monotonic()

    def exchange(self, request: object, read: Read | None) -> tuple[int, Any]:
        """The kind of outcome, and its value. A failed read is the outcome, whatever the function made of it."""
        failure = None
        self._send(request)
        while True:
            kind, value = self._receive()
            if kind == _READY:
                self.is_ready = True
            elif kind != _READ:
                return (kind, value) if failure is None else (_ERROR, failure)
            else:
                assert read is not None
                try:
                    data = None if failure else bytes(read(*value))
                except Exception as error:
                    data = None
                    failure = error
                self._send(data)

    def _send(self, message: object) -> None:
        with suppress(OSError):  # Its death shows in the reply.
            self._connection.send(message)

    def _receive(self) -> tuple[int, Any]:
        deadline = time.monotonic() + _SILENT_SECONDS
        try:
            while not self._connection.poll(owners.POLL_SECONDS):
                owners.check()
                if time.monotonic() > deadline:
                    raise StorageFault(f"its storage is unavailable: a read has waited for {_SILENT_SECONDS:g} s")
            return self._connection.recv()
        except (EOFError, OSError):
            raise _Died(self._process.wait()) from None

    def end(self) -> None:
        self._process.kill()
        self._connection.close()
        with suppress(subprocess.TimeoutExpired):  # One that waits on a dead file server cannot be killed.
            self._process.wait(1)


class Helpers:
    """Any thread may call. Each call has a helper to itself, which has imported `modules`."""

    def __init__(self, *modules: str, reserves: bool = False) -> None:
        """`reserves` is for a library that asks for far more memory than it uses, and so can have no limit on it."""
        self._reserves = reserves
        self._modules = modules
        self._changed = threading.Condition()
        self._idle: list[_Helper] = []
        self._busy: set[_Helper] = set()
        self._suspects: deque[object] = deque(maxlen=1_000)
        self._is_a_helper = False

    def start(self) -> None:
        """Starts one ahead of the first call."""
        with self._changed:
            if not self._idle and not self._busy:
                self._idle.append(_Helper(self._modules))

    def work_here(self) -> None:
        """For a process whose own death costs nothing."""
        self._is_a_helper = True

    def call(self, errand: Errand, function: Callable[..., Result], *arguments: Any) -> Result:
        """`function(*arguments)`, which must be safe to repeat. A file that was once `Fatal` is given little time."""
        allowed = limits.LIBRARY_SECONDS + errand.size // (1 << 30)
        seconds = _SUSPECT_SECONDS if errand.state in self._suspects else allowed
        if self._is_a_helper:
            return _limited(seconds, function, arguments, errand.read)
        memory = None if self._reserves else limits.LIBRARY_BYTES + limits.EXPANSION * errand.size
        # A helper may also be killed from outside, or be brought down by an earlier file.
        for is_new in (False, True):
            try:
                return self._call(is_new, (seconds, memory, function, arguments), errand.read)
            except _Died as death:
                (status,) = death.args
            if status == -signal.SIGPROF:
                break
        if status >= 0:
            raise DataError(f"the process that reads it ended with status {status}; check cellfeed's installation")
        self._suspects.append(errand.state)
        how = f"was stuck on it for {seconds:g} s" if status == -signal.SIGPROF else "crashed on it"
        raise Fatal(f"the {errand.library} library {how}; it is damaged, so copy or write it again")

    def _call(self, is_new: bool, request: object, read: Read | None) -> Any:
        helper = self._take(is_new)
        try:
            kind, value = helper.exchange(request, read)
        except BaseException:
            helper.end()
            self._give_back(helper, is_sound=False)
            raise
        self._give_back(helper, is_sound=True)
        if kind == _RESULT:
            return value
        try:
            raise value
        finally:
            del value  # Its traceback holds this frame.

    def _take(self, is_new: bool) -> _Helper:
        began = time.monotonic()
        with self._changed:
            while not is_new and not self._idle and self._busy:
                may_start = len(self._busy) < _MOST_HELPERS and all(helper.is_ready for helper in self._busy)
                if may_start and time.monotonic() - began > _PATIENCE_SECONDS:
                    break
                owners.check()
                self._changed.wait(owners.POLL_SECONDS)
            helper = self._idle.pop() if self._idle and not is_new else _Helper(self._modules)
            self._busy.add(helper)
            return helper

    def _give_back(self, helper: _Helper, is_sound: bool) -> None:
        with self._changed:
            self._busy.remove(helper)
            if is_sound:
                helper.used_at = time.monotonic()
                self._idle.append(helper)
            self._changed.notify()

    def end_idle(self) -> None:
        with self._changed:
            unused = [helper for helper in self._idle if time.monotonic() - helper.used_at > _IDLE_SECONDS]
            self._idle = [helper for helper in self._idle if helper not in unused]
        for helper in unused:
            helper.end()

    def end_all(self) -> None:
        """As the server exits. One that is stuck would otherwise go on until its limit."""
        with self._changed:
            for helper in (*self._idle, *self._busy):
                helper.end()


# A call about a file never waits on a network. One about a store may, so it has other helpers.
FOR_FILES = Helpers("cellfeed_server.sources.formats.hdf5.library")
FOR_STORES = Helpers(reserves=True)
EVERY_KIND = (FOR_FILES, FOR_STORES)

# The rest runs in a helper.

_read: Read | None = None  # Of the call at hand.


class ForwardedFile(io.RawIOBase):
    """A file whose bytes come from the `Errand` of whichever call is at hand."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._position = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        assert _read is not None
        target = memoryview(buffer).cast("B")
        start = min(self._position, self._size)
        stop = min(start + len(target), self._size)
        target[: stop - start] = _read(start, stop)
        self._position += stop - start
        return stop - start


def _limited(seconds: float, function: Callable[..., Result], arguments: tuple[Any, ...], read: Read | None) -> Result:
    """The system ends this process once the call has taken so much CPU."""
    global _read
    _read = read
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        return function(*arguments)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def serve(descriptor: int) -> None:
    """Answers calls until the server has gone."""
    connection = Connection(descriptor)

    def read(start: int, stop: int) -> bytes:
        connection.send((_READ, (start, stop)))
        if (data := connection.recv()) is None:
            raise OSError("the server could not read it")
        return data

    with suppress(OSError):  # If a file makes it take all memory, the system should end it and not the server.
        Path("/proc/self/oom_score_adj").write_text("1000")
    for module in sys.argv[1:]:
        __import__(module)
    with suppress(EOFError, OSError):
        connection.send((_READY, None))
        while True:
            if not connection.poll(_RESTING_SECONDS):
                for tidy in when_resting:
                    tidy()
            seconds, memory, function, arguments = connection.recv()
            if memory is not None:
                with suppress(OSError, ValueError):  # It has a lower limit already.
                    resource.setrlimit(resource.RLIMIT_DATA, (memory, resource.getrlimit(resource.RLIMIT_DATA)[1]))
            try:
                connection.send((_RESULT, _limited(seconds, function, arguments, read)))
            except Exception as error:
                is_portable = type(error).__module__.startswith(("builtins", "cellfeed"))
                connection.send((_ERROR, error if is_portable else RuntimeError(one_line(error))))
    os._exit(0)
