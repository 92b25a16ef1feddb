"""An HDF5 file at a URL.

A helper serves many files, and must not wait on a network. So h5py is given only bytes that are already here: when it
asks for others its call fails, they are fetched, and the call is made again. Values are fetched by the chunk index.
"""

import secrets
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache, partial
from typing import Any

import numpy as np

from cellfeed_proto.errors import DataError
from cellfeed_proto.native import Array
from cellfeed_server.sources.chunk_reader import CUT_SHORT, FAULTS
from cellfeed_server.sources.formats.hdf5 import library
from cellfeed_server.sources.formats.hdf5.file import Answer, HdfFile, HdfNode
from cellfeed_server.sources.formats.hdf5.inflating import ReadAt
from cellfeed_server.sources.storage.ranged import (
    BLOCK_BYTES,
    BlockCache,
    DiskNotes,
    Extents,
    RangedFile,
    Ranges,
    union,
)

_SMALL_READ = 4 * BLOCK_BYTES  # Of a table's values, which lie beside its other columns' and so are read by block.
_MOST_CALLS = 256  # Each repeats the work of the last, so then h5py is left to wait for its bytes.
_STREAMED_BYTES = 4 << 20
_STREAMS = 8  # A shuffled chunk is read at a place for each byte of its numbers.
_CHUNK_TREE = b"TREE\x01"  # A version 1 B-tree, which is what h5py writes by default.
_LEVEL = 5
_COUNT = slice(6, 8)
_ENTRIES = 24
_ARRAY_BRANCHES = (b"EAIB", b"EASB")  # An extensible array's blocks that end in addresses, and then a checksum.
_ARRAY_LEAF_BYTES = 20 << 10  # Enough for the data blocks of an array's first 130,000 chunks.


class _NotHere(OSError):
    pass


class _Cursor:
    """What h5py reads from."""

    def __init__(self, file: RangedFile, blocks: BlockCache) -> None:
        self._file = file
        self._blocks = blocks
        self.held: list[Extents] = []  # For the call or block at hand.
        self.may_wait = True
        self.lacking: Callable[[], None] | None = None  # Fetches what the last call failed for.
        self.index_rank = 0  # While a dataset's chunks are being listed, its number of axes.
        self.branches: set[int] = set()  # Of that index, those whose nodes are held.

    def read(self, start: int, stop: int) -> Any:
        if (data := self._find(start, stop)) is None:
            self._need(partial(self._fetch, start, stop))
            data = self._find(start, stop)
        if self.index_rank and start not in self.branches and _is_branch(node := bytes(data)):
            self._need(partial(self._fetch_under, start, node))
        return data

    def _find(self, start: int, stop: int) -> Any:
        for extents in reversed(self.held):
            if (data := extents.find(start, stop)) is not None:
                return data.data
        return self._blocks.find(start, stop)

    def _need(self, fetch: Callable[[], None]) -> None:
        if not self.may_wait:
            self.lacking = self.lacking or fetch
            raise _NotHere
        fetch()

    def _fetch(self, start: int, stop: int) -> None:
        ranges = np.array([start]), np.array([stop])
        data = (self._blocks if stop - start <= _SMALL_READ else self._file).read_joined(*ranges)
        self.held.append(Extents(*ranges, data))

    def _fetch_under(self, start: int, node: bytes) -> None:
        levels, branches = _levels_under(self._file, node, self.index_rank)
        self.held += levels
        self.branches.update(branches, [start])

    @contextmanager
    def holding(self, *extents: Extents) -> Iterator[None]:
        """Whatever is fetched inside is held to the end too."""
        before = len(self.held)
        self.held += extents
        try:
            yield
        finally:
            del self.held[before:]


