"""Reads HDF5 datasets without HDF5, whose global lock would keep decoding to one core.

The library supplies the chunk table once. After that a read is `pread` and a decompressor, with the GIL released.

Variable-length strings go from HDF5's global heaps into Arrow, with no Python object for each. Through h5py, a file's
60,000 gene names cost more than all the rest of opening it.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import imagecodecs
import numpy as np
import pyarrow as pa

from cellfeed_proto.errors import DataError, one_line
from cellfeed_proto.native import Array, address, at, copy, keep_alive, kernel, ptr, start_of
from cellfeed_server.lazy import cached_property
from cellfeed_server.posix import read_fully, read_pieces
from cellfeed_server.sources import chunk_reader
from cellfeed_server.sources.base import TILE_BYTES, Meter, Tile, expand_ranges, offsets_of
from cellfeed_server.sources.formats.hdf5.inflating import ReadAt, inflate_in_steps
from cellfeed_server.sources.formats.hdf5.library import NodeHeader
from cellfeed_server.sources.storage.ranged import Ranges

_SHUFFLE = 2
_GZIP_FILTERS = ((1,), (_SHUFFLE, 1))
_STEPWISE_BYTES = 16 << 20  # Larger gzip chunks are decoded a little at a time.
_COMPARED_BYTES = 1 << 20
FILTER_NAMES = {1: "gzip", _SHUFFLE: "shuffle", 32000: "lzf", 32001: "blosc", 32015: "zstd"}
STRING_POINTER = np.dtype([("size", "<u4"), ("heap", "<i8"), ("number", "<u4")])
_HEAP_HEADER_BYTES = 16
USUAL_HEAP_BYTES = 64 << 10  # A heap grows no further, unless it holds a longer string.


def _blosc(data: Array, out: Array) -> Any:
    # The library trusts the sizes in this header.
    if len(data) < 16 or data[4:8].view("<u4")[0] != len(out) or data[12:16].view("<u4")[0] > len(data):
        raise ValueError("bad blosc header")
    return imagecodecs.blosc_decode(data, numthreads=1, out=out)


_DECODERS: dict[int, Callable[[Array, Array], Any]] = {
    1: lambda data, out: imagecodecs.deflate_decode(data, out=out),
    32000: lambda data, out: imagecodecs.lzf_decode(data, out=out),
    32001: _blosc,
    32015: lambda data, out: imagecodecs.zstd_decode(data, out=out),
}


def understood(dataset: NodeHeader) -> bool:
    """Whether the layout is, as far as its header shows, one that this module reads."""
    codecs = dataset.filters[1:] if dataset.filters[:1] == (_SHUFFLE,) else dataset.filters
    is_known = len(codecs) <= 1 and set(codecs) <= set(_DECODERS)
    return is_known and dataset.has_plain_chunks and dataset.lists_true_places


def kernel_reads(dataset: NodeHeader) -> bool:
    """Whether a dataset of plain numbers is, as far as its header shows, one that a kernel can read by itself."""
    if len(dataset.shape) != 1 or not dataset.dtype.isnative or dataset.dtype.itemsize < 4:
        return False
    if not dataset.filters or not dataset.chunks:
        return not dataset.filters
    inflatable = dataset.filters in _GZIP_FILTERS and dataset.chunks[0] <= chunk_reader.TALLEST
    return inflatable and chunk_reader.libdeflate() is not None


def inflates_in_steps(dataset: NodeHeader) -> bool:
    """Whether a dataset of plain numbers has chunks that `ChunkTable.tiles` is worth using for."""
    if dataset.filters not in _GZIP_FILTERS or not dataset.chunks or dataset.chunks[2:] != dataset.shape[2:]:
        return False
    return math.prod(dataset.chunks) * dataset.dtype.itemsize > _STEPWISE_BYTES


def listed_ranges(dataset: NodeHeader, listed: Array, starts: Array, stops: Array) -> Ranges:
    """The bytes that HDF5 will read for ascending ranges of rows, whatever the dataset's type and filters."""
    offsets = listed[:, 0]
    sizes = listed[:, 1]
    first_rows = listed[:, 3]
    if len(listed) and not dataset.chunks:
        row = sizes[0] // dataset.shape[0]
        return offsets[0] + starts * row, offsets[0] + stops * row
    height = dataset.chunks[0] if dataset.chunks else 0
    touched = stops.searchsorted(first_rows, "right") < starts.searchsorted(first_rows + height)
    return offsets[touched], (offsets + sizes)[touched]


