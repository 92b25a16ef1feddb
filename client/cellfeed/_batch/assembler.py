"""Makes batches of received rows: their matrices, through the steps, and their obs columns.

It works on a run of batches at once, since Python's share of the work is much the same for any number of cells.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cellfeed import _checks as check
from cellfeed._arrays import Csr, cast, unpack
from cellfeed._batch.layouts import Layout, Part
from cellfeed._memory import Buffers, Cut
from cellfeed._options import Labels, Text
from cellfeed._steps import TOTALS
from cellfeed._steps.pipeline import Pipeline
from cellfeed._transport.rows import ADDRESS, COUNT, MISSING, SIZE, WEIGHT, Columns, Rows, picked
from cellfeed_proto import frames, limits
from cellfeed_proto.errors import Error, short, some
from cellfeed_proto.findings import Finding, Subject
from cellfeed_proto.keyed import draw, key
from cellfeed_proto.labels import find
from cellfeed_proto.native import Array, kernel
from cellfeed_proto.v1 import feed_pb2 as pb

Wanted = str | Labels | Text
_DENSE_IDS = 1 << 24
Batch = dict[str, Any]
Run = dict[str, Any]  # Has a batch's keys, with a `Part` in place of each array.
_PER_CELL = key("preprocess", "per cell")
_KINDS = ("", frames.CONTROLS, frames.NEIGHBORS)
_OWN_DRAW = 1 << 33  # Apart from the draws of every other step.


class Epoch(NamedTuple):
    """What random choices are keyed on, beside a position. Positions past `length` lie in later epochs."""

    number: int
    length: int = limits.POSITION  # For rows that the caller lists, which come in no sets.

    @property
    def is_listed(self) -> bool:
        return self.length == limits.POSITION


def wanted_columns(obs: Any) -> dict[str, Wanted]:
    columns: dict[str, Wanted] = {}
    for item in check.items("obs", obs):
        if not isinstance(item, str | Labels | Text):
            raise Error(f"obs has {short(item)}; give column names, Labels(...) or Text(...)")
        name = check.text("an entry of obs", item) if isinstance(item, str) else item.column
        if columns.setdefault(name, Text(name) if item == "feed_name" else item) not in (item, Text("feed_name")):
            raise Error(f"obs asks for {name!r} in two forms; keep one")
    return columns


def field_name(name: str, wanted: Wanted) -> str:
    if isinstance(wanted, str):
        return f"obs/{name}"
    return f"labels/{name}" if isinstance(wanted, Labels) else f"text/{name}"


class BatchColumn(NamedTuple):
    name: str
    field: str
    is_text: bool
    nullable: bool
    categories: list[Any] | None = None
    ids: Array | None = None  # For each of the server's codes, with the missing one last.
    unknown: list[Any] | None = None  # Labels that selected cells have and the vocabulary lacks.
    findings: tuple[Finding, ...] = ()

    @property
    def pinned(self) -> bool:
        """Whether the user chose its codes."""
        return self.field.startswith("labels/")

    @classmethod
    def of(cls, name: str, wanted: Wanted, field: pb.Prepared.Field) -> "BatchColumn":
        column = cls(name, field.name, isinstance(wanted, Text), field.nullable)
        if not field.labels:
            return column
        served = frames.read_table(field.labels).column(0).combine_chunks()
        labels = served.to_pylist()
        if not isinstance(wanted, Labels):
            return column._replace(categories=labels, ids=np.append(np.arange(len(labels)), -1))
        vocab: dict[Any, int] = dict(wanted.vocab)
        found = dict(zip(find(vocab, served), vocab.values(), strict=True))
        ids = [vocab.get(label, found.get(place)) for place, label in enumerate(labels)]
        unknown = [
            label for label, id_, used in zip(labels, ids, field.selected[1:], strict=True) if id_ is None and used
        ]
        if unknown and wanted.unknown == "error":
            raise Error(
                f"column {name!r} has labels that its vocab lacks: {some(unknown)}; add them, or pass unknown=<id>"
            )
        other = wanted.missing if wanted.unknown == "error" else wanted.unknown
        table = np.array([*(other if id_ is None else id_ for id_ in ids), wanted.missing], np.int64)
        by_id = {id_: label for label, id_ in reversed(vocab.items())}
        top = max(by_id, default=-1)
        categories = [by_id.get(id_) for id_ in range(top + 1)] if top < _DENSE_IDS else None
        findings = []
        if unknown and all(id_ is None for id_ in ids):
            cause = f"the vocab of column {name!r} has none of its labels, such as {some(unknown, 3)}"
            remedy = "spell them alike, in the vocab or with the option relabel"
            findings.append(Finding("unknown_label", cause, remedy, Subject("column", name)))
        return column._replace(categories=categories, ids=table, unknown=unknown, findings=tuple(findings))


def batch_of(run: Run, number: int) -> Batch:
    return {name: batch_of(part, number) if type(part) is dict else part(number) for name, part in run.items()}


class _Cells(NamedTuple):
    """A run's own cells, or its companions of one kind."""

    cut: Cut
    columns: Columns
    matrices: dict[str, Csr]