class RemoteHdfFile(HdfFile):
    remote = True

    def __init__(self, file: RangedFile, notes: DiskNotes) -> None:
        super().__init__(file.path, file.size, file.version)
        self._file = file
        self._notes = notes
        self._blocks = BlockCache(file, notes)
        self._cursor = _Cursor(file, self._blocks)
        self._where = library.Forwarded(secrets.token_hex(8), file.size)
        self._chunks: dict[str, Array] = {}

    def check(self) -> None:
        self._file.check()

    def _unchanged(self) -> AbstractContextManager[None]:
        return nullcontext()  # Each request sees to that.

    @contextmanager
    def first_open(self) -> Iterator[None]:
        """Around the opening of the source, whose reads a later server need not make again."""
        with self._blocks.opening(), self.open():
            yield

    def ask(self, path: str, function: Callable[..., Answer], *arguments: Any) -> Answer:
        call = partial(self._in_a_helper, self._where, self._cursor.read, path, function)
        cursor = self._cursor
        with self._lock, cursor.holding():
            for _ in range(_MOST_CALLS):
                could_wait = cursor.may_wait
                cursor.may_wait = False
                try:
                    return call(*arguments)
                except Exception:
                    if cursor.lacking is None:
                        raise
                finally:
                    fetch = cursor.lacking
                    cursor.lacking = None
                    cursor.may_wait = could_wait
                assert fetch is not None
                fetch()
            return call(*arguments)

    def chunks_of(self, node: HdfNode) -> Array:
        if node.path not in self._chunks:
            name = f"chunks of {node.path}"
            several = node.header.chunks is not None
            if several and (noted := self._notes.recall(name)) is not None:
                self._chunks[node.path] = np.frombuffer(noted, "<i8").reshape(-1, 3 + len(node.shape))
            else:
                self._chunks[node.path] = self._list_chunks(node)
                if several:
                    self._notes.keep(name, self._chunks[node.path].astype("<i8").tobytes())
        return self._chunks[node.path]

    def _list_chunks(self, node: HdfNode) -> Array:
        cursor = self._cursor
        with self._lock, cursor.holding():
            cursor.index_rank = len(node.shape)
            cursor.branches = set()
            try:
                node.ask(library.count_chunks)  # It meets the same nodes, and is far cheaper to begin again.
                return node.ask(library.list_chunks)
            finally:
                cursor.index_rank = 0

    def _fetch(self, wanted: Callable[[], Ranges], of_table: bool) -> Extents:
        starts, stops = union(*wanted())
        if len(starts) and (starts[0] < 0 or stops[-1] > self.size):
            raise DataError(FAULTS[CUT_SHORT])
        size = int((stops - starts).sum())
        by_block = (of_table and size <= _SMALL_READ) or self._blocks.has_room_to_keep(size)
        source = self._blocks if by_block or self._blocks.holds(starts, stops) else self._file
        return Extents(starts, stops, source.read_joined(starts, stops))

    @contextmanager
    def ranges(self, wanted: Callable[[], Ranges], of_table: bool = False) -> Iterator[int]:
        extents = self._fetch(wanted, of_table)
        yield extents.descriptor

    def near_at_hand(self, wanted: Callable[[], Ranges], of_table: bool = False) -> AbstractContextManager[None]:
        return self._holding(self._fetch(wanted, of_table))

    @contextmanager
    def _holding(self, extents: Extents) -> Iterator[None]:
        with self._lock, self._cursor.holding(extents):
            yield

    @contextmanager
    def streaming(self) -> Iterator[ReadAt]:
        @lru_cache(_STREAMS)
        def part(number: int) -> bytes:
            return self._file.read(number * _STREAMED_BYTES, (number + 1) * _STREAMED_BYTES)

        def read_at(size: int, offset: int) -> bytes:
            number, inside = divmod(offset, _STREAMED_BYTES)
            data = part(number)[inside : inside + size]
            return data + read_at(size - len(data), offset + len(data)) if 0 < len(data) < size else data

        yield read_at


def _is_branch(node: bytes) -> bool:
    """Whether some bytes are a node of a chunk index that has others under it."""
    in_tree = node.startswith(_CHUNK_TREE) and len(node) > _ENTRIES and node[_LEVEL] > 0
    return in_tree or node.startswith(_ARRAY_BRANCHES)


def _levels_under(file: RangedFile, branch: bytes, rank: int) -> tuple[list[Extents], list[int]]:
    """The levels under a branch, for a dataset of `rank` axes; and the addresses of the branches that were followed.

    They are fetched a level at a time, where HDF5 would ask for thousands of nodes one after another. HDF5 still does
    the reading, so a node that is misjudged here costs only time.
    """
    if branch.startswith(_ARRAY_BRANCHES):
        words = branch[(len(branch) - 4) % 8 : -4]
        return [_nodes_at(file, np.frombuffer(words, "<i8"), _ARRAY_LEAF_BYTES)], []
    nodes = [branch]
    size = len(branch)
    levels = []
    followed = list[int]()
    for level in reversed(range(branch[_LEVEL])):
        children = np.unique(np.concatenate([_children(node, rank) for node in nodes]))
        levels.append(_nodes_at(file, children, size))
        found = (levels[-1].find(child, child + size) for child in children.tolist() if level)
        nodes = [node.tobytes() for node in found if node is not None]
        if not (nodes := [node for node in nodes if node.startswith(_CHUNK_TREE + bytes([level]))]):
            break
        followed += children.tolist()
    return levels, followed


def _children(node: bytes, rank: int) -> Array:
    """Each address follows a key: a chunk's size and filter mask, and its offset on each axis and one more."""
    words = np.frombuffer(node, "<i8", (len(node) - _ENTRIES) // 8, _ENTRIES)
    return words[rank + 2 :: rank + 3][: int.from_bytes(node[_COUNT], "little")]


def _nodes_at(file: RangedFile, addresses: Array, size: int) -> Extents:
    addresses = addresses[(addresses > 0) & (addresses < file.size)]
    ranges = union(addresses, np.minimum(addresses + size, file.size))
    return Extents(*ranges, file.read_joined(*ranges))
