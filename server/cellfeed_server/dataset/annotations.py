"""A table that is joined to a dataset's cells: its columns, its arrays, and each cell's row in it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from cellfeed_proto.errors import DataError
from cellfeed_proto.findings import Finding, Subject
from cellfeed_proto.native import Array
from cellfeed_server.arrow import is_number, text_digest
from cellfeed_server.catalog.names import Match, NameTable
from cellfeed_server.dataset.members import relabelled
from cellfeed_server.sources.base import Values
from cellfeed_server.work import slabs


class TableArray(NamedTuple):
    """A column of lists of one length, which is served as obsm."""

    dtype: np.dtype[Any]
    entry_shape: tuple[int, ...]
    chunk: int  # The rows that are read together.
    digest: str  # Equal in a copy of the table.
    take: Callable[[Array], Array]


def array_form(kind: pa.DataType) -> tuple[np.dtype[Any], tuple[int, ...]] | None:
    """The type and the shape of an entry, if it is fixed-length lists of numbers."""
    shape = []
    while pa.types.is_fixed_size_list(kind):
        shape.append(kind.list_size)
        kind = kind.value_type
    return (np.dtype(kind.to_pandas_dtype()), tuple(shape)) if shape and is_number(kind) else None


def as_numpy(column: pa.ChunkedArray) -> Array:
    """Of a column that has an `array_form`."""
    values = column.combine_chunks()
    shape = [len(values)]
    while pa.types.is_fixed_size_list(values.type) and not values.null_count:
        shape.append(values.type.list_size)
        values = values.flatten()
    if values.null_count and not pa.types.is_floating(values.type):
        raise DataError("a column of lists has missing entries; remove those rows")
    return values.to_numpy(zero_copy_only=False).reshape(shape)


@dataclass(frozen=True, eq=False)
class Annotations:
    name: str  # Of the file.
    version: str
    data: dict[str, pa.Array]
    arrays: dict[str, TableArray]
    rows: Array  # Each cell's row in `data`, or -1.
    findings: tuple[Finding, ...]
    by_name: bool = True
    matches: tuple[Match, ...] = ()
    before_relabelling: dict[str, pa.Array] = field(default_factory=dict)  # The columns that have been.
    check: Callable[[], None] = lambda: None  # Raises if it is results that have been replaced since.

    def as_served(self, prefix: str, relabel: Mapping[str, NameTable]) -> "Annotations":
        """With a prefix on its columns, their labels renamed, and its own name in its findings."""

        def named(finding: Finding) -> Finding:
            subject = finding.subject and Subject("column", prefix + finding.subject.name)
            return replace(finding, cause=f"{self.name}: {finding.cause}", subject=subject)

        data = {prefix + name: column for name, column in self.data.items()}
        stored = {name: data[name] for name in relabel if name in data}
        return replace(
            self,
            data=data | {name: relabelled(Values(column), relabel[name]).array for name, column in stored.items()},
            arrays={prefix + name: array for name, array in self.arrays.items()},
            findings=tuple(map(named, self.findings)),
            before_relabelling=stored,
        )

    def of_cells(self, spans: list[slice]) -> "Annotations":
        """For a dataset of some of the cells."""
        return replace(self, rows=np.concatenate([self.rows[span] for span in spans]))

    def gives_the_same_as(self, other: "Annotations") -> bool:
        def digests(table: Annotations) -> dict[str, str]:
            columns = {name: text_digest(column) for name, column in table.data.items()}
            return columns | {name: array.digest for name, array in table.arrays.items()}

        return self.version == other.version or (
            np.array_equal(self.rows, other.rows) and digests(self) == digests(other)
        )

    def unlisted(self, rows: list[Array] | None) -> int:
        """How many cells in some lists of rows (None for all cells) have no row in the table."""
        if rows is None:
            return int(np.count_nonzero(self.rows < 0))
        return sum(int(np.count_nonzero(self.rows[part[slab]] < 0)) for part in rows for slab in slabs(len(part)))

    def head(self, column: str, length: int) -> pa.Array:
        """Some cells' values. In a table of cells, they are in its own order."""
        return self.data[column][:length] if self.by_name else self.read(column, 0, length).array

    def read(self, column: str, start: int, stop: int) -> Values:
        rows = self.rows[start:stop]
        return Values(self.data[column].take(pa.array(rows, mask=rows < 0)))


def unmatched(n_rows: int, rows: Array) -> Iterator[Finding]:
    matched = int(np.count_nonzero(rows >= 0))
    if matched < n_rows:
        yield Finding("unmatched_rows", f"{n_rows - matched:,} of its {n_rows:,} rows match no cell")
    if matched < len(rows):
        yield Finding("unmatched_rows", f"{len(rows) - matched:,} cells have no row, and count as missing")
