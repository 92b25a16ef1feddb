"""Calls to one server, and the rule for trying again. Every channel lasts for one call, which keeps fork safe."""

import atexit
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from cellfeed._connection import Connection, Endpoint, endpoints, metadata, open_channel
from cellfeed_proto import limits
from cellfeed_proto.channel import HEARTBEAT_SECONDS, SERVICE
from cellfeed_proto.errors import DataError, Error

log = logging.getLogger("cellfeed")
Result = TypeVar("Result")
_PASSING = {"UNAVAILABLE", "CANCELLED", "DEADLINE_EXCEEDED", "UNKNOWN", "INTERNAL"}
_GRPC_THREADS = ("grpc", "event_engine", "lifeguard")
_TLS_FAULTS = (
    "CERTIFICATE_VERIFY_FAILED", "certificate signature failure", "WRONG_VERSION_NUMBER", "verification check failed",
    "Peer name",
)  # fmt: skip
_MEMORY_REMEDY = "raise this process's memory limit (ulimit -v), or lower batch_size or Connection(prefetch=...)"
# A cancelled call ends at once, and a channel closes soon after, unless gRPC's polling thread has died.
_CANCEL_SECONDS, _CLOSE_SECONDS = 1.0, 5.0
_TURN_SECONDS = 0.05


class Lost(Exception):
    """The server is out of reach, perhaps for a moment. `since` is when it was last known to be there."""

    def __init__(self, cause: str, since: float) -> None:
        super().__init__(cause)
        self.since = since


class Forked(Lost):
    """The call was closed because this process forked. The server is not at fault."""


class Call:
    """One RPC, whose replies come as bytes. One thread receives; any may cancel or close.

    A reader keeps one reply ahead, since gRPC puts a reply together only when asked for it.
    gRPC answers keep-alive pings by itself even when the server is stuck, so `receive` also counts silence.
    A MemoryError can kill gRPC's polling thread, and then reading and closing block for good. So only the call's own
    two threads do either, and nobody waits for them without a limit.
    """

    last_closed = -1.0

    def __init__(
        self, connection: Connection, endpoint: Endpoint, method: str, request: Message, streaming: bool = True
    ) -> None:
        self.endpoint, self._metadata = endpoint, metadata(connection)
        payload = request.SerializeToString()
        limits.within("the request's size", len(payload), limits.MESSAGE_BYTES, "list fewer rows or genes")
        self._patience = min(max(connection.retry_for / 3, 3 * HEARTBEAT_SECONDS), 10.0)
        if not streaming:
            # These have no heartbeat, and describing thousands of files takes a while.
            self._patience = max(self._patience, connection.retry_for)
        self._closed = threading.Event()
        self.report: Callable[[], Message | None] = lambda: None
        self._read: SimpleQueue[bytes | tuple[str, str] | None] = SimpleQueue()
        self._wanted: SimpleQueue[bool] = SimpleQueue()
        self._channel: Any = None
        self._replies: Any = None
        self._reader = threading.Thread(target=self._read_ahead, name="cellfeed-call", daemon=True)
        self._keeper = threading.Thread(target=self._keep, name="cellfeed-call", daemon=True)
        with _OPENING:
            self._keeper.start()
            try:
                _OPEN.add(self)
                self._channel = open_channel(connection, endpoint)
                self._replies = self._channel.unary_stream(f"/{SERVICE}/{method}")(payload, metadata=self._metadata)
                self._reader.start()
            except BaseException:
                self.close()
                raise

    def _read_ahead(self) -> None:
        """Queues each reply, and then None or a failure's code and details."""
        end: tuple[str, str] | None = ("CANCELLED", "")
        try:
            for reply in self._replies or ():
                self._read.put(reply)
                del reply
                if not self._wanted.get():
                    return
            end = None
        except grpc.RpcError as error:
            end = error.code().name, error.details() or ""
            # The error is the call itself. Its traceback is a cycle that would keep gRPC running past a fork.
            error.__traceback__ = None
        except MemoryError:
            end = "RESOURCE_EXHAUSTED", f"the client ran out of memory for a reply; {_MEMORY_REMEDY}"
        finally:
            self._read.put(end)

    def _keep(self) -> None:
        """Sends reports while the call is open, and then closes the channel."""
        try:
            while not self._closed.wait(HEARTBEAT_SECONDS):
                with suppress(grpc.RpcError, ValueError, MemoryError):
                    if (report := self.report()) is not None:
                        send = self._channel.unary_unary(f"/{SERVICE}/Report")
                        send(report.SerializeToString(), metadata=self._metadata, timeout=HEARTBEAT_SECONDS / 4)
        finally:
            if self._reader.is_alive():
                self._reader.join()
            if self._channel is not None:
                self._channel.close()
            self._channel = self._replies = None
            Call.last_closed = time.monotonic()
            _OPEN.discard(self)

    def receive(self) -> bytes | None:
        """The next reply, or None after the last."""
        since = time.monotonic()
        try:
            reply = None if self._closed.is_set() else self._read.get(timeout=self._patience)
        except Empty:
            self.close()
            if self._reader.is_alive():
                raise Error(
                    f"gRPC's thread in this process died, most likely out of memory; {_MEMORY_REMEDY}"
                ) from None
            raise Lost(f"it said nothing for {self._patience:.0f} s", since) from None
        if isinstance(reply, bytes):
            self._wanted.put(True)
            return reply
        if self._closed.is_set():
            raise Forked("this process forked", since)
        self._read.put(reply)  # The end stays the end.
        if reply is None:
            return None
        code, details = reply
        if any(fault in details for fault in _TLS_FAULTS):
            raise Error(
                f"{self.endpoint.target}: TLS failed ({details[-200:]}); check tls= against the server's certificate"
            )
        if code in _PASSING and not details.startswith("the server met"):
            raise Lost(details.rpartition("last error: ")[2][-200:] or code, time.monotonic())
        if code == "UNIMPLEMENTED":
            details = "it does not know this call; check that it is a cellfeed server, and upgrade it"
        raise Error(f"{self.endpoint.target}: {details or code}")

    def cancel(self) -> None:
        self._read.put(("CANCELLED", ""))
        if (replies := self._replies) is not None:
            replies.cancel()

    def close(self) -> None:
        if self not in _OPEN:
            return
        self._closed.set()
        self.cancel()
        self._wanted.put(False)
        if threading.current_thread() in (self._reader, self._keeper):
            return  # The garbage collector may end a pass here, inside gRPC's locks.
        if _ends_within(self._reader, _CANCEL_SECONDS):
            _ends_within(self._keeper, _CLOSE_SECONDS)
        _OPEN.discard(self)


