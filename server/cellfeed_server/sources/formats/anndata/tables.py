"""Tables of cells or genes in an HDF5 or Zarr tree."""

import posixpath
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cellfeed_proto.errors import DataError, short
from cellfeed_proto.findings import Subject
from cellfeed_proto.native import Array
from cellfeed_server.sources.base import MemoryTable, SourceTable, Stored, Values, read_by_slices
from cellfeed_server.sources.findings import Findings
from cellfeed_server.sources.formats.anndata.absent_chunks import ColumnChecks, check_distinct
from cellfeed_server.sources.formats.anndata.r_missing import read_column
from cellfeed_server.sources.formats.anndata.tree import Node, Opener, encoding_of, frame_layout, scalar

_NULLABLE = ("nullable-integer", "nullable-boolean", "nullable-string-array")
_FIRST_CODES = 1 << 12  # Most columns show a 0 among their first codes.
_SLAB = 1 << 20
_TRUE = (True, "TRUE", "True", "true")


class TreeTable(SourceTable):
    """A data frame: a group of columns or, before anndata 0.7, one compound array."""

    def __init__(self, opener: Opener, node: Node, findings: Findings, subject: Subject) -> None:
        self._open = opener
        self._path = node.path
        self._checks = ColumnChecks(findings, subject)
        self._first_codes: dict[str | None, int] = {}  # What each categorical column counts from, once it is read.
        self._index: str | None
        if node.is_group:
            self._index, self._keys = frame_layout(node)
            self.length = node.attr("df:shape")[0] if self._index is None else _count_names(node[self._index])
        else:
            if not node.dtype.names or len(node.shape) != 1:
                raise DataError(f"{node.path} is not a table; save the file with anndata")
            self._index = node.dtype.names[0]
            self._keys = {name: name for name in node.dtype.names[1:]}
            self.length = _count_names(node)
        self.columns = list(self._keys)
        if node.is_group and self._index is not None and node[self._index].get("codes") is not None:
            self.read(None, 0, 0)  # The names may come from the disk cache later, so their codes are judged now.

    def read(self, column: str | None, start: int, stop: int) -> Values:
        key = self._index if column is None else self._keys[column]
        if key is None:
            return Values(pa.array(np.arange(start, stop)))
        with self._open() as root:
            table = root[self._path]
            node, field, labels = _parts(root, table, key)
            if column is None and labels is None and not node.is_group:
                values = Values(node.values(start, stop, field))  # A row may be named NA.
            else:
                values = _plain(node, start, stop, field)
            is_codes = labels is not None and (pa.types.is_integer(values.array.type) or node.path.endswith("/codes"))
            if column is not None:
                self._checks.look_for_gaps(column, node, is_codes)
            if labels is not None and is_codes:
                # Before anndata 0.8, the attribute was on the categories.
                ordered = scalar(table[key] if table.is_group and table[key].is_group else labels, "ordered")
                values = self._categorical(column, values.array, labels, node, field, ordered in _TRUE)
        if len(values.array) != stop - start:
            raise DataError(
                f"its column {column or key!r} is shorter than its {self.length:,} rows; write the file again"
            )
        return values

    def _categorical(
        self, column: str | None, codes: pa.Array, labels: Node, node: Node, field: str | None, ordered: bool
    ) -> Values:
        dictionary = _plain(labels, 0, None).array
        numbers = _code_numbers(codes)
        if column not in self._first_codes:
            check_distinct(labels.get("values") or labels, empty_is_right=True)
            if from_one := _count_from_one(node, field, len(dictionary)):
                self._checks.add(column, "read_as", "has category codes that count from 1, as R's do, and is read so")
            self._first_codes[column] = int(from_one)
        if self._first_codes[column]:
            numbers = numbers - (numbers > 0)
        missing = (numbers < 0) | (numbers >= len(dictionary))
        if (numbers[missing] != -1).any():
            remedy = "write it again, with -1 as the code of a missing label"
            self._checks.add(column, "damaged_data", "has category codes out of range", remedy)
        indices = pa.array(numbers, mask=missing)
        return Values(pa.DictionaryArray.from_arrays(indices, dictionary, ordered=ordered, safe=False))


def _count_names(index: Node) -> int:
    encoding_of(index)
    if not index.is_group:
        check_distinct(index)
        return index.shape[0]
    if (codes := index.get("codes")) is None:
        return _count_names(index["values"])
    if index["categories"].shape != (1,):
        check_distinct(codes)
    return codes.shape[0]


