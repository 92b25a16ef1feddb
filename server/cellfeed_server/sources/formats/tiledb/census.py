"""What a CELLxGENE Census adds to a SOMA experiment: its default layer, and the genes that each dataset measured."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from cellfeed_proto.errors import DataError
from cellfeed_server.sources.base import Presence
from cellfeed_server.sources.formats.tiledb.tiled import Ids
from cellfeed_server.sources.storage.faults import passing_faults

PRESENCE = "feature_dataset_presence_matrix"
_COUNTS, _LAYERS = "raw", {"raw", "normalized"}
_DATASETS = "census_info/datasets"


def default_layer(layers: Collection[str]) -> str | None:
    return _COUNTS if set(layers) == _LAYERS else None


@passing_faults()
def read_presence(experiment: str, matrix: str, genes: Ids, open_array: Callable[[str], Any]) -> Presence:
    """The matrix's rows are the `soma_joinid` of a table beside the experiments."""
    table_uri = f"{experiment.rstrip('/').rsplit('/', 2)[0]}/{_DATASETS}"
    if (frame := open_array(table_uri)) is None:
        raise DataError(f"its presence matrix needs the Census's {_DATASETS}, two folders above it; copy that too")
    with frame:
        datasets = frame.read(column_names=["soma_joinid", "dataset_id"]).concat().sort_by("soma_joinid")
    ids, measured = Ids.of(datasets["soma_joinid"].to_numpy()), np.zeros((len(datasets), genes.length), np.bool_)
    with open_array(matrix) as array:
        for part in array.read().tables():
            rows, columns = ids.rows(part["soma_dim_0"].to_numpy()), genes.rows(part["soma_dim_1"].to_numpy())
            kept = (rows >= 0) & (columns >= 0) & (part["soma_data"].to_numpy() != 0)
            measured[rows[kept], columns[kept]] = True
    listed = measured.any(1)  # The others are datasets of other organisms.
    return Presence(datasets["dataset_id"].filter(listed).to_pylist(), measured[listed])
