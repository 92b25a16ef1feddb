"""The tree of groups and arrays that HDF5 and Zarr share, so that AnnData's layout is decoded once for both."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from cellfeed_proto.errors import DataError
from cellfeed_proto.native import Array
from cellfeed_server.sources.base import Stored
from cellfeed_server.sources.empty_runs import runs_of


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
