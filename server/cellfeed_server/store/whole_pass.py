"""The rows of a source that can only be read whole. One pass puts them all in the disk cache, or else in scratch."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cellfeed_proto.native import Array
from cellfeed_server import owners
from cellfeed_server.sources.base import offsets_of, runs
from cellfeed_server.sources.matrices.scratch import GrowingScratch
from cellfeed_server.store.disk import Disk
from cellfeed_server.store.policy import Place
from cellfeed_server.store.records import Records, joined
from cellfeed_server.store.track import Lender, Segment, Track

_ON_DISK = -1
_OFFSET_BYTES = 8


class _Bands(NamedTuple):
    """Where a pass left each run of rows. In scratch, a band is its offsets and then its records."""

    starts: Array  # Each band's first row, and the number of rows.
    places: Array  # In `scratch`, or _ON_DISK.
    scratch: GrowingScratch


class WholePass:
    """`bands` reads the source and gives all of its records in order. Each pass runs inside `guard`.

    The disk cache may lose rows at any time, and the pass is then made again.
    """

    __slots__ = ("_bands", "_disk", "_file", "_guard", "_kept", "_n_rows", "_row_bytes", "_work")

    def __init__(
        self, bands: Callable[[], Iterator[Records]], guard: Callable[[], AbstractContextManager[Any]],
        disk: Disk | None, file: str, n_rows: int, row_bytes: float,
    ) -> None:  # fmt: skip
        self._bands, self._guard, self._disk = bands, guard, disk
        self._file, self._n_rows, self._row_bytes = file, n_rows, row_bytes
        self._kept: _Bands | None = None
        self._work = owners.SharedWork()

    def prepare(self) -> None:
        kept = self._kept
        if kept is None or not self._is_still_on_disk(kept.starts[:-1][kept.places == _ON_DISK]):
            self._pass(kept, self._disk)

    def read(self, rows: Array) -> Records:
        """If the disk cache fails to give them, it is written again; if it still fails, it is done without."""
        for disk in (self._disk, None):
            kept = self._kept
            if (records := self._from_disk(rows) if kept is None else self._from_bands(kept, rows)) is not None:
                return records
            self._pass(kept, disk)
        return self.read(rows)

    def lender(self) -> Lender:
        """It makes no pass."""

        def read(rows: Array) -> Records | None:
            return None if self._kept is None else self._from_bands(self._kept, rows)

        return Lender(Place.DISK, lambda rows: np.full(len(rows), self._kept is not None), read)

    def _track(self) -> Track:
        """The disk cache knows files by track. This one is not kept, since there may be very many sources."""
        return Track([Segment(self._n_rows, None, self._file, self._row_bytes)])

    def _is_still_on_disk(self, rows: Array) -> bool:
        return self._disk is None or not len(rows) or bool(self._disk.look_up(self._track(), rows)["offset"].all())

    def _from_disk(self, rows: Array) -> Records | None:
        return None if self._disk is None else self._disk.read(self._track(), rows)

    def _from_bands(self, kept: _Bands, rows: Array) -> Records | None:
        cuts, parts = np.searchsorted(rows, kept.starts), []
        for band in np.flatnonzero(np.diff(cuts)).tolist():
            own = rows[cuts[band] : cuts[band + 1]]
            part = self._from_disk(own) if kept.places[band] == _ON_DISK else _from_scratch(kept, band, own)
            if part is None:
                return None
            parts.append(part)
        return joined(parts)

    def _pass(self, failed: _Bands | None, disk: Disk | None) -> None:
        self._work.run(partial(self._replace, failed, disk))

    def _replace(self, failed: _Bands | None, disk: Disk | None) -> None:
        """Does nothing if another thread has replaced the bands that `failed`."""
        if self._kept is not failed:
            return
        track = self._track()
        scratch = GrowingScratch()
        starts = [0]
        places = []
        with owners.PASSES.take(), self._guard():
            for records in self._bands():
                owners.check()
                rows = np.arange(starts[-1], starts[-1] + len(records.offsets) - 1)
                saved = disk is not None and _save(disk, track, rows, records)
                places.append(_ON_DISK if saved else _to_scratch(scratch, records))
                starts.append(starts[-1] + len(rows))
        self._kept = _Bands(np.array(starts), np.array(places), scratch)


def _save(disk: Disk, track: Track, rows: Array, records: Records) -> bool:
    """False if the disk cache does not take them."""
    if disk.look_up(track, rows[:1])["offset"].all() and disk.read(track, rows) is not None:
        return True
    disk.room(int(records.offsets[-1]))
    disk.write(track, 0, rows, records)
    return bool(disk.look_up(track, rows)["offset"].all())


def _to_scratch(scratch: GrowingScratch, records: Records) -> int:
    offsets = records.offsets + records.offsets.nbytes
    return scratch.append(np.concatenate((offsets.view(np.uint8), records.data[: records.offsets[-1]])))


def _from_scratch(kept: _Bands, band: int, rows: Array) -> Records:
    place, first = kept.places[band], rows[0] - kept.starts[band]
    rows = rows - rows[0]
    start = np.array([place + _OFFSET_BYTES * first])
    offsets = place + kept.scratch.read(start, start + _OFFSET_BYTES * (rows[-1] + 2)).view(np.int64)
    starts, stops = runs(rows)
    return Records(offsets_of(offsets[rows + 1] - offsets[rows]), kept.scratch.read(offsets[starts], offsets[stops]))
