"""Each gene's sums over groups of the selected cells: one replica's part of gene statistics or of a pseudobulk."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from cellfeed_proto.errors import DataError, Error, Exhausted, Unavailable, some
from cellfeed_proto.native import Array
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.arrow import as_text
from cellfeed_server.builds import BUILDS
from cellfeed_server.dataset.columns import JoinedColumn, distinct_in_slabs
from cellfeed_server.dataset.dataset import Dataset
from cellfeed_server.dataset.gene_sums import GeneSums, ValueSteps
from cellfeed_server.dataset.genes import places
from cellfeed_server.query.gene_choice import GeneChoice, choose_genes
from cellfeed_server.query.presence import presence
from cellfeed_server.query.replicas import check_part, falls_to
from cellfeed_server.query.resolved import Resolved, resolve
from cellfeed_server.query.selection import Selection, Selector
from cellfeed_server.store.records import Records
from cellfeed_server.work import Work, slabs

_REPLY_NUMBERS = 1 << 17  # In one message, unless one group has more.
_STUDY = "dataset_id"
_MOST_COMBINATIONS = 1 << 62


class SumGroups:
    """The combinations of labels among the selected cells, in sorted order. It holds nothing for each cell."""

    def __init__(self, selector: Selector, names: Sequence[str], selection: Selection) -> None:
        self._columns = selector.label_columns(names)
        self._shape = [len(column.labels or ()) for column in self._columns.values()]
        if math.prod(self._shape) > _MOST_COMBINATIONS:
            raise Exhausted(f"the labels of {some(names)} can be combined in too many ways; group by fewer columns")
        self._keys = distinct_in_slabs(map(self._keys_of, _selected(selection, selector.work)))

    def __len__(self) -> int:
        return len(self._keys)

    def _keys_of(self, rows: Array) -> Array:
        keys = np.zeros(len(rows), np.int64)
        for (name, column), size in zip(self._columns.items(), self._shape, strict=True):
            codes = column.values[rows]
            if (codes < 0).any():
                remedy = f'leave them out with where="attr({name!r}) != None"'
                raise Error(f"some selected cells have no {name!r} to group by; {remedy}")
            keys = keys * size + codes
        return keys

    def of(self, rows: Array) -> Array:
        return self._keys.searchsorted(self._keys_of(rows))

    def labels(self, groups: slice) -> dict[str, pa.Array]:
        codes = np.unravel_index(self._keys[groups], self._shape) if self._shape else ()
        return {
            f"labels/{name}": column.labels.take(own)
            for (name, column), own in zip(self._columns.items(), codes, strict=True)
            if column.labels is not None
        }


def sums(dataset: Dataset, request: pb.SumRequest, work: Work) -> Iterator[pa.Table]:
    query = request.query
    layer, resolved = dataset.layer(query.layer), resolve(dataset, query, work)
    _check(request, resolved)
    genes = choose_genes(dataset, query, layer.name, work)
    selector = Selector(dataset, query.layer, work)
    groups = SumGroups(selector, query.labels, resolved.selection)
    coverage = _Coverage(selector, query, genes, by_study=not request.ignore_presence)
    first, count = _groups_asked(request, len(groups), len(genes.names))
    table = GeneSums(layer, layer.axis.cut(genes.names), (count, len(genes.names)), request.moments, work)

    def own_cells() -> Iterator[tuple[Array, Array]]:
        for rows in _selected(resolved.selection, work):
            if request.part.count > 1:
                rows = rows[falls_to(request.part, resolved.tracks, dataset.n_cells, rows)]
            numbers = groups.of(rows) - first
            asked = (numbers >= 0) & (numbers < count)
            yield rows[asked], numbers[asked]

    cells = _count_cells(coverage, own_cells(), count, work)
    steps = ValueSteps(request.target_sum, request.log1p, request.expm1, np.frombuffer(request.ceilings, "<f8"))
    table.add(_pieces(dataset, layer.name, own_cells(), int(cells.sum()), bool(steps.target_sum), work), steps)
    for slab in slabs(count, max(_REPLY_NUMBERS // (table.table[0].size + len(genes.names)), 1)):
        values = np.stack(table.moments(slab), axis=1) if request.moments else table.table[slab]
        labels = groups.labels(slice(first + slab.start, first + slab.stop))
        measured = _lists(coverage.measured(cells[slab]))
        yield pa.table({**labels, "cells": cells[slab].sum(1), "measured": measured, "sums": _lists(values)})


def _check(request: pb.SumRequest, resolved: Resolved) -> None:
    check_part(request.part)
    if not request.query.HasField("layer") or not 0 <= request.target_sum < math.inf:
        raise Error("sums need a layer, and a finite target_sum of 0 or more")
    if request.digests and dict(request.digests) != resolved.digests:
        raise DataError("it has changed since these sums began, or differs between replicas; ask again")
    if request.part.count > 1 and not request.part.by_row and request.paging != resolved.tracks[0].paging:
        raise Unavailable("this replica cuts its pages unlike the others, so it cannot take a part")


def _groups_asked(request: pb.SumRequest, n_groups: int, n_genes: int) -> tuple[int, int]:
    """The first, and their number."""
    if not request.ceilings:
        return 0, n_groups
    count, rest = divmod(len(request.ceilings), 8 * max(n_genes, 1))
    if rest or not n_genes or request.first_group + count > n_groups:
        raise Error(f"ceilings does not fit {n_groups:,} groups of {n_genes:,} genes; give a float64 for each")
    return request.first_group, count


def _selected(selection: Selection, work: Work) -> Iterator[Array]:
    """The ascending rows, in slabs."""
    for slab in slabs(len(selection)):
        work.check()
        yield np.arange(slab.start, slab.stop) if selection.sorted is None else selection.sorted[slab]


class _Coverage:
    """Which genes each cell was measured for: its study's in a Census, and else its source's."""

    def __init__(self, selector: Selector, query: pb.Query, genes: GeneChoice, by_study: bool) -> None:
        dataset, about = selector.dataset, pb.Prepared.FromString(genes.prepared)
        lists = dict(zip(about.sources, about.source_axis, strict=True))
        self._starts, self._n_genes = dataset.starts, len(genes.names)
        self._of_source = np.array([lists[member.id] for member in dataset.members])
        self._masks: list[bytes] = list(about.measured)
        self._is_census = np.array([by_study and member.source.presence is not None for member in dataset.members])
        self._studies: JoinedColumn | None = None
        if self._is_census.any() and _STUDY in dataset.obs.names:
            table = next(presence(dataset, query, selector.work))
            self._studies = selector.labels(_STUDY)
            found = places(as_text(self._studies.labels), as_text(table[_STUDY].combine_chunks()))
            self._of_study = np.append(np.where(found < 0, -1, found + len(self._masks)), -1)
            self._masks += table["measured"].to_pylist()

    def __len__(self) -> int:
        return len(self._masks)

    def of(self, rows: Array) -> Array:
        """The number of each cell's list of genes."""
        sources = self._starts.searchsorted(rows, "right") - 1
        if self._studies is None:
            return self._of_source[sources]
        by_study = self._of_study[self._studies.values[rows]]
        return np.where(self._is_census[sources] & (by_study >= 0), by_study, self._of_source[sources])

    def measured(self, cells: Array) -> Array:
        """From cells by group and list, to cells by group and gene."""
        counts = np.zeros((len(cells), self._n_genes), np.uint32)
        for number in np.flatnonzero(cells.any(0)).tolist():
            mask = np.unpackbits(np.frombuffer(self._masks[number], np.uint8), count=self._n_genes)
            counts += cells[:, number, None].astype(np.uint32) * mask
        return counts


