"""What bounds cellfeed: gRPC, inflate, and the server's GIL."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import h5py
import imagecodecs
import numpy as np
import psutil

import cellfeed
from benchmarks import data
from benchmarks.harness import WORK, Figures, alternate, trial

SAMPLES_A_SECOND, SECONDS = 200, 8


def inflate() -> Figures:
    """One file's chunks, already in memory, on two threads."""
    with h5py.File(data.gzip() / "plate0.h5ad") as file:
        arrays = [file["X/data"], file["X/indices"]]
        shares = [
            [array.id.read_direct_chunk((i,))[1] for i in range(0, len(array), array.chunks[0])] for array in arrays
        ]
        size, chunks = 4 * max(array.chunks[0] for array in arrays), [chunk for share in shares for chunk in share]

    def decode(part: list[bytes]) -> None:
        out = np.empty(size, np.uint8)
        for chunk in part:
            imagecodecs.deflate_decode(chunk, out=out)

    started = time.perf_counter()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(decode, (chunks[::2], chunks[1::2])))
    return {"cells_per_second": data.CELLS / data.FILES / (time.perf_counter() - started)}


def gil_share(path: Path, **options: object) -> Figures:
    """Seconds that a server thread held the GIL, by py-spy's samples, over the server's CPU seconds."""
    with cellfeed.local(path, **options) as server:
        order = cellfeed.Shuffle(1024, 8192) if options else cellfeed.Shuffle()
        batches = iter(
            cellfeed.RemoteDataset(server.address, batch_size=512, obs=["cell_type"], repeat=True, order=order)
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
    held = (
        sum(int(line.rsplit(" ", 1)[1]) for line in (WORK / "gil").read_text().splitlines())
        / SAMPLES_A_SECOND
        / SECONDS
    )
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
        "inflate alone": inflate,
        "python -c 'import cellfeed'": import_time,
        "serving from RAM": partial(gil_share, data.plain()),
        "serving from plain H5AD": partial(gil_share, data.plain(), memory=little),
        "serving from gzip H5AD": partial(gil_share, data.gzip(), memory=little),
    }
    return alternate(cases, 3)
