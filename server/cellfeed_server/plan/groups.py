"""Rows sorted into groups."""

from typing import NamedTuple

import numpy as np

from cellfeed_proto.native import Array, kernel


class Groups(NamedTuple):
    """Group g is `members[offsets[g]:offsets[g + 1]]`, in the order the rows were given."""

    offsets: Array
    members: Array

    @classmethod
    def of(cls, rows: Array, codes: Array, n_groups: int) -> "Groups":
        offsets = np.concatenate(([0], np.cumsum(np.bincount(codes, minlength=n_groups)))).astype(np.int64)
        members = np.empty_like(rows)
        _deal(rows, codes.astype(np.int64, copy=False), offsets.copy(), members)
        return cls(offsets, members)

    @property
    def sizes(self) -> Array:
        return np.diff(self.offsets)


@kernel
def _deal(rows: Array, codes: Array, cursors: Array, members: Array) -> None:
    for i in range(len(rows)):
        members[cursors[codes[i]]] = rows[i]
        cursors[codes[i]] += 1
