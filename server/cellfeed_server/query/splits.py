"""Which part of a split each cell is in. A cell's part depends on its group, or its name and source's id, alone."""

import math

import numpy as np
import pyarrow as pa

from cellfeed_proto import limits
from cellfeed_proto.errors import Error, nearest, short, some
from cellfeed_proto.frames import record_addresses
from cellfeed_proto.keyed import hash_bytes, key, uniform
from cellfeed_proto.labels import find
from cellfeed_proto.native import Array, kernel
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.dataset.columns import nearest_label
from cellfeed_server.dataset.dataset import SLAB, Dataset, Work
from cellfeed_server.dataset.text import as_text

NO_VALUE, UNLISTED = -1, -2


def part_names(split: pb.Split) -> list[str]:
    """Sorted, so that the order in which parts are written changes nothing."""
    return sorted(part.name for part in split.parts)


def assign(dataset: Dataset, split: pb.Split, layer: str | None, work: Work) -> Array:
    """Each cell's place in `part_names`, or NO_VALUE or UNLISTED."""
    limits.within("the number of parts", len(split.parts), limits.FIELDS)
    names, parts = part_names(split), sorted(split.parts, key=lambda part: part.name)
    if split.take not in names or len(set(names)) < len(names):
        raise Error(f"the split needs one part named {short(split.take)}; {nearest(split.take, names)}")
    by_name = any(part.groups or part.rest for part in parts)
    shares = [part.share for part in parts]
    if not by_name and not (all(share > 0 for share in shares) and math.isclose(sum(shares), 1, abs_tol=1e-6)):
        raise Error(f"the split's shares are {shares}; make each positive, and their sum 1")
    edges = np.cumsum(shares)[:-1]

    def compute() -> Array:
        if not split.HasField("by"):
            if by_name:
                raise Error("the split lists groups but not their column; pass by=")
            return _by_cell(dataset, edges, split.seed, work)
        column = dataset.column(split.by, layer, work).as_labels()
        assert column.labels is not None
        if by_name:
            of_label = _by_name(column.labels, parts, split.by)
        else:
            of_label = _by_share(as_text(column.labels), edges, key("split", split.seed))
        return np.append(of_label, NO_VALUE).astype(np.int16)[column.values]

    identity = pb.Split(parts=parts, by=split.by if split.HasField("by") else None, seed=split.seed)
    assigned = dataset.memo.get(("split", identity.SerializeToString(), layer), compute)
    for number, name in enumerate(names):
        if not (assigned == number).any():
            remedy = (
                "list a group for it" if by_name else "give it a larger share, try another seed, or list its groups"
            )
            raise Error(f"part {short(name)} of the split is empty; {remedy}")
    return assigned


def _by_share(texts: pa.Array, edges: Array, split_key: np.uint64) -> Array:
    points = np.empty(len(texts))
    _points(split_key, *record_addresses(texts), points)
    return np.searchsorted(edges, points, "right")


def _by_cell(dataset: Dataset, edges: Array, seed: int, work: Work) -> Array:
    assigned = np.empty(dataset.n_cells, np.int16)
    for member, first in zip(dataset.members, dataset.starts.tolist(), strict=False):
        for start in range(0, member.n_cells, SLAB):
            work.advance(first + start, dataset.n_cells)
            names = as_text(member.column(None, start, min(start + SLAB, member.n_cells)).array)
            assigned[first + start : first + start + len(names)] = _by_share(
                names, edges, key("split", seed, member.id)
            )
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
