"""1-D HDF5 datasets that a kernel reads by itself, forwards, through a buffer that stays in the processor's cache.

This is the usual H5AD or 10x matrix: plain or gzip, with or without shuffle. No Python runs between its chunks.
"""

import ctypes
import functools
import importlib
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from cellfeed_proto.native import Array, Pointer, as_element, at, copy, kernel, ptr, start_of
from cellfeed_server.posix import read_fully

CUT_SHORT = -3
UNDECODABLE = -4
FAULTS = {
    CUT_SHORT: "the file ends before its data does; it is truncated, so copy or write it again",
    UNDECODABLE: "a chunk cannot be decompressed; the file is corrupt",
}
TALLEST = 1 << 20  # Entries in a compressed chunk.
_STEP = 1 << 15  # Entries of plain data read at a time.
_LOW, _HIGH, _BYTES_READ = range(3)
_NO_CHUNKS = np.empty(0, np.int64)


class ChunkLayout(NamedTuple):
    """Where an array lies in a file. Every chunk is written, in native byte order. Threads may share it."""

    height: int
    offsets: Array
    sizes: Array
    shuffled: bool
    inflate: int  # These three are the addresses of libdeflate's functions, or 0 for plain data.
    new_inflater: int
    free_inflater: int
    entries: Array  # Empty, and so only a type, unless the whole array is in memory.


class ChunkReader(NamedTuple):
    """One kernel's place in an array. It has no type of entry, so that what takes it is compiled only once."""

    descriptor: int
    height: int
    offsets: Array
    sizes: Array
    shuffled: bool
    inflate: int
    inflater: int
    item: int  # The bytes in an entry.
    base: int  # The address of the entries that it holds: in `buffer`, or else the layout's own.
    buffer: Array
    scratch: Array
    state: Array  # The entries that it holds, from and to; and the bytes read so far.


@functools.cache
def libdeflate() -> tuple[int, int, int] | None:
    """The functions behind imagecodecs' own decoder, or None if this build does not let others call them."""
    try:
        library = ctypes.CDLL(importlib.import_module("imagecodecs._deflate").__file__)
        inflate, new, free = (
            ctypes.cast(getattr(library, f"libdeflate_{name}"), ctypes.c_void_p).value or 0
            for name in ("zlib_decompress", "alloc_decompressor", "free_decompressor")
        )
    except (ImportError, OSError, AttributeError):
        return None
    return inflate, new, free


def in_file(dtype: Any, height: int, offsets: Array, sizes: Array, gzip: bool, shuffled: bool) -> ChunkLayout:
    functions = libdeflate() if gzip else (0, 0, 0)
    assert functions is not None
    return ChunkLayout(height, offsets, sizes, shuffled, *functions, np.empty(0, dtype))


def in_memory(entries: Array) -> ChunkLayout:
    return ChunkLayout(1, _NO_CHUNKS, _NO_CHUNKS, False, 0, 0, 0, np.require(entries, requirements=["C", "W"]))


def _call(builder: Any, result: Any, function: Any, *words: Any) -> Any:
    kind = ir.FunctionType(result, [word.type for word in words])
    return builder.call(builder.inttoptr(function, kind.as_pointer()), words)


@intrinsic
def _new_inflater(typing: Any, function: Any) -> Any:
    return types.int64(types.int64), lambda _, builder, __, arguments: _call(builder, ir.IntType(64), *arguments)


@intrinsic
def _free_inflater(typing: Any, function: Any, inflater: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        _call(builder, ir.VoidType(), *arguments)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64), build


