"""Many trainers on one server."""

import shutil
import time
from functools import partial
from pathlib import Path
from typing import Any

import anndata
import numpy as np

import cellfeed
from benchmarks import data
from benchmarks.harness import WORK, Figures, alternate, finish, into_page_cache, once, ratio, start
from benchmarks.markdown import grid, spread
from benchmarks.trials import memory_mb
from benchmarks.trials.trainers import marks

CROWD = [list(range(first, first + 4)) for first in range(0, 16, 4)]  # The seeds of each process's jobs.
CROWD_CACHE = WORK / "crowd-cache"


def together(address: str, groups: list[list[int]], cache: Path | None = None, **settings: Any) -> Figures:
    """A process for each group of seeds, all started at one moment."""
    processes = [start("trainers", address=address, seeds=seeds, **settings) for seeds in groups]
    for process in processes:
        process.stdout.readline()
    into_page_cache(*filter(None, [cache]))
    started = time.time()
    for process in processes:
        print(file=process.stdin, flush=True)
    results = [finish(process) for process in processes]
    seconds = np.array([end for result in results for end in result["ends"]]) - started
    cells = sum(result["cells"] for result in results)
    return {"cells_per_second": cells / seconds.max(), "slowest_over_fastest_job": seconds.max() / seconds.min()}


def crowd_server() -> Any:
    """Its budget is a tenth of the packed data, and the rest is in its disk cache."""
    return cellfeed.local(data.plain(), memory=data.packed_bytes() // 10, cache_dir=CROWD_CACHE)


def checked_crowd() -> Figures:
    """16 jobs of 4 ranks, from an empty disk cache. Every row is checked."""
    expected, files = WORK / "marks.npy", sorted(data.plain().iterdir())
    once("marks", lambda: np.save(expected, np.concatenate([marks(anndata.read_h5ad(path).X) for path in files])))
    shutil.rmtree(CROWD_CACHE, ignore_errors=True)
    with crowd_server() as server:
        idle = memory_mb(server.pid, "VmRSS")
        figures = together(server.address, CROWD, ranks=4, epochs=1, expected=expected)
        read = cellfeed.connect(server.address).status()["counters"]["source_bytes"] / (8 * data.entries())
        memory = {"budget_mb": data.packed_bytes() / 10**7, "idle_mb": idle, "server_peak_mb": memory_mb(server.pid)}
        return {**figures, **memory, "times_the_source_was_read": read}


def run() -> Figures:
    with cellfeed.local(data.plain()) as server:
        one = partial(together, server.address, [[0]], ranks=1, epochs=8)
        one()
        warm = alternate(
            {"one": one, "eight": partial(together, server.address, [[n] for n in range(8)], ranks=1, epochs=2)}
        )
    checked = alternate({"64 streams, checked": checked_crowd}, 1)
    with crowd_server() as server:
        crowd = partial(together, server.address, CROWD, CROWD_CACHE, ranks=4, epochs=1)
        one = partial(together, server.address, [[0]], CROWD_CACHE, ranks=1, epochs=4)
        from_disk = alternate({"one": one, "64": crowd}, 3)
    return {
        "warm": warm,
        "eight_over_one": ratio(warm, "eight", "one"),
        "from_disk": from_disk,
        "64_over_one": ratio(from_disk, "64", "one"),
        **checked,
    }


def table(figures: Figures) -> list[str]:
    warm, disk, checked = figures["warm"], figures["from_disk"], figures["64 streams, checked"]
    cases = {
        "One trainer, from RAM": warm["one"],
        "Eight trainers, from RAM": warm["eight"],
        "One trainer, from the disk cache": disk["one"],
        "64 streams, from the disk cache": disk["64"],
        "64 streams, from an empty disk cache, checking every row": checked,
    }
    rows = [
        [name, spread(case), f"{case['slowest_over_fastest_job']:.2f}", str(case["runs"])]
        for name, case in cases.items()
    ]
    return [
        grid(["Case", "Cells/s, in all", "Slowest job over fastest", "Runs"], rows),
        f"In the last case the source is read {checked['times_the_source_was_read']:.2f} times. With a budget of "
        f"{checked['budget_mb']:.0f} MB, the server goes from {checked['idle_mb']:.0f} MB when idle to a peak of "
        f"{checked['server_peak_mb']:.0f} MB.",
    ]
