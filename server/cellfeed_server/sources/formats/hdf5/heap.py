"""Reads variable-length strings from HDF5's global heaps into Arrow, with no Python object for each.

Through h5py, a file's 60,000 gene names cost more than all the rest of opening it. A string is stored as its length,
the address of a heap ("GCOL") and an object number there. Anything unexpected gives None, and h5py takes over.
"""

import numpy as np
import pyarrow as pa

from cellfeed_proto.native import Array, address, at, copy, kernel, start_of
from cellfeed_server.posix import read_fully, read_pieces

POINTER = np.dtype([("size", "<u4"), ("heap", "<i8"), ("number", "<u4")])
_SIGNATURE = int.from_bytes(b"GCOL\x01\0\0\0", "little")
_HEADER_BYTES = 16
USUAL_BYTES = 64 << 10  # A heap grows no further, unless it holds a longer string.


def heap_addresses(pointers: Array, file_size: int) -> Array:
    found = np.unique(pointers["heap"][pointers["size"] > 0])
    return found[(found > 0) & (found < file_size - _HEADER_BYTES)]


def heap_sizes(descriptor: int, addresses: Array) -> Array:
    headers, sizes = np.zeros((len(addresses), 2), np.int64), np.full(len(addresses), _HEADER_BYTES)
    read_pieces(descriptor, address(headers) + np.arange(len(addresses)) * _HEADER_BYTES, sizes, addresses)
    return np.where(headers[:, 0] == _SIGNATURE, headers[:, 1], 0)


def read_strings(descriptor: int, file_size: int, pointers: Array) -> pa.Array | None:
    offsets = np.empty(len(pointers) + 1, np.int64)
    in_order = _lay_out(pointers, offsets)
    if offsets[-1] > file_size:
        return None
    data = np.empty(offsets[-1], np.uint8)
    order = np.arange(len(pointers)) if in_order else np.argsort(pointers["heap"], kind="stable")
    if not _gather(descriptor, file_size, order, pointers, offsets, data):
        return None
    strings = pa.Array.from_buffers(pa.large_string(), len(pointers), [None, pa.py_buffer(offsets), pa.py_buffer(data)])
    try:
        strings.validate(full=True)
    except pa.ArrowInvalid:
        return None
    return strings if np.count_nonzero(data) == len(data) else None


@kernel
def _lay_out(pointers: Array, offsets: Array) -> bool:
    """Fills the strings' offsets. True if taking them in order seldom goes back to a heap that was left."""
    offsets[0] = returns = 0
    for i in range(len(pointers)):
        offsets[i + 1] = offsets[i] + pointers[i]["size"]
        returns += i > 0 and pointers[i]["heap"] < pointers[i - 1]["heap"]
    return returns <= 8


@kernel
def _gather(descriptor: int, file_size: int, order: Array, pointers: Array, offsets: Array, data: Array) -> bool:
    header, heap = np.empty(2, np.int64), np.empty(0, np.uint8)
    places, owners = np.empty(1 << 16, np.int64), np.full(1 << 16, -1, np.int64)
    loaded = -1
    for i in order:
        size = offsets[i + 1] - offsets[i]
        if size == 0:
            continue
        wanted = pointers[i]["number"]
        if pointers[i]["heap"] != loaded:
            loaded = pointers[i]["heap"]
            if not read_fully(descriptor, start_of(header), 16, loaded) or header[0] != _SIGNATURE:
                return False
            if not 16 <= header[1] <= file_size:
                return False
            heap = np.empty(header[1], np.uint8)
            if not read_fully(descriptor, start_of(heap), len(heap), loaded):
                return False
            place = 16
            while place + 16 <= len(heap):
                number = at(start_of(heap) + place, np.uint16)[0]
                length = at(start_of(heap) + place, np.int64)[1]
                if number == 0 or not 0 <= length <= len(heap) - place - 16:
                    break
                places[number], owners[number] = place, loaded
                place += 16 + (length + 7) // 8 * 8
        if loaded <= 0 or wanted >= len(places) or owners[wanted] != loaded:
            return False
        start = start_of(heap) + places[wanted]
        if at(start, np.int64)[1] != size:
            return False
        copy(start_of(data) + offsets[i], start + 16, size)
    return len(heap) >= 0