@intrinsic
def _inflate(typing: Any, function: Any, inflater: Any, source: Any, size: Any, target: Any, room: Any) -> Any:
    """libdeflate_zlib_decompress: 0 if the data is sound and fills the room exactly."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _call(builder, ir.IntType(32), *arguments, ir.IntType(64)(0))

    return types.int32(*[types.int64] * 6), build


@kernel
def open_reader(layout: ChunkLayout, descriptor: int, longest: int) -> ChunkReader:
    """A reader from which up to `longest` entries are wanted at a time. Close it."""
    height = layout.height
    item = layout.entries.itemsize
    is_in_file = len(layout.offsets) > 0
    room = longest + (2 * height if layout.inflate else _STEP)
    buffer = np.empty(room * item if is_in_file else 0, np.uint8)
    scratch = np.empty(3 * height * item + 1024 if layout.inflate else 0, np.uint8)
    state = np.empty(3, np.int64)
    state[_LOW] = state[_BYTES_READ] = 0
    state[_HIGH] = len(layout.entries)
    inflater = _new_inflater(layout.new_inflater) if layout.inflate else 0
    if layout.inflate and not inflater:
        raise MemoryError
    base = start_of(buffer) if is_in_file else start_of(layout.entries)
    return ChunkReader(
        descriptor,
        height,
        layout.offsets,
        layout.sizes,
        layout.shuffled,
        layout.inflate,
        inflater,
        item,
        base,
        buffer,
        scratch,
        state,
    )


@kernel
def close_reader(reader: ChunkReader, free_inflater: int) -> int:
    """Gives the bytes that it took from the file."""
    if reader.inflater:
        _free_inflater(free_inflater, reader.inflater)
    return reader.state[_BYTES_READ]


@kernel
def unshuffle(planes: Pointer, words: Pointer, n: int, item: int) -> None:
    """Undoes HDF5's shuffle filter, into `n` unsigned numbers of `item` bytes."""
    for i in range(n):
        words[i] = planes[i]
    for plane in range(1, item):
        octets = ptr(planes, plane * n)
        for i in range(n):
            words[i] |= as_element(np.uint64(octets[i]) << np.uint64(8 * plane), words)


@kernel
def _read_chunk(reader: ChunkReader, chunk: int, target: int) -> int:
    item = reader.item
    scratch = start_of(reader.scratch)
    size = reader.sizes[chunk]
    room = reader.height * item
    if size > len(reader.scratch) - room:
        return UNDECODABLE
    if not read_fully(reader.descriptor, scratch + room, size, reader.offsets[chunk]):
        return CUT_SHORT
    if _inflate(reader.inflate, reader.inflater, scratch + room, size, scratch if reader.shuffled else target, room):
        return UNDECODABLE
    if reader.shuffled and item == 4:
        unshuffle(ptr(reader.scratch, 0), at(target, np.uint32), reader.height, item)
    elif reader.shuffled:
        unshuffle(ptr(reader.scratch, 0), at(target, np.uint64), reader.height, item)
    return size


@kernel
def refill(reader: ChunkReader, start: int, stop: int, ahead: int) -> int:
    """Brings entries `start` to `stop` into memory, and gives the first one's address, or a negative fault.

    Plain data is read no further than `ahead`.
    """
    low = reader.state[_LOW]
    high = reader.state[_HIGH]
    item = reader.item
    if not low <= start <= high:
        low = high = start - start % reader.height if reader.inflate else start
    if high < stop:
        base = reader.base
        first = min(start, high)
        copy(base, base + (first - low) * item, (high - first) * item)
        low = first
        while high < stop:
            chunk, inside = divmod(high, reader.height)
            if reader.inflate:
                n = reader.height
                size = _read_chunk(reader, chunk, base + (high - low) * item)
            else:
                n = min(reader.height - inside, ahead - high, _STEP)
                whole = read_fully(
                    reader.descriptor, base + (high - low) * item, n * item, reader.offsets[chunk] + inside * item
                )
                size = n * item if whole else CUT_SHORT
            if size < 0:
                return size
            high += n
            reader.state[_BYTES_READ] += size
        reader.state[_LOW] = low
        reader.state[_HIGH] = high
    return reader.base + (start - low) * item
