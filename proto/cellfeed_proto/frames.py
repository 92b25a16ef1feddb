"""Frames and tables as Arrow IPC, and the StreamResponse around a frame."""

import ctypes
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from cellfeed_proto.errors import DataError, one_line
from cellfeed_proto.native import Array
from cellfeed_proto.v1 import feed_pb2 as pb

MODALITIES, PRESENT, LINKS = "modalities/", "present/", "links/"
CONTROLS, NEIGHBORS = "controls", "neighbors"  # The kinds of companion: cells that come with another.
LINK = np.dtype([("row", "<i4"), ("weight", "<f4")])  # From a cell to a companion's row in the frame.
_FRAME_TAG = 0x0A
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_PLAIN = pa.ipc.IpcWriteOptions(use_threads=False)
_ZSTD = pa.ipc.IpcWriteOptions(compression=pa.Codec("zstd", compression_level=1), use_threads=False)
_READ = pa.ipc.IpcReadOptions(use_threads=False)
_PYBUF_WRITE = 0x200
_new_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)
_writable = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_number_type = functools.cache(pa.from_numpy_dtype)

Filler = Callable[[int], None]


def companions_of(query: pb.Query) -> list[str]:
    is_asked = {CONTROLS: query.order.grouped.HasField("controls"), NEIGHBORS: query.HasField("neighbors")}
    return [kind for kind in is_asked if is_asked[kind]]


def schema(fields: list[pb.Prepared.Field], companions: list[str]) -> pa.Schema:
    """The schema of every frame of a stream. Its cells come first, and then each of their companions once."""
    columns = [(field.name, _arrow_type(field)) for field in fields]
    links = [(LINKS + kind, pa.large_binary()) for kind in companions]
    return pa.schema([("position", pa.int64()), ("index", pa.int64()), *columns, *links])


def _arrow_type(field: pb.Prepared.Field) -> pa.DataType:
    if field.dtype == "str":
        return pa.large_string()
    one_number = field.name.startswith(("obs/", "labels/", PRESENT))
    return pa.from_numpy_dtype(np.dtype(field.dtype)) if one_number else pa.large_binary()


def numbers(values: Array) -> pa.Array:
    """A column over contiguous numbers. `pa.array` is slower, and imports pandas."""
    return pa.Array.from_buffers(_number_type(values.dtype), len(values), [None, pa.py_buffer(values)], 0)


def records(offsets: Array, data: Array) -> pa.Array:
    """A binary column over int64 offsets and bytes, without a copy."""
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def record_addresses(column: pa.Array) -> tuple[Array, Array]:
    """The address and size of each value of a large binary or string column, valid while the column lives."""
    _, offsets, data = column.buffers()
    if not len(column):
        return np.empty(0, np.int64), np.empty(0, np.int64)
    edges = np.frombuffer(offsets, np.int64, len(column) + 1, column.offset * 8)
    return edges[:-1] + (data.address if data is not None else 0), edges[1:] - edges[:-1]


def table_bytes(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=_PLAIN) as writer:
        writer.write(table)
    return sink.getvalue().to_pybytes()


def read_table(data: bytes) -> pa.Table:
    try:
        table = pa.ipc.open_stream(data, options=_READ).read_all()
        table.validate(full=True)
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"the server sent a malformed table: {one_line(error)}") from None
    return table


def read_frame(data: Any, expected: pa.Schema) -> pa.RecordBatch:
    """A frame's record batch, fully validated: reading IPC checks nothing by itself."""
    try:
        reader = pa.ipc.open_stream(pa.BufferReader(data), options=_READ)
        if not reader.schema.equals(expected):
            raise DataError("the server sent a malformed frame: its columns are not the ones prepared")
        batch = reader.read_next_batch()
        batch.validate(full=True)
    except (pa.ArrowException, OSError, StopIteration, MemoryError, UnicodeError) as error:
        raise DataError(f"the server sent a malformed frame: {one_line(error)}") from None
    return batch


