"""A source as a member of a dataset: checked, with its options applied, its genes named and its rows sampled."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

from cellfeed_proto.errors import DataError, Unavailable
from cellfeed_proto.findings import Subject
from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array
from cellfeed_server.config.options import SourceSpec, is_url
from cellfeed_server.config.sheets import as_numbers
from cellfeed_server.dataset.features import Genes, apply_options, unused_options
from cellfeed_server.dataset.gene_map import GeneMap
from cellfeed_server.dataset.label_map import LabelMap
from cellfeed_server.dataset.modalities import named_features, typed_features
from cellfeed_server.dataset.rewrites import Sighting, Watch, sighting
from cellfeed_server.dataset.survey import (
    FEWEST_RUNS,
    MOST_RUNS,
    Sample,
    sample_matrix,
    sample_rows,
    take_survey,
)
from cellfeed_server.dataset.text import as_text
from cellfeed_server.dataset.unreadable import leave_out_corrupt, leave_out_huge_chunks
from cellfeed_server.naming import naming
from cellfeed_server.sources.base import Layer, LocalFiles, Matrix, Source, SourceTable, Values
from cellfeed_server.sources.discovery.discover import opening
from cellfeed_server.sources.storage.files import PinnedFile
from cellfeed_server.sources.storage.ranged import DiskNotes
from cellfeed_server.store.disk import Disk, file_name, learnt_name


class View(NamedTuple):
    matrix: Matrix
    var: SourceTable
    genes: Genes
    sample: Sample


@dataclass(eq=False)
class Member:
    id: str
    spec: SourceSpec
    source: Source
    views: dict[str, View]
    names_digest: str
    cache_version: str  # What its rows are filed under in the disk cache.
    version: str  # Differs after a change to the stored data, and not when files are only touched.
    watch: Watch | None = None
    gene_map: GeneMap | None = None  # Its views have been through this.
    relabel: dict[str, LabelMap] = field(default_factory=dict)  # Its dataset's, by column.
    modalities: dict[str, View] = field(default_factory=dict)

    @property
    def n_cells(self) -> int:
        return self.source.obs.length

    @cached_property
    def place(self) -> str:
        return place_of(self.spec)

    @property
    def unused_options(self) -> frozenset[str]:
        """The options that its spec sets and that mean nothing for a source of its kind."""
        return unused_options(self.spec, self.source, [view.var for view in self.views.values()])

    @property
    def obs_changes(self) -> list[str]:
        """What makes its columns differ from the stored ones. Empty if nothing does."""
        options = [repr((self.spec.rename, self.spec.constants))] if self.spec.rename or self.spec.constants else []
        return options + [f"{column} {table.digest}" for column, table in self.relabel.items()]

    def present(self, modality: str) -> Array | None:
        """Which cells have one of its modalities; None for all."""
        return None if self.source.modalities is None else self.source.modalities[modality].present

    def as_served(self, subject: Subject | None) -> Subject | None:
        """The subject of one of its findings, which know columns by their stored names."""
        if subject is None or subject.kind != "column":
            return subject
        return Subject("column", self.spec.rename.get(subject.name, subject.name))

    def cache_file(self, *content: str) -> str:
        return _cache_file(self.spec, self.place, self.n_cells, self.cache_version, *content, *self.source.reading)

    def check(self) -> None:
        """Raises if the source is no longer the one that was opened."""
        self.source.check()
        self._check_for_rewrite()

    def _check_for_rewrite(self) -> None:
        if self.watch is not None:
            self.watch.check()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Around every read while serving: failures name the source, and a change in it is given as their cause."""
        with naming(self.id):
            self._check_for_rewrite()
            try:
                yield
            except Unavailable:
                raise
            except Exception:
                self.check()
                raise
            self._check_for_rewrite()

    def column(self, name: str | None, start: int, stop: int) -> Values:
        """Part of an obs column, or of the cells' names."""
        with self.reading():
            values = self.source.obs.read(name, start, stop)
            if name is None or name not in self.spec.numeric:
                return values
            if (numbers := as_numbers(as_text(values.array))) is None:
                raise DataError(f"its column {name!r} does not hold only numbers; take it out of the option numeric")
            return Values(numbers)


def place_of(spec: SourceSpec) -> str:
    """Which data a spec reads, apart from its version."""
    path = spec.path if is_url(spec.path) else os.path.realpath(spec.path)
    return repr((path, spec.s3_endpoint, spec.measurement, spec.timestamp)) + spec.secrets.identity


