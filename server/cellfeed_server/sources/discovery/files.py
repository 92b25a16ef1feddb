"""What a single file is, at a path or a URL, and what to say of one that cannot be served."""

import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from itertools import compress
from typing import NamedTuple

import pyarrow as pa

from cellfeed_proto.errors import DataError
from cellfeed_server.config.options import SourceSpec, is_url
from cellfeed_server.sources.base import Source
from cellfeed_server.sources.formats.hdf5.file import has_signature, is_hdf5
from cellfeed_server.sources.formats.hdf5.formats import open_hdf5
from cellfeed_server.sources.formats.hdf5.remote_file import RemoteHdfFile
from cellfeed_server.sources.storage.opening import open_file
from cellfeed_server.sources.storage.ranged import DiskNotes, RangedFile

HEAD_BYTES = 512
PARQUET_SUFFIXES = (".parquet",)
NOT_CELLS = "Parquet with no known lists of genes and values, which gene_column and value_column can name"
_FOOTERS_AT_ONCE = 16
NotesOfVersion = Callable[[str], DiskNotes]
_NAME_INSIDE = re.compile(r"\.(mtx(\.gz)?|parquet)/", re.IGNORECASE)  # As in Zenodo's NAME/content.
_INSIDE_A_FILE = re.compile(r"(\w+://[^/]+/.*\.(?:h5ad|h5mu|h5|hdf5))/(.+)", re.IGNORECASE)


class Unserved(NamedTuple):
    """A file of a folder or glob, whose cells would be lost."""

    path: str
    cause: str  # It reads on from the path.
    remedy: str


def unrecognised(head: bytes) -> str:
    if not head:
        return "the file is empty, not HDF5; copy or write it again"
    if head.startswith(b"\x1f\x8b") or head[257:262] == b"ustar":
        return "it is a compressed archive, which cannot be read in place; unpack it"
    if head.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, not an HDF5 file; fetch the data with git lfs pull"
    if head.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        return "it is a web page, not an HDF5 file; use the link that downloads the file itself"
    return (
        "it is not an HDF5 file (H5AD, 10x, loom or a table), a .parquet or .mtx file, "
        "or a Zarr, SOMA or TileDB store; check the path"
    )


def is_parquet(path: str) -> bool:
    """One that is named so counts even if it is damaged, so that the damage is reported."""
    named = path.lower().endswith(PARQUET_SUFFIXES)
    if is_url(path) or not os.path.isfile(path):
        return named and is_url(path)
    with open(path, "rb") as file:
        return file.read(4) == b"PAR1" or (named and not is_hdf5(path))


def parquet_without_cells(found: list[str], spec: SourceSpec) -> tuple[set[str], list[Unserved]]:
    """The Parquet files that are no sources; and those of them that seem to hold cells under other headings."""
    paths = [path for path in found if path.lower().endswith(PARQUET_SUFFIXES)]
    if not paths:
        return set(), []
    from cellfeed_server.sources.formats.parquet.source import cell_files

    tables = set(paths).difference(cell_files(paths, spec))
    cause = "its lists of genes and values have unknown names"
    remedy = "name them with the options gene_column and value_column"
    doubtful = sorted(path for path in tables if "/metadata/" not in path)
    with ThreadPoolExecutor(_FOOTERS_AT_ONCE) as pool:
        verdicts = list(pool.map(partial(_has_paired_lists, spec), doubtful))
    return tables, [Unserved(path, cause, remedy) for path in compress(doubtful, verdicts)]


def _has_paired_lists(spec: SourceSpec, path: str) -> bool:
    """A list of tokens and one of numbers, with as many entries in all. A table of embeddings has no tokens."""
    from cellfeed_server.sources.formats.parquet.file import RowGroups, is_list, is_text, plain_type

    file = RowGroups(open_file(path, spec))
    tokens = dict[str, int]()
    values = dict[str, int]()
    for field in (field for field in file.schema() if is_list(field.type)):
        kind = plain_type(field.type.value_type)
        if pa.types.is_integer(kind) or is_text(kind):
            tokens[field.name] = sum(chunk.num_values for chunk in file.chunks(field.name))
        if pa.types.is_integer(kind) or pa.types.is_floating(kind):
            values[field.name] = sum(chunk.num_values for chunk in file.chunks(field.name))
    return any(one != other and tokens[one] == values[other] for one in tokens for other in values)


def parquet_source(spec: SourceSpec) -> Source:
    from cellfeed_server.sources.formats.parquet.source import open_parquet

    return open_parquet(open_file(spec.path, spec), spec)


def file_and_group(spec: SourceSpec) -> tuple[RangedFile, str]:
    """The URL may go on into the file, as `atlas.h5mu/mod/rna` does. FileNotFoundError if no file is there."""
    if inside := _INSIDE_A_FILE.fullmatch(spec.path):
        with suppress(DataError):  # A folder may have such a name.
            if _is_hdf5(file := open_file(inside[1], spec)):
                return file, inside[2].strip("/")
    return open_file(spec.path, spec), ""


def _is_hdf5(file: RangedFile) -> bool:
    return has_signature(lambda size, offset: file.read(offset, offset + size), file.size)


@contextmanager
def opening_remote(file: RangedFile, group: str, spec: SourceSpec, notes: NotesOfVersion | None) -> Iterator[Source]:
    if not _is_hdf5(file):
        head = file.read(0, HEAD_BYTES)
        if _NAME_INSIDE.search(file.path):
            raise DataError("its format is known by the end of its URL; give one that ends in the file's own name")
        if head.startswith(b"PK"):
            raise DataError("it is a zip archive, which is not read by URL; download it")
        raise DataError(unrecognised(head))
    hdf = RemoteHdfFile(file, notes(file.version) if notes else DiskNotes())
    with hdf.first_open():
        source = open_hdf5(hdf, group, spec)
        source.stamps = {file.path: file.stamp}
        yield source
