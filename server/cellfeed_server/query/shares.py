"""`share(...)` in a filter: the part of each cell's total that lies in the genes that match some patterns."""

import fnmatch
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cellfeed_proto.ensembl import respelled
from cellfeed_proto.errors import Error, some
from cellfeed_proto.findings import CELLS, Finding
from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array, kernel, ptr
from cellfeed_server.builds import BUILDS
from cellfeed_server.dataset.columns import JoinedColumn
from cellfeed_server.dataset.dataset import Dataset
from cellfeed_server.dataset.genes import JoinedMatrix
from cellfeed_server.dataset.scan import WORKERS, Reducer, RowRoom, ScannedRows, row_room, scan, unpack_row
from cellfeed_server.query.filters import WILDCARDS
from cellfeed_server.work import Work, slabs


class Share(NamedTuple):
    layer: JoinedMatrix
    wanted: Array  # A mask over its stored genes.
    findings: list[Finding]


def match_share(dataset: Dataset, layer_name: str | None, patterns: Sequence[str], work: Work) -> Share:
    """It reads no row, so that a mistake is refused at once. A gene's own name always matches it."""
    if layer_name is None:
        raise Error("share(...) is computed from a matrix; give a layer")
    layer = dataset.layer(layer_name)
    names = layer.axis.stored.to_pylist()
    known = set(names)
    matched: set[str] = set()
    unmatched = []
    for pattern in respelled(pa.array(patterns, pa.large_string()), layer.axis.stored).to_pylist():
        work.check()
        found = fnmatch.filter(names, pattern) if WILDCARDS.intersection(pattern) else []
        if pattern in known:
            found.append(pattern)
        if not found:
            unmatched.append(pattern)
        matched.update(found)
    spellings: dict[str, list[str]] = {}
    for name in names if unmatched else ():
        spellings.setdefault(name.lower(), []).append(name)
    findings = []
    for pattern in unmatched:
        work.check()
        if finding := _about_unmatched(layer, pattern, matched, spellings):
            findings.append(finding)
    if not matched:
        raise Error(str(findings[0]))
    return Share(layer, np.array([name in matched for name in names], np.bool_), findings)


def _about_unmatched(
    layer: JoinedMatrix, pattern: str, matched: set[str], spellings: dict[str, list[str]]
) -> Finding | None:
    """A pattern for another species' spelling of genes that are matched already is as it should be."""
    cause = f"no gene of layer {layer.name.name!r} matches {pattern!r}"
    alike = fnmatch.filter(spellings, pattern.lower()) if WILDCARDS.intersection(pattern) else [pattern.lower()]
    in_other_case = [name for lower in alike for name in spellings.get(lower, ())]
    if not in_other_case:
        remedy = f"use * and ? as in a shell; its genes are named like {some(layer.axis.stored[:3].to_pylist())}"
        return Finding("unmatched_pattern", cause, remedy, CELLS)
    if missed := [name for name in in_other_case if name not in matched]:
        return Finding("unknown_pattern", cause, f"patterns heed case, and it has {some(missed[:3])}", CELLS)
    return None


def share_column(dataset: Dataset, share: Share, work: Work) -> JoinedColumn:
    """Missing in the sources that have none of the genes. All filters whose patterns match the same genes share it."""
    layer, wanted, _ = share

    def build() -> JoinedColumn:
        # The scan may take hours, so the turn lasts only until the column's memory is taken.
        with BUILDS.turn("taking each cell's share", 8 * dataset.n_cells, work):
            shares = np.full(dataset.n_cells, np.nan)
        rooms = [row_room(len(wanted), layer.dtype) for _ in range(WORKERS)]

        def take(worker: int, piece: ScannedRows) -> bool:
            return _take_shares(piece.edges, piece.records.totals, piece.rows, wanted, rooms[worker], shares)

        with_any = {mark for mark, genes in layer.lists.items() if (layer.held_by(genes) & wanted).any()}
        holders = [member in layer.views and layer.views[member].genes.digest in with_any for member in dataset.members]
        measured = np.repeat(holders, np.diff(dataset.starts))
        rows = (slab.start + np.flatnonzero(measured[slab]) for slab in slabs(dataset.n_cells))
        scan(dataset.store, dataset.matrix_track(layer), rows, int(np.count_nonzero(measured)), Reducer(take), work)
        return JoinedColumn(shares)

    return dataset.results.get(("share", layer.name, digest(wanted)), build, work)


@kernel
def _take_shares(edges: Array, totals: Array, rows: Array, wanted: Array, room: RowRoom, out: Array) -> bool:
    """False if a row is malformed."""
    columns, values, is_wanted = ptr(room.columns, 0), ptr(room.values, 0), ptr(wanted.view(np.uint8), 0)
    for place in range(len(rows)):
        n = unpack_row(edges[place], edges[place + 1], room)
        if n < 0:
            return False
        part = 0.0
        for i in range(n):
            if is_wanted[columns[i]]:
                part += values[i]
        out[rows[place]] = part / totals[place] if totals[place] > 0 else np.nan
    return True