def offsets_are_true(listed: Array, user_block: int, descriptor: int, stored_chunk: Callable[[Any], bytes]) -> bool:
    """Those of chunks have left out the user block in some HDF5 releases. `stored_chunk` takes a chunk's corner."""
    smallest = listed[listed[:, 1].argmin()]
    if smallest[1] > _COMPARED_BYTES and not user_block:
        return True
    expected = stored_chunk(tuple(smallest[3:].tolist()))
    return _bytes_at(descriptor, int(smallest[0]), int(smallest[1])).tobytes() == expected


@dataclass(frozen=True)
class ChunkTable:
    """Where a dataset's chunks lie in its file. A contiguous dataset is one chunk."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks: tuple[int, ...]
    filters: list[int]
    fill: Any
    offsets: Array  # Indexed by chunk coordinates; -1 where none was written.
    sizes: Array
    masks: Array

    @classmethod
    def of(
        cls, dataset: NodeHeader, dtype: np.dtype[Any], listed: Array, fill_value: Callable[[], Any]
    ) -> "ChunkTable | None":
        """The table of a dataset that is `understood`, or None if anything about its listing is in doubt."""
        filters = list(dataset.filters)
        shape = dataset.shape
        if not len(listed) or not math.prod(shape):
            return None
        chunks = dataset.chunks or shape
        grid = tuple(-(-size // chunk) for size, chunk in zip(shape, chunks, strict=True))
        corners = listed[:, 3:]
        if (corners % chunks).any() or (corners >= shape).any():
            return None
        if not filters and (listed[:, 1] != math.prod(chunks) * dtype.itemsize).any():
            return None
        columns = np.full((3, *grid), -1, np.int64)
        columns[(slice(None), *(corners // chunks).T)] = listed[:, :3].T
        fill = np.zeros((), dtype) if dtype.names or (columns[0] >= 0).all() else fill_value()
        return cls(shape, dtype, chunks, filters, fill, *columns)

    @cached_property
    def regular(self) -> bool:
        """Whether every chunk was written, through every filter."""
        return bool((self.offsets >= 0).all() and not self.masks.any())

    def layout(self) -> chunk_reader.ChunkLayout:
        """For a regular table of a dataset that a kernel reads."""
        filters = bool(self.filters), _SHUFFLE in self.filters
        return chunk_reader.in_file(self.dtype, self.chunks[0], self.offsets, self.sizes, *filters)

    def columns(self, first: int, last: int) -> "ChunkTable":
        """The table of some columns, which begin where a chunk does."""
        part = np.s_[:, first // self.chunks[1] : -(-last // self.chunks[1])]
        shape = (self.shape[0], last - first, *self.shape[2:])
        return replace(self, shape=shape, offsets=self.offsets[part], sizes=self.sizes[part], masks=self.masks[part])

    def tiles(self, read_at: ReadAt, start: int, stop: int, meter: Meter) -> Iterator[Tile]:
        """`Stored.tiles`, for a regular table of gzip chunks."""
        band = start // self.chunks[0]
        row_bytes = math.prod(self.chunks[1:]) * self.dtype.itemsize
        sizes = self.chunks[0] * row_bytes, max(1, TILE_BYTES // row_bytes) * row_bytes
        planes = self.dtype.itemsize if _SHUFFLE in self.filters else 1
        chunks = zip(np.ravel(self.offsets[band]).tolist(), np.ravel(self.sizes[band]).tolist(), strict=True)
        for number, (offset, size) in enumerate(chunks):
            row = band * self.chunks[0]
            column = number * self.chunks[1] if number else 0
            for data in inflate_in_steps(read_at, offset, size, *sizes, planes, meter):
                values = data.view(self.dtype).reshape(-1, *self.chunks[1:])
                wanted = values[max(start - row, 0) : max(stop - row, 0)]
                wanted = wanted[:, : self.shape[1] - column] if wanted.ndim > 1 else wanted
                if len(wanted):
                    yield Tile(max(start, row), column, wanted.astype(self.dtype.newbyteorder("="), copy=False))
                row += len(values)

    def _pieces(self, starts: Array, stops: Array) -> tuple[Array, Array, Array]:
        """A piece is the part of one range that lies in one band of chunks. Gives each one's band, and rows there."""
        height = self.chunks[0]
        first, last = starts // height, (stops - 1) // height + 1
        band = expand_ranges(first, last)
        low = np.maximum(np.repeat(starts, last - first) - band * height, 0)
        high = np.minimum(np.repeat(stops, last - first) - band * height, height)
        return band, low, high

    def byte_ranges(self, starts: Array, stops: Array) -> Ranges:
        """What `read` or a kernel takes from the file for ranges of rows."""
        band, low, high = self._pieces(starts[stops > starts], stops[stops > starts])
        if self.filters or self.chunks[1:] != self.shape[1:]:
            bands = np.unique(band)
            offsets = self.offsets[bands].ravel()
            ends = self.sizes[bands].ravel()
            skipped = np.zeros_like(offsets)
        else:
            row = math.prod(self.shape[1:]) * self.dtype.itemsize
            offsets = self.offsets.reshape(-1)[band]
            skipped = low * row
            ends = high * row
        return (offsets + skipped)[offsets >= 0], (offsets + ends)[offsets >= 0]

    def read(self, descriptor: int, starts: Array, stops: Array, meter: Meter) -> Array:
        """`Stored.read`."""
        height = self.chunks[0]
        band, low, high = self._pieces(starts, stops)
        places = offsets_of(high - low)
        out = np.empty((places[-1], *self.shape[1:]), self.dtype)
        whole_rows = self.chunks[1:] == self.shape[1:]
        if whole_rows and not self.filters:
            row = out.strides[0]
            offsets = self.offsets.reshape(-1)[band]
            written = offsets >= 0
            if not written.all():
                out[...] = self.fill
            pieces = (address(out) + places[:-1] * row, (high - low) * row, offsets + low * row)
            if not read_pieces(descriptor, *(column[written] for column in pieces)):
                raise DataError(chunk_reader.FAULTS[chunk_reader.CUT_SHORT])
            meter.add(pieces[1][written].sum())
        else:
            scratch = np.empty(self.chunks, self.dtype)
            edges = [0, *(np.flatnonzero(np.diff(band)) + 1).tolist(), len(band)]
            done = np.zeros(len(band), np.bool_)
            if whole_rows and len(self.filters) == 1 and self.filters != [_SHUFFLE]:
                done = (high - low == height) & (self.masks.reshape(-1)[band] == 0)
                self._decode_whole(descriptor, band[done], places[:-1][done], out, meter)
            for a, b in pairwise(edges):
                if done[a]:
                    continue
                target = out[places[a] : places[b]]
                if whole_rows and len(target) == height:
                    self._decode(descriptor, (band[a], *(0 for _ in self.shape[1:])), target, meter)
                    continue
                rows = slice(low[a], high[a]) if b - a == 1 else expand_ranges(low[a:b], high[a:b])
                for rest in np.ndindex(self.offsets.shape[1:]):
                    self._decode(descriptor, (band[a], *rest), scratch, meter)
                    box = [slice(i * size, (i + 1) * size) for i, size in zip(rest, self.chunks[1:], strict=True)]
                    part = target[(slice(None), *box)]
                    part[...] = scratch[(rows, *(slice(size) for size in part.shape[1:]))]
        return out if self.dtype.isnative else out.astype(self.dtype.newbyteorder("="))

    def _decode_whole(self, descriptor: int, bands: Array, places: Array, out: Array, meter: Meter) -> None:
        """The usual case, with one read for all the chunks and as little Python as can be for each."""
        sizes = self.sizes.reshape(-1)[bands]
        edges = offsets_of(sizes)
        size = self.chunks[0] * out.strides[0]
        data = np.empty(edges[-1], np.uint8)
        target = out.reshape(-1).view(np.uint8)
        decode = _DECODERS[self.filters[0]]
        if not read_pieces(descriptor, address(data) + edges[:-1], sizes, self.offsets.reshape(-1)[bands]):
            raise DataError(chunk_reader.FAULTS[chunk_reader.CUT_SHORT])
        meter.add(len(data))
        with _decoding():
            for (start, stop), place in zip(pairwise(edges.tolist()), (places * out.strides[0]).tolist(), strict=True):
                if len(decode(data[start:stop], target[place : place + size])) != size:
                    raise ValueError("it is too short")

    def _decode(self, descriptor: int, where: tuple[int, ...], out: Array, meter: Meter) -> None:
        if self.offsets[where] < 0:
            out[...] = self.fill
            return
        data = _bytes_at(descriptor, int(self.offsets[where]), int(self.sizes[where]))
        meter.add(len(data))
        target = out.reshape(-1).view(np.uint8)
        mask = int(self.masks[where])
        # A set bit in the mask means that the writer skipped that filter, as lzf does for what will not shrink.
        applied = [kind for bit, kind in enumerate(self.filters) if not mask >> bit & 1]
        shuffled = _SHUFFLE in applied and self.dtype.itemsize > 1
        decoded = bool(applied) and applied[-1] != _SHUFFLE
        with _decoding():
            if decoded:
                room = np.empty_like(target) if shuffled else target
                data = room[: len(_DECODERS[applied[-1]](data, room))]
            if len(data) != len(target):
                raise ValueError(f"{len(data):,} bytes in place of {len(target):,}")
        if shuffled and self.dtype.itemsize in (2, 4, 8):
            _unshuffle(data, target.view(f"<u{self.dtype.itemsize}"))
        elif shuffled:
            target.reshape(-1, self.dtype.itemsize)[...] = data.reshape(self.dtype.itemsize, -1).T
        elif not decoded:
            target[...] = data


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise DataError(f"a chunk cannot be decompressed ({one_line(error)}); the file is corrupt") from None


