"""A dataset's matrices, arrays and texts, as tracks for the caches."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any
from weakref import WeakSet

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cellfeed_proto.findings import CELLS, Subject
from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array
from cellfeed_proto.rowcodec.encoder import MAX_HEADER
from cellfeed_proto.rowcodec.forms import carrier
from cellfeed_server.arrow import text_digest
from cellfeed_server.catalog.record import SourceUse
from cellfeed_server.dataset.annotations import Annotations
from cellfeed_server.dataset.members import Member
from cellfeed_server.dataset.packings import TOTAL_BYTES, KnownPackings, OtherPackings, Packing, SameFiles, with_totals
from cellfeed_server.migrations import unlike_old_numbers, unlike_old_texts
from cellfeed_server.sources.base import CsrRows, Matrix, Stored, UnreadRows
from cellfeed_server.store import packing
from cellfeed_server.store.policy import Place
from cellfeed_server.store.records import Records, joined
from cellfeed_server.store.store import Store
from cellfeed_server.store.track import Segment, Tally, Track
from cellfeed_server.store.whole_pass import WholePass

_TEXT_ROWS = 4096
_TEXT_BYTES = 256 << 10
_MOST_SHARE = 1 / 2  # Of a layer's genes. A larger subset saves too little to be worth a cache of its own.
_MEASURED_ROWS = 64
TextReader = Callable[[Member, int, int], pa.Array]  # A source's texts, from a start to a stop.


@dataclass(frozen=True, eq=False)
class Caches:
    """What all the datasets that have been served under one name share, so that caches and counts outlive growth."""

    store: Store
    usage: SourceUse
    tally: Tally
    packings: KnownPackings
    most_kept_bytes: int  # Of one dataset's idle results.

    def track(self, name: Subject, segments: list[Segment]) -> Track:
        """Of anything but a matrix."""
        return Track(segments, self.tally, family=(self, name), borrowing=SameFiles(self.store))


def matrix_track(own: Packing, members: list[Member], caches: Caches) -> Track:
    caches.packings.add(own)
    return Track(
        [matrix_segment(member, own, caches.store) for member in members],
        caches.tally,
        sum_rows=partial(packing.totals, dtype=own.dtype) if own.name.kind == "layer" else None,
        family=(caches, own.name),
        borrowing=OtherPackings(caches.store, own, members, caches.packings),
    )


def matrix_segment(member: Member, own: Packing, store: Store) -> Segment:
    """A source that lacks a modality gives empty rows. One that lacks a layer cannot be read."""
    if own.name not in member.matrices:
        return _empty_rows(member, own) if own.name.kind == "modality" else Segment(member.n_cells, None)
    view = member.matrices[own.name]
    facts = view.facts
    kernel_reads = facts.kernel_reads and facts.dtype == carrier(own.dtype)  # Widening values takes a whole block.

    def pack(block: CsrRows | UnreadRows) -> Records:
        mapping = own.axis.mapping(view.genes, facts.n_columns)
        return packing.pack(block, facts.n_columns, mapping, own.width, own.dtype, refuse_na=True)

    def read(rows: Array) -> Records:
        with member.reading():
            if kernel_reads:
                return view.paged.read_into(pack, rows)
            return joined([pack(block) for block in view.paged.read_in_parts(rows)])

    def bands() -> Iterator[Records]:
        unpacked = view.paged.bands()
        member.record.check()  # Before any row reaches the disk cache.
        return map(pack, unpacked)

    row_bytes = view.sample.row_bytes
    if own.name.kind == "modality":  # A 10x file's sample is of all its types of feature.
        row_bytes = min(row_bytes, MAX_HEADER + own.dtype.itemsize * len(view.genes.names))
    file = own.file(member)
    segment = partial(
        Segment,
        n_rows=member.n_cells,
        file=file,
        row_bytes=row_bytes,
        row_entries=view.sample.row_entries,
        chunk_rows=facts.chunk_rows,
        host=member.host,
    )
    if facts.whole_pass:
        whole = WholePass(bands, member.reading, store.disk, file, member.n_cells, row_bytes)
        return segment(read=whole.read, prepare=whole.prepare, whole_pass=True, kept=whole.lender)
    return segment(
        read=read,
        aligned=facts.aligned,
        prepare=_Preparing(member, lambda: view.paged),
        kernel_reads=kernel_reads,
        whole_bands=facts.whole_bands,
    )


def _empty_rows(member: Member, own: Packing) -> Segment:
    def read(rows: Array) -> Records:
        empty = CsrRows(np.zeros(len(rows) + 1, np.int64), np.empty(0, np.int32), np.empty(0, own.dtype))
        return packing.pack(empty, own.width, None, own.width, own.dtype)

    return Segment(
        member.n_cells, read, member.record.cache_file("empty rows", own.axis.digest, str(own.dtype)), MAX_HEADER
    )


@dataclass(slots=True)
class _Preparing:
    """Calls do nothing once one has succeeded."""

    member: Member
    part: Callable[[], Matrix | Stored]
    done: bool = False

    def __call__(self) -> None:
        if not self.done:
            with self.member.reading():
                self.part().prepare()
            self.done = True


def is_worth_caching(cut: Array) -> bool:
    return int(np.count_nonzero(cut >= 0)) <= _MOST_SHARE * len(cut)


@dataclass(eq=False)
class GeneSubset:
    """A few of a layer's genes as a track of their own, so that the caches hold only those."""

    track: Track
    nbytes: int
    is_measured: bool = False

    def measure(self, store: Store, row: int) -> None:
        """Corrects the estimate of size from the rows at `row`. Chosen genes are often far commoner than the rest."""
        track = self.track
        number = int(np.searchsorted(track.segment_starts, row, "right")) - 1
        if self.is_measured or track.segments[number].read is None:
            return
        rows = np.arange(row, min(row + _MEASURED_ROWS, track.segment_starts[number + 1]))
        cached = None if store.level is None else store.level.read(track, rows)
        track.note_size(number, cached or track.read(number, rows))
        self.is_measured = True


