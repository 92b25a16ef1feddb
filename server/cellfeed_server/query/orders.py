"""From the order that a query names to a plan, by way of the columns it samples on and the chunks it reads."""

import math
from dataclasses import dataclass, replace

import numpy as np

from cellfeed_proto import limits
from cellfeed_proto.errors import Error, nearest, short, some
from cellfeed_proto.keyed import digest
from cellfeed_proto.labels import find
from cellfeed_proto.native import Array
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.arrow import as_text
from cellfeed_server.builds import BUILDS
from cellfeed_server.dataset.columns import JoinedColumn
from cellfeed_server.plan import Plan
from cellfeed_server.plan.groups import GroupedPlan, Groups
from cellfeed_server.plan.shuffle import BucketedPlan, SequentialPlan, ShufflePlan
from cellfeed_server.plan.weighted import MixturePlan, WeightedPlan
from cellfeed_server.query.groups import Grouping, group, number_classes, widened_digest
from cellfeed_server.query.selection import Selection, Selector
from cellfeed_server.store.track import Segment, Track

_WEIGHT_BYTES, _CLASS_BYTES = 28, 14  # For each cell, at the peak of a build.
_USUAL_BLOCK, _USUAL_WINDOW = 64, 65_536
_MOST_READ_TWICE = 0.15  # Of the chunks: those that two blocks share.
_SAMPLED_EDGES = 4_096
_SMALL_FILE_ROWS = 1 << 15
_BLOCKS_A_WINDOW, _FEWEST_BLOCKS, _SMALLEST_WINDOW = 64, 2, 4_096
# A window within all three, and its index, fits a server whose memory is a tenth of the data or 10 GiB.
_WINDOW_SHARE, _DATA_BYTES_A_POSITION, _WINDOW_BYTES = 1 / 32, 4_096, 4 << 30


@dataclass(eq=False)
class Planned:
    plan: Plan  # With seed 0.
    n_cells: int  # That the plan draws from.
    sampling: str = ""  # A hash of the column values that it depends on.
    nbytes: int = 0
    grouping: Grouping | None = None
    chosen: pb.Order.Shuffle | None = None  # For an order that left its numbers open.
    uses: object = None  # A shared result is kept for as long as something refers to it.

    @property
    def controls(self) -> Selection | None:
        """Every cell that may come as a control."""
        return None if self.grouping is None else self.grouping.candidates


def plan_order(selector: Selector, query: pb.Query, selection: Selection) -> Planned:
    """`selection` is what the query selects."""
    order = query.order
    match order.WhichOneof("kind"):
        case "sequential" | "listed":
            return Planned(SequentialPlan(len(selection), selection.listed), len(selection))
        case "shuffle":
            return _shuffled(selector, order, order.shuffle, selection)
        case "auto_shuffle":
            limits.within("window", order.auto_shuffle.window, limits.WINDOW)
            track = (
                selector.dataset.matrix_track(selector.dataset.layer(query.layer)) if query.HasField("layer") else None
            )
            chosen = choose_shuffle(track, selection, order.auto_shuffle.window)
            return replace(_shuffled(selector, order, chosen, selection), chosen=chosen)
        case "weighted":
            key = ("weights", selection.key, digest(order.SerializeToString(deterministic=True)))
            results = selector.dataset.results
            return results.get(key, lambda: _weighted(selector, order.weighted, selection), selector.work)
        case "grouped":
            return _grouped(selector, query, selection)
    raise Error("the query has no order that this server knows; name one, or upgrade the server")


def _shuffled(selector: Selector, order: pb.Order, shuffle: pb.Order.Shuffle, selection: Selection) -> Planned:
    limits.within("window", shuffle.window, limits.WINDOW)
    limits.within("block_size", shuffle.block_size, limits.EPOCH_LENGTH)
    if not shuffle.block_size or not shuffle.window:
        raise Error("block_size and window must be 1 or more")
    plan = ShufflePlan(len(selection), selection.sorted, shuffle.block_size, shuffle.window, 0)
    if not order.HasField("buckets"):
        return Planned(plan, len(selection))
    if not 1 <= order.buckets.size <= shuffle.window:
        raise Error(
            f"bucket_size={order.buckets.size} is wrong; give 1 or more, up to the window of {shuffle.window:,}"
        )
    column = selector.column(order.buckets.by)
    bucketed = BucketedPlan(plan, shuffle.window, column.values, order.buckets.size)
    return Planned(bucketed, len(selection), column.digest, uses=column)


