"""From the order that a query names to a plan, by way of the columns it samples on."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cellfeed_proto import limits
from cellfeed_proto.errors import Error, nearest, short, some
from cellfeed_proto.keyed import digest
from cellfeed_proto.labels import find
from cellfeed_proto.native import Array
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.dataset.dataset import Dataset, Work
from cellfeed_server.dataset.text import as_text
from cellfeed_server.plan import Plan
from cellfeed_server.plan.grouped import Grouped
from cellfeed_server.plan.groups import Groups
from cellfeed_server.plan.shuffle import Sequential, Shuffle
from cellfeed_server.plan.weighted import Weighted
from cellfeed_server.query.selection import Selection, select


class Planned(NamedTuple):
    plan: Plan
    n_cells: int  # That the plan draws from.
    sampling: str = ""  # A hash of the column values that it depends on.
    controls: Array | None = None  # Every row that may come as a control.
    nbytes: int = 0


class Planner:
    def __init__(self, dataset: Dataset, query: pb.Query, layer: str | None, selection: Selection, work: Work) -> None:
        self._dataset, self._query, self._layer, self._selection, self._work = dataset, query, layer, selection, work
        self.warnings: list[str] = []

    def plan(self) -> Planned:
        order, selection, seed = self._query.order, self._selection, self._query.seed
        kind = order.WhichOneof("kind")
        if kind == "sequential":
            return Planned(Sequential(len(selection), selection.listed), len(selection))
        if kind == "shuffle":
            block, window = order.shuffle.block_size, order.shuffle.window
            limits.within("window", window, limits.WINDOW)
            limits.within("block_size", block, limits.EPOCH_LENGTH)
            if not block or not window:
                raise Error("block_size and window must be 1 or more")
            return Planned(Shuffle(len(selection), selection.sorted, block, window, seed), len(selection))
        if kind is None:
            raise Error("the query has no order that this server knows; name one, or upgrade the server")
        return self._weighted(order.weighted) if kind == "weighted" else self._grouped(order.grouped)

    def _classes(self, names: Sequence[str], rows: Array, required: int) -> tuple[Array, int]:
        """Numbers each distinct combination of values, in sorted order. The first `required` rows may lack none."""
        limits.within("the number of columns", len(names), limits.FIELDS)
        codes, count = np.zeros(len(rows), np.int64), 1
        for name in names:
            column = self._dataset.column(name, self._layer, self._work).as_labels()
            assert column.labels is not None
            values = column.values[rows]
            if lacking := int((values[:required] < 0).sum()):
                remedy = f'leave them out with where="attr({name!r}) != None"'
                raise Error(f"{lacking:,} selected cells have no {name!r} to sample by; {remedy}")
            codes, count = codes * (len(column.labels) + 1) + values + 1, count * (len(column.labels) + 1)
            if count > 4 * len(rows) + 1024:
                distinct, codes = np.unique(codes, return_inverse=True)
                count = len(distinct)
            else:
                renumbered = np.cumsum(np.bincount(codes, minlength=count) > 0) - 1
                codes, count = renumbered[codes], int(renumbered[-1]) + 1
        return codes, count

    def _names(self, columns: Sequence[str], rows: Array) -> list[pa.Array]:
        return [as_text(self._dataset.column(name, self._layer, self._work).decoded(rows)) for name in columns]

    def _weighted(self, order: pb.Order.Weighted) -> Planned:
        rows, classes = self._selection.rows(), None
        length = order.cells if order.HasField("cells") else len(rows)
        limits.within("cells", length, limits.EPOCH_LENGTH)
        if not length or (order.HasField("column") and order.by) or (order.shares and len(order.by) != 1):
            raise Error("Weighted takes cells above 0, and either by= with shares for its labels or a weights column")
        if order.HasField("column"):
            column = self._dataset.column(order.column, self._layer, self._work)
            if column.labels is not None:
                raise Error(f"weights column {order.column!r} holds labels, not numbers; pass it as by=")
            weights = np.where(column.missing()[rows], np.nan, column.values[rows].astype(np.float64))
            mark = digest(weights)
        else:
            codes, count = self._classes(order.by, rows, len(rows))
            classes = Groups.of(rows, codes, count)
            weights = self._shares(order, classes) if order.shares else np.ones(count)
            mark = digest(codes, weights)
        if not (np.isfinite(weights) & (weights >= 0)).all() or not weights.any():
            what = f"column {order.column!r}" if classes is None else "the mapping"
            raise Error(
                f"the weights in {what} must be present, finite, not negative and not all 0; filter or mend them"
            )
        plan = Weighted(length, rows, classes, weights, self._query.seed)
        return Planned(plan, len(rows), mark, nbytes=rows.nbytes + weights.nbytes)

    def _shares(self, order: pb.Order.Weighted, classes: Groups) -> Array:
        by, names = order.by[0], sorted(order.shares)
        column = self._dataset.column(by, self._layer, self._work).as_labels()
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

    def _grouped(self, order: pb.Order.Grouped) -> Planned:
        limits.within("the size of a set", order.size, limits.BATCH_SIZE)
        if not order.size or not order.by:
            raise Error("Grouped needs at least one column in by, and a size of 1 or more")
        rows, pools, pool_of = self._selection.rows(), None, None
        if order.HasField("controls"):
            rows, pools, pool_of = self._pools(order.controls, rows)
        codes, count = self._classes(order.by, rows, len(rows))
        groups, marks = Groups.of(rows, codes, count), [codes]
        controls = None
        if pools is not None and pool_of is not None:
            controls = pools, Groups.of(pool_of, codes, count).members
            marks += [rows.astype(np.int64), pool_of, pools.offsets, pools.members.astype(np.int64)]
        plan = Grouped(groups, order.size, order.drop_short, controls, self._query.seed)
        limits.within("the epoch's length", plan.length, limits.EPOCH_LENGTH, "lower the size of a set")
        if not plan.length:
            raise Error(
                f"no group has {order.size:,} cells (the largest has {groups.sizes.max():,}); lower size, or resample"
            )
        paired = None if pools is None else pools.members
        return Planned(plan, len(rows), digest(*marks), paired, rows.nbytes * (1 if pools is None else 3))

    def _pools(self, controls: pb.Order.Controls, rows: Array) -> tuple[Array, Groups, Array]:
        """The rows that have controls, the pools of controls, and each of those rows' pool."""
        wanted = pb.Selection()
        if not controls.cross_split:
            wanted.CopyFrom(self._query.selection)
        wanted.where = controls.where
        if not controls.where.strip():
            raise Error("Controls needs a filter that says which cells are controls")
        if wanted.HasField("split") and wanted.split.HasField("by"):
            wanted.where = f"(\n{controls.where}\n) and attr({wanted.split.by!r}) != None"
        remedy = "" if controls.cross_split else "let them come from outside the split or rows with cross_split=True, "
        try:
            chosen = select(self._dataset, wanted, self._layer, self._work)
        except Error as error:
            within = wanted.HasField("split") or wanted.HasField("rows")
            raise type(error)(f"no controls: {error}" + (f", or {remedy.rstrip(', ')}" if within else "")) from None
        candidates = chosen.rows()
        self.warnings += chosen.warnings
        codes, count = self._classes(controls.match, np.concatenate((rows, candidates)), len(rows))
        pools, pool_of = Groups.of(candidates, codes[len(rows) :], count), codes[: len(rows)].astype(rows.dtype)
        matched = pools.sizes[pool_of] > 0
        if not matched.any() or not (matched.all() or controls.drop_unmatched):
            values = [names[0].as_py() for names in self._names(controls.match, rows[~matched][:1])]
            raise Error(
                f"{int((~matched).sum()):,} cells have no control, such as those with "
                f"{short(dict(zip(controls.match, values, strict=True)), 200)}; {remedy}match on fewer columns, "
                "or leave them out with missing='drop'"
            )
        return rows[matched], pools, pool_of[matched]
