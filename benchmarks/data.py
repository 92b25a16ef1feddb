"""The benchmarks' data, made on first use."""

import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import anndata
import h5py
import numpy as np
import pandas as pd
from scipy import sparse

from benchmarks.harness import ROOT, WORK, once
from benchmarks.trials.warm import random_genes
from cellfeed_server.synthetic import plate

FILES, CELLS, GENES, DENSITY = 8, 200_000, 60_530, 1_600
COPIES = {"allow": "same_cells"}  # The server's option for data that is made of links or of redrawn cells.
REAL_COUNTS = ROOT.parent / "shared" / "data" / "counts_scp1884.h5ad"


def _folder(name: str, fill: Callable[[Path], Any]) -> Path:
    def make() -> Any:
        shutil.rmtree(WORK / name, ignore_errors=True)
        (WORK / name).mkdir()
        return fill(WORK / name)

    once(name, make)
    return WORK / name


def plain() -> Path:
    def fill(folder: Path) -> int:
        entries = 0
        for number in range(FILES):
            cells = plate(number, CELLS // FILES, GENES, DENSITY)
            cells.write_h5ad(folder / f"plate{number}.h5ad")
            entries += cells.X.nnz
        return entries

    return _folder("plain", fill)


def entries() -> int:
    plain()
    return once("plain", lambda: None)


def packed_bytes() -> int:
    """Near enough to size budgets by."""
    return int(entries() * 1.58)


def _rewritten(name: str, change: Callable[[Any], None], **options: Any) -> Path:
    def fill(folder: Path) -> None:
        for path in sorted(plain().iterdir()):
            cells = anndata.read_h5ad(path)
            change(cells)
            cells.write_h5ad(folder / path.name, **options)

    return _folder(name, fill)


def gzip() -> Path:
    return _rewritten("gzip", lambda cells: None, compression="gzip")


def floats() -> Path:
    def normalise(cells: Any) -> None:
        factors = np.repeat(1e4 / cells.X.sum(1).A1, np.diff(cells.X.indptr))
        cells.X.data = np.log1p(cells.X.data * factors).astype(np.float32)

    return _rewritten("floats", normalise)


def slides() -> Path:
    """Cells lie at random, so a batch's neighbours are scattered rows, and few are shared."""
    random = np.random.default_rng(0)
    return _rewritten("slides", lambda cells: cells.obsm.update(spatial=random.random((len(cells), 2))))


def chosen_genes() -> list[str]:
    with h5py.File(plain() / "plate0.h5ad") as file:
        return random_genes(anndata.io.read_elem(file["var"]).index.tolist())


def few_genes() -> Path:
    """The atlas with only the 2,000 chosen genes."""

    def fill(folder: Path) -> None:
        genes = chosen_genes()
        for path in sorted(plain().iterdir()):
            anndata.read_h5ad(path)[:, genes].copy().write_h5ad(folder / path.name)

    return _folder("few-genes", fill)


def real() -> Path:
    """Real cells, drawn with replacement up to the atlas's number, in as many files."""

    def fill(folder: Path) -> dict[str, int]:
        source, random = anndata.read_h5ad(REAL_COUNTS), np.random.default_rng(0)
        for number in range(FILES):
            rows = random.integers(0, source.n_obs, CELLS // FILES)
            obs = pd.DataFrame(
                {"cell_type": source.obs["Celltype"].array[rows]}, [f"cell-{number}-{i}" for i in range(len(rows))]
            )
            anndata.AnnData(source.X[rows], obs=obs, var=source.var).write_h5ad(folder / f"plate{number}.h5ad")
        return {"cells": source.n_obs, "genes": source.n_vars, "non_zeros_a_cell": source.X.nnz // source.n_obs}

    return _folder("real", fill)


def _copies(name: str, files: Callable[[], list[Path]], times: int) -> Path:
    """Hard links: the server takes them for separate sources, and the system caches their bytes once."""

    def fill(folder: Path) -> None:
        for path in files():
            for number in range(times):
                os.link(path, folder / f"{number:04}-{path.name}")

    return _folder(name, fill)


def tenfold() -> Path:
    return _copies("tenfold", lambda: sorted(plain().iterdir()), 10)


def many_files() -> Path:
    def one() -> list[Path]:
        plate(0, 100, GENES, DENSITY).write_h5ad(WORK / "small.h5ad", compression="gzip")
        return [WORK / "small.h5ad"]

    return _copies("many", one, 2_000)


def many_distinct_files() -> Path:
    """The atlas as 2,000 files of 100 cells."""

    def fill(folder: Path) -> None:
        template = next(many_files().iterdir())
        for path in sorted(plain().iterdir()):
            cells = anndata.read_h5ad(path)
            for start in range(0, cells.n_obs, 100):
                part = shutil.copy(template, folder / f"{path.stem}-{start:05}.h5ad")  # Writing its var is slow.
                with h5py.File(part, "a") as file:
                    anndata.io.write_elem(file, "X", cells.X[start : start + 100])
                    anndata.io.write_elem(file, "obs", cells.obs.iloc[start : start + 100])

    return _folder("distinct", fill)


def small_csc_files(count: int) -> Path:
    """Each of 200 cells and 2,000 genes, in gzip. They are links to ten, since a file can have only so many."""

    def ten() -> list[Path]:
        paths = [WORK / f"csc-{count}-{number}.h5ad" for number in range(10)]
        for number, path in enumerate(paths):
            cells = plate(number, 200, 2_000, 50)
            cells.X = cells.X.tocsc()
            cells.write_h5ad(path, compression="gzip")
        return paths

    return _copies(f"csc-{count}", ten, count // 10)


def thin() -> Path:
    """20 million cells with four non-zeros each."""

    def one() -> list[Path]:
        n, random = 1_000_000, np.random.default_rng(0)
        columns = (random.integers(0, 250, (n, 4)) + np.arange(4) * 250).astype(np.int32).ravel()
        matrix = sparse.csr_matrix((np.ones(4 * n, np.float32), columns, np.arange(n + 1) * 4), (n, 1_000))
        kinds = pd.Categorical.from_codes(random.integers(0, 30, n), [f"type {i:02}" for i in range(30)])
        obs = pd.DataFrame(
            {"cell_type": kinds, "n_genes": random.integers(0, 2_000, n)}, [f"cell-{i}" for i in range(n)]
        )
        anndata.AnnData(matrix, obs=obs).write_h5ad(WORK / "million.h5ad")
        return [WORK / "million.h5ad"]

    return _copies("thin", one, 20)


def thin_slides(millions: int) -> Path:
    """Thin cells of one tissue, at random in a square."""

    def fill(folder: Path) -> None:
        cells, random = anndata.read_h5ad(min(thin().iterdir())), np.random.default_rng(0)
        cells.obs["tissue"] = pd.Categorical(["lung"]).repeat(len(cells))
        cells.var_names = "gene-" + cells.var_names
        names = cells.obs_names
        for number in range(millions):
            cells.obs_names = f"{number}-" + names
            cells.obsm["spatial"] = random.random((len(cells), 2), np.float32)
            cells.write_h5ad(folder / f"{number}.h5ad")

    return _folder(f"thin-slides-{millions}", fill)


SOMA_FILES = 1


def soma() -> Path:
    """The first plate, 25,000 cells, ingested with tiledbsoma's defaults."""

    def fill(folder: Path) -> dict[str, float]:
        import tiledbsoma.io

        started = time.perf_counter()
        cells = anndata.concat([anndata.read_h5ad(path) for path in sorted(plain().iterdir())[:SOMA_FILES]])
        tiledbsoma.io.from_anndata(str(folder / "store"), cells, "RNA")
        return {"conversion_seconds": round(time.perf_counter() - started, 1)}

    return _folder("soma", fill) / "store"
