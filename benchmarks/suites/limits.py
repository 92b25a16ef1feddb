"""What bounds cellfeed: gRPC, and the server's GIL."""

import os
import re
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil

import cellfeed
from benchmarks import data
from benchmarks.harness import WORK, Figures, alternate, trial
from benchmarks.markdown import grid, median_of, rate
from benchmarks.trials.transport import connection

SAMPLES_A_SECOND, SECONDS = 200, 8
IMPORT = "python -c 'import cellfeed'"


def gil_share(path: Path, **options: object) -> Figures:
    """Seconds that a server thread held the GIL, by py-spy's samples, over the server's CPU seconds."""
    with cellfeed.local(path, **options) as server:
        order = cellfeed.Shuffle(1024, 8192) if options else cellfeed.Shuffle()
        batches = iter(
            cellfeed.RemoteDataset(
                connection(server.address), batch_size=512, obs=["cell_type"], repeat=True, order=order
            )
        )
        for _ in range(40 if options else 800):
            next(batches)
        command = [
            Path(sys.executable).with_name("py-spy"),
            "record",
            "--gil",
            "--idle",
            "--nonblocking",
            "--format=raw",
        ]
        command += [
            f"--rate={SAMPLES_A_SECOND}",
            f"--duration={SECONDS}",
            f"--pid={server.pid}",
            f"--output={WORK}/gil",
        ]
        process, cells, started = psutil.Process(server.pid), 0, time.perf_counter()
        before = sum(process.cpu_times()[:2])
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as spy:
            while spy.poll() is None:
                cells += len(next(batches)["index"])
        cpu, seconds = sum(process.cpu_times()[:2]) - before, time.perf_counter() - started
    # py-spy does not pause the server, so a name that it reads may be any bytes, line ends too.
    counts = re.findall(rb" (\d+)$", (WORK / "gil").read_bytes(), re.MULTILINE)
    held = sum(map(int, counts)) / SAMPLES_A_SECOND / SECONDS
    os.unlink(WORK / "gil")
    return {"gil_share": held * seconds / cpu, "server_cpu_microseconds_per_cell": cpu / cells * 1e6}


def import_time() -> Figures:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import cellfeed"], check=True)
    return {"seconds": time.perf_counter() - started}


def run() -> Figures:
    little = data.packed_bytes() // 8
    cases = {
        "raw gRPC": trial("raw_grpc"),
        IMPORT: import_time,
        "serving from RAM": partial(gil_share, data.plain()),
        "serving from plain H5AD": partial(gil_share, data.plain(), memory=little),
        "serving from gzip H5AD": partial(gil_share, data.gzip(), memory=little),
    }
    return alternate(cases, 3)


def table(figures: Figures) -> list[str]:
    serving = {name: case for name, case in figures.items() if name.startswith("serving from ")}

    def row(name: str) -> list[str]:
        cpu, share = serving[name]["server_cpu_microseconds_per_cell"], serving[name]["gil_share"]
        return [name.split(" from ")[1], f"{cpu:.1f}", f"{share:.0%}", f"{1 / share:.1f}", rate(1e6 / cpu / share)]

    columns = ["Serving from", "Server CPU, µs a cell", "GIL share", "Cores for one process", "Cells/s for one process"]
    return [
        grid(columns, map(row, serving)),
        f"{median_of(serving)} gRPC moves {figures['raw gRPC']['gigabytes_per_second']:.2f} GB/s between two Python "
        f"processes that do nothing else. `{IMPORT}` takes {figures[IMPORT]['seconds']:.2f} s.",
    ]
