"""What to say of a file that cannot be served."""

from typing import NamedTuple

HEAD_BYTES = 512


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
