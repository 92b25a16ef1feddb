"""One call to one server, and the rule for trying again. Every channel lasts for one call, which keeps fork safe."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

import grpc
from google.protobuf.message import Message

from cellfeed._connection import Connection
from cellfeed._transport import forks
from cellfeed._transport.endpoints import Endpoint, metadata, open_channel
from cellfeed_proto import limits
from cellfeed_proto.channel import FAULT, HEARTBEAT_SECONDS, SERVICE
from cellfeed_proto.errors import Error
from cellfeed_proto.v1 import feed_pb2 as pb

log = logging.getLogger("cellfeed")
_QUIET_SECONDS = 3.0  # A shorter outage is not worth a line in the log.
_PAUSE_SECONDS = (0.1, 0.2, 0.4, 0.8)  # After each round of the replicas. The last repeats.
_RETRYABLE = {"UNAVAILABLE", "CANCELLED", "DEADLINE_EXCEEDED", "UNKNOWN", "INTERNAL"}
_TLS_FAULTS = (
    "CERTIFICATE_VERIFY_FAILED", "certificate signature failure", "WRONG_VERSION_NUMBER", "verification check failed",
    "Peer name",
)  # fmt: skip
_MEMORY_REMEDY = "raise this process's memory limit (ulimit -v), or lower batch_size or Connection(prefetch=...)"
# A cancelled call ends at once, and a channel closes soon after, unless gRPC's polling thread has died.
_CANCEL_SECONDS = 1.0
_CLOSE_SECONDS = 5.0
_TURN_SECONDS = 0.05
_LEAST_SILENCE_SECONDS = 3 * HEARTBEAT_SECONDS
_MOST_SILENCE_SECONDS = 10.0


class Unreachable(Exception):
    """The server or its data is out of reach, perhaps for a moment. `since` is when it was last known to be there."""

    def __init__(self, cause: str, since: float) -> None:
        super().__init__(cause)
        self.since = since


class ClosedForFork(Unreachable):
    """The call was closed because this process forked. The server is not at fault."""


class Compiling(Unreachable):
    """The server is starting, and is compiling its kernels. That time does not count against it."""


class StorageUnavailable(Unreachable):
    """The server answered, and said that it cannot read a source for now."""


class Retries:
    """Counts the failures since the last progress, and says when to give up."""

    def __init__(self, connection: Connection, stop: threading.Event | None = None) -> None:
        self._connection = connection
        self._stop = stop or threading.Event()
        self.failures = 0
        self._since = 0.0
        self._warned = False

    def failed(self, failure: Unreachable, replicas: int) -> None:
        """Raises once every replica has been tried and the time is up. Pauses after each round of them."""
        if isinstance(failure, ClosedForFork):
            return
        if not self.failures or isinstance(failure, Compiling):
            self._since = failure.since
        self.failures += 1
        rounds, tried = divmod(self.failures, replicas)
        if tried:
            return
        waited = time.monotonic() - self._since
        connection = self._connection
        if isinstance(failure, StorageUnavailable):
            fault = f"{connection} could not read its data"
            remedy = "check that storage from the server's host"
        else:
            fault = f"no answer from {connection}"
            remedy = "check that `cellfeed serve` runs there with the same TLS settings"
        if waited >= connection.retry_for:
            raise Error(
                f"{fault} within {connection.retry_for:g} s ({failure}); {remedy}, or raise Connection(retry_for=...)"
            )
        if waited > _QUIET_SECONDS and not self._warned:
            self._warned = True
            log.warning("cellfeed: %s (%s); trying for %g s", fault, failure, connection.retry_for)
        pause = _PAUSE_SECONDS[min(rounds, len(_PAUSE_SECONDS)) - 1]
        self._stop.wait(min(pause, connection.retry_for - waited))


class Rpc:
    """One RPC, whose replies come as bytes. One thread receives; any may cancel or close.

    A reader keeps one reply ahead, since gRPC puts a reply together only when asked for it.
    gRPC answers keep-alive pings by itself even when the server is stuck, so `receive` also counts silence.
    A MemoryError can kill gRPC's polling thread, and then reading and closing block for good. So only the call's own
    two threads do either, and nobody waits for them without a limit.
    """

    def __init__(
        self, connection: Connection, endpoint: Endpoint, method: str, request: Message, streaming: bool = True
    ) -> None:
        self.endpoint = endpoint
        self._metadata = metadata(connection)
        payload = request.SerializeToString()
        limits.within("the request's size", len(payload), limits.MESSAGE_BYTES, "list fewer rows or genes")
        self._silence_limit = _silence_limit(connection.retry_for, streaming)
        self._closed = threading.Event()
        self.report: Callable[[], Message | None] = lambda: None
        self.last_report: Message | None = None  # Sent as the call closes.
        self._read: SimpleQueue[bytes | tuple[str, ...] | None] = SimpleQueue()
        self._wanted: SimpleQueue[bool] = SimpleQueue()
        self._wants_an_excuse = False
        self._is_excused = False
        self._channel: Any = None
        self._replies: Any = None
        self._requests: SimpleQueue[bytes | None] = SimpleQueue()
        self.is_spent: Callable[[], bool] = lambda: False  # Asked each second. If it is, the call is closed.
        self._reader = threading.Thread(target=self._read_ahead, name="cellfeed-call", daemon=True)
        self._reporter = threading.Thread(target=self._report_then_close, name="cellfeed-call", daemon=True)
        with forks.RPC_LOCK:
            self._reporter.start()
            try:
                forks.OPEN_RPCS.add(self)
                self._channel = open_channel(connection, endpoint)
                self._replies = self._call(f"/{SERVICE}/{method}", payload, is_two_way=method == "Take")
                self._reader.start()
            except BaseException:
                self.close()
                raise

    def _call(self, path: str, payload: bytes, is_two_way: bool) -> Any:
        if not is_two_way:
            return self._channel.unary_stream(path)(payload, metadata=self._metadata)
        self._requests.put(payload)
        return self._channel.stream_stream(path)(iter(self._requests.get, None), metadata=self._metadata)

    def send(self, request: Message) -> None:
        """A further request of a Take call. Any thread may send."""
        self._requests.put(request.SerializeToString())

    def _read_ahead(self) -> None:
        """Queues each reply, and then None or a failure's code, details and perhaps kind of fault."""
        end: tuple[str, ...] | None = ("CANCELLED", "")
        try:
            for reply in self._replies or ():
                self._read.put(reply)
                del reply
                if not self._wanted.get():
                    return
            end = None
        except grpc.RpcError as error:
            end = error.code().name, error.details() or "", dict(error.trailing_metadata() or ()).get(FAULT, "")
            # The error is the call itself. Its traceback is a cycle that would keep gRPC running past a fork.
            error.__traceback__ = None
        except MemoryError:
            end = "RESOURCE_EXHAUSTED", f"the client ran out of memory for a reply; {_MEMORY_REMEDY}"
        finally:
            self._read.put(end)

    def _report_then_close(self) -> None:
        """Sends reports while the call is open, and then closes the channel."""
        try:
            while not self._closed.wait(HEARTBEAT_SECONDS):
                self._send(self.report)
                if self._wants_an_excuse:
                    self._ask_for_an_excuse()
                if self.is_spent():
                    self.close()
            self._send(lambda: self.last_report)
        finally:
            if self._reader.is_alive():
                self._reader.join()
            if self._channel is not None:
                self._channel.close()
            self._channel = self._replies = None
            forks.last_rpc_closed = time.monotonic()
            forks.OPEN_RPCS.discard(self)

    def _send(self, make_report: Callable[[], Message | None]) -> None:
        with suppress(grpc.RpcError, ValueError, MemoryError):
            if (report := make_report()) is not None:
                send = self._channel.unary_unary(f"/{SERVICE}/Report")
                send(report.SerializeToString(), metadata=self._metadata, timeout=HEARTBEAT_SECONDS / 4)

    def _ask_for_an_excuse(self) -> None:
        def note(call: Any) -> None:
            if not call.cancelled() and call.exception() is None:
                self._is_excused |= pb.ReportResponse.FromString(call.result()).compiling

        with suppress(grpc.RpcError, ValueError, MemoryError):
            ask = self._channel.unary_unary(f"/{SERVICE}/Report")
            ask.future(b"", metadata=self._metadata, timeout=self._silence_limit).add_done_callback(note)

    def receive(self) -> bytes | None:
        """The next reply, or None after the last."""
        since = time.monotonic()
        try:
            reply = None if self._closed.is_set() else self._next_reply()
        except Empty:
            self.close()
            if self._reader.is_alive():
                raise Error(
                    f"gRPC's thread in this process died, most likely out of memory; {_MEMORY_REMEDY}"
                ) from None
            raise Unreachable(f"it said nothing for {self._silence_limit:.0f} s", since) from None
        if isinstance(reply, bytes):
            self._wanted.put(True)
            return reply
        if self._closed.is_set():
            raise ClosedForFork("this process forked", since)
        self._read.put(reply)  # The end stays the end.
        if reply is None:
            return None
        raise self._failure(*reply)

    def _next_reply(self) -> bytes | tuple[str, ...] | None:
        """Raises Empty after too long a silence, unless the server says meanwhile that it is compiling."""
        while True:
            with suppress(Empty):
                return self._read.get(timeout=self._silence_limit / 2)
            self._is_excused = False
            self._wants_an_excuse = True
            try:
                return self._read.get(timeout=self._silence_limit / 2)
            except Empty:
                if not self._is_excused:
                    raise
            finally:
                self._wants_an_excuse = False

    def _failure(self, code: str, details: str, fault: str = "") -> Exception:
        """Unreachable if asking again may help, and otherwise Error."""
        if any(words in details for words in _TLS_FAULTS):
            return Error(
                f"{self.endpoint.target}: TLS failed ({details[-200:]}); check tls= against the server's certificate"
            )
        if fault == "compiling":
            return Compiling(details, time.monotonic())
        if fault == "storage":
            return StorageUnavailable(details, time.monotonic())
        if code in _RETRYABLE and fault != "internal":
            return Unreachable(details.rpartition("last error: ")[2][-200:] or code, time.monotonic())
        if code == "UNIMPLEMENTED":
            details = "it does not know this call; check that it is a cellfeed server, and upgrade it"
        return Error(f"{self.endpoint.target}: {details or code}")

    def cancel(self) -> None:
        self._read.put(("CANCELLED", ""))
        if (replies := self._replies) is not None:
            replies.cancel()
        self._requests.put(None)

    def close(self) -> None:
        if self not in forks.OPEN_RPCS:
            return
        self._closed.set()
        self.cancel()
        self._wanted.put(False)
        if threading.current_thread() in (self._reader, self._reporter):
            return  # The garbage collector may end a pass here, inside gRPC's locks.
        if _ends_within(self._reader, _CANCEL_SECONDS):
            _ends_within(self._reporter, _CLOSE_SECONDS)
        forks.OPEN_RPCS.discard(self)


def _silence_limit(retry_for: float, streaming: bool) -> float:
    """How long a server may say nothing before the call is given up: a third of `retry_for`, within bounds."""
    limit = min(max(retry_for / 3, _LEAST_SILENCE_SECONDS), _MOST_SILENCE_SECONDS)
    # Other calls have no heartbeat, and describing thousands of files takes a while.
    return limit if streaming else max(limit, retry_for)


def _ends_within(thread: threading.Thread, seconds: float) -> bool:
    """Waits in short turns, so that time in which no thread could run counts as only one of them."""
    for _ in range(round(seconds / _TURN_SECONDS)):
        if not thread.is_alive():
            return True
        thread.join(_TURN_SECONDS)
    return not thread.is_alive()
