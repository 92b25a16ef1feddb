"""Writes a store with the layout and tiles of the CELLxGENE Census."""

import numpy as np
import pyarrow as pa

TILE = 2_048


def write_census(root, x, dataset_of_cell, measured, tile=TILE, capacity=65_536):
    """`measured` is bool [dataset, gene]. The datasets table has one more row first, of another organism."""
    import tiledbsoma as soma

    def table(parent, name, **columns):
        rows = pa.table({"soma_joinid": np.arange(len(next(iter(columns.values())))), **columns})
        parent.add_new_dataframe(name, schema=rows.schema, domain=[(0, len(rows) - 1)]).write(rows)

    def matrix(parent, name, kind, shape, rows, columns, values):
        dims = {dim: {"tile": tile} for dim in ("soma_dim_0", "soma_dim_1")}
        config = {"tiledb": {"create": {"dims": dims, "capacity": capacity, "allows_duplicates": True}}}
        array = parent.add_new_sparse_ndarray(name, type=kind, shape=shape, platform_config=config)
        places = {"soma_dim_0": rows.astype(np.int64), "soma_dim_1": columns.astype(np.int64)}
        # With one tile of genes, entries by row are in the array's own order, and sorting them would take seconds.
        how = soma.TileDBWriteOptions(sort_coords=shape[1] > tile)
        array.write(pa.table({**places, "soma_data": values}), platform_config=how)

    ids, entries = np.array(["mouse", *(f"study-{9 - i}" for i in range(len(measured)))]), x.sorted_indices().tocoo()
    with soma.Collection.create(str(root)) as census:
        table(census.add_new_collection("census_info"), "datasets", dataset_id=ids)
        organisms = census.add_new_collection("census_data")
        organisms.add_new_collection("mus_musculus", soma.Experiment)
        human = organisms.add_new_collection("homo_sapiens", soma.Experiment)
        table(human, "obs", dataset_id=ids[1:][dataset_of_cell], is_primary_data=np.arange(x.shape[0]) % 3 > 0)
        rna = human.add_new_collection("ms").add_new_collection("RNA", soma.Measurement)
        genes = np.arange(x.shape[1])
        table(rna, "var", feature_id=[f"ENSG{i:05}" for i in genes], feature_name=[f"G{i // 2}" for i in genes])
        layers = rna.add_new_collection("X")
        matrix(layers, "raw", pa.float32(), x.shape, entries.row, entries.col, entries.data)
        matrix(layers, "normalized", pa.float32(), x.shape, entries.row[:99], entries.col[:99], entries.data[:99] / 7)
        rows, columns = measured.nonzero()
        shape = len(ids), x.shape[1]
        matrix(rna, "feature_dataset_presence_matrix", pa.bool_(), shape, rows + 1, columns, np.ones(len(rows), bool))
    return root / "census_data/homo_sapiens"
