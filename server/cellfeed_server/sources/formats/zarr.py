"""AnnData and MuData in Zarr, v2 or v3, as their files were at opening. Imported only when a source is such a store."""

import asyncio
import math
import posixpath
import re
import threading
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import zarr
from zarr.abc.store import OffsetByteRequest, RangeByteRequest, Store, SuffixByteRequest
from zarr.core.buffer import default_buffer_prototype
from zarr.core.sync import sync

from cellfeed_proto import limits
from cellfeed_proto.errors import DataError, some
from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array
from cellfeed_server.config.options import SourceOptions
from cellfeed_server.sources.base import LocalFiles, Meter, Source, Stored, changed, read_by_slices
from cellfeed_server.sources.findings import Findings
from cellfeed_server.sources.formats.anndata.layout import is_anndata, read_anndata, said_log_base, stored_graphs
from cellfeed_server.sources.formats.anndata.mudata import is_mudata, read_mudata
from cellfeed_server.sources.formats.anndata.tree import AbsentChunks, Node, grid, to_arrow
from cellfeed_server.sources.storage.files import FileStatus, Folder, LocalFolder, sample_bytes, trusted_for

_GROUP_MARKS = {".zgroup", "zarr.json"}
_INDEX_ENTRY = 16  # Bytes for each chunk in a shard's index: its offset and size, with every bit set if it is absent.
_CHECKSUM = 4
_INDEXES_AT_ONCE = 64
_RELIST_UP_TO = 5_000  # A store of more files is listed again only when that is due.
_SAMPLED_FILES = 128
_SHARE = 16  # So that each sampled file gives 64 KiB at most.
_LITTER = re.compile(r"(^|/)(\.DS_Store|\._[^/]*|Thumbs\.db|desktop\.ini)$")  # What file browsers leave.
_METERED = re.compile(r"(mod/[^/]+/)?(X|raw/X|raw\.X|layers|obsm)/")


def zarr_children(folder: Folder, path: str) -> list[str]:
    """The names inside a group that may be groups or arrays, without listing the whole store."""
    names = folder.children(f"{path}/" if path else "")
    if not _GROUP_MARKS & set(names):
        return []
    return [name for name in names if name != "zarr.json" and not name.startswith((".", "c."))]


def open_zarr(folder: Folder, group: str, options: SourceOptions) -> Source:
    store = ZarrSnapshot(folder)
    root = _ZarrNode(store, zarr.open_group(store, mode="r", use_consolidated=False))
    top = root.get(group) if group else root
    if top is None:
        raise DataError(f"the store has no group {group!r}; give the store's own path to see what it holds")
    if not is_anndata(top):
        found = some(top.names()) or "nothing"
        raise DataError(f"it is a Zarr store but not AnnData: no group in it has obs and var (it holds {found})")
    findings = Findings()
    if is_mudata(top):
        return Source(
            "mudata zarr",
            version=store.version,
            check=store.check,
            meter=store.meter,
            findings=findings,
            files=store.local_files,
            **read_mudata(lambda: nullcontext(root), top, options, findings)._asdict(),
        )
    obs, layers, obsm = read_anndata(lambda: nullcontext(root), group, findings)
    source = Source("zarr", obs, layers, obsm, store.version, store.check, store.meter, findings)
    source.files = store.local_files
    source.said_log_base = said_log_base(top)
    source.graphs = stored_graphs(lambda: nullcontext(root), top)
    return source


