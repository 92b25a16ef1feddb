"""The findings of a table's columns, each about what a query would have to touch to be misled by it."""

from dataclasses import replace

from cellfeed_proto.findings import CELLS, MATRIX, Finding, Subject
from cellfeed_server.sources.empty_runs import unwritten
from cellfeed_server.sources.findings import Findings
from cellfeed_server.sources.formats.anndata.absent_chunks import lost_in_column
from cellfeed_server.sources.formats.anndata.tree import Node

OBS, VAR = Subject("column"), Subject("var")  # Stand for whichever column of the table a finding is about.
_CHOOSING_GENES = ("feature_types", "feature_type", "genome")  # Columns of var that decide which genes are served.


class ColumnChecks:
    """For one table, which is OBS, VAR or an obsm. The column None is the names of its rows."""

    def __init__(self, findings: Findings, table: Subject) -> None:
        self._findings, self._table = findings, table
        self._looked_at: set[str | None] = set()

    def add(self, column: str | None, code: str, fault: str, remedy: str = "") -> None:
        self._add(column, Finding(code, f"{self._name(column)} {fault}", remedy))

    def look_for_gaps(self, column: str | None, node: Node, is_codes: bool = False) -> None:
        """Once for each column. `node` is an array, or a group of values and their mask."""
        if column in self._looked_at:
            return
        parts = [node["values"], node["mask"]] if node.is_group else [node]
        if rows := [run for part in parts for run in lost_in_column(part, is_codes)]:
            if self._table == VAR:
                self.add(column, "unwritten_data", "is missing chunks", "write or copy it again")
            else:
                self._add(column, unwritten(f"{self._name(column)} is missing chunks", self._table, rows))
        self._looked_at.add(column)

    def _name(self, column: str | None) -> str:
        if self._table == OBS:
            return "the index of its cells" if column is None else f"its column {column!r}"
        table = "its genes" if self._table == VAR else f"its obsm {self._table.name!r}"
        return f"the index of {table}" if column is None else f"the column {column!r} of {table}"

    def _add(self, column: str | None, finding: Finding) -> None:
        if self._table not in (OBS, VAR):
            subjects = [self._table]
        elif column is None:
            subjects = [CELLS if self._table == OBS else MATRIX]
        else:
            subjects = [self._table._replace(name=column)]
            if self._table == VAR and column in _CHOOSING_GENES:
                subjects.append(MATRIX)
        for subject in subjects:
            self._findings.add(replace(finding, subject=subject))
