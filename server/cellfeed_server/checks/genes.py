"""Whether the selected sources' genes can be joined, and whether each source measured what is streamed."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cellfeed_proto.errors import some
from cellfeed_proto.findings import MATRIX, Finding, is_enough
from cellfeed_proto.native import Array
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.arrow import places, repeated
from cellfeed_server.catalog.features import Genes
from cellfeed_server.checks import gene_keys
from cellfeed_server.dataset.dataset import Dataset
from cellfeed_server.dataset.genes import JoinedMatrix, summed
from cellfeed_server.dataset.members import Member
from cellfeed_server.sources.base import GENES, RNA

_LEAST_OVERLAP = 0.2  # Of the shorter of two lists, to show by itself that they name genes in one way.
_FEW_SHARED, _FEW_SHARED_PART = 20, 0.02
_COMPARED_VARS = 64
_NAMED_FAMILIES = 5
_PROBED_NAMES = 64
_RNA_NAMES = (RNA, GENES.lower(), "gex")
_JOIN_ANYWAY = "or set join = 'union' to join them as they are"


def _join_was_chosen(dataset: Dataset) -> bool:
    return "join" in dataset.config.model_fields_set


def _by_list(members: list[Member], layer: JoinedMatrix) -> dict[str, list[Member]]:
    """By the digest of their genes."""
    holders: dict[str, list[Member]] = {}
    for member in members:
        if member in layer.views:
            holders.setdefault(layer.views[member].genes.digest, []).append(member)
    return holders


def unlike(dataset: Dataset, layer: JoinedMatrix, members: list[Member]) -> Iterator[Finding]:
    holders = _by_list(members, layer)
    if not layer.axis.identical and (
        twice := sorted({name for mark in holders for name in layer.summed.get(mark, ())})
    ):
        yield summed(twice)
    members = [member for group in holders.values() for member in group]
    if _join_was_chosen(dataset) or len(members) < 2:
        return
    yield from _other_features(members, layer)
    numbered = [member for mark in holders if mark in layer.positional for member in holders[mark]]
    if len(numbered) > 1 and not _have_the_same_names(numbered, layer):
        cause = "their genes have only numbers, so they would be joined by position"
        yield from _with_keys(numbered, members, layer, cause)
    elif len(families := _families(layer, list(holders))) > 1:
        groups = [[member for mark in family for member in holders[mark]] for family in families]
        usual = max(groups, key=len)
        for odd in [group for group in groups if group is not usual][:_NAMED_FAMILIES]:
            theirs, others = (some(layer.views[group[0]].genes.names[:2].to_pylist()) for group in (odd, usual))
            cause = f"genes are named like {theirs} there and like {others} in other sources, so they would not meet"
            yield from _with_keys(odd, usual + odd, layer, cause)


def _families(layer: JoinedMatrix, marks: list[str]) -> list[list[str]]:
    """Lists that name genes in one way. Each is compared with the longest of each family."""
    families: list[list[str]] = []
    for mark in sorted(marks, key=lambda mark: -len(layer.lists[mark].names)):
        genes = layer.lists[mark]
        family = next((family for family in families if _are_alike(layer, layer.lists[family[0]], genes)), None)
        if family is not None:
            family.append(mark)
        elif len(genes.names) and len(families) < _COMPARED_VARS:
            families.append([mark])
    return families


def _are_alike(layer: JoinedMatrix, longer: Genes, shorter: Genes) -> bool:
    """A list of symbols may have Ensembl ids for a third of its genes, which have no symbol."""
    shared = int(np.count_nonzero(layer.held_by(longer) & layer.held_by(shorter)))
    if shared < _LEAST_OVERLAP * len(shorter.names) and not _are_other_picks(shared, longer.names, shorter.names):
        return False
    return 2 * shared > len(shorter.names) or _are_ids(longer.names) == _are_ids(shorter.names)


def _are_other_picks(shared: int, longer: pa.Array, shorter: pa.Array) -> bool:
    """Two picks from one genome share few names, but more than two species do, and no more if case is ignored."""
    if shared < max(_FEW_SHARED, _FEW_SHARED_PART * len(shorter)):
        return False
    return pc.is_in(pc.utf8_upper(shorter), pc.utf8_upper(longer)).true_count < 2 * shared


def _are_ids(names: pa.Array) -> bool:
    probe = names.take(np.linspace(0, len(names) - 1, _PROBED_NAMES).astype(np.int64))
    return pc.starts_with(probe, "ENS").true_count > 0.8 * len(probe)


def _have_the_same_names(numbered: list[Member], layer: JoinedMatrix) -> bool:
    """Whether a var column shows that positions mean the same genes in all of them."""
    first, *others = (gene_keys.possible_names(member, layer.views[member]) for member in numbered[:_COMPARED_VARS])
    return any(all(key in other and other[key].equals(names) for other in others) for key, names in first.items())


def _with_keys(odd: list[Member], members: list[Member], layer: JoinedMatrix, cause: str) -> Iterator[Finding]:
    """The finding about the `odd` sources, with the `gene_key` that would join all `members`, if there is one."""
    tables = gene_keys.gene_tables(((member, layer.views[member]) for member in members), _COMPARED_VARS)
    for place, table in enumerate(tables):
        if table.members[0].gene_map is not None:  # It is written for the key in use.
            tables[place] = table._replace(names={table.key: layer.views[table.members[0]].genes.names})
    named = [table for table in tables if table.names]
    changes: dict[str, list[str]] = {}
    for table, choice in zip(named, gene_keys.best_keys(named), strict=True):
        if choice.key != table.key and choice.overlap >= _LEAST_OVERLAP:
            changes.setdefault(choice.key, []).extend(member.id for member in table.members)
    steps = [f"gene_key = {key!r} for {some(ids, 3)}" for key, ids in changes.items()]
    remedy = f"set {' and '.join(steps)}" if steps else "no var column would join them, so rename them with gene_map"
    yield Finding("unlike_genes", cause, f"{remedy}, {_JOIN_ANYWAY}", MATRIX, tuple(member.id for member in odd))


def _other_features(members: list[Member], layer: JoinedMatrix) -> Iterator[Finding]:
    """An antibody may have the name of a gene."""
    kinds = {member.id: _feature_kind(member, layer) for member in members}
    if len(set(kinds.values())) < 2:
        return
    for member in members:
        if kinds[member.id] != RNA and member.spec.modality is None and member.spec.feature_types is None:
            cause = f"its features are {kinds[member.id]!r}, and would be joined to other sources' genes"
            remedy = f"leave it out with a filter on feed_source, or serve it as another dataset, {_JOIN_ANYWAY}"
            yield Finding("unlike_genes", cause, remedy, MATRIX, (member.id,))


def _feature_kind(member: Member, layer: JoinedMatrix) -> str:
    genes = layer.views[member].genes
    typed = (name for name, view in member.modalities.items() if view.genes.digest == genes.digest)
    kind = member.facts.main_modality or next(typed, RNA)
    return RNA if kind.lower() in _RNA_NAMES else kind


def _vouched_for(dataset: Dataset, matrix: JoinedMatrix, mark: str) -> Array:
    """The stored columns that one list has. To choose a join is to say that the other sources' columns are wanted."""
    return (
        np.ones(len(matrix.axis.stored), np.bool_) if _join_was_chosen(dataset) else matrix.held_by(matrix.lists[mark])
    )


