"""Files in a folder that hold cells which cannot be read in place: archives, R's objects and matrices saved as text.

Passing over one would lose its cells, unless a source beside it has them.
"""

import bz2
import gzip
import lzma
import os
import posixpath
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from cellfeed_server.config.urls import is_url
from cellfeed_server.sources.discovery.samples import sample_of
from cellfeed_server.sources.discovery.unrecognised import Unserved
from cellfeed_server.sources.discovery.vendors import passed_over

_PACKING = r"\.(gz|bz2|xz|zst)"
_READABLE = r"\.(h5ad|h5mu|h5|hdf5|loom|mtx|zarr)"
_COMPRESSED = re.compile(rf"({_READABLE}|\.parquet){_PACKING}$(?<!\.mtx\.gz)")
_ARCHIVE = re.compile(rf"\.(tar({_PACKING})?|tgz|7z|rar|zip)$(?<!\.zarr\.zip)")
_FROM_R = re.compile(rf"\.(rds|rda|rdata|robj|qs2?|h5seurat)({_PACKING})?$")
_TEXT = re.compile(r"(count|matrix|expr|dge|umi)[^/]*\.(csv|tsv|txt)(\.gz)?$")
_MAYBE = re.compile("|".join(kind.pattern for kind in (_COMPRESSED, _ARCHIVE, _FROM_R, _TEXT)))
_PICTURE_OR_READS = re.compile(r"\.(tiff?|btf|png|jpe?g|svs|ndpi|pdf|fastq|fq)(\.gz)?$")
_MATRIX = re.compile(rf"(?<!model)(?<!weights){_READABLE}({_PACKING}|\.zip)?$")
_STORE = re.compile(r"(.*?)(?:^|/)(\.zgroup|zarr\.json|__schema|__group|__array_schema\.tdb|__tiledb_group\.tdb)(/|$)")
# The last word in the name of a file that holds something else.
_OTHER_THINGS = re.compile(
    r"(?<![a-z])(?<!with.)(analysis|spatial|aux_outputs|images?|pictures?|photos?|figures?|figs?|plots?|reports?|logs?"
    r"|docs?|notes?|code|src|scripts?|notebooks?|fastqs?|bams?|multiqc|fastqc|markers?|degs?|meta(data)?|annotations?"
    r"|labels?|palettes?|colou?rs?|positions|genes|gene_?sets?|pathways|barcodes|clusters|umap|embeddings?)"
    r"(\.[a-z0-9]+)+$"
)
_DAMAGE = (OSError, EOFError, ValueError, tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)
_UNPACKERS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"BZ": bz2.open, b"\xfd7": lzma.open}
_UNPACKED_BYTES = 16 << 20  # Of a compressed tar, to see what it holds.
_MOST_MEMBERS = 10_000
_LINE_BYTES = 1 << 20
_FEWEST_FIELDS = 100
_LEAST_TEXT_BYTES = 1 << 20  # A smaller table of counts in an archive is a summary, or of bulk samples.


class _Listing(NamedTuple):
    sizes: dict[str, int]  # By member.
    is_whole: bool


def may_be_unserved(path: str) -> bool:
    return _MAYBE.search(posixpath.basename(path).lower()) is not None


def unserved_among(paths: list[str], sources: list[str]) -> Iterator[Unserved]:
    """`paths` are those of `may_be_unserved`; `sources` is all else that was found, served or passed over."""
    if not paths:
        return
    samples = {sample_of(source) for source in sources}
    plain = {path: re.sub(rf"{_PACKING}$", "", path) for path in paths}
    auxiliary = passed_over([*plain.values(), *sources], set())
    for path in paths:
        name = posixpath.basename(path).lower()
        if _ARCHIVE.search(name):
            if _hides_cells(path, samples, sources):
                yield Unserved(path, "it is an archive, which cannot be read in place", "unpack it beside itself")
        elif plain[path] in auxiliary or sample_of(path) in samples:
            continue
        elif _COMPRESSED.search(name):
            yield Unserved(path, "it is compressed, and cannot be read in place", "unpack it beside itself")
        elif _FROM_R.search(name):
            if not _OTHER_THINGS.search(name):
                yield Unserved(path, "only R can read it", "save it beside itself as an .h5ad of the same name")
        elif _is_text_matrix(path):
            yield Unserved(path, "it is a matrix saved as text", "save it beside itself as an .h5ad of the same name")