def _bytes_at(descriptor: int, offset: int, size: int) -> Array:
    data = np.empty(size, np.uint8)
    if not read_fully(descriptor, address(data), size, offset):
        raise DataError(chunk_reader.FAULTS[chunk_reader.CUT_SHORT])
    return data


@kernel
def _unshuffle(planes: Array, out: Array) -> None:
    chunk_reader.unshuffle(ptr(planes, 0), ptr(out, 0), len(out), out.itemsize)


_HEAP_SIGNATURE = int.from_bytes(b"GCOL\x01\0\0\0", "little")


def heap_addresses(pointers: Array, file_size: int) -> Array:
    found = np.unique(pointers["heap"][pointers["size"] > 0])
    return found[(found > 0) & (found < file_size - _HEAP_HEADER_BYTES)]


def heap_sizes(descriptor: int, addresses: Array) -> Array:
    headers = np.zeros((len(addresses), 2), np.int64)
    sizes = np.full(len(addresses), _HEAP_HEADER_BYTES)
    read_pieces(descriptor, address(headers) + np.arange(len(addresses)) * _HEAP_HEADER_BYTES, sizes, addresses)
    return np.where(headers[:, 0] == _HEAP_SIGNATURE, headers[:, 1], 0)


def read_strings(descriptor: int, file_size: int, pointers: Array) -> pa.Array | None:
    """A string is stored as its length, the address of a heap ("GCOL") and an object number there.

    Anything unexpected gives None, and h5py takes over.
    """
    offsets = np.empty(len(pointers) + 1, np.int64)
    in_order = _lay_out(pointers, offsets)
    if offsets[-1] > file_size:
        return None
    data = np.empty(offsets[-1], np.uint8)
    order = np.arange(len(pointers)) if in_order else np.argsort(pointers["heap"], kind="stable")
    if not _gather(descriptor, file_size, order, pointers, offsets, data):
        return None
    strings = pa.Array.from_buffers(pa.large_string(), len(pointers), [None, pa.py_buffer(offsets), pa.py_buffer(data)])
    try:
        strings.validate(full=True)
    except pa.ArrowInvalid:
        return None
    return strings if np.count_nonzero(data) == len(data) else None


