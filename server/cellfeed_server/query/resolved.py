"""A query, resolved against a dataset: all that a stream needs."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from cellfeed_proto import frames
from cellfeed_proto.errors import Error
from cellfeed_proto.keyed import digest
from cellfeed_proto.report import size_text
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.dataset.dataset import Dataset, Work
from cellfeed_server.query import cautions
from cellfeed_server.query.fields import Fields, as_stored
from cellfeed_server.query.orders import Planner, span_size
from cellfeed_server.query.selection import select
from cellfeed_server.store.hold import WINDOW_SHARE

_WARN_AT_FACTOR = 2.0


@contextmanager
def about(dataset: Dataset) -> Iterator[None]:
    """Makes errors name the dataset."""
    try:
        yield
    except Error as error:
        raise type(error)(f"dataset {dataset.name!r}: {error}") from None


def layer_of(query: pb.Query) -> str | None:
    return query.layer if query.HasField("layer") else None


def resolve(dataset: Dataset, query: pb.Query, work: Work) -> "Resolved":
    dataset.check()
    identity = digest(query.SerializeToString(deterministic=True))
    return dataset.memo.get(("query", identity), lambda: Resolved(dataset, query, identity, work))


class Resolved:
    def __init__(self, dataset: Dataset, query: pb.Query, identity: str, work: Work) -> None:
        self.dataset, self.identity, layer = dataset, identity, layer_of(query)
        if layer is not None:
            dataset.layer(layer)
        self.selection = select(dataset, query.selection, layer, work)
        planner = Planner(dataset, query, layer, self.selection, work)
        planned = planner.plan()
        self.plan, self.paired = planned.plan, planned.controls is not None
        served = self.selection.sorted
        if served is not None and planned.controls is not None:
            served = np.concatenate((served, planned.controls))
        fields = Fields(dataset, query, layer, served, work)
        self.fields = fields.fields
        self.tracks = list(dict.fromkeys(field.track for field in self.fields if field.track is not None))
        # The tracks whose records go into a frame once, and are not looked at.
        self.verbatim = {t for t in self.tracks if [f.fill for f in self.fields if f.track is t] == [as_stored]}
        self.schema = frames.schema([field.about for field in self.fields], self.paired)
        self.cut = bool(query.genes)

        self._reach, self.notes_found = cautions.Reach.of(dataset, query, served), dataset.notes_found
        about_data = cautions.warnings_for(dataset, self._reach, work)
        prepared = pb.Prepared(
            dataset=dataset.name,
            dataset_cells=dataset.n_cells,
            selected_cells=planned.n_cells,
            epoch_length=self.plan.length,
            genes=fields.genes.to_pylist(),
            fields=[field.about for field in self.fields],
            paging=self.tracks[0].paging if self.tracks else "",
            warnings=dict.fromkeys([*self.selection.warnings, *planner.warnings, *fields.warnings, *about_data]),
        )
        if layer is not None:
            cautions.judge_values(self._reach.members, layer, prepared)
        fields.measured(prepared)
        self.digests = {
            "data": dataset.fingerprint,
            "selection": self.selection.digest(keep_order=query.order.HasField("sequential")),
            "sampling": planned.sampling,
            "fields": fields.digest(),
        }
        prepared.digests.update(self.digests)
        self._prepared = prepared.SerializeToString()
        held = self.selection.nbytes + planned.nbytes + sum(field.nbytes for field in self.fields)
        self.nbytes = held + len(self._prepared)

    @property
    def row_bytes(self) -> float:
        """What one position takes in memory, roughly."""
        cached = sum(track.total_bytes / max(track.n_rows, 1) for track in self.tracks)
        return (16 + cached + sum(field.row_bytes for field in self.fields)) * (1 + self.paired)

    def late_warnings(self) -> list[str]:
        """Those that may have come up since the query was resolved, as its sources were read."""
        return cautions.noted(self.dataset, self._reach) if self.dataset.notes_found > self.notes_found else []

    def prepared(self, replicas: int) -> pb.Prepared:
        prepared = pb.Prepared.FromString(self._prepared)
        prepared.warnings.extend([late for late in self.late_warnings() if late not in prepared.warnings])
        prepared.read_factor, needed = self._read_factor(max(replicas, 1))
        if prepared.read_factor >= _WARN_AT_FACTOR:
            chunk = max(round(segment.chunk_rows) for segment in self.tracks[0].segments)
            prepared.warnings.append(
                f"each epoch will read the source about {prepared.read_factor:.1f} times over: its chunks hold up to "
                f"{chunk:,} rows and the server cannot cache its {size_text(needed)}. Give the server more --memory "
                f"or a --cache-dir, or use Shuffle(block_size={1 << chunk.bit_length()}) with a window that fits"
            )
        return prepared

    def _read_factor(self, replicas: int) -> tuple[float, int]:
        """Source bytes read in a first epoch over those of one pass, and the cache size that would make it 1."""
        if not self.tracks:
            return 1.0, 0
        track, store, rows = self.tracks[0], self.dataset.store, self.selection.sorted
        pages = (
            np.arange(track.n_pages)
            if rows is None
            else np.flatnonzero(np.diff(np.searchsorted(rows, track.page_starts)))
        )
        needed, room = int(track.page_bytes(pages).sum()) // replicas, store.memory.limit * 0.95
        disk = store.disk.limit if store.disk is not None and not store.disk.paused else 0
        if needed <= max(room, disk):
            return 1.0, needed
        size, row_bytes = min(span_size(self.plan), self.plan.length), self.row_bytes / replicas
        while size > 1 and size * row_bytes * (1 - disk / needed) > WINDOW_SHARE * store.memory.limit:
            size = (size + 1) // 2
        cached = max(room - 2 * size * row_bytes, disk, 0) / needed
        starts = range(0, self.plan.length, size)[: max(1, (1 << 17) // size)]
        spans = [self.plan.rows(0, start, min(start + size, self.plan.length)) for start in starts[:64]]
        touched = sum(track.chunk_rows_touched(np.unique(span)) for span in spans)
        one_pass = track.n_rows if rows is None else track.chunk_rows_touched(rows)
        factor = touched * self.plan.length / sum(span.shape[1] for span in spans) / one_pass
        return cached + (1 - cached) * factor, needed
