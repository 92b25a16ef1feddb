"""A healthy job, alone and then beside each bad neighbour in turn: its source bytes, and the server's CPU."""

import shutil
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any
from urllib.request import urlopen

import grpc
import psutil

import cellfeed
from benchmarks.harness import WORK, Figures, alternate, once
from benchmarks.markdown import grid, median_of, times
from tests.damage import stuck_at_opening, write_long_market
from tests.server.service.test_streams import SMALL_BUFFERS, open_stream
from tests.server.sources.parquet_writers import write_tahoe
from tests.support import Server, make_cells, write_files
from tests.web import WebServer

_FOLDER = WORK / "neighbours"
_EPOCHS = 40
_SETTLING_SECONDS = 5
Neighbour = Callable[[Server, WebServer], AbstractContextManager[Any]]


def _write() -> None:
    shutil.rmtree(_FOLDER, ignore_errors=True)
    write_files(_FOLDER / "healthy", [10_000], genes=2_000, density=0.25)
    write_files(_FOLDER / "large", [10_000] * 4, genes=2_000, density=0.25)
    write_files(_FOLDER / "growing", [100])
    write_tahoe(_FOLDER / "web", [make_cells(20_000)], group=100)
    (_FOLDER / "markets").mkdir()
    for seed in range(2):
        write_long_market(_FOLDER / "markets" / str(seed), seed)


def _dataset(server: Server, name: str, **options: Any) -> cellfeed.RemoteDataset:
    return cellfeed.RemoteDataset(
        server.address, name, batch_size=512, layout="scipy", allow=["repeated_reads"], **options
    )


@contextmanager
def _damaged_file(server: Server, web: WebServer) -> Iterator[None]:
    stuck_at_opening(path := _FOLDER / "growing" / "new.h5ad")
    server.process.send_signal(signal.SIGHUP)
    time.sleep(1)
    try:
        yield
    finally:
        path.unlink()


@contextmanager
def _slow_web_server(server: Server, web: WebServer) -> Iterator[None]:
    with grpc.insecure_channel(server.address) as channel:
        web.delay = 3
        calls = [open_stream(channel, 6_000 * job, 6_000, dataset="web") for job in range(3)]
        time.sleep(7)
        yield
        del calls


@contextmanager
def _killed_job(server: Server, web: WebServer) -> Iterator[None]:
    with grpc.insecure_channel(server.address) as channel:
        call = open_stream(channel, dataset="markets")
        time.sleep(2)
        call.cancel()
    time.sleep(1)
    yield


@contextmanager
def _paused_jobs(server: Server, web: WebServer) -> Iterator[None]:
    with ExitStack() as stack:
        for seed in range(30):
            next(batches := iter(_dataset(server, "large", seed=seed, repeat=True)))
            stack.callback(batches.close)  # type: ignore[attr-defined]
        _settle(server)
        yield


@contextmanager
def _stalled_streams(server: Server, web: WebServer) -> Iterator[None]:
    with grpc.insecure_channel(server.address, SMALL_BUFFERS) as channel:
        calls = [open_stream(channel, start, dataset="large") for start in range(1_020)]
        _settle(server)
        yield
        del calls


def _settle(server: Server) -> None:
    sent = -1
    while sent != (sent := server.counters()["sent_bytes"]):
        time.sleep(_SETTLING_SECONDS)


_NEIGHBOURS: dict[str, Neighbour] = {
    "None": lambda server, web: nullcontext(),
    "A reload, with a file that HDF5 spins on": _damaged_file,
    "Three jobs on Parquet, at 3 s a request": _slow_web_server,
    "A job on two long `.mtx.gz` files, killed a second before": _killed_job,
    "30 paused jobs on another dataset": _paused_jobs,
    "1,020 stalled streams on another dataset": _stalled_streams,
}


def _beside(neighbour: Neighbour) -> Figures:
    with WebServer(_FOLDER) as web:
        parquet = next(_FOLDER.glob("web/data/*")).relative_to(_FOLDER)
        datasets = {name: {"paths": [_FOLDER / name]} for name in ("healthy", "large", "growing", "markets")}
        datasets["web"] = {"paths": [f"{web.url}/{parquet}"]}
        with Server(datasets=datasets, env={}, memory="32MiB", metrics="127.0.0.1:0", log_level="error") as server:
            list(_dataset(server, "growing"))  # It loads the kernels.
            with neighbour(server, web):
                read = -_source_bytes(server)
                cpu = -_cpu_seconds(server)
                for seed in range(_EPOCHS):
                    cells = sum(len(batch["index"]) for batch in _dataset(server, "healthy", seed=seed))
                    assert cells == 10_000
                return {"cpu_seconds": cpu + _cpu_seconds(server), "source_mb": (read + _source_bytes(server)) / 1e6}


def _cpu_seconds(server: Server) -> float:
    return sum(psutil.Process(server.process.pid).cpu_times()[:2])


def _source_bytes(server: Server) -> float:
    with urlopen(f"http://{server.metrics.removeprefix('http://').removesuffix('/metrics')}/metrics") as page:
        lines = page.read().decode().splitlines()
    return next(float(line.split()[-1]) for line in lines if 'source_bytes_total{dataset="healthy"}' in line)


def run() -> Figures:
    once("neighbours", _write)
    cases = alternate({name: partial(_beside, neighbour) for name, neighbour in _NEIGHBOURS.items()})
    return {"cases": cases}


def table(figures: Figures) -> list[str]:
    cases = figures["cases"]
    alone = cases["None"]
    rows = [
        [name, *(f"{case[key]:.3g} ({times(case[key] / alone[key])})" for key in ("source_mb", "cpu_seconds"))]
        for name, case in cases.items()
    ]
    return [grid(["Neighbour", "Read from its source, MB", "The server's CPU, s"], rows), median_of(cases)]
