"""Finds the files that opening a source would read, and tells their present state without opening it."""

import os
import posixpath
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from cellfeed_server.config.options import SourceSpec, in_bucket, is_url, split_root
from cellfeed_server.sources.base import LocalFiles, changed
from cellfeed_server.sources.discovery.files import PARQUET_SUFFIXES
from cellfeed_server.sources.formats.matrix_market.names import is_matrix_market
from cellfeed_server.sources.storage.buckets import BucketFolder
from cellfeed_server.sources.storage.opening import open_file
from cellfeed_server.sources.storage.ranged import RangedFile

_LISTED_A_SOURCE = 20  # A listing ends after so many objects for each source, as a bucket may hold much else.
Found = TypeVar("Found")


class Stamped(NamedTuple):
    """A file in one state. `file` is None if a listing told of it."""

    path: str
    stamp: str
    spec: SourceSpec
    file: RangedFile | None = None

    def check(self) -> None:
        if self.file is not None:
            return self.file.check()
        try:
            now = open_file(self.path, self.spec).stamp
        except FileNotFoundError:
            raise changed("was deleted or moved") from None
        if now != self.stamp:
            raise changed("was changed or replaced")


class SourceFiles(NamedTuple):
    """As they are now. The source's own file comes first."""

    watched: list[Stamped]
    gene_table: Stamped | None = None  # It is read whole at the opening, and may change from then on.

    @property
    def every(self) -> list[Stamped]:
        return self.watched if self.gene_table is None else [*self.watched, self.gene_table]

    def check(self) -> None:
        for file in self.watched:
            file.check()

    def local(self) -> LocalFiles | None:
        """What `Source.files` would be."""
        files = [one.file for one in self.watched if one.file is not None and one.file.files is not None]
        if len(files) <= 1:
            return files[0].files if files else None
        from cellfeed_server.sources.formats.matrix_market.source import SeveralFiles

        return SeveralFiles(*files)


class Stamps:
    """For one opening of one dataset, whose sources share listings and gene tables. Any thread may ask."""

    def __init__(self, specs: list[SourceSpec]) -> None:
        self._paths: dict[tuple[Any, ...], list[str]] = {}
        for spec in specs:
            if in_bucket(spec.path):
                self._paths.setdefault(_access(spec.path, spec), []).append(spec.path)
        self._shared: dict[tuple[Any, ...], Any] = {}
        self._locks: dict[tuple[Any, ...], threading.Lock] = {}

    def of(self, spec: SourceSpec) -> SourceFiles:
        own = self._stamped(spec.path, spec)
        if is_matrix_market(spec.path):
            from cellfeed_server.sources.formats.matrix_market.beside import files_beside

            return SourceFiles([own, *files_beside(own.path, spec, self._stamped).every])
        if spec.path.lower().endswith(PARQUET_SUFFIXES):
            from cellfeed_server.sources.formats.parquet.genes import find_gene_table

            key = posixpath.dirname(own.path), spec.gene_table, spec.secrets, _settings(spec)
            return SourceFiles([own], self._once(key, lambda: find_gene_table(spec, self._stamped)))
        return SourceFiles([own])

    def _stamped(self, path: str, spec: SourceSpec) -> Stamped:
        if in_bucket(path) and (key := _access(path, spec)) in self._paths:
            if stamp := self._once(key, lambda: _listing(self._paths[key], spec)).get(path):
                return Stamped(path, stamp, spec)
        elif not is_url(path) and not os.path.isfile(path):
            raise FileNotFoundError(path)
        file = open_file(path, spec)
        return Stamped(file.path, file.stamp, spec, file)

    def _once(self, key: tuple[Any, ...], find: Callable[[], Found]) -> Found:
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._shared:
                self._shared[key] = find()
            found: Found = self._shared[key]
            return found


def _settings(spec: SourceSpec) -> tuple[Any, ...]:
    return spec.s3_endpoint, spec.s3_region, spec.s3_anonymous, spec.requester_pays


def _access(url: str, spec: SourceSpec) -> tuple[Any, ...]:
    return split_root(url)[0], _settings(spec)


def _listing(urls: list[str], spec: SourceSpec) -> dict[str, str]:
    """Stamps by URL, under the folder that holds all these."""
    scheme, _, _ = urls[0].partition("://")
    folder = f"{scheme}://" + posixpath.commonpath([posixpath.dirname(url.partition("://")[2]) for url in urls])
    stamps = BucketFolder(folder, spec).stamps(_LISTED_A_SOURCE * len(urls))
    return {f"{folder}/{key}": stamp for key, stamp in stamps.items()}
