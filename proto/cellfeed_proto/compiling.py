"""Says when kernels are being compiled: on the terminal, or to the process that started this server."""

import os
import sys
from contextlib import ExitStack, suppress
from typing import Any

from numba.core import event

from cellfeed_proto import waiting


class _CompileListener(event.Listener):
    """numba sends these events under its compiler's lock, and only for code that no cache held."""

    def __init__(self) -> None:
        self.kernels: set[Any] = set()
        self._outermost: Any = None
        self._shown = ExitStack()

    def on_start(self, event: Any) -> None:
        if self._outermost is None and event.data["dispatcher"] in self.kernels:
            self._outermost = event.data
            self._shown.enter_context(waiting.waiting("compiling kernels, on first use only", urgent=True))
            _tell_parent(waiting.COMPILING_BEGINS)

    def on_end(self, event: Any) -> None:
        if event.data is self._outermost:
            self._outermost = None
            self._shown.close()
            _tell_parent(waiting.COMPILING_ENDS)


def _tell_parent(line: str) -> None:
    if waiting.TELL_PARENT in os.environ:
        with suppress(OSError):
            sys.stderr.write(line + "\n")


_LISTENER = _CompileListener()
event.register("numba:compile", _LISTENER)


def announce(dispatcher: Any) -> None:
    """Has this kernel's compilations shown. Those of the user's own functions are left alone."""
    _LISTENER.kernels.add(dispatcher)
