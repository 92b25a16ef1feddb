"""An HDF5 file as a tree. No descriptor stays open between reads, so a dataset may have any number of files."""

import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import h5py
import hdf5plugin  # noqa: F401  (registers the filters that h5py lacks)
import numpy as np
import pyarrow as pa

from cellfeed_proto.errors import DataError, one_line
from cellfeed_proto.native import Array
from cellfeed_server.sources.anndata.tree import Gap, Node, gaps_of, text, to_arrow
from cellfeed_server.sources.base import InFile, Meter, Stored, Tile, read_by_slices
from cellfeed_server.sources.hdf5 import direct, heap
from cellfeed_server.sources.storage.files import PinnedFile

_MANY_STRINGS = 2_000


def is_hdf5(path: str) -> bool:
    with open(path, "rb") as file:
        size, offset = os.fstat(file.fileno()).st_size, 0
        while offset < size:
            if os.pread(file.fileno(), 8, offset) == b"\x89HDF\r\n\x1a\n":
                return True
            offset = max(512, offset * 2)
    return False


class HdfFile(PinnedFile):
    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.meter = Meter()
        self._lock = threading.RLock()
        self._root: HdfNode | None = None

    def __getstate__(self) -> tuple[str, Any, Meter]:
        return self.path, self.status, self.meter

    def __setstate__(self, state: tuple[str, Any, Meter]) -> None:
        self.path, self.status, self.meter = state
        self._lock, self._root = threading.RLock(), None

    @contextmanager
    def open(self) -> Iterator["HdfNode"]:
        """The root, for one thread at a time. Nested blocks share one handle."""
        with self._lock:
            if self._root is not None:
                yield self._root
                return
            with self.unchanged():
                try:
                    handle = h5py.File(self.path, "r", locking=False)
                except OSError as error:
                    cause = "is truncated" if "truncated" in str(error) else "is not a readable HDF5 file"
                    raise DataError(f"it {cause} ({one_line(error)}); copy or write it again") from None
                self._root = HdfNode(self, handle["/"], "/")
                try:
                    yield self._root
                finally:
                    self._root = None
                    handle.close()


class HdfNode(Node):
    def __init__(self, file: HdfFile, item: Any, path: str) -> None:
        self.file, self.item, self.path = file, item, path
        self.is_group = isinstance(item, h5py.Group)
        self._children: dict[str, HdfNode | None] = {}
        self._attributes: dict[str, Any] = {}
        if isinstance(item, h5py.Dataset):
            self.shape, self.dtype = item.shape or (), item.dtype
            plist = item.id.get_create_plist()
            if plist.get_layout() == h5py.h5d.VIRTUAL or plist.get_external_count():
                raise _outside(path, "a virtual or externally stored dataset")
        else:
            self.shape, self.dtype = (), np.dtype("V1")

    def attr(self, name: str) -> Any:
        if name not in self._attributes:
            self._attributes[name] = (
                self._read_attribute(name) if h5py.h5a.exists(self.item.id, name.encode()) else None
            )
        return self._attributes[name]

    def _read_attribute(self, name: str) -> Any:
        value = self.item.attrs[name]
        if isinstance(value, h5py.Empty):
            return None
        value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
        if isinstance(value, list):
            return [text(entry) if isinstance(entry, bytes) else entry for entry in value]
        return text(value) if isinstance(value, bytes) else value

    def names(self) -> list[str]:
        return [name for name in self.item if isinstance(name, str)] if self.is_group else []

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
        links, raw, path = self.item.id.links, name.encode(), f"{self.path.rstrip('/')}/{name}"
        if not links.exists(raw):
            return None
        kind = links.get_info(raw).type
        if kind == h5py.h5l.TYPE_HARD:
            return HdfNode(self.file, self.item[name], path)
        if kind != h5py.h5l.TYPE_SOFT or depth > 16:
            raise _outside(path, "an external link")
        # Followed by hand, since a soft link's path may pass through an external one.
        target = text(links.get_val(raw))
        with self.file.open() as root:
            return (root if target.startswith("/") else self).get(target, depth + 1)

    def referent(self, attribute: str) -> "HdfNode | None":
        target = self.attr(attribute)
        if not isinstance(target, h5py.Reference) or not target:
            return None
        item = self.item.file[target]
        return HdfNode(self.file, item, item.name)

    def values(self, start: int = 0, stop: int | None = None, field: str | None = None) -> pa.Array:
        if not self.shape:
            raise DataError(f"{self.path} is not a column of values")
        stop = self.shape[0] if stop is None else min(stop, self.shape[0])
        if field is None and stop - start >= _MANY_STRINGS and (strings := self._strings(start, stop)) is not None:
            return strings
        return to_arrow((self.item if field is None else self.item.fields(field))[start:stop])

    def _strings(self, start: int, stop: int) -> pa.Array | None:
        kind = h5py.check_string_dtype(self.dtype)
        if kind is None or kind.length is not None or len(self.shape) != 1:
            return None
        plist = h5py.h5i.get_file_id(self.item.id).get_create_plist()
        if plist.get_sizes() != (8, 8) or plist.get_userblock():
            return None
        with self.file.descriptor() as descriptor:
            table = direct.ChunkTable.of(self.item, heap.POINTER, descriptor)
            if table is None or (table.offsets < 0).any() or (2 in table.filters and not (table.masks & 1).all()):
                return None
            return heap.read_strings(descriptor, table.read(descriptor, np.array([start]), np.array([stop]), Meter()))

    def gaps(self) -> list[Gap]:
        if len(self.shape) != 1 or not self.shape[0]:
            return []
        length, dataset = self.shape[0], self.item.id
        if self.item.chunks is None:
            return [] if dataset.get_storage_size() else [Gap(0, length, 0)]
        chunk = self.item.chunks[0]
        count = dataset.get_num_chunks()
        if count * chunk >= length:
            return []
        written: list[int] = []
        if hasattr(dataset, "chunk_iter"):
            dataset.chunk_iter(lambda info: written.append(info.chunk_offset[0]))
        else:
            written = [dataset.get_chunk_info(number).chunk_offset[0] for number in range(count)]
        return gaps_of(np.isin(np.arange(0, length, chunk), written), chunk, length)

    def stored(self, field: str | None = None) -> Stored:
        if self.is_group or not self.shape:
            raise DataError(f"{self.path} is not an array")
        return HdfArray(self, field)


