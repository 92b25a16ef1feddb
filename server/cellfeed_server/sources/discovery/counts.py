"""Other counts of the same cells: raw beside filtered, reads beside molecules, a pool beside its samples.

A matrix's place is its path without the words that say how it was counted. Only matrices of one place are compared,
and then their barcodes decide. One that does not open is taken at its name.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache

from cellfeed_server.config.options import SourceSpec
from cellfeed_server.sources.count_words import IN_PATHS
from cellfeed_server.sources.discovery.files import Unserved
from cellfeed_server.sources.discovery.samples import CellsOf
from cellfeed_server.sources.formats.matrix_market.beside import names_beside
from cellfeed_server.sources.formats.matrix_market.names import families, is_matrix_market

# What pipelines write. In other formats, such words as often mean another step of one's own analysis.
_MATRIX = re.compile(r"\.(mtx(\.gz)?|h5)$", re.IGNORECASE)
_RAW = re.compile(r"(?<![a-z])(raw|unfiltered)(?![a-z])", re.IGNORECASE)
_FILTERED = re.compile(r"(?<![a-z])filter(ed)?(?![a-z])", re.IGNORECASE)
_POOL = re.compile(r"(?<![a-z\d])(all([._-]?(sample|well)s?)?|pooled|merged|combined|aggr)(?![a-z\d])", re.IGNORECASE)
_POOL_OF_ANY = re.compile(r"all.+|aggr", re.IGNORECASE)  # Those that pipelines write even for one sample.
_COVERED = 0.9  # The share of a pool's cells that its samples must have.
_CHOOSE = "name the ones that you want in place of their folder"
Sorted = tuple[dict[str, str], list[Unserved]]  # What is passed over, with the reason; and what needs a choice.


def layers_passed_over(paths: list[str], spec: SourceSpec) -> Sorted:
    """Matrix Market files that share their tables are one source."""
    folders = defaultdict(list)
    for path in filter(is_matrix_market, paths):
        folders[posixpath.dirname(path)].append(path)
    passed: dict[str, str] = {}
    unserved = []
    for own in (own for own in folders.values() if len(own) > 1):
        found = {posixpath.basename(path): path for path in own}
        for family in set(families(names_beside(own[0], spec) or ()).values()):
            members = [name for _, name in family.layers if name in found]
            if family.main in members:
                passed |= {found[name]: f"a layer of {family.main}" for name in members if name != family.main}
            elif len(members) > 1:
                cause = f"{', '.join(members)} share their tables, and none is plainly the counts"
                unserved += [Unserved(found[name], cause, _CHOOSE) for name in members]
    return passed, unserved


def counts_passed_over(paths: list[str], cells_of: CellsOf = lambda path: None) -> Sorted:
    """Without `cells_of`, by names alone."""
    places = defaultdict(list)
    for path in filter(_MATRIX.search, paths):
        places[IN_PATHS.others(_MATRIX.sub("", path))].append(path)
    cells_of = lru_cache(2)(cells_of)
    passed: dict[str, str] = {}
    unserved: list[Unserved] = []
    for place in (place for place in places.values() if len(place) > 1):
        reasons, choices = _sort_out_place(place, cells_of)
        passed |= reasons
        unserved += choices
    return passed, unserved


def _sort_out_place(paths: list[str], cells_of: CellsOf) -> Sorted:
    top = posixpath.commonprefix(paths).rpartition("/")[0]
    names = {path: _MATRIX.sub("", path.removeprefix(top)) for path in paths}
    ranks = {path: IN_PATHS.ranks(name) for path, name in names.items()}
    raw = {path for path, name in names.items() if _RAW.search(name)}
    is_implied = any("unfiltered" in name.lower() for name in names.values())  # "Raw" may only mean not normalised.
    filtered = {path for path, name in names.items() if is_implied or _FILTERED.search(name)} - raw
    kept: list[str] = []
    passed = {}
    unserved = []
    for path in sorted(paths, key=lambda path: (ranks[path], path in raw, path.lower().endswith(".gz"))):
        if path.endswith(".gz") and path.removesuffix(".gz") in names:
            passed[path] = "the same matrix again, gzipped"
        elif path in raw and not filtered.isdisjoint(kept):
            passed[path] = "raw counts beside the filtered matrix"
        elif any(ranks[one] < ranks[path] and _share_cells(one, path, cells_of) is not False for one in kept):
            passed[path] = "the same cells, counted another way"
        elif alike := next((one for one in kept if _need_a_choice(one, path, cells_of)), None):
            unserved.append(Unserved(path, f"it counts the same cells as {alike}", _CHOOSE))
        else:
            kept.append(path)
    return passed, unserved


def _need_a_choice(one: str, other: str, cells_of: CellsOf) -> bool:
    """Two formats of one sample do not."""
    return is_matrix_market(one) == is_matrix_market(other) and bool(_share_cells(one, other, cells_of))


def _share_cells(one: str, other: str, cells_of: CellsOf) -> bool | None:
    """None if that cannot be told."""
    ours = cells_of(one)
    theirs = cells_of(other) if ours is not None and ours.barcodes else None
    if ours is None or theirs is None or not theirs.barcodes:
        return None
    return 2 * len(ours.barcodes & theirs.barcodes) > min(len(ours.barcodes), len(theirs.barcodes))


def pools_passed_over(paths: list[str], cells_of: CellsOf) -> Sorted:
    """A matrix of all samples, beside each sample's own."""
    passed = {}
    unserved = []
    for pool, word, samples in _pools(list(filter(_MATRIX.search, paths))):
        if (cells := cells_of(pool)) is None:
            continue
        parts = [own.barcodes for own in map(cells_of, samples) if own is not None]
        parts = [part & cells.barcodes for part in parts if 2 * len(part & cells.barcodes) > len(part)]
        held = set[str]().union(*parts)
        # Slides and plates all have the same barcodes, and one of them may have such a name.
        if len(held) < _COVERED * sum(map(len, parts)) or (len(parts) < 2 and not _POOL_OF_ANY.fullmatch(word)):
            continue
        if held and len(held) >= _COVERED * len(cells.barcodes):
            passed[pool] = "the pooled cells, beside each sample's own"
        elif held:
            cause = f"the samples beside it have {len(held):,} of its {len(cells.barcodes):,} cells"
            unserved.append(Unserved(pool, cause, _CHOOSE))
    return passed, unserved


def _pools(paths: list[str]) -> Iterator[tuple[str, str, list[str]]]:
    """Each that is named as one, with that word, and the paths that have a sample's name in its place."""
    top = len(posixpath.commonprefix(paths).rpartition("/")[0])
    matches = {path: _POOL.search(path, top) for path in paths}
    plain = [path for path in paths if matches[path] is None]
    for path, match in matches.items():
        if match is not None:
            before, after = path[: match.start()], path[match.end() :]
            if samples := [other for other in plain if other.startswith(before) and other.endswith(after)]:
                yield path, match[0], samples
