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
        sizes = np.zeros(n_groups + 1, np.int64)
        _count(codes, sizes[1:])
        groups = cls(np.cumsum(sizes), rows)
        return groups._replace(members=groups.arrange(rows, codes))

    def arrange(self, values: Array, codes: Array) -> Array:
        """One value for each row, in the order of `members`. `codes` are those that the groups were made of."""
        arranged = np.empty_like(values)
        _deal(values, codes, self.offsets.copy(), arranged)
        return arranged

    @property
    def nbytes(self) -> int:
        return self.offsets.nbytes + self.members.nbytes

    @property
    def sizes(self) -> Array:
        return np.diff(self.offsets)


@kernel
def _count(codes: Array, sizes: Array) -> None:
    """`np.bincount` would first widen every code to eight bytes."""
    for code in codes:
        sizes[code] += 1


@kernel
def _deal(rows: Array, codes: Array, cursors: Array, members: Array) -> None:
    for i in range(len(rows)):
        members[cursors[codes[i]]] = rows[i]
        cursors[codes[i]] += 1
