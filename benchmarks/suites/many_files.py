"""Thousands of small CSC files: two starts on one disk cache, and what a new job costs the server."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

import cellfeed
from benchmarks import data
from benchmarks.harness import WORK, Figures
from benchmarks.markdown import grid
from benchmarks.trials import memory_mb

FILES = int(os.environ.get("CELLFEED_BENCH_FILES", "6000"))
_ORDER = cellfeed.Shuffle(window=1_024)
_CHECK_HOLDS, _LONGEST_CHECK = 20, 1.0  # A check of the files holds for so many times as long as it took.


def _cpu_seconds(pid: int) -> float:
    """With that of the helper processes, running or ended."""
    process = psutil.Process(pid)
    return sum(sum(one.cpu_times()[:4]) for one in (process, *process.children(recursive=True)))


@contextmanager
def _started(folder: Path, cache: str, figures: Figures) -> Iterator[Any]:
    began = time.perf_counter()
    with cellfeed.local(folder, cache_dir=cache, **data.COPIES) as server:
        figures.update(seconds=round(time.perf_counter() - began, 1), cpu_seconds=round(_cpu_seconds(server.pid), 1))
        figures["server_mb"] = round(memory_mb(server.pid, "VmRSS"))
        yield server


def _job(server: Any, **options: Any) -> Figures:
    """From the making of a dataset to its first batch, and until the server has done reading ahead."""
    began, before, own = time.perf_counter(), _cpu_seconds(server.pid), time.process_time()
    batches = iter(cellfeed.RemoteDataset(server.address, batch_size=256, order=_ORDER, obs=["cell_type"], **options))
    next(batches)
    seconds, own = time.perf_counter() - began, time.process_time() - own
    del batches
    last = before
    while (now := _cpu_seconds(server.pid)) - last > 0.02:
        last = now
        time.sleep(0.3)
    return {"seconds": round(seconds, 2), "cpu_seconds": round(now - before, 2), "client_cpu_seconds": round(own, 2)}


def run() -> Figures:
    folder, first, second = data.small_csc_files(FILES), Figures(), Figures()
    with tempfile.TemporaryDirectory(dir=WORK) as cache:
        with _started(folder, cache, first) as server:
            jobs = {"The first job ever, which reads its column from every file": _job(server, layout="scipy")}
        with _started(folder, cache, second) as server:
            jobs["The same job after the second start"] = last = _job(server, layout="scipy")
            time.sleep(_CHECK_HOLDS * min(last["seconds"], _LONGEST_CHECK))
            jobs["Another query of those cells"] = _job(server, layout="scipy", layers=["X"])
    return {"files": FILES, "starts": {"First start": first, "Second start": second}, "jobs": jobs}


def table(figures: Figures) -> list[str]:
    first, second = figures["starts"].values()
    starts = [
        [name, f"{one['seconds']:.1f}", f"{one['cpu_seconds']:.1f}", f"{one['server_mb']:,}"]
        for name, one in figures["starts"].items()
    ]
    jobs = [
        [name, *(f"{one[key]:.2f}" for key in ("seconds", "cpu_seconds", "client_cpu_seconds"))]
        for name, one in figures["jobs"].items()
    ]
    return [
        grid([f"{figures['files']:,} files", "Seconds", "Server CPU, s", "Server memory, MB"], starts),
        f"The second start takes {second['seconds'] / first['seconds']:.0%} of the first's time, and "
        f"{second['cpu_seconds'] / first['cpu_seconds']:.0%} of its CPU. One run.",
        grid(["To the first batch", "Seconds", "Server CPU, s", "Client CPU, s"], jobs),
    ]
