"""A query, resolved against a dataset: all that a stream needs, and its replicas' parts."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from cellfeed_proto import frames, limits
from cellfeed_proto.channel import PROTOCOL
from cellfeed_proto.errors import Error
from cellfeed_proto.findings import Finding
from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.catalog.freshness import MANY_SOURCES
from cellfeed_server.dataset.dataset import Dataset
from cellfeed_server.lazy import cached_property
from cellfeed_server.plan import Links, Plan
from cellfeed_server.query.fields import Field, Fields, choose_fields
from cellfeed_server.query.genes import GeneChoice, choose_genes
from cellfeed_server.query.neighbors import Graph, neighbor_graph
from cellfeed_server.query.orders import plan_order
from cellfeed_server.query.reads import Reads
from cellfeed_server.query.selection import Selection, Selector, rows_of
from cellfeed_server.store.track import RowSizes, Track
from cellfeed_server.work import Work

_STRIPE_PAGES = 16
_STRIPE_ROWS = 16_384


@contextmanager
def about(dataset: Dataset) -> Iterator[None]:
    """Makes errors name the dataset."""
    try:
        yield
    except Error as error:
        raise type(error)(f"dataset {dataset.name!r}: {error}") from None


def layer_of(query: pb.Query) -> str | None:
    return query.layer if query.HasField("layer") else None


def get_ready(dataset: Dataset) -> None:
    """Does for many sources what nearly every query needs, so that the first job does not wait for it."""
    if len(dataset.members) >= MANY_SOURCES and "X" in dataset.layers:
        track = dataset.matrix_track(dataset.layers["X"])
        dataset.members_with_findings()
        _ = dataset.source_marks, dataset.numbering
        if dataset.store.disk is not None:
            dataset.store.disk.files(track)
        with suppress(Error):  # The query that meets it gets it.
            choose_genes(dataset, pb.Query(), "X", Work())


@dataclass(frozen=True, eq=False)
class Resolved:
    dataset: Dataset
    seedless: str  # Equal for queries that differ only in their seed.
    identity: str
    plan: Plan
    selections: list[Selection]  # The query's own, and then those that its companions come from.
    companions: list[str]  # Their kinds.
    graph: Graph | None
    genes: GeneChoice
    fields: list[Field]
    tracks: list[Track]
    sizes: dict[Track, RowSizes]
    reads: Reads
    findings: list[Finding]
    digests: dict[str, str]
    schema: pa.Schema
    about: bytes  # A `Prepared`, with what does not depend on the caches.
    uses: object  # A shared result is kept for as long as something refers to it.

    @property
    def selection(self) -> Selection:
        return self.selections[0]

    @property
    def cells_a_position(self) -> float:
        """With companions, on average."""
        return 1 + (frames.CONTROLS in self.companions) + (0 if self.graph is None else self.graph.mean_degree)

    def links(self, planned: Array) -> list[Links]:
        """For each kind of companion, those of some cells as the plan gives them."""
        count = planned.shape[1]
        found = [Links(np.arange(count + 1), controls, np.ones(count, np.float32)) for controls in planned[1:]]
        return found if self.graph is None else [*found, self.graph.of(planned[0])]

    @property
    def served(self) -> list[Array] | None:
        """Lists of ascending rows that cover all that it may give, or None for every cell."""
        return rows_of(*self.selections)

    @cached_property
    def verbatim(self) -> set[Track]:
        """The tracks whose records go into a frame once, and are not looked at."""
        readers = Counter(field.track for field in self.fields if not field.is_total)
        return {
            field.track for field in self.fields if field.track and field.passes_through and readers[field.track] == 1
        }

    @property
    def summed(self) -> set[Track | None]:
        return {field.track for field in self.fields if field.is_total}

    @property
    def nbytes(self) -> int:
        return sum(field.nbytes for field in self.fields) + len(self.about)

    @property
    def row_bytes(self) -> float:
        """What one position takes in memory, roughly."""
        cached = sum(sizes.row_bytes for sizes in self.sizes.values())
        return (16 + cached + sum(field.row_bytes for field in self.fields)) * self.cells_a_position

    def prepared(self, replicas: int) -> pb.Prepared:
        prepared = pb.Prepared.FromString(self.about + self.genes.prepared)
        prepared.source_marks = self.dataset.source_marks
        prepared.numbering = self.dataset.numbering
        prepared.read_factor, advice = self.reads.predict(self.row_bytes, max(replicas, 1))
        prepared.findings.extend(finding.message() for finding in advice)
        return prepared


def resolve(dataset: Dataset, query: pb.Query, work: Work) -> Resolved:
    """Queries that differ only in their seed share all the work. The dataset's name is filled in, in `query` too."""
    dataset.check()
    # In place, since a query may be hundreds of MB.
    seed = query.seed
    numberings = list(query.numberings)
    query.dataset = dataset.name
    query.ClearField("seed")
    query.ClearField("numberings")
    seedless = digest(query.SerializeToString(deterministic=True))
    query.seed = seed
    query.numberings.extend(numberings)
    shared = dataset.results.get(("query", seedless), lambda: _resolve(dataset, query, seedless, work), work)
    return replace(shared, plan=shared.plan.with_seed(seed), identity=digest(seedless, str(seed)), uses=shared)


