"""Named sources end to end. Every method may block, and may be called from any thread."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from operator import attrgetter
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
import pyarrow as pa

from cellfeed_proto.errors import Error, nearest, short, some
from cellfeed_proto.findings import Subject
from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array
from cellfeed_server import host_memory
from cellfeed_server.catalog.catalog import open_sources
from cellfeed_server.catalog.opening import Member, View
from cellfeed_server.config.settings import DatasetConfig
from cellfeed_server.dataset import columns, marks, records, tracks
from cellfeed_server.dataset.freshness import SourceChecks
from cellfeed_server.dataset.gene_subsets import GeneSubset
from cellfeed_server.dataset.genes import Axis
from cellfeed_server.dataset.obs import NAME, ObsTable, member_texts
from cellfeed_server.dataset.options import unknown_relabels
from cellfeed_server.dataset.remembered_results import RememberedResults
from cellfeed_server.dataset.row_sums import RowSums, scan_row_sums
from cellfeed_server.memo import SharedResults
from cellfeed_server.naming import naming
from cellfeed_server.sources.base import changed, offsets_of
from cellfeed_server.sources.findings import Findings
from cellfeed_server.store import packing
from cellfeed_server.store.store import Store
from cellfeed_server.store.track import Segment, Tally, Track
from cellfeed_server.work import Work

FINGERPRINT_FORMAT = 1
# Idle results are kept up to this many bytes a cell: enough for 30 jobs' own selections, their columns and totals.
_KEPT_BYTES_A_CELL, _LEAST_KEPT_BYTES, _MOST_KEPT_SHARE_OF_HOST = 160, 128 << 20, 0.25


class JoinedLayer(NamedTuple):
    name: str
    axis: Axis
    dtype: np.dtype[Any]
    holders: list[Member]


def _room_for_results(n_cells: int) -> int:
    most = int(host_memory.limit() * _MOST_KEPT_SHARE_OF_HOST)
    return max(min(_KEPT_BYTES_A_CELL * n_cells, most), _LEAST_KEPT_BYTES)


class Dataset:
    _whole: "Dataset | None" = None  # Set in one that holds only some of another's sources.

    def __init__(
        self,
        name: str,
        config: DatasetConfig,
        store: Store,
        advance: Callable[[int, int], None],
        keep_going: bool = False,
        only: set[str] | None = None,
    ) -> None:
        """With `only`, the config's other paths are passed over."""
        self.name, self.config, self.store = name, config, store
        self.findings, self.tally, self._findings_found = Findings(), Tally(), 0
        opened = open_sources(name, config, store, self.findings, advance, keep_going, only)
        self.members, self.skipped, self.ids_that_grew, self.runs, self._paths = opened
        self.served_ids: dict[str, str] = {}  # Of the sources that have a longer id in `served`.
        for member in self.members:
            member.source.findings.on_new = self._count_finding
        self._assemble(name)
        for finding in unknown_relabels(config, self.obs.names):
            self.findings.add(finding)
        if store.disk is not None:
            store.disk.drop_stale([(member.place, member.cache_version) for member in self.members])

    def _assemble(self, remembered_as: str) -> None:
        config, store = self.config, self.store
        self._noted: tuple[int, list[Member]] = (-1, [])
        self.starts = offsets_of(np.array([member.n_cells for member in self.members]))
        self.n_cells = int(self.starts[-1])
        self._with_cells = [member for member in self.members if member.n_cells]
        self.layers = self._join_all(attrgetter("views"))
        if "X" in self.layers and len((axis := self.layers["X"].axis).stored) and not len(axis.names):
            raise Error(f"dataset {self.name!r}: no gene is in every source; set gene_key, or join by union")
        self.obsm_names = list(dict.fromkeys(key for member in self.members for key in member.source.obsm))
        self.results = SharedResults(_room_for_results(self.n_cells))
        self.remembered: RememberedResults | None = None
        if store.disk is not None and len(self.members) >= records.FEWEST_SOURCES:
            self.remembered = RememberedResults(store.disk, self.members, remembered_as)
        self.obs = self._make_obs()

        self.fingerprint = f"{FINGERPRINT_FORMAT}-{digest(*self._identity())}"
        self._add_default_layer()  # After the fingerprint, which covers stored layers alone.
        versions = [m.spec.model_dump_json() + m.id + m.version + m.cache_version for m in self.members]
        self.version = digest(repr(config), *versions, *(table.version for table in self.obs.annotations.values()))
        self.tracks: dict[tuple[str, str], Track] = {}
        self._subset_tracks = {layer: WeakSet[Track]() for layer in self.layers}
        self._lock = threading.Lock()
        self._checks = SourceChecks(self.members, just_opened=self._whole is None)

    def _make_obs(self) -> ObsTable:
        return ObsTable(self.members, self.config, self.findings, self.results, self.row_sums, self.remembered)

    @property
    def served(self) -> "Dataset":
        """The dataset of the config: this one, or the one that it is a subset of."""
        return self._whole or self

    @property
    def findings_found(self) -> int:
        """Rises when a source gains a finding while it is served."""
        return self.served._findings_found

    def as_stored(self, member: Member) -> Member:
        """A copy, without the X that only stands for a default layer."""
        views = {name: view for name, view in member.views.items() if self.layers[name].name == name}
        return replace(member, views=views)

    @cached_property
    def source_marks(self) -> bytes:
        """In the order of the sources' ids."""
        stands_in = "X" in self.layers and self.layers["X"].name != "X"

        def mark(member: Member) -> bytes:
            content = marks.content_mark(self.as_stored(member) if stands_in else member)
            return marks.Mark(self.runs, 0, marks.cells_mark(member), content).packed()

        return b"".join(map(mark, sorted(self.members, key=lambda member: member.id)))

    @cached_property
    def numbering(self) -> str:
        """Says which cell each row is."""
        return self._numbering_of(len(self.members))

    def keeps(self, numbering: str) -> bool:
        """Whether the rows of an earlier numbering are still the same cells, as when sources are added at the end."""
        count = numbering.partition(":")[0][:9]
        return numbering == self.numbering or (count.isdecimal() and numbering == self._numbering_of(int(count)))

    def _numbering_of(self, count: int) -> str:
        return f"{count}:{digest(repr([(member.id, member.n_cells) for member in self.members[:count]]))}"

    def numbers_of(self, ids: Sequence[str]) -> list[int]:
        numbers = {member.id: number for number, member in enumerate(self.members)}
        for name in ids:
            if name not in numbers:
                raise Error(f"the source {short(name)} is not served; {nearest(name, numbers)}")
        return sorted({numbers[name] for name in ids})

    def _add_default_layer(self) -> None:
        name = self.members[0].source.default_layer
        if name and "X" not in self.layers and all(name in member.views for member in self.members):
            self.layers = {"X": self.layers[name], **self.layers}
            for member in self.members:
                member.views["X"] = member.views[name]

    def _count_finding(self) -> None:
        self._findings_found += 1

    def members_with_findings(self) -> list[Member]:
        if self._noted[0] != (found := self.findings_found):
            self._noted = found, [member for member in self.members if len(member.source.findings)]
        return self._noted[1]

    def _join_all(self, views: Callable[[Member], dict[str, View]]) -> dict[str, JoinedLayer]:
        names = dict.fromkeys(name for member in self.members for name in views(member))
        return {name: self._join(name, views) for name in names}

    def _join(self, name: str, views: Callable[[Member], dict[str, View]]) -> JoinedLayer:
        holders = [member for member in self.members if name in views(member)]
        axis = Axis([views(member)[name].genes for member in holders], self.config.join == "intersection")
        dtypes = {views(member)[name].matrix.dtype for member in holders}
        return JoinedLayer(name, axis, columns.common_type(map(pa.from_numpy_dtype, dtypes)), holders)

    def _identity(self) -> Iterator[str]:
        for name in sorted(self.layers):
            yield from (name, self.layers[name].axis.digest_as_spelled)
        for member in self.members:
            yield member.id
            yield from marks.identity(member)

    @property
    def n_genes(self) -> int:
        layer = self.layers.get("X") or next(iter(self.layers.values()), None)
        return len(layer.axis.names) if layer else 0

    @property
    def bytes_read(self) -> int:
        return sum(member.source.meter.total for member in self.members)

    def check(self, streaming: bool = False) -> None:
        """Raises if a source has changed, or has been touched."""
        self._checks.check(streaming)

    @property
    def touched(self) -> bool:
        """Whether it must be `reopened` before it serves again."""
        return any(member.watch is not None and member.watch.touched for member in self.members)

    def reopened(self, advance: Callable[[int, int], None]) -> "Dataset":
        """The same sources, with nothing that was read of the touched ones. Only a reload brings other data."""
        fresh = Dataset(self.name, self.config, self.store, advance, only=self._paths)
        versions = {member.id: member.version for member in fresh.members}
        for member in self.members:
            with naming(member.id):
                if versions.get(member.id) != member.version:
                    raise changed("was changed or replaced")
        return fresh

    def members_with(self, rows: Sequence[Array] | None) -> list[Member]:
        """The sources of some lists of ascending rows; None stands for all rows."""
        if rows is None:
            return self._with_cells
        edges = [part.searchsorted(self.starts.astype(part.dtype)) for part in rows]
        return [self.members[number] for number in np.flatnonzero(np.diff(edges).any(axis=0))]

    def start_of(self, member: Member) -> int:
        """The row of its first cell."""
        return self._first_rows[member]

    @cached_property
    def _first_rows(self) -> dict[Member, int]:
        return dict(zip(self.members, self.starts.tolist(), strict=False))

    def layer(self, name: str) -> JoinedLayer:
        if name not in self.layers:
            hint = nearest(name, self.layers) if self.layers else "it has no matrix, so pass layer=None"
            raise Error(f"there is no layer {short(name)}; {self.why_left_out(Subject('layer', name)) or hint}")
        return self.layers[name]

    @cached_property
    def modalities(self) -> dict[str, JoinedLayer]:
        return self._join_all(attrgetter("modalities"))

    def modality(self, name: str) -> JoinedLayer:
        if name not in self.modalities:
            hint = nearest(name, self.modalities) if self.modalities else "no source is MuData or has 10x feature types"
            raise Error(f"there is no modality {short(name)}; {hint}")
        return self.modalities[name]

    def present(self, name: str, work: Work) -> Array:
        """For each cell, 1 if it has the modality, else 0."""

        def build() -> Array:
            marked = np.zeros(self.n_cells, np.uint8)
            for member, start in zip(self.members, self.starts, strict=False):
                if name in member.modalities:
                    marked[start : start + member.n_cells] = 1 if (own := member.present(name)) is None else own
            return marked

        return self.results.get(("present", name), build, work)

    def why_left_out(self, subject: Subject) -> str:
        """What a source has noted about a layer or array that it does not serve, or ""."""
        for member in self.members:
            served = member.views if subject.kind == "layer" else member.source.obsm
            for finding in member.source.findings if subject.name not in served else ():
                if finding.subject in (subject, Subject(subject.kind)):
                    return f"{member.id}: {finding}"
        return ""

    def overlaps(self, layer: str) -> dict[str, float]:
        """For each source, the share of its genes that the others have, or of theirs if they have fewer."""
        joined = self.layers[layer]
        return {member.id: joined.axis.overlap(member.views[layer].genes) for member in joined.holders}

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
        name = layer.name  # A default layer shares its track with the layer that it stands for.
        segment = partial(tracks.matrix_segment, layer=name, axis=layer.axis, dtype=layer.dtype, store=self.store)
        return self._track(("layer", name), segment, sum_rows=partial(packing.totals, dtype=layer.dtype))

    def modality_track(self, name: str) -> Track:
        _, axis, dtype, _ = self.modality(name)
        segment = partial(tracks.modality_segment, name=name, axis=axis, dtype=dtype, store=self.store)
        return self._track(("modality", name), segment)

    def gene_subset(self, name: str, cut: Array, width: int, work: Work) -> GeneSubset:
        """It is shared by all queries that ask for the same genes."""
        whole, dtype, members = self.matrix_track(name), self.layer(name).dtype, self.members

        def file_name(number: int, *content: str) -> str:
            return members[number].cache_file(*content)

        build = partial(GeneSubset, self.store, whole, cut, width, dtype, self._subset_tracks[name], file_name)
        return self.results.get(("gene subset", name, digest(cut), width), build, work)

    def array_track(self, name: str) -> Track:
        dtype, _ = self.array_type(name)
        return self._track(("obsm", name), lambda member: tracks.array_segment(member, name, dtype))

    def text_track(self, name: str) -> Track:
        def read(member: Member, start: int, stop: int) -> pa.Array:
            return member_texts(member, name, self.obs.categoricals(name, Work()), start, stop)

        column = None if name == NAME else name
        size = 0.0 if ("text", name) in self.tracks else tracks.text_size(self.members, column, read)
        return self._track(("text", name), lambda member: tracks.text_segment(member, column, size, read))

    def row_sums(self, layer: str, work: Work) -> RowSums:
        track = self.matrix_track(layer)
        return self.results.get(("row sums", layer), lambda: scan_row_sums(self.store, track, work), work)
