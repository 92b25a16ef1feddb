"""`predict` beside the bare stream, and the memory of writing and of serving results."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import cellfeed
from benchmarks import data
from benchmarks.harness import WORK, Figures, alternate, ratio
from benchmarks.markdown import grid, median_of, spread, times
from benchmarks.suites.variants import warm
from benchmarks.trials import memory_mb

_OUT = WORK / "results"
_ZEROS = np.zeros((512, 64), np.float32)
_MILLIONS = (1, 10)
_PROGRAM = """
import sys, cellfeed, numpy as np
from pathlib import Path
cells = cellfeed.RemoteDataset(sys.argv[1], batch_size=512, layout="scipy")
zeros = np.zeros((512, 64), np.float32)
cellfeed.predict(cells, lambda batch: {"z": zeros[: len(batch["index"])], "call": batch["index"] % 30}, sys.argv[2])
print(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
"""


def _predict(address: str) -> Figures:
    shutil.rmtree(_OUT, ignore_errors=True)
    cells = cellfeed.RemoteDataset(address, batch_size=512, obs=["cell_type"])
    started = time.perf_counter()
    cellfeed.predict(cells, lambda batch: {"z": _ZEROS[: len(batch["index"])]}, _OUT)
    return {"cells_per_second": cells.n_cells / (time.perf_counter() - started)}


def _writing_mb(folder: Path) -> int:
    shutil.rmtree(_OUT, ignore_errors=True)
    with cellfeed.local(folder) as server:
        command = [sys.executable, "-W", "ignore", "-c", _PROGRAM, server.address, _OUT]
        return round(int(subprocess.check_output(command)) * 1024 / 1e6)


def _serving_mb(folder: Path, obsm: str, **options: Path) -> float:
    """The peak, with a full cache."""
    with cellfeed.local(folder, memory="64MiB", scratch_size=0, **options) as server:
        cells = {"layer": None, "obsm": [obsm], "order": cellfeed.Sequential(), "layout": "numpy"}
        for _ in cellfeed.RemoteDataset(server.address, batch_size=8_192, **cells):  # type: ignore[arg-type]
            pass
        return memory_mb(server.pid)


def run() -> Figures:
    with cellfeed.local(data.plain()) as server:
        bare = warm(server.address, order=cellfeed.Sequential())
        _predict(server.address)
        rates = alternate({"The stream alone": bare, "`predict`": lambda: _predict(server.address)})
    writing = [_writing_mb(data.thin_slides(millions)) for millions in _MILLIONS]
    large = data.thin_slides(_MILLIONS[-1])
    added = _serving_mb(large, "z", obs_file=_OUT) - _serving_mb(large, "spatial")
    shutil.rmtree(_OUT)
    share = ratio(rates, "`predict`", "The stream alone")
    return {"rates": rates, "share": share, "writing_mb": writing, "bytes_a_cell": round(added / _MILLIONS[-1], 1)}


def table(figures: Figures) -> list[str]:
    small, large = figures["writing_mb"]
    return [
        grid(["Case", "Cells/s"], ([name, spread(case)] for name, case in figures["rates"].items())),
        f"{median_of(figures['rates'])} `predict` keeps {times(figures['share'])} the stream's rate. In one run, its "
        f"process peaks at {small} MB for 1M thin cells, and {large} MB for 10M. Serving those 10M results adds "
        f"{figures['bytes_a_cell']:.0f} bytes a cell to the server's peak.",
    ]
