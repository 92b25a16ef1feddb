"""AnnData in Zarr, v2 or v3."""

import posixpath
from contextlib import nullcontext
from typing import Any

import numpy as np
import pyarrow as pa
import zarr

from cellfeed_proto.errors import DataError
from cellfeed_proto.native import Array
from cellfeed_server.sources.annotated import is_anndata, read_anndata
from cellfeed_server.sources.base import Source, Stored, read_by_slices
from cellfeed_server.sources.folders import Folder
from cellfeed_server.sources.notes import Notes
from cellfeed_server.sources.tree import Node, to_arrow
from cellfeed_server.sources.zarr_snapshot import ZarrSnapshot


def open_zarr(folder: Folder) -> Source:
    store = ZarrSnapshot(folder)
    root = _ZarrNode(store, zarr.open_group(store, mode="r", use_consolidated=False))
    if not is_anndata(root):
        raise DataError("it is a Zarr store but not AnnData; give the path of the group that holds obs and var")
    notes = Notes()
    obs, layers, obsm = read_anndata(lambda: nullcontext(root), notes)
    return Source("zarr", obs, layers, obsm, store.version, store.check, store.meter, notes, files=store.local_files)


class _ZarrNode(Node):
    def __init__(self, store: ZarrSnapshot, item: Any) -> None:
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
