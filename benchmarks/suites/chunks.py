"""Files whose chunks suit rows badly, each at two sizes: tall dense chunks, and a matrix in one chunk."""

import time
from functools import partial
from pathlib import Path
from typing import Any

import anndata
import h5py
import numpy as np
from scipy import sparse

import cellfeed
from benchmarks.harness import WORK, Figures, alternate, into_page_cache, once
from benchmarks.markdown import cases_in, grid, median_of
from benchmarks.trials import memory_mb
from benchmarks.trials.transport import connection

GENES, NON_ZEROS = 6_000, 300
SMALL_BUDGET, ROOMY_BUDGET = "128MiB", "1GiB"


def write(name: str, n_cells: int, dense: bool, chunks: tuple[int, ...] | None) -> Path:
    """With no `chunks`, each of the matrix's arrays is one chunk."""
    path = WORK / f"chunks-{name}-{n_cells}.h5ad"

    def make() -> None:
        random, step = np.random.default_rng(0), GENES // NON_ZEROS
        columns = random.integers(0, step, (n_cells, NON_ZEROS), np.int32) + np.arange(0, GENES, step, np.int32)
        values = random.geometric(0.6, columns.size).astype(np.float32)
        matrix = sparse.csr_matrix((values, columns.ravel(), np.arange(n_cells + 1) * NON_ZEROS), (n_cells, GENES))
        anndata.AnnData(matrix).write_h5ad(path)
        arrays = {"X": matrix.toarray()} if dense else {"X/data": matrix.data, "X/indices": matrix.indices}
        with h5py.File(path, "a") as file:
            for key, array in arrays.items():
                del file[key]
                file.create_dataset(key, data=array, chunks=chunks or array.shape, compression=1)

    once(path.stem, make)
    return path


def first_epoch(path: Path, memory: str) -> Figures:
    """The seconds include opening the file, and the peak is of the whole server."""
    into_page_cache(path)
    with h5py.File(path) as file:
        arrays: Any = file["X"].values() if isinstance(file["X"], h5py.Group) else [file["X"]]
        stored = sum(array.id.get_storage_size() for array in arrays)
    started = time.perf_counter()
    with cellfeed.local(path, memory=memory) as server:
        batches = cellfeed.RemoteDataset(connection(server.address), batch_size=512, layout="scipy")
        cells = sum(len(batch["index"]) for batch in batches)
        return {
            "seconds": time.perf_counter() - started,
            "cells": cells,
            "read_over_stored": cellfeed.connect(server.address).status()["counters"]["source_bytes"] / stored,
            "server_peak_mb": memory_mb(server.pid),
        }


def run() -> Figures:
    cases = {}
    for n in (2_000, 20_000):
        cases[f"dense, chunks of (1954, 59), {n:,} cells"] = write("guessed", n, True, (1954, 59)), ROOMY_BUDGET
        cases[f"dense, chunks as tall as the file, {n:,} cells"] = write("tall", n, True, (n, 16)), ROOMY_BUDGET
    for n in (1_000, 10_000):
        cases[f"dense, one chunk of {n * GENES * 4 / 1e6:.0f} MB"] = write("one", n, True, None), SMALL_BUDGET
    for n in (20_000, 200_000):
        cases[f"CSR, chunks of {n * NON_ZEROS * 4 / 1e6:.0f} MB"] = write("csr", n, False, None), SMALL_BUDGET
    return alternate({name: partial(first_epoch, *case) for name, case in cases.items()}, 3)


def table(figures: Figures) -> list[str]:
    cases = cases_in(figures)
    rows = [
        [name, f"{case['seconds']:.1f}", f"{case['read_over_stored']:.2f}", f"{case['server_peak_mb']:,.0f}"]
        for name, case in cases.items()
    ]
    return [
        grid(["File", "Start-up and first epoch, s", "Times it is read", "Server peak, MB"], rows),
        median_of(cases),
    ]