def _hides_cells(archive: str, samples: set[str], sources: list[str]) -> bool:
    """By what it lists; or by its name, where that cannot be seen."""
    listing = _listing(archive)
    if members := _with_cells(listing.sizes):
        return not all(_is_unpacked(archive, member, listing.sizes.get(member), samples) for member in members)
    if listing.is_whole or _OTHER_THINGS.search(archive.lower()) or sample_of(archive) in samples:
        return False
    seen = [member.lower() for member, size in listing.sizes.items() if size]
    if seen and all(map(_PICTURE_OR_READS.search, seen)):
        return False
    folder = _folder_for(archive)
    return not any(source.startswith(f"{folder}/") for source in sources)


def _folder_for(archive: str) -> str:
    match = _ARCHIVE.search(archive.lower())
    assert match is not None
    return archive[: match.start()]


def _listing(archive: str) -> _Listing:
    sizes: dict[str, int] = {}
    if is_url(archive):
        return _Listing(sizes, False)
    with suppress(*_DAMAGE):
        if archive.lower().endswith(".zip"):
            with zipfile.ZipFile(archive) as zipped:
                return _Listing({member.filename: member.file_size for member in zipped.infolist()}, True)
        with open(archive, "rb") as file:
            unpacker = _UNPACKERS.get(file.read(2))
        with (unpacker or open)(archive, "rb") as stream, tarfile.open(fileobj=stream, mode="r:") as tar:
            for member in tar:
                sizes[posixpath.normpath(member.name)] = member.size
                if len(sizes) > _MOST_MEMBERS or (unpacker and member.offset_data + member.size > _UNPACKED_BYTES):
                    return _Listing(sizes, False)
        return _Listing(sizes, True)
    return _Listing(sizes, False)


def _with_cells(sizes: dict[str, int]) -> list[str]:
    """The members that hold cells. A store is given by its top folder."""
    stores = {match[1] for member in sizes if (match := _STORE.match(member))}
    found = [min(stores, key=len)] if stores else []
    files = [member for member in sizes if not posixpath.basename(member).startswith(".")]
    found += [member for member in files if _MATRIX.search(member.lower())]
    likely = [member for member in files if not _OTHER_THINGS.search(member.lower())]
    if not found:  # Beside a matrix, such tables are about its cells.
        found += [member for member in likely if member.lower().endswith(".parquet")]
        found += [member for member in likely if _TEXT.search(member.lower()) and sizes[member] > _LEAST_TEXT_BYTES]
    found += [member for member in likely if _ARCHIVE.search(member.lower()) or _FROM_R.search(member.lower())]
    auxiliary = passed_over(found, set())
    return [member for member in found if member not in auxiliary]


def _is_unpacked(archive: str, member: str, size: int | None, samples: set[str]) -> bool:
    """Into a folder of the archive's name, or straight into the archive's own folder."""
    own, here = _folder_for(archive), posixpath.join(posixpath.dirname(archive), member)
    places = [f"{own}/{member}", f"{own}/{member.partition('/')[2]}"] if "/" in member else [f"{own}/{member}"]
    if sample_of(member):
        places.append(here)
    elif os.path.isfile(here) and os.path.getsize(here) == size:  # Every sample's archive may have a matrix.mtx.
        return True
    return any(os.path.isfile(place) or sample_of(place) in samples for place in places)


def _is_text_matrix(path: str) -> bool:
    """Its second line is a long row of numbers, most of them zero."""
    if is_url(path):
        return False
    with suppress(*_DAMAGE), (gzip.open if path.lower().endswith(".gz") else open)(path, "rb") as stream:
        stream.readline(16 * _LINE_BYTES)
        fields = re.split(rb"[,;\s]", stream.readline(_LINE_BYTES).strip())
        return len(fields) >= _FEWEST_FIELDS and 2 * (fields.count(b"0") + fields.count(b"0.0")) > len(fields)
    return False
