"""A remote file's small reads, made in whole blocks that are kept, so that neighbours cost one request."""

import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from cellfeed_proto.native import Array
from cellfeed_server.sources.base import expand_ranges
from cellfeed_server.sources.storage.ranged import RangedFile

BLOCK_BYTES = 64 << 10
_MOST_KEPT_BYTES = 64 << 20  # Of what one file's opening reads.
_OPENING = "blocks read by opening"

_recent: "LRUCache[tuple[int, int], bytes]" = LRUCache(32 << 20, len)  # Of all files, by owner and block number.
_recent_lock, _owners = threading.Lock(), itertools.count()


class DiskNotes(NamedTuple):
    """Named bytes about one version of one file, which outlive the server if it has a disk cache."""

    recall: Callable[[str], bytes | None] = lambda name: None
    keep: Callable[[str, bytes], object] = lambda name, data: None


class BlockCache:
    def __init__(self, file: RangedFile, notes: DiskNotes) -> None:
        self._file, self._notes, self._owner = file, notes, next(_owners)
        self._kept: dict[int, bytes] | None = None

    @contextmanager
    def opening(self) -> Iterator[None]:
        """The blocks that are read inside are noted on disk, and the next server starts with them."""
        self._kept = kept = _unpacked(self._notes.recall(_OPENING))
        recalled = len(kept)
        try:
            yield
        finally:
            self._kept = None
        if len(kept) > recalled:
            self._notes.keep(_OPENING, _packed(kept))
        with _recent_lock:
            _recent.update(((self._owner, number), block) for number, block in kept.items())

    def has_room_to_keep(self, size: int) -> bool:
        return self._kept is not None and size + len(self._kept) * BLOCK_BYTES <= _MOST_KEPT_BYTES

    def _block(self, number: int) -> bytes | None:
        if self._kept is not None and number in self._kept:
            return self._kept[number]
        with _recent_lock:
            return _recent.get((self._owner, number))

    def find(self, start: int, stop: int) -> bytes | None:
        """The range, if that takes no request."""
        parts = [(self._block(number), part) for number, part in _parts(start, stop)]
        return None if any(block is None for block, _ in parts) else b"".join(b[part] for b, part in parts if b)

    def holds(self, starts: Array, stops: Array) -> bool:
        return all(self._block(number) is not None for number in _numbers(starts, stops))

    def read_joined(self, starts: Array, stops: Array) -> Array:
        """`RangedFile.read_joined`, for ranges that lie within the file."""
        blocks = {number: self._block(number) or b"" for number in _numbers(starts, stops)}
        missing = np.array([number for number, block in blocks.items() if not block], np.int64)
        fetched = self._file.read_ranges(
            missing * BLOCK_BYTES, np.minimum((missing + 1) * BLOCK_BYTES, self._file.size)
        )
        for number, data in zip(missing.tolist(), fetched, strict=True):
            blocks[number] = data.tobytes()
            self._add(number, blocks[number])
        ranges = zip(starts.tolist(), stops.tolist(), strict=True)
        parts = (blocks[number][part] for start, stop in ranges for number, part in _parts(start, stop))
        return np.frombuffer(b"".join(parts), np.uint8)

    def _add(self, number: int, block: bytes) -> None:
        if self._kept is not None and self.has_room_to_keep(BLOCK_BYTES):
            self._kept[number] = block
        else:
            with _recent_lock:
                _recent[self._owner, number] = block


def _numbers(starts: Array, stops: Array) -> list[int]:
    return np.unique(expand_ranges(starts // BLOCK_BYTES, -(-stops // BLOCK_BYTES))).tolist()


def _parts(start: int, stop: int) -> Iterator[tuple[int, slice]]:
    for number in range(start // BLOCK_BYTES, -(-stop // BLOCK_BYTES)):
        yield number, slice(max(start - number * BLOCK_BYTES, 0), stop - number * BLOCK_BYTES)


def _packed(blocks: dict[int, bytes]) -> bytes:
    """Their count, their ascending numbers, and their bytes. Only a file's last block is short."""
    numbers = sorted(blocks)
    return b"".join([np.array([len(numbers), *numbers], "<i8").tobytes(), *(blocks[number] for number in numbers)])


def _unpacked(data: bytes | None) -> dict[int, bytes]:
    if data is None:
        return {}
    numbers = np.frombuffer(data, "<i8", int.from_bytes(data[:8], "little"), 8)
    places = range(8 + numbers.nbytes, len(data), BLOCK_BYTES)
    return {number: data[place : place + BLOCK_BYTES] for number, place in zip(numbers.tolist(), places, strict=True)}
