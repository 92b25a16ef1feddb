"""Carries out GeneTokens."""

from collections.abc import Sequence

import numpy as np

from cellfeed._batch.buffers import Buffers
from cellfeed._batch.sparse import Csr
from cellfeed._batch.tokens import RowSorter, TokenIds, refuse_negative
from cellfeed._preprocess.gene_tokens import GeneTokens
from cellfeed_proto.keyed import below, draw, uniform
from cellfeed_proto.native import Array, Pointer, keep_alive, kernel, ptr


class GeneTokeniser:
    def __init__(self, step: GeneTokens, genes: Sequence[str]) -> None:
        assert isinstance(step.vocab, dict)
        self._step = step
        self.token_ids = TokenIds(genes, [step.vocab.get(gene) for gene in genes], len(step.vocab), step.unknown)

    def tokenise(self, matrix: Csr, keys: Array, buffers: Buffers) -> dict[str, Array]:
        step, ids = self._step, self.token_ids.ids
        values = matrix.values if matrix.values.dtype.kind == "f" else matrix.values.astype(np.float64)
        lengths, lead = np.diff(matrix.indptr), int(step.cls is not None)
        room = int(lengths.max(initial=0))
        room = room if step.max_length is None else min(room, step.max_length - lead)
        if step.bins:
            refuse_negative(values, "GeneTokens(bins=...)")
        sorter = RowSorter(self._lengths_to_sort(lengths, room), values.dtype, buffers)
        _lay_out(matrix.indptr, values, sorter.starts, sorter.widths, sorter.flat)
        sorter.sort()
        shape = (len(lengths), room + lead)
        out = {"gene_ids": buffers.empty(shape, np.int64), "values": buffers.empty(shape, values.dtype)}
        out["mask"] = buffers.empty(shape, np.bool_)
        options = (step.keep == "random", step.bins or 0, lead, step.cls or 0, step.pad, step.pad_value)
        _tokens(matrix.indptr, matrix.columns, values, ids, keys, sorter.starts, sorter.flat, *options, *out.values())
        return out

    def _lengths_to_sort(self, lengths: Array, room: int) -> Array:
        """Zero for a row that needs no sorting. Bins need every row sorted, and keep="top" the rows that it cuts."""
        if self._step.bins:
            return lengths
        if self._step.keep == "top":
            return np.where(lengths > room, lengths, 0)
        return np.zeros_like(lengths)


@kernel
def _lay_out(indptr: Array, values: Array, starts: Array, widths: Array, flat: Array) -> None:
    for row in range(len(starts)):
        if widths[row]:
            n, source, target = indptr[row + 1] - indptr[row], ptr(values, indptr[row]), ptr(flat, starts[row])
            for i in range(n):
                target[i] = source[i] if source[i] == source[i] else -np.inf
            for i in range(n, widths[row]):
                target[i] = np.inf


@kernel
def _choose(
    values: Pointer, ordered: Pointer, n: int, room: int, random: bool, key: np.uint64, chosen: Pointer
) -> None:
    """Puts the places of the `room` entries to keep, of more than that, first in `chosen`."""
    if random:
        for i in range(n):
            chosen[i] = i
        for i in range(room):
            other = i + below(key, i, n - i)
            chosen[i], chosen[other] = chosen[other], chosen[i]
        return
    least, ties = ordered[n - room], 1
    while ties < room and ordered[n - room + ties] == least:
        ties += 1
    kept = 0
    for i in range(n):
        value = values[i] if values[i] == values[i] else -np.inf
        tie = (value == least) & (ties > 0)
        chosen[kept] = i
        kept += (value > least) | tie
        ties -= tie


@kernel
def _bin(values: Pointer, count: int, ordered: Pointer, n: int, edges: Array, key: np.uint64) -> None:
    """Replaces values by their bins among the quantiles of `ordered`. A value that equals several edges draws one."""
    steps = len(edges) - 1
    for k in range(len(edges)):
        place, part = divmod(k * (n - 1), steps)
        low, high = np.float64(ordered[place]), np.float64(ordered[min(place + 1, n - 1)])
        edges[k] = low if low == high or part == 0 else low + (high - low) * part / steps
    # Cells have few distinct values, so the searches are remembered.
    seen, found = np.full(64, np.nan), np.empty((64, 2), np.int64)
    for i in range(count):
        value = np.float64(values[i])
        slot = np.int64((value.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(58))
        if seen[slot] != value:
            seen[slot] = value
            found[slot, 0], found[slot, 1] = np.searchsorted(edges, value), np.searchsorted(edges, value, side="right")
        under, through = found[slot, 0], found[slot, 1]
        values[i] = through - np.int64(uniform(key, i) * (through - under))


@kernel
def _tokens(
    indptr: Array, columns: Array, data: Array, ids: Array, keys: Array, starts: Array, flat: Array,
    random: bool, bins: int, lead: int, cls: int, pad: int, pad_value: float,
    out_ids: Array, out_values: Array, mask: Array,
) -> None:  # fmt: skip
    width, edges = out_ids.shape[1], np.empty(max(bins - 1, 0))
    order = np.empty(len(ids) + 1, np.int32)
    chosen, token = ptr(order, 0), ptr(ids, 0)
    for row in range(len(keys)):
        n, genes, values = indptr[row + 1] - indptr[row], ptr(columns, indptr[row]), ptr(data, indptr[row])
        count, ordered = min(n, width - lead), ptr(flat, starts[row])
        row_ids, row_values = ptr(out_ids, row * width + lead), ptr(out_values, row * width + lead)
        if count == n:
            for i in range(n):
                row_ids[i], row_values[i] = token[genes[i]], values[i]
        else:
            _choose(values, ordered, n, count, random, draw(keys[row], 0), chosen)
            for i in range(count):
                row_ids[i], row_values[i] = token[genes[chosen[i]]], values[chosen[i]]
        if bins and n:
            _bin(row_values, count, ordered, n, edges, draw(keys[row], 1))
        for i in range(count, width - lead):
            row_ids[i], row_values[i] = pad, pad_value
        if lead:
            out_ids[row, 0], out_values[row, 0] = cls, pad_value
        for i in range(width):
            mask[row, i] = i < count + lead
    keep_alive((order, edges))
