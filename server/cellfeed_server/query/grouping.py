"""The groups, and pools of controls, that `Grouped` draws from. They depend on neither the seed nor the sets' size."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from cellfeed_proto.errors import Error, short
from cellfeed_proto.native import Array
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.dataset.builds import BUILDS
from cellfeed_server.dataset.columns import JoinedColumn
from cellfeed_server.dataset.text import as_text
from cellfeed_server.dataset.work import Work
from cellfeed_server.plan.groups import Groups
from cellfeed_server.query import splits
from cellfeed_server.query.classes import number_classes, widened_digest
from cellfeed_server.query.selection import Selection, Selector

_BYTES_A_CELL = 24  # At the peak of a build.
_CROSS_SPLIT = "let them come from outside the split or rows with cross_split=True"


@dataclass(eq=False)
class Grouping:
    groups: Groups
    digest: str
    controls: tuple[Groups, Array] | None = None  # The pools, and the pool of each entry of `groups.members`.
    candidates: Selection | None = None  # Every cell that may come as a control.

    @property
    def nbytes(self) -> int:
        return self.groups.nbytes + sum(part.nbytes for part in self.controls or ())


def group(selector: Selector, wanted: pb.Selection, selection: Selection, order: pb.Order.Grouped) -> Grouping:
    """`selection` is what `wanted` selects."""
    work, controls = selector.work, order.controls if order.HasField("controls") else None

    def build() -> Grouping:
        candidates = None if controls is None else _candidates(selector, wanted, controls)
        match, by = selector.label_columns(order.controls.match), selector.label_columns(order.by)
        n_cells = len(selection) + len(candidates or ())
        with BUILDS.turn("grouping the cells", _BYTES_A_CELL * n_cells, work):
            if candidates is not None:
                return _with_controls(selection, by, candidates, match, order.controls, work)
            rows = selection.rows()
            codes, count = number_classes(by, rows, len(rows), work)
            return Grouping(Groups.of(rows, codes, count), widened_digest((codes, np.int64)))

    identity = pb.Order.Grouped(by=order.by, controls=controls).SerializeToString()
    return selector.dataset.results.get(("groups", selection.key, identity), build, work)


def _candidates(selector: Selector, selected: pb.Selection, controls: pb.Order.Controls) -> Selection:
    if not controls.where.strip():
        raise Error("Controls needs a filter that says which cells are controls")
    wanted = pb.Selection()
    if not controls.cross_split:
        wanted.CopyFrom(selected)
    wanted.where = controls.where
    if (by := splits.columns_of(wanted.split)) and not wanted.split.HasField("missing"):
        wanted.where = " and ".join([f"(\n{controls.where}\n)", *(f"attr({name!r}) != None" for name in by)])
    try:
        return selector.select(wanted)
    except Error as error:
        within = wanted.HasField("split") or wanted.HasField("rows")
        raise type(error)(f"no controls: {error}" + (f", or {_CROSS_SPLIT}" if within else "")) from None


def _with_controls(
    selection: Selection, by: Mapping[str, JoinedColumn], candidates: Selection, match: Mapping[str, JoinedColumn],
    controls: pb.Order.Controls, work: Work,
) -> Grouping:  # fmt: skip
    rows = selection.rows()
    codes, count = number_classes(match, np.concatenate((rows, candidates.rows())), len(rows), work)
    pools, pool_of = Groups.of(candidates.rows(), codes[len(rows) :], count), codes[: len(rows)]
    if not (matched := (pools.sizes > 0)[pool_of]).all():
        if not matched.any() or not controls.drop_unmatched:
            raise _unmatched(rows[~matched], match, controls)
        rows, pool_of = rows[matched], pool_of[matched]
    codes, count = number_classes(by, rows, len(rows), work)
    digest = widened_digest(
        (codes, np.int64), (rows, np.int64), (pool_of, rows.dtype), (pools.offsets, np.int64), (pools.members, np.int64)
    )
    work.check()
    groups = Groups.of(rows, codes, count)
    return Grouping(groups, digest, (pools, groups.arrange(pool_of, codes)), candidates)


def _unmatched(rows: Array, match: Mapping[str, JoinedColumn], controls: pb.Order.Controls) -> Error:
    example = {name: as_text(column.decoded(rows[:1]))[0].as_py() for name, column in match.items()}
    remedy = "" if controls.cross_split else f"{_CROSS_SPLIT}, "
    return Error(
        f"{len(rows):,} cells have no control, such as those with {short(example, 200)}; "
        f"{remedy}match on fewer columns, or leave them out with missing='drop'"
    )
