"""What input past a limit costs to refuse, how costs grow below the limits, and the memory of large results."""

import shutil
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import psutil

import cellfeed
from benchmarks.harness import WORK, Figures, once
from benchmarks.markdown import grid, times
from tests import damage
from tests.support import Server, write_files

_FOLDER = WORK / "bounds"
_SIZES = (100_000, 1_000_000)
_RESULT = """
import sys, cellfeed, psutil
from pathlib import Path
client = cellfeed.connect(sys.argv[1])
client.read("large", rows=[0]), client.aggregate("large", by="kind")
Path("/proc/self/clear_refs").write_text("5")
before = psutil.Process().memory_info().rss
result = client.read("large") if sys.argv[2] == "read" else client.aggregate("wide", by="group")
peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
print((peak - before) / result.__sizeof__())
"""


def _write() -> None:
    shutil.rmtree(_FOLDER, ignore_errors=True)
    write_files(_FOLDER / "large", [40_000] * 4, genes=2_000, density=0.25)
    write_files(_FOLDER / "wide", [6_000], genes=20_000, density=0.01, group=np.arange(6_000) % 3_000)
    for cells in _SIZES:
        write_files(_FOLDER / str(cells), [cells], genes=100, density=0.1)
    damage.write_long_market(_FOLDER / "few", 0, repeats=1)
    for write in damage.PAST_A_LIMIT:
        (_FOLDER / write.__name__).mkdir()
        write(_FOLDER / write.__name__)


def _cost(server: Server, action: Callable[[], object]) -> Figures:
    """Of the server and its helpers."""
    main = psutil.Process(server.process.pid)

    def cpu_seconds() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in (main, *main.children()))

    Path(f"/proc/{main.pid}/clear_refs").write_text("5")
    cpu = cpu_seconds()
    memory = main.memory_info().rss
    action()
    peak = int(Path(f"/proc/{main.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return {"cpu_seconds": round(cpu_seconds() - cpu, 2), "mb": round(max(peak - memory, 0) / 1e6)}


def _refusals() -> Figures:
    warm = {"sound": {"paths": [_FOLDER / str(_SIZES[0])]}, "mtx": {"paths": [_FOLDER / "few"]}}
    found = {}
    with Server(datasets=warm, env={}, prefix=["prlimit", f"--data={4 << 30}"]) as server:
        client = cellfeed.connect(server.address)
        client.read("mtx")

        def offer(folder: Path) -> None:
            server.reload({**warm, "bad": {"paths": [folder]}})
            with suppress(cellfeed.Error):
                client.read("bad")
                raise SystemExit(f"{folder} was served")

        for write in damage.PAST_A_LIMIT:
            found[write.__doc__] = _cost(server, partial(offer, _FOLDER / write.__name__))
    return found


def _growth(cells: int) -> Figures:
    def epoch(**options: object) -> None:
        for _ in cellfeed.RemoteDataset(server.address, batch_size=4_096, layout="scipy", **options):  # type: ignore[arg-type]
            pass

    shares = " and ".join(f"share('g{gene:05}') <= 1" for gene in range(32))
    with Server(_FOLDER / str(cells), env={}, memory="128MiB") as server:
        epoch(order=cellfeed.Shuffle(bucket_by="score"), where="share('g00099') <= 1")
        plain = cellfeed.Shuffle(window=cells)
        buckets = cellfeed.Shuffle(window=cells, bucket_by="score")
        return {
            "A plain shuffle, with all cells in one window": _cost(server, partial(epoch, order=plain)),
            "The same with `bucket_by`": _cost(server, partial(epoch, order=buckets)),
            "A filter of 32 shares": _cost(server, partial(epoch, where=shares)),
        }


def _results() -> Figures:
    with Server(datasets={name: {"paths": [_FOLDER / name]} for name in ("large", "wide")}, env={}) as server:
        command = [sys.executable, "-W", "ignore", "-c", _RESULT, server.address]
        return {call: round(float(subprocess.check_output([*command, call])), 2) for call in ("read", "aggregate")}


def run() -> Figures:
    once("bounds", _write)
    return {"refusals": _refusals(), "growth": [_growth(cells) for cells in _SIZES], "results": _results()}


def table(figures: Figures) -> list[str]:
    def shown(cost: Figures) -> str:
        return f"{cost['cpu_seconds']:.2f} s, {cost['mb']:,} MB"

    small, large = figures["growth"]
    peaks = figures["results"]
    return [
        grid(["Refused", "CPU and memory"], [[name, shown(cost)] for name, cost in figures["refusals"].items()]),
        grid(["Served", "100,000 cells", "1M"], [[name, shown(small[name]), shown(large[name])] for name in small]),
        f"The client's peak is {times(peaks['read'])} the result for `read`, "
        f"and {times(peaks['aggregate'])} for `aggregate`.",
    ]
