"""Each selected cell's neighbours: the nearest by coordinates, or those of a graph that its source stores."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from cellfeed_proto import limits
from cellfeed_proto.errors import DataError, Error, nearest, short, some
from cellfeed_proto.findings import CELLS, Finding
from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array
from cellfeed_proto.scheduling import CORES
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.builds import BUILDS
from cellfeed_server.dataset.columns import JoinedColumn
from cellfeed_server.dataset.obs import SOURCE
from cellfeed_server.plan import Links
from cellfeed_server.plan.groups import Groups
from cellfeed_server.query.groups import companion_candidates, number_classes
from cellfeed_server.query.selection import Selection, Selector, row_type, rows_of
from cellfeed_server.sources.base import offsets_of
from cellfeed_server.work import Work, slabs

_BYTES_A_CELL = 72  # This and the next two are at the peak of a build.
_BYTES_A_COORDINATE = 16
_BYTES_AN_EDGE = 16
_QUERIED_EDGES = 1 << 19  # At a time, in two or three dimensions.
_GRAPH_ROWS = 1 << 14


@dataclass(eq=False)
class Graph:
    """`links` has an entry for each selected cell, in ascending order."""

    selection: Selection
    candidates: Selection  # Every cell that may come as a neighbour.
    links: Links
    digest: str
    findings: list[Finding]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.links)

    @property
    def mean_degree(self) -> float:
        return len(self.links.rows) / len(self.selection)

    def of(self, rows: Array) -> Links:
        """For some selected cells."""
        return self.links.of(self.selection.places_of(rows))


def neighbor_graph(selector: Selector, query: pb.Query, selection: Selection) -> Graph:
    """It is shared by all queries with the same cells and options, and is kept in the disk cache."""
    asked = query.neighbors
    dataset = selector.dataset
    limits.within("k", asked.k, limits.NEIGHBORS)
    if not asked.WhichOneof("kind") or bool(asked.k) != asked.HasField("obsm"):
        raise Error("Neighbors takes obsm with a k of 1 or more, or else obsp alone")
    candidates = companion_candidates(selector, query.selection, query.selection.where, asked.cross_split)
    options = digest(asked.SerializeToString(deterministic=True), dataset.array_digest(asked.obsm))

    def build() -> Graph:
        within = selector.label_columns(asked.within or [SOURCE])
        cells = (one.digest(keep_order=False) for one in (selection, candidates))
        learnt = dataset.learnt(digest("graph", options, *cells, *(one.digest for one in within.values())), 1)
        if learnt is not None and (found := learnt.recall()) is not None:
            links = Links(*(found[1][name].to_numpy() for name in Links._fields))
        else:
            links = (_nearest if asked.k else _stored)(selector, asked, selection, candidates, within)
            if learnt is not None and learnt.has_room_for(sum(array.nbytes for array in links)):
                learnt.keep(None, dict(zip(Links._fields, map(pa.array, links), strict=True)))
        return Graph(selection, candidates, links, digest(*links), list(_shared_slides(selector, asked, candidates)))

    return dataset.results.get(("graph", options, selection.key, candidates.key), build, selector.work)


def _shared_slides(selector: Selector, asked: pb.Query.Neighbors, candidates: Selection) -> Iterator[Finding]:
    if asked.k and asked.within and SOURCE not in asked.within:
        slides, pieces = (
            number_classes(selector.label_columns(names), candidates.rows(), 0, selector.work)[1]
            for names in (asked.within, [*asked.within, SOURCE])
        )
        if pieces > slides:
            cause = f"several sources have the same {some(asked.within)}, so a cell may get neighbours from another"
            yield Finding(
                "shared_slides", cause, f"unless they are parts of one slide, add {SOURCE!r} to within", CELLS
            )


def _classes(within: dict[str, JoinedColumn], selection: Selection, rows: Array, work: Work) -> tuple[Array, int]:
    """Of `rows`. A selected cell must have each label."""
    for name, column in within.items():
        if lacking := np.count_nonzero(column.values[selection.rows()] < 0):
            remedy = f'leave them out with where="attr({name!r}) != None"'
            raise Error(f"{lacking:,} selected cells have no {name!r} to look for neighbours within; {remedy}")
    return number_classes(within, rows, 0, work)


def _nearest(
    selector: Selector,
    asked: pb.Query.Neighbors,
    selection: Selection,
    candidates: Selection,
    within: dict[str, JoinedColumn],
) -> Links:
    """Nearest first. A cell with a coordinate that is not finite has no neighbours, and is nobody's."""
    dataset = selector.dataset
    work = selector.work
    dtype, shape = dataset.array_type(asked.obsm)
    if len(shape) > 1 or 0 in shape:
        raise Error(f"obsm {asked.obsm!r} has entries of shape {shape}, not coordinates; name another")
    dataset.require_array(asked.obsm, rows_of(candidates))
    width = math.prod(shape)
    size = len(candidates) * (_BYTES_A_CELL + _BYTES_A_COORDINATE * width) + len(selection) * asked.k * _BYTES_AN_EDGE
    with BUILDS.turn("finding each cell's neighbours", size, work):
        rows = candidates.rows()
        points = np.empty((len(rows), width))
        done = 0
        for records in dataset.store.scan(dataset.array_track(asked.obsm), candidates.sorted, work.stop):
            part = records.data[: records.offsets[-1]].view(dtype).reshape(-1, width)
            points[done : done + len(part)] = part
            done += len(part)
        codes, count = _classes(within, selection, rows, work)
        placed = np.flatnonzero(np.isfinite(points).all(axis=1)).astype(rows.dtype)
        groups = Groups.of(placed, codes[placed], count)
        found = np.full((len(selection), asked.k), -1, rows.dtype)
        distances = np.empty(found.shape, np.float32)
        done = 0
        for members in np.split(groups.members, groups.offsets[1:-1]):
            is_selected = selection.has(rows[members])
            for cells, theirs, far in _nearest_in(points[members], is_selected, asked.k):
                places = selection.places_of(rows[members[cells]])
                found[places, : theirs.shape[1]] = rows[members[theirs]]
                distances[places, : theirs.shape[1]] = far
                work.advance(done := done + len(cells), len(selection))
        is_edge = found >= 0
        if is_edge.all():
            return Links(np.arange(len(found) + 1) * asked.k, found.ravel(), distances.ravel())
        return Links(offsets_of(is_edge.sum(axis=1)), found[is_edge], distances[is_edge])


