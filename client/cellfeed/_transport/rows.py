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

ADDRESS, SIZE, MISSING = "address:", "size:", "missing:"


class Rows(NamedTuple):
    """Packed rows and raw text are addresses and sizes, into the frames that `owners` keeps alive."""

    columns: dict[str, Array]
    owners: list[Any]

    def cut(self, start: int, stop: int | None) -> "Rows":
        return Rows({name: values[start:stop] for name, values in self.columns.items()}, self.owners)

    @classmethod
    def merged(cls, pieces: "list[Rows]", by_position: bool) -> "Rows":
        """Always a copy, so no batch shares memory with a frame or with another batch."""
        if len(pieces) == 1:
            columns = {name: values.copy() for name, values in pieces[0].columns.items()}
        else:
            columns = {name: np.concatenate([piece.columns[name] for piece in pieces]) for name in pieces[0].columns}
        if by_position:
            order = np.argsort(columns["position"], kind="stable")
            columns = {name: values[order] for name, values in columns.items()}
        return cls(columns, [piece.owners for piece in pieces])


def malformed(cause: str) -> DataError:
    return DataError(f"the server sent a malformed frame: {cause}; check the link, and that it is a cellfeed server")


class FrameReader:
    """`raw_text` names the text fields wanted as bytes, and `strings` those wanted as Python strings."""

    def __init__(
        self, prepared: pb.Prepared, paired: bool, raw_text: Collection[str], strings: Collection[str]
    ) -> None:
        self._schema = frames.schema(list(prepared.fields), paired)
        self._n_cells = prepared.dataset_cells
        self._raw_text = raw_text
        self._strings = strings
        self._prefixes = ("", frames.CONTROLS) if paired else ("",)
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
        for prefix in self._prefixes:
            columns[prefix + "index"] = _within(_numbers(next(arrays), np.int64, False), 0, self._n_cells)
            for field, dtype, packed, shape, nullable, n_labels in self._fields:
                name = prefix + field
                array = next(arrays)
                if nullable:
                    columns[MISSING + name] = array.is_null().to_numpy(zero_copy_only=False)
                elif array.null_count:
                    raise malformed(f"{name} has missing values")
                if packed or field in self._raw_text:
                    columns[ADDRESS + name], columns[SIZE + name] = frames.record_addresses(array)
                if dtype == "str":
                    if field in self._strings:
                        columns[name] = (array.fill_null("") if nullable else array).to_numpy(zero_copy_only=False)
                elif field.startswith("obsm/"):
                    columns[name] = _entries(array, np.dtype(dtype), shape)
                elif not packed:
                    values = _numbers(array, dtype, nullable)
                    columns[name] = values if n_labels < 0 else _within(values, -1, n_labels)
        return Rows(columns, [batch])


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
