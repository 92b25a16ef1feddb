"""The cells that a query selects."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cellfeed_proto.errors import Error, short, some
from cellfeed_proto.keyed import digest
from cellfeed_proto.native import Array
from cellfeed_proto.v1 import feed_pb2 as pb
from cellfeed_server.dataset.dataset import SLAB, Dataset, Work
from cellfeed_server.query import splits
from cellfeed_server.query.filters import Filter


@dataclass(eq=False)
class Selection:
    n_cells: int  # Of the dataset.
    listed: Array | None  # In the order asked for; None for every cell.
    ascending: bool = True
    warnings: tuple[str, ...] = ()

    def __len__(self) -> int:
        return self.n_cells if self.listed is None else len(self.listed)

    @property
    def nbytes(self) -> int:
        return 0 if self.listed is None else self.listed.nbytes * (1 if self.ascending else 2)

    @cached_property
    def sorted(self) -> Array | None:
        rows = self.listed if self.ascending or self.listed is None else np.sort(self.listed)
        return None if len(self) == self.n_cells else rows

    def rows(self) -> Array:
        """Ascending."""
        return np.arange(self.n_cells, dtype=row_type(self.n_cells)) if self.sorted is None else self.sorted

    def digest(self, keep_order: bool) -> str:
        rows = self.listed if keep_order and not self.ascending else self.sorted
        if rows is None:
            return "all"
        return digest(*(digest(rows[start : start + SLAB].astype("<i8")) for start in range(0, len(rows), SLAB)))


def row_type(n_cells: int) -> type[np.signedinteger]:
    return np.int32 if n_cells < 1 << 31 else np.int64


def select(dataset: Dataset, wanted: pb.Selection, layer: str | None, work: Work) -> Selection:
    """Raises if no cell is selected."""
    identity = ("selection", digest(wanted.SerializeToString()), layer)
    return dataset.memo.get(identity, lambda: _select(dataset, wanted, layer, work))


def _select(dataset: Dataset, wanted: pb.Selection, layer: str | None, work: Work) -> Selection:
    n, kind = dataset.n_cells, row_type(dataset.n_cells)
    if not n:
        raise Error("it has no cells; serve a source that has some")
    test = Filter(wanted.where) if wanted.where.strip() else None
    rows = _listed(wanted.rows, n).astype(kind) if wanted.HasField("rows") else None
    if test is not None:
        mask = test.mask(lambda name: dataset.column(name, layer, work))
        rows = np.flatnonzero(mask).astype(kind) if rows is None else rows[mask[rows]]
        if not len(rows):
            raise Error(f"filter {short(test.text, 120)} selects no cell; {(test.hints or ['loosen it'])[0]}")
    if wanted.HasField("split"):
        split = wanted.split
        assigned = splits.assign(dataset, split, layer, work)
        parts = assigned if rows is None else assigned[rows]
        if count := int((parts == splits.NO_VALUE).sum()):
            remedy = f'leave them out with where="attr({split.by!r}) != None"'
            raise Error(f"{count:,} selected cells have no {split.by!r} to split by; {remedy}")
        if len(unlisted := np.flatnonzero(parts == splits.UNLISTED)):
            labels = (
                dataset.column(split.by, layer, work).decoded(unlisted if rows is None else rows[unlisted]).unique()
            )
            raise Error(f"no part of the split lists {some(labels.to_pylist())}; list them, or make one part 'rest'")
        mine = parts == splits.part_names(split).index(split.take)
        rows = np.flatnonzero(mine).astype(kind) if rows is None else rows[mine]
        if not len(rows):
            raise Error(f"part {short(split.take)} of the split is empty among the selected cells; loosen the filter")
    warnings = () if test is None else tuple(f"filter {short(test.text, 120)}: {hint}" for hint in test.hints)
    return Selection(n, rows, rows is None or bool((rows[1:] > rows[:-1]).all()), warnings)


def _listed(data: bytes, n_cells: int) -> Array:
    if len(data) % 8 or not data:
        raise Error("rows is empty, or is not whole int64 values; list at least one row")
    rows = np.frombuffer(data, "<i8")
    if rows.min() < 0 or rows.max() >= n_cells:
        raise Error(f"rows has {rows.min() if rows.min() < 0 else rows.max()}; give numbers from 0 to {n_cells - 1}")
    seen = np.zeros(n_cells, np.bool_)
    seen[rows] = True
    if np.count_nonzero(seen) < len(rows):
        ordered = np.sort(rows)
        twice = ordered[1:][ordered[1:] == ordered[:-1]][0]
        raise Error(f"rows has {twice} more than once; list each row once, or draw with Weighted")
    return rows
