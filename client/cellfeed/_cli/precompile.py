"""Compiles the kernels that most servers need, by serving generated files. The Dockerfile runs it."""

import subprocess
import sys
import tempfile
from pathlib import Path

import cellfeed
from cellfeed_proto.errors import need

_ON_PURPOSE = ["same_cells", "mixed_scales"]


def write_sources(folder: Path) -> None:
    """Kernels are compiled for each type and layout, so these are the usual ones."""
    generate = [sys.executable, "-P", "-m", "cellfeed_server.synthetic", "--files=1", "--cells=2000", "--genes=1000"]
    subprocess.run([*generate, "--density=100", str(folder)], check=True)
    cells = need("anndata", "server", "compiling kernels").read_h5ad(next(folder.iterdir()))
    cells[:, ::-2].copy().write_h5ad(folder / "other_genes.h5ad", compression="gzip")
    counts = cells.X
    for name, matrix in (("fractions", counts.log1p()), ("columns", counts.tocsc()), ("dense", counts.toarray())):
        cells.X = matrix
        cells.write_h5ad(folder / f"{name}.h5ad")


def read_every_way(address: str) -> None:
    client = cellfeed.connect(address)
    client.describe()
    client.gene_stats()
    genes = cellfeed.RemoteDataset(address, batch_size=256, layout="scipy").genes
    for options in (
        {},
        {"genes": list(genes[::3]), "where": "cell_type != 'type 00'"},
        {"order": cellfeed.Sequential()},
        {"order": cellfeed.Weighted("cell_type")},
        {"order": cellfeed.Grouped("cell_type", 4)},
    ):
        for _ in cellfeed.RemoteDataset(address, batch_size=256, obs=["cell_type"], layout="scipy", **options):
            pass


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as sources, tempfile.TemporaryDirectory() as cache:
        write_sources(Path(sources))
        for _ in ("from the sources", "from the disk cache"):
            with cellfeed.local(sources, cache_dir=cache, log_level="error", allow=_ON_PURPOSE) as server:
                read_every_way(server.address)
