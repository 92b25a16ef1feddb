"""From what a user typed to open sources. Formats are recognised by content."""

import fnmatch
import glob
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from cellfeed_proto.errors import DataError, guess
from cellfeed_proto.findings import Finding
from cellfeed_proto.results import MANIFEST
from cellfeed_server.config.options import SourceOptions, SourceSpec, is_listable, is_s3, is_url, split_root
from cellfeed_server.naming import naming
from cellfeed_server.sources.base import Source
from cellfeed_server.sources.discovery.counts import counts_passed_over, layers_passed_over, pools_passed_over
from cellfeed_server.sources.discovery.files import (
    HEAD_BYTES,
    NOT_CELLS,
    PARQUET_SUFFIXES,
    NotesOfVersion,
    Unserved,
    file_and_group,
    is_parquet,
    opening_remote,
    parquet_source,
    parquet_without_cells,
    unrecognised,
)
from cellfeed_server.sources.discovery.samples import Cells, barcodes_in, twins_passed_over
from cellfeed_server.sources.discovery.unserved import may_be_unserved, unserved_among
from cellfeed_server.sources.discovery.vendors import (
    markets_of_other_genomes,
    markets_passed_over,
    matrix_if_web_folder,
    passed_over,
)
from cellfeed_server.sources.findings import Findings
from cellfeed_server.sources.formats.anndata.tree import only_anndata, split_at_file
from cellfeed_server.sources.formats.hdf5.file import LocalHdfFile, is_hdf5
from cellfeed_server.sources.formats.hdf5.formats import open_hdf5
from cellfeed_server.sources.formats.matrix_market.beside import files_beside
from cellfeed_server.sources.formats.matrix_market.names import MARKET_SUFFIXES, is_matrix_market
from cellfeed_server.sources.storage.files import Folder, PinnedFile
from cellfeed_server.sources.storage.opening import open_file, open_folder
from cellfeed_server.sources.storage.ranged import RangedFile
from cellfeed_server.startup import use_pandas

# In a folder, a file named like this is a source even if it is damaged, so that the damage is reported.
_SUFFIXES = (".h5ad", ".h5", ".hdf5", ".zarr.zip", ".loom", ".h5mu", *MARKET_SUFFIXES, *PARQUET_SUFFIXES)
_LISTED = 20


class Contents(NamedTuple):
    """Of a folder or glob."""

    sources: list[str]
    passed: dict[str, str]  # What has no cells, or none of its own; each with the reason.
    unserved: list[Unserved]


def expand(
    spec: SourceSpec, findings: Findings | None = None, unserved: list[Unserved] | None = None
) -> list[SourceSpec]:
    """The sources that a path stands for: itself, or the sorted contents of a folder or glob.

    What a vendor writes beside its filtered matrix is passed over, and `findings` is told. Files with cells that
    cannot be served are added to `unserved`.
    """
    path = spec.path if is_url(spec.path) else os.path.expanduser(spec.path.removeprefix("file://"))
    with naming(spec.path):
        if "://" in path and not is_url(path):
            raise DataError("only local paths, s3://, gs://, hf://, https:// and http:// are read; copy or mount it")
        matches = _matches(path, spec)
        found = [inner for match in matches for inner in _contents(match, spec, set(), match == path)]
        contents = Contents(found, {}, []) if found == [path] else _sorted_out(found, set(matches), spec)
        if not contents.sources:
            raise DataError(_why_no_source(contents, found, path))
        if spec.id is not None and (count := len(contents.sources)) > 1:
            raise DataError(f"it holds {count:,} sources, and the id {spec.id!r} can name only one; leave it out")
    if contents.passed and findings is not None:
        cause = f"{spec.path}: passed over {_listed(contents.passed, path)}"
        findings.add(Finding("left_out", cause, "to serve such a matrix, name its file"))
    if unserved is not None:
        unserved += contents.unserved
    return [spec.model_copy(update={"path": inner}) for inner in contents.sources]


