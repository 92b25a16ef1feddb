"""One piece of work, divided among the replicas."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import TypeVar

from cellfeed._connection import Connection
from cellfeed._transport.endpoints import Endpoint, endpoints
from cellfeed._transport.retries import Retries, Unreachable
from cellfeed_proto.v1 import feed_pb2 as pb

Result = TypeVar("Result")


def ask_in_parts(
    connection: Connection, by_row: bool, ask: Callable[[Endpoint, pb.StreamRequest.Part, threading.Event], Result]
) -> list[Result]:
    """Each part's answer, in order. A lost replica's part goes to the next. `ask` may give up once the event is set."""
    replicas, stop = endpoints(connection), threading.Event()

    def turns(index: int) -> Iterator[Endpoint]:
        while not stop.is_set():
            yield from replicas[index:] + replicas[:index]

    def answer(index: int) -> list[Result]:
        part, retries = (
            pb.StreamRequest.Part(index=index, count=len(replicas), by_row=by_row),
            Retries(connection, stop),
        )
        for endpoint in turns(index):
            try:
                return [ask(endpoint, part, stop)]
            except Unreachable as failure:
                retries.failed(failure, len(replicas))
        return []

    with ThreadPoolExecutor(len(replicas), "cellfeed-part") as pool:
        try:
            futures = [pool.submit(answer, index) for index in range(len(replicas))]
            for future in as_completed(futures):
                future.result()
        finally:
            stop.set()
    return [result for future in futures for result in future.result()]
