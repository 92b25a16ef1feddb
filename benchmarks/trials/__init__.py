"""Each module is one timed process. It takes its settings as JSON, and prints its figures as JSON."""

import json
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any


def memory_mb(process: int | str = "self", field: str = "VmHWM") -> float:
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def timed(sizes: Iterable[int], opened: float | None = None, most: int | None = None) -> dict[str, float]:
    """Times a pass that yields each batch's number of cells. `opened` is when the loader began to open its data."""
    started, first, cells = time.perf_counter(), 0.0, 0
    for size in sizes:
        first, cells = first or time.perf_counter(), cells + size
        if most is not None and cells >= most:
            break
    return {
        "cells_per_second": cells / (time.perf_counter() - started),
        "cells": cells,
        "first_batch_seconds": first - (opened or started),
        "peak_mb": memory_mb(),
    }


def main(function: Callable[..., dict[str, Any]]) -> None:
    print(json.dumps(function(**json.loads(sys.argv[1]))))
