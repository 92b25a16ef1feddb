"""Writes a made-up atlas, for the demo and the benchmarks: `python -m cellfeed_server.synthetic FOLDER`.

Counts resemble real ones where that matters to a loader: gene frequencies are skewed, two thirds of the non-zeros are
1, a few are above 255, and each file is one plate, sorted by cell type. Each type has marker genes to learn.
"""

import sys
from pathlib import Path
from typing import Any

import click
import numpy as np

from cellfeed_proto.errors import need
from cellfeed_proto.native import Array, kernel

TYPES = 12


def plate(number: int, cells: int, genes: int, density: int) -> Any:
    """One plate, as AnnData, with about `density` non-zeros a cell."""
    import pandas as pd
    from scipy import sparse

    anndata = need("anndata", "server", "generating data")
    shared = np.random.default_rng(0)
    random = np.random.default_rng([1, number])
    popularity = shared.lognormal(0, 1.6, genes)
    types = np.sort(random.integers(TYPES, size=cells))
    rows = []
    for kind in range(TYPES):
        weights = popularity * np.where(shared.random(genes) < 0.05, 4, 1)
        scales = np.geomspace(1e-6, 1e3, 400)
        scale = np.interp(density, [-np.expm1(-weights * scale).sum() for scale in scales], scales)
        depths = random.lognormal(-0.06, 0.4, int((types == kind).sum()))
        indptr, indices = _sample(np.cumsum(weights * scale), depths, int(random.integers(1 << 31)))
        values = np.floor((1 - random.random(len(indices))) ** (-1 / np.log2(3))).clip(max=40_000).astype(np.float32)
        rows.append(sparse.csr_matrix((values, indices, indptr), (len(depths), genes)))
    obs = {
        "cell_type": pd.Categorical.from_codes(types, [f"type {kind:02}" for kind in range(TYPES)]),
        "plate": pd.Categorical([f"plate {number:02}"] * cells),
        "donor": pd.Categorical.from_codes(
            random.integers(4, size=cells), [f"donor {4 * number + i:03}" for i in range(4)]
        ),
    }
    return anndata.AnnData(
        sparse.vstack(rows, "csr"),
        obs=pd.DataFrame(obs, index=[f"cell-{number}-{i}" for i in range(cells)]),
        var=pd.DataFrame(index=[f"GENE{gene:06}" for gene in range(genes)]),
    )


@kernel
def _sample(cumulative: Array, depths: Array, seed: int) -> tuple[Array, Array]:
    """A gene is detected when a Poisson process along the cumulative weights lands in it."""
    np.random.seed(seed)
    indptr = np.zeros(len(depths) + 1, np.int64)
    indices = np.empty(int(2 * cumulative[-1] * depths.sum()) + 10 * len(cumulative), np.int32)
    for row in range(len(depths)):
        n = indptr[row]
        gene = 0
        point = np.random.exponential(1 / depths[row])
        while point < cumulative[-1]:
            while cumulative[gene] <= point:
                gene += 1
            indices[n], n, point = gene, n + 1, cumulative[gene] + np.random.exponential(1 / depths[row])
        indptr[row + 1] = n
    return indptr, indices[: indptr[-1]]


@click.command()
@click.argument("folder", type=Path)
@click.option("--files", default=4)
@click.option("--cells", default=20_000)
@click.option("--genes", default=5_000)
@click.option("--density", default=400)
def main(folder: Path, files: int, cells: int, genes: int, density: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with click.progressbar(range(files), label="generating", file=sys.stderr) as numbers:
        for number in numbers:
            plate(number, cells // files, genes, density).write_h5ad(folder / f"plate{number:02}.h5ad")


if __name__ == "__main__":
    main()
