"""Which part of a split each cell is in. A cell's part depends on its group, or its name and source's id, alone."""

import math
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from cellfeed_proto import limits
from cellfeed_proto.errors import Error, nearest, short, some
from cellfeed_proto.frames import record_addresses
from cellfeed_proto.keyed import digest, hash_bytes, key, uniform
from cellfeed_proto.labels import find
from cellfeed_proto.native import Array, kernel
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.dataset.builds import BUILDS
from cellfeed_server.dataset.columns import JoinedColumn, nearest_label
from cellfeed_server.dataset.dataset import Dataset
from cellfeed_server.dataset.text import as_text
from cellfeed_server.dataset.work import Work, slabs

NO_VALUE, UNLISTED = -1, -2
_FILL_LISTED, _FILL_SHARE = "list a group for it", "give it a larger share, try another seed, or list its groups"
_BYTES_A_CELL = 3  # At the peak of a build.


@dataclass(eq=False)
class Assignment:
    of_cell: Array  # Each cell's place in `part_names`, or NO_VALUE or UNLISTED.
    by: JoinedColumn | None

    @property
    def nbytes(self) -> int:
        return self.of_cell.nbytes


def part_names(split: pb.Split) -> list[str]:
    """Sorted, so that the order in which parts are written changes nothing."""
    return sorted(part.name for part in split.parts)


def assign(dataset: Dataset, split: pb.Split, layer: str | None, work: Work) -> Assignment:
    """It is shared by all the parts of one split. Raises if a part is empty."""
    limits.within("the number of parts", len(split.parts), limits.FIELDS)
    names, parts = part_names(split), sorted(split.parts, key=lambda part: part.name)
    if split.take not in names or len(set(names)) < len(names):
        raise Error(f"the split needs one part named {short(split.take)}; {nearest(split.take, names)}")
    by_name = any(part.groups or part.rest for part in parts)
    shares = [part.share for part in parts]
    if not by_name and not (all(share > 0 for share in shares) and math.isclose(sum(shares), 1, abs_tol=1e-6)):
        raise Error(f"the split's shares are {shares}; make each positive, and their sum 1")
    edges = np.cumsum(shares)[:-1]

    if by_name and not split.HasField("by"):
        raise Error("the split lists groups but not their column; pass by=")

    def build() -> Assignment:
        column = dataset.obs.labels(split.by, layer, work) if split.HasField("by") else None
        with BUILDS.turn("splitting the cells", _BYTES_A_CELL * dataset.n_cells, work):
            if column is None:
                assigned = _by_cell(dataset, edges, split.seed, work)
            elif by_name:
                assigned = _spread(_by_name(column.labels, parts, split.by), column, work)
            else:
                assigned = _spread(_by_share(as_text(column.labels), edges, key("split", split.seed)), column, work)
            if empty := [name for number, name in enumerate(names) if not (assigned == number).any()]:
                raise Error(f"part {short(empty[0])} of the split is empty; {_FILL_LISTED if by_name else _FILL_SHARE}")
        return Assignment(assigned, column)

    identity = pb.Split(parts=parts, by=split.by if split.HasField("by") else None, seed=split.seed)
    return dataset.results.get(("split", digest(identity.SerializeToString()), layer), build, work)


def _spread(of_label: Array, column: JoinedColumn, work: Work) -> Array:
    """From each label's part to each cell's."""
    table, assigned = np.append(of_label, NO_VALUE).astype(np.int16), np.empty(len(column.values), np.int16)
    for slab in work.slabs(len(assigned)):
        assigned[slab] = table[column.values[slab]]
    return assigned


def _by_share(texts: pa.Array, edges: Array, split_key: np.uint64) -> Array:
    points = np.empty(len(texts))
    _points(split_key, *record_addresses(texts), points)
    return np.searchsorted(edges, points, "right")


def _by_cell(dataset: Dataset, edges: Array, seed: int, work: Work) -> Array:
    assigned = np.empty(dataset.n_cells, np.int16)
    for member, first in zip(dataset.members, dataset.starts.tolist(), strict=False):
        own, split_key = assigned[first : first + member.n_cells], key("split", seed, member.id)
        for slab in slabs(member.n_cells):
            work.advance(first + slab.start, dataset.n_cells)
            own[slab] = _by_share(as_text(member.column(None, slab.start, slab.stop).array), edges, split_key)
    return assigned


def _by_name(labels: pa.Array, parts: list[pb.Split.Part], by: str) -> Array:
    rest = [number for number, part in enumerate(parts) if part.rest]
    if len(rest) > 1 or any(part.share for part in parts):
        raise Error("the split's parts must be all shares, or all lists of groups with at most one 'rest'")
    assigned = np.full(len(labels), UNLISTED)
    for number, part in enumerate(parts):
        found = np.array(find(part.groups, labels), np.int64)
        if (found < 0).any():
            name = part.groups[int(found.argmin())]
            raise Error(f"the split lists {short(name)}, which {by!r} lacks; {nearest_label(name, labels)}")
        if len(twice := found[assigned[found] != UNLISTED]):
            raise Error(f"the split lists {some(labels.take(twice).to_pylist())} in two parts; list each group once")
        assigned[found] = number
    return np.where(assigned == UNLISTED, rest[0], assigned) if rest else assigned


@kernel
def _points(split_key: np.uint64, addresses: Array, sizes: Array, points: Array) -> None:
    for i in range(len(points)):
        points[i] = uniform(hash_bytes(split_key, addresses[i], sizes[i]), 0)