def _count_cells(coverage: _Coverage, cells: Iterator[tuple[Array, Array]], n_groups: int, work: Work) -> Array:
    """By group, and by the list of genes that the cell was measured for."""
    n_lists = len(coverage)
    with BUILDS.turn(f"counting the cells of {n_groups:,} groups", 8 * n_groups * n_lists, work):
        counts = np.full(n_groups * n_lists, 0, np.int64)
    for rows, groups in cells:
        np.add.at(counts, groups * n_lists + coverage.of(rows), 1)
    return counts.reshape(n_groups, n_lists)


def _pieces(
    dataset: Dataset, layer: str, cells: Iterator[tuple[Array, Array]], total: int, with_totals: bool, work: Work
) -> Iterator[tuple[Records, Array]]:
    track, done = dataset.matrix_track(layer), 0
    with dataset.store.using(track):
        for rows, groups in cells:
            for records in dataset.store.scan(track, rows, work.stop, with_totals):
                size = len(records.offsets) - 1
                yield records, groups[:size]
                groups = groups[size:]
                work.advance(done := done + size, total)


def _lists(array: Array) -> pa.Array:
    """A list for each entry of the first axis."""
    return pa.LargeListArray.from_arrays(np.arange(len(array) + 1) * array[0].size, array.ravel())
