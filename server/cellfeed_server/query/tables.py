"""Whole-dataset work on request: obs, var, label counts, samples, finding cells by name, and warming the cache."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cellfeed_proto import limits
from cellfeed_proto.errors import Error
from cellfeed_proto.native import Array
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.arrow import as_text, places
from cellfeed_server.builds import BUILDS
from cellfeed_server.catalog.record import View
from cellfeed_server.dataset import columns, tracks
from cellfeed_server.dataset.columns import JoinedColumn
from cellfeed_server.dataset.dataset import Dataset
from cellfeed_server.dataset.members import Member
from cellfeed_server.dataset.obs import NAME
from cellfeed_server.plan.groups import Groups
from cellfeed_server.query.fields import choose_fields
from cellfeed_server.query.groups import group, number_classes
from cellfeed_server.query.resolved import check_part, falls_to, layer_of
from cellfeed_server.query.selection import Selector, rows_of
from cellfeed_server.work import Work, slabs

_PIECE = 1 << 15
_LEAST_NAMES_AT_ONCE = 1 << 18
_LARGEST_DICTIONARY = 16 << 20
_SAMPLE_BYTES = 24  # For each selected cell.
_COMMONEST = 5
_NO_COUNTS = pa.schema({"column": pa.string(), "label": pa.large_string(), "cells": pa.int64(), "labels": pa.int64()})


def obs(dataset: Dataset, request: pb.FetchRequest, work: Work) -> Iterator[pa.Table]:
    """The selected cells in ascending order, with their row numbers as `feed_index`.

    Under an order with controls, they are those that have one.
    """
    query = request.query
    layer = layer_of(query)
    selector = Selector(dataset, layer, work)
    selection = selector.select(query.selection)
    wanted = slice(request.start, request.start + request.count if request.count else None)
    has_controls = query.order.grouped.HasField("controls")
    rows = group(selector, query, selection).rows[wanted] if has_controls else selection.rows(wanted)
    names = list(dict.fromkeys(query.obs)) or [NAME, *dataset.obs.names]
    held = {name: dataset.column(name, layer, work) for name in names if name != NAME}
    coded = {name for name, column in held.items() if _is_coded(dataset, name, column, work)}

    def values(name: str, part: Array, is_first: bool) -> pa.Array:
        if name not in coded:
            return held[name].decoded(part)
        codes = pa.array(held[name].values[part], mask=held[name].missing(part))
        return pa.DictionaryArray.from_arrays(codes, held[name].labels) if is_first else codes

    pieces: Iterator[tuple[int, pa.Array | None]] = ((_PIECE, None) for _ in range(0, len(rows), _PIECE))
    if NAME in names:
        texts = map(tracks.texts_of, dataset.store.scan(dataset.text_track(NAME), rows, work.stop))
        pieces = ((len(text), text) for text in texts)
    done = 0
    for size, text in pieces:
        part = rows[done : done + size]
        data = {name: text if name == NAME else values(name, part, not done) for name in names}
        work.advance(done := done + len(part), len(rows))
        yield pa.table({"feed_index": part.astype(np.int64), **data})


def _is_coded(dataset: Dataset, name: str, column: JoinedColumn, work: Work) -> bool:
    """Text of which most cells have their own gains nothing by a dictionary."""
    fits = column.labels is not None and column.labels.nbytes < _LARGEST_DICTIONARY
    return fits and not dataset.obs.looks_unique(name, work)


def sample(dataset: Dataset, request: pb.FetchRequest, work: Work) -> Iterator[pa.Table]:
    """Cells that lack a label are a class too."""
    query = request.query
    limits.within("sample", request.sample, limits.ROWS)
    selector = Selector(dataset, layer_of(query), work)
    selection = selector.select(query.selection)
    strata = selector.label_columns(query.labels)
    with BUILDS.turn("drawing a sample", _SAMPLE_BYTES * len(selection), work):
        rows = selection.rows()
        classes = Groups.of(rows, *number_classes(strata, rows, 0, work))
        random = np.random.default_rng(query.seed)
        counts = _shares(classes.sizes, min(request.sample, len(rows)), random)
        members = np.split(classes.members, classes.offsets[1:-1])
        drawn = [random.choice(members[number], counts[number], replace=False) for number in np.flatnonzero(counts)]
    yield pa.table({"feed_index": np.sort(np.concatenate([rows[:0], *drawn])).astype(np.int64)})


def _shares(sizes: Array, total: int, random: np.random.Generator) -> Array:
    """In proportion to the sizes, but one for each if there are enough."""
    least = np.zeros(len(sizes), np.int64)
    while total >= len(sizes):
        rare = (least == 0) & (sizes * (total - least.sum()) < sizes[least == 0].sum())
        if not rare.any():
            break
        least[rare] = 1
    rest = np.cumsum(sizes * (least == 0))
    whole = max(int(rest[-1]), 1)
    return least + np.diff((rest * (total - least.sum()) + random.integers(whole)) // whole, prepend=0)


def counts(dataset: Dataset, request: pb.FetchRequest, work: Work) -> Iterator[pa.Table]:
    """Of the columns in `query.labels`, but for those that are unique text."""
    limits.within("the number of columns", len(request.query.labels), limits.FIELDS)
    for name in request.query.labels:
        if dataset.obs.unique_text(name, work) is None and (column := dataset.column(name, None, work)).labels:
            parts = (column.values[slab] + np.int64(1) for slab in work.slabs(dataset.n_cells))
            cells = np.sum([np.bincount(part, minlength=len(column.labels) + 1)[1:] for part in parts], axis=0)
            top = np.argsort(-cells, kind="stable")[:_COMMONEST]
            found = {"label": as_text(column.labels.take(top)), "cells": cells[top]}
            yield pa.table({"column": [name] * len(top), **found, "labels": [len(cells)] * len(top)})
    yield _NO_COUNTS.empty_table()


def var(dataset: Dataset, request: pb.FetchRequest, work: Work) -> Iterator[pa.Table]:
    """A row for each gene, named in `feed_gene`. Its values come from the first source that has the gene."""
    layer = dataset.layer(layer_of(request.query) or "X")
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
