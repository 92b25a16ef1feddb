"""The commands that are a few calls each: `ls`, `describe`, `status`, `warm`, `bench` and `credentials`."""

import json
import secrets
import shlex
import socket
import time
from pathlib import Path
from typing import Any

import click

import cellfeed
from cellfeed import _query
from cellfeed._certificates import covers, self_signed
from cellfeed._cli import report
from cellfeed._cli.options import allowing, ordered, remote, selecting
from cellfeed._client import Client
from cellfeed._connection import Connection
from cellfeed._options import Order
from cellfeed._query import CellSelection
from cellfeed._transport import calls
from cellfeed._transport.endpoints import Endpoint, endpoints
from cellfeed_proto.errors import Error, size_text
from cellfeed_proto.files import CERTIFICATE, KEY, TOKENS, write_private
from cellfeed_proto.v1 import feed_pb2 as pb

_BENCH_ADVICE = {
    "storage": "The server is reading its sources. Run `cellfeed warm`, with a cache that can hold them.",
    "server CPU": "The server is busy building frames. Give it more cores, or add a replica.",
    "network": "The link is the limit, or gRPC at its ends. Try --compression zstd or genes=, or add a replica.",
    "client CPU": "One process here cannot unpack any faster. More ranks or DataLoader workers would add up.",
}


@remote
def ls(connection: Connection, as_json: bool) -> None:
    """List a server's datasets."""
    found = Client(connection).datasets()
    if as_json:
        report.show_json(found)
    else:
        report.show(
            report.table(("dataset", "cells", "genes", "sources", "fingerprint"), (list(x.values()) for x in found))
        )


@remote
@click.argument("dataset", required=False)
def describe(connection: Connection, dataset: str | None, as_json: bool) -> None:
    """Describe a served dataset."""
    (report.show_json if as_json else report.show_description)(Client(connection).describe(dataset))


@remote
@click.option("--watch", is_flag=True, help="Refresh every second; with --json, one object a line.")
def status(connection: Connection, watch: bool, as_json: bool) -> None:
    """Show who runs each job, and its state, position, rate, cache hits and limit."""
    client = Client(connection)
    while True:
        found = client.status()
        if as_json:
            print(json.dumps(found, indent=None if watch else 2), flush=True)
        else:
            if watch:
                click.clear()
            _show_status(found)
        if not watch:
            return
        time.sleep(1)


def _show_status(found: dict[str, Any]) -> None:
    size = {name: size_text(value) for name, value in found["counters"].items()}
    jobs = [*found["jobs"], *found["earlier_jobs"]]
    servers = ["server"] if len({job["server"] for job in jobs}) > 1 else []
    rows = [
        (
            job["name"],
            "@".join(filter(None, (job["user"], job["client"]))),
            *(job[key] for key in ("state", *servers, "dataset", "streams", "epoch")),
            f"{job['position']:,} of {job['epoch_length']:,}" if job["epoch_length"] else f"batch {job['position']:,}",
            round(job["cells_per_second"]),
            f"{job['hit_rate']:.0%}",
            job["limit"],
        )
        for job in jobs
    ]
    headings = ("job", "user", "state", *servers, "dataset", "streams", "epoch", "position", "cells/s", "hits", "limit")
    report.show(
        f"memory: {size['ram_cache_bytes']} cached, {size['reserved_bytes']} in use, of {size['memory_limit_bytes']}",
        f"disk cache: {size['disk_cache_bytes']} of {size['disk_cache_limit_bytes']}",
        f"read from sources: {size['source_bytes']}; sent: {size['sent_bytes']}",
        report.table(headings, rows) if rows else "no jobs",
    )


