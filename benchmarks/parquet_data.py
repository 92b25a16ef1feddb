"""The first plates, laid out as Tahoe-100M and X-Atlas/Orion are, with pyarrow's default encodings."""

from pathlib import Path
from typing import Any

import anndata
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import data

PLATES = 4


def _tahoe(x: Any) -> dict[str, pa.Array]:
    offsets, firsts = x.indptr + np.arange(len(x.indptr), dtype=np.int32), x.indptr[:-1]
    return {
        "genes": pa.ListArray.from_arrays(offsets, np.insert(x.indices.astype(np.int64) + 3, firsts, 1)),
        "expressions": pa.ListArray.from_arrays(offsets, np.insert(x.data, firsts, -2)),
    }


def _x_atlas(x: Any) -> dict[str, pa.Array]:
    return {
        "gene_token_id": pa.ListArray.from_arrays(x.indptr, x.indices.astype(np.int64)),
        "gene_expression": pa.ListArray.from_arrays(x.indptr, x.data.astype(np.float64)),
    }


# The lists, the column of names, the first token, and the cells in a row group.
_LAYOUTS = {
    "Tahoe-100M": (_tahoe, "BARCODE_SUB_LIB_ID", 3, 1_000),
    "X-Atlas": (_x_atlas, "cell_barcode", 0, data.CELLS // data.FILES),
}
LISTS = {"Tahoe-100M": ["genes", "expressions"], "X-Atlas": ["gene_token_id", "gene_expression"]}


def atlas(layout: str) -> Path:
    lists, names, first_token, group = _LAYOUTS[layout]

    def fill(folder: Path) -> None:
        for name in ("data", "metadata"):
            (folder / name).mkdir()
        for path in sorted(data.plain().iterdir())[:PLATES]:
            cells = anndata.read_h5ad(path)
            obs = {names: list(cells.obs_names), "cell_type": list(cells.obs["cell_type"])}
            pq.write_table(pa.table(lists(cells.X) | obs), folder / "data" / f"{path.stem}.parquet", group)
        genes = {"token_id": np.arange(cells.n_vars) + first_token, "gene_symbol": list(cells.var_names)}
        pq.write_table(pa.table(genes), folder / "metadata" / "gene_metadata.parquet")

    return data._folder(f"parquet-{layout}", fill)
