"""What a query touches. It is told only of the findings about that."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from cellfeed_proto.findings import CELLS, MATRIX, Finding, Subject
from cellfeed_proto.native import Array
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.dataset.dataset import Dataset
from cellfeed_server.dataset.members import Member
from cellfeed_server.query import splits
from cellfeed_server.query.filters import Filter


@dataclass(frozen=True)
class Reach:
    dataset: Dataset
    rows: list[Array] | None  # The cells that it may give. Each list ascends; None for every cell.
    members: list[Member]  # The sources of those rows.
    layers: list[str] = field(default_factory=list)
    obsm: list[str] = field(default_factory=list)
    modalities: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)  # Those that are read for the rows.
    filters: list[Filter] = field(default_factory=list)  # Their columns are read in every source.
    sources_only: bool = False  # Whether to pass over the findings about the dataset's options.

    @classmethod
    def of(cls, dataset: Dataset, query: pb.Query, rows: list[Array] | None) -> "Reach":
        order = query.order
        columns = [*query.obs, *query.labels, *query.text, *order.weighted.by, *order.grouped.by]
        columns += [*order.grouped.controls.match, *query.neighbors.within]
        columns += filter(None, (order.weighted.column, order.buckets.by))
        if query.selection.HasField("split"):
            columns += splits.columns_of(query.selection.split)
        filters = query.selection.where, query.selection.split.by_cell, order.grouped.controls.where
        return cls(
            dataset,
            rows,
            dataset.members_with(rows),
            layers=list(dict.fromkeys([query.layer, *query.layers])) if query.HasField("layer") else [],
            obsm=[*query.obsm, *filter(None, [query.neighbors.obsm])],
            modalities=[modality.name for modality in query.modalities],
            columns=list(dict.fromkeys(columns)),
            filters=[Filter(text) for text in filters if text.strip()],
        )

    def check_tables(self) -> None:
        """A new job must not get an earlier model's results from memory. Other jobs, such as `predict`, may go on."""
        dataset = self.dataset
        columns = [*self.columns, *(name for test in self.filters for name in test.columns)]
        tables = [*map(dataset.obs.annotations.get, columns), *map(dataset.joined_arrays.get, self.obsm)]
        for table in set(filter(None, tables)):
            table.check()

    def from_reading(self) -> Iterator[Finding]:
        """What opening and reading the sources has found so far. More may come as a stream goes on."""
        dataset = self.dataset
        filtered = {Subject("column", name) for one in self.filters for name in one.columns}
        asked = {CELLS, *filtered, *(Subject("column", name) for name in self.columns)}
        asked |= {Subject("obsm", name) for name in self.obsm}
        asked |= {Subject("modality", name) for name in self.modalities}
        if self.layers:
            asked.add(MATRIX)
        selected = set(self.members)
        for member in dataset.members_with_findings():
            touched = asked | self._matrix_subjects(member) if member in selected else set()
            for finding in member.findings:
                subject = member.as_served(finding.subject)
                if subject in filtered or (subject in touched and self._has_cell_in(member, finding.rows)):
                    yield replace(finding, subject=subject, sources=(member.id,))
        ids = {member.id for member in self.members}
        for finding in () if self.sources_only else dataset.findings:
            if finding.subject in asked and (not finding.sources or not ids.isdisjoint(finding.sources)):
                yield finding

    def _matrix_subjects(self, member: Member) -> set[Subject]:
        """A served layer stands for every name that its matrix is stored under."""
        views = (self.dataset.layers[name].views.get(member) for name in self.layers if name in self.dataset.layers)
        stored = {name for view in views if view is not None for name in view.stored_as}
        return stored | {Subject("var", member.spec.gene_key or "_index")} if self.layers else set()

    def _has_cell_in(self, member: Member, ranges: tuple[tuple[int, int], ...]) -> bool:
        """No ranges stand for the whole source."""
        if not ranges or self.rows is None:
            return True
        edges = np.array(ranges) + self.dataset.start_of(member)
        return any(np.diff(rows.searchsorted(edges.astype(rows.dtype))).any() for rows in self.rows)
