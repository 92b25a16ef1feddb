"""Numbers cells by their values in some columns, and hashes the result, without a wide array of all the cells."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from cellfeed_proto.errors import Error
from cellfeed_proto.native import Array
from cellfeed_server.dataset.columns import JoinedColumn, distinct_in_slabs
from cellfeed_server.work import Work, slabs

_LARGEST_TABLE = 1 << 22  # Combinations. Among more, those that occur are sorted and searched.


def number_classes(columns: Mapping[str, JoinedColumn], rows: Array, required: int, work: Work) -> tuple[Array, int]:
    """Each row's class, and their number. Classes are the combinations of labels that occur, in sorted order.

    The first `required` rows may lack no label.
    """
    codes, count = np.zeros(len(rows), np.uint8), 1
    for name, column in columns.items():
        if lacking := sum(int((column.values[rows[slab]] < 0).sum()) for slab in work.slabs(required)):
            remedy = f'leave them out with where="attr({name!r}) != None"'
            raise Error(f"{lacking:,} selected cells have no {name!r} to sample by; {remedy}")
        codes, count = _divide(codes, count, column, rows, work)
    return codes, count


def _divide(codes: Array, count: int, column: JoinedColumn, rows: Array, work: Work) -> tuple[Array, int]:
    """The classes that one more column makes of these."""
    assert column.labels is not None
    width = len(column.labels) + 1

    def combined(slab: slice) -> Array:
        return codes[slab].astype(np.int64) * width + column.values[rows[slab]] + 1

    renumber: Callable[[Array], Array]
    if count * width <= _LARGEST_TABLE:
        occurs = np.zeros(count * width, np.bool_)
        for slab in work.slabs(len(rows)):
            occurs[combined(slab)] = True
        renumber, count = (np.cumsum(occurs, dtype=np.int32) - 1).take, int(occurs.sum())
    else:
        distinct = distinct_in_slabs(map(combined, work.slabs(len(rows))))
        renumber, count = distinct.searchsorted, len(distinct)
    divided = np.empty(len(rows), np.min_scalar_type(count))
    for slab in work.slabs(len(rows)):
        divided[slab] = renumber(combined(slab))
    return divided, count


def widened_digest(*parts: tuple[Array, Any]) -> str:
    """What `keyed.digest` gives for each array converted to the type beside it. Saved states hold these."""
    state = hashlib.sha256()
    for array, dtype in parts:
        state.update((len(array) * np.dtype(dtype).itemsize).to_bytes(8, "little"))
        for slab in slabs(len(array)):
            state.update(np.ascontiguousarray(array[slab], dtype).data)
    return state.hexdigest()[:24]
