"""What queries cost the server in memory and CPU, at a usual size and at ten times that size."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import psutil

import cellfeed
from benchmarks import data, query_data
from benchmarks.harness import Figures
from benchmarks.markdown import grid
from benchmarks.trials import memory_mb
from benchmarks.trials.transport import connection

JOBS = 30
GROUPED = cellfeed.Grouped(["line", "drug"], 32, cellfeed.Controls("drug == 'drug 0'", "line"))


class Usage:
    """A server's peak resident memory and CPU time, since it was ready."""

    def __init__(self, address: str, pid: int) -> None:
        self.address = address
        self.pid = pid
        self._process = psutil.Process(pid)
        self.opening_peak_mb = round(memory_mb(pid))
        self.restart()

    def restart(self) -> None:
        Path(f"/proc/{self._process.pid}/clear_refs").write_text("5")  # The peak starts again from the present size.
        self._read = self._process.io_counters().read_chars
        self._resident, self._cpu = memory_mb(self._process.pid, "VmRSS"), sum(self._process.cpu_times()[:2])

    def figures(self, cells: int = 0) -> Figures:
        peak, cpu = memory_mb(self._process.pid), sum(self._process.cpu_times()[:2]) - self._cpu
        found = {"peak_mb": round(peak), "added_mb": round(peak - self._resident), "cpu_seconds": round(cpu, 2)}
        return found | ({"added_bytes_per_cell": round((peak - self._resident) * 1e6 / cells, 1)} if cells else {})

    def bytes_read(self) -> int:
        return self._process.io_counters().read_chars - self._read

    def counter(self, name: str) -> float:
        return cellfeed.connect(self.address).status()["counters"][name]


@contextmanager
def served(path: Path, memory: str = "256MiB", **options: Any) -> Iterator[Usage]:
    with cellfeed.local(path, memory=memory, **data.COPIES, **options) as server:
        yield Usage(server.address, server.pid)


def job(server: Usage, batches: int | None = 2, **options: Any) -> Any:
    """Makes a dataset, reads some of its batches (None for a whole pass), and returns it."""
    cells = cellfeed.RemoteDataset(connection(server.address), **{"batch_size": 512, "layout": "scipy", **options})
    for _ in islice(cells, batches):
        pass
    return cells


def sweep(jobs: int) -> Figures:
    """Jobs that differ only in their seed, started together."""
    with served(query_data.screen(1)) as server, ThreadPoolExecutor(jobs) as pool:
        list(pool.map(lambda seed: job(server, order=GROUPED, seed=seed), range(jobs)))
        return server.figures()


def one_job(times: int, **options: Any) -> Figures:
    """Everything counts, the cache and the first windows included. The second stream shows what a later pass costs."""
    with served(query_data.screen(times)) as server:
        cells = job(server, batches=0, **options)
        prepared = server.figures(query_data.SCREEN_CELLS * times)
        next(iter(cells))
        first = server.figures(query_data.SCREEN_CELLS * times)
        server.restart()
        cells.set_epoch(1)
        next(iter(cells))
        return {"prepared": prepared, "first batch": first, "next_pass_cpu_seconds": server.figures()["cpu_seconds"]}


def train_and_validate(times: int) -> Figures:
    """Rows that the server looks up for a batch of each stream, over the dataset's cells. One scan is 1."""
    with served(query_data.screen(times)) as server:

        def looked_up() -> float:
            return sum(map(server.counter, ("ram_hits", "disk_hits", "misses"))) / (query_data.SCREEN_CELLS * times)

        splits = [cellfeed.Split(name, {"train": 0.9, "val": 0.1}, "feed_name") for name in ("train", "val")]
        streams = [job(server, where="feed_total > 1", split=split) for split in splits]
        first, scans = server.figures(query_data.SCREEN_CELLS * times), looked_up()
        server.restart()
        for cells in streams:
            cells.set_epoch(1)
            next(iter(cells))
        later = {"cpu_seconds": server.figures()["cpu_seconds"], "scans": round(looked_up() - scans, 2)}
        server.restart()
        for split in splits:
            job(server, batches=0, where="feed_total > 1", split=split)
        again = server.figures()["cpu_seconds"]
        first["scans"] = round(scans, 2)
        return {"first pass": first, "next pass": later, "resolving_again_cpu_seconds": again}


