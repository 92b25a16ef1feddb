"""Each gene's sums over groups of the selected cells: one replica's part of gene statistics or of a pseudobulk.

Where there are few groups, each has an accumulator for every thread. A row's accumulator depends on its number alone,
and not on what is cached, so a server gives the same sums to the last bit each time.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cellfeed_proto.bins import BINS_AN_OCTAVE, OCTAVES, bin_of
from cellfeed_proto.errors import DataError, Error, Exhausted, Unavailable, some
from cellfeed_proto.moments import Moments
from cellfeed_proto.native import Array, Pointer, kernel, ptr
from cellfeed_proto.rowcodec.decoder import LOOKED_UP, scale_row
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.arrow import as_text, places
from cellfeed_server.builds import BUILDS
from cellfeed_server.dataset.columns import JoinedColumn, distinct_in_slabs
from cellfeed_server.dataset.dataset import Dataset
from cellfeed_server.dataset.genes import JoinedMatrix
from cellfeed_server.dataset.scan import WORKERS, Reducer, RowRoom, ScannedRows, Take, row_room, scan, unpack_row
from cellfeed_server.query.genes import GeneChoice, choose_genes, presence
from cellfeed_server.query.resolved import Resolved, check_part, falls_to, resolve
from cellfeed_server.query.selection import Selection, Selector
from cellfeed_server.work import Work, slabs

_REPLY_NUMBERS = 1 << 17  # In one message, unless one group has more.
_STUDY = "dataset_id"
_MOST_COMBINATIONS = 1 << 62
_MOMENTS = 4  # The number of values; the first of them; and the sum and the squares about that one.
_ACCUMULATOR_BYTES = 64 << 20  # A group has several only while all take less than this.
_HISTOGRAM_BYTES = 512 << 20
_STRIPE = 256  # Neighbouring rows that go to one accumulator.


def sums(dataset: Dataset, request: pb.SumRequest, work: Work) -> Iterator[pa.Table]:
    query = request.query
    layer = dataset.layer(query.layer)
    resolved = resolve(dataset, query, work)
    _check(request, resolved)
    genes = choose_genes(dataset, query, query.layer, work)
    selector = Selector(dataset, query.layer, work)
    groups = _sum_groups(selector, query.labels, resolved.selection)
    coverage = _coverage(selector, query, genes, by_study=not request.ignore_presence)
    asked = _groups_asked(request, len(groups.keys), len(genes.names))

    def own_rows() -> Iterator[Array]:
        for rows in _selected(resolved.selection, work):
            if request.part.count > 1:
                rows = rows[falls_to(request.part, resolved.tracks, dataset.n_cells, rows)]
            if len(asked) < len(groups.keys):
                numbers = groups.of(rows)
                rows = rows[(numbers >= asked.start) & (numbers < asked.stop)]
            yield rows

    table = _empty_table(len(asked), len(genes.names), request, work)
    with BUILDS.turn(f"counting the cells of {len(asked):,} groups", 8 * len(asked) * len(coverage.masks), work):
        cells = np.full((len(asked), len(coverage.masks)), 0, np.int64)
    for rows in own_rows():
        np.add.at(cells.reshape(-1), (groups.of(rows) - asked.start) * cells.shape[1] + coverage.of(rows), 1)

    def accumulators(rows: Array) -> Array:
        each = table.shape[1]
        return (groups.of(rows) - asked.start) * each + rows // _STRIPE % each

    reducer = Reducer(_adder(request, layer, genes, table), accumulators, needs_totals=bool(request.target_sum))
    scan(dataset.store, dataset.matrix_track(layer), own_rows(), int(cells.sum()), reducer, work)
    if request.HasField("histogram"):
        yield from _histogram(table[0])
        return
    for slab in slabs(len(asked), max(_REPLY_NUMBERS // (table[0, 0].size + len(genes.names)), 1)):
        values = np.stack(_moments(table[slab]), axis=1) if request.moments else table[slab].sum(axis=1)
        labels = groups.labels(slice(asked.start + slab.start, asked.start + slab.stop))
        measured = _lists(coverage.measured(cells[slab]))
        yield pa.table({**labels, "cells": cells[slab].sum(1), "measured": measured, "sums": _lists(values)})


def _histogram(accumulators: Array) -> Iterator[pa.Table]:
    flat = accumulators.reshape(len(accumulators), -1)
    for slab in slabs(flat.shape[1]):
        places = np.flatnonzero(counts := flat[:, slab].sum(axis=0))
        yield pa.table({"place": slab.start + places, "count": counts[places].astype(np.int64)})


def _check(request: pb.SumRequest, resolved: Resolved) -> None:
    check_part(request.part)
    if not request.query.HasField("layer") or not 0 <= request.target_sum < math.inf:
        raise Error("sums need a layer, and a finite target_sum of 0 or more")
    if len(request.histogram) not in (0, 2 * len(resolved.genes.names)):
        raise Error("histogram does not fit the genes; give two octaves for each, or none")
    if request.digests and dict(request.digests) != resolved.digests:
        raise DataError("it has changed since these sums began, or differs between replicas; ask again")
    if request.part.count > 1 and not request.part.by_row and request.paging != resolved.tracks[0].paging:
        raise Unavailable("this replica cuts its pages unlike the others, so it cannot take a part")


def _groups_asked(request: pb.SumRequest, n_groups: int, n_genes: int) -> range:
    if not request.ceilings:
        return range(n_groups)
    count, rest = divmod(len(request.ceilings), 8 * max(n_genes, 1))
    if rest or not n_genes or request.first_group + count > n_groups:
        raise Error(f"ceilings does not fit {n_groups:,} groups of {n_genes:,} genes; give a float64 for each")
    return range(request.first_group, request.first_group + count)


def _selected(selection: Selection, work: Work) -> Iterator[Array]:
    """The ascending rows, in slabs."""
    for slab in slabs(len(selection)):
        work.check()
        yield np.arange(slab.start, slab.stop) if selection.sorted is None else selection.sorted[slab]


def _lists(array: Array) -> pa.Array:
    """A list for each entry of the first axis."""
    return pa.LargeListArray.from_arrays(np.arange(len(array) + 1) * array[0].size, array.ravel())


@dataclass(frozen=True)
class _SumGroups:
    """The combinations of labels among the selected cells, in sorted order. It holds nothing for each cell."""

    columns: dict[str, JoinedColumn]
    keys: Array

    def of(self, rows: Array) -> Array:
        return self.keys.searchsorted(_group_keys(self.columns, rows))

    def labels(self, groups: slice) -> dict[str, pa.Array]:
        codes = np.unravel_index(self.keys[groups], _label_counts(self.columns)) if self.columns else ()
        return {
            f"labels/{name}": column.labels.take(own)
            for (name, column), own in zip(self.columns.items(), codes, strict=True)
            if column.labels is not None
        }


def _sum_groups(selector: Selector, names: Sequence[str], selection: Selection) -> _SumGroups:
    columns = selector.label_columns(names)
    if math.prod(_label_counts(columns)) > _MOST_COMBINATIONS:
        raise Exhausted(f"the labels of {some(names)} can be combined in too many ways; group by fewer columns")
    keys = distinct_in_slabs(_group_keys(columns, rows) for rows in _selected(selection, selector.work))
    return _SumGroups(columns, keys)


def _label_counts(columns: dict[str, JoinedColumn]) -> list[int]:
    return [len(column.labels or ()) for column in columns.values()]


def _group_keys(columns: dict[str, JoinedColumn], rows: Array) -> Array:
    keys = np.zeros(len(rows), np.int64)
    for (name, column), size in zip(columns.items(), _label_counts(columns), strict=True):
        codes = column.values[rows]
        if (codes < 0).any():
            remedy = f'leave them out with where="attr({name!r}) != None"'
            raise Error(f"some selected cells have no {name!r} to group by; {remedy}")
        keys = keys * size + codes
    return keys


@dataclass(frozen=True)
class _Coverage:
    """Which genes each cell was measured for: its study's in a Census, and else its source's."""

    n_genes: int
    masks: list[bytes]  # A bit a gene.
    starts: Array  # Each source's first row.
    of_source: Array  # Its mask.
    is_census: Array
    studies: Array | None = None  # Each cell's code.
    of_study: Array | None = None  # Each code's mask, or -1.

    def of(self, rows: Array) -> Array:
        """The number of each cell's mask."""
        sources = self.starts.searchsorted(rows, "right") - 1
        if self.studies is None or self.of_study is None:
            return self.of_source[sources]
        by_study = self.of_study[self.studies[rows]]
        return np.where(self.is_census[sources] & (by_study >= 0), by_study, self.of_source[sources])

    def measured(self, cells: Array) -> Array:
        """From cells by group and mask, to cells by group and gene."""
        counts = np.zeros((len(cells), self.n_genes), np.uint32)
        for number in np.flatnonzero(cells.any(0)).tolist():
            mask = np.unpackbits(np.frombuffer(self.masks[number], np.uint8), count=self.n_genes)
            counts += cells[:, number, None].astype(np.uint32) * mask
        return counts


