"""Calls with whole answers, such as a table or what a stream will hold: asked of one replica, of all, or in parts."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from google.protobuf.message import DecodeError, Message

from cellfeed import _checks as check
from cellfeed._connection import Connection
from cellfeed._terminal import progress, waiting
from cellfeed._transport.endpoints import Endpoint, endpoints
from cellfeed._transport.numberings import Numbering, handed_out
from cellfeed._transport.rpc import Retries, Rpc, Unreachable
from cellfeed_proto import frames
from cellfeed_proto.channel import PROTOCOL
from cellfeed_proto.errors import DataError, Error
from cellfeed_proto.findings import Finding
from cellfeed_proto.native import Array
from cellfeed_proto.v1 import feed_pb2 as pb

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
            answers = {}
            replicas = endpoints(connection)
            failures = []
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


def ask_in_parts(
    connection: Connection, by_row: bool, ask: Callable[[Endpoint, pb.StreamRequest.Part, threading.Event], Result]
) -> list[Result]:
    """Each part's answer, in order. A lost replica's part goes to the next. `ask` may give up once the event is set."""
    replicas = endpoints(connection)
    stop = threading.Event()

    def turns(index: int) -> Iterator[Endpoint]:
        while not stop.is_set():
            yield from replicas[index:] + replicas[:index]

    def answer(index: int) -> list[Result]:
        part = pb.StreamRequest.Part(index=index, count=len(replicas), by_row=by_row)
        retries = Retries(connection, stop)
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


def heed(reply: pb.FetchResponse, told: set[Finding]) -> None:
    """Refuses or warns for a reply's findings, but for those in `told`, to which they are added."""
    new = [finding for finding in map(Finding.of, reply.findings) if finding not in told]
    told.update(new)
    check.judge(new, dataset=reply.dataset)


def _numberings(connection: Connection, query: pb.Query) -> list[str]:
    """Those that a query's rows may have come from. Kept sources settle what each row is."""
    if query.kept_sources or not (query.selection.HasField("rows") or query.order.HasField("listed")):
        return []
    return handed_out(connection.address, query.dataset)


def fetch(connection: Connection, request: pb.FetchRequest, title: str | None, for_user: bool = False) -> pa.Table:
    """`title` is for a progress bar. `for_user` is whether the user gets the table's row numbers."""
    request.query.numberings.extend(_numberings(connection, request.query))

    def ask(endpoint: Endpoint) -> pa.Table:
        pieces = []
        told: set[Finding] = set()
        with progress(title or "", hidden=title is None) as advance:
            for reply in replies(connection, endpoint, "Fetch", request, pb.FetchResponse):
                advance(reply.progress.done, reply.progress.total)
                heed(reply, told)
                if for_user and reply.numbering:
                    Numbering(connection.address, reply.dataset, reply.numbering)
                if reply.table:
                    pieces.append(frames.read_table(reply.table))
        return pa.concat_tables([pieces[0], *(_with_dictionaries(piece, pieces[0]) for piece in pieces[1:])])

    return ask_any(connection, ask)


def _with_dictionaries(piece: pa.Table, first: pa.Table) -> pa.Table:
    for place, field in enumerate(first.schema):
        if pa.types.is_dictionary(field.type):
            coded = pa.DictionaryArray.from_arrays(piece[place].combine_chunks(), first[place].chunk(0).dictionary)
            piece = piece.set_column(place, field, coded)
    return piece


def fetch_presence(connection: Connection, query: pb.Query, n_genes: int) -> dict[str, Array]:
    table = fetch(connection, pb.FetchRequest(query=query, table=pb.FetchRequest.PRESENCE), "presence").to_pydict()
    masks = (np.unpackbits(np.frombuffer(bits, np.uint8), count=n_genes).view(np.bool_) for bits in table["measured"])
    return dict(zip(table["dataset_id"], masks, strict=True))


def count_shared(connection: Connection, one: pb.Query, other: pb.Query) -> int:
    """The cells that both queries may give, controls included."""

    def ask(endpoint: Endpoint) -> int:
        request = pb.OverlapRequest(one=one, other=other)
        return list(replies(connection, endpoint, "Overlap", request, pb.OverlapResponse))[-1].shared_cells

    return ask_any(connection, ask)


def prepare(connection: Connection, query: pb.Query) -> pb.Prepared:
    """What a query's stream will hold, on which all replicas must agree. `paging` is cleared if theirs differ.

    The caller judges its findings, together with any of its own.
    """

    def ask(endpoint: Endpoint, replicas: int) -> pb.Prepared:
        request = pb.PrepareRequest(query=query, replicas=replicas)
        request.query.numberings.extend(_numberings(connection, query))
        prepared = None
        with progress("preparing") as advance:
            for reply in replies(connection, endpoint, "Prepare", request, pb.PrepareResponse):
                advance(reply.progress.done, reply.progress.total)
                prepared = reply.prepared if reply.HasField("prepared") else prepared
        if prepared is None or not prepared.epoch_length:
            raise DataError(f"{endpoint.target} gave no reply; check that it is a cellfeed server")
        check_protocol(endpoint, prepared.protocol)
        return prepared

    answers = ask_each(connection, ask)
    if refused := [prepared for prepared in answers.values() if not prepared.digests]:
        return refused[0]
    marks = {server: sorted(prepared.digests.items()) for server, prepared in answers.items()}
    usual = max(marks, key=lambda server: list(marks.values()).count(marks[server]))
    for server, other in answers.items():
        if marks[server] != marks[usual]:
            mine, theirs = (answer.digests["data"] for answer in (other, answers[usual]))
            how = (
                f"has fingerprint {mine}, and {usual} has {theirs}" if mine != theirs else f"has other obs than {usual}"
            )
            raise DataError(f"replica {server}: dataset {other.dataset!r} {how}; give all replicas the same sources")
        if other.paging != answers[usual].paging:
            answers[usual].paging = ""
    return answers[usual]
