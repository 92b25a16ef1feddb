"""From what a user typed to open sources. Formats are recognised by content."""

import glob
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager

from cellfeed_proto.errors import DataError, nearest
from cellfeed_proto.findings import Finding
from cellfeed_server.config.options import SourceSpec
from cellfeed_server.config.urls import in_bucket, is_s3, is_url
from cellfeed_server.naming import naming
from cellfeed_server.sources.anndata.groups import only_anndata, split_at_file
from cellfeed_server.sources.base import Source
from cellfeed_server.sources.discovery.bucket_globs import bucket_matches
from cellfeed_server.sources.discovery.market_folders import markets_passed_over, matrix_if_web_folder
from cellfeed_server.sources.discovery.newer import NEWER_SUFFIXES, older_or_newer
from cellfeed_server.sources.discovery.parquet_files import is_parquet, parquet_source
from cellfeed_server.sources.discovery.unrecognised import HEAD_BYTES, unrecognised
from cellfeed_server.sources.discovery.urls import NotesOfVersion, file_and_group, opening_remote
from cellfeed_server.sources.discovery.vendors import passed_over
from cellfeed_server.sources.findings import Findings
from cellfeed_server.sources.hdf5.file import HdfFile, is_hdf5
from cellfeed_server.sources.hdf5.formats import open_hdf5
from cellfeed_server.sources.matrix_market.names import is_matrix_market
from cellfeed_server.sources.storage.files import PinnedFile
from cellfeed_server.sources.storage.folders import Folder, open_folder
from cellfeed_server.sources.storage.opening import RangedFile
from cellfeed_server.startup import use_pandas

# In a folder, a file named like this is a source even if it is damaged, so that the damage is reported.
_SUFFIXES = (".h5ad", ".h5", ".hdf5", ".zarr.zip", *NEWER_SUFFIXES)
_LISTED = 20


def expand(spec: SourceSpec, findings: Findings | None = None) -> list[SourceSpec]:
    """The sources that a path stands for: itself, or the sorted contents of a folder or glob.

    What a vendor writes beside its filtered matrix is passed over, and `findings` is told.
    """
    path = spec.path if is_url(spec.path) else os.path.expanduser(spec.path.removeprefix("file://"))
    with naming(spec.path):
        if "://" in path and not is_url(path):
            raise DataError("only local paths, s3://, gs://, https:// and http:// are read; copy or mount it")
        matches = _matches(path, spec)
        found = [inner for match in matches for inner in _contents(match, spec, set(), match == path)]
        if found != [path]:
            passed = passed_over(found, set(matches)) | markets_passed_over(found, set(matches))
            found, newer = older_or_newer([inner for inner in found if inner not in passed], spec)
            passed |= newer
            if passed and not found:
                raise DataError(f"no source of cells is there, only {_listed(passed, path)}; check the path")
            if passed and findings is not None:
                cause = f"{spec.path}: passed over {_listed(passed, path)}"
                findings.add(Finding("left_out", cause, "to serve such a matrix, name its file"))
        if not found:
            raise DataError(
                "no H5AD, HDF5, Zarr, SOMA, TileDB, Parquet or Matrix Market source is there; check the path"
            )
        if spec.id is not None and len(found) > 1:
            raise DataError(f"it holds {len(found):,} sources, and the id {spec.id!r} can name only one; leave it out")
    return [spec.model_copy(update={"path": inner}) for inner in found]


def _listed(reasons: dict[str, str], top: str) -> str:
    by_reason: dict[str, list[str]] = {}
    for path, reason in reasons.items():
        by_reason.setdefault(reason, []).append(path.removeprefix(top.rstrip("/") + "/"))
    parts = []
    for reason, paths in by_reason.items():
        more = f" and {len(paths) - _LISTED:,} more" if len(paths) > _LISTED else ""
        parts.append(f"{', '.join(paths[:_LISTED])}{more} ({reason})")
    return "; ".join(parts)


def _matches(path: str, spec: SourceSpec) -> list[str]:
    if in_bucket(path) and glob.has_magic(path):
        return bucket_matches(path, spec)
    if is_url(path):
        if "*" in path:
            raise DataError("a web server cannot be listed, so a glob matches nothing; list the URLs in a manifest")
        return [path if in_bucket(path) else matrix_if_web_folder(path, spec)]
    if os.path.exists(path) or split_at_file(path)[1]:
        return [path]
    if glob.has_magic(path):
        return sorted(glob.glob(path, recursive=True))
    parent, name = os.path.split(path)
    hint = nearest(name, os.listdir(parent or ".")) if os.path.isdir(parent or ".") else ""
    raise DataError(f"no such file or folder; {hint if hint.startswith('did') else 'check the path'}")


