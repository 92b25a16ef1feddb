"""Finds sources that hold the same cells: copies, subsets and merges of one another.

Names alone prove nothing, since samples share barcodes by chance. So a few of each source's cells are looked for by
name in the others, and where they are found their rows are compared. The work is bounded whatever the dataset's size.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cellfeed_proto.native import Array
from cellfeed_server.dataset.dataset import Dataset
from cellfeed_server.dataset.members import Member
from cellfeed_server.dataset.text import as_text
from cellfeed_server.dataset.work import Work
from cellfeed_server.store import packing

_MOST_SOURCES = 1_000  # Among more, only exact copies are found.
_MOST_NAMES = 10_000_000  # Past this, each source is searched only as far as its share of them.
_MOST_ROWS = 2_048
_NAMES_AT_ONCE = 1 << 17
_PROBE_RUNS, _PROBE_RUN = 16, 4
_COMPARED = 8  # Cells, for each pair of sources.
_TELLING_VALUES = 8  # So many equal values are no accident.
_TELLING_GENES = 20  # Nor are so many genes on and off alike, as after normalising.

Pair = tuple[int, int]


@dataclass
class _Found:
    pairs: list[tuple[str, str]]
    nbytes: int = 0


class _Cell(NamedTuple):
    columns: Array
    values: Array


def pairs_with_the_same_cells(dataset: Dataset, work: Work) -> list[tuple[str, str]]:
    def search() -> list[Pair]:
        originals, pairs = _copies(dataset.members)
        comparable = [number for number in originals if "X" in dataset.members[number].views]
        if 1 < len(comparable) <= _MOST_SOURCES:
            pairs |= _confirmed(dataset, _namesakes(dataset, comparable, work), work)
        return sorted(pairs)

    def find() -> _Found:
        pairs = search() if dataset.remembered is None else dataset.remembered.facts("same cells", search)
        return _Found([(dataset.members[one].id, dataset.members[other].id) for one, other in pairs])

    return dataset.results.get("same cells", find, work).pairs


def _copies(members: list[Member]) -> tuple[list[int], set[Pair]]:
    """The first of each set of sources with equal samples, and each other one paired with it."""
    first: dict[tuple[object, ...], int] = {}
    pairs = set()
    for number, member in enumerate(members):
        view = member.views.get("X") or next(iter(member.views.values()), None)
        blank = view is not None and view.sample.counts is None
        mark = (number,) if blank else (member.n_cells, member.names_digest, view and view.sample.digest)
        if member.n_cells and first.setdefault(mark, number) != number:
            pairs.add((first[mark], number))
    return list(first.values()), pairs


def _namesakes(dataset: Dataset, numbers: list[int], work: Work) -> dict[Pair, list[Pair]]:
    """For pairs of sources, some pairs of the dataset's rows that have one name."""
    runs, depth = min(max(256 // len(numbers), 2), _PROBE_RUNS), _depth(dataset, numbers)
    probes: dict[str, list[Pair]] = defaultdict(list)
    for number in numbers:
        work.advance(0, 0)
        for row, name in _probes(dataset.members[number], runs).items():
            probes[name].append((number, int(dataset.starts[number]) + row))
    wanted, found = pa.array(list(probes), pa.large_string()), defaultdict[Pair, list[Pair]](list)
    for number in numbers:
        member, first = dataset.members[number], int(dataset.starts[number])
        for start in range(0, min(member.n_cells, depth), _NAMES_AT_ONCE):
            work.advance(first + start, dataset.n_cells)
            names = as_text(member.column(None, start, min(start + _NAMES_AT_ONCE, member.n_cells, depth)).array)
            hits = np.flatnonzero(pc.is_in(names, wanted).to_numpy(zero_copy_only=False))[:_MOST_ROWS]
            for row, name in zip(hits.tolist(), names.take(hits).to_pylist(), strict=True):
                for owner, probe in probes[name][:_PROBE_RUNS]:
                    if owner != number and len(found[owner, number]) < _COMPARED:
                        found[owner, number].append((probe, first + start + row))
    return found


def _depth(dataset: Dataset, numbers: list[int]) -> int:
    """How many of each source's names are searched."""
    sizes = [dataset.members[number].n_cells for number in numbers]
    return max(sizes) if sum(sizes) <= _MOST_NAMES else _MOST_NAMES // len(numbers)


def _probes(member: Member, runs: int) -> dict[int, str]:
    """The names of runs of cells from all over a source, by row."""
    probes: dict[int, str] = {}
    with member.reading(), member.source.session():
        for start in np.unique(np.linspace(0, max(member.n_cells - _PROBE_RUN, 0), runs).astype(np.int64)).tolist():
            names = as_text(member.column(None, start, min(start + _PROBE_RUN, member.n_cells)).array)
            probes |= {row: name for row, name in enumerate(names.to_pylist(), start) if name is not None}
    return probes


def _confirmed(dataset: Dataset, namesakes: dict[Pair, list[Pair]], work: Work) -> set[Pair]:
    """The pairs of sources whose namesakes have equal rows. Those with the most namesakes are compared first."""
    rows, chosen = set[int](), {}
    for pair, cells in sorted(namesakes.items(), key=lambda item: -len(item[1])):
        if len(rows) < _MOST_ROWS:
            chosen[pair] = cells
            rows.update(*cells)
    read, axis, pairs = _read(dataset, sorted(rows), work), dataset.layers["X"].axis, set()
    measured: dict[str, Array] = {}
    for pair, cells in chosen.items():
        lists = [dataset.members[number].views["X"].genes for number in pair]
        for genes in (genes for genes in lists if genes.digest not in measured):
            measured[genes.digest] = axis.held_by(genes)
        common = measured[lists[0].digest] & measured[lists[1].digest]
        if _alike([(read[one], read[other]) for one, other in cells], common):
            pairs.add((min(pair), max(pair)))
    return pairs


def _read(dataset: Dataset, rows: list[int], work: Work) -> dict[int, _Cell]:
    layer, cells = dataset.layers["X"], list[_Cell]()
    for records in dataset.store.scan(dataset.matrix_track("X"), np.array(rows, np.int64), work.stop):
        indptr, columns, values = packing.unpack(records, len(layer.axis.stored), layer.dtype)
        cells += map(_Cell, np.split(columns, indptr[1:-1]), np.split(values, indptr[1:-1]))
    return dict(zip(rows, cells, strict=True))


def _alike(namesakes: list[tuple[_Cell, _Cell]], common: Array) -> bool:
    """Whether most cells that are not empty agree on the genes that both sources have, and on enough of them."""
    compared = agreeing = evidence = 0
    n_common = np.count_nonzero(common)
    for pair in namesakes:
        one, other = (_Cell(*(part[common[cell.columns]] for part in cell)) for cell in pair)
        compared += bool(len(one.columns) or len(other.columns))
        telling = _TELLING_GENES <= len(one.columns) <= n_common // 2
        if len(one.columns) and np.array_equal(one.columns, other.columns):
            agrees = bool(telling) or np.array_equal(one.values, other.values)
            agreeing, evidence = agreeing + agrees, evidence + agrees * len(one.columns)
    return 2 * agreeing > compared and evidence >= _TELLING_VALUES
