"""Finds sources that hold the same cells: copies, subsets and merges of one another.

Names alone prove nothing, since samples share barcodes by chance, and merging changes them. So rows are compared. A
small selection has all of its rows hashed. In a large one, a bounded number of cells are looked for in the other
sources, by name, by the length of their rows, and at the sources' ends.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cellfeed_proto.findings import CELLS, Finding
from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array
from cellfeed_server.arrow import as_text
from cellfeed_server.catalog.record import View
from cellfeed_server.dataset.dataset import Dataset
from cellfeed_server.dataset.members import Member
from cellfeed_server.query.selection import Selection, Selector
from cellfeed_server.store import packing
from cellfeed_server.work import Work

_HASHED_ENTRIES = 4_000_000
_END_ENTRIES = 1_000_000
_MOST_SOURCES, _SAMPLED_SOURCES = 1_000, 32  # Among more than the first, a sample is searched.
_MOST_CELLS = 10_000_000  # Past this, each source is searched only as far as its share of them.
_NAMES_AT_ONCE = 1 << 17
_PROBE_RUNS, _PROBE_RUN = 16, 4
_MOST_NAMESAKES, _COMPARED = 2_048, 8  # Rows in all, and cells for each pair of sources.
_ROWS_OF_ONE_LENGTH, _ROWS_TO_COUNT = 96, 1_024  # Read to find a copy, and then to estimate how many there are.
_TELLING_NAMESAKES = 8  # So many equal values, in cells of one name, are no accident.
_TELLING_VALUES = 20  # Nor are so many in any two cells.
_TELLING_GENES = 50  # Nor so many genes on and off alike, as after normalising.
_MOST_NAMED = 5  # Pairs of sources.
_BARCODE = re.compile(r"[ACGT]{12,}")
_SHORTEST_NAME = 8  # Of what is left of a longer one.
_SEPARATOR = re.compile(r"[-_:.#+| ]")

Pair = tuple[int, int]
Copies = dict[Pair, int]  # For two sources' numbers, about how many cells both hold.


class _Cell(NamedTuple):
    columns: Array
    values: Array


def in_selection(selector: Selector, selections: list[Selection]) -> Iterator[Finding]:
    """Copies may fall on two sides of a split, so all of its parts count."""
    dataset, work = selector.dataset, selector.work
    numbers = sorted({number for selection in selections for number in selection.whole.sources})
    search = _Search(dataset, selector.layer or "X", work)
    if suspects := search.suspects(numbers, sum(selection.whole.n_cells for selection in selections)):
        lists = [selector.select(selection.whole.wanted).sorted for selection in selections]
        key = ("copies", search.layer, *(selection.whole.key for selection in selections))
        found = dataset.results.fact(key, lambda: search.within(suspects, lists), work)
        yield from _findings(dataset, found)


def between(dataset: Dataset, one: Array, other: Array, work: Work) -> int:
    """About how many cells two masks over the dataset, which share no row, have in common through copies."""
    spans = list(enumerate(pairwise(dataset.starts.tolist())))
    sides = [{number for number, (start, stop) in spans if mask[start:stop].any()} for mask in (one, other)]
    search, either = _Search(dataset, "X", work), one | other
    if not (suspects := search.suspects(sorted(sides[0] | sides[1]), int(np.count_nonzero(either)))):
        return 0
    copies = search.within(suspects, [np.flatnonzero(either)])
    return sum(count for pair, count in copies.items() if all(not side.isdisjoint(pair) for side in sides))


def in_dataset(dataset: Dataset, largest_pass: int, work: Work) -> Iterator[Finding]:
    """Of a source that can only be read whole and has over `largest_pass` entries, only namesakes' rows are read."""
    numbers = [number for number, member in enumerate(dataset.members) if member.n_cells]
    if len(numbers) > 1:
        yield from _findings(dataset, _Search(dataset, "X", work, largest_pass).among(numbers))


def _findings(dataset: Dataset, copies: Copies) -> Iterator[Finding]:
    worst = sorted(copies, key=lambda pair: -copies[pair])
    for place, pair in enumerate(worst[:_MOST_NAMED], 1):
        ids = tuple(dataset.members[number].id for number in sorted(pair, key=lambda n: dataset.members[n].n_cells))
        cause = f"they hold the same cells, about {copies[pair]:,} of those in {ids[0]!r}"
        cause += ", which would come twice and fall on both sides of a split"
        if place == _MOST_NAMED and len(worst) > place:
            cause += f" (and so do {len(worst) - place:,} more pairs of sources)"
        remedy = "serve only one of the two, or leave one out with a filter on feed_source"
        yield Finding("same_cells", cause, remedy, CELLS, ids)


