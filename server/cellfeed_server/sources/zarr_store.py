"""AnnData in Zarr, v2 or v3."""

import asyncio
import posixpath
from collections.abc import AsyncIterator, Iterable
from contextlib import nullcontext
from typing import Any

import numpy as np
import pyarrow as pa
import zarr
from zarr.abc.store import OffsetByteRequest, RangeByteRequest, Store

from cellfeed_proto.errors import DataError
from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array
from cellfeed_server.sources.annotated import is_anndata, read_anndata
from cellfeed_server.sources.base import Meter, Source, Stored, changed, read_by_slices
from cellfeed_server.sources.folders import Folder
from cellfeed_server.sources.notes import Notes
from cellfeed_server.sources.tree import Node, to_arrow

_RELIST_UP_TO = 5_000


def open_zarr(folder: Folder) -> Source:
    store = _Snapshot(folder)
    root = _ZarrNode(store, zarr.open_group(store, mode="r", use_consolidated=False))
    if not is_anndata(root):
        raise DataError("it is a Zarr store but not AnnData; give the path of the group that holds obs and var")
    notes = Notes()
    obs, layers, obsm = read_anndata(lambda: nullcontext(root), notes)
    return Source("zarr", obs, layers, obsm, digest(repr(sorted(store.files.items()))), store.check, store.meter, notes)


class _Snapshot(Store):
    """The files that were there at opening. Zarr reads a deleted chunk as zeros; this store raises."""

    supports_writes = supports_deletes = supports_partial_writes = False
    supports_listing = True

    def __init__(self, folder: Folder) -> None:
        super().__init__(read_only=True)
        self._folder, self.files, self.meter = folder, folder.listing(), Meter()

    def __eq__(self, other: object) -> bool:
        return self is other

    def check(self) -> None:
        if len(self.files) > _RELIST_UP_TO:
            self._read(".zgroup" if ".zgroup" in self.files else "zarr.json", 0, 1)
            return
        try:
            now = self._folder.listing()
        except FileNotFoundError:
            raise changed("was deleted or moved") from None
        if any(now.get(key) != known for key, known in self.files.items()):
            raise changed("was changed or replaced")

    def _read(self, key: str, start: int, stop: int) -> bytes:
        try:
            data, version = self._folder.read(key, start, stop)
        except FileNotFoundError:
            raise changed("was deleted, in whole or in part,") from None
        if version != self.files[key][1]:
            raise changed("was changed or replaced")
        if key.startswith(("X/", "raw/X/", "raw.X/", "layers/", "obsm/")):
            self.meter.add(len(data))
        return data

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        if key not in self.files:
            return None
        start, stop = 0, self.files[key][0]
        if isinstance(byte_range, RangeByteRequest):
            start, stop = byte_range.start, min(stop, byte_range.end)
        elif isinstance(byte_range, OffsetByteRequest):
            start = byte_range.offset
        elif byte_range is not None:
            start = max(0, stop - byte_range.suffix)
        return prototype.buffer.from_bytes(await asyncio.to_thread(self._read, key, start, stop))

    async def get_partial_values(self, prototype: Any, key_ranges: Iterable[tuple[str, Any]]) -> list[Any]:
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    async def exists(self, key: str) -> bool:
        return key in self.files

    def children(self, prefix: str) -> list[str]:
        prefix = prefix.strip("/") + "/" if prefix.strip("/") else ""
        return sorted({key[len(prefix) :].split("/")[0] for key in self.files if key.startswith(prefix)})

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for name in self.children(prefix):
            yield name

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        for key in self.files:
            if key.startswith(prefix):
                yield key

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")

    async def _refuse(self, *arguments: Any, **keywords: Any) -> None:
        raise DataError("source data is only ever read")

    set = delete = set_partial_values = _refuse


class _ZarrNode(Node):
    def __init__(self, store: _Snapshot, item: Any) -> None:
        self._store, self._item, self.path = store, item, "/" + item.path
        self.is_group = isinstance(item, zarr.Group)
        self.shape, self.dtype = ((), np.dtype("V1")) if self.is_group else (item.shape, item.dtype)
        self._children: dict[str, _ZarrNode | None] = {}

    def attr(self, name: str) -> Any:
        return self._item.attrs.get(name)

    def names(self) -> list[str]:
        marks = (".zgroup", ".zarray", "zarr.json")
        return [
            name
            for name in (self._store.children(self.path) if self.is_group else [])
            if name and any(posixpath.join(self._item.path, name, mark) in self._store.files for mark in marks)
        ]

    def get(self, path: str) -> "_ZarrNode | None":
        path = path.strip("/")
        if path not in self._children:
            item = self._item.get(path) if self.is_group else None
            self._children[path] = None if item is None else _ZarrNode(self._store, item)
        return self._children[path]

    def referent(self, attribute: str) -> None:
        """Zarr has no references: anndata 0.7 gave the path of `__categories`, which the frame finds by itself."""

    def values(self, start: int = 0, stop: int | None = None, field: str | None = None) -> pa.Array:
        part = np.asarray(self._item[start:stop])
        return to_arrow(part if field is None else part[field])

    def stored(self, field: str | None = None) -> Stored:
        if not self.shape:
            raise DataError(f"{self.path} is not an array")
        return _ZarrArray(self._item, field)


class _ZarrArray(Stored):
    def __init__(self, item: Any, field: str | None) -> None:
        self._item, self._field = item, field
        entry = item.dtype if field is None else item.dtype[field]
        self.shape = (*item.shape, *entry.shape)
        self.dtype = entry.base.newbyteorder("=") if entry.base.kind in "biuf" else entry.base
        self.chunk = max(1, item.chunks[0])
        self.storage = f"zarr v{item.metadata.zarr_format}" + (", sharded" if item.shards else "")

    def read(self, starts: Array, stops: Array) -> Array:
        def get(start: int, stop: int) -> Array:
            part = self._item[start:stop]
            return part if self._field is None else part[self._field]

        return read_by_slices(get, starts, stops, self.chunk)
