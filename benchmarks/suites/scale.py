"""Many cells, and many files."""

import resource
import time

import cellfeed
from benchmarks import data
from benchmarks.harness import Figures, alternate, ratio, trial
from benchmarks.markdown import grid, median_of, spread
from benchmarks.trials import memory_mb, timed


def open_many() -> Figures:
    folder, before = data.many_files(), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, before[1]))
    try:
        started = time.perf_counter()
        with cellfeed.local(folder, **data.COPIES) as server:
            seconds = time.perf_counter() - started
            cells = cellfeed.RemoteDataset(server.address, batch_size=512, obs=["cell_type"])
            return {"open_seconds": seconds, "cells": timed(len(batch["index"]) for batch in cells)["cells"]}
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def thin_cells() -> Figures:
    """Counts all that the server holds beyond its cache, its interpreter and libraries included."""
    with cellfeed.local(data.thin(), **data.COPIES) as server:
        started = time.perf_counter()
        where = "cell_type != 'type 03' and n_genes > 200"
        allow = ["unlike_genes"]  # The genes have only numbers, and the files are links to one.
        batches = iter(
            cellfeed.RemoteDataset(server.address, batch_size=512, obs=["cell_type"], where=where, allow=allow)
        )
        next(batches)
        first = time.perf_counter() - started
        timed((len(batch["index"]) for batch in batches), most=2_000_000)
        cache = cellfeed.connect(server.address).status()["counters"]["ram_cache_bytes"]
        held = memory_mb(server.pid, "VmRSS") * 1e6 - cache
        return {"first_filtered_batch_seconds": first, "bytes_per_cell": held / 20_000_000}


def run() -> Figures:
    cases, budgets = {}, {}
    for share in (1.2, 0.25):
        for times, path in ((1, data.plain()), (10, data.tenfold())):
            name = f"{times}x cells, budget {share} of the data"
            budgets[name] = int(data.packed_bytes() * times * share)
            server = {"memory": budgets[name], **data.COPIES}
            cases[name] = trial("ours", path=path, server=server, epochs_before=1, epochs=4, most=800_000)
    found = {name: {**figures, "budget_mb": budgets[name] // 10**6} for name, figures in alternate(cases, 3).items()}
    names = list(found)
    return {
        "cases": found,
        "tenfold_ratios": {
            "all cached": ratio(found, names[1], names[0]),
            "a quarter": ratio(found, names[3], names[2]),
        },
        **alternate({"2,000 files": open_many, "20 million thin cells": thin_cells}, 3),
    }


def table(figures: Figures) -> list[str]:
    cases, thin = figures["cases"], figures["20 million thin cells"]
    rows = [
        [name, spread(case), f"{case['budget_mb']:,}", f"{case['server_peak_mb']:,.0f}"] for name, case in cases.items()
    ]
    return [
        grid(["Second epoch on", "Cells/s", "Budget, MB", "Server peak, MB"], rows),
        f"{median_of(cases)} 2,000 gzip files of {data.GENES:,} genes open in "
        f"{figures['2,000 files']['open_seconds']:.1f} s under `ulimit -n 1024`. With 20 million thin cells, the first "
        f"filtered batch comes in {thin['first_filtered_batch_seconds']:.1f} s, and the whole server process holds "
        f"{thin['bytes_per_cell']:.0f} bytes a cell beside its cache.",
    ]