class _Search:
    def __init__(self, dataset: Dataset, layer: str, work: Work, largest_pass: float = np.inf) -> None:
        self._largest_pass = largest_pass
        self._dataset, self.layer, self._work = dataset, layer, work
        self._views = dataset.layers[layer].views if layer in dataset.layers else {}
        self._members, self._starts = dataset.members, dataset.starts
        self._kept: dict[int, Array] = {}  # The rows of each source that count, where that is not all of them.

    def is_small(self, numbers: list[int], n_cells: int) -> bool:
        """Whether so many cells of these sources can all be hashed."""
        views = (self._views.get(self._members[number]) for number in numbers)
        longest = max((view.sample.row_entries for view in views if view is not None), default=0)
        return len(numbers) <= _MOST_SOURCES and n_cells * longest <= _HASHED_ENTRIES

    def suspects(self, numbers: list[int], n_cells: int) -> list[int]:
        """Of the sources that hold so many selected cells, those whose selected cells are worth a search."""
        if len(numbers) < 2:
            return []
        if self.is_small(numbers, n_cells):
            return numbers
        return sorted({number for pair in self.among(numbers) for number in pair})

    def among(self, numbers: list[int]) -> Copies:
        """In all cells of some sources. It is shared between queries, and kept in the disk cache."""
        name = f"copies {self.layer} {self._largest_pass} {digest(np.array(numbers))}"

        def listed() -> list[tuple[int, int, int]]:
            return [(*pair, count) for pair, count in self._search(numbers).items()]

        found = self._dataset.results.fact(name, listed, self._work, self._dataset.learnt(name, fewest_sources=2))
        return {(one, other): count for one, other, count in found}

    def within(self, numbers: list[int], lists: list[Array | None]) -> Copies:
        """In those of the sources' cells that some list of ascending rows has. None stands for all rows."""
        given = [rows for rows in lists if rows is not None]
        for number in numbers if len(given) == len(lists) else ():
            start, stop = self._starts[number : number + 2].tolist()
            parts = [rows[slice(*rows.searchsorted(np.array([start, stop], rows.dtype)))] for rows in given]
            if len(own := np.unique(np.concatenate(parts)).astype(np.int64) - start) < stop - start:
                self._kept[number] = own
        return self._search(numbers) if self._kept else self.among(numbers)

    def _size(self, number: int) -> int:
        return len(self._kept[number]) if number in self._kept else self._members[number].n_cells

    def _search(self, numbers: list[int]) -> Copies:
        originals, copies = self._whole_copies(numbers)
        numbers = [number for number in originals if self._members[number] in self._views]
        if len(numbers) < 2:
            return copies
        if self.is_small(numbers, sum(map(self._size, numbers))):
            return copies | self._by_name(numbers) | self._by_hash({number: self._rows(number) for number in numbers})
        sample = self._sample(numbers)
        lengths = self._lengths(sample)
        if len(lengths) < len(sample) or len({self._view(number).genes.digest for number in sample}) > 1:
            copies |= self._by_ends(sample)
        return copies | self._by_name(numbers if len(numbers) <= _MOST_SOURCES else sample) | self._by_length(lengths)

    def _view(self, number: int) -> View:
        return self._views[self._members[number]]

    def _by_ends(self, numbers: list[int]) -> Copies:
        """For where lengths say nothing. A merge begins as one of its parts does, and ends as one does."""
        ends = {}
        for number in numbers:
            matrix, rows = self._view(number).facts, self._rows(number)
            if not matrix.whole_pass or (matrix.stored or 0) <= self._largest_pass:
                share = _END_ENTRIES / len(numbers) / max(self._view(number).sample.row_entries, 1)
                size = max(int(share) // 2, _PROBE_RUN)
                ends[number] = np.union1d(rows[:size], rows[-size:])
        found = self._by_hash(ends) if len(ends) > 1 else {}
        # Only one end of the smaller source can meet the other's.
        return {
            pair: min(round(min(2 * count / len(ends[number]), 1) * self._size(number)) for number in pair)
            for pair, count in found.items()
        }

    def _sample(self, numbers: list[int]) -> list[int]:
        """A merge is larger than its parts, so half are the largest."""
        if len(numbers) <= _SAMPLED_SOURCES:
            return numbers
        half = _SAMPLED_SOURCES // 2
        spread = np.linspace(0, len(numbers) - 1, half).astype(np.int64)
        return sorted({*sorted(numbers, key=self._size)[-half:], *(numbers[place] for place in spread)})

    def _whole_copies(self, numbers: list[int]) -> tuple[list[int], Copies]:
        """The first of each set of sources whose samples are equal, and each other one paired with it."""
        first: dict[tuple[object, ...], int] = {}
        copies = {}
        for number in numbers:
            member = self._members[number]
            view = self._views.get(member) or next(iter(member.layers.values()), None)
            mark: tuple[object, ...]
            if view is None:
                mark = (member.n_cells, member.record.names_digest)
            elif view.sample.row_entries >= _TELLING_VALUES and member.n_cells > _PROBE_RUN:
                mark = (member.n_cells, view.sample.digest, view.facts.stored)
            else:
                mark = (member.n_cells, view.sample.digest, view.facts.stored, member.record.names_digest)
            if number in self._kept or (view is not None and view.sample.counts is None):
                mark = (number,)
            if first.setdefault(mark, number) != number:
                copies[first[mark], number] = member.n_cells
        return list(first.values()), copies

    def _rows(self, number: int) -> Array:
        return self._kept.get(number, np.arange(self._members[number].n_cells))

    def _held(self, number: int) -> Array:
        return self._dataset.layers[self.layer].held_by(self._view(number).genes)

    def _scan(self, rows: Array) -> Iterator[packing.Unpacked]:
        """By way of the cache, where the stream will find them."""
        layer = self._dataset.layers[self.layer]
        for records in self._dataset.store.scan(self._dataset.matrix_track(layer), rows, self._work.stop):
            yield packing.unpack(records, len(layer.axis.stored), layer.dtype)

    def _by_hash(self, rows_of: dict[int, Array]) -> Copies:
        """On the genes that all the sources have, since a merge may keep only those."""
        lists = {self._view(number).genes.digest: number for number in rows_of}
        common = np.logical_and.reduce([self._held(number) for number in lists.values()])
        if np.count_nonzero(common) < _TELLING_GENES:
            common[:] = True
        rows = np.concatenate([own + self._starts[number] for number, own in rows_of.items()])
        return self._equal_rows(rows, np.hstack([_hashes(part, common) for part in self._scan(rows)]))

    def _equal_rows(self, rows: Array, hashes: Array) -> Copies:
        owners = self._starts.searchsorted(rows, "right") - 1
        by_values, by_genes = (_shared_hashes(kind, owners) for kind in hashes)
        return {pair: max(by_values[pair], by_genes[pair]) for pair in by_values | by_genes}

    def _lengths(self, numbers: list[int]) -> dict[int, Array]:
        """Of the rows of the sources that can say. Those that do not count have 0."""
        depth, lengths = self._depth(numbers), {}
        for number in numbers:
            self._work.check()
            with (member := self._members[number]).reading():
                found = self._views[member].matrix.row_lengths(min(member.n_cells, depth))
            if found is not None:
                lengths[number] = found
            if found is not None and number in self._kept:
                found[np.isin(np.arange(len(found)), self._kept[number], invert=True)] = 0
        return lengths

    def _by_length(self, lengths: dict[int, Array]) -> Copies:
        """A cell and its copy have rows of one length, and few other cells have the rarest lengths."""
        if len(lengths) < 2 or not self._compare_rare(lengths, _ROWS_OF_ONE_LENGTH):
            return {}
        return self._compare_rare(lengths, _ROWS_TO_COUNT)

    def _compare_rare(self, lengths: dict[int, Array], budget: int) -> Copies:
        """Reads all rows of the rarest lengths that several sources have, up to about `budget` rows."""
        width = max(int(own.max(initial=0)) for own in lengths.values()) + 1
        counts = np.array([np.bincount(own, minlength=width) for own in lengths.values()])
        counts[:, :_TELLING_VALUES] = 0
        totals, is_shared = counts.sum(0), np.count_nonzero(counts, axis=0) > 1
        chosen = np.zeros(width, np.bool_)
        for own in counts:
            rarest = np.flatnonzero(is_shared & (own > 0))
            rarest = rarest[np.argsort(totals[rarest], kind="stable")]
            affordable = np.cumsum(totals[rarest]) <= budget / len(counts)
            chosen[rarest[affordable | ((np.arange(len(rarest)) == 0) & (totals[rarest] <= budget / 4))]] = True
        rows = np.concatenate([np.flatnonzero(chosen[own]) + self._starts[number] for number, own in lengths.items()])
        if not len(rows):
            return {}
        layer = self._dataset.layers[self.layer]
        track = self._dataset.matrix_track(layer)
        records = self._dataset.store.read_through(track, rows, admit=False)  # Not each row's whole page.
        n_genes = len(layer.axis.stored)
        hashes = _hashes(packing.unpack(records, n_genes, layer.dtype), np.ones(n_genes, np.bool_))
        counts_of, copies = dict(zip(lengths, counts, strict=True)), Copies()
        for pair, found in self._equal_rows(rows, hashes).items():
            possible = np.minimum(counts_of[pair[0]], counts_of[pair[1]])  # Copies, of each length.
            share = found / max(int(possible[chosen].sum()), 1)
            copies[pair] = max(round(min(share, 1) * int(possible.sum())), 1)
        return copies

    def _depth(self, numbers: list[int]) -> int:
        """How many of each source's cells are searched."""
        sizes = [self._members[number].n_cells for number in numbers]
        return max(sizes) if sum(sizes) <= _MOST_CELLS else _MOST_CELLS // len(numbers)

    def _by_name(self, numbers: list[int]) -> Copies:
        """This also finds copies in formats that do not give their rows' lengths, and those cut to other genes."""
        namesakes, shares = self._namesakes(numbers)
        rows, chosen = set[int](), {}
        for pair, cells in sorted(namesakes.items(), key=lambda item: -len(item[1])):
            if len(rows) < _MOST_NAMESAKES:
                chosen[pair] = cells
                rows.update(*cells)
        read: list[_Cell] = []
        for indptr, columns, values in self._scan(np.array(sorted(rows), np.int64)):
            read += map(_Cell, np.split(columns, indptr[1:-1]), np.split(values, indptr[1:-1]))
        cell_at, copies = dict(zip(sorted(rows), read, strict=True)), Copies()
        for (owner, other), cells in chosen.items():
            if _alike([(cell_at[one], cell_at[twin]) for one, twin in cells], self._held(owner) & self._held(other)):
                count = min(max(round(shares[owner, other] * self._size(owner)), 1), self._size(other))
                copies[min(owner, other), max(owner, other)] = count
        return copies

    def _namesakes(self, numbers: list[int]) -> tuple[dict[Pair, list[Pair]], dict[Pair, float]]:
        """For a source and another, some pairs of rows with one name, and the share of the first's that have one."""
        runs, depth = min(max(256 // len(numbers), 2), _PROBE_RUNS), self._depth(numbers)
        probes: dict[str, list[Pair]] = defaultdict(list)
        n_probes = {}
        for number in numbers:
            self._work.advance(0, 0)
            names = _probes(self._members[number], runs, self._kept.get(number))
            n_probes[number] = len(names)
            for row, name in names.items():
                for spelling in _before_merging(name):
                    probes[spelling].append((number, int(self._starts[number]) + row))
        wanted = pa.array(list(probes), pa.large_string())
        found: dict[Pair, dict[int, int]] = defaultdict(dict)
        for number in numbers:
            for row, name in self._named(number, wanted, depth):
                for owner, probe in probes[name][:_PROBE_RUNS]:
                    if owner != number:
                        found[owner, number].setdefault(probe, row)
        shares = {pair: len(cells) / n_probes[pair[0]] for pair, cells in found.items()}
        return {pair: list(cells.items())[:_COMPARED] for pair, cells in found.items()}, shares

    def _named(self, number: int, wanted: pa.Array, depth: int) -> Iterator[tuple[int, str]]:
        """The dataset's rows in one source that have a wanted name."""
        member, first = self._members[number], int(self._starts[number])
        for start in range(0, min(member.n_cells, depth), _NAMES_AT_ONCE):
            self._work.advance(first + start, self._dataset.n_cells)
            names = as_text(member.column(None, start, min(start + _NAMES_AT_ONCE, member.n_cells, depth)).array)
            hits = np.flatnonzero(pc.is_in(names, wanted).to_numpy(zero_copy_only=False))
            if number in self._kept:
                hits = hits[np.isin(start + hits, self._kept[number])]
            hits = hits[:_MOST_NAMESAKES]
            yield from zip((first + start + hits).tolist(), names.take(hits).to_pylist(), strict=True)


def _probes(member: Member, runs: int, kept: Array | None) -> dict[int, str]:
    """The names of runs of cells from all over a source, by row."""
    places = np.linspace(0, max((member.n_cells if kept is None else len(kept)) - _PROBE_RUN, 0), runs).astype(np.int64)
    probes: dict[int, str] = {}
    with member.reading(), member.source.session():
        for start in np.unique(places if kept is None else kept[places]).tolist():
            names = as_text(member.column(None, start, min(start + _PROBE_RUN, member.n_cells)).array)
            probes |= {row: name for row, name in enumerate(names.to_pylist(), start) if name is not None}
    return probes if kept is None else {row: probes[row] for row in np.intersect1d(list(probes), kept).tolist()}


def _before_merging(name: str) -> set[str]:
    """What a cell may have been called before a sample's name or number was put at either end. 10x's end in -1."""
    cuts, least = [match.start() for match in _SEPARATOR.finditer(name)], min(len(name) / 2, _SHORTEST_NAME)
    parts = {*(name[:cut] for cut in cuts[-4:]), *(name[cut + 1 :] for cut in cuts[:4])}
    barcodes = (barcode + ending for barcode in _BARCODE.findall(name) for ending in ("", "-1"))
    return {name, *(part for part in parts if len(part) >= least), *barcodes}


def _alike(namesakes: list[tuple[_Cell, _Cell]], common: Array) -> bool:
    """Whether most cells that are not empty agree on the genes that both sources have, and on enough of them."""
    compared = agreeing = evidence = 0
    n_common = np.count_nonzero(common)
    for pair in namesakes:
        one, other = (_Cell(*(part[common[cell.columns]] for part in cell)) for cell in pair)
        compared += bool(len(one.columns) or len(other.columns))
        telling = _TELLING_VALUES <= len(one.columns) <= n_common // 2
        if len(one.columns) > 2 and np.array_equal(one.columns, other.columns):
            agrees = bool(telling) or np.array_equal(one.values, other.values)
            agreeing, evidence = agreeing + agrees, evidence + agrees * len(one.columns)
    return 2 * agreeing > compared and evidence >= _TELLING_NAMESAKES


def _hashes(rows: packing.Unpacked, common: Array) -> Array:
    """Two for each row: of its values, and of which genes it has. Each is 0 if it would prove nothing."""
    indptr, columns, values = rows
    weights = np.random.default_rng(0).integers(1, 1 << 63, len(common), np.uint64) * common
    by_gene = weights[columns]
    bits = values.astype(np.float32).view(np.uint32).astype(np.uint64)

    def row_sums(terms: Array) -> Array:
        return np.diff(np.concatenate((np.zeros(1, terms.dtype), np.cumsum(terms)))[indptr])

    lengths = row_sums(common[columns].astype(np.int64))
    telling_genes = (lengths >= _TELLING_GENES) & (2 * lengths <= np.count_nonzero(common))
    return np.stack(
        [row_sums(by_gene * (2 * bits + 1)) * (lengths >= _TELLING_VALUES), row_sums(by_gene) * telling_genes]
    )


def _shared_hashes(hashes: Array, owners: Array) -> Counter[Pair]:
    """How many hashes each two sources have in common. One that a source repeats is a pattern, and not a cell."""
    order = np.argsort(hashes, kind="stable")
    order = order[hashes[order] != 0]
    _, firsts, counts = np.unique(hashes[order], return_index=True, return_counts=True)
    shared = Counter[Pair]()
    for size in np.unique(counts[counts > 1]).tolist():
        groups = owners[order[firsts[counts == size, None] + np.arange(size)]]
        for group, times in zip(*np.unique(groups, axis=0, return_counts=True), strict=True):
            if np.diff(group).all():
                shared.update(dict.fromkeys(combinations(group[:_SAMPLED_SOURCES].tolist(), 2), int(times)))
    return shared
