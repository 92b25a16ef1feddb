"""One sample's cells in several formats, such as `lung.loom` beside `lung.h5ad`. They are served once.

Names only say which files may be such twins. The cells' own names decide.
"""

import re
from collections.abc import Callable

from cellfeed_server.sources.discovery.parquet_files import PARQUET_SUFFIXES
from cellfeed_server.sources.matrix_market.names import MARKET_SUFFIXES

CellNames = Callable[[str], list[str] | None]  # Of the source at a path; None if it does not open.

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
_COMPARED_PAIRS = 8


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


def twins_passed_over(paths: list[str], cell_names: CellNames) -> dict[str, str]:
    """The paths whose cells another of them has in another format, each with the reason."""
    ranks = {path: _rank(path) for path in paths}
    if len(set(ranks.values())) < 2:
        return {}
    samples: dict[str, list[str]] = {}
    for path in sorted(paths, key=ranks.__getitem__):
        samples.setdefault(sample_of(path), []).append(path)
    pairs: dict[tuple[int, int], list[tuple[str, str]]] = {}
    for best, *others in samples.values():
        for other in others:
            if ranks[other] > ranks[best]:
                pairs.setdefault((ranks[best], ranks[other]), []).append((best, other))
    twins = [pair[1] for alike in pairs.values() for pair in _twins_among(alike, cell_names)]
    return dict.fromkeys(twins, "the same cells in another format")


def _rank(path: str) -> int:
    lower = path.lower()
    return next((rank for rank, suffixes in enumerate(_GIVING_WAY, 1) if lower.endswith(suffixes)), 0)


def _twins_among(pairs: list[tuple[str, str]], cell_names: CellNames) -> list[tuple[str, str]]:
    """Many pairs of the same two formats are the work of one pipeline, so a few that all agree speak for the rest."""
    spread = pairs[:: max(len(pairs) // _COMPARED_PAIRS, 1)]
    if all(_are_twins(*pair, cell_names) for pair in spread):
        return pairs
    return [pair for pair in pairs if _are_twins(*pair, cell_names)]


def _are_twins(best: str, other: str, cell_names: CellNames) -> bool:
    """One may be a filtered part of the other. A file that does not open is taken at its name."""
    if (theirs := cell_names(other)) is None:
        return True
    ours = cell_names(best) or []
    shared = len(_barcodes(ours) & _barcodes(theirs))
    return 2 * shared > min(len(_barcodes(ours)), len(_barcodes(theirs)))


def _barcodes(names: list[str]) -> set[str]:
    """velocyto writes AAAC-1 as sample:AAACx."""
    return {match[0] if (match := _BARCODE.search(name)) else name for name in names}
