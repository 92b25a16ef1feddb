"""What adding a file with a new gene costs running and new jobs, and what jobs that list their sources cost."""

import os
import signal
import tempfile
import time
from pathlib import Path
from typing import Any

import cellfeed
from benchmarks import data, query_data
from benchmarks.harness import WORK, Figures, medians
from benchmarks.markdown import grid, median_of, rate, times
from benchmarks.suites.queries import Usage, job, served
from benchmarks.suites.variants import warm
from benchmarks.trials import timed
from cellfeed_server.synthetic import plate

RUNNING = "The running job, warm"
_NEW_GENE = "A new gene"  # It sorts first, so every column moves.
_JOBS = 10
_ROUNDS = 3


def epoch(server: Usage, cells: Any) -> Figures:
    before = server.counter("source_bytes")
    figures = timed(len(batch["index"]) for batch in cells)
    return {
        "cells_per_second": figures["cells_per_second"],
        "source_mb": (server.counter("source_bytes") - before) / 1e6,
    }


def grow(server: Usage, folder: Path) -> None:
    newcomer = plate(data.FILES, 100, data.GENES, data.DENSITY)
    newcomer.var_names = [_NEW_GENE, *newcomer.var_names[1:]]
    newcomer.write_h5ad(folder / "added.h5ad")
    os.kill(server.pid, signal.SIGHUP)
    while cellfeed.connect(server.address).datasets()[0]["n_sources"] == data.FILES:
        time.sleep(0.1)


def one_growth() -> dict[str, Figures]:
    with tempfile.TemporaryDirectory(dir=WORK) as name:
        folder = Path(name)
        for path in data.plain().iterdir():
            (folder / path.name).symlink_to(path)
        with served(folder, memory="4GiB") as server:
            options = {"batch_size": 512, "obs": ["cell_type"]}
            running = cellfeed.RemoteDataset(server.address, **options)
            found = {"Before: from the files": epoch(server, running), "Before: warm": epoch(server, running)}
            grow(server, folder)
            found["The running job, next epoch"] = epoch(server, running)
            new = cellfeed.RemoteDataset(server.address, **options)
            found["A new job, while rows are mapped once"] = epoch(server, new)
            trials = {
                RUNNING: warm(server.address, sources=running.state_dict()["sources"]),
                "A new job, warm": warm(server.address),
                "The same, with rows mapped as they are sent": warm(server.address, genes=[*new.genes[1:], _NEW_GENE]),
            }
            return found | {name: one() for name, one in trials.items()}


def leave_one_out(how: str) -> Figures:
    """Each job leaves out another of 28 files, with 11 million cells in all."""
    with served(query_data.screen(2)) as server:
        ids = [source["id"] for source in cellfeed.connect(server.address).describe()["sources"]]
        server.restart()
        jobs = []
        for out in ids[:_JOBS]:
            choice = {"sources": [name for name in ids if name != out], "where": f"feed_source != {out!r}"}
            jobs.append(job(server, obs=["line", "drug"], **{how: choice[how]}))
        return server.figures()


def run() -> Figures:
    data.plain()
    _, *rounds = (one_growth() for _ in range(1 + _ROUNDS))  # The first compiles the kernels.
    cases = {name: medians([found[name] for found in rounds]) for name in rounds[0]}
    lists = {how: medians([leave_one_out(how) for _ in range(_ROUNDS)]) for how in ("sources", "where")}
    return {"cases": cases, "leave_one_out": lists}


def table(figures: Figures) -> list[str]:
    cases = figures["cases"]
    rows = [
        [
            name,
            rate(case["cells_per_second"]),
            times(case["cells_per_second"] / cases[RUNNING]["cells_per_second"]),
            f"{case['source_mb']:,.0f}" if "source_mb" in case else "",
        ]
        for name, case in cases.items()
    ]
    listed, filtered = figures["leave_one_out"].values()
    return [
        grid(["A file of 100 cells is added", "Cells/s", "Ratio", "Read from the files, MB"], rows),
        f"{median_of(cases)} Ten jobs that each leave out one of 28 files, with 11 million cells in all, add "
        f"{listed['added_mb']:,.0f} MB to the server and take {listed['cpu_seconds']:.1f} s of CPU with `sources=`; "
        f"and {filtered['added_mb']:,.0f} MB and {filtered['cpu_seconds']:.1f} s with `where=`.",
    ]
