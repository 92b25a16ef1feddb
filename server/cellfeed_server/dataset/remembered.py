"""Keeps what opening learns of a file in the disk cache, and makes the member again from that, with the file closed."""

import dataclasses
from collections.abc import Container
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa

from cellfeed_proto.errors import Error
from cellfeed_server.config.options import PARQUET_OPTIONS, SourceSpec, is_url
from cellfeed_server.dataset import records
from cellfeed_server.dataset.deferred import DeferredArray, DeferredMatrix, DeferredSource, DeferredTable, facts_of
from cellfeed_server.dataset.features import Genes
from cellfeed_server.dataset.members import Member, View, make_member, place_of
from cellfeed_server.dataset.rewrites import Sighting, last_sighting
from cellfeed_server.dataset.survey import Sample
from cellfeed_server.dataset.unreadable import ORDINARY_CHUNK
from cellfeed_server.sources.base import Layer, Source, SourceTable
from cellfeed_server.sources.discovery.stamps import SourceFiles, Stamps
from cellfeed_server.sources.findings import recalled, recorded
from cellfeed_server.sources.storage.files import PinnedFile
from cellfeed_server.store.disk import Disk, learnt_name, record_name

# What opening learns must follow from the stamped files and `_OPTIONS`. The other options only say where files are.
_FORMATS = {"h5ad", "10x", "hdf5 table", "loom", "parquet", "mtx"}
_OPTIONS = {"path", "layer", "gene_key", "feature_types", "modality", "genome", "numeric", *PARQUET_OPTIONS}
_NO_BEARING = {"id", "gene_table", "s3_endpoint", "s3_region", "s3_anonymous", "requester_pays"}
_NO_BEARING |= {"gene_map", "rename", "constants"}  # These are applied to a member once it is open.
_RECORDED_FIELDS = {
    "format", "obs", "layers", "obsm", "version", "check", "meter", "findings", "session", "files", "reading", "remote",
    "stamps", "said_to_be_logs",
}  # fmt: skip
_OTHER_FIELDS = [field for field in dataclasses.fields(Source) if field.name not in _RECORDED_FIELDS]


class Candidate(NamedTuple):
    """A source that has been opened before."""

    place: str
    seen: Sighting
    files: SourceFiles


class RememberedMembers:
    """For one opening of one dataset. `runs`, `budget` and `known` are as in `open_member`."""

    def __init__(self, specs: list[SourceSpec], disk: Disk, runs: int, budget: float, known: dict[str, Genes]) -> None:
        self._disk, self._runs, self._budget, self._known = disk, runs, budget, known
        self._stamps = Stamps(specs)
        self._genes_on_disk: set[str] = set()
        self._column_lists: dict[tuple[str, ...], list[str]] = {}

    def _name(self, spec: SourceSpec, place: str, seen: Sighting) -> str | None:
        options = spec.model_dump(exclude_defaults=True, exclude=_NO_BEARING)
        if not options.keys() <= _OPTIONS:
            return None
        return learnt_name(place, seen.version, repr((options, self._runs)))

    def keep(self, member: Member) -> None:
        if not (stamps := _stamps_of(member)) or not _is_repeatable(member):
            return
        seen = Sighting("", "", member.cache_version) if member.watch is None else member.watch.seen
        if (name := self._name(member.spec, member.place, seen)) is not None:
            for view in (*member.views.values(), *member.modalities.values()):
                self._keep_genes(view.genes)
            records.keep(self._disk, name, repr(stamps), _record(member))
            if member.watch is None:
                self._disk.keep(record_name(member.place), seen)

    def look(self, spec: SourceSpec) -> Candidate | None:
        """The part of recalling that may wait on a network. Any thread may call it."""
        with suppress(OSError, Error):  # Opening it says what is wrong.
            if (seen := last_sighting(self._disk, place := place_of(spec))) is not None:
                return Candidate(place, seen, self._stamps.of(spec))
        return None

    def recall(self, spec: SourceSpec, source_id: str, candidate: Candidate) -> Member | None:
        """None unless its files are untouched since it was kept."""
        name, state = self._name(spec, candidate.place, candidate.seen), [one.stamp for one in candidate.files.every]
        found = None if name is None else records.recall(self._disk, name, repr(state))
        return None if found is None else self._member(spec, source_id, candidate, found[0])

    def _member(self, spec: SourceSpec, source_id: str, candidate: Candidate, record: dict[str, Any]) -> Member | None:
        place, seen, files = candidate
        if seen.stamp != " ".join(one.stamp for one in files.watched if not is_url(one.path)):
            return None
        source, views = self._source(spec, files, record), {}
        for name, (stored, mark, sample) in record["views"].items():
            if (genes := self._recall_genes(mark)) is None:
                return None
            views[name] = View(*source.layers[stored], genes, Sample(*sample))
        member = make_member(spec, source_id, source, views, record["names"], source.files, seen)
        member.place = place
        for name, mark in record["modalities"].items():
            if (genes := self._recall_genes(mark)) is None:
                return None
            member.modalities[name] = views["X"]._replace(genes=genes)
        return member

    def _source(self, spec: SourceSpec, files: SourceFiles, record: dict[str, Any]) -> Source:
        deferred = DeferredSource(spec, files, reading := tuple(record["reading"]), self._disk)

        def table(layer: str | None, length: int, columns: list[str]) -> SourceTable:
            return DeferredTable(deferred, layer, length, self._column_lists.setdefault(tuple(columns), columns))

        tables = {layer: table(layer, *shape) for layer, shape in record["vars"].items()}
        layers = {
            name: Layer(DeferredMatrix(deferred, name, facts, paged), tables[var])
            for name, (facts, paged, var) in record["layers"].items()
        }
        obsm = {name: DeferredArray(deferred, name, facts) for name, facts in record["obsm"].items()}
        for finding in record["findings"]:
            deferred.findings.add(recalled(finding))
        return Source(
            record["format"], table(None, *record["obs"]), layers, {**obsm}, record["version"], files.check,
            deferred.meter, deferred.findings, deferred.session, files.local(), reading,
            stamps={one.path: one.stamp for one in files.every}, remote=record["remote"],
            said_to_be_logs=record["said_to_be_logs"],
        )  # fmt: skip

    def _keep_genes(self, genes: Genes) -> None:
        """Each list is kept once, for all the sources that have it."""
        if genes.digest not in self._genes_on_disk:
            self._genes_on_disk.add(genes.digest)
            kept = {} if genes.kept is None else {"kept": pa.array(genes.kept)}
            records.keep(self._disk, _genes_name(genes.digest), genes.digest, None, {"names": genes.names, **kept})

    def _recall_genes(self, mark: str) -> Genes | None:
        if mark not in self._known and (found := records.recall(self._disk, _genes_name(mark), mark)) is not None:
            arrays = found[1]
            self._known[mark] = Genes(arrays["names"], arrays["kept"].to_numpy() if "kept" in arrays else None, mark)
            self._genes_on_disk.add(mark)
        return self._known.get(mark)


