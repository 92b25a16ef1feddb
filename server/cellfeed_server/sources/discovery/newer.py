"""Formats that the first release did not read. A folder or glob that it served must serve the same sources today, so
these are taken only from one that holds none of the older formats.
"""

import os
from collections.abc import Callable
from typing import NamedTuple

from cellfeed_proto.errors import DataError
from cellfeed_server.config.options import SourceSpec
from cellfeed_server.sources.discovery.market_folders import of_one_genome
from cellfeed_server.sources.discovery.parquet_files import NOT_CELLS, PARQUET_SUFFIXES, parquet_sources
from cellfeed_server.sources.hdf5.file import is_hdf5
from cellfeed_server.sources.matrix_market.names import MARKET_SUFFIXES

_H5MU = ".h5mu"


class NewerFormat(NamedTuple):
    name: str
    suffixes: tuple[str, ...]  # In lower case. A folder's files are known by these alone.
    # Which of the files with those suffixes are sources. It keeps damaged ones, so that the damage is reported.
    sources: Callable[[list[str], SourceSpec], list[str]] = lambda paths, spec: paths
    others: str = ""  # What the rest are. It is said only if there is no source at all.


def _is_local_mudata(path: str) -> bool:
    """The first release found these by their content and counted them, which shows in ids and fingerprints.

    So they give way only once they are open, as does MuData under any other name.
    """
    return path.lower().endswith(_H5MU) and os.path.isfile(path) and os.access(path, os.R_OK) and is_hdf5(path)


NEWER_FORMATS: tuple[NewerFormat, ...] = (
    # One line for each.
    NewerFormat("Parquet", PARQUET_SUFFIXES, parquet_sources, NOT_CELLS),
    NewerFormat("Matrix Market", MARKET_SUFFIXES, of_one_genome),
    NewerFormat("loom", (".loom",)),
    NewerFormat("MuData", (_H5MU,), lambda paths, spec: [path for path in paths if not _is_local_mudata(path)]),
)
NEWER_SUFFIXES = tuple(suffix for newer in NEWER_FORMATS for suffix in newer.suffixes)


def older_or_newer(found: list[str], spec: SourceSpec) -> tuple[list[str], dict[str, str]]:
    """The sources among what a folder or glob holds, in the same order; and those that give way, each with why."""
    older = [path for path in found if not path.lower().endswith(NEWER_SUFFIXES) or _is_local_mudata(path)]
    formats: dict[str, str] = {}
    others: dict[str, str] = {}
    for newer in NEWER_FORMATS:
        if paths := [path for path in found if path.lower().endswith(newer.suffixes)]:
            try:
                sources = newer.sources(paths, spec)
            except DataError:
                if not older:
                    raise
                sources = paths  # None of them is served, so no choice among them is needed.
            formats |= dict.fromkeys(sources, newer.name)
            others |= dict.fromkeys(paths if newer.others else (), newer.others)
    if older:
        return older, {path: f"{name}, beside sources of another format" for path, name in formats.items()}
    return [path for path in found if path in formats], {} if formats else others
