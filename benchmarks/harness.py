"""Runs each trial in a new process, alternates them, and takes medians."""

import json
import os
import statistics
import subprocess
import sys
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.trials import pss_mb

ROOT = Path(__file__).parent.parent
WORK = Path(os.environ.get("CELLFEED_BENCH_DIR", ROOT / "benchmarks" / ".work")).absolute()
RESULTS = ROOT / "benchmarks" / "results.json"
RUNS = int(os.environ.get("CELLFEED_BENCH_RUNS", "5"))
MEMORY_SAMPLE_SECONDS = 1
Figures = dict[str, Any]
Trial = Callable[[], Figures]


def load_results() -> Figures:
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {}


def start(
    module: str, python: str | Path = sys.executable, env: dict[str, str] | None = None, **settings: Any
) -> "subprocess.Popen[str]":
    command = [str(python), "-W", "ignore", "-m", f"benchmarks.trials.{module}", json.dumps(settings, default=str)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=ROOT, env={**os.environ, **(env or {})}, **pipes)


def finish(process: "subprocess.Popen[str]") -> Figures:
    output, _ = process.communicate()
    if process.returncode:
        raise SystemExit(f"a trial failed: {process.args!r}")
    return json.loads(output.splitlines()[-1])


def call(module: str, python: str | Path = sys.executable, **settings: Any) -> Figures:
    # Some hosts drop an idle page cache within seconds, so each trial's own files are read just before it.
    for path in (Path(settings[key]) for key in ("path", "store") if key in settings):
        into_page_cache(path, *filter(None, [settings.get("server", {}).get("cache_dir")]))
    process, samples, ended = start(module, python, **settings), [0.0], threading.Event()

    def sample() -> None:
        while not ended.wait(MEMORY_SAMPLE_SECONDS):
            samples.append(pss_mb(process.pid))

    threading.Thread(target=sample, daemon=True).start()
    try:
        figures = finish(process)
    finally:
        ended.set()
    return {**figures, "pss_mb": max(figures.get("pss_mb", 0), *samples)}


def trial(module: str, python: str | Path = sys.executable, **settings: Any) -> "partial[Figures]":
    return partial(call, module, python, **settings)


def medians(runs: list[Figures]) -> Figures:
    found = {key: float(f"{statistics.median(run[key] for run in runs):.4g}") for key in runs[0]}
    found["runs"] = len(runs)
    if "cells_per_second" in found:
        found["range"] = [round(pick(run["cells_per_second"] for run in runs)) for pick in (min, max)]
    return found


def alternate(trials: dict[str, Trial], runs: int = RUNS) -> dict[str, Figures]:
    found: dict[str, list[Figures]] = {name: [] for name in trials}
    for _ in range(min(runs, RUNS)):
        for name, one in trials.items():
            found[name].append(one())
            rate = found[name][-1].get("cells_per_second")
            print(f"  {name}: {'done' if rate is None else f'{rate:,.0f} cells/s'}", file=sys.stderr, flush=True)
    return {name: medians(figures) for name, figures in found.items()}


def once(name: str, make: Callable[[], Any]) -> Any:
    """A step whose files, and whose JSON result, are kept between runs."""
    path = WORK / f"{name}.json"
    if not path.exists():
        print(f"preparing {name}", file=sys.stderr, flush=True)
        WORK.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(make()))
    return json.loads(path.read_text())


def best(
    name: str, base: "partial[Figures]", grid: list[dict[str, Any]], figure: str = "cells_per_second"
) -> dict[str, Any]:
    """The fastest of a peer's settings. Each is tried three times, and its median is kept between runs."""

    def rate(settings: dict[str, Any]) -> float:
        label = "-".join(f"{key}={value}" for key, value in settings.items())
        return once(f"tuning-{name}-{label}", lambda: statistics.median(base(**settings)[figure] for _ in range(3)))

    return max(grid, key=rate)


def ratio(cases: dict[str, Figures], one: str, other: str, figure: str = "cells_per_second") -> float:
    return round(cases[one][figure] / cases[other][figure], 2)


def into_page_cache(*folders: Path) -> None:
    buffer = bytearray(1 << 20)
    files = (path for folder in folders for path in [folder, *folder.rglob("*")] if path.is_file())
    for path in {path.stat().st_ino: path for path in files}.values():
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