@kernel
def _lay_out(pointers: Array, offsets: Array) -> bool:
    """Fills the strings' offsets. True if taking them in order seldom goes back to a heap that was left."""
    offsets[0] = returns = 0
    for i in range(len(pointers)):
        offsets[i + 1] = offsets[i] + pointers[i]["size"]
        returns += i > 0 and pointers[i]["heap"] < pointers[i - 1]["heap"]
    return returns <= 8


@kernel
def _gather(descriptor: int, file_size: int, order: Array, pointers: Array, offsets: Array, data: Array) -> bool:
    header = np.empty(2, np.int64)
    heap = np.empty(0, np.uint8)
    places = np.empty(1 << 16, np.int64)
    owners = np.full(1 << 16, -1, np.int64)
    loaded = -1
    for i in order:
        size = offsets[i + 1] - offsets[i]
        if size == 0:
            continue
        wanted = pointers[i]["number"]
        if pointers[i]["heap"] != loaded:
            loaded = pointers[i]["heap"]
            if not read_fully(descriptor, start_of(header), 16, loaded) or header[0] != _HEAP_SIGNATURE:
                return False
            if not 16 <= header[1] <= file_size:
                return False
            heap = np.empty(header[1], np.uint8)
            if not read_fully(descriptor, start_of(heap), len(heap), loaded):
                return False
            place = 16
            while place + 16 <= len(heap):
                number = at(start_of(heap) + place, np.uint16)[0]
                length = at(start_of(heap) + place, np.int64)[1]
                if number == 0 or not 0 <= length <= len(heap) - place - 16:
                    break
                places[number] = place
                owners[number] = loaded
                place += 16 + (length + 7) // 8 * 8
        if loaded <= 0 or wanted >= len(places) or owners[wanted] != loaded:
            return False
        start = start_of(heap) + places[wanted]
        if at(start, np.int64)[1] != size:
            return False
        copy(start_of(data) + offsets[i], start + 16, size)
    keep_alive(heap)
    return True
