"""Named sources end to end. Every method may block, and may be called from any thread."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from cellfeed_proto.errors import DataError, Error, Unavailable, nearest, short, some
from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array
from cellfeed_server.config.settings import DatasetConfig
from cellfeed_server.dataset import columns, tracks
from cellfeed_server.dataset.columns import Column, Piece
from cellfeed_server.dataset.genes import Axis
from cellfeed_server.dataset.ids import path_ids, shortest_ids
from cellfeed_server.dataset.members import Member
from cellfeed_server.dataset.memo import Memo
from cellfeed_server.dataset.obs_file import ObsFile
from cellfeed_server.dataset.openers import open_members
from cellfeed_server.dataset.text import as_text
from cellfeed_server.naming import naming
from cellfeed_server.sources.base import offsets_of
from cellfeed_server.sources.discovery.discover import expand
from cellfeed_server.sources.notes import CELLS, Notes, Subject
from cellfeed_server.store import packing
from cellfeed_server.store.store import Cancelled, Store
from cellfeed_server.store.track import Segment, Tally, Track

log = logging.getLogger("cellfeed")
FINGERPRINT_FORMAT = 1
NAME, SOURCE, TOTAL, DETECTED = BUILT_IN = ("feed_name", "feed_source", "feed_total", "feed_detected")
SLAB = 1 << 20  # Cells of a column handled at a time.


@dataclass
class Work:
    """Long work's link to whoever waits for it."""

    stop: threading.Event = field(default_factory=threading.Event)
    done: int = 0
    total: int = 0

    def advance(self, done: int, total: int) -> None:
        if self.stop.is_set():
            raise Cancelled
        self.done, self.total = done, total


class JoinedLayer(NamedTuple):
    name: str
    axis: Axis
    dtype: np.dtype[Any]
    holders: list[Member]


def _setting(member: Member, option: str) -> str:
    return repr(getattr(member.spec, option.split()[0]))


