"""Members end to end. Making a dataset reads nothing; its methods may block, and any thread may call them."""

import struct
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
import pyarrow as pa

from cellfeed_proto.errors import Error, nearest, short, some
from cellfeed_proto.findings import Finding, Subject
from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array
from cellfeed_server.builds import BUILDS
from cellfeed_server.catalog.freshness import SourceChecks
from cellfeed_server.catalog.ids import IdFinder
from cellfeed_server.catalog.remembered import FEWEST_SOURCES
from cellfeed_server.config.settings import DatasetConfig
from cellfeed_server.dataset import tracks
from cellfeed_server.dataset.annotations import Annotations
from cellfeed_server.dataset.columns import JoinedColumn
from cellfeed_server.dataset.genes import JoinedMatrix, join_matrix
from cellfeed_server.dataset.members import Member
from cellfeed_server.dataset.obs import DETECTED, NAME, TOTAL, ObsTable, member_texts, row_sums
from cellfeed_server.dataset.packings import Packing
from cellfeed_server.lazy import cached_property
from cellfeed_server.memo import Learnt, Memo
from cellfeed_server.migrations import fingerprinted_layers
from cellfeed_server.sources.base import offsets_of
from cellfeed_server.store.disk import learnt_name
from cellfeed_server.store.track import Track
from cellfeed_server.work import Work

FINGERPRINT_FORMAT = 1
# Idle results are kept up to this many bytes a cell: enough for 30 jobs' own selections, their columns and totals.
_KEPT_BYTES_A_CELL = 160
_LEAST_KEPT_BYTES = 128 << 20
_LABEL_BYTES = 16  # For each cell, at the peak of a build.
MARK = struct.Struct("<BBH3s")


class Parts(NamedTuple):
    """All that a dataset is made of."""

    name: str
    config: DatasetConfig  # Its sources are passed over.
    members: list[Member]
    tables: list[Annotations]
    findings: list[Finding]  # About its options, and about what is not served.
    is_whole: bool = True  # False if its config has other sources too, which its options may be meant for.


class Mark(NamedTuple):
    """A few bytes by which a job finds a source again among later ones. Saved states hold them."""

    runs: int  # Sampled in it.
    folders: int  # See `migrations.id_in_its_job`.
    cells: int  # The low bits of their number.
    content: bytes

    @classmethod
    def of(cls, member: Member) -> "Mark":
        content = bytes.fromhex(digest("\0".join(sampled_identity(member))))[:3]
        return cls(member.record.runs, 0, member.n_cells & 0xFFFF, content)


def sampled_identity(member: Member) -> Iterator[str]:
    """What a fingerprint covers of a source, but for its id."""
    yield from (str(member.n_cells), member.record.names_digest)
    modalities = member.modalities if member.facts.is_mudata else {}  # A 10x file's are in X's sample.
    for views in (fingerprinted_layers(member.facts.format, member.layers), modalities):
        for name, view in sorted(views.items()):
            yield from (name, view.genes.digest, view.sample.digest)


