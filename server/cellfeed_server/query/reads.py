"""How many times over an epoch would read its source. That decides what scratch keeps, and the advice on speed."""

from functools import reduce
from typing import NamedTuple

import numpy as np

from cellfeed_proto.errors import size_text
from cellfeed_proto.findings import Finding
from cellfeed_proto.native import Array
from cellfeed_server.lazy import cached_property
from cellfeed_server.plan import Plan
from cellfeed_server.store import policy
from cellfeed_server.store.store import Store
from cellfeed_server.store.track import Track

_TOO_OFTEN = 2.0
_SAMPLED_WINDOWS = 64
_SAMPLED_POSITIONS = 1 << 17


class _Footprint(NamedTuple):
    """What a query's cells take of one track."""

    page_rows: int  # In the pages that hold any of them.
    share: float  # Of the track's bytes, in those pages.


class Reads:
    """Estimates for one query under any seed. Each is made once, when it is first needed. Any thread may call.

    `served` has lists of ascending rows that cover all that the plan may give, or is None for every cell.
    """

    def __init__(self, store: Store, plan: Plan, tracks: list[Track], served: list[Array] | None) -> None:
        self._store = store
        self._plan = plan
        self._tracks = tracks
        self._served = served
        self._one_pass: dict[Track, float] = {}
        self._one_epoch: dict[tuple[Track, int], float] = {}

    def predict(self, row_bytes: float, replicas: int) -> tuple[float, list[Finding]]:
        """Source bytes read in a first epoch over those of one pass, by the store's policy; and advice, if many."""
        if not self._tracks:
            return 1.0, []
        store = self._store
        track = self._tracks[0]
        needed = self._needed_bytes() // replicas

        def forecast(disk: int) -> tuple[int, float]:
            return policy.forecast(store.budget.limit, disk, needed, self._plan.window_rows, row_bytes / replicas)

        window, cached = forecast(store.disk.limit if store.disk is not None and not store.disk.paused else 0)
        if store.scratch is not None and not store.scratch.paused and self._is_worth_keeping(track, window, cached):
            window, cached = forecast(store.scratch.limit)
        factor = self._factor(track, window, cached)
        if factor < _TOO_OFTEN:
            return factor, []
        chunk = max(round(segment.chunk_rows) for segment in track.segments)
        cause = (
            f"each epoch will read the source about {factor:.1f} times over: its chunks hold up to {chunk:,} rows and "
            f"the server cannot cache its {size_text(needed)}"
        )
        remedy = (
            "give the server more --memory, or a --cache-dir on a disk with room, "
            'or use Shuffle("auto"), with a smaller window if need be'
        )
        return factor, [Finding("repeated_reads", cause, remedy)]

    def calls_for_scratch(self, track: Track, window: int, row_bytes: float, replicas: int) -> bool:
        """Whether a job that loads `window` positions at a time would read a track several times over without it."""
        if self._store.scratch is None:
            return False
        needed = self._needed_bytes() // replicas
        _, cached = policy.forecast(self._store.budget.share_of_a_job, 0, needed, window, row_bytes / replicas)
        return self._is_worth_keeping(track, window, cached)

    def rereads_for(self, track: Track, rows: Array) -> bool:
        """As `calls_for_scratch`, for a job that goes on asking for lists of rows like this one."""
        if self._store.scratch is None or self._needed_bytes() <= self._store.budget.share_of_a_job / 2:
            return False
        distinct = np.unique(rows)
        is_scattered = track.chunk_rows_touched(distinct) >= _TOO_OFTEN * len(distinct)
        return is_scattered and not all(segment.whole_pass for segment in track.segments)

    def _is_worth_keeping(self, track: Track, window: int, cached: float) -> bool:
        """Scratch takes whole pages, which for a few scattered cells is more reading than it saves."""
        return (
            self._factor(track, window, cached) >= _TOO_OFTEN
            and self._read_in_an_epoch(track, window) > self._footprints[track].page_rows
            and not all(segment.whole_pass for segment in track.segments)  # Their rows are in scratch already.
        )

    def _factor(self, track: Track, window: int, cached: float) -> float:
        if cached >= 1:
            return 1.0
        return cached + (1 - cached) * self._read_in_an_epoch(track, window) / self._read_in_a_pass(track)

    def _needed_bytes(self) -> int:
        return int(sum(track.total_bytes * footprint.share for track, footprint in self._footprints.items()))

    @cached_property
    def _footprints(self) -> dict[Track, _Footprint]:
        return {track: self._footprint(track) for track in self._tracks}

    def _footprint(self, track: Track) -> _Footprint:
        if self._served is None:
            return _Footprint(track.n_rows, 1.0)
        pages = reduce(np.union1d, map(track.pages_holding, self._served))
        rows = int(np.diff(track.page_starts)[pages].sum())
        return _Footprint(rows, float(track.page_bytes(pages).sum()) / max(track.total_bytes, 1))

    def _read_in_a_pass(self, track: Track) -> float:
        """In rows' worth of chunks."""
        if self._served is None:
            return track.n_rows
        if track not in self._one_pass:
            self._one_pass[track] = max(map(track.chunk_rows_touched, self._served))
        return self._one_pass[track]

    def _read_in_an_epoch(self, track: Track, window: int) -> float:
        """In rows' worth of chunks, with nothing cached. From those that the first few windows touch."""
        if (track, window) not in self._one_epoch:
            plan = self._plan
            starts = range(0, plan.length, window)[: min(max(1, _SAMPLED_POSITIONS // window), _SAMPLED_WINDOWS)]
            sample = [plan.rows(0, start, min(start + window, plan.length)) for start in starts]
            touched = sum(track.chunk_rows_touched(np.unique(rows)) for rows in sample)
            self._one_epoch[track, window] = touched * plan.length / sum(rows.shape[1] for rows in sample)
        return self._one_epoch[track, window]
