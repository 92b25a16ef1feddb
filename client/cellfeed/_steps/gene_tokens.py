"""Cells as lists of genes and values, as scGPT takes them."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Literal, get_args

import numpy as np

from cellfeed import _checks as check
from cellfeed._arrays import Csr, write_row
from cellfeed._memory import Buffers, Cut
from cellfeed._options import vocabulary
from cellfeed._steps import Recipe, Step
from cellfeed._steps.sorting import SLOTS, slot_of, sorted_values
from cellfeed._steps.tokens import Padding, TokenIds, Tokeniser, TokenRows, fill, refuse_negative, token_id
from cellfeed_proto import limits
from cellfeed_proto.ensembl import respelled_list
from cellfeed_proto.errors import Error
from cellfeed_proto.keyed import below, draw, uniform
from cellfeed_proto.native import Array, Pointer, keep_alive, kernel, ptr
from cellfeed_proto.rowcodec.lanes import fence

_FILL_DRAW = 1 << 32  # Apart from the draws of every other step.


@dataclass(frozen=True)
class GeneTokens(Step):
    """Replaces X with `gene_ids`, `values` and `mask`, padded on the right as `padding` says.

    A cell's non-zero genes come in column order. `max_length` counts the class token `cls`; a longer cell keeps its
    highest values (ties to the earlier column, NaN last), or a random subset in random order. `bins` replaces values by
    scGPT's quantile bins, taken before any cut. `cls` and `pad` are names in `vocab`, or ids.

    A value that ties with several edges draws its bin. With `ties="low"` every bin is one plus the number of edges
    below the value, as in Tahoe-x1. `fill` adds random genes of value zero to a cell, up to `max_length`.

    `padding="packed"` gives flat tokens, with `cu_seqlens` and `position_ids` for `mask`. `per_cell` keys the random
    choices of every step on the cell alone, for evaluation.
    """

    vocab: Mapping[str, int] | Sequence[str] = field(repr=False)
    _: KW_ONLY
    max_length: int | None = None
    keep: Literal["top", "random"] = "top"
    unknown: Literal["error", "drop"] = "error"
    bins: int | None = None
    cls: str | int | None = None
    pad: str | int | None = None
    pad_value: float = 0.0
    padding: Padding = "longest"
    per_cell: bool = False
    ties: Literal["random", "low"] = "random"
    fill: bool = False

    stage = 3

    def __post_init__(self) -> None:
        vocab = vocabulary(self.vocab)
        check.choice("keep", self.keep, ("top", "random"))
        check.choice("unknown", self.unknown, ("error", "drop"))
        if check.choice("padding", self.padding, get_args(Padding)) == "max_length" and self.max_length is None:
            raise Error("padding='max_length' needs a length to pad to; pass max_length=")
        if check.choice("ties", self.ties, ("random", "low")) == "low" and self.bins is None:
            raise Error("ties='low' does nothing by itself; pass bins=")
        if check.flag("fill", self.fill) and self.max_length is None:
            raise Error("fill=True needs a length to fill to; pass max_length=")
        cls = None if self.cls is None else token_id("cls", self.cls, vocab)
        check.settle(
            self,
            vocab=vocab,
            max_length=None
            if self.max_length is None
            else check.whole("max_length", self.max_length, 1 + (cls is not None), limits.TOKENS),
            bins=None if self.bins is None else check.whole("bins", self.bins, 3, 1 << 16),
            cls=cls,
            pad=vocab.get("<pad>", 0) if self.pad is None else token_id("pad", self.pad, vocab),
            pad_value=check.number("pad_value", self.pad_value),
            per_cell=check.flag("per_cell", self.per_cell),
        )

    def add_to(self, recipe: Recipe) -> None:
        recipe.tokeniser = partial(GeneTokeniser, self)
        recipe.has_token_values = True
        recipe.is_random = True
        recipe.per_cell = self.per_cell

    def for_inference(self) -> "GeneTokens":
        return replace(self, per_cell=True)


class GeneTokeniser(Tokeniser):
    def __init__(self, step: GeneTokens, genes: Sequence[str]) -> None:
        assert isinstance(step.vocab, dict)
        self._step = step
        ids = [step.vocab.get(gene) for gene in respelled_list(genes, list(step.vocab))]
        super().__init__(step.vocab, TokenIds(genes, ids, len(step.vocab), step.unknown))

    def tokenise(self, matrix: Csr, cells: Cut, keys: Array, buffers: Buffers) -> tuple[dict[str, Array], TokenRows]:
        step = self._step
        ids = self.token_ids.ids
        values = matrix.values if matrix.values.dtype.kind == "f" else matrix.values.astype(np.float64)
        lengths = np.diff(matrix.indptr)
        lead = int(step.cls is not None)
        pool = self.token_ids.columns if step.fill else self.token_ids.columns[:0]
        rows = TokenRows.of(np.maximum(lengths, len(pool)), cells, lead, 0, step.max_length, step.padding)
        room = rows.width - lead
        if step.bins:
            refuse_negative(values, "GeneTokens(bins=...)")
        flat, starts = sorted_values(matrix._replace(values=values), self._rows_to_sort(lengths, room), buffers)
        out = {"gene_ids": buffers.empty(rows.shape, np.int64), "values": buffers.empty(rows.shape, values.dtype)}
        targets = (rows.starts, rows.width, *out.values())
        choices = (step.keep == "random", step.bins or 0, step.ties == "low", pool)
        options = (*choices, lead, step.cls or 0, step.pad, step.pad_value)
        _tokens(matrix.indptr, matrix.columns, values, ids, keys, starts, flat, *options, *targets)
        return out, rows

    def _rows_to_sort(self, lengths: Array, room: int) -> Array:
        """Bins need every row sorted, and keep="top" the rows that it cuts."""
        if self._step.keep == "top" and not self._step.bins:
            return lengths > room
        return np.full(len(lengths), bool(self._step.bins))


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
    least = ordered[n - room]
    ties = 1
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
def _quantiles(ordered: Pointer, n: int, edges: Pointer, n_edges: int) -> None:
    steps = n_edges - 1
    for k in range(n_edges):
        place, part = divmod(k * (n - 1), steps)
        low = np.float64(ordered[place])
        high = np.float64(ordered[min(place + 1, n - 1)])
        edges[k] = low if low == high or part == 0 else low + (high - low) * part / steps


@kernel
def _edge_span(edges: Pointer, n_edges: int, value: float) -> int:
    """The number of edges at or below `value`, and above its 16 bits, the number that equal it."""
    under = 0
    through = 0
    left = n_edges
    while left > 1:
        half = left >> 1
        under += half * (edges[under + half - 1] < value)
        through += half * (edges[through + half - 1] <= value)
        left -= half
    under = under + (edges[under] < value)
    through = through + (edges[through] <= value)
    return (through - under) << 16 | through


@kernel
def _bin(
    values: Pointer, count: int, edges: Pointer, n_edges: int, low: bool, key: np.uint64, seen: Pointer, found: Pointer
) -> None:
    """Replaces values by their bins. A value that equals several edges draws one, unless `low`.

    Cells have few distinct values, so searches are remembered in `seen` and `found`. The latter has `count` more room.
    """
    spans = ptr(found, SLOTS)
    fill(seen, 0, SLOTS, np.nan)
    for i in range(count):
        value = values[i]
        slot = slot_of(value)
        if seen[slot] != value:
            seen[slot] = value
            found[slot] = _edge_span(edges, n_edges, np.float64(value))
        spans[i] = found[slot]
    if low:
        for i in range(count):
            values[i] = 1 + (np.int64(spans[i]) & 0xFFFF) - (np.int64(spans[i]) >> 16)
        return
    for i in range(count):  # A loop of its own, so that it is vectorised.
        span = np.int64(spans[i])
        values[i] = (span & 0xFFFF) - np.int64(uniform(key, i) * (span >> 16))


@kernel
def _choose_zeros(
    genes: Pointer, n: int, wanted: int, pool: Array, key: np.uint64, taken: Pointer, chosen: Pointer
) -> None:
    """Puts `wanted` columns of `pool` that are not among the `n` `genes` first in `chosen`. `taken` stays clear."""
    for i in range(n):
        taken[genes[i]] = 1
    found = 0
    if 2 * (n + wanted) < len(pool):  # Most draws are free.
        draws = 0
        while found < wanted:
            column = pool[below(key, draws, len(pool))]
            draws += 1
            chosen[found] = column
            found += taken[column] == 0
            taken[column] = 1
    else:
        for column in pool:
            chosen[found] = column
            found += taken[column] == 0
        for i in range(wanted):
            other = i + below(key, i, found - i)
            chosen[i], chosen[other] = chosen[other], chosen[i]
    for i in range(n):
        taken[genes[i]] = 0
    for i in range(wanted):
        taken[chosen[i]] = 0


@kernel
def _tokens(
    indptr: Array, columns: Array, data: Array, ids: Array, keys: Array, starts: Array, flat: Array,
    random: bool, bins: int, low: bool, pool: Array, lead: int, cls: int, pad: int, pad_value: float,
    out_starts: Array, width: int, out_ids: Array, out_values: Array,
) -> None:  # fmt: skip
    n_edges = max(bins - 1, 0)
    order = np.empty(len(ids) + 1, np.int32)
    taken = np.zeros(len(ids), np.uint8)
    edges = np.empty(n_edges)
    seen = np.empty(SLOTS, data.dtype)
    found = np.empty(SLOTS + width, np.uint32)
    id_line = np.full(width, cls, np.int64)
    value_line = np.full(width, pad_value, data.dtype)
    chosen = ptr(order, 0)
    token = ptr(ids, 0)
    row_ids = ptr(id_line, lead)
    row_values = ptr(value_line, lead)
    for row in range(len(keys)):
        n = indptr[row + 1] - indptr[row]
        genes = ptr(columns, indptr[row])
        values = ptr(data, indptr[row])
        count = min(n, width - lead)
        ordered = ptr(flat, starts[row])
        if count == n:
            for i in range(n):
                row_ids[i] = token[genes[i]]
                row_values[i] = values[i]
        else:
            _choose(values, ordered, n, count, random, draw(keys[row], 0), chosen)
            for i in range(count):
                row_ids[i] = token[genes[chosen[i]]]
                row_values[i] = values[chosen[i]]
        if bins and n:
            _quantiles(ordered, n, ptr(edges, 0), n_edges)
            _bin(row_values, count, ptr(edges, 0), n_edges, low, draw(keys[row], 1), ptr(seen, 0), ptr(found, 0))
        zeros = max(min(len(pool), width - lead) - count, 0)
        if zeros:
            _choose_zeros(genes, n, zeros, pool, draw(keys[row], _FILL_DRAW), ptr(taken, 0), chosen)
            for i in range(zeros):
                row_ids[count + i] = token[chosen[i]]
                row_values[count + i] = 0
        start = out_starts[row]
        owned = out_starts[row + 1] - out_starts[row]
        fill(row_ids, count + zeros, owned - lead, pad)
        fill(row_values, count + zeros, owned - lead, pad_value)
        write_row(ptr(out_ids, start), 0, owned, ptr(id_line, 0))
        write_row(ptr(out_values, start), 0, owned, ptr(value_line, 0))
    fence()
    keep_alive((order, taken, edges, seen, found, id_line, value_line))
