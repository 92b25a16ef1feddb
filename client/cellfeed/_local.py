"""A server in a child process."""

import importlib
import json
import os
import subprocess
import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from typing import IO, Any

from cellfeed import _checks as check
from cellfeed import _terminal as terminal
from cellfeed._transport import numberings
from cellfeed_proto.errors import Error

# Every user can read a command line, and paths and options may hold secrets. After this flag, the command takes the
# rest of its arguments from standard input, as one line of JSON.
PIPED = "--piped"


def local(*paths: str | os.PathLike[str], **options: Any) -> "LocalServer":
    """Starts `cellfeed serve` on a free loopback port and waits until it is ready. Keywords are its options.

    `local("data", memory="8GiB")` is `cellfeed serve data --memory 8GiB`. Pass the result, or its `address`, to
    `RemoteDataset` or `connect`.
    """
    with terminal.waiting("starting the server and opening its data"):
        return LocalServer(paths, options)


def serve_arguments(paths: Any, options: Mapping[str, Any]) -> list[str]:
    flags = []
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if isinstance(value, bool):
            flags += [flag] if value else []
        else:
            values = [f"{k}={v}" for k, v in value.items()] if isinstance(value, Mapping) else check.items(name, value)
            flags += [f"{flag}={item}" for item in values]
    listed = [str(path) for given in paths for path in check.items("paths", given)]
    return [*flags, "--", *listed]


class LocalServer:
    """Has `address` and `pid`. It ends on `close`, on leaving its block, and with this process."""

    def __init__(self, paths: Any, options: Mapping[str, Any]) -> None:
        defaults = {"listen": "127.0.0.1:0", "drain": 0, "log_level": "warning", "parent": os.getpid()}
        arguments = json.dumps(serve_arguments(paths, {**defaults, **options}))
        # Its own session keeps a notebook's Ctrl-C from it.
        self._process = subprocess.Popen(
            # -P keeps a stray cellfeed.py or numpy.py in the working folder from being imported.
            [sys.executable, "-P", "-m", "cellfeed", "serve", PIPED],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,
            env={**os.environ, terminal.TELL_PARENT: "1"} if terminal.on_terminal() else None,
        )
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        assert self._process.stderr is not None
        self.pid = self._process.pid
        ready = threading.Event()
        early = deque[str](maxlen=200)
        relay = threading.Thread(
            target=_relay, args=(self._process.stderr, ready, early), name="cellfeed-log", daemon=True
        )
        relay.start()
        self._finalizer = weakref.finalize(self, _stop, self._process, relay, os.getpid())
        # `cellfeed.local(path).address` must not stop the server that it names.
        _RUNNING.add(self)
        try:
            with suppress(BrokenPipeError), self._process.stdin as pipe:  # A child that has died says why below.
                print(arguments, file=pipe)
            _get_ready_for_batches()
            line = next((line for line in self._process.stdout if line.startswith("listening on ")), None)
            if line is None:
                self.close()
                cause = early[-1].strip() if early else f"exit status {self._process.returncode}"
                raise Error(f"the server did not start: {cause}")
        except BaseException:
            self.close()
            raise
        self.address = line.split()[-1]
        if "listen" not in options:
            numberings.forget(self.address)
        ready.set()
        while early:
            _forward(early.popleft())

    def wait(self) -> None:
        """Returns once the server has ended."""
        self._process.wait()

    def close(self) -> None:
        """Ends the server, and waits for that. It may be called again."""
        _RUNNING.discard(self)
        self._finalizer()

    def __enter__(self) -> "LocalServer":
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = f"on {self.address}, process {self.pid}" if self._process.poll() is None else "stopped"
        return f"<cellfeed server {state}>"


_RUNNING: set[LocalServer] = set()


def _get_ready_for_batches() -> None:
    """The client's own start-up, done while the server starts. torch is left to whoever needs it."""
    for module in ("cellfeed._client", "cellfeed._batch.producer"):
        importlib.import_module(module)
    importlib.import_module("cellfeed._arrays").load_usual_decoder()


def _relay(stream: IO[str], ready: threading.Event, early: deque[str]) -> None:
    with ExitStack() as compiling:
        for text in _lines(stream):
            if text == terminal.COMPILING_BEGINS:
                compiling.enter_context(terminal.waiting("the server is compiling kernels, on first use only", True))
            elif text == terminal.COMPILING_ENDS:
                compiling.close()
            elif ready.is_set():
                _forward(text)
            else:
                early.append(text)


def _lines(stream: IO[str]) -> Iterator[str]:
    # Not through `stream`, whose lock a forked child would inherit in the held state.
    rest = b""
    while chunk := os.read(stream.fileno(), 1 << 16):
        *lines, rest = (rest + chunk).split(b"\n")
        yield from (line.decode(errors="replace") for line in lines)


def _forward(line: str) -> None:
    """A refused call is left out: the caller gets it as an exception."""
    with suppress(ValueError, KeyError, TypeError):
        if json.loads(line)["event"] == "call refused":
            return
    with suppress(OSError, ValueError), terminal.paused():
        print(line, file=sys.stderr)


def _stop(process: "subprocess.Popen[str]", relay: threading.Thread, owner: int) -> None:
    if os.getpid() != owner:
        return
    process.terminate()
    try:
        process.wait(15)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
    relay.join(5)
    for stream in (process.stdout, process.stderr):
        if stream is not None:
            stream.close()
