"""Finds each cell's row in a table, by its name and perhaps its source. Only a slab of the cells' names is held."""

from itertools import count

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cellfeed_proto.errors import DataError
from cellfeed_proto.frames import record_addresses
from cellfeed_proto.keyed import draw, hash_bytes
from cellfeed_proto.native import Array, kernel
from cellfeed_server.arrow import as_text
from cellfeed_server.catalog.opening import Member
from cellfeed_server.work import slabs


def join_by_name(names: pa.Array, sources: Array | None, members: list[Member]) -> Array:
    """For each cell, its row in the table or -1. `sources` is each row's member or -1, if the table has them."""
    ambiguous = sources is None and len(members) > 1
    index = _NameIndex(names, np.zeros(len(names), np.int32) if sources is None else sources)
    if index.twice is not None:
        remedy = "add a column feed_source" if ambiguous else "keep one row for each cell"
        raise DataError(f"it has several rows for the cell {index.twice!r}; {remedy}")
    rows, first = np.empty(sum(member.n_cells for member in members), np.int32), 0
    for number, member in enumerate(members):
        for slab in slabs(member.n_cells):
            cells = as_text(member.column(None, slab.start, slab.stop).array)
            rows[first + slab.start : first + slab.stop] = index.find(cells, 0 if sources is None else number)
        first += member.n_cells
    used = np.sort(rows[rows >= 0])
    if len(shared := used[1:][used[1:] == used[:-1]]):
        remedy = "add a column feed_source" if ambiguous else "make the cells' names unique"
        raise DataError(f"several served cells are named {names[shared[0]].as_py()!r}; {remedy}")
    return rows


class _NameIndex:
    """Rows sorted by a hash of name and source, in less memory than a hash table. Every match is compared in full."""

    def __init__(self, names: pa.Array, sources: Array) -> None:
        self._names, self._sources = names, sources
        self.twice: str | None = None  # A name that two rows of one source have.
        listed = np.flatnonzero((sources >= 0) & names.is_valid().to_numpy(zero_copy_only=False))
        for self._salt in count():  # Another salt parts different names that have one hash.
            hashes = self._hash(names, sources)
            self._rows = listed[np.argsort(hashes[listed], kind="stable")]
            self._hashes = hashes[self._rows]
            clashes = np.flatnonzero(self._hashes[1:] == self._hashes[:-1])
            if not len(clashes):
                return
            clash = clashes[self._rows[clashes].argmin()]
            one, other = self._rows[clash : clash + 2]
            if names[one] == names[other] and sources[one] == sources[other]:
                self.twice = names[one].as_py()
                return

    def _hash(self, names: pa.Array, sources: Array) -> Array:
        hashes = np.empty(len(names), np.uint64)
        _hash_names(np.uint64(self._salt), sources, *record_addresses(names), hashes)
        return hashes

    def find(self, names: pa.Array, source: int) -> Array:
        """Each name's row, or -1."""
        if not len(self._rows):
            return np.full(len(names), -1)
        places = self._hashes.searchsorted(self._hash(names, np.full(len(names), source, np.int32)))
        rows = self._rows[places.clip(max=len(self._rows) - 1)]
        same = pc.equal(self._names.take(rows), names).fill_null(False).to_numpy(zero_copy_only=False)
        return np.where(same & (self._sources[rows] == source), rows, -1)


@kernel
def _hash_names(salt: np.uint64, sources: Array, addresses: Array, sizes: Array, hashes: Array) -> None:
    for i in range(len(hashes)):
        hashes[i] = hash_bytes(draw(salt, sources[i]), addresses[i], sizes[i])
