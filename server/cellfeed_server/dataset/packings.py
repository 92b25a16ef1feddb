"""The columns and type in which a matrix's rows are cached, and how rows go from one such packing to another.

Rows are cached as they are sent, on their dataset's axis, so that sending them is a copy. When sources are added, the
axis or the type may change. A source's rows are then mapped once from where they are cached, and it is not read again.

Rows that are cut to a few genes carry the whole row's total after them, as a float64, which `Normalize` divides by.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from cellfeed_proto.findings import Subject
from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array, at, copy, kernel, start_of
from cellfeed_proto.rowcodec.forms import carrier
from cellfeed_server.catalog.features import Genes
from cellfeed_server.dataset.genes import Axis
from cellfeed_server.dataset.members import Member
from cellfeed_server.lazy import cached_property
from cellfeed_server.memo import Learnt
from cellfeed_server.migrations import unlike_old_numbers
from cellfeed_server.sources.base import CsrRows
from cellfeed_server.store import packing
from cellfeed_server.store.disk import learnt_name
from cellfeed_server.store.records import Records
from cellfeed_server.store.store import Store
from cellfeed_server.store.track import Lender, Track

TOTAL_BYTES = 8
_MOST_KNOWN = 8  # For each matrix.
Repack = Callable[[Records], Records]


@dataclass(frozen=True, eq=False)
class Packing:
    name: Subject
    axis: Axis
    dtype: np.dtype[Any]
    wanted: pa.Array | None = None  # The genes that rows are cut to, if they are.

    @property
    def key(self) -> tuple[str, str, bool]:
        """Packings with one key put any source's genes in the same columns."""
        return self.axis.digest, str(self.dtype), self.axis.drops_versions

    @property
    def width(self) -> int:
        return len(self.axis.stored if self.wanted is None else self.wanted)

    @cached_property
    def cut(self) -> Array:
        """For each of the axis's stored columns, its own or -1."""
        cut = None if self.wanted is None else self.axis.cut(self.wanted)
        return np.arange(len(self.axis.stored), dtype=np.int32) if cut is None else cut

    @cached_property
    def _cut_digest(self) -> str:
        return digest(self.cut, str(self.width))

    def file(self, member: Member) -> str:
        """The name under which the caches hold a member's rows."""
        view = member.matrices[self.name]
        name = self.name.name if self.name.kind == "layer" else f"{self.name.kind}\0{self.name.name}"
        unlike_old = unlike_old_numbers(member.facts.format, view.facts.dtype)
        whole = member.record.cache_file(
            "matrix", name, view.genes.digest, self.axis.digest, str(self.dtype), *unlike_old
        )
        return whole if self.wanted is None else member.record.cache_file("genes", whole, self._cut_digest)

    def repacking(self, other: "Packing", genes: Genes) -> Repack | None:
        """From the other's rows of a member with these genes. None if it left out or summed some that this one has."""
        if ((stored := other.axis.columns(genes)) < 0).any():
            return None
        theirs = other.cut[stored]
        ours = self.cut[self.axis.columns(genes)]
        mapping = np.full(other.width + 1, -1, np.int32)
        mapping[theirs] = ours
        mapping[-1] = -1
        return partial(self._repack, other, mapping[:-1]) if np.array_equal(mapping[theirs], ours) else None

    def _repack(self, other: "Packing", mapping: Array, records: Records) -> Records:
        rows = records if self.wanted is None else rows_in(records)
        if carrier(other.dtype) == carrier(self.dtype):
            rows = packing.recut(rows, mapping, self.width, self.dtype)
        else:
            unpacked = CsrRows(*packing.unpack(rows, other.width, other.dtype))
            rows = packing.pack(unpacked, other.width, mapping, self.width, self.dtype)
        return rows if self.wanted is None else with_totals(rows, totals_in(records))


class KnownPackings:
    """Those that one dataset's matrices have had, through reloads and restarts. Any thread may call."""

    def __init__(self, dataset: str, store: Store) -> None:
        self._dataset = dataset
        self._store = store
        self._known: dict[Subject, list[Packing]] = {}
        self._lock = threading.Lock()

    def of(self, name: Subject) -> list[Packing]:
        """The newest first. The list is replaced, and never changed."""
        return self._known[name]

    def add(self, new: Packing) -> None:
        disk = self._store.disk
        place = repr(("packings", self._dataset, new.name))
        learnt = None if disk is None else Learnt(disk, learnt_name(place, "", ""), "")
        with self._lock:
            if new.name not in self._known:
                self._known[new.name] = [] if learnt is None else _recall(learnt, new.name)
            known = self._known[new.name]
            self._known[new.name] = [new, *(one for one in known if one.key != new.key)][:_MOST_KNOWN]
            if learnt is not None and all(one.key != new.key for one in known):
                _keep(learnt, self._known[new.name])


