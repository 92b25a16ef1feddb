"""R's missing values, which its writers store as ordinary ones."""

from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cellfeed_proto.errors import DataError
from cellfeed_proto.findings import Finding, Subject
from cellfeed_proto.native import Array
from cellfeed_server.sources.base import InFile, Stored, Tile, Values
from cellfeed_server.sources.findings import Findings
from cellfeed_server.sources.formats.anndata.tree import Node, scalar

NA_INTEGER = -(2**31)
_NA_INTEGER64 = -(2**63)
NA_REMEDY = "replace the missing values, or store them as floats with NaN"
_RHDF5 = "rhdf5-NA.OK"  # rhdf5 puts this attribute on every array that it writes.


def read_column(node: Node, start: int, stop: int | None, field: str | None = None) -> Values:
    """`Node.values`, with R's missing values as nulls. `NA_real_` is a NaN already."""
    values = node.values(start, stop, field)
    is_text = pa.types.is_large_string(values.type)
    if is_text:
        marks: list[Any] = _text_marks(node)
    else:
        marks = _integer_marks(node, node.dtype if field is None else node.dtype[field])
    for mark in marks:
        missing = pc.equal(values, pa.scalar(mark, values.type))
        if pc.any(missing).as_py():
            values = pc.if_else(missing, pa.scalar(None, values.type), values)
    return Values(values, nullable=is_text and bool(marks))


def _text_marks(node: Node) -> list[str]:
    """The text NA may well be a label, so it is missing only where the file says so."""
    marks = ["NA" if scalar(node, "as.na") else None, scalar(node, "missing-value-placeholder")]
    return [mark for mark in marks if isinstance(mark, str)]


def _integer_marks(node: Node, dtype: np.dtype[Any]) -> list[int]:
    if dtype.kind not in "iu":
        return []
    limits = np.iinfo(dtype)
    names = h5py.check_enum_dtype(dtype) or {}
    marks = [scalar(node, "missing-value-placeholder")]
    if {"FALSE", "TRUE"} <= set(names):
        marks.append(names.get("NA"))
    if dtype.kind == "i" and (dtype.itemsize == 4 or scalar(node, "storage.mode") == "logical"):
        marks.append(limits.min)  # In a narrower type, HDF5 clamps NA_integer_ to the least value.
    if dtype.kind == "i" and dtype.itemsize == 8 and scalar(node, _RHDF5):
        marks += [NA_INTEGER, _NA_INTEGER64]
    return [mark for mark in marks if isinstance(mark, int) and limits.min <= mark <= limits.max]


def watched(node: Node, findings: Findings, subject: Subject) -> Stored:
    """`Node.stored` for a matrix or obsm. Those have no mask, so reading an NA from one is an error.

    For the usual NA in a layer, that error is left to the packing of rows, so that the layer can still be sampled.
    """
    array = node.stored()
    marks = _integer_marks(node, node.dtype)
    return _Watched(array, node, marks, findings, subject) if marks else array


class _Watched(Stored):
    def __init__(self, array: Stored, node: Node, marks: list[int], findings: Findings, subject: Subject) -> None:
        self._array = array
        self._path = node.path
        self._marks = marks
        self._findings = findings
        self._subject = subject
        self.shape = array.shape
        self.dtype = array.dtype
        self.chunk = array.chunk
        self.fast = array.fast
        self.storage = array.storage
        self.chunk_bytes = array.chunk_bytes
        self.decode_bytes = array.decode_bytes
        self._left_to_packing = [NA_INTEGER] if subject.kind == "layer" else []
        self.kernel_reads = array.kernel_reads and marks == self._left_to_packing  # What kernels read is not seen here.

    def in_file(self) -> InFile | None:
        return self._array.in_file()

    def read(self, starts: Array, stops: Array) -> Array:
        return self._inspected(self._array.read(starts, stops))

    def tiles(self, start: int, stop: int) -> Iterator[Tile]:
        for tile in self._array.tiles(start, stop):
            self._inspected(tile.values)
            yield tile

    def _inspected(self, values: Array) -> Array:
        for mark in self._marks:
            if (values == mark).any():
                cause = f"{self._path.lstrip('/')} holds {mark}, which is R's NA"
                if mark not in self._left_to_packing:
                    raise DataError(f"{cause}; {NA_REMEDY}")
                self._findings.add(Finding("damaged_data", cause, NA_REMEDY, self._subject))
        return values
