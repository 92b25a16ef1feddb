"""An HDF5 file as a tree. No descriptor stays open between reads, so a dataset may have any number of files."""

import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, cached_property, partial
from typing import Any, TypeVar

import h5py
import hdf5plugin  # noqa: F401  (registers the filters that h5py lacks)
import numpy as np
import pyarrow as pa

from cellfeed_proto.errors import DataError, one_line
from cellfeed_proto.native import Array
from cellfeed_server.sources.base import InFile, Meter, Stored, Tile, read_by_slices
from cellfeed_server.sources.formats.anndata.tree import AbsentChunks, Node, grid, text, to_arrow
from cellfeed_server.sources.formats.hdf5 import direct
from cellfeed_server.sources.formats.hdf5.inflating import ReadAt
from cellfeed_server.sources.storage.files import PinnedFile
from cellfeed_server.sources.storage.ranged import Ranges

_MANY_STRINGS = 2_000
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

    @contextmanager
    def open(self) -> Iterator["HdfNode"]:
        """The root, for one thread at a time. Nested blocks share one handle."""
        with self._lock:
            if self._root is not None:
                yield self._root
                return
            with self._unchanged():
                handle = self._handle()
                try:
                    self._root = self.ask(lambda: HdfNode(self, handle["/"], "/"))
                    yield self._root
                finally:
                    self._root = None
                    handle.close()

    @staticmethod
    def _open_h5py(file: Any, **options: Any) -> Any:
        try:
            return h5py.File(file, "r", **options)
        except OSError as error:
            cause = "is truncated" if "truncated" in str(error) else "is not a readable HDF5 file"
            raise DataError(f"it {cause} ({one_line(error)}); copy or write it again") from None

    def _handle(self) -> Any:
        """A new `h5py.File`."""
        raise NotImplementedError

    def _unchanged(self) -> AbstractContextManager[None]:
        """Around reads. It raises DataError if the file changes."""
        raise NotImplementedError

    def check(self) -> None:
        """Raises DataError if it is no longer the file that was opened."""
        raise NotImplementedError

    def ask(self, call: Callable[..., Answer], *arguments: Any) -> Answer:
        """Makes a call in which h5py may read the file. It must be safe to repeat, and hold no other `ask`."""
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
        """Sources that a helper process has opened are sent to the server without their lock and handle."""
        return {**vars(self), "_lock": None, "_root": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    def _handle(self) -> Any:
        return self._open_h5py(self.path, locking=False)

    def _unchanged(self) -> AbstractContextManager[None]:
        return self.files.unchanged()

    def check(self) -> None:
        self.files.check()

    def ask(self, call: Callable[..., Answer], *arguments: Any) -> Answer:
        return call(*arguments)

    def chunks_of(self, node: "HdfNode") -> Array:
        return direct.list_chunks(node.item)

    def ranges(self, wanted: Callable[[], Ranges], of_table: bool = False) -> AbstractContextManager[int]:
        return self.files.descriptor()

    def near_at_hand(self, wanted: Callable[[], Ranges], of_table: bool = False) -> AbstractContextManager[None]:
        return nullcontext()

    @contextmanager
    def streaming(self) -> Iterator[ReadAt]:
        with self.files.descriptor() as descriptor:
            yield partial(os.pread, descriptor)


class HdfNode(Node):
    def __init__(self, file: HdfFile, item: Any, path: str) -> None:
        self.file = file
        self.item = item
        self.path = path
        self.is_group = isinstance(item, h5py.Group)
        self._children: dict[str, HdfNode | None] = {}
        self._attributes: dict[str, Any] = {}
        if isinstance(item, h5py.Dataset):
            self.shape = item.shape or ()
            self.dtype = item.dtype
            plist = item.id.get_create_plist()
            if plist.get_layout() == h5py.h5d.VIRTUAL or plist.get_external_count():
                raise _outside(path, "a virtual or externally stored dataset")
        else:
            self.shape = ()
            self.dtype = np.dtype("V1")

    def attr(self, name: str) -> Any:
        if name not in self._attributes:
            self._attributes[name] = self.file.ask(self._read_attribute, name)
        return self._attributes[name]

    def _read_attribute(self, name: str) -> Any:
        if not h5py.h5a.exists(self.item.id, name.encode()):
            return None
        value = self.item.attrs[name]
        if isinstance(value, h5py.Empty):
            return None
        value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
        if isinstance(value, list):
            return [text(entry) if isinstance(entry, bytes) else entry for entry in value]
        return text(value) if isinstance(value, bytes) else value

    def names(self) -> list[str]:
        return self.file.ask(lambda: [name for name in self.item if isinstance(name, str)]) if self.is_group else []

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
        links = self.item.id.links
        raw = name.encode()
        path = f"{self.path.rstrip('/')}/{name}"
        if not self.file.ask(links.exists, raw):
            return None
        kind = self.file.ask(links.get_info, raw).type
        if kind == h5py.h5l.TYPE_HARD:
            return self.file.ask(lambda: HdfNode(self.file, self.item[name], path))
        if kind != h5py.h5l.TYPE_SOFT or depth > 16:
            raise _outside(path, "an external link")
        # Followed by hand, since a soft link's path may pass through an external one.
        target = text(self.file.ask(links.get_val, raw))
        with self.file.open() as root:
            return (root if target.startswith("/") else self).get(target, depth + 1)

    def referent(self, attribute: str) -> "HdfNode | None":
        target = self.attr(attribute)
        if not isinstance(target, h5py.Reference) or not target:
            return None
        item = self.file.ask(lambda: self.item.file[target])
        return self.file.ask(lambda: HdfNode(self.file, item, item.name))

    def values(self, start: int = 0, stop: int | None = None, field: str | None = None) -> pa.Array:
        if not self.shape:
            raise DataError(f"{self.path} is not a column of values")
        stop = self.shape[0] if stop is None else min(stop, self.shape[0])
        worth_it = stop - start >= (1 if self.file.remote else _MANY_STRINGS)
        if field is None and worth_it and (strings := self._strings(start, stop)) is not None:
            return strings
        view = self.item if field is None else self.item.fields(field)
        with self.file.near_at_hand(self.bytes_of(np.array([start]), np.array([stop])), of_table=True):
            return to_arrow(self.file.ask(view.__getitem__, slice(start, stop)))

    def bytes_of(self, starts: Array, stops: Array, columns: tuple[int, int] | None = None) -> Callable[[], Ranges]:
        """What gives the ranges of the file that h5py reads for some rows, and any range of columns."""

        def wanted() -> Ranges:
            listed = self.file.chunks_of(self)
            if columns is not None:
                listed = listed[(listed[:, 4] >= columns[0]) & (listed[:, 4] < columns[1])]
            return direct.listed_ranges(self.item, listed, starts, stops)

        return wanted

    def table(self, dtype: np.dtype[Any]) -> direct.ChunkTable | None:
        if not direct.understood(self.item, direct.filter_ids(self.item)):
            return None
        listed = self.file.chunks_of(self)
        if (table := direct.ChunkTable.of(self.item, dtype, listed)) is None:
            return None
        if self.file.files is None:
            # At a URL, comparing a chunk would cost requests, and only a user block gives cause.
            return table if not self.item.file.userblock_size or direct.counts_the_user_block() else None
        with self.file.files.descriptor() as descriptor:
            return table if direct.offsets_are_true(self.item, listed, descriptor) else None

    def _strings(self, start: int, stop: int) -> pa.Array | None:
        kind = h5py.check_string_dtype(self.dtype)
        if kind is None or kind.length is not None or len(self.shape) != 1:
            return None
        plist = h5py.h5i.get_file_id(self.item.id).get_create_plist()
        if plist.get_sizes() != (8, 8) or plist.get_userblock():
            return None
        table = self.table(direct.STRING_POINTER)
        rows = (np.array([start]), np.array([stop]))
        if table is None or (table.offsets < 0).any() or (2 in table.filters and not (table.masks & 1).all()):
            return None
        with self.file.ranges(partial(table.byte_ranges, *rows), of_table=True) as descriptor:
            pointers = table.read(descriptor, *rows, Meter())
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

    def part(self, index: tuple[slice, ...]) -> Array:
        return self.file.ask(self.item.__getitem__, index)

    def absent(self) -> AbsentChunks | None:
        if not self.shape or 0 in self.shape:
            return None
        dataset = self.item.id
        chunk = self.item.chunks or self.shape
        if self.item.chunks is None:
            count = int(dataset.get_storage_size() > 0)
        else:
            count = len(self.file.chunks_of(self)) if self.file.remote else dataset.get_num_chunks()
        if count >= math.prod(grid(self.shape, chunk)):
            return None
        marks = np.ones(grid(self.shape, chunk), np.bool_)
        if count and direct.lists_true_places(self.item):
            marks[tuple((self.file.chunks_of(self)[:, 3:] // chunk).T)] = False
        return AbsentChunks(marks, chunk, self.file.ask(lambda: self.item.fillvalue))

    def stored(self, field: str | None = None) -> Stored:
        if self.is_group or not self.shape:
            raise DataError(f"{self.path} is not an array")
        return HdfArray(self, field)


class HdfArray(Stored):
    def __init__(self, node: HdfNode, field: str | None) -> None:
        self._file = node.file
        self._path = node.path
        self._field = field
        dataset = node.item
        entry = node.dtype if field is None else node.dtype[field]
        self.shape = (*node.shape, *entry.shape)
        self.dtype = entry.base.newbyteorder("=")
        filters = direct.filter_ids(dataset)
        chunks = dataset.chunks
        self.fast = field is None and direct.plain_numbers(dataset) and direct.understood(dataset, filters)
        self.kernel_reads = self.fast and direct.kernel_reads(dataset, filters)
        self.storage = "+".join(direct.FILTER_NAMES.get(kind, f"filter {kind}") for kind in filters) or "plain"
        if chunks and (filters or chunks[1:] != node.shape[1:]):
            self.chunk = chunks[0]
            self.chunk_bytes = math.prod(chunks) * node.dtype.itemsize
            self.decode_bytes = 0 if self.fast and direct.inflates_in_steps(dataset, filters) else self.chunk_bytes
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
            view = node.item if self._field is None else node.item.fields(self._field)

            def get(index: Any) -> Array:
                part = self._file.ask(view.__getitem__, index)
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


def _outside(path: str, what: str) -> DataError:
    return DataError(f"{path} is {what}, which leads outside the file; save a self-contained copy")
