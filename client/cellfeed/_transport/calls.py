"""Calls whose replies are whole messages, asked of one replica or of all, with retries."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from cellfeed._connection import Connection
from cellfeed._transport.endpoints import Endpoint, endpoints
from cellfeed._transport.retries import Retries, Unreachable
from cellfeed._transport.rpc import Rpc
from cellfeed_proto.channel import PROTOCOL
from cellfeed_proto.errors import DataError, Error
from cellfeed_proto.waiting import waiting

Result = TypeVar("Result")


def replies(connection: Connection, endpoint: Endpoint, method: str, request: Message, reply: Any) -> Iterator[Any]:
    streaming = method in ("Fetch", "Prepare", "Warm", "Sum", "Overlap")
    with closing(Rpc(connection, endpoint, method, request, streaming)) as call:
        while (data := call.receive()) is not None:
            try:
                yield reply.FromString(data)
            except DecodeError:
                raise DataError(
                    f"{endpoint.target} sent a malformed reply; check that it is a cellfeed server"
                ) from None


def check_protocol(endpoint: Endpoint, protocol: int) -> None:
    """`protocol` is the server's."""
    if protocol != PROTOCOL:
        older = "server" if protocol < PROTOCOL else "client"
        raise Error(f"{endpoint.target} runs another version of cellfeed's protocol; upgrade the {older}")


def ask_each(connection: Connection, ask: Callable[[Endpoint, int], Result], first: bool = False) -> dict[str, Result]:
    """The answers of the replicas that can be reached, or just of the `first`. `ask` is also told their number."""
    retries = Retries(connection)
    with waiting("waiting for the server"):
        while True:
            answers, replicas, failures = {}, endpoints(connection), []
            for endpoint in replicas:
                try:
                    answers[endpoint.target] = ask(endpoint, len(replicas))
                except Unreachable as failure:
                    failures.append(failure)
                if first and answers:
                    break
            if answers:
                return answers
            retries.failed(failures[0], 1)


def ask_any(connection: Connection, ask: Callable[[Endpoint], Result]) -> Result:
    return next(iter(ask_each(connection, lambda endpoint, _: ask(endpoint), first=True).values()))