def _parts(root: Node, table: Node, key: str) -> tuple[Node, str | None, Node | None]:
    """The element that holds a column's values or codes, its field if that is compound, and its categories if any."""
    if not table.is_group:
        top = posixpath.dirname(table.path).removesuffix("/raw")
        return table, key, root.get(f"{top}/uns/{key}_categories")
    node = table[key]
    if node.is_group:
        return (node["codes"], None, node["categories"]) if encoding_of(node) == "categorical" else (node, None, None)
    # SeuratDisk writes the labels but leaves out the reference to them.
    labels = node.referent("categories") or table.get(f"__categories/{key}")
    return node, None, None if labels is None or labels.path == node.path else labels


def _plain(node: Node, start: int, stop: int | None, field: str | None = None) -> Values:
    """Part of an element that is not categorical."""
    encoding = encoding_of(node)
    if not node.is_group:
        return read_column(node, start, stop, field)
    if encoding not in _NULLABLE:
        raise DataError(f"{node.path.lstrip('/')} has the unknown encoding {short(encoding)}; save it with anndata")
    values = _plain(node["values"], start, stop).array
    values = values.cast(pa.bool_()) if encoding == "nullable-boolean" else values
    missing = _plain(node["mask"], start, stop).array.cast(pa.bool_())
    return Values(pc.if_else(missing, pa.scalar(None, values.type), values), nullable=True)


def _code_numbers(codes: pa.Array) -> Array:
    """Category codes with -1 for missing. R's arithmetic may have made them doubles."""
    if pa.types.is_floating(codes.type):
        codes = pa.array(codes.to_numpy(zero_copy_only=False), from_pandas=True)
    elif not codes.null_count:
        return codes.to_numpy()
    return codes.cast(pa.int64()).fill_null(-1).to_numpy()


def _count_from_one(codes: Node, field: str | None, n_categories: int) -> bool:
    """Whether no code of the whole column is 0, and the largest is one past the last category."""
    largest = -1
    for start, stop in pairwise([0, *range(_FIRST_CODES, codes.shape[0], _SLAB), codes.shape[0]]):
        numbers = _code_numbers(read_column(codes, start, stop, field).array)
        if not numbers.all():
            return False
        largest = max(largest, int(numbers.max(initial=0)))
    return largest == n_categories > 0


class Stacked(Stored):
    """A data frame, read as a 2-D array. Its type is `object`, which nobody serves, unless it is all numbers."""

    chunk = 4096

    def __init__(self, frame: SourceTable) -> None:
        self.shape = (frame.length, len(frame.columns))
        self.dtype = np.dtype(object)
        self._frame = frame
        empty = [frame.read(name, 0, 0) for name in frame.columns]
        numbers = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean)
        if empty and all(any(test(values.array.type) for test in numbers) for values in empty):
            kinds = [values.array.type.to_pandas_dtype() for values in empty]
            self.dtype = np.result_type(*kinds, *(np.float64 for values in empty if values.nullable))

    def read(self, starts: Array, stops: Array) -> Array:
        def get(start: int, stop: int) -> Array:
            return np.column_stack([self._column(name, start, stop) for name in self._frame.columns])

        return read_by_slices(get, starts, stops, self.chunk)

    def _column(self, name: str, start: int, stop: int) -> Array:
        values = self._frame.read(name, start, stop).array
        if values.null_count and self.dtype.kind != "f":
            raise DataError(f"the column {name!r} of an obsm table of integers holds R's NA; store it as floats")
        return values.cast(pa.from_numpy_dtype(self.dtype)).to_numpy(zero_copy_only=False)


class PathTable(MemoryTable):
    """A table whose columns are 1-D arrays anywhere in a tree."""

    def __init__(
        self, opener: Opener, length: int, index: str | None, columns: dict[str, str], checks: ColumnChecks
    ) -> None:
        super().__init__(length)
        self._checks = checks
        self._open = opener
        self._index = index
        self._paths = columns
        self.columns = list(columns)

    def read(self, column: str | None, start: int, stop: int) -> Values:
        path = self._index if column is None else self._paths[column]
        if path is None:
            return super().read(None, start, stop)
        with self._open() as root:
            node = root[path]
            if node.shape != (self.length,):
                raise DataError(f"{path} has shape {node.shape}, not {self.length:,} entries; write the file again")
            if column is None:
                return Values(node.values(start, stop))
            self._checks.look_for_gaps(column, node)
            return read_column(node, start, stop)
