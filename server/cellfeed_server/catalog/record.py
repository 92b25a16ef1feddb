"""All that is known of one source, as a value that never changes; and its reader, which opens it when first used."""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np

from cellfeed_proto.findings import Subject
from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array
from cellfeed_server.catalog.changes import Touched, Watch
from cellfeed_server.catalog.features import Genes
from cellfeed_server.catalog.survey import Sample
from cellfeed_server.config.options import SourceSpec, is_url
from cellfeed_server.lazy import cached_property
from cellfeed_server.sources.base import Layer, Matrix, Meter, Source, SourceTable, Stored
from cellfeed_server.sources.findings import Findings
from cellfeed_server.sources.matrices.scratch import Unchunked, band_fits_a_page
from cellfeed_server.store.level import file_name


@dataclass(eq=False)
class SourceUse:
    """What reading some sources has come to so far."""

    meter: Meter = field(default_factory=Meter)
    findings_found: int = 0
    touched: bool = False  # Whether one of them must be opened again.

    def count_finding(self) -> None:
        self.findings_found += 1


class Reader:
    """Any thread may call. `check` raises if the source has changed, and opens nothing."""

    def __init__(self, open_source: Callable[[], Source], check: Callable[[], None], findings: Findings) -> None:
        self.check = check
        self.findings = findings  # Reading may add to them.
        self.usage = SourceUse()
        self._open_source = open_source
        self._source: Source | None = None
        self._paged: dict[tuple[Subject, float], Any] = {}
        self._lock = threading.Lock()

    @classmethod
    def of(cls, source: Source) -> "Reader":
        """For a source that is open already."""
        reader = cls(lambda: source, source.check, source.findings)
        reader._source = source
        return reader

    def __reduce__(self) -> tuple[Any, ...]:
        return Reader.of, (self.source(),)

    @property
    def is_open(self) -> bool:
        return self._source is not None

    def report_to(self, usage: SourceUse) -> None:
        self.usage = usage
        self.findings.on_new = usage.count_finding
        if self._source is not None:
            self._source.meter.part_of = usage.meter

    def source(self) -> Source:
        if self._source is None:
            with self._lock:
                if self._source is None:
                    source = self._open_source()
                    source.meter.part_of = self.usage.meter
                    self._source = source
        return self._source

    def stored(self, name: Subject) -> Layer:
        source = self.source()
        return source.layers[name.name] if name.kind == "layer" else (source.modalities or {})[name.name].layer

    def paged_matrix(self, name: Subject, row_bytes: float) -> Matrix:
        """In the form that is cheap to read page by page, which may come to hold a copy."""
        if (key := (name, row_bytes)) not in self._paged:
            self._paged.setdefault(key, self.stored(name).matrix.for_paging(row_bytes))
        return self._paged[key]

    def paged_array(self, name: str) -> Stored:
        if (key := (Subject("obsm", name), 0.0)) not in self._paged:
            self._paged.setdefault(key, paged_array(self.source().obsm[name]))
        return self._paged[key]


def paged_array(array: Stored) -> Stored:
    return array if band_fits_a_page(array, int(np.prod(array.shape[1:]))) else Unchunked(array)


@dataclass(frozen=True, slots=True)
class MatrixFacts:
    """The attributes of a `Matrix` that are needed before any of it is read."""

    n_columns: int
    dtype: np.dtype[Any]
    stored: int | None
    fast: bool
    storage: str
    # The rest are of its form for paging.
    chunk_rows: float
    aligned: bool
    whole_bands: bool
    whole_pass: bool
    kernel_reads: bool

    @classmethod
    def of(cls, matrix: Matrix, row_bytes: float) -> "MatrixFacts":
        paged = matrix.for_paging(row_bytes)
        return cls(
            n_columns=int(matrix.shape[1]),
            dtype=matrix.dtype,
            stored=None if matrix.stored is None else int(matrix.stored),
            fast=bool(matrix.fast),
            storage=matrix.storage,
            chunk_rows=float(paged.chunk_rows),
            aligned=bool(paged.aligned),
            whole_bands=bool(paged.whole_bands),
            whole_pass=bool(paged.whole_pass),
            kernel_reads=bool(paged.kernel_reads),
        )

    def plain(self) -> dict[str, Any]:
        return {entry.name: getattr(self, entry.name) for entry in fields(self)} | {"dtype": self.dtype.str}


