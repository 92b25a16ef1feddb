"""Keeps a source's record in the disk cache, and makes it again from there, with the source closed."""

from collections.abc import Container
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from cellfeed_proto.errors import Error, Unavailable
from cellfeed_proto.findings import Subject
from cellfeed_server.catalog.changes import Sighting, Watch, last_sighting
from cellfeed_server.catalog.features import Genes
from cellfeed_server.catalog.opening import ORDINARY_CHUNK, disk_notes
from cellfeed_server.catalog.record import ArrayFacts, MatrixFacts, Reader, SourceFacts, SourceRecord, View, place_of
from cellfeed_server.catalog.survey import Sample
from cellfeed_server.config.options import PARQUET_OPTIONS, SourceSpec, is_url
from cellfeed_server.memo import Learnt
from cellfeed_server.sources.base import Source, changed
from cellfeed_server.sources.discovery.discover import opening
from cellfeed_server.sources.discovery.stamps import SourceFiles, Stamps
from cellfeed_server.sources.findings import Findings, recalled, recorded
from cellfeed_server.sources.storage.files import PinnedFile
from cellfeed_server.store.disk import Disk, learnt_name, record_name

FEWEST_SOURCES = 20  # Fewer are quick to open and to read a column from.
# What opening learns must follow from the stamped files and `_OPTIONS`. The other options only say where files are.
_FORMATS = {"h5ad", "10x", "hdf5 table", "loom", "parquet", "mtx"}
_OPTIONS = {"path", "layer", "gene_key", "feature_types", "modality", "genome", "numeric", *PARQUET_OPTIONS}
_NO_BEARING = {"id", "cell_table", "gene_table", "s3_endpoint", "s3_region", "s3_anonymous", "requester_pays"}
_NO_BEARING |= {"gene_map", "rename", "constants"}  # A dataset applies these.


class Candidate(NamedTuple):
    """A source that has been opened before."""

    place: str
    seen: Sighting
    files: SourceFiles


class Remembered:
    """For one opening of one dataset. `runs` and `known` are as in `open_record`."""

    def __init__(self, specs: list[SourceSpec], disk: Disk, runs: int, known: dict[str, Genes]) -> None:
        self._disk = disk
        self._runs = runs
        self._known = known
        self._stamps = Stamps(specs)
        self._genes_on_disk: set[str] = set()
        self._shared: dict[Any, Any] = {}  # So that many records hold one copy of what they have in common.

    def _learnt(self, spec: SourceSpec, place: str, version: str, stamps: list[str]) -> Learnt | None:
        options = spec.model_dump(exclude_defaults=True, exclude=_NO_BEARING)
        if not options.keys() <= _OPTIONS:
            return None
        return Learnt(self._disk, learnt_name(place, version, repr((options, self._runs))), repr(stamps))

    def keep(self, record: SourceRecord) -> None:
        stamps = _stamps_of(record)
        learnt = self._learnt(record.spec, record.place, record.version, stamps)
        if learnt is None or not stamps or not _is_repeatable(record):
            return
        for view in record.matrices.values():
            self._keep_genes(view.genes)
        learnt.keep(_plain(record))
        if record.watch is None:
            self._disk.keep(record_name(record.place), Sighting("", "", record.version))

    def look(self, spec: SourceSpec) -> Candidate | None:
        """The part of recalling that may wait on a network. Any thread may call it."""
        with suppress(OSError, Error):  # Opening it says what is wrong.
            if (seen := last_sighting(self._disk, place := place_of(spec))) is not None:
                return Candidate(place, seen, self._stamps.of(spec))
        return None

    def recall(self, spec: SourceSpec, candidate: Candidate) -> SourceRecord | None:
        """None unless its files are untouched since it was kept."""
        place, seen, files = candidate
        if seen.stamp != " ".join(one.stamp for one in files.watched if not is_url(one.path)):
            return None
        learnt = self._learnt(spec, place, seen.version, [one.stamp for one in files.every])
        if learnt is None or (found := learnt.recall()) is None:
            return None
        plain = found[0]
        if not all(self._recall_genes(view["genes"]) for view in plain["matrices"]):
            return None
        facts = SourceFacts(*(self._one(tuple(fact)) if isinstance(fact, list) else fact for fact in plain["facts"]))
        findings = Findings()
        for finding in plain["findings"]:
            findings.add(recalled(finding))
        reader = Reader(partial(_open_again, spec, files, facts.reading, self._disk, findings), files.check, findings)
        local = files.local()
        return SourceRecord(
            spec=spec,
            place=place,
            version=seen.version,
            facts=facts,
            matrices={self._one(Subject(*view["name"])): self._view(reader, view) for view in plain["matrices"]},
            arrays={
                name: ArrayFacts(tuple(shape), np.dtype(kind), chunk) for name, shape, kind, chunk in plain["arrays"]
            },
            runs=self._runs,
            names_digest=plain["names"],
            ends_digest=plain["ends"],
            reader=reader,
            watch=None if local is None else Watch(local, seen),
        )

    def _view(self, reader: Reader, plain: dict[str, Any]) -> View:
        facts = plain["facts"] | {
            "dtype": np.dtype(plain["facts"]["dtype"]),
            "storage": self._one(plain["facts"]["storage"]),
        }
        return View(
            reader,
            stored_as=self._one(tuple(Subject(*name) for name in plain["stored_as"])),
            facts=MatrixFacts(**facts),
            var_columns=self._one(tuple(plain["var_columns"])),
            genes=self._known[plain["genes"]],
            sample=Sample(*plain["sample"]),
        )

    def _one(self, value: Any) -> Any:
        return self._shared.setdefault((type(value), value), value)

    def _genes(self, mark: str) -> Learnt:
        """Each list is kept once, for all the sources that have it."""
        return Learnt(self._disk, learnt_name(f"genes {mark}", "", ""), mark)

    def _keep_genes(self, genes: Genes) -> None:
        if genes.digest not in self._genes_on_disk:
            self._genes_on_disk.add(genes.digest)
            kept = {} if genes.kept is None else {"kept": pa.array(genes.kept)}
            self._genes(genes.digest).keep(None, {"names": genes.names, **kept})

    def _recall_genes(self, mark: str) -> bool:
        if mark not in self._known and (found := self._genes(mark).recall()) is not None:
            arrays = found[1]
            self._known[mark] = Genes(arrays["names"], arrays["kept"].to_numpy() if "kept" in arrays else None, mark)
            self._genes_on_disk.add(mark)
        return mark in self._known