class Dataset:
    def __init__(self, name: str, config: DatasetConfig, store: Store, advance: Callable[[int, int], None]) -> None:
        self.name, self.store = name, store
        self.notes = Notes()
        self.notes_found = 0  # Rises when a source gains a note while it is served.
        self.skipped: list[Error] = []
        self.members = self._open(config, advance)
        self.starts = offsets_of(np.array([member.n_cells for member in self.members]))
        self.n_cells = int(self.starts[-1])
        self.layers = {
            layer: self._join(layer, config.join == "intersection")
            for layer in dict.fromkeys(layer for member in self.members for layer in member.views)
        }
        self.obsm_names = list(dict.fromkeys(key for member in self.members for key in member.source.obsm))
        stored = dict.fromkeys(column for member in self.members for column in member.source.obs.columns)
        for hidden in (column for column in stored if column in BUILT_IN):
            self.notes.add(f"the stored column {hidden!r} is hidden by cellfeed's own", Subject("column", hidden))
        for member in self.members:
            member.source.notes.on_new = self._count_note
        self._note_unused_options(config)
        self.annotations: dict[str, ObsFile] = {}
        for path in config.obs_file:
            table = ObsFile(path, config.obs_key, self.members, {*stored, *BUILT_IN, *self.annotations})
            self.annotations.update(dict.fromkeys(table.columns, table))
            for note in table.notes:
                self.notes.add(*note)
        self.column_names = [*(column for column in stored if column not in BUILT_IN), *self.annotations]

        self.fingerprint = f"{FINGERPRINT_FORMAT}-{digest(*self._identity())}"
        versions = [member.spec.model_dump_json() + member.id + member.version for member in self.members]
        self.version = digest(repr(config), *versions, *(table.version for table in self.annotations.values()))
        self.memo = Memo(max(64 << 20, 16 * self.n_cells))
        self.tally = Tally()
        self.tracks: dict[tuple[str, str], Track] = {}
        self._lock = threading.Lock()
        self._checked_until = 0.0
        if store.disk is not None:
            store.disk.drop_stale([(member.place, member.cache_version) for member in self.members])

    def _open(self, config: DatasetConfig, advance: Callable[[int, int], None]) -> list[Member]:
        def skip(error: Error) -> None:
            if not config.skip_bad:
                raise error
            log.warning("source left out", extra={"dataset": self.name, "cause": str(error)})
            self.notes.add(f"left out: {error}", CELLS)
            self.skipped.append(error)

        specs, roots = [], list[str]()
        for given, root in config.entries():
            try:
                specs += expand(given, self.notes)
            except (DataError, Unavailable) as error:
                skip(error)
            roots += [root] * (len(specs) - len(roots))
        ids = path_ids(specs, roots) if config.ids == "path" else shortest_ids(specs)
        self.ids_that_grew = {
            source
            for spec, source in zip(specs, ids, strict=True)
            if config.ids != "path" and not spec.id and "/" in source
        }
        members: list[Member] = []
        advance(0, len(specs))
        with closing(open_members(specs, ids, self.store)) as opened:
            for member in opened:
                if isinstance(member, Error):
                    skip(member)
                else:
                    members.append(member)
                advance(len(members), len(specs))
        if not members and self.skipped:
            raise self.skipped[0]
        if not members:
            raise Error(f"dataset {self.name!r} has no source that can be served; give it a path to one")
        return members

    def _count_note(self) -> None:
        self.notes_found += 1

    def _note_unused_options(self, config: DatasetConfig) -> None:
        """An option that several sources share is of use if it applies to one of them."""
        unused: dict[tuple[str, str], list[Member]] = {}
        for member in self.members:
            for option in sorted(member.unused_options):
                unused.setdefault((option, _setting(member, option)), []).append(member)
        for (option, setting), members in unused.items():
            if len(members) == sum(_setting(member, option) == setting for member in self.members):
                ids = some((member.id for member in members), 3)
                self.notes.add(f"the option {option} does nothing for {ids}; check it, or leave it out", CELLS)
        if config.obs_key is not None and not config.obs_file:
            self.notes.add("the option obs_key does nothing without obs_file; give a table, or leave it out", CELLS)

    def _join(self, name: str, intersection: bool) -> JoinedLayer:
        holders = [member for member in self.members if name in member.views]
        axis = Axis([member.views[name].genes for member in holders], intersection)
        if len(axis.stored) and not len(axis.names) and name == "X":
            raise Error(f"dataset {self.name!r}: no gene is in every source; set gene_key, or join by union")
        dtypes = {member.views[name].matrix.dtype for member in holders}
        return JoinedLayer(name, axis, columns.common_type(map(pa.from_numpy_dtype, dtypes)), holders)

    def _identity(self) -> Iterator[str]:
        for name in sorted(self.layers):
            yield from (name, self.layers[name].axis.digest)
        for member in self.members:
            yield from (member.id, str(member.n_cells), member.names_digest)
            for name, view in sorted(member.views.items()):
                yield from (name, view.genes.digest, view.sample.digest)

    @property
    def n_genes(self) -> int:
        layer = self.layers.get("X") or next(iter(self.layers.values()), None)
        return len(layer.axis.names) if layer else 0

    @property
    def bytes_read(self) -> int:
        return sum(member.source.meter.total for member in self.members)

    def check(self) -> None:
        """Raises if a source has changed. Where that is slow to tell, an answer holds for a while."""
        started = time.monotonic()
        if started >= self._checked_until:
            for member in self.members:
                with naming(member.id):
                    member.check()
            took = time.monotonic() - started
            self._checked_until = started + 20 * took if took > 0.05 else 0.0

    def members_with(self, rows: Array | None) -> list[Member]:
        """The sources of some rows, in any order; None stands for all."""
        held = np.diff(self.starts) > 0 if rows is None else np.zeros(len(self.members), np.bool_)
        for start in range(0, 0 if rows is None else len(rows), SLAB):
            held[np.searchsorted(self.starts, rows[start : start + SLAB], "right") - 1] = True  # type: ignore[index]
        return [self.members[number] for number in np.flatnonzero(held)]

    def layer(self, name: str) -> JoinedLayer:
        if name not in self.layers:
            hint = nearest(name, self.layers) if self.layers else "it has no matrix, so pass layer=None"
            raise Error(f"there is no layer {short(name)}; {self.why_left_out(Subject('layer', name)) or hint}")
        return self.layers[name]

    def why_left_out(self, subject: Subject) -> str:
        """What a source has noted about a layer or array that it does not serve, or ""."""
        for member in self.members:
            served = member.views if subject.kind == "layer" else member.source.obsm
            for note in member.source.notes if subject.name not in served else ():
                if note.subject in (subject, Subject(subject.kind)):
                    return f"{member.id}: {note.text}"
        return ""

    def overlaps(self, layer: str) -> dict[str, float]:
        """For each source, the share of its genes that the others have, or of theirs if they have fewer."""
        axis, lists = self.layers[layer].axis, {m.id: m.views[layer].genes for m in self.layers[layer].holders}
        if axis.identical:
            return dict.fromkeys(lists, 1.0)
        # Copies of one list count once: ten files of symbols do not vouch for each other against ten of ids.
        holders, shares = axis.holders([*axis.lists.values()]), {}
        for mark, genes in axis.lists.items():
            own = np.unique(axis.columns(genes))
            shared = int((holders[own] > 1).sum())
            shares[mark] = shared / max(1, min(len(own), len(holders) - len(own) + shared))
        return {source: shares[genes.digest] for source, genes in lists.items()}

    def array_type(self, name: str) -> tuple[np.dtype[Any], tuple[int, ...]]:
        """An obsm array's type, and the shape of one cell's entry."""
        arrays = {member.id: member.source.obsm[name] for member in self.members if name in member.source.obsm}
        if not arrays:
            hint = self.why_left_out(Subject("obsm", name)) or nearest(name, self.obsm_names)
            raise Error(f"there is no obsm {short(name)}; {hint}")
        shapes = {array.shape[1:]: source for source, array in arrays.items()}
        if len(shapes) > 1:
            found = some(f"{shape} in {source}" for shape, source in shapes.items())
            raise Error(f"obsm {name!r} has several shapes ({found}); serve those sources as separate datasets")
        return np.result_type(*{array.dtype for array in arrays.values()}), next(iter(shapes))

    def _track(self, key: tuple[str, str], segment: Callable[[Member], Segment], **options: Any) -> Track:
        with self._lock:
            if key not in self.tracks:
                self.tracks[key] = Track([segment(member) for member in self.members], self.tally, **options)
            return self.tracks[key]

    def matrix_track(self, name: str) -> Track:
        layer = self.layer(name)
        segment = partial(tracks.matrix_segment, layer=name, axis=layer.axis, dtype=layer.dtype)
        return self._track(("layer", name), segment, sum_rows=partial(packing.totals, dtype=layer.dtype))

    def array_track(self, name: str) -> Track:
        dtype, _ = self.array_type(name)
        return self._track(("obsm", name), lambda member: tracks.array_segment(member, name, dtype))

    def text_track(self, name: str) -> Track:
        column = None if name == NAME else name
        size = 0.0 if ("text", name) in self.tracks else tracks.text_size(self.members, column)
        return self._track(("text", name), lambda member: tracks.text_segment(member, column, size))

    def require_column(self, name: str) -> None:
        if name not in BUILT_IN and name not in self.column_names:
            raise Error(f"there is no column {short(name)}; {nearest(name, [*self.column_names, *BUILT_IN])}")

    def column(self, name: str, layer: str | None, work: Work) -> Column:
        """A whole column. `layer` is the matrix that totals are taken from."""
        self.require_column(name)
        work.advance(work.done, work.total)
        if name in (TOTAL, DETECTED):
            if layer is None:
                raise Error(f"{name} is computed from a matrix; give a layer")
            return self.memo.get(("column", name, layer), lambda: self._row_sums(name, layer, work))
        if name == SOURCE:
            return self.memo.get(("column", name), self._sources)
        column = self.memo.get(("column", name), lambda: columns.join(name, self.pieces(name, work)))
        if column.mixed_kinds:
            self.note_mixed_kinds(name)
        return column

    def note_mixed_kinds(self, name: str) -> None:
        text = f"column {name!r} holds numbers in some sources and labels in others; it is served as labels"
        self.notes.add(text, Subject("column", name))

    def pieces(self, name: str, work: Work) -> Iterator[Piece]:
        """A stored column or the cells' names, in order, a slab at a time."""
        for member, first in zip(self.members, self.starts.tolist(), strict=False):
            for start in range(0, max(member.n_cells, 1), SLAB):
                work.advance(first + start, self.n_cells)
                stop = min(start + SLAB, member.n_cells)
                if name in self.annotations:
                    yield self.annotations[name].read(name, first + start, first + stop)
                elif name == NAME:
                    values = member.column(None, start, stop)
                    yield values._replace(array=as_text(values.array))
                else:
                    yield member.column(name, start, stop) if name in member.source.obs.columns else stop - start

    def _sources(self) -> Column:
        ids = [member.id for member in self.members]
        order = {source: code for code, source in enumerate(sorted(ids))}
        codes = np.array([order[source] for source in ids], columns.code_type(len(ids)))
        return Column(np.repeat(codes, np.diff(self.starts)), pa.array(list(order), pa.large_string()))

    def _row_sums(self, name: str, layer: str, work: Work) -> Column:
        track, done = self.matrix_track(layer), 0
        present = np.repeat([layer in member.views for member in self.members], np.diff(self.starts))
        rows = None if present.all() else np.flatnonzero(present)
        values: Array = np.full(self.n_cells, np.nan) if name == TOTAL else np.zeros(self.n_cells, np.int64)
        for records in self.store.scan(track, rows, work.stop, with_totals=name == TOTAL):
            part = packing.detected(records) if records.totals is None else records.totals
            values[slice(done, done + len(part)) if rows is None else rows[done : done + len(part)]] = part
            work.advance(done := done + len(part), self.n_cells)
        return Column(values, mask=None if rows is None or name == TOTAL else ~present)
