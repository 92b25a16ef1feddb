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
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from heapq import nlargest
from typing import IO, Any, NamedTuple, cast

from cellfeed_proto.errors import DataError
from cellfeed_server.config.options import SourceSpec, is_url
from cellfeed_server.sources.discovery.counts import counts_passed_over
from cellfeed_server.sources.discovery.files import Unserved
from cellfeed_server.sources.discovery.samples import CellsOf, barcodes_in, is_named_raw, sample_of
from cellfeed_server.sources.discovery.vendors import passed_over
from cellfeed_server.sources.storage.opening import open_file

_PACKING = r"\.(gz|bz2|xz|zst)"
_READABLE = r"\.(h5ad|h5mu|h5|hdf5|loom|mtx|zarr)"
_COMPRESSED = re.compile(rf"({_READABLE}|\.parquet){_PACKING}$(?<!\.mtx\.gz)")
_ARCHIVE = re.compile(rf"\.(tar({_PACKING})?|tgz|7z|rar|zip)$(?<!\.zarr\.zip)")
_FROM_R = re.compile(rf"\.(rds|rda|rdata|robj|qs2?|h5seurat)({_PACKING})?$")
_TEXT = re.compile(r"\.(csv|tsv|txt)(\.(gz|bz2|xz))?$")
_TEXT_OF_COUNTS = re.compile(rf"(count|matrix|expr|dge|umi)[^/]*{_TEXT.pattern}")
_CELLS_IN_R = re.compile(rb"Seurat|SingleCellExperiment|SummarizedExperiment|dg[CRT]Matrix")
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
_R_BYTES = 4 << 20  # Unpacked. R writes an object's class after its contents, so a larger one is judged by size.
_LEAST_UNSEEN_R_BYTES = 50_000  # Packed, of an object that cannot be looked into.
_NEAREST_SOURCES = 8
_MOST_CELLS_OF_A_RUN = 100_000
_LEAST_TEXT_BYTES = 1 << 20  # A smaller table of counts in an archive is a summary, or of bulk samples.
_MOST_BYTES = 4 << 20
_HEADING_BYTES = 16 << 20
_MOST_LINES = 200  # In the order of the genome, the first genes are seldom expressed.
_MOST_NARROW_LINES = 3
_MOST_FIELDS = 1_000  # Of a line, that are looked at.
_FEWEST_FIELDS = 100
_FEWEST_BARCODES = 20  # A heading of barcodes shows that the columns are cells, so fewer will do.
_BARCODE = re.compile(rb"[ACGT]{12}")
_NUMBER = re.compile(rb"-?\d+(\.\d*)?([eE][-+]?\d+)?")
_AS_SPACES = bytes.maketrans(b',;"', b"   ")


class _Listing(NamedTuple):
    sizes: dict[str, int]  # By member.
    is_whole: bool


def may_be_unserved(path: str) -> bool:
    return _MAYBE.search(posixpath.basename(path).lower()) is not None


def unserved_among(
    paths: list[str], sources: list[str], served: list[str], cells_of: CellsOf, spec: SourceSpec
) -> Iterator[Unserved]:
    """`paths` are those of `may_be_unserved`; `sources` is all else that was found, `served` or passed over."""
    if not paths:
        return
    samples = {sample_of(source) for source in sources}
    stems = {posixpath.splitext(_unpacked(source))[0] for source in sources}
    unpacked = set(map(_unpacked, sources))
    auxiliary = _auxiliary([*map(_unpacked, paths), *sources])
    cells_of = lru_cache(_NEAREST_SOURCES)(cells_of)
    convert = "save it beside itself as an .h5ad of the same name"
    for path in paths:
        name = posixpath.basename(path).lower()
        plain = _unpacked(path)
        if _ARCHIVE.search(name):
            if _hides_cells(path, samples, sources):
                yield Unserved(path, "it is an archive, which cannot be read in place", "unpack it beside itself")
        elif plain in auxiliary:
            continue
        elif _COMPRESSED.search(name):
            if plain not in unpacked and not os.path.isfile(plain):
                yield Unserved(path, "it is compressed, and cannot be read in place", "unpack it beside itself")
        elif _FROM_R.search(name):
            if sample_of(path) not in samples and not _OTHER_THINGS.search(name) and _is_r_with_cells(path, spec):
                yield Unserved(path, "only R can read it", convert)
        elif posixpath.splitext(plain)[0] not in stems and _is_text_with_other_cells(path, served, cells_of):
            yield Unserved(path, "it is a matrix saved as text", convert)


def _auxiliary(paths: list[str]) -> dict[str, str]:
    return passed_over(paths, set()) | counts_passed_over(paths)[0]


def _unpacked(path: str) -> str:
    return re.sub(rf"{_PACKING}$", "", path, flags=re.IGNORECASE)


