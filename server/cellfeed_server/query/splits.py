"""Which part of a split each cell is in. A cell's part depends on its group alone."""

import math
from collections.abc import Callable, Mapping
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
from cellfeed_server.arrow import as_text
from cellfeed_server.builds import BUILDS
from cellfeed_server.dataset.columns import JoinedColumn, nearest_label
from cellfeed_server.dataset.dataset import Dataset
from cellfeed_server.dataset.obs import NAME
from cellfeed_server.work import Work, slabs

CELL = "feed_cell"  # Stands for a column with each cell's source and name.
NO_VALUE, UNLISTED = -1, -2
_FILL_LISTED, _FILL_SHARE = "list a group for it", "give it a larger share, try another seed, or list its groups"
_BYTES_A_CELL = 3  # At the peak of a build.
_LISTING_KEY = key("listed groups")
PartOf = Callable[[Array], Array]  # From groups' hashes to their parts.


@dataclass(eq=False)
class Assignment:
    of_cell: Array  # Each cell's place in `part_names`, or NO_VALUE or UNLISTED.
    by: dict[str, JoinedColumn]

    @property
    def nbytes(self) -> int:
        return self.of_cell.nbytes


def part_names(split: pb.Split) -> list[str]:
    """Sorted, so that the order in which parts are written changes nothing."""
    return sorted(part.name for part in split.parts)


def columns_of(split: pb.Split) -> list[str]:
    """Those that it reads whole. A split that draws a part for each cell reads the names a slab at a time."""
    return [] if is_by_cell(split) else list(split.by)


def is_by_cell(split: pb.Split) -> bool:
    lists_groups = any(part.groups or part.rest for part in split.parts)
    return split.by in ([NAME], [CELL]) and not lists_groups


def assign(
    dataset: Dataset, split: pb.Split, by_cell: Callable[[], Array] | None, layer: str | None, work: Work
) -> Assignment:
    """It is shared by all the parts of one split. Raises if a part is empty.

    `by_cell` gives the rows that are split by name: with the parts' shares, or equally among parts that list groups.
    """
    limits.within("the number of parts", len(split.parts), limits.FIELDS)
    names, parts = part_names(split), sorted(split.parts, key=lambda part: part.name)
    limits.within("the number of columns", len(split.by), limits.FIELDS)
    for name in (split.take, split.missing) if split.HasField("missing") else (split.take,):
        if name not in names or len(set(names)) < len(names):
            raise Error(f"the split needs one part named {short(name)}; {nearest(name, names)}")
    by_name = any(part.groups or part.rest for part in parts)
    shares = [part.share for part in parts]
    if not by_name and not (all(share > 0 for share in shares) and math.isclose(sum(shares), 1, abs_tol=1e-6)):
        raise Error(f"the split's shares are {shares}; make each positive, and their sum 1")
    edges = np.cumsum(shares)[:-1]

    if not split.by:
        raise Error(f"the split has no by; give a column, or {NAME!r} to split cell by cell")
    if by_cell is not None and is_by_cell(split):
        raise Error("by_cell does nothing in a split that is cell by cell already; leave it out")
    if CELL in columns_of(split):
        raise Error(f"by={CELL!r} draws a part for each cell; give shares, and no other column")

    def build() -> Assignment:
        by = {name: dataset.labels(name, layer, work) for name in columns_of(split)}
        with BUILDS.turn("splitting the cells", _BYTES_A_CELL * dataset.n_cells, work):
            if not by:
                assigned = _by_cell(dataset, edges, split, work)
            elif by_name:
                assigned = _by_listed_groups(by, parts, work)
            else:
                assigned = _by_group(by, key("split", split.seed), lambda keys: _by_share(keys, edges), work)
            for slab in work.slabs(len(assigned)) if split.HasField("missing") else ():
                assigned[slab][assigned[slab] == NO_VALUE] = names.index(split.missing)
            if by_cell is not None:
                assigned[by_cell()] = NO_VALUE  # A part of nothing but these is as good as empty.
            if empty := [name for number, name in enumerate(names) if not (assigned == number).any()]:
                raise Error(f"part {short(empty[0])} of the split is empty; {_FILL_LISTED if by_name else _FILL_SHARE}")
            if by_cell is not None:
                equal = np.arange(1, len(parts)) / len(parts)
                by_names = _by_cell(dataset, equal if by_name else edges, pb.Split(seed=split.seed), work)
                assigned[by_cell()] = by_names[by_cell()]
        return Assignment(assigned, by)

    identity = pb.Split(parts=parts)
    identity.MergeFrom(split)
    del identity.parts[len(parts) :]
    identity.ClearField("take")
    return dataset.results.get(("split", digest(identity.SerializeToString()), layer), build, work)


