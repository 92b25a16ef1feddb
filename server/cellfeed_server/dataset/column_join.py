"""Finds each cell's row in a table, by its value in a column and perhaps its source."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cellfeed_proto.errors import DataError
from cellfeed_proto.native import Array
from cellfeed_server.arrow import as_text, spelled_as_numbers
from cellfeed_server.catalog.opening import Member
from cellfeed_server.dataset.columns import JoinedColumn, code_type, is_number
from cellfeed_server.dataset.genes import places
from cellfeed_server.work import slabs


def join_by_column(keys: pa.Array, sources: Array | None, members: list[Member], column: JoinedColumn) -> Array:
    """For each cell, its row in the table or -1. `sources` is each row's member or -1, if the table has them."""
    assert column.labels is not None
    keys = pc.utf8_trim_whitespace(spelled_as_numbers(keys) if is_number(column.labels.type) else keys)
    distinct = keys.filter(pc.not_equal(keys, "")).unique()
    key_of_row = places(keys, distinct)
    key_of_label = np.append(places(pc.utf8_trim_whitespace(as_text(column.labels)), distinct), -1)
    owners = np.zeros(len(keys), np.int64) if sources is None else sources.astype(np.int64)
    listed = np.flatnonzero((key_of_row >= 0) & (owners >= 0))
    pairs = owners[listed] * len(distinct) + key_of_row[listed]
    order = np.argsort(pairs, kind="stable")
    listed, pairs = listed[order], pairs[order]
    if len(twice := listed[1:][pairs[1:] == pairs[:-1]]):
        remedy = "keep one" + ", or add a column feed_source" * (sources is None and len(members) > 1)
        raise DataError(f"it has several rows for {keys[twice[0]].as_py()!r}; {remedy}")

    rows = np.full(len(column.values), -1, code_type(len(keys)))
    ends = np.cumsum([member.n_cells for member in members])
    for slab in slabs(len(rows) if len(pairs) else 0):
        key = key_of_label[column.values[slab]]
        owner = 0 if sources is None else ends.searchsorted(np.arange(slab.start, slab.stop), "right")
        wanted = owner * len(distinct) + key
        at = pairs.searchsorted(wanted).clip(max=len(pairs) - 1)
        rows[slab] = np.where((key >= 0) & (pairs[at] == wanted), listed[at], -1)
    return rows
