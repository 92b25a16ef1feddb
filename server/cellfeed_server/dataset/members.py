"""A source as a member of a dataset: its record, with an id, and with its genes, columns and labels harmonised.

Harmonising comes after opening, so what a record holds and the disk cache remembers is the same with and without it.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cellfeed_proto.errors import DataError, Unavailable
from cellfeed_proto.findings import Subject
from cellfeed_proto.keyed import digest
from cellfeed_server.arrow import as_text, is_number, text_digest
from cellfeed_server.catalog.features import Genes
from cellfeed_server.catalog.ids import SourceId
from cellfeed_server.catalog.names import NameTable
from cellfeed_server.catalog.record import SourceFacts, SourceRecord, View
from cellfeed_server.config.options import SourceSpec, is_url
from cellfeed_server.config.sheets import as_numbers
from cellfeed_server.lazy import cached_property
from cellfeed_server.naming import naming
from cellfeed_server.sources.base import Source, Values
from cellfeed_server.sources.findings import Findings


@dataclass(frozen=True, eq=False)
class Member:
    id: str
    id_grew: bool  # As in `SourceId`.
    record: SourceRecord
    matrices: dict[Subject, View]  # The record's, with the genes of its layers through `gene_map`.
    columns: dict[str, str | None]  # For each column that is served, the stored one; or None for a constant.
    gene_map: NameTable | None
    relabel: Mapping[str, NameTable]  # By column.

    @property
    def spec(self) -> SourceSpec:
        return self.record.spec

    @property
    def facts(self) -> SourceFacts:
        return self.record.facts

    @property
    def n_cells(self) -> int:
        return self.record.facts.n_cells

    @property
    def host(self) -> str:
        """Its server or bucket. Empty if it is local."""
        return urlsplit(self.spec.path).netloc if is_url(self.spec.path) else ""

    @property
    def findings(self) -> Findings:
        """They know columns by their stored names: see `as_served`."""
        return self.record.reader.findings

    @property
    def source(self) -> Source:
        """It is opened if it is not yet, so use it while `reading`."""
        return self.record.reader.source()

    @property
    def layers(self) -> dict[str, View]:
        return {name: view for (kind, name), view in self.matrices.items() if kind == "layer"}

    @property
    def modalities(self) -> dict[str, View]:
        return {name: view for (kind, name), view in self.matrices.items() if kind == "modality"}

    @property
    def obs_changes(self) -> list[str]:
        """What makes its columns differ from the stored ones. Empty if nothing does."""
        options = [repr((self.spec.rename, self.spec.constants))] if self.spec.rename or self.spec.constants else []
        return options + [f"{column} {table.digest}" for column, table in self.relabel.items()]

    @cached_property
    def version(self) -> str:
        """Equal only for members that serve the same data, whatever their ids."""
        gene_map = "" if self.gene_map is None else self.gene_map.digest
        return digest(self.record.identity, str(self.record.runs), gene_map, *self.obs_changes)

    def as_served(self, subject: Subject | None) -> Subject | None:
        """The subject of one of its findings."""
        if subject is None or subject.kind != "column":
            return subject
        return Subject("column", self.spec.rename.get(subject.name, subject.name))

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Around every read while serving: failures name the source, and a change in it is given as their cause."""
        with naming(self.id):
            self.record.check_files()
            try:
                yield
            except Unavailable:
                raise
            except Exception:
                self.record.check()
                raise
            self.record.check_files()

    def column(self, name: str | None, start: int, stop: int) -> Values:
        """Part of an obs column or, for None, of the cells' names."""
        with self.reading():
            if name is None:
                return self.source.obs.read(None, start, stop)
            values = self.before_relabelling(name, start, stop)
            if name in self.relabel:
                values = relabelled(values, self.relabel[name])
            if name not in self.spec.numeric:
                return values
            if (numbers := as_numbers(as_text(values.array))) is None:
                raise DataError(f"its column {name!r} does not hold only numbers; take it out of the option numeric")
            return Values(numbers)

    def before_relabelling(self, name: str, start: int, stop: int) -> Values:
        """Use it while `reading`."""
        if (stored := self.columns[name]) is not None:
            return self.source.obs.read(stored, start, stop)
        if isinstance(value := self.spec.constants[name], str):
            return Values(pa.DictionaryArray.from_arrays(np.zeros(stop - start, np.int8), [value]))
        return Values(pa.repeat(value, stop - start))