def _sorted_out(found: list[str], matched: set[str], spec: SourceSpec) -> Contents:
    doubtful = {path for path in found if not path.lower().endswith(_SUFFIXES) and _is_unreadable_file(path)}
    readable = [path for path in found if path not in doubtful]
    cells_of = partial(_cells_of, spec)
    passed = passed_over(readable, matched) | markets_passed_over(readable, matched)
    sources = [path for path in readable if path not in passed]
    unserved: list[Unserved] = []

    def leave_out(reasons: dict[str, str], choices: list[Unserved]) -> None:
        undecided = [file for file in choices if file.path not in passed]
        passed.update(reasons | passed)
        unserved.extend(undecided)
        gone = {*reasons, *(file.path for file in undecided)}
        sources[:] = [path for path in sources if path not in gone]

    layers, unlayered = layers_passed_over(readable, spec)
    # A matrix also gives way to one that is itself passed over, as the raw one of an unwanted bin does.
    counts, alike = counts_passed_over([path for path in readable if path not in layers], cells_of)
    leave_out(counts | layers, [])
    leave_out({}, unlayered)
    leave_out({}, [file for file in alike if file.path in sources])
    tables, unnamed = parquet_without_cells(sources, spec)
    other_genomes, unchosen = markets_of_other_genomes(sources, spec)
    sources[:] = [path for path in sources if path not in tables and path not in other_genomes]
    leave_out({}, unnamed + unchosen)
    leave_out(*twins_passed_over(sources, cells_of))
    leave_out(*pools_passed_over(sources, cells_of))
    with_cells = [path for path in readable if path not in tables]
    unserved += unserved_among(sorted(doubtful), with_cells, sources, cells_of, spec)
    return Contents(sources, passed, unserved)


def _is_unreadable_file(path: str) -> bool:
    """People also call an H5AD with compressed arrays `.h5ad.gz`."""
    if not may_be_unserved(path) or os.path.isdir(path):
        return False
    return path.lower().endswith(".h5seurat") or not _is_local_hdf5(path)


def _is_local_hdf5(path: str) -> bool:
    return os.path.isfile(path) and os.access(path, os.R_OK) and is_hdf5(path)


def _cells_of(spec: SourceSpec, path: str) -> Cells | None:
    try:
        with naming(path), opening(spec.model_copy(update={"path": path})) as source:
            names = list(map(str, source.obs.read(None, 0, source.obs.length).array.to_pylist()))
            entries = source.layers["X"].matrix.stored if "X" in source.layers else None
            return Cells(barcodes_in(names), entries / len(names) if entries and names else None)
    except DataError:
        return None


def _why_no_source(contents: Contents, found: list[str], top: str) -> str:
    if contents.unserved:
        first, *others = contents.unserved
        more = f" (and {len(others):,} more)" if others else ""
        return f"{_inside(first.path, top)}{more}: {first.cause}; {first.remedy}"
    tables = {path: NOT_CELLS for path in found if path.lower().endswith(PARQUET_SUFFIXES)}
    if reasons := tables | contents.passed:
        return f"no source of cells is there, only {_listed(reasons, top)}; check the path"
    return "no H5AD, HDF5, Zarr, SOMA, TileDB, Parquet or Matrix Market source is there; check the path"


def lacks_its_tables(spec: SourceSpec) -> bool:
    """Whether it is Matrix Market or Parquet, and a table that it needs is not there."""
    try:
        if is_matrix_market(spec.path):
            files_beside(spec.path if is_url(spec.path) else os.path.abspath(spec.path), spec, open_file)
        elif spec.path.lower().endswith(PARQUET_SUFFIXES) and spec.gene_table is None:
            from cellfeed_server.sources.formats.parquet.genes import find_gene_table

            find_gene_table(spec, open_file)
    except (DataError, OSError):
        return True
    return False


