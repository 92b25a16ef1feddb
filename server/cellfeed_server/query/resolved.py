"""A query, resolved against a dataset: all that a stream needs."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from cellfeed_proto import frames
from cellfeed_proto.channel import PROTOCOL
from cellfeed_proto.errors import Error
from cellfeed_proto.keyed import digest
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.dataset.dataset import Dataset
from cellfeed_server.dataset.freshness import MANY_SOURCES
from cellfeed_server.query.fields import Field, Fields, as_stored, totals
from cellfeed_server.query.gene_choice import choose_genes
from cellfeed_server.query.orders import plan_order
from cellfeed_server.query.read_factor import predict_reads
from cellfeed_server.query.selection import Selector, rows_of
from cellfeed_server.store.track import Track
from cellfeed_server.work import Work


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
        track = dataset.matrix_track("X")
        dataset.members_with_findings()
        _ = dataset.source_marks
        if dataset.store.disk is not None:
            dataset.store.disk.files(track)
        with suppress(Error):  # The query that meets it gets it.
            choose_genes(dataset, pb.Query(), "X", Work())


def resolve(dataset: Dataset, query: pb.Query, work: Work) -> "Resolved":
    """Queries that differ only in their seed share all the work. The dataset's name is filled in, in `query` too."""
    dataset.check()
    query.dataset, seed, query.seed = dataset.name, query.seed, 0  # In place, since a query may be hundreds of MB.
    seedless = digest(query.SerializeToString(deterministic=True))
    query.seed = seed
    shared = dataset.results.get(("query", seedless), lambda: Resolved(dataset, query, seedless, work), work)
    return shared.with_seed(seed)


def _row_entries(whole: Track, matrix: Field, n_genes: int) -> float:
    """A cached subset has its share of the whole rows' bytes."""
    share = 1 if matrix.track is None or matrix.track is whole else matrix.track.total_bytes / max(whole.total_bytes, 1)
    return min(whole.row_entries * min(share, 1), n_genes)


class Resolved:
    """It is made without the query's seed, which `with_seed` adds."""

    def __init__(self, dataset: Dataset, query: pb.Query, identity: str, work: Work) -> None:
        self.dataset, layer = dataset, layer_of(query)
        self.identity = self.seedless = identity
        if layer is not None:
            dataset.layer(layer)
        selector = Selector(dataset, layer, work)
        self.selection = selector.select(query.selection)
        planned = plan_order(selector, query, self.selection)
        self.plan, self.paired = planned.plan, planned.controls is not None
        self.selections = [self.selection] if planned.controls is None else [self.selection, planned.controls]
        self.served = rows_of(*self.selections)
        fields = Fields(selector, query, self.served)
        self.genes = fields.genes
        self._uses: object = planned  # A shared result is kept for as long as something refers to it.
        self.fields = fields.fields
        self.tracks = list(dict.fromkeys(field.track for field in self.fields if field.track is not None))
        # The tracks whose records go into a frame once, and are not looked at.
        readers = [field for field in self.fields if field.fill is not totals]
        self.verbatim = {t for t in self.tracks if [f.fill for f in readers if f.track is t] == [as_stored]}
        self.summed = {field.track for field in self.fields if field.fill is totals}
        self.schema = frames.schema([field.about for field in self.fields], self.paired)
        for subset in fields.subsets.values() if len(self.selection) else ():
            subset.measure(int(self.plan.rows(0, 0, 1)[0, 0]))

        self.findings = [finding for selection in self.selections for finding in selection.findings]
        self.findings += fields.findings
        if planned.grouping is not None:
            self.findings += planned.grouping.findings
        prepared = pb.Prepared(
            dataset=dataset.name,
            protocol=PROTOCOL,
            dataset_cells=dataset.n_cells,
            selected_cells=planned.n_cells,
            epoch_length=self.plan.length,
            shuffle=planned.chosen,
            row_entries=0
            if layer is None
            else _row_entries(dataset.matrix_track(layer), self.fields[0], len(fields.genes.names)),
            fields=[field.about for field in self.fields],
            paging=self.tracks[0].paging if self.tracks else "",
        )
        self.digests = {
            "data": dataset.fingerprint,
            "selection": self.selection.digest(keep_order=query.order.HasField("sequential")),
            "sampling": planned.sampling,
            "fields": fields.digest(),
        }
        prepared.digests.update(self.digests)
        self._prepared = prepared.SerializeToString()
        self.nbytes = sum(field.nbytes for field in self.fields) + len(self._prepared)

    def with_seed(self, seed: int) -> "Resolved":
        seeded = copy.copy(self)
        seeded.plan, seeded.identity, seeded._uses = self.plan.with_seed(seed), digest(self.identity, str(seed)), self
        return seeded

    @property
    def row_bytes(self) -> float:
        """What one position takes in memory, roughly."""
        cached = sum(track.total_bytes / max(track.n_rows, 1) for track in self.tracks)
        return (16 + cached + sum(field.row_bytes for field in self.fields)) * (1 + self.paired)

    def prepared(self, replicas: int) -> pb.Prepared:
        prepared = pb.Prepared.FromString(self._prepared)
        prepared.MergeFromString(self.genes.prepared)
        prepared.source_marks = self.dataset.source_marks
        prepared.numbering = self.dataset.numbering
        prepared.read_factor, advice = predict_reads(
            self.dataset.store, self.tracks, self.plan, self.selection.sorted, self.row_bytes, max(replicas, 1)
        )
        prepared.findings.extend(finding.message() for finding in advice)
        return prepared
