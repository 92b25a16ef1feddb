"""The time to the first batch after installing, when no kernel has been compiled, and in the run after that."""

import compileall
import os
import shutil
import tempfile
from pathlib import Path

from benchmarks import data
from benchmarks.harness import ROOT, Figures, finish, into_page_cache, medians, start
from benchmarks.markdown import median_of, times
from benchmarks.trials.transport import ONE_HOST

_PACKAGES = ("client", "server", "proto")
_RUNS = 3


def _two_runs() -> Figures:
    """On a copy of the packages, since kernels may have been compiled beside the originals."""
    with tempfile.TemporaryDirectory() as folder:
        copies = [Path(folder, name) for name in _PACKAGES]
        for copy in copies:
            shutil.copytree(ROOT / copy.name, copy, ignore=shutil.ignore_patterns("__pycache__"))
            compileall.compile_dir(copy, quiet=1)  # As pip does.
        env = {"PYTHONPATH": os.pathsep.join(map(str, copies)), "NUMBA_CACHE_DIR": f"{folder}/kernels"}
        seconds = {}
        for name in ("first", "later"):
            into_page_cache(data.plain())
            trial = start("ours", env=env, path=data.plain(), transport=ONE_HOST, most=1)
            seconds[name] = finish(trial)["first_batch_seconds"]
    return {**seconds, "ratio": seconds["first"] / seconds["later"]}


def run() -> Figures:
    return {"seconds": medians([_two_runs() for _ in range(_RUNS)])}


def table(figures: Figures) -> list[str]:
    seconds = figures["seconds"]
    return [
        f"The first batch comes after {seconds['first']:.1f} s, which is {times(seconds['ratio'])} the "
        f"{seconds['later']:.1f} s of the next run. {median_of({'': seconds})}"
    ]
