"""The tree of groups and arrays that HDF5 and Zarr share, so that AnnData's layout is decoded once for both.

An element's encoding says what it is. An AnnData may itself lie in a group, as SpatialData's tables do.
"""

import os
import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from cellfeed_proto.errors import DataError, short, some
from cellfeed_proto.native import Array
from cellfeed_server.sources.base import Stored
from cellfeed_server.sources.empty_runs import runs_of

# The newest version of each encoding that cellfeed reads.
_NEWEST = {
    **dict.fromkeys(("anndata", "raw", "null", "csr_matrix", "csc_matrix"), (0, 1, 0)),
    **dict.fromkeys(("nullable-integer", "nullable-boolean", "nullable-string-array"), (0, 1, 0)),
    **dict.fromkeys(("array", "string-array", "rec-array", "string", "numeric-scalar"), (0, 2, 0)),
    "categorical": (0, 2, 0),
    "dict": (0, 2, 0),
    "dataframe": (0, 3, 0),
}
_DEEPEST = 8
_DEEPEST_GROUP = 4
_SPATIAL_ELEMENTS = {"images", "labels", "points", "shapes"}


class Gap(NamedTuple):
    """Entries of a 1-D array that are not stored, and so read as its fill value."""

    start: int
    stop: int
    chunk: int  # The number of the first chunk among them.


class AbsentChunks(NamedTuple):
    marks: Array  # bool, with an entry for each of an array's chunks: true where it is not stored.
    chunk: tuple[int, ...]  # A chunk's shape.
    fill: Any


