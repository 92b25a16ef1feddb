"""Writes cells as Matrix Market and loom, which both store genes by cells."""

import gzip
import io

import h5py
import numpy as np
from scipy.io import mmwrite

V3_NAMES = ("matrix.mtx.gz", "barcodes.tsv.gz", "features.tsv.gz")
V2_NAMES = ("matrix.mtx", "barcodes.tsv", "genes.tsv")


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(text.encode(), 1) if path.suffix == ".gz" else text.encode())
    return path


def market_text(matrix, **options):
    mmwrite(stream := io.BytesIO(), matrix, symmetry="general", **options)
    return stream.getvalue().decode()


def write_market(folder, cells, names=V3_NAMES, text=None, features=None):
    """Gives the matrix's path."""
    features = features or [f"{number:05}\t{name}\tGene Expression" for number, name in enumerate(cells.var_names)]
    for name, lines in zip(names[1:], (cells.obs_names, features), strict=True):
        put(folder / name, "".join(f"{line}\n" for line in lines))
    return put(folder / names[0], market_text(cells.X.T.astype(np.int32)) if text is None else text)


def write_loom(path, cells, version=3, **storage):
    def texts(values):
        if version == 3:
            return np.array(list(values), h5py.string_dtype())
        return np.array([value.encode("ascii", "xmlcharrefreplace") for value in values])

    storage = storage or {"chunks": tuple(min(64, size) for size in cells.shape[::-1]), "compression": "gzip"}
    with h5py.File(path, "w") as file:
        for name, matrix in {"matrix": cells.X, **{f"layers/{k}": v for k, v in cells.layers.items() if k}}.items():
            file.create_dataset(name, data=matrix.T.toarray(), **storage)
        file["col_attrs/CellID"], file["row_attrs/Gene"] = texts(cells.obs_names), texts(cells.var_names)
        file["col_attrs/kind"], file["col_attrs/depth"] = texts(cells.obs["kind"]), cells.obs[["depth"]].to_numpy()
        file.update({f"col_attrs/{name}": array for name, array in cells.obsm.items()})
    return path