def gene_subset(
    own: Packing, whole: Track, members: list[Member], caches: Caches, siblings: WeakSet[Track]
) -> GeneSubset:
    """`whole` is the layer's own track, and `siblings` holds the tracks of all its subsets."""
    store = caches.store
    share = np.count_nonzero(own.cut >= 0) / len(own.cut)

    def read(first_row: int, rows: Array) -> Records:
        # Whole rows are cached too only if other jobs are about to need them.
        is_shared = whole.users > 0 or sum(track.users > 0 for track in list(siblings)) > 1
        records = store.read_through(whole, rows + first_row, admit=is_shared)
        return with_totals(packing.recut(records, own.cut, own.width, own.dtype), records.totals)

    def prepare(number: int) -> None:
        rows = np.arange(*whole.segment_starts[number : number + 2])
        is_lent = (whole.lent_from(whole.pages_holding(rows)) != Place.WINDOW).all()
        if not is_lent and store.cached(whole, rows) < len(rows):
            whole.segments[number].prepare()

    def segment(number: int, uncut: Segment) -> Segment:
        """It keeps the whole rows' pages, which also decide each row's replica."""
        return replace(
            uncut,
            read=uncut.read and partial(read, int(whole.segment_starts[number])),
            file=uncut.file and own.file(members[number]),
            row_bytes=uncut.row_bytes * share + TOTAL_BYTES,
            prepare=cache(partial(prepare, number)),
            kept=None,
        )

    track = Track(
        [segment(number, uncut) for number, uncut in enumerate(whole.segments)],
        caches.tally,
        family=(caches, own.name, text_digest(own.wanted)),
        borrowing=OtherPackings(store, own, members, caches.packings),
    )
    siblings.add(track)
    return GeneSubset(track, own.cut.nbytes + track.table_bytes)