def _plain(record: SourceRecord) -> dict[str, Any]:
    matrices = [
        {
            "name": name,
            "stored_as": view.stored_as,
            "facts": view.facts.plain(),
            "var_columns": view.var_columns,
            "genes": view.genes.digest,
            "sample": view.sample,
        }
        for name, view in record.matrices.items()
    ]
    return {
        "facts": record.facts,
        "matrices": matrices,
        "arrays": [(name, shape, kind.str, chunk) for name, (shape, kind, chunk) in record.arrays.items()],
        "findings": [recorded(finding) for finding in record.reader.findings],
        "names": record.names_digest,
        "ends": record.ends_digest,
    }


def _stamps_of(record: SourceRecord) -> list[str]:
    """Of its files, from before they were read. Empty unless each has one, and the spec names a whole file."""
    source = record.reader.source()
    if not source.stamps and isinstance(source.files, PinnedFile):
        return [source.files.status.stamp]
    is_whole_file = record.watch is not None or record.spec.path in source.stamps
    return list(source.stamps.values()) if is_whole_file and all(source.stamps.values()) else []


def _is_repeatable(record: SourceRecord) -> bool:
    """Whether any later opening would find the same."""
    source = record.reader.source()
    if source.format not in _FORMATS or record.facts.is_mudata:
        return False
    # The budget decides whether huge chunks are served, and what could not be read may be readable next time.
    sizes = [layer.matrix.decode_bytes for layer in source.layers.values()]
    sizes += [array.decode_bytes for array in source.obsm.values()]
    served: Container[Subject] = {*record.matrices, *(Subject("obsm", name) for name in record.arrays)}
    subjects = (one.subject for one in source.findings if one.subject and one.subject.kind in ("layer", "obsm"))
    return max(sizes, default=0) <= ORDINARY_CHUNK and all(subject in served for subject in subjects)


def _open_again(spec: SourceSpec, files: SourceFiles, reading: tuple[str, ...], disk: Disk, noted: Findings) -> Source:
    """The source that was remembered, or an error. What is found in it from now on is added to `noted`."""
    own = files.watched[0].file
    spec = spec if own is None else own.renewed(spec)
    try:
        with opening(spec, partial(disk_notes, disk, spec)) as source:
            _refuse_another(source, files, reading)
    except Unavailable:
        raise
    except Exception:
        files.check()  # A change explains any failure.
        raise

    def pass_on() -> None:
        for finding in source.findings:
            noted.add(finding)

    source.findings.on_new = pass_on
    source.meter.total = 0
    return source


def _refuse_another(source: Source, files: SourceFiles, reading: tuple[str, ...]) -> None:
    """From here on, the source itself pins its reads. A local file may be touched, which `Watch` judges."""
    for file in files.every:
        if not is_url(file.path):
            file.check()
    same = all(source.stamps.get(file.path) == file.stamp for file in files.every if is_url(file.path))
    if not same or source.reading != reading or source.stamps.keys() - {file.path for file in files.every}:
        raise changed("was changed or replaced")
