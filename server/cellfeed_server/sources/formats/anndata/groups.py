"""AnnData that lies in a group of a file or store, as SpatialData's tables do."""

import os
import posixpath
from collections.abc import Callable, Iterator

from cellfeed_proto.errors import DataError, some

_DEEPEST = 4
_SPATIAL_ELEMENTS = {"images", "labels", "points", "shapes"}


def split_at_file(path: str) -> tuple[str, str]:
    """For a path that goes on into a file, such as `atlas.h5/lung`, the file and the group. Else the path and ""."""
    file = path
    while file and not os.path.lexists(file):
        file = os.path.dirname(file)
    return (file, path[len(file) :].strip("/")) if os.path.isfile(file) else (path, "")


def only_anndata(path: str, start: str, children: Callable[[str], list[str]]) -> str:
    """The one AnnData group at or under `start`; `start` if there is none.

    `children` gives the names in a group of the file or store at `path`, and none for anything else.
    """
    found = list(_anndata_groups(start, children, _DEEPEST))
    if len(found) > 1:
        raise DataError(
            f"it holds {len(found):,} AnnData groups ({some(found, 12)}); "
            f"give the path of each one that you want, such as {posixpath.join(path, found[0])}"
        )
    return found[0] if found else start


def _anndata_groups(group: str, children: Callable[[str], list[str]], depth: int) -> Iterator[str]:
    names = set(children(group))
    # Deeper down, obs and var may be two columns of a plain table.
    if {"obs", "var"} <= names and (depth == _DEEPEST or children(posixpath.join(group, "obs"))):
        yield group
    elif depth and "uns" not in names:  # What an incomplete AnnData keeps in uns does not stand in for it.
        for name in sorted(names - _SPATIAL_ELEMENTS if names & {"table", "tables"} else names):
            yield from _anndata_groups(posixpath.join(group, name), children, depth - 1)