def _nearest_in(points: Array, is_selected: Array, k: int) -> Iterator[tuple[Array, Array, Array]]:
    """The places of some selected points, those of their neighbours, and their distances."""
    from scipy.spatial import KDTree

    if (k := min(k, len(points) - 1)) < 1 or not is_selected.any():
        return
    tree = KDTree(points, balanced_tree=False)
    order = tree.indices[is_selected[tree.indices]]  # In the tree's own order, a search stays in the processor's cache.
    for slab in slabs(len(order), max(_QUERIED_EDGES // k >> max(points.shape[1] - 3, 0), 64)):
        cells = order[slab]
        distances, found = tree.query(points[cells], k + 1, workers=CORES if len(cells) > 1_000 else 1)
        # Among cells at one spot, a cell need not be the first of its own results, nor among them.
        is_other = found != cells[:, None]
        is_other[is_other.all(axis=1), -1] = False
        yield cells, found[is_other].reshape(-1, k), distances[is_other].reshape(-1, k)


def _stored(
    selector: Selector,
    asked: pb.Query.Neighbors,
    selection: Selection,
    candidates: Selection,
    within: dict[str, JoinedColumn],
) -> Links:
    """A cell's are the stored entries of its row, less those that are no candidates or do not share `within`."""
    dataset = selector.dataset
    work = selector.work
    name = asked.obsp
    if name not in dataset.graph_names:
        raise Error(f"there is no obsp {short(name)}; {nearest(name, dataset.graph_names)}")
    if lacking := [member.id for member in dataset.members_with(rows_of(selection)) if name not in member.facts.graphs]:
        raise Error(f"obsp {name!r} is missing in {some(lacking)}; leave those out with sources=")
    rows = selection.rows()
    _classes(within, selection, rows[:0], work)
    counts, targets, weights = [], [], []
    for member in dataset.members_with([rows]):
        first = dataset.start_of(member)
        own = rows[slice(*rows.searchsorted([first, first + member.n_cells]))]
        with member.reading():
            graph = member.source.graphs[name]()
            if graph.shape != (member.n_cells, member.n_cells):
                raise DataError(f"its obsp {name!r} has shape {graph.shape}, not cells by cells; write it again")
            graph.prepare()
        with BUILDS.turn(f"reading the graph {name!r}", _BYTES_AN_EDGE * (graph.stored or 0), work):
            for slab in slabs(len(own), _GRAPH_ROWS):
                work.advance(int(own[slab.start]), dataset.n_cells)
                with member.reading():
                    indptr, columns, values = graph.read(own[slab].astype(np.int64) - first)
                    if len(columns) and not 0 <= columns.min() <= columns.max() < member.n_cells:
                        raise DataError(f"its obsp {name!r} has an entry outside its cells; write it again")
                cells = np.arange(len(indptr) - 1).repeat(np.diff(indptr))
                others = columns.astype(row_type(dataset.n_cells)) + first
                kept = candidates.has(others)
                for column in within.values():
                    kept &= column.values[others] == column.values[own[slab]][cells]
                counts.append(np.bincount(cells[kept], minlength=len(indptr) - 1))
                targets.append(others[kept])
                weights.append(values[kept].astype(np.float32))
    return Links(offsets_of(np.concatenate(counts)), np.concatenate(targets), np.concatenate(weights))
