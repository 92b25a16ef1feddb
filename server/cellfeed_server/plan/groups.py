"""Rows sorted into groups, and the order that gives sets of cells from one group, each with a control if asked."""

from typing import NamedTuple

import numpy as np

from cellfeed_proto.errors import Error
from cellfeed_proto.keyed import below, draw, key, permute
from cellfeed_proto.native import Array, kernel
from cellfeed_server.plan import Plan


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


class GroupedPlan(Plan):
    """Each epoch shuffles every group, cuts it into sets of `size`, and shuffles the sets.

    A short set keeps its cells and is filled with draws from itself. `controls` is the pools, and the pool of each
    entry of `groups.members`; a set repeats a control only when its pool is smaller than the set.
    """

    def __init__(
        self, groups: Groups, size: int, drop_short: bool, controls: tuple[Groups, Array] | None, seed: int
    ) -> None:
        self._groups = groups
        self._size = size
        self._controls = controls
        self.seed = seed
        self._by_row: list[Array] = []  # The order of `members`, once it is needed. Plans of all seeds share it.
        sets = groups.sizes // size if drop_short else -(-groups.sizes // size)
        self._first_sets = np.concatenate(([0], np.cumsum(sets))).astype(np.int64)
        self.length = int(self._first_sets[-1]) * size

    @property
    def nbytes(self) -> int:
        """Without the groups."""
        return self._first_sets.nbytes

    def rows(self, epoch: int, start: int, stop: int) -> Array:
        places = np.empty(stop - start, np.int64)
        _fill(key("grouped", self.seed, epoch), self._groups.offsets, self._first_sets, self._size, start, places)
        rows = [self._groups.members[places]]
        if self._controls is not None:
            pools, pool_of = self._controls
            chosen = pool_of[places].astype(np.int64)
            _pair(key("controls", self.seed, epoch), pools.offsets, self._size, start, chosen)
            rows.append(pools.members[chosen])
        return np.stack(rows).astype(np.int64)

    def listed(self, epoch: int, rows: Array) -> Array:
        """A listed cell's control depends on the seed, the epoch and the cell."""
        if self._controls is None:
            return rows[None]
        if not self._by_row:
            self._by_row.append(np.argsort(self._groups.members))
        members = self._groups.members
        found = members.searchsorted(rows.astype(members.dtype), sorter=self._by_row[0])
        places = self._by_row[0][np.minimum(found, len(members) - 1)]
        if len(lacking := rows[members[places] != rows]):
            raise Error(f"row {lacking[0]} has no control, so it is not among the dataset's cells; leave it out")
        pools, pool_of = self._controls
        chosen = pool_of[places].astype(np.int64)
        _pair_listed(key("listed controls", self.seed, epoch), pools.offsets, rows, chosen)
        return np.stack([rows, pools.members[chosen]])


@kernel
def _fill(key: np.uint64, offsets: Array, first_sets: Array, size: int, start: int, out: Array) -> None:
    sets_key = draw(key, 0)
    groups_key = draw(key, 1)
    fill_key = draw(key, 2)
    group = first = 0
    for i in range(len(out)):
        slot, place = divmod(start + i, size)
        if i == 0 or place == 0:
            number = permute(sets_key, first_sets[-1], slot, False)
            group = np.searchsorted(first_sets, number, side="right") - 1
            first = (number - first_sets[group]) * size
        n = offsets[group + 1] - offsets[group]
        if first + place >= n:
            place = below(fill_key, start + i, n - first)
        out[i] = offsets[group] + permute(draw(groups_key, group), n, first + place, False)


@kernel
def _pair(key: np.uint64, offsets: Array, size: int, start: int, pools: Array) -> None:
    for i in range(len(pools)):
        slot, place = divmod(start + i, size)
        n = offsets[pools[i] + 1] - offsets[pools[i]]
        pools[i] = offsets[pools[i]] + permute(draw(draw(key, slot), place // n), n, place % n, False)


@kernel
def _pair_listed(key: np.uint64, offsets: Array, rows: Array, pools: Array) -> None:
    for i in range(len(pools)):
        pools[i] = offsets[pools[i]] + below(key, rows[i], offsets[pools[i] + 1] - offsets[pools[i]])
