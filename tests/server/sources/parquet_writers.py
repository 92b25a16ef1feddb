"""Cells as Tahoe-100M and X-Atlas/Orion publish them."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def _lists(cells, tokens, kind, marker=()):
    """Each cell's tokens and values, in no order."""
    random, genes, values = np.random.default_rng(0), [], []
    for row in cells.X:
        order = random.permutation(row.nnz)
        genes.append([*marker[:1], *tokens[row.indices[order]].tolist()])
        values.append([*marker[1:], *row.data[order].tolist()])
    return pa.array(genes, kind(pa.int64())), values


def _obs(cells, text):
    return {
        name: pa.array(column.astype(str).tolist(), text) if column.dtype == "category" else pa.array(column.to_numpy())
        for name, column in cells.obs.items()
    }


def tahoe_table(cells):
    genes, values = _lists(cells, np.arange(cells.n_vars) + 3, pa.list_, (1, -2))
    columns = {"genes": genes, "expressions": pa.array(values, pa.list_(pa.float32()))}
    return pa.table({**columns, **_obs(cells, pa.string()), "BARCODE_SUB_LIB_ID": list(cells.obs_names)})


def x_atlas_table(cells):
    genes, values = _lists(cells, np.arange(cells.n_vars), pa.large_list)
    columns = {"gene_token_id": genes, "gene_expression": pa.array(values, pa.large_list(pa.float64()))}
    names = pa.array(list(cells.obs_names), pa.large_string())
    return pa.table({**columns, "cell_barcode": names, **_obs(cells, pa.large_string())})


def write_genes(path, names, token="token_id", name="gene_symbol", first=3):
    """The rows are not in the order of the tokens."""
    table = pa.table({name: names, "ensembl_id": [f"E{gene}" for gene in names], token: np.arange(len(names)) + first})
    write(table.take(np.random.default_rng(1).permutation(len(names))), path)


def write(table, path, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, **options)
    return path


def write_tahoe(root, parts, group=50):
    write_genes(root / "metadata/gene_metadata.parquet", list(parts[0].var_names))
    write(pa.table({"sample": ["a"], "doses": [[0.5, 5.0]]}), root / "metadata/sample_metadata.parquet")
    for number, part in enumerate(parts):
        write(tahoe_table(part), root / f"data/train-{number:05}-of-{len(parts):05}.parquet", row_group_size=group)
    return root


def write_x_atlas(root, parts):
    write_genes(root / "metadata/gene_metadata.parquet", list(parts[0].var_names), "gene_token_id", "gene_name", 0)
    for number, part in enumerate(parts):
        write(x_atlas_table(part), root / f"data/HCT116_Batch{number}.parquet")
    return root
