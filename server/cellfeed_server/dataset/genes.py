"""One gene axis over the members of a dataset."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array
from cellfeed_server.dataset.features import Genes
from cellfeed_server.dataset.text import text_digest


def places(names: pa.Array, among: pa.Array) -> Array:
    """Each name's first place in `among`, or -1."""
    return pc.index_in(names, value_set=among).fill_null(-1).to_numpy().astype(np.int32)


def repeated(names: pa.Array) -> list[str]:
    counts = names.value_counts()
    return counts.field("values").filter(pc.greater(counts.field("counts"), 1)).to_pylist()


class Axis:
    """`stored` names the columns of cached rows, and `names` the genes served.

    They differ for an intersection, which is cut as rows are sent, so that totals still cover all of a source's genes.
    """

    def __init__(self, lists: Sequence[Genes], intersection: bool) -> None:
        self.lists = {genes.digest: genes for genes in lists}
        first, *others = (genes.names for genes in self.lists.values())
        self.identical = all(first.equals(other) for other in others)
        self.stored = self.names = first
        self._mappings: dict[str, Array | None] = {}
        if not self.identical:
            union = pa.chunked_array([first, *others]).unique()
            self.stored = self.names = union.take(pc.sort_indices(union))
            if intersection:
                self.names = self.stored.filter(self.holders([*self.lists.values()]) == len(self.lists))

    @cached_property
    def digest(self) -> str:
        return digest(text_digest(self.stored), text_digest(self.names))

    def columns(self, genes: Genes) -> Array:
        """The stored column of each of a member's genes."""
        return np.arange(len(genes.names), dtype=np.int32) if self.identical else places(genes.names, self.stored)

    def holders(self, lists: Sequence[Genes]) -> Array:
        """For each stored column, how many of `lists` have it."""
        counts, times = np.zeros(len(self.stored), np.int64), dict.fromkeys(self.lists, 0)
        for genes in lists:
            times[genes.digest] += 1
        for mark, n in times.items():
            counts[self.columns(self.lists[mark])] += n
        return counts

    def mapping(self, genes: Genes, n_columns: int) -> Array | None:
        """For each column of a member's matrix, its stored column or -1. None if nothing moves."""
        if genes.digest not in self._mappings:
            mapping = np.full(n_columns, -1, np.int32)
            mapping[slice(None) if genes.kept is None else genes.kept] = self.columns(genes)
            self._mappings[genes.digest] = None if np.array_equal(mapping, np.arange(n_columns)) else mapping
        return self._mappings[genes.digest]

    def cut(self, wanted: pa.Array) -> Array | None:
        """For each stored column, its place in `wanted` or -1. None if `wanted` is the stored axis."""
        if len(self.names) < len(self.stored):
            return np.where(places(self.stored, self.names) >= 0, places(self.stored, wanted), -1).astype(np.int32)
        return None if wanted.equals(self.stored) else places(self.stored, wanted)
