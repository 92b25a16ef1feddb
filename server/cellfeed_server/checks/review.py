"""Every check of a query, in one place. A new check is a function that yields findings, and a line in `CHECKS`."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from cellfeed_proto import limits
from cellfeed_proto.findings import CELLS, Finding, gathered, refuse
from cellfeed_proto.scales import COUNTS, LINEAR, unfit_values
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.checks import columns, copies, genes, values
from cellfeed_server.checks.reach import Reach
from cellfeed_server.dataset.dataset import Dataset
from cellfeed_server.dataset.obs import SOURCE, TOTAL
from cellfeed_server.dataset.options import unused_relabels
from cellfeed_server.query import splits
from cellfeed_server.query.filters import Filter
from cellfeed_server.query.resolved import Resolved, layer_of
from cellfeed_server.query.selection import Selector, rows_of
from cellfeed_server.work import Work


@dataclass(eq=False)
class Review:
    """The findings of one query. Any thread may use it."""

    reach: Reach
    allowed: frozenset[str]
    settled: tuple[Finding, ...] = ()  # Those that no later read can add to.
    scales: tuple[pb.Scale, ...] = ()
    nbytes: int = 0

    def findings(self) -> list[Finding]:
        """Without those that are allowed."""
        return gathered([*self.settled, *self.reach.from_reading()], self.allowed)

    def advice(self) -> list[Finding]:
        """Raises if there is a refusal."""
        found = self.findings()
        refuse(found)
        return found


def allowed_codes(dataset: Dataset, query: pb.Query) -> frozenset[str]:
    return frozenset([*query.allow, *dataset.config.allow])


def review_stream(resolved: Resolved, query: pb.Query, work: Work) -> Review:
    """All but the checks of its tables and numberings is shared by queries that differ only in their seed."""
    dataset = resolved.dataset

    def build() -> Review:
        reach = Reach.of(dataset, query, resolved.served)
        allowed = allowed_codes(dataset, query)
        selector = Selector(dataset, layer_of(query), work)
        found = [*resolved.findings, *_about_filters(reach, selector, query.selection)]
        found += (finding for check in CHECKS for finding in check(reach, work))
        scales = {name: values.scales(dataset, name, reach.members, work) for name in reach.layers}
        for name in reach.layers:
            found += values.mixed(scales[name])
            found += genes.unmeasured(dataset, name, reach.members, resolved.genes.names)
        for asked in query.modalities:
            found += genes.unmeasured_features(dataset, asked, reach.members)
        found += columns.absent(reach)
        found += _about_relabels(reach, work)
        found += columns.misread(reach, selector, query.obs)
        found += _unstable_ids(reach, query.selection.split)
        if "same_cells" not in allowed:
            found += copies.in_selection(selector, resolved.selections)
        return Review(reach, allowed, tuple(found), tuple(scales.get(query.layer, ())))

    shared = dataset.results.get(("review", resolved.seedless), build, work)
    shared.reach.check_tables()
    return replace(shared, settled=(*shared.settled, *_renumbered(dataset, query)))


def review_ahead(dataset: Dataset, query: pb.Query, work: Work) -> None:
    """Reads what the review of a stream would, so that after warming a job reads no source. It refuses nothing."""
    selector = Selector(dataset, layer_of(query), work)
    if "same_cells" not in allowed_codes(dataset, query):
        list(copies.in_selection(selector, [selector.select(query.selection)]))


def review_reading(resolved: Resolved, query: pb.Query) -> Review:
    """For a query that passed its review when it was prepared. It is stopped only for damage that comes to light."""
    dataset = resolved.dataset
    reach = replace(Reach.of(dataset, query, resolved.served), sources_only=True)
    return Review(reach, allowed_codes(dataset, query))


def review_table(dataset: Dataset, request: pb.FetchRequest, work: Work) -> Review:
    """A table shows missing values and copies as they are, so only its filter and what it reads are checked."""
    asked, allowed = request.query, allowed_codes(dataset, request.query)
    if request.table == pb.FetchRequest.VAR:
        holders = dataset.layer(asked.layer or "X").views
        about_var = (
            replace(finding, sources=(member.id,))
            for member in holders
            for finding in member.findings
            if finding.subject and finding.subject.kind == "var"
        )
        return Review(Reach(dataset, [], [], sources_only=True), allowed, tuple(about_var))
    if request.table not in (pb.FetchRequest.OBS, pb.FetchRequest.SAMPLE):
        return Review(Reach(dataset, [], [], sources_only=True), allowed)  # The stream that it is for has its own.
    selector = Selector(dataset, layer_of(asked), work)
    selection = selector.select(asked.selection)
    columns = asked.labels if request.table == pb.FetchRequest.SAMPLE else asked.obs or dataset.obs.names
    query = pb.Query(selection=asked.selection, obs=columns)
    reach = Reach.of(dataset, query, rows_of(selection))
    reach.check_tables()
    found = [*selection.findings, *_renumbered(dataset, asked)]
    found += _about_filters(reach, selector, asked.selection)
    found += _about_relabels(reach, work)
    return Review(reach, allowed, tuple(found))


def _renumbered(dataset: Dataset, query: pb.Query) -> Iterator[Finding]:
    limits.within("the number of numberings", len(query.numberings), limits.FIELDS)
    lists_rows = query.selection.HasField("rows") or query.order.HasField("listed")
    if lists_rows and not all(map(dataset.keeps, query.numberings)):
        cause = "its sources have changed since this program was given row numbers, so those may name other cells now"
        remedy = 'pass sources=state["sources"], from the state_dict() of the RemoteDataset that gave them'
        yield Finding("renumbered_rows", cause, remedy, CELLS)


def _about_relabels(reach: Reach, work: Work) -> Iterator[Finding]:
    filtered = (name for test in reach.filters for name in test.columns)
    return unused_relabels(reach.dataset, {*reach.columns, *filtered}, work)


def _reads_values(test: Filter) -> bool:
    return bool(test.shares) or TOTAL in test.columns


def _about_filters(reach: Reach, selector: Selector, selection: pb.Selection) -> Iterator[Finding]:
    """Values that a filter is computed from decide which cells pass, in every source that its other terms leave."""
    for test in reach.filters:
        if selector.layer is not None and _reads_values(test):
            others = " and ".join(f"({term.text})" for term in test.and_terms() if not _reads_values(term))
            left = selector.select(pb.Selection(where=others, sources=selection.sources))
            members = [reach.dataset.members[number] for number in left.whole.sources]
            scales = values.scales(reach.dataset, selector.layer, members, selector.work)
            if TOTAL in test.columns:
                yield from unfit_values(scales, f"a filter on {TOTAL}", (COUNTS,))
            else:
                yield from unfit_values(scales, "share(...)", LINEAR)


def _unstable_ids(reach: Reach, split: pb.Split) -> Iterator[Finding]:
    if {SOURCE, splits.CELL}.intersection(split.by):
        grown = tuple(member.id for member in reach.members if member.id_grew)
        if grown:
            cause = "the split rests on these ids, which grew to tell sources of one name apart, and may grow again"
            yield Finding(
                "unstable_ids",
                cause,
                "give one PATH that holds all sources, with ids = 'path'; or give each an id",
                sources=grown,
            )


def _unlike_genes(reach: Reach, work: Work) -> Iterator[Finding]:
    for name in reach.layers:
        yield from genes.unlike(reach.dataset, reach.dataset.layer(name), reach.members)


def _mixed_modalities(reach: Reach, work: Work) -> Iterator[Finding]:
    for name in reach.modalities:
        yield from values.mixed_in_modality(name, reach.members)


# Those that need only what a query touches. `describe` makes them too.
CHECKS: list[Callable[[Reach, Work], Iterable[Finding]]] = [
    _unlike_genes,
    _mixed_modalities,
    columns.census_duplicates,
]