def gene_lists(times: int) -> Figures:
    with served(query_data.own_gene_lists(90 * times)) as server:
        found = {}
        # The first job also looks for cells that two files share, and the first to use a column reads it.
        jobs = {
            "first": {},
            "another seed": {"seed": 1},
            "other rows": {"rows": range(1_000)},
            "a new column": {"obs": ["kind"]},
        }
        for name, options in jobs.items():
            server.restart()
            started = time.process_time()
            job(server, batches=0, **options)
            client = round(time.process_time() - started, 2)
            found[name] = {"cpu_seconds": server.figures()["cpu_seconds"], "client_cpu_seconds": client}
        return found


def categorical_text(times: int) -> Figures:
    folder = query_data.categorical_text(100_000 * times)
    with served(folder) as server:
        job(server, None, layer=None, obs=[cellfeed.Text("note")], order=cellfeed.Sequential(), batch_size=8192)
        stored = sum(path.stat().st_size for path in folder.iterdir())
        return server.figures() | {"read_over_stored_bytes": round(server.bytes_read() / stored, 2)}


def many_genes(times: int) -> Figures:
    genes = [f"ENSG{number:011}" for number in range(500_000 * times)]
    with served(query_data.screen(1) / "plate00.h5ad", "128MiB") as server:
        job(server, genes=genes, unknown_genes="zero")
        return server.figures() | {"genes": len(genes)}


def annotations(times: int) -> Figures:
    table = query_data.annotations(220_000 * times)
    with served(query_data.screen(1), "128MiB", obs_file=table) as server:
        job(server, where="quality > 0.5", obs=["state"])
        size = round(table.stat().st_size / 1e6)
        return {"file_mb": size, "opening_peak_mb": server.opening_peak_mb, **server.figures()}


def _at_two_sizes(measure: Callable[..., Figures], **options: Any) -> Figures:
    return {f"{times}x": measure(times, **options) for times in (1, 10)}


CASES: dict[str, Callable[[], Figures]] = {
    "sweep": lambda: {"1 job": sweep(1), f"{JOBS} jobs": sweep(JOBS)},
    "no filter": lambda: _at_two_sizes(one_job),
    "grouped": lambda: _at_two_sizes(one_job, order=GROUPED),
    "name filter that keeps every cell": lambda: _at_two_sizes(one_job, where="feed_name != 'x'"),
    "name filter": lambda: _at_two_sizes(one_job, where="feed_name != 'cell-0-7'"),
    "train and validation": lambda: _at_two_sizes(train_and_validate),
    "own gene lists": lambda: _at_two_sizes(gene_lists),
    "categorical text": lambda: _at_two_sizes(categorical_text),
    "many genes": lambda: _at_two_sizes(many_genes),
    "obs_file": lambda: _at_two_sizes(annotations),
}


def run() -> Figures:
    sweep(1)  # Compiling kernels would count as the first case's memory.
    return {name: measure() for name, measure in CASES.items()}


def _costs(usual: Figures, larger: Figures, name: str) -> Iterator[list[str]]:
    """A row for the case, or for each of its steps."""
    if "cpu_seconds" in usual:
        sizes = ((f"{one['added_mb']:,}" if "added_mb" in one else "", one["cpu_seconds"]) for one in (usual, larger))
        yield [name, *(text for memory, cpu in sizes for text in (memory, f"{cpu:.2f}"))]
    for step in usual:
        if isinstance(usual[step], dict):
            yield from _costs(usual[step], larger[step], f"{name}: {step}")


def table(figures: Figures) -> list[str]:
    rows = [row for name in CASES if name != "sweep" for row in _costs(figures[name]["1x"], figures[name]["10x"], name)]
    one, many = figures["sweep"].values()
    return [
        grid(["Case", "Memory added, MB", "CPU, s", "At ten times the size, MB", "CPU, s"], rows),
        f"One run. One grouped job adds {one['added_mb']} MB and takes {one['cpu_seconds']:.1f} s of CPU; {JOBS} that "
        f"differ only in their seed add {many['added_mb']} MB and take {many['cpu_seconds']:.1f} s.",
    ]