HasMark = Callable[[Member, bytes], bool]  # Whether it has the data of which this packed `Mark` was made.


@dataclass(frozen=True)
class Harmoniser:
    """Makes members of records. Those with equal genes or columns come to share them."""

    gene_maps: Mapping[str, NameTable] = field(default_factory=dict)  # By the option's value.
    relabel: Mapping[str, NameTable] = field(default_factory=dict)
    _genes: dict[tuple[NameTable, str], Genes] = field(default_factory=dict)
    _columns: dict[tuple[object, ...], dict[str, str | None]] = field(default_factory=dict)

    def member(self, source_id: SourceId, record: SourceRecord) -> Member:
        spec = record.spec
        gene_map = self.gene_maps[spec.gene_map] if spec.gene_map else None
        key = (record.facts.columns, *spec.rename.items(), *spec.constants)
        with naming(spec.path):
            matrices = record.matrices if gene_map is None else self._through(gene_map, record)
            if key not in self._columns:
                self._columns[key] = _served_columns(record.facts.columns, spec)
        return Member(source_id.text, source_id.grew, record, matrices, self._columns[key], gene_map, self.relabel)

    def _through(self, table: NameTable, record: SourceRecord) -> dict[Subject, View]:
        matrices = dict(record.matrices)
        for name, view in record.matrices.items():
            if name.kind == "layer":
                if (key := (table, view.genes.digest)) not in self._genes:
                    self._genes[key] = _mapped(view.genes, table)
                matrices[name] = view._replace(genes=self._genes[key])
        return matrices


def _mapped(genes: Genes, table: NameTable) -> Genes:
    if (table.rows_of(genes.names) < 0).all():
        return genes
    names = table.renamed(genes.names)
    kept = genes.kept
    if names.null_count == len(names):
        raise DataError(f"{table.path}: it drops every gene of the source; fill in its column of new names")
    if names.null_count:
        staying = np.flatnonzero(names.is_valid())
        names = names.drop_null()
        kept = staying if kept is None else kept[staying]
    mark = digest(genes.digest, text_digest(names), "" if kept is None else kept)
    return Genes(names, kept, mark, meet=len(names.unique()) < len(names))


def _served_columns(stored: tuple[str, ...], spec: SourceSpec) -> dict[str, str | None]:
    found: dict[str, str | None] = {}
    for column in stored:
        name = spec.rename.get(column, column)
        if (other := found.setdefault(name, column)) != column:
            raise DataError(f"rename would call both {other!r} and {column!r} {name!r}; give one of them another name")
    for name in spec.constants:
        if found.setdefault(name, None) is not None:
            raise DataError(f"it has a column {name!r} already; leave it out of constants, or rename the stored one")
    return found


def relabelled(values: Values, table: NameTable) -> Values:
    """Free text stays free text, and anything else becomes a categorical."""
    kind = values.array.type
    coded = values.array.dictionary_encode()
    keys = table.key(coded.dictionary)
    labels = pc.if_else(pc.equal(keys, ""), keys, table.renamed(coded.dictionary))
    is_text = not pa.types.is_dictionary(kind) and not is_number(kind)
    array = (labels if is_text else labels.dictionary_encode()).take(coded.indices)
    if getattr(kind, "ordered", False):  # A new label stands where its first old one did.
        array = pa.DictionaryArray.from_arrays(array.indices, array.dictionary, ordered=True)
    return Values(array, values.nullable or bool(table.new.null_count))
