"""Data with many cells, labels or genes and almost no values, for the cost of queries."""

from pathlib import Path
from typing import Any

import anndata
import numpy as np
import pandas as pd
from scipy import sparse

from benchmarks.data import _copies, _folder

PLATES, PLATE_CELLS, LINES, DRUGS = 14, 400_000, 50, 1_100
SCREEN_CELLS = PLATES * PLATE_CELLS
_GENE_POOL, _GENES_A_FILE = 36_000, 20_000


def _cells(number: int, n: int, genes: Any, **obs: Any) -> anndata.AnnData:
    """One non-zero a cell."""
    random = np.random.default_rng(number)
    values, columns = random.integers(1, 5, n).astype(np.float32), random.integers(0, len(genes), n)
    matrix = sparse.csr_matrix((values, columns, np.arange(n + 1)), (n, len(genes)))
    var = pd.DataFrame(index=[f"ENSG{gene:011}" for gene in genes])
    return anndata.AnnData(matrix, obs=pd.DataFrame(obs, [f"cell-{number}-{i}" for i in range(n)]), var=var)


def screen(times: int) -> Path:
    """Like Tahoe-100M in its labels: 5.6 million cells of 50 lines and 1,100 drugs, `times` over."""

    def fill(folder: Path) -> None:
        random = np.random.default_rng(0)
        for number in range(PLATES):
            obs = {
                name: pd.Categorical.from_codes(random.integers(0, n, PLATE_CELLS), [f"{name} {i}" for i in range(n)])
                for name, n in (("line", LINES), ("drug", DRUGS))
            }
            _cells(number, PLATE_CELLS, range(1_000), **obs).write_h5ad(folder / f"plate{number:02}.h5ad")

    plates = _folder("screen", fill)
    return plates if times == 1 else _copies(f"screen-{times}", lambda: sorted(plates.iterdir()), times)


def own_gene_lists(files: int) -> Path:
    def fill(folder: Path) -> None:
        random = np.random.default_rng(0)
        for number in range(files):
            genes = np.sort(random.choice(_GENE_POOL, _GENES_A_FILE, replace=False))
            _cells(number, 20, genes, kind=np.arange(20) % 2).write_h5ad(folder / f"sample{number:04}.h5ad")

    return _folder(f"gene-lists-{files}", fill)


def categorical_text(n: int) -> Path:
    """A column with a text for each cell: categorical in a file of `n` cells, and strings in a small one."""

    def fill(folder: Path) -> None:
        notes = [f"a note about cell {i}" for i in range(n)]
        _cells(0, n, range(10), note=pd.Categorical(notes)).write_h5ad(folder / "large.h5ad")
        _cells(1, 100, range(10), note=notes[:100]).write_h5ad(folder / "small.h5ad")

    return _folder(f"categorical-text-{n}", fill)


def annotations(rows: int) -> Path:
    """A CSV file about the first cells of `screen(1)`, of 41 bytes a row."""

    def fill(folder: Path) -> None:
        random = np.random.default_rng(0)
        table = {
            "cell": [f"cell-{row // PLATE_CELLS}-{row % PLATE_CELLS}" for row in range(rows)],
            "state": random.choice(["cycling cells", "resting cells"], rows),
            "quality": random.random(rows).round(8),
            "batch": random.integers(0, 99, rows),
        }
        pd.DataFrame(table).to_csv(folder / "cells.csv", index=False)

    return _folder(f"annotations-{rows}", fill) / "cells.csv"