def _ends_within(thread: threading.Thread, seconds: float) -> bool:
    """Waits in short turns, so that time in which no thread could run counts as only one of them."""
    for _ in range(round(seconds / _TURN_SECONDS)):
        if not thread.is_alive():
            return True
        thread.join(_TURN_SECONDS)
    return not thread.is_alive()


@atexit.register
def _close_all() -> None:
    for call in list(_OPEN):
        call.close()


def _close_before_fork() -> None:
    """gRPC can crash or hang either side of a fork that finds a call open. Streams resume where they were."""
    _OPENING.acquire()
    _close_all()
    # gRPC stops its own threads a moment after its last channel goes. If the program has other channels, they stay.
    while time.monotonic() < Call.last_closed + 0.25 and _grpc_is_running():
        time.sleep(0.002)


def _grpc_is_running() -> bool:
    try:
        return any(name.read_text().startswith(_GRPC_THREADS) for name in Path("/proc/self/task").glob("*/comm"))
    except OSError:
        return True


_OPEN: set[Call] = set()
_OPENING = threading.RLock()
os.register_at_fork(before=_close_before_fork, after_in_parent=_OPENING.release, after_in_child=_OPENING.release)


class Patience:
    """Counts the failures since the last progress, and says when to give up."""

    def __init__(self, connection: Connection, stop: threading.Event | None = None) -> None:
        self._connection, self._stop = connection, stop or threading.Event()
        self.failures, self._since, self._warned = 0, 0.0, False

    def failed(self, lost: Lost, replicas: int) -> None:
        """Raises once every replica has been tried and the time is up. Pauses after each round of them."""
        if isinstance(lost, Forked):
            return
        self._since = self._since if self.failures else lost.since
        self.failures += 1
        waited, connection = time.monotonic() - self._since, self._connection
        if self.failures % replicas:
            return
        if waited >= connection.retry_for:
            raise Error(
                f"no answer from {connection} within {connection.retry_for:g} s ({lost}); check that `cellfeed serve` "
                "runs there with the same TLS settings, or raise Connection(retry_for=...)"
            )
        if waited > 3 and not self._warned:
            self._warned = True
            log.warning("cellfeed: no answer from %s (%s); trying for %g s", connection, lost, connection.retry_for)
        self._stop.wait(min(0.05 * 2 ** min(self.failures // replicas, 4), connection.retry_for - waited))


def replies(connection: Connection, endpoint: Endpoint, method: str, request: Message, reply: Any) -> Iterator[Any]:
    streaming = method in ("Fetch", "Prepare", "Warm")
    with closing(Call(connection, endpoint, method, request, streaming)) as call:
        while (data := call.receive()) is not None:
            try:
                yield reply.FromString(data)
            except DecodeError:
                raise DataError(
                    f"{endpoint.target} sent a malformed reply; check that it is a cellfeed server"
                ) from None


def ask_each(connection: Connection, ask: Callable[[Endpoint, int], Result], first: bool = False) -> dict[str, Result]:
    """The answers of the replicas that can be reached, or just of the `first`. `ask` is also told their number."""
    patience = Patience(connection)
    while True:
        answers, replicas, losses = {}, endpoints(connection), []
        for endpoint in replicas:
            try:
                answers[endpoint.target] = ask(endpoint, len(replicas))
            except Lost as lost:
                losses.append(lost)
            if first and answers:
                break
        if answers:
            return answers
        patience.failed(losses[0], 1)


def ask_any(connection: Connection, ask: Callable[[Endpoint], Result]) -> Result:
    return next(iter(ask_each(connection, lambda endpoint, _: ask(endpoint), first=True).values()))