class HdfArray(Stored):
    def __init__(self, node: HdfNode, field: str | None) -> None:
        self._file, self._path, self._field = node.file, node.path, field
        dataset, entry = node.item, node.dtype if field is None else node.dtype[field]
        self.shape, self.dtype = (*node.shape, *entry.shape), entry.base.newbyteorder("=")
        filters, chunks = direct.filter_ids(dataset), dataset.chunks
        self.fast = field is None and direct.plain_numbers(dataset) and direct.understood(dataset, filters)
        self.kernel_reads = self.fast and direct.kernel_reads(dataset, filters)
        self.storage = "+".join(direct.FILTER_NAMES.get(kind, f"filter {kind}") for kind in filters) or "plain"
        if chunks and (filters or chunks[1:] != node.shape[1:]):
            self.chunk, self.chunk_bytes = chunks[0], math.prod(chunks) * node.dtype.itemsize
            self.decode_bytes = 0 if self.fast and direct.inflates_in_steps(dataset, filters) else self.chunk_bytes
            self.chunk_columns = chunks[1] if chunks[1:2] < node.shape[1:2] and field is None else 0

    @cached_property
    def _table(self) -> direct.ChunkTable | None:
        with self._file.open() as root, self._file.descriptor() as descriptor:
            dataset = _dataset(root, self._path)
            return direct.ChunkTable.of(dataset, dataset.dtype, descriptor)

    def in_file(self) -> InFile | None:
        if self._table is None or not self._table.regular:
            return None
        return InFile(self._table.layout(), self._file.descriptor, self._file.meter)

    def read(self, starts: Array, stops: Array) -> Array:
        if self.fast and self._table is not None:
            with self._file.descriptor() as descriptor:
                return self._table.read(descriptor, starts, stops, self._file.meter)
        with self._file.open() as root:
            dataset = _dataset(root, self._path)
            view = dataset if self._field is None else dataset.fields(self._field)

            def get(start: int, stop: int) -> Array:
                part = view[start:stop]
                self._file.meter.add(part.nbytes)
                return part

            return read_by_slices(get, starts, stops, self.chunk)

    def box(self, start: int, stop: int, first: int, last: int) -> Array:
        if self.fast and self._table is not None:
            table = self._table.columns(first, last)
            with self._file.descriptor() as descriptor:
                return table.read(descriptor, np.array([start]), np.array([stop]), self._file.meter)
        with self._file.open() as root:
            part = _dataset(root, self._path)[start:stop, first:last]
        self._file.meter.add(part.nbytes)
        return part.astype(self.dtype, copy=False)

    def tiles(self, start: int, stop: int) -> Iterator[Tile]:
        if self.decode_bytes < self.chunk_bytes and self._table is not None and self._table.regular:
            with self._file.descriptor() as descriptor:
                yield from self._table.tiles(descriptor, start, stop, self._file.meter)
        else:
            yield from super().tiles(start, stop)


def _dataset(root: HdfNode, path: str) -> Any:
    node = root[path]
    assert isinstance(node, HdfNode)
    return node.item


def _outside(path: str, what: str) -> DataError:
    return DataError(f"{path} is {what}, which leads outside the file; save a self-contained copy")
