"""Arrays whose chunks are too large to decode again for each page. They are decoded once, into a scratch file."""

import math
from collections.abc import Iterator

import numpy as np

from cellfeed_proto.native import Array
from cellfeed_server.sources.base import Stored, Tile, expand_ranges
from cellfeed_server.sources.matrices.scratch import COPYING, Scratch

_MOST_CHUNK_ENTRIES = 8_000_000  # Of a sparse matrix's arrays. A page has no more, unless one chunk does.
_MOST_BAND_ENTRIES = 6_000_000  # Making a page of a band takes 16 bytes an entry.
_MOST_BAND_ROWS = 1 << 16  # No page has more.
_MOST_CHUNK_BYTES = 64 << 20  # Each reading thread may hold one.


class Unchunked(Stored):
    """Until `prepare` has made the copy, each read passes through the chunks again. That suits a sample."""

    def __init__(self, array: Stored) -> None:
        self._array, self.shape, self.dtype = array, array.shape, array.dtype
        self.fast, self.decode_bytes = array.fast, array.decode_bytes
        self.storage = f"{array.storage} (decoded at first use)"
        self._copy: tuple[Scratch, dict[int, int]] | None = None  # With each strip's first column and width.
        self._width = array.shape[1] if len(array.shape) > 1 else 1
        self._entry = np.dtype((self.dtype, (math.prod(array.shape[2:]),)))

    def prepare(self) -> None:
        if self._copy is None:
            with COPYING:
                self._copy = self._copy or self._write_copy()

    def _strip_start(self, column: int) -> int:
        return column * self.shape[0] * self._entry.itemsize

    def _write_copy(self) -> tuple[Scratch, dict[int, int]]:
        """The copy keeps the tiles' columns as strips, each in row order, so that a tile is one write."""
        scratch, strips, band = Scratch(self._strip_start(self._width)), {}, self._array.chunk
        for start in range(0, self.shape[0], band):
            for row, column, values in self._tiles_in_3d(start, min(start + band, self.shape[0])):
                strips[column] = values.shape[1]
                scratch.write(values, self._strip_start(column) + row * values[0].nbytes)
        return scratch, strips

    def _tiles_in_3d(self, start: int, stop: int) -> Iterator[Tile]:
        for row, column, values in self._array.tiles(start, stop):
            yield Tile(row, column, values.reshape(len(values), -1, *self._entry.shape))

    def read(self, starts: Array, stops: Array) -> Array:
        rows = expand_ranges(starts, stops)
        out = np.empty((len(rows), self._width), self._entry)
        if self._copy is None:
            for place, column, values in self._array.tiles_of(rows):
                values = values.reshape(len(values), -1, *self._entry.shape)
                out[place : place + len(values), column : column + values.shape[1]] = values
        else:
            scratch, strips = self._copy
            for column, width in strips.items():
                strip = scratch.read(self._entry, starts * width, stops * width, self._strip_start(column))
                out[:, column : column + width] = strip.reshape(len(rows), width, -1)
        return out.reshape(len(rows), *self.shape[1:])


def with_small_chunks(array: Stored) -> Stored:
    """For one of a sparse matrix's arrays."""
    return Unchunked(array) if array.chunk > _MOST_CHUNK_ENTRIES and 0 not in array.shape else array


def band_fits_a_page(array: Stored, row_entries: float) -> bool:
    """Whether a page that keeps `row_entries` numbers of each row can span a band, so that a chunk is decoded once."""
    band = min(array.chunk, array.shape[0])
    if band <= 1 or not row_entries:
        return True
    small = band <= _MOST_BAND_ROWS and band * row_entries <= _MOST_BAND_ENTRIES
    return small and array.chunk_bytes <= _MOST_CHUNK_BYTES
