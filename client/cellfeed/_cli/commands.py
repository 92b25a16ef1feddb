"""`ls`, `describe`, `status` and `warm`."""

import json
import time
from typing import Any

import click

from cellfeed import _query
from cellfeed._cli import report
from cellfeed._cli.common import remote, selecting
from cellfeed._client import Client
from cellfeed._connection import Connection
from cellfeed._query import CellSelection
from cellfeed._transport import calls
from cellfeed._transport.endpoints import Endpoint, endpoints
from cellfeed_proto.errors import size_text
from cellfeed_proto.v1 import feed_pb2 as pb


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
    servers = ["server"] * (len({job["server"] for job in jobs}) > 1)
    rows = [
        (
            job["name"],
            "@".join(filter(None, (job["user"], job["client"]))),
            *(job[key] for key in ("state", *servers, "dataset", "streams", "epoch")),
            f"{job['position']:,} of {job['epoch_length']:,}",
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
    for entry in [] if as_json else found:
        remedy = "" if entry["cached_cells"] == entry["cells"] else "; raise --memory or --cache-size to hold the rest"
        report.show(f"{entry['server']}: {entry['cached_cells']:,} of {entry['cells']:,} cells are cached{remedy}")