def _inside(path: str, top: str) -> str:
    return path.removeprefix(top.rstrip("/") + "/")


def _listed(reasons: dict[str, str], top: str) -> str:
    by_reason: dict[str, list[str]] = {}
    for path, reason in reasons.items():
        by_reason.setdefault(reason, []).append(_inside(path, top))
    parts = []
    for reason, paths in by_reason.items():
        more = f" and {len(paths) - _LISTED:,} more" if len(paths) > _LISTED else ""
        parts.append(f"{', '.join(paths[:_LISTED])}{more} ({reason})")
    return "; ".join(parts)


def _matches(path: str, spec: SourceSpec) -> list[str]:
    if is_listable(path) and glob.has_magic(path):
        return _bucket_matches(path, spec)
    if is_url(path):
        if "*" in path:
            raise DataError("a web server cannot be listed, so a glob matches nothing; list the URLs in a manifest")
        return [path if is_listable(path) else matrix_if_web_folder(path, spec)]
    if os.path.exists(path) or split_at_file(path)[1]:
        return [path]
    if glob.has_magic(path):
        return sorted(glob.glob(path, recursive=True))
    parent, name = os.path.split(path)
    beside = os.listdir(parent or ".") if os.path.isdir(parent or ".") else []
    raise DataError(f"no such file or folder; {guess(name, beside) or 'check the path'}")


def _bucket_matches(pattern: str, options: SourceOptions) -> list[str]:
    """They match as local globs do: in any part of the path, and with `**` for any depth."""
    bucket, key = split_root(pattern)
    return sorted(set(_under(bucket, key.split("/"), options)))


def _under(folder: str, parts: list[str], options: SourceOptions) -> Iterator[str]:
    if not parts:
        yield folder
        return
    part, *rest = parts
    if rest and not glob.has_magic(part):
        yield from _under(f"{folder}/{part}", rest, options)
        return
    folders, files = open_folder(folder, options).entries()
    files = list(filter(_may_hold_cells, files))
    if part == "**":
        yield from _under(folder, rest, options)
    for name in fnmatch.filter(folders if rest or part == "**" else folders + files, part):
        if part.startswith(".") or not name.startswith("."):
            yield from _under(f"{folder}/{name}", parts if part == "**" and rest else rest, options)


def _may_hold_cells(path: str) -> bool:
    return path.lower().endswith(_SUFFIXES) or may_be_unserved(path)


def _contents(path: str, spec: SourceSpec, seen: set[str], named: bool) -> Iterator[str]:
    has_file_name = path.lower().endswith(_SUFFIXES) if named else _may_hold_cells(path)
    if is_url(path) and (not is_listable(path) or has_file_name):
        yield path  # With no listing, which a reader of a public bucket may be refused.
        return
    if not is_url(path) and not os.path.isdir(path):
        if named or has_file_name or _is_local_hdf5(path):
            yield path
        return
    folder = open_folder(path, spec)
    # At a URL, each name that may be a folder's costs a listing.
    folders, files = folder.entries() if is_url(path) else (folder.children(), [])
    if _store_kind(folder, {*folders, *files}):
        yield path.rstrip("/")
    elif MANIFEST in (*folders, *files):
        if named:
            raise DataError("it holds results of predict; give it as obs_file, beside the data that they are of")
    elif (real := path if is_url(path) else os.path.realpath(path)) not in seen:
        if {"census_data", "census_info"} <= set(folders):
            organisms = sorted(f"census_data/{name}" for name in folder.children("census_data") if name[0].isalpha())
            raise DataError(f"it is the root of a Census; add one organism to the path: {', '.join(organisms)}")
        if named and not folders + files and is_url(path) and split_root(path)[1] and not path.endswith("/"):
            yield path  # It may be a file of any name.
        for name in sorted({*folders, *filter(_may_hold_cells, files)}):
            if not name.startswith("."):
                yield from _contents(f"{path.rstrip('/')}/{name}", spec, seen | {real}, False)


