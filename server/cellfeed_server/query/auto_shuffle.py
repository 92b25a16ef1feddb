"""Chooses a shuffle's block and window, so that an epoch with no cache reads each of the sources' chunks about once.

The choice rests on the data and the selection alone, so that every replica, whatever its memory, makes the same one.
"""

import math

import numpy as np

from cellfeed_proto import limits
from cellfeed_proto.native import Array
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.query.selection import Selection
from cellfeed_server.store.track import Segment, Track

_USUAL_BLOCK, _USUAL_WINDOW = 64, 65_536
_MOST_READ_TWICE = 0.15  # Of the chunks: those that two blocks share.
_SAMPLED_EDGES = 4_096
_SMALL_FILE_ROWS = 1 << 15
_BLOCKS_A_WINDOW, _FEWEST_BLOCKS, _SMALLEST_WINDOW = 64, 2, 4_096
# A window within all three, and its index, fits a server whose memory is a tenth of the data or 10 GiB.
_WINDOW_SHARE, _DATA_BYTES_A_POSITION, _WINDOW_BYTES = 1 / 32, 4_096, 4 << 30


def choose_shuffle(track: Track | None, selection: Selection, window: int) -> pb.Order.Shuffle:
    """A `window` of 0 is chosen too."""
    heights = np.array([_chunk_rows(segment) for segment in track.segments] if track else [1])
    if track is None or heights.max() <= 1:
        return pb.Order.Shuffle(block_size=_USUAL_BLOCK, window=window or _USUAL_WINDOW)
    most = window or _largest_window(track, len(selection))
    block = _smallest_block(track, heights)
    while 2 * block * _FEWEST_BLOCKS <= most and _read_twice(track, heights, selection, block) > _MOST_READ_TWICE:
        block *= 2
    blocks = max(min(most // block, max(_BLOCKS_A_WINDOW, _USUAL_WINDOW // block)), _FEWEST_BLOCKS)
    return pb.Order.Shuffle(block_size=block, window=window or min(blocks * block, limits.WINDOW))


def _is_one_chunk(segment: Segment) -> bool:
    """A small file that is read whole. A large one is read once and kept, in whatever order its rows are wanted."""
    return segment.whole_pass and segment.n_rows <= _SMALL_FILE_ROWS


def _chunk_rows(segment: Segment) -> float:
    if segment.whole_pass:
        return max(segment.n_rows, 1) if _is_one_chunk(segment) else 1
    return max(min(segment.chunk_rows, segment.n_rows), 1)


def _largest_window(track: Track, n_cells: int) -> int:
    row_bytes = max(sum(segment.row_bytes * segment.n_rows for segment in track.segments) / track.n_rows, 1)
    share = min(_WINDOW_SHARE, row_bytes / _DATA_BYTES_A_POSITION)
    return int(min(max(n_cells * share, _SMALLEST_WINDOW), _WINDOW_BYTES / row_bytes, limits.WINDOW))


def _smallest_block(track: Track, heights: Array) -> int:
    """Whole chunks of the height that most rows have."""
    distinct, kinds = np.unique(np.ceil(heights), return_inverse=True)
    usual = int(distinct[np.bincount(kinds, np.diff(track.segment_starts)).argmax()])
    return min(usual * math.ceil(_USUAL_BLOCK / usual), limits.WINDOW // _FEWEST_BLOCKS)


def _read_twice(track: Track, heights: Array, selection: Selection, block: int) -> float:
    """The rows of the chunks that a block's edge cuts, over those that a block spans. From a sample of the edges."""
    n_edges = (len(selection) - 1) // block
    if not n_edges:
        return 0.0
    edges = block * np.unique(np.linspace(1, n_edges, min(n_edges, _SAMPLED_EDGES)).astype(np.int64))
    places, rows = np.stack([edges - block, edges - 1, edges]), selection.sorted
    first, before, after = places if rows is None else rows[places].astype(np.int64)
    segments = np.searchsorted(track.segment_starts, after, "right") - 1
    start, height = track.segment_starts[segments], heights[segments]
    aligned = np.array([segment.aligned or segment.whole_pass for segment in track.segments])[segments]
    in_one_chunk = np.where(aligned, (before - start) // height == (after - start) // height, after - before < height)
    spanned = np.minimum(after - first, block * height)
    return float(height[in_one_chunk & (before >= start)].sum() / spanned.sum())
