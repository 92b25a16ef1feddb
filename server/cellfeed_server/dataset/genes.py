"""A named matrix, a layer or a modality, over the members of a dataset; and the one axis that their genes make."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cellfeed_proto.ensembl import respelled, without_versions
from cellfeed_proto.errors import some
from cellfeed_proto.findings import MATRIX, Finding, Subject
from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array
from cellfeed_server.arrow import places, repeated, text_digest
from cellfeed_server.catalog.features import Genes
from cellfeed_server.catalog.record import View
from cellfeed_server.dataset.columns import common_type
from cellfeed_server.dataset.members import Member
from cellfeed_server.lazy import cached_property


@dataclass(frozen=True, eq=False)
class Axis:
    """`stored` names the columns of cached rows, and `names` the genes served.

    They differ for an intersection, which is cut as rows are sent, so that totals still cover all of a source's genes.
    """

    stored: pa.Array
    names: pa.Array
    identical: bool  # Whether all members have one list, which it then is. Else it is sorted, and has no name twice.
    drops_versions: bool = False  # Where sources give one Ensembl id different versions, no id has its version.
    _mappings: dict[str, Array | None] = field(default_factory=dict)

    @cached_property
    def digest(self) -> str:
        return digest(text_digest(self.stored), text_digest(self.names))

    def spelled(self, genes: Genes) -> pa.Array:
        """A member's names as this axis has them."""
        return without_versions(genes.names) if self.drops_versions else genes.names

    def respelled(self, wanted: pa.Array) -> pa.Array:
        return respelled(wanted, self.names)

    def columns(self, genes: Genes) -> Array:
        """The stored column of each of a source's genes, or -1. It may be a source that came later."""
        if genes.names.equals(self.stored):
            return np.arange(len(genes.names), dtype=np.int32)
        return places(self.spelled(genes), self.stored)

    def mapping(self, genes: Genes, n_columns: int) -> Array | None:
        """For each column of a member's matrix, its stored column or -1. None if nothing moves."""
        if genes.digest not in self._mappings:
            mapping = np.full(n_columns, -1, np.int32)
            mapping[slice(None) if genes.kept is None else genes.kept] = self.columns(genes)
            self._mappings[genes.digest] = None if np.array_equal(mapping, np.arange(n_columns)) else mapping
        return self._mappings[genes.digest]

    def cut(self, wanted: pa.Array) -> Array | None:
        """For each stored column, its place in `wanted` or -1. None if `wanted` is the stored axis."""
        if len(self.names) == len(self.stored) and wanted.equals(self.stored):
            return None
        wanted = self.respelled(wanted)
        # Only the served names are hashed, since `wanted` may be far longer.
        served = np.flatnonzero(places(wanted, self.names) >= 0)
        return np.append(served, -1).astype(np.int32)[places(self.stored, wanted.take(served))]


@dataclass(frozen=True, eq=False)
class JoinedMatrix:
    name: Subject  # As its members have it.
    views: dict[Member, View]  # Of the members that have it, in order.
    axis: Axis
    dtype: np.dtype[Any]
    lists: dict[str, Genes]  # The members' distinct lists, by their digests.
    bits: dict[str, Array]  # For each of them, a bit for each stored column. Empty if the axis is `identical`.
    digest_as_spelled: str  # Of the axis before any versions were dropped. Fingerprints rest on it.

    def held_by(self, genes: Genes) -> Array:
        """For each stored column, whether one of the lists has it."""
        if self.axis.identical:
            return np.ones(len(self.axis.stored), np.bool_)
        return np.unpackbits(self.bits[genes.digest], count=len(self.axis.stored)).view(np.bool_)

    @cached_property
    def overlaps(self) -> dict[str, float]:
        """For each list, the share of its genes that the other lists have, or of theirs if they have fewer."""
        if self.axis.identical or len(self.lists) == 1:
            return dict.fromkeys(self.lists, 1.0)
        # Copies of one list count once: ten files of symbols do not vouch for each other against ten of ids.
        in_several = sum(self.held_by(genes).astype(np.int32) for genes in self.lists.values()) > 1
        shares = {}
        for mark, genes in self.lists.items():
            held = self.held_by(genes)
            own = int(np.count_nonzero(held))
            shared = int(np.count_nonzero(held & in_several))
            shares[mark] = shared / max(1, min(own, len(held) - own + shared))
        return shares

    @cached_property
    def summed(self) -> dict[str, list[str]]:
        """The names that a list has more than once and that share a stored column, by the list's digest."""
        return {
            mark: repeated(self.axis.spelled(genes))
            for mark, genes in self.lists.items()
            if not genes.meet and np.count_nonzero(self.held_by(genes)) < len(genes.names)
        }

    @cached_property
    def positional(self) -> set[str]:
        """The digests of the lists whose genes have positions for names."""
        return {mark for mark, genes in self.lists.items() if are_positions(genes.names)}


def join_matrix(name: Subject, members: Sequence[Member], intersection: bool) -> JoinedMatrix:
    views = {member: member.matrices[name] for member in members if name in member.matrices}
    lists = {view.genes.digest: view.genes for view in views.values()}
    dtype = common_type(map(pa.from_numpy_dtype, {view.facts.dtype for view in views.values()}))
    first = next(iter(lists.values())).names
    if all(genes.names.equals(first) and not genes.meet for genes in lists.values()):
        axis = Axis(first, first, identical=True)
        return JoinedMatrix(name, views, axis, dtype, lists, {}, axis.digest)
    axis, bits = _united({mark: genes.names for mark, genes in lists.items()}, intersection)
    as_spelled = axis.digest
    if len(without_versions(axis.stored).unique()) < len(axis.stored):
        axis, bits = _united({mark: without_versions(genes.names) for mark, genes in lists.items()}, intersection)
        axis = replace(axis, drops_versions=True)
    return JoinedMatrix(name, views, axis, dtype, lists, bits, as_spelled)


def _united(lists: dict[str, pa.Array], intersection: bool) -> tuple[Axis, dict[str, Array]]:
    """Each name is hashed here once, so that no query has to."""
    filled = {mark: names for mark, names in lists.items() if len(names)}
    encoded = pa.chunked_array(filled.values()).dictionary_encode().chunks
    union = encoded[-1].dictionary
    order = pc.sort_indices(union).to_numpy()
    stored = union.take(order)
    column_of = np.argsort(order)
    holders = np.zeros(len(union), np.int64)
    bits = dict.fromkeys(lists, np.packbits(np.zeros(len(union), np.bool_)))
    for mark, codes in zip(filled, encoded, strict=True):
        held = np.zeros(len(union), np.bool_)
        held[column_of[codes.indices.to_numpy()]] = True
        holders += held
        bits[mark] = np.packbits(held)
    return Axis(stored, stored.filter(holders == len(lists)) if intersection else stored, identical=False), bits


def summed(names: Iterable[str], subject: Subject = MATRIX) -> Finding:
    where = f"modality {subject.name!r}" if subject.kind == "modality" else "the matrix"
    cause = f"{where} has several columns named {some(names)}, and each name's are summed"
    return Finding("repeated_genes", cause, "to keep them apart, choose a gene_key with no repeats", subject)


def are_positions(names: pa.Array) -> bool:
    """Entrez ids are numbers too, but run far past the number of genes."""
    if not len(names) or not names[0].as_py().isdecimal():
        return False
    whole = pc.all(pc.match_substring_regex(names, r"^\d{1,18}$")).as_py()
    return whole and pc.max(names.cast(pa.int64())).as_py() <= 2 * len(names)