def _keep(learnt: Learnt, known: list[Packing]) -> None:
    arrays = {}
    for number, one in enumerate(known):
        arrays[f"stored {number}"] = one.axis.stored
        if len(one.axis.names) < len(one.axis.stored):
            arrays[f"names {number}"] = one.axis.names
    learnt.keep([(one.axis.identical, one.axis.drops_versions, one.dtype.str) for one in known], arrays)


def _recall(learnt: Learnt, name: Subject) -> list[Packing]:
    facts, arrays = learnt.recall() or ([], {})
    known = []
    for number, (identical, drops_versions, dtype) in enumerate(facts):
        stored = arrays[f"stored {number}"]
        axis = Axis(stored, arrays.get(f"names {number}", stored), identical, drops_versions)
        known.append(Packing(name, axis, np.dtype(dtype)))
    return known


class SameFiles:
    """Lets a track borrow from its kin the rows that they hold under the same names."""

    def __init__(self, store: Store) -> None:
        self.store = store

    def is_possible(self, track: Track) -> bool:
        return self.store.has_kin(track)

    def lenders(self, track: Track, segment: int) -> list[Lender]:
        return self.store.lenders(track, segment, track.segments[segment].file)


class OtherPackings(SameFiles):
    """Lets a matrix's track borrow its members' rows in any packing that is known."""

    def __init__(self, store: Store, own: Packing, members: list[Member], known: KnownPackings) -> None:
        super().__init__(store)
        self._own = own
        self._members = members
        self._known = known
        self._alike: dict[tuple[str, str, bool], Packing] = {}  # Cut to the same genes as its own.
        self._repackings: dict[tuple[Packing, str], Repack | None] = {}

    def _others(self) -> list[Packing]:
        others = [other for other in self._known.of(self._own.name) if other.key != self._own.key]
        for other in others:
            if other.key not in self._alike:
                self._alike[other.key] = replace(other, wanted=self._own.wanted)
        return [self._alike[other.key] for other in others]

    def is_possible(self, track: Track) -> bool:
        level = self.store.level
        return super().is_possible(track) or (level is not None and not level.is_empty and bool(self._others()))

    def lenders(self, track: Track, segment: int) -> list[Lender]:
        found = super().lenders(track, segment)
        member = self._members[segment]
        for other in self._others() if self._own.name in member.matrices else ():
            lenders = self.store.lenders(track, segment, other.file(member))
            if lenders and (repack := self._repacking(other, member.matrices[other.name].genes)) is not None:
                found += (lender._replace(read=partial(_repacked, lender, repack)) for lender in lenders)
        return found

    def _repacking(self, other: Packing, genes: Genes) -> Repack | None:
        if (key := (other, genes.digest)) not in self._repackings:
            self._repackings[key] = self._own.repacking(other, genes)
        return self._repackings[key]


def _repacked(lender: Lender, repack: Repack, rows: Array) -> Records | None:
    records = lender.read(rows)
    return None if records is None else repack(records)


def with_totals(records: Records, totals: Array | None) -> Records:
    assert totals is not None
    offsets = records.offsets + TOTAL_BYTES * np.arange(len(records.offsets))
    data = np.empty(offsets[-1], np.uint8)
    _append_totals(records.offsets, records.data, totals, data)
    return Records(offsets, data)


def rows_in(records: Records) -> Records:
    """The packed rows, without their totals."""
    offsets, data = np.empty_like(records.offsets), np.empty_like(records.data)
    return Records(offsets, data[: _drop_totals(records.offsets, records.data, offsets, data)])


def totals_in(records: Records) -> Array:
    totals = np.empty(len(records.offsets) - 1)
    _take_totals(records.offsets, records.data, totals)
    return totals


@kernel
def _append_totals(offsets: Array, data: Array, totals: Array, out: Array) -> None:
    for row in range(len(totals)):
        target, size = start_of(out) + offsets[row] + TOTAL_BYTES * row, offsets[row + 1] - offsets[row]
        copy(target, start_of(data) + offsets[row], size)
        at(target + size, np.float64)[0] = totals[row]


@kernel
def _drop_totals(offsets: Array, data: Array, out_offsets: Array, out: Array) -> int:
    out_offsets[0] = 0
    for row in range(len(offsets) - 1):
        size = offsets[row + 1] - offsets[row] - TOTAL_BYTES
        copy(start_of(out) + out_offsets[row], start_of(data) + offsets[row], size)
        out_offsets[row + 1] = out_offsets[row] + size
    return out_offsets[-1]


@kernel
def _take_totals(offsets: Array, data: Array, totals: Array) -> None:
    for row in range(len(totals)):
        totals[row] = at(start_of(data) + offsets[row + 1] - TOTAL_BYTES, np.float64)[0]