def _store_kind(folder: Folder, names: set[str] | None = None) -> str | None:
    names = set(folder.children()) if names is None else names
    if names & {".zgroup", "zarr.json", ".zarray"}:
        return "zarr"
    if names & {"__schema", "__array_schema.tdb"}:
        return "tiledb"
    if names & {"__group", "__tiledb_group.tdb"} and "ms" in names:
        return "soma"
    if names & {"gene_annotation", "cell_metadata"} or ("assays" in names and "__group" in folder.children("assays")):
        return "cellarr"
    return None


@contextmanager
def opening(spec: SourceSpec, notes: NotesOfVersion | None = None) -> Iterator[Source]:
    """The source at a path. Small reads are cheap inside the block, and the source outlives it."""
    if is_parquet(spec.path):
        yield parquet_source(spec)
        return
    if is_matrix_market(spec.path):
        from cellfeed_server.sources.formats.matrix_market.source import open_matrix_market

        yield open_matrix_market(spec)
        return
    if is_url(spec.path) and (found := _remote_file(spec)) is not None:
        with opening_remote(*found, spec, notes) as source:
            yield source
        return
    path, group = (spec.path, "") if is_url(spec.path) else split_at_file(spec.path)
    if not is_url(path) and not os.path.isdir(path):
        if not os.path.isfile(path):
            raise DataError("it is not a regular file, or is a broken link; check the path")
        if is_hdf5(path):
            file = LocalHdfFile(path)
            with file.open():
                yield open_hdf5(file, group, spec)
            return
        if not zipfile.is_zipfile(path):
            with open(path, "rb") as stream:
                raise DataError(unrecognised(stream.read(HEAD_BYTES)))
    folder = open_folder(path, spec)
    kind = _store_kind(folder)
    uri = path if is_url(path) else os.path.abspath(path)
    # Each backend is imported only when a source needs it.
    if kind == "zarr":
        from cellfeed_server.sources.formats.zarr import open_zarr, zarr_children

        group = only_anndata(path, group, lambda inner: zarr_children(folder, inner))
        if group and not os.path.isfile(path):
            # Opened as a store of its own, so that the images beside a table are neither listed nor watched.
            folder = open_folder(f"{path.rstrip('/')}/{group}", spec)
            group = ""
        archive = PinnedFile(path) if os.path.isfile(path) else None
        source = open_zarr(folder, group, spec)
        source.files = archive or source.files
        yield source
    elif os.path.isfile(path):
        raise DataError("it is a zip archive that holds no Zarr store; unpack it")
    elif kind is None:
        raise DataError("it is a folder that holds no Zarr, SOMA or TileDB store; check the path")
    elif is_url(path) and not is_s3(path):
        raise DataError("SOMA and TileDB stores are read from a disk or S3; copy it, or mount the bucket")
    elif kind == "soma":
        from cellfeed_server.sources.formats.tiledb.tiled import try_in_a_helper

        try_in_a_helper(kind, uri, spec)
        from cellfeed_server.sources.formats.tiledb.soma import open_soma

        use_pandas()
        yield open_soma(uri, spec)
    else:
        from cellfeed_server.sources.formats.tiledb.arrays import open_array, open_cellarr

        use_pandas()
        yield open_array(uri, spec) if kind == "tiledb" else open_cellarr(uri, folder, spec)


def _remote_file(spec: SourceSpec) -> tuple[RangedFile, str] | None:
    """None for a store in a bucket. One that is named like a file is tried as a file first, which takes no listing."""

    def is_store() -> bool:
        return is_listable(spec.path) and _store_kind(open_folder(spec.path, spec)) is not None

    if not spec.path.lower().endswith(_SUFFIXES) and is_store():
        return None
    try:
        return file_and_group(spec)
    except FileNotFoundError:
        if is_store():
            return None
        raise
