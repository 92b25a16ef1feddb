"""The files and the config file that the program of each release is served."""

import shutil
import warnings

import numpy as np
import pandas as pd

from tests.server.sources.gene_major_writers import write_market
from tests.server.sources.writers import write
from tests.support import counts, make_cells, write_files

FIRST_CONFIG = """version = 1
[server]
memory = "256MiB"
threads = 2

[datasets.cells]
paths = ["a.h5ad"]
manifest = "manifest.csv"
join = "union"
obs_file = "calls.csv"
obs_key = "cell"
skip_bad = true
gene_key = "_index"

[[datasets.cells.sources]]
path = "c.h5ad"
id = "third"
layer = "spliced"

[datasets.young]
paths = ["growing/old"]

[datasets.grown]
paths = ["growing/*/*.h5ad"]

[datasets.mixed]
paths = ["mixed"]
"""
SECOND_CONFIG = """
[datasets.by_path]
paths = ["growing/ol*/*.h5ad"]
ids = "path"

[datasets.many]
paths = ["many"]

[datasets.mudata]
paths = ["cite.h5mu"]

[datasets.proteins]
paths = ["cite.h5mu"]
modality = "prot"

[datasets.tenx]
paths = ["tenx"]

[datasets.harmonised]
rename = {kind = "cell_type"}
constants = {species = "human"}
relabel = {cell_type = "labels.csv"}
obs_file = [{path = "donors.csv", on = "donor"}]
sources = [{path = "a.h5ad"}, {path = "mouse.h5ad", gene_map = "orthologs.csv", constants = {species = "mouse"}}]
"""
CONFIGS = {"dde80ec": FIRST_CONFIG, "16db584": FIRST_CONFIG + SECOND_CONFIG}
MANY = 21  # From 20 sources on, a server remembers what it learnt of each.
PROTEINS = ["CD3", "CD4", "CD8"]


def annotated(n, seed, genes=40):
    random = np.random.default_rng([seed, 3])
    cells = make_cells(
        n,
        genes=genes,
        seed=seed,
        density=0.3,
        dose=random.choice(np.float32([0.1, 0.5, 3, 10]), n),
        age=pd.array(np.where(random.random(n) < 0.2, None, random.integers(1, 90, n)), "Int64"),
        dna=["".join(random.choice(list("ACGT"), size)) for size in random.integers(8, 20, n)],
    )
    cells.layers["spliced"], cells.obsm["pca"] = counts(n, genes, seed + 10, 0.2), random.random((n, 3))
    return cells


def write_lab(folder):
    _write_cells(folder)
    _write_folders(folder)
    _write_modalities(folder)
    _write_harmonising(folder)
    for release, text in CONFIGS.items():
        (folder / f"{release}.toml").write_text(text)


def _write_cells(folder):
    parts = annotated(90, 0), annotated(60, 1, genes=35), annotated(30, 2)
    for name, part in zip("abc", parts, strict=True):
        part.write_h5ad(folder / f"{name}.h5ad", compression="gzip" if name == "b" else None)
    (folder / "manifest.csv").write_text("path,id\nb.h5ad,second\n")
    names = [name for part in parts for name in part.obs_names]
    (folder / "calls.csv").write_text("cell;call\n" + "".join(f"{name};{i % 5},5\n" for i, name in enumerate(names)))


def _write_folders(folder):
    """The file that `growing` gains has an old one's name, and other genes and labels."""
    for name in ("growing/old", "growing/new", "mixed"):
        (folder / name).mkdir(parents=True)
    for name in ("growing/old/a.h5ad", "growing/old/b.h5ad", "mixed/a.h5ad"):
        shutil.copy(folder / name.rpartition("/")[2], folder / name)
    make_cells(50, 45, seed=5, density=0.3, kind=pd.Categorical(["A"] * 50)).write_h5ad(folder / "growing/new/a.h5ad")
    write_market(folder / "mixed" / "market", make_cells(20, 40, seed=6, density=0.3))
    write_files(folder / "many", [6] * MANY, density=0.3)


def _write_modalities(folder):
    import mudata

    rna, proteins = make_cells(60, 40, seed=7, density=0.3), make_cells(60, PROTEINS, seed=7, density=0.8)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        data = mudata.MuData({"rna": rna, "prot": proteins[:15:-1].copy()})
        data.obs["site"] = pd.Categorical(["x", "y", "z"] * 20)
        data.write_h5mu(folder / "cite.h5mu")
    genes = list(rna.var_names)
    features = [f"id{name}\t{name}\tGene Expression" for name in genes]
    features += [f"id{name}\t{name}\tAntibody Capture" for name in PROTEINS]
    write_market(folder / "tenx", make_cells(50, genes + PROTEINS, seed=8, density=0.3), features=features)


def _write_harmonising(folder):
    """The last two genes of the mouse are one of the human's."""
    write("h5ad-gzip", make_cells(70, [f"M{i}" for i in range(41)], seed=9, density=0.3), folder / "mouse.h5ad")
    (folder / "orthologs.csv").write_text("old,new\n" + "".join(f"M{i},g{min(i, 39):05}\n" for i in range(41)))
    (folder / "labels.csv").write_text("old,new\nT,T cell\nNK,natural killer\n")
    sites = ["north", "south", "east", "west"] * 2
    (folder / "donors.csv").write_text("donor,site\n" + "".join(f"D{i},{site}\n" for i, site in enumerate(sites)))
