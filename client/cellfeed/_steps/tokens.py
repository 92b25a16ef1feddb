"""What both tokenisers share: from genes to token ids, and where each cell's tokens lie in a batch."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from cellfeed import _checks as check
from cellfeed._arrays import Csr
from cellfeed._memory import Buffers, Cut
from cellfeed_proto.errors import Error, short, some
from cellfeed_proto.findings import MATRIX, Finding
from cellfeed_proto.native import Array, Pointer, kernel, ptr

# A vocabulary may be a panel, or cover several species. One that matches less than this is a mistake.
_FEW_OF_THE_SHORTER = 0.2
_FEW_OF_THE_GENES = 0.001
_MOST_PACKED = 2**31 - 1  # Attention kernels take cu_seqlens as int32.
Padding = Literal["longest", "max_length", "packed"]


class TokenIds:
    """Each gene's token id. Genes with none are dropped, and genes that share one are summed."""

    def __init__(self, genes: Sequence[str], ids: Sequence[int | None], n_tokens: int, unknown: str) -> None:
        lacking = [gene for gene, id_ in zip(genes, ids, strict=True) if id_ is None]
        if lacking and (unknown == "error" or len(lacking) == len(genes)):
            remedy = "check that both name genes the same way" if len(lacking) == len(genes) else "pass unknown='drop'"
            raise Error(f"the vocab lacks {len(lacking):,} of the {len(genes):,} genes: {some(lacking)}; {remedy}")
        known = len(genes) - len(lacking)
        self.findings: list[Finding] = []
        if known < max(_FEW_OF_THE_SHORTER * min(len(genes), n_tokens), _FEW_OF_THE_GENES * len(genes)):
            cause = f"the vocab has only {known:,} of the {len(genes):,} genes and lacks {some(lacking, 3)}"
            remedy = "check that both name genes the same way, or choose the genes with genes="
            self.findings.append(Finding("unmeasured_genes", cause, remedy, MATRIX))
        first: dict[int, int] = {}
        self._target = np.array(
            [-1 if id_ is None else first.setdefault(id_, i) for i, id_ in enumerate(ids)], np.int32
        )
        self.ids = np.array([id_ or 0 for id_ in ids], np.int64)
        self.distinct = np.array(sorted(first), np.int64)
        self.columns = np.array(list(first.values()), np.int32)  # That stand for a token.
        self.changes = len(first) < len(genes)

    def select(self, matrix: Csr) -> Csr:
        """In place."""
        kept, cancelled = _select(*matrix, self._target)
        matrix = Csr(matrix.indptr, matrix.columns[:kept], matrix.values[:kept])
        return matrix.without_zeros() if cancelled else matrix


@kernel
def _select(indptr: Array, all_columns: Array, all_values: Array, targets: Array) -> tuple[int, bool]:
    columns = ptr(all_columns, 0)
    values = ptr(all_values, 0)
    target = ptr(targets, 0)
    kept = 0
    stop = 0
    cancelled = False
    for row in range(len(indptr) - 1):
        start = stop
        stop = indptr[row + 1]
        first = kept
        for i in range(start, stop):
            column = target[columns[i]]
            value = values[i]
            if (column >= 0) & (column != columns[i]):
                # A later copy of a gene joins the first, which keeps the row sorted.
                place = first + np.searchsorted(all_columns[first:kept], column)
                if place < kept and columns[place] == column:
                    values[place] += value
                    cancelled |= values[place] == 0
                    continue
                for j in range(kept, place, -1):
                    columns[j] = columns[j - 1]
                    values[j] = values[j - 1]
                columns[place] = column
                values[place] = value
            else:
                columns[kept] = column
                values[kept] = value
            kept += column >= 0
        indptr[row + 1] = kept
    return kept, cancelled


@kernel
def fill(target: Pointer, start: int, stop: int, value: Any) -> None:
    for i in range(start, stop):
        target[i] = value


def refuse_negative(values: Array, step: str) -> None:
    if len(values) and not values.min() >= 0:
        raise Error(f"{step} needs counts, and X holds {values[~(values >= 0)][0]}; choose a layer of counts")


class TokenRows(NamedTuple):
    """Cell i owns `starts[i]` to `starts[i + 1]` of a run's flat arrays, and fills the first `lengths[i]` of that."""

    starts: Array
    lengths: Array
    leading: int  # Special tokens, which `lengths` counts.
    trailing: int
    width: int  # The most that a cell owns.
    cells: Cut
    cut: Cut  # Of the flat arrays. Packed batches stay flat.

    @classmethod
    def of(
        cls, genes: Array, cells: Cut, leading: int, trailing: int, max_length: int | None, padding: str
    ) -> "TokenRows":
        """For cells with these numbers of genes."""
        lengths = genes + (leading + trailing)
        lengths = lengths if max_length is None else np.minimum(lengths, max_length)
        least = max_length if max_length and padding == "max_length" else leading + trailing
        counts = np.diff(cells.edges)
        widths = np.full(cells.batches, least)
        np.maximum.at(widths, np.arange(cells.batches).repeat(counts), lengths)
        packed = padding == "packed"
        starts = np.concatenate(([0], np.cumsum(lengths if packed else widths.repeat(counts))))
        cut = Cut(starts[cells.edges], None if packed else list(zip(counts.tolist(), widths.tolist(), strict=True)))
        if packed and (most := np.diff(cut.edges).max()) > _MOST_PACKED:
            raise Error(f"a packed batch of {most:,} tokens is past {_MOST_PACKED:,}; lower batch_size")
        return cls(starts, lengths, leading, trailing, int(widths.max()), cells, cut)

    @property
    def shape(self) -> tuple[int]:
        return (int(self.starts[-1]),)

    def bounds(self, buffers: Buffers) -> dict[str, tuple[Array, Cut]]:
        """The parts of a batch that tell a model where each cell ends."""
        if self.cut.shapes is None:
            positions = buffers.empty(self.shape, np.int64)
            _positions(self.starts, positions)
            offsets, cut = self.cells.offsets(self.starts)
            return {"cu_seqlens": (offsets.astype(np.int32), cut), "position_ids": (positions, self.cut)}
        mask = buffers.empty(self.shape, np.bool_)
        _real(self.starts, self.lengths, mask.view(np.uint8))
        return {"mask": (mask, self.cut)}


@kernel
def _positions(starts: Array, out: Array) -> None:
    for row in range(len(starts) - 1):
        positions = ptr(out, starts[row])
        for i in range(starts[row + 1] - starts[row]):
            positions[i] = i


@kernel
def _real(starts: Array, lengths: Array, out: Array) -> None:
    for row in range(len(lengths)):
        flags = ptr(out, starts[row])
        fill(flags, 0, lengths[row], 1)
        fill(flags, lengths[row], starts[row + 1] - starts[row], 0)


class Tokeniser:
    """A step that replaces X with tokens, once it knows the genes."""

    def __init__(self, vocab: Mapping[Any, int], token_ids: TokenIds) -> None:
        self.vocab = vocab
        self.token_ids = token_ids

    def findings(self, genes_are_chosen: bool) -> list[Finding]:
        return self.token_ids.findings

    def tokenise(self, matrix: Csr, cells: Cut, keys: Array, buffers: Buffers) -> tuple[dict[str, Array], TokenRows]:
        raise NotImplementedError


def token_id(name: str, token: str | int, vocab: Mapping[Any, int]) -> int:
    """The id of a token given by name or by id."""
    if not isinstance(token, str):
        return check.whole(name, token, -(2**63))
    if token not in vocab:
        raise Error(f"the vocab has no {short(token)} for {name}; add it, or give an id")
    return vocab[token]