def _cache_file(spec: SourceSpec, place: str, n_cells: int, version: str, *content: str) -> str:
    options = (spec.layer, spec.genome, spec.attribute, spec.numeric)
    return file_name(place, version, repr((n_cells, *options, content)))


def disk_notes(disk: Disk, spec: SourceSpec, version: str) -> DiskNotes:
    name_of = partial(learnt_name, place_of(spec), version)
    return DiskNotes(
        lambda name: disk.recall_bytes(name_of(name)), lambda name, data: disk.keep_learnt(name_of(name), data)
    )


def open_member(
    spec: SourceSpec, source_id: str, runs: int, disk: Disk | None, known: dict[str, Genes], budget: float = math.inf
) -> Member:
    """`runs` is the number of places sampled; `known` gathers the gene lists seen so far."""
    with naming(spec.path):
        file = PinnedFile(spec.path) if not is_url(spec.path) and os.path.isfile(spec.path) else None
        with opening(spec, None if disk is None else partial(disk_notes, disk, spec)) as source:
            layers, genes = apply_options(source, spec, known)
            files = source.files or file
            leave_out_huge_chunks(source, layers, budget)
            try:
                seen, found = _sighting_and_survey(spec, source, files, layers, runs, disk)
            except Unavailable:
                raise
            except Exception:
                if not leave_out_corrupt(source, layers, runs):
                    raise
                seen, found = _sighting_and_survey(spec, source, files, layers, runs, disk)
            views = {
                name: View(matrix, var, genes[var], Sample(*found["layers"][name], *found["scales"][name]))
                for name, (matrix, var) in layers.items()
            }
            modalities = _modalities(source, views.get("X"), spec, known, budget)
    source.meter.total = 0
    member = make_member(spec, source_id, source, views, found["names"], files, seen)
    member.modalities = modalities
    return member


def _modalities(
    source: Source, main: View | None, spec: SourceSpec, known: dict[str, Genes], budget: float
) -> dict[str, View]:
    """MuData's are sampled alike in a dataset of any size. A 10x file's are columns of X's matrix."""
    if source.modalities is None:
        typed = {} if main is None else typed_features(main.var, main.genes, spec, known)
        return {name: main._replace(genes=genes) for name, genes in typed.items() if main is not None}
    rows, views = sample_rows(source.obs.length, FEWEST_RUNS), {}
    for name, ((matrix, var), _) in source.modalities.items():
        with naming(f"modality {name!r}"):
            leave_out_huge_chunks(source, {"X": Layer(matrix, var)}, budget)  # It refuses an X.
            views[name] = View(matrix, var, named_features(var, None, spec, known), sample_matrix(matrix, rows))
    return views


def make_member(
    spec: SourceSpec, source_id: str, source: Source, views: dict[str, View], names_digest: str,
    files: LocalFiles | None, seen: Sighting,
) -> Member:  # fmt: skip
    rows_digest = _rows_digest(views, names_digest)
    version = source.version if files is None else digest(seen.bytes_digest, rows_digest)
    watch = None if files is None else Watch(files, seen)
    return Member(source_id, spec, source, views, names_digest, seen.version, version, watch)


def _rows_digest(views: dict[str, View], names_digest: str) -> str:
    return digest(names_digest, *(name + view.genes.digest + view.sample.digest for name, view in views.items()))


def _sighting_and_survey(
    spec: SourceSpec, source: Source, files: LocalFiles | None, layers: dict[str, Layer], runs: int, disk: Disk | None
) -> tuple[Sighting, dict[str, Any]]:
    """Both come from the disk cache, and nothing is read, if the source is untouched since it was last opened."""

    def survey_file(version: str, runs: int) -> str:
        content = ("samples", str(runs), *layers, *source.reading)
        return _cache_file(spec, place_of(spec), source.obs.length, version, *content)

    if files is None:
        seen = Sighting("", "", source.version)
    else:
        # The source may have been in a dataset of another size, and so have been sampled in other places.
        old_surveys = (survey_file(source.version, count) for count in range(FEWEST_RUNS, MOST_RUNS + 1))
        seen = sighting(files, disk, place_of(spec), source.version, old_surveys)
    if disk is None:
        return seen, take_survey(source, layers, runs)
    if "scales" not in (found := disk.recall(survey_file(seen.version, runs)) or {}):
        disk.keep(survey_file(seen.version, runs), found := take_survey(source, layers, runs))
    return seen, found
