"""Checked frames as row-aligned NumPy arrays, which can be cut and merged without touching a packed row."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from cellfeed_proto import frames
from cellfeed_proto.errors import DataError
from cellfeed_proto.native import Array, brief_kernel
from cellfeed_proto.v1 import feed_pb2 as pb

ADDRESS, SIZE, MISSING, COUNT = "address:", "size:", "missing:", "count:"
WEIGHT = "weight"
Columns = dict[str, Array]


class Rows(NamedTuple):
    """Packed rows and raw text are addresses and sizes, into the frames that `owners` keeps alive."""

    columns: Columns
    owners: list[Any]
    # By kind, an entry for each link from a cell to a companion. `columns` has each cell's number of them.
    companions: dict[str, Columns]

    def cut(self, start: int, stop: int | None) -> "Rows":
        companions = {}
        for kind, columns in self.companions.items():
            counts = self.columns[COUNT + kind]
            companions[kind] = picked(columns, slice(counts[:start].sum(), counts[:stop].sum()))
        return Rows(picked(self.columns, slice(start, stop)), self.owners, companions)

    @classmethod
    def merged(cls, pieces: "list[Rows]", by_position: bool) -> "Rows":
        """Always a copy, so no batch shares memory with a frame or with another batch."""
        columns = _joined([piece.columns for piece in pieces])
        companions = {kind: _joined([piece.companions[kind] for piece in pieces]) for kind in pieces[0].companions}
        if by_position:
            for kind, own in companions.items():
                companions[kind] = picked(own, columns["position"].repeat(columns[COUNT + kind]).argsort(kind="stable"))
            columns = picked(columns, np.argsort(columns["position"], kind="stable"))
        return cls(columns, [piece.owners for piece in pieces], companions)


def picked(columns: Columns, places: Array | slice) -> Columns:
    return {name: values[places] for name, values in columns.items()}


def _joined(pieces: list[Columns]) -> Columns:
    if len(pieces) == 1:
        return {name: values.copy() for name, values in pieces[0].items()}
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}


def malformed(cause: str) -> DataError:
    return DataError(f"the server sent a malformed frame: {cause}; check the link, and that it is a cellfeed server")


class FrameReader:
    """`raw_text` names the text fields wanted as bytes, and `strings` those wanted as Python strings."""

    def __init__(
        self, prepared: pb.Prepared, companions: list[str], raw_text: Collection[str], strings: Collection[str]
    ) -> None:
        self._schema = frames.schema(list(prepared.fields), companions)
        self._n_cells = prepared.dataset_cells
        self._raw_text = raw_text
        self._strings = strings
        self._companions = companions
        self._fields = [
            (field.name, field.dtype, bool(field.packed), tuple(field.shape), field.nullable, len(field.selected) - 1)
            for field in prepared.fields
        ]

    def empty(self) -> Rows:
        return self._rows(pa.RecordBatch.from_arrays([pa.nulls(0, f.type) for f in self._schema], schema=self._schema))

    def read(self, frame: Any) -> Rows:
        return self._rows(frames.read_frame(frame, self._schema))

    def _rows(self, batch: pa.RecordBatch) -> Rows:
        arrays = iter(batch.columns)
        columns = {"position": _numbers(next(arrays), np.int64, False)}
        columns["index"] = _within(_numbers(next(arrays), np.int64, False), 0, self._n_cells)
        for name, dtype, packed, shape, nullable, n_labels in self._fields:
            array = next(arrays)
            if nullable:
                columns[MISSING + name] = array.is_null().to_numpy(zero_copy_only=False)
            elif array.null_count:
                raise malformed(f"{name} has missing values")
            if packed or name in self._raw_text:
                columns[ADDRESS + name], columns[SIZE + name] = frames.record_addresses(array)
            if dtype == "str":
                if name in self._strings:
                    columns[name] = (array.fill_null("") if nullable else array).to_numpy(zero_copy_only=False)
            elif name.startswith("obsm/"):
                columns[name] = _entries(array, np.dtype(dtype), shape)
            elif not packed:
                values = _numbers(array, dtype, nullable)
                columns[name] = values if n_labels < 0 else _within(values, -1, n_labels)
        if not self._companions:
            return Rows(columns, [batch], {})
        n_cells = int(np.count_nonzero(columns["position"] >= 0))
        rows = Rows(picked(columns, slice(n_cells)), [batch], {})
        for kind, array in zip(self._companions, arrays, strict=True):
            counts, links = _links(array[:n_cells])
            if kind == frames.CONTROLS and (counts != 1).any():
                raise malformed("a cell has not exactly one control")
            rows.columns[COUNT + kind] = counts
            theirs = picked(columns, _within(links["row"].copy(), n_cells, len(batch)))
            rows.companions[kind] = {**theirs, WEIGHT: links["weight"].copy()}
        return rows


def _links(array: pa.Array) -> tuple[Array, Array]:
    """Each cell's number of links, and all of those."""
    addresses, sizes = frames.record_addresses(array)
    counts, rest = np.divmod(sizes, frames.LINK.itemsize)
    if rest.any() or array.null_count:
        raise malformed("a link has the wrong size")
    if not counts.any():
        return counts, np.empty(0, frames.LINK)
    data = array.buffers()[2]
    return counts, np.frombuffer(data, frames.LINK, counts.sum(), int(addresses[0]) - data.address)


def _numbers(array: pa.Array, dtype: Any, nullable: bool) -> Array:
    if array.null_count:
        if not nullable:
            raise malformed("a position or index is missing")
        array = array.fill_null(np.dtype(dtype).type(0).item())
    if not len(array):
        return np.empty(0, dtype)
    if dtype == "bool":
        return array.to_numpy(zero_copy_only=False)
    return np.frombuffer(array.buffers()[1], dtype, array.offset + len(array))[array.offset :]


def _within(values: Array, least: int, limit: int) -> Array:
    if len(values) and not _all_within(values, least, limit):
        raise malformed("a row number or label code is out of range")
    return values


@brief_kernel
def _all_within(values: Array, least: int, limit: int) -> bool:
    inside = True
    for value in values:
        inside &= (least <= value) & (value < limit)
    return inside


def _entries(array: pa.Array, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    addresses, sizes = frames.record_addresses(array)
    count = math.prod(shape)
    if (sizes != count * dtype.itemsize).any():
        raise malformed("an obsm entry has the wrong size")
    if not len(array) or not count:
        return np.empty((len(array), *shape), dtype)
    data = array.buffers()[2]
    return np.frombuffer(data, dtype, len(array) * count, int(addresses[0]) - data.address).reshape(len(array), *shape)
