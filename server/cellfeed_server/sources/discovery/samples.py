"""One sample's cells in several formats, such as `lung.loom` beside `lung.h5ad`. They are served once.

Names only say which files may be such twins. The cells' own names decide.
"""

import posixpath
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import NamedTuple

from cellfeed_server.config.options import is_url
from cellfeed_server.sources.discovery.files import PARQUET_SUFFIXES, Unserved
from cellfeed_server.sources.formats.matrix_market.names import MARKET_SUFFIXES


class Cells(NamedTuple):
    barcodes: set[str]  # From `barcodes_in`.
    depth: float | None  # Entries in the average row, if that is known without reading them.


CellsOf = Callable[[str], Cells | None]  # Of the source at a path; None if it does not open.

# A twin gives way to any format that is not listed here, and to those listed before its own.
_GIVING_WAY = ((".h5mu",), MARKET_SUFFIXES, PARQUET_SUFFIXES, (".loom",))
_ENDING = re.compile(
    r"(\.(h5ad|h5mu|h5|hdf5|h5seurat|loom|zarr|mtx|parquet|rds|rda|rdata|robj|qs2?|csv|tsv|txt"
    r"|gz|bz2|xz|zst|zip|tar|tgz|7z|rar))+$"
)
_INNER_FOLDER = re.compile(r"/velocyto/[^/]+$|(?<=_matrices)(_mex)?/[^/]+/[^/]+$")
_SEPARATORS = re.compile(r"[._\- ]+")
# What pipelines put after a sample's name.
_GENERIC = {
    *("", "outs", "raw", "filtered", "unfiltered", "feature", "gene", "bc", "matrix", "matrices", "mex", "h5"),
    *("count", "counts", "adata", "anndata", "seurat", "sce"),
}
_BARCODE = re.compile(r"[ACGT]{12,}")
_NUMBERED = re.compile(r"[A-Za-z]*[._\- ]?\d+")
_RAW = re.compile(r"(?<![a-z])(raw(?![._-]?count)|unfiltered)(?![a-z])")
_EMPTY_DEPTH = 0.1  # A matrix whose rows have less than this share of a cell's entries is mostly of empty droplets.
_SAMPLES_AT_ONCE = 16


def sample_of(path: str) -> str:
    """The path without its format and the words that any sample's file may have: `a/outs/raw_matrix.h5` gives `a`."""
    plain = _ENDING.sub("", _INNER_FOLDER.sub("", path.lower())).removesuffix("cells_x_genes")
    while True:
        folder, slash, name = plain.rpartition("/")
        words = _SEPARATORS.split(name)
        while words and words[-1] in _GENERIC:
            words.pop()
        if words or not slash:
            return folder + slash + "_".join(words)
        plain = folder


def twins_passed_over(paths: list[str], cells_of: CellsOf) -> tuple[dict[str, str], list[Unserved]]:
    """The paths whose cells another has in another format, with the reason; and those of which it has only a few."""
    ranks = {path: _rank(path) for path in paths}
    if len(set(ranks.values())) < 2:
        return {}, []
    samples: dict[str, list[str]] = {}
    for path in sorted(paths, key=ranks.__getitem__):
        samples.setdefault(sample_of(path), []).append(path)
    mixed = [files for files in samples.values() if ranks[files[0]] < ranks[files[-1]]]
    with ThreadPoolExecutor(_SAMPLES_AT_ONCE if is_url(paths[0]) else 1) as pool:
        verdicts = list(pool.map(partial(_twins_in_sample, cells_of), mixed))
    twins = [path for found, _ in verdicts for path in found]
    unserved = [file for _, found in verdicts for file in found]
    return dict.fromkeys(twins, "the same cells in another format"), unserved


def barcodes_in(names: list[str]) -> set[str]:
    """What tells these cells from another sample's, which names such as `7` and `cell_7` do not.

    velocyto writes AAAC-1 as sample:AAACx.
    """
    barcodes = {match[0] if (match := _BARCODE.search(name)) else name for name in names}
    return {barcode for barcode in barcodes if not _NUMBERED.fullmatch(barcode)}


def is_named_raw(path: str, beside: str) -> bool:
    """By the part of the path below the folder that it shares with another."""
    shared = posixpath.commonprefix([path, beside]).rpartition("/")[0]
    return _RAW.search(path.removeprefix(shared).lower()) is not None


def _rank(path: str) -> int:
    lower = path.lower()
    return next((rank for rank, suffixes in enumerate(_GIVING_WAY, 1) if lower.endswith(suffixes)), 0)


def _twins_in_sample(cells_of: CellsOf, paths: list[str]) -> tuple[list[str], list[Unserved]]:
    """`paths` are one sample's, the best first. A file that does not open is taken at its name."""
    cells_of = cache(cells_of)
    kept = [path for path in paths if _rank(path) == _rank(paths[0])]
    twins = []
    unserved = []
    for other in paths[len(kept) :]:
        if (theirs := cells_of(other)) is None:
            twins.append(other)
            continue
        shared = {path: ours.barcodes & theirs.barcodes for path in kept if (ours := cells_of(path)) is not None}
        best = max(kept, key=lambda path: len(shared.get(path, ())))
        count = len(shared.get(best, ()))
        if (ours := cells_of(best)) is None or 2 * count <= min(len(ours.barcodes), len(theirs.barcodes)):
            continue
        if 2 * count >= len(theirs.barcodes) or is_named_raw(other, best) or _is_mostly_empty(theirs, ours):
            twins.append(other)
        else:
            cause = f"{best} has only {count:,} of its {len(theirs.barcodes):,} cells"
            unserved.append(Unserved(other, cause, "name the one that you want in place of their folder"))
    return twins, unserved


def _is_mostly_empty(droplets: Cells, cells: Cells) -> bool:
    return droplets.depth is not None and cells.depth is not None and droplets.depth < _EMPTY_DEPTH * cells.depth
