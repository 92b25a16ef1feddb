"""The server's passes over all of the data, against streaming it from the same warm cache."""

import time
from collections.abc import Callable
from itertools import count
from typing import Any

import cellfeed
from benchmarks import data
from benchmarks.harness import Figures, Trial, alternate
from benchmarks.markdown import grid, median_of, rate, times
from benchmarks.suites.queries import served
from benchmarks.suites.variants import shares, warm

STREAM = "streaming, on one host"


def run() -> Figures:
    with served(data.plain(), memory="2GiB") as server:
        client, stream, new = cellfeed.connect(server.address), warm(server.address, epochs=1), count(0, 13)
        genes = client.var()["feed_gene"].to_pylist()

        def share() -> None:
            """Of other genes each time, since a share is kept."""
            client.obs(columns=["plate"], where=f"share({genes[next(new) :][:13]}) < 0.2")

        def timed(call: Callable[[], Any], passes: int = 1) -> Trial:
            def one() -> Figures:
                server.restart()
                start = time.perf_counter()
                call()
                seconds = time.perf_counter() - start
                return {"cells_per_second": passes * data.CELLS / seconds, "added_mb": server.figures()["added_mb"]}

            return one

        share(), client.gene_stats(rows=[0])  # Compiles the kernels.
        cases = {
            STREAM: stream,
            "`share`": timed(share),
            "`gene_stats`": timed(client.gene_stats),
            "`aggregate`": timed(lambda: client.aggregate(by="cell_type")),
            "variable genes, `seurat`": timed(lambda: client.highly_variable_genes(flavor="seurat")),
            "variable genes, `seurat_v3`": timed(client.highly_variable_genes, passes=2),
        }
        return {"cases": shares(alternate(cases), STREAM)}


def table(figures: Figures) -> list[str]:
    rows = [
        [
            name,
            rate(case["cells_per_second"]),
            times(case["share"]),
            f"{case['added_mb']:.0f}" if name != STREAM else "",
        ]
        for name, case in figures["cases"].items()
    ]
    return [
        grid(["From warm RAM", "Cells/s for each pass", "Ratio", "Added server memory, MB"], rows),
        f"{median_of(figures['cases'])} Each time is that of the whole call, with the client's work.",
    ]
