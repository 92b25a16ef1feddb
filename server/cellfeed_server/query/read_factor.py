"""Predicts how many times over an epoch will read its source, by the store's own policy."""

import numpy as np

from cellfeed_proto.errors import size_text
from cellfeed_proto.findings import Finding
from cellfeed_proto.native import Array
from cellfeed_server.plan import Plan
from cellfeed_server.store import policy
from cellfeed_server.store.store import Store
from cellfeed_server.store.track import Track

_WARN_AT_FACTOR = 2.0
_SAMPLED_WINDOWS, _SAMPLED_POSITIONS = 64, 1 << 17


def predict_reads(
    store: Store, tracks: list[Track], plan: Plan, rows: Array | None, row_bytes: float, replicas: int
) -> tuple[float, list[Finding]]:
    """Source bytes read in a first epoch over those of one pass; and advice, if that is many."""
    if not tracks:
        return 1.0, []
    track, disk = tracks[0], store.disk.limit if store.disk is not None and not store.disk.paused else 0
    pages = np.arange(track.n_pages) if rows is None else track.pages_holding(rows)
    needed = int(track.page_bytes(pages).sum()) // replicas
    size, cached = policy.forecast(store.budget.limit, disk, needed, plan.window_rows, row_bytes / replicas)
    if cached >= 1:
        return 1.0, []
    factor = cached + (1 - cached) * _uncached_factor(track, plan, rows, size)
    if factor < _WARN_AT_FACTOR:
        return factor, []
    chunk = max(round(segment.chunk_rows) for segment in track.segments)
    cause = (
        f"each epoch will read the source about {factor:.1f} times over: its chunks hold up to {chunk:,} rows and the "
        f"server cannot cache its {size_text(needed)}"
    )
    remedy = 'give the server more --memory or a --cache-dir, or use Shuffle("auto"), with a smaller window if need be'
    return factor, [Finding("repeated_reads", cause, remedy)]


def _uncached_factor(track: Track, plan: Plan, rows: Array | None, size: int) -> float:
    """From the chunks that the first few windows of `size` positions touch."""
    starts = range(0, plan.length, size)[: min(max(1, _SAMPLED_POSITIONS // size), _SAMPLED_WINDOWS)]
    windows = [plan.rows(0, start, min(start + size, plan.length)) for start in starts]
    touched = sum(track.chunk_rows_touched(np.unique(window)) for window in windows)
    one_pass = track.n_rows if rows is None else track.chunk_rows_touched(rows)
    return touched * plan.length / sum(window.shape[1] for window in windows) / one_pass
