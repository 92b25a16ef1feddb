"""1-D HDF5 datasets that a kernel reads by itself, forwards, through a buffer that stays in the processor's cache.

This is the usual H5AD or 10x matrix: plain or gzip, with or without shuffle. No Python runs between its chunks.
"""

import ctypes
import functools
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from cellfeed_proto.native import Array, Pointer, as_element, at, copy, kernel, ptr, start_of
from cellfeed_server.posix import read_fully

CUT_SHORT, UNDECODABLE = -3, -4
FAULTS = {
    CUT_SHORT: "the file ends before its data does; it is truncated, so copy or write it again",
    UNDECODABLE: "a chunk cannot be decompressed; the file is corrupt",
}
TALLEST = 1 << 20  # Entries in a compressed chunk.
_STEP = 1 << 15  # Entries of plain data read at a time.
_LOW, _HIGH, BYTES_READ = range(3)


class Tape(NamedTuple):
    """Every chunk is written, in native byte order. One thread winds it."""

    descriptor: int
    height: int
    offsets: Array
    sizes: Array
    shuffled: bool
    inflate: int  # The address of libdeflate's function, or 0 for plain data.
    inflater: int
    buffer: Array
    scratch: Array
    state: Array  # The entries that `buffer` holds, from and to; and the bytes read so far.


@functools.cache
def libdeflate() -> Any:
    """The library behind imagecodecs' own decoder, or None if this build does not let others call it."""
    try:
        library = ctypes.CDLL(importlib.import_module("imagecodecs._deflate").__file__)
        library.libdeflate_alloc_decompressor.restype = ctypes.c_void_p
        library.libdeflate_free_decompressor.argtypes = [ctypes.c_void_p]
        library.libdeflate_zlib_decompress.restype = ctypes.c_int
    except (ImportError, OSError, AttributeError):
        return None
    return library


@contextmanager
def mounted(
    descriptor: int, dtype: Any, height: int, offsets: Array, sizes: Array, gzip: bool, shuffled: bool, longest: int
) -> Iterator[Tape]:
    """A tape from which up to `longest` entries are wanted at a time."""
    inflate = inflater = scratch = 0
    buffer = np.empty(longest + (2 * height if gzip else _STEP), dtype)
    if gzip:
        inflate = ctypes.cast(libdeflate().libdeflate_zlib_decompress, ctypes.c_void_p).value or 0
        inflater, scratch = libdeflate().libdeflate_alloc_decompressor(), 3 * height * buffer.itemsize + 1024
        if not inflater:
            raise MemoryError
    try:
        work = np.empty(scratch, np.uint8), np.zeros(3, np.int64)
        yield Tape(descriptor, height, offsets, sizes, shuffled, inflate, inflater, buffer, *work)
    finally:
        if gzip:
            libdeflate().libdeflate_free_decompressor(inflater)


def in_memory(entries: Array) -> Tape:
    """A tape that is all in its buffer."""
    nothing, state = np.empty(0, np.int64), np.array([0, len(entries), 0], np.int64)
    return Tape(-1, 1, nothing, nothing, False, 0, 0, entries, np.empty(0, np.uint8), state)


@intrinsic
def _inflate(typing: Any, function: Any, inflater: Any, source: Any, size: Any, target: Any, room: Any) -> Any:
    """libdeflate_zlib_decompress: 0 if the data is sound and fills the room exactly."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = ir.IntType(64)
        kind = ir.FunctionType(ir.IntType(32), [word] * 6)
        return builder.call(builder.inttoptr(arguments[0], kind.as_pointer()), [*arguments[1:], word(0)])

    return types.int32(*[types.int64] * 6), build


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
def _read_chunk(tape: Tape, chunk: int, target: int) -> int:
    item, scratch, size = tape.buffer.itemsize, start_of(tape.scratch), tape.sizes[chunk]
    room = tape.height * item
    if size > len(tape.scratch) - room:
        return UNDECODABLE
    if not read_fully(tape.descriptor, scratch + room, size, tape.offsets[chunk]):
        return CUT_SHORT
    if _inflate(tape.inflate, tape.inflater, scratch + room, size, scratch if tape.shuffled else target, room):
        return UNDECODABLE
    if tape.shuffled and item == 4:
        unshuffle(ptr(tape.scratch, 0), at(target, np.uint32), tape.height, item)
    elif tape.shuffled:
        unshuffle(ptr(tape.scratch, 0), at(target, np.uint64), tape.height, item)
    return size


@kernel
def wind(tape: Tape, start: int, stop: int, ahead: int) -> int:
    """Brings entries `start` to `stop` into the buffer, and gives the first one's place there, or a negative fault.

    Plain data is read no further than `ahead`.
    """
    low, high, item = tape.state[_LOW], tape.state[_HIGH], tape.buffer.itemsize
    if not low <= start <= high:
        low = high = start - start % tape.height if tape.inflate else start
    if high < stop:
        base, first = start_of(tape.buffer), min(start, high)
        copy(base, base + (first - low) * item, (high - first) * item)
        low = first
        while high < stop:
            chunk, inside = divmod(high, tape.height)
            if tape.inflate:
                n, size = tape.height, _read_chunk(tape, chunk, base + (high - low) * item)
            else:
                n = min(tape.height - inside, ahead - high, _STEP)
                whole = read_fully(
                    tape.descriptor, base + (high - low) * item, n * item, tape.offsets[chunk] + inside * item
                )
                size = n * item if whole else CUT_SHORT
            if size < 0:
                return size
            high += n
            tape.state[BYTES_READ] += size
        tape.state[_LOW], tape.state[_HIGH] = low, high
    return start - low
