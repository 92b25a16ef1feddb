"""What a terminal shows during a wait: one line that says what it is for, or a progress bar.

Both are erased when the wait ends, and are written nowhere else.
"""

import functools
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

# A server that is started with this variable writes these lines to standard error, for its parent to show.
TELL_PARENT = "CELLFEED_TELL_PARENT"
COMPILING_BEGINS, COMPILING_ENDS = "cellfeed: compiling begins", "cellfeed: compiling ends"

_STDERR = 2
_QUIET_SECONDS = 1.0
_TICK_SECONDS = 0.2
_ERASE = "\x1b[K"
_COMMAND = "command"


def on_terminal() -> bool:
    return os.isatty(_STDERR) and os.environ.get("TERM") != "dumb"


class _StatusLine:
    """The waits under way, and a thread that draws the latest for as long as there is one."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.RLock()
        self.waits: dict[object, tuple[str, bool]] = {}
        self.pauses: set[object] = set()
        self.quiet_since = 0.0
        self._drawn = False
        self._watched = False

    def begin(self, key: object, reason: str, urgent: bool) -> None:
        with self.lock:
            if not self.waits:
                self.quiet_since = time.monotonic()
            self.waits[key] = reason, urgent
            if not self._watched:
                self._watched = True
                threading.Thread(target=self._watch, name="cellfeed-status", daemon=True).start()

    def end(self, key: object) -> None:
        with self.lock:
            self.waits.pop(key, None)
            if not self.waits:
                self.erase()

    def erase(self) -> None:
        if self._drawn:
            self._draw("")

    def _draw(self, text: str) -> None:
        self._drawn = bool(text)
        with suppress(OSError):  # The terminal may be gone.
            os.write(_STDERR, f"\r{text}{_ERASE}\r".encode())

    def _watch(self) -> None:
        for spinner in itertools.cycle("|/-\\"):
            time.sleep(_TICK_SECONDS)
            with self.lock:
                if not (waits := list(self.waits.values())):
                    self._watched = False
                    return
                reason = urgent_reason()
                if not self.pauses and (reason or self._drawn or time.monotonic() > self.quiet_since + _QUIET_SECONDS):
                    self._draw(f"{spinner} cellfeed: {reason or waits[-1][0]}")


_LINE = _StatusLine()
os.register_at_fork(after_in_child=_LINE.reset)


@contextmanager
def waiting(reason: str, urgent: bool = False) -> Iterator[None]:
    """Shows `reason` once the block has taken a second. An `urgent` one shows at once, and ahead of the others."""
    key = object()
    if on_terminal():
        _LINE.begin(key, reason, urgent)
    try:
        yield
    finally:
        _LINE.end(key)


def urgent_reason() -> str:
    return next((reason for reason, urgent in list(_LINE.waits.values()) if urgent), "")


@contextmanager
def paused() -> Iterator[None]:
    """Leaves the terminal to a progress bar, or to another process."""
    with _LINE.lock:
        _LINE.pauses.add(key := object())
        _LINE.erase()
    try:
        yield
    finally:
        _LINE.pauses.discard(key)


class _ErasingStream:
    """A stream whose text takes the status line's place."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with _LINE.lock:
            _LINE.erase()
            _LINE.quiet_since = time.monotonic()
            return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def command() -> Iterator[None]:
    """Around a whole program, which then shows that it works whenever it has printed nothing for a second."""
    if not on_terminal():
        yield
        return
    out: Any = _ErasingStream(sys.stdout)
    errors: Any = _ErasingStream(sys.stderr)
    with redirect_stdout(out), redirect_stderr(errors):
        _LINE.begin(_COMMAND, "working", False)
        try:
            yield
        finally:
            idle()


def idle() -> None:
    """From here on, nobody waits for the program as a whole: it is a server, and ready."""
    _LINE.end(_COMMAND)


class _UrgentReason:
    """What holds the bar up, such as a compilation. rich asks again at each refresh."""

    def __rich__(self) -> str:
        return urgent_reason()


@contextmanager
def progress(title: str, hidden: bool = False) -> Iterator[Callable[[int, int], None]]:
    """Yields a function of the amounts done and in all. The bar is on standard error, if that is a terminal."""
    if hidden or not (hasattr(sys.stderr, "isatty") and sys.stderr.isatty() and on_terminal()):
        yield lambda done, total: None
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.SpinnerColumn("line"),
        bars.TextColumn(title, markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
        bars.RenderableColumn(_UrgentReason()),
    )
    with paused(), bars.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total or None)


@functools.cache
def show_compiling() -> None:
    """From now on, shows when a kernel of cellfeed's compiles, or tells this server's parent. It imports numba."""
    from numba.core import event

    from cellfeed_proto.kernel_cache import KERNELS

    class CompileListener(event.Listener):
        """numba sends these events under its compiler's lock, and only for code that no cache held."""

        outermost: Any = None
        shown = ExitStack()

        def on_start(self, event: Any) -> None:
            if self.outermost is None and event.data["dispatcher"] in KERNELS:
                self.outermost = event.data
                self.shown.enter_context(waiting("compiling kernels, on first use only", urgent=True))
                _tell_parent(COMPILING_BEGINS)

        def on_end(self, event: Any) -> None:
            if event.data is self.outermost:
                self.outermost = None
                self.shown.close()
                _tell_parent(COMPILING_ENDS)

    event.register("numba:compile", CompileListener())


def _tell_parent(line: str) -> None:
    if TELL_PARENT in os.environ:
        with suppress(OSError):
            sys.stderr.write(line + "\n")