def unmeasured(dataset: Dataset, layer: str, members: list[Member], streamed: pa.Array) -> Iterator[Finding]:
    """A gene that a source lacks is served as zero there."""
    matrix = dataset.layer(layer)
    axis = matrix.axis
    cut = axis.cut(streamed)
    if cut is None and axis.identical:
        return
    wanted = np.ones(len(axis.stored), np.bool_) if cut is None else cut >= 0
    lacking, fewest = list[str](), len(streamed)
    for mark, holders in _by_list(members, matrix).items():
        own = int(np.count_nonzero(_vouched_for(dataset, matrix, mark) & wanted))
        if not is_enough(own, len(streamed)):
            lacking += (member.id for member in holders)
            fewest = min(fewest, own)
    if lacking:
        cause = f"layer {layer!r} has as few as {fewest:,} of the {len(streamed):,} genes, and the rest would be zeros"
        remedy = "list the genes that are there in genes=, or do not serve the source, or filter it out by feed_source"
        yield Finding("unmeasured_genes", cause, remedy, MATRIX, tuple(lacking))


def unmeasured_features(dataset: Dataset, asked: pb.Query.Modality, members: list[Member]) -> Iterator[Finding]:
    """A cell has one mark for a whole modality, so a feature that its panel lacks would look measured."""
    matrix = dataset.modality(asked.name)
    axis = matrix.axis
    names = pa.array(list(asked.features), pa.large_string()) if asked.features else axis.names
    holders = _by_list(members, matrix)
    twice = dict.fromkeys(name for mark in holders for name in repeated(matrix.lists[mark].names))
    if twice and (axis.cut(names) is not None or not axis.identical):
        yield summed(twice, matrix.name)
    columns = places(axis.respelled(names), axis.stored)
    for mark, group in holders.items():
        held = np.append(_vouched_for(dataset, matrix, mark), False)[columns]
        if not held.all() and (asked.name.lower() not in _RNA_NAMES or not is_enough(int(held.sum()), len(held))):
            cause = f"modality {asked.name!r} lacks {some(names.filter(~held).to_pylist())}, which would be zeros"
            remedy = "list the features that all have in modalities=, or set join = 'intersection'"
            yield Finding("unmeasured_features", cause, remedy, matrix.name, tuple(member.id for member in group))
