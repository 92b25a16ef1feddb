"""Whole-dataset work on request: obs, var, finding cells by name, and warming the cache."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cellfeed_proto import limits
from cellfeed_proto.errors import Error
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.arrow import places
from cellfeed_server.catalog.record import View
from cellfeed_server.dataset import columns, tracks
from cellfeed_server.dataset.dataset import Dataset
from cellfeed_server.dataset.members import Member
from cellfeed_server.dataset.obs import NAME
from cellfeed_server.query.fields import choose_fields
from cellfeed_server.query.resolved import check_part, falls_to, layer_of
from cellfeed_server.query.selection import Selector, rows_of
from cellfeed_server.work import Work, slabs

_PIECE = 1 << 15
_LEAST_NAMES_AT_ONCE = 1 << 18


def obs(dataset: Dataset, query: pb.Query, work: Work) -> Iterator[pa.Table]:
    """The selected cells in ascending order, with their row numbers as `feed_index`."""
    layer = layer_of(query)
    rows = Selector(dataset, layer, work).select(query.selection).rows()
    names = list(dict.fromkeys(query.obs)) or [NAME, *dataset.obs.names]
    held = {name: dataset.column(name, layer, work) for name in names if name != NAME}
    pieces: Iterator[tuple[int, pa.Array | None]] = ((_PIECE, None) for _ in range(0, len(rows), _PIECE))
    if NAME in names:
        texts = map(tracks.texts_of, dataset.store.scan(dataset.text_track(NAME), rows, work.stop))
        pieces = ((len(text), text) for text in texts)
    done = 0
    for size, text in pieces:
        part = rows[done : done + size]
        data = {name: text if name == NAME else held[name].decoded(part) for name in names}
        work.advance(done := done + len(part), len(rows))
        yield pa.table({"feed_index": part.astype(np.int64), **data})


def var(dataset: Dataset, query: pb.Query, work: Work) -> Iterator[pa.Table]:
    """A row for each gene, named in `feed_gene`. Its values come from the first source that has the gene."""
    layer = dataset.layer(layer_of(query) or "X")
    axis = layer.axis
    holders: dict[str, tuple[Member, View]] = {}  # The first of each list of genes.
    for member, view in layer.views.items():
        holders.setdefault(view.genes.digest, (member, view))
    data = {"feed_gene": axis.names}
    for name in dict.fromkeys(name for _, view in holders.values() for name in view.var_columns):
        pieces: list[columns.Piece] = []
        rows = np.full(len(axis.names), -1)
        first = 0
        for member, view in holders.values():
            if name in view.var_columns:
                work.advance(0, 0)
                with member.reading():
                    pieces.append(view.var.read(name, 0, view.facts.n_columns))
                found = np.arange(len(rows)) if axis.identical else places(axis.names, axis.spelled(view.genes))
                stored = found if view.genes.kept is None else view.genes.kept[found]
                rows = np.where((rows < 0) & (found >= 0), first + stored, rows)
                first += view.facts.n_columns
        if (rows < 0).any():
            pieces.append(1)  # A missing value, at the place -1.
        data[name] = columns.join(name, pieces).decoded(rows)
    yield pa.table(data)


def warm(dataset: Dataset, query: pb.Query, part: pb.StreamRequest.Part, work: Work) -> int:
    """Reads the selection into the cache, and returns the cells whose every field is then there."""
    selector, store = Selector(dataset, layer_of(query), work), dataset.store
    selection = selector.select(query.selection)
    wanted = choose_fields(selector, query, rows_of(selection)).tracks
    if not wanted:
        raise Error("nothing that was asked for is cached; name a layer")
    check_part(part)
    dataset.check()
    rows, done = selection.rows(), 0
    rows = rows[falls_to(part, wanted, dataset.n_cells, rows)] if part.count > 1 else rows
    work.advance(0, len(rows))
    for track in wanted:
        with store.using(track):
            for records in store.scan(track, rows, work.stop):
                work.advance((done := done + len(records.offsets) - 1) // len(wanted), len(rows))
            store.save(track, track.pages_holding(rows), work.stop)
    return min(sum(store.cached(track, rows[slab]) for slab in slabs(len(rows))) for track in wanted)


def named_cells(dataset: Dataset, request: pb.FetchRequest, work: Work) -> Iterator[pa.Table]:
    limits.within("the number of names", len(request.names), limits.NAMES, "select with where= or obs_file")
    wanted = pa.chunked_array([request.names[slab] for slab in slabs(len(request.names))], pa.large_string())
    selection = Selector(dataset, layer_of(request.query), work).select(request.query.selection)
    texts = map(tracks.texts_of, dataset.store.scan(dataset.text_track(NAME), selection.sorted, work.stop))
    done = 0
    # Each search hashes all that is wanted, so it takes at least as many names.
    for names in _gathered(texts, max(len(wanted), _LEAST_NAMES_AT_ONCE)):
        hits = np.flatnonzero(pc.is_in(names, wanted).to_numpy(zero_copy_only=False))
        rows = done + hits if selection.sorted is None else selection.sorted[done + hits].astype(np.int64)
        work.advance(done := done + len(names), len(selection))
        yield pa.table({"feed_index": rows, NAME: names.take(hits)})


def _gathered(pieces: Iterator[pa.Array], least: int) -> Iterator[pa.Array]:
    held: list[pa.Array] = []
    for piece in pieces:
        held.append(piece)
        if sum(map(len, held)) >= least:
            yield pa.concat_arrays(held)
            held.clear()
    if held:
        yield pa.concat_arrays(held)
