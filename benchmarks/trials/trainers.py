"""Some streams on a running server, in threads. They start when standard input gives a line."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import cellfeed
from benchmarks.trials import main
from benchmarks.trials.transport import connection


def marks(matrix: Any) -> np.ndarray:
    """A number for each row that any wrong gene or value would change."""
    return matrix @ np.sqrt(np.arange(2, matrix.shape[1] + 2))


def run(address: str, seeds: list[int], ranks: int, epochs: int, expected: str | None = None) -> dict[str, Any]:
    truth = None if expected is None else np.load(expected)

    def train(cells: Any) -> tuple[float, np.ndarray]:
        seen = []
        for batch in (batch for _ in range(epochs) for batch in cells):
            seen.append(batch["index"])
            if truth is not None and not np.array_equal(marks(batch["X"]), truth[batch["index"]]):
                raise SystemExit("a wrong row arrived")
        return time.time(), np.concatenate(seen)

    options = {"batch_size": 512, "obs": ["cell_type"], "layout": "scipy", "world_size": ranks}
    streams = [
        cellfeed.RemoteDataset(connection(address), seed=seed, rank=rank, **options)
        for seed in seeds
        for rank in range(ranks)
    ]
    print("ready", flush=True)
    sys.stdin.readline()
    with ThreadPoolExecutor(len(streams)) as pool:
        ends, seen = zip(*pool.map(train, streams), strict=True)
    for job in range(0, len(streams), ranks):
        if (np.bincount(np.concatenate(seen[job : job + ranks]), minlength=streams[0].n_cells) != epochs).any():
            raise SystemExit("a job did not see each cell once")
    return {
        "ends": [max(ends[job : job + ranks]) for job in range(0, len(streams), ranks)],
        "cells": sum(map(len, seen)),
    }


if __name__ == "__main__":
    main(run)
