"""From the order that a query names to a plan, by way of the columns it samples on."""

from dataclasses import dataclass, replace

import numpy as np

from cellfeed_proto import limits
from cellfeed_proto.errors import Error, nearest, short, some
from cellfeed_proto.keyed import digest
from cellfeed_proto.labels import find
from cellfeed_proto.native import Array
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.dataset.builds import BUILDS
from cellfeed_server.dataset.columns import JoinedColumn
from cellfeed_server.dataset.text import as_text
from cellfeed_server.plan import Plan
from cellfeed_server.plan.groups import GroupedPlan, Groups
from cellfeed_server.plan.shuffle import BucketedPlan, SequentialPlan, ShufflePlan
from cellfeed_server.plan.weighted import MixturePlan, WeightedPlan
from cellfeed_server.query.auto_shuffle import choose_shuffle
from cellfeed_server.query.classes import number_classes, widened_digest
from cellfeed_server.query.grouping import Grouping, group
from cellfeed_server.query.selection import Selection, Selector

_WEIGHT_BYTES, _CLASS_BYTES = 28, 14  # For each cell, at the peak of a build.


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
        case "sequential":
            return Planned(SequentialPlan(len(selection), selection.listed), len(selection))
        case "shuffle":
            return _shuffled(selector, order, order.shuffle, selection)
        case "auto_shuffle":
            limits.within("window", order.auto_shuffle.window, limits.WINDOW)
            track = selector.dataset.matrix_track(query.layer) if query.HasField("layer") else None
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
