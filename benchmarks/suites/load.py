"""Many trainers on one server."""

import shutil
import time
from functools import partial
from typing import Any

import anndata
import numpy as np

import cellfeed
from benchmarks import data
from benchmarks.harness import WORK, Figures, alternate, finish, once, ratio, start
from benchmarks.trials import memory_mb
from benchmarks.trials.trainers import marks


def together(address: str, groups: list[list[int]], **settings: Any) -> Figures:
    """A process for each group of seeds, all started at one moment."""
    processes = [start("trainers", address=address, seeds=seeds, **settings) for seeds in groups]
    for process in processes:
        process.stdout.readline()
    started = time.time()
    for process in processes:
        print(file=process.stdin, flush=True)
    results = [finish(process) for process in processes]
    seconds = np.array([end for result in results for end in result["ends"]]) - started
    cells = sum(result["cells"] for result in results)
    return {"cells_per_second": cells / seconds.max(), "slowest_over_fastest_job": seconds.max() / seconds.min()}


def crowd() -> Figures:
    """16 jobs of 4 ranks on data ten times the memory, from an empty disk cache. Every row is checked."""
    expected, budget = WORK / "marks.npy", data.packed_bytes() // 10
    files = sorted(data.plain().iterdir())
    once("marks", lambda: np.save(expected, np.concatenate([marks(anndata.read_h5ad(path).X) for path in files])))
    shutil.rmtree(WORK / "crowd-cache", ignore_errors=True)
    with cellfeed.local(data.plain(), memory=budget, cache_dir=WORK / "crowd-cache") as server:
        idle = memory_mb(server.pid, "VmRSS")
        groups = [list(range(first, first + 4)) for first in range(0, 16, 4)]
        figures = together(server.address, groups, ranks=4, epochs=1, expected=expected)
        read = cellfeed.connect(server.address).status()["counters"]["source_bytes"] / (8 * data.entries())
        memory = {"budget_mb": budget / 1e6, "idle_mb": idle, "server_peak_mb": memory_mb(server.pid)}
        return {**figures, **memory, "times_the_source_was_read": read}


def run() -> Figures:
    with cellfeed.local(data.plain()) as server:
        one = partial(together, server.address, [[0]], ranks=1, epochs=8)
        one()
        warm = alternate(
            {"one": one, "eight": partial(together, server.address, [[n] for n in range(8)], ranks=1, epochs=2)}
        )
    return {"warm": warm, "eight_over_one": ratio(warm, "eight", "one"), **alternate({"64 streams": crowd}, 3)}
