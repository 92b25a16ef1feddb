"""The calls that take a query and give one whole answer: a table, or what a stream will hold."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from cellfeed import _checks as check
from cellfeed._connection import Connection
from cellfeed._progress import progress
from cellfeed._transport import calls
from cellfeed._transport.endpoints import Endpoint
from cellfeed._transport.numberings import Numbering, handed_out
from cellfeed_proto import frames
from cellfeed_proto.errors import DataError
from cellfeed_proto.findings import Finding
from cellfeed_proto.native import Array
from cellfeed_proto.v1 import feed_pb2 as pb


def heed(reply: pb.FetchResponse, told: set[Finding]) -> None:
    """Refuses or warns for a reply's findings, but for those in `told`, to which they are added."""
    new = [finding for finding in map(Finding.of, reply.findings) if finding not in told]
    told.update(new)
    check.judge(new, dataset=reply.dataset)


def _numberings(connection: Connection, query: pb.Query) -> list[str]:
    """Those that a query's rows may have come from. Kept sources settle what each row is."""
    if query.kept_sources or not query.selection.HasField("rows"):
        return []
    return handed_out(connection.address, query.dataset)


def fetch(
    connection: Connection, query: pb.Query, table: Any, title: str, names: Sequence[str] = (), for_user: bool = False
) -> pa.Table:
    """`for_user` is whether the user gets the table's row numbers."""
    request = pb.FetchRequest(query=query, table=table, names=names)
    request.query.numberings.extend(_numberings(connection, query))

    def ask(endpoint: Endpoint) -> pa.Table:
        pieces = []
        told: set[Finding] = set()
        with progress(title) as advance:
            for reply in calls.replies(connection, endpoint, "Fetch", request, pb.FetchResponse):
                advance(reply.progress.done, reply.progress.total)
                heed(reply, told)
                if for_user and reply.numbering:
                    Numbering(connection.address, reply.dataset, reply.numbering)
                if reply.table:
                    pieces.append(frames.read_table(reply.table))
        return pa.concat_tables(pieces)

    return calls.ask_any(connection, ask)


def fetch_presence(connection: Connection, query: pb.Query, n_genes: int) -> dict[str, Array]:
    table = fetch(connection, query, pb.FetchRequest.PRESENCE, "presence").to_pydict()
    masks = (np.unpackbits(np.frombuffer(bits, np.uint8), count=n_genes).view(np.bool_) for bits in table["measured"])
    return dict(zip(table["dataset_id"], masks, strict=True))


def count_shared(connection: Connection, one: pb.Query, other: pb.Query) -> int:
    """The cells that both queries may give, controls included."""

    def ask(endpoint: Endpoint) -> int:
        request = pb.OverlapRequest(one=one, other=other)
        return list(calls.replies(connection, endpoint, "Overlap", request, pb.OverlapResponse))[-1].shared_cells

    return calls.ask_any(connection, ask)


def prepare(connection: Connection, query: pb.Query) -> pb.Prepared:
    """What a query's stream will hold, on which all replicas must agree. `paging` is cleared if theirs differ.

    The caller judges its findings, together with any of its own.
    """

    def ask(endpoint: Endpoint, replicas: int) -> pb.Prepared:
        request = pb.PrepareRequest(query=query, replicas=replicas)
        request.query.numberings.extend(_numberings(connection, query))
        prepared = None
        with progress("preparing") as advance:
            for reply in calls.replies(connection, endpoint, "Prepare", request, pb.PrepareResponse):
                advance(reply.progress.done, reply.progress.total)
                prepared = reply.prepared if reply.HasField("prepared") else prepared
        if prepared is None or not prepared.epoch_length:
            raise DataError(f"{endpoint.target} gave no reply; check that it is a cellfeed server")
        calls.check_protocol(endpoint, prepared.protocol)
        return prepared

    answers = calls.ask_each(connection, ask)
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