class Node:
    """A group or array. It is valid inside the block that opened its tree; what `stored` returns outlives that."""

    path: str
    is_group: bool
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    drops_filled_chunks = False  # Whether writers leave out a chunk that is all fill value.

    def attr(self, name: str) -> Any:
        """An attribute as plain Python data, or None."""
        raise NotImplementedError

    def names(self) -> list[str]:
        raise NotImplementedError

    def get(self, path: str) -> "Node | None":
        raise NotImplementedError

    def values(self, start: int = 0, stop: int | None = None, field: str | None = None) -> pa.Array:
        """Part of a 1-D array, or of one field of a compound one."""
        raise NotImplementedError

    def stored(self, field: str | None = None) -> Stored:
        raise NotImplementedError

    def part(self, index: tuple[slice, ...]) -> Array:
        """A few entries, through the format's own library."""
        raise NotImplementedError

    def absent(self) -> AbsentChunks | None:
        """None if an array has all of its chunks. No chunk is read to tell."""
        raise NotImplementedError

    def gaps(self) -> list[Gap]:
        """What a 1-D array lacks, in order."""
        if len(self.shape) != 1 or (absent := self.absent()) is None:
            return []
        (height,) = absent.chunk
        return [Gap(start, stop, start // height) for start, stop in runs_of(absent.marks, height, self.shape[0])]

    def referent(self, attribute: str) -> "Node | None":
        """The node that an attribute points to."""
        raise NotImplementedError

    def __getitem__(self, path: str) -> "Node":
        node = self.get(path)
        if node is None:
            raise DataError(f"{self.path.rstrip('/')}/{path} is missing; the file is incomplete, so write it again")
        return node


Opener: TypeAlias = Callable[[], AbstractContextManager[Node]]


def grid(shape: tuple[int, ...], chunk: tuple[int, ...]) -> tuple[int, ...]:
    """The number of chunks along each axis."""
    return tuple(-(-size // step) for size, step in zip(shape, chunk, strict=True))


def to_arrow(values: Array) -> pa.Array:
    """A 1-D NumPy array as an Arrow one. Bytes are UTF-8 or, failing that, Latin-1."""
    if values.ndim != 1:
        raise DataError(f"a column has shape {values.shape}, not one value a row")
    if values.dtype.kind in "biufM":
        return pa.array(values.astype(values.dtype.newbyteorder("="), copy=False))
    if values.dtype.kind not in "OSUT":
        raise DataError(f"a column holds {values.dtype}, which is neither numbers nor text")
    values = values.astype(object)
    try:
        return pa.array(values, pa.large_string(), from_pandas=True)
    except (pa.ArrowException, UnicodeError):
        return pa.array([text(value) for value in values], pa.large_string())


def text(value: Any) -> str:
    if not isinstance(value, bytes):
        return str(value)
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.decode("latin-1")


class FrameLayout(NamedTuple):
    """Where a data frame's parts lie in its group."""

    row_names: str | None
    columns: dict[str, str]


def scalar(node: Node, name: str) -> Any:
    """An attribute of one value. R writes those as arrays of one."""
    value = node.attr(name)
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def encoding_of(node: Node) -> str | None:
    """An element's encoding; None in files older than encodings. Raises if cellfeed does not know it."""
    kind = scalar(node, "encoding-type")
    if not kind:
        return None
    kind = str(kind).lower() if str(kind).lower() in _NEWEST else kind  # MuDataSeurat writes "AnnData".
    version = scalar(node, "encoding-version") or "0"
    numbered = re.fullmatch(r"\d+(\.\d+)*", str(version))
    if kind not in _NEWEST or not numbered or tuple(map(int, numbered[0].split("."))) > _NEWEST[kind]:
        raise DataError(
            f"{node.path.lstrip('/') or 'it'} has the unknown encoding {short(kind)}, version {short(version)}, "
            "which is newer than cellfeed or not for it; upgrade cellfeed, or save it as anndata 0.12 does"
        )
    return str(kind)


def members(group: Node) -> dict[str, str]:
    """Where each item of a mapping lies in its group."""
    if encoding_of(group) == "dict" and scalar(group, "encoding-version") == "0.2.0":
        return {name: f"item_{i}" for i, name in enumerate(_listed(group, "dict:keys", "keys"))}
    return {name: name for name in _elements(group)}


def frame_layout(group: Node) -> FrameLayout:
    if encoding_of(group) == "dataframe" and scalar(group, "encoding-version") == "0.3.0":
        names = _listed(group, "df:columns", "columns")
        place = scalar(group, "df:index")
        columns = {name: f"column_{i}" for i, name in enumerate(names) if i != place}
        return FrameLayout(None if place is None else f"column_{place}", columns)
    index = str(scalar(group, "_index") or "_index")
    order = group.attr("column-order")
    if order is None:
        order = [name for name in _elements(group) if name.split("/")[0] not in (index, "__categories")]
    return FrameLayout(index, {str(name): str(name) for name in ([order] if isinstance(order, str) else order)})


def _listed(group: Node, attribute: str, array: str) -> list[str]:
    names = group.attr(attribute)
    return [str(name) for name in (group[array].values().to_pylist() if names is None else names)]


def _elements(group: Node, depth: int = 0) -> list[str]:
    """The names in a group. A name with `/` in it was written as groups within groups, and is put together again."""
    found = []
    for name in group.names():
        try:
            child = group[name]
            inner = _elements(child, depth + 1) if depth < _DEEPEST and _is_bare_group(child) else []
        except (DataError, ValueError):
            inner = []  # Whoever opens the element meets the fault again, and loses only that element.
        found += [f"{name}/{rest}" for rest in inner] or [name]
    return found


def _is_bare_group(node: Node) -> bool:
    if not node.is_group or node.attr("encoding-type") or node.attr("h5sparse_format"):
        return False
    return not {"indptr", "codes", "mask"} & set(node.names())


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
    found = list(_anndata_groups(start, children, _DEEPEST_GROUP))
    if len(found) > 1:
        raise DataError(
            f"it holds {len(found):,} AnnData groups ({some(found, 12)}); "
            f"give the path of each one that you want, such as {posixpath.join(path, found[0])}"
        )
    return found[0] if found else start


def _has_modality(group: str, children: Callable[[str], list[str]]) -> bool:
    return any({"obs", "var"} <= set(children(posixpath.join(group, name))) for name in children(group))


def _anndata_groups(group: str, children: Callable[[str], list[str]], depth: int) -> Iterator[str]:
    names = set(children(group))
    # Deeper down, obs and var may be two columns of a plain table.
    if {"obs", "var"} <= names and (depth == _DEEPEST_GROUP or children(posixpath.join(group, "obs"))):
        yield group
    elif "mod" in names and _has_modality(posixpath.join(group, "mod"), children):
        yield group  # R leaves out whatever of MuData's root is empty.
    elif depth and "uns" not in names:  # What an incomplete AnnData keeps in uns does not stand in for it.
        for name in sorted(names - _SPATIAL_ELEMENTS if names & {"table", "tables"} else names):
            yield from _anndata_groups(posixpath.join(group, name), children, depth - 1)
