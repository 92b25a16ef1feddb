"""The disk cache's file format, and kernels that read single rows from it.

A file holds one source's share of one track: a 64-byte header, a 16-byte entry for each row, then records in the order
they were written. An entry is the record's offset (0 if absent), size and checksum. The checksum is keyed on the
file's name and the row's number, so no damage and no mix-up of files can pass one row off as another.

In scratch, the entries and records of all such files lie in one open file, from whose start their offsets count.
"""

import os
from typing import NamedTuple

import numpy as np

from cellfeed_proto.keyed import draw, hash_bytes, key
from cellfeed_proto.native import Array, kernel, start_of
from cellfeed_server.posix import c_close, c_open, read_fully, will_need

FORMAT = 1
HEADER = f"cellfeed rows {FORMAT}\n".encode().ljust(64, b"\0")
ENTRY = np.dtype([("offset", "<i8"), ("size", "<u4"), ("checksum", "<u4")])
_HEAD = len(HEADER)
_ENTRY_BYTES = ENTRY.itemsize
_BLOCK = 256  # Entries read at a time.
_BLOCK_BYTES = _BLOCK * _ENTRY_BYTES
_BRIDGED = 16 << 10  # Reading a gap this small costs a device less than one more request.
_MOST_ADVISED = 128 << 10  # Linux cuts longer advice short, at the device's limit for reading ahead.


class Files(NamedTuple):
    """A track's files, in the form that kernels take."""

    paths: Array  # A zero-terminated path for each segment.
    keys: Array
    starts: Array  # Each segment's first row.
    shared: int = -1  # The descriptor of a file that holds them all, in place of `paths`.

    @classmethod
    def of(cls, folder: str, names: list[str], starts: Array) -> "Files":
        paths = [os.fsencode(os.path.join(folder, name)) for name in names]
        table = np.array(paths, f"S{max(map(len, paths)) + 1}").view(np.uint8).reshape(len(paths), -1)
        return cls(table, _keys(names), starts)

    @classmethod
    def within(cls, descriptor: int, names: list[str], starts: Array) -> "Files":
        return cls(np.empty((0, 1), np.uint8), _keys(names), starts, descriptor)


def _keys(names: list[str]) -> Array:
    return np.array([key("rows", FORMAT, name) for name in names], np.uint64)


def data_start(n_rows: int) -> int:
    return _HEAD + ENTRY.itemsize * n_rows


@kernel
def _checksum(file_key: np.uint64, row: int, where: int, size: int) -> np.uint32:
    return np.uint32(hash_bytes(draw(file_key, row), where, size) >> np.uint64(32))


@kernel
def describe(file_key: np.uint64, rows: Array, offsets: Array, data: Array, place: int, entries: Array) -> None:
    """Fills the entries for records that are written at `place`."""
    for i in range(len(entries)):
        size = offsets[i + 1] - offsets[i]
        entries[i]["offset"] = place + offsets[i] - offsets[0]
        entries[i]["size"] = size
        entries[i]["checksum"] = _checksum(file_key, rows[i], start_of(data) + offsets[i], size)


@kernel
def _switch(paths: Array, shared: int, descriptor: int, segment: int) -> int:
    if shared >= 0:
        return shared
    if descriptor >= 0:
        c_close(descriptor)
    return c_open(start_of(paths) + segment * paths.shape[1], 0) if segment >= 0 else -1


@kernel
def _segment_run(starts: Array, rows: Array, first: int) -> tuple[int, int]:
    """The segment of `rows[first]`, and the place after its last among the ascending rows."""
    segment = np.searchsorted(starts, rows[first], side="right") - 1
    stop = first + 1
    while stop < len(rows) and rows[stop] < starts[segment + 1]:
        stop += 1
    return segment, stop