def _genes_name(mark: str) -> str:
    return learnt_name(f"genes {mark}", "", "")


def _stamps_of(member: Member) -> list[str]:
    """Of its files, from before they were read. Empty unless each has one, and the spec names a whole file."""
    stamps = member.source.stamps
    if not stamps and isinstance(file := member.source.files, PinnedFile):
        return [file.status.stamp]
    return list(stamps.values()) if all(stamps.values()) and (member.watch or member.spec.path in stamps) else []


def _is_repeatable(member: Member) -> bool:
    """Whether any later opening would find the same, and a record would hold all of it."""
    source = member.source
    if source.format not in _FORMATS or any(getattr(source, field.name) != field.default for field in _OTHER_FIELDS):
        return False
    # The budget decides whether huge chunks are served, and what could not be read may be readable next time.
    sizes = [layer.matrix.decode_bytes for layer in source.layers.values()]
    sizes += [array.decode_bytes for array in source.obsm.values()]
    served: dict[str, Container[str]] = {"layer": member.views, "obsm": source.obsm}
    subjects = (one.subject for one in source.findings if one.subject is not None and one.subject.kind in served)
    return max(sizes, default=0) <= ORDINARY_CHUNK and all(name in served[kind] for kind, name in subjects)


def _record(member: Member) -> dict[str, Any]:
    """A matrix or a var is known by the name of the first layer that has it."""
    source = member.source
    stored_as = {layer.matrix: name for name, layer in reversed(source.layers.items())}
    var_names = {layer.var: name for name, layer in reversed(source.layers.items())}
    paged = {view.matrix: view.matrix.for_paging(view.sample.row_bytes) for view in member.views.values()}
    paged_facts = {matrix: facts_of(other) for matrix, other in paged.items() if other is not matrix}
    return {
        "format": source.format,
        "version": source.version,
        "reading": source.reading,
        "remote": source.remote,
        "said_to_be_logs": source.said_to_be_logs,
        "obs": [int(source.obs.length), source.obs.columns],
        "vars": {name: [int(var.length), var.columns] for var, name in var_names.items()},
        "layers": {
            name: [facts_of(matrix), paged_facts.get(matrix), var_names[var]]
            for name, (matrix, var) in source.layers.items()
        },
        "obsm": {name: facts_of(array) for name, array in source.obsm.items()},
        "findings": [recorded(finding) for finding in source.findings],
        "views": {
            name: [stored_as[matrix], genes.digest, sample] for name, (matrix, _, genes, sample) in member.views.items()
        },
        "modalities": {name: view.genes.digest for name, view in member.modalities.items()},
        "names": member.names_digest,
    }
