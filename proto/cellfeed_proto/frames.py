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

CONTROLS = "controls/"
_FRAME_TAG = 0x0A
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


def schema(fields: list[pb.Prepared.Field], controls: bool) -> pa.Schema:
    """The schema of every frame of a stream."""
    columns = [("index", pa.int64()), *((field.name, _arrow_type(field)) for field in fields)]
    paired = [(CONTROLS + name, kind) for name, kind in columns] if controls else []
    return pa.schema([("position", pa.int64()), *columns, *paired])


def _arrow_type(field: pb.Prepared.Field) -> pa.DataType:
    if field.dtype == "str":
        return pa.large_string()
    one_number = field.name.startswith(("obs/", "labels/"))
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


def write(data: Any, sink: Any, zstd: bool = False) -> None:
    with pa.ipc.new_stream(sink, data.schema, options=_ZSTD if zstd else _PLAIN) as writer:
        writer.write(data)


def table_bytes(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    write(table, sink)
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


def wrap(batch: pa.RecordBatch, rest: pb.StreamResponse, zstd: bool, unfilled: Mapping[int, Filler]) -> bytes:
    """`rest` with a frame as its first field, serialised with one copy of the rows where protobuf would make four.

    `unfilled` maps the address of each buffer that only stands for its bytes to what writes them into the message.
    It cannot be used with `zstd`.
    """
    pieces = _Pieces()
    write(batch, pa.PythonFile(pieces, "w"), zstd)
    head, size = bytearray([_FRAME_TAG]), sum(map(len, pieces))
    while size >= 128:
        head.append(size & 127 | 128)
        size >>= 7
    head.append(size)
    pieces.insert(0, head)
    pieces.append(rest.SerializeToString())
    # gRPC takes only bytes. Python allows new ones to be written to until they are shared.
    size = sum(map(len, pieces))
    message, waiting = _new_bytes(None, size), dict(unfilled)
    start, place = pa.py_buffer(message).address, 0
    view = _writable(start, size, _PYBUF_WRITE)
    for piece in pieces:
        if type(piece) is pa.Buffer and piece.address in waiting:
            waiting.pop(piece.address)(start + place)
        else:
            view[place : place + len(piece)] = memoryview(piece).cast("B")
        place += len(piece)
    if waiting:
        raise RuntimeError("Arrow copied a buffer that was to be filled in later")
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
