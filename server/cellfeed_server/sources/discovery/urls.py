"""The single file that a URL names."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from cellfeed_proto.errors import DataError
from cellfeed_server.config.options import SourceSpec
from cellfeed_server.sources.base import Source
from cellfeed_server.sources.discovery.unrecognised import HEAD_BYTES, unrecognised
from cellfeed_server.sources.formats.hdf5.file import has_signature
from cellfeed_server.sources.formats.hdf5.formats import open_hdf5
from cellfeed_server.sources.formats.hdf5.remote_file import RemoteHdfFile
from cellfeed_server.sources.storage.blocks import DiskNotes
from cellfeed_server.sources.storage.opening import open_file
from cellfeed_server.sources.storage.ranged import RangedFile

NotesOfVersion = Callable[[str], DiskNotes]
_INSIDE_A_FILE = re.compile(r"(\w+://[^/]+/.*\.(?:h5ad|h5mu|h5|hdf5))/(.+)", re.IGNORECASE)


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
        if head.startswith(b"PK"):
            raise DataError("it is a zip archive, which is not read by URL; download it")
        raise DataError(unrecognised(head))
    hdf = RemoteHdfFile(file, notes(file.version) if notes else DiskNotes())
    with hdf.first_open():
        source = open_hdf5(hdf, group, spec)
        source.files, source.remote, source.stamps = None, True, {file.path: file.stamp}
        yield source
