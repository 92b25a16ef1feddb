"""What a model could silently suffer from. Every warning that a trainer gets about its data is chosen here.

A query is warned only of what it touches: the sources of its cells, and the layers, columns and arrays that it uses.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from cellfeed_proto.errors import some
from cellfeed_proto.findings import CELLS, MATRIX, Subject
from cellfeed_proto.native import Array
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.dataset.dataset import Dataset
from cellfeed_server.dataset.members import Member
from cellfeed_server.dataset.obs import SOURCE
from cellfeed_server.dataset.same_cells import pairs_with_the_same_cells
from cellfeed_server.dataset.work import Work
from cellfeed_server.query.filters import Filter

_LOW_OVERLAP = 0.5
_LARGEST_LOG = 20  # Even log2 of a million stays below it, and few samples of counts do.


@dataclass(frozen=True)
class Reach:
    """What a query touches."""

    rows: list[Array] | None  # Each list ascends. None for every cell.
    members: list[Member]  # The sources of those rows.
    layers: list[str]
    obsm: list[str]
    columns: list[str]  # Those read for the rows.
    filters: list[Filter]  # Their columns are read in every source.
    rests_on_ids: bool = False
    modalities: tuple[str, ...] = ()

    @classmethod
    def of(cls, dataset: Dataset, query: pb.Query, rows: list[Array] | None) -> "Reach":
        order, split = query.order, query.selection.split
        filters = [Filter(text) for text in (query.selection.where, order.grouped.controls.where) if text.strip()]
        columns = [*query.obs, *query.labels, *query.text, *order.weighted.by, *order.grouped.by]
        columns += [
            *order.grouped.controls.match,
            *filter(None, (order.weighted.column, order.buckets.by, split.by)),
            *split.also_by,
        ]
        layers = [query.layer, *query.layers] if query.HasField("layer") else []
        rests_on_ids = query.selection.HasField("split") and (
            split.by == "feed_cell" or SOURCE in (split.by, *split.also_by)
        )
        members, modalities = dataset.members_with(rows), tuple(modality.name for modality in query.modalities)
        return cls(rows, members, layers, list(query.obsm), columns, filters, rests_on_ids, modalities)


def warnings_for(dataset: Dataset, reach: Reach, work: Work) -> list[str]:
    found = noted(dataset, reach)
    for layer in reach.layers:
        found += about_layer(dataset, layer, reach.members)
    found += [*_absent_columns(dataset, reach), *about_same_cells(dataset, reach.members, work)]
    if reach.rests_on_ids and (grown := [member.id for member in reach.members if member.id in dataset.ids_that_grew]):
        found.append(
            f"this split rests on the ids {some(grown, 3)}, which grew to tell sources of one name apart, so cells "
            "change parts as such sources come and go; serve with ids = 'path', or give each source an id"
        )
    return list(dict.fromkeys(found))


def noted(dataset: Dataset, reach: Reach) -> list[str]:
    """The findings that the query touches. Sources that have the same note share one warning."""
    filtered = {Subject("column", name) for one in reach.filters for name in one.columns}
    asked = {CELLS, *filtered, *(Subject("column", name) for name in reach.columns)}
    asked |= {Subject("obsm", name) for name in reach.obsm}
    asked |= {Subject("modality", name) for name in reach.modalities}
    selected, holders = set(reach.members), dict[str, list[str]]()
    for member in dataset.members_with_findings():
        touched = asked | _matrix_subjects(member, reach.layers) if member in selected else filtered
        for note in member.source.findings:
            if member.as_served(note.subject) in touched:
                holders.setdefault(str(note), []).append(member.id)
    own = [str(note) for note in dataset.findings if note.subject in asked]
    return own + [f"{some(dict.fromkeys(ids), 3)}: {text}" for text, ids in holders.items()]


def about_var(dataset: Dataset, layer: str) -> list[str]:
    findings = ((member.id, note) for member in dataset.layers[layer].holders for note in member.source.findings)
    return [f"{source!r}: {note!s}" for source, note in findings if note.subject and note.subject.kind == "var"]


def _matrix_subjects(member: Member, layers: list[str]) -> set[Subject]:
    """A served layer stands for every name that its matrix is stored under."""
    matrices = [member.views[name].matrix for name in layers if name in member.views]
    stored = {Subject("layer", name) for name, layer in member.source.layers.items() if layer.matrix in matrices}
    return stored | {MATRIX, Subject("var", member.spec.gene_key or "_index")} if layers else set()


def about_layer(dataset: Dataset, layer: str, members: list[Member]) -> Iterator[str]:
    """What is wrong with joining these sources' matrices."""
    axis, views = dataset.layers[layer].axis, {m.id: m.views[layer] for m in members if layer in m.views}
    counts, others = (
        [source for source, view in views.items() if view.sample.counts is kind] for kind in (True, False)
    )
    if counts and others:
        yield (
            f"layer {layer!r} mixes counts ({some(counts, 3)}) with normalised values ({some(others, 3)}); "
            "point each source at its counts with the option layer"
        )
    if len(numbered := [source for source, view in views.items() if view.genes.digest in axis.positional]) > 1:
        yield (
            f"in layer {layer!r}, the genes of {some(numbered, 3)} have only numbers, so they are joined by position; "
            "unless all list the same genes in the same order, name them with gene_key"
        )
    if not axis.identical:
        lists = {view.genes.digest for view in views.values()}
        low = [source for source, view in views.items() if axis.overlap(view.genes) < _LOW_OVERLAP]
        if low and len(lists) > 1:
            yield (
                f"in layer {layer!r}, {some(low, 3)} have few genes in common with the other sources; "
                "if they name genes differently, set gene_key for each"
            )
        if twice := sorted({name for mark in lists for name in axis.summed.get(mark, ())}):
            yield f"layer {layer!r} has several columns named {some(twice)}; each name's are summed"