@remote
@selecting
def warm(connection: Connection, dataset: str | None, layer: str, cells: CellSelection, as_json: bool) -> None:
    """Read a dataset into the server's cache. Of several replicas, each reads its own share."""
    query = _query.query(dataset, layer, cells)

    def fill(endpoint: Endpoint, replicas: int) -> dict[str, Any]:
        part = pb.StreamRequest.Part(index=endpoints(connection).index(endpoint), count=replicas)
        with report.progress(f"warming {endpoint.target}") as advance:
            for reply in calls.replies(
                connection, endpoint, "Warm", pb.WarmRequest(query=query, part=part), pb.WarmResponse
            ):
                advance(reply.progress.done, reply.progress.total)
        return {"server": endpoint.target, "cells": reply.progress.total, "cached_cells": reply.cached_cells}

    found = list(calls.ask_each(connection, fill).values())
    if as_json:
        report.show_json(found)
        return
    for entry in found:
        remedy = "" if entry["cached_cells"] == entry["cells"] else "; raise --memory or --cache-size to hold the rest"
        report.show(f"{entry['server']}: {entry['cached_cells']:,} of {entry['cells']:,} cells are cached{remedy}")


@remote
@selecting
@ordered
@allowing
@click.option("--batch-size", default=512, show_default=True)
@click.option("--seconds", type=click.FloatRange(0, min_open=True), default=10.0, show_default=True)
@click.option("--compression", type=click.Choice(["zstd"]))
def bench(
    connection: Connection,
    dataset: str | None,
    as_json: bool,
    seconds: float,
    compression: Any,
    cells: CellSelection,
    order: Order,
    **options: Any,
) -> None:
    """Measure a server and the link to it, and say what limits them."""
    connection = Connection(
        connection.address, tls=connection.tls, retry_for=connection.retry_for, compression=compression
    )
    stream = cellfeed.RemoteDataset(
        connection,
        dataset,
        order=order,
        repeat=True,
        rank=0,
        world_size=1,
        layout="scipy",
        **cells.keywords(),
        **options,
    )
    started = time.monotonic()
    first = 0.0
    entries = 0
    with report.progress("measuring") as advance:
        for batch in stream:
            elapsed = time.monotonic() - started
            first = first or elapsed
            entries = entries + batch["X"].nnz
            advance(int(elapsed), int(seconds))
            if elapsed >= seconds:
                break
    found = stream.stats()
    found |= {"first_batch_seconds": first, "bytes_per_second": found["bytes"] / found["seconds"], "non_zeros": entries}
    if found["limit"] == "trainer":  # There is none here: the time went to unpacking.
        found["limit"] = "client CPU"
    found["advice"] = _BENCH_ADVICE[found["limit"]]
    if as_json:
        report.show_json(found)
    else:
        report.show(
            f"{found['cells_per_second']:,.0f} cells/s, {size_text(found['bytes_per_second'])}/s "
            f"by {found['transport']}, first batch after {first:.2f} s",
            f"limit: {found['limit']}. {found['advice']}",
        )


@click.command()
@click.argument("folder", type=click.Path(path_type=Path))
@click.argument("hosts", nargs=-1, metavar="[HOST]...")
def credentials(folder: Path, hosts: tuple[str, ...]) -> None:
    """Make a token and a TLS certificate in FOLDER, for `serve --credentials FOLDER`.

    The certificate is for this machine's name, loopback, and each HOST: any other name or IP address that trainers
    dial. Files that are already there are kept.
    """
    tokens = folder / TOKENS
    certificate = folder / CERTIFICATE
    key = folder / KEY
    try:
        if not certificate.exists() and not key.exists():
            pair = self_signed([*hosts, socket.gethostname(), "localhost", "127.0.0.1", "::1"])
            write_private(key, pair.key)
            write_private(certificate, pair.certificate)
        elif not (key.exists() and certificate.exists() and covers(certificate.read_bytes(), hosts)):
            raise Error(
                f"the certificate in {folder} is incomplete, has expired, or is for other hosts; "
                f"delete {CERTIFICATE} and {KEY} there, and run this again"
            )
        if not tokens.exists():
            write_private(tokens, secrets.token_urlsafe() + "\n")
    except OSError as error:
        raise Error(f"{folder} cannot be written ({error.strerror}); give a folder of your own") from None
    click.echo(f"Serve with: --credentials {shlex.quote(str(folder))}")
    click.echo(f"Give trainers the token in {tokens}, and a copy of {certificate}.")
