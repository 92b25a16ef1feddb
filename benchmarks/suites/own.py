"""A sampler's lists, `take` and neighbours, against the built-in orders; and what a graph costs to build."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import cellfeed
from benchmarks import data
from benchmarks.harness import Figures, Trial, alternate, ratio
from benchmarks.markdown import grid, median_of, spread, times
from benchmarks.suites.peers import CELLSTREAM, cellstream
from benchmarks.suites.variants import warm
from benchmarks.trials import memory_mb, timed
from benchmarks.trials.transport import SOCKET

_SIZE = 512
_NEAREST = cellfeed.Neighbors("spatial", k=8)
_UNIFORM, _LISTS, _PLAIN, _NEAR = "`Shuffle(block_size=1)`", "Random lists", "`Shuffle()`", "With 8 neighbours"
_REMOTE = ", over the socket"
_BASES = {_LISTS: _UNIFORM, _LISTS + _REMOTE: _UNIFORM + _REMOTE, _NEAR: _PLAIN, CELLSTREAM: _LISTS}
_SLIDES = (1, 10)  # Of a million cells each, as one tissue.


class _RandomLists:
    def __iter__(self) -> Iterator[np.ndarray]:
        random = np.random.default_rng()
        return (random.integers(0, data.CELLS, _SIZE) for _ in range(data.CELLS // _SIZE))


def _with_neighbours(address: str) -> Trial:
    cells = cellfeed.RemoteDataset(address, batch_size=_SIZE, obs=["cell_type"], neighbors=_NEAREST)
    distinct = (len(np.union1d(batch["index"], batch["neighbors"]["index"])) for batch in cells)
    mean = statistics.mean(distinct)
    return lambda: {"cells_per_second": timed(mean for _ in cells)["cells_per_second"]}


def _call(fetch: Callable[[np.ndarray], object], count: int) -> Figures:
    random, found = np.random.default_rng(), []
    for _ in range(count):
        rows, started = random.choice(data.CELLS, _SIZE, replace=False), time.perf_counter()
        fetch(rows)
        found.append(time.perf_counter() - started)
    return {"ms": 1e3 * statistics.median(found)}


def _build(folder: Path) -> Figures:
    with cellfeed.local(folder, memory="64MiB") as server:
        cellfeed.RemoteDataset(server.address, batch_size=_SIZE, obsm=["spatial"], obs=["cell_type"]).batch_at(0, 0)
        Path(f"/proc/{server.pid}/clear_refs").write_text("5")
        before, started = memory_mb(server.pid, "VmRSS"), time.perf_counter()
        neighbors = cellfeed.Neighbors("spatial", k=8, within="tissue")
        cells = cellfeed.RemoteDataset(
            server.address, batch_size=_SIZE, neighbors=neighbors, allow=["shared_slides"]
        ).n_cells
        seconds = time.perf_counter() - started
        return {"seconds": seconds, "bytes_a_cell": (memory_mb(server.pid) - before) * 1e6 / cells}


def run() -> Figures:
    with cellfeed.local(data.slides()) as server:
        address = server.address
        orders = {_UNIFORM: cellfeed.Shuffle(block_size=1), _LISTS: cellfeed.Batches(_RandomLists())}
        cases = {name: warm(address, order=order) for name, order in orders.items()}
        cases |= {name + _REMOTE: warm(address, order=order, transport=SOCKET) for name, order in orders.items()}
        cases |= {CELLSTREAM: cellstream(data.plain())[0], _PLAIN: warm(address), _NEAR: _with_neighbours(address)}
        rates = alternate(cases)
        options = {"batch_size": _SIZE, "obs": ["cell_type"]}
        take = cellfeed.RemoteDataset(address, **options).take

        def anew(rows: np.ndarray) -> object:
            return next(iter(cellfeed.RemoteDataset(address, rows=rows, **options)))

        calls = alternate({"take": partial(_call, take, 200), "anew": partial(_call, anew, 10)})
    builds = alternate({str(n): partial(_build, data.thin_slides(n)) for n in _SLIDES}, 3)
    shares = {name: ratio(rates, name, base) for name, base in _BASES.items()}
    return {"rates": rates, "shares": shares, "calls": calls, "builds": builds}


def table(figures: Figures) -> list[str]:
    rates, shares, calls, builds = (figures[name] for name in ("rates", "shares", "calls", "builds"))
    rows = [
        [name, spread(case), f"{times(shares[name])} {_BASES[name].removesuffix(_REMOTE)}" if name in shares else ""]
        for name, case in rates.items()
    ]
    costs = [[f"{n}M", f"{build['seconds']:.1f}", f"{build['bytes_a_cell']:.0f}"] for n, build in builds.items()]
    return [
        grid(["Case", "Cells/s", "Ratio"], rows),
        f"{median_of(rates)} `take` of {_SIZE} rows costs {calls['take']['ms']:.1f} ms, and a new dataset with those "
        f"`rows` {calls['anew']['ms']:.0f} ms.",
        grid(["Cells in the graph", "Seconds to build", "Bytes a cell at the peak"], costs),
        median_of(builds),
    ]
