"""Writes the tutorial's four files, which disagree as files from four labs do. Counts and Ensembl ids are made up.

python examples/messy_files.py
"""

from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from scipy import sparse

CELLS, DONORS = 1500, 10  # In each file.
MITOCHONDRIAL = ["MT-CO1", "MT-CO2", "MT-ND1", "MT-ND2"]
HUMAN = [*MITOCHONDRIAL, *(f"GENE{number}" for number in range(1, 497))]
MOUSE = [gene.title().replace("Mt-", "mt-") for gene in HUMAN]
ENSEMBL = [f"ENSG{number:011}" for number in range(len(HUMAN))]

random = np.random.default_rng(0)
# Three cell types, each with its own mean count for each gene.
means = random.gamma(0.5, 1, len(HUMAN)) * random.lognormal(0, 0.2, (3, len(HUMAN)))


def make_cells(tissue, genes, column, labels):
    types = random.choice(len(labels), CELLS, p=[0.5, 0.3, 0.2])
    rates = means[types] * random.lognormal(0, 0.3, (CELLS, 1))
    dying = random.random(CELLS) < 0.05
    rates[dying, : len(MITOCHONDRIAL)] = 50
    donors = [f"{tissue}-d{cell * DONORS // CELLS}" for cell in range(CELLS)]
    obs = pd.DataFrame(
        {column: np.array(labels)[types], "donor": donors}, index=[f"{tissue}-cell{cell}" for cell in range(CELLS)]
    )
    counts = sparse.csr_matrix(random.poisson(rates), dtype=np.float32)
    return anndata.AnnData(counts, obs=obs, var=pd.DataFrame(index=genes))


def log_normalised(counts):
    return sparse.csr_matrix(counts.multiply(1e4 / counts.sum(axis=1))).log1p()


blood = make_cells("blood", HUMAN, "cell_type", ["T cell", "B cell", "monocyte"])

gut = make_cells("gut", ENSEMBL, "CellType", ["T cells", "B cells", "Monocytes"])
gut.var["symbol"] = HUMAN
gut.raw = gut.copy()
gut.X = log_normalised(gut.X)

lung = make_cells("lung", HUMAN, "celltype", ["T", "B", "Mono"])
lung.layers["counts"] = lung.X
lung.X = log_normalised(lung.X)

mouse = make_cells("mouse", MOUSE, "cell_type", ["T cell", "B cell", "monocyte"])

Path("data").mkdir(exist_ok=True)
for name, cells in {"blood": blood, "gut": gut, "lung": lung, "mouse": mouse}.items():
    cells.write_h5ad(f"data/{name}.h5ad")
    print(f"wrote data/{name}.h5ad")
pd.DataFrame({"old": MOUSE, "new": HUMAN}).to_csv("orthologs.csv", index=False)
print("wrote orthologs.csv")