@kernel
def ask_for_entries(paths: Array, starts: Array, shared: int, heads: Array, rows: Array) -> None:
    """Starts the reads that `look_up` will wait for. In a large cache, each row's entry lies in a block of its own."""
    descriptor = -1
    stop = 0
    while stop < len(rows):
        first = stop
        segment, stop = _segment_run(starts, rows, first)
        descriptor = _switch(paths, shared, descriptor, segment)
        if descriptor >= 0 and heads[segment] >= 0:
            asked = (0, 0)
            for i in range(first, stop):
                block = heads[segment] + (rows[i] - starts[segment]) // _BLOCK * _BLOCK_BYTES
                asked = _ask_with(descriptor, asked, block, block + _BLOCK_BYTES)
            _ask(descriptor, asked)
    _switch(paths, shared, descriptor, -1)


@kernel
def look_up(
    paths: Array, starts: Array, shared: int, heads: Array, rows: Array, entries: Array, largest: int, prefetch: bool
) -> None:
    """Fills the zeroed entries of ascending rows, and can ask the system to start reading their records.

    `heads` has the offset of each segment's first entry, or -1 if it has none. An entry that claims more than `largest`
    bytes is damaged.
    """
    block = np.empty(_BLOCK, entries.dtype)
    descriptor = -1
    stop = 0
    while stop < len(rows):
        first = stop
        segment, stop = _segment_run(starts, rows, first)
        descriptor = _switch(paths, shared, descriptor, segment)
        if descriptor < 0 or heads[segment] < 0:
            continue
        loaded = -1
        asked = (0, 0)
        for i in range(first, stop):
            number, place = divmod(rows[i] - starts[segment], _BLOCK)
            if number != loaded:
                size = _ENTRY_BYTES * min(_BLOCK, starts[segment + 1] - starts[segment] - number * _BLOCK)
                whole = read_fully(descriptor, start_of(block), size, heads[segment] + number * _BLOCK_BYTES)
                loaded = number if whole else -1
            entry = block[place]
            if loaded >= 0 and 0 < entry["offset"] < 1 << 60 and entry["size"] <= largest:
                entries[i] = entry
                if prefetch:
                    asked = _ask_with(descriptor, asked, entry["offset"], entry["offset"] + entry["size"])
        _ask(descriptor, asked)
    _switch(paths, shared, descriptor, -1)


@kernel
def _ask_with(descriptor: int, span: tuple[int, int], start: int, stop: int) -> tuple[int, int]:
    """A span of bytes that is yet to be asked for takes in a near one, or else is asked for and gives way to it."""
    if span[1] and span[0] <= start <= span[1] + _BRIDGED:
        return span[0], max(span[1], stop)
    _ask(descriptor, span)
    return start, stop


@kernel
def _ask(descriptor: int, span: tuple[int, int]) -> None:
    for start in range(span[0], span[1], _MOST_ADVISED):
        will_need(descriptor, start, min(span[1] - start, _MOST_ADVISED))


@kernel
def read_rows(
    paths: Array, keys: Array, starts: Array, shared: int, rows: Array, entries: Array, targets: Array, good: Array
) -> None:
    """Reads ascending rows to their addresses, and marks those that match their checksums."""
    descriptor = -1
    segment = -1
    i = 0
    while i < len(rows):
        if rows[i] >= starts[segment + 1]:
            segment = np.searchsorted(starts, rows[i], side="right") - 1
            descriptor = _switch(paths, shared, descriptor, segment)
        # Neighbours in the file that are also neighbours in memory take one read.
        stop = i + 1
        size = np.int64(entries[i]["size"])
        while stop < len(rows) and rows[stop] < starts[segment + 1] and targets[stop] == targets[i] + size:
            if entries[stop]["offset"] != entries[i]["offset"] + size:
                break
            stop, size = stop + 1, size + entries[stop]["size"]
        whole = descriptor >= 0 and read_fully(descriptor, targets[i], size, entries[i]["offset"])
        for j in range(i, stop):
            row = rows[j] - starts[segment]
            entry = entries[j]
            good[j] = whole and _checksum(keys[segment], row, targets[j], np.int64(entry["size"])) == entry["checksum"]
        i = stop
    _switch(paths, shared, descriptor, -1)