def _contents(path: str, spec: SourceSpec, seen: set[str], named: bool) -> Iterator[str]:
    if is_url(path) and (not in_bucket(path) or path.lower().endswith(_SUFFIXES)):
        yield path  # With no listing, which a reader of a public bucket may be refused.
        return
    if not is_url(path) and not os.path.isdir(path):
        readable = os.path.isfile(path) and os.access(path, os.R_OK)
        if named or path.lower().endswith(_SUFFIXES) or (readable and is_hdf5(path)):
            yield path
        return
    folder = open_folder(path, spec)
    if _store_kind(folder):
        yield path.rstrip("/")
    elif (real := path if is_url(path) else os.path.realpath(path)) not in seen:
        if {"census_data", "census_info"} <= set(folder.children()):
            organisms = sorted(f"census_data/{name}" for name in folder.children("census_data") if name[0].isalpha())
            raise DataError(f"it is the root of a Census; add one organism to the path: {', '.join(organisms)}")
        names = sorted(folder.children())
        if named and not names and is_url(path) and path.count("/") > 2 and not path.endswith("/"):
            yield path  # It may be a file of any name.
        for name in names:
            if not name.startswith("."):
                yield from _contents(f"{path.rstrip('/')}/{name}", spec, seen | {real}, False)


def _store_kind(folder: Folder) -> str | None:
    names = set(folder.children())
    if names & {".zgroup", "zarr.json", ".zarray"}:
        return "zarr"
    if names & {"__schema", "__array_schema.tdb"}:
        return "tiledb"
    if names & {"__group", "__tiledb_group.tdb"} and "ms" in names:
        return "soma"
    if "gene_annotation" in names or "cell_metadata" in names or "__group" in folder.children("assays"):
        return "cellarr"
    return None


@contextmanager
def opening(spec: SourceSpec, findings: NotesOfVersion | None = None) -> Iterator[Source]:
    """The source at a path. Small reads are cheap inside the block, and the source outlives it."""
    if is_parquet(spec.path):
        yield parquet_source(spec)
        return
    if is_matrix_market(spec.path):
        from cellfeed_server.sources.matrix_market.source import open_matrix_market

        yield open_matrix_market(spec)
        return
    if is_url(spec.path) and (found := _remote_file(spec)) is not None:
        with opening_remote(*found, spec, findings) as source:
            yield source
        return
    path, group = (spec.path, "") if is_url(spec.path) else split_at_file(spec.path)
    if not is_url(path) and not os.path.isdir(path):
        if not os.path.isfile(path):
            raise DataError("it is not a regular file, or is a broken link; check the path")
        if is_hdf5(path):
            file = HdfFile(path)
            with file.open():
                yield open_hdf5(file, group, spec)
            return
        if not zipfile.is_zipfile(path):
            with open(path, "rb") as stream:
                raise DataError(unrecognised(stream.read(HEAD_BYTES)))
    folder = open_folder(path, spec)
    kind, uri = _store_kind(folder), path if is_url(path) else os.path.abspath(path)
    # Each backend is imported only when a source needs it.
    if kind == "zarr":
        from cellfeed_server.sources.zarr.store import open_zarr, zarr_children

        group = only_anndata(path, group, lambda inner: zarr_children(folder, inner))
        if group and not os.path.isfile(path):
            # Opened as a store of its own, so that the images beside a table are neither listed nor watched.
            folder, group = open_folder(f"{path.rstrip('/')}/{group}", spec), ""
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
        from cellfeed_server.sources.tiledb.soma import open_soma

        use_pandas()
        yield open_soma(uri, spec)
    else:
        from cellfeed_server.sources.tiledb.arrays import open_array, open_cellarr

        use_pandas()
        yield open_array(uri, spec) if kind == "tiledb" else open_cellarr(uri, folder, spec)


def _remote_file(spec: SourceSpec) -> tuple[RangedFile, str] | None:
    """None for a store in a bucket. One that is named like a file is tried as a file first, which takes no listing."""

    def is_store() -> bool:
        return in_bucket(spec.path) and _store_kind(open_folder(spec.path, spec)) is not None

    if not spec.path.lower().endswith(_SUFFIXES) and is_store():
        return None
    try:
        return file_and_group(spec)
    except FileNotFoundError:
        if is_store():
            return None
        raise