def _weighted(selector: Selector, order: pb.Order.Weighted, selection: Selection) -> Planned:
    n, work = len(selection), selector.work
    length = order.cells if order.HasField("cells") else n
    limits.within("cells", length, limits.EPOCH_LENGTH)
    if not length or (order.HasField("column") and order.by) or (order.shares and len(order.by) != 1):
        raise Error("Weighted takes cells above 0, and either by= with shares for its labels or a weights column")
    if order.walk_classes and order.HasField("column"):
        raise Error("replace=False walks classes, and a column of weights makes none; pass by=, or replace=True")
    column, by = selector.column(order.column) if order.HasField("column") else None, selector.label_columns(order.by)
    if column is not None and column.labels is not None:
        raise Error(f"weights column {order.column!r} holds labels, not numbers; pass it as by=")
    with BUILDS.turn("weighing the cells", (_CLASS_BYTES if column is None else _WEIGHT_BYTES) * n, work):
        rows, classes = selection.rows(), None
        if column is not None:
            weights = np.empty(n)
            for slab in work.slabs(n):
                weights[slab] = np.where(column.missing(rows[slab]), np.nan, column.values[rows[slab]].astype(float))
            mark = digest(weights)
        else:
            codes, count = number_classes(by, rows, n, work)
            classes = Groups.of(rows, codes, count)
            weights = _shares(order, by[order.by[0]], classes) if order.shares else np.ones(count)
            mark = widened_digest((codes, np.int64), (weights, np.float64))
        if not (np.isfinite(weights) & (weights >= 0)).all() or not weights.any():
            what = f"column {order.column!r}" if classes is None else "the mapping"
            raise Error(
                f"the weights in {what} must be present, finite, not negative and not all 0; filter or mend them"
            )
        plan: MixturePlan | WeightedPlan
        if order.walk_classes and classes is not None:
            plan = MixturePlan(length, classes, weights)
        else:
            plan = WeightedPlan(length, rows, classes, weights, 0)
    return Planned(plan, n, mark, plan.nbytes)


def _shares(order: pb.Order.Weighted, column: JoinedColumn, classes: Groups) -> Array:
    by, names = order.by[0], sorted(order.shares)
    present = column.decoded(classes.members[classes.offsets[:-1]])
    shares, spelled = np.full(len(present), np.nan), as_text(present)
    for name, place in zip(names, find(names, present), strict=True):
        if place < 0 and order.shares[name]:
            hint = nearest(name, spelled.to_pylist())
            raise Error(f"weights has {short(name)}, which no selected cell has as {by!r}; {hint}")
        if place >= 0 and not np.isnan(shares[place]):
            raise Error(f"weights spells the label {short(spelled[place].as_py())} in two ways; list it once")
        if place >= 0:
            shares[place] = order.shares[name]
    if unlisted := spelled.filter(np.isnan(shares)).to_pylist():
        raise Error(f"weights has no entry for {some(unlisted)} of {by!r}; give each one, or 0 to leave it out")
    return shares


def _grouped(selector: Selector, query: pb.Query, selection: Selection) -> Planned:
    order = query.order.grouped
    limits.within("the size of a set", order.size, limits.BATCH_SIZE)
    if not order.size or not order.by:
        raise Error("Grouped needs at least one column in by, and a size of 1 or more")
    grouping = group(selector, query, selection)

    def build() -> Planned:
        groups = grouping.groups
        plan = GroupedPlan(groups, order.size, order.drop_short, grouping.controls, 0)
        limits.within("the epoch's length", plan.length, limits.EPOCH_LENGTH, "lower the size of a set")
        if not plan.length:
            raise Error(
                f"no group has {order.size:,} cells (the largest has {groups.sizes.max():,}); lower size, or resample"
            )
        return Planned(plan, len(groups.members), grouping.digest, plan.nbytes, grouping)

    # The plan keeps its grouping alive, so that no other has its id meanwhile.
    return selector.dataset.results.get(("sets", id(grouping), order.size, order.drop_short), build, selector.work)


def choose_shuffle(track: Track | None, selection: Selection, window: int) -> pb.Order.Shuffle:
    """A block with which an epoch with no cache reads each chunk about once. A `window` of 0 is chosen too.

    The choice rests on the data and the selection alone, so that replicas of any memory make the same one.
    """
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