def _unpacking(path: str) -> IO[bytes]:
    with open(path, "rb") as file:
        unpacker = _UNPACKERS.get(file.read(2), open)
    return cast("IO[bytes]", unpacker(path, "rb"))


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
        texts = [member for member in likely if _TEXT_OF_COUNTS.search(member.lower())]
        found += [member for member in texts if sizes[member] > _LEAST_TEXT_BYTES]
    found += [member for member in likely if _ARCHIVE.search(member.lower())]
    found += [member for member in likely if _FROM_R.search(member.lower()) and sizes[member] >= _LEAST_UNSEEN_R_BYTES]
    auxiliary = _auxiliary(found)
    return [member for member in found if member not in auxiliary]


def _is_unpacked(archive: str, member: str, size: int | None, samples: set[str]) -> bool:
    """Into a folder of the archive's name, or straight into the archive's own folder."""
    own = _folder_for(archive)
    here = posixpath.join(posixpath.dirname(archive), member)
    places = [f"{own}/{member}", f"{own}/{member.partition('/')[2]}"] if "/" in member else [f"{own}/{member}"]
    if sample_of(member):
        places.append(here)
    elif os.path.isfile(here) and os.path.getsize(here) == size:  # Every sample's archive may have a matrix.mtx.
        return True
    return any(os.path.isfile(place) or sample_of(place) in samples for place in places)


def _is_r_with_cells(path: str, spec: SourceSpec) -> bool:
    """It names a class that holds cells, or is too large for a table of results."""
    if ".h5seurat" in posixpath.basename(path).lower():
        return True
    if os.path.isfile(path):
        with suppress(*_DAMAGE), _unpacking(path) as stream:
            head = stream.read(_R_BYTES)
            if head.startswith((b"X\n", b"A\n", b"B\n", b"RD")):  # R's own formats, which qs and zstd are not.
                return len(head) == _R_BYTES or _CELLS_IN_R.search(head) is not None
    with suppress(DataError, OSError):
        return open_file(path, spec).size >= _LEAST_UNSEEN_R_BYTES
    return True


def _is_text_with_other_cells(path: str, served: list[str], cells_of: CellsOf) -> bool:
    """A matrix whose cells a source has is that source's input, or more about its cells."""
    names = None
    if os.path.isfile(path):
        with suppress(*_DAMAGE), _unpacking(path) as stream:
            names = names_in_matrix(stream, _TEXT_OF_COUNTS.search(path.lower()) is not None)
    if names is None:
        return False
    axes = [barcodes_in(axis) for axis in names]
    for source in nlargest(_NEAREST_SOURCES, served, key=lambda source: len(posixpath.commonprefix([source, path]))):
        if (cells := cells_of(source)) is None:
            continue
        if len(cells.barcodes) > _MOST_CELLS_OF_A_RUN and is_named_raw(source, path):
            continue  # It has every barcode, and so those of any sample.
        share = 0 if is_named_raw(path, source) and sample_of(path) == sample_of(source) else 0.5
        if any(len(axis & cells.barcodes) > share * len(axis) for axis in axes):
            return False
    return True


def names_in_matrix(stream: IO[bytes], named_as_one: bool) -> tuple[list[str], list[str]] | None:
    """The names of its first columns and of its first rows. None if it is no matrix of cells."""
    while (line := stream.readline(_HEADING_BYTES)).startswith(b"#"):
        pass
    heading = _fields(line)
    has_barcodes = sum(1 for field in heading if _BARCODE.search(field)) >= _FEWEST_BARCODES
    rows = _wide_rows(stream, _FEWEST_BARCODES if has_barcodes else _FEWEST_FIELDS)
    if not _are_expression(Counter(field for row in rows for field in row[1:]), named_as_one):
        return None
    return [name.decode(errors="replace") for name in heading], [row[0].decode(errors="replace") for row in rows]


def _fields(line: bytes) -> list[bytes]:
    return line.translate(_AS_SPACES).split(maxsplit=_MOST_FIELDS)[:_MOST_FIELDS]


def _wide_rows(stream: IO[bytes], width: int) -> list[list[bytes]]:
    rows = []
    left = _MOST_BYTES
    for number in range(1, _MOST_LINES + 1):
        line = stream.readline(left)
        left -= len(line)
        if len(fields := _fields(line)) >= width:
            rows.append(fields)
        if not line or number - len(rows) >= _MOST_NARROW_LINES:
            break
    return rows


def _are_expression(fields: Counter[bytes], named_as_one: bool) -> bool:
    """Embeddings have negative values, scores have few zeros, and flags and probabilities end at 1."""
    values = Counter[float]()
    for field, times in fields.items():
        if _NUMBER.fullmatch(field):
            values[float(field)] += times
    if values.total() <= 0.9 * fields.total() or min(values) < 0:
        return False
    if max(values) <= 1 and not named_as_one:
        return False
    fewest_zeros = 0.1 if all(value.is_integer() for value in values) else 0.5
    return values[0] > fewest_zeros * values.total()
