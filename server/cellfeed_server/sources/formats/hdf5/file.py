"""An HDF5 file as a tree. No descriptor stays open between reads, so a dataset may have any number of files.

The HDF5 library reads it only in a helper process (`library.py`). Most values are then read without it (`direct.py`).
"""

import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from cellfeed_proto import limits
from cellfeed_proto.errors import DataError
from cellfeed_proto.native import Array
from cellfeed_server import helpers
from cellfeed_server.lazy import cached_property
from cellfeed_server.sources.base import InFile, Meter, Stored, Tile, read_by_slices
from cellfeed_server.sources.formats.anndata.tree import AbsentChunks, Node, grid, text, to_arrow
from cellfeed_server.sources.formats.hdf5 import direct, library
from cellfeed_server.sources.formats.hdf5.inflating import ReadAt
from cellfeed_server.sources.formats.hdf5.library import FileHeader, NodeHeader
from cellfeed_server.sources.storage.files import PinnedFile
from cellfeed_server.sources.storage.ranged import Ranges

_MANY_STRINGS = 2_000
_DEEPEST_LINK = 16
_ENTRIES_A_BYTE = 2_000  # Twice what gzip can hold.
Answer = TypeVar("Answer")


def has_signature(read_at: ReadAt, size: int) -> bool:
    offset = 0
    while offset < size:
        if read_at(8, offset) == b"\x89HDF\r\n\x1a\n":
            return True
        offset = max(512, offset * 2)
    return False


def is_hdf5(path: str) -> bool:
    with open(path, "rb") as file:
        return has_signature(partial(os.pread, file.fileno()), os.fstat(file.fileno()).st_size)


class HdfFile:
    """Nodes and arrays reach its bytes only by these methods, so that they are the same for a path and a URL."""

    remote = False
    files: PinnedFile | None = None  # What `Source.files` takes. None for a URL.

    def __init__(self, path: str, size: int, version: str) -> None:
        self.path = path
        self.size = size
        self.version = version
        self.meter = Meter()
        self._lock = threading.RLock()
        self._root: HdfNode | None = None
        self._fatal: str | None = None  # What ended a helper in the block at hand.
        self._groups: set[object] = set()  # That were looked at in it.
        self._repeats = 0

    @contextmanager
    def open(self) -> Iterator["HdfNode"]:
        """The root, for one thread at a time. Nested blocks share it. Once a helper is lost, the whole block fails."""
        with self._lock:
            if self._root is not None:
                yield self._root
                return
            self._fatal = None
            self._repeats = 0
            with self._unchanged():
                try:
                    self._root = HdfNode(self, self.ask("/", library.header, "/"))
                    yield self._root
                finally:
                    self._root = None
                    self._groups = set()
                    if self._fatal is not None:
                        raise DataError(self._fatal)

    @cached_property
    def header(self) -> FileHeader:
        return self.ask("/", library.file_header)

    def note_group(self, address: object) -> None:
        """Links may lead round in circles."""
        self._repeats += address in self._groups
        self._groups.add(address)
        if self._repeats > limits.REPEATED_GROUPS:
            self._fatal = f"its links lead to the same groups over {limits.REPEATED_GROUPS} times; save it as H5AD"
            raise DataError(self._fatal)

    def _in_a_helper(self, where: str | library.Forwarded, read: helpers.Read | None, *call: Any) -> Any:
        if self._fatal is not None:
            raise DataError(self._fatal)
        errand = helpers.Errand("HDF5", self._state, self.size, read)
        try:
            return helpers.FOR_FILES.call(errand, library.run, where, *call)
        except helpers.Fatal as error:
            self._fatal = str(error)
            raise

    @property
    def _state(self) -> object:
        return self.path, self.version if self.files is None else self.files.status.stamp

    def _unchanged(self) -> AbstractContextManager[None]:
        """Around reads. It raises DataError if the file changes."""
        raise NotImplementedError

    def check(self) -> None:
        """Raises DataError if it is no longer the file that was opened."""
        raise NotImplementedError

    def ask(self, path: str, function: Callable[..., Answer], *arguments: Any) -> Answer:
        """Calls a function of `library` on the group or dataset at a path."""
        raise NotImplementedError

    def chunks_of(self, node: "HdfNode") -> Array:
        raise NotImplementedError

    def ranges(self, wanted: Callable[[], Ranges], of_table: bool = False) -> AbstractContextManager[int]:
        """A descriptor from which kernels can read the ranges that `wanted` gives."""
        raise NotImplementedError

    def near_at_hand(self, wanted: Callable[[], Ranges], of_table: bool = False) -> AbstractContextManager[None]:
        """Around calls in which h5py reads the ranges that `wanted` gives."""
        raise NotImplementedError

    def streaming(self) -> AbstractContextManager[ReadAt]:
        """For long reads, made forwards in small steps."""
        raise NotImplementedError


