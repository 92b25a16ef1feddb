"""`cellfeed bench`: what a server and a link can deliver to this machine."""

import time
from typing import Any

import click

import cellfeed
from cellfeed._cli import report
from cellfeed._cli.common import allowing, ordered, remote, selecting
from cellfeed._connection import Connection
from cellfeed._options import Order
from cellfeed._query import CellSelection
from cellfeed_proto.errors import size_text

_ADVICE = {
    "storage": "The server is reading its sources. Run `cellfeed warm`, with a cache that can hold them.",
    "server CPU": "The server is busy building frames. Give it more cores, or add a replica.",
    "network": "The link is the limit, or gRPC at its ends. Try --compression zstd or genes=, or add a replica.",
    "client CPU": "One process here cannot unpack any faster. More ranks or DataLoader workers would add up.",
}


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
    started, first, entries = time.monotonic(), 0.0, 0
    with report.progress("measuring") as advance:
        for batch in stream:
            elapsed = time.monotonic() - started
            first, entries = first or elapsed, entries + batch["X"].nnz
            advance(int(elapsed), int(seconds))
            if elapsed >= seconds:
                break
    found = stream.stats()
    found |= {"first_batch_seconds": first, "bytes_per_second": found["bytes"] / found["seconds"], "non_zeros": entries}
    if found["limit"] == "trainer":  # There is none here: the time went to unpacking.
        found["limit"] = "client CPU"
    found["advice"] = _ADVICE[found["limit"]]
    if as_json:
        report.show_json(found)
    else:
        report.show(
            f"{found['cells_per_second']:,.0f} cells/s, {size_text(found['bytes_per_second'])}/s "
            f"by {found['transport']}, first batch after {first:.2f} s",
            f"limit: {found['limit']}. {found['advice']}",
        )