def _by_group(by: Mapping[str, JoinedColumn], split_key: np.uint64, part_of: PartOf, work: Work) -> Array:
    """Each cell's part, from a hash of the texts of its labels."""
    columns = list(by.values())
    texts = [as_text(column.labels) for column in columns]
    assigned = np.empty(len(columns[0].values), np.int16)
    # With one column, each label is hashed once.
    of_label = part_of(_keys(split_key, texts, [np.arange(len(texts[0]))])) if len(columns) == 1 else None
    for slab in work.slabs(len(assigned)):
        codes = [column.values[slab] for column in columns]
        whole = np.logical_and.reduce([part >= 0 for part in codes])
        codes = [part[whole].astype(np.int64) for part in codes]
        assigned[slab] = NO_VALUE
        assigned[slab][whole] = part_of(_keys(split_key, texts, codes)) if of_label is None else of_label[codes[0]]
    return assigned


def _keys(split_key: np.uint64, texts: list[pa.Array], codes: list[Array]) -> Array:
    """The hash of each combination: text `codes[0][i]` of the first column, `codes[1][i]` of the second, and so on."""
    keys = np.full(len(codes[0]), split_key, np.uint64)
    for labels, chosen in zip(texts, codes, strict=True):
        _hash_texts(keys, *record_addresses(labels), chosen)
    return keys


def _by_share(keys: Array, edges: Array) -> Array:
    points = np.empty(len(keys))
    _points(keys, points)
    return np.searchsorted(edges, points, "right")


def _by_cell(dataset: Dataset, edges: Array, split: pb.Split, work: Work) -> Array:
    assigned = np.empty(dataset.n_cells, np.int16)
    for member, first in zip(dataset.members, dataset.starts.tolist(), strict=False):
        own = assigned[first : first + member.n_cells]
        split_key = key("split", split.seed, member.id) if CELL in split.by else key("split", split.seed)
        for slab in slabs(member.n_cells):
            work.advance(first + slab.start, dataset.n_cells)
            names = as_text(member.column(None, slab.start, slab.stop).array)
            own[slab] = _by_share(_keys(split_key, [names], [np.arange(len(names))]), edges)
    return assigned


def _by_listed_groups(by: Mapping[str, JoinedColumn], parts: list[pb.Split.Part], work: Work) -> Array:
    rest = [number for number, part in enumerate(parts) if part.rest]
    if len(rest) > 1 or any(part.share or len(part.groups) % len(by) for part in parts):
        raise Error("the split's parts must be all shares, or all lists of groups with at most one 'rest'")
    values = [value for part in parts for value in part.groups]
    codes = [_codes(values[place :: len(by)], name, by[name]) for place, name in enumerate(by)]
    keys = _keys(_LISTING_KEY, [as_text(column.labels) for column in by.values()], codes)
    owners = np.repeat(np.arange(len(parts)), [len(part.groups) // len(by) for part in parts])
    listed, firsts, places = np.unique(keys, return_index=True, return_inverse=True)
    occurs = np.zeros(len(listed) + 1, np.bool_)

    def shown(groups: Array) -> str:
        spelled = (tuple(values[group * len(by) : (group + 1) * len(by)]) for group in groups.tolist())
        return some(group if len(by) > 1 else group[0] for group in spelled)

    def part_of(keys: Array) -> Array:
        found = np.searchsorted(listed, keys)
        found[np.append(listed, _LISTING_KEY)[found] != keys] = len(listed)
        occurs[found] = True
        return np.append(owners[firsts], rest[0] if rest else UNLISTED)[found]

    if len(twice := np.flatnonzero(owners != owners[firsts][places])):
        raise Error(f"the split lists {shown(twice)} in two parts; list each group once")
    assigned = _by_group(by, _LISTING_KEY, part_of, work)
    if len(absent := firsts[~occurs[:-1]]):
        raise Error(f"the split lists {shown(absent)}, which no cell has; give values of {some(by)}, in that order")
    return assigned


def _codes(values: list[str], name: str, column: JoinedColumn) -> Array:
    assert column.labels is not None
    found = np.array(find(values, column.labels), np.int64)
    if (found < 0).any():
        value = values[int(found.argmin())]
        raise Error(f"the split lists {short(value)}, which {name!r} lacks; {nearest_label(value, column.labels)}")
    return found


@kernel
def _hash_texts(keys: Array, addresses: Array, sizes: Array, chosen: Array) -> None:
    for i in range(len(keys)):
        keys[i] = hash_bytes(keys[i], addresses[chosen[i]], sizes[chosen[i]])


@kernel
def _points(keys: Array, points: Array) -> None:
    for i in range(len(points)):
        points[i] = uniform(keys[i], 0)
