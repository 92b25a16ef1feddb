"""A Zarr store's files as they were at opening."""

import asyncio
import re
import threading
import time
from collections.abc import AsyncIterator, Iterable
from functools import partial
from typing import Any

from zarr.abc.store import OffsetByteRequest, RangeByteRequest, Store

from cellfeed_proto.errors import DataError
from cellfeed_proto.keyed import digest
from cellfeed_server.sources.base import LocalFiles, Meter, changed
from cellfeed_server.sources.storage.files import FileStatus, sample_bytes, trusted_for
from cellfeed_server.sources.storage.folders import Folder, LocalFolder

_RELIST_UP_TO = 5_000  # A store of more files is listed again only when that is due.
_SAMPLED_FILES = 128
_SHARE = 16  # So that each sampled file gives 64 KiB at most.

_METERED = re.compile(r"(mod/[^/]+/)?(X|raw/X|raw\.X|layers|obsm)/")


class ZarrSnapshot(Store):
    """The files that were there at opening. Zarr reads a deleted chunk as zeros; this store raises."""

    supports_writes = supports_deletes = supports_partial_writes = False
    supports_listing = True

    def __init__(self, folder: Folder) -> None:
        super().__init__(read_only=True)
        self._folder, self.meter = folder, Meter()
        self.files = self._list()
        self.version = digest(repr(sorted((key, (file.size, file.version)) for key, file in self.files.items())))
        self._latest, self._stamp, self._touched = self.files, _stamp(self.files), False
        self._listing = threading.Lock()

    def __eq__(self, other: object) -> bool:
        return self is other

    def _list(self) -> dict[str, FileStatus]:
        began = time.monotonic()
        files = self._folder.listing()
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