class _Edges(NamedTuple):
    cut: Cut
    ends: Array  # Each batch's `edge_index`, flat.
    weights: Array


class UnpackedRun(NamedTuple):
    """A run that needs its frames no longer."""

    cells: _Cells
    companions: dict[str, _Cells]
    edges: _Edges | None
    rows: Rows | None  # Kept only for steps that read the frames' text.


class Assembler:
    """It holds no state, so any thread may use it."""

    def __init__(
        self,
        prepared: pb.Prepared,
        columns: Sequence[BatchColumn],
        pipeline: Pipeline,
        layout: Layout,
        seed: int,
        set_size: int | None,
    ) -> None:
        self._set_size = set_size
        self._columns = columns
        self._pipeline = pipeline
        self._layout = layout
        self._width = len(prepared.genes)
        self._n_cells = prepared.dataset_cells
        self._keys = {kind: key("preprocess", kind and f"{kind}/", seed) for kind in _KINDS}
        self._arrays = [field.name for field in prepared.fields if field.name.startswith("obsm/")]
        self._widths = {field.name: len(field.features) or self._width for field in prepared.fields}
        self._matrices = []
        for field in prepared.fields:
            if field.packed:
                dtype = layout.resolve(field.dtype, field.name == "X" and pipeline.scales)
                # Whole numbers cannot overflow float32, so they are unpacked straight into it.
                direct = dtype == "float32" and field.packed.startswith("int")
                self._matrices.append((field.name, field.packed, "float32" if direct else field.packed, dtype))

    @property
    def own_step(self) -> Callable[[Batch, Array], Any] | None:
        return self._pipeline.recipe.own

    def rehearse(self, no_rows: Rows) -> None:
        """Loads or compiles the kernels."""
        buffers = Buffers()
        unpacked = self.unpack(no_rows, Cut.whole(0), buffers)
        batch_of(self.finish(unpacked, Epoch(0, 1), buffers), 0)

    def unpack(self, rows: Rows, cut: Cut, buffers: Buffers) -> UnpackedRun:
        """A step of its own, so that a frame in shared memory goes back to the server before the slower work."""
        cells = self._unpack(rows.columns, cut, buffers)
        companions = {}
        edges = None
        for kind, columns in rows.companions.items():
            if kind == frames.CONTROLS:
                companions[kind] = self._unpack({**columns, "position": rows.columns["position"]}, cut, buffers)
            else:
                distinct, their_cut, edges = self._distinct(columns, rows.columns, cut)
                companions[kind] = self._unpack(distinct, their_cut, buffers)
        return UnpackedRun(cells, companions, edges, rows if self._pipeline.recipe.from_text else None)

    def _distinct(self, linked: Columns, own: Columns, cut: Cut) -> tuple[Columns, Cut, _Edges]:
        """Each batch's neighbours once, in ascending order, and its edges from those to its cells.

        A neighbour has the position of the first cell that it belongs to.
        """
        counts = own[COUNT + frames.NEIGHBORS]
        cell = np.arange(len(counts)).repeat(counts)
        edge_starts = np.concatenate(([0], counts.cumsum()))[cut.edges]
        n_edges = np.diff(edge_starts)
        batch = np.arange(cut.batches).repeat(n_edges)
        names, firsts, places = np.unique(batch * self._n_cells + linked["index"], True, True)
        starts = names.searchsorted(np.arange(cut.batches + 1) * self._n_cells)
        index = np.empty(2 * len(cell), np.int64)
        in_first_row = np.arange(len(cell)) + edge_starts[batch]
        index[in_first_row] = places - starts[batch]
        index[in_first_row + n_edges[batch]] = cell - cut.edges[batch]
        distinct = {**picked(linked, firsts), "position": own["position"][cell[firsts]]}
        return distinct, Cut(starts), _Edges(Cut(edge_starts), index, linked[WEIGHT])

    def _unpack(self, columns: Columns, cut: Cut, buffers: Buffers) -> _Cells:
        matrices = {}
        for name, packed, working, dtype in self._matrices:
            sizes = columns[SIZE + name]
            unpacked = partial(unpack, columns[ADDRESS + name], sizes, packed, self._widths[name], working, buffers)
            if name == "X":
                matrices[name] = self._pipeline.matrix(unpacked, columns.get(TOTALS), len(sizes), working, dtype)
            else:
                matrices[name] = unpacked()
        return _Cells(cut, columns, matrices)

    def finish(self, unpacked: UnpackedRun, epoch: Epoch, buffers: Buffers) -> Run:
        cells = unpacked.cells
        run = self._parts(cells, self._random_keys(cells.columns, "", epoch), buffers)
        if self._set_size is not None:
            size = 1 if epoch.is_listed else self._set_size
            run["resampled"] = self._layout.array(_repeats(cells.columns["index"], size), cells.cut, buffers)
        for kind, theirs in unpacked.companions.items():
            run[kind] = self._parts(theirs, self._random_keys(theirs.columns, kind, epoch), buffers)
        if (edges := unpacked.edges) is not None:
            shapes: list[tuple[int, ...]] = [(2, count) for count in np.diff(edges.cut.edges).tolist()]
            run["edge_index"] = self._layout.array(edges.ends, Cut(2 * edges.cut.edges, shapes), buffers)
            run["edge_weight"] = self._layout.array(edges.weights, edges.cut, buffers)
        return run

    def seeds(self, unpacked: UnpackedRun, epoch: Epoch) -> list[Array]:
        """For the caller's own step, by batch."""
        seeds = self._random_keys(unpacked.cells.columns, "", epoch)
        _own_seeds(seeds)
        return np.split(seeds, unpacked.cells.cut.edges[1:-1])

    def _parts(self, cells: _Cells, keys: Array, buffers: Buffers) -> Run:
        by_cell = partial(self._layout.array, cut=cells.cut, buffers=buffers)
        columns = cells.columns
        run = self._matrix_parts(cells, keys, buffers)
        for name, encode in self._pipeline.recipe.from_text.items():
            parts = encode(columns[ADDRESS + name], columns[SIZE + name], keys, buffers)
            run.update((part, by_cell(values)) for part, values in parts.items())
        if self._arrays:
            run["obsm"] = {name.removeprefix("obsm/"): by_cell(columns[name]) for name in self._arrays}

        run["obs"] = {}
        for column in self._columns:
            values = columns[column.field]
            values = values if column.ids is None else column.ids[values]
            run["obs"][column.name] = _texts(values, cells.cut) if column.is_text else by_cell(values)
            if column.nullable:
                run.setdefault("obs_missing", {})[column.name] = by_cell(columns[MISSING + column.field])
        run["index"] = by_cell(columns["index"])
        return run

    def _random_keys(self, columns: Columns, kind: str, epoch: Epoch) -> Array:
        """One for each cell. They are left unset if no step draws."""
        positions = columns["position"]
        if kind == frames.NEIGHBORS:  # Cells share one, so within an epoch it is keyed on its row.
            positions = positions // epoch.length * self._n_cells + columns["index"]
            epoch = Epoch(epoch.number, self._n_cells)
        keys = np.empty(len(positions), np.uint64)
        if self._pipeline.recipe.per_cell:
            _cell_keys(_PER_CELL, columns["index"], keys)
        elif self._pipeline.recipe.is_random:
            _row_keys(self._keys[kind], *epoch, positions, keys)
        return keys

    def _matrix_parts(self, cells: _Cells, keys: Array, buffers: Buffers) -> Run:
        layout = self._layout
        run: Run = {}
        for name, _, _, dtype in self._matrices:
            matrix = cells.matrices.pop(name)
            if name == "X":
                matrix = self._pipeline.thinned(matrix, cells.columns.get(TOTALS), keys, dtype)
                if self._pipeline.tokeniser is not None:
                    run.update(self._tokens(self._pipeline.tokens(matrix, cells.cut, keys, buffers), dtype, buffers))
                    continue
            if matrix.values.dtype != np.dtype(dtype if dtype != "bfloat16" else "V1"):
                matrix = matrix._replace(values=cast(matrix.values, dtype, name)).without_zeros()
            laid_out = layout.matrix(matrix, self._widths[name], cells.cut, buffers, dtype)
            if name == "X":
                run[name] = laid_out
                continue
            group, _, inner = name.partition("/")
            run.setdefault(group, {})[inner] = laid_out
            if name.startswith(frames.MODALITIES):
                present = cells.columns[frames.PRESENT + inner] != 0
                run.setdefault("present", {})[inner] = layout.array(present, cells.cut, buffers)
        return run

    def _tokens(self, tokens: dict[str, tuple[Array, Cut]], dtype: str, buffers: Buffers) -> Run:
        parts = {}
        for part, (values, cut) in tokens.items():
            if part == "values" or (part == "labels" and self._pipeline.recipe.masks_values):
                parts[part] = self._layout.array(cast(values, dtype, "X"), cut, buffers, dtype)
            else:
                parts[part] = self._layout.array(values, cut, buffers)
        return parts


def _texts(values: Array, cells: Cut) -> Part:
    piece = cells.views(values)
    return lambda number: piece(number).tolist()


def _repeats(rows: Array, set_size: int) -> Array:
    """True for each cell that has come before in its set."""
    sets = rows.reshape(-1, set_size)
    order = np.argsort(sets, axis=1, kind="stable")
    repeats = np.zeros(sets.shape, np.bool_)
    np.put_along_axis(repeats, order[:, 1:], np.diff(np.take_along_axis(sets, order, 1)) == 0, 1)
    return repeats.reshape(-1)


@kernel
def _cell_keys(base: np.uint64, index: Array, keys: Array) -> None:
    for i in range(len(keys)):
        keys[i] = draw(base, index[i])


@kernel
def _row_keys(base: np.uint64, epoch: int, length: int, positions: Array, keys: Array) -> None:
    for i in range(len(keys)):
        keys[i] = draw(draw(base, epoch + positions[i] // length), positions[i] % length)


@kernel
def _own_seeds(keys: Array) -> None:
    for i in range(len(keys)):
        keys[i] = draw(keys[i], _OWN_DRAW)