def _resolve(dataset: Dataset, query: pb.Query, seedless: str, work: Work) -> Resolved:
    """With seed 0."""
    layer = dataset.layer(query.layer) if query.HasField("layer") else None
    selector = Selector(dataset, layer_of(query), work)
    selection = selector.select(query.selection)
    planned = plan_order(selector, query, selection)
    selections = [selection] if planned.controls is None else [selection, planned.controls]
    graph = neighbor_graph(selector, query, selection) if query.HasField("neighbors") else None
    if graph is not None and graph.candidates is not selection:
        selections.append(graph.candidates)
    chosen = choose_fields(selector, query, rows_of(*selections))
    for subset in chosen.subsets if len(selection) else ():
        subset.measure(dataset.store, int(planned.plan.rows(0, 0, 1)[0, 0]))
    findings = [finding for one in selections for finding in one.findings] + chosen.findings
    if planned.grouping is not None:
        findings += planned.grouping.findings
    if graph is not None:
        findings += graph.findings
    digests = {
        "data": dataset.fingerprint,
        "selection": selection.digest(keep_order=query.order.HasField("sequential")),
        "sampling": planned.sampling,
        "fields": chosen.digest() if graph is None else digest(chosen.digest(), graph.digest),
    }
    about = pb.Prepared(
        dataset=dataset.name,
        protocol=PROTOCOL,
        dataset_cells=dataset.n_cells,
        selected_cells=planned.n_cells,
        epoch_length=planned.plan.length,
        shuffle=planned.chosen,
        row_entries=0 if layer is None else _row_entries(dataset.matrix_track(layer), chosen),
        fields=[field.about for field in chosen.fields],
        paging=chosen.tracks[0].paging if chosen.tracks else "",
        digests=digests,
    )
    return Resolved(
        dataset=dataset,
        seedless=seedless,
        identity=seedless,
        plan=planned.plan,
        selections=selections,
        companions=frames.companions_of(query),
        graph=graph,
        genes=chosen.genes,
        fields=chosen.fields,
        tracks=chosen.tracks,
        sizes={track: RowSizes(track) for track in chosen.tracks},
        reads=Reads(dataset.store, planned.plan, chosen.tracks, rows_of(*selections)),
        findings=findings,
        digests=digests,
        schema=frames.schema(list(about.fields), frames.companions_of(query)),
        about=about.SerializeToString(),
        uses=planned,
    )


def _row_entries(whole: Track, chosen: Fields) -> float:
    """A cached subset has its share of the whole rows' bytes."""
    share = chosen.tracks[0].total_bytes / max(whole.total_bytes, 1)
    return min(whole.row_entries * min(share, 1), len(chosen.genes.names))


def check_part(part: pb.StreamRequest.Part) -> None:
    limits.within("the number of replicas", part.count, limits.REPLICAS)
    if part.index >= max(part.count, 1):
        raise Error(f"part {part.index} of {part.count} does not exist; count parts from 0")


def falls_to(part: pb.StreamRequest.Part, tracks: Sequence[Track], n_cells: int, rows: Array) -> Array:
    """A mask over `rows`. Replicas take turns in stripes of several pages, so few chunks lie between two of them."""
    if tracks and not part.by_row:
        units, total, stripe = tracks[0].pages_of(rows), tracks[0].n_pages, _STRIPE_PAGES
    else:
        units, total, stripe = rows.astype("int64"), n_cells, _STRIPE_ROWS
    stripes = part.count * max(1, total // (stripe * part.count))
    return units * stripes // total % part.count == part.index
