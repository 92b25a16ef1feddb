"""Makes batches of received rows."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cellfeed._batch import sparse
from cellfeed._batch.buffers import Buffers
from cellfeed._batch.columns import BatchColumn
from cellfeed._batch.layouts import Layout
from cellfeed._batch.one_hot import encode_one_hot
from cellfeed._batch.pipeline import Pipeline
from cellfeed._transport.rows import ADDRESS, MISSING, SIZE, Rows
from cellfeed_proto import frames
from cellfeed_proto.keyed import draw, key
from cellfeed_proto.native import Array, kernel
from cellfeed_proto.v1 import feed_pb2 as pb

Batch = dict[str, Any]
_PER_CELL = key("preprocess", "per cell")


class UnpackedBatch(NamedTuple):
    """A batch that needs its frames no longer."""

    columns: dict[str, Array]
    matrices: dict[str, sparse.Csr]
    rows: Rows | None  # Kept only for one-hot encoding, which reads the frames' text.


class Assembler:
    """It holds no state, so any thread may use it."""

    def __init__(
        self,
        prepared: pb.Prepared,
        columns: Sequence[BatchColumn],
        pipeline: Pipeline,
        layout: Layout,
        seed: int,
        paired: bool,
        set_size: int | None,
    ) -> None:
        self._set_size = set_size
        self._columns, self._pipeline, self._layout, self._paired = columns, pipeline, layout, paired
        self._width, self._length = len(prepared.genes), prepared.epoch_length
        self._keys = {prefix: key("preprocess", prefix, seed) for prefix in ("", frames.CONTROLS)}
        self._arrays = [field.name for field in prepared.fields if field.name.startswith("obsm/")]
        self._prefixes = ("", frames.CONTROLS) if paired else ("",)
        self._widths = {field.name: len(field.features) or self._width for field in prepared.fields}
        self._matrices = []
        for field in prepared.fields:
            if field.packed:
                dtype = layout.resolve(field.dtype, field.name == "X" and pipeline.scales)
                # Whole numbers cannot overflow float32, so they are unpacked straight into it.
                direct = dtype == "float32" and field.packed.startswith("int")
                self._matrices.append((field.name, field.packed, "float32" if direct else field.packed, dtype))

    def batch(self, rows: Rows, epoch: int, buffers: Buffers) -> Batch:
        return self.finish(self.unpack(rows, buffers), epoch, buffers)

    def unpack(self, rows: Rows, buffers: Buffers) -> UnpackedBatch:
        """A step of its own, so that a frame in shared memory goes back to the server before the slower work."""
        columns, matrices = rows.columns, {}
        for prefix in self._prefixes:
            for name, packed, working, dtype in self._matrices:
                addresses, sizes = columns[ADDRESS + prefix + name], columns[SIZE + prefix + name]
                unpack = partial(sparse.unpack, addresses, sizes, packed, self._widths[name], working, buffers)
                if name == "X":
                    totals = columns.get(prefix + "obs/feed_total")
                    matrices[prefix + name] = self._pipeline.matrix(unpack, totals, len(sizes), working, dtype)
                else:
                    matrices[prefix + name] = unpack()
        return UnpackedBatch(columns, matrices, None if self._pipeline.one_hot is None else rows)

    def finish(self, unpacked: UnpackedBatch, epoch: int, buffers: Buffers) -> Batch:
        batch = self._cells(unpacked, "", epoch, buffers)
        if self._set_size is not None:
            batch["resampled"] = self._layout.array(_repeats(unpacked.columns["index"], self._set_size))
        if self._paired:
            batch["controls"] = self._cells(unpacked, frames.CONTROLS, epoch, buffers)
        return batch

    def _cells(self, unpacked: UnpackedBatch, prefix: str, epoch: int, buffers: Buffers) -> Batch:
        layout, pipeline, columns = self._layout, self._pipeline, unpacked.columns
        batch: Batch = {}
        keys = np.empty(len(columns["position"]), np.uint64)
        if pipeline.per_cell:
            _cell_keys(_PER_CELL, columns[prefix + "index"], keys)
        elif pipeline.is_random:
            _row_keys(self._keys[prefix], epoch, self._length, columns["position"], keys)

        for name, _, _, dtype in self._matrices:
            matrix = unpacked.matrices.pop(prefix + name)
            if name == "X":
                matrix = pipeline.thinned(matrix, columns.get(prefix + "obs/feed_total"), keys, dtype)
            if name == "X" and pipeline.tokeniser is not None:
                for part, values in pipeline.tokens(matrix, keys, buffers).items():
                    is_values = part == "values" or (part == "labels" and pipeline.masks_values)
                    batch[part] = (
                        layout.array(sparse.cast(values, dtype, name), dtype) if is_values else layout.array(values)
                    )
                continue
            if matrix.values.dtype != np.dtype(dtype if dtype != "bfloat16" else "V1"):
                matrix = matrix._replace(values=sparse.cast(matrix.values, dtype, name)).without_zeros()
            group, _, inner = name.partition("/")
            target = batch if name == "X" else batch.setdefault(group, {})
            target[name if name == "X" else inner] = layout.matrix(matrix, self._widths[name], dtype, buffers)
            if name.startswith(frames.MODALITIES):
                batch.setdefault("present", {})[inner] = layout.array(columns[prefix + frames.PRESENT + inner] != 0)
        if (one_hot := pipeline.one_hot) is not None:
            name = f"{prefix}text/{one_hot.column}"
            batch["one_hot"] = layout.array(
                encode_one_hot(one_hot, columns[ADDRESS + name], columns[SIZE + name], keys, buffers)
            )
        if self._arrays:
            batch["obsm"] = {name.removeprefix("obsm/"): layout.array(columns[prefix + name]) for name in self._arrays}

        batch["obs"] = {}
        for column in self._columns:
            values = columns[prefix + column.field]
            values = values if column.ids is None else column.ids[values]
            batch["obs"][column.name] = values.tolist() if column.is_text else layout.array(values)
            if column.nullable:
                batch.setdefault("obs_missing", {})[column.name] = layout.array(
                    columns[MISSING + prefix + column.field]
                )
        batch["index"] = layout.array(columns[prefix + "index"])
        return batch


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
