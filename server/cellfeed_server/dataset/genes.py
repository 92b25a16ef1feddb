"""One gene axis over the members of a dataset."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cellfeed_proto.ensembl import respelled, without_versions
from cellfeed_proto.errors import some
from cellfeed_proto.findings import MATRIX, Finding, Subject
from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array
from cellfeed_server.arrow import text_digest
from cellfeed_server.catalog.features import Genes


def places(names: pa.Array, among: pa.Array) -> Array:
    """Each name's first place in `among`, or -1."""
    return pc.index_in(names, value_set=among).fill_null(-1).to_numpy().astype(np.int32)


def repeated(names: pa.Array) -> list[str]:
    counts = names.value_counts()
    return counts.field("values").filter(pc.greater(counts.field("counts"), 1)).to_pylist()


def summed(names: Iterable[str], subject: Subject = MATRIX) -> Finding:
    where = f"modality {subject.name!r}" if subject.kind == "modality" else "the matrix"
    cause = f"{where} has several columns named {some(names)}, and each name's are summed"
    return Finding("repeated_genes", cause, "to keep them apart, choose a gene_key with no repeats", subject)


class Axis:
    """`stored` names the columns of cached rows, and `names` the genes served.

    They differ for an intersection, which is cut as rows are sent, so that totals still cover all of a source's genes.
    Where sources give one Ensembl id different versions, no id has its version.
    """

    def __init__(self, lists: Sequence[Genes], intersection: bool) -> None:
        self.lists = {genes.digest: genes for genes in lists}
        first, *others = (genes.names for genes in self.lists.values())
        self.identical = all(first.equals(other) for other in others) and not any(genes.meet for genes in lists)
        self.stored = self.names = first
        self._mappings: dict[str, Array | None] = {}
        self._bits: dict[str, Array] = {}  # For each list, a bit for each stored column. Empty if `identical`.
        self._drops_versions = False
        if not self.identical:
            self._unite(intersection)
        self.digest_as_spelled = self.digest = self._digest()  # Saved states rest on the first.
        if not self.identical and len(without_versions(self.stored).unique()) < len(self.stored):
            self._drops_versions = True
            self._unite(intersection)
            self.digest = self._digest()

    def spelled(self, genes: Genes) -> pa.Array:
        """A member's names as this axis has them."""
        return without_versions(genes.names) if self._drops_versions else genes.names

    def _unite(self, intersection: bool) -> None:
        """Each name is hashed here once, so that no query has to."""
        filled = {mark: self.spelled(genes) for mark, genes in self.lists.items() if len(genes.names)}
        encoded = pa.chunked_array(filled.values()).dictionary_encode().chunks
        union = encoded[-1].dictionary
        order = pc.sort_indices(union).to_numpy()
        self.stored, column_of = union.take(order), np.argsort(order)
        self._holders = np.zeros(len(union), np.int64)  # For each stored column, how many of the lists have it.
        self._bits = dict.fromkeys(self.lists, np.packbits(np.zeros(len(union), np.bool_)))
        for mark, codes in zip(filled, encoded, strict=True):
            held = np.zeros(len(union), np.bool_)
            held[column_of[codes.indices.to_numpy()]] = True
            self._holders += held
            self._bits[mark] = np.packbits(held)
        self.names = self.stored.filter(self._holders == len(self.lists)) if intersection else self.stored

    def _digest(self) -> str:
        return digest(text_digest(self.stored), text_digest(self.names))

    def columns(self, genes: Genes) -> Array:
        """The stored column of each of a member's genes."""
        if self.identical:
            return np.arange(len(genes.names), dtype=np.int32)
        return places(self.spelled(genes), self.stored)

    def held_by(self, genes: Genes) -> Array:
        """For each stored column, whether one of the lists has it."""
        if self.identical:
            return np.ones(len(self.stored), np.bool_)
        return np.unpackbits(self._bits[genes.digest], count=len(self.stored)).view(np.bool_)

    def overlap(self, genes: Genes) -> float:
        """The share of a list's genes that the other lists have, or of theirs if they have fewer."""
        return 1.0 if self.identical or len(self.lists) == 1 else self._overlaps[genes.digest]

    @cached_property
    def _overlaps(self) -> dict[str, float]:
        # Copies of one list count once: ten files of symbols do not vouch for each other against ten of ids.
        in_several, shares = self._holders > 1, {}
        for mark, genes in self.lists.items():
            held = self.held_by(genes)
            own, shared = int(np.count_nonzero(held)), int(np.count_nonzero(held & in_several))
            shares[mark] = shared / max(1, min(own, len(held) - own + shared))
        return shares

    @cached_property
    def summed(self) -> dict[str, list[str]]:
        """The names that a list has more than once and that share a stored column, by the list's digest."""
        return {
            mark: repeated(self.spelled(genes))
            for mark, genes in self.lists.items()
            if not genes.meet and np.count_nonzero(self.held_by(genes)) < len(genes.names)
        }

    @cached_property
    def positional(self) -> set[str]:
        """The digests of the lists whose genes have positions for names."""
        return {mark for mark, genes in self.lists.items() if are_positions(genes.names)}

    def mapping(self, genes: Genes, n_columns: int) -> Array | None:
        """For each column of a member's matrix, its stored column or -1. None if nothing moves."""
        if genes.digest not in self._mappings:
            mapping = np.full(n_columns, -1, np.int32)
            mapping[slice(None) if genes.kept is None else genes.kept] = self.columns(genes)
            self._mappings[genes.digest] = None if np.array_equal(mapping, np.arange(n_columns)) else mapping
        return self._mappings[genes.digest]

    def respelled(self, wanted: pa.Array) -> pa.Array:
        return respelled(wanted, self.names)

    def cut(self, wanted: pa.Array) -> Array | None:
        """For each stored column, its place in `wanted` or -1. None if `wanted` is the stored axis."""
        if len(self.names) == len(self.stored) and wanted.equals(self.stored):
            return None
        wanted = self.respelled(wanted)
        # Only the served names are hashed, since `wanted` may be far longer.
        served = np.flatnonzero(places(wanted, self.names) >= 0)
        return np.append(served, -1).astype(np.int32)[places(self.stored, wanted.take(served))]


def are_positions(names: pa.Array) -> bool:
    """Entrez ids are numbers too, but run far past the number of genes."""
    if not len(names) or not names[0].as_py().isdecimal():
        return False
    whole = pc.all(pc.match_substring_regex(names, r"^\d{1,18}$")).as_py()
    return whole and pc.max(names.cast(pa.int64())).as_py() <= 2 * len(names)