class ArrayFacts(NamedTuple):
    entry_shape: tuple[int, ...]  # Of one cell's entry.
    dtype: np.dtype[Any]
    chunk: int  # Rows that can only be read together, in its form for paging.


class View(NamedTuple):
    """One named matrix of a source, a layer or a modality: some columns of a stored matrix."""

    reader: Reader
    stored_as: tuple[Subject, ...]  # Every name that the source has for the stored matrix.
    facts: MatrixFacts
    var_columns: tuple[str, ...]
    genes: Genes
    sample: Sample
    present: Array | None = None  # Which cells have it; None for all.

    @property
    def matrix(self) -> Matrix:
        return self.reader.stored(self.stored_as[0]).matrix

    @property
    def var(self) -> SourceTable:
        return self.reader.stored(self.stored_as[0]).var

    @property
    def paged(self) -> Matrix:
        return self.reader.paged_matrix(self.stored_as[0], self.sample.row_bytes)


class SourceFacts(NamedTuple):
    """Plain data. Most are as in `Source`."""

    format: str
    n_cells: int
    columns: tuple[str, ...]
    graphs: tuple[str, ...]
    reading: tuple[str, ...]
    said_log_base: float
    default_layer: str | None
    main_modality: str | None  # Only MuData has one.
    is_mudata: bool
    has_presence: bool
    names_genome: bool  # Whether the option `genome` has anything to choose by.
    beside: tuple[str, ...]  # The stamps of the other files that were read with it.


@dataclass(frozen=True, eq=False)
class SourceRecord:
    """A source with the options that choose its data applied. Its id and its harmonising belong to a dataset."""

    spec: SourceSpec
    place: str  # As `place_of` gives it.
    version: str  # What its rows are filed under in the caches. It differs after anything at all is done to it.
    facts: SourceFacts
    matrices: dict[Subject, View]
    arrays: dict[str, ArrayFacts]
    runs: int  # Of rows and of names that were sampled.
    names_digest: str  # This and the next are as in `Survey`.
    ends_digest: str
    reader: Reader
    watch: Watch | None  # For local files.

    @cached_property
    def identity(self) -> str:
        """Equal for two openings of one source in one state with the same options, however they were sampled."""
        options = self.spec.model_dump_json(exclude={"cell_table", "gene_table"})  # Their URLs may be signed anew.
        stamp = "" if self.watch is None else self.watch.seen.stamp
        served = [(name, view.genes.digest) for name, view in self.matrices.items()]
        return digest(repr((self.place, self.version, stamp, self.facts, served, list(self.arrays), options)))

    @property
    def content(self) -> str:
        """Differs after a change to the stored data, and not when files are only touched or copied with their times."""
        return self.version if self.watch is None else self.watch.seen.bytes_digest

    def check(self) -> None:
        """Raises if the source is no longer the one that was opened."""
        self.reader.check()
        self.check_files()

    def check_files(self) -> None:
        """The part of `check` that is cheap enough for every read."""
        try:
            if self.watch is not None:
                self.watch.check()
        except Touched:
            self.reader.usage.touched = True
            raise

    def cache_file(self, *content: str) -> str:
        return cache_file(self.spec, self.place, self.version, self.facts.n_cells, *content, *self.facts.reading)


def place_of(spec: SourceSpec) -> str:
    """Which data a spec reads, apart from its version."""
    path = spec.path if is_url(spec.path) else os.path.realpath(spec.path)
    return repr((path, spec.s3_endpoint, spec.measurement, spec.timestamp)) + spec.secrets.identity


def cache_file(spec: SourceSpec, place: str, version: str, n_cells: int, *content: str) -> str:
    """The name in the disk cache of something that was read from a source."""
    options = (spec.layer, spec.genome, spec.attribute, spec.numeric)
    return file_name(place, version, repr((n_cells, *options, content)))