class LocalHdfFile(HdfFile):
    files: PinnedFile

    def __init__(self, path: str) -> None:
        self.files = PinnedFile(path)
        super().__init__(self.files.path, self.files.status.size, self.files.version)

    def __getstate__(self) -> dict[str, Any]:
        """Sources that a helper process has opened are sent to the server without their lock and nodes."""
        return {**vars(self), "_lock": None, "_root": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    def _unchanged(self) -> AbstractContextManager[None]:
        return self.files.unchanged()

    def check(self) -> None:
        self.files.check()

    def ask(self, path: str, function: Callable[..., Answer], *arguments: Any) -> Answer:
        return self._in_a_helper(self.path, None, path, function, *arguments)

    def chunks_of(self, node: "HdfNode") -> Array:
        return node.ask(library.list_chunks)

    def ranges(self, wanted: Callable[[], Ranges], of_table: bool = False) -> AbstractContextManager[int]:
        return self.files.descriptor()

    def near_at_hand(self, wanted: Callable[[], Ranges], of_table: bool = False) -> AbstractContextManager[None]:
        return nullcontext()

    @contextmanager
    def streaming(self) -> Iterator[ReadAt]:
        with self.files.descriptor() as descriptor:
            yield partial(os.pread, descriptor)


class HdfNode(Node):
    def __init__(self, file: HdfFile, header: NodeHeader) -> None:
        if header.is_group:
            file.note_group(header.address)
        limits.within_reason(f"entries in {header.path}", max(header.shape, default=0), file.size, _ENTRIES_A_BYTE)
        if header.chunks:
            limits.within_reason(f"chunks in {header.path}", math.prod(grid(header.shape, header.chunks)), file.size, 1)
        self.file = file
        self.header = header
        self.path = header.path
        self.is_group = header.is_group
        self.shape = header.shape
        self.dtype = header.dtype
        self._names: list[str] | None = None
        self._children: dict[str, HdfNode | None] = {}
        self._attributes: dict[str, Any] = {}

    def ask(self, function: Callable[..., Answer], *arguments: Any) -> Answer:
        return self.file.ask(self.header.path, function, *arguments)

    def attr(self, name: str) -> Any:
        if name in self.header.attributes and name not in self._attributes:
            self._attributes[name] = _decoded(self.ask(library.attribute, name))
        return self._attributes.get(name)

    def names(self) -> list[str]:
        if self._names is None:
            self._names = self.ask(library.names) if self.is_group else []
        return list(self._names)

    def get(self, path: str, depth: int = 0) -> "HdfNode | None":
        node: HdfNode | None = self
        for name in filter(None, path.split("/")):
            if node is None or not node.is_group:
                return None
            if name not in node._children:
                node._children[name] = node._child(name, depth)
            node = node._children[name]
        return node

    def _child(self, name: str, depth: int) -> "HdfNode | None":
        path = f"{self.path.rstrip('/')}/{name}"
        found = self.ask(library.child, name, path)
        if not isinstance(found, bytes):
            return found and HdfNode(self.file, found)
        if depth > _DEEPEST_LINK:
            raise library.outside(path, "an external link")
        # Followed by hand, since a soft link's path may pass through an external one.
        target = text(found)
        with self.file.open() as root:
            return (root if target.startswith("/") else self).get(target, depth + 1)

    def referent(self, attribute: str) -> "HdfNode | None":
        found = self.ask(library.referent, attribute) if attribute in self.header.attributes else None
        return found and HdfNode(self.file, found)

    def values(self, start: int = 0, stop: int | None = None, field: str | None = None) -> pa.Array:
        if not self.shape:
            raise DataError(f"{self.path} is not a column of values")
        stop = self.shape[0] if stop is None else min(stop, self.shape[0])
        if self.dtype.kind in "SUV":
            self._require_little_text(self.shape[0] * self.dtype.itemsize)
        worth_it = stop - start >= (1 if self.file.remote else _MANY_STRINGS)
        if field is None and worth_it and (strings := self._strings(start, stop)) is not None:
            return strings
        with self.file.near_at_hand(self.bytes_of(np.array([start]), np.array([stop])), of_table=True):
            return to_arrow(self.ask(library.entries, slice(start, stop), field))

    def _require_little_text(self, size: int) -> None:
        limits.within_reason(f"bytes of text in {self.path}", size, self.file.size)

    def bytes_of(self, starts: Array, stops: Array, columns: tuple[int, int] | None = None) -> Callable[[], Ranges]:
        """What gives the ranges of the file that h5py reads for some rows, and any range of columns."""

        def wanted() -> Ranges:
            listed = self.file.chunks_of(self)
            if columns is not None:
                listed = listed[(listed[:, 4] >= columns[0]) & (listed[:, 4] < columns[1])]
            return direct.listed_ranges(self.header, listed, starts, stops)

        return wanted

    def table(self, dtype: np.dtype[Any]) -> direct.ChunkTable | None:
        if not direct.understood(self.header):
            return None
        listed = self.file.chunks_of(self)
        table = direct.ChunkTable.of(self.header, dtype, listed, partial(self.ask, library.fill_value))
        return table if table is not None and self._lies_where_listed(listed) else None

    def _lies_where_listed(self, listed: Array) -> bool:
        user_block = self.file.header.user_block
        if self.file.files is None:
            # At a URL, comparing a chunk would cost requests, and only a user block gives cause.
            return not user_block or library.counts_the_user_block()
        if not self.header.chunks:
            return True
        with self.file.files.descriptor() as descriptor:
            return direct.offsets_are_true(listed, user_block, descriptor, partial(self.ask, library.stored_chunk))

    def _strings(self, start: int, stop: int) -> pa.Array | None:
        if not self.header.has_varying_strings or len(self.shape) != 1:
            return None
        if not self.file.header.has_usual_sizes or self.file.header.user_block:
            return None
        table = self.table(direct.STRING_POINTER)
        rows = (np.array([start]), np.array([stop]))
        if table is None or (table.offsets < 0).any() or (2 in table.filters and not (table.masks & 1).all()):
            return None
        with self.file.ranges(partial(table.byte_ranges, *rows), of_table=True) as descriptor:
            pointers = table.read(descriptor, *rows, Meter())
        self._require_little_text(int(pointers["size"].sum(dtype=np.int64)))
        return self._from_heaps(pointers)

    def _from_heaps(self, pointers: Array) -> pa.Array | None:
        file = self.file
        heaps = cache(lambda: direct.heap_addresses(pointers, self.file.size))

        def ranges(sizes: Array | int) -> Ranges:
            return heaps(), np.minimum(heaps() + sizes, file.size)

        with file.ranges(partial(ranges, direct.USUAL_HEAP_BYTES), of_table=True) as descriptor:
            if (strings := direct.read_strings(descriptor, file.size, pointers)) is not None or not file.remote:
                return strings
            sizes = direct.heap_sizes(descriptor, heaps())
        with file.ranges(partial(ranges, sizes), of_table=True) as descriptor:
            return direct.read_strings(descriptor, file.size, pointers)

    def part(self, index: tuple[slice | int, ...]) -> Array:
        return self.ask(library.entries, index)

    def absent(self) -> AbsentChunks | None:
        if not self.shape or 0 in self.shape:
            return None
        chunk = self.header.chunks or self.shape
        is_listed = self.file.remote and self.header.chunks
        count = len(self.file.chunks_of(self)) if is_listed else self.ask(library.count_chunks)
        if count >= math.prod(grid(self.shape, chunk)):
            return None
        marks = np.ones(grid(self.shape, chunk), np.bool_)
        if count and self.header.lists_true_places:
            marks[tuple((self.file.chunks_of(self)[:, 3:] // chunk).T)] = False
        return AbsentChunks(marks, chunk, self.ask(library.fill_value))

    def stored(self, field: str | None = None) -> Stored:
        if self.is_group or not self.shape:
            raise DataError(f"{self.path} is not an array")
        return HdfArray(self, field)


class HdfArray(Stored):
    def __init__(self, node: HdfNode, field: str | None) -> None:
        self._file = node.file
        self._path = node.path
        self._field = field
        dataset = node.header
        entry = node.dtype if field is None else node.dtype[field]
        self.shape = (*node.shape, *entry.shape)
        self.dtype = entry.base.newbyteorder("=")
        filters = dataset.filters
        chunks = dataset.chunks
        self.fast = field is None and dataset.has_plain_numbers and direct.understood(dataset)
        self.kernel_reads = self.fast and direct.kernel_reads(dataset)
        self.storage = "+".join(direct.FILTER_NAMES.get(kind, f"filter {kind}") for kind in filters) or "plain"
        if chunks and (filters or chunks[1:] != node.shape[1:]):
            self.chunk = chunks[0]
            self.chunk_bytes = math.prod(chunks) * node.dtype.itemsize
            self.decode_bytes = 0 if self.fast and direct.inflates_in_steps(dataset) else self.chunk_bytes
            self.chunk_columns = chunks[1] if chunks[1:2] < node.shape[1:2] and field is None else 0

    @cached_property
    def _table(self) -> direct.ChunkTable | None:
        with self._file.open() as root:
            node = _node(root, self._path)
            return node.table(node.dtype)

    def in_file(self) -> InFile | None:
        if self._table is None or not self._table.regular:
            return None
        return InFile(self._table.layout(), self._table.byte_ranges, self._file.ranges, self._file.meter)

    def read(self, starts: Array, stops: Array) -> Array:
        if self.fast and self._table is not None:
            return self._read_table(self._table, starts, stops)
        with self._through_h5py(starts, stops) as get:
            return read_by_slices(lambda start, stop: get(np.s_[start:stop]), starts, stops, self.chunk)

    def box(self, start: int, stop: int, first: int, last: int) -> Array:
        rows = np.array([start]), np.array([stop])
        if self.fast and self._table is not None:
            return self._read_table(self._table.columns(first, last), *rows)
        with self._through_h5py(*rows, (first, last)) as get:
            return get(np.s_[start:stop, first:last]).astype(self.dtype, copy=False)

    def _read_table(self, table: direct.ChunkTable, starts: Array, stops: Array) -> Array:
        with self._file.ranges(partial(table.byte_ranges, starts, stops)) as descriptor:
            return table.read(descriptor, starts, stops, self._file.meter)

    @contextmanager
    def _through_h5py(
        self, starts: Array, stops: Array, columns: tuple[int, int] | None = None
    ) -> Iterator[Callable[[Any], Array]]:
        """Gives what indexes the dataset, within some ranges of rows and any range of columns."""
        with self._file.open() as root:
            node = _node(root, self._path)

            def get(index: Any) -> Array:
                part = node.ask(library.entries, index, self._field)
                self._file.meter.add(part.nbytes)
                return part

            with self._file.near_at_hand(node.bytes_of(starts, stops, columns)):
                yield get

    def tiles(self, start: int, stop: int) -> Iterator[Tile]:
        if self.decode_bytes < self.chunk_bytes and self._table is not None and self._table.regular:
            with self._file.streaming() as read_at:
                yield from self._table.tiles(read_at, start, stop, self._file.meter)
        else:
            yield from super().tiles(start, stop)


def _node(root: HdfNode, path: str) -> HdfNode:
    node = root[path]
    assert isinstance(node, HdfNode)
    return node


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return [text(entry) if isinstance(entry, bytes) else entry for entry in value]
    return text(value) if isinstance(value, bytes) else value