class _Pieces(list[Any]):
    """A file that keeps what is written to it. Arrow hands over its buffers without copying them."""

    closed = False
    write = list.append


class Encoder:
    """Encodes one stream's frames. It keeps one Arrow writer, since opening one costs as much as writing a batch."""

    def __init__(self, schema: pa.Schema, zstd: bool) -> None:
        self.zstd, self._schema, self._written = zstd, schema, _Pieces()
        self._writer = pa.ipc.new_stream(pa.PythonFile(self._written, "w"), schema, options=_ZSTD if zstd else _PLAIN)
        self._head = schema.serialize().to_pybytes()
        # The writer gives the schema with its first batch alone, where each frame needs it.
        self._writer.write_batch(
            pa.RecordBatch.from_arrays([pa.nulls(0, kind) for kind in schema.types], schema=schema)
        )

    def encode(self, columns: list[pa.Array], unfilled: Mapping[int, Filler]) -> "Encoded":
        """`unfilled` maps the address of each buffer that only stands for its bytes to what writes them elsewhere.

        It must be empty with `zstd`.
        """
        batch = pa.RecordBatch.from_arrays(columns, schema=self._schema)
        if not unfilled and not self.zstd:
            # The writer takes the GIL again for each piece, and under load each time means a wait.
            return Encoded([self._head, batch.serialize(), _END_OF_STREAM], unfilled)
        self._written[:] = [self._head]
        self._writer.write_batch(batch)
        pieces = [*self._written, _END_OF_STREAM]
        self._written.clear()
        return Encoded(pieces, unfilled)


class Encoded:
    """A frame that is yet to be written. Its rows are copied once, straight to where they are sent from."""

    def __init__(self, pieces: list[Any], unfilled: Mapping[int, Filler]) -> None:
        self._pieces, self._unfilled, self._sizes = pieces, unfilled, list(map(len, pieces))
        self.size = sum(self._sizes)

    def write_to(self, target: int) -> None:
        view, place, to_fill = _writable(target, self.size, _PYBUF_WRITE), 0, []
        for piece, size in zip(self._pieces, self._sizes, strict=True):
            if type(piece) is bytes:
                view[place : place + size] = piece
            elif (fill := self._unfilled.get(piece.address)) is None:
                view[place : place + size] = memoryview(piece).cast("B")
            else:
                to_fill.append((fill, target + place))
            place += size
        if len(to_fill) != len(self._unfilled):
            raise RuntimeError("Arrow copied a buffer that was to be filled in later")
        for fill, where in to_fill:  # Last, since Python runs slowly in a processor's cache that the rows have flushed.
            fill(where)

    def in_response(self, rest: pb.StreamResponse) -> bytes:
        """`rest` with the frame as its first field, serialised without the three more copies that protobuf makes."""
        head, size, tail = bytearray([_FRAME_TAG]), self.size, rest.SerializeToString()
        while size >= 128:
            head.append(size & 127 | 128)
            size >>= 7
        head.append(size)
        # gRPC takes only bytes. Python allows new ones to be written to until they are shared.
        message = _new_bytes(None, len(head) + self.size + len(tail))
        start = pa.py_buffer(message).address
        view = _writable(start, len(message), _PYBUF_WRITE)
        view[: len(head)], view[len(head) + self.size :] = head, tail
        self.write_to(start + len(head))
        return message


def unwrap(message: bytes) -> tuple[Any, pb.StreamResponse]:
    """A serialised StreamResponse's frame, not copied if it comes first, and its other fields."""
    if message and message[0] == _FRAME_TAG:
        size = 0
        for place, octet in enumerate(message[1:6]):
            size |= (octet & 127) << (7 * place)
            if octet < 128:
                start = place + 2
                if start + size <= len(message):
                    return memoryview(message)[start : start + size], pb.StreamResponse.FromString(
                        message[start + size :]
                    )
                break
    response = pb.StreamResponse.FromString(message)
    return response.frame, response
