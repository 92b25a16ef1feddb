"""All that the HDF5 library does for the server. It runs in a helper process, and gives plain data.

`run` finds a group or dataset, and calls one of the other functions on it.
"""

import ctypes
import io
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import h5py
import hdf5plugin  # noqa: F401  (registers the filters that h5py lacks)
import numpy as np

from cellfeed_proto.errors import DataError, one_line
from cellfeed_server import helpers

_OPEN_FILES = 16
_KEPT_ITEMS = 256
_DONT_FILTER_PARTIAL_CHUNKS = 2


class Forwarded(NamedTuple):
    """Stands for the path of a file whose bytes the server gives."""

    name: str  # Of one state of it.
    size: int


class NodeHeader(NamedTuple):
    """All but the first four are of a dataset."""

    path: str  # By hard links alone.
    is_group: bool
    attributes: frozenset[str]
    address: object = None  # Of a group.
    shape: tuple[int, ...] = ()
    dtype: np.dtype[Any] = np.dtype("V1")
    chunks: tuple[int, ...] | None = None
    filters: tuple[int, ...] = ()
    has_plain_numbers: bool = False  # HDF5 also has integers of odd precision and floats of odd layout.
    has_varying_strings: bool = False
    lists_true_places: bool = True  # HDF5 may list wrong coordinates when the only unlimited axis is not the first.
    has_plain_chunks: bool = True  # Whether they can be listed quickly, and those at the edges are filtered too.


class FileHeader(NamedTuple):
    user_block: int
    has_usual_sizes: bool  # Of addresses and lengths.


class _OpenFile(NamedTuple):
    state: object
    handle: Any
    items: dict[str, Any]


_open: dict[object, _OpenFile] = {}  # The one that was used last comes last.


def run(where: str | Forwarded, path: str, function: Callable[..., Any], *arguments: Any) -> Any:
    _, handle, items = _file(where)
    if path not in items:
        if len(items) > _KEPT_ITEMS:
            items.clear()
        items[path] = handle[path]
    return function(items[path], *arguments)


def _file(where: str | Forwarded) -> _OpenFile:
    """HDF5 shares what it has read among the handles of one inode, so an outdated one is closed first."""
    key: object = where
    state: object = None
    if isinstance(where, str):
        status = os.stat(where)
        key = status.st_dev, status.st_ino
        state = status.st_size, status.st_mtime_ns, status.st_ctime_ns
    if key in _open and _open[key].state != state:
        _close(key)
    if key not in _open and len(_open) == _OPEN_FILES:
        _close(next(iter(_open)))
    _open[key] = _open.pop(key) if key in _open else _OpenFile(state, _handle(where), {})
    return _open[key]


def _handle(where: str | Forwarded) -> Any:
    try:
        if isinstance(where, str):
            return h5py.File(where, "r", locking=False)
        return h5py.File(helpers.ForwardedFile(where.size), "r")
    except OSError as error:
        cause = "is truncated" if "truncated" in str(error) else "is not a readable HDF5 file"
        raise DataError(f"it {cause} ({one_line(error)}); copy or write it again") from None


def _close(key: object) -> None:
    with suppress(Exception):
        _open.pop(key).handle.close()


def _close_all() -> None:
    for key in list(_open):
        _close(key)


helpers.when_resting.append(_close_all)


def outside(path: str, what: str) -> DataError:
    return DataError(f"{path} is {what}, which leads outside the file; save a self-contained copy")


def header(item: Any, path: str) -> NodeHeader:
    names: list[bytes] = []
    h5py.h5a.iterate(item.id, names.append)
    attributes = frozenset(name.decode(errors="replace") for name in names)
    if not isinstance(item, h5py.Dataset):
        return NodeHeader(path, isinstance(item, h5py.Group), attributes, h5py.h5g.get_objinfo(item.id).objno)
    plist = item.id.get_create_plist()
    if plist.get_layout() == h5py.h5d.VIRTUAL or plist.get_external_count():
        raise outside(path, "a virtual or externally stored dataset")
    chunks = item.chunks
    filters = tuple(plist.get_filter(number)[0] for number in range(plist.get_nfilters()))
    text = h5py.check_string_dtype(item.dtype)
    unlimited = [axis for axis, size in enumerate(item.maxshape or ()) if size is None]
    # h5py has `chunk_iter` only when it is built on a recent HDF5.
    is_listed_quickly = not chunks or hasattr(item.id, "chunk_iter")
    return NodeHeader(
        path,
        is_group=False,
        attributes=attributes,
        shape=item.shape or (),
        dtype=item.dtype,
        chunks=chunks,
        filters=filters,
        has_plain_numbers=_has_plain_numbers(item),
        has_varying_strings=text is not None and text.length is None,
        lists_true_places=not (len(unlimited) == 1 and unlimited[0] > 0),
        has_plain_chunks=is_listed_quickly and (not filters or _filters_partial_chunks(plist)),
    )