def _absent_columns(dataset: Dataset, reach: Reach) -> Iterator[str]:
    """A filter that names the sources, or tests for None, has seen to the cells that lack its columns."""
    unguarded = (one.columns.keys() - one.asks_for_missing for one in reach.filters if SOURCE not in one.columns)
    everywhere = sorted(set().union(*unguarded))
    for name in dict.fromkeys([*everywhere, *reach.columns]):
        members, rows = (dataset.members, None) if name in everywhere else (reach.members, reach.rows)
        if name in dataset.obs.annotations:
            if unlisted := dataset.obs.annotations[name].unlisted(rows):
                yield f"{dataset.obs.annotations[name].name}: {unlisted:,} cells have no row, and count as missing"
        elif name in dataset.obs.names:
            yield from _about_absent_column(name, members)


def _about_absent_column(name: str, members: list[Member]) -> Iterator[str]:
    if lacking := [member.id for member in members if member.n_cells and name not in member.source.obs.columns]:
        yield f"column {name!r} is missing in {some(lacking, 3)}; those cells count as missing"


def about_same_cells(dataset: Dataset, members: list[Member], work: Work) -> Iterator[str]:
    if len(members) > 1:
        ids = {member.id for member in members}
        if pairs := [pair for pair in pairs_with_the_same_cells(dataset, work) if ids.issuperset(pair)]:
            more = f", as do {len(pairs) - 1:,} more pairs of sources" * (len(pairs) > 1)
            yield (
                f"{pairs[0][0]!r} and {pairs[0][1]!r} hold the same cells{more}, so those come twice and can fall on "
                "both sides of a split; serve only one of them"
            )


def judge_values(members: list[Member], layer: str, prepared: pb.Prepared) -> None:
    """Tells the client which sources do not suit steps that are meant for counts."""
    for member in (member for member in members if layer in member.views):
        sample = member.views[layer].sample
        kind = "signed" if sample.least < 0 else "logs" if sample.counts is False and sample.most < _LARGEST_LOG else ""
        prepared.scales.add(layer=layer, kind=kind or "counts", sources=[member.id])
