"""Whole-dataset work on request: obs, var, and warming the cache."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from cellfeed_proto.errors import Error
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.dataset import columns, tracks
from cellfeed_server.dataset.dataset import Dataset
from cellfeed_server.dataset.genes import places
from cellfeed_server.dataset.obs import NAME
from cellfeed_server.query.fields import Fields
from cellfeed_server.query.replicas import check_part, falls_to
from cellfeed_server.query.resolved import layer_of
from cellfeed_server.query.selection import Selector, rows_of
from cellfeed_server.work import Work

_PIECE = 1 << 15


def obs(dataset: Dataset, query: pb.Query, work: Work) -> Iterator[pa.Table]:
    """The selected cells in ascending order, with their row numbers as `feed_index`."""
    layer = layer_of(query)
    rows = Selector(dataset, layer, work).select(query.selection).rows()
    names = list(dict.fromkeys(query.obs)) or [NAME, *dataset.obs.names]
    held = {name: dataset.obs.column(name, layer, work) for name in names if name != NAME}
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
    views = {member.views[layer.name].genes.digest: member for member in reversed(layer.holders)}
    members = [member for member in layer.holders if views[member.views[layer.name].genes.digest] is member]
    data = {"feed_gene": layer.axis.names}
    for name in dict.fromkeys(name for member in members for name in member.views[layer.name].var.columns):
        pieces, rows, first = [], np.full(len(layer.axis.names), -1), 0
        for member in members:
            _, frame, genes, _ = member.views[layer.name]
            if name in frame.columns:
                work.advance(0, 0)
                with member.reading():
                    pieces.append(frame.read(name, 0, frame.length))
                found = (
                    np.arange(len(rows))
                    if layer.axis.identical
                    else places(layer.axis.names, layer.axis.spelled(genes))
                )
                stored = found if genes.kept is None else genes.kept[found]
                rows = np.where((rows < 0) & (found >= 0), first + stored, rows)
                first += frame.length
        data[name] = columns.join(name, [*pieces, *([1] if (rows < 0).any() else [])]).decoded(rows)
    yield pa.table(data)


def warm(dataset: Dataset, query: pb.Query, part: pb.StreamRequest.Part, work: Work) -> int:
    """Reads the selection into the cache, and returns the cells whose every field is then there."""
    selector, store = Selector(dataset, layer_of(query), work), dataset.store
    selection = selector.select(query.selection)
    fields = Fields(selector, query, rows_of(selection)).fields
    wanted = list(dict.fromkeys(field.track for field in fields if field.track is not None))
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
    slabs = [rows[start : start + (1 << 20)] for start in range(0, len(rows), 1 << 20)]
    return min(sum(store.cached(track, slab) for slab in slabs) for track in wanted)