def _has_plain_numbers(dataset: Any) -> bool:
    stored = dataset.id.get_type()
    if dataset.dtype.kind == "b":
        return stored.get_size() == 1
    return dataset.dtype.kind in "iuf" and (stored.get_size() == 1 or stored == h5py.h5t.py_create(dataset.dtype))


@cache
def _hdf5_library() -> ctypes.CDLL:
    """The HDF5 that h5py is linked to, whose symbols are found through any of h5py's modules."""
    return ctypes.CDLL(h5py.h5p.__file__)


def _filters_partial_chunks(plist: Any) -> bool:
    """A writer may store the chunks at the edges unfiltered. Their masks do not show it, and h5py cannot ask."""
    options = ctypes.c_uint()
    status = _hdf5_library().H5Pget_chunk_opts(ctypes.c_int64(plist.id), ctypes.byref(options))
    return status >= 0 and not options.value & _DONT_FILTER_PARTIAL_CHUNKS


def file_header(root: Any) -> FileHeader:
    plist = h5py.h5i.get_file_id(root.id).get_create_plist()
    return FileHeader(plist.get_userblock(), plist.get_sizes() == (8, 8))


def names(group: Any) -> list[str]:
    return [name for name in group if isinstance(name, str)]


def child(group: Any, name: str, path: str) -> NodeHeader | bytes | None:
    """The header of a hard link's target, whose path is given; or where a soft link points."""
    links = group.id.links
    raw = name.encode()
    if not links.exists(raw):
        return None
    kind = links.get_info(raw).type
    if kind == h5py.h5l.TYPE_HARD:
        return header(group[name], path)
    if kind != h5py.h5l.TYPE_SOFT:
        raise outside(path, "an external link")
    return links.get_val(raw)


def attribute(item: Any, name: str) -> Any:
    return _plain(item.attrs[name])


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return type(value)(map(_plain, value))
    return None if isinstance(value, h5py.Empty | h5py.Reference) else value


def referent(item: Any, name: str) -> NodeHeader | None:
    target = item.attrs[name]
    if not isinstance(target, h5py.Reference) or not target:
        return None
    return header(item.file[target], item.file[target].name)


def entries(dataset: Any, index: Any, field: str | None = None) -> Any:
    return (dataset if field is None else dataset.fields(field))[index]


def fill_value(dataset: Any) -> Any:
    return dataset.fillvalue


def count_chunks(dataset: Any) -> int:
    """Of those that were written. A contiguous dataset is one chunk."""
    return dataset.id.get_num_chunks() if dataset.chunks else int(dataset.id.get_storage_size() > 0)


def list_chunks(dataset: Any) -> Any:
    """A row for each chunk that was written: its offset, size and filter mask, and its first entry's coordinates."""
    found: list[tuple[int, ...]] = []

    def add(chunk: Any) -> None:
        found.append((chunk.byte_offset, chunk.size, chunk.filter_mask, *chunk.chunk_offset))

    if dataset.chunks and hasattr(dataset.id, "chunk_iter"):
        dataset.id.chunk_iter(add)
    elif dataset.chunks:
        for number in range(dataset.id.get_num_chunks()):
            add(dataset.id.get_chunk_info(number))
    elif dataset.id.get_offset() is not None and dataset.id.get_storage_size():
        found.append((dataset.id.get_offset(), dataset.id.get_storage_size(), 0, *(0 for _ in dataset.shape)))
    return np.asarray(found, np.int64).reshape(-1, 3 + len(dataset.shape))


def stored_chunk(dataset: Any, corner: tuple[int, ...]) -> bytes:
    return dataset.id.read_direct_chunk(corner)[1]


@cache
def counts_the_user_block() -> bool:
    """Whether this HDF5's offsets do, as a small file shows."""
    stream = io.BytesIO()
    with h5py.File(stream, "w", userblock_size=512) as file:
        for name, chunks in (("chunked", (8,)), ("contiguous", None)):
            file.create_dataset(name, data=np.arange(1, 9, dtype=np.uint8), chunks=chunks)
    with h5py.File(stream) as file:
        offsets = [int(list_chunks(dataset)[0, 0]) for dataset in file.values()]
    return all(stream.getvalue()[offset : offset + 8] == bytes(range(1, 9)) for offset in offsets)