def array_segment(member: Member, name: str, dtype: np.dtype[Any]) -> Segment:
    """A record is one cell's entry, in C order."""
    if name not in member.record.arrays:
        return Segment(member.n_cells, None)
    facts = member.record.arrays[name]
    array = partial(member.record.reader.paged_array, name)
    entries = math.prod(facts.entry_shape)

    def read(rows: Array) -> Records:
        with member.reading():
            data = array().take(rows).astype(dtype, copy=False) if entries else np.empty(0, dtype)
        return Records(np.arange(len(rows) + 1) * entries * dtype.itemsize, data.reshape(-1).view(np.uint8))

    return Segment(
        member.n_cells,
        read,
        file=member.record.cache_file("obsm", name, str(dtype), *unlike_old_numbers(member.facts.format, facts.dtype)),
        row_bytes=entries * dtype.itemsize,
        row_entries=entries,
        chunk_rows=max(1, min(facts.chunk, member.n_cells)),
        prepare=_Preparing(member, array),
        host=member.host,
    )


def joined_segment(member: Member, table_rows: Array, name: str, table: Annotations) -> Segment:
    """As `array_segment`. Cells that the table lacks share pages with the others, as zeros that are never sent."""
    array = table.arrays[name]
    entries = math.prod(array.entry_shape)
    size = entries * array.dtype.itemsize

    def read(rows: Array) -> Records:
        data = np.zeros((len(rows), *array.entry_shape), array.dtype)
        if (listed := table_rows[rows] >= 0).any():
            data[listed] = array.take(table_rows[rows][listed])
        return Records(np.arange(len(rows) + 1) * size, data.reshape(-1).view(np.uint8))

    file = member.record.cache_file("joined obsm", name, array.digest, table.version, digest(table_rows))
    return Segment(member.n_cells, read, file, size, entries, max(1, min(array.chunk, member.n_cells)), aligned=False)


def text_size(members: list[Member], name: str | None, get: TextReader) -> float:
    """A text's mean size, from the middles of a few sources."""
    holders = [member for member in members if member.n_cells and (name is None or name in member.columns)]
    sizes = [0.0]
    for member in holders[:: max(1, len(holders) // 8)]:
        middle = member.n_cells // 2
        texts = get(member, middle, min(middle + 32, member.n_cells))
        sizes.append(pc.mean(pc.binary_length(texts)).as_py() or 0)
    return max(sizes) + 1


def text_segment(member: Member, name: str | None, row_bytes: float, get: TextReader) -> Segment:
    """A record is empty for a missing value, and else one byte and the text. None stands for the cells' names."""
    chunk = int(min(_TEXT_ROWS, _TEXT_BYTES / row_bytes + 1))

    def read(rows: Array) -> Records:
        parts = np.split(rows, np.flatnonzero(np.diff(rows // chunk)) + 1)
        texts = pa.concat_arrays([get(member, int(part[0]), int(part[-1]) + 1).take(part - part[0]) for part in parts])
        mark, nothing = pa.scalar("+", pa.large_string()), pa.scalar("", pa.large_string())
        _, offsets, data = pc.binary_join_element_wise(mark, texts, nothing).fill_null("").buffers()
        return Records(np.frombuffer(offsets, np.int64, len(rows) + 1), np.frombuffer(data or b"", np.uint8))

    subject = CELLS if name is None else Subject("column", name)
    codes = {finding.code for finding in member.findings if member.as_served(finding.subject) == subject}
    changes = [] if name is None else member.obs_changes
    file = member.record.cache_file("text", repr(name), *changes, *unlike_old_texts(member.facts.format, name, codes))
    return Segment(member.n_cells, read, file, row_bytes, row_bytes, chunk, host=member.host)


def texts_of(records: Records) -> pa.Array:
    n, buffers = len(records.offsets) - 1, [None, pa.py_buffer(records.offsets), pa.py_buffer(records.data)]
    present = pa.array(np.diff(records.offsets) > 0)
    texts = pc.utf8_replace_slice(pa.Array.from_buffers(pa.large_string(), n, buffers), 0, 1, "")
    return pc.if_else(present, texts, pa.scalar(None, pa.large_string()))