class Dataset:
    def __init__(self, parts: Parts, caches: tracks.Caches, just_opened: bool = False) -> None:
        self.parts = parts
        self.name = parts.name
        self.config = parts.config
        self.members = parts.members
        self.findings = parts.findings
        self.caches = caches
        self.store = caches.store
        self.starts = offsets_of(np.array([member.n_cells for member in self.members]))
        self.n_cells = int(self.starts[-1])
        self.results = Memo(max(min(_KEPT_BYTES_A_CELL * self.n_cells, caches.most_kept_bytes), _LEAST_KEPT_BYTES))
        self.obs = ObsTable(self.members, parts.tables, self.results, self.learnt)
        self.joined_arrays = {name: table for table in parts.tables for name in table.arrays}
        self.tracks: dict[Subject, Track] = {}  # Their cached pages go with them.
        self.subset_tracks: dict[Subject, WeakSet[Track]] = {}
        self._checks = SourceChecks({member.id: member.record for member in self.members}, just_opened)
        self._with_findings: tuple[int, list[Member]] = (-1, [])

    # Which dataset it is.

    @cached_property
    def fingerprint(self) -> str:
        """Equal wherever the same data is served. It covers the stored layers, and no default one."""
        names = {name for member in self.members for name in fingerprinted_layers(member.facts.format, member.layers)}
        matrices = (matrix for matrix in self.layers.values() if matrix.name.name in names)
        axes = sorted({(matrix.name.name, matrix.digest_as_spelled) for matrix in matrices})
        sources = (part for member in self.members for part in (member.id, *sampled_identity(member)))
        return f"{FINGERPRINT_FORMAT}-{digest(*(part for pair in axes for part in pair), *sources)}"

    @cached_property
    def source_marks(self) -> bytes:
        """In the order of the sources' ids."""
        return b"".join(MARK.pack(*Mark.of(member)) for member in sorted(self.members, key=lambda member: member.id))

    @cached_property
    def numbering(self) -> str:
        """Says which cell each row is."""
        return self._numbering_of(len(self.members))

    def keeps(self, numbering: str) -> bool:
        """Whether the rows of an earlier numbering are still the same cells, as when sources are added at the end."""
        count = numbering.partition(":")[0][:9]
        return numbering == self.numbering or (count.isdecimal() and numbering == self._numbering_of(int(count)))

    def _numbering_of(self, count: int) -> str:
        sources = [(member.id, member.n_cells, member.record.ends_digest) for member in self.members[:count]]
        return f"{count}:{digest(repr(sources))}"

    def check(self, streaming: bool = False) -> None:
        """Raises if a source has changed, or has been touched."""
        self._checks.check(streaming)

    def learnt(self, what: str, fewest_sources: int = FEWEST_SOURCES) -> Learnt | None:
        """Where to keep what takes a read of each source, so that a later start opens none for it."""
        if self.store.disk is None or len(self.members) < fewest_sources:
            return None
        place = repr(("results", self.name, self.members[0].record.place, len(self.members)))
        return Learnt(self.store.disk, learnt_name(place, "", what), self._members_version)

    @cached_property
    def _members_version(self) -> str:
        return digest(*(member.version for member in self.members))

    @cached_property
    def versions(self) -> set[tuple[str, str]]:
        """What its sources' rows are filed under."""
        return {(member.record.place, member.record.version) for member in self.members}

    # Its members.

    @cached_property
    def ids(self) -> IdFinder:
        return IdFinder({member.id: member.spec for member in self.members})

    def members_with(self, rows: Sequence[Array] | None) -> list[Member]:
        """The sources of some lists of ascending rows; None stands for all rows."""
        if rows is None:
            return self._with_cells
        edges = [part.searchsorted(self.starts.astype(part.dtype)) for part in rows]
        return [self.members[number] for number in np.flatnonzero(np.diff(edges).any(axis=0))]

    @cached_property
    def _with_cells(self) -> list[Member]:
        return [member for member in self.members if member.n_cells]

    def start_of(self, member: Member) -> int:
        """The row of its first cell."""
        return self._first_rows[member]

    @cached_property
    def _first_rows(self) -> dict[Member, int]:
        return dict(zip(self.members, self.starts.tolist(), strict=False))

    @property
    def findings_found(self) -> int:
        """Rises when a source gains a finding while it is served."""
        return self.caches.usage.findings_found

    def members_with_findings(self) -> list[Member]:
        if self._with_findings[0] != (found := self.findings_found):
            self._with_findings = found, [member for member in self.members if len(member.findings)]
        return self._with_findings[1]

    def why_left_out(self, subject: Subject) -> str:
        """What a source has noted about a layer or array that it does not serve, or ""."""
        for member in self.members:
            if subject in member.matrices or (subject.kind == "obsm" and subject.name in member.record.arrays):
                continue
            for finding in member.findings:
                if finding.subject in (subject, Subject(subject.kind)):
                    return f"{member.id}: {finding}"
        return ""

    # Its matrices and arrays.

    def _joined(self, kind: str) -> dict[str, JoinedMatrix]:
        names = dict.fromkeys(name for member in self.members for name in member.matrices if name.kind == kind)
        return {name.name: join_matrix(name, self.members, self.config.join == "intersection") for name in names}

    @cached_property
    def layers(self) -> dict[str, JoinedMatrix]:
        """Where there is no X, the first source's default layer stands for it, if all have that."""
        layers = self._joined("layer")
        default = layers.get(self.members[0].facts.default_layer or "")
        if "X" not in layers and default is not None and len(default.views) == len(self.members):
            return {"X": default, **layers}
        return layers

    @cached_property
    def modalities(self) -> dict[str, JoinedMatrix]:
        return self._joined("modality")

    @property
    def n_genes(self) -> int:
        layer = self.layers.get("X") or next(iter(self.layers.values()), None)
        return len(layer.axis.names) if layer else 0

    def layer(self, name: str) -> JoinedMatrix:
        if name not in self.layers:
            hint = nearest(name, self.layers) if self.layers else "it has no matrix, so pass layer=None"
            raise Error(f"there is no layer {short(name)}; {self.why_left_out(Subject('layer', name)) or hint}")
        return self.layers[name]

    def modality(self, name: str) -> JoinedMatrix:
        if name not in self.modalities:
            hint = nearest(name, self.modalities) if self.modalities else "no source is MuData or has 10x feature types"
            raise Error(f"there is no modality {short(name)}; {hint}")
        return self.modalities[name]

    def present(self, matrix: JoinedMatrix, work: Work) -> Array:
        """For each cell, 1 if it has the matrix, else 0."""

        def build() -> Array:
            marked = np.zeros(self.n_cells, np.uint8)
            for member, view in matrix.views.items():
                start = self.start_of(member)
                marked[start : start + member.n_cells] = 1 if view.present is None else view.present
            return marked

        return self.results.get(("present", matrix.name), build, work)

    @cached_property
    def obsm_names(self) -> list[str]:
        stored = dict.fromkeys(name for member in self.members for name in member.record.arrays)
        return [*stored, *self.joined_arrays]

    @cached_property
    def graph_names(self) -> list[str]:
        return list(dict.fromkeys(name for member in self.members for name in member.facts.graphs))

    def array_type(self, name: str) -> tuple[np.dtype[Any], tuple[int, ...]]:
        """An obsm array's type, and the shape of one cell's entry."""
        if (table := self.joined_arrays.get(name)) is not None:
            return table.arrays[name].dtype, table.arrays[name].entry_shape
        arrays = {member.id: member.record.arrays[name] for member in self.members if name in member.record.arrays}
        if not arrays:
            hint = self.why_left_out(Subject("obsm", name)) or nearest(name, self.obsm_names)
            raise Error(f"there is no obsm {short(name)}; {hint}")
        shapes = {array.entry_shape: source for source, array in arrays.items()}
        if len(shapes) > 1:
            found = some(f"{shape} in {source}" for shape, source in shapes.items())
            raise Error(f"obsm {name!r} has several shapes ({found}); serve those sources as separate datasets")
        return np.result_type(*{array.dtype for array in arrays.values()}), next(iter(shapes))

    def array_digest(self, name: str) -> str:
        """Of an array that the fingerprint's sources do not hold; else empty."""
        return self.joined_arrays[name].arrays[name].digest if name in self.joined_arrays else ""

    def require_array(self, name: str, rows: list[Array] | None) -> None:
        """Raises unless each cell in some lists of ascending rows has an entry. None stands for all cells."""
        self.array_type(name)
        if (table := self.joined_arrays.get(name)) is not None:
            if count := table.unlisted(rows):
                remedy = "select only the cells that it has, or make it again for all"
                raise Error(f"{count:,} selected cells have no obsm {name!r}, as {table.name} lacks them; {remedy}")
        elif lacking := [member.id for member in self.members_with(rows) if name not in member.record.arrays]:
            cause = f" ({why})" if (why := self.why_left_out(Subject("obsm", name))) else ""
            raise Error(f"obsm {name!r} is missing in {some(lacking)}{cause}; leave those out with sources=")

    # Its columns. `layer` is the matrix that totals come from.

    def column(self, name: str, layer: str | None, work: Work) -> JoinedColumn:
        if name not in (TOTAL, DETECTED) or layer is None:
            return self.obs.column(name, work)
        track = self.matrix_track(self.layer(layer))
        sums = self.results.get(("row sums", layer), partial(row_sums, self.store, track, work), work)
        return sums.total if name == TOTAL else sums.detected

    def labels(self, name: str, layer: str | None, work: Work) -> JoinedColumn:
        """The column with each distinct number as a label."""
        column = self.column(name, layer, work)

        def build() -> JoinedColumn:
            with BUILDS.turn(f"making labels of {name!r}", _LABEL_BYTES * self.n_cells, work):
                return column.as_labels()

        key = ("labels", name, layer if name in (TOTAL, DETECTED) else None)
        return column if column.labels is not None else self.results.get(key, build, work)

    # Its tracks.

    def every_track(self) -> list[Track]:
        return [*list(self.tracks.values()), *(track for own in list(self.subset_tracks.values()) for track in own)]

    def _track(self, name: Subject, build: Callable[[], Track]) -> Track:
        def find() -> Track:
            return self.tracks.get(name) or self.tracks.setdefault(name, build())

        return self.tracks.get(name) or self.results.fact(("track", name), find, Work())

    def matrix_track(self, matrix: JoinedMatrix) -> Track:
        own = Packing(matrix.name, matrix.axis, matrix.dtype)
        return self._track(matrix.name, partial(tracks.matrix_track, own, self.members, self.caches))

    def gene_subset(self, matrix: JoinedMatrix, genes: pa.Array, key: str, work: Work) -> tracks.GeneSubset:
        """It is shared by all queries that ask for the same genes, whose digest is `key`."""
        own = Packing(matrix.name, matrix.axis, matrix.dtype, genes)
        siblings = self.subset_tracks.setdefault(matrix.name, WeakSet())
        build = partial(tracks.gene_subset, own, self.matrix_track(matrix), self.members, self.caches, siblings)
        return self.results.get(("gene subset", matrix.name, key), build, work)

    def array_track(self, name: str) -> Track:
        def build() -> Track:
            if (table := self.joined_arrays.get(name)) is not None:
                own = zip(self.members, np.split(table.rows, self.starts[1:-1]), strict=True)
                return self.caches.track(subject, [tracks.joined_segment(*pair, name, table) for pair in own])
            dtype, _ = self.array_type(name)
            return self.caches.track(subject, [tracks.array_segment(member, name, dtype) for member in self.members])

        subject = Subject("obsm", name)
        return self._track(subject, build)

    def text_track(self, name: str) -> Track:
        def read(member: Member, start: int, stop: int) -> pa.Array:
            return member_texts(member, name, self.obs.categoricals(name, Work()), start, stop)

        def build() -> Track:
            column = None if name == NAME else name
            size = tracks.text_size(self.members, column, read)
            segments = [tracks.text_segment(member, column, size, read) for member in self.members]
            return self.caches.track(subject, segments)

        subject = Subject("column", name)
        return self._track(subject, build)
