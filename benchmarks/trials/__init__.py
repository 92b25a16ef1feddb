"""Each module is one timed process. It takes its settings as JSON, and prints its figures as JSON."""

import json
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any


def memory_mb(process: int | str = "self", field: str = "VmHWM") -> float:
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def pss_mb(pid: int) -> float:
    """The memory of a process and its descendants, with each page that they share counted once."""
    import psutil  # Peers' environments lack it.

    total, processes = 0, []
    with suppress(psutil.Error):
        processes = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    for process in processes:
        with suppress(psutil.Error):  # It has just ended.
            total += process.memory_full_info().pss
    return total / 1e6


def timed(sizes: Iterable[int], opened: float | None = None, most: int | None = None) -> dict[str, float]:
    """Times a pass that yields each batch's number of cells. `opened` is when the loader began to open its data."""
    started, first, cells = time.perf_counter(), 0.0, 0
    for size in sizes:
        first, cells = first or time.perf_counter(), cells + size
        if most is not None and cells >= most:
            break
    ended, opened = time.perf_counter(), opened or started
    return {
        "cells_per_second": cells / (ended - started),
        "with_start_up": cells / (ended - opened),
        "cells": cells,
        "first_batch_seconds": first - opened,
    }


def warmed(epochs: Callable[[int], Iterable[int]], count: int, opened: float) -> dict[str, float]:
    """Times `count` epochs after an untimed one, which gives the time to the first batch."""
    first = timed(epochs(1), opened)
    return {**timed(epochs(count)), "first_batch_seconds": first["first_batch_seconds"]}


def main(function: Callable[..., dict[str, Any]]) -> None:
    print(json.dumps(function(**json.loads(sys.argv[1]))))