def _coverage(selector: Selector, query: pb.Query, genes: GeneChoice, by_study: bool) -> _Coverage:
    dataset = selector.dataset
    about = pb.Prepared.FromString(genes.prepared)
    masks = list(about.measured)
    numbers = dict(zip(about.sources, about.source_axis, strict=True))
    of_source = np.array([numbers[member.id] for member in dataset.members])
    is_census = np.array([by_study and member.facts.has_presence for member in dataset.members])
    if not is_census.any() or _STUDY not in dataset.obs.names:
        return _Coverage(len(genes.names), masks, dataset.starts, of_source, is_census)
    table = next(presence(dataset, query, selector.work))
    studies = selector.labels(_STUDY)
    found = places(as_text(studies.labels), as_text(table[_STUDY].combine_chunks()))
    of_study = np.append(np.where(found < 0, -1, found + len(masks)), -1)
    masks += table["measured"].to_pylist()
    return _Coverage(len(genes.names), masks, dataset.starts, of_source, is_census, studies.values, of_study)


def _empty_table(n_groups: int, n_genes: int, request: pb.SumRequest, work: Work) -> Array:
    """By group, accumulator and gene; then the sum, the moments or the bins."""
    depth, room = _MOMENTS if request.moments else 1, _ACCUMULATOR_BYTES
    if request.HasField("histogram"):
        depth, room = 2 * BINS_AN_OCTAVE if request.histogram else OCTAVES, _HISTOGRAM_BYTES
    size = 8 * depth * n_groups * n_genes
    each = min(max(room // max(size, 1), 1), WORKERS)
    with BUILDS.turn(f"summing {n_genes:,} genes in {n_groups:,} groups", size * each, work):
        return np.full((n_groups, each, n_genes, depth), 0.0)


def _moments(table: Array) -> Moments:
    """By group and gene. They are of the stored values, which leave out the zeros."""

    def of(accumulator: int) -> Moments:
        n, shift, first, second = np.moveaxis(table[:, accumulator], -1, 0)
        divisor = np.maximum(n, 1)
        with np.errstate(invalid="ignore"):
            return Moments(n, shift + first / divisor, np.maximum(second - first**2 / divisor, 0))

    used = [number for number in range(table.shape[1]) if table[:, number, :, 0].any()]
    return reduce(Moments.merged, map(of, used or [0]))


class _ValueSteps(NamedTuple):
    """What is done to each value before it is added, in this order."""

    cut: Array  # As `Axis.cut` gives it. Empty for none.
    target_sum: float  # 0 for none.
    total_of_genes: bool
    log1p: bool
    expm1: float  # What a value is multiplied by first. 0 for no such step.
    ceilings: Array  # By group and gene, flat. Empty for none.
    octaves: Array  # Two for each gene, for a histogram within those. Empty for none.


def _adder(request: pb.SumRequest, layer: JoinedMatrix, genes: GeneChoice, table: Array) -> Take:
    width = len(layer.axis.stored)
    cut = layer.axis.cut(genes.names)
    steps = _ValueSteps(
        cut=np.empty(0, np.int32) if cut is None else np.ascontiguousarray(cut, np.int32),
        target_sum=request.target_sum,
        total_of_genes=request.total_of_genes,
        log1p=request.log1p,
        expm1=math.log(request.log_base) if request.log_base > 1 else 0.0,
        ceilings=np.frombuffer(request.ceilings, "<f8").copy(),
        octaves=np.frombuffer(request.histogram, np.uint8).copy(),
    )
    rooms = [(row_room(width, layer.dtype), np.empty(width + LOOKED_UP)) for _ in range(WORKERS)]

    def take(worker: int, piece: ScannedRows) -> bool:
        totals = np.empty(0) if piece.records.totals is None else piece.records.totals
        return _add_rows(piece.edges, totals, piece.owners, steps, *rooms[worker], table)

    return take


@kernel
def _count_bins(genes: Pointer, values: Pointer, n: int, octaves: Array, counts: Pointer) -> None:
    for i in range(n):
        if abs(values[i]) > 0:
            gene = np.int64(genes[i])
            octave, within = divmod(bin_of(values[i]), BINS_AN_OCTAVE)
            if not len(octaves):
                counts[gene * OCTAVES + octave] += 1
                continue
            for place in (2 * gene, 2 * gene + 1):
                if octaves[place] == octave:
                    counts[place * BINS_AN_OCTAVE + within] += 1


@kernel
def _add_rows(
    edges: Array,
    totals: Array,
    accumulators: Array,
    steps: _ValueSteps,
    room: RowRoom,
    spare: Array,
    table: Array,
) -> bool:
    """False if a row is malformed."""
    each, n_genes, depth = table.shape[1:]
    looked_up, values = ptr(spare, 0), ptr(spare, LOOKED_UP)
    genes, stored, cut = ptr(room.columns, 0), ptr(room.values, 0), ptr(steps.cut, 0)
    for row in range(len(accumulators)):
        n = unpack_row(edges[row], edges[row + 1], room)
        if n < 0:
            return False
        if len(steps.cut):
            kept = 0
            for i in range(n):
                genes[kept], stored[kept] = cut[genes[i]], stored[i]
                kept += genes[kept] >= 0
            n = kept
        for i in range(n):
            values[i] = stored[i]
        factor = 1.0
        if steps.target_sum:
            total = 0.0 if steps.total_of_genes else totals[row]
            for i in range(n if steps.total_of_genes else 0):
                total += values[i]
            factor = 0.0 if total <= 0 else steps.target_sum / total
        if steps.log1p or factor != 1:
            scale_row(values, n, factor, steps.log1p, looked_up)
        if steps.expm1:
            for i in range(n):
                values[i] = np.expm1(values[i] * steps.expm1)
        if len(steps.ceilings):
            ceilings = ptr(steps.ceilings, accumulators[row] // each * n_genes)
            for i in range(n):
                values[i] = min(values[i], ceilings[genes[i]])
        sums = ptr(table, accumulators[row] * n_genes * depth)
        if depth == 1:
            for i in range(n):
                sums[genes[i]] += values[i]
            continue
        if depth > _MOMENTS:
            _count_bins(genes, values, n, steps.octaves, sums)
            continue
        for i in range(n):
            if values[i] == 0:  # Normalising can make one.
                continue
            gene = ptr(sums, _MOMENTS * genes[i])
            if gene[0] == 0:
                gene[1] = values[i]  # Sums are about it, so that a large mean does not swamp a small variance.
            offset = values[i] - gene[1]
            gene[0] += 1
            gene[2] += offset
            gene[3] += offset * offset
    return True