class ZarrSnapshot(Store):
    """The files that were there at opening. Zarr reads a deleted chunk as zeros; this store raises."""

    supports_writes = supports_deletes = supports_partial_writes = False
    supports_listing = True

    def __init__(self, folder: Folder) -> None:
        super().__init__(read_only=True)
        self._folder = folder
        self.meter = Meter()
        self.files = self._list()
        self.version = digest(repr(sorted((key, (file.size, file.version)) for key, file in self.files.items())))
        self._latest = self.files
        self._stamp = _stamp(self.files)
        self._touched = False
        self._listing = threading.Lock()

    def __eq__(self, other: object) -> bool:
        return self is other

    def _list(self) -> dict[str, FileStatus]:
        began = time.monotonic()
        files = {key: status for key, status in self._folder.listing().items() if not _LITTER.search(key)}
        self._listing_due = time.monotonic() + trusted_for(time.monotonic() - began)
        return files

    @property
    def local_files(self) -> LocalFiles | None:
        return self if isinstance(self._folder, LocalFolder) else None

    def stamp(self) -> str:
        with self._listing:
            if self._touched:
                self._touched = False
                try:
                    self._relist()
                except BaseException:
                    self._touched = True
                    raise
            return self._stamp

    def changed_at(self) -> int:
        return max(file.changed_at for file in self._latest.values())

    def sample_bytes(self) -> str:
        keys = sorted(self.files)
        chosen = keys[:: -(-len(keys) // _SAMPLED_FILES)]
        samples = [sample_bytes(partial(self._unmetered, key), self.files[key].size, _SHARE) for key in chosen]
        return digest(*(f"{key} {self.files[key].written}" for key in keys), *samples)

    def check(self) -> None:
        if len(self.files) > _RELIST_UP_TO and time.monotonic() < self._listing_due:
            self._read(".zgroup" if ".zgroup" in self.files else "zarr.json", 0, 1)
        elif self.local_files is None:
            self._relist()
        else:
            with self._listing:
                self._relist()

    def _relist(self) -> None:
        try:
            now = self._list()
        except FileNotFoundError:
            raise changed("was deleted or moved") from None
        if any(key not in now or now[key].written != known.written for key, known in self.files.items()):
            self._listing_due = 0.0
            raise changed("was changed or replaced")
        if now != self._latest:
            self._latest = {key: now[key] for key in self.files}
            self._stamp = _stamp(self._latest)

    def _unmetered(self, key: str, start: int, stop: int) -> bytes:
        try:
            data, status = self._folder.read(key, start, stop)
        except FileNotFoundError:
            raise changed("was deleted, in whole or in part,") from None
        if status.written != self.files[key].written:
            raise changed("was changed or replaced")
        if status.stamp != self._latest[key].stamp:
            self._touched = True
        return data

    def _read(self, key: str, start: int, stop: int) -> bytes:
        data = self._unmetered(key, start, stop)
        if _METERED.match(key):
            self.meter.add(len(data))
        return data

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        if key not in self.files:
            return None
        start, stop = 0, self.files[key].size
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


def _stamp(files: dict[str, FileStatus]) -> str:
    return digest(repr(sorted((key, file.stamp) for key, file in files.items())))


class _ZarrNode(Node):
    drops_filled_chunks = True

    def __init__(self, store: ZarrSnapshot, item: Any) -> None:
        self._store = store
        self._item = item
        self.path = "/" + item.path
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

    def part(self, index: tuple[slice, ...]) -> Array:
        return np.asarray(self._item[index])

    def absent(self) -> AbsentChunks | None:
        if not self.shape or 0 in self.shape:
            return None
        item = self._item
        files = grid(self.shape, self._item.shards or self._item.chunks)
        if math.prod(files) > len(self._store.files) + limits.ABSENT_FILES:
            raise DataError(
                f"{self.path} lacks more than {limits.ABSENT_FILES:,} of its {math.prod(files):,} chunks; "
                "if it is not damaged, write it again with larger chunks"
            )
        if (chunks := math.prod(grid(self.shape, item.chunks))) > limits.ALWAYS_REASONABLE:
            size = sum(status.size for status in self._store.files.values())
            limits.within_reason(f"chunks in {self.path}", chunks, size, 1)
        keys = [f"{item.path}/{item.metadata.encode_chunk_key(place)}" for place in np.ndindex(files)]
        stored = np.array([key in self._store.files for key in keys])
        stored = self._inside_shards(keys, stored, files) if item.shards else stored.reshape(files)
        if stored.all():
            return None
        return AbsentChunks(~stored, item.chunks, 0 if item.fill_value is None else item.fill_value)

    def _inside_shards(self, keys: list[str], shard_is_stored: Array, files: tuple[int, ...]) -> Array:
        """Whether each chunk is stored."""
        inner = grid(self._item.shards, self._item.chunks)
        shards = np.flatnonzero(shard_is_stored)
        stored: Array = np.zeros((len(keys), math.prod(inner)), np.bool_)
        for start in range(0, len(shards), _INDEXES_AT_ONCE):
            some_shards = shards[start : start + _INDEXES_AT_ONCE]
            stored[some_shards] = sync(self._chunks_in([keys[i] for i in some_shards], stored.shape[1]))
        paired_axes = np.arange(2 * len(files)).reshape(2, -1).T.ravel()  # Each axis of shards, then that within one.
        stored = stored.reshape(*files, *inner).transpose(paired_axes).reshape(np.multiply(files, inner))
        return stored[tuple(map(slice, grid(self.shape, self._item.chunks)))]

    async def _chunks_in(self, shards: list[str], count: int) -> Array:
        """For each shard, whether each of its `count` chunks is stored."""
        codec = self._item.metadata.codecs[0].to_dict()["configuration"]
        size = count * _INDEX_ENTRY
        with_checksums = size + _CHECKSUM * (len(codec["index_codecs"]) - 1)
        where = RangeByteRequest(0, size) if codec["index_location"] == "start" else SuffixByteRequest(with_checksums)
        indexes = await asyncio.gather(*(self._store.get(key, default_buffer_prototype(), where) for key in shards))
        return np.array([np.frombuffer(index.to_bytes(), np.int64, 2 * count)[::2] != -1 for index in indexes])

    def stored(self, field: str | None = None) -> Stored:
        if not self.shape:
            raise DataError(f"{self.path} is not an array")
        return _ZarrArray(self._item, field)


class _ZarrArray(Stored):
    def __init__(self, item: Any, field: str | None) -> None:
        self._item = item
        self._field = field
        entry = item.dtype if field is None else item.dtype[field]
        self.shape = (*item.shape, *entry.shape)
        self.dtype = entry.base.newbyteorder("=") if entry.base.kind in "biuf" else entry.base
        self.chunk = max(1, item.chunks[0])
        self.chunk_bytes = self.decode_bytes = math.prod(item.chunks) * item.dtype.itemsize
        self.chunk_columns = item.chunks[1] if item.chunks[1:2] < item.shape[1:2] and field is None else 0
        self.storage = f"zarr v{item.metadata.zarr_format}" + (", sharded" if item.shards else "")

    def read(self, starts: Array, stops: Array) -> Array:
        def get(start: int, stop: int) -> Array:
            part = self._item[start:stop]
            return part if self._field is None else part[self._field]

        return read_by_slices(get, starts, stops, self.chunk)

    def box(self, start: int, stop: int, first: int, last: int) -> Array:
        return self._item[start:stop, first:last].astype(self.dtype, copy=False)
